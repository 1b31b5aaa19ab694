"""Read and write some entries of one leaf, by their C-order positions."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from leafwise.params._reference import Slot, floating_dtype
from leafwise.tree import check_not_narrowed, is_array, plain_numpy


def on_device(leaf: Any, path: str) -> jax.Array:
    """A numeric leaf as a JAX array."""
    if isinstance(leaf, jax.Array):
        return leaf
    check_not_narrowed(leaf, path)
    return jnp.asarray(plain_numpy(leaf) if is_array(leaf) else leaf)


def is_everything(positions: NDArray[np.intp], size: int) -> bool:
    """Whether these are all the positions of a leaf, in order."""
    return bool(positions.size == size and (positions.ravel() == np.arange(size)).all())


def take(array: Any, positions: NDArray[np.intp]) -> Any:
    """Entries of an array by C-order position, flat."""
    flat = array.reshape(-1)
    return flat if is_everything(positions, flat.size) else flat[positions.ravel()]


def put(leaf: Any, slot: Slot, positions: NDArray[np.intp], values: jax.Array) -> jax.Array:
    """A leaf with new values at some positions, in its own dtype."""
    if values.dtype != (dtype := floating_dtype(leaf)):
        values = values.astype(dtype)
    if not is_everything(positions, slot.size):
        values = on_device(leaf, slot.path).ravel().at[positions.ravel()].set(values)
    return values if values.shape == slot.shape else jax.lax.reshape(values, slot.shape)
