"""Derivatives of a function that may support only forward mode, or only reverse."""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from leafwise.programs import absorbing_constant_zeros, absorbing_zeros
from leafwise.solvers import or_one

MAX_AT_ONCE = 64
"""How many directions are differentiated together, which bounds the memory."""

Linear = Callable[[jax.Array], jax.Array]


class Mode(enum.Enum):
    """Ways to get a Jacobian (the first two) or a Hessian, in order of preference."""

    FORWARD = enum.auto()
    REVERSE = enum.auto()
    FORWARD_TWICE = enum.auto()
    DIFFERENCES = enum.auto()


class Derivatives(NamedTuple):
    """One way to differentiate.

    Attributes:
        is_guarded: Whether zero times infinity or NaN is zero, which costs time.
        eps: With `curved`, what differences need to choose a step.
        identity: The unit vectors, if the evaluator can make use of their zeros.
    """

    mode: Mode
    is_guarded: bool
    eps: float
    curved: NDArray[np.bool_]
    identity: jax.Array | None

    def gradient(self, scalar: Linear, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A scalar function's gradient, and then its value."""
        if self.is_guarded:
            return absorbing_constant_zeros(lambda x: self._gradient(scalar, x)[0])(x), scalar(x)
        return self._gradient(scalar, x)

    def _gradient(self, scalar: Linear, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        if self.mode is Mode.FORWARD_TWICE:
            value, linear = jax.linearize(scalar, x)
            return self._over_basis(self._guarded(linear), x), value
        value, pull_back = jax.vjp(scalar, x)
        return self._guarded(lambda seed: pull_back(seed)[0])(jnp.ones_like(value)), value

    def columns(
        self, function: Callable[[jax.Array], Any], x: jax.Array, along: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array, Any]:
        """For a function that returns a vector and something more: both, and `J` between them.

        The columns of `J` are the rows of an array. If `J` is symmetric, `along` may hold
        directions, as rows, to multiply it by.
        """
        if self.is_guarded:
            result, more = function(x)
            columns = absorbing_constant_zeros(lambda x: self._columns(function, x, along)[1])(x)
            return result, columns, more
        return self._columns(function, x, along)

    def _columns(
        self, function: Callable[[jax.Array], Any], x: jax.Array, along: jax.Array | None
    ) -> tuple[jax.Array, jax.Array, Any]:
        result, linear, more = self._linearize(function, x)
        if along is not None:
            return result, jax.vmap(linear)(along), more
        if self.mode is Mode.REVERSE:
            return result, self._replace(identity=None)._over_basis(linear, result).T, more
        return result, self._over_basis(linear, x), more

    def _guarded(self, linear: Linear) -> Linear:
        return absorbing_zeros(linear) if self.is_guarded else linear

    def _linearize(
        self, function: Callable[[jax.Array], Any], x: jax.Array
    ) -> tuple[jax.Array, Linear, Any]:
        if self.mode is Mode.REVERSE:
            result, pull_back, more = jax.vjp(function, x, has_aux=True)
            return result, self._guarded(lambda v: pull_back(v)[0]), more
        if self.mode is not Mode.DIFFERENCES:
            result, linear, more = jax.linearize(function, x, has_aux=True)
            # Otherwise XLA recomputes each sine and cosine for every column of the Jacobian.
            return result, self._guarded(jax.lax.optimization_barrier(linear)), more
        sizes = jnp.where(self.curved | (x == 0), 1, jnp.abs(x))

        def difference(v: jax.Array) -> Any:
            width = self.eps ** (1 / 3) / or_one(jnp.max(jnp.abs(v) / sizes))
            ends = jax.lax.map(lambda x: function(x)[0], jnp.stack([x + width * v, x - width * v]))
            return (ends[0] - ends[1]) / (2 * width)

        result, more = function(x)
        return result, difference, more

    def _over_basis(self, linear: Linear, like: jax.Array) -> jax.Array:
        size = len(like)
        if self.identity is not None:
            return jax.vmap(linear)(self.identity)
        if size <= MAX_AT_ONCE:
            return jax.vmap(linear)(jnp.eye(size, dtype=like.dtype))
        blocks = -(-size // MAX_AT_ONCE)
        width = -(-size // blocks)
        places = jnp.arange(blocks * width).reshape(blocks, width)
        each = jax.vmap(lambda i: linear((jnp.arange(size) == i).astype(like.dtype)))
        found: jax.Array = jax.lax.map(each, places)
        return found.reshape(blocks * width, *found.shape[2:])[:size]
