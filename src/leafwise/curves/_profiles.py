"""Peaks of unit area in real arithmetic, for NumPy and for JAX."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Values = Any
"""A number, or an array of NumPy's or JAX's."""

GAUSSIAN_FWHM = math.sqrt(8 * math.log(2))
"""In standard deviations."""

_NODES = 12
_STEP = math.sqrt(math.pi / _NODES)
"""Of the trapezoidal rule for the Voigt profile, whose error is then exp(-12 pi), or 4e-17."""

_GAUSSIAN_REACH = 27.0
"""Beyond this, exp(-x**2) underflows."""

_FRACTION_FROM, _FRACTION_DEPTH = 6.0, 14
"""From here up, this many terms of the continued fraction for erfc reach rounding."""

_BISECTIONS = 26
"""Half a float's bits. A last step of the secant method gives the other half."""


def namespace(*values: Values) -> Any:
    """`jax.numpy` if any value is JAX's. Otherwise NumPy, which needs no compiling."""
    return jnp if any(isinstance(value, jax.Array) for value in values) else np


def gaussian(offset: Values, sigma: Values) -> Values:
    z = offset / sigma
    return namespace(z).exp(-0.5 * z * z) / (math.sqrt(2 * math.pi) * sigma)


def lorentzian(offset: Values, gamma: Values) -> Values:
    z = offset / gamma
    return 1 / (math.pi * gamma) / (1 + z * z)


def voigt(offset: Values, sigma: Values, gamma: Values) -> Values:
    """The convolution by the trapezoidal rule, plus the residue at the Lorentzian's pole.

    This is Matta and Reichel's method. Of two interleaved grids it takes the one further from the
    pole. Every term of the sum is positive, so the tails keep their relative accuracy, and either
    width may be zero.
    """
    xp = namespace(offset, sigma, gamma)
    spread = math.sqrt(2) * abs(sigma)
    unit = spread + gamma
    offset, spread, gamma = offset / unit, spread / unit, gamma / unit
    has_pole = (gamma < spread * (math.pi / _STEP)) & (abs(offset) < _GAUSSIAN_REACH * spread)
    divisor = xp.where(has_pole, spread, 1)
    x, y = xp.where(has_pole, offset, 0) / divisor, gamma / divisor
    turn = (2 * math.pi / _STEP) * x
    cosine = xp.cos(turn)
    is_midpoint = cosine >= 0
    total = _trapezoids(offset, spread, gamma, is_midpoint)
    sign, damping = xp.where(is_midpoint, 1.0, -1.0), xp.exp((-2 * math.pi / _STEP) * y)
    phases = sign * xp.cos(turn - 2 * x * y) + damping * xp.cos(2 * x * y)
    size = 2 * xp.exp(y * y - x * x) * damping / (1 + damping * (2 * sign * cosine + damping))
    residue = xp.where(has_pole, size * phases / divisor, 0)
    return ((_STEP / math.pi) * gamma * total + residue) / (math.sqrt(math.pi) * unit)


def _trapezoids(offset: Values, spread: Values, gamma: Values, is_midpoint: Values) -> Values:
    xp = namespace(offset, spread, gamma)
    whole = _STEP * np.arange(_NODES)
    nodes = np.stack([whole, whole + _STEP / 2], axis=1)
    weights = np.exp(-(nodes**2)) / (1 + (nodes == 0))

    def add(total: Values, term: Values) -> tuple[Values, None]:
        node, weight = (xp.where(is_midpoint, pair[1], pair[0]) for pair in term)
        left, right = offset - spread * node, offset + spread * node
        return total + weight / (left * left + gamma**2) + weight / (right * right + gamma**2), None

    total = xp.zeros_like(offset + spread + gamma)
    terms = np.stack([nodes, weights], axis=1).astype(total.dtype)
    if xp is jnp:  # written out, the terms and their derivatives take XLA many seconds to compile
        return jax.lax.scan(add, total, terms)[0]
    for term in terms:
        total = add(total, term)[0]
    return total


def exp_gaussian(offset: Values, sigma: Values, rate: Values) -> Values:
    """Where exp would overflow as erfc underflows, their product is a continued fraction."""
    xp = namespace(offset, sigma, rate)
    z = offset / sigma
    u = (rate * sigma - z) / math.sqrt(2)
    is_far = u > _FRACTION_FROM
    exponent = xp.where(is_far, -0.5 * z * z, rate * (0.5 * rate * sigma * sigma - offset))
    fraction = far = xp.where(is_far, u, _FRACTION_FROM)
    for k in range(_FRACTION_DEPTH, 0, -1):
        fraction = far + (k / 2) / fraction
    factor = xp.where(is_far, 1 / (math.sqrt(math.pi) * fraction), erfc(u))
    return 0.5 * rate * factor * xp.exp(exponent)


def erfc(u: Values) -> Values:
    if isinstance(u, jax.Array):
        return jax.lax.erfc(u)
    from scipy.special import erfc

    return erfc(u)


def crossing(function: Callable[[Values], Values], positive: Values, negative: Values) -> Values:
    """Where an elementwise function is zero, between places where it has these signs."""
    xp = namespace(positive, negative)

    def halve(_: int, ends: tuple[Values, Values]) -> tuple[Values, Values]:
        middle = (ends[0] + ends[1]) / 2
        is_positive = function(middle) > 0
        return xp.where(is_positive, middle, ends[0]), xp.where(is_positive, ends[1], middle)

    ends = tuple(xp.broadcast_arrays(1.0 * positive, 1.0 * negative))
    if xp is jnp:
        root = jax.lax.stop_gradient(jax.lax.fori_loop(0, _BISECTIONS, halve, ends)[0])
        # Newton's step takes the secant's place, and carries the derivative of the root.
        value, slope = jax.jvp(function, (root,), (jnp.ones_like(root),))
        return root - value / jax.lax.stop_gradient(jnp.where(slope == 0, jnp.inf, slope))
    for count in range(_BISECTIONS):
        ends = halve(count, ends)
    above, below = map(function, ends)
    return ends[0] + (ends[1] - ends[0]) * above / np.where(above > below, above - below, np.inf)
