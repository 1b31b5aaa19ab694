"""Divide a selection into the entries that all rows of a batch share, and each row's own."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from leafwise.errors import LeafwiseTypeError, LeafwiseValueError
from leafwise.params._compact import everywhere, mask_at
from leafwise.params._ordering import traced_reads
from leafwise.params._reference import Reference, Slot
from leafwise.params._rules import Rules
from leafwise.params._selection import Selection
from leafwise.params._ties import Link
from leafwise.tree import quoted


class Division(NamedTuple):
    """Two selections. Each holds the other's free entries fixed.

    Attributes:
        common: The shared entries, and the ties that follow nothing else.
        own: The other entries, and the other ties.
        is_shared: Which of the whole selection's free and then tied entries are common.
    """

    common: Selection
    own: Selection
    is_shared: NDArray[np.bool_]


def divide(
    selection: Selection, selectors: Sequence[str], leaves: list[Any], mapped: Collection[int]
) -> Division:
    """`mapped` holds the leaves that have a value for each row."""
    slots = selection.reference.slots
    chosen = _chosen(selection, selectors)
    common, own = dict(selection.rules), dict(selection.rules)
    varies = {leaf: np.ones(slots[leaf].size, bool) for leaf in mapped}
    flags = []
    for leaf, positions in selection.free:
        slot = slots[leaf]
        rules = selection.rules[leaf]
        is_shared = np.isin(positions, chosen.get(leaf, ()))
        if is_shared.any() and leaf in mapped:
            raise LeafwiseValueError(
                f"{quoted(slot.path)} is shared, but in_axes gives it a start for each row.\n"
                "Give it one start and the axis None, or leave it out of shared."
            )
        if rules.whole_leaf and is_shared.any() and not is_shared.all():
            raise LeafwiseValueError(
                f"{quoted(slot.path)} has a constraint on the whole array, such as Simplex(), so "
                "it cannot be partly shared.\nShare all of it, or none."
            )
        common[leaf] = rules.switched(mask_at(slot.shape, positions[~is_shared]), free=False)
        own[leaf] = rules.switched(mask_at(slot.shape, positions[is_shared]), free=False)
        varies.setdefault(leaf, np.zeros(slot.size, bool))[positions[~is_shared]] = True
        flags.append(is_shared)
    links, own_links = list[Link](), list[Link]()
    for link in selection.links:
        leaf, targets = link.target.leaf, link.target.positions.ravel()
        reads = [link.source] if link.source else traced_reads(link, selection.reference, leaves)
        is_own = reads is None or leaf in mapped
        is_own = is_own or any(
            x.leaf in varies and varies[x.leaf][x.positions].any() for x in reads or ()
        )
        if is_own:
            varies.setdefault(leaf, np.zeros(slots[leaf].size, bool))[targets] = True
        (own_links if is_own else links).append(link)
        flags.append(np.full(targets.size, not is_own))
    parts = (
        Selection(selection.reference, common, links),
        Selection(selection.reference, own, own_links),
    )
    return Division(*parts, np.concatenate(flags))


def with_extra_leaf(selection: Selection, size: int, dtype: Any) -> Selection:
    """That of a pair: the model, and then a vector whose entries are all free."""
    structure, slots = selection.reference
    pair = jax.tree_util.treedef_tuple([structure, jax.tree.structure(0)])
    reference = Reference(pair, (*slots, Slot("(slots)", (size,), dtype, None, "")))
    rules = selection.rules | {len(slots): Rules((size,), everywhere((size,)))}
    return Selection(reference, rules, selection.links)


def _chosen(selection: Selection, selectors: Sequence[str]) -> dict[int, NDArray[np.intp]]:
    reference, free = selection.reference, dict(selection.free)
    chosen: dict[int, NDArray[np.intp]] = {}
    for selector in selectors:
        if not isinstance(selector, str):
            raise LeafwiseTypeError(
                f"shared holds {selector!r}.\nGive a selector, such as 'rate', or a list of them."
            )
        found = reference.floating(reference.skeleton(), selector, "shared")
        if not any(np.isin(x.positions, free.get(x.leaf, ())).any() for x in found):
            raise LeafwiseValueError(
                f"{selector!r} is in shared, but names no free entry.\nFree it in params, or leave "
                "it out of shared: a value that is fixed, or tied to a shared one, is the same in "
                "every row already."
            )
        for x in found:
            chosen[x.leaf] = np.append(chosen.get(x.leaf, np.zeros(0, np.intp)), x.positions)
    return chosen
