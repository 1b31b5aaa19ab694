"""The estimates of one fit across many rows that share some entries."""

from typing import Any, NamedTuple

import jax
import numpy as np

from leafwise.fitting.drivers import (
    Options,
    Pass,
    Pool,
    Pooled,
    RowStore,
    SharedSolution,
    pinned_coordinates,
    solve_shared,
)
from leafwise.fitting.evaluators import CostFunction, LocalRows
from leafwise.fitting.inference._covariance import CovarianceFactor
from leafwise.fitting.inference._estimates import (
    Estimates,
    compared,
    culprit_entries,
    described,
    with_errors,
)
from leafwise.fitting.inference._refitting import Refitter
from leafwise.fitting.inference._sandwich import SharedSandwich
from leafwise.fitting.objectives import Objective
from leafwise.fitting.tracing import SharedProblem
from leafwise.programs import unchecked
from leafwise.solvers import (
    Array,
    Complement,
    Curvature,
    Eigenbasis,
    Elimination,
    Status,
    joint_axes,
    lanes_first,
    put,
    take,
)


class SharedEstimates(NamedTuple):
    """`rows` has each row's own entries, along the directions of `common` and then its own."""

    common: Estimates
    rows: Estimates
    history: dict[str, Array]


def fit_shared(
    problem: SharedProblem, objective: Objective, options: Options, local: LocalRows
) -> tuple[SharedEstimates, Refitter, str]:
    """The estimates, the means to fit again, and which evaluator ran."""
    pool = Pool(problem, objective, options, local)
    entries = problem.common.selection.gather(problem.common.leaves).astype(problem.common.dtype)
    found, refitter = _fitted(pool, None, np.zeros(pool.shared, bool), entries)
    return found, refitter, pool.task.description


def _fitted(
    pool: Pool, origin: Pass | None, held: Array, entries: Array
) -> tuple[SharedEstimates, Refitter]:
    solution = solve_shared(pool, origin, held, entries)
    found, task = _estimates(pool, solution, entries[:, None]), solution.task
    pooled = Pooled(pool, solution.last)
    pooled.is_anchored = True
    given = task.problem, task.objective, pooled, task.options, held
    return found, SharedRefitter(*given, np.zeros(1, int), found.common.values, pool.task)


class SharedRefitter(Refitter):
    """Follow-up questions about shared entries are those of a single fit with a `Pooled` cost."""

    def refit_shared(self, places: Any, targets: Array) -> tuple[SharedEstimates, Refitter]:
        """As `refit`, with the rows' estimates too."""
        pooled, chart = self.cost, self.problem.selection.solver_chart
        assert isinstance(pooled, Pooled)
        entries = put(self.values[0], places, targets[0])[: len(chart.domain[0])]
        with unchecked():
            return _fitted(
                pooled.pool, pooled.origin, self.held | np.isin(chart.entry_of, places), entries
            )


def _estimates(pool: Pool, solution: SharedSolution, given: Array) -> SharedEstimates:
    task, function, fits, ends, last = solution
    objective, options, held = pool.objective, task.options, task.held
    rows, x, status, block = fits.rows, fits.state.x, fits.state.status, function.block
    pinned = pinned_coordinates(function, fits)
    chunks = _Chunks(pool, x[:, 0], last, pinned)
    totals, counts = zip(*pool.each_chunk(chunks.sums), strict=True)
    determined, failures = pool.summed(list(counts), (0, np.zeros(len(Status))))
    bordered = Pooled(pool, last).bordered(pool.combined(list(totals)), x[:, 0], held)
    algebra = task.cost.algebra(task.criteria.eps)
    axes = algebra.axes(algebra.quadratic(bordered[..., None]), ~held[:, None])
    axes = axes._replace(directions=np.where(held[:, None, None], 0, axes.directions))
    determined += np.count_nonzero(axes.kinds == Curvature.DETERMINED) - np.count_nonzero(held)
    cost, used = fits.state.at.cost * objective.cost_share, np.full(1, last.used)
    # A row that can still fall leaves the whole short of its minimum. One on a saddle could not.
    for failure in (Status.STALLED, Status.MAX_STEPS):
        status = np.where((status == Status.CONVERGED) & (failures[failure] > 0), failure, status)
    is_given = np.isin(np.arange(len(given)), task.chart.entry_of[held])[:, None]
    values, at_bound = described(block, rows, x, pinned, given, is_given)
    common = Estimates.of_plain_fits(
        values.T, at_bound.T, cost, used, np.full(1, determined), fits.state.steps, status
    )
    common = common._replace(
        culprit=culprit_entries(task, fits),
        is_exact=function.tolerances(fits.state).is_least,
    )
    chunks.axes = axes
    chunks.size = objective.error_size(cost, used, objective.dof(used, determined), 1.0)
    if options.errors and objective.is_robust:
        chunks.sandwich = SharedSandwich.of(
            pool.summed(pool.each_chunk(chunks.sandwich_sums), np.zeros((2, len(x), len(x))))
        )
        axes = chunks.sandwich.common_axes(axes)
    if options.errors:
        directions = axes.directions * np.where(axes.kinds == Curvature.DETERMINED, chunks.size, 1)
        common = with_errors(
            block,
            rows,
            x,
            common,
            CovarianceFactor(lanes_first(directions), axes.kinds.T, pinned.T),
        )
    assert fits.history is not None
    common = compared(block, common, ends)
    return SharedEstimates(common, chunks.every_row(), fits.history[0].table())


class _Chunks:
    """The passes over the rows that follow the last step."""

    axes: Eigenbasis
    size: Array
    sandwich: SharedSandwich | None = None

    def __init__(self, pool: Pool, x: Array, last: Pass, pinned: Array) -> None:
        self.pool, self.x, self.own, self.pinned = pool, x, last.own, pinned
        self.has_roots = last.has_roots

    def _eliminated(
        self, rows: Array, device: int
    ) -> tuple[CostFunction, Array, Array, Array, Elimination, Complement]:
        pool, own = self.pool, take(self.own, rows)
        function, x, lanes, entries = pool.whole_rows(device, rows, self.x, own)
        found = pool.eliminated(function, x, lanes, own, self.has_roots, is_final=True)
        return function, x, entries, *found

    def sums(self, rows: Array, device: int) -> Any:
        """The complement, how many own directions are determined, and the count of each status."""
        *_, eliminated, total = self._eliminated(rows, device)
        determined = np.count_nonzero(eliminated.axes.kinds == Curvature.DETERMINED)
        failed = self.own.status[rows][~self.own.has_run_off[rows]]
        return total, (determined, np.bincount(failed, minlength=len(Status)))

    def _joint(
        self, rows: Array, device: int
    ) -> tuple[Array, CostFunction, Array, Array, Eigenbasis]:
        function, x, entries, lanes, eliminated, _ = self._eliminated(rows, device)
        directions, kinds = joint_axes(eliminated, self.axes, self.pool.eps)
        return (
            entries,
            function,
            x,
            lanes,
            Eigenbasis(directions[np.argsort(self.pool.order)], kinds),
        )

    def _layers(self, function: CostFunction, x: Array, lanes: Array, axes: Eigenbasis) -> Array:
        return self.pool.objective.sandwich_layers(function.block, lanes, x[:, lanes], axes)

    def sandwich_sums(self, rows: Array, device: int) -> Array:
        return SharedSandwich.sums(self._layers(*self._joint(rows, device)[1:]), self.pool.shared)

    def every_row(self) -> Estimates:
        """The estimates of the rows of every process."""
        found = RowStore[Estimates](self.pool.local.rows)
        self.pool.each_chunk(
            lambda rows, device: found.store(rows, self._row_estimates(rows, device))
        )
        every: Estimates = jax.tree.map(self.pool.local.collect, found.every)
        return every

    def _row_estimates(self, rows: Array, device: int) -> Estimates:
        pool, own = self.pool, take(self.own, rows)
        entries, function, x, lanes, axes = self._joint(rows, device)
        every, block, chart = np.arange(len(rows)), function.block, pool.task.chart
        has_begun, unordered = np.isin(every, lanes), np.argsort(pool.order)
        pinned = np.concatenate([self.pinned.repeat(len(rows), axis=1), own.pinned & has_begun])[
            unordered
        ]
        is_given = ~has_begun & ~pool.problem.is_shared[: len(entries), None]
        values, at_bound = described(block, every, x, pinned, entries, is_given)
        cost, determined = np.full(len(rows), np.nan), np.zeros(len(rows), int)
        if lanes.size:
            cost[lanes] = (
                pool.objective.normal(block, lanes, x[:, lanes])[-1, -1] * pool.objective.cost_share
            )
        determined[lanes] = np.count_nonzero(
            axes.kinds[pool.shared :] == Curvature.DETERMINED, axis=0
        )
        found = Estimates.of_plain_fits(
            values.T, at_bound.T, cost, function.used(every), determined, 0 * every, own.status
        )
        found.switched_off[:, chart.nearest_entry[pool.order[pool.shared :]]] = own.switched_off.T
        if pool.task.options.errors:
            if self.sandwich and lanes.size:
                axes = self.sandwich.row_axes(self._layers(function, x, lanes, axes), axes)
            sizes = np.where(axes.kinds == Curvature.DETERMINED, self.size, 1)
            directions = put(
                np.full((len(x), len(x), len(rows)), np.nan), lanes, axes.directions * sizes
            )
            kinds = np.zeros(x.shape, np.int8)
            kinds[: pool.shared], kinds[:, lanes] = self.axes.kinds, axes.kinds
            found = with_errors(
                block,
                every,
                x,
                found,
                CovarianceFactor(lanes_first(directions), kinds.T, pinned.T),
            )
        return found.only(np.flatnonzero(~pool.problem.is_shared))
