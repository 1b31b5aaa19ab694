"""An outline as JSON text, and back. docs/checkpoint-format.md specifies the text."""

import importlib
import json
import math
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from leafwise.checkpoint._dtypes import is_number, parse_dtype
from leafwise.checkpoint._errors import damaged, named
from leafwise.checkpoint._outline import CONTAINERS, Array, Branch, Entry, PythonValue
from leafwise.checkpoint._units import check_spellings
from leafwise.checkpoint._values import expect, symbolic
from leafwise.errors import LeafwiseValueError
from leafwise.tree import MAX_DEPTH, join, key_step, quoted, stored_classes

FORMAT = 1
MAX_MANIFEST = 32_000_000
"""Bytes. With its escapes and the list of tensors, this stays within safetensors' own limit."""
MAX_PATH = 10_000
MAX_AXES = 32

SHARDS = re.compile(r"shards-[0-9a-f]{16}")
_NUMBER, _CRC32, _SUM64 = map(re.compile, ("[0-9]{1,9}", "[0-9a-f]{8}", "[0-9a-f]{16}"))
_ARRAYS = ("jax", "numpy", "numpy_scalar")
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError)
_SEAL = '{{"crc32":"{:08x}",'
_SEAL_LENGTH = len(_SEAL.format(0))


@dataclass(frozen=True)
class Manifest:
    """What a checkpoint holds.

    Attributes:
        metadata: The code of the user's dict.
        shards: The name of the Orbax folder beside the file, if there is one.
    """

    tree: Entry
    metadata: Any
    shards: str = ""


def dumps(manifest: Manifest) -> str:
    """The text of a manifest, which begins with the checksum of the rest."""
    body = {"format": FORMAT, "metadata": manifest.metadata, "tree": _dump(manifest.tree)}
    if manifest.shards:
        body["shards"] = manifest.shards
    rest = json.dumps(body, separators=(",", ":"), allow_nan=False)[1:]
    if _SEAL_LENGTH + len(rest) > MAX_MANIFEST:
        raise LeafwiseValueError(
            f"The structure, Python values and metadata of this tree take {len(rest):,} bytes, "
            f"and a checkpoint has room for {MAX_MANIFEST:,}.\n"
            "Hold long lists of numbers as arrays, and stack many small arrays into one."
        )
    # The reader holds the limits, and no checkpoint is written that it would refuse.
    reader = _ManifestReader()
    try:
        reader.manifest(json.loads("{" + rest))
    except _MALFORMED as error:
        raise LeafwiseValueError(
            f"{quoted(reader.path[:200])} exceeds a limit of the checkpoint format ({error}).\n"
            "Use less nesting, shorter names or fewer axes there."
        ) from error
    return _SEAL.format(zlib.crc32(rest.encode())) + rest


def _dump(entry: Entry) -> dict[str, Any]:
    node: dict[str, Any]
    optional: dict[str, Any]
    if isinstance(entry, Branch):
        node, children = {"type": entry.kind}, {}
        for step, child in entry.children.items():
            children[step] = _dump(child)
        optional = {
            "class": entry.name,
            "version": entry.version,
            "undeclared": entry.undeclared,
            "held_static": entry.held_static,
            "namesake": entry.has_namesake,
            "static": {name: value.code for name, value in entry.static.items()},
            "keys": entry.keys,
            "children": children,
        }
    else:
        optional = {"quantity": entry.quantity, "unit": entry.unit}
        if isinstance(entry, PythonValue):
            node = {"type": "value", "value": entry.code}
        else:
            node = {"type": entry.kind, "dtype": entry.dtype, "shape": entry.shape}
            node["sum64" if entry.orbax else "crc32"] = entry.checksum
            optional |= {"key": entry.key, "weak": entry.weak, "big_endian": entry.big_endian}
            optional["orbax"] = entry.orbax
    node.update(item for item in optional.items() if item[1])
    return node


def loads(text: str, file: Path) -> Manifest:
    """The manifest in `text`, checked through and through, so that later steps can trust it."""
    if len(text) > MAX_MANIFEST:
        raise damaged(file, f"its manifest is past the limit of {MAX_MANIFEST:,} bytes")
    rest = text[_SEAL_LENGTH:]
    if not text.isascii() or text[:_SEAL_LENGTH] != _SEAL.format(zlib.crc32(rest.encode())):
        raise damaged(file, "its manifest does not match its checksum")
    if "leafwise." in text:  # results and shapes are known only once their package has loaded
        importlib.import_module("leafwise.curves")
    reader = _ManifestReader()
    try:
        body = json.loads(text)
        version = _version(body["format"])
        if version == FORMAT:
            return reader.manifest(body)
    except RecursionError:
        raise damaged(file, "its manifest is nested too deeply") from None
    except _MALFORMED as error:
        found = f"{error} is missing or unknown" if isinstance(error, KeyError) else str(error)
        where = f" at {quoted(reader.path[:200])}" if reader.path else ""
        raise damaged(file, f"its manifest is malformed{where} ({found[:200]})") from error
    raise LeafwiseValueError(
        f"{named(file)} has checkpoint format {version}, and this leafwise reads formats up to "
        f"{FORMAT}.\nUpgrade it with: pip install --upgrade leafwise"
    )


def _version(number: Any) -> int:
    if expect(number, int) < 1:
        raise ValueError("versions start at 1")
    return int(number)


def _matching(pattern: re.Pattern[str], text: Any) -> str:
    if not pattern.fullmatch(expect(text, str)):
        raise ValueError(f"{text[:40]!r} is not a valid name or checksum")
    return str(text)


def _code(code: Any) -> Any:
    symbolic(code)
    return code


class _ManifestReader:
    """Turns JSON into entries, and knows where it is if that fails."""

    def __init__(self) -> None:
        self.path = ""
        self._has_shards = False
        self._array_paths: set[str] = set()

    def manifest(self, body: dict[str, Any]) -> Manifest:
        self._has_shards = "shards" in body
        shards = _matching(SHARDS, body["shards"]) if self._has_shards else ""
        self.path = "metadata"
        expect(symbolic(body["metadata"]), dict)
        return Manifest(self._entry(body["tree"], "", 0), body["metadata"], shards)

    def _entry(self, node: Any, path: str, depth: int) -> Entry:
        self.path = path
        if len(path) > MAX_PATH or depth > MAX_DEPTH:
            raise ValueError(f"the limits are {MAX_DEPTH} levels and {MAX_PATH:,} characters")
        kind = expect(expect(node, dict)["type"], str)
        if kind == "value" or kind in _ARRAYS:
            leaf = PythonValue(_code(node["value"])) if kind == "value" else self._array(node)
            if "unit" in node:
                leaf.unit = check_spellings(node["unit"])
                leaf.quantity = expect(node["quantity"], str)
            return leaf
        children = expect(node.get("children", {}), dict)
        branch = _branch(node, list(children))
        for step, child in children.items():
            branch.children[step] = self._entry(child, join(path, step), depth + 1)
        return branch

    def _array(self, node: dict[str, Any]) -> Array:
        shape = tuple(expect(length, int) for length in expect(node["shape"], list))
        array = Array(node["type"], expect(node["dtype"], str), shape, self.path)
        itemsize = parse_dtype(array.dtype).itemsize
        if len(shape) > MAX_AXES or min(shape, default=0) < 0:
            raise ValueError(f"a shape has at most {MAX_AXES} axes, and none is negative")
        if math.prod(filter(None, shape)) * itemsize >= 2**63:
            raise ValueError("its shape is too large")
        array.key = expect(node.get("key", ""), str)
        array.weak = expect(node.get("weak", False), bool)
        array.big_endian = expect(node.get("big_endian", False), bool)
        if "orbax" in node:
            array.orbax = _matching(_NUMBER, node["orbax"])
            array.checksum = _matching(_SUM64, node["sum64"])
        else:
            array.checksum = _matching(_CRC32, node["crc32"])
        if array.kind == "jax":
            sound = is_number(array.dtype) and not array.big_endian
            sound &= not array.key or (array.dtype == "uint32" and bool(shape) and not array.weak)
            sound &= not array.orbax or (self._has_shards and 0 not in shape)
        else:
            sound = not (array.key or array.weak or array.orbax)
            sound &= array.kind == "numpy" or not shape
        if not sound or self.path in self._array_paths:
            raise ValueError("its description contradicts itself")
        self._array_paths.add(self.path)
        return array


def _branch(node: dict[str, Any], steps: list[str]) -> Branch:
    kind = node["type"]
    static = expect(node.get("static", {}), dict)
    branch = Branch(kind, {}, {name: PythonValue(_code(code)) for name, code in static.items()})
    branch.keys = expect(node.get("keys", []), list)
    if kind in ("model", "foreign"):
        branch.name = expect(node["class"], str)
        sound = bool(branch.name)
    else:
        cls = CONTAINERS[kind]
        sound = list(static) == (["default_factory"] if kind == "default_dict" else [])
        if issubclass(cls, dict):
            sound &= len(set(map(symbolic, branch.keys))) == len(branch.keys) == len(steps)
        else:
            sound &= steps == [key_step(i) for i in range(0 if kind == "none" else len(steps))]
    if kind == "model":
        branch.version = _version(node["version"])
        branch.undeclared = [expect(n, str) for n in expect(node.get("undeclared", []), list)]
        sound &= steps == [key_step(expect(name, str)) for name in branch.keys]
        sound &= static.keys().isdisjoint(branch.keys)
        branch.held_static = [expect(n, str) for n in expect(node.get("held_static", []), list)]
        branch.has_namesake = expect(node.get("namesake", False), bool)
        branch.stored = next((s for s in stored_classes() if s.name == branch.name), None)
    if not sound:
        raise ValueError("its keys do not tell its children apart")
    return branch
