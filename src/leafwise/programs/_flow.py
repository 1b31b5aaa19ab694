"""Follow an input through a trace, to see what becomes of it."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend import core

from leafwise.programs._primitives import HOST_CALL, primitive_name

_CORNERED = frozenset(
    """abs clamp cond cummax cummin max min reduce_max reduce_min rem select_n sign sort
    top_k""".split()  # noqa: SIM905
)


def variables(atoms: Sequence[Any]) -> list[Any]:
    """These operands or results, without the literals."""
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def varies_with(jaxpr: Any, position: int) -> bool:
    """Whether an input reaches an output by way of floating or complex values alone."""
    reached = {jaxpr.invars[position]}
    for eqn in jaxpr.eqns:
        if reached.intersection(variables(eqn.invars)):
            reached.update(v for v in eqn.outvars if jnp.issubdtype(v.aval.dtype, jnp.inexact))
    return bool(reached.intersection(variables(jaxpr.outvars)))


def meeting_order(jaxpr: Any) -> list[int]:
    """A trace's other inputs, in the order in which they first meet something made from its last.

    In a model of a curve, the abscissae meet the parameters before the weights and ordinates do.
    """
    last = len(jaxpr.invars) - 1
    sources = {var: {position} for position, var in enumerate(jaxpr.invars)}
    met = dict[int, None]()
    for eqn in jaxpr.eqns:
        reads = set[int]().union(*(sources[var] for var in variables(eqn.invars)))
        if last in reads:
            met |= dict.fromkeys(sorted(reads - {last}))
        sources |= dict.fromkeys(eqn.outvars, {last} if last in reads else reads)
    return list(met)


def has_corners(jaxpr: core.Jaxpr) -> bool:
    """Whether a trace has a step whose slope can jump."""
    names = {primitive_name(eqn) for eqn in jaxpr.eqns}
    return bool(names & {*_CORNERED, HOST_CALL}) or any(map(has_corners, core.subjaxprs(jaxpr)))


def crosses_a_row(jaxpr: Any, position: int) -> bool:
    """Whether an input of shape (n, 1) broadcasts against a row, and the outputs keep all n * n.

    It does not count if the square looks meant: if the row is the column itself, or the square
    meets other data of its size, or one of its axes is summed away.
    """
    column = jaxpr.invars[position]
    n = column.aval.shape[0]

    def is_square(var: Any) -> bool:
        return bool(var.aval.size and var.aval.size % (n * n) == 0)

    columns, turned, squares, totals = {column}, set[Any](), set[Any](), set[Any]()
    grids = set(filter(is_square, jaxpr.invars))
    for eqn in jaxpr.eqns:
        reads = set(variables(eqn.invars))
        # A matrix that multiplies the residuals, as weights do, is no grid of data.
        is_weighting = reads & squares and primitive_name(eqn) == "dot_general"
        meets_grid = reads & grids and not is_weighting
        for var in eqn.outvars:
            if reads & totals or (reads & squares and var.aval.size == 1):
                totals.add(var)
            if not is_square(var):
                if reads & columns and var.aval.shape == (n, 1):
                    columns.add(var)
                elif reads & (columns | turned) and var.aval.size == n:
                    turned.add(var)
            elif meets_grid or reads & turned:
                grids.add(var)
            elif reads & (columns | squares):
                squares.add(var)
    outputs = set(variables(jaxpr.outvars))
    return bool(outputs & squares or any(var.aval.size == 1 for var in outputs & totals))
