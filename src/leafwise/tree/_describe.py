"""A table of everything in a tree, made without reading any array's data."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from leafwise.tree._arrays import PYTHON_NUMBERS, is_released
from leafwise.tree._classes import class_info
from leafwise.tree._diff import short_repr
from leafwise.tree._table import Table
from leafwise.tree._walk import IsLeaf, Node, join, key_step, walk
from leafwise.tree._wrappers import is_quantity

_COLUMNS = ("path", "role", "shape", "dtype", "device", "bytes", "value")
_SHAPED = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)


class Description:
    """What `describe` returns. It prints as text, and shows as HTML in a notebook."""

    def __init__(self, table: Table, /) -> None:
        self._table = table

    def __repr__(self) -> str:
        return repr(self._table)

    def __rich__(self) -> Any:
        return self._table.__rich__()

    def _repr_html_(self) -> str:
        return self._table._repr_html_()


def describe(tree: Any, is_leaf: IsLeaf = None) -> Description:
    """A printable table of a tree: each value's path, role, shape, dtype, device and bytes.

    The role is traced, static or ignored. Static values, Python numbers and units are shown. No
    array's data is read, so this is quick, and works on tracers and released arrays. A container
    for which `is_leaf` is true takes one row, with the bytes of all its arrays.
    """
    root = walk(tree, is_leaf)
    leaves = root.leaves()
    total = sum(map(_bytes_below, leaves))
    footer = f"{len(leaves):,} {'leaf' if len(leaves) == 1 else 'leaves'}, {total:,} bytes"
    return Description(Table(_COLUMNS, list(_rows(root)), right_aligned=("bytes",), footer=footer))


def device_name(sharding: Any) -> str:
    """'cpu:0', or the devices of a sharded array and how it is split among them."""
    devices = sorted(sharding.device_set, key=lambda device: device.id)
    name = f"{devices[0].platform}:{','.join(str(device.id) for device in devices)}"
    if isinstance(sharding, jax.NamedSharding):
        name += f" split {tuple(sharding.spec)}" if any(sharding.spec) else " replicated"
    if sharding.memory_kind != devices[0].default_memory().kind:
        name += f" {sharding.memory_kind}"
    return name


def _rows(node: Node) -> Iterator[tuple[str, ...]]:
    if node.is_leaf:
        shown = short_repr(node.value) if isinstance(node.value, (*PYTHON_NUMBERS, str)) else ""
        unit = f"in {node.unit}" if node.unit is not None and str(node.unit) else ""
        *layout, size = _layout(node.value)
        if jax.tree_util.is_tree_node(node.kind):
            size = f"{_bytes_below(node):,}"
        yield node.path or "(root)", "traced", *layout, size, f"{shown} {unit}".strip()
        return
    for child in node.children.values():
        yield from _rows(child)
    for name, value in () if is_quantity(node.value) else node.statics().items():
        yield join(node.path, key_step(name)), "static", *_layout(value), short_repr(value)
    if info := class_info(node.kind):
        for name, value in info.split(node.value).ignored.items():
            yield join(node.path, key_step(name)), "ignored", *_layout(value), ""


def _layout(value: Any) -> tuple[str, ...]:
    if not isinstance(value, _SHAPED):
        return "", type(value).__name__, "", ""
    dtype = f"{value.dtype}{' (weak)' if getattr(value, 'weak_type', False) else ''}"
    size = _bytes(value)
    return str(value.shape), dtype, _place(value), "" if size is None else f"{size:,}"


def _place(value: Any) -> str:
    if isinstance(value, np.ndarray | np.generic):
        return "host"
    if isinstance(value, jax.core.Tracer | jax.ShapeDtypeStruct):
        return "abstract"
    return "released" if is_released(value) else device_name(value.sharding)


def _bytes_below(leaf: Node) -> int:
    """Of an array, or of a container that `is_leaf` has closed."""
    if not jax.tree_util.is_tree_node(leaf.kind):
        return _bytes(leaf.value) or 0
    return sum(_bytes(inner.value) or 0 for inner in walk(leaf.value, path=leaf.path).leaves())


def _bytes(value: Any) -> int | None:
    if not isinstance(value, _SHAPED) or is_released(value):
        return None
    return int(math.prod(value.shape) * value.dtype.itemsize)
