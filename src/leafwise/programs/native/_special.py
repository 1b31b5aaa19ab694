"""The special functions of likelihoods that C's library lacks. All are computed in float64."""

import functools
import math
from collections.abc import Callable

import numpy as np

from leafwise.programs.native._elementary import log, polynomial
from leafwise.programs.native._expressions import FLOAT64, Expr

_STEPS = 10
"""A recurrence moves the argument up by this much, to where the asymptotic series is exact."""

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
"""The numbers of even index, from 2."""

_BESSEL_SPLIT, _BESSEL_DEGREE = 8.0, 30
"""One Chebyshev series serves below the split, and one in its inverse above, as in Cephes."""


def _reflected(x: Expr) -> tuple[Expr, Expr, Expr]:
    """Whether `x` is negative, `1 - x` there, and an angle with the tangent of `pi x`."""
    x = x.astype(FLOAT64)
    return x < 0, (x.like(1) - x).where(x < 0, x), (x - x.apply("roundeven")) * math.pi


def _tan(x: Expr) -> Expr:
    return x.graph.apply("call", FLOAT64, (x,), "tan")


def digamma(x: Expr) -> Expr:
    """The derivative of `lgamma` (Abramowitz and Stegun, 6.3.5, 6.3.7 and 6.3.18)."""
    is_negative, z, angle = _reflected(x)
    inverse = 1 / (z + _STEPS)
    series = polynomial(inverse * inverse, [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)])
    total = log(z + _STEPS) - inverse * (series * inverse + 0.5)
    for step in reversed(range(_STEPS)):
        total -= 1 / (z + step)
    reflection = (total - math.pi / _tan(angle)).unless(angle.apply("eq", 0), math.nan)
    return reflection.where(is_negative, total).astype(x.dtype)


def trigamma(x: Expr) -> Expr:
    """The derivative of `digamma` (Abramowitz and Stegun, 6.4.6, 6.4.7 and 6.4.12)."""
    is_negative, z, angle = _reflected(x)
    inverse = 1 / (z + _STEPS)
    total = inverse * (inverse * (inverse * polynomial(inverse * inverse, _BERNOULLI) + 0.5) + 1)
    for step in reversed(range(_STEPS)):
        total += 1 / ((z + step) * (z + step))
    reflection = (1 / (_tan(angle) * _tan(angle)) + 1) * math.pi**2 - total
    return reflection.where(is_negative, total).astype(x.dtype)


@functools.cache
def _bessel_series(order: int) -> tuple[list[float], list[float]]:
    """Of the scaled function over `x**order` below the split, and times `sqrt(x)` above it."""
    import scipy.fft
    import scipy.special

    function: Callable[..., np.ndarray] = (scipy.special.i0e, scipy.special.i1e)[order]
    count = _BESSEL_DEGREE + 1
    shares = (np.cos(np.pi * (np.arange(count) + 0.5) / count) + 1) / 2
    near, far = _BESSEL_SPLIT * shares, _BESSEL_SPLIT / shares
    series = scipy.fft.dct([function(near) / near**order, function(far) * np.sqrt(far)]) / count
    series[:, 0] /= 2
    return series[0].tolist(), series[1].tolist()


def scaled_bessel(order: int, x: Expr) -> Expr:
    """`exp(-|x|)` times the modified Bessel function of order 0 or 1, by Clenshaw's recurrence."""
    wide = x.astype(FLOAT64)
    size = abs(wide)
    is_near = size <= _BESSEL_SPLIT
    twice = (size / _BESSEL_SPLIT).where(is_near, _BESSEL_SPLIT / size) * 4 - 2
    pairs = zip(*_bessel_series(order), strict=True)
    first, *rest = (wide.like(near).where(is_near, far) for near, far in pairs)
    last = before = wide.like(0)
    for coefficient in reversed(rest):
        last, before = (coefficient - before).plus(twice * last), last
    total = (first - before).plus(twice * 0.5 * last)
    far = total / size.apply("sqrt")
    if order:
        total, far = total * wide, far.apply("copysign", wide)
    return total.where(is_near, far).astype(x.dtype)
