"""What stays the same for all the fits of a call."""

import copy
import functools
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from leafwise.fitting.evaluators import (
    SIZES,
    CompiledSteps,
    CostFunction,
    Evaluator,
    RowBlock,
    RowSource,
)
from leafwise.fitting.objectives import Cost, Objective
from leafwise.fitting.tracing import Problem
from leafwise.solvers import MAX_ABSCISSAE, PLACES, Array, Geometry, StoppingCriteria

MAX_DENSE = 5000
"""The most coordinates for which a square matrix is formed."""

ERROR_DIGITS = 0.4
"""The share of their digits that errors must keep under the normal equations."""


class Options(NamedTuple):
    """The user's choices of how to solve.

    Attributes:
        is_first_order: Whether to step by gradients alone, with `optimizer` or else L-BFGS-B.
        is_local: Whether to keep to the valley of the start, as a profile must.
    """

    tolerance: float
    max_steps: int
    errors: bool
    starts: int = 1
    is_first_order: bool = False
    optimizer: Any = None
    is_local: bool = False


def geometry_of(problem: Problem, held: Array) -> Geometry:
    """What a solver is told of each coordinate, as columns."""
    chart = problem.selection.solver_chart
    eps = np.maximum(chart.per_coordinate(lambda block: block.eps.max()), problem.eps)
    box = chart.box.astype(problem.dtype).astype(float)
    columns = *box, held, eps, chart.curved, *chart.logarithmic, *chart.open_ended
    return Geometry(*(column[:, None] for column in columns))


def criteria_of(
    problem: Problem, cost: Cost, options: Options, geometry: Geometry, sum_dtype: np.dtype[Any]
) -> StoppingCriteria:
    """The user's options, with the limits that rounding sets."""
    eps = float(geometry.eps.max())
    precision, tiny = cost.precision(eps, np.finfo(problem.dtype), np.finfo(sum_dtype))
    # A step's error is about the condition number times the precision of H.
    most_condition = min(
        precision ** (ERROR_DIGITS - 1),
        eps ** (2 * ERROR_DIGITS - 2),
        options.tolerance / precision,
    )
    return StoppingCriteria(
        options.tolerance,
        options.max_steps,
        eps,
        (cost.terms + len(geometry.eps)) * tiny,
        most_condition,
        cost.most_variance if cost.most_variance > tiny else np.inf,
    )


def unread_entries(problem: Problem, paths: tuple[str, ...]) -> Array:
    """Which free entries belong to the leaves at these paths."""
    selection = problem.selection
    return np.repeat(
        [selection.reference.slots[entries.leaf].path in paths for entries in selection.free],
        [entries.positions.size for entries in selection.free],
    )


class Task:
    """A problem, its rows, how to solve it, and the same in a solver's terms.

    Args:
        held: Which coordinates stay at their starts.
        cost: What is minimised, if that is not the objective itself.
        parent: The task on whose behalf this one is solved. It has the user's function.

    Attributes:
        evaluators: One for each device.
        ends_with_newton: Whether Newton steps follow a first-order method. Errors need a Hessian
            anyway, and a small one costs next to nothing.
        is_cheap: Whether an evaluation costs so little that the solver's own time matters.
        is_small: Whether steps are compiled, and restarts may try thousands of points.
        cancelled: Set to make every thread give up at its next step.
    """

    def __init__(
        self,
        problem: Problem,
        objective: Objective,
        options: Options,
        source: RowSource,
        *,
        held: Array | None = None,
        cost: Cost | None = None,
        parent: "Task | None" = None,
    ) -> None:
        self.problem, self.objective, self.options = problem, objective, options
        self.source, self.cost = source, cost or objective
        self.chart = chart = problem.selection.solver_chart
        self.held = np.zeros(chart.size, bool) if held is None else held
        self.evaluators = [Evaluator(problem, self.cost, device) for device in source.devices]
        self._root: Task | None = parent and (parent._root or parent)
        self.traced: Problem = parent.traced if parent else problem
        self.cancelled: threading.Event = parent.cancelled if parent else threading.Event()
        self.geometry = geometry_of(problem, self.held)
        sum_dtype = self.evaluators[0].sum_dtype
        self.criteria = criteria_of(problem, self.cost, options, self.geometry, sum_dtype)
        self.is_batch = problem.inputs.rows is not None
        is_dense = options.errors or chart.size <= SIZES[-1]
        self.ends_with_newton = options.is_first_order and is_dense
        self.is_cheap = self.cost.is_cheap and not problem.is_opaque
        self.is_small = self.is_cheap and not options.is_first_order and chart.size <= SIZES[-1]

    def with_options(self, **changes: Any) -> "Task":
        """The same problem and rows, solved in another way."""
        options = self.options._replace(**changes)
        given: dict[str, Any] = {"held": self.held, "cost": self.cost, "parent": self}
        return Task(self.problem, self.objective, options, self.source, **given)

    def with_data(self, values: Mapping[str, Array]) -> "Task":
        """The same, with other values for the inputs at these paths, which all rows share."""
        other = copy.copy(self)
        other.evaluators = [evaluator.with_data(values) for evaluator in self.evaluators]
        return other

    def read(self, rows: Array, device: int = 0, repeats: int = 1) -> tuple[CostFunction, Array]:
        """The cost of some rows, each `repeats` times over, and the starting entries of each."""
        given, entries = self.source.read(rows, repeats)
        lanes = rows.repeat(repeats)
        own = self.source.wanted(lanes), self.source.domain(lanes)
        block = RowBlock(self.evaluators[device], given, self.held, *own)
        return self.cost_function(block), entries

    def abscissae(self, function: CostFunction, rows: Array) -> Array:
        """Values from each row's data, in case a coordinate is a position among them."""
        if self.cost is not self.objective and self._root:
            # Those of the first row of a shared fit, unless processes would see different ones.
            function = self._root.read(np.zeros(1, int))[0]
            return function.block.abscissae(
                0 * rows, MAX_ABSCISSAE * (jax.process_count() == 1), PLACES
            )
        return function.block.abscissae(rows, MAX_ABSCISSAE, PLACES)

    def cost_function(self, block: RowBlock) -> CostFunction:
        """That of rows which have been read already."""
        settings = self.geometry, self.criteria, self.is_small, self.cancelled
        return CostFunction(block, self.cost, *settings)

    @property
    def description(self) -> str:
        """Which code ran, and why. A device that fell back to XLA has the most to say."""
        return max((evaluator.description for evaluator in self.evaluators), key=len)

    @functools.cached_property
    def compiled_steps(self) -> CompiledSteps:
        """The fast way to step, if the problem `is_small`."""
        fits = self.source.count * self.options.starts if self.is_batch else None
        return CompiledSteps(self.objective, self.geometry, self.criteria, fits)

    @functools.cached_property
    def idle(self) -> Array:
        """Which coordinates are held, or never read by the function, as a column."""
        is_unread = unread_entries(self.problem, self.traced.unread)[self.chart.nearest_entry]
        return (self.held | is_unread)[:, None]
