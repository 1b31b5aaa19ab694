"""Try several starts for each fit, and keep the best."""

import functools
from typing import NamedTuple

import numpy as np

from leafwise.fitting.drivers._fits import Fits, begin_fits, no_axes
from leafwise.fitting.drivers._minimize import run_fits
from leafwise.fitting.drivers._task import Task
from leafwise.fitting.evaluators import CostFunction
from leafwise.solvers import RUNNING, Array, Status, joined, or_one, restart, take

SAME_MINIMUM = 1e-2
"""Costs that differ by less than this many squared standard errors are those of one minimum."""

WIDE_BOX = 100.0
"""Positive bounds with a larger ratio than this are filled evenly in the logarithm."""

MAX_STARTS_TOGETHER = 2**21
"""How many entries the matrices of the starts that are held together may have in all."""


@functools.lru_cache(maxsize=8)
def _design(size: int, count: int) -> Array:
    """A Latin hypercube, the same on every run: each coordinate meets each stratum once."""
    random = np.random.RandomState(0)  # its stream is frozen, unlike a Generator's
    strata = random.random_sample((size, count)).argsort(axis=1)
    return (strata + random.uniform(0.05, 0.95, (size, count))) / count


def _other_starts(task: Task, function: CostFunction, rows: Array, x: Array) -> Array:
    """Points of shape (coordinates, rows, other starts), around the user's own."""
    geometry, x, count = function.geometry_of(rows), x[..., None], task.options.starts - 1
    lower, upper = geometry.lower[..., None], geometry.upper[..., None]
    share = _design(len(x), count)[:, None]
    swing, size = 2 * share - 1, np.abs(x)
    # How far a coordinate must move to change the fit entirely: a peak's width, for its position.
    reach = size
    if not task.options.is_first_order:
        at = function.quadratic(rows, x[..., 0])
        reach = np.sqrt(np.abs(at.cost)[:, None]) / at.scale[..., None]
    reach = np.where(np.isfinite(reach) & (reach > 0), reach, or_one(size))
    size = np.where(size > 0, size, reach)
    kinds = [
        np.where(x != 0, x * 10.0**swing, size * swing),
        x + 3 * np.minimum(size, reach) * swing,
        x + 3 * size * swing,
    ]
    points = np.choose(np.arange(count) % len(kinds), kinds)
    points = np.where(
        points < lower, 2 * lower - points, np.where(points > upper, 2 * upper - points, points)
    )
    boxed = np.where(
        (lower > 0) & (upper > WIDE_BOX * lower),
        lower * (upper / lower) ** share,
        lower + (upper - lower) * share,
    )
    points = np.where(np.isfinite(upper - lower), boxed, points)
    is_log = geometry.logarithmic(x[..., 0])[..., None]
    has_two_edges = (geometry.curved & ~geometry.open_below & ~geometry.open_above)[..., None]
    points = np.where(
        is_log, np.where(has_two_edges, np.log(share / (1 - share)), x + np.log(10) * swing), points
    )
    return np.where(geometry.held[..., None], x, points)


class StartOutcomes(NamedTuple):
    """Where every start ended. `rises` and `status` have a row for each fit, and `x` lanes last."""

    x: Array
    rises: Array
    status: Array


def best_start(
    task: Task, function: CostFunction, x: Array, is_valid: Array
) -> tuple[Fits, StartOutcomes | None]:
    """The best fit from each of these points and its other starts, and where all of those ended.

    The block has each row once for each start, one after the other.
    """
    starts, rows = task.options.starts, np.arange(function.block.count)
    function.omit_gaps(rows[::starts], x)
    if starts == 1:
        return run_fits(task, function, begin_fits(task, function, rows, x, is_valid)), None
    others = _other_starts(task, function, rows[::starts], x).reshape(len(x), -1)
    others = function.inside(rows[rows % starts > 0], others)
    x, is_valid = x.repeat(starts, axis=1), is_valid.repeat(starts)
    x[:, rows % starts > 0] = others
    function.omit_gaps(rows, x)

    def ended(some: Array) -> Fits:
        fits = begin_fits(task, function, some, x[:, some], is_valid[some])
        axes = take(no_axes(task, 1), np.zeros(0, int))  # only the best start's are needed
        return run_fits(task, function, fits)._replace(axes=axes, free_axes=axes)

    width = max(1, MAX_STARTS_TOGETHER // len(x) ** 2)
    every = joined([ended(some) for some in np.split(rows, range(width, len(rows), width))])
    best, rises = _ranked(function, every, starts)
    axes = no_axes(task, len(rows))
    chosen = take(every._replace(axes=axes, free_axes=axes), rows[::starts] + best)
    status = np.where(chosen.has_begun, RUNNING, chosen.state.status)
    again = chosen.restarted(restart(chosen.state, chosen.state.x)).ending(status)
    ends = StartOutcomes(every.state.x, rises, every.state.status.reshape(rises.shape))
    return run_fits(task, function, again), ends


def _ranked(function: CostFunction, fits: Fits, starts: int) -> tuple[Array, Array]:
    """Each group's best start, and how far above it each ended, in squared standard errors."""
    state, tolerances = fits.state, function.tolerances(fits.state)
    variance = np.maximum(tolerances.variance, tolerances.measurable / SAME_MINIMUM)
    given = state.at.cost, variance, function.block.residual_scale, function.used(fits.rows)
    cost, variance, scale, used, status, began = (
        x.reshape(-1, starts) for x in (*given, state.status, fits.has_begun)
    )
    ratio = (scale / scale.min(axis=1, keepdims=True)) ** 2
    cost, variance = cost * ratio, variance * ratio
    began = began & np.isfinite(cost)
    # A start at which the model drops points has a lower cost for that alone.
    is_whole = used == np.where(began, used, 0).max(axis=1, keepdims=True)
    cost = np.where(began & is_whole, cost, np.inf)
    lowest = np.arange(len(cost))[:, None], cost.argmin(axis=1)[:, None]
    rises = np.nan_to_num((cost - cost[lowest]) / variance[lowest], nan=np.inf, posinf=np.inf)
    # Of those that agree, the first that converged keeps the user's order of components.
    ties = rises <= SAME_MINIMUM
    return (2 * (ties & (status == Status.CONVERGED)) + ties).argmax(axis=1), rises
