"""Robust losses under SciPy's names, as functions of a squared, scaled residual."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

Loss = Callable[[jax.Array], tuple[Any, Any, Any]]
"""Gives `rho(z)`, `rho'(z)` and the curvature in the residual, `rho' + 2 z rho''`."""


def _soft_l1(z: jax.Array) -> tuple[Any, Any, Any]:
    root = jnp.sqrt(1 + z)
    return 2 * z / (root + 1), 1 / root, root**-3


def _huber(z: jax.Array) -> tuple[Any, Any, Any]:
    root = jnp.sqrt(jnp.maximum(z, 1))
    return jnp.where(z <= 1, z, 2 * root - 1), 1 / root, (z <= 1).astype(z.dtype)


def _cauchy(z: jax.Array) -> tuple[Any, Any, Any]:
    slope = 1 / (1 + z)
    return jnp.log1p(z), slope, slope * (2 * slope - 1)


def _arctan(z: jax.Array) -> tuple[Any, Any, Any]:
    slope = 1 / (1 + z * z)
    return jnp.arctan(z), slope, slope * (4 * slope - 3)


LOSSES: dict[str, Loss | None] = {
    "linear": None,
    "soft_l1": _soft_l1,
    "huber": _huber,
    "cauchy": _cauchy,
    "arctan": _arctan,
}
