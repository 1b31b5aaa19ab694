"""Take a trace apart by which inputs each of its values depends on."""

import functools
import math
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from leafwise.programs._jaxprs import (
    Atom,
    Equation,
    Var,
    called_body,
    excerpt,
    interpret,
    variables,
)
from leafwise.programs._primitives import primitive_name

Label = TypeVar("Label", bound=Hashable)

_CHEAP = frozenset(
    """abs add and broadcast_in_dim convert_element_type copy div eq ge gt integer_pow iota
    is_finite le lt max min mul ne neg not or reshape select_n slice square squeeze sub""".split()  # noqa: SIM905
)
"""Repeating one of these at each step costs less than storing its result, or compiling a stage."""


def inlined(jaxpr: core.Jaxpr) -> core.ClosedJaxpr:
    """The same trace, with the body of each `jit` in place of its call."""

    def run(*inputs: jax.Array) -> list[jax.Array]:
        apply = functools.partial(applied, jaxpr)
        return interpret(jaxpr, inputs, apply, lambda _, value: value, enter={"jit"})

    return jax.make_jaxpr(run)(*(x.aval for x in jaxpr.invars))


def applied(jaxpr: core.Jaxpr, eqn: Equation, operands: Sequence[Any]) -> list[jax.Array]:
    """The results of one equation of a trace, as JAX computes them."""
    pairs = zip(eqn.invars, operands, strict=True)
    given = {var: x for var, x in pairs if not isinstance(var, core.Literal)}
    return _run(jaxpr, [eqn], given, eqn.outvars)


def sources_of(jaxpr: core.Jaxpr, labels: Mapping[Var, Label]) -> dict[Var, frozenset[Label]]:
    """For each variable, the labels of those that it depends on. A label hides what is behind."""
    nothing = frozenset[Label]()
    found = dict.fromkeys((*jaxpr.constvars, *jaxpr.invars), nothing)
    found |= {var: frozenset([label]) for var, label in labels.items()}

    def apply(eqn: Equation, sources: list[frozenset[Label]]) -> list[frozenset[Label]]:
        joined = nothing.union(*sources)
        return [found.setdefault(var, joined) for var in eqn.outvars]

    interpret(jaxpr, [found[var] for var in jaxpr.invars], apply, lambda *_: nothing)
    return found


def steps_to(
    jaxpr: core.Jaxpr, given: Container[Var], outputs: Sequence[Atom], *, effects: bool = False
) -> list[Equation]:
    """The equations that compute `outputs` from the `given` variables, and any with `effects`."""
    wanted, eqns = set(variables(outputs)), []
    for eqn in reversed(jaxpr.eqns):
        if (effects and eqn.effects) or any(x in wanted and x not in given for x in eqn.outvars):
            eqns.append(eqn)
            wanted.update(variables(eqn.invars))
    return eqns[::-1]


def computed(
    jaxpr: core.Jaxpr,
    given: Mapping[Var, Any],
    outputs: Sequence[Atom],
    *,
    effects: bool = False,
) -> list[jax.Array]:
    """Some values of a trace, from others that lie before them."""
    return _run(jaxpr, steps_to(jaxpr, given, outputs, effects=effects), given, outputs)


def is_cheap(eqn: Equation) -> bool:
    """Whether repeating an equation costs less than storing its result."""
    if not all(isinstance(getattr(var.aval, "dtype", None), np.dtype) for var in eqn.outvars):
        return True  # a random key cannot wait on the host
    if primitive_name(eqn) == "jit":
        return all(map(is_cheap, called_body(eqn).eqns))
    return primitive_name(eqn) in _CHEAP


def work_for(jaxpr: core.Jaxpr, given: Container[Var], outputs: Sequence[Var]) -> float:
    """Roughly how many costly operations, such as exponentials, compute these values."""

    def work(eqn: Equation) -> float:
        if primitive_name(eqn) in ("scan", "while"):
            return math.inf
        return max(getattr(var.aval, "size", 1) for var in (*eqn.invars, *eqn.outvars))

    return sum(work(eqn) for eqn in steps_to(jaxpr, given, outputs) if not is_cheap(eqn))


def _run(
    jaxpr: core.Jaxpr,
    eqns: list[Equation],
    given: Mapping[Var, Any],
    outputs: Sequence[Atom],
) -> list[jax.Array]:
    return list(
        jax.core.eval_jaxpr(excerpt(jaxpr, eqns, list(given), outputs), [], *given.values())
    )


def concatenated(jaxpr: core.Jaxpr, vector: Atom) -> list[Atom]:
    """The vectors that this one is made of, end to end."""
    for eqn in jaxpr.eqns:
        if primitive_name(eqn) == "concatenate" and eqn.outvars[0] is vector:
            return [part for operand in eqn.invars for part in concatenated(jaxpr, operand)]
    return [vector]


def is_lookup(eqn: Equation) -> bool:
    """Whether it picks real numbers from its first operand, at positions that the others give."""
    is_indexing = primitive_name(eqn) in ("gather", "dynamic_slice")
    return is_indexing and jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.floating)


def lookup_table(eqn: Equation, operand: jax.Array) -> jax.Array:
    """All that a lookup can give: its operand, and then its value for positions out of bounds."""
    fill = eqn.params.get("fill_value")
    return jnp.append(operand, np.full(1, np.nan if fill is None else fill, operand.dtype))


def lookup_places(eqn: Equation, indices: Sequence[jax.Array]) -> jax.Array:
    """Where in its `lookup_table` each entry of a lookup's result comes from."""
    operand = eqn.invars[0].aval
    numbers = jnp.arange(operand.size, dtype=np.int32).reshape(operand.shape)
    fill = {"fill_value": operand.size} if "fill_value" in eqn.params else {}
    return jnp.ravel(eqn.primitive.bind(numbers, *indices, **eqn.params | fill))
