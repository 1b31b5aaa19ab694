"""What selects a plan, and how two calls differ in it."""

import collections
import dataclasses
import functools
import itertools
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from leafwise.plans._arguments import CallLabel
from leafwise.tree import (
    NUMPY_TYPES,
    PLAIN_TYPES,
    SETTING_NAMES,
    Difference,
    Node,
    aligned_bytes,
    check_not_narrowed,
    compare,
    device_name,
    fingerprint,
    is_array,
    node_data,
    plain_numpy,
    same_static,
)

Key = tuple[list[Any], CallLabel, Any, list[Any] | None]
"""Each leaf's type, the label, the tree structure, and each leaf's sharding (None under tracing).

A plain tuple, compared but never hashed. JAX interns the types, so they compare by identity.
"""

TYPE_OF = operator.attrgetter("aval")
SHARDING_OF = operator.attrgetter("sharding")

_WORTH_ALIGNING = 1 << 16
"""The bytes from which a second copy takes longer than aligning the first."""


class FlatCall(NamedTuple):
    """The leaves of a call as JAX takes them, and their key."""

    leaves: list[Any]
    key: Key
    on_device: bool


def flatten_call(traced: tuple[Any, ...], label: CallLabel) -> FlatCall:
    """Flatten a call. Raises, without a path, if a leaf cannot be used."""
    leaves, structure = jax.tree.flatten(traced)
    placing = jax.enable_x64.value, jax.default_device.value
    types, shardings, is_traced, on_device = [], [], False, True
    for i, leaf in enumerate(leaves):
        if isinstance(leaf, NUMPY_TYPES) and is_array(leaf):
            check_not_narrowed(leaf, "")
            if type(leaf) is not np.ndarray or not leaf.dtype.isnative:
                leaf = plain_numpy(leaf)
            leaves[i] = _own_copy(leaf)
            kind, sharding = _as_jax_sees(leaf.shape, leaf.dtype, *placing)
            on_device = False
        elif isinstance(leaf, jax.core.Tracer):
            kind, sharding, is_traced, on_device = TYPE_OF(leaf), None, True, False
        elif isinstance(leaf, jax.Array):
            kind, sharding = TYPE_OF(leaf), SHARDING_OF(leaf)
        else:
            raise TypeError(f"{type(leaf).__name__} is not an array")
        types.append(kind)
        shardings.append(sharding)
    key = types, label, structure, None if is_traced else shardings
    return FlatCall(leaves, key, on_device)


def _own_copy(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """JAX may read a NumPy array after the call has returned, when its owner may have reused it."""
    if array.nbytes < _WORTH_ALIGNING:
        return array.copy()
    copy = np.ndarray(array.shape, array.dtype, aligned_bytes(array.nbytes))
    np.copyto(copy, array)
    return copy


@functools.lru_cache(maxsize=256)
def _as_jax_sees(shape: tuple[int, ...], dtype: Any, x64: bool, default: Any) -> tuple[Any, Any]:
    """The type and sharding that a NumPy array takes on, under the settings now in force.

    `default` is a device, the name of a backend, or None.
    """
    device = default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]
    kind = jax.core.ShapedArray(shape, jax.dtypes.canonicalize_dtype(dtype))
    return kind, _sharding_on(device)


_sharding_on = functools.cache(jax.sharding.make_single_device_sharding)


def keys_match(left: Key, right: Key) -> bool:
    """Whether two calls share a plan. A tracer has no device, so it suits any."""
    return left[:3] == right[:3] if left[3] is None or right[3] is None else left == right


class DictKeys:
    """The types of a structure's dict keys. To JAX, `{2: x}` and `{2.0: x}` are one structure.

    Attributes:
        places: Which containers have keys that are not strings. Only they cost a call any time.
    """

    def __init__(self, structure: Any) -> None:
        self.places = [i for i, found in enumerate(_has_other_keys(structure)) if found]
        self._types = self._read(structure)

    def match(self, structure: Any) -> bool:
        """Whether a structure that JAX calls equal has keys of the same types too."""
        return not self.places or self._read(structure) == self._types

    def _read(self, structure: Any) -> list[Hashable]:
        data = node_data(structure)
        types: list[Hashable] = []
        for keys in map(data.__getitem__, self.places):
            kinds = tuple(map(type, keys))
            types.append(kinds if PLAIN_TYPES.issuperset(kinds) else fingerprint(keys))
        return types


def _has_other_keys(structure: Any) -> Iterator[bool]:
    """For each container, in the order of `node_data`."""
    if (node := structure.node_data()) is None:
        return
    for child in structure.children():
        yield from _has_other_keys(child)
    kind, data = node
    keys = data[1] if kind is collections.defaultdict else data
    is_dict = kind in (dict, collections.OrderedDict, collections.defaultdict)
    yield is_dict and any(type(key) is not str for key in keys)


@dataclasses.dataclass(slots=True, eq=False)
class _SkeletonNode(Node):
    """A node that keeps no data alive. A leaf's value is its position among the call's leaves."""

    original_kind: type = object
    static_values: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def kind(self) -> type:
        return self.original_kind

    def statics(self) -> dict[str, Any]:
        return self.static_values


def call_skeleton(roots: Sequence[Node], label: CallLabel) -> Node:
    """One tree of all of a call's arguments, static ones included, without their arrays."""
    positions = itertools.count()

    def copy(node: Node) -> Node:
        position = next(positions) if node.is_leaf else None
        children = {step: copy(child) for step, child in node.children.items()}
        return _SkeletonNode(
            position, node.path, children, node.layout, 0, None, node.kind, node.statics()
        )

    statics = dict(zip(label.static_paths, label.statics, strict=True))
    return _SkeletonNode(
        None, "", {root.path: copy(root) for root in roots}, (), 0, static_values=statics
    )


class Signature(NamedTuple):
    """All that is needed to say how one call differs from another."""

    key: Key
    settings: tuple[Any, ...]
    skeleton: Node


def differences(old: Signature, new: Signature) -> tuple[list[Difference], int]:
    """Why `new` cannot use the plan of `old`, and how far apart two such signatures are.

    One difference of structure can hide many leaves, so leaves without a partner count too.
    """
    unpaired = len(old.key[0]) + len(new.key[0])

    def leaves(left: Node, right: Node) -> Iterator[Difference]:
        nonlocal unpaired
        unpaired -= 2
        a, b = old.key[0][left.value], new.key[0][right.value]
        kinds = [k for k in ("shape", "dtype", "weak_type") if getattr(a, k) != getattr(b, k)]
        for kind in kinds:
            yield Difference(left.path, kind, getattr(a, kind), getattr(b, kind))
        here, there = old.key[3], new.key[3]
        if here and there and here[left.value] != there[right.value]:
            places = here[left.value], there[right.value]
            names = tuple(map(device_name, places))
            yield Difference(
                left.path, "device", *(names if len(set(names)) > 1 else map(str, places))
            )
        elif not kinds and a != b:
            yield Difference(left.path, "device", a, b)

    settings = zip(SETTING_NAMES, old.settings, new.settings, strict=True)
    found = [Difference(name, "setting", _named(a), _named(b)) for name, a, b in settings if a != b]
    before, after = (s.skeleton.statics() | s.skeleton.children for s in (old, new))
    for path in before | after:
        if path not in before or path not in after:
            sides = ("given" if path in side else "missing" for side in (before, after))
            found.append(Difference(path, "structure", *sides))
        elif path in old.skeleton.children:
            found += compare(before[path], after[path], leaves)
        elif not same_static(before[path], after[path]):
            found.append(Difference(path, "static", before[path], after[path]))
    # Another library's node may differ in data that it gives no name to.
    found = found or [Difference("", "structure", old.key[2], new.key[2])]
    return found, len(found) + unpaired


def _named(setting: Any) -> Any:
    """A setting as a `Difference` holds it. A device itself could not be pickled or copied."""
    return f"{setting.platform}:{setting.id}" if isinstance(setting, jax.Device) else setting
