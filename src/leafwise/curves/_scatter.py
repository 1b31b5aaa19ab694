"""Whether residuals that should be equally large are, and what it does to the errors if not."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from leafwise.curves._checks import ALARM, MATTERS, alarming, normal_tail, where
from leafwise.curves._features import Floats

_MOST_POINTS = 200_000
"""Of a batch, rows with about this many points in all measure the effect. More add only time."""

_LEAST_FREEDOM = 1e-6
"""A residual that the fit leaves less of its variance than this is only rounding."""

_HEIGHTS = 2
"""How many of the trends, the first ones, follow the height of the curve."""


class Influence(NamedTuple):
    """How the points of some rows act on their fits.

    Attributes:
        leverages: The share of each point's noise that the curve absorbs.
        weights: By row, entry and point: the change in the entry for one error in the point.
    """

    leverages: Floats
    weights: Floats


def _ranks(rows: Floats) -> Floats:
    """Within each row, from 0 to 1, with NaN left as it is. Equal values share their mean rank.

    Importing `scipy.stats` for its `rankdata` would take longer than a small fit does.
    """
    is_missing, ranks = np.isnan(rows), np.empty(rows.shape)
    order = np.argsort(rows, axis=1)
    ordered = np.take_along_axis(rows, order, 1)
    is_new = np.ones(rows.shape, bool)
    is_new[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    firsts = np.flatnonzero(is_new)
    lengths = np.diff(firsts, append=rows.size)
    means = np.repeat(firsts % rows.shape[1] + (lengths + 1) / 2, lengths)
    np.put_along_axis(ranks, order, means.reshape(rows.shape), 1)
    return np.where(is_missing, np.nan, ranks / (np.sum(~is_missing, axis=1, keepdims=True) + 1))


def _unit(rows: Floats) -> Floats:
    """Each row less its mean and at unit length, with 0 for NaN and for a constant row."""
    count = np.sum(~np.isnan(rows), axis=-1, keepdims=True)
    centred = np.nan_to_num(rows - np.nansum(rows, axis=-1, keepdims=True) / count)
    lengths = np.linalg.norm(centred, axis=-1, keepdims=True)
    return np.asarray(centred / np.where(lengths, lengths, 1))


def _scores(residuals: Floats, trends: Floats) -> Floats:
    """For each trend and row, a standard normal if sizes ignore the trend. Ranks bear outliers."""
    count = np.sum(~np.isnan(residuals), axis=1)
    return np.asarray(
        np.sum(_unit(_ranks(np.abs(residuals))) * trends, axis=-1)
        * np.sqrt(np.maximum(count - 1, 0))
    )


def _chances(scores: Floats) -> Floats:
    """Of so strong a trend, in either direction, among those tried."""
    return np.asarray(2 * len(scores) * normal_tail(np.abs(scores).max(axis=0)))


def _together(scores: Floats) -> Floats:
    return np.asarray(scores.sum(axis=1, keepdims=True) / np.sqrt(scores.shape[1]))


def trend(
    residuals: Floats,
    x: Floats,
    fitted: Floats,
    influence: Callable[[NDArray[np.intp]], Influence],
    advice: Callable[[bool], str],
) -> Iterator[str]:
    """A caution if the size of these rows of residuals follows the curve's height, or x.

    `influence` is asked only once there is a trend. `advice` is told whether the scatter grows
    with the curve.
    """
    if not residuals.size:
        return
    heights, x = (np.where(np.isnan(residuals), np.nan, v) for v in (np.abs(fitted), x))
    # A narrow peak hardly shows in ranks, and a curve over decades hardly shows otherwise.
    scaled = heights / np.fmax.reduce(heights, axis=1, keepdims=True)
    trends = _unit(np.stack([_ranks(heights), scaled, _ranks(x)]))
    scores = _scores(residuals, trends)
    # Rows that are too short to tell alone may do so together.
    if not (flags := alarming(_chances(scores))).any() and _chances(_together(scores)) > ALARM:
        return
    rows = np.flatnonzero(flags | ~flags.any())[: max(_MOST_POINTS // residuals.shape[1], 1)]
    leverages, weights = influence(rows)
    freedom = np.where(1 - leverages > _LEAST_FREEDOM, 1 - leverages, np.nan)
    studentized = residuals[rows] / np.sqrt(freedom)
    scores = _scores(studentized, trends[:, rows])
    if not flags.any() and _chances(_together(scores)) > ALARM:
        return  # the trend was that of the leverages
    from scipy.optimize import isotonic_regression  # slow to import, and seldom needed

    total = _together(scores)[:, 0]
    best = np.argmax(np.abs(total))
    along, is_known = np.sign(total[best]) * trends[best, rows], ~np.isnan(studentized)
    squares = np.where(is_known, studentized, 0) ** 2
    squares *= (np.nansum(freedom * is_known, 1) / np.nansum(freedom * squares, 1))[:, None]
    order = np.argsort(along[is_known])
    rising = isotonic_regression(squares[is_known][order], weights=freedom[is_known][order]).x
    variances = np.interp(along, along[is_known][order], rising)
    ratios = np.sum(weights**2 * variances[:, None], axis=-1) / np.sum(weights**2, axis=-1)
    factors = np.sqrt([np.median(r[r > 0]) for r in ratios.T if np.any(r > 0)] or [1.0])
    if factors.max() > MATTERS:
        effect = f"{factors.max():.2g} times too small"
    elif factors.min() < 1 / MATTERS:
        effect = f"{1 / factors.min():.2g} times too large"
    else:
        return
    grows = bool(total[:_HEIGHTS].max() > np.abs(total).max() / 2)
    yield (
        f"The scatter is not equal{where(flags) * bool(flags.any())}: it "
        f"{'grows with the curve' if grows else 'changes along x'}, so some errors may be "
        f"{effect}. Either the curve misses something, or {advice(grows)}."
    )


def between_rows(squares: Floats, dof: Floats) -> Iterator[str]:
    """A caution if rows that share one estimate of their scatter differ in it."""
    from scipy.special import fdtr

    is_told = (dof > 0) & np.isfinite(squares)
    squares, dof = squares[is_told], dof[is_told]
    own, rest = squares / dof, dof.sum() - dof
    below = fdtr(dof, rest, own * rest / (squares.sum() - squares))
    factors = np.sqrt(own * dof.sum() / squares.sum())
    chances = np.where(np.abs(np.log(factors)) > np.log(MATTERS), 2 * np.fmin(below, 1 - below), 1)
    if alarming(chances).any():
        yield (
            f"The scatter is not equal between rows: it is from {factors.min():.2g} to "
            f"{factors.max():.2g} times that which sets their errors. Pass each row's sigma, or "
            "try noise='combined', which fits each row's noise."
        )
