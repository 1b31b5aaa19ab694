"""Variable projection (Golub and Pereyra, 1973).

Where the residuals are linear in some coordinates, the quadratic in those is exact. So one solve
puts them at their best, and points that differ in the other coordinates can be compared fairly.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from leafwise.solvers._arrays import diagonal, rungs, total, weighted
from leafwise.solvers._namespace import NUMPY, Array, namespace

DEPENDENT = 1e3
"""In units in the last place of a column's squared length. If no more than this lies outside the
columns before it, that is the rounding of the Gram matrix, and its coordinate stays where it is."""


class Projection(NamedTuple):
    """The cost with the linear coordinates at their best, and that point."""

    cost: Array
    x: Array


def project(
    bordered: Array,
    x: Array,
    is_linear: Array | bool,
    inside: Callable[[Array], Array] | None = None,
) -> Projection:
    """Solve for the linear coordinates of each lane.

    A lane whose matrix is not finite keeps its point, at an infinite cost.

    Args:
        bordered: The Gram matrix of `[J r]` at `x`, with the lanes last.
        x: The point, of shape (coordinates, lanes).
        is_linear: Which coordinates to solve for. It broadcasts against `x`.
        inside: Moves a point within its bounds. The cost is that of the moved point.
    """
    xp = namespace(x)
    is_linear = xp.broadcast_to(is_linear, x.shape)
    # A trace cannot know which coordinates to leave out.
    linear = np.flatnonzero(is_linear.any(axis=1)) if xp is NUMPY else slice(len(x))
    matrix = bordered[linear if isinstance(linear, slice) else linear[:, None], linear]
    gradient = bordered[-1, linear]
    with np.errstate(all="ignore"):
        shift = regress(matrix, gradient[:, None], is_linear[linear])[:, 0]
        if xp is NUMPY:
            best = x.copy()
            best[linear] -= shift
        else:
            best = x - shift
        best = best if inside is None else inside(best)
        step = (best - x)[linear]
        cost = bordered[-1, -1] + total(step * (2 * gradient + weighted(matrix, step)))
    is_sound = xp.isfinite(cost) & xp.isfinite(bordered).all(axis=(0, 1))
    return Projection(xp.where(is_sound, cost, np.inf), xp.where(is_sound, best, x))


def regress(gram: Array, crossed: Array, is_free: Array | bool = True) -> Array:
    """The coefficients of some columns that best fit each of several targets, by elimination.

    They are zero for a column that is not free, or that depends on those before it.

    Args:
        gram: The products of the columns with each other.
        crossed: Their products with the targets, of shape (columns, targets, lanes).
        is_free: Which columns may be used.
    """
    xp, size = namespace(gram), len(gram)
    least = xp.where(is_free, DEPENDENT * np.finfo(gram.dtype).eps * diagonal(gram), np.inf)
    work = xp.concatenate([gram, crossed], axis=1)
    if xp is not NUMPY:
        # Gauss-Jordan does more arithmetic, but the same for every column, so it is compiled once.
        def eliminate(j: Array, work: Array) -> Array:
            shares = work[j] / xp.where(work[j, j] > least[j], work[j, j], np.inf)
            is_pivot = rungs(np.arange(size), shares) == j
            return xp.where(is_pivot, shares, work - work[:, j, None] * shares)

        reduced: Array = jax.lax.fori_loop(0, size, eliminate, work)
        return reduced[:, size:]
    for j in range(size):
        shares = work[j, j + 1 :] / np.where(work[j, j] > least[j], work[j, j], np.inf)
        work[j + 1 :, j + 1 :] -= work[j, j + 1 : size, None] * shares
        work[j, j + 1 :] = shares
    solution = work[:, size:]
    for j in reversed(range(size)):
        solution[:j] -= work[:j, j, None] * solution[j]
    return solution
