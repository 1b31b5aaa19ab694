"""Hand a traced problem to the method that suits it, and make the result."""

import functools
from typing import Any

import jax
import numpy as np

from leafwise.errors import LeafwiseValueError, _warn
from leafwise.fitting import _report
from leafwise.fitting._batch import solve_batch, starts
from leafwise.fitting._descent import solve_with_lbfgs, solve_with_optax
from leafwise.fitting._inputs import Input
from leafwise.fitting._mesh import Share
from leafwise.fitting._objective import Method
from leafwise.fitting._outcome import Outcome
from leafwise.fitting._placement import to_host
from leafwise.fitting._problem import Problem
from leafwise.fitting._profile import Rerun
from leafwise.fitting._progress import progress_bar
from leafwise.fitting._result import FitResult
from leafwise.fitting._single import bad_start, solve
from leafwise.fitting._solver import Settings
from leafwise.fitting._status import Status
from leafwise.tree import quoted

MAX_NEWTON = 200
"""The most coordinates for which a single `minimize` takes Newton steps from the start."""


def is_large(problem: Problem) -> bool:
    """Whether this is a single likelihood with too many coordinates for Newton steps."""
    single = problem.outputs is None and problem.inputs.rows is None
    return single and problem.selection.solver_chart.size > MAX_NEWTON


def run(
    problem: Problem, method: Method, settings: Settings, mesh: Any, progress: Any
) -> FitResult[Any]:
    """Solve, and warn at the line that called `fit` or `minimize`."""
    selection, inputs = problem.selection, problem.inputs
    start = selection.gather(problem.leaves).astype(problem.dtype)
    if all(inputs.model[entries.leaf].axis is None for entries in selection.free):
        selection.check_domain(start)
    mapped = {i: _rows_first(leaf) for i, leaf in enumerate(inputs.model) if leaf.axis is not None}
    if inputs.rows is None:
        # The result may be profiled long after the caller has reused these arrays.
        problem = problem._replace(data=[x._replace(value=_copied(x.value)) for x in problem.data])
        with progress_bar(progress, None) as advance:
            if method.optimizer is not None:
                solution = solve_with_optax(problem, method, start, settings)
            elif is_large(problem):
                solution = solve_with_lbfgs(problem, method, start, settings, advance)
            else:
                solution = solve(problem, method, start, settings)
        if solution.status == Status.NON_FINITE:
            raise bad_start(problem, method, start, settings)
    else:
        share = Share(inputs, mesh)
        with progress_bar(progress, share.rows) as advance:
            solution = solve_batch(problem, method, settings, share, advance)
    leaves = [mapped[i] if i in mapped else _copied(x) for i, x in enumerate(problem.leaves)]
    size = None if problem.outputs is None else problem.size
    method = method._replace(optimizer=None)
    outcome = Outcome(selection, leaves, frozenset(mapped), solution, method, size, inputs.doubts)
    if faults := list(_report.faults(outcome)):
        _warn("\n".join(faults), depth=2)
    rerun = functools.partial(_rerun, problem, start, settings, mapped)
    return FitResult(outcome, rerun, None if inputs.rows is None else np.arange(inputs.rows))


def _copied(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray) else value


def _rows_first(leaf: Input) -> Any:
    value = leaf.value
    if isinstance(value, jax.Array) and len(value.sharding.device_set) > 1:
        value = to_host(value)
    return np.moveaxis(value, leaf.axis, 0) if leaf.axis else value


def _rerun(problem: Problem, start: Any, settings: Settings, mapped: Any, row: Any) -> Rerun:
    if row is None:
        return Rerun(problem, start, settings)
    data = []
    for leaf in problem.data:
        value = leaf.value
        if not getattr(value, "is_fully_addressable", True):
            raise LeafwiseValueError(
                f"{quoted(leaf.path)} is spread over processes, so row {row} has no profile here.\n"
                "Fit that row alone, starting from result[i].model."
            )
        if leaf.axis is not None:
            value = np.moveaxis(np.asanyarray(value), leaf.axis, 0)[row, ...]
        data.append(leaf._replace(value=value, axis=None))
    (start,) = starts(problem, {leaf: rows[row : row + 1] for leaf, rows in mapped.items()}, 1)
    return Rerun(problem._replace(data=data), start, settings)
