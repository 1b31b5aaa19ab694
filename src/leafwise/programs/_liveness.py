"""Which inputs of a trace its outputs depend on."""

from collections.abc import Collection

from jax.interpreters.partial_eval import dce_jaxpr

from leafwise.programs._jaxprs import Jaxpr, variables
from leafwise.programs._primitives import primitive_name


def used_inputs(closed: Jaxpr, outputs: Collection[int] | None = None) -> list[bool]:
    """For each input of a closed jaxpr, whether any of these outputs needs it; by default, all."""
    _, used = _pruned(closed.jaxpr, outputs)
    return used[len(used) - len(closed.in_avals) :]


def used_pieces(jaxpr: Jaxpr, count: int) -> list[bool]:
    """For a trace that splits its first input in `count`, which pieces its first output needs."""
    pruned, used = _pruned(jaxpr, [0])
    if not used[0]:
        return [False] * count
    whole = pruned.invars[0]
    readers = [eqn for eqn in pruned.eqns if any(var is whole for var in eqn.invars)]
    if [(primitive_name(eqn), len(eqn.outvars)) for eqn in readers] != [("split", count)]:
        return [True] * count
    atoms = [*pruned.outvars, *(var for eqn in pruned.eqns for var in eqn.invars)]
    read = set(variables(atoms))
    return [piece in read for piece in readers[0].outvars]


def _pruned(jaxpr: Jaxpr, outputs: Collection[int] | None) -> tuple[Jaxpr, list[bool]]:
    return dce_jaxpr(jaxpr, [outputs is None or i in outputs for i in range(len(jaxpr.outvars))])
