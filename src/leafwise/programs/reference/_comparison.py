"""Whether some outputs are those of a trace, but for rounding.

No fixed tolerance will do, since a sum may cancel, and a comparison may fall either way. So where
outputs differ, the trace runs again with noise in place of rounding, to see how far each can move.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from leafwise.programs._settings import unchecked
from leafwise.programs._stages import largest_array
from leafwise.programs.reference._indexing import Array
from leafwise.programs.reference._interpreter import Interpreter

MAX_NOISY_RUNS = 16
"""A comparison on a knife edge falls the other way in half of them. One is usually enough."""

MARGIN = 8
"""An output may differ by this many times what noise has moved it."""

CLOSE = 2 / 3
"""Numbers that share this much of their digits agree, with no need of noise."""

MAX_INTERPRETED = 2**19
"""With more entries than this in an array, XLA compiles and runs a trace sooner than NumPy."""


def agrees(
    closed: core.ClosedJaxpr, inputs: Sequence[Array], found: Sequence[Array], *, absorbs: bool
) -> bool:
    """`absorbs` allows, but does not demand, that zero times infinity or NaN is zero."""

    def run(**arithmetic: Any) -> list[Array]:
        return Interpreter(**arithmetic).run(closed, inputs)

    doubts = [np.ones(x.shape, bool) for x in found]

    def excuse(expected: list[Array], moved: list[Array]) -> bool:
        for doubt, x, centre, other in zip(doubts, found, expected, moved, strict=True):
            allowed = MARGIN * _distance(centre, other) if other is not centre else 0.0
            if x.dtype.kind == "f":
                info, size = np.finfo(x.dtype), np.abs(np.where(np.isfinite(centre), centre, 0))
                allowed = allowed + info.eps**CLOSE * size + info.tiny
            doubt &= _distance(x, centre) > allowed
        return not any(doubt.any() for doubt in doubts)

    with unchecked(), jax.enable_x64(True):
        entries = largest_array(closed.jaxpr)
        if entries > MAX_INTERPRETED and _is_close_in_xla(closed, inputs, found, entries):
            return True
        expected = run()
        if excuse(expected, expected):
            return True
        absorbs &= not all(np.isfinite(x).all() for x in expected)
        for absorbing in sorted({False, absorbs}):
            expected = run(flushes=True, absorbs=absorbing)
            if excuse(expected, expected):
                return True
        noise = np.random.default_rng(0)
        return any(
            excuse(expected, run(flushes=True, absorbs=absorbs, noise=noise))
            for _ in range(MAX_NOISY_RUNS)
        )


def _is_close_in_xla(
    closed: core.ClosedJaxpr, inputs: Sequence[Array], found: Sequence[Array], entries: int
) -> bool:
    """A quick test that most large traces pass. An output's largest entry scales its rounding."""
    floats = [x.dtype for x in (*inputs, *found) if x.dtype.kind == "f"]
    eps = max((float(np.finfo(dtype).eps) for dtype in floats), default=0)

    def is_close(x: jax.Array, expected: jax.Array) -> jax.Array:
        if x.dtype.kind != "f":
            return jnp.array_equal(x, expected)
        largest = jnp.max(jnp.abs(expected), where=jnp.isfinite(expected), initial=0)
        summing = np.finfo(float).eps * math.sqrt(entries / max(x.size, 1))
        floor = MARGIN * (eps + summing) * largest
        return jnp.allclose(x, expected, eps**CLOSE, floor, equal_nan=True)

    def compare(inputs: Sequence[jax.Array], found: Sequence[jax.Array]) -> list[jax.Array]:
        return list(map(is_close, found, jax.core.eval_jaxpr(closed.jaxpr, closed.consts, *inputs)))

    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        return all(jax.jit(compare)(inputs, found))


def _distance(a: Array, b: Array) -> Any:
    """Infinite between a finite number and one that is not. A sum's order decides NaN or inf."""
    if a.dtype.kind != "f":
        return np.where(a == b, 0, np.inf)
    gap = np.abs(a - b)
    if not np.isfinite(gap).all():
        gap = np.where(np.isfinite(gap), gap, np.where(np.isfinite(a) | np.isfinite(b), np.inf, 0))
    return gap
