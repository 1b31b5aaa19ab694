"""The arrays that a trace captures."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from leafwise.programs._closure import Reached

Array = np.ndarray[Any, Any]

_NARROWED = tuple(map(np.dtype, ("int64", "uint64", "float64", "complex128")))


def hoist_constants(closed: Any) -> Any:
    """A jaxpr that takes the constants of a closed one as inputs, after its first."""
    first, *rest = closed.jaxpr.invars
    return closed.jaxpr.replace(constvars=[], invars=[first, *closed.jaxpr.constvars, *rest])


def narrowed_copies(reached: Iterable[Reached]) -> list[tuple[Reached, Array]]:
    """With x64 off, each 64-bit NumPy array and the 32-bit copy that traces hold in its place.

    JAX narrows an array once, and hands out that copy for as long as any trace keeps it alive.
    """
    if jax.enable_x64.value:
        return []
    wide = [x for x in reached if type(x.value) is np.ndarray and x.value.dtype in _NARROWED]
    if not wide:
        return []
    with np.errstate(over="ignore"):
        closed = jax.make_jaxpr(lambda: [x.value for x in wide])()
    consts = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))
    held = (v.val if isinstance(v, core.Literal) else consts[v] for v in closed.jaxpr.outvars)
    return [(x, copy) for x, copy in zip(wide, held, strict=True) if isinstance(copy, np.ndarray)]


def refresh_narrowed_copies(copies: Sequence[tuple[Reached, Array]]) -> None:
    """Make the next trace see what has been written to these arrays since JAX narrowed them.

    An array that needs no narrowing behaves so already, since a trace holds a view of it.
    """
    for source, copy in copies:
        with np.errstate(over="ignore"):
            np.copyto(np.asarray(copy), source.value, casting="unsafe")
