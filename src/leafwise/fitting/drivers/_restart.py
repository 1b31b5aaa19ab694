"""Points from which a fit that has not plainly converged might do better.

A generator proposes lines of points. `best_proposals` evaluates them, and the loop fits again from
the lowest and keeps what ends lower. To add a restart, write a generator and list it at the end.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from leafwise.fitting.drivers._fits import Fits
from leafwise.fitting.drivers._kinks import OF_NEWTON_STEP, bundle, may_be_on_kink
from leafwise.fitting.drivers._scan import is_worth_scanning, scanned
from leafwise.fitting.drivers._task import Task
from leafwise.fitting.evaluators import CostFunction
from leafwise.solvers import (
    Array,
    Curvature,
    Status,
    inward,
    movable,
    norm,
    on_bound,
    or_one,
    run_off,
    switched_off,
    take,
    vanished,
)


def _both_ways(distances: Array) -> Array:
    return np.concatenate([distances, -distances])


IN_ERRORS = 4.0 ** np.arange(-3, 14)
"""Distances in standard errors. A fall of second order begins below one of them, and ends before
the root of the signal-to-noise ratio. The rungs are close enough for one to land between."""

NEAR_RUNGS = slice(2, 6)
"""Those that are tried where evaluations are dear: the fall has begun by then."""

FACTORS = np.concatenate([1 + _both_ways(4.0 ** np.arange(-10, 2)), 4.0 ** _both_ways(np.r_[1:21])])
"""Multiples of a coordinate with no standard error: near 1, negative, and out by a unit."""

FEW_FACTORS = np.append([0.7, 0.97, 1.03, 1.3], 10.0 ** _both_ways(np.r_[1:13]))
"""The same where evaluations are dear."""

ANY_SIZE = 10.0 ** np.arange(-33, 34, 1.5)
"""Distances for a coordinate that is zero as well, so that nothing at all tells its unit."""

MAX_SINGLY = 8
"""How many directions of one fit are tried one by one. Mixtures stand for the rest."""

MIXTURES = 4
"""A product of two coordinates at zero falls only where both move, with the right signs."""

MAX_TRIAL_ENTRIES = 2**18
"""How many coordinates the points that are evaluated together may have in all."""


class Line(NamedTuple):
    """For some lanes, the points at these multiples of a direction from an origin."""

    lanes: Array
    origin: Array
    direction: Array
    distances: Array

    @classmethod
    def of_one_point(cls, lanes: Array, x: Array) -> "Line":
        return cls(lanes, x, np.zeros_like(x), np.zeros(1))


class Generator(NamedTuple):
    """One kind of restart.

    Attributes:
        name: The event that it leaves in a history.
        is_probe: Whether a point is of use only if it is lower already. Otherwise it is a start.
        is_global: Whether it looks far from the fit, so that once is enough.
    """

    name: str
    propose: Callable[[Task, CostFunction, Fits], Iterator[Line]]
    is_probe: bool = True
    is_global: bool = False


def best_proposals(
    task: Task, function: CostFunction, fits: Fits, generator: Generator, to_beat: Array
) -> Array:
    """The lowest point that a generator proposes for each fit, or else where the fit is."""
    best = fits.state.x.copy()
    lowest = to_beat.copy() if generator.is_probe else np.full_like(to_beat, np.inf)
    for lanes, origin, direction, distances in generator.propose(task, function, fits):
        together, each = max(1, MAX_TRIAL_ENTRIES // origin.size), np.arange(len(lanes))
        for some in np.split(distances, range(together, len(distances), together)):
            points = origin[:, None] + direction[:, None] * some[:, None]
            points = function.inside(points.reshape(len(best), -1))
            costs = function.value(np.tile(fits.rows[lanes], len(some)), points)
            places = costs.reshape(len(some), -1).argmin(axis=0) * len(lanes) + each
            is_lower = costs[places] < lowest[lanes]
            places, lower = places[is_lower], lanes[is_lower]
            lowest[lower], best[:, lower] = costs[places], points[:, places]
    return best


def _off_the_bounds(task: Task, function: CostFunction, fits: Fits) -> Iterator[Line]:
    """Inwards, from a start on a bound where the cost or its slope is not finite."""
    x, geometry = fits.state.x, task.geometry
    side, width = inward(x, geometry), geometry.upper - geometry.lower
    if (lanes := np.flatnonzero((fits.state.status == Status.NON_FINITE) & side.any(axis=0))).size:
        room = np.where(np.isfinite(width), width / 2, or_one(np.abs(x)))
        yield Line(lanes, x[:, lanes], (side * room)[:, lanes], ANY_SIZE[ANY_SIZE <= 1])


def _is_at_rest(function: CostFunction, fits: Fits) -> Array:
    """Which fits have ended by themselves, at a cost that could be lower."""
    has_ended = np.isin(fits.state.status, (Status.CONVERGED, Status.STALLED))
    return has_ended & ~function.tolerances(fits.state).is_least


def _each_and_mixed(x: Array, directions: Array, active: Array, distances: Array) -> Iterator[Line]:
    """Lines along the `active` directions, which are columns, or a step for each coordinate."""
    directions = np.where(active, directions, 0)
    counts, ranks = active.sum(axis=0), np.where(active, np.cumsum(active, axis=0) - 1, -1)
    weights = [(counts > rank, ranks == rank) for rank in range(min(counts.max(), MAX_SINGLY))]
    for number in range(MIXTURES) if counts.max() > 1 else ():
        # Signs by rank, so that the first directions meet in every combination.
        signs = (-1) ** (number >> ranks % 3 & 1)
        weights.append((counts > 1, active * signs * (1 + np.sin(7 * ranks + number) / 2)))
    for is_wanted, weight in weights:
        lanes = np.flatnonzero(is_wanted)
        steps = directions[..., lanes] * weight[:, lanes]
        yield Line(lanes, x[:, lanes], steps.sum(axis=1) if steps.ndim == 3 else steps, distances)


def _along_flat_axes(task: Task, function: CostFunction, fits: Fits) -> Iterator[Line]:
    """Off a maximum or a saddle, along the axes that the quadratic says nothing good about."""
    state, (directions, kinds) = fits.state, fits.free_axes
    scale = state.at.scale
    directions = np.where((scale == 0)[:, None] & (kinds == Curvature.FLAT), 0, directions)
    lengths = norm(directions * or_one(scale)[:, None])
    active = (kinds != Curvature.DETERMINED) & (lengths > 0) & _is_at_rest(function, fits)
    error = np.sqrt(or_one(function.tolerances(state).variance))
    directions = directions * (error / or_one(lengths))
    distances = IN_ERRORS if task.cost.is_cheap else IN_ERRORS[NEAR_RUNGS]
    return _each_and_mixed(state.x, directions, active, _both_ways(distances))


def _along_coordinates(task: Task, function: CostFunction, fits: Fits) -> Iterator[Line]:
    """Off a plateau, along the coordinates that have no effect here, or whose steps all fail."""
    state, geometry, x = fits.state, task.geometry, fits.state.x
    is_inert, is_resting = state.at.scale == 0, _is_at_rest(function, fits)
    free = movable(state, geometry, function.tolerances(state)) & is_resting
    is_stalled = free & (state.status == Status.STALLED)
    # What a bound has switched off stays so wherever it goes.
    is_dead = vanished(state) & on_bound(x, geometry).any(axis=0)
    doubtful = free & is_inert & ~is_dead
    doubtful |= function.may_hide_slope(fits.rows, x, fits.start) & is_resting
    if not task.cost.is_cheap:  # there will be no scan
        doubtful |= is_stalled | free & function.cost.hides_flat_axes(function.block, fits.rows, x)
    if doubtful.any():
        doubtful &= ~task.idle
    factors = FACTORS if task.cost.is_cheap else FEW_FACTORS
    newton = -state.at.gradient / or_one(state.at.scale) / or_one(state.at.scale)
    for active, unit, distances in (
        (is_stalled & ~is_inert, newton, OF_NEWTON_STEP),
        (doubtful & geometry.curved, np.ones_like(x), np.log(factors[factors > 0])),
        (doubtful & ~geometry.curved & (x != 0), x, factors - 1),
        (doubtful & ~geometry.curved & (x == 0), np.ones_like(x), _both_ways(ANY_SIZE)),
    ):
        yield from _each_and_mixed(x, unit, active, distances)


def _along_a_kink(task: Task, function: CostFunction, fits: Fits) -> Iterator[Line]:
    """Downhill along a crease, across which every step fails."""
    if (lanes := np.flatnonzero(may_be_on_kink(task, fits))).size:
        yield Line.of_one_point(lanes, bundle(function, take(fits, lanes)).lowest)


def _revived(task: Task, function: CostFunction, fits: Fits) -> Iterator[Line]:
    """With whatever has lost its effect put back at its start."""
    state, geometry = fits.state, task.geometry
    lost: Array = switched_off(state, geometry) | run_off(
        state, geometry, function.tolerances(state)
    )
    if (lanes := np.flatnonzero(lost.any(axis=0) & _is_at_rest(function, fits))).size:
        yield Line.of_one_point(lanes, np.where(lost, fits.start, state.x)[:, lanes])


def _scanned(task: Task, function: CostFunction, fits: Fits) -> Iterator[Line]:
    """The best start in a scan of every coordinate over many decades."""
    if (lanes := np.flatnonzero(is_worth_scanning(task, function, fits))).size:
        x = scanned(task, function, fits.rows[lanes], fits.start[:, lanes])
        yield Line.of_one_point(lanes, x)


GENERATORS = (
    Generator("off a bound", _off_the_bounds),
    Generator("off a saddle", _along_flat_axes),
    Generator("off a plateau", _along_coordinates),
    Generator("along a kink", _along_a_kink),
    Generator("revived", _revived, is_probe=False),
    Generator("scanned", _scanned, is_probe=False, is_global=True),
)
"""In the order in which they are tried: the cheap and the near before the dear and the far."""
