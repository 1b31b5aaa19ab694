"""Take some fits from a point to where the solver stops."""

import concurrent.futures
import functools
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from leafwise.fitting.drivers._springs import Spring
from leafwise.fitting.drivers._steep_bounds import with_slopes_from_inside
from leafwise.fitting.drivers._stepping import rounded, step_on_host
from leafwise.fitting.drivers._task import Task
from leafwise.fitting.evaluators import Block
from leafwise.solvers import (
    NEEDS_ACCURACY,
    Array,
    CostTolerances,
    Eigenbasis,
    Normal,
    Orthogonal,
    Quadratic,
    Solver,
    Spectral,
    State,
    Status,
    at_edge,
    begin,
    below_rounding,
    is_active,
    is_finite,
    on_bound,
    put,
    restart,
    resume,
    take,
)

T = TypeVar("T")

FADED = 1e-6
"""A coordinate left with this share of the effect that it once had has been switched off."""

SUSPICIOUS_STEPS, SUSPICIOUS_ROW_STEPS = 256, 96
"""Few sound fits take more. One that does is looked at before it carries on. The row of a batch is
looked at sooner, since it is more often empty and all the other lanes wait for it."""

MAX_MATRIX_ENTRIES = 2**21
"""How many entries the matrices of the fits that step together on the host may have in all."""


class Stopped(NamedTuple):
    """Where some fits stopped. The state has no matrix.

    Attributes:
        axes: Over all the coordinates.
        loose: Over those that no bound or edge holds. It is `axes` if the fit `is_plain`.
        is_plain: Whether it converged with nothing that calls for a second look.
    """

    state: State
    axes: Eigenbasis
    loose: Eigenbasis
    is_plain: Array


class Search:
    """The fits of one block. Lane `i` of any argument is row `rows[i]` of the block.

    Attributes:
        start: The coordinates that each row began at.
        is_provisional: Which rows omit residuals that only the model has made NaN.
        may_scan: Which rows have yet to be given a better start by a scan.
        patience: How many steps a fit takes before it is looked at.
        spring: What draws one entry towards a value, for a profile.
    """

    def __init__(self, task: Task, block: Block, start: Array) -> None:
        self.task, self.block, self.start = task, block, start
        self.objective, self.geometry = task.cost, task.geometry
        self.is_provisional = np.zeros(block.count, bool)
        self.may_scan = np.ones(block.count, bool)
        self.spring: Spring | None = None
        self.patience = (
            SUSPICIOUS_STEPS if task.problem.inputs.rows is None else SUSPICIOUS_ROW_STEPS
        )
        block.held = task.held

    def used(self, rows: Array) -> Array:
        """How many of the function's outputs count."""
        if self.objective.omits:
            return np.count_nonzero(self.block.keep[rows], axis=1)
        return np.full(len(rows), self.objective.terms)

    def begin(self, rows: Array, x: Array) -> State:
        """The state of fits that start at `x`."""
        return begin(x, self.used(rows) - np.count_nonzero(~self.task.held))

    def tolerances(self, state: State) -> CostTolerances:
        """The sizes of a change in cost that matter."""
        return self.objective.kind.tolerances(state, self.geometry, self.task.criteria)

    def remainder(self, rows: Array, x: Array) -> Array:
        """What each fit leaves unexplained."""
        return self.objective.remainder(self.block, rows, x, self.used(rows))

    def inside(self, x: Array) -> Array:
        """The nearest point that the function can be given."""
        return rounded(
            np.clip(x, self.geometry.lower, self.geometry.upper), self.task.problem.dtype
        )

    def check(self) -> None:
        """Give up if the call has been interrupted in another thread."""
        if self.task.cancelled.is_set():
            raise concurrent.futures.CancelledError

    def quadratic(self, rows: Array, x: Array) -> Quadratic:
        """The quadratic as the accurate algebra holds it."""
        at = self._evaluated(self.objective.accurate, lambda at: at, rows, x)
        return self.spring.added(self.block, rows, x, at) if self.spring else at

    def slope(self, rows: Array, x: Array) -> tuple[Array, Array]:
        """The cost and half its gradient, from a program that is compiled already."""
        if self.is_quick(rows).all():
            last = self.bordered(rows, x)[-1]
            return last[-1], last[:-1]
        return self.quadratic(rows, x)[:2]

    def cost(self, rows: Array, x: Array) -> Array:
        """The cost, or infinity where it is NaN."""
        if self.spring or (self.task.is_small and not self.task.options.is_first_order):
            cost = self.slope(rows, x)[0]
        else:
            self.check()
            cost = self.objective.cost(self.block, rows, x)
        return np.where(np.isnan(cost), np.inf, cost)

    def is_quick(self, rows: Array) -> Array:
        """Which rows can step by the normal equations."""
        return (self.block.unit[rows] == 1) & (self.task.is_small and not self.spring)

    def bordered(self, rows: Array, x: Array) -> Array:
        """The bordered `H` of rows that are quick."""
        return self._evaluated(self.objective.normal, Normal.quadratic, rows, x)

    def _evaluated(
        self,
        formula: Callable[[Block, Array, Array], T],
        as_quadratic: Callable[[T], Quadratic],
        rows: Array,
        x: Array,
    ) -> T:
        self.check()
        evaluate = functools.partial(formula, self.block)
        found = evaluate(rows, x)
        if self.block.was_finite:
            return found
        dtype = self.task.problem.dtype
        return with_slopes_from_inside(found, evaluate, as_quadratic, rows, x, self.geometry, dtype)

    def quickly(self, rows: Array, state: State, pause: Array) -> tuple[State, Stopped]:
        """Step by the normal equations. The state can be resumed; only plain fits are final."""
        state = self.task.compiled_steps(
            lambda lanes, x: self.bordered(rows[lanes], x), state, pause
        )
        if fault := self.task.compiled_steps.fault:
            self.block.evaluator.note(f"the solver ran through XLA, because {fault}")
        axes, condition = Normal().axes(state.at)
        task, at, history = self.task, state.at, state.history
        is_plain = (state.status == Status.CONVERGED) & (condition <= task.criteria.most_condition)
        is_plain &= ((at.scale > FADED * history.largest_scale) | task.held[:, None]).all(axis=0)
        is_plain &= ~self.needs_checking(rows, state)
        return state, Stopped(_without_matrix(state), axes, axes, is_plain)

    def needs_checking(self, rows: Array, state: State) -> Array:
        """Which fits may be at a false minimum, however sound their quadratics look."""
        doubts = self.is_provisional[rows] | self.is_out_of_range(state)
        doubts |= self.is_singular(rows, state).any(axis=0)
        if self.task.chart.curved.any():
            doubts |= at_edge(state, self.geometry, self.tolerances(state)).any(axis=0)
        return doubts

    def is_out_of_range(self, state: State) -> Array:
        """Which fits have terms that underflow or overflow when they are squared."""
        return self.objective.is_out_of_range(state.at.cost, self.task.least_cost)

    def is_singular(self, rows: Array, state: State) -> Array:
        """Which coordinates sit where the rule for zero times infinity may have hidden a slope."""
        special = on_bound(state.x, self.geometry) | (state.x == self.start[:, rows])
        return special & self.block.is_guarded[rows] & ~self.geometry.held

    def converge(self, rows: Array, state: State, pause: Array = None) -> Stopped:
        """Step until each fit stops or its steps reach `pause`, as accurately as it needs."""
        quick = self.is_quick(rows)
        pause = np.broadcast_to(state.steps + self.patience if pause is None else pause, len(rows))
        if not quick.any():
            return self._accurately(rows, resume(state), pause)
        state = state._replace(status=np.where(quick, state.status, NEEDS_ACCURACY))
        state, stopped = self.quickly(rows, state, pause)
        rest = np.flatnonzero(~stopped.is_plain)
        if not rest.size:
            return stopped
        return put(
            stopped,
            rest,
            self._accurately(rows[rest], resume(take(stopped.state, rest)), pause[rest]),
        )

    def again(self, rows: Array, state: State, x: Array) -> Stopped:
        """The same, from another point."""
        return self.converge(rows, restart(state, x))

    def _accurately(self, rows: Array, state: State, pause: Array) -> Stopped:
        """Step by the objective's own algebra."""
        width = max(1, MAX_MATRIX_ENTRIES // len(state.x) ** 2)
        pieces = [slice(start, start + width) for start in range(0, len(rows), width)]
        return joined([self._on_host(rows[at], take(state, at), pause[at]) for at in pieces])

    def _on_host(self, rows: Array, state: State, pause: Array) -> Stopped:
        task, geometry = self.task, self.geometry
        state = step_on_host(
            Solver(task.algebra, self.objective.kind),
            lambda lanes, x: self.quadratic(rows[lanes], x),
            state,
            geometry,
            task.criteria,
            task.problem.dtype,
            pause,
        )
        return self.examined(state, task.algebra)

    def examined(self, state: State, algebra: Orthogonal | Spectral) -> Stopped:
        """The axes of fits whose quadratics are accurate."""
        geometry, tolerances = self.geometry, self.tolerances(state)
        live = is_finite(state.at) & ~geometry.held & ~below_rounding(state, geometry, tolerances)
        axes = loose = algebra.axes(state.at, live)
        movable = self.movable(state)
        if (some := np.flatnonzero((live & ~movable).any(axis=0))).size:
            loose = put(axes, some, algebra.axes(take(state.at, some), (live & movable)[:, some]))
        loose = loose._replace(directions=np.where(movable[:, None], loose.directions, 0))
        return Stopped(_without_matrix(state), axes, loose, np.zeros(len(state.status), bool))

    def movable(self, state: State) -> Array:
        """Which coordinates no bound or edge is holding."""
        geometry, pressed = self.geometry, is_active(state, self.geometry)
        return ~(pressed | geometry.held | at_edge(state, geometry, self.tolerances(state)))


def _without_matrix(state: State) -> State:
    return state._replace(at=state.at._replace(matrix=None))


def joined(pieces: list[Stopped]) -> Stopped:
    """The lanes of each in turn."""
    if len(pieces) == 1:
        return pieces[0]
    whole: Stopped = jax.tree.map(lambda *arrays: np.concatenate(arrays, axis=-1), *pieces)
    return whole
