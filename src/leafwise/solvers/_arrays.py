"""Arithmetic that runs on NumPy arrays and under a JAX trace alike.

Coordinates lie along the first axes. Any further axis holds lanes: fits that step together, and
never affect each other.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import jax
import numpy as np

from leafwise.solvers._namespace import Array, Index, jnp, namespace

T = TypeVar("T")
Either = TypeVar("Either", bound=Array | jax.Array)


def total(array: Array) -> Array:
    """The sum over coordinates."""
    summed: Array = array.sum(axis=0)
    return summed


def anywhere(flags: Array, axis: int = 0) -> Array:
    """Whether any coordinate is flagged, or anything along another axis."""
    return cast(Array, flags.any(axis=axis))


def everywhere(flags: Array) -> Array:
    """Whether every coordinate is flagged."""
    return cast(Array, flags.all(axis=0))


def length(vector: Array) -> Array:
    """The Euclidean norm of a vector that has been scaled to a moderate size."""
    return namespace(vector).sqrt(total(vector * vector))


def norm(values: Array, axis: int = 0) -> Array:
    """The Euclidean norm, with no overflow or underflow on the way."""
    xp = namespace(values)
    largest = xp.max(xp.abs(values), axis=axis, keepdims=True, initial=0)
    return xp.squeeze(largest, axis) * xp.sqrt(xp.sum((values / or_one(largest)) ** 2, axis))


def or_one(scale: Either) -> Either:
    """A scale that can be divided by."""
    return cast(Either, namespace(scale).where(scale > 0, scale, 1))


def finite_or_zero(array: Array) -> Array:
    """An array that LAPACK can factor."""
    xp = namespace(array)
    return xp.where(xp.isfinite(array), array, 0)


def weighted(rows: Array, weights: Array) -> Array:
    """The sum of a matrix's rows, each times its weight."""
    if isinstance(rows, jax.Array):
        return total(rows * weights[:, None])
    summed: Array = np.einsum("ij...,i...->j...", rows, weights)
    return summed


def transposed(matrix: Array) -> Array:
    """The transpose of each lane's matrix."""
    return matrix.swapaxes(0, 1)


def diagonal(matrix: Array) -> Array:
    """The diagonal of each lane's matrix."""
    if isinstance(matrix, jax.Array):
        return matrix.reshape(-1, *matrix.shape[2:])[:: len(matrix) + 1]
    entries: Array = np.einsum("ii...->i...", matrix)
    return entries


def identity_like(matrix: Array) -> Array:
    """Which entries of each lane's matrix are on its diagonal."""
    return np.eye(len(matrix), dtype=bool).reshape(matrix.shape[:2] + (1,) * (matrix.ndim - 2))


def lanes_first(matrix: Array) -> Array:
    """Matrices as `linalg` takes them."""
    return matrix.transpose(*range(2, matrix.ndim), 0, 1)


def lanes_last(array: Array, rank: int) -> Array:
    """The vectors (`rank` 1) or matrices (2) that `linalg` returns, as solvers hold them."""
    lanes = array.ndim - rank
    return array.transpose(*range(lanes, array.ndim), *range(lanes))


def matmul(a: Array, b: Array) -> Array:
    """`a @ b` in full precision, which accelerators do not give by default."""
    if isinstance(a, jax.Array) or isinstance(b, jax.Array):
        return jnp.matmul(a, b, precision="highest")
    return a @ b


def product(a: Array, b: Array) -> Array:
    """The product of each lane's matrices."""
    return lanes_last(matmul(lanes_first(a), lanes_first(b)), 2)


def choose(condition: Array, yes: T, no: T) -> T:
    """In each lane, one tree or the other."""
    where = namespace(condition).where
    chosen: T = jax.tree.map(lambda a, b: where(condition, a, b), yes, no)
    return chosen


def repeat_while(going: Callable[[T], Array], step: Callable[[T], T], carry: T) -> T:
    """Apply `step` until no lane is going. It must leave the lanes that have stopped unchanged."""
    if isinstance(more := going(carry), jax.Array):
        return jax.lax.while_loop(lambda carry: going(carry).any(), step, carry)
    while more.any():
        more = going(carry := step(carry))
    return carry


def for_each(flags: Array, step: Callable[[Index, T], T], carry: T) -> T:
    """Apply `step` in turn to the index of each row that is flagged in any lane."""
    flags = anywhere(flags.reshape(len(flags), -1), axis=1)
    if not isinstance(flags, jax.Array):
        for index in np.flatnonzero(flags):
            carry = step(index, carry)
        return carry
    indices = np.arange(len(flags))

    def following(last: tuple[Array, T]) -> tuple[Array, T]:
        index = jnp.where(last[0], indices, len(flags)).min()
        return last[0] & (indices != index), step(index, last[1])

    return jax.lax.while_loop(lambda last: last[0].any(), following, (flags, carry))[1]


def rungs(ladder: Array, like: Array) -> Array:
    """A vector along a new first axis, in front of those of `like`."""
    return ladder.reshape(-1, *[1] * like.ndim)


def column_at(matrix: Array, index: Array) -> Array:
    """One column of each lane's matrix."""
    if not index.ndim:
        return matrix[:, index]
    return matrix[:, index, np.arange(len(index))]


def rounded_to(x: Array, dtype: np.dtype[Any]) -> Array:
    """The point that a function of this dtype would really see."""
    return x.astype(dtype, copy=False).astype(float, copy=False)


def joined(pieces: Sequence[T]) -> T:
    """The lanes of each tree of NumPy arrays in turn."""
    if len(pieces) == 1:
        return pieces[0]
    whole: T = jax.tree.map(lambda *arrays: np.concatenate(arrays, axis=-1), *pieces)
    return whole


def take(tree: T, lanes: Index) -> T:
    """Some lanes of a tree of arrays."""
    taken: T = jax.tree.map(lambda array: array[..., lanes], tree)
    return taken


def put(tree: T, lanes: Index, values: T | float) -> T:
    """A copy of a tree of NumPy arrays, with `values` in these lanes."""

    def replaced(array: Array, new: Array) -> Array:
        array = array.copy()
        array[..., lanes] = new
        return array

    changed: T = jax.tree.map(replaced, tree, values)
    return changed
