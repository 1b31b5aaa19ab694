"""Split a trace into stages, by how often its inputs change."""

import enum
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.extend import core

from leafwise.programs._dependence import is_cheap, sources_of
from leafwise.programs._jaxprs import Atom, Equation, Var, all_equations, excerpt, variables


class _Frequency(enum.IntEnum):
    ONCE = 0
    EACH_ROW = 1
    EACH_STEP = 2


class _Needed(NamedTuple):
    """The equations of a stage, and the values of earlier stages that they read."""

    eqns: list[Equation]
    reads: list[Var]


class Stage(NamedTuple):
    """Some equations of a trace.

    Attributes:
        shared: Which of the values that all rows share it reads.
        own: Which of a row's own values it reads.
    """

    jaxpr: core.Jaxpr
    shared: list[int]
    own: list[int]

    def __call__(self, *values: jax.Array) -> list[jax.Array]:
        """The outputs, from the shared values that it reads, the own ones, and any entries."""
        return list(jax.core.eval_jaxpr(self.jaxpr, [], *values))


class Stages(NamedTuple):
    """A trace in parts, so that no costly work is repeated for inputs that have not changed.

    The shared values are the inputs that all rows share, and then the outputs of `shared`. A row's
    own values are its inputs, and then the outputs of `own`.

    Attributes:
        first: Gives the trace's first output, from the free entries.
        rest: Gives its other outputs.
    """

    shared: Stage
    own: Stage
    first: Stage
    rest: Stage


def split(jaxpr: core.Jaxpr, mapped: Sequence[bool]) -> Stages:
    """Stage a trace whose first input is the free entries.

    `mapped` says which of the others vary from row to row.
    """
    entries, inputs = jaxpr.invars[0], jaxpr.invars[1:]
    labels = {var: _Frequency(varies) for var, varies in zip(inputs, mapped, strict=True)}
    with_effects = (var for eqn in jaxpr.eqns if eqn.effects for var in eqn.outvars)
    labels |= dict.fromkeys((entries, *with_effects), _Frequency.EACH_STEP)
    frequency = {
        var: max(each, default=_Frequency.ONCE) for var, each in sources_of(jaxpr, labels).items()
    }

    def needed(outputs: Sequence[Atom], stage: _Frequency, effects: bool = False) -> _Needed:
        wanted, eqns = dict.fromkeys(variables(outputs)), []
        for eqn in reversed(jaxpr.eqns):
            is_wanted = any(var in wanted for var in eqn.outvars)
            is_here = is_wanted and (frequency[eqn.outvars[0]] == stage or is_cheap(eqn))
            if is_here or (effects and eqn.effects):
                eqns.append(eqn)
                wanted |= dict.fromkeys(variables(eqn.invars))
        made = {var for eqn in eqns for var in eqn.outvars}
        return _Needed(eqns[::-1], [x for x in wanted if x not in made and x is not entries])

    def computed(reads: Sequence[Var], stage: _Frequency) -> list[Var]:
        return [var for var in dict.fromkeys(reads) if frequency[var] == stage and var not in given]

    given = set(inputs)
    first = needed(jaxpr.outvars[:1], _Frequency.EACH_STEP, effects=True)
    rest = needed(jaxpr.outvars[1:], _Frequency.EACH_STEP)
    made_own = computed(first.reads + rest.reads, _Frequency.EACH_ROW)
    own = needed(made_own, _Frequency.EACH_ROW)
    made_shared = computed(first.reads + rest.reads + own.reads, _Frequency.ONCE)
    values = [
        [var for var in inputs if frequency[var] == stage] + made
        for stage, made in ((_Frequency.ONCE, made_shared), (_Frequency.EACH_ROW, made_own))
    ]

    def part(found: _Needed, outputs: Sequence[Atom], *last: Var) -> Stage:
        reads = set(found.reads)
        places = [[i for i, var in enumerate(group) if var in reads] for group in values]
        invars = [*(var for group in values for var in group if var in reads), *last]
        return Stage(excerpt(jaxpr, found.eqns, invars, outputs), *places)

    return Stages(
        part(needed(made_shared, _Frequency.ONCE), made_shared),
        part(own, made_own),
        part(first, jaxpr.outvars[:1], entries),
        part(rest, jaxpr.outvars[1:], entries),
    )


def largest_array(jaxpr: core.Jaxpr) -> int:
    """How many entries the largest array that a trace computes or returns has."""
    made = (*jaxpr.outvars, *(var for eqn in all_equations(jaxpr) for var in eqn.outvars))
    return max((getattr(var.aval, "size", 1) for var in made), default=1)
