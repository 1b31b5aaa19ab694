"""The verdict on fits that have stopped, and that no restart has moved."""

import numpy as np

from leafwise.fitting.drivers._fits import Fits
from leafwise.fitting.drivers._kinks import bundle, may_be_on_kink
from leafwise.fitting.drivers._task import Task
from leafwise.fitting.evaluators import CostFunction
from leafwise.fitting.objectives import Remainder
from leafwise.solvers import (
    FADED,
    RUNNING,
    Array,
    Curvature,
    Normal,
    Status,
    at_edge,
    movable,
    norm,
    on_bound,
    or_one,
    persevere,
    project,
    run_off,
    switched_off,
    take,
    transposed,
    verdict,
    weighted,
)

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


def diagnose(task: Task, function: CostFunction, fits: Fits) -> Fits:
    """The fits with their statuses and culprits. `RUNNING` says that more steps are worthwhile."""
    state, geometry = fits.state, task.geometry
    tolerances, is_kink_minimum = function.tolerances(state), np.zeros(len(fits.rows), bool)
    if (lanes := np.flatnonzero(may_be_on_kink(task, fits))).size:
        is_kink_minimum[lanes] = bundle(function, take(fits, lanes)).is_minimum
    status, culprit = verdict(state, fits.free_axes, is_kink_minimum, geometry, tolerances)
    if (lanes := np.flatnonzero((status == Status.CONVERGED) & ~tolerances.is_least)).size:
        culprit[lanes] = _receding(task, function, take(fits, lanes))
        status[lanes[culprit[lanes] >= 0]] = Status.STALLED

    # A fit that gets nowhere has either nothing but noise to follow, or a hard valley before it.
    is_creeping = status == Status.WEAK_SIGNAL
    is_aimless = (status == RUNNING) & _detects_little(function, fits)
    is_lost = (status == Status.STALLED) & (culprit >= 0)
    status[is_creeping] = RUNNING
    if (lanes := np.flatnonzero(is_creeping | is_aimless | is_lost)).size:
        lanes = lanes[_has_idle_part(task, function, take(fits, lanes))]
    if lanes.size:
        left = function.remainder(fits.rows[lanes], state.x[:, lanes])
        is_empty = (left == Remainder.NOISE) | (left == Remainder.UNKNOWN) & is_creeping[lanes]
        status[lanes[is_creeping[lanes]]] = Status.STALLED
        status[lanes[is_empty]] = Status.WEAK_SIGNAL
    state = persevere(state, is_creeping & (status == RUNNING))
    return fits._replace(state=state, culprit=culprit).ending(status)


def pinned_coordinates(function: CostFunction, fits: Fits) -> Array:
    """Which lie on a bound, or have reached the edge of their bijector's domain."""
    geometry = function.geometry
    pinned = on_bound(fits.state.x, geometry)
    if (lanes := np.flatnonzero(~fits.is_verified)).size:
        state = take(fits.state, lanes)
        tolerances = function.tolerances(state)
        is_lost = run_off(state, geometry, tolerances)
        pinned[:, lanes] |= at_edge(state, geometry, tolerances) & ~is_lost
    return pinned & ~geometry.held


def _receding(task: Task, function: CostFunction, fits: Fits) -> Array:
    """The coordinate that leads each fit towards a minimum at infinity, or -1.

    The cost of a logistic regression whose classes do not overlap is then level ahead, and rises
    behind. Along a valley that the data leave undetermined, it does the same on both sides.
    """
    state, geometry, (directions, kinds) = fits.state, task.geometry, fits.free_axes
    tolerances, scale = function.tolerances(state), or_one(state.at.scale)
    has_faded = norm(directions * state.history.largest_scale[:, None]) > FADED_AXIS
    has_faded = (has_faded | (kinds == Curvature.FLAT)) & directions.any(axis=0)
    basis = np.where(has_faded, directions * scale[:, None], 0)
    basis, way = basis / or_one(norm(basis)), state.x - fits.start
    along_axes = weighted(transposed(basis), weighted(basis, way * scale)) / scale
    is_suspect = has_faded.any(axis=0) | task.options.is_first_order
    culprit, level = np.full(len(fits.rows), -1), state.at.cost + tolerances.significant
    ways = along_axes, way * switched_off(state, geometry), BACK * state.x * is_suspect
    for step in ways:
        is_endless = np.where(
            step > 0,
            geometry.open_above & np.isinf(geometry.upper),
            geometry.open_below & np.isinf(geometry.lower),
        )
        step = np.where(is_endless & ~geometry.held, step, 0)
        lanes = np.flatnonzero(step.any(axis=0) & (culprit < 0))
        for share, is_wanted in ((1, np.less_equal), (-1, np.greater)):
            if lanes.size:
                x = function.inside((state.x + share * step)[:, lanes])
                lanes = lanes[is_wanted(function.value(fits.rows[lanes], x), level[lanes])]
        culprit[lanes] = np.abs(step * or_one(state.history.largest_scale))[:, lanes].argmax(axis=0)
    return culprit


def _detects_little(function: CostFunction, fits: Fits) -> Array:
    """Which fits have little left to gain, and determine under half of their coordinates."""
    state, (directions, kinds) = fits.state, fits.free_axes
    geometry, tolerances = function.geometry, function.tolerances(state)
    errors = norm(np.where(kinds == Curvature.DETERMINED, directions, 0), axis=1)
    is_moving = movable(state, geometry, tolerances) & (state.at.scale > 0)
    is_detected = geometry.size(state.x) > DETECTED * errors * np.sqrt(tolerances.variance)
    is_few = 2 * (is_moving & is_detected).sum(axis=0) < is_moving.sum(axis=0)
    return is_few & (state.distance <= CLOSE)


def _has_idle_part(task: Task, function: CostFunction, fits: Fits) -> Array:
    """Which fits have a part, such as a peak, that explains no more than noise could.

    A part is a coordinate whose zero switches others off. It is idle if the rest can make up for
    its loss. This is the likelihood-ratio test, with one Gauss-Newton step for the smaller model.
    """
    state, geometry = fits.state, task.geometry
    chance = function.cost.kind.chance_gain(state)
    has_died = switched_off(state, geometry).sum(axis=0) > 1
    if not task.is_small:
        is_faint = (geometry.size(state.x) * state.at.scale) ** 2 <= chance
        return has_died | (is_faint & ~task.idle).any(axis=0)
    is_idle, scale = has_died, function.block.residual_scale[fits.rows]
    zeros = np.where(geometry.logarithmic(state.x), state.x - VANISHING, 0)
    for i in np.flatnonzero(~task.idle):
        if not (lanes := np.flatnonzero(~is_idle)).size:
            break
        others, before = np.arange(len(zeros))[:, None] != i, state.at.scale[:, lanes]
        x = function.inside(np.where(others, state.x[:, lanes], zeros[:, lanes]))
        bordered = function.bordered(fits.rows[lanes], x) / scale[lanes] / scale[lanes]
        is_off = others & (before > 0) & (Normal.quadratic(bordered).scale <= FADED * before)
        rise = project(bordered, x, others & ~is_off).cost - state.at.cost[lanes]
        is_idle[lanes] = is_off.any(axis=0) & (rise <= chance[lanes])
    return is_idle
