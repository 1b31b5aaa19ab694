"""Draw an entry that has no coordinate of its own towards a value."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from leafwise.fitting.evaluators import Block
from leafwise.fitting.objectives import Formula, Reads, Row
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


class Spring(NamedTuple):
    """Wherever a stiff spring comes to rest, the rest of the cost is at its least for that value.

    Attributes:
        places: Which free or tied entry each spring draws.
        targets: For each spring and each row of the block, as is `stiffness`.
    """

    places: Array
    targets: Array
    stiffness: Array

    def stretches(self, block: Block, rows: Array, x: Array) -> list[Quadratic]:
        """The function that each spring adds the square of, and its derivatives."""
        found = []
        for place, target, stiffness in zip(*self, strict=True):
            value, gradient, hessian = block.run(
                Formula(_entry, Reads.TIES), rows, x, place.repeat(len(rows))
            )
            k, live = stiffness[rows] / block.unit[rows], ~block.held[:, None]
            gradient, hessian = k * gradient * live, k * hessian * (live & live[:, None])
            found.append(Quadratic(k * (value - target[rows]), gradient, None, hessian))
        return found

    def added(self, block: Block, rows: Array, x: Array, at: Quadratic) -> Quadratic:
        """An accurate quadratic with the springs in it."""
        for stretch in self.stretches(block, rows, x):
            at = block.evaluator.objective.with_spring(at, stretch)
        return at
