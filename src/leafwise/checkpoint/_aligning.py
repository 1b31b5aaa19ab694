"""Set two outlines side by side, by path."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from leafwise.checkpoint._building import may_be_stored_as
from leafwise.checkpoint._names import short_name
from leafwise.checkpoint._outline import Branch, Entry, Leaf, static_path, summary
from leafwise.checkpoint._values import was_code_of
from leafwise.tree import join


class Pair(NamedTuple):
    """What two outlines have at one path.

    Attributes:
        kind: `"leaves"` for two leaves, which may or may not be alike. Otherwise how the sides
            differ: `"structure"`, `"static"` or `"version"`; or `"whole"` for what was not
            looked into.
    """

    path: str
    kind: str
    left: Entry | None
    right: Entry | None

    def sides(self) -> tuple[str, str]:
        """A few words for each side."""
        return self._side(self.left), self._side(self.right)

    def _side(self, entry: Entry | None) -> str:
        if entry is None:
            return "missing"
        if self.kind == "version" and isinstance(entry, Branch):
            return f"{summary(entry)} version {entry.version}"
        return summary(entry)


def align(
    left: Entry,
    right: Entry,
    path: str = "",
    *,
    any_class: bool = False,
    whole: Callable[[Entry], bool] | None = None,
) -> Iterator[Pair]:
    """Every pair of leaves, and every difference above them.

    With `any_class`, the children of containers of different classes are aligned too. Where
    `whole` holds for the right side, the two sides are given as they are.
    """
    if whole is not None and whole(right):
        yield Pair(path, "whole", left, right)
        return
    if not (isinstance(left, Branch) and isinstance(right, Branch)):
        leaves = isinstance(left, Leaf) and isinstance(right, Leaf)
        yield Pair(path, "leaves" if leaves else "structure", left, right)
        return
    if not same_class(left, right):
        yield Pair(path, "structure", left, right)
        if not any_class:
            return
    elif left.version != right.version:
        yield Pair(path, "version", left, right)
    for name in left.static | right.static:
        first, second = left.static.get(name), right.static.get(name)
        if first is None or second is None or not was_code_of(first.code, second.code):
            yield Pair(static_path(path, name), "static", first, second)
    for step in left.children | right.children:
        one, other = left.children.get(step), right.children.get(step)
        if one is None or other is None:
            yield Pair(join(path, step), "structure", one, other)
        else:
            yield from align(one, other, join(path, step), any_class=any_class, whole=whole)


def same_class(left: Branch, right: Branch) -> bool:
    """Whether two containers are of one class, allowing for a move."""
    if left.kind != right.kind:
        return False
    if right.info is not None:
        return may_be_stored_as(right.info, left.name)
    return short_name(left.name) == short_name(right.name)
