"""Whether the integrals in a fitted curve were accurate: over bins, and through a response."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leafwise.curves._composites import Convolved, Refined
from leafwise.curves._features import Floats
from leafwise.curves._form import Sites
from leafwise.curves._terms import (
    every_term,
    on_host,
    term_name,
    term_over_bins,
    term_values,
    terms,
)
from leafwise.tree import walk

TOLERANCE = 1e-3
"""As a share of the largest value of a term."""

_SPREAD = 8
"""Rows taken evenly through a batch, beside those with the extremes of each value."""

_MOST_ROWS = 40


def has_convolution(curve: Any) -> bool:
    return any(isinstance(term, Convolved) for _, term in every_term(curve))


def rows_to_check(values: Floats, is_fitted: NDArray[np.bool_]) -> NDArray[np.intp]:
    """The rows whose integrals are likeliest to be hard. `values` are by row and entry."""
    if not (rows := np.flatnonzero(is_fitted & np.isfinite(values).all(axis=1))).size:
        return rows
    even = np.linspace(0, rows.size - 1, _SPREAD).astype(int)
    ends = np.concatenate([even, values[rows].argmin(axis=0), values[rows].argmax(axis=0)])
    return np.asarray(rows[list(dict.fromkeys(ends.tolist()))[:_MOST_ROWS]])


def _refined(node: Any) -> Any:
    if node.is_leaf:
        return node.value
    value = node.layout.unflatten([_refined(child) for child in node.children.values()])
    if not isinstance(value, Convolved):
        return value
    return Refined(*(getattr(value, field.name) for field in dataclasses.fields(Convolved)))


def errors(curve: Any, x: Any, used: NDArray[np.bool_]) -> Iterator[tuple[str, bool, float]]:
    """For each integral in a term: its path, whether it is that over bins, and its error."""
    sites = Sites.of(x)
    curve = on_host(curve)
    for path, term in terms(curve):
        finer = {}
        if sites.widths:
            finer[True] = term_over_bins(path, term, sites, effort=2)
        if has_convolution(term):
            finer[False] = term_values(path, _refined(walk(term)), x)
        values = np.asarray(term_values(path, term, x))[used] if finer else None
        for is_bins, better in finer.items():
            better = np.asarray(better)[used]
            yield path, is_bins, float(abs(values - better).max() / (abs(better).max() or 1))


def caution(path: str, is_bins: bool, error: float, rows: str) -> str:
    """The warning of an inaccurate integral. `rows` says where in a batch."""
    term = term_name(path, "the curve")
    if is_bins:
        what, why = f"integral of {term} over the bins", "it changes too sharply within one"
        fix = "Keep its width above a third of a bin with constraints, or use narrower bins."
    else:
        what = f"convolution in {term}"
        why = "the curve or the response has detail that is too fine, or outlasts many periods"
        fix = (
            "Write sharp features with the built-in shapes, which are integrated more finely "
            "where they are sharp, or keep the widths larger with constraints."
        )
    return (
        f"The {what} is off by {error:.2g} of its peak{rows}, since {why}. So the values may be "
        f"biased. {fix}"
    )
