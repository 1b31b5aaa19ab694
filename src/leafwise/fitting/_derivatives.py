"""Derivatives of a function that may support only forward mode, or only reverse."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from leafwise.fitting._quadratic import or_one

Array = jax.Array

MODES = ("forward", "reverse", "forward twice", "differences")
"""Ways to get a Jacobian (the first two), or a Hessian, in order of preference."""


class Derivatives(NamedTuple):
    """One of the modes. Differences also need the precision, and which coordinates are curved."""

    mode: str
    eps: float
    curved: Any

    def sloped(self, scalar: Callable[[Array], Array]) -> Callable[[Array], tuple[Array, Array]]:
        """The function that gives a scalar function's gradient, and then its value."""
        derive: Any = jax.jacfwd if self.mode == "forward twice" else jax.grad
        both: Callable[[Array], tuple[Array, Array]] = derive(
            lambda x: (scalar(x),) * 2, has_aux=True
        )
        return both

    def linearize(self, function: Callable[[Array], Any], x: Array) -> tuple[Array, Any, Any]:
        """For a function that returns a vector and something more: both, and `J` between them.

        In reverse mode it is the transpose of `J`, which for a Hessian is the same.
        """
        if self.mode in ("forward", "forward twice"):
            result, linear, more = jax.linearize(function, x, has_aux=True)
            # Otherwise XLA recomputes each sine and cosine for every column of the Jacobian.
            return result, jax.lax.optimization_barrier(linear), more
        if self.mode == "reverse":
            result, pull_back, more = jax.vjp(function, x, has_aux=True)
            return result, lambda v: pull_back(v)[0], more
        sizes = jnp.where(self.curved | (x == 0), 1, jnp.abs(x))

        def difference(v: Array) -> Any:
            width = self.eps ** (1 / 3) / or_one(jnp.max(jnp.abs(v) / sizes))
            ends = jax.lax.map(lambda x: function(x)[0], jnp.stack([x + width * v, x - width * v]))
            return (ends[0] - ends[1]) / (2 * width)

        result, more = function(x)
        return result, difference, more

    def derive(self, function: Callable[[Array], Any], x: Array) -> tuple[Array, Array, Any]:
        """The same, with the columns of `J` as the rows of an array."""
        result, linear, more = self.linearize(function, x)
        if self.mode == "reverse":
            return result, _over_basis(linear, result).T, more
        return result, _over_basis(linear, x), more


def _over_basis(linear: Callable[[Array], Array], like: Array) -> Array:
    """A function of each unit vector. A bounded number run at once, which bounds the memory."""
    size = len(like)
    if size <= 64:
        return jax.vmap(linear)(jnp.eye(size, dtype=like.dtype))
    blocks = -(-size // 64)
    width = -(-size // blocks)
    places = jnp.arange(blocks * width).reshape(blocks, width)
    each = jax.vmap(lambda i: linear((jnp.arange(size) == i).astype(like.dtype)))
    return jnp.asarray(jax.lax.map(each, places).reshape(blocks * width, -1)[:size])
