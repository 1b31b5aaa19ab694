"""Let a fit rest on a bound where its slope is infinite, as that of `sqrt(D * t)` is at `D = 0`."""

from typing import Any

import numpy as np

from leafwise.solvers._arrays import or_one
from leafwise.solvers._namespace import Array, namespace
from leafwise.solvers._quadratic import Quadratic
from leafwise.solvers._state import Geometry
from leafwise.solvers._trust_region import is_finite

INSIDE = 1e-3
"""A start on a bound where the slope is not finite moves in by this share of its room."""

NEAR_ZERO = 1 / 3
"""The power of the least float that stands for zero. Its inverse square is still finite."""


def inward(x: Array, geometry: Geometry) -> Array:
    """1 for each coordinate on its lower bound, -1 on its upper, and otherwise 0."""
    return ((x <= geometry.lower) * 1.0 - (x >= geometry.upper)) * ~geometry.held


def just_inside(x: Array, geometry: Geometry, dtype: np.dtype[Any]) -> Array:
    """The nearest point on no bound that a function of this dtype can tell from `x`."""
    least = float(np.finfo(dtype).tiny) ** NEAR_ZERO
    inside: Array = x + inward(x, geometry) * namespace(x).maximum(2 * geometry.eps * abs(x), least)
    return inside


def well_inside(x: Array, geometry: Geometry) -> Array:
    """A start in place of one on a bound where a fit cannot begin."""
    xp, width = namespace(x), geometry.upper - geometry.lower
    room = xp.where(xp.isfinite(width), width, or_one(abs(x)))
    return x + INSIDE * room * inward(x, geometry)


def is_steep(at: Quadratic, x: Array, geometry: Geometry) -> Array:
    """Whether a point on a bound has no finite slope. Its cost may be NaN, as `0 * log(0)` is."""
    return ~namespace(x).isinf(at.cost) & ~is_finite(at) & inward(x, geometry).any(axis=0)


def falls_to_bounds(at: Quadratic, near: Quadratic, x: Array, geometry: Geometry) -> Array:
    """Whether the cost, seen from just inside, falls towards every bound that `x` is on."""
    xp, side = namespace(x), inward(x, geometry)
    # A plateau, as at a width of zero, is no reason to rest where the function is NaN.
    falls = xp.where(xp.isnan(at.cost), near.gradient * side > 0, near.gradient * side >= 0)
    does_fall: Array = is_finite(near) & (falls | (side == 0)).all(axis=0)
    return does_fall
