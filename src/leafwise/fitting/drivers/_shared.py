"""One fit across many rows that share some entries: an ordinary fit of the reduced objective."""

from typing import NamedTuple

import numpy as np

from leafwise.errors import LeafwiseValueError
from leafwise.fitting.drivers._fits import Fits, begin_fits, coordinates
from leafwise.fitting.drivers._inner import Evaluation, InnerFits, InnerProblems
from leafwise.fitting.drivers._minimize import run_fits
from leafwise.fitting.drivers._multistart import SAME_MINIMUM, StartOutcomes, best_start
from leafwise.fitting.drivers._reduced import ReducedObjective
from leafwise.fitting.drivers._schedule import in_chunks
from leafwise.fitting.drivers._task import Task
from leafwise.fitting.evaluators import CostFunction, RowSource, refusal
from leafwise.fitting.objectives import Likelihood
from leafwise.solvers import Array, Status, inward, well_inside

MAX_RENEWALS = 6
"""How often the shared entries are fitted again after rows find better minima."""

FIRST = np.zeros(1, int)


class SharedSolution(NamedTuple):
    """The fit of the shared coordinates, and the evaluation at which it ended."""

    task: Task
    function: CostFunction
    fits: Fits
    ends: StartOutcomes | None
    last: Evaluation


def solve_shared(
    inner: InnerProblems, near: InnerFits | None, held: Array, entries: Array
) -> SharedSolution:
    """Fit from these shared entries, with the rows starting from `near` or their own starts."""
    common, options = inner.problem.common, inner.options
    origin, fits = _sharpened(inner, _first_evaluation(inner, near, entries)), None
    for _ in range(MAX_RENEWALS):
        reduced, source = ReducedObjective(inner, origin, follows=True), RowSource(common, None)
        task = Task(
            common, inner.objective, options, source, held=held, cost=reduced, parent=inner.whole
        )
        function, x = task.read(FIRST, repeats=options.starts)[0], origin.point.x[:, None]
        if fits is None:
            fits, ends = best_start(task, function, x, np.ones(1, bool))
        else:
            fresh = begin_fits(task, function, FIRST, x)
            state = fresh.state._replace(steps=fits.state.steps)
            fits = run_fits(task, function, fresh._replace(state=state, history=fits.history))
        last = reduced.at(fits.rows.item(), fits.state.x[:, 0])
        if (origin := _sharpened(inner, last)) is not last:
            continue
        if options.starts > 1:
            origin = inner.evaluated(last.point, last.fits, last.schur, options.starts)
        fall = last.totals.cost - origin.totals.cost
        if not fall > SAME_MINIMUM * function.tolerances(fits.state).variance.item():
            return SharedSolution(task, function, fits, ends, last)
    assert fits is not None
    return SharedSolution(task, function, fits.ending(np.full(1, Status.STALLED)), ends, last)


def _sharpened(inner: InnerProblems, found: Evaluation) -> Evaluation:
    """The same point by projection, if that resolves a direction which squaring has blurred.

    A freedom that the data leave open is flat either way, so it changes nothing.
    """
    if not found.schur.may_lack_digits(found.complement):
        return found
    sharp = inner.reduced(found.point, found.fits, inner.projected)
    is_better = sharp.schur.resolved(sharp.complement) > found.schur.resolved(found.complement)
    return sharp if is_better else found


def _first_evaluation(inner: InnerProblems, near: InnerFits | None, entries: Array) -> Evaluation:
    """That at the start, or inside any bound on which no row can begin; or else an error."""
    common = inner.problem.common
    task = Task(common, Likelihood(), inner.options, RowSource(common, None))
    x = coordinates(task, task.read(FIRST)[0], FIRST, entries[:, None])[0]
    found = inner.evaluated(inner.table.at(x[:, 0]), near, inner.quickest)
    if not _has_begun(found) and inward(x, task.geometry).any():
        found = inner.evaluated(
            inner.table.at(well_inside(x, task.geometry)[:, 0]), near, inner.quickest
        )
    if not _has_begun(found):
        raise _refusal(inner, found)
    _check_range(inner, found)
    return found


def _has_begun(found: Evaluation) -> bool:
    return bool(found.totals.rows and np.isfinite(found.complement.matrix).all())


def _whole_rows(
    inner: InnerProblems, found: Evaluation, rows: Array, device: int
) -> tuple[CostFunction, Array]:
    """The user's own function for some rows, and their points in its coordinates."""
    is_shared = inner.problem.is_shared[inner.whole.chart.nearest_entry]
    x = np.empty((len(is_shared), len(rows)))
    x[is_shared], x[~is_shared] = found.point.x[:, None], found.fits.x[:, rows]
    return inner.whole.read(rows, device)[0], x


def _check_range(inner: InnerProblems, first: Evaluation) -> None:
    """Refuse residuals whose squares underflow, since rows with other units could not be summed."""
    if not inner.local.read(FIRST)[0].is_out_of_range(np.array(first.totals.cost)):
        return

    def largest(rows: Array, device: int) -> float:
        function, x = _whole_rows(inner, first, rows, device)
        function.omit_gaps(lanes := np.arange(len(rows)), x)
        return float(np.nan_to_num(function.largest_residuals(lanes, x), posinf=0).max())

    if size := inner.share.summed(np.array(max(in_chunks(inner.whole, inner.rows, largest)))):
        raise LeafwiseValueError(
            f"The residuals are about {size:.0e}, so a float cannot hold the sum of their squares."
            "\nGive the data, and the start, in a unit nearer to their size."
        )


def _refusal(inner: InnerProblems, first: Evaluation) -> LeafwiseValueError:
    if first.fits.status[0] == Status.INVALID_START:
        return LeafwiseValueError(
            "No row can begin: the first starts outside its bounds, or is not finite.\n"
            "Check the data and the starting values."
        )
    function, x = _whole_rows(inner, first, FIRST, 0)
    if inner.objective.omits:  # what the model itself makes NaN is the fault to be named
        absent, doubtful = function.gaps(FIRST, x)
        function.block.keep[:] = ~absent | doubtful
    why = refusal(function, inner.objective, x)
    return LeafwiseValueError(f"No row can begin. In the first: {why}")
