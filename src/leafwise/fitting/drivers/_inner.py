"""The inner problems of a shared fit: each row's own coordinates, at one shared point.

They are solved as a batch and then eliminated. A row with nothing in it thus wanders in a trust
region of its own, only a Schur complement is summed over threads and processes, and little but the
own coordinates is kept.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from leafwise.errors import LeafwiseValueError
from leafwise.fitting.drivers._diagnose import pinned_coordinates
from leafwise.fitting.drivers._fits import NOT_BEGUN, Fits, begin_fits, coordinates
from leafwise.fitting.drivers._iterate import iterate_normal_equations
from leafwise.fitting.drivers._minimize import PATIENCE
from leafwise.fitting.drivers._multistart import best_start
from leafwise.fitting.drivers._schedule import CHUNK_BYTES, CHUNK_ROWS, in_chunks
from leafwise.fitting.drivers._task import Options, Task
from leafwise.fitting.evaluators import (
    CostFunction,
    LocalRows,
    RowSource,
    SharedPoint,
    SharedTable,
    slot_places,
)
from leafwise.fitting.objectives import LeastSquares, Objective
from leafwise.fitting.tracing import SHARED, Problem, SharedProblem
from leafwise.solvers import (
    Array,
    Complement,
    Elimination,
    Incidence,
    NormalSchur,
    Orthogonal,
    ProjectedSchur,
    Schur,
    Spectral,
    Status,
    joined,
    just_inside,
    put,
    switched_off,
    take,
)

T = TypeVar("T")

INNER_TOLERANCE = 0.1
"""The share of the tolerance to which inner problems are solved, so that no error is felt."""

MAX_SQUARED = 32
"""In a row with more coordinates, it is quicker to project the Jacobian than to square it."""

COPIES = 4
"""About how many arrays the size of a row's derivatives its elimination holds at once."""


class InnerFits(NamedTuple):
    """Where each row's own coordinates ended, with the lanes last.

    Attributes:
        resting: Which are `pinned`, or else held where a slope remains, as on a kink. They do not
            follow the shared coordinates.
        has_run_off: Which rows have failed only in that a coordinate has lost its effect.
        confinement: For the errors alone: what each coordinate's bound adds to its curvature, for
            each squared unit of its slope.
    """

    x: Array
    pinned: Array
    resting: Array
    switched_off: Array
    status: Array
    has_run_off: Array
    confinement: Array | None = None


class Totals(NamedTuple):
    """The cost of the rows of every process, and how many rows and residuals count in it."""

    cost: float
    rows: float
    used: float


def _totals(function: CostFunction, fits: Fits, counts: Array) -> Totals:
    rows, costs = take((fits.rows, fits.state.at.cost), counts)
    cost = function.reported(rows, costs).sum() / function.cost.cost_share
    return Totals(cost, len(rows), function.used(rows).sum())


class Evaluation(NamedTuple):
    """The rows at one shared point, and their `complement` over the shared coordinates."""

    point: SharedPoint
    fits: InnerFits
    totals: Totals
    schur: Schur
    complement: Complement


class Eliminated(NamedTuple):
    """Some consecutive rows, of which only the `lanes` are finite and have been eliminated.

    Attributes:
        x: Each row's own coordinates and then its slots.
        starts: The entries that it was given to start from.
    """

    rows: Array
    function: CostFunction
    x: Array
    starts: Array
    lanes: Array
    costs: Array
    reads: Incidence
    elimination: Elimination
    complement: Complement


class InnerProblems:
    """This process's rows of a shared fit.

    Attributes:
        whole: The task of a row with all its entries free, which has the user's own names.
        local: That of its own coordinates and its slots.
        is_read: Which places of the table any row reads.
        quickest: The way to eliminate, unless it would lose digits that matter.
    """

    def __init__(
        self, problem: SharedProblem, objective: Objective, options: Options, share: LocalRows
    ) -> None:
        if share.summed(np.array(float(not share.rows))):
            raise LeafwiseValueError(
                f"Some processes would have none of the {share.total:,} rows.\nUse a smaller "
                "mesh, or none."
            )
        self.problem, self.objective, self.options, self.share = problem, objective, options, share
        self.rows, self.table = np.arange(share.rows), SharedTable(problem)
        self.own_size = problem.own.selection.solver_chart.size
        inner = options._replace(
            tolerance=INNER_TOLERANCE * options.tolerance, errors=False, starts=1
        )
        self.whole = Task(problem.whole, objective, inner, RowSource(problem.whole, share))
        self.local = self._task(problem.linearised, RowSource(problem.local, share))
        self.reads = Incidence(self._places(), problem.table_size)
        self.is_read = np.ones(self.reads.size, bool)
        if not self.reads.is_dense:
            self.is_read = share.summed(self.reads.summed(np.ones(self.reads.places.shape))) > 0
        eps = max(self.whole.criteria.eps, problem.whole.slope_eps)
        sums = np.finfo(self.local.evaluators[0].sum_dtype)
        precision = max(objective.precision(eps, np.finfo(problem.whole.dtype), sums)[0], eps**1.5)
        is_least_squares = isinstance(objective, LeastSquares)
        self.projected = ProjectedSchur(Orthogonal(eps, objective.terms))
        self.quickest: Schur = NormalSchur(Spectral(precision), is_least_squares)
        if is_least_squares and self.local.chart.size > MAX_SQUARED:
            self.quickest = self.projected

    def _task(self, problem: Problem, source: RowSource) -> Task:
        return Task(problem, self.objective, self.whole.options, source, parent=self.whole)

    @functools.cached_property
    def _own(self) -> Task:
        return self._task(self.problem.own, RowSource(self.problem.own, self.share))

    def _local_at(self, point: SharedPoint) -> Task:
        """Derivatives that are not finite are left to each row, which has rules for them."""
        task = self.local.with_data({SHARED: point.entries})
        if task.problem is not self.problem.local and not task.evaluators[0].is_finite:
            return self._task(self.problem.local, task.source).with_data({SHARED: point.entries})
        return task

    def _places(self) -> Array:
        problem = self.problem
        if problem.slots == problem.table_size:
            return np.broadcast_to(
                np.arange(problem.slots)[:, None], (problem.slots, len(self.rows))
            )
        task = self._task(problem.places, self.local.source)
        return joined(
            in_chunks(task, self.rows, lambda rows, device: slot_places(task.read(rows, device)[0]))
        )

    def summed(self, parts: Sequence[Any]) -> Array:
        """The sum over chunks and processes, which is the same in each of them."""
        summed: Array = self.share.summed(np.sum(parts, axis=0, dtype=float))
        return summed

    def evaluated(
        self, point: SharedPoint, near: InnerFits | None, schur: Schur, starts: int = 1
    ) -> Evaluation:
        """Solve every row at a shared point, from `near` or else from its own start."""
        if self.own_size:
            return self.reduced(point, self.solved(point, near, starts)[0], schur)
        none, status = np.zeros((0, len(self.rows)), bool), np.zeros(len(self.rows), np.int8)
        fits = near or InnerFits(none * 1.0, none, none, none, status, status != 0)
        return self.reduced(point, fits, schur)

    def solved(
        self, point: SharedPoint, near: InnerFits | None, starts: int = 1
    ) -> tuple[InnerFits, Totals]:
        """The inner problems alone, which is all that the cost needs."""
        task = self._own.with_options(starts=starts) if starts > 1 else self._own
        task = task.with_data({SHARED: point.entries})

        def solve(rows: Array, device: int) -> tuple[InnerFits, Totals]:
            function, entries = task.read(rows, device, starts)
            x, is_valid = coordinates(task, function, np.arange(len(rows)) * starts, entries)
            is_left_out = np.zeros(len(rows), bool)
            if near is not None:
                # A row that has been left out stays so, or the cost would jump when it joined.
                x, is_left_out = near.x[:, rows], np.isin(near.status[rows], NOT_BEGUN)
            fits = best_start(task, function, x, is_valid & ~is_left_out)[0]
            state, pinned = fits.state, pinned_coordinates(function, fits)
            status = np.where(is_valid & is_left_out, Status.NON_FINITE, state.status)
            is_off = switched_off(state, task.geometry) & ~pinned & pinned.any(axis=0)
            slope = (state.at.gradient / state.at.scale) ** 2
            resting = pinned | (slope > function.tolerances(state).significant)
            has_run_off = (status == Status.STALLED) & (fits.culprit >= 0)
            found = InnerFits(state.x, pinned, resting, is_off, status.astype(np.int8), has_run_off)
            return found, _totals(function, fits, fits.has_begun)

        fits, totals = zip(*in_chunks(task, self.rows, solve), strict=True)
        return joined(fits), Totals(*self.summed(totals))

    def verified_totals(self, point: SharedPoint, near: InnerFits) -> Totals:
        """The totals of just those rows that converge in the first compiled steps."""
        task = self._own.with_data({SHARED: point.entries})

        def solve(rows: Array, device: int) -> Totals:
            function, lanes, x = task.read(rows, device)[0], np.arange(len(rows)), near.x[:, rows]
            function.omit_gaps(lanes, x)
            fits = begin_fits(task, function, lanes, x, ~np.isin(near.status[rows], NOT_BEGUN))
            fits = iterate_normal_equations(task, function, fits, np.full(len(rows), PATIENCE))
            return _totals(function, fits, fits.is_verified)

        return Totals(
            *self.summed(in_chunks(task, self.rows, solve) if task.is_small else [(0,) * 3])
        )

    def reduced(
        self, point: SharedPoint, fits: InnerFits, schur: Schur, *, is_final: bool = False
    ) -> Evaluation:
        """Eliminate the own coordinates, and leave out any row that is not finite."""

        def reduce(pieces: Iterator[Eliminated]) -> tuple[Complement, Array, int]:
            sums, finite, used = list[Complement](), [], 0
            for piece in pieces:
                sums = [schur.added([*sums, piece.complement])]
                finite.append(piece.rows[piece.lanes])
                used += piece.function.used(piece.lanes).sum()
            return sums[0], np.concatenate(finite), used

        chunks = self.each_chunk(reduce, point, fits, schur, is_final=is_final)
        sums, finite, used = zip(*chunks, strict=True)
        every = (self.share.gathered(np.asarray(x, float)) for x in schur.added(sums))
        total = schur.added([Complement(*parts) for parts in zip(*every, strict=True)])
        counted = np.concatenate(finite)
        status = np.where(np.isin(fits.status, NOT_BEGUN), fits.status, np.int8(Status.NON_FINITE))
        fits = fits._replace(status=put(status, counted, fits.status[counted]))
        totals = Totals(float(total.cost), *self.summed([np.array([len(counted), sum(used)])]))
        return Evaluation(
            point, fits, totals, schur, self.table.chained(schur, total, point, is_final)
        )

    def each_chunk(
        self,
        work: Callable[[Iterator[Eliminated]], T],
        point: SharedPoint,
        fits: InnerFits,
        schur: Schur,
        *,
        is_final: bool,
    ) -> list[T]:
        """`work` of each chunk of rows, which comes in pieces that are small enough to hold.

        As in any fit, the final errors let the own coordinates leave their bounds.
        """
        task, most = self._local_at(point), self._piece_rows(schur, is_final)

        def chunk(rows: Array, device: int) -> T:
            pieces = np.array_split(rows, -(-len(rows) // most))
            return work(
                self._eliminated(task, device, some, point, take(fits, some), schur, is_final)
                for some in pieces
            )

        return in_chunks(task, self.rows, chunk, most=CHUNK_ROWS)

    def _piece_rows(self, schur: Schur, is_final: bool) -> int:
        """As many as fit in a chunk's memory, or else as make a sum over the table worthwhile."""
        size, terms, table = self.local.chart.size, self.objective.terms, self.reads.size
        is_projected = isinstance(schur, ProjectedSchur)
        entries = size * size * (not (is_projected and self.reads.is_dense))
        entries += size * terms * (is_projected or (is_final and self.objective.is_robust))
        entries += self.own_size * table * is_final
        data = sum(x.row_size for x in self.problem.whole.data if x.axis is not None)
        return max(1, max(CHUNK_BYTES // 8, (COPIES * table) ** 2) // (COPIES * entries + data))

    def _eliminated(
        self,
        task: Task,
        device: int,
        rows: Array,
        point: SharedPoint,
        fits: InnerFits,
        schur: Schur,
        is_final: bool,
    ) -> Eliminated:
        objective, (function, starts) = self.objective, task.read(rows, device)
        reads, lanes = self.reads.of(rows), np.arange(len(rows))
        x = np.concatenate([fits.x, point.table[reads.places]])
        function.check_cancelled()
        function.omit_gaps(lanes, x)
        # Otherwise the shared entries could lower the cost by making points NaN.
        is_spoilt = function.block.is_provisional | point.is_spoilt[reads.places].any(axis=0)
        lanes = lanes[~np.isin(fits.status, NOT_BEGUN) & ~is_spoilt & (function.used(lanes) > 0)]
        formula = objective.straight if is_final and not task.chart.is_flat else objective.normal
        if isinstance(schur, ProjectedSchur) and isinstance(objective, LeastSquares):
            formula = objective.jacobian
        bordered = np.zeros((len(x) + 1, len(x) + 1, 0))
        if lanes.size:
            bordered = formula(function.block, lanes, x[:, lanes])
        is_steep = ~np.isfinite(bordered.sum(axis=(0, 1))) & fits.pinned[:, lanes].any(axis=0)
        if (steep := lanes[is_steep]).size:  # they rest on a bound where the slope is infinite
            inside = just_inside(x[:, steep], function.geometry_of(steep), function.block.dtype)
            bordered = put(bordered, is_steep, formula(function.block, steep, inside))
        if not (is_finite := np.isfinite(bordered.sum(axis=(0, 1)))).all():
            lanes, bordered = take((lanes, bordered), is_finite)
        resting, reads = fits.resting[:, lanes], reads.of(lanes)
        if fits.confinement is not None:
            bordered = schur.stiffened(bordered, fits.confinement[:, lanes])
        found = schur.eliminate(bordered, reads, ~resting | is_final, resting)
        return Eliminated(rows, function, x, starts, lanes, bordered[-1, -1], reads, *found)
