"""What leafwise knows about a registered class. `nodes` writes here, and the rest read."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple


class Parts(NamedTuple):
    """An object's attributes by role. `traced` is in leaf order."""

    traced: dict[str, Any]
    static: dict[str, Any]
    ignored: dict[str, Any]


@dataclass(frozen=True)
class ClassInfo:
    """A registered class.

    Attributes:
        name: What a checkpoint calls it; `module.QualifiedName` unless the user chose one.
        fields: The attributes every instance has, apart from ignored ones, or None when that is
            up to each instance (a plain class under a policy).
        static_names: The attributes that are static whatever they hold.
        split: Takes an instance apart.
        build: Makes an instance from traced and static attributes, in any order, without
            `__init__`. Each attribute keeps the role it is given.
    """

    cls: type
    name: str
    version: int
    fields: tuple[str, ...] | None
    static_names: frozenset[str]
    split: Callable[[Any], Parts]
    build: Callable[[Mapping[str, Any], Mapping[str, Any]], Any]


_REGISTERED: dict[type, ClassInfo] = {}


def record_class(info: ClassInfo) -> None:
    """Record a class, or its new name and version."""
    _REGISTERED[info.cls] = info


def class_info(cls: type) -> ClassInfo | None:
    """The record of exactly this class, if it is one of ours."""
    return _REGISTERED.get(cls)


def registered_classes() -> list[ClassInfo]:
    """Every record, oldest first. A class redefined in a notebook appears once per definition."""
    return list(_REGISTERED.values())
