"""Common primitives in NumPy.

A rule takes the primitive's parameters by name. One that it does not take may change the result, so
JAX then runs the equation, as it does if the rule returns `NotImplemented`.
"""

import functools
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from leafwise.programs.reference import _indexing as indexing
from leafwise.programs.reference._indexing import Array

Rule = Callable[..., Any]

_HINTS = frozenset(
    """accuracy indices_are_sorted out_sharding sharding unique_indices unroll update_consts
    weak_type""".split()  # noqa: SIM905
)
"""Parameters that change no number by more than rounding."""


def _plain(function: Rule) -> Rule:
    return lambda *operands: function(*operands)


def _on_floats(function: Rule) -> Rule:
    return lambda x, *others: function(x, *others) if x.dtype.kind == "f" else NotImplemented


def _special(name: str) -> Rule:
    def rule(*operands: Array) -> Any:
        import scipy.special

        return getattr(scipy.special, name)(*operands)

    return rule


def _convert(x: Array, *, new_dtype: Any) -> Any:
    if x.dtype.kind == "f" and np.dtype(new_dtype).kind in "iu":
        limits = np.iinfo(new_dtype)
        if not ((x > limits.min - 1.0) & (x < float(limits.max))).all():
            return NotImplemented
    return x.astype(new_dtype)


def _broadcast(x: Array, *, shape: Sequence[int], broadcast_dimensions: Sequence[int]) -> Array:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    ordered = x.transpose(np.argsort(broadcast_dimensions))
    return np.broadcast_to(ordered.reshape([sizes.get(k, 1) for k in range(len(shape))]), shape)


def _slice(x: Array, *, start_indices: Any, limit_indices: Any, strides: Any) -> Any:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


def _pad(x: Array, fill: Array, *, padding_config: Sequence[tuple[int, int, int]]) -> Array:
    for axis, (low, high, interior) in enumerate(padding_config):
        x = np.moveaxis(x, axis, 0)
        length = low + len(x) + max(len(x) - 1, 0) * interior + high
        padded, places = np.full((length, *x.shape[1:]), fill), np.arange(len(x))
        places = low + places * (interior + 1)
        inside = (places >= 0) & (places < length)
        padded[places[inside]] = x[inside]
        x = np.moveaxis(padded, 0, axis)
    return x


def _select(which: Array, first: Array, *others: Array) -> Array:
    for number, case in enumerate(others, 1):
        first = np.where(which == number, case, first)
    return first


def _dot_general(
    a: Array, b: Array, *, dimension_numbers: Any, precision: Any, preferred_element_type: Any
) -> Any:
    if a.dtype != b.dtype or not isinstance(precision, tuple | None):
        return NotImplemented
    stacks, kept = [], []
    for x, summed, batch in zip((a, b), *dimension_numbers, strict=True):
        free = [axis for axis in range(x.ndim) if axis not in (*summed, *batch)]
        sizes = [math.prod(x.shape[axis] for axis in axes) for axes in (batch, free, summed)]
        stack = x.transpose([*batch, *free, *summed]).reshape(sizes)
        stacks.append(stack.astype(preferred_element_type or x.dtype, copy=False))
        kept += [x.shape[axis] for axis in free]
    return (stacks[0] @ stacks[1].mT).reshape([*(b.shape[axis] for axis in batch), *kept])


def _convolution(
    lhs: Array,
    rhs: Array,
    *,
    window_strides: Sequence[int],
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    dimension_numbers: Any,
    feature_group_count: int,
    batch_group_count: int,
    precision: Any,
    preferred_element_type: Any,
) -> Any:
    """Along one axis, and of one channel."""
    x, kernels = lhs.transpose(dimension_numbers[0]), rhs.transpose(dimension_numbers[1])
    is_plain = (*lhs_dilation, *rhs_dilation) == (1, 1) and kernels.shape[1] == 1
    is_same = lhs.dtype == rhs.dtype == (preferred_element_type or lhs.dtype)
    if not (is_plain and is_same and isinstance(precision, tuple | None) and x.size and rhs.size):
        return NotImplemented
    signals = [
        channel[:, 0]
        for group in np.split(x, batch_group_count)
        for channel in np.split(group, feature_group_count, axis=1)
    ]
    full = np.array(
        [
            [np.correlate(row, kernel[0], "full") for row in rows]
            for rows, group in zip(signals, np.split(kernels, len(signals)), strict=True)
            for kernel in group
        ]
    )
    low, high = (margin - (kernels.shape[-1] - 1) for margin in padding[0])
    found = _pad(full, np.zeros((), x.dtype), padding_config=[(0, 0, 0)] * 2 + [(low, high, 0)])
    return (
        found[..., :: window_strides[0]].swapaxes(0, 1).transpose(np.argsort(dimension_numbers[2]))
    )


def _sort_key(x: Array) -> Array:
    """A number in the total order of floats: by sign, and then by the other bits."""
    if x.dtype.kind != "f":
        return x
    size = np.abs(x).view(f"i{x.dtype.itemsize}")
    return np.where(np.signbit(x), -1 - size, size)


def _reduction(function: np.ufunc) -> Rule:
    return lambda x, *, axes: function.reduce(x, tuple(axes), x.dtype) if x.size else NotImplemented


def _cumulative(function: np.ufunc) -> Rule:
    def rule(x: Array, *, axis: int, reverse: bool) -> Array:
        flipped = (axis,) * reverse
        return np.flip(function.accumulate(np.flip(x, flipped), axis, x.dtype), flipped)

    return rule


def _pairs(text: str) -> dict[str, Any]:
    """From `ours` or `ours=NumPy's`, for each word."""
    return {word.split("=")[0]: getattr(np, word.split("=")[-1]) for word in text.split()}


_ANY_DTYPE = _pairs(
    """add add_any=add sub=subtract mul=multiply neg=negative abs sign square max=maximum
    min=minimum eq=equal ne=not_equal lt=less le=less_equal gt=greater ge=greater_equal
    and=bitwise_and or=bitwise_or xor=bitwise_xor not=invert"""
)
_FLOATS = _pairs(
    """div=divide rem=fmod pow floor ceil is_finite=isfinite sqrt cbrt exp exp2 expm1 log log2
    log1p sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh"""
)
_COMBINING = _pairs("sum=add prod=multiply max=maximum min=minimum")
_LOGICAL = _pairs("and=bitwise_and or=bitwise_or xor=bitwise_xor")
_SCATTERING = _pairs("add mul=multiply max=maximum min=minimum")

RULES: dict[str, Rule] = {
    **{name: _plain(function) for name, function in _ANY_DTYPE.items()},
    **{name: _on_floats(function) for name, function in _FLOATS.items()},
    **{f"reduce_{name}": _reduction(f) for name, f in (_COMBINING | _LOGICAL).items()},
    **{f"cum{name}": _cumulative(function) for name, function in _COMBINING.items()},
    **{f"scatter-{k}": functools.partial(indexing.scatter, f) for k, f in _SCATTERING.items()},
    "scatter": functools.partial(indexing.scatter, None),
    "gather": indexing.gather,
    "dynamic_slice": indexing.dynamic_slice,
    "dynamic_update_slice": indexing.dynamic_update_slice,
    "erf": _special("erf"),
    "erfc": _special("erfc"),
    "lgamma": _special("gammaln"),
    "digamma": _special("psi"),
    "polygamma": _special("polygamma"),
    "bessel_i0e": _special("i0e"),
    "bessel_i1e": _special("i1e"),
    "lt_to": lambda x, y: _sort_key(x) < _sort_key(y),
    "le_to": lambda x, y: _sort_key(x) <= _sort_key(y),
    "conv_general_dilated": _convolution,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "one_minus_square": lambda x: (1 - x) * (1 + x),
    "polynomial": lambda x, *rising: functools.reduce(lambda y, c: y * x + c, rising[::-1]),
    "integer_pow": lambda x, *, y: x**y,
    "clamp": lambda lower, x, upper: np.minimum(np.maximum(x, lower), upper),
    "select_n": _select,
    "convert_element_type": _convert,
    "dot_general": _dot_general,
    "argmax": lambda x, *, axes, index_dtype: x.argmax(*axes).astype(index_dtype),
    "argmin": lambda x, *, axes, index_dtype: x.argmin(*axes).astype(index_dtype),
    "iota": lambda *, dtype, shape, dimension: _broadcast(
        np.arange(shape[dimension]).astype(dtype), shape=shape, broadcast_dimensions=[dimension]
    ),
    "broadcast_in_dim": _broadcast,
    "reshape": lambda x, *, new_sizes, dimensions: (
        x if dimensions is None else x.transpose(dimensions)
    ).reshape(new_sizes),
    "squeeze": lambda x, *, dimensions: x.squeeze(tuple(dimensions)),
    "transpose": lambda x, *, permutation: x.transpose(permutation),
    "rev": lambda x, *, dimensions: np.flip(x, tuple(dimensions)),
    "tile": lambda x, *, reps: np.tile(x, reps),
    "slice": _slice,
    "pad": _pad,
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "split": lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "stack": lambda *parts, axis: np.stack(parts, axis),
    "unstack": lambda x, *, axis: list(np.moveaxis(x, axis, 0)),
    "copy": lambda x: x,
    "stop_gradient": lambda x: x,
    "optimization_barrier": lambda *operands: list(operands),
}


@functools.cache
def _keywords(rule: Rule) -> frozenset[str]:
    taken = inspect.signature(rule).parameters.values()
    return frozenset(each.name for each in taken if each.kind is each.KEYWORD_ONLY)


def numpy_rule(name: str, params: Mapping[str, Any]) -> Rule | None:
    """A function of the operands, if there is a rule for exactly these parameters."""
    given = {
        key: value
        for key, value in params.items()
        if key not in _HINTS and not (key == "out_dtype" and value is None)
    }
    if name not in RULES or _keywords(RULES[name]) != given.keys():
        return None
    return functools.partial(RULES[name], **given)
