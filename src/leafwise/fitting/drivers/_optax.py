"""Rounds of an Optax optimiser, projected onto the box."""

import dataclasses
import importlib
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.errors import LeafwiseTypeError
from leafwise.fitting.evaluators import CostFunction
from leafwise.fitting.objectives import Formula, Row
from leafwise.programs import program_key
from leafwise.solvers import Array, State, choose, everywhere, put, take
from leafwise.tree import is_random_key

ROUND = 10
"""Steps between checks, each of which costs about as much as two steps."""


@dataclasses.dataclass(frozen=True)
class _Optimizer:
    """Equal for optimisers that compute the same, whenever they were made."""

    key: Hashable
    optax: Any = dataclasses.field(compare=False)

    def init(self, x: jax.Array) -> list[jax.Array]:
        return _stored(self.optax.init(x))

    def update(
        self, stored: list[jax.Array], x: jax.Array, gradient: jax.Array, now: jax.Array, value: Any
    ) -> Any:
        like, structure = jax.tree.flatten(self.optax.init(x))
        leaves = (
            jax.random.wrap_key_data(array, impl=jax.random.key_impl(first))
            if is_random_key(first)
            else array
            for array, first in zip(stored, like, strict=True)
        )
        step, state = self.optax.update(
            gradient,
            jax.tree.unflatten(structure, leaves),
            x,
            value=now,
            grad=gradient,
            value_fn=value,
        )
        return step.astype(x.dtype), [
            new.astype(old.dtype) for new, old in zip(_stored(state), stored, strict=True)
        ]


def _stored(state: Any) -> list[jax.Array]:
    """A state as arrays that the host can hold."""
    return [
        jax.random.key_data(x) if is_random_key(x) else jnp.asarray(x)
        for x in jax.tree.leaves(state)
    ]


@dataclasses.dataclass(frozen=True)
class _Init:
    optimizer: _Optimizer

    def __call__(self, row: Row, x: jax.Array) -> list[jax.Array]:
        return [x, *self.optimizer.init(x)]


@dataclasses.dataclass(frozen=True)
class _Steps:
    """Gives the best point seen, the cost at every point, the last, and the optimiser's state."""

    optimizer: _Optimizer

    def __call__(
        self,
        row: Row,
        best: jax.Array,
        box: jax.Array,
        count: jax.Array,
        x: jax.Array,
        *stored: jax.Array,
    ) -> list[jax.Array]:
        def value(x: jax.Array) -> jax.Array:
            return row.at(x)[0]

        def step(number: Any, carry: Any) -> Any:
            best, lowest, costs, x, stored = carry
            gradient, now = row.derivatives.gradient(value, x)
            best, lowest = choose((now < lowest) & jnp.isfinite(now), (x, now), (best, lowest))
            change, stored = self.optimizer.update(stored, x, gradient, now, value)
            return best, lowest, costs.at[number].set(2 * now), jnp.clip(x + change, *box), stored

        lowest = value(best)
        best, lowest, costs, x, state = jax.lax.fori_loop(
            0, count, step, (best, lowest, jnp.zeros(ROUND + 1, lowest.dtype), x, list(stored))
        )
        # On a tie in rounding, the later point is the better one.
        now = value(x)
        is_later = jnp.isfinite(now) & (now <= lowest + 4 * row.derivatives.eps * jnp.abs(lowest))
        return [jnp.where(is_later, x, best), costs.at[count].set(2 * now), x, *state]


def _identified(given: Any, like: jax.ShapeDtypeStruct) -> _Optimizer:
    optimizer = _Optimizer(None, importlib.import_module("optax").with_extra_args_support(given))

    def one_step(x: jax.Array) -> Any:
        return optimizer.update(optimizer.init(x), x, x, x.sum(), jnp.sum)

    try:
        closed = jax.make_jaxpr(one_step)(like)
    except Exception as error:  # the optimiser's own code
        raise LeafwiseTypeError(
            f"The optimizer failed on a vector of {like.shape[0]:,} coordinates: "
            f"{str(error).partition(chr(10))[0]}\nminimize gives it one vector, so it can have no "
            "mask or labels by path. Use fixed= to hold leaves, or write the loop with Optax."
        ) from error
    return dataclasses.replace(optimizer, key=program_key(closed, order=0))


class OptaxSteps:
    """A first-order `Method`. Its learning rate is in the user's units, so nothing is rescaled."""

    is_scaled = False

    def __init__(self, function: CostFunction, rows: Array, x: Array, optimizer: Any) -> None:
        self._function, self._rows = function, rows
        self._optimizer = _identified(
            optimizer, jax.ShapeDtypeStruct(x.shape[:1], function.block.dtype)
        )
        self._state = function.block.run(Formula(_Init(self._optimizer)), rows, x)

    def round(self, lanes: Array, state: State, enough: Array) -> tuple[Array, list[Array], Array]:
        function, geometry = self._function, self._function.geometry_of(self._rows[lanes])
        counts = np.minimum(ROUND, function.criteria.max_steps - state.steps).astype(np.int32)
        box = np.stack([np.where(geometry.held, state.x, limit) for limit in geometry[:2]])
        inputs = state.x, box, counts, *take(self._state, lanes)
        formula = Formula(_Steps(self._optimizer))
        best, costs, *new = function.block.run(formula, self._rows[lanes], *inputs)
        self._state = put(self._state, lanes, new)
        taken = [own[1 : count + 1] for own, count in zip(costs.T, counts, strict=True)]
        return best.astype(float), taken, ~everywhere(np.isfinite(new[0]))
