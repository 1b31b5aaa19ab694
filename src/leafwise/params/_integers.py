"""Choose dtypes for integer data in which a function's arithmetic on them cannot wrap.

Integers stay integers wherever they can, since they may be indices, or too long for a float.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from leafwise.errors import LeafwiseValueError
from leafwise.programs import Overflow, integer_range, overflows
from leafwise.tree import Node, is_array, quoted


class IntegerData(NamedTuple):
    """An integer input of a trace.

    Attributes:
        dtype: The one it was traced with.
        can_cast: False for an array that the function closes over.
    """

    path: str
    array: jax.Array | np.ndarray[Any, Any]
    dtype: np.dtype[Any]
    can_cast: bool = True


def safer_dtypes(jaxpr: Any, inputs: Mapping[int, IntegerData]) -> dict[int, np.dtype[Any]]:
    """The inputs to cast before tracing again, by position; none if nothing can wrap.

    The data are read only if their dtypes leave that in doubt. Tracers have no values to read, and
    keep JAX's own arithmetic.
    """
    inputs = {i: data for i, data in inputs.items() if not isinstance(data.array, jax.core.Tracer)}
    ranges = {i: integer_range(data.array.dtype) for i, data in inputs.items()}
    found = overflows(jaxpr, ranges) if inputs else set()
    measured: set[int] = set()
    while unknown := {i for overflow in found for i in overflow.inputs} - measured:
        ranges |= {i: _extent(inputs[i].array) for i in unknown}
        measured |= unknown
        found = overflows(jaxpr, ranges)
    in_order = sorted(found, key=lambda overflow: sorted(overflow.inputs))
    return dict(_remedy(overflow, inputs, ranges) for overflow in in_order)


def _default(kind: type) -> np.dtype[Any]:
    return np.dtype(jax.dtypes.canonicalize_dtype(kind))


def _fits_a_float(extent: tuple[int, int]) -> bool:
    return bool(max(map(abs, extent)) <= 2 ** (np.finfo(_default(float)).nmant + 1))


def _extent(array: jax.Array | np.ndarray[Any, Any]) -> tuple[int, int]:
    possible = integer_range(array.dtype)
    if isinstance(array, np.memmap) and _fits_a_float(possible):
        return possible  # a cast is exact whatever the file holds, and cheaper than reading it
    with jax.ensure_compile_time_eval():
        return (int(array.min()), int(array.max())) if array.size else (0, 0)


def _remedy(
    overflow: Overflow, inputs: Mapping[int, IntegerData], ranges: Mapping[int, tuple[int, int]]
) -> tuple[int, np.dtype[Any]]:
    """One input to cast, which promotes whatever it is combined with."""
    largest_first = sorted(overflow.inputs, key=lambda i: (-max(map(abs, ranges[i])), i))
    castable = [i for i in largest_first if inputs[i].can_cast]
    signed = _default(int)
    least, greatest = integer_range(signed)
    for i in castable if overflow.dtype != signed else ():
        if inputs[i].dtype != signed and least <= ranges[i][0] and ranges[i][1] <= greatest:
            return i, signed
    # The others would be promoted to floats too, so they must be exact as well.
    if castable and all(_fits_a_float(ranges[i]) for i in largest_first):
        return castable[0], _default(float)
    culprit = inputs[largest_first[0]]
    fix = "Pass it in args, or cast it with .astype(float)."
    if not _fits_a_float(ranges[largest_first[0]]):
        floating = "float" if _default(float) == np.float64 else "np.float32"
        fix = (
            f"They are too long for {_default(float)}, so take off an offset before the fit, as "
            f"in (t - t.min()).astype({floating})."
        )
    raise _can_wrap(culprit, fix)


def needed_as_integers(data: IntegerData) -> LeafwiseValueError:
    """The error for data that wrap as integers, in a function that fails on them as floats."""
    return _can_wrap(
        data,
        "They cannot be converted for you, since the function fails when they are floats. Inside "
        "it, use .astype(float) in the arithmetic, and keep the integers for indexing.",
    )


def _is_integer_array(value: Any) -> bool:
    return is_array(value) and getattr(value.dtype, "kind", None) in ("i", "u")


def without_wrapping(function: Callable[..., Any], root: Node, leaves: list[Any]) -> list[Any]:
    """The leaves of `root`, with integers cast where the function's arithmetic could wrap."""
    nodes = root.leaves()
    places = [i for i, leaf in enumerate(leaves) if _is_integer_array(leaf)]

    def traced() -> Any:
        def call(*arrays: jax.Array) -> Any:
            values = dict(enumerate(leaves)) | dict(zip(places, arrays, strict=True))
            return function(*root.rebuild(values))

        return jax.make_jaxpr(call)(*(leaves[i] for i in places)).jaxpr

    if not places or any(isinstance(nodes[i].value, jax.core.Tracer) for i in places):
        return leaves
    try:
        jaxpr = traced()
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
        return leaves  # it needs their values, as for a shape, so it cannot be examined
    while True:
        integers = {
            position: IntegerData(nodes[i].path, nodes[i].value, leaves[i].dtype)
            for position, i in enumerate(places)
            if _is_integer_array(leaves[i])
        }
        if not (casts := safer_dtypes(jaxpr, integers)):
            return leaves
        for position, dtype in casts.items():
            leaves[places[position]] = leaves[places[position]].astype(dtype)
        try:
            jaxpr = traced()
        except (TypeError, ValueError, IndexError) as error:
            raise needed_as_integers(integers[min(casts)]) from error


def _can_wrap(data: IntegerData, fix: str) -> LeafwiseValueError:
    return LeafwiseValueError(
        f"{quoted(data.path)} holds {data.array.dtype} values, and the function's arithmetic on "
        f"them can wrap around.\n{fix}"
    )
