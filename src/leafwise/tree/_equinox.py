"""Leaves of Equinox's layers that are not data. Equinox is never imported here.

Equinox keeps configuration among a module's leaves, and its own transformations pass over it
because it is not an array. To leafwise a Python number is data, so it must be told.
"""

import functools
import inspect
import sys
import typing
from collections.abc import Iterator

from leafwise.tree._meaning import is_instance
from leafwise.tree._walk import Node, key_step


def is_placeholder(value: object) -> bool:
    """Whether this is what `equinox.nn.Shared` leaves in place of a shared part. All are alike."""
    return type(value).__name__ == "SharedNode" and type(value).__module__.startswith("equinox.")


def layer_settings(top: Node) -> set[Node]:
    """The leaves that configure a stock layer, such as a dropout rate, even if now arrays."""
    return {
        node.children[step]
        for node in _modules(top)
        for step in _setting_steps(node.kind)
        if step in node.children and node.children[step].is_leaf
    }


def module_flags(top: Node) -> set[Node]:
    """The flags that `equinox.nn.inference_mode` sets in any module, which branches on them."""
    fields = (node.children.get(key_step("inference")) for node in _modules(top))
    return {child for child in fields if child is not None and child.kind is bool}


def _modules(top: Node) -> Iterator[Node]:
    nodes = top.nodes() if "equinox" in sys.modules else ()
    return (
        node for node in nodes if node.children and is_instance(node.value, "equinox", "Module")
    )


@functools.lru_cache(maxsize=256)
def _setting_steps(cls: type) -> tuple[str, ...]:
    """Equinox declares its weights as arrays, and its settings as Python numbers."""
    stock = (base for base in cls.__mro__ if base.__module__.startswith("equinox.nn."))
    return tuple(
        key_step(name)
        for base in stock
        for name, declared in inspect.get_annotations(base).items()
        if any(kind in (bool, int, float) for kind in (declared, *typing.get_args(declared)))
    )
