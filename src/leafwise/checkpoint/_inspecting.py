"""List, compare and verify checkpoints without the classes that wrote them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from leafwise.checkpoint._aligning import Pair, align
from leafwise.checkpoint._dtypes import Host, is_number
from leafwise.checkpoint._outline import (
    Array,
    Branch,
    PythonValue,
    arrays_in,
    entries,
    static_path,
    summary,
)
from leafwise.checkpoint._reading import Checkpoint, batches
from leafwise.checkpoint._values import same_code, show, symbolic
from leafwise.tree import Tolerance, key_step

_BLOCK = 1 << 20
"""Entries compared at once, so that the temporary arrays stay small."""


class Change(NamedTuple):
    """One difference between two checkpoints, in words."""

    path: str
    kind: str
    left: str
    right: str
    note: str = ""


def contents(checkpoint: Checkpoint) -> Iterator[dict[str, Any]]:
    """A JSON-ready record of each object, static value, leaf and empty container."""
    for path, entry in entries(checkpoint.manifest.tree):
        if not isinstance(entry, Branch):
            yield {"path": path, **_leaf_record(entry)}
            continue
        if entry.name:
            version = {"version": entry.version} if entry.version else {}
            yield {"path": path, "kind": "object", "class": entry.name, **version}
        elif not entry.children:
            yield {"path": path, "kind": "empty", "value": summary(entry)}
        for name, value in entry.static.items():
            yield {"path": static_path(path, name), "kind": "static", "value": show(value.code)}


def _leaf_record(leaf: Array | PythonValue) -> dict[str, Any]:
    unit = {} if leaf.unit is None else {"unit": leaf.unit[0]}
    if isinstance(leaf, PythonValue):
        return {"kind": "python", "value": show(leaf.code), **unit}
    form = {"dtype": leaf.visible_dtype, "shape": list(leaf.visible_shape), "bytes": leaf.nbytes}
    return {"kind": leaf.kind, **form, **unit}


def metadata_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """The codes of the metadata's values, by key."""
    items = checkpoint.manifest.metadata["dict"]
    return {key if isinstance(key, str) else show(key): code for key, code in items}


def as_json(code: Any) -> Any:
    """A value as ordinary JSON, or else as the text that Python would print for it."""
    match code:
        case {"list": items} | {"tuple": items}:
            return [as_json(item) for item in items]
        case {"dict": items} if all(isinstance(key, str) for key, _ in items):
            return {key: as_json(item) for key, item in items}
        case {"scalar": [dtype, _]} if is_number(dtype) and not dtype.startswith("complex"):
            number = symbolic(code).item()
            return number if np.isfinite(number) else repr(number)
        case dict():
            return show(code)
    return code


def damaged_arrays(checkpoint: Checkpoint) -> list[Array]:
    """The arrays that fail their checksums."""
    sized = ((array, array.nbytes) for array in arrays_in(checkpoint.manifest.tree))
    return [
        array
        for batch in batches(sized)
        for array in checkpoint.read_unchecked(dict.fromkeys(batch))[1]
    ]


def changes(left: Checkpoint, right: Checkpoint, tolerance: Tolerance) -> Iterator[Change]:
    """Every difference, in tree order and then in the metadata. Leaves compare as in `diff`."""
    pairs = align(left.manifest.tree, right.manifest.tree)
    sized = ((p, p.left.nbytes if isinstance(p.left, Array) else 0) for p in pairs)
    for batch in batches(sized):
        kinds = [_kind(pair, tolerance) for pair in batch]
        alike = [pair for pair, kind in zip(batch, kinds, strict=True) if kind == "data"]
        first = left.read({p.left: None for p in alike if isinstance(p.left, Array)})
        second = right.read({p.right: None for p in alike if isinstance(p.right, Array)})
        for pair, kind in zip(batch, kinds, strict=True):
            if kind == "data":
                assert isinstance(pair.left, Array)
                assert isinstance(pair.right, Array)
                data = first.pop(pair.left), second.pop(pair.right)
                yield from _data_change(pair, *data, tolerance)
            elif kind:
                yield Change(pair.path, kind, *pair.sides())
    one, other = metadata_of(left), metadata_of(right)
    for key in one | other:
        if key not in one or key not in other or not same_code(one[key], other[key]):
            was, now = (show(side[key]) if key in side else "missing" for side in (one, other))
            yield Change(f"metadata{key_step(key)}", "metadata", was, now)


def _kind(pair: Pair, tolerance: Tolerance) -> str:
    """How a pair differs; `"data"` if only the arrays' contents can tell, `""` if not at all."""
    _, kind, left, right = pair
    if isinstance(left, Branch | None) or isinstance(right, Branch | None) or kind != "leaves":
        return kind
    if left.unit != right.unit:
        return "unit"
    if isinstance(left, PythonValue) and isinstance(right, PythonValue):
        return "" if _same_value(left, right, tolerance) else "value"
    if isinstance(left, PythonValue) or isinstance(right, PythonValue):
        return "type"
    if left.visible_shape != right.visible_shape:
        return "shape"
    return (
        "data"
        if (left.visible_dtype, left.shape) == (right.visible_dtype, right.shape)
        else "dtype"
    )


def _same_value(left: PythonValue, right: PythonValue, tolerance: Tolerance) -> bool:
    a, b = symbolic(left.code), symbolic(right.code)
    if any(tolerance) and type(a) is type(b) and type(a) in (float, complex):
        return bool(tolerance.agree(np.asarray(a), np.asarray(b)))
    return same_code(left.code, right.code)


def _data_change(pair: Pair, left: Host, right: Host, tolerance: Tolerance) -> Iterator[Change]:
    count, largest = 0, 0.0
    one, other = left.reshape(-1), right.reshape(-1)
    for start in range(0, one.size, _BLOCK):
        a, b = one[start : start + _BLOCK], other[start : start + _BLOCK]
        with np.errstate(all="ignore"):
            differs = ~tolerance.agree(a, b)
            count += int(differs.sum())
            if differs.any() and left.dtype.kind not in "USMm":
                gaps = np.abs(a[differs].astype(complex) - b[differs].astype(complex))
                largest = float(np.maximum(largest, gaps.max()))
    if count and left.ndim == 0:
        yield Change(pair.path, "value", str(left), str(right))
    elif count:
        by = f", by up to {largest:.3g}" if largest else ""
        yield Change(pair.path, "value", *pair.sides(), f"{count:,} of {one.size:,} differ{by}")
