"""The leaves that a selection would have freed, had they been written as floats."""

import dataclasses
from collections.abc import Iterable, Iterator

import numpy as np

from leafwise.tree import Node, is_numeric, is_random_key, key_step, layer_settings, select


def passed_over(root: Node, free: str | Iterable[str], fixed: str | Iterable[str]) -> list[int]:
    """The integer and complex leaves that `free` takes in, and that nothing says are constants."""
    leaves = {leaf.start for leaf in root.leaves() if _is_integer_or_complex(leaf.value)}
    if not leaves:
        return []
    constants = {*_named(root, fixed), *_ints(root), *(leaf.start for leaf in layer_settings(root))}
    return sorted(leaves.intersection(_named(root, free)) - constants)


def _is_integer_or_complex(value: object) -> bool:
    if not is_numeric(value) or is_random_key(value):
        return False
    return np.dtype(getattr(value, "dtype", type(value))).kind in "iuc"


def _named(root: Node, selectors: str | Iterable[str]) -> Iterator[int]:
    for selector in [selectors] if isinstance(selectors, str) else selectors:
        for match in select(root, selector):
            if match.static is None:
                yield from (leaf.start for leaf in match.node.leaves())


def _ints(root: Node) -> Iterator[int]:
    """The leaves in fields that their class declares to be `int`."""
    for node in root.nodes():
        if node.children and dataclasses.is_dataclass(node.value):
            for field in dataclasses.fields(node.value):
                child = node.children.get(key_step(field.name))
                if child is not None and child.is_leaf and field.type in (int, "int"):
                    yield child.start
