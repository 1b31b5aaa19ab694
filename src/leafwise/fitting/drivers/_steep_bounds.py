"""Let a fit rest on a bound where its slope is infinite, as that of `sqrt(D * t)` is at `D = 0`."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from leafwise.solvers import Array, Geometry, Quadratic, is_finite, put, take

T = TypeVar("T")

NEAR_ZERO = 1 / 3
"""The power of the least float that stands for zero. Its inverse square is still finite."""


def with_slopes_from_inside(
    evaluate: Callable[[Array, Array], T],
    as_quadratic: Callable[[T], Quadratic],
    rows: Array,
    x: Array,
    geometry: Geometry,
    dtype: np.dtype[Any],
) -> T:
    """`evaluate(rows, x)`, but from just inside where only that shows the cost falling to a bound."""
    found = evaluate(rows, x)
    at = as_quadratic(found)
    inward = ((x <= geometry.lower) * 1.0 - (x >= geometry.upper)) * ~geometry.held
    lanes = np.flatnonzero(np.isfinite(at.cost) & ~is_finite(at) & inward.any(axis=0))
    if not lanes.size:
        return found
    x, inward = x[:, lanes], inward[:, lanes]
    gap = np.maximum(2 * geometry.eps * np.abs(x), float(np.finfo(dtype).tiny) ** NEAR_ZERO)
    inside = evaluate(rows[lanes], x + inward * gap)
    near = as_quadratic(inside)
    is_pressed = is_finite(near) & (near.gradient * inward >= 0).all(axis=0)
    return put(found, lanes[is_pressed], take(inside, is_pressed))
