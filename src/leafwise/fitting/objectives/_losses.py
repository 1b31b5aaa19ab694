"""Robust losses under SciPy's names, as functions of a squared, scaled residual."""

from collections.abc import Callable

from leafwise.solvers import Array, namespace

Loss = Callable[[Array], tuple[Array, Array, Array]]
"""Gives `rho(z)`, `rho'(z)` and the curvature in the residual, `rho' + 2 z rho''`."""


def _soft_l1(z: Array) -> tuple[Array, Array, Array]:
    root = namespace(z).sqrt(1 + z)
    return 2 * z / (root + 1), 1 / root, root**-3


def _huber(z: Array) -> tuple[Array, Array, Array]:
    root = namespace(z).sqrt(namespace(z).maximum(z, 1))
    return namespace(z).where(z <= 1, z, 2 * root - 1), 1 / root, (z <= 1).astype(z.dtype)


def _cauchy(z: Array) -> tuple[Array, Array, Array]:
    slope = 1 / (1 + z)
    return namespace(z).log1p(z), slope, slope * (2 * slope - 1)


def _arctan(z: Array) -> tuple[Array, Array, Array]:
    slope = 1 / (1 + z * z)
    return namespace(z).arctan(z), slope, slope * (4 * slope - 3)


LOSSES: dict[str, Loss] = {
    "soft_l1": _soft_l1,
    "huber": _huber,
    "cauchy": _cauchy,
    "arctan": _arctan,
}
