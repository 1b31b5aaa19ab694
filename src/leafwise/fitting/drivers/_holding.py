"""Fit again with some entries held at other values, on the programs that the fit compiled."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from leafwise.errors import LeafwiseValueError
from leafwise.fitting.drivers._batch import Batch
from leafwise.fitting.drivers._estimates import Estimates, physical, verdicts
from leafwise.fitting.drivers._fitting import fit_one
from leafwise.fitting.drivers._mesh import LocalRows
from leafwise.fitting.drivers._review import solve
from leafwise.fitting.drivers._search import Search
from leafwise.fitting.drivers._sources import RowSource
from leafwise.fitting.drivers._springs import Spring
from leafwise.fitting.drivers._starting import coordinates, search_from
from leafwise.fitting.drivers._task import Options, Task
from leafwise.fitting.drivers._threads import chunk_rows, in_chunks
from leafwise.fitting.evaluators import Evaluator
from leafwise.fitting.objectives import Cost, Objective
from leafwise.fitting.tracing import Problem
from leafwise.programs import unchecked
from leafwise.solvers import Array, Status
from leafwise.tree import quoted

T = TypeVar("T")


class HeldFits(NamedTuple):
    """The best fits at some values. `values` has the free and tied entries, with the lanes last."""

    cost: Array
    values: Array
    has_converged: Array


class Holder:
    """Some rows, and the means to hold the entries at `places` anywhere.

    An entry with a coordinate of its own is held exactly. Any other is drawn by a spring.
    """

    def __init__(self, search: Search, places: Array) -> None:
        self._search, self._places = search, np.array(places)
        search.may_scan[:] = False  # a profile follows one valley
        self._is_exact = np.isin(places, search.task.chart.entry_of)

    def cost(self, rows: Array, x: Array) -> Array:
        """The cost as a result reports it."""
        search = self._search
        cost = search.slope(rows, x)[0]
        return cost * search.objective.cost_share * search.block.unit[rows] ** 2

    def cost_at_start(self) -> Array:
        """That of every row at the entries that it was given."""
        return self.cost(np.arange(self._search.block.count), self._search.start)

    def at(self, rows: Array, near: Array, targets: Array, stiffness: Array) -> HeldFits:
        """Fit from the entries `near`, with a target and a stiffness for each place and lane."""
        search, exact = self._search, self._is_exact
        entries = near[: len(search.task.chart.domain[0])].copy()
        entries[self._places[exact]] = targets[exact]
        x = search.inside(coordinates(search.task, search.block, rows, entries)[0])
        search.start[:, rows] = x
        if not exact.all():
            by_row = np.zeros((2, np.count_nonzero(~exact), search.block.count))
            by_row[..., rows] = targets[~exact], stiffness[~exact]
            search.spring = Spring(self._places[~exact].astype(float), *by_row)
        stopped = solve(search, rows, search.begin(rows, x))
        status, cost = verdicts(search, stopped)[0], stopped.state.at.cost
        cost = cost * search.objective.cost_share * search.block.unit[rows] ** 2
        if search.spring:
            search.spring = None
            cost = self.cost(rows, stopped.state.x)
        values = physical(search, rows, stopped.state.x).astype(float)
        values[self._places[exact]] = targets[exact]
        cost = np.where((status == Status.NON_FINITE) | np.isnan(cost), np.inf, cost)
        return HeldFits(cost, values, status == Status.CONVERGED)


class Refitter(NamedTuple):
    """What it takes to solve the fits of a result again.

    Attributes:
        cost: What is minimised: the objective, or the pooled rows of a shared fit.
        held: Which coordinates the result itself holds.
        numbers: Which row of the data each fit is.
        values: The free and tied entries of the problem that each fit ended at, rows first.
    """

    problem: Problem
    objective: Objective
    cost: Cost
    options: Options
    held: Array
    numbers: Array
    values: Array

    def rows(self, index: Array) -> "Refitter":
        """That of some of the fits."""
        return self._replace(numbers=self.numbers[index], values=self.values[index])

    def _prepared(
        self, options: Options, places: Array, entries: Array
    ) -> tuple[Task, Evaluator, RowSource]:
        problem, local = self.problem, None
        if problem.inputs.rows is not None:
            for leaf in problem.data:
                if not getattr(leaf.value, "is_fully_addressable", True):
                    raise LeafwiseValueError(
                        f"{quoted(leaf.path)} is spread over processes, so its rows cannot be "
                        "fitted again here.\nFit a row alone, starting from result[i].model."
                    )
            local = LocalRows(problem.inputs, None)
        evaluator = Evaluator(problem, self.cost, local.devices[0] if local else None)
        held = self.held | np.isin(problem.selection.solver_chart.entry_of, places)
        task = Task(problem, self.objective, options, evaluator.sum_dtype, held, self.cost)
        count = len(task.chart.domain[0])
        return task, evaluator, RowSource(problem, local).picking(self.numbers, entries[:, :count])

    def holding(
        self, places: Array, work: Callable[[Array, Holder], T], copies: int = 1
    ) -> list[T]:
        """`work` of each chunk of the fits in turn, with each of its rows `copies` times over."""
        options = self.options._replace(
            errors=False, starts=1, is_first_order=False, optimizer=None
        )
        with unchecked():
            task, evaluator, source = self._prepared(options, places, self.values)

            def chunk(rows: Array, device: int) -> T:
                block, entries = source.read(evaluator, rows, copies)
                search = search_from(task, block, entries.repeat(copies, axis=1))[0]
                return work(rows, Holder(search, places))

            most = chunk_rows(task.problem, task.objective.terms)
            return in_chunks(chunk, source.count, most, 1, task.cancelled)

    def refit(self, places: Array, targets: Array) -> tuple["Refitter", Estimates]:
        """The fits with these entries held, each of which has a coordinate of its own."""
        entries = self.values.copy()
        entries[:, places] = targets
        with unchecked():
            task, evaluator, source = self._prepared(self.options, places, entries)
            if self.problem.inputs.rows is None:
                found = fit_one(task, evaluator, source)
            else:
                found = Batch(task, [evaluator], source, lambda count: None).run()
        return self._replace(held=task.held, values=found.values), found
