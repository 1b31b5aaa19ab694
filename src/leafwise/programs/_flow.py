"""Follow an input through a trace, to see what becomes of it."""

import enum
import functools
import operator

import jax.numpy as jnp

from leafwise.programs._jaxprs import Equation, Jaxpr, Var, all_equations, interpret
from leafwise.programs._primitives import HOST_CALL, primitive_name

_CORNERED = frozenset(
    """abs clamp cond cummax cummin max min reduce_max reduce_min rem select_n sign sort
    top_k""".split()  # noqa: SIM905
) | {HOST_CALL}


def varies_with(jaxpr: Jaxpr, position: int) -> bool:
    """Whether an input reaches an output by way of floating or complex values alone."""

    def apply(eqn: Equation, varies: list[bool]) -> list[bool]:
        return [any(varies) and jnp.issubdtype(var.aval.dtype, jnp.inexact) for var in eqn.outvars]

    inputs = [i == position for i in range(len(jaxpr.invars))]
    return any(interpret(jaxpr, inputs, apply, lambda *_: False))


def meeting_order(jaxpr: Jaxpr) -> list[int]:
    """A trace's other inputs, in the order in which they first meet something made from its last.

    In a model of a curve, the abscissae meet the parameters before the weights and ordinates do.
    """
    last, met = len(jaxpr.invars) - 1, dict[int, None]()

    def apply(eqn: Equation, sources: list[set[int]]) -> list[set[int]]:
        reads = set[int]().union(*sources)
        if last in reads:
            met.update(dict.fromkeys(sorted(reads - {last})))
            reads = {last}
        return [reads] * len(eqn.outvars)

    interpret(jaxpr, [{i} for i in range(last + 1)], apply, lambda *_: set[int]())
    return list(met)


def has_corners(jaxpr: Jaxpr) -> bool:
    """Whether a trace has a step whose slope can jump."""
    return any(primitive_name(eqn) in _CORNERED for eqn in all_equations(jaxpr))


class _Origin(enum.Flag):
    """How an array comes from a column of n points.

    Attributes:
        COLUMN: It is still of shape (n, 1).
        ROW: It is the same n points in another shape.
        CROSSED: It is n by n, from the column and some other row.
        GRID: It is n by n, and that looks meant.
        TOTAL: It comes from one number that sums up a crossed array.
    """

    NONE = 0
    COLUMN = enum.auto()
    ROW = enum.auto()
    CROSSED = enum.auto()
    GRID = enum.auto()
    TOTAL = enum.auto()


def crosses_a_row(jaxpr: Jaxpr, position: int) -> bool:
    """Whether an input of shape (n, 1) broadcasts against a row, and the outputs keep all n * n.

    It does not count if the square looks meant: if the row is the column itself, or the square
    meets other data of its size, or one of its axes is summed away.
    """
    n = jaxpr.invars[position].aval.shape[0]

    def is_square(var: Var) -> bool:
        return bool(var.aval.size and var.aval.size % (n * n) == 0)

    def layout(var: Var, reads: _Origin) -> _Origin:
        if is_square(var):
            if reads & (_Origin.GRID | _Origin.ROW):
                return _Origin.GRID
            return _Origin.CROSSED if reads & (_Origin.COLUMN | _Origin.CROSSED) else _Origin.NONE
        if _Origin.COLUMN in reads and var.aval.shape == (n, 1):
            return _Origin.COLUMN
        if reads & (_Origin.COLUMN | _Origin.ROW) and var.aval.size == n:
            return _Origin.ROW
        return _Origin.TOTAL if _Origin.CROSSED in reads and var.aval.size == 1 else _Origin.NONE

    def apply(eqn: Equation, origins: list[_Origin]) -> list[_Origin]:
        reads = functools.reduce(operator.or_, origins, _Origin.NONE)
        # A matrix that multiplies the residuals, as weights do, is no grid of data.
        if _Origin.CROSSED in reads and primitive_name(eqn) == "dot_general":
            reads &= ~_Origin.GRID
        return [layout(var, reads) | (reads & _Origin.TOTAL) for var in eqn.outvars]

    inputs = [_Origin.GRID if is_square(var) else _Origin.NONE for var in jaxpr.invars]
    inputs[position] = _Origin.COLUMN
    outputs = interpret(jaxpr, inputs, apply, lambda *_: _Origin.NONE)
    return any(
        _Origin.CROSSED in origin or (_Origin.TOTAL in origin and var.aval.size == 1)
        for var, origin in zip(jaxpr.outvars, outputs, strict=True)
    )
