"""Take a pytree apart into nodes that know their paths."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import tree_util

from leafwise.errors import LeafwiseError, LeafwiseTypeError, LeafwiseValueError
from leafwise.tree._classes import class_info
from leafwise.tree._wrappers import is_quantity, is_wrapper

MAX_DEPTH = 200
"""JAX's own flatten does not survive running out of stack, so deep trees are refused first."""

IsLeaf = Callable[[Any], bool] | None


def key_step(key: Any) -> str:
    """The step that reaches an attribute, a position or a dict key: `.name`, `[0]`, `['a b']`."""
    if isinstance(key, np.generic):
        key = key.item()
    return f".{key}" if type(key) is str and key.isidentifier() else f"[{key!r}]"


def join(path: str, step: str) -> str:
    """A path one step longer."""
    return path + step if path else step.removeprefix(".")


def quoted(path: str) -> str:
    """A path as messages show it."""
    if not path:
        return "the root"
    return f"'{path}'" if path.isprintable() else repr(path)


@dataclasses.dataclass(slots=True, eq=False)
class Node:
    """A container or a leaf, in place.

    Attributes:
        children: By step, in leaf order. A wrapper has one child, under the empty step.
        layout: The tree structure of this level alone; None for a leaf.
        start: The position of its first leaf among all the tree's leaves.
        unit: The unit of the quantity that wraps this leaf, if any.
    """

    value: Any
    path: str
    children: dict[str, "Node"]
    layout: Any
    start: int
    unit: Any = None

    @property
    def is_leaf(self) -> bool:
        return self.layout is None

    @property
    def kind(self) -> type:
        return type(self.value)

    @property
    def unwrapped(self) -> "Node":
        """What this node wraps, or itself."""
        return self.children[""].unwrapped if "" in self.children else self

    def nodes(self) -> Iterator["Node"]:
        """This node and all below it, parents first."""
        stack = [self]
        while stack:
            node = stack.pop()
            yield node
            stack.extend(reversed(node.children.values()))

    def leaves(self) -> list["Node"]:
        """The leaves at or below this node, in leaf order."""
        return [node for node in self.nodes() if node.layout is None]

    def statics(self) -> dict[str, Any]:
        """Static values by attribute name, for our classes and other libraries' dataclasses."""
        value = self.value
        if self.is_leaf:
            return {}
        if info := class_info(type(value)):
            return info.split(value).static
        if is_quantity(value):
            return {"unit": value.unit}
        return self.static_fields() or {}

    def static_fields(self) -> dict[str, Any] | None:
        """The fields of a dataclass that are not its children; None if that cannot be told."""
        value = self.value
        if not dataclasses.is_dataclass(value):
            return None
        names = {key_step(f.name): f.name for f in dataclasses.fields(value)}
        if not self.children.keys() <= names.keys():  # the children go by position
            return None
        others = (name for step, name in names.items() if step not in self.children)
        return {name: getattr(value, name) for name in others if hasattr(value, name)}

    def rebuild(self, leaves: Any) -> Any:
        """A new tree like this one. `leaves` is indexed by position in the whole tree."""
        if self.layout is None:
            return leaves[self.start]
        return self.layout.unflatten([child.rebuild(leaves) for child in self.children.values()])


def walk(tree: Any, is_leaf: IsLeaf = None, path: str = "") -> Node:
    """The root node of `tree`, whose paths all begin with `path`.

    Refuses cycles, deep nesting and anything else that would make JAX's flatten fail.
    """
    if is_leaf is not None and not callable(is_leaf):
        raise LeafwiseTypeError(
            f"is_leaf is {is_leaf!r}.\nPass a function, such as lambda x: isinstance(x, list)."
        )
    ancestors: dict[int, str] = {}
    count = 0

    def visit(value: Any, path: str, unit: Any) -> Node:
        nonlocal count
        if not tree_util.is_tree_node(type(value)) or (is_leaf is not None and is_leaf(value)):
            count += 1
            return Node(value, path, {}, None, count - 1, unit)
        _check_nesting(value, path, ancestors)
        ancestors[id(value)] = path
        steps, layout = _one_level(value, path)
        node = Node(value, path, {}, layout, count)
        unit = value.unit if is_quantity(value) else None
        for step, child in steps:
            node.children[step] = visit(child, join(path, step), unit)
        del ancestors[id(value)]
        return node

    return visit(tree, path, None)


def flatten(tree: Any, path: str = "") -> tuple[list[Node], Any]:
    """The leaf nodes and the JAX tree structure, with the checks of `walk`."""
    leaves = walk(tree, path=path).leaves()
    return leaves, jax.tree.structure(tree)


def _check_nesting(value: Any, path: str, ancestors: dict[int, str]) -> None:
    if id(value) in ancestors:
        raise LeafwiseValueError(
            f"{quoted(path)} refers back to {quoted(ancestors[id(value)])}, which makes a cycle.\n"
            "Remove the back reference, or list it in the policy's ignore_keys."
        )
    if len(ancestors) >= MAX_DEPTH:
        raise LeafwiseValueError(
            f"The tree is nested past {MAX_DEPTH} levels, at {quoted(path[:60] + '...')}.\n"
            "Hold long chains in a list instead."
        )


def _one_level(value: Any, path: str) -> tuple[list[tuple[str, Any]], Any]:
    # Not flatten_one_level_with_keys: in JAX 0.10 it gives every named tuple field the same key.
    try:
        keyed, layout = tree_util.tree_flatten_with_path(
            value, is_leaf=lambda keys, _: bool(keys), is_leaf_takes_path=True
        )
    except LeafwiseError as error:
        raise type(error)(f"At {quoted(path)}: {error}") from None
    except (TypeError, ValueError) as error:
        if not isinstance(value, dict):
            raise
        kinds = " and ".join(sorted({type(key).__name__ for key in value}))
        raise LeafwiseValueError(
            f"The dict at {quoted(path)} has keys that cannot be sorted ({kinds}).\n"
            "Use keys of one sortable type, such as strings."
        ) from error
    if len(keyed) == 1 and is_wrapper(value):
        return [("", keyed[0][1])], layout
    steps = [(key_step(_key_value(keys[0])), child) for keys, child in keyed]
    if len(dict(steps)) < len(steps):
        raise LeafwiseValueError(
            f"Two keys of {quoted(path)} print alike, so their values would share a path.\n"
            "Use keys with distinct reprs, such as strings."
        )
    return steps, layout


def _key_value(entry: Any) -> Any:
    if isinstance(entry, tree_util.GetAttrKey):
        return entry.name
    if isinstance(entry, tree_util.SequenceKey):
        return entry.idx
    return getattr(entry, "key", entry)
