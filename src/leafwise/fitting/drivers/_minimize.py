"""The loop that every fit goes through: iterate, diagnose, restart."""

import numpy as np

from leafwise.fitting.drivers._diagnose import diagnose
from leafwise.fitting.drivers._first_order import descend
from leafwise.fitting.drivers._fits import Fits, no_axes
from leafwise.fitting.drivers._iterate import iterate, iterate_accurately
from leafwise.fitting.drivers._restart import GENERATORS, Generator, best_proposals
from leafwise.fitting.drivers._task import Task
from leafwise.fitting.evaluators import CostFunction
from leafwise.solvers import (
    RUNNING,
    Array,
    State,
    Status,
    finite_or_zero,
    put,
    restart,
    resume,
    take,
)

PATIENCE = 96
"""Few sound fits take more steps. One that does is diagnosed before it carries on."""

MAX_ROUNDS = 16
"""A fit that has moved is diagnosed afresh. Each saddle or kink on its way takes a round."""

NEWTON_STEPS, NEWTON_TOLERANCE = 400, 1e-6
"""After a first-order method, a few Newton steps find the last digits. A scan needs the rest."""


def run_fits(task: Task, function: CostFunction, fits: Fits) -> Fits:
    """Take each fit that can begin to its end. Its status is then the verdict."""
    fits = _looped(task, function, fits)
    return _confirmed(task, function, fits) if task.ends_with_newton else fits


def _looped(task: Task, function: CostFunction, fits: Fits) -> Fits:
    lanes = np.flatnonzero(fits.state.status == RUNNING)
    if lanes.size == len(fits.rows):  # which spares two copies
        fits = _iterated(task, function, fits)
    elif lanes.size:
        fits = put(fits, lanes, _iterated(task, function, take(fits, lanes)))
    return review(task, function, fits, lanes)


def review(task: Task, function: CostFunction, fits: Fits, lanes: Array) -> Fits:
    """Diagnose and restart these fits, which have had their first steps, until all have ended."""
    tried = {generator: np.zeros(len(fits.rows), bool) for generator in GENERATORS}
    for _ in range(MAX_ROUNDS):
        if not (lanes := lanes[~fits.is_verified[lanes]]).size:
            return fits
        fits, waiting = _reconditioned(task, function, fits, lanes)
        for generator in GENERATORS:
            some = waiting[~tried[generator][waiting]]
            fits, proposed, moved = _restarted(task, function, fits, some, generator)
            tried[generator][proposed] = generator.is_global
            waiting = np.setdiff1d(waiting, moved)
        if waiting.size:
            fits = put(fits, waiting, diagnose(task, function, take(fits, waiting)))
            is_slow = fits.state.status[waiting] == RUNNING
            lanes = np.setdiff1d(lanes, waiting[~is_slow])
            if (slow := waiting[is_slow]).size:
                again = take(fits, slow)
                again = again.restarted(resume(again.state))
                fits = put(fits, slow, _iterated(task, function, again, np.inf))
    status = fits.state.status[lanes]
    is_unsure = ~fits.is_verified[lanes] & ~np.isin(status, (Status.MAX_STEPS, Status.NON_FINITE))
    return fits.ending(put(fits.state.status, lanes[is_unsure], Status.STALLED))


def _iterated(task: Task, function: CostFunction, fits: Fits, most: float = PATIENCE) -> Fits:
    if task.options.is_first_order:
        return descend(task, function, fits)
    return iterate(task, function, fits, most)


def _reconditioned(
    task: Task, function: CostFunction, fits: Fits, lanes: Array
) -> tuple[Fits, Array]:
    """With those carried on whose cost has been suited to where they are, and the other lanes."""
    some = take(fits, lanes)
    is_changed, state = function.recondition(some.rows, some.state)
    if is_changed.any():
        again = take(some.restarted(state), is_changed)
        fits = put(fits, lanes[is_changed], _iterated(task, function, again))
    return fits, lanes[~is_changed]


def _restarted(
    task: Task, function: CostFunction, fits: Fits, lanes: Array, generator: Generator
) -> tuple[Fits, Array, Array]:
    """Fit again from a generator's best points, and keep what ends lower.

    Also gives the lanes for which it proposed anything, and those that have moved.
    """
    if not lanes.size or (generator.is_global and task.options.is_local):
        return fits, lanes[:0], lanes[:0]
    some = take(fits, lanes)
    to_beat = _to_beat(function, some.state)
    x = best_proposals(task, function, some, generator, to_beat)
    if not (at := np.flatnonzero((x != some.state.x).any(axis=0))).size:
        return fits, lanes[:0], lanes[:0]
    some, x, lanes = take((some, x, lanes), at)
    steps = np.minimum(some.state.steps + 1, task.criteria.max_steps)
    state = restart(some.state, x)._replace(steps=steps)
    again = _iterated(task, function, some.restarted(state, generator.name))
    is_lower = (again.state.at.cost < to_beat[at]) & again.has_begun
    return put(fits, lanes[is_lower], take(again, is_lower)), lanes, lanes[is_lower]


def _to_beat(function: CostFunction, state: State) -> Array:
    lower = state.at.cost - function.tolerances(state).significant
    return np.where(state.status == Status.NON_FINITE, np.inf, lower)


def _confirmed(task: Task, function: CostFunction, fits: Fits) -> Fits:
    """After a first-order method, the same loop by Newton steps, which also give the axes."""
    status, steps = fits.state.status, fits.state.steps
    newton = task.with_options(
        is_first_order=False,
        max_steps=int(steps.max()) + NEWTON_STEPS,
        tolerance=min(NEWTON_TOLERANCE, task.options.tolerance),
    )
    function, axes = newton.cost_function(function.block), no_axes(newton, len(steps))
    # Newton steps do not stand in for a user's optimiser that has failed.
    is_near = (status == Status.CONVERGED) | (status == Status.STALLED) & (
        not task.options.optimizer
    )
    far = np.flatnonzero(~is_near & fits.has_begun)
    state = restart(fits.state, fits.state.x)
    # Only its effect at the start can show that a coordinate has been switched off since.
    scale = finite_or_zero(function.quadratic(fits.rows, fits.start).scale)
    state = state._replace(history=state.history._replace(largest_scale=scale))
    fits = fits._replace(axes=axes, free_axes=axes).restarted(state)
    fits = _looped(newton, function, fits.ending(np.where(is_near, RUNNING, status)))
    if far.size:
        examined = iterate_accurately(function, take(fits, far), steps[far])
        fits = put(fits, far, examined.ending(status[far]))
    return fits
