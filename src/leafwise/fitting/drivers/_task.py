"""What stays the same for all the fits of a call."""

import functools
import threading
from typing import Any, NamedTuple

import numpy as np

from leafwise.fitting.drivers._compiled_steps import SIZES
from leafwise.fitting.drivers._stepping import BATCH_LANES, CompiledSteps
from leafwise.fitting.objectives import Cost, Objective
from leafwise.fitting.tracing import Problem
from leafwise.solvers import Array, Geometry, StoppingCriteria

MAX_DENSE = 5000
"""The most coordinates for which a square matrix is formed."""

ERROR_DIGITS = 0.4
"""The share of their digits that errors must keep under the normal equations."""


class Options(NamedTuple):
    """The user's choices of how to solve.

    Attributes:
        is_first_order: Whether to step by gradients alone, with `optimizer` or else L-BFGS-B.
    """

    tolerance: float
    max_steps: int
    errors: bool
    starts: int = 1
    is_first_order: bool = False
    optimizer: Any = None


class Task:
    """A problem, how to solve it, and the same in a solver's terms.

    Attributes:
        cost: What is minimised: the objective, or the pooled rows of a shared fit.
        held: Which coordinates stay at their starts.
        traced: The user's function, from which the cost comes.
        least_cost: Below this, the squares of small changes in the residuals underflow.
        cancelled: Set to make every thread give up at its next step.
    """

    def __init__(
        self,
        problem: Problem,
        objective: Objective,
        options: Options,
        sum_dtype: np.dtype[Any],
        held: Array | None = None,
        cost: Cost | None = None,
    ) -> None:
        self.problem, self.objective, self.options = problem, objective, options
        self.cost = cost = cost or objective
        self.chart = chart = problem.selection.solver_chart
        self.held = np.zeros(chart.size, bool) if held is None else held
        self.traced = problem.jaxpr
        self.cancelled = threading.Event()
        eps = np.maximum(chart.per_coordinate(lambda block: block.eps.max()), problem.eps)
        box = chart.box.astype(problem.dtype).astype(float)
        columns = *box, self.held, eps, chart.curved, *chart.logarithmic, *chart.open_ended
        self.geometry = Geometry(*(column[:, None] for column in columns))
        self.eps, kinds = float(eps.max()), (np.finfo(problem.dtype), np.finfo(sum_dtype))
        precision, tiny = cost.precision(self.eps, *kinds)
        # A step's error is about the condition number times the precision of H.
        most = min(precision ** (ERROR_DIGITS - 1), self.eps ** (2 * ERROR_DIGITS - 2))
        most = min(most, options.tolerance / precision)
        self.criteria = StoppingCriteria(
            options.tolerance,
            options.max_steps,
            self.eps,
            (cost.terms + chart.size) * tiny,
            most,
            objective.most_variance if objective.most_variance > tiny else np.inf,
        )
        self.least_cost = self.criteria.underflow / self.eps**4
        self.algebra = cost.algebra(self.eps)
        self.is_small = chart.size <= SIZES[-1] and cost.is_cheap

    @functools.cached_property
    def compiled_steps(self) -> CompiledSteps:
        """The fast way to step, if the problem `is_small`."""
        width = 1 if self.problem.inputs.rows is None else BATCH_LANES
        return CompiledSteps(
            self.cost.kind, self.geometry, self.criteria, self.problem.dtype, width
        )

    @functools.cached_property
    def unread(self) -> Array:
        """Which coordinates the function never reads."""
        selection, unread = self.problem.selection, self.problem.unread
        paths = [selection.reference.slots[entries.leaf].path for entries in selection.free]
        flags = np.repeat(
            [path in unread for path in paths], [e.positions.size for e in selection.free]
        )
        return np.where(self.chart.entry_of >= 0, flags[self.chart.entry_of], False)
