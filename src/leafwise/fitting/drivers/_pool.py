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
from leafwise.fitting.drivers._estimates import told_from_noise, verdicts
from leafwise.fitting.drivers._fitting import settle
from leafwise.fitting.drivers._mesh import LocalRows
from leafwise.fitting.drivers._omitting import omit_gaps
from leafwise.fitting.drivers._probes import significant
from leafwise.fitting.drivers._reviving import switched_off
from leafwise.fitting.drivers._search import Search
from leafwise.fitting.drivers._several import best_start
from leafwise.fitting.drivers._sources import RowSource
from leafwise.fitting.drivers._starting import search_from
from leafwise.fitting.drivers._task import Options, Task
from leafwise.fitting.drivers._threads import chunk_rows, in_chunks
from leafwise.fitting.evaluators import Evaluator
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
    take,
    triangle,
)

T = TypeVar("T")

OWN_TOLERANCE = 0.1
"""The share of the tolerance to which own coordinates are solved, so that no error is felt."""

NOT_BEGUN = Status.NON_FINITE, Status.INVALID_START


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
        self.evaluators = [Evaluator(problem.whole, objective, device) for device in local.devices]
        sums = self.evaluators[0].sum_dtype
        self.task = Task(problem.whole, objective, options, sums)
        self._source = RowSource(problem.whole, local)
        is_shared = problem.is_shared[self.task.chart.nearest_entry]
        self.shared, self.order = int(is_shared.sum()), np.argsort(~is_shared, kind="stable")
        precision = objective.precision(
            self.task.eps, np.finfo(problem.whole.dtype), np.finfo(sums)
        )[0]
        self.eps = max(precision, self.task.eps**1.5)
        self.roots = Orthogonal(self.task.eps, objective.terms) if objective.has_root else None
        if problem.own is not None:
            options = options._replace(tolerance=OWN_TOLERANCE * options.tolerance, errors=False)
            self._own_task = Task(problem.own, objective, options, sums)
            self._own_source = RowSource(problem.own, local)
            self._own_task.cancelled = self.task.cancelled
            self._own_evaluators = [
                Evaluator(problem.own, objective, device) for device in local.devices
            ]

    def each_chunk(self, work: Callable[[Array, int], T]) -> list[T]:
        """`work` of each chunk's rows and the number of its device, in order."""
        most = chunk_rows(self.problem.whole, self.objective.terms) // self.task.options.starts
        return in_chunks(work, self.local.rows, most, len(self.evaluators), self.task.cancelled)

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
        evaluators = []
        if self.problem.own is not None:
            data = self.problem.shared_data(entries)
            evaluators = [evaluator.with_data(data) for evaluator in self._own_evaluators]

        def work(rows: Array, device: int) -> tuple[OwnFits, Complement, tuple[int, int]]:
            own = (
                self._solved(evaluators[device], rows, near, starts)
                if evaluators
                else self._nothing(rows)
            )
            if near is not None:
                before = near.status[rows]
                own = own._replace(status=np.where(np.isin(before, NOT_BEGUN), before, own.status))
            search, lanes, _ = self.whole_rows(device, rows, x, own)
            lanes, _, total = self.eliminated(search, lanes, own, has_roots, is_final=False)
            status = np.full(len(rows), Status.NON_FINITE, np.int8)
            status[lanes] = own.status[lanes]
            own = own._replace(
                status=np.where(own.status == Status.INVALID_START, own.status, status)
            )
            return own, total, (search.used(lanes).sum(), len(rows) - len(lanes))

        fits, totals, counts = zip(*self.each_chunk(work), strict=True)
        used, left_out = self.summed(list(counts), (0, 0))
        own = jax.tree.map(lambda *x: np.concatenate(x, axis=-1), *fits)
        return Pass(own, self.combined(list(totals)), int(used), int(left_out))

    def _nothing(self, rows: Array) -> OwnFits:
        none, status = np.zeros((0, len(rows)), bool), np.full(len(rows), Status.CONVERGED, np.int8)
        return OwnFits(none * 1.0, none, none, none, status, np.zeros(len(rows), bool))

    def _solved(
        self, evaluator: Evaluator, rows: Array, near: OwnFits | None, starts: int
    ) -> OwnFits:
        block, entries = self._own_source.read(evaluator, rows, starts)
        search, status = search_from(self._own_task, block, entries.repeat(starts, axis=1))
        lanes, x = np.arange(len(rows)) * starts, search.start
        if near is not None:
            # A row that has been left out stays so, or the cost would jump when it joined.
            status[np.isin(near.status[rows], NOT_BEGUN).repeat(starts)] = Status.INVALID_START
            x = x.copy()
            x[:, lanes] = near.x[:, rows]
            if self.objective.omits:
                omit_gaps(search, lanes, x[:, lanes])
        if starts > 1:
            search.start[:, lanes] = x[:, lanes]
            lanes, stopped, _ = best_start(search, status, starts, settle)
        else:
            stopped = settle(search, lanes, search.begin(lanes, x)._replace(status=status * 1.0))
        status, culprit, pinned = verdicts(search, stopped)
        status = told_from_noise(search, lanes, stopped.state.x, status, culprit)
        is_off = switched_off(search, stopped.state) & ~pinned & pinned.any(axis=0)
        x, at = stopped.state[:2]
        resting = pinned | ((at.gradient / at.scale) ** 2 > significant(search, stopped.state))
        has_run_off = (status == Status.STALLED) & (culprit >= 0)
        return OwnFits(x, pinned, resting, is_off, status.astype(np.int8), has_run_off)

    def whole_rows(
        self, device: int, rows: Array, x: Array, own: OwnFits
    ) -> tuple[Search, Array, Array]:
        """A search over all coordinates of some rows, the lanes that began, and their starts."""
        block, entries = self._source.read(self.evaluators[device], rows)
        points = np.empty((len(self.order), len(rows)))
        points[self.order[: self.shared]], points[self.order[self.shared :]] = x[:, None], own.x
        search, lanes = Search(self.task, block, points), np.arange(len(rows))
        has_begun = ~np.isin(own.status, NOT_BEGUN)
        if self.objective.omits:
            omit_gaps(search, lanes, points)
            # Otherwise the shared entries could lower the cost by making points NaN.
            has_begun &= ~search.is_provisional & (search.used(lanes) > 0)
        return search, lanes[has_begun], entries

    def eliminated(
        self, search: Search, lanes: Array, own: OwnFits, has_roots: bool, *, is_final: bool
    ) -> tuple[Array, Elimination, Complement]:
        """Those of the lanes that are finite, and their elimination.

        As in any fit, the final errors are those that there would be without the bounds.
        """
        size, objective = len(self.order) + 1, self.objective
        order, x = np.append(self.order, size - 1), search.start[:, lanes]
        bordered = np.zeros((size, size, len(lanes)))
        if lanes.size and has_roots:
            at = objective.accurate(search.block, lanes, x)
            bordered[:-1], bordered[-1, -1] = at.matrix[:, order], at.cost
        elif lanes.size:
            is_straight = is_final and not self.task.chart.is_flat
            bordered_of = objective.straight if is_straight else objective.normal
            bordered = bordered_of(search.block, lanes, x)[order[:, None], order]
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
