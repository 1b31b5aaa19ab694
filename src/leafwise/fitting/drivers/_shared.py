"""One fit across many rows that share some entries."""

from typing import NamedTuple

import numpy as np

from leafwise.errors import LeafwiseValueError
from leafwise.fitting.drivers._fits import Fits, begin_fits, coordinates
from leafwise.fitting.drivers._minimize import minimize
from leafwise.fitting.drivers._multistart import SAME_MINIMUM, Ends, best_start
from leafwise.fitting.drivers._pool import Pass, Pool
from leafwise.fitting.drivers._pooled import Pooled, entries_at
from leafwise.fitting.drivers._task import Task
from leafwise.fitting.evaluators import CostFunction, RowSource, refusal
from leafwise.fitting.objectives import Likelihood
from leafwise.solvers import Array, Status, inward, is_blurred, take, well_inside

MAX_RENEWALS = 6
"""How often the shared entries are fitted again after rows find better minima."""


class SharedSolution(NamedTuple):
    """The fit of the shared coordinates, and the `last` pass over the rows."""

    task: Task
    function: CostFunction
    fits: Fits
    ends: Ends | None
    last: Pass


def solve_shared(pool: Pool, origin: Pass | None, held: Array, entries: Array) -> SharedSolution:
    """Fit from these shared entries, with the rows starting from `origin`."""
    common, options, first = pool.problem.common, pool.task.options, np.zeros(1, int)
    source, near = RowSource(common, None), origin
    plain = Task(common, Likelihood(), options, source, held=held)
    charted = plain.read(first)[0]
    x = coordinates(plain, charted, first, entries[:, None])[0]

    def visit(x: Array, near: Pass | None, *, has_roots: bool, starts: int = 1) -> Pass:
        at, own = entries_at(charted.block, plain.chart, x)[:, 0], near.own if near else None
        return pool.visit(x[:, 0], at, own, has_roots=has_roots, starts=starts)

    def sharpened(x: Array, found: Pass) -> Pass:
        is_needed = pool.roots and not found.has_roots and is_blurred(found.total, pool.eps)
        return visit(x, found, has_roots=True) if is_needed else found

    origin = pool.visit(x[:, 0], entries, near.own if near else None, has_roots=False)
    if origin.left_out == pool.local.total and inward(x, plain.geometry).any():
        x = well_inside(x, plain.geometry)
        origin = visit(x, near, has_roots=False)
    if origin.left_out == pool.local.total:
        raise _refusal(pool, x[:, 0], origin)
    _check_range(pool, x[:, 0], origin)
    origin, fits = sharpened(x, origin), None
    for _ in range(MAX_RENEWALS):
        pooled = Pooled(pool, origin)
        pooled.anchors[0] = x[:, 0].copy(), origin
        task = Task(
            common, pool.objective, options, source, held=held, cost=pooled, parent=pool.task
        )
        function = task.read(first, repeats=options.starts)[0]
        if fits is None:
            fits, ends = best_start(task, function, x, np.ones(1, bool))
        else:
            fresh = begin_fits(task, function, first, x)
            state = fresh.state._replace(steps=fits.state.steps)
            fits = minimize(task, function, fresh._replace(state=state, history=fits.history))
        x = fits.state.x
        last = pooled.at(function.block, fits.rows.item(), x[:, 0])
        if (origin := sharpened(x, last)) is not last:
            continue
        if options.starts > 1:
            origin = visit(x, last, has_roots=last.has_roots, starts=options.starts)
        fall = last.total.bordered[-1, -1] - origin.total.bordered[-1, -1]
        if not fall > SAME_MINIMUM * function.tolerances(fits.state).variance.item():
            return SharedSolution(task, function, fits, ends, last)
    assert fits is not None
    return SharedSolution(task, function, fits.ending(np.full(1, Status.STALLED)), ends, last)


def _check_range(pool: Pool, x: Array, first: Pass) -> None:
    """Refuse residuals whose squares underflow, since rows with other units could not be summed."""
    if not pool.task.read(np.zeros(1, int))[0].is_out_of_range(first.total.bordered[-1, -1]):
        return

    def largest(rows: Array, device: int) -> float:
        function, points = pool.whole_rows(device, rows, x, take(first.own, rows))[:2]
        found = function.largest_residuals(np.arange(len(rows)), points)
        return float(np.nan_to_num(found, posinf=0).max())

    if size := pool.local.summed(np.array(max(pool.each_chunk(largest)))):
        raise LeafwiseValueError(
            f"The residuals are about {size:.0e}, so a float cannot hold the sum of their squares."
            "\nGive the data, and the start, in a unit nearer to their size."
        )


def _refusal(pool: Pool, x: Array, first: Pass) -> LeafwiseValueError:
    if first.own.status[0] == Status.INVALID_START:
        return LeafwiseValueError(
            "No row can begin: the first starts outside its bounds, or is not finite.\n"
            "Check the data and the starting values."
        )
    rows = np.zeros(1, int)
    function, points = pool.whole_rows(0, rows, x, take(first.own, rows))[:2]
    function.block.keep |= function.block.is_provisional[:, None]
    why = refusal(function, pool.objective, points)
    return LeafwiseValueError(f"No row can begin. In the first: {why}")
