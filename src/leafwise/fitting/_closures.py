"""The arrays that a traced function closes over."""

import contextlib
import functools
import inspect
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from leafwise.fitting._inputs import Input, check_leaf
from leafwise.tree._arrays import check_not_narrowed
from leafwise.tree._walk import join, key_step


def captured(function: Any, consts: Sequence[Any]) -> list[Input]:
    """The constants of a trace as inputs. Refuses 64-bit data that tracing has narrowed."""
    names = {}
    narrows = jax.dtypes.canonicalize_dtype(float) != np.float64
    for name, value in _reachable(function) if consts and narrows else ():
        if type(value) is np.ndarray and value.dtype.kind in "iufc" and value.dtype.isnative:
            # JAX converts an array once, and hands out that copy for as long as it lives.
            for converted in jax.make_jaxpr(lambda value=value: value)().consts:
                if any(converted is const for const in consts):
                    check_not_narrowed(value, name)
                    names[id(converted)] = name
    # So nothing here may keep JAX's copy alive, or a later change to the array would go unseen.
    inputs = [
        Input(names.get(id(c), "(closed over)"), c if isinstance(c, jax.Array) else np.array(c))
        for c in consts
    ]
    for leaf in inputs:
        check_leaf(leaf)
    return inputs


def _reachable(function: Any) -> list[tuple[str, Any]]:
    """The variables that a function reads, and the items of those that are small containers."""
    named: dict[str, Any] = {}
    while isinstance(function, functools.partial):
        named |= {"partial.args": function.args, **function.keywords}
        function = function.func
    if inspect.isfunction(function) or inspect.ismethod(function):
        with contextlib.suppress(ValueError):  # a variable that is not yet assigned
            found = inspect.getclosurevars(function)
            named |= {**found.globals, **found.nonlocals}
    reachable = list(named.items())
    for name, value in named.items():
        if type(value) in (dict, list, tuple) and len(value) <= 100:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            reachable += [(join(name, key_step(key)), item) for key, item in items]
    return reachable
