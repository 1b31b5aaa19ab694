"""Integers that reach a derivative rule written for floats, as counts do in `xlogy`.

The tangent of an integer is a `float0`, on which such a rule fails when it does any arithmetic.
"""

from typing import Any

import jax
from jax.extend import core


def integers_to_cast(jaxpr: Any) -> list[int]:
    """The positions of the integer inputs that may keep a trace from being differentiated."""
    sources = {var: {i} for i, var in enumerate(jaxpr.invars) if _is_integer(var)}
    suspects: set[int] = set()
    for equation in jaxpr.eqns if sources else ():
        operands = (var for var in equation.invars if not isinstance(var, core.Literal))
        read = {i for var in operands for i in sources.get(var, ())}
        if read and _gives_a_rule_integers(equation):
            suspects |= read
        sources |= {var: read for var in equation.outvars if _is_integer(var)}
    return sorted(suspects) if suspects and _fails_on_integers(jaxpr) else []


def _is_integer(var: Any) -> bool:
    return getattr(getattr(var.aval, "dtype", None), "kind", None) in ("i", "u", "b")


def _gives_a_rule_integers(equation: Any) -> bool:
    if equation.primitive.name == "custom_jvp_call" and any(map(_is_integer, equation.invars)):
        return True
    inner = core.jaxprs_in_params(equation.params)
    return any(_gives_a_rule_integers(each) for jaxpr in inner for each in jaxpr.eqns)


def _fails_on_integers(jaxpr: Any) -> bool:
    def slope(entries: jax.Array, *data: jax.Array) -> Any:
        return jax.jvp(lambda at: jax.core.eval_jaxpr(jaxpr, (), at, *data), [entries], [entries])

    try:
        jax.eval_shape(slope, *(var.aval for var in jaxpr.invars))
    except (TypeError, ValueError, NotImplementedError) as error:
        return "float0" in str(error)  # any other fault is for the evaluator to explain
    return False
