"""Hold a tree of many small arrays in one buffer per dtype."""

import itertools
import math
import weakref
from collections.abc import Hashable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Generic, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.errors import LeafwiseTypeError, LeafwiseValueError
from leafwise.tree._arrays import _as_array, is_numeric, kind_name
from leafwise.tree._statics import fingerprint, node_data
from leafwise.tree._walk import quoted, walk

T = TypeVar("T")

Slots = tuple[tuple[str, tuple[int, ...]], ...]
"""The dtype name and shape of each leaf, in leaf order."""


class _Packing:
    """Where each leaf lies. Equal packings are one object, so JAX compares them at no cost."""

    def __init__(self, structure: Any, slots: Slots) -> None:
        self.structure, self.slots = structure, slots
        self.sizes: dict[str, list[int]] = {}
        for dtype, shape in slots:
            self.sizes.setdefault(dtype, []).append(math.prod(shape))

    def __reduce__(self) -> tuple[Any, ...]:
        return _packing_of, (self.structure, self.slots)

    def __repr__(self) -> str:
        return f"<packing of {len(self.slots)} leaves at {id(self):#x}>"


_PACKINGS: weakref.WeakValueDictionary[Hashable, _Packing] = weakref.WeakValueDictionary()


def _packing_of(structure: Any, slots: Slots) -> _Packing:
    # Other libraries' structures call a static 2 and 2.0 equal; unpack must return the right one.
    kinds = map(fingerprint, node_data(structure))
    return _PACKINGS.setdefault((structure, slots, *kinds), _Packing(structure, slots))


def packed_names(value: object) -> tuple[tuple[str, str], ...] | None:
    """The path and unit of each leaf, if this is the static part of a `Packed`."""
    if not isinstance(value, _Packing):
        return None
    blanks = [np.broadcast_to(np.float32(0), shape) for _, shape in value.slots]
    leaves = walk(value.structure.unflatten(blanks)).leaves()
    return tuple((leaf.path, "" if leaf.unit is None else str(leaf.unit)) for leaf in leaves)


class Packed(Generic[T]):
    """A tree held in one flat buffer per dtype. Made by `pack`.

    It is a pytree whose leaves are the buffers, so `jax.tree.map` applies an elementwise update
    to every original leaf at once, and a gradient with respect to it is a `Packed` too.
    """

    __slots__ = ("_buffers", "_packing")

    def __init__(self, packing: _Packing, buffers: dict[str, Any], /) -> None:
        self._packing, self._buffers = packing, buffers

    @property
    def buffers(self) -> Mapping[str, jax.Array]:
        """The buffers by dtype name. Each holds its leaves in leaf order, then C order."""
        return MappingProxyType(self._buffers)

    def unpack(self) -> T:
        """The tree again. Traceable.

        Leading axes that `vmap` or `scan` added to the buffers lead every leaf.
        """
        pieces = {}
        for dtype, sizes in self._packing.sizes.items():
            buffer = self._buffers[dtype]
            if jnp.shape(buffer)[-1:] != (sum(sizes),):
                raise LeafwiseValueError(
                    f"The {dtype} buffer has shape {jnp.shape(buffer)}, but its leaves have "
                    f"{sum(sizes)} entries.\nKeep them along its last axis, or unpack first."
                )
            pieces[dtype] = iter(_split(buffer, sizes))
        flat = ((next(pieces[dtype]), shape) for dtype, shape in self._packing.slots)
        leaves = [piece.reshape(piece.shape[:-1] + shape) for piece, shape in flat]
        return cast(T, self._packing.structure.unflatten(leaves))

    def __repr__(self) -> str:
        sizes = (f"{dtype}[{sum(sizes)}]" for dtype, sizes in self._packing.sizes.items())
        return f"<Packed: {len(self._packing.slots)} leaves in {', '.join(sizes) or 'no buffer'}>"


def _split(buffer: jax.Array, sizes: list[int]) -> Sequence[jax.Array]:
    axis = buffer.ndim - 1
    if isinstance(buffer, jax.core.Tracer):
        return jax.lax.split(buffer, sizes, axis)  # one equation, and so is its transpose
    # Run eagerly, a split compiles a kernel for each piece; these compile one for each size.
    pieces = zip(itertools.accumulate([0, *sizes]), sizes, strict=False)
    return [jax.lax.dynamic_slice_in_dim(buffer, start, size, axis) for start, size in pieces]


jax.tree_util.register_pytree_with_keys(
    Packed,
    lambda packed: ([(jax.tree_util.GetAttrKey("buffers"), packed._buffers)], packed._packing),
    lambda packing, children: Packed(packing, *children),
    lambda packed: ((packed._buffers,), packed._packing),
)


def pack(tree: T) -> Packed[T]:
    """Copy a tree's leaves into one buffer per dtype. Traceable.

    A compiled call costs time for each leaf, so a loop whose state has many small leaves runs
    faster on the packed state. Leaves are converted as by `as_arrays`, and must all be numbers.
    """
    groups: dict[str, list[jax.Array]] = {}
    slots = []
    for leaf in walk(tree).leaves():
        if not is_numeric(leaf.value):
            raise LeafwiseTypeError(
                f"{quoted(leaf.path)} is a {kind_name(leaf.value)}, which cannot be packed.\n"
                "Leave it out of the tree, or make it static."
            )
        array = _as_array(leaf.value, leaf.path)
        groups.setdefault(str(array.dtype), []).append(array.ravel())
        slots.append((str(array.dtype), array.shape))
    # A lone leaf is copied too, so that donating the buffer never takes the original.
    buffers = {
        dtype: jnp.concatenate(group) if len(group) > 1 else group[0].copy()
        for dtype, group in groups.items()
    }
    return Packed(_packing_of(jax.tree.structure(tree), tuple(slots)), buffers)
