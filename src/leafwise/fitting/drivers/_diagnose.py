"""The verdict on fits that have stopped, and that no restart has moved."""

import functools

import numpy as np

from leafwise.fitting.drivers._fits import Fits
from leafwise.fitting.drivers._kinks import bundle, may_be_on_kink
from leafwise.fitting.drivers._task import Task
from leafwise.fitting.evaluators import CostFunction
from leafwise.fitting.objectives import Remainder
from leafwise.solvers import (
    Array,
    Leftover,
    Status,
    at_edge,
    has_faint_coordinate,
    has_idle_part,
    on_bound,
    receding,
    run_off,
    take,
    verdict,
)


def diagnose(task: Task, function: CostFunction, fits: Fits) -> Fits:
    """The fits with their statuses and culprits. `RUNNING` says that more steps are worthwhile."""
    tolerances, is_kink_minimum = function.tolerances(fits.state), np.zeros(len(fits.rows), bool)
    if (lanes := np.flatnonzero(may_be_on_kink(task, fits))).size:
        is_kink_minimum[lanes] = bundle(function, take(fits, lanes)).is_minimum
    is_stationary = (fits.state.status == Status.CONVERGED) | is_kink_minimum
    leader = np.full(len(fits.rows), -1)
    if (lanes := np.flatnonzero(is_stationary & ~tolerances.is_least)).size:
        leader[lanes] = _receding(task, function, take(fits, lanes))
    examine = functools.partial(_leftover, task, function, fits)
    state, culprit = verdict(
        fits.state,
        fits.free_axes,
        function.geometry_of(fits.rows),
        tolerances,
        is_stationary,
        leader,
        examine,
    )
    return fits._replace(state=state, culprit=culprit)


def pinned_coordinates(function: CostFunction, fits: Fits) -> Array:
    """Which lie on a bound, or have reached the edge of their bijector's domain."""
    pinned = on_bound(fits.state.x, function.geometry_of(fits.rows))
    if (lanes := np.flatnonzero(~fits.is_verified)).size:
        state, geometry = take(fits.state, lanes), function.geometry_of(fits.rows[lanes])
        tolerances = function.tolerances(state)
        is_lost = run_off(state, geometry, tolerances)
        pinned[:, lanes] |= at_edge(state, geometry, tolerances) & ~is_lost
    return pinned & ~function.geometry.held


def _receding(task: Task, function: CostFunction, fits: Fits) -> Array:
    def value(x: Array) -> Array:
        return function.value(np.resize(fits.rows, x.shape[1]), function.inside(fits.rows, x))

    state, tolerances = fits.state, function.tolerances(fits.state)
    return receding(
        state,
        fits.start,
        fits.free_axes,
        function.geometry_of(fits.rows),
        tolerances,
        value,
        has_all_axes=not task.options.is_first_order,
    )


def _leftover(task: Task, function: CostFunction, fits: Fits, is_suspect: Array) -> Leftover:
    is_idle, is_noise = np.zeros((2, len(fits.rows)), bool)
    if (lanes := np.flatnonzero(is_suspect)).size:
        is_idle[lanes] = _has_idle_part(task, function, take(fits, lanes))
    if (lanes := np.flatnonzero(is_idle)).size:
        left = function.remainder(fits.rows[lanes], fits.state.x[:, lanes])
        is_creeping = fits.state.status[lanes] == Status.WEAK_SIGNAL
        is_noise[lanes] = (left == Remainder.NOISE) | (left == Remainder.UNKNOWN) & is_creeping
    return Leftover(is_idle, is_noise)


def _has_idle_part(task: Task, function: CostFunction, fits: Fits) -> Array:
    state, scale = fits.state, function.block.residual_scale[fits.rows]
    chance = function.cost.kind.chance_gain(state)
    if not task.is_small:
        return has_faint_coordinate(state, function.geometry_of(fits.rows), chance, ~task.idle)

    def bordered(x: Array) -> Array:
        return function.bordered(fits.rows, x) / scale / scale

    return has_idle_part(
        state,
        function.geometry_of(fits.rows),
        chance,
        ~task.idle,
        bordered,
        functools.partial(function.inside, fits.rows),
    )
