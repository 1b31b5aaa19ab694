"""Linear maps that mix many points: convolutions, matrices, running sums and sums into bins.

Each is a routine from buffers of float64 to another. A structural zero passes through for nothing.
"""

import math

import numpy as np
from jax import lax

from leafwise.programs._roles import Unsupported
from leafwise.programs.native._buffers import Contents, along, buffer, filled, is_looped, read
from leafwise.programs.native._expressions import FLOAT64, INT64, Expr
from leafwise.programs.native._indexing import INDEXING, MAX_COMPARED, as_index
from leafwise.programs.native._layout import Rule
from leafwise.programs.native._positions import (
    Element,
    Index,
    Positions,
    fixed,
    merged,
    take_over,
)
from leafwise.programs.native._reductions import REDUCTIONS
from leafwise.programs.native._values import MAX_UNROLLED, Value

MAX_TAPS = 2048
"""If the data, the kernel and the result are all longer, XLA's FFTs are quicker than sums."""


def _mapped(positions: Positions, value: Value, at: Expr, how: Contents, *sources: Expr) -> Expr:
    """An element of what a routine makes of some buffers. It is linear in each."""
    if any(source.op == "zero" for source in sources):
        return positions.graph.zero(value.dtype)
    return read(buffer(positions.graph, FLOAT64, sources, how), at).astype(value.dtype)


def _convolution(positions: Positions, value: Value, index: Index) -> Element:
    (lhs, rhs), params = value.operands, value.params
    lhs_spec, rhs_spec, out_spec = params["dimension_numbers"]
    if len(params["window_strides"]) != 1 or rhs.shape[rhs_spec[1]] != 1:
        raise Unsupported("the function convolves along several axes, or mixes channels")
    if {*params["lhs_dilation"], *params["rhs_dilation"]} != {1} or value.dtype.kind != "f":
        raise Unsupported("the function uses a convolution that is dilated, or of integers")
    batches, features, count = (value.shape[axis] for axis in out_spec)
    (stride,), ((low, _),) = params["window_strides"], params["padding"]
    if min(lhs.shape[lhs_spec[2]], rhs.shape[rhs_spec[2]], count) > MAX_TAPS:
        raise Unsupported("the function has a convolution so long that FFTs are quicker")
    batch, feature = fixed(index[out_spec[0]]), fixed(index[out_spec[1]])
    batch += batches * (feature * params["batch_group_count"] // features)
    channel = feature * params["feature_group_count"] // features
    sources = []
    for operand, spec, at in ((lhs, lhs_spec, (batch, channel)), (rhs, rhs_spec, (feature, 0))):
        others = at if spec[0] < spec[1] else at[::-1]
        sources.append((yield from along(positions, operand, spec[2:], others, FLOAT64)))
    how = Contents("correlate", (count - 1) * stride + 1, (int(low),))
    point = positions.node(positions.affine(index[out_spec[2]], stride, 0))
    return _mapped(positions, value, point, how, *sources)


def _cumsum(positions: Positions, value: Value, index: Index) -> Element:
    axis = value.params["axis"]
    is_long = value.shape[axis] > MAX_UNROLLED
    if value.dtype.kind == "f" and (is_long or _runs_along(index, axis)):
        others = tuple(fixed(at) for k, at in enumerate(index) if k != axis)
        terms = yield from along(positions, value.operands[0], [axis], others, FLOAT64)
        if is_long or terms.op == "zero" or is_looped(terms):
            how = Contents("accumulate", value.shape[axis], (-1 if value.params["reverse"] else 1,))
            return _mapped(positions, value, positions.node(index[axis]), how, terms)
    return (yield from REDUCTIONS["cumsum"](positions, value, index))


def _is_long(index: Index) -> bool:
    """Whether an index varies in a loop of too many turns to write out."""
    return any(isinstance(at, Expr) and at.length > MAX_UNROLLED for at in index)


def _runs_along(index: Index, axis: int) -> bool:
    """Whether an index varies on this axis alone, in a loop that is quicker left as one."""
    at = index[axis]
    is_alone = sum(isinstance(each, Expr) for each in index) == 1
    return is_alone and isinstance(at, Expr) and at.length > MAX_COMPARED


def _dot_general(positions: Positions, value: Value, index: Index) -> Element:
    """A matrix times a vector, where both the sum and the loop around it are long."""
    summed, batch = value.params["dimension_numbers"]
    terms = math.prod(value.operands[0].shape[axis] for axis in summed[0])
    if terms <= MAX_UNROLLED or not _is_long(index) or value.dtype.kind != "f":
        return (yield from REDUCTIONS["dot_general"](positions, value, index))
    shared, middle = index[: len(batch[0])], len(value.operands[0].shape) - len(summed[0])
    frees = index[len(shared) : middle], index[middle:]
    if _is_long(shared) or _is_long(frees[0]) == _is_long(frees[1]):
        raise Unsupported("the function is not pointwise: each point sums over many others")
    places = []
    for operand, its_summed, its_batch, free in zip(
        value.operands, summed, batch, frees, strict=True
    ):
        known = dict(zip(its_batch, shared, strict=True)) | dict.fromkeys(its_summed, 0)
        places.append(merged(len(operand.shape), list(known), tuple(known.values()), free))
    side = int(_is_long(frees[1]))
    vector, axes = value.operands[1 - side], summed[1 - side]
    others = tuple(at for axis, at in enumerate(places[1 - side]) if axis not in axes)
    factors = yield from along(positions, vector, axes, tuple(map(fixed, others)), FLOAT64)
    if factors.op == "zero":
        return positions.graph.zero(value.dtype)

    matrix, place = value.operands[side], places[side]
    kept = [axis for axis, at in enumerate(place) if isinstance(at, Expr)]
    shape = tuple(matrix.shape[axis] for axis in kept)
    is_by_row = kept[0] < summed[side][0]
    axes = [*kept, *summed[side]] if is_by_row else [*summed[side], *kept]
    others = tuple(at for axis, at in enumerate(place) if axis not in axes)
    dtype = matrix.dtype if matrix.dtype.kind == "f" else FLOAT64
    entries = _in_place((yield from along(positions, matrix, axes, others, dtype)))
    how = Contents("multiply" if is_by_row else "multiply_transposed", math.prod(shape))
    point = positions.node(positions.ravel([place[axis] for axis in kept], shape))
    return _mapped(positions, value, point, how, entries, factors)


def _in_place(source: Expr) -> Expr:
    """A buffer that would only copy a run of an input, as that run itself."""
    if len(source.operands) != 1 or (load := source.operands[0]).op != "load":
        return source
    (number, offset), at, size = load.detail, load.operands[0].value, source.detail.size
    if at is None or at.size != size or (np.diff(at) != 1).any():
        return source
    return buffer(
        source.graph, source.dtype, (), Contents("input", size, (number, offset + int(at[0])))
    )


def _scatter_add(positions: Positions, value: Value, index: Index) -> Element:
    """Many terms added along one axis, which is the transpose of a look-up in a table."""
    (operand, indices, updates), dims = value.operands, value.params["dimension_numbers"]
    points, axes = indices.shape[:-1], dims.scatter_dims_to_operand_dims
    window = [updates.shape[axis] for axis in dims.update_window_dims]
    if (
        math.prod(points) <= MAX_COMPARED
        or value.dtype.kind != "f"
        or len(axes) != 1
        or not _runs_along(index, axes[0])
        or dims.inserted_window_dims != axes
        or window != [size for axis, size in enumerate(value.shape) if axis not in axes]
    ):
        return (yield from INDEXING["scatter-add"](positions, value, index))
    size = value.shape[axes[0]]

    def target(point: Index) -> Element:
        at = as_index((yield indices, (*point, 0)))
        if value.params["mode"] == lax.GatherScatterMode.CLIP:
            return at.clip(0, size - 1)
        return at.where((at >= 0) & (at < size), size)  # a spare bin, which is never read

    others = tuple(fixed(at) for axis, at in enumerate(index) if axis not in axes)
    scattered = [k for k in range(len(updates.shape)) if k not in dims.update_window_dims]
    terms = yield from along(positions, updates, scattered, others, FLOAT64)
    targets = yield from filled(positions, points, INT64, target)
    point, how = positions.node(index[axes[0]]), Contents("deposit", size + 1)
    total = _mapped(positions, value, point, how, targets, terms)
    return (yield from take_over(value, operand, index)) + total


LINEAR: dict[str, Rule] = {
    "conv_general_dilated": _convolution,
    "cumsum": _cumsum,
    "dot_general": _dot_general,
    "scatter-add": _scatter_add,
}
