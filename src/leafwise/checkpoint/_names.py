"""Find a class by the name in a checkpoint, among those that are already defined."""

import enum
from collections.abc import Iterable, Iterator

from leafwise.errors import LeafwiseValueError
from leafwise.tree import printable

_SCRIPTS = ("__main__", "__mp_main__")


class LeafwiseMissingError(LeafwiseValueError):
    """Something that the file alone cannot rebuild. The message completes "'path' ..."."""


def full_name(cls: type) -> str:
    """`module.QualifiedName`."""
    return f"{cls.__module__}.{cls.__qualname__}"


def short_name(name: str) -> str:
    """A class's name without its module, which changes when the class moves."""
    return name.rpartition(".")[2]


def find_class(name: str, known: Iterable[tuple[str, type]]) -> type | None:
    """The last class of this name. One that a script defined may since have moved to a module."""
    latest = dict(known)
    module, _, qualified = name.partition(".")
    if name in latest or module not in _SCRIPTS:
        return latest.get(name)
    moved = {now: cls for now, cls in latest.items() if cls.__qualname__ == qualified}
    if len(moved) > 1:
        raise LeafwiseMissingError(
            f"is a {printable(name)}, which could now be {' or '.join(moved)}. "
            "Pass like=, a tree that holds the right one."
        )
    return next(iter(moved.values()), None)


def enums(base: type = enum.Enum) -> Iterator[tuple[str, type]]:
    """Every enum class that exists, by name."""
    cls: type
    for cls in type.__subclasses__(base):
        yield full_name(cls), cls
        yield from enums(cls)
