"""The cost of all the rows as a function of the shared coordinates alone.

At each point every row's own coordinates are solved for, as a batch, and then eliminated. A row
with nothing in it thus wanders in a trust region of its own, only the shared block is summed over
threads and processes, and nothing but the own coordinates is kept between passes.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from leafwise.errors import LeafwiseValueError
from leafwise.fitting.drivers._diagnose import pinned_coordinates
from leafwise.fitting.drivers._fits import NOT_BEGUN, coordinates
from leafwise.fitting.drivers._multistart import best_start
from leafwise.fitting.drivers._schedule import in_chunks
from leafwise.fitting.drivers._task import Options, Task
from leafwise.fitting.evaluators import CostFunction, LocalRows, RowSource
from leafwise.fitting.objectives import Objective
from leafwise.fitting.tracing import SharedProblem
from leafwise.solvers import (
    Array,
    Complement,
    Elimination,
    Orthogonal,
    Status,
    eliminate,
    eliminate_roots,
    switched_off,
    take,
    triangle,
)

T = TypeVar("T")

OWN_TOLERANCE = 0.1
"""The share of the tolerance to which own coordinates are solved, so that no error is felt."""


class OwnFits(NamedTuple):
    """Where each row's own coordinates ended, with the lanes last.

    Attributes:
        resting: Which are `pinned`, or else held where a slope remains, as on a kink. They do not
            follow the shared coordinates.
        has_run_off: Which rows have failed only in that a coordinate has lost its effect.
    """

    x: Array
    pinned: Array
    resting: Array
    switched_off: Array
    status: Array
    has_run_off: Array


class Pass(NamedTuple):
    """The rows at one shared point. `left_out` counts those, of any process, not in `total`."""

    own: OwnFits
    total: Complement
    used: int
    left_out: int

    @property
    def has_roots(self) -> bool:
        """Whether the rows were eliminated in the slow way that loses no digits."""
        return self.total.root is not None


class Pool:
    """This process's rows of a shared fit.

    Attributes:
        order: The coordinates of a whole row, with the shared ones first.
        eps: The precision of a row's `H`.
        roots: The algebra of a row's root of `H`, if the objective has one.
    """

    def __init__(
        self, problem: SharedProblem, objective: Objective, options: Options, local: LocalRows
    ) -> None:
        self.problem, self.objective, self.local = problem, objective, local
        if local.summed(np.array(float(not local.rows))):
            raise LeafwiseValueError(
                f"Some processes would have none of the {local.total:,} rows.\nUse a smaller "
                "mesh, or none."
            )
        self.task = Task(problem.whole, objective, options, RowSource(problem.whole, local))
        sums, eps = self.task.evaluators[0].sum_dtype, self.task.criteria.eps
        is_shared = problem.is_shared[self.task.chart.nearest_entry]
        self.shared, self.order = int(is_shared.sum()), np.argsort(~is_shared, kind="stable")
        precision = objective.precision(eps, np.finfo(problem.whole.dtype), np.finfo(sums))[0]
        self.eps = max(precision, eps**1.5)
        self.roots = Orthogonal(eps, objective.terms) if objective.has_root else None
        if problem.own is not None:
            options = options._replace(tolerance=OWN_TOLERANCE * options.tolerance, errors=False)
            source = RowSource(problem.own, local)
            self._own_task = Task(problem.own, objective, options, source, parent=self.task)

    def each_chunk(self, work: Callable[[Array, int], T]) -> list[T]:
        """`work` of each chunk's rows and the number of its device, in order."""
        return in_chunks(self.task, np.arange(self.local.rows), work)

    def summed(self, parts: list[T], blank: T) -> T:
        """The sum over chunks and processes, which is the same in each of them."""
        total: T = jax.tree.map(
            lambda *x: self.local.summed(np.asarray(sum(x), float)), blank, *parts
        )
        return total

    def combined(self, parts: list[Complement]) -> Complement:
        """That of the rows of every chunk and process."""
        blank = Complement(*(0 * x for x in parts[0][:-1]))
        total = self.summed([part._replace(root=None) for part in parts], blank)
        if parts[0].root is None:
            return total
        own = triangle(np.concatenate([part.root for part in parts]))
        return total._replace(root=triangle(np.concatenate(self.local.gathered(own))))

    def visit(
        self, x: Array, entries: Array, near: OwnFits | None, *, has_roots: bool, starts: int = 1
    ) -> Pass:
        """Solve every row at these shared coordinates and entries, from `near` or its own start."""
        task = None
        if self.problem.own is not None:
            task = self._own_task.with_data(self.problem.shared_data(entries))
            task.options = task.options._replace(starts=starts)

        def work(rows: Array, device: int) -> tuple[OwnFits, Complement, tuple[int, int]]:
            own = self._solved(task, device, rows, near) if task else self._nothing(rows)
            if near is not None:
                before = near.status[rows]
                own = own._replace(status=np.where(np.isin(before, NOT_BEGUN), before, own.status))
            function, points, lanes, _ = self.whole_rows(device, rows, x, own)
            lanes, _, total = self.eliminated(
                function, points, lanes, own, has_roots, is_final=False
            )
            status = np.full(len(rows), Status.NON_FINITE, np.int8)
            status[lanes] = own.status[lanes]
            own = own._replace(
                status=np.where(own.status == Status.INVALID_START, own.status, status)
            )
            return own, total, (function.used(lanes).sum(), len(rows) - len(lanes))

        fits, totals, counts = zip(*self.each_chunk(work), strict=True)
        used, left_out = self.summed(list(counts), (0, 0))
        own = jax.tree.map(lambda *x: np.concatenate(x, axis=-1), *fits)
        return Pass(own, self.combined(list(totals)), int(used), int(left_out))

    def _nothing(self, rows: Array) -> OwnFits:
        none, status = np.zeros((0, len(rows)), bool), np.full(len(rows), Status.CONVERGED, np.int8)
        return OwnFits(none * 1.0, none, none, none, status, np.zeros(len(rows), bool))

    def _solved(self, task: Task, device: int, rows: Array, near: OwnFits | None) -> OwnFits:
        function, entries = task.read(rows, device, task.options.starts)
        x, is_valid = coordinates(
            task, function, np.arange(len(rows)) * task.options.starts, entries
        )
        if near is not None:
            # A row that has been left out stays so, or the cost would jump when it joined.
            x, is_valid = near.x[:, rows], is_valid & ~np.isin(near.status[rows], NOT_BEGUN)
        fits = best_start(task, function, x, is_valid)[0]
        state, pinned = fits.state, pinned_coordinates(function, fits)
        is_off = switched_off(state, task.geometry) & ~pinned & pinned.any(axis=0)
        slope = (state.at.gradient / state.at.scale) ** 2
        resting = pinned | (slope > function.tolerances(state).significant)
        has_run_off = (state.status == Status.STALLED) & (fits.culprit >= 0)
        return OwnFits(state.x, pinned, resting, is_off, state.status.astype(np.int8), has_run_off)

    def whole_rows(
        self, device: int, rows: Array, x: Array, own: OwnFits
    ) -> tuple[CostFunction, Array, Array, Array]:
        """The cost of some whole rows, their points, the lanes that began, and their starts."""
        function, entries = self.task.read(rows, device)
        points, lanes = np.empty((len(self.order), len(rows))), np.arange(len(rows))
        points[self.order[: self.shared]], points[self.order[self.shared :]] = x[:, None], own.x
        function.omit_gaps(lanes, points)
        # Otherwise the shared entries could lower the cost by making points NaN.
        is_whole = ~function.block.is_provisional & (function.used(lanes) > 0)
        return function, points, lanes[~np.isin(own.status, NOT_BEGUN) & is_whole], entries

    def eliminated(
        self,
        function: CostFunction,
        points: Array,
        lanes: Array,
        own: OwnFits,
        has_roots: bool,
        *,
        is_final: bool,
    ) -> tuple[Array, Elimination, Complement]:
        """Those of the lanes that are finite, and their elimination.

        As in any fit, the final errors are those that there would be without the bounds.
        """
        size, objective = len(self.order) + 1, self.objective
        order, x = np.append(self.order, size - 1), points[:, lanes]
        bordered = np.zeros((size, size, len(lanes)))
        if lanes.size and has_roots:
            at = objective.accurate(function.block, lanes, x)
            bordered[:-1], bordered[-1, -1] = at.matrix[:, order], at.cost
        elif lanes.size:
            is_straight = is_final and not self.task.chart.is_flat
            bordered_of = objective.straight if is_straight else objective.normal
            bordered = bordered_of(function.block, lanes, x)[order[:, None], order]
        if not (is_finite := np.isfinite(bordered.sum(axis=(0, 1)))).all():
            lanes, bordered = lanes[is_finite], take(bordered, is_finite)
        free = ~own.resting[:, lanes] | is_final
        if has_roots and self.roots:
            at = Orthogonal.quadratic(bordered)
            return lanes, *eliminate_roots(at, self.shared, free, self.roots)
        # A slope that remains at rest is no sign that a row has yet to converge.
        bordered[-1, self.shared : -1][own.resting[:, lanes]] = 0
        eliminated, total = eliminate(bordered, self.shared, free, self.eps)
        # A square of first derivatives is not bent by the gradient.
        return lanes, eliminated, total._replace(bent=total.bent * (not self.roots))
