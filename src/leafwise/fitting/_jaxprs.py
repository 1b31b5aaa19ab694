"""Recognise a trace that was seen before, and split one into stages."""

import hashlib
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from leafwise.tree._arrays import is_random_key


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


_FREE = frozenset({"broadcast_in_dim", "iota"})
"""Cheaper to repeat than to store."""


class Stages(NamedTuple):
    """A trace in three parts, so that no work is repeated for inputs that have not changed.

    Attributes:
        shared: From the inputs that all fits share, to what the later stages need of them.
        own: From that and one fit's inputs, to what each step needs of them.
        step: From those two and the free entries, to the outputs.
    """

    shared: Callable[..., Any]
    own: Callable[..., Any]
    step: Callable[..., Any]


def split(jaxpr: Any, mapped: Sequence[bool]) -> Stages:
    """Stage a trace whose first input is the free entries.

    `mapped` says which of the others vary from fit to fit.
    """
    entries, inputs = jaxpr.invars[0], jaxpr.invars[1:]
    stage = {entries: 2} | {var: int(varies) for var, varies in zip(inputs, mapped, strict=True)}
    for eqn in jaxpr.eqns:
        latest = max((stage[var] for var in _variables(eqn.invars)), default=0)
        stage |= dict.fromkeys(eqn.outvars, 2 if eqn.effects else latest)

    def needed(outputs: Sequence[Any], level: int) -> tuple[list[Any], list[Any]]:
        """The equations that `outputs` need at this stage, and the earlier values they read."""
        wanted, eqns = dict.fromkeys(_variables(outputs)), []
        for eqn in reversed(jaxpr.eqns):
            here = eqn.primitive.name in _FREE or any(stage[v] == level for v in eqn.outvars)
            if (eqn.effects and level == 2) or (here and any(v in wanted for v in eqn.outvars)):
                eqns.append(eqn)
                wanted |= dict.fromkeys(_variables(eqn.invars))
        made = {var for eqn in eqns for var in eqn.outvars}
        return eqns[::-1], [var for var in wanted if var not in made and var is not entries]

    def function(eqns: list[Any], groups: list[list[Any]], outputs: Sequence[Any]) -> Any:
        effects = frozenset(effect for eqn in eqns for effect in eqn.effects)
        invars = [var for group in groups for var in group]
        part = jaxpr.replace(
            constvars=[], invars=invars, outvars=outputs, eqns=eqns, effects=effects
        )
        return lambda *values: jax.core.eval_jaxpr(part, [], *(v for vs in values for v in vs))

    step_eqns, step_reads = needed(jaxpr.outvars, 2)
    own = [var for var in step_reads if stage[var] == 1]
    own_eqns, own_reads = needed(own, 1)
    shared = [var for var in dict.fromkeys(step_reads + own_reads) if stage[var] == 0]
    given = [[var for var in inputs if stage[var] == level] for level in (0, 1)]
    return Stages(
        function(needed(shared, 0)[0], [given[0]], shared),
        function(own_eqns, [shared, given[1]], own),
        function(step_eqns, [shared, own, [entries]], jaxpr.outvars),
    )


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]
