"""Hand a traced problem to the driver that suits it, and make the result."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from leafwise.fitting._identity import stage_of
from leafwise.fitting._journal import Journal, Stage
from leafwise.fitting._progress import progress_bar
from leafwise.fitting.drivers import Options, Task
from leafwise.fitting.evaluators import LocalRows, RowSource
from leafwise.fitting.inference import (
    Estimates,
    Refitter,
    estimate_rows,
    fit_shared,
    has_other_costs,
)
from leafwise.fitting.objectives import Objective, PenalizedSquares, Priors
from leafwise.fitting.results import (
    EntryLayout,
    FitRecord,
    FitResult,
    SharedRecord,
    apart_from_priors,
)
from leafwise.fitting.tracing import (
    Input,
    Problem,
    SharedProblem,
    check_start,
    explaining_gaps,
    with_shared,
)
from leafwise.programs import to_host, unchecked
from leafwise.solvers import Array, Status

SAME_VARIANCE = 1e-5
"""A change by this share in the data's weight moves no value by a visible part of its error."""

MAX_REWEIGHTINGS = 50
"""Each gains a digit or more, unless the priors contradict the data."""


def run(
    problem: Problem,
    objective: Objective,
    options: Options,
    mesh: Mesh | None,
    progress: bool | None,
    journal: Journal | None,
) -> FitResult[Any]:
    """Solve a single fit or a batch. What is suspect about it is in the record."""
    _check_start(problem)
    local = None if problem.inputs.rows is None else LocalRows(problem.inputs, mesh)
    if local is None:
        # The result may be profiled long after the caller has reused these arrays.
        problem = problem._replace(data=[x._replace(value=_copied(x.value)) for x in problem.data])
    with unchecked(), explaining_gaps(problem.inputs):
        task = Task(problem, objective, options, RowSource(problem, local))
        found, history = _estimated(task, progress, stage_of(task, journal) if journal else None)
        found = jax.tree.map(local.collect, found) if local else found
    record = _record(problem, objective, options, found, task.description)
    record = dataclasses.replace(record, history=history)
    numbers = np.arange(record.count)
    return FitResult(
        apart_from_priors(record, problem, objective, numbers),
        Refitter(problem, objective, objective, options, task.held, numbers, found.values),
    )


def _estimated(
    task: Task, progress: bool | None, stage: Stage | None
) -> tuple[Estimates, dict[str, Array] | None]:
    finished = [(x.pop("rows"), Estimates(**x)) for x in stage.finished()] if stage else []
    if stage and any(has_other_costs(task, *piece) for piece in finished):
        raise stage.refusal("the rows of another fit, whose function gives other values")
    wanted = int(task.source.wanted(np.arange(task.source.count)).sum())
    left = max(wanted - sum(len(rows) for rows, _ in finished), 0)
    with (
        progress_bar(progress, left if task.is_batch else None) as advance,
        stage.keeping() if stage else contextlib.nullcontext(lambda rows: None) as keep,
    ):

        def report(rows: Array, found: Estimates) -> None:
            keep({"rows": rows, **found._asdict()})
            advance(len(rows))

        return estimate_rows(task, report, finished)


def run_shared(
    whole: Problem,
    shared: str | Sequence[str],
    objective: Objective,
    options: Options,
    mesh: Mesh | None,
    progress: bool | None,
) -> FitResult[Any]:
    """As `run`, for rows that share some entries.

    The rows' costs must add. So each takes an equal part of a shared entry's prior, and all weigh
    their data by one variance. The fit is repeated until both are those that it finds itself.
    """
    problem, priors = with_shared(whole, shared), whole.inputs.priors
    if not isinstance(priors, Priors):
        return _run_shared(problem, objective, options, mesh, progress)
    priors = priors.sharing(problem.is_shared, whole.selection)
    priors = dataclasses.replace(priors, rows=whole.inputs.rows or 1)
    if isinstance(objective, PenalizedSquares):
        objective = dataclasses.replace(objective, is_pooled=True)
    is_estimated = isinstance(objective, PenalizedSquares) and objective.scale_errors
    limits = np.finfo(priors.dtype)
    for _ in range(MAX_REWEIGHTINGS):
        problem = with_shared(priors.put_in(whole), shared)
        result = _run_shared(problem, objective, options, mesh, progress)
        record, variance = result._record, priors.variance
        rows = int(record.batch.began.sum())
        if is_estimated and record.dof is not None and record.dof[0] > 0:
            # Data that weigh far too little are lost in the rounding of the priors' cost.
            least = max(variance * float(limits.eps) ** 0.5, float(limits.tiny / limits.eps))
            variance = float(max(record.cost[0] / record.dof[0], least))
        is_same = abs(variance / priors.variance - 1) <= max(SAME_VARIANCE, options.tolerance)
        is_exact = record.estimates.is_exact[0] and variance < priors.variance
        if rows == priors.rows and (is_same or is_exact):
            return result
        priors = dataclasses.replace(priors, rows=rows, variance=variance)
    found = record.estimates._replace(status=np.full_like(record.estimates.status, Status.STALLED))
    return FitResult(dataclasses.replace(record, estimates=found), result._refitter)


def _run_shared(
    problem: SharedProblem,
    objective: Objective,
    options: Options,
    mesh: Mesh | None,
    progress: bool | None,
) -> FitResult[Any]:
    whole, common = problem.whole, problem.common
    _check_start(whole)
    _check_start(common)
    with unchecked(), explaining_gaps(whole.inputs), progress_bar(progress, None):
        found, refitter = fit_shared(problem, objective, options, LocalRows(whole.inputs, mesh))
    rows = _record(whole, objective, options, found.rows, found.evaluator)
    own = dataclasses.replace(rows, layout=rows.layout.only(~problem.is_shared))
    single = _record(
        common._replace(inputs=common.inputs._replace(doubts=rows.doubts)),
        objective,
        options,
        found.common,
        found.evaluator,
    )
    record = SharedRecord(
        **vars(dataclasses.replace(single, unread=whole.unread, history=found.history)),
        own=own,
        inheritance=found.inheritance,
    )
    return FitResult(apart_from_priors(record, whole, objective, np.arange(own.count)), refitter)


def _check_start(problem: Problem) -> None:
    check_start(problem.inputs, problem.selection, problem.leaves, problem.dtype)


def _record(
    problem: Problem, objective: Objective, options: Options, found: Estimates, evaluator: str
) -> FitRecord:
    inputs = problem.inputs
    mapped = {i: _rows_first(leaf) for i, leaf in enumerate(inputs.model) if leaf.axis is not None}
    is_undetermined = found.undetermined is not None and found.undetermined.any()
    return FitRecord(
        layout=EntryLayout.of(problem.selection),
        leaves=[mapped[i] if i in mapped else _copied(x) for i, x in enumerate(problem.leaves)],
        mapped=frozenset(mapped),
        estimates=found,
        shape=() if inputs.rows is None else (inputs.rows,),
        objective=objective.of_data if isinstance(objective, PenalizedSquares) else objective,
        starts=options.starts,
        evaluator=evaluator,
        doubts=inputs.doubts,
        unread=problem.unread if is_undetermined else (),
        selection=problem.selection,
        row_limits={} if inputs.rows is None else {i: x.value for i, x in inputs.limits.items()},
        labels=None if inputs.rows is None else inputs.labels,
        is_x64=jax.dtypes.canonicalize_dtype(float) == np.float64,
    ).blanked()


def _copied(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value


def _rows_first(leaf: Input) -> Any:
    """A mapped leaf that the caller cannot change, unless it is a file, which may be huge."""
    value = leaf.value
    if isinstance(value, jax.Array) and len(value.sharding.device_set) > 1:
        value = to_host(value)
    value = np.moveaxis(value, leaf.axis, 0) if leaf.axis else value
    return value if isinstance(value, np.memmap) else _copied(value)
