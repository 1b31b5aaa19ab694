"""A resolved selection: the way between a model's leaves and its free and tied entries."""

import math
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property, reduce
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.errors import LeafwiseValueError
from leafwise.params._bounds import float_info
from leafwise.params._chart import Block, Chart, joined_by_family, with_innermost
from leafwise.params._leaves import on_device, put, take
from leafwise.params._reference import Entries, Reference, floating_dtype
from leafwise.params._rules import BOX, INTERVAL, Rules, partly_free, rounded_limits
from leafwise.params._ties import Link, follow, put_tied
from leafwise.params._values import value_key
from leafwise.tree import check_not_narrowed, entry_name, plain_numpy, quoted

_IN_RANGE = "a value that the bijector's forward method can return"


class Selection:
    """Rules by leaf, and links in the order they apply.

    Whatever is as large as the free entries is built only when the vector needs it.

    Attributes:
        free_leaves: The leaves that have a free entry, in order.
        varying: The leaves that have a free or tied entry.
        passed_over: The integer and complex leaves that would be free if they were floats.
    """

    passed_over: Sequence[int] = ()

    def __init__(
        self, reference: Reference, rules: Mapping[int, Rules], links: Sequence[Link]
    ) -> None:
        self.reference, self.links = reference, tuple(links)
        self.rules = dict(sorted(rules.items()))
        for link in links:
            if (leaf := link.target.leaf) in self.rules:
                tied = link.mask(reference.slots[leaf])
                self.rules[leaf] = self.rules[leaf].switched(tied, free=False)
        self.free_leaves = [leaf for leaf, r in self.rules.items() if r.mask.any()]
        for leaf in self.free_leaves:
            if (family := self.rules[leaf].whole_leaf) and not self.rules[leaf].mask.all():
                raise partly_free(reference.slots[leaf], family)
        self.varying = sorted({*self.free_leaves, *(link.target.leaf for link in links)})

    @cached_property
    def free(self) -> list[Entries]:
        """The free entries of each leaf that has any, in leaf order."""
        return [Entries(leaf, np.flatnonzero(self.rules[leaf].free)) for leaf in self.free_leaves]

    @cached_property
    def chart(self) -> Chart:
        """The unconstrained coordinates."""
        return Chart(self._blocks, for_solver=False)

    @cached_property
    def solver_chart(self) -> Chart:
        """The coordinates in which solvers step."""
        return Chart(self._blocks, for_solver=True)

    @cached_property
    def size(self) -> int:
        """The number of coordinates."""
        return sum(self.rules[leaf].coordinates for leaf in self.free_leaves)

    @property
    def coordinates_by_path(self) -> dict[str, int]:
        """The number of coordinates of each free leaf, in the order of the vector."""
        slots = self.reference.slots
        return {slots[leaf].path: self.rules[leaf].coordinates for leaf in self.free_leaves}

    def is_tied(self, selector: str) -> bool:
        """Whether a selector names some entries, and all of them are tied."""
        reference = self.reference
        named = reference.floating(reference.skeleton(), selector, "fixed") if self.links else []
        for picked in named:
            untied = picked.mask()
            for link in self.links:
                if link.target.leaf == picked.leaf:
                    untied = untied & ~link.mask(reference.slots[picked.leaf])
            if untied.any():
                return False
        return any(math.prod(picked.shape) for picked in named)

    def under_sigmoid(self, entries: Entries) -> np.ndarray[Any, Any]:
        """Which of these free entries have a `Sigmoid`."""
        rules = self.rules[entries.leaf]
        return np.array([f is INTERVAL for f in rules.families])[rules.which[entries.positions]]

    @cached_property
    def has_sigmoid(self) -> bool:
        """Whether any entry has one."""
        return any(g.family is INTERVAL for rules in self.rules.values() for g in rules.given)

    def __getstate__(self) -> dict[str, Any]:
        # The rest is worked out again: a cached key may name objects that a copy does not share.
        names = "reference", "rules", "links", "passed_over"
        return {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Selection.__init__(self, state["reference"], state["rules"], state["links"])
        self.passed_over = state["passed_over"]

    def widened_for(self, leaves: Sequence[Any]) -> "Selection":
        """With float64 slots for float64 leaves, though it may have been built with x64 off."""
        pairs = zip(self.reference.slots, leaves, strict=False)
        narrow = {i: leaf for i, (slot, leaf) in enumerate(pairs) if slot.dtype == np.float32}
        wide = [i for i, leaf in narrow.items() if floating_dtype(leaf) == np.float64]
        return self._with_dtype(wide, np.dtype(np.float64))

    def narrowed(self) -> "Selection":
        """As it would be if it were built with x64 off."""
        slots = self.reference.slots
        wide = [i for i, x in enumerate(slots) if x.dtype == np.float64]
        return self._with_dtype(wide, np.dtype(np.float32))

    def _with_dtype(self, leaves: Sequence[int], dtype: np.dtype[Any]) -> "Selection":
        if not leaves:
            return self
        slots = list(self.reference.slots)
        for leaf in leaves:
            slots[leaf] = slots[leaf]._replace(dtype=dtype)
        other = Selection(self.reference._replace(slots=tuple(slots)), self.rules, self.links)
        other.passed_over = self.passed_over
        return other

    @cached_property
    def _blocks(self) -> list[Block]:
        blocks, coordinate, entry = [], 0, 0
        for leaf, positions in self.free:
            slot, rules = self.reference.slots[leaf], self.rules[leaf]
            which, size = rules.which[positions], positions.size
            # By first entry, so that the order in which constraints were given leaves no trace.
            for place in which[np.sort(np.unique(which, return_index=True)[1])]:
                family, at = rules.families[place], np.flatnonzero(which == place)
                limits = rounded_limits(rules.limits[:, positions[at]], slot)
                limits = with_innermost(limits, slot.dtype)
                eps = np.full(at.size, float(float_info(slot.dtype).eps))
                block = Block(family, coordinate + at, entry + at, limits, eps)
                if family.coordinates is not None:
                    size = math.prod(family.coordinates)
                    coordinates = coordinate + np.arange(size)
                    block = block._replace(coordinates=coordinates, shape=slot.shape)
                blocks.append(block)
            coordinate, entry = coordinate + size, entry + positions.size
        return joined_by_family(blocks)

    @cached_property
    def key(self) -> Hashable:
        """Equal for selections that do the same."""
        rules = tuple((leaf, r.key()) for leaf, r in self.rules.items() if r.says_anything)
        return self.reference, rules, value_key(self.links)

    @cached_property
    def entry_names(self) -> tuple[str, ...]:
        """The name of each free entry."""
        return tuple(name for entries in self.free for name in self.names_of(entries))

    @cached_property
    def coordinate_names(self) -> tuple[str, ...]:
        """The name of each coordinate."""
        names: list[str] = []
        for entries in self.free:
            rules, path = self.rules[entries.leaf], self.reference.slots[entries.leaf].path
            shape = rules.families[rules.which[entries.positions[0]]].coordinates
            if shape is None:
                names += self.names_of(entries)
            else:
                names += [entry_name(path, shape, i) for i in range(math.prod(shape))]
        return tuple(names)

    def names_of(self, entries: Entries) -> list[str]:
        """The name of each of these entries."""
        slot = self.reference.slots[entries.leaf]
        return [entry_name(slot.path, slot.shape, i) for i in entries.positions.ravel().tolist()]

    def leaves(self, model: Any) -> list[Any]:
        """The leaves of a model that this selection fits."""
        sources = (link.source.leaf for link in self.links if link.source is not None)
        return self.reference.leaves(model, (*self.varying, *sources))

    def dtype(self, leaves: Sequence[Any]) -> Any:
        """The widest dtype among the free leaves."""
        dtypes = {floating_dtype(leaves[e.leaf]) for e in self.free} or {floating_dtype(0.0)}
        return reduce(jnp.promote_types, dtypes)

    def gather(self, leaves: Sequence[Any]) -> Any:
        """The free entries as one vector: a NumPy one unless some are being traced."""
        dtype = self.dtype(leaves)
        traced = any(isinstance(leaves[e.leaf], jax.core.Tracer) for e in self.free)
        parts = [np.zeros(0, dtype)]
        for leaf, positions in self.free:
            value, path = leaves[leaf], self.reference.slots[leaf].path
            check_not_narrowed(value, path)
            array = on_device(value, path) if traced else plain_numpy(value)
            parts.append(take(array, positions).astype(dtype))
        return (jnp if traced else np).concatenate(parts)

    def scatter(self, entries: jax.Array, leaves: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The leaves with these free entries and ties applied, and the values of each link."""
        leaves, slots = list(leaves), self.reference.slots
        parts = jax.lax.split(entries, [e.positions.size for e in self.free]) if self.free else []
        for (leaf, positions), part in zip(self.free, parts, strict=True):
            leaves[leaf] = put(leaves[leaf], slots[leaf], positions, part)
        return self.with_ties(leaves)

    def with_ties(self, leaves: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The leaves with the ties applied, and the values of each link."""
        leaves, tied = list(leaves), []
        for link in self.links * self._passes:
            tied.append(follow(link, self.reference, leaves))
            leaves[link.target.leaf] = put_tied(leaves, self.reference.slots, link, tied[-1])
        return leaves, tied[len(tied) - len(self.links) :]

    @property
    def _passes(self) -> int:
        """Enough that no link ends on an old value: each opaque function may cost a pass."""
        opaque = {id(link.function) for link in self.links if link.is_opaque}
        return min(1 + len(opaque), len(self.links))

    def check_domain(self, entries: np.ndarray[Any, Any]) -> None:
        """Refuse the first free entry that lies outside its domain."""
        with jax.ensure_compile_time_eval(), jax.debug_nans(False):
            outside = np.flatnonzero(~np.asarray(self.chart.contains(entries)))
        if not outside.size:
            return
        start = 0
        for leaf, positions in self.free:
            if outside[0] < start + positions.size:
                values = entries[start : start + positions.size]
                at = outside[0] - start
                raise self.outside(leaf, positions[at], values[at], values)
            start += positions.size

    def outside(self, leaf: int, position: int, value: Any, values: Any) -> LeafwiseValueError:
        """The error for an entry outside its domain. `values` are those of its leaf, if whole."""
        slot, rules = self.reference.slots[leaf], self.rules[leaf]
        (family, *limits), constraint = rules.at(position), rules.describe(position)
        name = quoted(entry_name(slot.path, slot.shape, position))
        lower, upper = (f"{limit:.15g}" for limit in limits)
        if family.coordinates is not None:
            shown = " ".join(np.array2string(values.reshape(slot.shape), threshold=20).split())
            domain = getattr(family.constraint, "_domain", "") or _IN_RANGE
            return LeafwiseValueError(
                f"{quoted(slot.path)} starts at {shown}, outside the domain of {constraint}.\n"
                f"Make it {domain}."
            )
        if not np.isfinite(value):
            return LeafwiseValueError(f"{name} starts at {value}.\nStart it at a finite number.")
        found = f"{name} starts at {value}, outside the domain of {constraint}"
        if family is BOX:
            return LeafwiseValueError(
                f"{found} [{lower}, {upper}].\nStart it between the bounds, or widen them."
            )
        if lower == "-inf":
            return LeafwiseValueError(f"{found}.\nStart it at {_IN_RANGE}.")
        if upper == "inf":
            fix = f"Start it above {lower}, or use Bounds({lower}) if it may reach {lower}."
        else:
            fix = f"Start it strictly inside, or use Bounds({lower}, {upper}) to allow the edges."
        return LeafwiseValueError(f"{found} ({lower}, {upper}).\n{fix}")
