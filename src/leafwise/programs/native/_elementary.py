"""Exponentials and logarithms as arithmetic without branches, so that they vectorise.

Subnormal arguments count as zero and subnormal results vanish, since the kernel flushes them.
"""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from leafwise.programs.native._expressions import INT32, DType, Expr

_EXP_TERMS = {4: 5, 8: 10}
_LOG_TERMS = {4: 4, 8: 10}
"""By the bytes in a float: the fewest terms whose error is a fraction of the last place."""

_TANH_SATURATES = 20.0
"""From here on, tanh rounds to 1 in float64."""


@functools.cache
def _split_log2(dtype: DType) -> tuple[float, float]:
    """log 2 as a head, whose product with any exponent is exact, and the rest (Cody and Waite)."""
    info = np.finfo(dtype)
    scale = 2 ** (info.nmant - info.nexp)
    exact = sum(Fraction(2, k * 3**k) for k in range(1, 61, 2))  # 2 atanh(1/3), to 28 digits
    head = Fraction(round(exact * scale), scale)
    return float(head), float(exact - head)


@functools.cache
def _exp_coefficients(count: int) -> list[float]:
    """Of `(exp(r) - 1 - r) / r**2` for `|r| <= log(2) / 2`, by Chebyshev economisation."""
    series = np.array([1 / math.factorial(k + 2) for k in range(count + 4)])
    chebyshev, half = np.eye(len(series)), math.log(2) / 2
    chebyshev[1] /= half
    for n in range(2, len(series)):
        chebyshev[n] = 2 / half * np.roll(chebyshev[n - 1], 1) - chebyshev[n - 2]
    for n in reversed(range(count, len(series))):
        series -= series[n] / chebyshev[n, n] * chebyshev[n]
    return list(series[:count])


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Estrin's scheme, whose chains of dependent operations are shorter than Horner's."""
    terms = [x.like(coefficient) for coefficient in coefficients]
    while len(terms) > 1:
        pairs = [low.plus(high * x) for low, high in zip(terms[::2], terms[1::2], strict=False)]
        terms, x = pairs + terms[2 * len(pairs) :], x * x
    return terms[0]


def _integers(dtype: DType) -> DType:
    return np.dtype(f"i{dtype.itemsize}")


def _reduced(x: Expr) -> tuple[Expr, Expr, Expr]:
    """`m`, `a` and `b` with `exp(x) = (1 + m) a b`. Two powers of 2 reach further than one."""
    info, (head, tail) = np.finfo(x.dtype), _split_log2(x.dtype)
    limit = (info.maxexp + 2) * math.log(2)
    x = x.unless(x > limit, limit)
    x = x.unless(x < -limit, -limit)
    # Adding this rounds to an integer, and leaves it in the low bits with the bias of both powers.
    shifter = 1.5 * 2.0**info.nmant + 2 * (info.maxexp - 1)
    shifted = x.like(shifter).plus(x * (1 / math.log(2)))
    k = shifted - shifter
    r = x.plus(k * -head).plus(k * -tail)
    m = r.plus(r * r * polynomial(r, _exp_coefficients(_EXP_TERMS[x.dtype.itemsize])))
    both = shifted.view(_integers(x.dtype))
    half = both.apply("lshr", 1)
    a, b = (exponent.apply("shl", info.nmant).view(x.dtype) for exponent in (half, both - half))
    return m, a, b


def exp(x: Expr) -> Expr:
    """`e ** x`."""
    m, a, b = _reduced(x)
    return a.plus(m * a) * b


def expm1(x: Expr) -> Expr:
    """`e ** x - 1`, accurate near zero."""
    m, a, b = _reduced(x)
    power = a * b
    near = (power - 1).plus(m * power).unless(x.apply("eq", 0), x)
    return near.where(power < math.inf, exp(x))


def tanh(x: Expr) -> Expr:
    """The hyperbolic tangent."""
    grown = expm1(abs(x).unless(abs(x) > _TANH_SATURATES, _TANH_SATURATES) * 2)
    return (grown / (grown + 2)).apply("copysign", x)


def log(x: Expr) -> Expr:
    """The natural logarithm, from `x = 2**k (1 + f)` and `log(1 + f) = 2 atanh(f / (2 + f))`."""
    info, (head, tail) = np.finfo(x.dtype), _split_log2(x.dtype)
    bits = x.view(_integers(x.dtype))
    smallest = int(np.array(math.sqrt(0.5), x.dtype).view(bits.dtype))
    exponent = (bits - smallest).apply("ashr", info.nmant)
    f = (bits - exponent.apply("shl", info.nmant)).view(x.dtype) - 1
    s = f / (f + 2)
    series = polynomial(s * s, [2 / (2 * n + 3) for n in range(_LOG_TERMS[x.dtype.itemsize])])
    k = exponent.astype(INT32).astype(x.dtype)
    # 2 s = f - s f, and f is exact, so only the correction carries the error of the division.
    result = (f - (k * -tail).plus(s * f.plus(-(s * s) * series))).plus(k * head)
    edge = x.like(-math.inf).where(x.apply("eq", 0), math.nan)
    return result.where(x < math.inf, x).where(x > 0, edge)


def log1p(x: Expr) -> Expr:
    """`log(1 + x)`, with what the sum lost to rounding put back to first order."""
    total = x + 1
    lost = ((x - (total - 1)) / total).where((total > 0) & (total < math.inf), 0)
    return (log(total) + lost).unless(x.apply("eq", 0), x)
