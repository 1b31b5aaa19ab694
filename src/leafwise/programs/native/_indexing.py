"""Primitives that take indices as operands, whether those are constants or known at run time."""

import functools
import itertools
import math
from collections.abc import Generator, Sequence

import numpy as np
from jax import lax

from leafwise.programs._roles import Role, Unsupported
from leafwise.programs.native._buffers import filled, is_looped, read
from leafwise.programs.native._expressions import BOOL, INT64, Expr, neutral
from leafwise.programs.native._layout import Rule
from leafwise.programs.native._positions import (
    Element,
    Index,
    Positions,
    among_tangents,
    merged,
    take_over,
    to_position,
)
from leafwise.programs.native._reductions import combine
from leafwise.programs.native._values import MAX_UNROLLED, Shape, Value

MAX_COMPARED = 16
"""In a loop, an element of a longer table is read from memory rather than chosen by comparisons."""

_Nodes = Generator[tuple[Value, Index], Expr, list[Expr]]


def _pick(positions: Positions, value: Value, operand: Value, at: Sequence[Expr]) -> Element:
    """An element at an index that is within bounds, but may be unknown until run time."""
    unknown = [axis for axis, node in enumerate(at) if node.value is None]
    known = [to_position(node) for node in at if node.value is not None]
    if unknown and operand.params.get("role") in (Role.SHARED, Role.ROW):
        flat = _flat(positions, at, operand.shape)
        return positions.graph.apply("load", operand.dtype, (flat,), (operand.params["number"], 0))
    choices = math.prod(operand.shape[axis] for axis in unknown)
    is_table = any(node.length for node in at) and not any(isinstance(k, Expr) for k in known)
    if choices > (MAX_COMPARED if is_table else MAX_UNROLLED):
        table, place = yield from _table(positions, value, operand, at)
        if choices > MAX_UNROLLED or is_looped(table):
            return read(table, place)
    result = None
    # Of the choices that do not exceed the index on any axis, the last is the index itself.
    for choice in itertools.product(*(range(operand.shape[axis]) for axis in unknown)):
        node = yield from take_over(value, operand, merged(len(at), unknown, choice, known))
        reached = _all(positions, [at[a] >= k for a, k in zip(unknown, choice, strict=True)])
        result = node if result is None else node.where(reached, result)
    assert result is not None
    return result


def _table(positions: Positions, value: Value, operand: Value, at: Sequence[Expr]) -> _Nodes:
    """A buffer of an array along the axes where an index varies, and the position in that."""
    axes = [axis for axis, node in enumerate(at) if node.value is None or node.length]
    others = [to_position(node) for axis, node in enumerate(at) if axis not in axes]
    shape = tuple(operand.shape[axis] for axis in axes)

    def element(inner: Index) -> Element:
        return take_over(value, operand, merged(len(at), axes, inner, others))

    table = yield from filled(positions, shape, operand.dtype, element)
    return [table, _flat(positions, [at[axis] for axis in axes], shape)]


def _flat(positions: Positions, at: Sequence[Expr], shape: Shape) -> Expr:
    flat = positions.node(0)
    for node, size in zip(at, shape, strict=True):
        flat = flat * positions.graph.constant(size, INT64) + node
    return flat


def _all(positions: Positions, conditions: Sequence[Expr]) -> Expr:
    return functools.reduce(Expr.__and__, conditions, positions.graph.constant(True, BOOL))


def _clip(node: Expr, last: int) -> Expr:
    return node.clip(0, last) if last else node.like(0)


def _placed(
    positions: Positions, starts: Sequence[Expr], window: Shape, shape: Shape
) -> tuple[list[Expr], Expr]:
    """The starts of a window, moved so that it fits in an array, and whether it fitted before."""
    moved = [_clip(start, n - size) for start, size, n in zip(starts, window, shape, strict=True)]
    return moved, _all(positions, [a.apply("eq", b) for a, b in zip(starts, moved, strict=True)])


def as_index(node: Expr) -> Expr:
    """An index in 64 signed bits. An unsigned one that does not fit is beyond the end."""
    if node.dtype == np.uint64:
        node = node.apply("min", np.iinfo(INT64).max)
    return node.astype(INT64)


def _scalar_starts(operands: Sequence[Value]) -> _Nodes:
    starts = []
    for operand in operands:
        starts.append(as_index((yield operand, ())))
    return starts


def _vector_starts(
    positions: Positions,
    value: Value,
    point: Index,
    axes: Sequence[int],
    batching: Sequence[tuple[int, int]],
) -> _Nodes:
    """Where the window of a gather or a scatter starts, for one of its vectors of indices."""
    operand, indices = value.operands[:2]
    starts = [positions.node(0)] * len(operand.shape)
    for component, axis in enumerate(axes):
        starts[axis] = as_index((yield indices, (*point, component)))
    for axis, point_axis in batching:
        starts[axis] = positions.node(point[point_axis])
    return starts


def _dynamic_slice(positions: Positions, value: Value, index: Index) -> Element:
    operand = value.operands[0]
    starts = yield from _scalar_starts(value.operands[1:])
    starts, _ = _placed(positions, starts, value.shape, operand.shape)
    at = [start + positions.node(offset) for start, offset in zip(starts, index, strict=True)]
    return (yield from _pick(positions, value, operand, at))


def _gather(positions: Positions, value: Value, index: Index) -> Element:
    operand, dims = value.operands[0], value.params["dimension_numbers"]
    point = tuple(at for axis, at in enumerate(index) if axis not in dims.offset_dims)
    batching = list(zip(dims.operand_batching_dims, dims.start_indices_batching_dims, strict=True))
    starts = yield from _vector_starts(positions, value, point, dims.start_index_map, batching)
    starts, fits = _placed(positions, starts, value.params["slice_sizes"], operand.shape)
    dropped = (*dims.collapsed_slice_dims, *dims.operand_batching_dims)
    offsets = merged(
        len(starts), dropped, (0,) * len(dropped), [index[a] for a in dims.offset_dims]
    )
    at = [start + positions.node(offset) for start, offset in zip(starts, offsets, strict=True)]
    node = yield from _pick(positions, value, operand, at)
    if value.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return node
    return node.where(fits, among_tangents(value, node.like(value.params["fill_value"])))


def _within(
    positions: Positions, index: Index, starts: Sequence[Expr], window: Shape
) -> tuple[list[Expr], Expr]:
    """The nearest index into a window, and whether it is the same element."""
    offsets = [positions.node(at) - start for at, start in zip(index, starts, strict=True)]
    return _placed(positions, offsets, (1,) * len(window), window)


def _dynamic_update_slice(positions: Positions, value: Value, index: Index) -> Element:
    operand, update = value.operands[:2]
    old = yield from take_over(value, operand, index)
    if 0 in update.shape:
        return old
    starts = yield from _scalar_starts(value.operands[2:])
    starts, _ = _placed(positions, starts, update.shape, operand.shape)
    offsets, hit = _within(positions, index, starts, update.shape)
    return (yield from _pick(positions, value, update, offsets)).where(hit, old)


def _scatter(op: str | None, positions: Positions, value: Value, index: Index) -> Element:
    """Updates that are combined with what is there by `op`, or else replace it."""
    (operand, indices, updates), dims = value.operands, value.params["dimension_numbers"]
    if op is None and value.params["update_jaxpr"] is not None:
        raise Unsupported("the function uses .at[...].apply")
    dropped = (*dims.inserted_window_dims, *dims.operand_batching_dims)
    kept = [axis for axis in range(len(index)) if axis not in dropped]
    sizes = dict(zip(kept, (updates.shape[axis] for axis in dims.update_window_dims), strict=True))
    window, points = tuple(sizes.get(axis, 1) for axis in range(len(index))), indices.shape[:-1]
    batching = list(
        zip(dims.operand_batching_dims, dims.scatter_indices_batching_dims, strict=True)
    )

    def update(point: Index, otherwise: Expr) -> Element:
        axes = dims.scatter_dims_to_operand_dims
        starts = yield from _vector_starts(positions, value, point, axes, batching)
        starts, fits = _placed(positions, starts, window, operand.shape)
        offsets, hit = _within(positions, index, starts, window)
        if value.params["mode"] != lax.GatherScatterMode.CLIP:
            hit &= fits
        if hit.is_always(False):
            return otherwise
        inside = tuple(offsets[axis] for axis in kept)
        at = merged(len(updates.shape), dims.update_window_dims, inside, point)
        node = yield from _pick(positions, value, updates, [positions.node(k) for k in at])
        return node.where(hit, otherwise)

    result = yield from take_over(value, operand, index)
    if 0 in updates.shape:
        return result
    if op is not None:
        # Unlike a literal 0, a structural one vanishes from a sum.
        vanishes = op == "add" and value.tangent
        nothing = (
            result.graph.zero(value.dtype) if vanishes else result.like(neutral(op, value.dtype))
        )
        total = yield from combine(
            positions, op, value, index, points, lambda k: update(k, nothing)
        )
        return result.apply(op, total)
    if math.prod(points) > MAX_UNROLLED:
        raise Unsupported("the function sets many elements of an array by index")
    for point in itertools.product(*map(range, points)):
        result = yield from update(point, result)
    return result


INDEXING: dict[str, Rule] = {
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "scatter": functools.partial(_scatter, None),
    **{f"scatter-{op}": functools.partial(_scatter, op) for op in ("add", "mul", "min", "max")},
}
