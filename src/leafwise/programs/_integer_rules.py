"""Integers that reach a derivative rule written for floats, as counts do in `xlogy`.

The tangent of an integer is a `float0`, on which such a rule fails when it does any arithmetic.
"""

import jax
from jax.extend import core

from leafwise.programs._jaxprs import Atom, Equation, Jaxpr, all_equations, interpret
from leafwise.programs._primitives import primitive_name


def integers_to_cast(jaxpr: Jaxpr) -> list[int]:
    """The positions of the integer inputs that may keep a trace from being differentiated."""
    suspects, nothing = set[int](), set[int]()

    def apply(eqn: Equation, sources: list[set[int]]) -> list[set[int]]:
        if not any(sources):
            return [nothing] * len(eqn.outvars)
        read = nothing.union(*sources)
        inner = all_equations(*core.jaxprs_in_params(eqn.params))
        if _is_rule_on_integers(eqn) or any(map(_is_rule_on_integers, inner)):
            suspects.update(read)
        return [read if _is_integer(var) else nothing for var in eqn.outvars]

    inputs = [{i} if _is_integer(var) else nothing for i, var in enumerate(jaxpr.invars)]
    if any(inputs):
        interpret(jaxpr, inputs, apply, lambda *_: nothing)
    return sorted(suspects) if suspects and _fails_on_integers(jaxpr) else []


def _is_integer(atom: Atom) -> bool:
    return getattr(getattr(atom.aval, "dtype", None), "kind", None) in ("i", "u", "b")


def _is_rule_on_integers(eqn: Equation) -> bool:
    return primitive_name(eqn) == "custom_jvp_call" and any(map(_is_integer, eqn.invars))


def _fails_on_integers(jaxpr: Jaxpr) -> bool:
    def slope(entries: jax.Array, *data: jax.Array) -> object:
        return jax.jvp(lambda at: jax.core.eval_jaxpr(jaxpr, (), at, *data), [entries], [entries])

    try:
        jax.eval_shape(slope, *(var.aval for var in jaxpr.invars))
    except (TypeError, ValueError, NotImplementedError) as error:
        return "float0" in str(error)  # any other fault is for the evaluator to explain
    return False
