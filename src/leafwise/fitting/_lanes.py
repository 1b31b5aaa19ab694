"""The compiled program for a chunk of fits.

A fixed number of fits step together, one to a lane. A lane whose fit has ended takes the next row,
so a slow fit holds up nothing but its own lane.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from leafwise.fitting._descent import descend
from leafwise.fitting._objective import Objective, Row
from leafwise.fitting._problem import Problem
from leafwise.fitting._solution import Solution, ending, finish
from leafwise.fitting._solver import Settings, State, choose
from leafwise.fitting._status import RUNNING


class Shape(NamedTuple):
    """How many fits step together, and how many rows a chunk has room for."""

    lanes: int
    rows: int


def shape_for(problem: Problem, platform: str) -> Shape:
    """On a CPU, as many lanes as stay in a core's cache; elsewhere, enough to fill the device."""
    made = (var.aval for eqn in problem.jaxpr.eqns for var in eqn.outvars)
    longest = max(getattr(aval, "size", 1) for aval in made)
    size = problem.selection.solver_chart.size + 1
    lane_bytes = problem.dtype.itemsize * size * (longest + 2 * size)
    budget, most, depth = (400_000, 64, 64) if platform == "cpu" else (250_000_000, 16_384, 8)
    lanes = min(1 << max(budget // lane_bytes, 1).bit_length() - 1, most)
    mapped = (leaf for leaf in problem.data if leaf.axis is not None)
    row_bytes = lane_bytes // size + sum(leaf.row_size * leaf.dtype.itemsize for leaf in mapped)
    return Shape(lanes, lanes * max(1, min(depth, 32 * budget // (lanes * row_bytes))))


def shared_stage(objective: Objective, data: Any) -> Any:
    """What all the fits need of the data that they share."""
    return objective.stages.shared(data)


def solve_chunk(
    objective: Objective,
    shape: Shape,
    shared: Any,
    data: Any,
    starts: Any,
    count: Any,
    settings: Settings,
) -> Solution:
    """The solutions of the first `count` rows."""

    def each(function: Callable[..., Any], *arrays: Any) -> Any:
        return _over_blocks(function, arrays, count, shape)

    rows = each(lambda data, start: objective.prepare(shared, data, start, settings), data, starts)
    states = None
    if objective.method.optimizer is None:
        states, unravel = _step_in_lanes(objective, shape, shared, rows, count, settings)

    def conclude(row: Row, state: Any, start: Any) -> Solution:
        if state is None:
            end = descend(objective, shared, row, settings)
        else:
            end = ending(objective, row, settings, unravel(state))
        return finish(objective, shared, row, settings, end, start)

    solution: Solution = each(conclude, rows, states, starts)
    return solution


def _over_blocks(function: Callable[..., Any], arrays: Any, count: Any, shape: Shape) -> Any:
    """`vmap(function)` over the first `count` rows, a lane's width at a time."""
    mapped = jax.jit(jax.vmap(function))

    def block(number: Any) -> Any:
        start = number * shape.lanes
        return jax.tree.map(lambda x: jax.lax.dynamic_slice_in_dim(x, start, shape.lanes), arrays)

    def store(number: Any, results: Any) -> Any:
        return jax.tree.map(
            lambda every, new: jax.lax.dynamic_update_slice_in_dim(
                every, new, number * shape.lanes, 0
            ),
            results,
            mapped(*block(number)),
        )

    like = mapped.eval_shape(*block(0))
    blank = jax.tree.map(lambda x: jnp.zeros((shape.rows, *x.shape[1:]), x.dtype), like)
    return jax.lax.fori_loop(0, (count + shape.lanes - 1) // shape.lanes, store, blank)


def _step_in_lanes(
    objective: Objective, shape: Shape, shared: Any, rows: Row, count: Any, settings: Settings
) -> tuple[Any, Callable[[Any], State]]:
    """Each row's last state as a vector, and the function that unpacks one."""

    def rows_at(index: Any) -> Any:
        index = jnp.minimum(index, count - 1)
        return jax.tree.map(lambda x: x.at[index].get(mode="promise_in_bounds"), rows)

    def advance(row: Row, state: State) -> State:
        found = objective.quadratic(shared, row, settings, state.trial)
        return objective.solver(row, settings).advance(state, found)

    def step(carry: Any) -> Any:
        index, states, ended, log, numbers = carry
        states = jax.vmap(advance)(rows_at(index), states)
        done = (states.status != RUNNING) & (index < count)
        rank = jnp.cumsum(done, dtype=jnp.int32)
        # Finished fits are appended to a log, which costs far less than scattering them.
        order = jnp.minimum(jnp.sum(rank <= lanes[:, None], axis=1), shape.lanes - 1)
        packed = jax.vmap(lambda state: ravel_pytree(state)[0])(states)
        log = jax.lax.dynamic_update_slice_in_dim(log, packed[order], ended, 0)
        numbers = jax.lax.dynamic_update_slice_in_dim(numbers, index[order], ended, 0)
        index = jnp.where(done, shape.lanes + ended + rank - 1, index)
        fresh = jax.vmap(objective.begin)(rows_at(index))
        states = jax.vmap(choose)(done | (index >= count), fresh, states)
        return index, states, ended + rank[-1], log, numbers

    blank, unravel = ravel_pytree(objective.begin(jax.tree.map(lambda x: x[0], rows)))
    lanes, room = jnp.arange(shape.lanes, dtype=jnp.int32), shape.rows + shape.lanes
    log, numbers = jnp.zeros((room, blank.size), blank.dtype), jnp.zeros(room, jnp.int32)
    start = lanes, jax.vmap(objective.begin)(rows_at(lanes)), jnp.int32(0), log, numbers
    *_, log, numbers = jax.lax.while_loop(lambda carry: carry[2] < count, step, start)
    order = jnp.argsort(jnp.where(jnp.arange(room) < count, numbers, room))
    return log[order[: shape.rows]], unravel
