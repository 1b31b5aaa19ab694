"""A selection as JSON-ready data. The format is specified in the manual, and only ever grows."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leafwise.errors import LeafwiseError, LeafwiseTypeError, LeafwiseValueError
from leafwise.params._bijectors import (
    Exp,
    Identity,
    Ordered,
    PositiveDefinite,
    Sigmoid,
    Simplex,
    Softplus,
)
from leafwise.params._bounds import Bounds
from leafwise.params._compact import MAX_LISTED, Mask, count, flat
from leafwise.params._ordering import in_order
from leafwise.params._reference import Picked, Reference, Slot, at_positions, whole
from leafwise.params._rules import BOX, INTERVAL, Given, Rules
from leafwise.params._selection import Selection
from leafwise.params._slices import as_slices, from_slices
from leafwise.params._ties import Link, linear_link
from leafwise.tree import nearest, quoted, walk

FORMAT = 2
"""The latest. It adds compact forms to format 1, which is written wherever none is needed."""

CONSTRAINTS: dict[str, Any] = {
    cls.__name__: cls
    for cls in (Bounds, Exp, Identity, Ordered, PositiveDefinite, Sigmoid, Simplex, Softplus)
}


def to_record(selection: Selection) -> dict[str, Any]:
    """The selection as dicts, lists, strings and finite numbers."""
    check_is_data(selection)
    slots = selection.reference.slots
    leaves: list[dict[str, Any]] = []
    ties = []
    for leaf, rules in selection.rules.items():
        if rules.says_anything:
            slot = slots[leaf]
            constraints = [_constraint(given, slot) for given in rules.given]
            free = _marked(rules.mask, slot)
            leaves.append(_describe(slot) | {"free": free, "constraints": constraints})
    for link in selection.links:
        assert link.source is not None
        target, source = (
            _describe(slots[end.leaf])
            | {
                "entries": "all"
                if isinstance(end, Picked)
                else _listed(end.positions, slots[end.leaf])
            }
            for end in (link.target, link.source)
        )
        scale, offset = _numbers(link.scale), _numbers(link.offset)
        ties.append({"target": target, "source": source, "scale": scale, "offset": offset})
    parts = [record["free"] for record in leaves]
    parts += [part for record in leaves for c in record["constraints"] for part in c.values()]
    is_compact = any(isinstance(part, dict) for part in parts)
    return {"format": FORMAT if is_compact else 1, "leaves": leaves, "ties": ties}


def _constraint(given: Given, slot: Slot) -> dict[str, Any]:
    record = {"type": type(given.family.constraint).__name__, "entries": _marked(given.mask, slot)}
    if given.family in (BOX, INTERVAL):
        record |= {
            "lower": _limit(given.lower, given, slot),
            "upper": _limit(given.upper, given, slot),
        }
    return record


def _limit(limit: NDArray[np.float64], given: Given, slot: Slot) -> Any:
    if limit.size == 1:
        return _numbers(limit.ravel())
    if count(given.mask, slot.shape) > max(limit.size, MAX_LISTED):
        return {"shape": list(limit.shape), "values": _numbers(limit.ravel())}
    return _numbers(flat(limit, slot.shape)[flat(given.mask, slot.shape)])


def is_data(selection: Selection) -> bool:
    """Whether a selection holds no code."""
    try:
        check_is_data(selection)
    except LeafwiseTypeError:
        return False
    return True


def check_is_data(selection: Selection) -> None:
    """Refuse a selection that holds code, which nothing stored could bring back."""
    slots = selection.reference.slots
    for leaf, rules in selection.rules.items():
        for family in rules.families:
            if type(family.constraint) not in CONSTRAINTS.values():
                found = f"under {family.constraint!r}"
                raise _is_code(slots[leaf], found, "Use a built-in constraint")
    for link in selection.links:
        if link.source is None:
            raise _is_code(slots[link.target.leaf], "tied by a function", "Use a path or a Tie")


def _is_code(slot: Slot, found: str, fix: str) -> LeafwiseTypeError:
    return LeafwiseTypeError(
        f"{quoted(slot.path)} is {found}, which is code and cannot be stored as data.\n"
        f"{fix}, or leave this Parameterization out and build it again in code."
    )


def _describe(slot: Slot) -> dict[str, Any]:
    unit = None if slot.unit is None else str(slot.unit)
    return {"path": slot.path, "shape": list(slot.shape), "unit": unit}


def _marked(mask: Mask, slot: Slot) -> Any:
    if mask.size == 1:
        return "all" if mask.item() else []
    return as_slices(mask, slot.shape) or np.flatnonzero(flat(mask, slot.shape)).tolist()


def _listed(at: NDArray[np.intp], slot: Slot) -> str | list[int]:
    return "all" if np.array_equal(at, np.arange(slot.size)) else at.tolist()


def _numbers(values: NDArray[np.float64]) -> Any:
    listed = [float(value) if np.isfinite(value) else None for value in values]
    return listed[0] if len(set(listed)) == 1 else listed


def from_record(model: Any, data: Any) -> Selection:
    """The selection that a record describes, on `model`."""
    version = data.get("format") if isinstance(data, Mapping) else None
    if version not in range(1, FORMAT + 1):
        newer = type(version) is int and version > FORMAT
        raise LeafwiseValueError(
            f"This selection has format {version}, and this release reads up to {FORMAT}.\n"
            "Upgrade leafwise."
            if newer
            else "This is not a stored Parameterization.\nPass the dict that to_dict returned."
        )
    root = walk(model)
    reader = _RecordReader(Reference.of(root))
    try:
        rules = dict(map(reader.rules, data["leaves"]))
        links = [reader.link(tie) for tie in data["ties"]]
    except LeafwiseError:
        raise
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise LeafwiseValueError(
            f"This stored Parameterization is damaged ({error!r}).\n"
            "Pass the dict that to_dict returned, unchanged."
        ) from error
    return Selection(reader.reference, rules, in_order(links, reader.reference, []))


def _read_limit(stored: Any, picked: Picked, missing: float) -> NDArray[np.float64]:
    """A limit that broadcasts to the picked entries."""
    is_shaped = isinstance(stored, Mapping)
    limit = np.array(stored["values"] if is_shaped else stored, float)
    limit = np.where(np.isnan(limit), missing, limit)
    if not is_shaped:
        return limit.reshape(picked.shape) if limit.size > 1 else limit
    limit = limit.reshape(stored["shape"])
    return np.broadcast_to(limit, picked.leaf_shape)[picked.indices[0]] if picked.indices else limit


class _RecordReader:
    def __init__(self, reference: Reference) -> None:
        self.reference = reference
        self.by_path = {slot.path: leaf for leaf, slot in enumerate(reference.slots)}

    def entries(self, record: Any, listed: Any) -> Picked:
        path = record["path"]
        if path not in self.by_path:
            raise LeafwiseValueError(
                f"The stored selection names {quoted(str(path))}, which this model lacks.\n"
                + nearest(str(path), list(self.by_path))
            )
        leaf = self.by_path[path]
        slot = self.reference.slots[leaf]
        for aspect, value in _describe(slot).items():
            if record[aspect] != value:
                raise LeafwiseValueError(
                    f"{quoted(path)} has {aspect} {value}, but the selection was stored for "
                    f"{aspect} {record[aspect]}.\nPass a model like the original one."
                )
        if listed == "all":
            return whole(self.reference.slots, leaf)
        if isinstance(listed, Mapping):
            return Picked(leaf, slot.shape, ((from_slices(listed, slot.shape),),))
        if not all(type(i) is int and 0 <= i < slot.size for i in listed):
            raise IndexError(f"bad positions in {quoted(path)}")
        return at_positions(self.reference.slots, leaf, np.array(listed, np.intp))

    def rules(self, record: Any) -> tuple[int, Rules]:
        free = self.entries(record, record["free"])
        self.reference.check_floating(free.leaf, "free")
        slot = self.reference.slots[free.leaf]
        rules = Rules.blank(slot).switched(free.mask(), free=True)
        for stored in record["constraints"]:
            cls = CONSTRAINTS[stored["type"]]
            sides = (("lower", -np.inf), ("upper", np.inf)) if cls in (Bounds, Sigmoid) else ()
            picked = self.entries(record, stored["entries"])
            limits = (_read_limit(stored[side], picked, missing) for side, missing in sides)
            rules = rules.constrained(slot, picked, cls(*limits))
        return free.leaf, rules

    def link(self, record: Any) -> Link:
        target, source = (
            self.entries(record[e], record[e]["entries"]) for e in ("target", "source")
        )
        self.reference.check_floating(target.leaf, "tied")
        size = math.prod(target.shape)
        terms = [np.array(record[name], float) for name in ("scale", "offset")]
        are_sound = all(t.shape in ((), (1,), (size,)) and not np.isnan(t).any() for t in terms)
        if not (size and math.prod(source.shape) == size and are_sound):
            raise ValueError(f"bad tie of {quoted(record['target']['path'])}")
        return linear_link(self.reference.slots, target, source, *terms)
