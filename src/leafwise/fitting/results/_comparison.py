"""`compare`."""

import itertools
from collections.abc import Mapping
from typing import Any

import numpy as np

from leafwise.errors import (
    LeafwiseTypeError,
    LeafwiseValueError,
    _ignoring_float_errors,
    _require,
    _warn,
)
from leafwise.fitting.results._evidence import Evidence
from leafwise.fitting.results._record import FitRecord
from leafwise.fitting.results._result import FitResult
from leafwise.solvers import Array, Status
from leafwise.tree import kind_name

_SAME = 1e-6
"""Data that differ by less than this share are the same, perhaps rounded once to float32."""


@_ignoring_float_errors
def compare(results: Mapping[Any, FitResult[Any]]) -> Any:
    """Compare fits of the same data, in a data frame with a row for each.

    Its columns are `k`, `log_likelihood`, `aic`, `bic` and `p_value`. `k` counts the fitted
    parameters, including those of the noise.

    `p_value` tests each result against the one before it. It is the chance that the model with more
    parameters would fit this much better if the simpler one were right. That holds only if the
    simpler is a special case of the other, which is not checked. It comes from an F test if both
    fits estimate the same kind of noise, and otherwise from the likelihood ratio. It is NaN if
    either fit has priors.

    Batches are compared fit by fit. If a batch is compared with a shared fit, it counts as one
    model of all the rows. Results of `fit` and `minimize` keep no data, so for them only the
    number of points is checked to be the same.

    Args:
        results: A dict of results. Its keys label the rows of the frame.
    """
    _check(results)
    pandas = _require("pandas", "pandas")
    as_one = not all(result._record.shape for result in results.values())
    found = {name: result._evidence(as_one=as_one) for name, result in results.items()}
    for a, b in itertools.combinations(found, 2):
        shapes = {() if as_one else results[name]._record.shape for name in (a, b)}
        if (
            why := "their batches differ in shape"
            if len(shapes) > 1
            else _differ(found[a], found[b])
        ):
            raise LeafwiseValueError(
                f"{a!r} and {b!r} are fits of different data: {why}.\nLikelihoods compare only on "
                "the same y, in the same unit, with the same points left out."
            )
    _warn_of_failures(results)
    _warn_of_constants(found)
    every = list(found.values())
    count = len(every[0].parameter_count)
    chances = [np.full(count, np.nan), *itertools.starmap(_p_value, itertools.pairwise(every))]
    # A fit with priors is not at its greatest likelihood, which both tests assume.
    has_priors = np.array([bool(result._record.priors) for result in results.values()])
    p_values = np.where((has_priors | np.roll(has_priors, 1))[:, None], np.nan, chances)
    fields = np.array([(x.log_likelihood, x.aic, x.bic) for x in every]).swapaxes(0, 1)
    columns = {"k": np.concatenate([x.parameter_count for x in every])}
    columns |= zip(("log_likelihood", "aic", "bic"), fields.reshape(3, -1), strict=True)
    index = pandas.Index(list(found), name="name", tupleize_cols=False)
    if not as_one:
        index = _with_rows(pandas, index, next(iter(results.values()))._record)
    return pandas.DataFrame(columns | {"p_value": p_values.ravel()}, index=index)


def _with_rows(pandas: Any, names: Any, record: FitRecord) -> Any:
    """An index over the results and then the fits of each."""
    rows = record.labels.index(pandas) if record.labels else pandas.RangeIndex(record.count)
    levels = [np.tile(rows.get_level_values(level), len(names)) for level in range(rows.nlevels)]
    titles = ["name", *(rows.names if record.labels else ["fit"])]
    return pandas.MultiIndex.from_arrays([names.repeat(len(rows)), *levels], names=titles)


def _check(results: Any) -> None:
    if not isinstance(results, Mapping) or not results:
        raise LeafwiseTypeError(
            f"compare takes a dict of results, but got {'an empty' if results == {} else 'a'} "
            f"{kind_name(results)}.\nFor example: compare({{'line': first, 'parabola': second}})."
        )
    for name, result in results.items():
        if not isinstance(result, FitResult):
            raise LeafwiseTypeError(
                f"{name!r} is a {kind_name(result)}.\n"
                "Pass what fit, minimize or fit_curve returned."
            )
        if result._record.objective.is_robust:
            raise LeafwiseValueError(
                f"{name!r} was fitted with a robust loss, which is not a likelihood.\nLeave out "
                "loss, or give fit_curve a distribution with heavy tails as noise=log_prob."
            )


def _differ(a: Evidence, b: Evidence) -> str:
    """How the data of two fits are known to differ, if they are."""
    if (is_other := np.abs(a.points - b.points) > 0).any():
        at = np.argmax(is_other)
        return f"one has {a.points[at]:,} points and the other {b.points[at]:,}"
    if a.data is None or b.data is None:
        return ""
    # Sorted, since the order of the points and their layout in rows change no likelihood.
    first, second = (np.sort(x)[:, : np.max(a.points, initial=0)] for x in (a.data, b.data))
    is_same = np.allclose(first, second, rtol=_SAME, atol=0, equal_nan=True)
    return "" if is_same else "their y have different values"


def _warn_of_failures(results: Mapping[Any, FitResult[Any]]) -> None:
    records = {name: result._record for name, result in results.items()}
    failed = [
        repr(name)
        for name, record in records.items()
        if np.any((record.estimates.status != Status.CONVERGED) & ~record.is_empty)
    ]
    if failed:
        _warn(
            f"Not every fit converged in {', '.join(failed)}, so its likelihood may be too low. "
            "See its message."
        )


def _warn_of_constants(found: Mapping[Any, Evidence]) -> None:
    """A function's own errors or constants are out of sight, and cancel only against its like."""
    kinds = {name: x.noise if x.data is None else "curve" for name, x in found.items()}
    causes = {
        "sigma": "lacks -sum(log(sigma)) for any errors that its residuals were divided by",
        "likelihood": "lacks any constants that its function leaves out",
    }
    doubts = [f"that of {name!r} {causes[kind]}" for name, kind in kinds.items() if kind in causes]
    if doubts and len(set(kinds.values())) > 1:
        _warn(
            f"The log-likelihoods may not be on one scale: {'; '.join(doubts)}. Then aic, bic and "
            "p_value are wrong. Make every fit with the same kind of call, such as fit_curve."
        )


def _p_value(a: Evidence, b: Evidence) -> Array:
    """NaN where the two have as many parameters, so that neither holds the other."""
    from scipy.special import chdtrc, fdtrc

    more = b.parameter_count - a.parameter_count
    gain = np.maximum(2 * np.sign(more) * (b.log_likelihood - a.log_likelihood), 0)
    extra = np.where(more, np.abs(more), np.nan)
    dof = np.where(more > 0, b.noise_dof, a.noise_dof)
    # For N points of equal scatter the gain is N times the log of the ratio of the sums of squares.
    # Other noise counts as the number of such points that would tell its size as well.
    points = dof + np.maximum(a.curve_count, b.curve_count)
    by_f = fdtrc(extra, dof, np.expm1(gain / points) * dof / extra)
    is_alike = (a.noise == b.noise) & (a.noise_count == b.noise_count) & np.isfinite(dof)
    p_values: Array = np.where(is_alike, by_f, chdtrc(extra, gain))
    return p_values
