"""Fit again with some entries held at other values, on the programs that the fit compiled."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from leafwise.errors import LeafwiseValueError
from leafwise.fitting.drivers import Options, Task, begin_fits, coordinates, in_chunks, run_fits
from leafwise.fitting.evaluators import CostFunction, LocalRows, QuadraticPenalty, RowSource
from leafwise.fitting.inference._estimates import Estimates, estimate_rows, physical
from leafwise.fitting.inference._recosting import has_other_costs
from leafwise.fitting.objectives import Cost, Objective, Priors
from leafwise.fitting.tracing import Problem
from leafwise.programs import unchecked
from leafwise.solvers import Array, Status
from leafwise.tree import quoted

T = TypeVar("T")


Quantity = Callable[[Array, Array], tuple[Array, Array]]
"""From which fits the lanes are, and their free and tied entries, to a function of the model and
its derivatives by those entries. The lanes are last."""


class HeldFits(NamedTuple):
    """The best fits at some values, with the lanes last.

    Attributes:
        values: The free and tied entries, and then any `Quantity`.
    """

    cost: Array
    values: Array
    has_converged: Array


class ProfileSolver:
    """Some rows, and the means to hold some of their `HeldFits.values`, at `places`, anywhere.

    An entry with a coordinate of its own is held exactly. Anything else is drawn by a penalty.
    """

    def __init__(
        self,
        task: Task,
        function: CostFunction,
        entries: Array,
        places: Array,
        quantity: Quantity | None,
    ) -> None:
        self._task, self._function, self._places = task, function, np.array(places)
        self._is_exact, self._quantity = np.isin(places, task.chart.entry_of), quantity
        self._rows = np.arange(function.block.count)
        self._start = coordinates(task, function, self._rows, entries)[0]
        function.omit_gaps(self._rows, self._start)

    @property
    def domain(self) -> Array:
        """The lower and upper limits of the free entries, with the rows last."""
        block, common = self._function.block, self._task.chart.domain
        own = common[..., None] if block.domain is None else block.domain
        return np.broadcast_to(own, (*common.shape, block.count))

    def extended(self, rows: Array, entries: Array) -> tuple[Array, Array]:
        """The entries and then any quantity, with the derivatives of those at our places."""
        slopes = np.arange(len(entries))[:, None] == self._places[:, None, None]
        slopes = np.broadcast_to(slopes, (len(self._places), *entries.shape)).astype(float)
        if self._quantity is None:
            return entries.astype(float), slopes
        value, slopes[self._places == len(entries)] = self._quantity(rows, entries)
        return np.concatenate([entries, value[None]], dtype=float), slopes

    def _drawn(self, rows: Array, x: Array) -> tuple[Array, Array]:
        values, slopes = self.extended(rows, physical(self._function.block, rows, x))
        return values[self._places[~self._is_exact]], slopes[~self._is_exact]

    def cost_at_start(self) -> Array:
        """That of every row at the entries that it was given, as a result reports it."""
        return self._function.reported(self._rows, self._function.slope(self._rows, self._start)[0])

    def at(self, rows: Array, near: Array, targets: Array, stiffness: Array) -> HeldFits:
        """Fit from the entries `near`, with a target and a stiffness for each place and lane."""
        task, function, exact = self._task, self._function, self._is_exact
        entries = near[: len(task.chart.domain[0])].copy()
        entries[self._places[exact]] = targets[exact]
        x = function.inside(rows, coordinates(task, function, rows, entries)[0])
        if not exact.all():
            by_row = np.zeros((2, np.count_nonzero(~exact), function.block.count))
            by_row[..., rows] = targets[~exact], stiffness[~exact]
            penalty = QuadraticPenalty(self._drawn, *by_row)
            function = dataclasses.replace(function, penalty=penalty)
        state = run_fits(task, function, begin_fits(task, function, rows, x)).state
        cost = self._function.slope(rows, state.x)[0] if function.penalty else state.at.cost
        cost = np.where((state.status == Status.NON_FINITE) | np.isnan(cost), np.inf, cost)
        values = self.extended(rows, physical(function.block, rows, state.x))[0]
        values[self._places[exact]] = targets[exact]
        return HeldFits(function.reported(rows, cost), values, state.status == Status.CONVERGED)


class Refitter(NamedTuple):
    """What it takes to solve the fits of a result again.

    Attributes:
        cost: What is minimised: the objective, or the reduced objective of a shared fit.
        held: Which coordinates the result itself holds.
        numbers: Which row of the data each fit is.
        values: The free and tied entries of the problem that each fit ended at, rows first.
        parent: The task of the rows of a shared fit.
    """

    problem: Problem
    objective: Objective
    cost: Cost
    options: Options
    held: Array
    numbers: Array
    values: Array
    parent: Task | None = None

    def rows(self, index: Array) -> "Refitter":
        """That of some of the fits."""
        return self._replace(numbers=self.numbers[index], values=self.values[index])

    def cost_of(self, fits: Array) -> Cost:
        """What is minimised in a block whose lanes are these fits."""
        return self.cost

    def _task(self, options: Options, places: Array, entries: Array) -> Task:
        problem, local = self.problem, None
        if any(differences.has_changed for differences in problem.calls.differences):
            raise LeafwiseValueError(
                "The function gives other values than it did in this fit, so something that it "
                "reads has changed.\nFit again, or restore the variables that it reads."
            )
        if problem.inputs.rows is not None:
            for leaf in problem.data:
                if not getattr(leaf.value, "is_fully_addressable", True):
                    raise LeafwiseValueError(
                        f"{quoted(leaf.path)} is spread over processes, so its rows cannot be "
                        "fitted again here.\nFit a row alone, starting from result[i].model."
                    )
            local = LocalRows(problem.inputs, None)
        chart = problem.selection.solver_chart
        held = self.held | np.isin(chart.entry_of, places)
        source = RowSource(problem, local).picking(self.numbers, entries[:, : len(chart.domain[0])])
        return Task(
            problem, self.objective, options, source, held=held, cost=self.cost, parent=self.parent
        )

    def profiling(
        self,
        places: Array,
        work: Callable[[Array, ProfileSolver], T],
        copies: int = 1,
        quantity: Quantity | None = None,
    ) -> list[T]:
        """`work` of each chunk of the fits in turn, with each of its rows `copies` times over."""
        options = Options(self.options.tolerance, self.options.max_steps, False, is_local=True)
        with unchecked():
            task = self._task(options, places, self.values)

            def chunk(rows: Array, device: int) -> T:
                function, entries = task.read(rows, device, copies)
                entries, fits = entries.repeat(copies, axis=1), rows.repeat(copies)
                function = dataclasses.replace(function, cost=self.cost_of(fits))
                of_lanes = quantity and (lambda lanes, values: quantity(fits[lanes], values))
                return work(rows, ProfileSolver(task, function, entries, places, of_lanes))

            return in_chunks(task, np.arange(task.source.count), chunk)

    def has_other_costs(self, found: Estimates) -> bool:
        """Whether our fits would cost something else than these, at these values."""
        with unchecked():
            task = self._task(self.options, np.zeros(0, int), self.values)
            return has_other_costs(task, np.arange(task.source.count), found)

    def first_fit(self) -> tuple[CostFunction, Array, Array]:
        """The first fit's cost function, its free entries, and its cost as the data now are."""
        task, rows = self._task(self.options, np.zeros(0, int), self.values), np.zeros(1, int)
        function, entries = task.read(rows)
        x = coordinates(task, function, rows, entries)[0]
        function.omit_gaps(rows, x)
        return function, entries[:, 0], function.reported(rows, function.slope(rows, x)[0])

    def refit(
        self, places: Array, targets: Array
    ) -> tuple["Refitter", Estimates, dict[str, Array] | None]:
        """The fits with these entries held, each of which has a coordinate of its own."""
        entries = self.values.copy()
        entries[:, places] = targets
        problem = self.problem
        if isinstance(priors := problem.inputs.priors, Priors):
            held = self.held | np.isin(problem.selection.solver_chart.entry_of, places)
            problem = dataclasses.replace(priors, held=int(held.sum())).put_in(problem)
        with unchecked():
            task = self._replace(problem=problem)._task(self.options, places, entries)
            found, history = estimate_rows(task)
        return self._replace(problem=problem, held=task.held, values=found.values), found, history
