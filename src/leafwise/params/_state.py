"""A selection as a checkpoint holds it. docs/checkpoint-format.md specifies the state."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, NDArray

from leafwise.params._bijectors import Sigmoid
from leafwise.params._bounds import Bounds
from leafwise.params._ordering import in_order
from leafwise.params._records import CONSTRAINTS, check_is_data
from leafwise.params._reference import Entries, Reference, Slot
from leafwise.params._rules import Rules
from leafwise.params._selection import Selection
from leafwise.params._ties import Link
from leafwise.tree import Node, quoted, walk

VERSION = 1


def to_state(selection: Selection) -> dict[str, Any]:
    """All that a selection is, keyed by the model's paths so that a difference names its leaf."""
    check_is_data(selection)
    slots = selection.reference.slots
    ties: dict[str, list[dict[str, Any]]] = {}
    for link in sorted(selection.links, key=lambda link: link.target.positions[0]):
        assert link.source is not None
        ties.setdefault(slots[link.target.leaf].path, []).append(
            {
                "entries": _compact(link.target.positions),
                "source": slots[link.source.leaf].path,
                "source_entries": _compact(link.source.positions),
                "scale": _compact(link.scale),
                "offset": _compact(link.offset),
            }
        )
    return {
        "model": selection.reference.blank(),
        "leaves": {s.path: _leaf_state(s, selection.rules.get(i)) for i, s in enumerate(slots)},
        "ties": ties,
    }


def _compact(values: NDArray[Any]) -> Any:
    """One Python value for an array of equal ones."""
    return values.item(0) if (values == values[0]).all() else values


def _leaf_state(slot: Slot, rules: Rules | None) -> dict[str, Any]:
    shape = list(slot.shape)
    if slot.dtype is None:
        return {"kind": slot.kind, "shape": shape}
    state = {"dtype": slot.dtype.name, "shape": shape, "free": False, "constraint": "none"}
    if rules is None or not slot.size:
        return state
    names = np.array(["none", *(type(f.constraint).__name__ for f in rules.families[1:])])
    state |= {"free": _compact(rules.free), "constraint": _compact(names[rules.which])}
    if np.isin(names[np.unique(rules.which)], (Bounds.__name__, Sigmoid.__name__)).any():
        state |= {"lower": _compact(rules.limits[0]), "upper": _compact(rules.limits[1])}
    return state


def from_state(state: dict[str, Any]) -> Selection:
    """The selection whose state this is."""
    stored, nodes = state["leaves"], walk(state["model"]).leaves()
    if len(stored) != len(nodes):
        raise ValueError("its model has other leaves than it lists")
    slots = tuple(_slot(node, stored[node.path]) for node in nodes)
    reference = Reference(jax.tree.structure(state["model"]), slots)
    rules = {
        leaf: _rules(slot, found)
        for leaf, slot in enumerate(slots)
        if slot.dtype is not None and _has_rules(found := stored[slot.path])
    }
    by_path = {slot.path: leaf for leaf, slot in enumerate(slots)}
    links = [
        _link(reference, by_path[path], by_path[tie["source"]], tie)
        for path, ties in state["ties"].items()
        for tie in ties
    ]
    return Selection(reference, rules, in_order(links, reference, []))


def _slot(node: Node, stored: dict[str, Any]) -> Slot:
    shape = tuple(map(int, stored["shape"]))
    if "kind" in stored:
        return Slot(node.path, shape, None, node.unit, str(stored["kind"]))
    dtype = jnp.dtype(stored["dtype"])
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"{quoted(node.path)} is not floating")
    return Slot(node.path, shape, dtype, node.unit, "")


def _has_rules(stored: dict[str, Any]) -> bool:
    return bool(np.any(stored["free"]) or np.any(stored["constraint"] != "none"))


def _rules(slot: Slot, stored: dict[str, Any]) -> Rules:
    rules = Rules.blank(slot.size)
    rules.free[:] = stored["free"]
    names = np.broadcast_to(stored["constraint"], slot.size)
    for name in np.unique(stored["constraint"]):
        if name != "none":
            cls, at = CONSTRAINTS[name], np.flatnonzero(names == name)
            sides = ("lower", "upper") if cls in (Bounds, Sigmoid) else ()
            limits = (np.broadcast_to(stored[side], slot.size)[at] for side in sides)
            rules.constrain(slot, at, cls(*limits))
    return rules


def _link(reference: Reference, target: int, source: int, tie: dict[str, Any]) -> Link:
    reference.check_floating(target, "tied")
    count = np.size(tie["entries"])

    def entries(leaf: int, listed: ArrayLike) -> Entries:
        positions = np.full(count, listed, np.intp)
        if positions.min() < 0 or positions.max() >= reference.slots[leaf].size:
            raise IndexError(f"a tie reaches outside {quoted(reference.slots[leaf].path)}")
        return Entries(leaf, positions)

    scale, offset = (np.full(count, tie[name], float) for name in ("scale", "offset"))
    ends = entries(target, tie["entries"]), entries(source, tie["source_entries"])
    return Link(ends[0], None, ends[1], scale, offset)
