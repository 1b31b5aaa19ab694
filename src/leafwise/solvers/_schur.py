"""Eliminate each row's own coordinates, leaving one quadratic in those that all rows share."""

from typing import NamedTuple

import numpy as np

from leafwise.solvers._arrays import (
    Array,
    diagonal,
    lanes_first,
    or_one,
    product,
    put,
    take,
    transposed,
)
from leafwise.solvers._normal import Normal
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
        axes: Those of each row's own coordinates, with the shared ones held.
        coupling: How far the best own coordinates fall as each shared one rises.
        scale: That of all a row's coordinates, the shared ones first.
    """

    axes: Eigenbasis
    coupling: Array
    scale: Array


class Complement(NamedTuple):
    """The sum of some rows' Schur complements. Those of different rows add.

    Attributes:
        bordered: The shared `H`, with half the gradient and then the cost as a last row.
        cancelled: For each shared coordinate, the size of the terms that its curvature is left of.
        bent: The curvature that what remains of the own gradients may add, times the coordinate.
        unresolved: How many rows have own coordinates that act only in combination.
        root: None, or a matrix whose square is `bordered` but for the cost. Those of rows stack.
    """

    bordered: Array
    cancelled: Array
    bent: Array
    unresolved: Array
    root: Array = None


def eliminate(
    bordered: Array, shared: int, free: Array, eps: float
) -> tuple[Elimination, Complement]:
    """From each row's bordered `H`, whose `shared` first coordinates are common to all.

    `free` says which own coordinates follow the shared ones, and `eps` is the precision of `H`.
    """
    own, kept = slice(shared, None), np.r_[:shared, len(bordered) - 1]
    mask = np.append(free, np.ones((1, free.shape[1]), bool), axis=0)
    at = Normal.quadratic(np.where(mask & mask[:, None], bordered[own, own], 0))
    axes, condition = Normal().axes(at)
    if (lanes := np.flatnonzero(~(condition < eps**-MOST_LOST))).size:
        axes = put(
            axes, lanes, Spectral(eps).axes(take(at, lanes), np.ones((len(free), lanes.size), bool))
        )
    directions = np.where((axes.kinds == Curvature.DETERMINED) & free[:, None], axes.directions, 0)
    sides = np.concatenate([bordered[shared:-1, :shared], at.gradient[:, None]], axis=1)
    whitened = np.einsum("ia...,ij...->aj...", directions, sides)
    coupling = np.einsum("ia...,aj...->ij...", directions, whitened[:, :-1])
    complement = bordered[kept[:, None], kept] - np.einsum("ai...,aj...->ij...", whitened, whitened)
    complement[-1, -1] = bordered[-1, -1]
    scale = np.sqrt(np.abs(diagonal(bordered)[:-1]))
    cancelled = scale[:shared] + np.einsum("ij...,i...->j...", np.abs(coupling), at.scale)
    bent = np.einsum("ij...,i...->j...", np.abs(coupling), np.abs(at.gradient))
    unresolved = (axes.kinds != Curvature.DETERMINED).sum(axis=0) > (at.scale == 0).sum(axis=0)
    total = Complement(*(x.sum(axis=-1) for x in (complement, cancelled**2, bent, unresolved)))
    return Elimination(axes, coupling, scale), total


def eliminate_roots(
    at: Quadratic, shared: int, free: Array, algebra: Orthogonal
) -> tuple[Elimination, Complement]:
    """The same from each row's root of `H`. Nothing is squared until after it has cancelled."""
    own_matrix, sides = at.matrix[:, shared:], np.delete(at.matrix, np.s_[shared:-1], axis=1)
    own_scale = np.where(free, at.scale[shared:], 0)
    axes = Eigenbasis(np.zeros((0, 0, len(at.cost))), np.zeros((0, len(at.cost)), np.int8))
    if len(free):
        axes = algebra.axes(at._replace(matrix=own_matrix, scale=own_scale), free)
    directions = np.where((axes.kinds == Curvature.DETERMINED) & free[:, None], axes.directions, 0)
    basis, explained = product(own_matrix[:, :-1], directions), 0
    for _ in range(2):  # the second removes what rounding has left of the first
        shares = product(transposed(basis), sides)
        sides, explained = sides - product(basis, shares), explained + shares
    coupling = product(directions, explained)[:, :-1]
    root = triangle(lanes_first(sides).reshape(-1, shared + 1))
    bordered = root.T @ root
    bordered[-1, -1] = at.cost.sum()
    cancelled = at.scale[:shared] + np.einsum("ij...,i...->j...", np.abs(coupling), own_scale)
    unresolved = (axes.kinds != Curvature.DETERMINED).sum(axis=0) > (own_scale == 0).sum(axis=0)
    sums = (cancelled**2).sum(axis=-1), np.zeros(shared), unresolved.sum()
    return Elimination(axes, coupling, at.scale), Complement(bordered, *sums, root)


def triangle(rows: Array) -> Array:
    """The square, triangular matrix with the same square."""
    return np.linalg.qr(np.concatenate([rows, np.zeros((rows.shape[1],) * 2)]), "r")


def is_blurred(total: Complement, eps: float) -> bool:
    """Whether squaring may have lost a direction that roots would resolve."""
    size = np.sqrt(or_one(ROUNDING * eps * total.cancelled))
    values = np.linalg.eigvalsh(total.bordered[:-1, :-1] / size / size[:, None])
    return bool(total.unresolved or np.sum(values < SHARP) > np.sum(total.cancelled == 0))


def root_without_rounding(total: Complement, algebra: Orthogonal) -> Array:
    """As `without_rounding`, but bordered as `Orthogonal` takes it."""
    size = algebra.cutoff(len(total.root)) * np.sqrt(or_one(total.cancelled))
    scaled = total.root[:, :-1] / size
    is_live = np.linalg.norm(scaled, axis=0) > 1
    left, singular, right = np.linalg.svd(scaled * is_live, full_matrices=False)
    root = triangle(np.column_stack([total.root[:, :-1] * is_live, total.root[:, -1]]))
    if np.sum(singular > 1) < is_live.sum():
        rows = singular[:, None] * right * size * is_live, total.root[:, -1] @ left
        root = triangle(np.column_stack(rows)[singular > 1])
    root[-1, -1] = total.bordered[-1, -1]
    return root


def without_rounding(total: Complement, x: Array, eps: float) -> Array:
    """The bordered `H`, exactly flat along any freedom that is common to all the rows."""
    bordered = total.bordered.copy()
    if not np.isfinite(bordered).all():
        return bordered
    noise = ROUNDING * eps * total.cancelled + BENDING * np.where(x == 0, 0, total.bent / np.abs(x))
    size = np.sqrt(or_one(noise))
    values, basis = np.linalg.eigh(bordered[:-1, :-1] / size / size[:, None])
    if not (is_flat := np.abs(values) <= 1).any():
        return bordered
    basis = np.where(np.abs(basis) > cancellation(eps), basis, 0)[:, ~is_flat]
    bordered[:-1, :-1] = (basis * values[~is_flat]) @ basis.T * size * size[:, None]
    bordered[-1, :-1] = basis @ (bordered[-1, :-1] / size @ basis) * size
    return bordered


def joint_axes(rows: Elimination, shared: Eigenbasis, eps: float) -> Eigenbasis:
    """Each row's axes over all its coordinates, given those of the sum, which has one lane."""
    count, (own, size, lanes) = len(shared.kinds), rows.coupling.shape
    common = np.broadcast_to(shared.directions, (count, count, lanes))
    following = -product(rows.coupling, common)
    # What rounding leaves in a flat direction would make every own entry look undetermined.
    length = np.abs(common * rows.scale[:size, None]).max(axis=0, initial=0)
    is_rounding = np.abs(following * rows.scale[size:, None]) <= cancellation(eps) * length
    following = np.where(is_rounding & (shared.kinds != Curvature.DETERMINED), 0, following)
    top = np.concatenate([common, np.zeros((count, own, lanes))], axis=1)
    directions = np.concatenate([top, np.concatenate([following, rows.axes.directions], axis=1)])
    return Eigenbasis(
        directions, np.concatenate([shared.kinds.repeat(lanes, axis=1), rows.axes.kinds])
    )
