"""The table through which the shared coordinates reach the rows, and the chain rule through it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.fitting.evaluators._block import RowBlock
from leafwise.fitting.evaluators._cost_function import CostFunction
from leafwise.fitting.evaluators._evaluator import Evaluator
from leafwise.fitting.objectives import Formula, Likelihood, Reads, Row
from leafwise.fitting.tracing import SharedProblem
from leafwise.programs import making_no_nan
from leafwise.solvers import Array, Complement, NormalSchur, Schur


class SharedPoint(NamedTuple):
    """Some shared coordinates, and what follows from them.

    Attributes:
        jacobian: That of the table by the coordinates.
        is_spoilt: Which places of the table are NaN here, but would not be everywhere.
    """

    x: Array
    entries: Array
    table: Array
    jacobian: Array
    is_spoilt: Array


def _expansion(row: Row, x: jax.Array) -> list[jax.Array]:
    table, columns, _ = row.derivatives.columns(lambda x: (row.at(x), ()), x)
    entries = row.chart.forward(x)
    is_spoilt = jnp.isnan(table) & ~jnp.isnan(making_no_nan(row.outputs)(entries))
    # No row that counts has read a place that is not finite.
    return [entries, table, jnp.where(jnp.isfinite(table), columns, 0).T, is_spoilt]


def _curvature(
    row: Row, x: jax.Array, slopes: jax.Array, is_straight: jax.Array
) -> list[jax.Array]:
    """The Hessian of the table's product with `slopes`, perhaps without that of the bijectors."""
    entries, linear = jax.linearize(row.chart.forward, x)

    def product(near: jax.Array) -> jax.Array:
        moved = jnp.where(is_straight, entries + linear(near - x), row.chart.forward(near))
        return jnp.sum(slopes * row.outputs(moved))

    return [row.derivatives.columns(lambda x: row.derivatives.gradient(product, x), x)[1]]


def _outputs(row: Row, x: jax.Array) -> list[jax.Array]:
    return [row.at(x)]


def slot_places(function: CostFunction) -> Array:
    """Where each slot of a block of the `places` problem is in the table, with the lanes last."""
    block, formula = function.block, Formula(_outputs, Reads.EVERY_RESIDUAL, is_long=True)
    return block.run(formula, np.arange(block.count), np.zeros((len(block.held), block.count)))[0].T


class SharedTable:
    """Evaluates it a point at a time. Most are the coordinates themselves, and need no code."""

    def __init__(self, problem: SharedProblem) -> None:
        chart = problem.common.selection.solver_chart
        self._evaluator, self._size = Evaluator(problem.common, Likelihood()), chart.size
        self._is_identity = chart.is_flat and problem.slots == problem.table_size

    def _run(self, formula: Formula, *inputs: Array) -> list[Array]:
        block = RowBlock(self._evaluator, [], np.zeros(self._size, bool), np.ones(1, bool), None)
        found = block.run(formula, np.zeros(1, int), *(x[..., None] for x in inputs))
        return [array[..., 0] for array in found]

    def at(self, x: Array) -> SharedPoint:
        """The table at these coordinates."""
        if self._is_identity:
            entries = x.astype(self._evaluator.problem.dtype)
            return SharedPoint(x.copy(), entries, entries, np.eye(len(x)), np.zeros(len(x), bool))
        entries, table, jacobian, is_spoilt = self._run(Formula(_expansion, is_guarded=True), x)
        return SharedPoint(x.copy(), entries, table, jacobian.astype(float), is_spoilt)

    def chained(
        self, schur: Schur, total: Complement, point: SharedPoint, is_straight: bool
    ) -> Complement:
        """A complement over the table as one over the coordinates.

        With `is_straight`, it lacks the curvature that bijectors add wherever a gradient remains.
        """
        if self._is_identity:
            return total
        found = schur.chained(total, point.jacobian)
        if isinstance(schur, NormalSchur) and not schur.is_gauss_newton:
            inputs = point.x, total.matrix[-1, :-1], np.array(is_straight)
            (curvature,) = self._run(Formula(_curvature, is_guarded=True), *inputs)
            found = found._replace(
                matrix=found.matrix + np.pad(curvature + curvature.T, (0, 1)) / 2
            )
        return found
