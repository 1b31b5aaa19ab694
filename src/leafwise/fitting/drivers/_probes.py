"""Try the cost itself along directions that its quadratic says nothing about."""

from collections.abc import Iterator

import numpy as np

from leafwise.fitting.drivers._search import Search, Stopped
from leafwise.fitting.drivers._steep_bounds import inward
from leafwise.solvers import (
    NEGLIGIBLE,
    Array,
    Curvature,
    State,
    Status,
    norm,
    on_bound,
    or_one,
    put,
    take,
    vanished,
)

IN_ERRORS = 4.0 ** np.arange(-1, 14)
"""Distances in standard errors. A fall of second order begins below one of them, and ends before
the root of the signal-to-noise ratio. The rungs are close enough for one to land between."""

IN_OWN_SIZE = 4.0 ** np.arange(-10, 8)
"""Distances as a share of a coordinate, for one that has no effect and so no standard error."""

ANY_SIZE = 10.0 ** np.arange(-33, 34, 1.5)
"""Distances for a coordinate that is zero as well, so that nothing at all tells its unit."""

OF_NEWTON_STEP = 4.0 ** -np.arange(28)
"""Shares of a Newton step, down to its last digit."""

MAX_SINGLY = 8
"""How many directions of one fit are tried one by one. Mixtures stand for the rest."""

MIXTURES = 4
"""A product of two coordinates at zero falls only where both move, with the right signs."""

MAX_TRIAL_ENTRIES = 2**18
"""How many coordinates the points that are evaluated together may have in all."""


def significant(search: Search, state: State) -> Array:
    """The smallest fall in cost that is worth starting again for."""
    tolerances = search.tolerances(state)
    return np.maximum(NEGLIGIBLE * tolerances.variance, 10 * tolerances.resolution)


def lowest_along(
    search: Search, rows: Array, x: Array, direction: Array, distances: Array
) -> tuple[Array, Array]:
    """The lowest cost at these multiples of a direction, and where it is."""
    lowest, best, lanes = np.full(len(rows), np.inf), x, np.arange(len(rows))
    together = max(1, MAX_TRIAL_ENTRIES // x.size)
    for some in np.split(distances, range(together, len(distances), together)):
        trials = search.inside(
            (x[:, None] + direction[:, None] * some[:, None]).reshape(len(x), -1)
        )
        costs = search.cost(np.tile(rows, len(some)), trials).reshape(len(some), -1)
        costs = np.where(np.isfinite(costs), costs, np.inf)
        places = costs.argmin(axis=0) * len(rows) + lanes
        best = np.where(costs.flat[places] < lowest, trials[:, places], best)
        lowest = np.minimum(lowest, costs.flat[places])
    return lowest, best


def both_ways(distances: Array) -> Array:
    """The distances, forwards first."""
    return np.concatenate([distances, -distances])


def _each_and_mixed(directions: Array, active: Array) -> Iterator[tuple[Array, Array]]:
    """Some lanes and a direction for each, from among the `active` columns."""
    counts, order = active.sum(axis=0), np.argsort(~active, axis=0, kind="stable")
    for rank in range(min(counts.max(), MAX_SINGLY)):
        lanes = np.flatnonzero(counts > rank)
        yield lanes, directions[:, order[rank, lanes], lanes]
    lanes = np.flatnonzero(counts > 1)
    for number in range(MIXTURES) if lanes.size else ():
        # Signs by rank, so that the first directions meet in every combination.
        rank = np.cumsum(active[:, lanes], axis=0) - 1
        weights = (1 + np.sin(7 * rank + number) / 2) * (-1) ** (number >> rank % 3 & 1)
        mixed = np.where(active[:, lanes], directions[..., lanes] * weights, 0)
        yield lanes, mixed.sum(axis=1)


def _lines(search: Search, rows: Array, stopped: Stopped) -> Iterator[tuple[Array, Array, Array]]:
    """Some lanes, a direction for each, and how far along it to look."""
    state, (directions, kinds), geometry = stopped.state, stopped.loose, search.geometry
    tolerances, scale = search.tolerances(state), state.at.scale
    can_fall = (state.status == Status.CONVERGED) | (state.status == Status.STALLED)
    can_fall &= ~tolerances.is_least
    inert = scale == 0
    directions = np.where(inert[:, None] & (kinds == Curvature.FLAT), 0, directions)
    lengths = norm(directions * or_one(scale)[:, None])
    active = (kinds != Curvature.DETERMINED) & (lengths > 0) & can_fall
    directions = directions * (np.sqrt(or_one(tolerances.variance)) / or_one(lengths))
    for lanes, direction in _each_and_mixed(directions, active):
        yield lanes, direction, both_ways(IN_ERRORS)

    # A step that fails as a whole may work for one coordinate, such as an amplitude.
    alone = (state.status == Status.STALLED) & search.movable(state) & ~inert & can_fall
    if alone.any():
        newton = np.eye(len(scale))[..., None] * (
            -state.at.gradient / or_one(scale) / or_one(scale)
        )
        for lanes, direction in _each_and_mixed(newton, alone):
            yield lanes, direction, OF_NEWTON_STEP

    # What a bound has switched off stays so wherever it goes. That is a matter for `revive`.
    is_dead = vanished(state) & on_bound(state.x, geometry).any(axis=0)
    unknown = inert & search.movable(state) & ~is_dead | search.is_singular(rows, state)
    unknown &= can_fall
    if unknown.any():
        unknown &= ~search.task.unread[:, None]
        size = geometry.size(state.x)
        units = np.eye(len(size))[..., None] * or_one(size)
        for active, distances in (
            (unknown & (size > 0), IN_OWN_SIZE),
            (unknown & (size == 0), ANY_SIZE),
        ):
            for lanes, direction in _each_and_mixed(units, active):
                yield lanes, direction, both_ways(distances)


def leave_flat_places(search: Search, rows: Array, stopped: Stopped) -> tuple[Array, Stopped]:
    """Carry on from maxima, saddles and plateaus, where the gradient vanishes too."""
    state = stopped.state
    lowest, best = state.at.cost - significant(search, state), state.x.copy()
    for lanes, direction, distances in _lines(search, rows, stopped):
        cost, x = lowest_along(search, rows[lanes], state.x[:, lanes], direction, distances)
        lower = cost < lowest[lanes]
        lowest[lanes[lower]], best[:, lanes[lower]] = cost[lower], x[:, lower]
    return restarted(search, rows, stopped, best)


def restarted(search: Search, rows: Array, stopped: Stopped, x: Array) -> tuple[Array, Stopped]:
    """The lanes in which `x` is another point, and where all stop if those carry on from it."""
    lanes = np.flatnonzero((x != stopped.state.x).any(axis=0))
    if not lanes.size:
        return lanes, stopped
    return lanes, put(
        stopped, lanes, search.again(rows[lanes], take(stopped.state, lanes), x[:, lanes])
    )


def off_the_bounds(search: Search, rows: Array, x: Array, is_stuck: Array) -> Array:
    """The best point inside, for starts on a bound where the cost or its slope is not finite."""
    geometry = search.geometry
    side = inward(x, geometry)
    lanes, x = np.flatnonzero(is_stuck & side.any(axis=0)), x.copy()
    if lanes.size:
        width = geometry.upper - geometry.lower
        size = np.where(np.isfinite(width), width / 2, or_one(np.abs(x[:, lanes])))
        distances = ANY_SIZE[ANY_SIZE <= 1]
        x[:, lanes] = lowest_along(
            search, rows[lanes], x[:, lanes], side[:, lanes] * size, distances
        )[1]
    return x


def start_inside(search: Search, rows: Array, stopped: Stopped) -> tuple[Array, Stopped]:
    """Start again just inside a bound on which the fit could not begin."""
    state = stopped.state
    x = off_the_bounds(search, rows, state.x, state.status == Status.NON_FINITE)
    return restarted(search, rows, stopped, x)
