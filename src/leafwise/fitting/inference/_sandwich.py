"""Huber's covariance `A^-1 B A^-1` for a robust loss.

`A` and `B` weight the Jacobian's rows by the loss's curvatures and squared scores. They come as two
layers, with the lanes first, and are formed along the axes of the fit, where they are well
conditioned. Both are the identity along directions that are not determined.
"""

import numpy as np

from leafwise.solvers import Array, Curvature, Eigenbasis, finite_or_zero, lanes_first, lanes_last


def symmetric_inverse(matrix: Array) -> Array:
    """The inverse of each matrix, which need not be positive definite."""
    values, basis = np.linalg.eigh(finite_or_zero(matrix))
    inverse: Array = basis / values[..., None, :] @ basis.mT
    return inverse


def symmetric_root(matrix: Array) -> Array:
    """The square root that leaves directions that are not coupled where they are."""
    values, basis = np.linalg.eigh(finite_or_zero(matrix))
    root: Array = basis * np.sqrt(np.maximum(values, 0))[..., None, :] @ basis.mT
    return root


def _mixed(axes: Eigenbasis, mixing: Array) -> Eigenbasis:
    is_determined = axes.kinds == Curvature.DETERMINED
    kept = lanes_first(np.where(is_determined, axes.directions, 0))
    return axes._replace(
        directions=np.where(is_determined, lanes_last(kept @ mixing, 2), axes.directions)
    )


def sandwiched(layers: Array, axes: Eigenbasis) -> Eigenbasis:
    """The axes of the covariance of independent fits."""
    return _mixed(axes, symmetric_inverse(layers[0]) @ symmetric_root(layers[1]))
