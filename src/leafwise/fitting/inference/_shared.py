"""The estimates of one fit across many rows that share some entries."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.fitting.drivers import (
    Eliminated,
    Evaluation,
    InnerFits,
    InnerProblems,
    Options,
    ReducedObjective,
    RowAmongOthers,
    RowStore,
    SharedSolution,
    pinned_coordinates,
    solve_shared,
)
from leafwise.fitting.evaluators import LocalRows
from leafwise.fitting.inference._bounds import confined, confinement, stiffened
from leafwise.fitting.inference._covariance import CovarianceFactor
from leafwise.fitting.inference._estimates import (
    Estimates,
    compared,
    culprit_entries,
    described,
    with_errors,
)
from leafwise.fitting.inference._joint import (
    Inheritance,
    RobustRows,
    RowCovariance,
    SlotWeights,
    robust_mixing,
)
from leafwise.fitting.inference._refitting import Refitter
from leafwise.fitting.objectives import Cost, Formula, LeastSquares, Objective, Reads, Row
from leafwise.fitting.tracing import SharedProblem
from leafwise.programs import unchecked
from leafwise.solvers import Array, Curvature, Eigenbasis, Spectral, Status, lanes_first, put, take

T = TypeVar("T")


class SharedEstimates(NamedTuple):
    """What a shared fit found.

    Attributes:
        rows: Each row's own entries. Their `factor` has only the directions that move one row.
        inheritance: How they move along the directions of `common`, if errors were asked for.
    """

    common: Estimates
    rows: Estimates
    inheritance: Inheritance | None
    history: dict[str, Array]
    evaluator: str


class SharedRefitter(Refitter):
    """Questions about shared entries are those of a single fit of the reduced objective."""

    def refit_shared(self, places: Array, targets: Array) -> tuple[SharedEstimates, Refitter]:
        """As `refit`, with the rows' estimates too."""
        reduced, chart = self.cost, self.problem.selection.solver_chart
        assert isinstance(reduced, ReducedObjective)
        entries = put(self.values[0], places, targets[0])[: len(chart.domain[0])]
        held = self.held | np.isin(chart.entry_of, places)
        with unchecked():
            return _fitted(reduced.inner, reduced.origin.fits, held, entries)

    def of_rows(self, own: Array) -> tuple[Refitter, Array]:
        """That of each whole row among the others, given the rows' own entries.

        It comes with the places in a whole row of the shared entries.
        """
        reduced = self.cost
        assert isinstance(reduced, ReducedObjective)
        inner, is_shared = reduced.inner, reduced.inner.problem.is_shared
        values = np.empty((len(own), len(is_shared)))
        values[:, is_shared], values[:, ~is_shared] = self.values, own
        held = np.zeros(inner.whole.chart.size, bool)
        held[is_shared[inner.whole.chart.nearest_entry]] = self.held
        # A row judges its steps by the whole cost over its own degrees of freedom.
        options = self.options._replace(tolerance=self.options.tolerance / len(own) ** 0.5)
        numbers = np.arange(len(own))
        given = inner.problem.whole, self.objective, RowAmongOthers(reduced, numbers), options
        return _RowRefitter(*given, held, numbers, values, self.parent), np.flatnonzero(is_shared)


class _RowRefitter(Refitter):
    def cost_of(self, fits: Array) -> Cost:
        assert isinstance(self.cost, RowAmongOthers)
        return RowAmongOthers(self.cost, self.numbers[fits])


def fit_shared(
    problem: SharedProblem, objective: Objective, options: Options, local: LocalRows
) -> tuple[SharedEstimates, Refitter]:
    """The estimates, and the means to fit again."""
    common, inner = problem.common, InnerProblems(problem, objective, options, local)
    entries = common.selection.gather(common.leaves).astype(common.dtype)
    return _fitted(inner, None, np.zeros(common.selection.solver_chart.size, bool), entries)


def _fitted(
    inner: InnerProblems, near: InnerFits | None, held: Array, entries: Array
) -> tuple[SharedEstimates, Refitter]:
    solution = solve_shared(inner, near, held, entries)
    found, task = _estimates(inner, solution, entries), solution.task
    reduced = ReducedObjective(inner, solution.last, follows=False)
    given = task.problem, task.objective, reduced, task.options, held
    return found, SharedRefitter(*given, np.zeros(1, int), found.common.values, inner.whole)


def _estimates(inner: InnerProblems, solution: SharedSolution, given: Array) -> SharedEstimates:
    task, function, fits, ends, last = solution
    objective, held, state, block = task.objective, task.held, fits.state, function.block
    final = last  # unless a coordinate is resting, or a bijector may have bent a Hessian
    if inner.summed([last.fits.resting.sum()]) or not isinstance(objective, LeastSquares):
        final = inner.reduced(last.point, last.fits, last.schur, is_final=True)
    directions, kinds = _shared_axes(final, held, np.zeros(len(held)))
    determined = final.complement.determined + np.sum(kinds == Curvature.DETERMINED, keepdims=True)
    cost, used = state.at.cost * objective.cost_share, np.full(1, last.totals.used)
    pinned, is_given = pinned_coordinates(function, fits), np.zeros((len(given), 1), bool)
    is_given[task.chart.entry_of[held]] = True
    values, at_bound = described(block, fits.rows, state.x, pinned, given[:, None], is_given)
    status = _status_of_all(inner, state.status, last.fits)
    common = Estimates.of_plain_fits(
        values.T, at_bound.T, cost, used, determined, state.steps, status
    )._replace(culprit=culprit_entries(task, fits), is_exact=function.tolerances(state).is_least)
    size = objective.error_size(cost, used, objective.dof(used, determined), np.ones(1))
    if task.options.errors and not objective.is_robust:
        if inner.summed([np.count_nonzero(last.fits.pinned)]):
            confined_rows = last.fits._replace(confinement=confinement(last.fits.pinned, size**2))
            final = inner.reduced(last.point, confined_rows, last.schur, is_final=True)
        if pinned.any() or final.fits.confinement is not None:
            added = np.nan_to_num(confinement(pinned, size**2) * state.at.gradient**2)
            directions, kinds = _shared_axes(final, held, added[:, 0])
    added = np.zeros(pinned.shape)
    if task.options.errors and objective.is_robust:
        variance = objective.variance(cost, objective.dof(used, determined))
        added = np.nan_to_num(confinement(pinned, 1.0) * (state.at.gradient / variance) ** 2)
    joint = _JointFit(inner, final, CovarianceFactor(directions, kinds, pinned[:, 0]), size, added)
    if task.options.errors:
        shared = jax.tree.map(lambda x: x[None], joint.shared)
        common = with_errors(block, fits.rows, state.x, common, shared)
    assert fits.history is not None
    rows, inheritance, evaluator = joint.every_row()
    history = fits.history[0].table()
    return SharedEstimates(compared(block, common, ends), rows, inheritance, history, evaluator)


def _shared_axes(final: Evaluation, held: Array, added: Array) -> Eigenbasis:
    """The axes of the reduced objective, with this added to the diagonal of its `H`."""
    algebra, at = final.schur.algebra, final.schur.quadratic(final.complement, final.point.x, held)
    if isinstance(algebra, Spectral):
        axes = algebra.axes(stiffened(at, added[:, None]), ~held[:, None])
    else:
        axes = algebra.axes(at, ~held[:, None])
        axes = axes._replace(directions=confined(*axes, added[:, None]))
    directions, kinds = take(axes, 0)
    directions = np.where(held[:, None], 0, directions)
    return Eigenbasis(directions, np.where(directions.any(axis=0), kinds, np.int8(Curvature.FLAT)))


def _status_of_all(inner: InnerProblems, status: Array, own: InnerFits) -> Array:
    """A row that can still fall leaves the whole short of its minimum. One on a saddle cannot."""
    counts = inner.summed([np.bincount(own.status[~own.has_run_off], minlength=len(Status))])
    for failure in (Status.STALLED, Status.MAX_STEPS):
        status = np.where((status == Status.CONVERGED) & (counts[failure] > 0), failure, status)
    return status


@dataclasses.dataclass(frozen=True)
class _EntrySlopes:
    """The formula for the derivatives of a row's own entries, free and then tied."""

    own: int

    def __call__(self, row: Row, x: jax.Array) -> list[jax.Array]:
        def own_entries(x: jax.Array) -> jax.Array:
            entries = row.chart.forward(x)
            return jnp.concatenate([entries[: self.own], row.outputs(entries)])

        return [jax.jacfwd(own_entries)(x)]


class _JointFit:
    """The passes over the rows that follow the last step.

    Args:
        plain: The covariance of the shared coordinates, in units of `size` and with no sandwich.
        added: What bounds add to the diagonal of its inverse, after the sandwich.

    Attributes:
        shared: The covariance of the shared coordinates.
        table: That of the table, and below it any copy that a sandwich needs.
    """

    def __init__(
        self,
        inner: InnerProblems,
        final: Evaluation,
        plain: CovarianceFactor,
        size: Array,
        added: Array,
    ) -> None:
        self.inner, self.final, self.size = inner, final, size
        self.is_robust = inner.options.errors and inner.objective.is_robust
        table, mixings = plain.through(final.point.jacobian), [np.eye(len(plain.kinds))]
        if self.is_robust:
            layers = self._each_chunk(
                lambda pieces: sum(self._robust(p).layers(table) for p in pieces)
            )
            mixings = [*robust_mixing(inner.summed(layers), plain.kinds)]
        self.copies = [table.factor @ mixing for mixing in mixings]
        sizes = np.where(plain.kinds == Curvature.DETERMINED, size, 1)
        both = np.concatenate([plain.factor @ mixings[0], *self.copies]) * sizes
        both = confined(both[..., None], plain.kinds[:, None], added)[..., 0]
        self.shared = plain._replace(factor=both[: len(added)])
        self.table = table._replace(factor=both[len(added) :])

    def _each_chunk(self, work: Callable[[Iterator[Eliminated]], T]) -> list[T]:
        final = self.final
        return self.inner.each_chunk(work, final.point, final.fits, final.schur, is_final=True)

    def _robust(self, piece: Eliminated) -> RobustRows:
        objective = self.inner.objective
        assert isinstance(objective, LeastSquares)
        terms = objective.sandwich_terms(piece.function.block, np.arange(len(piece.rows)), piece.x)
        return RobustRows(piece.elimination, piece.reads, *(x[piece.lanes] for x in terms))

    def every_row(self) -> tuple[Estimates, Inheritance | None, str]:
        """The estimates of the rows of every process, and which code evaluated them."""
        found = RowStore[tuple[Estimates, SlotWeights | None]](len(self.inner.rows))

        def store(pieces: Iterator[Eliminated]) -> str:
            for piece in pieces:
                found.store(piece.rows, self._row_estimates(piece))
            return piece.function.block.evaluator.description

        evaluator = max(self._each_chunk(store), key=len)
        rows, weights = jax.tree.map(self.inner.share.collect, found.every)
        return rows, weights and Inheritance(weights, self.table), evaluator

    def _row_estimates(self, piece: Eliminated) -> tuple[Estimates, SlotWeights | None]:
        inner, function, lanes = self.inner, piece.function, piece.lanes
        own, every = take(self.final.fits, piece.rows), np.arange(len(piece.rows))
        has_begun, slots = np.isin(every, lanes), inner.problem.slots
        on_bound = self.table.at_bound[inner.reads.of(piece.rows).places]
        pinned = np.concatenate([own.pinned & has_begun, on_bound])
        free = len(piece.starts) - slots
        is_given = ~has_begun & (np.arange(free + slots) < free)[:, None]
        values, at_bound = (
            np.delete(x, np.s_[free : free + slots], axis=0).T
            for x in described(function.block, every, piece.x, pinned, piece.starts, is_given)
        )
        cost = put(np.full(len(every), np.nan), lanes, piece.costs * inner.objective.cost_share)
        kinds = put(np.zeros(own.x.shape, np.int8), lanes, piece.elimination.basis.kinds).T
        determined = np.sum(kinds == Curvature.DETERMINED, axis=1) * has_begun
        found = Estimates.of_plain_fits(
            values, at_bound, cost, function.used(every), determined, 0 * every, own.status
        )
        found.switched_off[:, inner.local.chart.nearest_entry[: len(own.x)]] = own.switched_off.T
        if not inner.options.errors:
            return found, None
        return self._with_errors(piece, found._replace(kinds=kinds), free)

    def _with_errors(
        self, piece: Eliminated, found: Estimates, free: int
    ) -> tuple[Estimates, SlotWeights]:
        local, block, count = self.inner.local, piece.function.block, len(piece.rows)
        slopes = np.broadcast_to(np.eye(free, len(piece.x)), (count, free, len(piece.x)))
        if not local.chart.is_flat or local.problem.selection.links:
            formula = Formula(_EntrySlopes(free), Reads.TIES)
            slopes = lanes_first(block.run(formula, np.arange(count), piece.x)[0])
        row = RowCovariance.plain(piece.elimination)
        if self.is_robust:
            row = self._robust(piece).covariance(self.copies[1])
        row = row.padded(piece.lanes, count)
        weights = row.slot_weights(
            slopes, self.inner.reads.of(piece.rows), self.final.schur.algebra.eps
        )
        sizes = np.where(found.kinds == Curvature.DETERMINED, self.size, 1)[:, None]
        alone = CovarianceFactor(row.factor * sizes, found.kinds, np.zeros(found.kinds.shape, bool))
        factor = alone.through(slopes[..., : self.inner.own_size]).factor.astype(block.dtype)
        found = found._replace(factor=factor)
        joint = Inheritance(weights, self.table).added_to(found)
        covariance = CovarianceFactor(joint.factor, joint.kinds, joint.at_bound)
        return found._replace(
            errors=covariance.errors(), undetermined=covariance.undetermined()
        ), weights
