"""One fit across many rows that share some entries."""

import threading
from typing import Any, NamedTuple

import jax
import numpy as np

from leafwise.errors import LeafwiseValueError
from leafwise.fitting.drivers._estimates import (
    Estimates,
    described,
    entries_at,
    verdicts,
    with_errors,
)
from leafwise.fitting.drivers._fitting import settle
from leafwise.fitting.drivers._holding import Refitter
from leafwise.fitting.drivers._mesh import LocalRows
from leafwise.fitting.drivers._pool import Pass, Pool
from leafwise.fitting.drivers._pooled import Pooled
from leafwise.fitting.drivers._probes import MAX_SINGLY, both_ways, lowest_along, significant
from leafwise.fitting.drivers._rescaling import largest_residuals
from leafwise.fitting.drivers._search import Search, Stopped
from leafwise.fitting.drivers._several import SAME_MINIMUM, best_start, compared
from leafwise.fitting.drivers._starting import coordinates, refusal
from leafwise.fitting.drivers._steep_bounds import inward, well_inside
from leafwise.fitting.drivers._task import Options, Task
from leafwise.fitting.evaluators import Block, Evaluator
from leafwise.fitting.objectives import CovarianceFactor, Likelihood, Objective, SharedSandwich
from leafwise.fitting.tracing import SharedProblem
from leafwise.programs import unchecked
from leafwise.solvers import (
    RUNNING,
    Array,
    Complement,
    Curvature,
    Eigenbasis,
    Elimination,
    Status,
    is_blurred,
    joint_axes,
    lanes_first,
    or_one,
    put,
    take,
)

PARTING = np.array([0.3, 0.03])
"""Shares of its size by which a shared coordinate is moved, at the price of a pass for each."""

UNITS = 10.0 ** both_ways(np.arange(1, 13))
"""Factors by which a start may be out, as between seconds and picoseconds."""

MAX_RENEWALS = 6
"""How often the shared entries are fitted again after rows find better minima, or rates part."""


class SharedEstimates(NamedTuple):
    """`rows` has each row's own entries, along the directions of `common` and then its own."""

    common: Estimates
    rows: Estimates


def fit_shared(
    problem: SharedProblem, objective: Objective, options: Options, local: LocalRows
) -> tuple[SharedEstimates, Refitter, str]:
    """The estimates, the means to fit again, and which evaluator ran."""
    pool = Pool(problem, objective, options, local)
    entries = problem.common.selection.gather(problem.common.leaves).astype(problem.common.dtype)
    found, refitter = solve_shared(pool, None, np.zeros(pool.shared, bool), entries)
    return found, refitter, pool.evaluators[0].description


def solve_shared(
    pool: Pool, origin: Pass | None, held: Array, entries: Array
) -> tuple[SharedEstimates, Refitter]:
    """Fit from these shared entries, with the rows starting from `origin`."""
    common, options, first = pool.problem.common, pool.task.options, np.zeros(1, int)
    objective = pool.objective
    block = Block(Evaluator(common, Likelihood()), [], options.starts)
    plain = Task(common, Likelihood(), options, np.dtype(float), held)
    x, near = coordinates(plain, block, first, entries[:, None])[0], origin

    def visit(x: Array, near: Pass | None, *, has_roots: bool, starts: int = 1) -> Pass:
        at, own = entries_at(block, plain.chart, x)[:, 0], near.own if near else None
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
    steps, ends, origin = 0.0, None, sharpened(x, origin)
    for _ in range(MAX_RENEWALS):
        pooled = block.evaluator.objective = Pooled(pool, origin)
        pooled.anchors[0] = x[:, 0].copy(), origin
        task = Task(common, objective, options, np.dtype(float), held, pooled)
        task.traced = pool.task.traced
        search = Search(task, block, x.repeat(options.starts, axis=1))
        if ends is None and options.starts > 1:
            running = np.full(options.starts, RUNNING)
            rows, stopped, ends = best_start(search, running, options.starts, settle)
        else:
            rows = first
            stopped = settle(search, rows, search.begin(rows, x)._replace(steps=np.full(1, steps)))
        x, steps = stopped.state.x, stopped.state.steps.item()
        last = pooled.at(block, rows.item(), x[:, 0])
        if (origin := sharpened(x, last)) is not last:
            continue
        if options.starts > 1:
            origin = visit(x, last, has_roots=last.has_roots, starts=options.starts)
        fall = last.total.bordered[-1, -1] - origin.total.bordered[-1, -1]
        if fall > SAME_MINIMUM * search.tolerances(stopped.state).variance.item():
            continue
        if (x := _lower_point(pool, search, rows, stopped, last)) is None:
            break
        origin = visit(x, None, has_roots=last.has_roots)
    else:
        stopped = stopped._replace(state=stopped.state._replace(status=np.full(1, Status.STALLED)))
    found = _estimates(pool, search, rows, stopped, last, entries[:, None])
    if ends is not None:
        found = found._replace(common=compared(search, found.common, ends))
    pooled = Pooled(pool, last)
    pooled.is_anchored = True
    return found, SharedRefitter(
        common, objective, pooled, options, held, first, found.common.values
    )


def _lower_point(pool: Pool, search: Search, rows: Array, stopped: Stopped, last: Pass) -> Array:
    """One along some shared coordinate, if the fit is doubtful and there is one.

    Two rates that meet make their amplitudes one in every row, and hide the fall that parts them. A
    rate in the wrong unit has no effect.
    """
    state, (directions, kinds), geometry = stopped.state, stopped.loose, search.geometry
    may_have_met = 2 * last.total.unresolved > pool.local.total
    is_flat = ((directions != 0) & (kinds != Curvature.DETERMINED)).any(axis=1)
    is_doubtful = is_flat | may_have_met | (state.status == Status.STALLED)
    is_doubtful &= ~geometry.held & ~search.tolerances(state).is_least
    axes = np.eye(len(state.x))[..., None]
    places, size = np.flatnonzero(is_doubtful)[:MAX_SINGLY], or_one(geometry.size(state.x))
    lines = [(axes[i] * size, both_ways(PARTING)) for i in places]
    for i in places:
        scaled = axes[i] * np.where(state.x == 0, 1, state.x), UNITS - 1
        lines.append((axes[i], np.log(UNITS)) if geometry.curved[i] else scaled)
    for direction, distances in lines:
        cost, x = lowest_along(search, rows, state.x, direction, distances)
        if cost < state.at.cost - significant(search, state):
            return x
    return None


def _check_range(pool: Pool, x: Array, first: Pass) -> None:
    """Refuse residuals whose squares underflow, since rows with other units could not be summed."""
    if not pool.objective.is_out_of_range(first.total.bordered[-1, -1], pool.task.least_cost):
        return

    def largest(rows: Array, device: int) -> float:
        search = pool.whole_rows(device, rows, x, take(first.own, rows))[0]
        found = largest_residuals(search, np.arange(len(rows)), search.start)
        return float(np.nan_to_num(found, posinf=0).max())

    if size := pool.local.summed(np.array(max(pool.each_chunk(largest)))):
        raise LeafwiseValueError(
            f"The residuals are about {size:.0e}, so a float cannot hold the sum of their squares."
            "\nGive the data, and the start, in a unit nearer to their size."
        )


class SharedRefitter(Refitter):
    """Follow-up questions about shared entries are those of a single fit with a `Pooled` cost."""

    def refit_shared(self, places: Any, targets: Array) -> tuple[SharedEstimates, Refitter]:
        """As `refit`, with the rows' estimates too."""
        pooled, chart = self.cost, self.problem.selection.solver_chart
        assert isinstance(pooled, Pooled)
        entries = put(self.values[0], places, targets[0])[: len(chart.domain[0])]
        with unchecked():
            return solve_shared(
                pooled.pool, pooled.origin, self.held | np.isin(chart.entry_of, places), entries
            )


def _refusal(pool: Pool, x: Array, first: Pass) -> LeafwiseValueError:
    if first.own.status[0] == Status.INVALID_START:
        return LeafwiseValueError(
            "No row can begin: the first starts outside its bounds, or is not finite.\n"
            "Check the data and the starting values."
        )
    rows = np.zeros(1, int)
    search = pool.whole_rows(0, rows, x, take(first.own, rows))[0]
    search.block.keep |= search.is_provisional[:, None]
    return LeafwiseValueError(f"No row can begin. In the first: {refusal(search)}")


def _estimates(
    pool: Pool, search: Search, rows: Array, stopped: Stopped, last: Pass, given: Array
) -> SharedEstimates:
    objective, options, held = pool.objective, pool.task.options, search.task.held
    x = stopped.state.x
    status, culprit, pinned = verdicts(search, stopped)
    chunks = _Chunks(pool, x[:, 0], last, pinned)
    totals, counts = zip(*pool.each_chunk(chunks.sums), strict=True)
    determined, failures = pool.summed(list(counts), (0, np.zeros(len(Status))))
    bordered = Pooled(pool, last).bordered(pool.combined(list(totals)), x[:, 0], held)
    algebra = search.task.algebra
    axes = algebra.axes(algebra.quadratic(bordered[..., None]), ~held[:, None])
    axes = axes._replace(directions=np.where(held[:, None, None], 0, axes.directions))
    determined += np.count_nonzero(axes.kinds == Curvature.DETERMINED) - np.count_nonzero(held)
    cost, used = stopped.state.at.cost * objective.cost_share, np.full(1, last.used)
    # A row that can still fall leaves the whole short of its minimum. One on a saddle could not.
    for failure in (Status.STALLED, Status.MAX_STEPS):
        status = np.where((status == Status.CONVERGED) & (failures[failure] > 0), failure, status)
    is_given = np.isin(np.arange(len(given)), search.task.chart.entry_of[held])[:, None]
    values, at_bound = described(search, rows, x, pinned, given, is_given)
    common = Estimates.of_plain_fits(
        values.T, at_bound.T, cost, used, np.full(1, determined), stopped.state.steps, status
    )
    common = common._replace(
        culprit=np.where(culprit < 0, -1, search.task.chart.nearest_entry[culprit]),
        is_exact=search.tolerances(stopped.state).is_least,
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
            search,
            rows,
            x,
            common,
            CovarianceFactor(lanes_first(directions), axes.kinds.T, pinned.T),
        )
    return SharedEstimates(common, chunks.every_row())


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
    ) -> tuple[Search, Array, Array, Elimination, Complement]:
        pool, own = self.pool, take(self.own, rows)
        search, lanes, entries = pool.whole_rows(device, rows, self.x, own)
        return search, entries, *pool.eliminated(search, lanes, own, self.has_roots, is_final=True)

    def sums(self, rows: Array, device: int) -> Any:
        """The complement, how many own directions are determined, and the count of each status."""
        *_, eliminated, total = self._eliminated(rows, device)
        determined = np.count_nonzero(eliminated.axes.kinds == Curvature.DETERMINED)
        failed = self.own.status[rows][~self.own.has_run_off[rows]]
        return total, (determined, np.bincount(failed, minlength=len(Status)))

    def _joint(self, rows: Array, device: int) -> tuple[Array, Search, Array, Eigenbasis]:
        search, entries, lanes, eliminated, _ = self._eliminated(rows, device)
        directions, kinds = joint_axes(eliminated, self.axes, self.pool.eps)
        return entries, search, lanes, Eigenbasis(directions[np.argsort(self.pool.order)], kinds)

    def _layers(self, search: Search, lanes: Array, axes: Eigenbasis) -> Array:
        return self.pool.objective.sandwich_layers(
            search.block, lanes, search.start[:, lanes], axes
        )

    def sandwich_sums(self, rows: Array, device: int) -> Array:
        return SharedSandwich.sums(self._layers(*self._joint(rows, device)[1:]), self.pool.shared)

    def every_row(self) -> Estimates:
        """The estimates of the rows of every process."""
        local, lock, stored = self.pool.local, threading.Lock(), list[Estimates]()

        def store(rows: Array, device: int) -> None:
            found = self._row_estimates(rows, device)
            with lock:
                if not stored:
                    stored.append(
                        jax.tree.map(lambda x: np.empty((local.rows, *x.shape[1:]), x.dtype), found)
                    )
            jax.tree.map(lambda every, new: every.__setitem__(rows, new), stored[0], found)

        self.pool.each_chunk(store)
        every: Estimates = jax.tree.map(local.collect, stored[0])
        return every

    def _row_estimates(self, rows: Array, device: int) -> Estimates:
        pool, own = self.pool, take(self.own, rows)
        entries, search, lanes, axes = self._joint(rows, device)
        every, x, chart = np.arange(len(rows)), search.start, pool.task.chart
        has_begun, unordered = np.isin(every, lanes), np.argsort(pool.order)
        pinned = np.concatenate([self.pinned.repeat(len(rows), axis=1), own.pinned & has_begun])[
            unordered
        ]
        is_given = ~has_begun & ~pool.problem.is_shared[: len(entries), None]
        values, at_bound = described(search, every, x, pinned, entries, is_given)
        cost, determined = np.full(len(rows), np.nan), np.zeros(len(rows), int)
        if lanes.size:
            cost[lanes] = (
                pool.objective.normal(search.block, lanes, x[:, lanes])[-1, -1]
                * pool.objective.cost_share
            )
        determined[lanes] = np.count_nonzero(
            axes.kinds[pool.shared :] == Curvature.DETERMINED, axis=0
        )
        found = Estimates.of_plain_fits(
            values.T, at_bound.T, cost, search.used(every), determined, 0 * every, own.status
        )
        found.switched_off[:, chart.nearest_entry[pool.order[pool.shared :]]] = own.switched_off.T
        if pool.task.options.errors:
            if self.sandwich and lanes.size:
                axes = self.sandwich.row_axes(self._layers(search, lanes, axes), axes)
            sizes = np.where(axes.kinds == Curvature.DETERMINED, self.size, 1)
            directions = put(
                np.full((len(x), len(x), len(rows)), np.nan), lanes, axes.directions * sizes
            )
            kinds = np.zeros(x.shape, np.int8)
            kinds[: pool.shared], kinds[:, lanes] = self.axes.kinds, axes.kinds
            found = with_errors(
                search,
                every,
                x,
                found,
                CovarianceFactor(lanes_first(directions), kinds.T, pinned.T),
            )
        return found.only(np.flatnonzero(~pool.problem.is_shared))
