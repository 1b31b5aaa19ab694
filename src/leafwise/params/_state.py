"""A selection as a checkpoint holds it. docs/checkpoint-format.md specifies the state."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, NDArray

from leafwise.params._bijectors import Sigmoid
from leafwise.params._bounds import Bounds
from leafwise.params._compact import MAX_LISTED, Mask
from leafwise.params._ordering import in_order
from leafwise.params._records import CONSTRAINTS, check_is_data
from leafwise.params._reference import Picked, Reference, Slot, at_positions, whole
from leafwise.params._rules import BOX, INTERVAL, Given, Rules
from leafwise.params._selection import Selection
from leafwise.params._slices import as_slices, from_slices
from leafwise.params._ties import Link, linear_link
from leafwise.tree import Node, quoted, walk

VERSION = 1


def to_state(selection: Selection) -> dict[str, Any]:
    """All that a selection is, keyed by the model's paths so that a difference names its leaf."""
    return {"model": selection.reference.blank()} | rules_state(selection)


def rules_state(selection: Selection) -> dict[str, Any]:
    """The same without the model, for an object that holds one already."""
    check_is_data(selection)
    slots = selection.reference.slots
    ties: dict[str, list[dict[str, Any]]] = {}
    for link in sorted(selection.links, key=lambda link: link.first):
        ties.setdefault(slots[link.target.leaf].path, []).append(_tie_state(link, slots))
    return {
        "leaves": {s.path: _leaf_state(s, selection.rules.get(i)) for i, s in enumerate(slots)},
        "ties": ties,
    }


def _tie_state(link: Link, slots: tuple[Slot, ...]) -> dict[str, Any]:
    assert link.source is not None
    sets, follows = (
        "all" if isinstance(end, Picked) else _compact(end.positions)
        for end in (link.target, link.source)
    )
    return {
        "entries": sets,
        "source": slots[link.source.leaf].path,
        "source_entries": follows,
        "scale": _compact(link.scale),
        "offset": _compact(link.offset),
    }


def _compact(values: NDArray[Any]) -> Any:
    """One Python value for an array of equal ones."""
    return values.item(0) if (values == values.flat[0]).all() else values


def _leaf_state(slot: Slot, rules: Rules | None) -> dict[str, Any]:
    shape = list(slot.shape)
    if slot.dtype is None:
        return {"kind": slot.kind, "shape": shape}
    state = {"dtype": slot.dtype.name, "shape": shape, "free": False, "constraint": "none"}
    if rules is None or not slot.size:
        return state
    if all(array.size == 1 for array in (rules.mask, *(a for g in rules.given for a in g[1:]))):
        rules = Rules((), rules.mask.reshape(()), tuple(_as_scalar(g) for g in rules.given))
    elif sliced := _sliced(rules):
        return {"dtype": slot.dtype.name, "shape": shape} | sliced
    names = np.array(["none", *(type(f.constraint).__name__ for f in rules.families[1:])])
    state |= {"free": _compact(rules.free), "constraint": _compact(names[rules.which])}
    if np.isin(names[np.unique(rules.which)], (Bounds.__name__, Sigmoid.__name__)).any():
        state |= {"lower": _compact(rules.limits[0]), "upper": _compact(rules.limits[1])}
    return state


def _as_scalar(given: Given) -> Given:
    family, mask, lower, upper = given
    return Given(family, mask.reshape(()), lower.reshape(()), upper.reshape(()))


def _sliced(rules: Rules) -> dict[str, Any] | None:
    """The rules of a large leaf as slices; None if some are too irregular for that."""

    def marked(mask: Mask) -> Any:
        return mask.item() if mask.size == 1 else as_slices(mask, rules.shape)

    constraints = {}
    for family, mask, lower, upper in rules.given:
        limits = {"lower": _compact(lower), "upper": _compact(upper)}
        constraints[type(family.constraint).__name__] = {"entries": marked(mask)} | (
            limits if family in (BOX, INTERVAL) else {}
        )
    free = marked(rules.mask)
    marks = free, *(constraint["entries"] for constraint in constraints.values())
    if math.prod(rules.shape) <= MAX_LISTED or None in marks:
        return None
    return {"free_entries": free, "constraints": constraints}


def from_state(state: dict[str, Any]) -> Selection:
    """The selection whose state this is."""
    stored, nodes = state["leaves"], walk(state["model"]).leaves()
    if len(stored) != len(nodes):
        raise ValueError("its model has other leaves than it lists")
    slots = tuple(_slot(node, stored[node.path]) for node in nodes)
    reference = Reference(jax.tree.structure(state["model"]), slots)
    return rules_from_state(state, reference, {slot.path: i for i, slot in enumerate(slots)})


def rules_from_state(
    state: dict[str, Any], reference: Reference, by_path: dict[str, int]
) -> Selection:
    """The selection of a `rules_state`, given the leaf of a model that each stored path is."""
    slots = reference.slots
    rules = {
        by_path[path]: (_sliced_rules if "free_entries" in found else _rules)(
            slots, by_path[path], found
        )
        for path, found in state["leaves"].items()
        if "kind" not in found and _has_rules(found)
    }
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
    if "free_entries" in stored:
        return True
    return bool(np.any(stored["free"]) or np.any(stored["constraint"] != "none"))


def _sides(name: str) -> tuple[str, ...]:
    return ("lower", "upper") if CONSTRAINTS[name] in (Bounds, Sigmoid) else ()


def _picked(slots: tuple[Slot, ...], leaf: int, marks: Any) -> Picked:
    """The entries that slices mark, or a bool for each, or True for all."""
    shape = slots[leaf].shape
    if isinstance(marks, dict):
        return Picked(leaf, shape, ((from_slices(marks, shape),),))
    marks = np.asarray(marks, bool)
    if marks.ndim:
        return Picked(leaf, shape, ((marks.reshape(shape),),))
    return whole(slots, leaf) if marks else at_positions(slots, leaf, np.zeros(0, np.intp))


def _rules(slots: tuple[Slot, ...], leaf: int, stored: dict[str, Any]) -> Rules:
    slot, names = slots[leaf], np.asarray(stored["constraint"])
    rules = Rules.blank(slot).switched(_picked(slots, leaf, stored["free"]).mask(), free=True)
    for name in np.unique(names):
        if name != "none":
            picked = _picked(slots, leaf, names == name)
            limits = (_under(stored[side], picked) for side in _sides(name))
            rules = rules.constrained(slot, picked, CONSTRAINTS[name](*limits))
    return rules


def _under(limit: Any, picked: Picked) -> Any:
    return np.asarray(limit)[picked.positions] if np.ndim(limit) else limit


def _sliced_rules(slots: tuple[Slot, ...], leaf: int, stored: dict[str, Any]) -> Rules:
    slot, free = slots[leaf], _picked(slots, leaf, stored["free_entries"])
    rules = Rules.blank(slot).switched(free.mask(), free=True)
    for name, given in stored["constraints"].items():
        picked = _picked(slots, leaf, given["entries"])
        limits = [given[side] for side in _sides(name)]
        if picked.indices:
            index = picked.indices[0]
            limits = [np.broadcast_to(x, slot.shape)[index] if np.ndim(x) else x for x in limits]
        rules = rules.constrained(slot, picked, CONSTRAINTS[name](*limits))
    return rules


def _link(reference: Reference, target: int, source: int, tie: dict[str, Any]) -> Link:
    reference.check_floating(target, "tied")
    slots, is_whole = reference.slots, isinstance(tie["entries"], str)
    count = slots[target].size if is_whole else np.size(tie["entries"])

    def entries(leaf: int, listed: ArrayLike) -> Picked:
        if isinstance(listed, str) and listed == "all" and slots[leaf].size == count:
            return whole(slots, leaf)
        positions = np.full(count, listed, np.intp)
        if positions.min() < 0 or positions.max() >= slots[leaf].size:
            raise IndexError(f"a tie reaches outside {quoted(slots[leaf].path)}")
        return at_positions(slots, leaf, positions)

    if any(np.size(tie[name]) not in (1, count) for name in ("scale", "offset")):
        raise ValueError(f"a tie of {quoted(slots[target].path)} has too few or too many terms")
    ends = entries(target, tie["entries"]), entries(source, tie["source_entries"])
    return linear_link(slots, *ends, tie["scale"], tie["offset"])
