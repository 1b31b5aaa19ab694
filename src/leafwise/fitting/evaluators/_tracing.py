"""Trace a formula for one row, with a role for each input."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core

from leafwise.errors import LeafwiseError, LeafwiseTypeError
from leafwise.fitting.objectives import (
    Cost,
    Derivatives,
    Formula,
    Mode,
    PenalizedSquares,
    Reads,
    Row,
)
from leafwise.fitting.tracing import Problem
from leafwise.programs import Role, Stage
from leafwise.solvers import from_jax

MAX_UNROLLED = 32
"""The most coordinates whose derivatives are written out one by one, as native code needs."""


class Traced(NamedTuple):
    """A trace whose inputs are the shared values, the row's own, and then the lane's."""

    closed: core.ClosedJaxpr
    roles: list[Role]


def traced(
    formula: Formula,
    problem: Problem,
    objective: Cost,
    part: Stage,
    inputs: Sequence[jax.ShapeDtypeStruct],
) -> Traced:
    """The formula without its reduction, differentiated in the first way that JAX allows."""
    chart = problem.selection.solver_chart
    data = [_like(var.aval) for var in part.jaxpr.invars[:-1]]
    is_masked = objective.omits and formula.reads is Reads.RESULT
    keep = [jax.ShapeDtypeStruct((objective.terms,), bool)] * is_masked
    square = jax.ShapeDtypeStruct((chart.size, chart.size), problem.dtype)
    identity = [square] * (chart.size <= MAX_UNROLLED)
    roles = [Role.SHARED] * len(part.shared) + [Role.ROW] * (len(part.own) + len(keep))
    roles += [Role.IDENTITY] * len(identity) + [Role.LANE] * len(inputs)
    has_tail = isinstance(objective, PenalizedSquares) and formula.reads is not Reads.TIES
    sizes = objective.terms, problem.jaxpr.outvars[0].aval.size - objective.terms

    def trace(mode: Mode) -> core.ClosedJaxpr:
        def function(data: Any, keep: Any, identity: Any, inputs: Any) -> Any:
            def parts(entries: jax.Array) -> list[jax.Array]:
                found = (part(*data, entries) or [entries[:0]])[0]
                own, *tail = jax.lax.split(found, sizes) if has_tail else [found]
                return [jnp.where(keep[0], own, 0) if keep else own, *tail]

            def outputs(entries: jax.Array) -> jax.Array:
                return parts(entries)[0]

            def with_priors(entries: jax.Array) -> jax.Array:
                return jnp.concatenate(parts(entries))

            basis = identity[0] if identity else None
            derivatives = Derivatives(mode, formula.is_guarded, problem.eps, chart.curved, basis)
            used = keep[0].sum(dtype=problem.dtype) if keep and has_tail else objective.terms
            return formula.function(Row(chart, outputs, derivatives, with_priors, used), *inputs)

        return jax.make_jaxpr(function)(data, keep, identity, inputs)

    failures = []
    for mode in objective.modes:
        try:
            closed = trace(mode)
        except LeafwiseError:
            raise
        except (TypeError, ValueError, NotImplementedError, RuntimeError) as error:
            failures.append(error)
        else:
            return Traced(closed, roles)
    raise LeafwiseTypeError(
        f"JAX cannot differentiate the function: {str(failures[0]).splitlines()[0]}\n"
        "Write that step with jax.numpy, or give it a jax.custom_jvp or jax.custom_vjp."
    ) from failures[0]


def reduced(long: Traced, formula: Formula, settings: tuple[int, ...], shards: int) -> Traced:
    """The same trace followed by the formula's reduction, which takes `settings` of this shape."""

    def function(*inputs: jax.Array) -> Any:
        assert formula.reduction is not None
        (found,) = jax.core.eval_jaxpr(long.closed.jaxpr, long.closed.consts, *inputs[:-1])
        return formula.reduction(found, from_jax(inputs[-1]), shards=shards)

    last = jax.ShapeDtypeStruct(settings, jax.dtypes.canonicalize_dtype(float))
    closed = jax.make_jaxpr(function)(*map(_like, long.closed.in_avals), last)
    return Traced(closed, [*long.roles, Role.LANE])


def _like(aval: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)
