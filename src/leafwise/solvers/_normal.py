"""The normal equations: fast for small problems that are well conditioned."""

import dataclasses
from typing import ClassVar

import jax
import numpy as np

from leafwise.solvers._arrays import diagonal, identity_like, or_one, total, transposed, weighted
from leafwise.solvers._namespace import Array, namespace
from leafwise.solvers._quadratic import Curvature, Damped, Eigenbasis, Quadratic, Solve

RIDGE = 64
"""Units in the last place that are added to the diagonal. They outweigh what rounding takes from
it, so that a singular `J'J` still gives a step."""


@dataclasses.dataclass(frozen=True)
class NormalEquations:
    """`matrix` is `H` itself. Nothing here calls LAPACK, so that lanes vectorise."""

    is_accurate: ClassVar[bool] = False
    # Every lane waits for the slowest, and the search resumes at the next step anyway.
    damping_tries: ClassVar[int] = 3

    @staticmethod
    def quadratic(bordered: Array) -> Quadratic:
        """From `H`, with a last row that holds half the gradient and then the cost."""
        xp, matrix = namespace(bordered), bordered[:-1, :-1]
        scale = xp.sqrt(xp.abs(diagonal(matrix)))
        return Quadratic(bordered[-1, -1], bordered[-1, :-1], scale, matrix)

    @property
    def least_scale(self) -> float:
        return 0.0  # a factorisation does not mind how its coordinates are scaled

    def solver(self, at: Quadratic, scale: Array, free: Array, held: Array) -> Solve:
        xp = namespace(scale)
        weights = xp.where(free, 1 / scale, 0)
        gradient = xp.where(free, at.gradient + weighted(at.matrix, held), 0) * weights
        own = diagonal(at.matrix) * weights * weights * (1 + RIDGE * xp.finfo(scale.dtype).eps)

        def solve(damping: Array) -> Damped:
            damped = xp.where(free, own + damping, 1)
            scaled = at.matrix * weights * weights[:, None]
            inverse = _inverse(xp.where(identity_like(scaled), damped, scaled))
            step = -weighted(inverse, gradient)
            slope = total(step * weighted(inverse, step))
            return Damped(step, slope, -total(gradient * step), total(diagonal(inverse) * damped))

        return solve

    def quadratic_form(self, at: Quadratic, step: Array) -> Array:
        return total(step * weighted(at.matrix, step))

    def axes(self, at: Quadratic) -> tuple[Eigenbasis, Array]:
        """The axes, from NumPy arrays, and a condition number that says how far to trust them."""
        size, used, scale = len(at.scale), at.scale > 0, or_one(at.scale)
        work = at.matrix / scale / scale[:, None]
        coupled = np.any(work.any(axis=0) & ~used, axis=0)
        diagonal(work)[...] += ~used
        # Gram-Schmidt in the metric of H, which gives the inverse of its Cholesky factor.
        directions = np.zeros_like(work)
        diagonal(directions)[...] = 1
        for j in range(size):
            shares = work[j, j + 1 :] / work[j, j]
            work[j + 1 :, j + 1 :] -= work[j, j + 1 :, None] * shares
            directions[: j + 1, j + 1 :] -= directions[: j + 1, j, None] * shares
        directions /= np.sqrt(diagonal(work))
        condition = np.einsum("ij...,ij...->...", directions, directions)
        directions /= scale[:, None]
        kinds = np.where(used, np.int8(Curvature.DETERMINED), np.int8(Curvature.FLAT))
        return Eigenbasis(directions, kinds), np.where(coupled, np.inf, condition)


def _inverse(matrix: Array) -> Array:
    """The inverse of a symmetric matrix, or NaN unless it is positive definite.

    By the sweep operator (Goodnight, 1979), which is one rank-one update for each coordinate.
    It reads only the lower triangle, so that native code need not compute the other.
    """
    xp, size = namespace(matrix), len(matrix)
    index = np.arange(size).reshape(size, *[1] * (matrix.ndim - 2))

    def sweep(j: Array | int, work: Array) -> Array:
        row, pivot = xp.where(index <= j, work[j], work[:, j]), work[j, j]
        swept = index == j
        row = xp.where(swept, -1, row)
        share = row / xp.where(pivot > 0, pivot, xp.nan)
        return xp.where(swept | swept[:, None], 0, work) - row * share[:, None]

    if isinstance(matrix, jax.Array):
        matrix = jax.lax.fori_loop(0, size, sweep, matrix)
    else:
        for j in range(size):
            matrix = sweep(j, matrix)
    return -xp.where(index <= index[:, None], matrix, transposed(matrix))
