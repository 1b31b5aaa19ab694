"""Take trust-region steps until each fit stops, with as many digits as it needs.

The normal equations are fastest. A fit that they cannot vouch for carries on by QR, or by the
eigenvectors of its Hessian. If even those round a direction away, it tries a root of the Hessian.
"""

import functools

import numpy as np

from leafwise.fitting.drivers._fits import Fits
from leafwise.fitting.drivers._task import Task
from leafwise.fitting.evaluators import CostFunction
from leafwise.solvers import (
    ABSENT,
    FADED,
    NEEDS_ACCURACY,
    RUNNING,
    Array,
    Curvature,
    Eigenbasis,
    NormalEquations,
    Quadratic,
    Solver,
    State,
    Status,
    at_edge,
    below_rounding,
    is_finite,
    joined,
    movable,
    put,
    restart,
    resume,
    rounded_to,
    take,
)

MAX_MATRIX_ENTRIES = 2**21
"""How many entries the matrices of the fits that step together in NumPy may have in all."""

REBASED_STEPS = 50
"""Newton steps, from a point that is already the best along every other direction."""

PROBE, AGREEMENT = 0.3, 0.25
"""This many standard errors away, the cost itself must bear out a rebased curvature to within this
share. A flat valley, straight or curved, fails by far."""


def iterate(task: Task, function: CostFunction, fits: Fits, most: float) -> Fits:
    """Step until each fit stops, or has taken `most` further steps."""
    pause, is_quick = fits.state.steps + most, function.has_normal_equations(fits.rows)
    fits = fits.ending(np.where(is_quick, fits.state.status, NEEDS_ACCURACY))
    if is_quick.any():
        fits = iterate_normal_equations(task, function, fits, pause)
    return refine(task, function, fits, pause)


def refine(task: Task, function: CostFunction, fits: Fits, pause: Array) -> Fits:
    """Carry on accurately with the fits that need it."""
    if not (lanes := np.flatnonzero(fits.state.status == NEEDS_ACCURACY)).size:
        return fits
    width = max(1, MAX_MATRIX_ENTRIES // task.chart.size**2)
    pieces = [
        _rebased(function, iterate_accurately(function, take(fits, some), pause[some]))
        for some in np.split(lanes, range(width, len(lanes), width))
    ]
    return put(fits, lanes, joined(pieces))


def iterate_normal_equations(task: Task, function: CostFunction, fits: Fits, pause: Array) -> Fits:
    """Step in compiled code, until each fit stops or its steps reach `pause`.

    Those that the normal equations cannot vouch for end as `NEEDS_ACCURACY`.
    """
    rows, geometry = fits.rows, function.geometry_of(fits.rows)
    observe = None if fits.history is None else functools.partial(fits.note, function)
    state = task.compiled_steps(function, rows, fits.state, pause, observe)
    axes, condition = NormalEquations().axes(state.at)
    is_sound = (state.status == Status.CONVERGED) & (condition <= task.criteria.most_condition)
    is_sound &= ~function.needs_conditioning(rows, state)
    is_sound &= ~function.may_hide_fall(rows, state, fits.start).any(axis=0)
    if task.chart.curved.any():
        is_sound &= ~at_edge(state, geometry, function.tolerances(state)).any(axis=0)
    has_effect = (state.at.scale > FADED * state.history.largest_scale) | geometry.held
    is_verified, free_axes = is_sound & has_effect.all(axis=0), axes
    # More digits tell nothing new of a coordinate that has no effect at all, as in an empty row.
    is_sound &= (has_effect | (state.at.scale == 0) & (state.at.gradient == 0)).all(axis=0)
    if (lanes := np.flatnonzero(is_sound & ~is_verified)).size:
        some = take(state, lanes)
        tolerances = function.tolerances(some)
        is_sound[lanes] = ~tolerances.is_least
        free = movable(some, function.geometry_of(rows[lanes]), tolerances)
        free_axes = put(axes, lanes, _normal_axes(some.at, free))
    status = np.where(is_sound | (fits.state.status != RUNNING), state.status, NEEDS_ACCURACY)
    state = _without_matrix(state._replace(status=status))
    return fits._replace(state=state, axes=axes, free_axes=free_axes, is_verified=is_verified)


def _normal_axes(at: Quadratic, free: Array) -> Eigenbasis:
    """The axes among the `free` coordinates."""
    at = at._replace(scale=at.scale * free, matrix=at.matrix * (free & free[:, None]))
    axes, _ = NormalEquations().axes(at)
    return axes._replace(directions=axes.directions * free[:, None])


def iterate_accurately(function: CostFunction, fits: Fits, pause: Array) -> Fits:
    """The same in NumPy, by the cost's own algebra."""
    geometry, criteria = function.geometry_of(fits.rows), function.criteria
    algebra = function.cost.algebra(function.slope_eps)
    solver = Solver(algebra, function.cost.kind)
    lanes, state, ended = np.arange(len(fits.rows)), resume(fits.state), None
    while lanes.size:
        trial = state.trial._replace(x=rounded_to(state.trial.x, function.block.dtype))
        found = function.quadratic(fits.rows[lanes], trial.x)
        own = function.geometry_of(fits.rows[lanes])
        state = solver.advance(state._replace(trial=trial), found, own, criteria)
        fits.note(function, lanes, state)
        going = (state.status == RUNNING) & (state.steps < pause[lanes])
        if not going.all():
            ended = state if ended is None else put(ended, lanes[~going], take(state, ~going))
            lanes, state = lanes[going], take(state, going)
    assert ended is not None
    tolerances = function.tolerances(ended)
    live = is_finite(ended.at) & ~geometry.held & ~below_rounding(ended, geometry, tolerances)
    axes = free_axes = algebra.axes(ended.at, live)
    free = movable(ended, geometry, tolerances)
    if (some := np.flatnonzero((live & ~free).any(axis=0))).size:
        free_axes = put(axes, some, algebra.axes(take(ended.at, some), (live & free)[:, some]))
    free_axes = free_axes._replace(directions=np.where(free[:, None], free_axes.directions, 0))
    return fits._replace(state=_without_matrix(ended), axes=axes, free_axes=free_axes)


def _rebased(function: CostFunction, fits: Fits) -> Fits:
    """With the fits solved again by a root of the Hessian, where that proves right."""
    state, better = fits.state, function.rebased()
    unresolved = (fits.free_axes.kinds != Curvature.DETERMINED).sum(axis=0)
    lanes = np.flatnonzero((unresolved > (state.at.scale == 0).sum(axis=0)) & fits.has_begun)
    if not (better and lanes.size and function.criteria.max_steps):
        return fits
    some = take(fits, lanes)
    before, fresh = some.state, some.restarted(restart(some.state, some.state.x))
    found = iterate_accurately(better, fresh, before.steps + REBASED_STEPS)
    is_right = (found.state.status == Status.CONVERGED) & _is_borne_out(function, found)
    is_right &= found.state.at.cost <= before.at.cost + function.tolerances(before).significant
    return put(fits, lanes[is_right], take(found._replace(is_verified=is_right), is_right))


def _is_borne_out(function: CostFunction, fits: Fits) -> Array:
    state, (directions, kinds) = fits.state, fits.free_axes
    is_right = np.ones(len(fits.rows), bool)
    distance = np.sqrt(np.maximum(PROBE**2, function.tolerances(state).measurable / AGREEMENT))
    for axis, kind in zip(directions.swapaxes(0, 1), kinds, strict=True):
        # Each side on its own, since a gradient that has been rounded away would tilt them.
        for side in (-1, 1):
            end = function.value(
                fits.rows, function.inside(fits.rows, state.x + side * distance * axis)
            )
            is_close = np.abs((end - state.at.cost) / distance**2 - 1) <= AGREEMENT
            is_right &= (kind != Curvature.DETERMINED) | is_close
    return is_right


def _without_matrix(state: State) -> State:
    return state._replace(at=state.at._replace(matrix=ABSENT))
