"""Find integer arithmetic that can wrap, by carrying the range of each value through a trace."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend import core

from leafwise.programs._jaxprs import Atom, Equation, Jaxpr, Var, interpret, open_jaxpr
from leafwise.programs._primitives import primitive_name

Range = tuple[int, int]


class Overflow(NamedTuple):
    """An operation whose result may not fit its dtype, and the inputs that it is computed from."""

    inputs: frozenset[int]
    dtype: np.dtype[Any]


class _Integers(NamedTuple):
    """The range of an array, the inputs that it comes from, and the overflows on the way."""

    range: Range
    inputs: frozenset[int] = frozenset()
    overflows: frozenset[Overflow] = frozenset()


_SMALL = _Integers((0, 1))
"""Stands for integers that come from no integer input, such as a mask that has been cast."""

_ZERO = _Integers((0, 0))
"""Also stands for False."""

_KEEP_ZERO = frozenset({"ne", "convert_element_type", "broadcast_in_dim"})

_INDEX_OPERANDS = {
    "gather": slice(1, None),
    "dynamic_slice": slice(1, None),
    "dynamic_update_slice": slice(2, None),
    "scatter": slice(1, 2),
    "select_n": slice(0, 1),
}

_BITWISE = frozenset({"and", "or", "xor", "not", "bitcast_convert_type"})
"""Code that uses these, such as a hash, means to wrap."""

_MOST_FACTORS = 65
"""A power of 2 or more that is this high fits in no dtype, so none higher is worked out."""


def overflows(jaxpr: Jaxpr, ranges: Mapping[int, Range]) -> set[Overflow]:
    """Where a trace may use an integer that has wrapped, given the range of each integer input."""
    found: set[Overflow] = set()
    given = [
        _Integers(ranges[i], frozenset({i})) if i in ranges else _SMALL
        for i in range(len(jaxpr.invars))
    ]
    for value in _follow(jaxpr, given, found):
        found |= value.overflows
    return found


def integer_range(dtype: Any) -> Range:
    """The least and the greatest value of an integer dtype."""
    info = np.iinfo(dtype)
    return int(info.min), int(info.max)


def _is_integer(var: Atom) -> bool:
    dtype = getattr(var.aval, "dtype", None)
    return isinstance(dtype, np.dtype) and dtype.kind in "iu"


def _tracked(var: Var, value: _Integers) -> _Integers:
    """Only integers are followed, and flags that are known to be False."""
    return value if _is_integer(var) or (value is _ZERO and var.aval.dtype == np.bool_) else _SMALL


def _constant(atom: Atom, value: Any) -> _Integers:
    if not (isinstance(atom, core.Literal) and _is_integer(atom)):
        return _SMALL
    array = np.asarray(value)
    return _Integers((int(array.min()), int(array.max())))


def _follow(jaxpr: Jaxpr, given: Sequence[_Integers], found: set[Overflow]) -> list[_Integers]:
    def apply(eqn: Equation, values: list[_Integers]) -> list[_Integers]:
        if any(map(_is_integer, (*eqn.invars, *eqn.outvars))) or primitive_name(eqn) in _KEEP_ZERO:
            return list(map(_tracked, eqn.outvars, _apply(eqn, values, found)))
        return [_SMALL] * len(eqn.outvars)

    return interpret(jaxpr, list(map(_tracked, jaxpr.invars, given)), apply, _constant)


def _apply(eqn: Equation, values: list[_Integers], found: set[Overflow]) -> list[_Integers]:
    name = primitive_name(eqn)
    if bodies := _bodies(eqn):
        results = [_call(eqn, body, values, found) for body in bodies]
        return [_joined(alternatives) for alternatives in zip(*results, strict=True)]
    if name == "sort":
        return values
    # An integer power is traced as repeated squaring, with tests that discard the high squares.
    if name == "select_n" and values[0].range == _ZERO.range:
        return [values[1]]
    if name in _KEEP_ZERO and all(value.range == _ZERO.range for value in values):
        return [_ZERO]
    indices = _INDEX_OPERANDS.get("scatter" if name.startswith("scatter") else name, slice(0))
    for index in values[indices]:
        # JAX adds the length to a signed index, and keeps the sum only where it cannot wrap.
        found.update(each for each in index.overflows if each.dtype.kind == "u")
    del values[indices]
    merged = _joined(values)
    if name in ("argmax", "argmin") or not all(map(_is_integer, eqn.outvars)):
        found |= merged.overflows
        return [_SMALL] * len(eqn.outvars)
    if name in _BITWISE:
        masks = [x.range[1] for x in values if name == "and" and x.range[0] >= 0]
        return [_Integers((0, min(masks)), merged.inputs) if masks else _SMALL]
    exact = _exact_range(name, eqn, [x.range for x in values]) or merged.range
    return [_held(merged._replace(range=exact), var.aval.dtype) for var in eqn.outvars]


def _held(value: _Integers, dtype: np.dtype[Any]) -> _Integers:
    """A value as a dtype holds it."""
    least, greatest = integer_range(dtype)
    if least <= value.range[0] and value.range[1] <= greatest:
        return value
    new = {Overflow(value.inputs, dtype)} if value.inputs and not value.overflows else set()
    return _Integers((least, greatest), value.inputs, value.overflows | new)


def _joined(values: Sequence[_Integers]) -> _Integers:
    """A value that may be any of these."""
    if not values:
        return _SMALL
    return _Integers(
        _hull(end for value in values for end in value.range),
        frozenset().union(*(value.inputs for value in values)),
        frozenset().union(*(value.overflows for value in values)),
    )


def _hull(numbers: Iterable[int]) -> Range:
    listed = list(numbers)
    return min(listed), max(listed)


def _exact_range(name: str, eqn: Equation, ranges: list[Range]) -> Range | None:
    """The range of a result in unbounded integers. None if it only rearranges its operands."""
    if name == "iota":
        return 0, max(eqn.outvars[0].aval.shape[eqn.params["dimension"]] - 1, 0)
    if not ranges:
        return None
    a, b = ranges[0], ranges[-1]
    match name:
        case "add":
            return a[0] + b[0], a[1] + b[1]
        case "sub":
            return a[0] - b[1], a[1] - b[0]
        case "neg":
            return -a[1], -a[0]
        case "abs":
            return max(a[0], -a[1], 0), _size(a)
        case "sign":
            return -(a[0] < 0), 1
        case "min":
            return min(a[0], b[0]), min(a[1], b[1])
        case "max":
            return max(a[0], b[0]), max(a[1], b[1])
        case "mul":
            return _product(a, b)
        case "div":
            most = _size(a) // max(b[0], 1)
            return -most if min(a[0], b[0]) < 0 else 0, most
        case "rem":
            most = min(_size(a), _size(b))
            return -most if a[0] < 0 else 0, most
        case "shift_left":
            return _product(a, _power((2, 2), b[1]))
        case "square" | "integer_pow":
            return _power(a, eqn.params.get("y", 2))
        case "shift_right_logical" | "shift_right_arithmetic":
            return _hull(end >> min(max(bits, 0), _MOST_FACTORS) for end in a for bits in b)
        case "reduce_prod" | "cumprod":
            return _power(a, _terms(eqn))
        case "reduce_sum" | "cumsum":
            return _product(a, (1, _terms(eqn)))
        case "dot_general" | "conv_general_dilated":
            return _product(_product(a, b), (1, _terms(eqn)))
        case "scatter-add":
            added = _product(b, (0, eqn.invars[-1].aval.size))
            return a[0] + added[0], a[1] + added[1]
        case "convert_element_type" if _is_narrowing(eqn):
            least, greatest = integer_range(eqn.outvars[0].aval.dtype)
            return _hull(min(max(end, least), greatest) for end in a)
    return None


def _is_narrowing(eqn: Equation) -> bool:
    """Promotion never narrows, so such a cast was asked for, or makes an index."""
    return bool(eqn.outvars[0].aval.dtype.itemsize < eqn.invars[0].aval.dtype.itemsize)


def _size(a: Range) -> int:
    return max(-a[0], a[1])


def _product(a: Range, b: Range) -> Range:
    return _hull(x * y for x in a for y in b)


def _power(a: Range, exponent: int) -> Range:
    """Covers every lower exponent too."""
    most = max(_size(a), 1) ** min(max(exponent, 0), _MOST_FACTORS)
    return -most if a[0] < 0 else 0, most


def _terms(eqn: Equation) -> int:
    """At most how many terms go into one entry of a sum or a product."""
    params, shape = eqn.params, eqn.invars[0].aval.shape
    if primitive_name(eqn) == "dot_general":
        axes = params["dimension_numbers"][0][0]
    else:
        axes = [params["axis"]] if "axis" in params else params.get("axes", range(len(shape)))
    return math.prod(shape[axis] for axis in axes)


def _bodies(eqn: Equation) -> list[Jaxpr]:
    """The traces that an equation runs on its last operands, to get its results."""
    found = [eqn.params.get(name) for name in ("jaxpr", "call_jaxpr", "body_jaxpr")]
    bodies = [open_jaxpr(x) for x in (*found, *eqn.params.get("branches", ())) if x]
    return [
        body
        for body in bodies
        if len(body.invars) <= len(eqn.invars) and len(body.outvars) == len(eqn.outvars)
    ]


def _call(
    eqn: Equation, body: Jaxpr, values: list[_Integers], found: set[Overflow]
) -> list[_Integers]:
    skipped = len(values) - len(body.invars)
    given = values[skipped:]
    results = _follow(body, given, found)
    if primitive_name(eqn) not in ("scan", "while"):
        return results
    # What a loop carries has one shape inside and out, and comes after the loop's constants.
    count = sum(_same_shapes(eqn.outvars, body.outvars))
    end = sum(_same_shapes(eqn.invars[skipped:], body.invars))
    carried = slice(end - count, end)
    given[carried] = map(_joined, zip(given[carried], results, strict=False))
    # Whatever still grows on a second turn is taken to grow as much on every turn.
    turns = eqn.params.get("length", 1)
    again = _follow(body, given, found)
    for i, after in zip(range(end - count, end), again, strict=False):
        if _is_integer(var := body.invars[i]):
            given[i] = _held(_grown(given[i], after, turns), var.aval.dtype)
    return _follow(body, given, found)


def _same_shapes(outer: Sequence[Atom], inner: Sequence[Atom]) -> list[bool]:
    return [a.aval.shape == b.aval.shape for a, b in zip(outer, inner, strict=True)]


def _grown(before: _Integers, after: _Integers, turns: int) -> _Integers:
    both = _joined([before, after])
    low, high = (a + (b - a) * turns for a, b in zip(before.range, both.range, strict=True))
    return both._replace(range=(low, high))
