"""Fill `like` with what a checkpoint holds at the same paths."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.checkpoint._aligning import Pair, align
from leafwise.checkpoint._building import assemble, value_of
from leafwise.checkpoint._dtypes import is_number, parse_dtype
from leafwise.checkpoint._encoding import is_function
from leafwise.checkpoint._names import LeafwiseMissingError, full_name
from leafwise.checkpoint._outline import (
    Array,
    Branch,
    Entry,
    Leaf,
    PythonValue,
    entries,
    is_setting,
)
from leafwise.checkpoint._positions import compare_packed, is_packed
from leafwise.checkpoint._units import convert, factor_between
from leafwise.checkpoint._values import same_code, symbolic, was_code_of
from leafwise.tree import PYTHON_NUMBERS, entry_name, join, key_step, printable, quoted


class StoredLeaf(NamedTuple):
    """The stored leaf for a leaf of `like`, and the factor between their units."""

    path: str
    stored: Array | PythonValue
    factor: float


class Matching:
    """A stored outline beside that of `like`.

    Attributes:
        sources: For each leaf of `like` that has one.
        differences: A line for each thing that does not match.
        unchecked: The paths of settings of which an earlier release stored nothing.
        doubts: Warnings of what was matched by position alone.
    """

    def __init__(self, stored: Entry, like: Entry, *, partial: bool) -> None:
        self._like = like
        self.sources: dict[Entry, StoredLeaf] = {}
        self.differences: list[str] = []
        self.unchecked: list[str] = []
        self.doubts: list[str] = []
        self._unmatched: list[str] = []
        _expose_unstored(stored, like)
        self._add(align(stored, like, any_class=partial, whole=_is_matched_whole))

    def _add(self, pairs: Iterable[Pair]) -> None:
        for pair in pairs:
            if pair.kind == "whole":
                (self._match_packed if is_packed(pair.right) else self._match_setting)(pair)
            elif pair.kind != "leaves" or not self._match(pair):
                self.differences.append(_describe(pair))
                self._unmatched.append(pair.path)

    @property
    def can_migrate(self) -> bool:
        """Whether a difference lies within a class that takes migrations."""
        found = entries(self._like)
        ours = (path for path, entry in found if isinstance(entry, Branch) and entry.info)
        prefixes = tuple(f"{path}." if path else "" for path in ours)
        return any(path.startswith(prefixes) for path in self._unmatched)

    def _match_packed(self, pair: Pair) -> None:
        path, _, stored, wanted = pair
        assert isinstance(wanted, Branch)
        if not (isinstance(stored, Branch) and is_packed(stored)):
            self._add([pair._replace(kind="structure")])
            return
        difference, doubt = compare_packed(stored, wanted, path)
        if difference:
            self.differences.append(difference)
            return
        self.doubts += filter(None, [doubt])
        self._add(inner for inner in align(stored, wanted, path) if inner.kind != "static")

    def _match_setting(self, pair: Pair) -> None:
        path, _, stored, wanted = pair
        assert stored is not None
        assert isinstance(wanted, Branch)
        assert wanted.stored is not None
        if isinstance(stored, Branch) and stored.name == full_name(wanted.stored.cls):
            self.unchecked.append(path)
        elif wanted.refusal:
            self.differences.append(
                f"{quoted(path)} is not the one saved: in like, {wanted.refusal}"
            )
        else:
            self.differences += filter(None, map(_difference, align(stored, wanted, path)))

    def _match(self, pair: Pair) -> bool:
        path, _, stored, wanted = pair
        assert isinstance(stored, Leaf)
        assert isinstance(wanted, Leaf)
        if isinstance(stored, PythonValue) and isinstance(wanted, PythonValue):
            if stored.unit == wanted.unit and same_code(stored.code, wanted.code):
                return True
            if is_function(wanted.value) or not _is_decodable(stored):
                return stored.unit == wanted.unit and was_code_of(stored.code, wanted.code)
        if not _is_compatible(stored, wanted):
            return False
        factor = factor_between(stored.unit, wanted.unit)
        if factor is None or (factor != 1 and not _is_scalable(stored)):
            return False
        self.sources[wanted] = StoredLeaf(path, stored, factor)
        return True

    def without_values(self) -> list[str]:
        """The paths where the checkpoint gives nothing and `like` has only a shape."""
        return [
            path
            for path, entry in entries(self._like)
            if isinstance(entry, Array)
            and isinstance(entry.value, jax.ShapeDtypeStruct)
            and entry not in self.sources
        ]

    def fill(self, entry: Entry, path: str = "") -> Any:
        """A part of `like`, rebuilt around the stored leaves. Their arrays must be loaded."""
        if isinstance(entry, Branch):
            assert entry.make is not None
            parts = [self.fill(child, join(path, step)) for step, child in entry.children.items()]
            return assemble(entry, entry.make, parts, path)
        if entry in self.sources:
            path, stored, factor = self.sources[entry]
            parts = [value_of(stored) if factor == 1 else convert(value_of(stored), factor, path)]
        else:
            parts = [entry.value]
        return parts[0] if entry.make is None else entry.make(parts)


def _is_matched_whole(entry: Entry) -> bool:
    return is_setting(entry) or is_packed(entry)


def _expose_unstored(stored: Entry, like: Entry) -> None:
    """Where an earlier release only named a static setting, make it a child, as `like` has it."""
    if not (isinstance(stored, Branch) and isinstance(like, Branch)):
        return
    for name in stored.static.keys() & like.held_static:
        match stored.static[name].code:
            case {"object": [cls, _]}:
                del stored.static[name]
                stored.children[key_step(name)] = Branch("foreign", {}, name=cls)
    for step in stored.children.keys() & like.children.keys():
        _expose_unstored(stored.children[step], like.children[step])


def _difference(pair: Pair) -> str | None:
    """How two parts of a setting differ, if they do in any value. Their arrays must be loaded."""
    path, kind, left, right = pair
    if kind != "leaves" or type(left) is not type(right):
        return _describe(pair)
    assert isinstance(left, Leaf)
    assert isinstance(right, Leaf)
    if left.unit != right.unit:
        return _describe(pair)
    if isinstance(left, PythonValue) and isinstance(right, PythonValue):
        return None if same_code(left.code, right.code) else _describe(pair)
    if left.value.shape != right.value.shape:
        return _describe(pair)
    one, other = np.ravel(left.value), np.ravel(right.value)
    for at in np.flatnonzero((one != other) & ((one == one) | (other == other)))[:1]:
        name = quoted(entry_name(path, left.value.shape, at))
        return f"{name} is {one.item(at)!r} in the checkpoint, but {other.item(at)!r} in like"
    return None


def _is_decodable(value: PythonValue) -> bool:
    try:
        value_of(value)
    except LeafwiseMissingError:
        return False
    return True


def _is_one_number(leaf: Array | PythonValue) -> bool:
    if isinstance(leaf, PythonValue):
        return type(symbolic(leaf.code)) in PYTHON_NUMBERS
    return not leaf.shape and is_number(leaf.dtype)


def _is_compatible(stored: Array | PythonValue, wanted: Array | PythonValue) -> bool:
    if isinstance(stored, Array) and isinstance(wanted, Array):
        # The width of text is a matter of its value.
        text = stored.dtype[:2] == wanted.dtype[:2] and stored.dtype[:2] in ("<U", "|S")
        same_type = text or stored.visible_dtype == wanted.visible_dtype
        return same_type and stored.shape == wanted.shape
    # A Python number has no dtype, and a fit or an optimiser step turns it into an array.
    if _is_one_number(stored) or _is_one_number(wanted):
        return _is_one_number(stored) and _is_one_number(wanted)
    return isinstance(stored, PythonValue) and isinstance(wanted, PythonValue)


def _is_scalable(leaf: Array | PythonValue) -> bool:
    if isinstance(leaf, PythonValue):
        return type(value_of(leaf)) in (float, complex)
    return bool(jnp.issubdtype(parse_dtype(leaf.dtype), jnp.inexact))


def _describe(pair: Pair) -> str:
    stored, wanted = (side if len(side) <= 200 else f"{side[:200]}..." for side in pair.sides())
    what = "static " if pair.kind == "static" else ""
    if pair.left is None:
        found = f"{what}{wanted} in like, but not in the checkpoint"
    elif pair.right is None:
        found = f"{what}{stored} in the checkpoint, but not in like"
    else:
        found = f"{what}{stored} in the checkpoint, but {wanted} in like"
    return f"{quoted(pair.path)} is {printable(found)}"
