"""The table of elementwise primitives."""

import functools
import operator
from collections.abc import Callable

import numpy as np
from jax import lax

from leafwise.programs._roles import Unsupported
from leafwise.programs.native import _elementary as elementary
from leafwise.programs.native import _special as special
from leafwise.programs.native._expressions import BOOL, FLOAT64, Expr, neutral
from leafwise.programs.native._values import Value

Elementwise = Callable[..., Expr]
"""From the array being computed and one element of each operand, to one element."""


def _operation(op: str) -> Elementwise:
    return lambda _, x, *others: x.apply(op, *others)


def _function(function: Callable[..., Expr]) -> Elementwise:
    return lambda _, *operands: function(*operands)


def _libm(name: str, *operands: Expr) -> Expr:
    """A call to C's library for each element. It reads bits, so subnormals are flushed first."""
    flushed = tuple(x.unless(x.apply("eq", 0), x * 0).astype(FLOAT64) for x in operands)
    return operands[0].graph.apply("call", FLOAT64, flushed, name).astype(operands[0].dtype)


def _safe_divisor(x: Expr, y: Expr) -> Expr:
    """1 in place of an integer divisor that would trap."""
    traps = y.apply("eq", 0)
    if x.dtype.kind == "i":
        traps |= x.apply("eq", np.iinfo(x.dtype).min) & y.apply("eq", -1)
    return y.unless(traps, 1)


def _div(x: Expr, y: Expr) -> Expr:
    """Never a product with a reciprocal, by which `x / x` would not always be 1."""
    if x.dtype.kind == "f":
        return x / y
    return (x / _safe_divisor(x, y)).unless(y.apply("eq", 0), neutral("and", x.dtype))


def _rem(x: Expr, y: Expr) -> Expr:
    if x.dtype.kind == "f":
        return _libm("fmod", x, y)
    return x.apply("rem", _safe_divisor(x, y)).unless(y.apply("eq", 0), x)


def _integer_pow(x: Expr, exponent: int) -> Expr:
    if exponent < 0:
        return 1 / _integer_pow(x, -exponent)
    if exponent == 0:
        return x.like(1)
    root = _integer_pow(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def _pow(x: Expr, y: Expr) -> Expr:
    if x.dtype.kind != "f":
        raise Unsupported("the function raises integers to a power that varies")
    for exponent in (0, 1, 2):
        if y.is_always(exponent):
            return _integer_pow(x, exponent)
    return _libm("pow", x, y.astype(x.dtype))


def _sign(x: Expr) -> Expr:
    if x.dtype.kind == "f":
        return (abs(x) > 0).astype(x.dtype).apply("copysign", x).where(x.apply("eq", x), x)
    return (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)


def _shift(op: str, x: Expr, count: Expr) -> Expr:
    """A shift by the whole width or more moves every bit out."""
    last = 8 * x.dtype.itemsize - 1
    within = (count >= 0) & (count <= last)
    shifted = x.apply(op, count.where(within, last))
    return shifted if op == "ashr" else shifted.where(within, 0)


def _select_n(which: Expr, *cases: Expr) -> Expr:
    if which.dtype == BOOL:
        return cases[-1].where(which, cases[0])
    result = cases[0]
    for number, case in enumerate(cases[1:], 1):
        result = case.where(which >= number, result)
    return result


def _bitcast(value: Value, x: Expr) -> Expr:
    if value.dtype.itemsize != x.dtype.itemsize:
        raise Unsupported("the function reads the bits of a number at another width")
    return x.view(value.dtype)


def _round(value: Value, x: Expr) -> Expr:
    to_even = value.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN
    return x.apply("roundeven" if to_even else "round")


def _polygamma(order: Expr, x: Expr) -> Expr:
    if not order.is_always(1):
        raise Unsupported("the function uses polygamma of an order other than 1")
    return special.trigamma(x)


def _sort_key(x: Expr) -> Expr:
    """An integer in the total order of floats, which `searchsorted` compares by."""
    if x.dtype.kind != "f":
        return x
    bits = x.view(np.dtype(f"i{x.dtype.itemsize}"))
    return bits.apply("xor", bits.apply("ashr", 8 * x.dtype.itemsize - 1).apply("lshr", 1))


def _horner(x: Expr, *coefficients: Expr) -> Expr:
    return functools.reduce(lambda total, term: total * x + term, reversed(coefficients))


_OPERATIONS = ("add", "sub", "neg", "abs", "min", "max", "sqrt", "floor", "ceil")
_LOGIC = ("and", "or", "xor", "eq", "ne", "lt", "le")
_TRIGONOMETRIC = ("sin", "cos", "tan", "asin", "acos", "atan", "atan2")
_HYPERBOLIC = ("sinh", "cosh", "asinh", "acosh", "atanh")
_SPECIAL = ("cbrt", "exp2", "log2", "erf", "erfc", "lgamma")

ELEMENTWISE: dict[str, Elementwise] = {
    **{name: _operation(name) for name in _OPERATIONS + _LOGIC},
    **{
        name: _function(functools.partial(_libm, name))
        for name in _TRIGONOMETRIC + _HYPERBOLIC + _SPECIAL
    },
    "add_any": _operation("add"),
    "mul": lambda value, x, y: x.astype(value.dtype) * y.astype(value.dtype),
    "div": _function(_div),
    "rem": _function(_rem),
    "fmuladd": lambda _, x, y, z: z.plus(x * y),
    "polynomial": _function(_horner),
    "square": lambda _, x: x * x,
    "one_minus_square": lambda _, x: (x + 1) * (x.like(1) - x),
    "integer_pow": lambda value, x: _integer_pow(x, value.params["y"]),
    "pow": _function(_pow),
    "rsqrt": lambda _, x: 1 / x.apply("sqrt"),
    "exp": _function(elementary.exp),
    "expm1": _function(elementary.expm1),
    "log": _function(elementary.log),
    "log1p": _function(elementary.log1p),
    "tanh": _function(elementary.tanh),
    "digamma": _function(special.digamma),
    "polygamma": _function(_polygamma),
    "bessel_i0e": lambda _, x: special.scaled_bessel(0, x),
    "bessel_i1e": lambda _, x: special.scaled_bessel(1, x),
    "lt_to": lambda _, x, y: _sort_key(x) < _sort_key(y),
    "le_to": lambda _, x, y: _sort_key(x) <= _sort_key(y),
    "logistic": lambda _, x: 1 / (elementary.exp(-x) + 1),
    "sign": _function(_sign),
    "round": _round,
    "clamp": lambda _, lower, x, upper: x.clip(lower, upper),
    "is_finite": lambda _, x: abs(x) < np.inf,
    "gt": _function(operator.gt),
    "ge": _function(operator.ge),
    "not": lambda _, x: x.apply("xor", neutral("and", x.dtype)),
    "shift_left": _function(functools.partial(_shift, "shl")),
    "shift_right_logical": _function(functools.partial(_shift, "lshr")),
    "shift_right_arithmetic": _function(functools.partial(_shift, "ashr")),
    "select_n": _function(_select_n),
    "convert_element_type": lambda value, x: x.astype(value.dtype),
    "bitcast_convert_type": _bitcast,
}
