"""Solve one fit."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.errors import LeafwiseValueError
from leafwise.fitting._objective import MAX_DENSE, Method, Objective, Pull, Row
from leafwise.fitting._placement import placed, shard_count, to_host
from leafwise.fitting._problem import Problem
from leafwise.fitting._programs import program
from leafwise.fitting._solution import Solution, ending, finish
from leafwise.fitting._solver import Settings, State
from leafwise.fitting._status import RUNNING
from leafwise.tree import quoted


def iterate(
    objective: Objective, shared: Any, row: Row, settings: Settings, pull: Pull | None = None
) -> State:
    """Step until the fit ends."""
    solver = objective.solver(row, settings)

    def step(state: State) -> State:
        return solver.advance(state, objective.quadratic(shared, row, settings, state.trial, pull))

    return jax.lax.while_loop(lambda state: state.status == RUNNING, step, objective.begin(row))


def _solve(objective: Objective, data: Any, start: Any, settings: Settings) -> Solution:
    shared = objective.stages.shared(data)
    row = objective.prepare(shared, [], start, settings)
    end = ending(objective, row, settings, iterate(objective, shared, row, settings))
    return finish(objective, shared, row, settings, end, start)


def bound(build: Any, problem: Problem, method: Method, *args: Any, fetch: bool = True) -> Any:
    """A program of the problem's data and `args`, with the data filled in.

    Call it with arguments like `args`, or with none to use those. `fetch` makes results NumPy.
    """
    data = [placed(leaf) for leaf in problem.data]
    compiled = program(build, problem, method._replace(shards=shard_count(data)), (data, *args))

    def call(*given: Any) -> Any:
        with jax.debug_nans(False), jax.debug_infs(False):
            found = compiled(data, *(given or args))
        return jax.tree.map(to_host, found) if fetch else found

    return call


def solve(problem: Problem, method: Method, start: Any, settings: Settings) -> Any:
    """The solution from the starting entries, by the trust-region method."""
    return bound(_solve, problem, method, start, settings)()


def _first_outputs(objective: Objective, data: Any, start: Any, settings: Settings) -> Any:
    shared = objective.stages.shared(data)
    row = objective.prepare(shared, [], start, settings)
    result = objective.outputs(shared, row, objective.chart.forward(row.start))[0]
    bad = ~jnp.isfinite(result)
    if objective.chart.size > MAX_DENSE:
        slopes = objective.derivatives.sloped(lambda x: objective.value(shared, row, x))(row.start)[
            0
        ]
    elif objective.is_likelihood:
        slopes = objective.quadratic(shared, row, settings, row.start).matrix.diagonal()
    else:
        slopes = objective.jacobian(shared, row, row.start)[1].sum(axis=1)
    culprits = ~jnp.isfinite(slopes)
    return bad.sum(), bad.argmax(), result[bad.argmax()], objective.used(row), culprits


def bad_start(problem: Problem, method: Method, start: Any, settings: Settings) -> Exception:
    """Why a fit that was not finite at its start could not begin."""
    count, first, value, used, culprits = bound(_first_outputs, problem, method, start, settings)()
    holders = [quoted(leaf.path) for leaf in problem.data if _has_gaps(leaf.value)]
    found = f" There are NaN, infinite or masked values in {holders[0]}." if holders else ""
    if problem.outputs is None and count:
        return LeafwiseValueError(
            f"The objective is {value} at the start.{found}\n"
            "Start where it is finite, and drop any missing data."
        )
    if problem.outputs is not None and not used:
        return LeafwiseValueError(
            f"Every residual is NaN at the start.{found}\nCheck the data and the starting values."
        )
    if count:
        omit = ", or pass nan_policy='omit' to drop NaN residuals" * bool(np.isnan(value))
        return LeafwiseValueError(
            f"{quoted(problem.residual_name(int(first)))} is {value} at the start; {count} of "
            f"{problem.size} are not finite.{found}\nCorrect the data or the start{omit}."
        )
    if not culprits.any():
        return LeafwiseValueError(
            "The sum of squares overflows at the start.\nStart closer, or rescale the residuals."
        )
    name = problem.selection.coordinate_names[int(culprits.argmax())]
    return LeafwiseValueError(
        f"The derivative with respect to {quoted(name)} is not finite at the start.{found}\n"
        "Start away from singular points such as sqrt(0). With jnp.where, keep the unused branch "
        "finite too."
    )


def _has_gaps(value: Any) -> bool:
    if np.ma.is_masked(value):
        return True
    inexact = jnp.issubdtype(getattr(value, "dtype", type(value)), np.inexact)
    xp = jnp if isinstance(value, jax.Array) else np
    return bool(inexact and not xp.isfinite(value).all())
