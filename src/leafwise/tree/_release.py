"""Free device memory now, instead of when Python collects the last reference."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any, TypeVar

import jax

from leafwise.errors import LeafwiseTypeError
from leafwise.tree._arrays import is_concrete, is_released
from leafwise.tree._walk import quoted, walk

T = TypeVar("T")


def buffers_of(array: Any) -> list[Hashable]:
    """What identifies each local buffer of a live array. Distinct arrays can share a buffer."""
    # An empty buffer may have a null address, which says nothing about sharing.
    return [
        (shard.device, shard.data.unsafe_buffer_pointer() or (id(array),))
        for shard in array.addressable_shards
        if not shard.data.is_deleted()  # freed through another array that shared it
    ]


def release(tree: Any, keep: Any = None) -> int:
    """Free the device buffers of a tree's JAX arrays, and return how many were freed.

    A buffer counts once, however many arrays share it; a sharded array has one on each device.
    Every array that uses a freed buffer becomes unusable, inside the tree or not. Releasing twice
    is harmless, and leaves that are not JAX arrays are left alone.

    Args:
        tree: What to free.
        keep: A tree whose arrays must stay usable. An array of `tree` that shares any buffer with
            it is left whole.
    """
    kept = {buffer for array in _live_arrays(keep, "keep") for buffer in buffers_of(array)}
    # Every address is read first: deleting one array takes the buffers of those that share them.
    found = [(array, buffers_of(array)) for array in _live_arrays(tree, "")]
    freed: set[Hashable] = set()
    for array, buffers in found:
        if kept.isdisjoint(buffers):
            freed.update(buffers)
            array.delete()
    return len(freed)


@contextlib.contextmanager
def owned(tree: T, keep: Any = None) -> Iterator[T]:
    """A context that yields `tree` and releases it on exit, after an error too.

    `keep` is as for `release`. Both trees are read on exit, so a list given as `keep` can be
    appended to inside the block.
    """
    _live_arrays(tree, "")
    try:
        yield tree
    finally:
        release(tree, keep)


def _live_arrays(tree: Any, path: str) -> list[jax.Array]:
    leaves = walk(tree, path=path).leaves()
    for leaf in leaves:
        if isinstance(leaf.value, jax.core.Tracer):
            raise LeafwiseTypeError(
                f"{quoted(leaf.path)} is being traced, so it has no buffer to release or keep.\n"
                "Release outside jit, grad and vmap, or use donate_argnames."
            )
    return [x.value for x in leaves if is_concrete(x.value) and not is_released(x.value)]
