"""Which primitive an equation applies. Any library can make one, and call it what it likes."""

import jax
from jax import lax
from jax.extend import core
from jax.extend.core import primitives

_JAX_OWN = frozenset(
    found
    for module in (lax, primitives)
    for found in vars(module).values()
    if isinstance(found, core.Primitive)
)


HOST_CALL = "the primitive host_call"
"""What `primitive_name` says of a step that calls Python, which may do anything."""


def primitive_name(eqn: core.JaxprEqn) -> str:
    """The name of one of JAX's public primitives. Any other gets words that match no such name."""
    if eqn.primitive in _JAX_OWN:
        return eqn.primitive.name
    name = eqn.primitive.name
    if name == "call_hi_primitive":
        name = next((type(inner).__name__ for inner in eqn.params.values()), name)
    return f"the primitive {name}"


def expanded_search(eqn: core.JaxprEqn) -> core.ClosedJaxpr | None:
    """The steps of a `searchsorted`, in a version of JAX where that is one equation."""
    if primitive_name(eqn) != "the primitive SearchSorted":
        return None
    # Whoever made it, `expand` is what JAX itself would compile.
    expand = getattr(next(iter(eqn.params.values()), None), "expand", None)
    return expand and jax.make_jaxpr(expand)(*(var.aval for var in eqn.invars))
