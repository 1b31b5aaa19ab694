"""Whether some estimates are those of a given problem, as their costs must then show."""

import numpy as np

from leafwise.fitting.drivers import Task, coordinates, in_chunks
from leafwise.fitting.inference._estimates import Estimates
from leafwise.solvers import Array

SAME_COST = 1e-3
"""In squared standard errors. No conclusion could rest on a smaller change in a cost."""

MOST_OPAQUE_ROWS = 64
"""Every row is looked at, unless each takes calls of Python."""


def cost_slack(cost: Array, variance: Array, eps: float) -> Array:
    """By how much the same cost may differ when computed again. Sums lose some of their digits."""
    slack: Array = SAME_COST * variance + eps**0.7 * np.abs(cost)
    return slack


def has_other_costs(task: Task, rows: Array, found: Estimates) -> bool:
    """Whether these rows of a task cost something else at the values that were found for them."""
    objective, places = task.objective, np.flatnonzero(np.isfinite(found.cost) & ~found.is_exact)
    if task.problem.is_opaque:
        places = places[:: 1 + len(places) // MOST_OPAQUE_ROWS]
    before = found.cost * found.unit**2 if found.minimized is None else found.minimized
    variance = objective.variance(before, objective.dof(found.used, found.determined))
    slack = cost_slack(before, variance, task.problem.eps)

    def differs(some: Array, device: int) -> bool:
        function, lanes = task.read(rows[some], device)[0], np.arange(len(some))
        entries = found.values[some, : len(task.chart.domain[0])].T
        x, is_valid = coordinates(task, function, lanes, entries)
        function.omit_gaps(lanes, x)
        now = function.reported(lanes, function.value(lanes, x))
        is_valid &= (function.used(lanes) > 0) & np.isfinite(now)  # a limit may be 0 * log(0)
        return bool(np.any(is_valid & (np.abs(now - before[some]) > slack[some])))

    return any(in_chunks(task, places, differs))
