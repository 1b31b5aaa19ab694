"""What a fit held still."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from leafwise.fitting.results._record import FitRecord
from leafwise.tree import entry_name, is_numeric, is_random_key, is_released, plain_numpy

_MOST_LISTED = 8
"""About one line of a report."""

_MOST_SPELLED_OUT = 4
"""An array with more entries than this is shown by its shape."""


def _held_leaves(record: FitRecord) -> list[int]:
    varying = set(record.layout.varying)
    return [
        i
        for i, leaf in enumerate(record.leaves)
        if i not in varying and is_numeric(leaf) and not is_random_key(leaf)
    ]


def fixed_values(record: FitRecord) -> dict[str, Any]:
    """Each numeric leaf with no free or tied entry, by path, as an array that cannot be changed."""
    slots = record.layout.reference.slots
    return {slots[i].path: _read_only(record.leaf(i)) for i in _held_leaves(record)}


def _read_only(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array):
        return np.asarray(leaf) if leaf.is_fully_addressable else leaf
    view = plain_numpy(leaf).view()  # not a copy: a mapped leaf may be larger than memory
    view.flags.writeable = False
    return view


def fixed_summary(record: FitRecord) -> Iterator[str]:
    """One line on the leaves and the entries that were held, scalars first, if there are any."""
    slots = record.layout.reference.slots
    moved = {leaf: np.zeros(slots[leaf].size, bool) for leaf in record.layout.varying}
    for (leaf, positions), _ in record.layout.groups:
        moved[leaf][positions] = True
    held = {leaf: np.flatnonzero(~flags) for leaf, flags in moved.items() if not flags.all()}
    leaves = sorted([*_held_leaves(record), *held], key=lambda i: (bool(slots[i].shape), i))
    if leaves:
        listed = ", ".join(_described(record, i, held.get(i)) for i in leaves[:_MOST_LISTED])
        rest = len(leaves) - _MOST_LISTED
        yield f"Held fixed: {listed}{f' and {rest:,} more' * (rest > 0)}."


def _described(record: FitRecord, leaf: int, entries: np.ndarray[Any, Any] | None) -> str:
    """A whole leaf, or the held `entries` of one that is partly free."""
    slot, value = record.layout.reference.slots[leaf], record.leaves[leaf]
    name, unit = slot.path or "(root)", "" if slot.unit is None else f" {slot.unit}".rstrip()
    is_readable = not is_released(value) and getattr(value, "is_fully_addressable", True)
    count = slot.size if entries is None else entries.size
    if leaf in record.mapped or count > _MOST_SPELLED_OUT or not is_readable:
        if entries is not None:
            return f"{count:,} of the {slot.size:,} entries of {name}"
        return (
            f"{name} (each fit's own)" if leaf in record.mapped else f"{name} of shape {slot.shape}"
        )
    flat = plain_numpy(value).ravel()
    if entries is not None:
        named = ((entry_name(slot.path, slot.shape, i), flat[i]) for i in entries)
        return ", ".join(f"{entry} = {_number(x)}{unit}" for entry, x in named)
    numbers = ", ".join(map(_number, flat))
    return f"{name} = {f'[{numbers}]' if slot.shape else numbers}{unit}"


def _number(value: Any) -> str:
    number = value.item() if isinstance(value, np.generic) else value
    return str(number) if isinstance(number, int) else f"{number:.7g}"
