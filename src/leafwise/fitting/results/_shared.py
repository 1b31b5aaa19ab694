"""The record of one fit across many rows that share some entries."""

import dataclasses
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leafwise.data import Labels
from leafwise.errors import LeafwiseValueError
from leafwise.fitting.inference import BY_ENTRY, Inheritance
from leafwise.fitting.results._layout import EntryLayout
from leafwise.fitting.results._record import FitRecord
from leafwise.params import Entries
from leafwise.solvers import Status


@dataclasses.dataclass(frozen=True, eq=False)
class SharedRecord(FitRecord):
    """A single fit of the shared entries, with the totals of all the rows.

    Attributes:
        own: The batch of each row's own entries.
        inheritance: How those move along our directions, unless their own factor begins with that,
            as in a file. It grows with the shared entries that a row reads, and not with them all.
    """

    own: FitRecord
    inheritance: Inheritance | None = None

    def own_in_full(self, positions: NDArray[np.intp] | None = None) -> FitRecord:
        """The own entries of some rows, or of all, along our directions and then the row's."""
        own = self.own if positions is None else self.own.rows(positions)
        if self.inheritance is None:
            return own
        inherited = self.inheritance.rows(slice(None) if positions is None else positions.ravel())
        return dataclasses.replace(own, estimates=inherited.added_to(own.estimates))

    @property
    def batch(self) -> FitRecord:
        return self.own

    @cached_property
    def _joining(self) -> tuple[EntryLayout, NDArray[np.intp]]:
        """The layout of a whole row, and where its places are among ours and then the row's."""
        a, b = self.layout, self.own.layout
        count = len(a.origins)
        free = np.r_[: a.free_count, count : count + b.free_count]
        leaves, positions = np.concatenate([a.entries, b.entries], axis=1)[:, free]
        order = np.lexsort((positions, leaves))
        groups = tuple(
            Entries(int(leaf), np.sort(positions[leaves == leaf])) for leaf in np.unique(leaves)
        )
        places = np.r_[
            free[order], a.free_count : count, count + b.free_count : count + len(b.origins)
        ]
        domain = np.concatenate([a.domain, b.domain], axis=1)[:, order]
        return EntryLayout(
            a.reference, groups, a.tied + b.tied, domain, np.arange(len(places))
        ), places

    def joined(self, common: NDArray[Any], own: NDArray[Any]) -> NDArray[Any]:
        """Something for each shared and each own place, in the order of a whole row."""
        return np.concatenate([common, own])[self._joining[1]]

    @property
    def whole(self) -> FitRecord:
        return dataclasses.replace(self.own, layout=self._joining[0])

    def rows(self, positions: NDArray[np.intp], *, with_factor: bool = True) -> FitRecord:
        own = self.own_in_full(positions) if with_factor else self.own.rows(positions)
        layout, places = self._joining
        fields, found = dict[str, Any](factor=None), own.estimates
        for name in BY_ENTRY:
            common, each = getattr(self.estimates, name), getattr(found, name)
            if common is not None and (with_factor or name != "factor"):
                if name == "factor":
                    common = np.pad(common, ((0, 0), (0, 0), (0, each.shape[2] - common.shape[2])))
                fields[name] = np.concatenate([common.repeat(own.count, axis=0), each], axis=1)[
                    :, places
                ]
        status = np.where(found.status == Status.CONVERGED, self.estimates.status, found.status)
        found = found._replace(
            **fields, status=status, steps=self.estimates.steps.repeat(own.count)
        )
        rows = dataclasses.replace(own, layout=layout, estimates=found)
        return rows.with_noise_dof(self.noise_dof) if rows.given_noise_dof is None else rows

    def blanked(self) -> FitRecord:
        return dataclasses.replace(self, own=self.own.blanked())

    def with_labels(self, labels: Labels | None) -> FitRecord:
        return dataclasses.replace(self, own=self.own.with_labels(labels))

    def reshaped(self, shape: tuple[int, ...]) -> FitRecord:
        return dataclasses.replace(self, own=self.own.reshaped(shape))

    @cached_property
    def axes(self) -> list[int | None]:
        return self.own.axes

    def field(self, name: str) -> dict[str, NDArray[Any]] | None:
        common, own = super().field(name), self.own.field(name)
        if common is None or own is None:
            return None
        slots = self.layout.reference.slots
        for (leaf, positions), _ in self.layout.groups:
            if (path := slots[leaf].path) in own:
                own[path].reshape(self.own.count, -1)[:, positions] = common[path].ravel()[
                    positions
                ]
        paths = (slots[leaf].path for leaf in self.whole.layout.varying)
        return {path: own[path] if path in own else common[path] for path in paths}


def refuse_own_entries(record: FitRecord, name: str, what: str) -> None:
    """For what a shared fit can do only with its shared entries."""
    if isinstance(record, SharedRecord) and any(
        (places >= 0).any() for places in record.own.layout.selected(name)
    ):
        raise LeafwiseValueError(
            f"{what} takes only shared entries, and each row has its own {name!r}.\n"
            "Use profile for its interval in each row, or fit again with it fixed."
        )
