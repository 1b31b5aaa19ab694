"""Split a trace into stages, by how often its inputs change."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from leafwise.programs._flow import variables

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
        latest = max((stage[var] for var in variables(eqn.invars)), default=0)
        stage |= dict.fromkeys(eqn.outvars, 2 if eqn.effects else latest)

    def needed(outputs: Sequence[Any], level: int) -> tuple[list[Any], list[Any]]:
        """The equations that `outputs` need at this stage, and the earlier values they read."""
        wanted, eqns = dict.fromkeys(variables(outputs)), []
        for eqn in reversed(jaxpr.eqns):
            here = eqn.primitive.name in _FREE or any(stage[v] == level for v in eqn.outvars)
            if (eqn.effects and level == 2) or (here and any(v in wanted for v in eqn.outvars)):
                eqns.append(eqn)
                wanted |= dict.fromkeys(variables(eqn.invars))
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
