"""Notice a new order in the two things that are stored by position: a vector and a `Packed`."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from leafwise.checkpoint._names import full_name
from leafwise.checkpoint._outline import (
    AUXILIARY,
    Array,
    Branch,
    Entry,
    entries,
    model_parts,
    outline,
)
from leafwise.checkpoint._reading import listing
from leafwise.checkpoint._values import HIDDEN, symbolic
from leafwise.tree import Packed, join, printable, quoted


def _outside_stored_objects(entry: Entry, path: str = "") -> Iterator[tuple[str, Entry]]:
    yield path, entry
    if isinstance(entry, Branch) and entry.stored is None:
        for step, child in entry.children.items():
            yield from _outside_stored_objects(child, join(path, step))


def leaf_orders(root: Entry) -> dict[str, list[str]]:
    """For each object that has a vector, the paths in its model, in the order of the file."""
    return {
        path: list(dict(entries(next(iter(model_parts(entry).values())))))
        for path, entry in _outside_stored_objects(root)
        if isinstance(entry, Branch) and entry.stored and entry.stored.vector and model_parts(entry)
    }


def reordered_vectors(orders: Mapping[str, list[str]], loaded: Any) -> Iterator[str]:
    """A warning for each object whose coordinates have moved, if an array may be its vector."""
    found = dict(_outside_stored_objects(outline(loaded))) if orders else {}
    for path, entry in found.items():
        if not (isinstance(entry, Branch) and entry.stored and entry.stored.vector and entry.make):
            continue
        sizes = entry.stored.vector(entry.make([]))
        # A migration may have moved the object itself.
        saved = [orders[path]] if path in orders else orders.values()
        old = next((order for order in saved if sizes.keys() <= set(order)), list(sizes))
        old, length = [leaf for leaf in old if leaf in sizes], sum(sizes.values())
        arrays = [p for p, e in found.items() if isinstance(e, Array) and e.shape[-1:] == (length,)]
        if arrays and old != list(sizes):
            ends = dict(zip(old, itertools.accumulate(map(sizes.__getitem__, old)), strict=True))
            slices = ", ".join(f"{ends[leaf] - size}:{ends[leaf]}" for leaf, size in sizes.items())
            yield (
                f"the coordinates of {quoted(path)} were saved in the order {listing(old)}, and "
                f"are now in the order {listing(list(sizes))}. Any vector of them is still in the "
                f"old order, and {listing(arrays)} could be one.\nReorder such a vector with "
                f"vector[..., np.r_[{slices}]]. In future save the model, which is matched by path."
            )


class _PackedLeaf(NamedTuple):
    """A leaf of a `Packed`. Early files have neither its path nor its unit."""

    dtype: str
    shape: tuple[int, ...]
    path: str | None = None
    unit: str | None = None

    def __str__(self) -> str:
        text = f"{self.dtype}{list(self.shape)}{f' in {self.unit}' if self.unit else ''}"
        return printable(text if self.path is None else f"{quoted(self.path)} ({text})")


def is_packed(entry: Entry | None) -> bool:
    """Whether this is a `Packed`."""
    return isinstance(entry, Branch) and entry.name == full_name(Packed)


def _packed_leaves(packed: Branch) -> list[_PackedLeaf]:
    try:
        fields = packed.static[AUXILIARY].code["object"][1]
        slots = symbolic(fields["slots"])
        names = symbolic(fields[HIDDEN]) if HIDDEN in fields else [(None, None)] * len(slots)
        pairs = zip(slots, names, strict=True)
        return [_PackedLeaf(dtype, tuple(shape), *name) for (dtype, shape), name in pairs]
    except (LookupError, TypeError, ValueError):  # not as leafwise writes it, so it matches nothing
        return []


def compare_packed(stored: Branch, like: Branch, path: str) -> tuple[str, str]:
    """Why the buffers would give wrong values, and why they might. Either may be empty."""
    old, new = _packed_leaves(stored), _packed_leaves(like)
    shared = {leaf.path for leaf in old} & {leaf.path for leaf in new}
    for was, now in itertools.zip_longest(old, new):
        fits = was and now and (was.dtype, was.shape) == (now.dtype, now.shape)
        if fits and was.path is not None:
            has_moved = was.path != now.path and (was.path in shared or now.path in shared)
            fits = was.unit == now.unit and not has_moved
        if not fits:
            return (
                f"{quoted(path)} is packed, with {was or 'nothing'} in the checkpoint where like "
                f"has {now or 'nothing'}. Load it as it was packed, and save its unpack()"
            ), ""
    doubt = ""
    if old and old[0].path is None:
        if len(set(old)) < len(old):
            doubt = "does not name its leaves, so their order cannot be checked"
    elif renamed := [(a.path, b.path) for a, b in zip(old, new, strict=True) if a.path != b.path]:
        before, after = (listing(list(map(str, side))) for side in zip(*renamed, strict=True))
        doubt = f"has {before} where like has {after}"
    return "", doubt and (
        f"{quoted(path)} is packed, so it was loaded by position. The checkpoint {doubt}.\n"
        "Check the values, and save it again."
    )
