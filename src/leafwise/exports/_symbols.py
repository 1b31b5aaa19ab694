"""Symbolic lengths, which an export leaves for each call to choose."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from leafwise.errors import LeafwiseValueError
from leafwise.tree import quoted, walk


def _symbols(value: Any) -> list[Any]:
    shape = value.shape if isinstance(value, jax.ShapeDtypeStruct) else ()
    return [length for length in shape if jax.export.is_symbolic_dim(length)]


def has_symbols(value: Any) -> bool:
    """Whether this stands for an array with a symbolic length."""
    return bool(_symbols(value))


def check_one_scope(args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """Refuse symbols from two calls of `symbolic_shape`, which JAX cannot relate."""
    leaves = [*walk(args, path="args").leaves(), *walk(dict(kwargs)).leaves()]
    scopes = {length.scope: leaf.path for leaf in leaves for length in _symbols(leaf.value)}
    if len(scopes) > 1:
        first, second, *_ = map(quoted, scopes.values())
        raise LeafwiseValueError(
            f"The symbolic lengths of {first} and {second} come from different calls.\nMake them "
            "all in one, as in b, n = jax.export.symbolic_shape('b, n'), and build each shape "
            "from those."
        )


def unequal_lengths(
    shapes: Sequence[tuple[str, Sequence[int | str]]], arrays: Sequence[Any]
) -> Iterator[str]:
    """A line for each array that is empty along a symbol, or gives it a second value."""
    chosen: dict[str, tuple[str, int]] = {}
    for (path, shape), array in zip(shapes, arrays, strict=True):
        for symbol, length in zip(shape, array.shape, strict=True):
            if not isinstance(symbol, str):
                continue
            first, value = chosen.setdefault(symbol, (path, length))
            found = f"{quoted(path)} has {symbol} = {length}"
            if length != value:
                yield f"{found}, but {quoted(first)} has {symbol} = {value}"
            elif length == 0 and symbol.isidentifier():
                yield f"{found}, but a symbolic length is at least 1"
