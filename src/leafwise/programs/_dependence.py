"""Take a trace apart by which inputs each of its values depends on."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from leafwise.programs._flow import variables
from leafwise.programs._stages import is_cheap

Var: TypeAlias = Any
Equation: TypeAlias = Any
"""Those of a jaxpr. JAX's own annotations do not say that its values have shapes."""

Sources = frozenset[Hashable]


def inlined(jaxpr: core.Jaxpr) -> core.ClosedJaxpr:
    """The same trace, with the body of each `jit` in place of its call."""

    def run(jaxpr: core.Jaxpr, consts: Sequence[Any], *inputs: Any) -> list[Any]:
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *inputs), strict=True))

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [x.val if isinstance(x, core.Literal) else values[x] for x in atoms]

        for eqn in jaxpr.eqns:
            if eqn.primitive.name == "jit":
                body = eqn.params["jaxpr"]
                results = run(body.jaxpr, body.consts, *read(eqn.invars))
            else:
                given = {var: values[var] for var in variables(eqn.invars)}
                results = _run(jaxpr, [eqn], given, eqn.outvars)
            values.update(zip(eqn.outvars, results, strict=True))
        return read(jaxpr.outvars)

    return jax.make_jaxpr(lambda *inputs: run(jaxpr, (), *inputs))(*(x.aval for x in jaxpr.invars))


def sources_of(jaxpr: core.Jaxpr, labels: Mapping[Var, Hashable]) -> dict[Var, Sources]:
    """For each variable, the labels of those that it depends on. A label hides what is behind."""
    found = dict.fromkeys((*jaxpr.constvars, *jaxpr.invars), Sources())
    found |= {var: Sources([label]) for var, label in labels.items()}
    for eqn in jaxpr.eqns:
        joined = Sources().union(*(found[var] for var in variables(eqn.invars)))
        found |= {var: joined for var in eqn.outvars if var not in labels}
    return found


def steps_to(
    jaxpr: core.Jaxpr, given: Any, outputs: Sequence[Any], *, effects: bool = False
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
    outputs: Sequence[Any],
    *,
    effects: bool = False,
) -> list[jax.Array]:
    """Some values of a trace, from others that lie before them."""
    return _run(jaxpr, steps_to(jaxpr, given, outputs, effects=effects), given, outputs)


def work_for(jaxpr: core.Jaxpr, given: Any, outputs: Sequence[Var]) -> float:
    """Roughly how many costly operations, such as exponentials, compute these values."""

    def work(eqn: Equation) -> float:
        if eqn.primitive.name in ("scan", "while"):
            return math.inf
        return max(getattr(var.aval, "size", 1) for var in (*eqn.invars, *eqn.outvars))

    return sum(work(eqn) for eqn in steps_to(jaxpr, given, outputs) if not is_cheap(eqn))


def _run(
    jaxpr: core.Jaxpr,
    eqns: list[Equation],
    given: Mapping[Var, Any],
    outputs: Sequence[Any],
) -> list[jax.Array]:
    effects = frozenset(effect for eqn in eqns for effect in eqn.effects)
    part = jaxpr.replace(
        constvars=[], invars=list(given), outvars=list(outputs), eqns=eqns, effects=effects
    )
    return list(jax.core.eval_jaxpr(part, [], *given.values()))


def concatenated(jaxpr: core.Jaxpr, vector: Any) -> list[Any]:
    """The vectors that this one is made of, end to end."""
    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "concatenate" and eqn.outvars[0] is vector:
            return [part for operand in eqn.invars for part in concatenated(jaxpr, operand)]
    return [vector]


def is_lookup(eqn: Equation) -> bool:
    """Whether it picks real numbers from its first operand, at positions that the others give."""
    is_indexing = eqn.primitive.name in ("gather", "dynamic_slice")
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
