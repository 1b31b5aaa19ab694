"""What a user's bijector does far out along each coordinate, found by trying it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

DISTANCES = 2.0 ** np.arange(41)

LEVELLED = 1e-3
"""A map has an edge if its last change is below this share of its largest."""

EXPONENTIAL_BY = 6
"""By this doubling, at 64, an exponential has lost every digit or grown by `STEEP` in one step."""

STEEP = 1e4
"""No power up to the thirteenth grows this much when its argument doubles."""


class End(NamedTuple):
    """One side of each coordinate.

    Attributes:
        is_open: Whether the values grow without limit, rather than approach an edge.
        is_logarithmic: Whether they do either exponentially.
        first: The nearest values, as rows.
        last: The farthest finite ones.
    """

    is_open: NDArray[np.bool_]
    is_logarithmic: NDArray[np.bool_]
    first: NDArray[np.float64]
    last: NDArray[np.float64]


def probed(forward: Callable[[jax.Array], jax.Array], shape: tuple[int, ...], side: int) -> End:
    """The lower (-1) or upper (1) end of each coordinate of this shape, with the others at zero."""
    size = int(np.prod(shape))
    points = (side * DISTANCES[:, None, None] * np.eye(size)).reshape(-1, *shape)
    with jax.debug_nans(False), jax.debug_infs(False), np.errstate(all="ignore"):
        found = jax.jit(jax.vmap(forward))(jnp.asarray(points, float))
        values = np.asarray(found, float).reshape(len(DISTANCES), size, -1)
        changes = np.abs(np.diff(values, axis=0)).max(axis=-1)
        finite = np.logical_and.accumulate(np.isfinite(changes), axis=0)
        changes, finite_count, each = (
            np.where(finite, changes, 0),
            finite.sum(axis=0),
            np.arange(size),
        )
        largest, early = changes.max(axis=0), changes[: EXPONENTIAL_BY + 1]
        is_open = changes[np.maximum(finite_count - 1, 0), each] > LEVELLED * largest
        is_steep = ((early[1:] > STEEP * early[:-1]) & (early[:-1] > 0)).any(axis=0)
        has_converged = early[-1] <= np.finfo(float).eps * largest
    return End(
        is_open, np.where(is_open, is_steep, has_converged), values[0], values[finite_count, each]
    )
