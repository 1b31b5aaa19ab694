"""Minimise with gradients alone, in rounds, and judge the distance left after each.

Neither L-BFGS-B nor an Optax optimiser knows how far it is from a minimum in standard errors.
"""

from typing import Protocol

import numpy as np

from leafwise.fitting.drivers._curvature import (
    Finding,
    Times,
    balancing,
    conjugate_gradients,
    signs,
    way_down,
)
from leafwise.fitting.drivers._lbfgs import Lbfgs
from leafwise.fitting.drivers._optax import OptaxSteps
from leafwise.fitting.drivers._probes import (
    IN_ERRORS,
    both_ways,
    lowest_along,
    off_the_bounds,
    significant,
)
from leafwise.fitting.drivers._review import solve
from leafwise.fitting.drivers._search import Search, Stopped
from leafwise.fitting.drivers._task import Task
from leafwise.fitting.objectives import Likelihood
from leafwise.solvers import RUNNING, Array, Eigenbasis, State, Status, put, restart, take

NEWTON_STEPS, NEWTON_TOLERANCE = 200, 1e-6
"""Errors need a Hessian anyway, and a few Newton steps settle the last digits."""

PROOF_STEPS = 2000
"""The most conjugate gradients that are spent on proving convergence, before another round."""

SADDLE_STEPS = 100
"""The most that are spent on looking for a way down. Extreme curvatures show in the first few."""


class Method(Protocol):
    """Steps for the lanes of a search. `is_scaled` says that it makes use of `at.scale`."""

    is_scaled: bool

    def round(self, lanes: Array, state: State, enough: Array) -> tuple[Array, Array, Array]:
        """The best points after some steps, how many were taken, and which lanes are spent."""

    def move(self, lanes: Array, x: Array) -> None:
        """Start afresh at other points."""


def descend(search: Search, rows: Array, state: State) -> Stopped:
    """As `solve`, for a likelihood."""
    options = search.task.options
    state = _evaluated(
        search, rows, state._replace(at=state.at._replace(scale=np.ones_like(state.x))), state.x
    )
    if (is_stuck := state.status == Status.NON_FINITE).any():
        state = _evaluated(search, rows, state, off_the_bounds(search, rows, state.x, is_stuck))
    state = state._replace(history=state.history._replace(first_cost=state.at.cost))
    method: Method = (
        Lbfgs(search, rows) if options.optimizer is None else OptaxSteps(search, rows, state.x)
    )
    is_spent = np.zeros(len(rows), bool)
    while (lanes := np.flatnonzero(state.status == RUNNING)).size:
        some = _judged(search, rows[lanes], take(state, lanes), is_spent[lanes], method, lanes)
        if (going := np.flatnonzero(some.status == RUNNING)).size:
            part = take(some, going)
            x, steps, is_spent[lanes[going]] = method.round(
                lanes[going], part, _enough(search, part)
            )
            part = _evaluated(
                search, rows[lanes[going]], part._replace(steps=part.steps + steps), x
            )
            some = put(some, going, part)
        state = put(state, lanes, some)
    if options.errors:
        return _polished(search, rows, state)
    return Stopped(state, Eigenbasis(None, None), Eigenbasis(None, None), np.ones(len(rows), bool))


def _likelihood(search: Search) -> Likelihood:
    assert isinstance(search.objective, Likelihood)
    return search.objective


def _evaluated(search: Search, rows: Array, state: State, x: Array) -> State:
    search.check()
    cost, gradient = _likelihood(search).slope(search.block, rows, x)
    is_finite = np.isfinite(cost) & np.isfinite(gradient).all(axis=0)
    status = np.where(is_finite, RUNNING, Status.NON_FINITE) * 1.0
    return state._replace(x=x, at=state.at._replace(cost=cost, gradient=gradient), status=status)


def _enough(search: Search, state: State) -> Array:
    """The gain below which a fit has converged."""
    tolerances = search.tolerances(state._replace(at=state.at._replace(scale=0 * state.x)))
    return np.maximum(
        search.task.criteria.tolerance**2 * tolerances.variance, tolerances.resolution
    )


def _judged(
    search: Search, rows: Array, state: State, is_spent: Array, method: Method, lanes: Array
) -> State:
    """The state with its verdict and its scales, moved off any saddle."""
    task, enough = search.task, _enough(search, state)
    enough = np.where(is_spent, np.maximum(enough, significant(search, state)), enough)
    x, gradient, geometry = state.x, state.at.gradient, search.geometry
    free = ~(
        (x <= geometry.lower) & (gradient > 0)
        | (x >= geometry.upper) & (gradient < 0)
        | geometry.held
    )

    def times(scale: Array) -> Times:
        def product(vector: Array) -> Array:
            search.check()
            along = np.where(free, vector / scale, 0)[None]
            return (
                np.where(free, _likelihood(search).along(search.block, rows, x, along)[0, :-1], 0)
                / scale
            )

        return product

    def finding(scale: Array, most: int) -> Array:
        slope = np.where(free, gradient / scale, 0)
        return conjugate_gradients(times(scale), slope, enough, task.eps**0.8, most)

    # One product shows that most rounds have not ended near, whatever the scales.
    scale, is_near = state.at.scale, np.zeros(len(rows), bool)
    is_hopeful = finding(scale, 1) != Finding.ABOVE
    if method.is_scaled or is_hopeful.any():
        scale = np.where(is_hopeful | method.is_scaled, balancing(times(1.0), scale), scale)
        state = state._replace(at=state.at._replace(scale=scale))
    if is_hopeful.any():
        found = finding(scale, min(PROOF_STEPS, 10 * len(x)))
        is_near = is_hopeful & (found == Finding.BELOW)
        if task.options.errors:  # Newton steps will prove it
            is_near |= is_hopeful & (found != Finding.ABOVE)
    status = np.where(state.steps >= task.criteria.max_steps, Status.MAX_STEPS, RUNNING)
    status = np.where(is_near, Status.CONVERGED, np.where(is_spent, Status.STALLED, status))
    state = state._replace(status=status * 1.0)
    if task.options.errors or not (is_near | is_spent).any():
        return state
    direction = way_down(times(scale), np.where(free, signs(x, 0), 0), SADDLE_STEPS) / scale
    if not (at := np.flatnonzero((is_near | is_spent) & direction.any(axis=0))).size:
        return state
    some = take(state, at)
    cost, lower = lowest_along(
        search, rows[at], some.x, direction[:, at], both_ways(IN_ERRORS / 16)
    )
    has_fallen = cost < some.at.cost - significant(search, some)
    lower = np.where(has_fallen, lower, some.x)
    method.move(lanes[at], lower)
    some = _evaluated(search, rows[at], some, lower)
    status = np.where(some.steps >= task.criteria.max_steps, Status.MAX_STEPS, some.status)
    return put(state, at, some._replace(status=np.where(has_fallen, status, Status.SADDLE)))


def _polished(search: Search, rows: Array, state: State) -> Stopped:
    """Confirm by Newton steps where a first-order method ended, and give the axes there."""
    task, stopped = search.task, None
    is_confirmed = (state.status == Status.CONVERGED) | (state.status == Status.STALLED) & (
        task.options.optimizer is None
    )
    for lanes, steps in (
        (np.flatnonzero(is_confirmed), NEWTON_STEPS),
        (np.flatnonzero(~is_confirmed), 0),
    ):
        if not lanes.size:
            continue
        options = task.options._replace(
            max_steps=steps,
            tolerance=min(NEWTON_TOLERANCE, task.options.tolerance),
            is_first_order=False,
        )
        newton = Task(
            task.problem, task.objective, options, search.block.evaluator.sum_dtype, task.held
        )
        newton.cancelled = task.cancelled
        some = take(state, lanes)
        fresh = restart(some, some.x)._replace(steps=0 * some.steps)
        found = solve(Search(newton, search.block, search.start), rows[lanes], fresh)
        found = found._replace(
            state=found.state._replace(
                steps=some.steps, status=found.state.status if steps else some.status
            )
        )
        stopped = put(stopped or take(found, np.zeros(len(rows), int)), lanes, found)
    assert stopped is not None
    return stopped
