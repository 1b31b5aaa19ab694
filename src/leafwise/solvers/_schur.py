"""Eliminate each row's own coordinates, leaving one quadratic in those that all rows share.

With `H = [[A, B], [B', C]]` over a row's own coordinates and then its slots, the own ones follow
the slots by `-A^-1 B`, and the curvature that is left is the Schur complement `C - B' A^-1 B`. The
complements of the rows add.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from leafwise.solvers._arrays import (
    diagonal,
    finite_or_zero,
    lanes_first,
    lanes_last,
    or_one,
    put,
    take,
)
from leafwise.solvers._incidence import Incidence, triangle
from leafwise.solvers._namespace import Array
from leafwise.solvers._normal import NormalEquations
from leafwise.solvers._orthogonal import Orthogonal
from leafwise.solvers._quadratic import Curvature, Eigenbasis, Quadratic, cancellation
from leafwise.solvers._spectral import Spectral

MOST_LOST = 0.6
"""The share of its digits that an own block may lose before its eigenvectors are needed."""

ROUNDING = 256
"""Units in the last place of the terms that cancel, below which what is left is rounding."""

SHARP = 1e4
"""A curvature this many times its rounding gives errors to four digits."""

BENDING = 8
"""A product or a power of entries bends a flat valley by a small multiple of the gradient."""


class Elimination(NamedTuple):
    """Some rows, with the lanes last.

    Attributes:
        basis: That of each row's own coordinates, with its slots held.
        coupling: How far the best own coordinates fall as each slot rises.
        scale: That of a row's own coordinates and then its slots.
    """

    basis: Eigenbasis
    coupling: Array
    scale: Array


class Complement(NamedTuple):
    """The sum of some rows' Schur complements.

    Attributes:
        matrix: The complement, bordered by the gradient, as its method holds it.
        cancelled: For each coordinate, the size of the terms that its curvature is left of.
        bent: The curvature that what remains of the own gradients may add, times the coordinate.
        determined: How many own directions the rows determine.
        unresolved: How many rows have own coordinates that act only in combination.
    """

    matrix: Array
    cost: Array
    cancelled: Array
    bent: Array
    determined: Array
    unresolved: Array


def _complement(
    matrix: Array, cost: Array, rows: Elimination, own_scale: Array, slopes: Array, reads: Incidence
) -> Complement:
    sizes, own = np.abs(rows.coupling), len(own_scale)
    cancelled = rows.scale[own:] + np.einsum("ij...,i...->j...", sizes, own_scale)
    bent = np.einsum("ij...,i...->j...", sizes, np.abs(slopes))
    determined = np.sum(rows.basis.kinds == Curvature.DETERMINED, axis=0)
    unresolved = determined < np.count_nonzero(own_scale, axis=0)
    sums = reads.summed(cancelled**2), reads.summed(bent), determined.sum(), unresolved.sum()
    return Complement(matrix, cost.sum(), *sums)


def _followed(basis: Eigenbasis, free: Array) -> Array:
    """The directions along which own coordinates follow the slots."""
    return np.where((basis.kinds == Curvature.DETERMINED) & free[:, None], basis.directions, 0)


def _chained(total: Complement, matrix: Array, jacobian: Array) -> Complement:
    cancelled, bent = total.cancelled @ jacobian**2, total.bent @ np.abs(jacobian)
    return total._replace(matrix=matrix, cancelled=cancelled, bent=bent)


@dataclasses.dataclass(frozen=True)
class NormalSchur:
    """Subtracts from each row's `H`, and `matrix` is the result.

    Attributes:
        algebra: How the complement is solved. It has the precision of `H`.
        is_gauss_newton: Whether `H` is a square of first derivatives, which no gradient bends.
    """

    algebra: Spectral
    is_gauss_newton: bool

    def eliminate(
        self, bordered: Array, reads: Incidence, free: Array, resting: Array
    ) -> tuple[Elimination, Complement]:
        """From each row's bordered `H`.

        `free` says which own coordinates follow the slots. `resting` says which have a slope that
        is no sign that the row has yet to converge.
        """
        own, mask = len(free), free & free[:, None]
        scale = np.sqrt(np.abs(diagonal(bordered)[:-1]))
        slopes = np.where(free & ~resting, bordered[-1, :own], 0)
        matrix = np.where(mask, bordered[:own, :own], 0)
        at = Quadratic(bordered[-1, -1], slopes, np.where(free, scale[:own], 0), matrix)
        basis, condition = NormalEquations().axes(at)
        if (lanes := np.flatnonzero(~(condition < self.algebra.eps**-MOST_LOST))).size:
            every = np.ones((own, lanes.size), bool)
            basis = put(basis, lanes, self.algebra.axes(take(at, lanes), every))
        directions = _followed(basis, free)
        sides = np.concatenate([bordered[:own, own:-1], slopes[:, None]], axis=1)
        whitened = np.einsum("ia...,ij...->aj...", directions, sides)
        coupling = np.einsum("ia...,aj...->ij...", directions, whitened[:, :-1])
        left = bordered[own:, own:] - np.einsum("ai...,aj...->ij...", whitened, whitened)
        rows, total = Elimination(basis, coupling, scale), reads.bordered().summed(left)
        bending = slopes * (not self.is_gauss_newton)
        return rows, _complement(total, at.cost, rows, at.scale, bending, reads)

    def stiffened(self, bordered: Array, weights: Array) -> Array:
        """With each own coordinate's curvature raised by its squared slope times its weight."""
        own, bordered = np.arange(len(weights)), bordered.copy()
        bordered[own, own] += weights * bordered[-1, own] ** 2
        return bordered

    def added(self, parts: Sequence[Complement]) -> Complement:
        return Complement._make(map(sum, zip(*parts, strict=True)))

    def chained(self, total: Complement, jacobian: Array) -> Complement:
        """The same over other coordinates, by which `jacobian` differentiates the present ones."""
        bordered = scipy.linalg.block_diag(jacobian, 1)
        return _chained(total, bordered.T @ total.matrix @ bordered, jacobian)

    def quadratic(self, total: Complement, x: Array, held: Array) -> Quadratic:
        """As one lane, which is exactly flat along any freedom that is common to all the rows."""
        kept, eps = np.append(~held, True), self.algebra.eps
        bordered = np.where(kept & kept[:, None], total.matrix, 0)
        bordered[-1, -1] = total.cost
        if np.isfinite(bordered).all():
            bent = np.where(x == 0, 0, total.bent / np.abs(x))
            size = np.sqrt(or_one(ROUNDING * eps * total.cancelled + BENDING * bent))
            values, basis = np.linalg.eigh(bordered[:-1, :-1] / size / size[:, None])
            if (is_flat := np.abs(values) <= 1).any():
                basis = np.where(np.abs(basis) > cancellation(eps), basis, 0)[:, ~is_flat]
                bordered[:-1, :-1] = (basis * values[~is_flat]) @ basis.T * size * size[:, None]
                bordered[-1, :-1] = basis @ (bordered[-1, :-1] / size @ basis) * size
        return self.algebra.quadratic(bordered[..., None])

    def resolved(self, total: Complement) -> int:
        """How many directions, shared and own, are well clear of rounding."""
        size = np.sqrt(or_one(ROUNDING * self.algebra.eps * total.cancelled))
        values = np.linalg.eigvalsh(total.matrix[:-1, :-1] / size / size[:, None])
        return int(total.determined + np.sum(values >= SHARP))

    def may_lack_digits(self, total: Complement) -> bool:
        """Whether squaring may have lost a direction that `ProjectedSchur` would resolve."""
        if not self.is_gauss_newton or not np.isfinite(total.matrix).all():
            return False
        expected = total.determined + np.count_nonzero(total.cancelled)
        return bool(total.unresolved or self.resolved(total) < expected)


@dataclasses.dataclass(frozen=True)
class ProjectedSchur:
    """Projects the own columns out of each row's Jacobian, and `matrix` is a root of the result.

    Nothing is squared until after it has cancelled. The methods are those of `NormalSchur`.
    """

    algebra: Orthogonal

    def eliminate(
        self, bordered: Array, reads: Incidence, free: Array, resting: Array
    ) -> tuple[Elimination, Complement]:
        """From each row's `[J | r]`, above a row that ends in its cost."""
        own, cost, tall = len(free), bordered[-1, -1], lanes_first(bordered[:-1])
        columns, left = tall[..., :own], tall[..., own:]
        scale = np.sqrt(np.einsum("lni,lni->il", tall, tall))[:-1]
        own_scale = np.where(free, scale[:own], 0)
        basis = Eigenbasis(np.zeros((0, 0, len(cost))), np.zeros((0, len(cost)), np.int8))
        if own:
            root = lanes_last(triangle(tall[..., : own + 1]), 2)[:-1]
            basis = self.algebra.axes(Quadratic(cost, own_scale, own_scale, root), free)
        directions = lanes_first(_followed(basis, free))
        orthonormal, explained = columns @ directions, np.zeros(())
        for _ in range(2):  # the second removes what rounding has left of the first
            shares = orthonormal.mT @ left
            left, explained = left - orthonormal @ shares, explained + shares
        rows = Elimination(basis, lanes_last(directions @ explained[..., :-1], 2), scale)
        total = reads.bordered().root(left)
        return rows, _complement(total, cost, rows, own_scale, 0 * own_scale, reads)

    def stiffened(self, bordered: Array, weights: Array) -> Array:
        slopes = np.einsum("nil,nl->il", bordered[:-1, : len(weights)], bordered[:-1, -1])
        unit = np.eye(len(weights), bordered.shape[1])[..., None]
        return np.concatenate([unit * (np.sqrt(weights) * slopes)[:, None], bordered])

    def added(self, parts: Sequence[Complement]) -> Complement:
        if len(parts) == 1:
            return parts[0]
        roots, *rest = zip(*parts, strict=True)
        return Complement._make([triangle(np.concatenate(roots)), *map(sum, rest)])

    def chained(self, total: Complement, jacobian: Array) -> Complement:
        return _chained(total, total.matrix @ scipy.linalg.block_diag(jacobian, 1), jacobian)

    def quadratic(self, total: Complement, x: Array, held: Array) -> Quadratic:
        size = self._rounding(total)
        scaled, residuals = np.where(held, 0, total.matrix[:, :-1] / size), total.matrix[:, -1]
        scaled = scaled * (is_live := np.linalg.norm(scaled, axis=0) > 1)
        if np.isfinite(total.matrix).all():
            left, singular, right = np.linalg.svd(scaled, full_matrices=False)
            if (kept := singular > 1).sum() < is_live.sum():
                scaled, residuals = (
                    (singular[:, None] * right * is_live)[kept],
                    residuals @ left[:, kept],
                )
        root = triangle(np.column_stack([scaled * size, residuals]))
        root[-1, -1] = total.cost
        return self.algebra.quadratic(root[..., None])

    def resolved(self, total: Complement) -> int:
        singular = np.linalg.svdvals(finite_or_zero(total.matrix[:, :-1] / self._rounding(total)))
        return int(total.determined + np.sum(singular > 1))

    def may_lack_digits(self, total: Complement) -> bool:
        return False

    def _rounding(self, total: Complement) -> Array:
        return self.algebra.cutoff(len(total.matrix)) * np.sqrt(or_one(total.cancelled))


Schur = NormalSchur | ProjectedSchur
