"""When two traces are the same program."""

import contextlib
import functools
import hashlib
import os
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from leafwise.programs._jaxprs import JAXPR_TYPES, Atom, Equation, Jaxpr, constants_of, open_jaxpr
from leafwise.programs._primitives import primitive_name
from leafwise.tree import PLAIN_TYPES, SETTING_NAMES, current_settings, fingerprint, is_random_key

_CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call", "custom_lin")
_DIGEST_BYTES = 64
"""Data no longer than their digest stand for themselves."""


def settings_key() -> Hashable:
    """The settings in force that affect tracing or compilation.

    Its repr is the same in any process with the same settings and version of JAX.
    """
    named = zip(SETTING_NAMES, current_settings(), strict=True)
    return *named, ("XLA_FLAGS", os.environ.get("XLA_FLAGS", ""))


def program_key(jaxpr: Jaxpr, *, order: int = 2, varying: int | None = None) -> Hashable:
    """Equal for traces that compile to the same program, under the settings now in force.

    It covers the operations, the values of all constants, and custom derivative rules. It means
    something in this process only.

    Args:
        jaxpr: A closed jaxpr, or one without constants.
        order: How many times the trace will be differentiated.
        varying: With respect to how many of its leading inputs; by default, all.
    """
    found = _identify(jaxpr, order)
    derivatives = tuple(_derivatives(jaxpr, order, varying)) if found.has_unread_rules else ()
    return _Key((found.key, tuple(map(_content, found.mutable)), derivatives, current_settings()))


class _Key:
    """A deeply nested tuple that is hashed only once."""

    __slots__ = ("_hash", "_parts")

    def __init__(self, parts: tuple[Hashable, ...]) -> None:
        self._parts, self._hash = parts, hash(parts)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Key) and self._hash == other._hash and self._parts == other._parts


class _Description(NamedTuple):
    """What a trace computes.

    Attributes:
        key: All that cannot change while the trace lives.
        mutable: Its NumPy constants, which are views of arrays that their owner may write to.
        has_unread_rules: Whether it has derivative rules that show only when it is differentiated.
    """

    key: Hashable
    mutable: list[np.ndarray[Any, Any]]
    has_unread_rules: bool


# JAX hands back the same object for a function that it has traced before, such as most of jnp.
_known: weakref.WeakKeyDictionary[Any, dict[int, _Description]] = weakref.WeakKeyDictionary()


def _identify(closed: Jaxpr, order: int, consts: Sequence[Any] = ()) -> _Description:
    jaxpr = open_jaxpr(closed)
    numbers = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}
    mutable: list[np.ndarray[Any, Any]] = []
    has_unread_rules = False

    def constant(value: Any) -> Hashable:
        if isinstance(value, np.ndarray):
            mutable.append(value)
            return None
        return _content(value)

    def atom(var: Atom) -> Hashable:
        return (var.aval, constant(var.val)) if isinstance(var, core.Literal) else numbers[var]

    def nested(inner: _Description | None) -> Hashable:
        nonlocal has_unread_rules
        has_unread_rules |= inner is None or inner.has_unread_rules
        mutable.extend(inner.mutable if inner else ())
        return inner.key if inner else None

    def parameter(value: Any) -> Hashable:
        kind: Any = type(value)
        if kind in PLAIN_TYPES:
            return kind, value
        if isinstance(value, tuple | list):
            return tuple(map(parameter, value))
        if isinstance(value, JAXPR_TYPES):
            by_order = _known.setdefault(value, {})
            if order not in by_order:
                by_order[order] = _identify(value, order)
            return nested(by_order[order])
        if isinstance(value, dict):
            return parameter(list(value.items()))
        if isinstance(value, np.ndarray | np.generic | jax.Array | float | complex):
            return constant(value)
        try:
            hash(value)
        except TypeError:
            return object()
        return fingerprint(value), value

    steps: list[Hashable] = [tuple(var.aval for var in numbers)]
    steps += map(constant, consts or constants_of(closed))
    for eqn in jaxpr.eqns:
        params = eqn.params
        if primitive_name(eqn) in _CUSTOM_DERIVATIVES:
            params = {k: v for k, v in params.items() if k in ("call_jaxpr", "num_consts")}
            steps.append(nested(_forward_rule(eqn, order)) if order else None)
        options = (*params, *map(parameter, params.values()))
        steps.append((eqn.primitive, tuple(map(atom, eqn.invars)), options, _describe(eqn.ctx)))
        for var in eqn.outvars:
            numbers[var] = len(numbers)
    key = _Key((*steps, tuple(map(atom, jaxpr.outvars))))
    return _Description(key, mutable, has_unread_rules)


# An equation keeps the settings that it was traced under, which a function may change for a block.
_describe = functools.lru_cache(maxsize=64)(repr)


def _forward_rule(eqn: Equation, order: int) -> _Description | None:
    """A `custom_jvp` rule by itself, which takes a fraction of the time of `_derivatives`.

    None for a rule that depends on which inputs vary, or that only runs backwards.
    """
    if "jvp_jaxpr_fun" not in eqn.params or eqn.params["symbolic_zeros"]:
        return None
    is_zero = [False] * (len(eqn.invars) - eqn.params["num_consts"])
    try:
        rule, consts, _ = eqn.params["jvp_jaxpr_fun"].call_wrapped(*is_zero)
    except Exception:  # the user's code, which may never be needed
        return None
    return _identify(rule, order - 1, consts)


def _derivatives(closed: Jaxpr, order: int, varying: int | None) -> Iterator[Hashable]:
    """The derivatives of a whole trace, order by order, in the first mode that it supports."""
    for _ in range(order):
        # Forward mode can be traced through a `custom_vjp`, but never runs its backward rule.
        for mode in (_reverse, _forward):
            with contextlib.suppress(Exception):  # compiling says why, if it needs this one
                closed = _differentiate(closed, mode, varying)
                break
        else:
            return
        found = _identify(closed, 0)
        yield found.key, tuple(map(_content, found.mutable))


_Mode = Callable[[Callable[..., list[Any]], list[Any]], Any]


def _differentiate(closed: Jaxpr, mode: _Mode, varying: int | None) -> Any:
    jaxpr, consts = open_jaxpr(closed), constants_of(closed)
    kinds = [var.aval for var in jaxpr.invars]
    moving = [i for i, kind in enumerate(kinds[:varying]) if _is_inexact(kind)]

    def derivative(*inputs: Any) -> Any:
        def function(*moved: Any) -> list[Any]:
            given = dict(enumerate(inputs)) | dict(zip(moving, moved, strict=True))
            outputs = jax.core.eval_jaxpr(jaxpr, consts, *given.values())
            return [output for output in outputs if _is_inexact(jax.typeof(output))]

        return mode(function, [inputs[i] for i in moving])

    return jax.make_jaxpr(derivative)(*kinds)


# Only the trace matters, so any values of the right types will do as directions.
def _forward(function: Callable[..., list[Any]], at: list[Any]) -> Any:
    return jax.jvp(function, at, at)


def _reverse(function: Callable[..., list[Any]], at: list[Any]) -> Any:
    outputs, pull_back = jax.vjp(function, *at)
    return outputs, pull_back(outputs)


def _is_inexact(kind: Any) -> bool:
    return bool(jnp.issubdtype(kind.dtype, jnp.inexact))


def _content(value: Any) -> Hashable:
    """Equal for equal constants."""
    if isinstance(value, jax.core.Tracer | jax.Ref):
        return object()
    array = np.asarray(jax.random.key_data(value) if is_random_key(value) else value)
    data = array.tobytes()
    digest = data if len(data) <= _DIGEST_BYTES else hashlib.blake2b(data).digest()
    return array.dtype, array.shape, digest
