"""Draw a quantity that has no coordinate of its own towards a value."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.fitting.objectives import Cost, Formula, Reads, Row, Rows
from leafwise.solvers import ABSENT, Array, Quadratic

Drawn = Callable[[Array, Array], tuple[Array, Array]]
"""From rows and their coordinates to some quantities, and their derivatives by the free and tied
entries. The lanes are last."""


def _combination(row: Row, x: jax.Array, weights: jax.Array) -> list[jax.Array]:
    """The gradient and Hessian of a weighted sum of the free and tied entries."""

    def value(x: jax.Array) -> jax.Array:
        entries = row.chart.forward(x)
        every = jnp.concatenate([entries, row.outputs(entries)])
        return jnp.where(weights != 0, weights * every, 0).sum()

    gradient, hessian, _ = row.derivatives.columns(lambda x: row.derivatives.gradient(value, x), x)
    return [gradient, hessian]


class QuadraticPenalty(NamedTuple):
    """Wherever a fit with a stiff penalty ends, the rest of its cost is least for that value.

    The curvature of a quantity in the entries is left out, as Gauss and Newton leave out that of a
    residual. It would change the steps, but not where they end.

    Attributes:
        targets: For each quantity and each row of the block, as is `stiffness`.
    """

    drawn: Drawn
    targets: Array
    stiffness: Array

    def added(self, cost: Cost, data: Rows, rows: Array, x: Array, at: Quadratic) -> Quadratic:
        """An accurate quadratic of the cost, with the penalty in it."""
        each = zip(*self.drawn(rows, x), self.targets, self.stiffness, strict=True)
        for value, weights, target, stiffness in each:
            k, live = stiffness[rows] / data.residual_scale[rows], ~data.held[:, None]
            formula = Formula(_combination, Reads.TIES)
            gradient, hessian = data.run(formula, rows, x, np.asarray(k * weights))
            stretch = k * (value - target[rows]), gradient * live, ABSENT
            at = cost.with_penalty(at, Quadratic(*stretch, hessian * (live & live[:, None])))
        return at
