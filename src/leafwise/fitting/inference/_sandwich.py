"""Huber's covariance `A^-1 B A^-1` for a robust loss.

`A` and `B` weight the Jacobian's rows by the loss's curvatures and squared scores. They come as two
layers, with the lanes first, and are formed along the axes of the fit, where they are well
conditioned. Both are the identity along directions that are not determined.
"""

from typing import NamedTuple

import numpy as np

from leafwise.solvers import Array, Curvature, Eigenbasis, finite_or_zero, lanes_first, lanes_last


def _inverse(matrix: Array) -> Array:
    values, basis = np.linalg.eigh(finite_or_zero(matrix))
    return basis / values[..., None, :] @ basis.mT


def _root(matrix: Array) -> Array:
    """The symmetric one, which leaves directions that are not coupled where they are."""
    values, basis = np.linalg.eigh(finite_or_zero(matrix))
    return basis * np.sqrt(np.maximum(values, 0))[..., None, :] @ basis.mT


def _mixed(axes: Eigenbasis, mixing: Array) -> Eigenbasis:
    is_determined = axes.kinds == Curvature.DETERMINED
    kept = lanes_first(np.where(is_determined, axes.directions, 0))
    return axes._replace(
        directions=np.where(is_determined, lanes_last(kept @ mixing, 2), axes.directions)
    )


def sandwiched(layers: Array, axes: Eigenbasis) -> Eigenbasis:
    """The axes of the covariance of independent fits."""
    return _mixed(axes, _inverse(layers[0]) @ _root(layers[1]))


class SharedSandwich(NamedTuple):
    """For rows whose first directions are shared: `A^-1` and a root of the covariance there."""

    inverse: Array
    root: Array

    @staticmethod
    def _eliminating(bread: Array, shared: int) -> tuple[Array, Array]:
        """The inverse of the own block, and the moves that keep own scores as they are."""
        inverse = _inverse(bread[:, shared:, shared:])
        common = np.broadcast_to(np.eye(shared), (len(bread), shared, shared))
        return inverse, np.concatenate([common, -inverse @ bread[:, shared:, :shared]], axis=1)

    @classmethod
    def sums(cls, layers: Array, shared: int) -> Array:
        """What these rows add to the shared layers."""
        moves = cls._eliminating(layers[0], shared)[1]
        return (moves.mT @ layers @ moves).sum(axis=1)

    @classmethod
    def of(cls, sums: Array) -> "SharedSandwich":
        """From the sums of all the rows."""
        inverse = _inverse(sums[0])
        return cls(inverse, _root(inverse @ sums[1] @ inverse))

    def common_axes(self, axes: Eigenbasis) -> Eigenbasis:
        """The axes of the shared coordinates' covariance."""
        return _mixed(axes, self.root)

    def row_axes(self, layers: Array, axes: Eigenbasis) -> Eigenbasis:
        """Each row's, of which the first move the shared coordinates as `common_axes` do."""
        shared, meat = len(self.root), layers[1]
        inverse, moves = self._eliminating(layers[0], shared)
        # A row's own scatter also moves the shared entries, so the two are correlated.
        along = (_inverse(self.root) @ self.inverse @ moves.mT @ meat[..., shared:] @ inverse).mT
        mixing = np.zeros_like(meat)
        mixing[..., :shared] = moves @ self.root
        mixing[:, shared:, :shared] += along
        mixing[:, shared:, shared:] = _root(
            inverse @ meat[:, shared:, shared:] @ inverse - along @ along.mT
        )
        return _mixed(axes, mixing)
