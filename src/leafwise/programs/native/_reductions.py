"""Primitives that combine many elements: a loop where there can be one, otherwise unrolled."""

import functools
import math
from collections.abc import Callable

from leafwise.programs._roles import Unsupported
from leafwise.programs.native._expressions import BOOL, FLOAT64, DType, Expr, neutral
from leafwise.programs.native._layout import Rule
from leafwise.programs.native._positions import (
    Element,
    Index,
    MixedTurns,
    Positions,
    fixed,
    merged,
    with_position,
)
from leafwise.programs.native._values import MAX_UNROLLED, Shape, Value

MIN_LOOPED = 4
"""Fewer terms than this are cheaper one by one than in a vector that must then be added up."""


def _widened(term: Expr, dtype: DType) -> Expr:
    """A term in the dtype of its sum. Products stay products, by which Gram matrices are found."""
    if term.op == "mul" and term.dtype != dtype:
        return term.operands[0].astype(dtype) * term.operands[1].astype(dtype)
    return term.astype(dtype)


def combine(
    positions: Positions,
    op: str,
    value: Value,
    index: Index,
    shape: Shape,
    term: Callable[[Index], Element],
) -> Element:
    """The element of `value` at `index`, which combines a term for each index into `shape`."""
    graph, size = positions.graph, math.prod(shape)
    if size == 0:
        return graph.constant(neutral(op, value.dtype), value.dtype)
    varying = next((position for position in index if isinstance(position, Expr)), None)
    if varying and size >= MIN_LOOPED and size > min(MAX_UNROLLED, varying.length):
        # Loops do not nest, so the one around this is taken apart.
        if varying.length > MAX_UNROLLED:
            raise Unsupported("the function is not pointwise: each point sums over many others")
        raise MixedTurns(varying)
    parts = []
    if varying or size < MIN_LOOPED or not positions.has_loops:
        for flat in range(size):
            parts.append((yield from term(positions.unravel(flat, shape))))
    else:
        wide = FLOAT64 if op == "add" and value.dtype.kind == "f" else value.dtype
        pieces = yield from positions.loop(size, lambda at: term(positions.unravel(at, shape)))
        for turns, node in pieces:
            part = _widened(node, wide)
            parts.append(graph.reduce(op, part, turns.length) if isinstance(turns, Expr) else part)
    return functools.reduce(lambda a, b: a.apply(op, b), parts).astype(value.dtype)


def _reduce(op: str, positions: Positions, value: Value, index: Index) -> Element:
    operand, axes = value.operands[0], value.params["axes"]
    if value.dtype == BOOL:
        op = {"max": "or", "min": "and"}.get(op, op)

    def term(inner: Index) -> Element:
        return (yield operand, merged(len(operand.shape), axes, inner, index))

    return combine(positions, op, value, index, tuple(operand.shape[a] for a in axes), term)


def _dot_general(positions: Positions, value: Value, index: Index) -> Element:
    left, right = value.operands
    (left_summed, right_summed), (left_batch, right_batch) = value.params["dimension_numbers"]
    batch, middle = index[: len(left_batch)], len(left.shape) - len(left_summed)
    left_axes, right_axes = (*left_batch, *left_summed), (*right_batch, *right_summed)

    def term(inner: Index) -> Element:
        a = yield left, merged(len(left.shape), left_axes, batch + inner, index[len(batch) :])
        b = yield right, merged(len(right.shape), right_axes, batch + inner, index[middle:])
        return a.astype(value.dtype) * b.astype(value.dtype)

    op = "or" if value.dtype == BOOL else "add"
    return combine(positions, op, value, index, tuple(left.shape[a] for a in left_summed), term)


def _cumulative(op: str, _: Positions, value: Value, index: Index) -> Element:
    axis, step = value.params["axis"], -1 if value.params["reverse"] else 1
    if value.shape[axis] > MAX_UNROLLED:
        raise Unsupported(f"the function uses {value.primitive} along a long axis")
    before = fixed(index[axis]) - step
    node = yield value.operands[0], index
    if not 0 <= before < value.shape[axis]:
        return node
    return node.apply(op, (yield value, with_position(index, axis, before)))


def _first_extreme(_: Positions, value: Value, index: Index) -> Element:
    """The index of the first NaN, or else of the first extreme. `jnp.select` is written with it."""
    operand, (axis,) = value.operands[0], value.params["axes"]
    if operand.shape[axis] > MAX_UNROLLED:
        raise Unsupported(f"the function uses {value.primitive} along a long axis")
    best = yield operand, (*index[:axis], 0, *index[axis:])
    place = best.graph.constant(0, value.dtype)
    for k in range(1, operand.shape[axis]):
        x = yield operand, (*index[:axis], k, *index[axis:])
        stays = (x <= best if value.primitive == "argmax" else x >= best) | best.apply("ne", best)
        best, place = best.where(stays, x), place.where(stays, k)
    return place


_ARITHMETIC = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}

REDUCTIONS: dict[str, Rule] = {
    "dot_general": _dot_general,
    "argmax": _first_extreme,
    "argmin": _first_extreme,
    **{f"reduce_{op}": functools.partial(_reduce, op) for op in ("and", "or", "xor")},
    **{f"reduce_{name}": functools.partial(_reduce, op) for name, op in _ARITHMETIC.items()},
    **{f"cum{name}": functools.partial(_cumulative, op) for name, op in _ARITHMETIC.items()},
}
