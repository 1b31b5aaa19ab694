"""Change what some primitives of a trace do with NaN, and how they round."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from leafwise.programs._jaxprs import Equation, Jaxpr, Var, with_bodies
from leafwise.programs._primitives import HOST_CALL, primitive_name

Rule = Callable[..., jax.Array]
"""From an equation as a function, and its operands, to what it should give."""

RuleFor = Callable[[str, list[bool]], Rule | None]
"""From a primitive's name, and which of its operands depend on the argument."""

HEADROOM = 8
"""Derivatives are computed this share of the exponent's range smaller, and then scaled back. The
slope of an exponential overflows before the exponential does."""

_CAN_MAKE_NAN = frozenset(
    """acos acosh add asin atanh cos digamma div erf_inv lgamma log log1p mul pow rem rsqrt sin
    sqrt sub tan""".split()  # noqa: SIM905
)


def absorbing_zeros(linear: Callable[[jax.Array], Any]) -> Callable[[jax.Array], Any]:
    """A linear function in which zero times anything, even infinity or NaN, is zero.

    A derivative is a chain of products. Where one link is exactly zero, as when a data point makes
    a term vanish or a branch is not taken, the others cannot matter.
    """
    rules = {"mul": _product, "div": _quotient, "dot_general": _sum_of_products}

    def guarded(vector: jax.Array) -> Any:
        limits: Any = jnp.finfo
        small = 2.0 ** -(limits(vector.dtype).maxexp // HEADROOM)
        return _call_rewritten(linear, lambda name, _: rules.get(name), vector * small) / small

    return guarded


def absorbing_constant_zeros(function: Callable[[jax.Array], Any]) -> Callable[[jax.Array], Any]:
    """A function in which a zero that its argument cannot change, times or over anything, is zero.

    A derivative rule may itself compute such a link, as that of `xlogy` does with `x / y`.
    """

    def rule_for(name: str, varies: list[bool]) -> Rule | None:
        if name in ("mul", "div") and varies == [False, True]:
            return functools.partial(_zero_with, 0)
        if name == "mul" and varies == [True, False]:
            return functools.partial(_zero_with, 1)
        return None

    return functools.partial(_call_rewritten, function, rule_for)


def making_no_nan(function: Callable[[jax.Array], Any]) -> Callable[[jax.Array], Any]:
    """A function whose only NaNs are those that it would have whatever its argument."""
    rules: dict[str, Rule] = {**dict.fromkeys(_CAN_MAKE_NAN, _passed_on), HOST_CALL: _accounted_for}
    return functools.partial(_call_rewritten, function, lambda name, _: rules.get(name))


def with_exact_division(jaxpr: Jaxpr) -> Jaxpr:
    """The same trace, with quotients that XLA rounds as NumPy does.

    XLA multiplies by the reciprocal of a divisor that is constant or broadcast. Then `1 - T / Tc`
    is 1e-16 at `Tc`, and its eighth root is 0.01.
    """

    def rule_for(eqn: Equation) -> Rule | None:
        is_quotient = primitive_name(eqn) == "div"
        is_real = is_quotient and jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.floating)
        return _exact_quotient if is_real else None

    return with_rules(jaxpr, rule_for)


def with_rules(jaxpr: Jaxpr, rule_for: Callable[[Equation], Rule | None]) -> Jaxpr:
    """The same open jaxpr, with a rule for each equation that has one, at any depth."""
    within = functools.partial(with_rules, rule_for=rule_for)
    eqns = [
        _under_rule(eqn, rule) if (rule := rule_for(eqn)) else with_bodies(eqn, within)
        for eqn in jaxpr.eqns
    ]
    return jaxpr.replace(eqns=eqns)


def _exact_quotient(apply: Rule, a: jax.Array, b: jax.Array) -> jax.Array:
    # This changes no quotient, but the divisor is no longer one that XLA can invert beforehand.
    return apply(a, jnp.where(jnp.isnan(a), a, b))


def _zero_with(operand: int, apply: Rule, *operands: jax.Array) -> jax.Array:
    result = apply(*operands)
    return jnp.where(jnp.isnan(result) & (operands[operand] == 0), 0, result)


def _product(apply: Rule, a: jax.Array, b: jax.Array) -> jax.Array:
    product = apply(a, b)
    return jnp.where(jnp.isnan(product) & ((a == 0) | (b == 0)), 0, product)


def _quotient(apply: Rule, a: jax.Array, b: jax.Array) -> jax.Array:
    quotient = apply(a, b)
    return jnp.where(jnp.isnan(quotient) & ((a == 0) | jnp.isinf(b)), 0, quotient)


def _sum_of_products(apply: Rule, a: jax.Array, b: jax.Array) -> jax.Array:
    def meets(a_flags: jax.Array, b_flags: jax.Array) -> jax.Array:
        return apply(a_flags.astype(a.dtype), b_flags.astype(b.dtype)) != 0

    is_spoilt = meets(~jnp.isfinite(a), b != 0) | meets(a != 0, ~jnp.isfinite(b))
    cleaned = (jnp.where(jnp.isfinite(x), x, 0) for x in (a, b))
    return jnp.where(is_spoilt, jnp.nan, apply(*cleaned))


def _passed_on(apply: Rule, *operands: jax.Array) -> jax.Array:
    result = apply(*operands)
    inherited = functools.reduce(jnp.logical_or, map(jnp.isnan, operands))
    return jnp.where(jnp.isnan(result) & ~inherited, 1, result)


def _accounted_for(apply: Any, point: jax.Array, *directions: jax.Array) -> jax.Array:
    """Which inputs a Python function passes on is unknown, so their numbers are compared."""
    result, function = apply(point, *directions), apply.keywords["function"]
    is_inherited = jnp.isnan(result).sum() <= jnp.isnan(point).sum() + function.gaps
    is_inherited |= jnp.isnan(point[..., function.parameters]).any()
    return jnp.where(jnp.isnan(result) & ~is_inherited, 1, result)


def _call_rewritten(
    function: Callable[[jax.Array], Any], rule_for: RuleFor, argument: jax.Array
) -> Any:
    closed, like = jax.make_jaxpr(function, return_shape=True)(argument)
    jaxpr = _rewritten(closed.jaxpr, rule_for, closed.jaxpr.invars[-1:])
    outputs = jax.core.eval_jaxpr(jaxpr, closed.consts, argument)
    return jax.tree.unflatten(jax.tree.structure(like), outputs)


def _rewritten(jaxpr: Jaxpr, rule_for: RuleFor, sources: Sequence[Var]) -> Jaxpr:
    """The same trace, with rules in place of the equations that depend on `sources`."""
    reached, eqns = set(sources), []
    for eqn in jaxpr.eqns:
        if any(varies := [isinstance(x, core.Var) and x in reached for x in eqn.invars]):
            rule = rule_for(primitive_name(eqn), varies)
            if rule and jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.inexact):
                eqn = _under_rule(eqn, rule)
            else:
                eqn = with_bodies(eqn, functools.partial(_within, eqn, rule_for, varies))
            reached.update(eqn.outvars)
        eqns.append(eqn)
    return jaxpr.replace(eqns=eqns)


def _within(eqn: Equation, rule_for: RuleFor, varies: list[bool], body: Jaxpr) -> Jaxpr:
    """The body of a call, a branch or a loop. Only for `jit` is it known which inputs vary."""
    sources = body.invars
    if primitive_name(eqn) == "jit":
        sources = list(itertools.compress(reversed(body.invars), reversed(varies)))
    return _rewritten(body, rule_for, sources)


def _under_rule(eqn: Equation, rule: Rule) -> Equation:
    apply = functools.partial(eqn.primitive.bind, **eqn.params)
    call = jax.jit(functools.partial(rule, apply))
    (ruled,) = jax.make_jaxpr(call)(*(var.aval for var in eqn.invars)).eqns
    return ruled.replace(invars=eqn.invars, outvars=eqn.outvars)
