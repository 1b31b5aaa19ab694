"""The rows of a shared fit as one ordinary problem, for a question that ties several together.

Its free entries are the solver's own coordinates, the shared ones and then those of each row. So
constraints, ties and priors come along in the row's trace, and need no translating.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from leafwise.fitting.tracing._inputs import take_apart
from leafwise.fitting.tracing._problem import Problem, trace
from leafwise.fitting.tracing._row_values import domain_of, row_value
from leafwise.params import Bounds, selection_for
from leafwise.tree import is_random_key


class JointProblem:
    """Some rows of a batch's problem, taken together.

    Args:
        rows: Which rows, each of which has its free entries in a row of `entries`.
        is_shared: Which coordinates of a row are common to them all.
        held: Which stay where they are.
        tail: How many numbers end the residuals of a problem with priors: their cost, which the
            rows add up, and then settings that are the same in each.

    Attributes:
        start: The joint coordinates at `entries`.
    """

    def __init__(
        self,
        whole: Problem,
        rows: NDArray[np.intp],
        entries: NDArray[Any],
        is_shared: NDArray[np.bool_],
        held: NDArray[np.bool_],
        tail: int,
    ) -> None:
        self._whole, self._tail, chart = whole, tail, whole.selection.solver_chart
        limits = [
            domain_of(whole.inputs, whole.selection, row)[:, chart.nearest_entry] for row in rows
        ]
        box = np.where(chart.curved, chart.box[:, None], np.stack(limits, axis=1)).astype(
            whole.dtype
        )
        self._x = np.clip(jax.vmap(chart.inverse)(jnp.asarray(entries, whole.dtype)), *box)
        common, own = is_shared & ~held, ~is_shared & ~held
        self._places = np.zeros(self._x.shape, int)
        self._places[:, common] = np.arange(common.sum())
        self._places[:, own] = common.sum() + np.arange(len(rows) * own.sum()).reshape(
            len(rows), -1
        )
        self._held = held
        self.start = np.concatenate([self._x[0, common], self._x[:, own].ravel()])
        self._box = np.concatenate([box[:, 0, common], box[..., own].reshape(2, -1)], axis=1)
        self._axes = [None if leaf.axis is None else 0 for leaf in whole.data]
        self.data = [
            leaf.value
            if is_random_key(leaf.value)
            else row_value(leaf, 0)
            if leaf.axis is None
            else np.stack([row_value(leaf, row) for row in rows])
            for leaf in whole.data
        ]

    def _traced(self, x: jax.Array, data: list[Any]) -> tuple[jax.Array, list[jax.Array]]:
        whole = self._whole

        def row(x: jax.Array, data: list[Any]) -> tuple[jax.Array, list[jax.Array]]:
            entries = whole.selection.solver_chart.forward(x)
            return entries, jax.core.eval_jaxpr(whole.jaxpr, [], entries, *data)

        return jax.vmap(row, (0, self._axes))(jnp.where(self._held, self._x, x[self._places]), data)

    def entries(self, x: jax.Array, data: list[Any]) -> jax.Array:
        """The free and then the tied entries of each row."""
        free, (_, *tied) = self._traced(x, data)
        return jnp.concatenate([free, *tied], axis=1)

    def _outputs(self, x: jax.Array, data: list[Any]) -> jax.Array:
        outputs, size, tail = self._traced(x, data)[1][0], self._whole.size, self._tail
        if self._whole.outputs is None:
            return outputs.sum()
        if not tail:
            return outputs.ravel()
        of_priors = outputs[:, size:-tail].ravel(), outputs[:, -tail].sum(keepdims=True)
        return jnp.concatenate([outputs[:, :size].ravel(), *of_priors, outputs[0, 1 - tail :]])

    def problem(self) -> Problem:
        """That of one fit over the joint coordinates."""
        whole, inputs = self._whole, take_apart(self.start, (self.data,), None)
        selection = selection_for(self.start, {"": Bounds(*self._box)})
        joint = trace(self._outputs, inputs, selection, residuals=whole.outputs is not None)
        outputs = whole.outputs and [("residuals", (len(self._x), whole.size))]
        return joint._replace(
            outputs=outputs, eps=whole.eps, slope_eps=whole.slope_eps, calls=whole.calls
        )
