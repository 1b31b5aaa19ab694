"""Split a trace into stages, by how often its inputs change."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from leafwise.programs._flow import variables
from leafwise.programs._primitives import primitive_name

_CHEAP = frozenset(
    """abs add and broadcast_in_dim convert_element_type copy div eq ge gt integer_pow iota
    is_finite le lt max min mul ne neg not or reshape select_n slice square squeeze sub""".split()  # noqa: SIM905
)
"""Repeating one of these at each step costs less than storing its result, or compiling a stage."""


class _Often(enum.IntEnum):
    ONCE = 0
    EACH_ROW = 1
    EACH_STEP = 2


class Part(NamedTuple):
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

    shared: Part
    own: Part
    first: Part
    rest: Part


def split(jaxpr: core.Jaxpr, mapped: Sequence[bool]) -> Stages:
    """Stage a trace whose first input is the free entries.

    `mapped` says which of the others vary from row to row.
    """
    entries, inputs = jaxpr.invars[0], jaxpr.invars[1:]
    often = {var: _Often(varies) for var, varies in zip(inputs, mapped, strict=True)}
    often[entries] = _Often.EACH_STEP
    for eqn in jaxpr.eqns:
        latest = max((often[var] for var in variables(eqn.invars)), default=_Often.ONCE)
        often |= dict.fromkeys(eqn.outvars, _Often.EACH_STEP if eqn.effects else latest)

    def needed(outputs: Sequence[Any], stage: _Often, effects: bool = False) -> Any:
        """The equations that `outputs` need at this stage, and the earlier values they read."""
        wanted, eqns = dict.fromkeys(variables(outputs)), []
        for eqn in reversed(jaxpr.eqns):
            is_wanted = any(var in wanted for var in eqn.outvars)
            is_here = is_wanted and (often[eqn.outvars[0]] == stage or is_cheap(eqn))
            if is_here or (effects and eqn.effects):
                eqns.append(eqn)
                wanted |= dict.fromkeys(variables(eqn.invars))
        made = {var for eqn in eqns for var in eqn.outvars}
        return eqns[::-1], [var for var in wanted if var not in made and var is not entries]

    def computed(reads: Sequence[Any], stage: _Often) -> list[Any]:
        return [var for var in dict.fromkeys(reads) if often[var] == stage and var not in given]

    given = set(inputs)
    first = needed(jaxpr.outvars[:1], _Often.EACH_STEP, effects=True)
    rest = needed(jaxpr.outvars[1:], _Often.EACH_STEP)
    made_own = computed(first[1] + rest[1], _Often.EACH_ROW)
    own = needed(made_own, _Often.EACH_ROW)
    made_shared = computed(first[1] + rest[1] + own[1], _Often.ONCE)
    values = [
        [var for var in inputs if often[var] == stage] + made
        for stage, made in ((_Often.ONCE, made_shared), (_Often.EACH_ROW, made_own))
    ]

    def part(found: Any, outputs: Sequence[Any], *last: Any) -> Part:
        eqns, reads = found[0], set(found[1])
        places = [[i for i, var in enumerate(group) if var in reads] for group in values]
        invars = [*(var for group in values for var in group if var in reads), *last]
        effects = frozenset(effect for eqn in eqns for effect in eqn.effects)
        changes = {"invars": invars, "outvars": outputs, "eqns": eqns, "effects": effects}
        return Part(jaxpr.replace(constvars=[], **changes), *places)

    return Stages(
        part(needed(made_shared, _Often.ONCE), made_shared),
        part(own, made_own),
        part(first, jaxpr.outvars[:1], entries),
        part(rest, jaxpr.outvars[1:], entries),
    )


def is_cheap(eqn: core.JaxprEqn) -> bool:
    """Whether repeating an equation costs less than storing its result."""
    if not all(isinstance(getattr(var.aval, "dtype", None), np.dtype) for var in eqn.outvars):
        return True  # a random key cannot wait on the host
    if primitive_name(eqn) == "jit":
        return all(map(is_cheap, eqn.params["jaxpr"].eqns))
    return primitive_name(eqn) in _CHEAP


def largest_array(jaxpr: core.Jaxpr) -> int:
    """How many entries the largest array that a trace computes or returns has."""
    made = (*jaxpr.outvars, *(var for eqn in jaxpr.eqns for var in eqn.outvars))
    inner = map(largest_array, core.subjaxprs(jaxpr))
    return max((*(getattr(var.aval, "size", 1) for var in made), *inner), default=1)
