"""Draw an entry that has no coordinate of its own towards a value."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from leafwise.fitting.objectives import Cost, Formula, Reads, Row, Rows
from leafwise.solvers import Array, Quadratic


def _entry(row: Row, x: jax.Array, place: jax.Array) -> list[jax.Array]:
    """A free or tied entry with its gradient and Hessian."""

    def value(x: jax.Array) -> jax.Array:
        entries = row.chart.forward(x)
        every = jnp.concatenate([entries, row.outputs(entries)])
        return jnp.where(jnp.arange(len(every), dtype=place.dtype) == place, every, 0).sum()

    gradient, hessian, found = row.derivatives.columns(
        lambda x: row.derivatives.gradient(value, x), x
    )
    return [found, gradient, hessian]


class QuadraticPenalty(NamedTuple):
    """Wherever a fit with a stiff penalty ends, the rest of its cost is least for that value.

    Attributes:
        places: Which free or tied entries are drawn.
        targets: For each of them and each row of the block, as is `stiffness`.
    """

    places: Array
    targets: Array
    stiffness: Array

    def added(self, cost: Cost, data: Rows, rows: Array, x: Array, at: Quadratic) -> Quadratic:
        """An accurate quadratic of the cost, with the penalty in it."""
        for place, target, stiffness in zip(*self, strict=True):
            formula = Formula(_entry, Reads.TIES)
            value, gradient, hessian = data.run(formula, rows, x, place.repeat(len(rows)))
            k, live = stiffness[rows] / data.residual_scale[rows], ~data.held[:, None]
            gradient, hessian = k * gradient * live, k * hessian * (live & live[:, None])
            at = cost.with_penalty(
                at, Quadratic(k * (value - target[rows]), gradient, None, hessian)
            )
        return at
