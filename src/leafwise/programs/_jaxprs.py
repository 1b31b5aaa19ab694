"""The ways to walk a jaxpr, and to take part of one.

Versions of JAX differ on whether a closed jaxpr wraps an open one, so everything here takes either.
"""

import itertools
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

from jax.extend import core

from leafwise.programs._primitives import primitive_name

T = TypeVar("T")

Jaxpr: TypeAlias = Any
Equation: TypeAlias = Any
Var: TypeAlias = Any
Atom: TypeAlias = Any
"""A variable or a literal. These four are untyped since JAX's annotations give values no shape."""

JAXPR_TYPES = (core.Jaxpr, core.ClosedJaxpr)  # type: ignore[attr-defined, unused-ignore]

CALLS = frozenset(
    {"jit", "remat2", "closed_call", "eval_jaxpr", "custom_jvp_call", "custom_vjp_call"}
)
"""The primitives whose results are those of running a body once on their operands. `eval_jaxpr` is
the newer name of `closed_call`."""


def open_jaxpr(jaxpr: Jaxpr) -> Jaxpr:
    """The jaxpr inside a closed one, or an open one as it is."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def constants_of(jaxpr: Jaxpr) -> Sequence[Any]:
    """The values that a jaxpr closes over. An open one has none."""
    return getattr(jaxpr, "consts", ())


def called_body(eqn: Equation) -> Jaxpr:
    """What an equation of one of the `CALLS` runs."""
    return eqn.params.get("call_jaxpr") or eqn.params["jaxpr"]


def variables(atoms: Sequence[Atom]) -> list[Var]:
    """These operands or results, without the literals."""
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def interpret(
    jaxpr: Jaxpr,
    inputs: Sequence[T],
    apply: Callable[[Equation, list[T]], Sequence[T]],
    constant: Callable[[Atom, Any], T],
    *,
    enter: Container[str] = (),
) -> list[T]:
    """Carry values of any kind through a jaxpr, from its inputs to its outputs.

    Args:
        apply: Gives an equation's results from its operands.
        constant: Gives what stands for a literal or a constant, from its atom and its value. The
            value is None for a constant of an open jaxpr.
        enter: The `CALLS` whose bodies are interpreted in turn. `apply` never sees those.
    """
    body = open_jaxpr(jaxpr)
    values = dict(zip(body.invars, inputs, strict=True))
    for var, value in itertools.zip_longest(body.constvars, constants_of(jaxpr)):
        values[var] = constant(var, value)

    def read(atoms: Sequence[Atom]) -> list[T]:
        return [constant(x, x.val) if isinstance(x, core.Literal) else values[x] for x in atoms]

    for eqn in body.eqns:
        results: Sequence[T]
        if enter and primitive_name(eqn) in enter:
            results = interpret(called_body(eqn), read(eqn.invars), apply, constant, enter=enter)
        else:
            results = apply(eqn, read(eqn.invars))
        values.update(zip(eqn.outvars, results, strict=True))
    return read(body.outvars)


def all_equations(*jaxprs: Jaxpr) -> Iterator[Equation]:
    """The equations of some jaxprs and of the calls, branches and loops in them, in no set order.

    A body that several equations share is visited once.
    """
    pending, seen = list(map(open_jaxpr, jaxprs)), set()
    while pending:
        if (body := pending.pop()) not in seen:
            seen.add(body)
            yield from body.eqns
            pending += core.subjaxprs(body)


def with_bodies(eqn: Equation, rewrite: Callable[[Jaxpr], Jaxpr]) -> Equation:
    """An equation with each body of its call, branches or loop rewritten, as an open jaxpr."""

    def rewritten(param: Any) -> Any:
        if type(param) is tuple:
            return tuple(map(rewritten, param))
        return with_body(param) if isinstance(param, JAXPR_TYPES) else param

    def with_body(jaxpr: Jaxpr) -> Jaxpr:
        body = open_jaxpr(jaxpr)
        return rewrite(body) if body is jaxpr else jaxpr.replace(jaxpr=rewrite(body))

    return eqn.replace(params={name: rewritten(param) for name, param in eqn.params.items()})


def excerpt(
    jaxpr: Jaxpr, eqns: Sequence[Equation], inputs: Sequence[Var], outputs: Sequence[Atom]
) -> Jaxpr:
    """Some equations of an open jaxpr, as one of their own that has no constants."""
    effects = frozenset(effect for eqn in eqns for effect in eqn.effects)
    return jaxpr.replace(
        constvars=[], invars=list(inputs), outvars=list(outputs), eqns=list(eqns), effects=effects
    )
