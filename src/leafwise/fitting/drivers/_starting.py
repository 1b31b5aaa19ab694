"""From starting entries to a search, and why a fit could not begin."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.errors import LeafwiseValueError
from leafwise.fitting.drivers._omitting import omit_gaps
from leafwise.fitting.drivers._search import Search
from leafwise.fitting.drivers._task import Task
from leafwise.fitting.evaluators import Block
from leafwise.fitting.objectives import Formula, Reads, Row
from leafwise.solvers import RUNNING, Array, Status
from leafwise.tree import quoted

FAR = 1000.0
"""A coordinate for an entry that is held on the edge of its domain: `exp(-FAR)` is zero."""


def _located(row: Row, entries: jax.Array) -> list[jax.Array]:
    return [row.chart.inverse(entries), row.chart.contains(entries)]


def coordinates(task: Task, block: Block, rows: Array, entries: Array) -> tuple[Array, Array]:
    """The coordinates of some entries, and which lanes are within their domains and bounds."""
    if task.chart.is_flat:
        x, inside = entries.astype(float), np.isfinite(entries)
    else:
        x, inside = block.run(Formula(_located, Reads.TIES), rows, entries)
        x = np.nan_to_num(x.astype(float), nan=np.nan, posinf=FAR, neginf=-FAR)
        inside = inside.copy()
        inside[task.chart.entry_of[task.held]] = True
    geometry = task.geometry
    return x, inside.all(axis=0) & ((geometry.lower <= x) & (x <= geometry.upper)).all(axis=0)


def search_from(task: Task, block: Block, entries: Array) -> tuple[Search, Array]:
    """The search from these entries, and for each row `RUNNING` or why it cannot begin."""
    rows = np.arange(block.count)
    x, is_valid = coordinates(task, block, rows, entries)
    search = Search(task, block, x)
    if task.cost.omits:
        omit_gaps(search, rows, x)
    status = np.where(search.used(rows) > 0, RUNNING, Status.NON_FINITE)
    return search, np.where(is_valid, status, Status.INVALID_START)


def _outputs(row: Row, x: jax.Array) -> list[jax.Array]:
    return [row.at(x)]


def refusal(search: Search) -> LeafwiseValueError:
    """Why a single fit that was not finite at its start could not begin."""
    problem, rows, x = search.task.problem, np.zeros(1, int), search.start
    holders = [quoted(leaf.path) for leaf in problem.data if _has_gaps(leaf.value)]
    found = f" There are NaN, infinite or masked values in {holders[0]}." if holders else ""
    if not search.used(rows):
        return LeafwiseValueError(
            f"Every residual is NaN at the start.{found}\nCheck the data and the starting values."
        )
    ((outputs,),) = search.block.run(Formula(_outputs, is_long=True), rows, x)
    if (bad := np.flatnonzero(~np.isfinite(outputs))).size:
        said, fix = search.task.objective.not_finite(
            problem.residual_name(int(bad[0])), outputs[bad[0]], bad.size
        )
        return LeafwiseValueError(f"{said}{found}\n{fix}")
    search.block.is_guarded[:] = True
    slopes = search.task.objective.derivatives(
        search.block, rows, x, not search.task.options.is_first_order
    )
    if np.isfinite(slopes).all():
        return LeafwiseValueError(
            "The cost or its derivatives overflow at the start.\nStart closer, or rescale them."
        )
    # An infinite slope makes NaN of those that it meets, so it is the cause if there is one.
    is_bad = np.isinf(slopes) if np.isinf(slopes).any() else np.isnan(slopes)
    coordinate, position = np.argwhere(is_bad)[0]
    name, output = problem.selection.coordinate_names[coordinate], problem.residual_name(position)
    return LeafwiseValueError(
        f"The derivative of {output if problem.outputs is None else quoted(output)} with respect "
        f"to {quoted(name)} is not finite at the start.{found}\nStart away from singular points "
        "such as sqrt(0), or give it a bound there."
    )


def _has_gaps(value: Any) -> bool:
    if np.ma.is_masked(value):
        return True
    inexact = jnp.issubdtype(getattr(value, "dtype", type(value)), np.inexact)
    xp = jnp if isinstance(value, jax.Array) else np
    return bool(inexact and not xp.isfinite(value).all())
