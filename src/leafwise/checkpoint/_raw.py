"""Build a tree from an outline with none of its classes: each object is a dict of its fields."""

import ast
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from leafwise.checkpoint._names import LeafwiseMissingError
from leafwise.checkpoint._outline import (
    CONTAINERS,
    Array,
    Branch,
    Entry,
    PythonValue,
    named_statics,
)
from leafwise.checkpoint._units import quantity_maker
from leafwise.checkpoint._values import decode, show
from leafwise.errors import LeafwiseValueError
from leafwise.tree import join, key_step, quoted


def build_raw(
    entry: Entry, data: Callable[[Array], Any] = lambda array: array.value, path: str = ""
) -> Any:
    """The tree of an outline in built-in containers, with the paths that it had."""
    if not isinstance(entry, Branch):
        return _leaf(
            entry, data(entry) if isinstance(entry, Array) else decoded_or_text(entry.code), path
        )
    children = [build_raw(child, data, join(path, step)) for step, child in entry.children.items()]
    if entry.kind == "none":
        return None
    if entry.kind in ("list", "tuple"):
        return CONTAINERS[entry.kind](children)
    if not entry.name:
        mapping = OrderedDict if entry.kind == "ordered_dict" else dict
        return mapping(zip(map(decoded_or_text, entry.keys), children, strict=True))
    static = {name: decoded_or_text(value.code) for name, value in named_statics(entry).items()}
    if not static and list(entry.children) == [""]:  # a wrapper has the path of what it wraps
        return children[0]
    if children and not static and list(entry.children) == [*map(key_step, range(len(children)))]:
        return children
    return dict(zip(map(key_of_step, entry.children), children, strict=True)) | static


def decoded_or_text(code: Any) -> Any:
    """The value of a code, or its description if that would take the author's source."""
    try:
        return decode(code)
    except LeafwiseMissingError:
        return show(code)


def _leaf(entry: Array | PythonValue, value: Any, path: str) -> Any:
    if entry.unit is None:
        return value
    try:
        return (entry.make or quantity_maker(entry.quantity, entry.unit))([value])
    except LeafwiseMissingError as error:
        raise LeafwiseValueError(f"{quoted(path)} {error}") from None


def key_of_step(step: str) -> Any:
    """The dict key that is reached by this step."""
    if step.startswith("."):
        return step[1:]
    try:
        key = ast.literal_eval(step[1:-1])
        hash(key)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return step[1:-1]
    return key
