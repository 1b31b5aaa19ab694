"""Minimise with gradients alone, in rounds, and judge the distance left after each.

Neither L-BFGS-B nor an Optax optimiser knows how far it is from a minimum in standard errors.
"""

from typing import Protocol

import numpy as np

from leafwise.fitting.drivers._fits import Fits
from leafwise.fitting.drivers._lbfgs import Lbfgs
from leafwise.fitting.drivers._optax import OptaxSteps
from leafwise.fitting.drivers._task import Task
from leafwise.fitting.evaluators import CostFunction
from leafwise.fitting.objectives import Likelihood
from leafwise.solvers import (
    RUNNING,
    Array,
    Curvature,
    DecrementTest,
    Eigenbasis,
    HessianProduct,
    Spectral,
    State,
    Status,
    balancing,
    conjugate_gradients,
    is_active,
    put,
    signs,
    take,
    way_down,
)

PROOF_STEPS = 2000
"""The most conjugate gradients that are spent on proving convergence, before another round."""

SADDLE_STEPS = 100
"""The most that are spent on looking for a way down. Extreme curvatures show in the first few."""


class Method(Protocol):
    """Steps for some fits. `is_scaled` says that it makes use of `at.scale`."""

    is_scaled: bool

    def round(self, lanes: Array, state: State, enough: Array) -> tuple[Array, list[Array], Array]:
        """The best points after some steps, each lane's cost after each, and which are spent."""


def descend(task: Task, function: CostFunction, fits: Fits) -> Fits:
    """Step until each fit stops. Its one axis is a way down, if there is any."""
    rows, state = fits.rows, fits.state
    state = state._replace(at=state.at._replace(scale=np.ones_like(state.x)))
    state = _evaluated(function, rows, state, state.x)
    first = np.fmax(state.history.first_cost, state.at.cost)
    state = state._replace(history=state.history._replace(first_cost=first))
    fits.note(function, np.arange(len(rows)), state)
    method: Method = Lbfgs(function, rows)
    if task.options.optimizer is not None:
        method = OptaxSteps(function, rows, state.x, task.options.optimizer)
    is_spent = np.zeros(len(rows), bool)
    while (lanes := np.flatnonzero(state.status == RUNNING)).size:
        judged = _judged(task, function, rows[lanes], take(state, lanes), is_spent[lanes], method)
        state = put(state, lanes, judged)
        if (lanes := lanes[judged.status == RUNNING]).size:
            some = take(state, lanes)
            x, costs, is_spent[lanes] = method.round(lanes, some, _enough(function, some))
            _note(function, take(fits, lanes), some.steps, costs)
            some = some._replace(steps=some.steps + list(map(len, costs)))
            state = put(state, lanes, some := _evaluated(function, rows[lanes], some, x))
            fits.note(function, lanes, some)
    return _examined(task, function, fits._replace(state=state))


def _note(function: CostFunction, fits: Fits, before: Array, costs: list[Array]) -> None:
    for lane, history in enumerate(() if fits.history is None else fits.history):
        for step, cost in enumerate(function.reported(fits.rows[lane], costs[lane]), 1):
            history.note(before[lane] + step, cost, np.nan)


def _evaluated(function: CostFunction, rows: Array, state: State, x: Array) -> State:
    cost, gradient = function.gradient(rows, x)
    is_finite = np.isfinite(cost) & np.isfinite(gradient).all(axis=0)
    status = np.where(is_finite, RUNNING, Status.NON_FINITE) * 1.0
    return state._replace(x=x, at=state.at._replace(cost=cost, gradient=gradient), status=status)


def _enough(function: CostFunction, state: State) -> Array:
    """The Newton decrement below which a fit has converged."""
    tolerances = function.tolerances(state._replace(at=state.at._replace(scale=0 * state.x)))
    return np.maximum(function.criteria.tolerance**2 * tolerances.variance, tolerances.resolution)


def _free(function: CostFunction, rows: Array, state: State) -> Array:
    return ~(is_active(state, function.geometry_of(rows)) | function.geometry.held)


def _times(function: CostFunction, rows: Array, state: State, scale: Array) -> HessianProduct:
    """Products with `H` among the free coordinates, in units of `1 / scale`."""
    free = _free(function, rows, state)

    def product(vector: Array) -> Array:
        function.check_cancelled()
        along = np.where(free, vector / scale, 0)[None]
        return (
            np.where(free, Likelihood().along(function.block, rows, state.x, along)[0, :-1], 0)
            / scale
        )

    return product


def _judged(
    task: Task, function: CostFunction, rows: Array, state: State, is_spent: Array, method: Method
) -> State:
    """The state with its status and its scales."""
    enough = _enough(function, state)
    enough = np.where(is_spent, np.maximum(enough, function.tolerances(state).significant), enough)

    def tested(scale: Array, most: int) -> Array:
        slope = np.where(_free(function, rows, state), state.at.gradient / scale, 0)
        times = _times(function, rows, state, scale)
        return conjugate_gradients(times, slope, enough, Spectral(task.criteria.eps).cutoff, most)

    # One product shows that most rounds have not ended near, whatever the scales.
    scale, is_near = state.at.scale, np.zeros(len(rows), bool)
    is_hopeful = tested(scale, 1) != DecrementTest.ABOVE
    if method.is_scaled or is_hopeful.any():
        balanced = balancing(_times(function, rows, state, np.ones(1)), scale)
        scale = np.where(is_hopeful | method.is_scaled, balanced, scale)
    if is_hopeful.any():
        found = tested(scale, min(PROOF_STEPS, 10 * len(scale)))
        # What is unknown here, Newton steps can prove.
        is_near = (
            found != DecrementTest.ABOVE if task.ends_with_newton else found == DecrementTest.BELOW
        )
    status = np.select(
        [is_near & is_hopeful, is_spent, state.steps >= task.criteria.max_steps],
        [Status.CONVERGED, Status.STALLED, Status.MAX_STEPS],
        RUNNING,
    )
    return state._replace(at=state.at._replace(scale=scale), status=status * 1.0)


def _examined(task: Task, function: CostFunction, fits: Fits) -> Fits:
    """With a way down for those that have one, and no scale for coordinates with no effect."""
    state = fits.state
    if task.ends_with_newton or not np.isin(state.status, (Status.CONVERGED, Status.STALLED)).any():
        return fits
    times = _times(function, fits.rows, state, state.at.scale)
    free = _free(function, fits.rows, state)
    vector = np.where(free, signs(state.x, 0), 0)
    direction = way_down(times, vector, SADDLE_STEPS) / state.at.scale
    kinds = np.where(direction.any(axis=0), Curvature.DOWNHILL, Curvature.DETERMINED)
    axes = Eigenbasis(direction[:, None], kinds[None].astype(np.int8))
    is_inert = free & (state.at.gradient == 0) & (times(vector) == 0)
    state = state._replace(at=state.at._replace(scale=np.where(is_inert, 0, state.at.scale)))
    return fits._replace(state=state, axes=axes, free_axes=axes)
