"""A tree without the data of its arrays: what an exported function takes or returns."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.checkpoint._aligning import same_class
from leafwise.checkpoint._dtypes import parse_dtype
from leafwise.checkpoint._encoding import encode
from leafwise.checkpoint._file import tensors_of
from leafwise.checkpoint._manifest import Manifest, dumps, loads
from leafwise.checkpoint._outline import (
    AUXILIARY,
    Array,
    Branch,
    Entry,
    PythonValue,
    arrays_in,
    entries,
    named_statics,
    outline,
    parts_of,
    static_path,
    summary,
)
from leafwise.checkpoint._raw import build_raw, decoded_or_text
from leafwise.checkpoint._units import factor_between
from leafwise.checkpoint._values import expect, same_code, was_code_of
from leafwise.errors import LeafwiseTypeError
from leafwise.tree import (
    PYTHON_NUMBERS,
    check_not_narrowed,
    check_not_released,
    is_array,
    join,
    key_step,
    packed_names,
    plain_numpy,
    quoted,
    walk,
)

_NO_CHECKSUM = "0" * 8

Shapes = Mapping[str, Sequence[int | str]]


class Schema:
    """The outline of a tree, some of whose arrays are *slots* for any data of their type.

    Attributes:
        name: What the paths in messages begin with.
        shapes: Of the slots that have a symbolic length, by path. A manifest has 1 in its place.
    """

    def __init__(
        self, name: str, root: Entry, manifest: str, slots: Sequence[str], shapes: Shapes
    ) -> None:
        self.name, self.shapes = name, shapes
        self._root, self._manifest, self._slot_paths = root, manifest, list(slots)
        arrays: dict[str, Any] = {p: e for p, e in entries(root) if isinstance(e, Array)}
        self._slots: dict[Array, int] = {arrays[path]: i for i, path in enumerate(slots)}
        for path, shape in shapes.items():
            arrays[path].shape = tuple(expect(length, int, str) for length in shape)

    @classmethod
    def of(cls, name: str, tree: Any, slots: Sequence[str]) -> Self:
        """From a tree, and the paths of its slots, which begin with `name`."""
        root = _outline(tree, name)
        below = {e.path: (path, e) for path, e in entries(root) if isinstance(e, Array)}
        shapes = {}
        for path in slots:
            if path not in below:
                raise LeafwiseTypeError(
                    f"{quoted(path)} is an array inside an object that an export cannot take "
                    "apart.\nPass or return the arrays themselves, without that object."
                )
            array = below[path][1]
            if not all(isinstance(length, int) for length in array.shape):
                shapes[below[path][0]] = [n if isinstance(n, int) else str(n) for n in array.shape]
                array.shape = tuple(n if isinstance(n, int) else 1 for n in array.shape)
            array.checksum, array.big_endian = _NO_CHECKSUM, False
            if not array.key:
                array.dtype = jax.dtypes.canonicalize_dtype(parse_dtype(array.dtype)).name
        tensors_of([array for _, array in below.values() if not array.checksum])
        manifest = dumps(Manifest(root, encode({}, "metadata")))
        return cls(name, root, manifest, [below[path][0] for path in slots], shapes)

    def to_data(self) -> dict[str, Any]:
        """Plain data, as docs/export-format.md specifies."""
        data = {"name": self.name, "manifest": self._manifest, "slots": self._slot_paths}
        return {**data, "shapes": self.shapes} if self.shapes else data

    @classmethod
    def from_data(cls, data: Any, file: Path) -> Self:
        """The inverse of `to_data`. Raises a built-in error for anything else."""
        root = loads(data["manifest"], file).tree
        return cls(data["name"], root, data["manifest"], data["slots"], data.get("shapes", {}))

    def __reduce__(self) -> tuple[Any, ...]:
        return self.from_data, (self.to_data(), Path(self.name))

    @property
    def slots(self) -> dict[str, str]:
        """What each slot holds, such as `float32[3]`, by its whole path."""
        paths = {entry: path for path, entry in entries(self._root, self.name)}
        return {paths[array]: summary(array) for array in self._slots}

    @property
    def slot_shapes(self) -> list[Sequence[int | str]]:
        """The shape of each slot, with text for a symbolic length."""
        return [array.visible_shape for array in self._slots]

    @property
    def fixed_arrays(self) -> list[str]:
        """The paths of the arrays that are not slots, of which only a checksum is known."""
        found = entries(self._root, self.name)
        return [path for path, e in found if isinstance(e, Array) and e not in self._slots]

    def fill(self, arrays: Sequence[Any]) -> Any:
        """The tree with these in its slots, and its objects as dicts of their fields."""
        return build_raw(self._root, lambda array: arrays[self._slots[array]], self.name)

    def read(self, tree: Any) -> tuple[list[Any], list[str]]:
        """What a tree has for each slot, and a line for each way in which it does not fit."""
        found: list[Any] = [None] * len(self._slots)
        problems = list(self._match(self._root, _outline(tree, self.name), self.name, found))
        return found, problems

    def _match(self, ours: Entry, given: Entry, path: str, found: list[Any]) -> Iterator[str]:
        if _is_wrapper(ours) or _is_wrapper(given):
            yield from self._match(_unwrapped(ours), _unwrapped(given), path, found)
        elif isinstance(ours, Branch):
            if isinstance(given, Branch) and _can_stand_for(given, ours):
                yield from self._match_fields(ours, given, path, found)
            else:
                yield _mismatch(path, ours, given)
        elif isinstance(ours, PythonValue):
            if not _same_value(ours, given, path):
                yield _mismatch(path, ours, given, "the static value ")
        elif isinstance(given, Branch) or factor_between(given.unit, ours.unit) != 1:
            yield _mismatch(path, ours, given)
        elif isinstance(given.value, jax.ShapeDtypeStruct):
            yield f"{quoted(path)} is a ShapeDtypeStruct, which has no data"
        elif ours in self._slots:
            found[self._slots[ours]] = value = _for_slot(ours, given, path)
            if value is None:
                yield _mismatch(path, ours, given)
        elif not _same_data(ours, given):
            yield f"{quoted(path)} is static, and has other values than at export"

    def _match_fields(
        self, ours: Branch, given: Branch, path: str, found: list[Any]
    ) -> Iterator[str]:
        wanted, present = parts_of(ours), parts_of(given)
        if given.name and AUXILIARY in ours.static and AUXILIARY in given.static:
            where = static_path(path, AUXILIARY)
            yield from self._match(ours.static[AUXILIARY], given.static[AUXILIARY], where, found)
        if not ours.name and ours.keys:  # raw, a key of the author's own class is its description
            for step, code in zip(ours.children, ours.keys, strict=True):
                if step not in present and key_step(decoded_or_text(code)) in present:
                    present[step] = present.pop(key_step(decoded_or_text(code)))
        for step, entry in wanted.items():
            if step in present:
                yield from self._match(entry, present[step], join(path, step), found)
            elif any(array in self._slots for array in arrays_in(entry)):
                yield f"{quoted(join(path, step))} is missing; it takes {summary(entry)}"
        for step in present:
            if step not in wanted:
                yield f"{quoted(join(path, step))} was not there at export"


def _outline(tree: Any, name: str) -> Entry:
    """Arrays count as a compiled call takes them: a masked one has NaN for what is masked."""
    root = walk(tree, path=name)
    values = [leaf.value for leaf in root.leaves()]
    is_plain = True
    for i, leaf in enumerate(root.leaves()):
        if isinstance(leaf.value, np.ndarray) and type(leaf.value) is not np.ndarray:
            check_not_narrowed(leaf.value, leaf.path)
            values[i], is_plain = plain_numpy(leaf.value), False
    return outline(tree if is_plain else root.rebuild(values), name)


def _is_wrapper(entry: Entry) -> bool:
    return isinstance(entry, Branch) and list(entry.children) == [""] and not named_statics(entry)


def _unwrapped(entry: Entry) -> Entry:
    return entry.children[""] if isinstance(entry, Branch) and _is_wrapper(entry) else entry


def _can_stand_for(given: Branch, ours: Branch) -> bool:
    """A built-in container can stand for any other, as the steps are compared next."""
    if given.name:
        return same_class(ours, given) and ours.version == given.version
    return (given.kind == "none") == (ours.kind == "none")


def _same_value(ours: PythonValue, given: Entry, path: str) -> bool:
    """Whether they are equal once raw, when a function is its description."""
    if isinstance(given, PythonValue) and packed_names(given.value):
        return was_code_of(ours.code, given.code)  # early exports lack the names
    one, other = (encode(build_raw(entry, path=path), path) for entry in (ours, given))
    return same_code(one, other)


def _same_data(ours: Array, given: Array | PythonValue) -> bool:
    if not isinstance(given, Array) or isinstance(given.value, jax.core.Tracer):
        return False
    tensors_of([given])
    return (given.dtype, given.shape, given.checksum) == (ours.dtype, ours.shape, ours.checksum)


def _for_slot(slot: Array, given: Array | PythonValue, path: str) -> Any:
    """The array to pass, or None if it would have to be reshaped or change its type."""
    value, dtype = given.value, parse_dtype(slot.dtype)
    if isinstance(value, PYTHON_NUMBERS) and isinstance(given, PythonValue):
        if slot.shape or jnp.result_type(value, dtype) != dtype:
            return None
        try:
            with np.errstate(over="raise"):
                return np.asarray(value, dtype)
        except (OverflowError, FloatingPointError):
            return None
    if not (isinstance(given, Array) and is_array(value)):
        return None
    check_not_released(value, path)
    if not isinstance(value, jax.Array):
        check_not_narrowed(value, path)
        value = np.array(plain_numpy(value))  # JAX may read it after the call has returned
    held = jax.dtypes.canonicalize_dtype(parse_dtype(given.dtype))
    fits = (held, given.key) == (dtype, slot.key) and _has_shape(given, slot.shape)
    return value if fits else None


def _has_shape(array: Array, shape: Sequence[int | str]) -> bool:
    """Whether the fixed lengths agree. The symbolic ones are checked across all arguments."""
    return len(array.shape) == len(shape) and all(
        isinstance(wanted, str) or length == wanted
        for length, wanted in zip(array.shape, shape, strict=True)
    )


def _mismatch(path: str, ours: Entry, given: Entry, what: str = "") -> str:
    sides = [summary(given), summary(ours)]
    if sides[0] == sides[1] and isinstance(ours, Branch) and isinstance(given, Branch):
        sides = [f"{summary(entry)} version {entry.version}" for entry in (given, ours)]
    return f"{quoted(path)} is {sides[0]}, but was exported as {what}{sides[1]}"
