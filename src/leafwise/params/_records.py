"""A selection as JSON-ready data. The format is specified in the manual, and only ever grows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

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
from leafwise.params._ordering import in_order
from leafwise.params._reference import Entries, Reference, Slot
from leafwise.params._rules import BOX, INTERVAL, Rules
from leafwise.params._selection import Selection
from leafwise.params._ties import Link
from leafwise.tree import nearest, quoted, walk

FORMAT = 1

CONSTRAINTS: dict[str, Any] = {
    cls.__name__: cls
    for cls in (Bounds, Exp, Identity, Ordered, PositiveDefinite, Sigmoid, Simplex, Softplus)
}


def to_record(selection: Selection) -> dict[str, Any]:
    """The selection as dicts, lists, strings and finite numbers."""
    check_is_data(selection)
    slots = selection.reference.slots
    leaves, ties = [], []
    for leaf, rules in selection.rules.items():
        slot, constraints = slots[leaf], []
        for family, at in rules.constrained():
            cls = type(family.constraint)
            constraints.append({"type": cls.__name__, "entries": _positions(at, slot)})
            if family in (BOX, INTERVAL):
                lower, upper = map(_numbers, rules.limits[:, at])
                constraints[-1] |= {"lower": lower, "upper": upper}
        if rules.key():
            free = _positions(np.flatnonzero(rules.free), slot)
            leaves.append(_describe(slot) | {"free": free, "constraints": constraints})
    for link in selection.links:
        assert link.source is not None
        target, source = (
            _describe(slots[leaf]) | {"entries": _positions(at, slots[leaf])}
            for leaf, at in (link.target, link.source)
        )
        scale, offset = _numbers(link.scale), _numbers(link.offset)
        ties.append({"target": target, "source": source, "scale": scale, "offset": offset})
    return {"format": FORMAT, "leaves": leaves, "ties": ties}


def check_is_data(selection: Selection) -> None:
    """Refuse a selection that holds code, which nothing stored could bring back."""
    slots = selection.reference.slots
    for leaf, rules in selection.rules.items():
        for family, _ in rules.constrained():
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


def _positions(at: Any, slot: Slot) -> Any:
    return "all" if np.array_equal(at, np.arange(slot.size)) else at.tolist()


def _numbers(values: Any) -> Any:
    listed = [float(value) if np.isfinite(value) else None for value in values]
    return listed[0] if len(set(listed)) == 1 else listed


def from_record(model: Any, data: Any) -> Selection:
    """The selection that a record describes, on `model`."""
    version = data.get("format") if isinstance(data, Mapping) else None
    if version != FORMAT:
        newer = type(version) is int and version > FORMAT
        raise LeafwiseValueError(
            f"This selection has format {version}, and this release reads {FORMAT}.\n"
            "Upgrade leafwise."
            if newer
            else "This is not a stored Parameterization.\nPass the dict that to_dict returned."
        )
    root = walk(model)
    reader = _Reader(Reference.of(root))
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


class _Reader:
    def __init__(self, reference: Reference) -> None:
        self.reference = reference
        self.by_path = {slot.path: leaf for leaf, slot in enumerate(reference.slots)}

    def entries(self, record: Any, listed: Any) -> Entries:
        path = record["path"]
        if path not in self.by_path:
            raise LeafwiseValueError(
                f"The stored selection names {quoted(str(path))}, which this model lacks.\n"
                + nearest(str(path), list(self.by_path))
            )
        slot = self.reference.slots[self.by_path[path]]
        for aspect, value in _describe(slot).items():
            if record[aspect] != value:
                raise LeafwiseValueError(
                    f"{quoted(path)} has {aspect} {value}, but the selection was stored for "
                    f"{aspect} {record[aspect]}.\nPass a model like the original one."
                )
        if listed == "all":
            return Entries(self.by_path[path], np.arange(slot.size))
        if not all(type(i) is int and 0 <= i < slot.size for i in listed):
            raise IndexError(f"bad positions in {quoted(path)}")
        return Entries(self.by_path[path], np.array(listed, np.intp))

    def rules(self, record: Any) -> tuple[int, Rules]:
        leaf, free = self.entries(record, record["free"])
        self.reference.check_floating(leaf, "free")
        slot = self.reference.slots[leaf]
        rules = Rules.blank(slot.size)
        rules.free[free] = True
        for stored in record["constraints"]:
            cls = CONSTRAINTS[stored["type"]]
            sides = (("lower", -np.inf), ("upper", np.inf)) if cls in (Bounds, Sigmoid) else ()
            limits = (np.array(stored[side], float) for side, _ in sides)
            filled = (np.where(np.isnan(x), s[1], x) for x, s in zip(limits, sides, strict=True))
            rules.constrain(slot, self.entries(record, stored["entries"]).positions, cls(*filled))
        return leaf, rules

    def link(self, record: Any) -> Link:
        target, source = (
            self.entries(record[e], record[e]["entries"]) for e in ("target", "source")
        )
        self.reference.check_floating(target.leaf, "tied")
        shape = target.positions.shape
        scale, offset = (np.full(shape, record[name], float) for name in ("scale", "offset"))
        if shape in [(0,)] or source.positions.shape != shape or np.isnan(scale + offset).any():
            raise ValueError(f"bad tie of {quoted(record['target']['path'])}")
        return Link(target, None, source, scale, offset)
