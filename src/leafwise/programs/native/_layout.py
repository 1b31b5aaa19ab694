"""Primitives that move elements to places known in advance. They only transform the index."""

import itertools
from collections.abc import Callable

import numpy as np

from leafwise.programs.native._expressions import Array
from leafwise.programs.native._positions import (
    Element,
    Index,
    Positions,
    fixed,
    merged,
    take_over,
    with_position,
)
from leafwise.programs.native._values import Value

Rule = Callable[[Positions, Value, Index], Element]
"""How to get an element of a primitive's result."""


def _broadcast_in_dim(_: Positions, value: Value, index: Index) -> Element:
    operand = value.operands[0]
    axes = zip(value.params["broadcast_dimensions"], operand.shape, strict=True)
    return (yield operand, tuple(0 if size == 1 else index[axis] for axis, size in axes))


def _squeeze(_: Positions, value: Value, index: Index) -> Element:
    operand, axes = value.operands[0], value.params["dimensions"]
    return (yield operand, merged(len(operand.shape), axes, (0,) * len(axes), index))


def _transpose(_: Positions, value: Value, index: Index) -> Element:
    return (yield value.operands[0], merged(len(index), value.params["permutation"], index, ()))


def _reshape(positions: Positions, value: Value, index: Index) -> Element:
    operand = value.operands[0]
    order = value.params["dimensions"] or range(len(operand.shape))
    axes = [axis for axis in order if operand.shape[axis] != 1]
    old = tuple(operand.shape[axis] for axis in axes)
    new = tuple(size for size in value.shape if size != 1)
    index = tuple(at for at, size in zip(index, value.shape, strict=True) if size != 1)
    # Leading axes that are unchanged stay out of the tables, which all their entries then share.
    same = next((k for k, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), len(old))
    rest = positions.unravel(positions.ravel(index[same:], new[same:]), old[same:])
    rank = len(operand.shape)
    return (yield operand, merged(rank, axes, index[:same] + rest, (0,) * rank))


def _slice(positions: Positions, value: Value, index: Index) -> Element:
    strides = value.params["strides"] or (1,) * len(index)
    starts = map(int, value.params["start_indices"])
    return (yield value.operands[0], tuple(map(positions.affine, index, strides, starts)))


def _split(positions: Positions, value: Value, index: Index) -> Element:
    axis, start = value.params["axis"], int(sum(value.params["sizes"][: value.output]))
    moved = positions.affine(index[axis], 1, start)
    return (yield value.operands[0], with_position(index, axis, moved))


def _unstack(_: Positions, value: Value, index: Index) -> Element:
    axis = value.params["axis"]
    return (yield value.operands[0], (*index[:axis], value.output, *index[axis:]))


def _rev(positions: Positions, value: Value, index: Index) -> Element:
    for axis in value.params["dimensions"]:
        index = with_position(index, axis, positions.affine(index[axis], -1, value.shape[axis] - 1))
    return (yield value.operands[0], index)


def _tile(positions: Positions, value: Value, index: Index) -> Element:
    operand = value.operands[0]
    sizes = zip(index, operand.shape, strict=True)
    return (yield operand, tuple(positions.compute(np.mod, at, size) for at, size in sizes))


def _stack(_: Positions, value: Value, index: Index) -> Element:
    axis = value.params["axis"]
    operand = value.operands[fixed(index[axis])]
    return (yield from take_over(value, operand, index[:axis] + index[axis + 1 :]))


def _concatenate(positions: Positions, value: Value, index: Index) -> Element:
    axis = value.params["dimension"]
    ends = tuple(itertools.accumulate(operand.shape[axis] for operand in value.operands))
    part = fixed(positions.compute(np.searchsorted, ends, index[axis], "right"))
    moved = positions.affine(index[axis], 1, -ends[part - 1] if part else 0)
    return (yield from take_over(value, value.operands[part], with_position(index, axis, moved)))


def _is_padding(offset: Array, step: int, size: int) -> Array:
    return np.asarray((offset < 0) | (offset >= step * size) | (offset % step != 0))


def _pad(positions: Positions, value: Value, index: Index) -> Element:
    operand, padding = value.operands
    for axis, (low, _, interior) in enumerate(value.params["padding_config"]):
        offset, step = positions.affine(index[axis], 1, -int(low)), interior + 1
        if fixed(positions.compute(_is_padding, offset, step, operand.shape[axis])):
            return (yield from take_over(value, padding, ()))
        index = with_position(index, axis, positions.compute(np.floor_divide, offset, step))
    return (yield from take_over(value, operand, index))


LAYOUT: dict[str, Rule] = {
    "broadcast_in_dim": _broadcast_in_dim,
    "squeeze": _squeeze,
    "transpose": _transpose,
    "reshape": _reshape,
    "slice": _slice,
    "split": _split,
    "unstack": _unstack,
    "rev": _rev,
    "tile": _tile,
    "stack": _stack,
    "concatenate": _concatenate,
    "pad": _pad,
}
