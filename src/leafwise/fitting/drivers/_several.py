"""Try several starts for each fit, keep the best, and compare the others with it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from leafwise.fitting.drivers._estimates import Estimates, physical, verdicts
from leafwise.fitting.drivers._omitting import omit_gaps
from leafwise.fitting.drivers._search import Search, Stopped
from leafwise.solvers import RUNNING, Array, State, Status, or_one, restart, take

SAME_MINIMUM = 1e-2
"""Costs that differ by less than this many squared standard errors are those of one minimum."""

CLEARLY_APART = 3.0
"""A solution is another one if some entry is this many standard errors away."""

EXCHANGED = 2e-2
"""An entry has taken another's place if it is within this many standard errors of its value."""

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


def _other_starts(search: Search, rows: Array, count: int) -> Array:
    """Points of shape (coordinates, rows, count)."""
    geometry, x = search.geometry, search.start[:, rows, None]
    lower, upper = geometry.lower[..., None], geometry.upper[..., None]
    share = _design(len(x), count)[:, None]
    swing, size = 2 * share - 1, np.abs(x)
    # How far a coordinate must move to change the fit entirely: a peak's width, for its position.
    reach = size
    if not search.task.options.is_first_order:
        at = search.quadratic(rows, x[..., 0])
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


class Ends(NamedTuple):
    """Where every start ended. `rises` and `status` have a row for each fit, and `x` lanes last."""

    x: Array
    rises: Array
    status: Array


def best_start(
    search: Search, status: Array, starts: int, settle: Callable[[Search, Array, State], Stopped]
) -> tuple[Array, Stopped, Ends]:
    """The best row of each group, whose first has the user's own start, and where it stopped."""
    size = len(search.start)
    rows = np.arange(search.block.count)
    firsts, is_other = rows[::starts], rows % starts > 0
    others = _other_starts(search, firsts, starts - 1).reshape(size, -1)
    search.start[:, is_other] = search.inside(others)
    if search.objective.omits:
        omit_gaps(search, rows, search.start)
    status = np.where(
        status == Status.INVALID_START,
        status,
        np.where(search.used(rows), RUNNING, Status.NON_FINITE),
    )
    states, statuses = [], []
    width = max(1, MAX_STARTS_TOGETHER // size**2)
    for some in np.split(rows, range(width, len(rows), width)):
        stopped = settle(
            search,
            some,
            search.begin(some, search.start[:, some])._replace(status=status[some] * 1.0),
        )
        states.append(stopped.state)
        statuses.append(verdicts(search, stopped)[0])
    state: State = jax.tree.map(lambda *arrays: np.concatenate(arrays, axis=-1), *states)
    status = np.concatenate(statuses).reshape(-1, starts)
    best, rises = _ranked(search, state, status)
    chosen = take(state, firsts + best)
    began = (chosen.status != Status.INVALID_START) & (chosen.status != Status.NON_FINITE)
    again = restart(chosen, chosen.x)
    again = again._replace(status=np.where(began, again.status, chosen.status))
    stopped = settle(search, firsts + best, again)
    stopped = stopped._replace(state=stopped.state._replace(steps=chosen.steps))
    return firsts + best, stopped, Ends(state.x, rises, status)


def compared(search: Search, found: Estimates, ends: Ends) -> Estimates:
    """The estimates of the best starts, with what the others say of them."""
    rises, values = ends.rises, physical(search, np.arange(search.block.count), ends.x)
    values = values.reshape(-1, *rises.shape).transpose(1, 2, 0)
    is_rival = (ends.status == Status.CONVERGED) & _is_another(found, values, rises)
    return found._replace(
        agreeing=np.count_nonzero(rises <= SAME_MINIMUM, axis=1).astype(np.int32),
        rival=np.where(is_rival, np.maximum(rises, 0), np.inf).min(axis=1),
    )


def _ranked(search: Search, state: State, status: Array) -> tuple[Array, Array]:
    """Each group's best start, and how far above it each ended, in squared standard errors."""
    rows, groups = np.arange(search.block.count), np.arange(len(status))[:, None]
    unit, used = (x.reshape(status.shape) for x in (search.block.unit, search.used(rows)))
    ratio = (unit / unit.min(axis=1, keepdims=True)) ** 2
    tolerances = search.tolerances(state)
    cost, size = (
        x.reshape(status.shape) * ratio
        for x in (
            state.at.cost,
            np.maximum(tolerances.variance, tolerances.resolution / SAME_MINIMUM * 10),
        )
    )
    began = (status != Status.NON_FINITE) & (status != Status.INVALID_START) & np.isfinite(cost)
    # A start at which the model drops points has a lower cost for that alone.
    cost = np.where(
        began & (used == np.where(began, used, 0).max(axis=1, keepdims=True)), cost, np.inf
    )
    lowest = cost.argmin(axis=1)[:, None]
    rises = np.nan_to_num(
        (cost - cost[groups, lowest]) / size[groups, lowest], nan=np.inf, posinf=np.inf
    )
    # Of those that agree, the first that converged keeps the user's order of components.
    ties = rises <= SAME_MINIMUM
    return (2 * (ties & (status == Status.CONVERGED)) + ties).argmax(axis=1), rises


def _is_another(best: Estimates, values: Array, rises: Array) -> Array:
    """Which starts ended at a clearly different solution, other than by exchanging components."""
    if best.errors is None:
        return np.zeros(rises.shape, bool)
    own, errors = best.values[:, None], best.errors[:, None]
    errors = np.maximum(errors, np.finfo(own.dtype).eps ** 0.5 * np.abs(own))
    is_apart = np.abs(values - own) > CLEARLY_APART * errors
    has_exchanged = np.zeros(rises.shape, int)
    for place in np.flatnonzero(is_apart.any(axis=(0, 1))):
        is_near = np.abs(values - own[..., place, None]) <= EXCHANGED * errors[..., place, None]
        has_exchanged += is_apart[..., place] & (is_near & is_apart).any(axis=-1)
    return is_apart.any(axis=-1) & ~((has_exchanged >= 2) & (rises <= SAME_MINIMUM))
