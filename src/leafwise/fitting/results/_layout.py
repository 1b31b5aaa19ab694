"""Which entry of the model each place in a fit's vectors is."""

import dataclasses
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leafwise.errors import LeafwiseValueError
from leafwise.params import Entries, Reference, Selection
from leafwise.tree import entry_name, nearest

MAX_SUGGESTED = 1000
"""How many names are searched for one like a misspelt name."""


@dataclasses.dataclass(frozen=True, eq=False)
class EntryLayout:
    """The free entries and then the tied ones. It holds none of the user's code.

    Attributes:
        domain: The lower and upper limits of the free entries.
        origins: Where each place is in the vectors of the problem, some of whose entries a refit
            holds.
    """

    reference: Reference
    free: tuple[Entries, ...]
    tied: tuple[Entries, ...]
    domain: NDArray[np.float64]
    origins: NDArray[np.intp]

    @classmethod
    def of(cls, selection: Selection) -> "EntryLayout":
        tied = tuple(Entries(k.target.leaf, k.target.positions.ravel()) for k in selection.links)
        count = sum(entries.positions.size for entries in (*selection.free, *tied))
        domain = selection.solver_chart.domain
        return cls(selection.reference, tuple(selection.free), tied, domain, np.arange(count))

    def only(self, kept: NDArray[np.bool_]) -> "EntryLayout":
        """The same for some of the places."""
        groups = [Entries(leaf, at[kept[where]]) for (leaf, at), where in self.groups]
        free, tied = (
            tuple(x for x in some if x.positions.size)
            for some in (groups[: len(self.free)], groups[len(self.free) :])
        )
        domain = self.domain[:, kept[: self.free_count]]
        return EntryLayout(self.reference, free, tied, domain, self.origins[kept])

    @property
    def free_count(self) -> int:
        return len(self.domain[0])

    @cached_property
    def varying(self) -> list[int]:
        """The leaves that have a free or tied entry."""
        return sorted({entries.leaf for entries in (*self.free, *self.tied)})

    @cached_property
    def groups(self) -> list[tuple[Entries, slice]]:
        """The free entries and then the tied ones, each with its places."""
        groups, start = [], 0
        for entries in (*self.free, *self.tied):
            groups.append((entries, slice(start, start + entries.positions.size)))
            start += entries.positions.size
        return groups

    @cached_property
    def entries(self) -> NDArray[np.intp]:
        """The leaf of each place, and its position there."""
        pairs = (np.stack(np.broadcast_arrays(*entries)) for entries, _ in self.groups)
        return np.concatenate([np.zeros((2, 0), np.intp), *pairs], axis=1)

    @property
    def leaves(self) -> NDArray[np.intp]:
        """The leaf of each place."""
        return np.asarray(self.entries[0])

    @property
    def in_model_order(self) -> NDArray[np.intp]:
        """The places, in leaf order and then C order."""
        return np.lexsort(self.entries[::-1])

    @cached_property
    def free_names(self) -> tuple[str, ...]:
        return tuple(map(self.name, range(self.free_count)))

    def name(self, place: int) -> str:
        """The name of a free or tied entry."""
        slot = self.reference.slots[self.entries[0, place]]
        return entry_name(slot.path, slot.shape, self.entries[1, place])

    def unit(self, place: int) -> Any:
        """Its unit, or None."""
        return self.reference.slots[self.entries[0, place]].unit

    def unit_name(self, place: int) -> str:
        """Its unit as text, or nothing."""
        return "" if (unit := self.unit(place)) is None else str(unit)

    def selected(self, selector: str) -> list[NDArray[np.intp]]:
        """The places of the entries that a selector names, by leaf; -1 for those that are fixed."""
        found = []
        for leaf, positions in self.reference.floating(
            self.reference.skeleton(), selector, "fixed"
        ):
            places = np.full(self.reference.slots[leaf].size, -1)
            own = np.flatnonzero(self.entries[0] == leaf)
            places[self.entries[1, own]] = own
            found.append(places[positions])
        return found

    def place(self, name: str) -> int:
        """That of the one free or tied entry that `name` selects."""
        found = self.selected(name)
        if len(found) == 1 and found[0].size == 1 and found[0].item() >= 0:
            return int(found[0].item())
        raise LeafwiseValueError(
            f"{name!r} is not a single free or tied entry of this fit.\n{self.suggestion(name)}"
        )

    def suggestion(self, name: str) -> str:
        """The entries with names like this one."""
        return nearest(name, [self.name(i) for i in range(min(len(self.origins), MAX_SUGGESTED))])
