"""Say why a fit could not begin."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.errors import LeafwiseValueError
from leafwise.fitting.evaluators._cost_function import CostFunction
from leafwise.fitting.objectives import Formula, Objective, Row
from leafwise.solvers import Array
from leafwise.tree import quoted


def _outputs(row: Row, x: jax.Array) -> list[jax.Array]:
    return [row.at(x)]


def refusal(
    function: CostFunction, objective: Objective, x: Array, *, is_dense: bool = True
) -> LeafwiseValueError:
    """Why the first row is not finite at `x`. With `is_dense`, its Hessian may be the cause."""
    block, rows = function.block, np.zeros(1, int)
    problem = block.evaluator.problem
    # What NumPy computes from an argument enters the trace as a constant, with no path.
    given = [] if problem.calls.is_all_jax else problem.inputs.args
    holders = [quoted(leaf.path) for leaf in (*given, *problem.data) if _has_gaps(leaf.value)]
    found = f" There are NaN, infinite or masked values in {holders[0]}." if holders else ""
    if not function.used(rows):
        return LeafwiseValueError(
            f"Every residual is NaN at the start.{found}\nCheck the data and the starting values."
        )
    ((outputs,),) = block.run(Formula(_outputs, is_long=True), rows, x)
    if (bad := np.flatnonzero(~np.isfinite(outputs))).size:
        said, fix = objective.not_finite(
            problem.residual_name(int(bad[0])), outputs[bad[0]], bad.size
        )
        return LeafwiseValueError(f"{said}{found}\n{fix}")
    block.is_guarded[:] = True
    slopes = objective.derivatives(block, rows, x, is_dense)
    if np.isfinite(slopes).all():
        return LeafwiseValueError(
            "The cost or its derivatives overflow at the start.\nStart closer, or rescale them."
        )
    # An infinite slope makes NaN of those that it meets, so it is the cause if there is one.
    is_bad = np.isinf(slopes) if np.isinf(slopes).any() else np.isnan(slopes)
    coordinate, position = np.argwhere(is_bad)[0]
    name, output = problem.selection.coordinate_names[coordinate], problem.residual_name(position)
    return LeafwiseValueError(
        f"The derivative of {output if problem.outputs is None else quoted(output)} with respect "
        f"to {quoted(name)} is not finite at the start.{found}\nStart away from singular points "
        "such as sqrt(0), or give it a bound there."
    )


def _has_gaps(value: Any) -> bool:
    if np.ma.is_masked(value):
        return True
    inexact = jnp.issubdtype(getattr(value, "dtype", type(value)), np.inexact)
    xp = jnp if isinstance(value, jax.Array) else np
    return bool(inexact and not xp.isfinite(value).all())
