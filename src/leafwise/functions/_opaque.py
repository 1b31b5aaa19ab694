"""A function that cannot be traced, as one step of a trace."""

import bisect
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.data import as_array, is_container
from leafwise.errors import LeafwiseTypeError, LeafwiseValueError
from leafwise.functions._differences import Differences, Limits, Vector
from leafwise.programs import host_call
from leafwise.tree import (
    entry_name,
    flatten,
    is_array,
    is_numeric,
    is_random_key,
    kind_name,
    meaning_of,
    plain_numpy,
    quoted,
)

MOST_SHOWN = 12
"""How many parameters a note on the user's exception lists."""


class NamedLeaf(NamedTuple):
    """One leaf of a function's arguments: a tracer, or whatever it is to be given as it is."""

    path: str
    value: Any


class ConcreteCaller:
    """Calls a function of leaves with NumPy's arrays, or JAX's if it turns out to need them."""

    def __init__(self, function: Callable[[Sequence[Any]], Any]) -> None:
        self._function, self._needs_jax = function, False

    def __call__(self, leaves: Sequence[Any]) -> Any:
        try:
            return self._function(list(map(self._as_given, leaves)))
        except AttributeError as error:
            is_of_jax = isinstance(error.obj, np.ndarray | np.generic) and error.name == "at"
            if self._needs_jax or not is_of_jax:
                raise
        self._needs_jax = True
        return self(leaves)

    def _as_given(self, leaf: Any) -> Any:
        """As SciPy would hand it over: a scalar, or an array that the function may write to."""
        if not is_array(leaf) or is_random_key(leaf):
            return leaf
        return jnp.asarray(leaf) if self._needs_jax else np.array(plain_numpy(leaf))[()]


def _returned_arrays(returned: Any) -> tuple[list[Any], Any]:
    """The arrays in what a function has returned, and their structure."""
    leaves, structure = flatten(returned, "result")
    if not leaves:
        raise LeafwiseValueError(
            f"The function returned {returned!r}.\nCheck that every branch ends with a return."
        )
    arrays = []
    for leaf in leaves:
        value = leaf.value
        if meaning := meaning_of(value):
            raise meaning.refusal("What the function returns")
        if is_container(value) or isinstance(value, np.ndarray):
            value = as_array(value, "What the function returns")
        if not is_numeric(value):
            raise LeafwiseTypeError(
                f"The function returned a {kind_name(value)} as {quoted(leaf.path)}.\n"
                "Return only numbers: arrays, alone or in any container."
            )
        arrays.append(np.ma.filled(value * 1.0, np.nan) if np.ma.is_masked(value) else value)
    return list(map(np.asarray, arrays)), structure


def _joined(xp: Any, arrays: Sequence[Any], dtype: Any) -> Any:
    parts = [x for array in arrays for x in _real_parts(xp, array)]
    return xp.concatenate([xp.ravel(part).astype(dtype) for part in parts or [xp.zeros(0)]])


def _real_parts(xp: Any, array: Any) -> list[Any]:
    return [array.real, array.imag] if xp.iscomplexobj(array) else [array]


def _length(like: Any) -> int:
    return math.prod(like.shape) * (2 if like.dtype.kind == "c" else 1)


def _parted(vector: Any, likes: Sequence[Any]) -> list[Any]:
    """The inverse of `_joined`."""
    arrays = []
    for like, end in zip(likes, itertools.accumulate(map(_length, likes)), strict=True):
        part = vector[end - _length(like) : end]
        if like.dtype.kind == "c":
            part = part[: len(part) // 2] + 1j * part[len(part) // 2 :]
        arrays.append(part.reshape(like.shape))
    return arrays


def opaque_call(
    function: Callable[[list[Any]], Any],
    arguments: Sequence[NamedLeaf],
    returned: Any,
    limits: Mapping[str, Limits],
    row_limits: Mapping[str, jax.Array],
) -> tuple[Any, Differences]:
    """Tracers for what a function of these leaves returns, and what differentiates it.

    Args:
        returned: Something that it has returned, or arrays of the same shapes.
        limits: Those of the parameters, by path.
        row_limits: Narrower ones that are traced. They follow the arguments in the point.
    """
    traced = {i: x for i, x in enumerate(arguments) if isinstance(x.value, jax.core.Tracer)}
    constants = [None if i in traced else x.value for i, x in enumerate(arguments)]
    paths = [x.path for x in traced.values()]
    ins = [jax.ShapeDtypeStruct(x.value.shape, x.value.dtype) for x in traced.values()]
    arrays, structure = _returned_arrays(returned)
    outs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]
    places, starts = list(traced), [0, *itertools.accumulate(map(_length, ins))]
    is_parameter = np.repeat([path in limits for path in paths], np.diff(starts))

    def name(position: int) -> str:
        i = bisect.bisect_right(starts, position) - 1
        return entry_name(paths[i], ins[i].shape, (position - starts[i]) % math.prod(ins[i].shape))

    def at(point: Vector) -> str:
        shown = np.flatnonzero(is_parameter)[:MOST_SHOWN].tolist()
        return ", ".join(f"{name(i)} = {point[i]:.15g}" for i in shown)

    def on_vector(point: Vector) -> Vector:
        leaves = list(constants)
        for i, array, like in zip(places, _parted(point, ins), ins, strict=True):
            leaves[i] = array.astype(like.dtype)
        try:
            found, _ = _returned_arrays(function(leaves))
            _check_alike(found, outs)
        except Exception as error:
            error.add_note(f"The function was called with {at(point) or 'no free parameter'}.")
            raise
        same_kinds = (
            x + 0j if y.dtype.kind == "c" else x for x, y in zip(found, outs, strict=True)
        )
        joined: Vector = _joined(np, list(same_kinds), float)
        return joined

    spans = {
        path: np.arange(*pair) for path, pair in zip(paths, itertools.pairwise(starts), strict=True)
    }
    own = {path: x for path, x in row_limits.items() if path in spans}
    narrowed = np.concatenate([np.zeros(0, int), *map(spans.__getitem__, own)])
    ends = np.repeat([[-np.inf], [np.inf]], starts[-1] + 2 * len(narrowed), axis=1)
    for path in limits.keys() & spans.keys():
        ends[:, spans[path]] = limits[path]

    def limits_at(point: Vector) -> Limits:
        (lower, upper), (least, most) = ends.copy(), point[starts[-1] :].reshape(2, -1)
        lower[narrowed], upper[narrowed] = (
            np.fmax(lower[narrowed], least),
            np.fmin(upper[narrowed], most),
        )
        return Limits(lower, upper)

    parameters = np.flatnonzero(is_parameter)
    differences = Differences(on_vector, sum(map(_length, outs)), limits_at, parameters, name)
    tail = [x.reshape(2, -1)[side] for side in (0, 1) for x in own.values()]
    dtype = jax.dtypes.canonicalize_dtype(float)
    found = host_call(
        differences, _joined(jnp, [*(x.value for x in traced.values()), *tail], dtype)
    )
    return structure.unflatten(_parted(found, outs)), differences


def _check_alike(found: Sequence[Any], expected: Sequence[Any]) -> None:
    now, before = ([x.shape for x in arrays] for arrays in (found, expected))
    if now != before:
        raise LeafwiseValueError(
            f"The function returned {_described(now)}, but at the start {_described(before)}.\nIts "
            "length must not depend on the parameters. Return 0 for a point that does not count."
        )
    if any(x.dtype.kind == "c" != y.dtype.kind for x, y in zip(found, expected, strict=True)):
        raise LeafwiseValueError(
            "The function returned complex values, but real ones at the start.\nA common cause "
            "is the root of a negative number. Give the parameters bounds that keep it real."
        )


def _described(shapes: list[tuple[int, ...]]) -> str:
    return f"shape {shapes[0]}" if len(shapes) == 1 else f"{len(shapes)} arrays or numbers"
