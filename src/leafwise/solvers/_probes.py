"""Lines along which the cost may fall, though the quadratic shows no way down."""

from typing import NamedTuple

import numpy as np

from leafwise.solvers._arrays import anywhere, norm, or_one, rungs, total
from leafwise.solvers._edges import movable, on_bound, run_off, switched_off, vanished
from leafwise.solvers._namespace import Array, Index, namespace
from leafwise.solvers._quadratic import Curvature, Eigenbasis
from leafwise.solvers._state import Geometry, State
from leafwise.solvers._status import Status
from leafwise.solvers._steep_bounds import inward
from leafwise.solvers._tolerances import CostTolerances


def _both_ways(distances: Array) -> Array:
    return np.concatenate([distances, -distances])


IN_ERRORS = 4.0 ** np.arange(-3, 14)
"""Distances in standard errors. A fall of second order begins below one of them, and ends before
the root of the signal-to-noise ratio. The rungs are close enough for one to land between."""

FEW_ERRORS = np.array([0.25, -1, 4, -16])
"""The same where evaluations are dear. The fall has begun by then, and is the same both ways."""

BESIDE = np.array([-0.25, 0.25])
"""Distances in standard errors at which the cost must bear out a determined axis. `J'J` leaves out
the curvature of the residuals, which can turn a minimum into a maximum."""

FACTORS = np.concatenate([1 + _both_ways(4.0 ** np.arange(-10, 2)), 4.0 ** _both_ways(np.r_[1:21])])
"""Multiples of a coordinate with no standard error: near 1, negative, and out by a unit."""

FEW_FACTORS = np.append([0.7, 0.97, 1.03, 1.3], 10.0 ** _both_ways(np.r_[1:13]))
"""The same where evaluations are dear."""

ANY_SIZE = 10.0 ** np.append(0, np.outer(np.arange(1.5, 34, 1.5), [-1, 1]))
"""Distances for a coordinate that is zero as well, so that nothing at all tells its unit. Those
near 1 come first, and so win a tie."""

OF_NEWTON_STEP = 4.0 ** -np.arange(28)
"""Shares of a Newton step, down to its last digit."""

MAX_SINGLY = 8
"""How many directions of one fit are tried one by one. Mixtures stand for the rest."""

MIXTURES = 4
"""A product of two coordinates at zero falls only where both move, with the right signs."""


class Probe(NamedTuple):
    """The points at these distances along each `active` direction, and along mixtures of them.

    Attributes:
        directions: Columns, or else a step for each coordinate.
    """

    directions: Array
    active: Array
    distances: Array


def lines_wanted(active: Array) -> Array:
    """Which of a probe's lines there are: one for each active direction, and then the mixtures."""
    count = total(active)
    return count > rungs(np.append(np.arange(MAX_SINGLY), np.ones(MIXTURES, int)), count)


def line_weights(active: Array, line: Index) -> Array:
    """How much of each direction there is in the line of this number."""
    xp, mixture = namespace(active), line - MAX_SINGLY
    ranks = xp.cumsum(active, axis=0) - 1
    # Signs by rank, so that the first directions meet in every combination.
    mixed = (1 - 2 * (mixture >> ranks % 3 & 1)) * (1 + xp.sin(7 * ranks + mixture) / 2)
    return xp.where(active, xp.where(mixture < 0, ranks == line, mixed), 0)


def is_at_rest(state: State, tolerances: CostTolerances) -> Array:
    """Which fits have ended by themselves, at a cost that could be lower."""
    has_ended = (state.status == Status.CONVERGED) | (state.status == Status.STALLED)
    is_resting: Array = has_ended & ~tolerances.is_least
    return is_resting


def off_the_bounds(state: State, geometry: Geometry) -> Probe:
    """Inwards, from a start on a bound where the cost or its slope is not finite."""
    xp, side, width = namespace(state.x), inward(state.x, geometry), geometry.upper - geometry.lower
    room = xp.where(xp.isfinite(width), width / 2, or_one(abs(state.x)))
    active = (side != 0) & (state.status == Status.NON_FINITE)
    return Probe(side * room, active, ANY_SIZE[ANY_SIZE <= 1])


def along_flat_axes(
    state: State, axes: Eigenbasis, tolerances: CostTolerances, *, is_cheap: bool
) -> Probe:
    """Off a maximum or a saddle, along the axes that the quadratic says nothing good about."""
    xp, scale, (directions, kinds) = namespace(state.x), state.at.scale, axes
    directions = xp.where((scale == 0)[:, None] & (kinds == Curvature.FLAT), 0, directions)
    lengths = norm(directions * or_one(scale)[:, None])
    active = (kinds != Curvature.DETERMINED) & (lengths > 0) & is_at_rest(state, tolerances)
    directions = directions * (xp.sqrt(or_one(tolerances.variance)) / or_one(lengths))
    return Probe(directions, active, _both_ways(IN_ERRORS) if is_cheap else FEW_ERRORS)


def inert(state: State, geometry: Geometry, tolerances: CostTolerances) -> Array:
    """Which coordinates have no effect here, but may have one elsewhere."""
    effect = state.at.scale * geometry.size(state.x)
    is_slight = (effect > 0) & (effect**2 <= geometry.eps * tolerances.variance)
    has_never_counted = is_slight & ~switched_off(state, geometry)
    # What a bound has switched off stays so wherever it goes.
    is_dead = vanished(state) & anywhere(on_bound(state.x, geometry))
    is_inert: Array = has_never_counted | (state.at.scale == 0) & ~is_dead
    return is_inert


def along_coordinates(
    state: State, geometry: Geometry, tolerances: CostTolerances, doubtful: Array, *, is_cheap: bool
) -> list[Probe]:
    """Off a plateau, along the `doubtful` coordinates and those whose steps all fail."""
    x, at, ones = state.x, state.at, namespace(state.x).ones_like(state.x)
    is_resting, factors = is_at_rest(state, tolerances), FACTORS if is_cheap else FEW_FACTORS
    is_stalled = movable(state, geometry, tolerances) & (state.status == Status.STALLED)
    newton, doubtful = -at.gradient / or_one(at.scale) / or_one(at.scale), doubtful & is_resting
    return [
        Probe(newton, is_stalled & is_resting & (at.scale != 0), OF_NEWTON_STEP),
        Probe(ones, doubtful & geometry.curved, np.log(factors[factors > 0])),
        Probe(x, doubtful & ~geometry.curved & (x != 0), factors - 1),
        Probe(ones, doubtful & ~geometry.curved & (x == 0), _both_ways(ANY_SIZE)),
    ]


def revived(state: State, start: Array, geometry: Geometry, tolerances: CostTolerances) -> Array:
    """The point with whatever has lost its effect put back at its start."""
    lost = switched_off(state, geometry) | run_off(state, geometry, tolerances)
    return namespace(start).where(lost & is_at_rest(state, tolerances), start, state.x)
