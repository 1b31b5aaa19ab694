"""Refuse a function that uses x as a whole, where its x would not be the data's."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from leafwise.curves._composites import Convolved
from leafwise.curves._form import Sites
from leafwise.curves._grids import is_same_curve
from leafwise.curves._points import Points
from leafwise.curves._shapes import is_built_in
from leafwise.curves._terms import Composite, every_term, on_host, term_name, term_values
from leafwise.errors import LeafwiseValueError

_LAGS = np.geomspace(1e-6, 1, 200)
"""As shares of the largest x: where a response is tried, on both sides of 0."""

_CROWDING = 1e-6
"""Points are moved to this share of their distance, since an integrator needs them to differ."""

_WITH_X_SIGMA = (
    "x_sigma moves each point on its own",
    "Compute such things from the data beforehand.",
)
_WITH_BINS = (
    "Bins call a curve at several places in each bin",
    "Compute such things from the edges beforehand, and blur with shapes.Convolved. For a response "
    "matrix, pass the middles as x and integrate over the bins in your function.",
)
_IN_CONVOLVED = (
    "Convolved calls its parts at places of its own",
    "Use constants in their place. A response needs no normalising, as it is scaled to unit area.",
)


def check_pointwise(curve: Any, points: Points) -> None:
    """Refuse a term that must be pointwise but is not. `curve` is the start of one row."""
    curve = on_host(curve)
    for part, where, sites, (why, fix) in _demands(curve, points):
        for path, term in every_term(part, where):
            is_own = not (is_built_in(term) or isinstance(term, Composite))
            if is_own and _reads_other_points(path, term, sites):
                raise LeafwiseValueError(
                    f"{why}, but the value of {term_name(path, 'this curve')} at one x "
                    f"depends on the others, as with x.mean(), k / k.sum() or a convolution.\n{fix}"
                )


def _demands(curve: Any, points: Points) -> Iterator[tuple[Any, str, Sites, tuple[str, str]]]:
    """Each part that must be pointwise, with its path, where to try it, and what to say."""
    for path, term in every_term(curve):
        if isinstance(term, Convolved):
            x = np.sort(Sites.of(points.sites_of(0)).variables[0], axis=None)
            lags = (np.concatenate([-_LAGS[::-1], _LAGS]) * abs(x).max()).astype(x.dtype)
            places = np.sort(abs(x)) if term.causal else x, lags
            for (own, operand), at in zip(term._operands(path), places, strict=True):
                yield operand, own, Sites.of(at), _IN_CONVOLVED
    if points.widths or points.x_sigma is not None:
        sites = Sites.of(points.sites_of(0))
        middles = Sites(sites.variables, sites.is_tuple, sites.is_complex)
        yield curve, "", middles, _WITH_BINS if points.widths else _WITH_X_SIGMA


def _reads_other_points(path: str, term: Any, sites: Sites) -> bool:
    """Whether it changes in one half of the points, when the others crowd at the middle one."""
    size = sites.variables[0].size

    def values(kept: Any) -> Any:
        rows = [x.ravel() for x in sites.variables]
        rows = [np.where(kept, x, x[size // 2] + _CROWDING * (x - x[size // 2])) for x in rows]
        moved = Sites(tuple(x.reshape(sites.shape) for x in rows), sites.is_tuple, sites.is_complex)
        return np.reshape(term_values(path, term, moved), (-1, size))

    whole = values(True)
    return not all(
        is_same_curve(values(kept), whole, kept)
        for kept in (np.arange(size) <= size // 2, np.arange(size) >= size // 2)
    )
