"""A value for each entry of a leaf, held once along every axis where it does not vary.

A compact array has as many axes as its leaf and broadcasts to it. So a mark on a whole leaf is one
bool, and on some rows is a bool for each row. Equal contents have one compact form.
"""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Shape = tuple[int, ...]
Mask = NDArray[np.bool_]

MAX_LISTED = 256
"""Up to this many entries are simply listed: a list then takes about a kB, stored or in memory."""


def compact(values: ArrayLike, shape: Shape) -> NDArray[Any]:
    """The compact form of values that broadcast to `shape`."""
    array = np.array(values, copy=None, ndmin=len(shape))
    for axis, length in enumerate(array.shape):
        if length > 1 and (array == (first := array.take([0], axis))).all():
            array = first
    return array


def everywhere(shape: Shape, marked: bool = True) -> Mask:
    """The mask of all entries, or of none. An empty leaf has none to mark."""
    return np.full((1,) * len(shape), marked and 0 not in shape)


def mask_at(shape: Shape, positions: NDArray[np.intp]) -> Mask:
    """The mask of these C-order positions."""
    if not positions.size:
        return everywhere(shape, False)
    mask = np.zeros(math.prod(shape), bool)
    mask[positions] = True
    return compact(mask.reshape(shape), shape)


def flat(array: NDArray[Any], shape: Shape) -> NDArray[Any]:
    """A value for each entry, in C order."""
    return array.ravel() if array.shape == shape else np.broadcast_to(array, shape).ravel()


def count(mask: Mask, shape: Shape) -> int:
    """How many entries a mask marks."""
    return int(np.count_nonzero(mask)) * (math.prod(shape) // mask.size)


def first_marked(mask: Mask, shape: Shape) -> int:
    """The C-order position of the first entry that a mask marks."""
    if not (found := int(np.argmax(mask))):
        return 0
    return int(np.ravel_multi_index(np.unravel_index(found, mask.shape), shape))


def value_at(array: NDArray[Any], shape: Shape, position: int) -> Any:
    """The value for one entry."""
    return array.item() if array.size == 1 else np.broadcast_to(array, shape).flat[position]


def within(values: NDArray[Any], mask: Mask, shape: Shape) -> NDArray[Any]:
    """The compact form of values that matter only under a mask. The first fills in for the rest."""
    if values.size > 1 and not mask.all():
        values = np.where(mask, values, value_at(values, shape, first_marked(mask, shape)))
    return compact(values, shape)


def compact_key(array: NDArray[Any]) -> Hashable:
    """Equal for equal compact arrays."""
    return array.shape, array.tobytes()
