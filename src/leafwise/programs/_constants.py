"""The arrays that a trace captures."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core

from leafwise.programs._closure import Reached
from leafwise.programs._jaxprs import Jaxpr, all_equations, constants_of

Array = np.ndarray[Any, Any]

_NARROWED = tuple(map(np.dtype, ("int64", "uint64", "float64", "complex128")))


def hoist_constants(closed: Jaxpr) -> Jaxpr:
    """A jaxpr that takes the constants of a closed one as inputs, after its first."""
    first, *rest = closed.jaxpr.invars
    return closed.jaxpr.replace(constvars=[], invars=[first, *closed.jaxpr.constvars, *rest])


def inner_constants(jaxpr: Jaxpr) -> Iterator[Any]:
    """The arrays that `hoist_constants` leaves: literals, and those of calls and loops."""
    for eqn in all_equations(jaxpr):
        yield from filter(np.ndim, (x.val for x in eqn.invars if isinstance(x, core.Literal)))
        for param in eqn.params.values():
            for body in param if isinstance(param, tuple) else (param,):
                yield from constants_of(body)


def refresh_narrowed_copies(reached: Iterable[Reached]) -> None:
    """With x64 off, make the next trace see what has been written to these 64-bit arrays.

    JAX narrows an array once, and hands out that copy for as long as any trace keeps it alive. An
    array that needs no narrowing needs nothing, since a trace holds a view of it.
    """
    for source, copy in () if jax.enable_x64.value else _held(reached):
        with np.errstate(over="ignore"):
            np.copyto(np.asarray(copy), source.value, casting="unsafe")


def forget_other_precision(reached: Iterable[Reached]) -> None:
    """Make JAX convert these arrays afresh, if it last did so with x64 set the other way.

    It remembers a conversion by the array's identity alone. Where a trace has kept one alive, as
    that of a jitted function does, it would lose digits in one direction and crash in the other.
    """
    # The memory is weak on both sides, so it forgets when told that what it handed out has gone.
    for source, held in _held(x for x in reached if weakref.getweakrefcount(x.value)):
        if held.dtype != jax.dtypes.canonicalize_dtype(source.value.dtype):
            for reference in weakref.getweakrefs(held):
                if callback := getattr(reference, "__callback__", None):
                    callback(reference)


def _held(reached: Iterable[Reached]) -> list[tuple[Reached, Array]]:
    """Each 64-bit NumPy array, and what a trace would hold for it."""
    wide = [x for x in reached if type(x.value) is np.ndarray and x.value.dtype in _NARROWED]
    if not wide:
        return []
    with np.errstate(over="ignore"):
        closed = jax.make_jaxpr(lambda: [x.value for x in wide])()
    consts = dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))
    held = (v.val if isinstance(v, core.Literal) else consts[v] for v in closed.jaxpr.outvars)
    return [(x, copy) for x, copy in zip(wide, held, strict=True) if isinstance(copy, np.ndarray)]
