"""Vouch for a fit whose function was not written for JAX.

Its trace is compared with the function itself, at the start and at the answer. If it has no trace,
the precision of its differences is measured at both, and the solver is told.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend import core

from leafwise.fitting.results import MAX_NAMED, FitRecord, FitResult, faults, listed
from leafwise.fitting.tracing import (
    Inputs,
    Problem,
    domain_of,
    retraced,
    row_value,
    screened,
    start_of,
    starting_rows,
)
from leafwise.functions import Precision, Trust, holds, sampled
from leafwise.params import Selection
from leafwise.programs import interpreted, unchecked
from leafwise.solvers import Array, Status, finite_or_zero, or_one
from leafwise.tree import quoted

UNSPOILT, SPOILT = 0.01, 0.05
"""The most by which differences may have changed an error, as a share of it. Above the first,
better differences are taken. Above the second, the result says so."""

SLOPE_SHARE, ROUGHEST_SLOPE = 0.1, 1e-5
"""The solver is told this share of the slopes' error, since it allows for many roundings. With
more than the second number, it would take well determined directions for flat ones."""

NUDGE = 1e-4
"""A share of each entry that is far above rounding, and too small to leave a function's domain."""

NOISIER, MAX_FITS = 100, 2
"""A fit is repeated if the precision at its answer is this many times what was assumed, or if it is
in doubt and the precision is that much better."""

FitProblem = Callable[[Problem], FitResult[Any]]


class _Point(NamedTuple):
    """One fit's row and free entries. Beside where the fit went, the function may be undefined."""

    row: int
    entries: Array
    is_beside: bool = False

    def inputs(self, problem: Problem) -> list[Any]:
        """Those of the problem's trace."""
        return [self.entries.astype(problem.dtype), *(row_value(x, self.row) for x in problem.data)]


def verified(
    function: Callable[..., Any],
    inputs: Inputs,
    selection: Selection,
    solve: FitProblem,
    *,
    residuals: bool,
    order: int,
) -> FitResult[Any]:
    """Solve in the fastest way that proves right. `order` is that of the derivatives it needs."""
    for trust in Trust:
        problem = screened(function, inputs, selection, residuals=residuals, trust=trust)
        is_right = _tester(function, problem)
        if is_right(functools.partial(_at_and_beside_starts, problem)):
            result = _by_differences(problem, solve, order) if problem.is_opaque else solve(problem)
            if is_right(functools.partial(_at_and_beside_answers, result._record)):
                break
    return result


def _tester(
    function: Callable[..., Any], problem: Problem
) -> Callable[[Callable[[], list[_Point]]], bool]:
    """Tells whether the problem's trace is right at some points."""
    if not problem.calls.is_claim:
        return lambda points: True
    real = retraced(function, problem, problem.inputs, Trust.NONE)
    claim = core.ClosedJaxpr(problem.jaxpr, [])

    def is_right(point: _Point) -> bool:
        with contextlib.suppress(*(ArithmeticError, ValueError) * point.is_beside):
            return holds(claim, real.jaxpr, point.inputs(problem), point.inputs(real))
        return True

    return lambda points: all(map(is_right, points()))


def _starts(problem: Problem) -> list[_Point]:
    inputs, selection = problem.inputs, problem.selection
    every = np.arange(1 if inputs.rows is None else inputs.rows)
    rows = sampled(every if inputs.where is None else every[inputs.where.value]).tolist()
    return [
        _Point(i, start_of(inputs, selection, i)) for i in starting_rows(inputs, selection, rows)
    ]


def _at_and_beside_starts(problem: Problem) -> list[_Point]:
    """Starts are often 0 or 1, where a term or a factor that a trace has lost would not show."""
    for row, entries, _ in (points := _starts(problem))[:1]:
        lower, upper = domain_of(problem.inputs, problem.selection, row)
        step = NUDGE * or_one(np.abs(entries)) * (2 + np.sin(np.arange(len(entries))))
        back = np.minimum(step, (entries - lower) / 2)
        nudged = np.where(entries + step < upper, entries + step, entries - back)
        points.append(_Point(row, nudged, is_beside=True))
    return points


def _at_and_beside_answers(record: FitRecord) -> list[_Point]:
    """A fit may have stopped at an edge beyond which its trace is NaN and the function is not.

    So the rows that failed matter most.
    """
    points, batch = _answers(record), record.batch
    failed = np.flatnonzero(batch.began & (batch.estimates.status != Status.CONVERGED))
    for row in dict.fromkeys([*sampled(failed).tolist(), *(point.row for point in points)]):
        fit = record.rows(np.array([row]), with_factor=False)
        entries, errors = fit.estimates.values[0, : fit.layout.free_count], fit.estimates.errors
        step = NUDGE * np.maximum(np.abs(entries), 1)
        if errors is not None:
            step = np.where(errors[0, : len(step)] < np.inf, errors[0, : len(step)], step)
        lower, upper = (fit.domain[:, 0] + entries) / 2
        sides = (np.clip(entries + side * step, lower, upper) for side in (-1, 1))
        points += (_Point(row, x, is_beside=True) for x in sides)
    return points


def _answers(record: FitRecord) -> list[_Point]:
    if not (rows := sampled(np.flatnonzero(record.batch.began))).size:
        return []
    found = record.rows(rows, with_factor=False)
    return list(map(_Point, rows.tolist(), found.estimates.values[:, : found.layout.free_count]))


def _by_differences(problem: Problem, solve: FitProblem, order: int) -> FitResult[Any]:
    """A single sum of squares first tries one call for each slope. Most need no more."""
    try:
        if problem.outputs is None or problem.inputs.rows is not None:
            return _carefully(problem, solve, order, None)
        with _forward(problem):
            allowed = _measured(problem, _starts(problem), order, False)
            result = solve(_knowing(problem, allowed))
            if _needs_no_more(result._record, problem, allowed):
                return result
        return _carefully(problem, solve, order, result)
    finally:
        for differences in problem.calls.differences:
            differences.memo.clear()


def _carefully(
    problem: Problem, solve: FitProblem, order: int, last: FitResult[Any] | None
) -> FitResult[Any]:
    """With the best steps there are, and a warning if even those are not good enough."""
    found = _measured(problem, _answers(last._record) if last else _starts(problem), order, True)
    for _ in range(MAX_FITS):
        last = result = _carried_on(_knowing(problem, found), solve, last)
        record, allowed = result._record, found
        found = _measured(problem, _answers(record), order, True)
        doubts = list(_doubts(record, allowed.worst(found), order))
        is_noisier = found.value > NOISIER * max(allowed.value, problem.eps)
        least, most = sorted((found.derivative, allowed.derivative))
        has_changed = most > NOISIER * max(least, problem.eps)
        if not (is_noisier or (has_changed and (doubts or any(faults(record))))):
            break
    record = dataclasses.replace(record, doubts=(*record.doubts, *doubts))
    return FitResult(record, result._refitter)


@contextlib.contextmanager
def _forward(problem: Problem) -> Iterator[None]:
    for differences in problem.calls.differences:
        differences.is_careful = False
    try:
        yield
    finally:
        for differences in problem.calls.differences:
            differences.is_careful = True


def _measured(
    problem: Problem, points: Sequence[_Point], order: int, is_thorough: bool
) -> Precision:
    """The precision of the derivatives along the solver's coordinates."""
    chart, every = problem.selection.solver_chart, problem.calls.differences

    def derivatives(entries: jax.Array, *data: jax.Array) -> Any:
        def function(x: jax.Array) -> Any:
            return jax.core.eval_jaxpr(problem.jaxpr, [], chart.forward(x), *data)[0]

        return (jax.jacfwd(function) if order == 1 else jax.jacfwd(jax.jacfwd(function)))(
            chart.inverse(entries)
        )

    with contextlib.ExitStack() as stack, unchecked():
        for differences in every:
            stack.enter_context(differences.measuring(is_thorough=is_thorough))
        closed = jax.make_jaxpr(derivatives)(*(var.aval for var in problem.jaxpr.invars))
        for point in points:
            interpreted(closed, point.inputs(problem))
        return functools.reduce(Precision.worst, (x.measured or Precision() for x in every))


def _knowing(problem: Problem, precision: Precision) -> Problem:
    slope_eps = min(SLOPE_SHARE * precision.derivative, ROUGHEST_SLOPE)
    return problem._replace(eps=max(problem.eps, precision.value), slope_eps=slope_eps)


def _needs_no_more(record: FitRecord, problem: Problem, allowed: Precision) -> bool:
    found = record.estimates
    if found.status[0] == Status.MAX_STEPS:
        return True
    if found.status[0] != Status.CONVERGED or not record.has_errors:
        return False
    if found.is_exact[0] or found.undetermined.any():
        return False
    precision = _measured(problem, _answers(record), 1, False)
    error = max(precision.derivative, allowed.derivative) * _inflation(record).max()
    return not precision.unresolved and error <= UNSPOILT


def _carried_on(problem: Problem, solve: FitProblem, last: FitResult[Any] | None) -> FitResult[Any]:
    """A single fit goes on from where it last ended. A batch begins again."""
    if last is None or problem.inputs.rows is not None:
        return solve(problem)
    paths = (slot.path for slot in problem.selection.reference.slots)
    leaves = list(map(last._record.values.get, paths, problem.leaves))
    result = solve(problem._replace(leaves=leaves))
    return FitResult(_continued(last._record, result._record), result._refitter)


def _continued(first: FitRecord, second: FitRecord) -> FitRecord:
    """The second fit, with the steps and the other starts of the one that it carried on."""
    before, after = first.estimates, second.estimates
    found = after._replace(
        steps=before.steps + after.steps, agreeing=before.agreeing, rival=before.rival
    )
    assert first.history is not None
    assert second.history is not None
    later = second.history | {"step": second.history["step"] + before.steps[0]}
    history = {name: np.concatenate([first.history[name], x]) for name, x in later.items()}
    return dataclasses.replace(second, estimates=found, history=history, leaves=first.leaves)


def _inflation(record: FitRecord) -> Array:
    """How many times each free entry's error exceeds what it would be with the others held.

    An error in the slopes changes the entry's own error by up to this many times its share.
    """
    found, count = record.estimates, record.layout.free_count
    is_known = ~found.undetermined[:, :count, None] & ~found.at_bound[:, :count, None]
    factor = np.where(is_known, finite_or_zero(found.factor[:, :count]), 0)
    roots = factor / or_one(np.linalg.norm(factor, axis=-1, keepdims=True))
    inflation: Array = np.linalg.norm(np.linalg.pinv(roots), axis=-2)
    return inflation


def _doubts(record: FitRecord, precision: Precision, order: int) -> Iterator[str]:
    fix = "Make the function more precise, as with a tighter tolerance in an integrator."
    if names := ", ".join(map(quoted, sorted(precision.unresolved)[:MAX_NAMED])):
        yield (
            f"The function is too noisy or too abrupt to have a slope along "
            f"{names}, so the values and errors cannot be "
            f"trusted. {fix}"
        )
    for part in dict.fromkeys((record, record.batch)):
        if part.has_errors and part.layout.free_count and part.count:
            is_spoilt = (precision.derivative * _inflation(part) ** order > SPOILT).any(axis=0)
            if is_spoilt.any():
                flags = np.pad(is_spoilt, (0, len(part.layout.origins) - len(is_spoilt)))
                yield (
                    f"The function's own noise may have changed the errors of "
                    f"{listed(part.layout, flags)} by more than {SPOILT:.0%}. {fix}"
                )
