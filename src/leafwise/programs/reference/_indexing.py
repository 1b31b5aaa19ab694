"""Gathers, scatters and dynamic slices in NumPy, as StableHLO's specification defines them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax
from numpy.typing import NDArray

Array = NDArray[Any]


def _window(shape: Sequence[int], sizes: Sequence[int], starts: Sequence[Array]) -> Any:
    firsts = (
        max(0, min(int(at), n - size)) for at, n, size in zip(starts, shape, sizes, strict=True)
    )
    return tuple(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True))


def dynamic_slice(x: Array, *starts: Array, slice_sizes: Sequence[int]) -> Any:
    return x[_window(x.shape, slice_sizes, starts)]


def dynamic_update_slice(x: Array, update: Array, *starts: Array) -> Array:
    result = x.copy()
    result[_window(x.shape, update.shape, starts)] = update
    return result


def _places(
    shape: Sequence[int], sizes: Sequence[int], indices: Array, numbers: Sequence[Sequence[int]]
) -> tuple[tuple[Array, ...], Array]:
    """Where each element of some windows is, once they are moved inside, and whether it was."""
    window_axes, collapsed, indexed, batched, batched_indices = numbers
    kept = [axis for axis in range(len(shape)) if axis not in (*collapsed, *batched)]
    points, lengths = iter(indices.shape[:-1]), (sizes[axis] for axis in kept)
    rank = len(kept) + indices.ndim - 1
    whole = [next(lengths if axis in window_axes else points) for axis in range(rank)]
    grid = np.indices(whole, sparse=True)
    point = tuple(at for axis, at in enumerate(grid) if axis not in window_axes)
    places, fits = [np.zeros((), int)] * len(shape), np.ones((), bool)
    for component, axis in enumerate(indexed):
        start = indices[..., component][point].astype(float)  # which holds any sign and size
        places[axis] = np.clip(start, 0, shape[axis] - sizes[axis]).astype(int)
        fits = fits & (places[axis] == start)
    for axis, source in zip(batched, batched_indices, strict=True):
        places[axis] = point[source]
    for axis, source in zip(kept, window_axes, strict=True):
        places[axis] = places[axis] + grid[source]
    return tuple(np.broadcast_to(at, whole) for at in places), np.broadcast_to(fits, whole)


def gather(
    x: Array,
    indices: Array,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Sequence[int],
    mode: lax.GatherScatterMode,
    fill_value: Any,
) -> Any:
    places, fits = _places(x.shape, slice_sizes, indices, dimension_numbers)
    if mode != lax.GatherScatterMode.FILL_OR_DROP:
        return x[places]
    return np.where(fits, x[places], np.asarray(fill_value, x.dtype))


def scatter(
    combine: np.ufunc | None,
    x: Array,
    indices: Array,
    updates: Array,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
    update_jaxpr: object,
) -> Any:
    if combine is None and update_jaxpr is not None:
        return NotImplemented
    window_axes, inserted, _, batched, _ = dimension_numbers
    lengths = (updates.shape[axis] for axis in window_axes)
    sizes = [1 if axis in (*inserted, *batched) else next(lengths) for axis in range(x.ndim)]
    places, fits = _places(x.shape, sizes, indices, dimension_numbers)
    used, result = fits | (mode == lax.GatherScatterMode.CLIP), x.copy()
    places = tuple(at[used] for at in places)
    if combine is None:
        result[places] = updates[used]
    else:
        combine.at(result, places, updates[used])
    return result
