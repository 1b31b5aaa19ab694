"""A Hessian that may be indefinite or singular, by its eigenvectors."""

import dataclasses
from typing import ClassVar

from leafwise.solvers._arrays import (
    finite_or_zero,
    identity_like,
    lanes_first,
    lanes_last,
    or_one,
    total,
    weighted,
)
from leafwise.solvers._namespace import Array, namespace
from leafwise.solvers._normal import NormalEquations
from leafwise.solvers._quadratic import (
    Curvature,
    Eigenbasis,
    Quadratic,
    Solve,
    in_eigenbasis,
    scaled_axes,
)


@dataclasses.dataclass(frozen=True)
class Spectral:
    """`matrix` is the Hessian, whose precision is `eps`.

    Steps use the size of each eigenvalue, which keeps them downhill (Dauphin et al., 2014).
    """

    eps: float

    is_accurate: ClassVar[bool] = True
    # One factorisation serves every damping.
    damping_tries: ClassVar[int] = 12

    quadratic = staticmethod(NormalEquations.quadratic)

    @property
    def cutoff(self) -> float:
        """The share of the largest eigenvalue that is rounding. A Hessian is a sum of terms of
        both signs, so it has lost some digits: allow a fifth of them."""
        return float(self.eps**0.8)

    def eigen(self, at: Quadratic, scale: Array, free: Array) -> tuple[Array, Array, Array]:
        """The scaled Hessian's eigenvalues and eigenvectors, and the size of its rounding."""
        xp = namespace(scale)
        scaled = at.matrix / scale / scale[:, None]
        scaled = xp.where(free & free[:, None], finite_or_zero(scaled), identity_like(scaled))
        values, basis = xp.linalg.eigh(lanes_first(scaled))
        values = lanes_last(values, 1)
        largest = xp.maximum(xp.max(xp.abs(values), axis=0), 1)
        return values, lanes_last(basis, 2), self.cutoff * largest

    @property
    def least_scale(self) -> float:
        return float(self.cutoff**0.5)

    def solver(self, at: Quadratic, scale: Array, free: Array, held: Array) -> Solve:
        xp = namespace(scale)
        values, basis, rounding = self.eigen(at, scale, free)
        gradient = xp.where(free, at.gradient + weighted(at.matrix, held), 0) / scale
        sizes = xp.maximum(xp.abs(values), rounding)
        condition = xp.max(sizes, axis=0) / xp.min(xp.abs(values), axis=0)
        return in_eigenbasis(basis, sizes, weighted(basis, gradient), condition)

    def quadratic_form(self, at: Quadratic, step: Array) -> Array:
        return total(step * weighted(at.matrix, step))

    def axes(self, at: Quadratic, free: Array) -> Eigenbasis:
        """The axes among the `free` coordinates."""
        xp = namespace(at.scale)
        values, basis, rounding = self.eigen(at, or_one(at.scale), free)
        kinds = xp.where(values < -rounding, Curvature.DOWNHILL, Curvature.FLAT)
        kinds = xp.where(values > rounding, Curvature.DETERMINED, kinds)
        return scaled_axes(basis, xp.sqrt(xp.abs(values)), kinds, at.scale, self.eps)
