"""What tells one batch's problem from another's, in any process and under any release of JAX."""

import numpy as np

from leafwise.fitting._journal import Journal, Stage, digest
from leafwise.fitting.drivers import Task, coordinates
from leafwise.functions import sampled
from leafwise.programs import to_host
from leafwise.solvers import Array

NUDGE = 0.01
"""How far from its start a row is evaluated as well. At a start of 0 or 1, a term may not show."""


def stage_of(task: Task, journal: Journal) -> Stage:
    """The stage of the journal in which the task's rows are kept."""
    problem, options = task.problem, task.options
    selection, inputs = problem.selection, problem.inputs
    free = [inputs.model[leaf].value for leaf in selection.free_leaves]
    tied = [selection.names_of(link.target) for link in selection.links]  # type: ignore[arg-type]
    limits = [leaf.value for leaf in inputs.limits.values()]
    of_priors = inputs.priors.data if inputs.priors else []
    data = [leaf.value for leaf in problem.data[: len(problem.data) - len(limits) - len(of_priors)]]
    optimizer = options.optimizer is not None
    description = {
        "free or tied entries": str((selection.entry_names, tied)),
        "limits": digest([selection.solver_chart.domain, task.chart.curved, *limits]),
        "priors": digest(leaf.value for leaf in of_priors),
        "noise or loss": repr(task.objective),
        "options": repr(options._replace(optimizer=optimizer)),
        "starts": digest(map(_on_host, free)),
        "data, or in the arrays that its function reads": digest(map(_on_host, data)),
    }
    return journal.stage(description, _witness(task))


def _on_host(value: object) -> object:
    return value if getattr(value, "is_fully_addressable", True) else to_host(value)


def _witness(task: Task) -> Array:
    """The cost and its slopes for a few rows. No trace would show a change that Python hides."""
    every = np.arange(task.source.count)
    if not (rows := sampled(every[task.source.wanted(every)])).size:
        return np.zeros(0)
    (function, entries), lanes = task.read(rows), np.arange(len(rows))
    x, is_valid = coordinates(task, function, lanes, entries)
    x = np.where(is_valid, x, np.nan)
    function.omit_gaps(lanes, x)
    beside = function.inside(lanes, x + NUDGE * np.where(x, np.abs(x), 1))
    slope = function.gradient if task.options.is_first_order else function.slope
    return np.vstack([part for point in (x, beside) for part in slope(lanes, point)])
