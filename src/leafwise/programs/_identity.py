"""Recognise a trace that was seen before."""

import hashlib
import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from leafwise.tree import is_random_key


class Identity(NamedTuple):
    """What a trace computes.

    Attributes:
        has_rules: Whether it has custom derivatives, which `key` says nothing about.
    """

    key: Hashable
    has_rules: bool


# JAX hands back the same object for a function that it has traced before, such as most of jnp.
_known: weakref.WeakKeyDictionary[Any, Identity] = weakref.WeakKeyDictionary()

_CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call", "custom_lin")


def identify(jaxpr: Any) -> Identity:
    """Equal for traces that do the same to their inputs and captured arrays."""
    numbers = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}
    has_rules = False

    def atom(var: Any) -> Hashable:
        return (var.aval, content(var.val)) if isinstance(var, core.Literal) else numbers[var]

    def parameter(value: Any) -> Any:
        nonlocal has_rules
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            if value not in _known:
                key, rules = identify(getattr(value, "jaxpr", value))
                consts = tuple(map(content, getattr(value, "consts", ())))
                _known[value] = Identity((key, consts), rules)
            has_rules |= _known[value].has_rules
            return _known[value].key
        if isinstance(value, tuple | list):
            return tuple(map(parameter, value))
        if isinstance(value, np.ndarray | jax.Array | float):
            return content(value)
        try:
            hash(value)
        except TypeError:
            return object()
        return type(value), value

    steps: list[Hashable] = [tuple(var.aval for var in numbers)]
    for eqn in jaxpr.eqns:
        params = eqn.params
        if eqn.primitive.name in _CUSTOM_DERIVATIVES:
            has_rules = True
            params = {k: v for k, v in params.items() if k in ("call_jaxpr", "num_consts")}
        settings = tuple((name, parameter(value)) for name, value in params.items())
        steps.append((eqn.primitive, tuple(map(atom, eqn.invars)), settings))
        for var in eqn.outvars:
            numbers[var] = len(numbers)
    return Identity((*steps, tuple(map(atom, jaxpr.outvars))), has_rules)


def content(value: Any) -> Hashable:
    """Equal for equal constants."""
    if isinstance(value, jax.core.Tracer):
        return object()
    array = np.asarray(jax.random.key_data(value) if is_random_key(value) else value)
    data = array.tobytes()
    return array.dtype, array.shape, data if len(data) <= 64 else hashlib.blake2b(data).digest()
