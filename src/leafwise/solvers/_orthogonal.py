"""Least squares by QR and SVD, which do not square the condition number."""

import dataclasses
from typing import ClassVar

from leafwise.solvers._arrays import (
    finite_or_zero,
    lanes_first,
    lanes_last,
    norm,
    or_one,
    total,
    transposed,
    weighted,
)
from leafwise.solvers._namespace import Array, namespace
from leafwise.solvers._quadratic import (
    Curvature,
    Eigenbasis,
    Quadratic,
    Solve,
    in_eigenbasis,
    scaled_axes,
)

MAX_ROUNDED_ROWS = 1000
"""Rounding in a column grows as the root of its length, until blocked sums hold it level."""


@dataclasses.dataclass(frozen=True)
class Orthogonal:
    """`matrix` is `[R | Q'r]`.

    Attributes:
        eps: The precision of the Jacobian.
        rows: How many residuals there are.
    """

    eps: float
    rows: int

    is_accurate: ClassVar[bool] = True
    # One factorisation serves every damping.
    damping_tries: ClassVar[int] = 12

    @staticmethod
    def quadratic(bordered: Array) -> Quadratic:
        """From the triangular factor of `[J | r]`, with the cost as its last entry."""
        cost, matrix, triangle = bordered[-1, -1], bordered[:-1], bordered[:-1, :-1]
        return Quadratic(cost, weighted(triangle, matrix[:, -1]), norm(triangle), matrix)

    def cutoff(self, size: int) -> float:
        """The singular value below which unit columns are dependent, but for rounding."""
        return float(4 * self.eps * (size + min(self.rows, MAX_ROUNDED_ROWS) ** 0.5))

    @property
    def least_scale(self) -> float:
        return self.eps

    def solver(self, at: Quadratic, scale: Array, free: Array, held: Array) -> Solve:
        xp, triangle = namespace(scale), at.matrix[:, :-1]
        left, singular, right = _svd(xp.where(free, triangle / scale, 0))
        kept = singular > self.cutoff(len(free)) * singular[0]
        misfit = at.matrix[:, -1] + weighted(transposed(triangle), held)
        gradient = xp.where(kept, weighted(left, misfit) * singular, 0)
        values = xp.where(kept, singular**2, 1)
        condition = singular[0] ** 2 / xp.min(values, axis=0)
        condition = xp.where(xp.sum(kept, axis=0) == xp.sum(free, axis=0), condition, xp.inf)
        return in_eigenbasis(transposed(right), values, gradient, condition)

    def quadratic_form(self, at: Quadratic, step: Array) -> Array:
        return total(weighted(transposed(at.matrix[:, :-1]), step) ** 2)

    def axes(self, at: Quadratic, free: Array) -> Eigenbasis:
        """The axes among the `free` coordinates."""
        xp = namespace(at.scale)
        used = free & (at.scale > 0)
        _, singular, right = _svd(xp.where(used, at.matrix[:, :-1] / or_one(at.scale), 0))
        kinds = xp.where(singular > self.cutoff(len(free)), Curvature.DETERMINED, Curvature.FLAT)
        return scaled_axes(transposed(right), singular, kinds, at.scale, self.eps)


def _svd(matrix: Array) -> tuple[Array, Array, Array]:
    left, singular, right = namespace(matrix).linalg.svd(lanes_first(finite_or_zero(matrix)))
    return lanes_last(left, 2), lanes_last(singular, 1), lanes_last(right, 2)
