"""Compare two trees by path."""

import functools
import itertools
import reprlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from leafwise.errors import LeafwiseError
from leafwise.tree._arrays import (
    check_not_released,
    host_numbers,
    is_array,
    is_concrete,
    is_numeric,
    is_released,
)
from leafwise.tree._meaning import astropy_unit, meaning_of
from leafwise.tree._select import entry_name
from leafwise.tree._statics import same_static
from leafwise.tree._stored import stored_class
from leafwise.tree._table import printable
from leafwise.tree._tolerance import EXACT, Tolerance
from leafwise.tree._walk import Node, join, key_step, walk

_SHORT = reprlib.Repr()
_SHORT.maxother = _SHORT.maxstring = 80
short_repr = _SHORT.repr

_CONTEXT = 30
"""How many characters to show on each side of where two long reprs part, to fit on a line."""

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

    _tolerance = EXACT  # no field: it only decides which entries are shown

    def __str__(self) -> str:
        if self.kind not in ("static", "value"):
            change = f"{self.left} -> {self.right}"
        else:
            change = _first_entry(self.path, self.left, self.right, self._tolerance)
            change = change or _apart(self.left, self.right)
        return printable(f"{self.path or '(root)'}: {self.kind} {' '.join(change.splitlines())}")


def _first_entry(path: str, left: Any, right: Any, tolerance: Tolerance) -> str:
    """Where two arrays of one shape first differ, with every digit; nothing for other values."""
    sides = left, right
    if not (all(map(_can_read, sides)) and any(map(is_array, sides))):
        return ""
    a, b = map(host_numbers, sides)
    if a.shape != b.shape or not (wrong := np.flatnonzero(~tolerance.agree(a, b))).size:
        return ""
    at = int(wrong[0])
    change = f"{a.flat[at]!s} -> {b.flat[at]!s}"
    if not a.shape:
        return change
    count = f"{len(wrong):,} of {a.size:,} entries differ{'s' if len(wrong) == 1 else ''}"
    return f"{change} at {entry_name(path, a.shape, at)} ({count})"


def _can_read(value: Any) -> bool:
    if isinstance(value, jax.Array):
        return is_concrete(value) and not is_released(value)
    return is_numeric(value) or isinstance(value, np.ndarray)


def _apart(left: Any, right: Any) -> str:
    """Two values in brief, but never so briefly that they look alike."""
    a, b = short_repr(left), short_repr(right)
    if a != b:
        return f"{a} -> {b}"
    whole = repr(left), repr(right)
    if whole[0] == whole[1]:
        return f"{a} -> another {type(right).__name__} that prints alike"
    at = next(i for i, (x, y) in enumerate(itertools.zip_longest(*whole)) if x != y)
    start, end = max(at - _CONTEXT, 0), at + _CONTEXT
    a, b = ("..." * bool(start) + text[start:end] + "..." * (len(text) > end) for text in whole)
    return f"{a} -> {b}"


def diff(a: Any, b: Any, *, rtol: float = 0, atol: float = 0) -> list[Difference]:
    """Every difference between two trees; empty when they hold the same.

    Floating and complex entries are the same if `|a - b| <= atol + rtol * |b|`, in their leaf's
    unit, and NaN equals NaN. All else compares exactly, static values included. Each leaf is
    reported once: for its shape if that differs, or else its dtype, or else its value. An array's
    device is ignored. A unit counts as a static value, and the results of fits are compared by what
    `save` keeps of them.
    """
    leaves = functools.partial(_compare_contents, tolerance=Tolerance.checked(rtol, atol))
    return list(compare(walk(a), walk(b), leaves))


def _compare_contents(left: Node, right: Node, tolerance: Tolerance) -> Iterator[Difference]:
    """Two leaves, or the states of two objects that checkpoints look into although JAX does not."""
    stored = stored_class(left.kind) if left.kind is right.kind else None
    if stored is None or stored.is_setting or left.value is right.value:
        return compare_leaves(left, right, tolerance)
    try:
        a, b = (walk(dict(stored.state(side.value)), path=side.path) for side in (left, right))
    except LeafwiseError:
        return compare_leaves(left, right, tolerance)
    return compare(a, b, functools.partial(_compare_contents, tolerance=tolerance))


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


def _unit(value: Any) -> Any:
    """The unit that an array carries itself, as Astropy's do; None if it is dimensionless."""
    return astropy_unit(value) if meaning_of(value) else None


def compare_leaves(left: Node, right: Node, tolerance: Tolerance = EXACT) -> Iterator[Difference]:
    a, b = left.value, right.value
    for value in (a, b):
        check_not_released(value, left.path)
    if not (_has_layout(a) and _has_layout(b)):
        if _has_layout(a) or _has_layout(b) or not same_static(a, b):
            yield Difference(left.path, "value", a, b)
    elif _unit(a) != _unit(b):
        yield Difference(join(left.path, ".unit"), "static", _unit(a), _unit(b))
    elif np.shape(a) != np.shape(b):
        yield Difference(left.path, "shape", np.shape(a), np.shape(b))
    elif _dtype(a) != _dtype(b):
        yield Difference(left.path, "dtype", _dtype(a), _dtype(b))
    elif a is not b and not _same_values(a, b, tolerance):
        difference = Difference(left.path, "value", a, b)
        vars(difference)["_tolerance"] = tolerance
        yield difference


def _same_values(a: Any, b: Any, tolerance: Tolerance) -> bool:
    if isinstance(a, jax.ShapeDtypeStruct) or isinstance(b, jax.ShapeDtypeStruct):
        return True
    return bool(np.all(tolerance.agree(host_numbers(a), host_numbers(b))))
