"""What the point where a fit has stopped really is."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from leafwise.solvers._arrays import (
    anywhere,
    for_each,
    norm,
    or_one,
    rungs,
    total,
    transposed,
    weighted,
)
from leafwise.solvers._edges import FADED, movable, on_bound, run_off, switched_off
from leafwise.solvers._namespace import Array, Index, namespace
from leafwise.solvers._normal import NormalEquations
from leafwise.solvers._projection import project
from leafwise.solvers._quadratic import Curvature, Eigenbasis
from leafwise.solvers._state import Geometry, State, persevere
from leafwise.solvers._status import RUNNING, Status
from leafwise.solvers._tolerances import CostTolerances

DETECTED = 3.0
"""A coordinate within this many standard errors of zero has not been detected."""

CLOSE = 0.5
"""In standard errors. A fit this close to its promised minimum can change no conclusion."""

VANISHING = 40.0
"""How far a logarithmic coordinate falls for its entry to vanish beside what it was."""

FADED_AXIS = 1e4
"""An axis whose error is this many times what the start promised may have no end."""

BACK = 0.999
"""The share of the way to the origin by which a fit is taken back. The origin may be a pole."""

UNUSUAL, MOST_CORRELATION = 4.0, 0.5
"""Residuals are not noise if their mean, their largest or the correlation of neighbours is this
many deviations from what noise gives. A few points cannot be, so the correlation is capped too."""


class Leftover(NamedTuple):
    """Whether a fit that gets nowhere has an idle part, and then whether only noise is left."""

    is_idle: Array
    is_only_noise: Array


def verdict(
    state: State,
    axes: Eigenbasis,
    geometry: Geometry,
    tolerances: CostTolerances,
    is_stationary: Array,
    leader: Array,
    examine: Callable[[Array], Leftover],
) -> tuple[State, Array]:
    """The state with its status, which is `RUNNING` if more steps are worthwhile.

    Also gives the coordinate that has run off or along which the cost falls, or -1.

    Args:
        is_stationary: Which fits have converged, or lie at a minimum on a kink.
        leader: What `receding` has found.
        examine: Is given the flags of the fits that get nowhere, and finds nothing in the rest.
    """
    xp = namespace(state.x)
    downhill = xp.where(axes.kinds == Curvature.DOWNHILL, abs(axes.directions), 0).sum(axis=1)
    # A direction that leaves the box is no way down.
    leaves_box = anywhere(downhill * (on_bound(state.x, geometry) & ~geometry.held))
    is_saddle = is_stationary & anywhere(downhill) & ~leaves_box
    lost = run_off(state, geometry, tolerances)
    steepest = xp.where(is_saddle, (downhill * or_one(state.at.scale)).argmax(axis=0), -1)
    status = xp.where(is_saddle, Status.SADDLE, Status.CONVERGED)
    status = xp.where(is_stationary, xp.where(anywhere(lost), Status.STALLED, status), state.status)
    culprit = xp.where(anywhere(lost), lost.argmax(axis=0), steepest)
    recedes = (status == Status.CONVERGED) & (leader >= 0)
    status, culprit = xp.where(recedes, Status.STALLED, status), xp.where(recedes, leader, culprit)

    # A fit that gets nowhere has either nothing but noise to follow, or a hard valley before it.
    is_creeping = status == Status.WEAK_SIGNAL
    is_aimless = (status == RUNNING) & detects_little(state, axes, geometry, tolerances)
    left = examine(is_creeping | is_aimless | (status == Status.STALLED) & (culprit >= 0))
    status = xp.where(is_creeping, xp.where(left.is_idle, Status.STALLED, RUNNING), status)
    status = xp.where(left.is_only_noise, Status.WEAK_SIGNAL, status)
    return persevere(state, is_creeping & ~left.is_idle)._replace(status=status), culprit


def receding(
    state: State,
    start: Array,
    axes: Eigenbasis,
    geometry: Geometry,
    tolerances: CostTolerances,
    value: Callable[[Array], Array],
    *,
    has_all_axes: bool = True,
) -> Array:
    """The coordinate that leads each fit towards a minimum at infinity, or -1.

    The cost of a logistic regression whose classes do not overlap is then level ahead, and rises
    behind. Along a valley that the data leave undetermined, it does the same on both sides.
    `value` gives the cost at points, which are columns with the lanes running fastest.
    """
    xp, x, (directions, kinds) = namespace(state.x), state.x, axes
    scale, largest = or_one(state.at.scale), state.history.largest_scale
    has_faded = (norm(directions * largest[:, None]) > FADED_AXIS) | (kinds == Curvature.FLAT)
    has_faded &= anywhere(directions)
    basis = xp.where(has_faded, directions * scale[:, None], 0)
    basis = basis / or_one(norm(basis))
    way = (x - start) * xp.where(anywhere(start == 0), BACK, 1)
    along_axes = weighted(transposed(basis), weighted(basis, way * scale)) / scale
    is_suspect = anywhere(has_faded) | (not has_all_axes)
    steps = xp.stack([along_axes, way * switched_off(state, geometry), BACK * x * is_suspect])
    is_endless = xp.where(
        steps > 0,
        geometry.open_above & xp.isinf(geometry.upper),
        geometry.open_below & xp.isinf(geometry.lower),
    )
    steps = xp.where(is_endless & ~geometry.held, steps, 0)
    level = state.at.cost + tolerances.significant

    def test(i: Index, leader: Array) -> Array:
        ends = xp.stack([x + steps[i], x - steps[i]], axis=1)
        ahead, behind = value(ends.reshape(len(x), -1)).reshape(ends.shape[1:])
        recedes = anywhere(steps[i]) & (leader < 0) & (ahead <= level) & ~(behind <= level)
        return xp.where(recedes, abs(steps[i] * or_one(largest)).argmax(axis=0), leader)

    return for_each(steps != 0, test, xp.full(level.shape, -1, int))


def detects_little(
    state: State, axes: Eigenbasis, geometry: Geometry, tolerances: CostTolerances
) -> Array:
    """Which fits have little left to gain, and determine under half of their coordinates."""
    xp = namespace(state.x)
    errors = norm(xp.where(axes.kinds == Curvature.DETERMINED, axes.directions, 0), axis=1)
    is_moving = movable(state, geometry, tolerances) & (state.at.scale > 0)
    is_detected = geometry.size(state.x) > DETECTED * errors * xp.sqrt(tolerances.variance)
    return (2 * total(is_moving & is_detected) < total(is_moving)) & (state.distance <= CLOSE)


def has_idle_part(
    state: State,
    geometry: Geometry,
    chance: Array,
    candidates: Array,
    bordered: Callable[[Array], Array],
    inside: Callable[[Array], Array],
) -> Array:
    """Which fits have a part, such as a peak, that explains no more than `chance`.

    A part is a coordinate whose zero switches others off. It is idle if the rest can make up for
    its loss. This is the likelihood-ratio test, with one Gauss-Newton step for the smaller model.
    """
    xp, before = namespace(state.x), state.at.scale
    zeros = xp.where(geometry.logarithmic(state.x), state.x - VANISHING, 0)

    def test(i: Index, is_idle: Array) -> Array:
        others = rungs(np.arange(len(zeros)), chance) != i
        x = inside(xp.where(others, state.x, zeros))
        found = bordered(x)
        is_off = others & (before > 0) & (NormalEquations.quadratic(found).scale <= FADED * before)
        rise = project(found, x, others & ~is_off).cost - state.at.cost
        return is_idle | anywhere(is_off) & (rise <= chance)

    return for_each(candidates, test, _has_died(state, geometry))


def has_faint_coordinate(
    state: State, geometry: Geometry, chance: Array, candidates: Array
) -> Array:
    """What stands in for `has_idle_part` where evaluations are dear."""
    is_faint = (geometry.size(state.x) * state.at.scale) ** 2 <= chance
    return _has_died(state, geometry) | anywhere(is_faint & candidates)


def _has_died(state: State, geometry: Geometry) -> Array:
    return total(switched_off(state, geometry)) > 1


def is_noise(residuals: Array, count: Array | int) -> Array:
    """Whether residuals, of which `count` are not left out as zeros, could be noise alone."""
    xp, unit = namespace(residuals), residuals / norm(residuals)
    is_white = total(unit[1:] * unit[:-1]) < xp.minimum(UNUSUAL / count**0.5, MOST_CORRELATION)
    is_centred = abs(total(unit)) < xp.minimum(UNUSUAL, MOST_CORRELATION * count**0.5)
    is_plausible: Array = (
        is_white & is_centred & (count * (unit**2).max(axis=0) < UNUSUAL**2 + 2 * xp.log(count))
    )
    return is_plausible
