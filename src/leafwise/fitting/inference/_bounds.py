"""The covariance of fits that end on a bound or beside one.

Off a bound by `t`, the cost rises by `2 g t + s t**2`, in squared standard errors. With `g = 0` the
bound is barely touched, and the full covariance holds. Otherwise `t` is confined to about
`1 / (2 g)` whatever `s` is, and so passes less of its uncertainty on to the other entries. Adding a
multiple of `g**2` to the curvature gives both limits in one covariance.
"""

import numpy as np

from leafwise.solvers import Array, Curvature, Quadratic, diagonal, finite_or_zero, or_one

CONFINEMENT = 12.0
"""The multiple. Spread evenly over `1 / (2 g)`, `t` has a mean square of `1 / (12 g**2)`. Beside a
strongly active bound, that puts every error within 16% of the model's profile half-width."""

LEAST_SHRINKAGE = 1e-6
"""A direction that shrinks further has no effect either, and would be lost in rounding."""

LOPSIDED = 1.2
"""An error over this many times the nearer end of its interval is flagged."""


def confinement(pinned: Array, variance: Array | float) -> Array:
    """What bounds add to `H` for each squared unit of slope, if one error costs `variance`."""
    return finite_or_zero(CONFINEMENT * pinned / variance)


def stiffened(at: Quadratic, added: Array) -> Quadratic:
    """A Hessian with this on its diagonal. The lanes are last."""
    matrix = at.matrix + np.eye(len(added))[..., None] * added
    return at._replace(matrix=matrix, scale=np.sqrt(np.abs(diagonal(matrix))))


def confined(directions: Array, kinds: Array, added: Array) -> Array:
    """The axes of a covariance whose inverse gains this diagonal. The lanes are last.

    Each coordinate shrinks them along one line, as in Potter's square-root filter.
    """
    if not added.any():
        return directions
    directions = directions.astype(float)
    for i in np.flatnonzero(added.any(axis=1)):
        lanes = np.flatnonzero(added[i])
        some = directions[..., lanes]
        kept = np.where(kinds[:, lanes] == Curvature.DETERMINED, finite_or_zero(some), 0)
        variance = np.sum(kept[i] ** 2, axis=0)
        shrinkage = np.maximum((1 + added[i, lanes] * variance) ** -0.5, LEAST_SHRINKAGE)
        line = kept[i] / or_one(np.sqrt(variance))
        moves = np.einsum("cdl,dl->cl", kept, line)
        directions[..., lanes] = some - moves[:, None] * (line * (1 - shrinkage))
    return directions


def lopsided(factor: Array, kinds: Array, room: Array) -> Array:
    """Which entries have an interval that some bound cuts well short on one side.

    `room` is how far each entry is from its nearer limit, in its own errors. The rows are first.
    A ball of the least room is within every bound, and so is any move that leaves the bounded
    entries still. The two together reach at least as far as is computed here.
    """
    kept = np.where(kinds[:, None] == Curvature.DETERMINED, finite_or_zero(factor), 0).astype(float)
    kept /= or_one(np.abs(kept).max(axis=-1, keepdims=True, initial=0))
    kept /= or_one(np.linalg.norm(kept, axis=-1, keepdims=True))
    is_near = room < 1
    bounded = (kept * is_near[..., None])[:, is_near.any(axis=0)]
    _, sizes, basis = np.linalg.svd(bounded, full_matrices=False)
    basis = basis * (sizes > np.finfo(factor.dtype).eps ** 0.5)[..., None]
    correlation = np.minimum(np.linalg.norm(kept @ basis.mT, axis=-1), 1)
    least = np.minimum(np.where(is_near, room, 1).min(axis=1, keepdims=True), correlation)
    reach = correlation * least + np.sqrt((1 - correlation**2) * (1 - least**2))
    return np.asarray(LOPSIDED * reach < 1)
