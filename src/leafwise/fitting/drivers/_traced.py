"""One fit as a single traced loop, with the solver steps that the other drivers take."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.fitting.drivers._full_hessian import Shape, shape_at, undetermined
from leafwise.fitting.drivers._implicit import Minimum, following
from leafwise.fitting.drivers._minimize import MAX_ROUNDS
from leafwise.fitting.drivers._task import Options, criteria_of, geometry_of, unread_coordinates
from leafwise.fitting.drivers._traced_cost import Residuals, TracedCost
from leafwise.fitting.drivers._walks import Findings, walk_out
from leafwise.fitting.objectives import LeastSquares
from leafwise.fitting.tracing import Input, Problem
from leafwise.programs import Cache, program_key, unchecked
from leafwise.solvers import (
    NEGLIGIBLE,
    RUNNING,
    CostTolerances,
    Curvature,
    Geometry,
    Quadratic,
    Solver,
    State,
    Status,
    StoppingCriteria,
    SumOfSquares,
    begin,
    choose,
    falls_to_bounds,
    is_finite,
    is_steep,
    just_inside,
    restart,
    well_inside,
)
from leafwise.tree import plain_numpy

T = TypeVar("T")

MAX_PROGRAMS = 32
"""How many compiled loops are kept, for calls that are not themselves under `jit`."""

_programs = Cache[Callable[..., tuple[jax.Array, jax.Array, jax.Array]]](MAX_PROGRAMS)


def solve_traced(
    problem: Problem, options: Options, start: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The free entries, the status and the cost. The start and the data may be tracers."""
    selection, unread = problem.selection, problem.unread
    chart, slots = selection.solver_chart, selection.reference.slots
    # What the function never reads stays at its start, and is differentiated as a fixed leaf is.
    is_unread = np.repeat(
        [slots[entries.leaf].path in unread for entries in selection.free],
        [entries.positions.size for entries in selection.free],
    )
    objective = LeastSquares(problem.size, "linear", 1.0, scale_errors=True, omits=False)
    widest = np.dtype(jax.dtypes.canonicalize_dtype(float))
    with jax.ensure_compile_time_eval():
        geometry = geometry_of(problem, unread_coordinates(problem, unread))
    criteria = criteria_of(problem, objective, options, geometry, widest)
    function = Residuals(problem.jaxpr, chart, problem.dtype, objective.algebra(criteria.eps))
    key = problem.key, program_key(problem.jaxpr, order=2)
    program = _programs.get(key, lambda: jax.jit(functools.partial(_solve, function)))
    geometry = Geometry(*(column[:, 0] for column in geometry))
    criteria = StoppingCriteria(*(np.asarray(limit, widest) for limit in criteria))
    with unchecked():
        entries, status, cost = program(geometry, criteria, [start, *map(_array, problem.data)])
    return jnp.where(is_unread, start, entries) if unread else entries, status, cost


def _array(leaf: Input) -> jax.Array:
    value = plain_numpy(leaf.value) if isinstance(leaf.value, np.ndarray) else leaf.value
    return value if isinstance(value, jax.Array) else jnp.asarray(value, leaf.cast)


def _solve(
    function: Residuals, geometry: Geometry, criteria: StoppingCriteria, inputs: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array, jax.Array]:
    start, *data = jax.lax.stop_gradient(inputs)
    cost, x = TracedCost(function, data, jnp.ones(())), function.chart.inverse(start).astype(float)
    is_valid = function.chart.contains(start).all()
    is_valid &= ((geometry.lower <= x) & (x <= geometry.upper)).all()
    first = _first_round(cost, jnp.where(is_valid, x, 0), geometry, is_valid)
    last = jax.lax.while_loop(
        lambda last: last.is_moved & (last.number < MAX_ROUNDS),
        lambda last: _like(_next_round(cost, last, geometry, criteria), last),
        first,
    )
    status = jnp.where(last.is_moved, Status.STALLED.value, last.state.status).astype(np.int32)
    began = is_valid & (status != Status.NON_FINITE.value)
    entries = jnp.where(began, cost.entries(last.state.x), start)
    total = jnp.where(began, last.cost, jnp.nan)
    values = jnp.concatenate([last.state.x, entries.astype(float), total[None]])
    found = Minimum(values, status == Status.CONVERGED.value, last.unit, last.axes, last.flat)
    values = following(function, found, inputs)
    return values[len(x) : -1].astype(function.dtype), status, values[-1]


class _Round(NamedTuple):
    """A fit after some rounds, each of which steps until the solver stops and then looks around.

    Attributes:
        cost: In the function's own unit.
        is_moved: Whether it has another point or another unit to carry on with.
        axes: With `flat`, as for a `Minimum`.
    """

    state: State
    cost: jax.Array
    unit: jax.Array
    number: jax.Array
    is_moved: jax.Array
    axes: jax.Array
    flat: jax.Array


def _first_round(cost: TracedCost, x: jax.Array, geometry: Geometry, is_valid: jax.Array) -> _Round:
    size = len(x)
    state = begin(x, cost.function.algebra.rows - jnp.sum(~geometry.held))
    state = _with_matrix(state._replace(status=state.steps + Status.INVALID_START.value))
    axes, flat = jnp.zeros((size, size)), jnp.zeros((size, 2 * size))
    return _Round(state, state.at.cost, cost.unit, jnp.zeros((), int), is_valid, axes, flat)


def _next_round(
    cost: TracedCost, last: _Round, geometry: Geometry, criteria: StoppingCriteria
) -> _Round:
    cost = cost._replace(unit=last.unit)
    state = _converge(cost, _with_matrix(restart(last.state, last.state.x)), geometry, criteria)
    tolerances = SumOfSquares().tolerances(state, geometry, criteria)
    shape = shape_at(cost, state, geometry, tolerances)
    is_at_rest = is_finite(state.at) & (state.status != Status.MAX_STEPS.value)
    findings = walk_out(cost, state, geometry, criteria, shape, is_at_rest & ~tolerances.is_least)
    status = jnp.where(is_at_rest, _verdict(state, tolerances, shape, findings), state.status)
    x = jnp.where(is_finite(state.at), findings.x, well_inside(state.x, geometry))
    unit = _unit(cost, state, criteria)
    # Scales are in the unit of the residuals, and the first cost matters only to a likelihood.
    largest = jnp.nan_to_num(state.history.largest_scale * (last.unit / unit), posinf=0)
    history = state.history._replace(largest_scale=largest)
    is_moved = (x != state.x).any() | (unit != last.unit)
    # A way down is of no use to a fit that has no steps left.
    is_spent = findings.has_fallen & (state.steps >= criteria.max_steps)
    after = state._replace(x=x, history=history, status=status)
    return _Round(
        state=choose(is_spent, state._replace(status=jnp.asarray(Status.MAX_STEPS.value)), after),
        cost=state.at.cost * last.unit * last.unit,
        unit=unit,
        number=last.number + 1,
        is_moved=is_moved & ~is_spent,
        axes=shape.along(Curvature.DETERMINED),
        flat=undetermined(shape, state, cost.function.algebra.eps),
    )


def _converge(
    cost: TracedCost, state: State, geometry: Geometry, criteria: StoppingCriteria
) -> State:
    solver = Solver(cost.function.algebra, SumOfSquares())

    def step(state: State) -> State:
        state = state._replace(trial=state.trial._replace(x=cost.rounded(state.trial.x)))
        found = _quadratic(cost, state.trial.x, geometry, state.at)
        return _like(solver.advance(state, found, geometry, criteria), state)

    return jax.lax.while_loop(lambda state: state.status == RUNNING, step, state)


def _quadratic(cost: TracedCost, x: jax.Array, geometry: Geometry, like: Quadratic) -> Quadratic:
    """That at `x`, or from just inside a steep bound. It is a loop so as to be compiled once."""

    def is_wanted(carry: tuple[jax.Array, Quadratic]) -> jax.Array:
        tries, at = carry
        return jnp.asarray((tries == 0) | (tries == 1) & is_steep(at, x, geometry))

    def evaluate(carry: tuple[jax.Array, Quadratic]) -> tuple[jax.Array, Quadratic]:
        tries, at = carry
        inside = just_inside(x, geometry, cost.function.dtype)
        new = cost.quadratic(jnp.where(tries == 0, x, inside))
        return tries + 1, choose((tries == 0) | falls_to_bounds(at, new, x, geometry), new, at)

    return jax.lax.while_loop(is_wanted, evaluate, (jnp.zeros((), int), like))[1]


def _verdict(
    state: State, tolerances: CostTolerances, shape: Shape, findings: Findings
) -> jax.Array:
    """The status of a fit that takes no more steps, and has found no lower point close by."""
    has_converged = state.status == Status.CONVERGED.value
    # Steps by J'J stall at a minimum where J vanishes, which the full Hessian recognises.
    is_stationary = has_converged | (shape.gain <= NEGLIGIBLE * tolerances.variance)
    is_saddle = is_stationary & shape.along(Curvature.DOWNHILL).any()
    is_minimum = is_stationary & ~is_saddle & findings.is_confined | tolerances.is_least
    failure = jnp.where(has_converged, Status.STALLED.value, state.status)
    failure = jnp.where(is_saddle & findings.is_confined, Status.SADDLE.value, failure)
    return jnp.where(is_minimum, Status.CONVERGED.value, failure)


def _unit(cost: TracedCost, state: State, criteria: StoppingCriteria) -> jax.Array:
    """The unit to carry on in: that of the largest residual, if squares have left their range."""
    is_out_of_range = ~is_finite(state.at) | (state.at.cost < criteria.underflow / criteria.eps**4)
    largest = jnp.abs(cost._replace(unit=jnp.ones(())).residuals(state.x)).max()
    # The Jacobian is divided by the unit too, and must stay in range.
    least = (
        jnp.nan_to_num(state.at.scale, posinf=0).max() * jnp.sqrt(criteria.underflow) * cost.unit
    )
    # A power of two rounds nothing.
    unit = jnp.ldexp(1.0, jnp.frexp(jnp.maximum(largest, least))[1])
    is_usable = (largest > 0) & jnp.isfinite(largest) & jnp.isfinite(unit) & jnp.isfinite(1 / unit)
    return jnp.where(is_out_of_range & is_usable, unit, cost.unit)


def _with_matrix(state: State) -> State:
    """The state with the structure that it has after a step, as a traced loop needs."""
    size = len(state.x)
    return state._replace(at=state.at._replace(matrix=jnp.zeros((size, size + 1))))


def _like(tree: T, other: T) -> T:
    cast: T = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), tree, other)
    return cast
