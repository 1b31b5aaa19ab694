"""Sums over rows, each of which reads some places of one shared table."""

from typing import NamedTuple

import numpy as np
import scipy  # which imports each of its slow subpackages only on first use

from leafwise.solvers._arrays import lanes_last, or_one
from leafwise.solvers._namespace import NUMPY, Array

INDEPENDENT = 1e-8
"""A column keeps half its digits in a Gram matrix, if this share of its square lies outside the
columns before it."""


class Incidence(NamedTuple):
    """Which of `size` places each slot of each row reads.

    Attributes:
        places: Of shape (slots, lanes). With a slot for every place, they are in order.
    """

    places: Array
    size: int

    @property
    def is_dense(self) -> bool:
        return len(self.places) == self.size

    def of(self, lanes: Array | slice) -> "Incidence":
        """That of some of the rows."""
        return self._replace(places=self.places[:, lanes])

    def bordered(self) -> "Incidence":
        """With one more place, which every row reads last."""
        last = np.full((1, self.places.shape[1]), self.size)
        return Incidence(np.concatenate([self.places, last]), self.size + 1)

    def summed(self, values: Array) -> Array:
        """The sum of the rows' vectors, or their symmetric matrices, which have the lanes last."""
        if self.is_dense:
            sums: Array = values.sum(axis=-1)
            return sums
        if values.ndim == 2:
            return np.bincount(self.places.ravel(), values.ravel(), self.size)
        i, j = np.tril_indices(len(values))
        places = (self.places * np.intp(self.size))[i] + self.places[j]
        terms = values[i, j] * np.where(i == j, 0.5, 1)[:, None]
        half = np.bincount(places.ravel(), terms.ravel(), self.size**2).reshape(self.size, -1)
        return half + half.T

    def stacked(self, blocks: Array) -> "Array | scipy.sparse.csr_array":
        """One matrix with a column for each place, from blocks of shape (lanes, any, slots)."""
        count, slots = len(blocks) * blocks.shape[1], len(self.places)
        if self.is_dense:
            return blocks.reshape(count, slots)
        columns = np.broadcast_to(self.places.T[:, None], blocks.shape).ravel()
        layout = blocks.ravel(), columns, np.arange(count + 1) * slots
        return scipy.sparse.csr_array(layout, shape=(count, self.size))

    def root(self, blocks: Array) -> Array:
        """A square matrix with the same Gram matrix as the `stacked` blocks.

        It is as accurate as a QR factorisation, at about the price of the Gram matrix. Pivoted
        Cholesky factors the columns that are clearly independent. Only what the others add to those
        is formed, and factored by QR.
        """
        matrix = self.stacked(blocks)
        gram = (
            matrix.T @ matrix if self.is_dense else self.summed(lanes_last(blocks.mT @ blocks, 2))
        )
        if not np.isfinite(gram).all():
            unknown: Array = gram * np.nan
            return unknown
        scale = np.sqrt(np.diagonal(gram))
        unit = or_one(scale)
        root, order, rank, _ = scipy.linalg.lapack.dpstrf(gram / unit / unit[:, None], INDEPENDENT)
        root, order = np.triu(root) * scale[order - 1], order - 1
        root[rank:] = 0
        if (rest := rank + np.flatnonzero(scale[order[rank:]])).size:
            first, kept = root[:rank, :rank], order[:rank]
            weights = np.zeros((self.size, rest.size))
            weights[order[rest], np.arange(rest.size)] = 1
            for _ in range(2):  # the second removes what rounding has left of the first
                weights[kept] = -scipy.linalg.solve_triangular(first, root[:rank, rest])
                left = matrix @ weights
                shares = scipy.linalg.solve_triangular(first, (matrix.T @ left)[kept], trans="T")
                root[:rank, rest] += shares
            root[np.ix_(rest, rest)] = triangle(left)
        unpermuted: Array = root[:, np.argsort(order)]
        return unpermuted


def triangle(matrix: Array) -> Array:
    """The square, triangular matrix with the same Gram matrix. Any lanes are first."""
    *lanes, height, width = matrix.shape
    if height < width:
        matrix = np.concatenate([matrix, np.zeros((*lanes, width - height, width))], axis=-2)
    return NUMPY.linalg.qr(matrix, "r")
