"""Private copies of arguments, with or without the attributes that a rebuild drops."""

import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from types import MemberDescriptorType
from typing import Any, NamedTuple

from leafwise.tree import Node, can_change, class_info, is_array, join, key_step, slots_of

MISSING: Any = object()


class Hidden(NamedTuple):
    """An attribute that does not survive a rebuild."""

    owner: Node
    name: str

    @property
    def path(self) -> str:
        return join(self.owner.path, key_step(self.name))


def hidden_attributes(roots: Sequence[Node]) -> dict[Hidden, Any]:
    """Every attribute of the arguments that a rebuild drops or changes, with its value."""
    containers = (node for root in roots for node in root.nodes() if not node.is_leaf)
    return {Hidden(node, name): value for node in containers for name, value in _dropped(node)}


def _dropped(node: Node) -> Iterator[tuple[str, Any]]:
    if info := class_info(node.kind):
        yield from info.split(node.value).ignored.items()
    elif state := getattr(node.value, "__dict__", None):
        rebuilt = node.layout.unflatten([child.value for child in node.children.values()])
        kept = getattr(rebuilt, "__dict__", {})
        yield from ((name, v) for name, v in state.items() if kept.get(name, MISSING) is not v)


class Copies:
    """Rebuilt arguments that share no array with the originals.

    Attributes:
        values: The copy of each argument.
    """

    def __init__(
        self,
        roots: Sequence[Node],
        keep: Collection[Hidden] = (),
        leaves: Mapping[Node, Any] | None = None,
    ) -> None:
        """Copy `roots`, with the attributes in `keep`, and with other values for some `leaves`."""
        self._leaves = leaves or {}
        self._made: dict[Node, Any] = {}
        self.values = [self._rebuild(root) for root in roots]
        # An ignored attribute may refer back into the tree, and must then refer to the copy.
        memo = {id(node.value): made for node, made in self._made.items()}
        for owner, name in keep:
            value = private_copy(getattr(owner.value, name), memo)
            object.__setattr__(self._made[owner], name, value)

    def read(self, hidden: Hidden) -> Any:
        """What the copy now holds in that attribute, or `MISSING`."""
        made = self._made[hidden.owner]
        if isinstance(getattr(type(made), hidden.name, None), MemberDescriptorType):
            return getattr(made, hidden.name, MISSING)
        return vars(made).get(hidden.name, MISSING)  # getattr would fill a cached property

    def _rebuild(self, node: Node) -> Any:
        if node in self._leaves:
            made = self._leaves[node]
        elif node.is_leaf:
            made = node.value.copy() if is_array(node.value) else private_state(node.value)
        else:
            made = node.layout.unflatten([self._rebuild(c) for c in node.children.values()])
        self._made[node] = made
        return made


def has_state(value: Any) -> bool:
    """Whether this is an object whose attributes a function could change.

    A marker such as `object()` has none, and means its identity.
    """
    kind: type = type(value)
    return can_change(value) and (hasattr(value, "__dict__") or bool(slots_of(kind)))


def private_state(value: Any) -> Any:
    """A deep copy of an object that has state, and any other value itself."""
    return private_copy(value) if has_state(value) else value


def private_copy(value: Any, memo: dict[int, Any] | None = None) -> Any:
    """A deep copy, or the value itself if it is something like a lock or an open file."""
    try:
        return copy.deepcopy(value, memo)
    except TypeError:
        return value
