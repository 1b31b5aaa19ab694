"""A solution with the names, shapes and units of the model put back."""

import dataclasses
from functools import cached_property
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from leafwise.errors import LeafwiseValueError
from leafwise.fitting._objective import Method
from leafwise.fitting._quadratic import DETERMINED, DOWNHILL
from leafwise.fitting._solution import Solution
from leafwise.params import Entries, Selection, floating_dtype
from leafwise.tree import entry_name, nearest, plain_numpy


@dataclasses.dataclass(frozen=True)
class Outcome:
    """One fit or a batch of them.

    Attributes:
        leaves: Those of the starting model.
        mapped: Which of them have a row for each fit, along their first axis.
        residuals: How many the function returns; None for a likelihood.
        doubts: Warnings of the call's model and data.
    """

    selection: Selection
    leaves: list[Any]
    mapped: frozenset[int]
    solution: Solution
    method: Method
    residuals: int | None
    doubts: tuple[str, ...] = ()

    @property
    def batch(self) -> tuple[int, ...]:
        """The leading shape of everything that varies by fit."""
        return tuple(np.shape(self.solution.status))

    @property
    def cost(self) -> Any:
        return self.solution.cost * np.asarray(self.solution.unit, float) ** 2

    @property
    def dof(self) -> Any:
        size = self.selection.solver_chart.size
        return None if self.residuals is None else self.solution.used - size

    @property
    def free_count(self) -> int:
        return sum(entries.positions.size for entries in self.selection.free)

    @cached_property
    def groups(self) -> list[tuple[Entries, slice]]:
        """The free entries and then the tied ones, each with its place in a solution's vectors."""
        groups, start = [], 0
        for leaf, positions in (*self.selection.free, *(k.target for k in self.selection.links)):
            groups.append((Entries(leaf, positions.ravel()), slice(start, start + positions.size)))
            start += positions.size
        return groups

    @cached_property
    def _places(self) -> NDArray[np.intp]:
        """The leaf and the position within it, for each place in a solution's vectors."""
        pairs = [np.stack(np.broadcast_arrays(*entries)) for entries, _ in self.groups]
        return np.concatenate(pairs, axis=1)

    @property
    def in_model_order(self) -> NDArray[np.intp]:
        """The places of a solution's vectors, in leaf order and then C order."""
        return np.lexsort(self._places[::-1])

    def name(self, place: Any) -> str:
        """The name of a free or tied entry."""
        slot = self.selection.reference.slots[self._places[0, place]]
        return entry_name(slot.path, slot.shape, self._places[1, place])

    def unit(self, place: Any) -> str:
        """Its unit, or nothing."""
        unit = self.selection.reference.slots[self._places[0, place]].unit
        return "" if unit is None else str(unit)

    def place(self, name: str) -> int:
        """Where the one free or tied entry that `name` selects is in a solution's vectors."""
        reference = self.selection.reference
        found = reference.floating(reference.skeleton(), name, "fixed")
        if sum(entries.positions.size for entries in found) == 1:
            wanted = [[found[0].leaf], [found[0].positions.item()]]
            for place in np.flatnonzero(np.all(self._places == wanted, axis=0)):
                return int(place)
        names = [self.name(place) for place in range(min(self._places.shape[1], 1000))]
        raise LeafwiseValueError(
            f"{name!r} is not a single free or tied entry of this fit.\n{nearest(name, names)}"
        )

    def by_path(self, vector: Any, *, over_model: bool = False) -> dict[str, NDArray[Any]]:
        """A vector's entries in the shapes of their leaves, over zeros or the starting model."""
        slots, flat = self.selection.reference.slots, {}
        for (leaf, positions), places in self.groups:
            if leaf not in flat:
                dtype = floating_dtype(self.leaves[leaf]) if over_model else vector.dtype
                flat[leaf] = np.zeros((*self.batch, slots[leaf].size), dtype)
                if over_model and positions.size < slots[leaf].size:
                    lead = self.batch if leaf in self.mapped else ()
                    flat[leaf][...] = plain_numpy(self.leaves[leaf]).reshape(
                        *lead, slots[leaf].size
                    )
            flat[leaf][..., positions] = vector[..., places]
        return {slots[i].path: flat[i].reshape(self.batch + slots[i].shape) for i in sorted(flat)}

    def model(self, values: dict[str, NDArray[Any]]) -> Any:
        """The fitted tree."""
        leaves = list(self.leaves)
        with jax.enable_x64(True):  # the values already have the dtypes that the fit used
            arrays = jax.device_put(list(values.values()))
        for leaf, array in zip(self.selection.varying, arrays, strict=True):
            leaves[leaf] = array
        return self.selection.reference.structure.unflatten(leaves)

    def covariance(self) -> NDArray[np.float64]:
        """Over the free entries. An entry with no finite error has no covariances either."""
        kinds = self.solution.kinds[..., None, :]
        factor = np.where(kinds == DETERMINED, self.solution.factor, 0).astype(float, copy=False)
        covariance: NDArray[np.float64] = factor @ np.swapaxes(factor, -1, -2)
        errors = self.solution.errors[..., : self.free_count]
        lacking = ~np.isfinite(errors)
        covariance[lacking[..., None] | lacking[..., None, :]] = np.nan
        diagonal = np.einsum("...ii->...i", covariance)
        diagonal[lacking] = errors[lacking]
        return covariance

    def indefinite(self) -> Any:
        """Which fits have a Hessian that curves downwards."""
        if self.solution.kinds is None:
            return np.zeros(self.batch, bool)
        return np.any(self.solution.kinds == DOWNHILL, axis=-1)

    def rows(self, index: Any) -> "Outcome":
        """Some fits of a batch, or one."""
        leaves = [x[index] if i in self.mapped else x for i, x in enumerate(self.leaves)]
        solution = jax.tree.map(lambda array: array[index], self.solution)
        mapped = self.mapped if np.ndim(solution.status) else frozenset()
        return dataclasses.replace(self, leaves=leaves, mapped=mapped, solution=solution)
