"""Points from which a fit that is not verified might do better.

A generator proposes lines of points. `best_proposals` evaluates them, and the loop fits again from
the lowest and keeps what ends lower. To add a restart, write a generator and list it at the end.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from leafwise.fitting.drivers._fits import Fits
from leafwise.fitting.drivers._kinks import bundle, may_be_on_kink
from leafwise.fitting.drivers._scan import is_worth_scanning, scanned
from leafwise.fitting.drivers._task import Task
from leafwise.fitting.evaluators import CostFunction
from leafwise.solvers import (
    BESIDE,
    MAX_SINGLY,
    Array,
    Probe,
    Status,
    along_coordinates,
    along_flat_axes,
    inert,
    is_at_rest,
    line_weights,
    lines_wanted,
    movable,
    off_the_bounds,
    or_one,
    revived,
    take,
)

MAX_TRIAL_ENTRIES = 2**18
"""How many coordinates the points that are evaluated together may have in all."""

TIE = 1e-9
"""Of the points of a line whose costs are within this share of the least, the first is taken."""


class Line(NamedTuple):
    """For some lanes, the points at these multiples of a direction from an origin.

    The multiples may differ by lane.
    """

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
            points = origin[:, None] + direction[:, None] * some.reshape(len(some), -1)
            points = function.inside(fits.rows[lanes], points.reshape(len(best), -1))
            costs = function.value(np.tile(fits.rows[lanes], len(some)), points)
            ladder = costs.reshape(len(some), -1)
            least = ladder.min(axis=0)
            places = (ladder <= least + TIE * np.abs(least)).argmax(axis=0) * len(lanes) + each
            is_lower = costs[places] < lowest[lanes]
            places, lower = places[is_lower], lanes[is_lower]
            lowest[lower], best[:, lower] = costs[places], points[:, places]
    return best


def _lines(x: Array, *probes: Probe) -> Iterator[Line]:
    for directions, active, distances in probes:
        is_wanted = lines_wanted(active)
        for line in np.flatnonzero(is_wanted.any(axis=1)):
            lanes = np.flatnonzero(is_wanted[line])
            weights = line_weights(active[:, lanes], line)
            steps = np.where(weights != 0, directions[..., lanes], 0) * weights
            steps = steps.sum(axis=1) if steps.ndim == 3 else steps
            yield Line(lanes, x[:, lanes], steps, distances)


def _off_the_bounds(task: Task, function: CostFunction, fits: Fits) -> Iterator[Line]:
    return _lines(fits.state.x, off_the_bounds(fits.state, function.geometry_of(fits.rows)))


def _along_flat_axes(task: Task, function: CostFunction, fits: Fits) -> Iterator[Line]:
    state, tolerances = fits.state, function.tolerances(fits.state)
    probe = along_flat_axes(state, fits.free_axes, tolerances, is_cheap=task.is_cheap)
    return _lines(state.x, probe)


def _along_coordinates(task: Task, function: CostFunction, fits: Fits) -> Iterator[Line]:
    state, geometry, x = fits.state, function.geometry_of(fits.rows), fits.state.x
    tolerances = function.tolerances(state)
    free = movable(state, geometry, tolerances) & is_at_rest(state, tolerances)
    doubtful = blind = free & inert(state, geometry, tolerances)
    if not task.is_small:  # there will be no scan
        is_hidden = function.cost.hides_flat_axes(function.block, fits.rows, x)
        doubtful = blind | free & ((state.status == Status.STALLED) | is_hidden)
    doubtful = doubtful | function.may_hide_fall(fits.rows, state, fits.start)
    if doubtful.any():
        doubtful &= ~task.idle
    # On a maximum there is a standard error to go by.
    is_level = doubtful & free & ~blind & (state.at.gradient == 0)
    doubtful, is_cheap = doubtful & ~is_level, task.is_cheap
    errors = np.sqrt(tolerances.variance) / or_one(state.at.scale)
    yield from _lines(x, Probe(errors, is_level, BESIDE))
    yield from _lines(
        x, *along_coordinates(state, geometry, tolerances, doubtful, is_cheap=is_cheap)
    )
    positions = blind & doubtful & ~geometry.curved & (not task.is_small)
    for i in np.flatnonzero(positions.any(axis=1))[:MAX_SINGLY]:
        lanes, axis = np.flatnonzero(positions[i]), np.arange(len(x))[:, None] == i
        if (places := task.abscissae(function, fits.rows[lanes])).size:
            yield Line(lanes, np.where(axis, 0, x[:, lanes]), axis * 1.0, places)


def _along_a_kink(task: Task, function: CostFunction, fits: Fits) -> Iterator[Line]:
    """Downhill along a crease, across which every step fails."""
    if (lanes := np.flatnonzero(may_be_on_kink(task, fits))).size:
        yield Line.of_one_point(lanes, bundle(function, take(fits, lanes)).lowest)


def _revived(task: Task, function: CostFunction, fits: Fits) -> Iterator[Line]:
    x = revived(
        fits.state, fits.start, function.geometry_of(fits.rows), function.tolerances(fits.state)
    )
    if (lanes := np.flatnonzero((x != fits.state.x).any(axis=0))).size:
        yield Line.of_one_point(lanes, x[:, lanes])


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
