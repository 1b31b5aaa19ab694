"""Compare two trees by path."""

import reprlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from leafwise.tree._arrays import check_not_released, is_numeric, is_random_key, plain_numpy
from leafwise.tree._statics import same_static
from leafwise.tree._table import printable
from leafwise.tree._walk import Node, join, key_step, walk

_SHORT = reprlib.Repr()
_SHORT.maxother = _SHORT.maxstring = 80
short_repr = _SHORT.repr

_ARRAY_TYPES = (jax.Array, jax.core.Tracer, np.ndarray)


@dataclass(frozen=True)
class Difference:
    """One way in which two trees differ.

    Attributes:
        path: Where.
        kind: `"structure"`, `"static"`, `"shape"`, `"dtype"` or `"value"`; from a compiled
            function also `"weak_type"`, `"device"` or `"setting"`.
        left: What the first tree has there. For `"structure"` it is a type name or `"missing"`.
        right: What the second tree has there.
    """

    path: str
    kind: str
    left: Any
    right: Any

    def __str__(self) -> str:
        show = short_repr if self.kind in ("static", "value") else str
        change = f"{show(self.left)} -> {show(self.right)}"
        return printable(f"{self.path or '(root)'}: {self.kind} {' '.join(change.splitlines())}")


def diff(a: Any, b: Any) -> list[Difference]:
    """Every difference between two trees; empty when they hold the same.

    Values compare exactly, and NaN equals NaN. A leaf reports its shape, else its dtype, else its
    value. Where an array lives makes no difference.
    """
    return list(compare(walk(a), walk(b), _compare_leaves))


def compare(
    left: Node, right: Node, leaves: Callable[[Node, Node], Iterable[Difference]]
) -> Iterator[Difference]:
    """Differences of structure and static values, and whatever `leaves` finds in each pair."""
    if left.is_leaf and right.is_leaf:
        yield from leaves(left, right)
        return
    if left.is_leaf or right.is_leaf or left.kind is not right.kind:
        yield Difference(left.path, "structure", *_type_names(left, right))
        return
    own = list(_compare_level(left, right))
    yield from own
    if not own and not same_static(left.layout.node_data(), right.layout.node_data()):
        yield Difference(
            left.path, "static", left.layout.node_data()[1], right.layout.node_data()[1]
        )
    for step, child in left.children.items():
        if step in right.children:
            yield from compare(child, right.children[step], leaves)


def _compare_level(left: Node, right: Node) -> Iterator[Difference]:
    statics = [{key_step(k): v for k, v in node.statics().items()} for node in (left, right)]
    sides = [
        dict.fromkeys(static, "static") | {s: _type_name(c) for s, c in node.children.items()}
        for node, static in zip((left, right), statics, strict=True)
    ]
    for step in sides[0] | sides[1]:
        path = join(left.path, step)
        if step in statics[0] and step in statics[1]:
            if not same_static(statics[0][step], statics[1][step]):
                yield Difference(path, "static", statics[0][step], statics[1][step])
        elif step not in left.children or step not in right.children:
            yield Difference(path, "structure", *(side.get(step, "missing") for side in sides))


def _type_name(node: Node) -> str:
    return "array" if issubclass(node.kind, _ARRAY_TYPES) else node.kind.__name__


def _type_names(left: Node, right: Node) -> tuple[str, str]:
    first, second = _type_name(left), _type_name(right)
    return first, (f"another class named {second}" if first == second else second)


def _has_layout(value: Any) -> bool:
    return is_numeric(value) or isinstance(value, jax.ShapeDtypeStruct | np.ndarray)


def _dtype(value: Any) -> Any:
    dtype = value.dtype if hasattr(value, "dtype") else np.result_type(type(value))
    return dtype.newbyteorder("=") if isinstance(dtype, np.dtype) else dtype


def _compare_leaves(left: Node, right: Node) -> Iterator[Difference]:
    a, b = left.value, right.value
    for value in (a, b):
        check_not_released(value, left.path)
    if not (_has_layout(a) and _has_layout(b)):
        if _has_layout(a) or _has_layout(b) or not same_static(a, b):
            yield Difference(left.path, "value", a, b)
    elif np.shape(a) != np.shape(b):
        yield Difference(left.path, "shape", np.shape(a), np.shape(b))
    elif _dtype(a) != _dtype(b):
        yield Difference(left.path, "dtype", _dtype(a), _dtype(b))
    elif a is not b and not _same_values(a, b):
        yield Difference(left.path, "value", a, b)


def _same_values(a: Any, b: Any) -> bool:
    if isinstance(a, jax.ShapeDtypeStruct) or isinstance(b, jax.ShapeDtypeStruct):
        return True
    a, b = (plain_numpy(jax.random.key_data(x) if is_random_key(x) else x) for x in (a, b))
    return bool(np.all((a == b) | ((a != a) & (b != b))))
