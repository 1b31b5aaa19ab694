"""Hand a traced problem to the driver that suits it, and make the result."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from leafwise.fitting.drivers import (
    Batch,
    LocalRows,
    Options,
    Refitter,
    RowSource,
    Task,
    fit_one,
    progress_bar,
)
from leafwise.fitting.evaluators import Evaluator
from leafwise.fitting.objectives import Objective
from leafwise.fitting.results import EntryLayout, FitRecord, FitResult, warn_of_faults
from leafwise.fitting.tracing import Input, Problem
from leafwise.programs import to_host, unchecked


def run(
    problem: Problem,
    objective: Objective,
    options: Options,
    mesh: Mesh | None,
    progress: bool | None,
) -> FitResult[Any]:
    """Solve, and warn at the line that called `fit` or `minimize`."""
    selection, inputs = problem.selection, problem.inputs
    if all(inputs.model[entries.leaf].axis is None for entries in selection.free):
        selection.check_domain(selection.gather(problem.leaves).astype(problem.dtype))
    mapped = {i: _rows_first(leaf) for i, leaf in enumerate(inputs.model) if leaf.axis is not None}
    local = None if inputs.rows is None else LocalRows(inputs, mesh)
    if local is None:
        # The result may be profiled long after the caller has reused these arrays.
        problem = problem._replace(data=[x._replace(value=_copied(x.value)) for x in problem.data])
    with unchecked(), progress_bar(progress, local and local.rows) as advance:
        evaluators = [
            Evaluator(problem, objective, d) for d in (local.devices if local else [None])
        ]
        task = Task(problem, objective, options, evaluators[0].sum_dtype)
        if local is None:
            found = fit_one(task, evaluators[0], RowSource(problem, None))
        else:
            found = Batch(task, evaluators, RowSource(problem, local), advance).run()
            found = jax.tree.map(local.collect, found)
    record = FitRecord(
        layout=EntryLayout.of(selection),
        leaves=[mapped[i] if i in mapped else _copied(x) for i, x in enumerate(problem.leaves)],
        mapped=frozenset(mapped),
        estimates=found,
        shape=() if inputs.rows is None else (inputs.rows,),
        objective=objective,
        starts=options.starts,
        evaluator=max(evaluator.description for evaluator in evaluators),
        doubts=inputs.doubts,
        unread=problem.unread
        if found.undetermined is not None and found.undetermined.any()
        else (),
    )
    warn_of_faults(record, depth=2)
    numbers = np.arange(len(found.status))
    return FitResult(
        record, Refitter(problem, objective, options, task.held, numbers, found.values)
    )


def _copied(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value


def _rows_first(leaf: Input) -> Any:
    """A mapped leaf that the caller cannot change, unless it is a file that may not fit in memory."""
    value = leaf.value
    if isinstance(value, jax.Array) and len(value.sharding.device_set) > 1:
        value = to_host(value)
    value = np.moveaxis(value, leaf.axis, 0) if leaf.axis else value
    return value if isinstance(value, np.memmap) else _copied(value)
