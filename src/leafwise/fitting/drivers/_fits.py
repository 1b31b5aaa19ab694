"""Fits in progress: how they begin, and what is known of them when they stop."""

import array
import copy
from typing import NamedTuple

import jax
import numpy as np

from leafwise.fitting.drivers._task import Task
from leafwise.fitting.evaluators import CostFunction
from leafwise.fitting.objectives import Formula, Reads, Row
from leafwise.solvers import RUNNING, Array, Eigenbasis, State, Status, everywhere

NOT_BEGUN = Status.NON_FINITE, Status.INVALID_START

FAR = 1000.0
"""A coordinate for an entry that is held on the edge of its domain: `exp(-FAR)` is zero."""


class History:
    """The steps of one fit."""

    def __init__(self) -> None:
        self._numbers = array.array("d")
        self._events: dict[int, str] = {}

    def note(self, step: float, cost: float, distance: float) -> None:
        """Where the fit stands after this many steps. It replaces an earlier note of that step."""
        if self._numbers and self._numbers[-3] == step:
            del self._numbers[-3:]
        self._numbers.extend((step, cost, distance))

    def branch(self, step: float, event: str) -> "History":
        """A copy, with any event at this step."""
        other = copy.deepcopy(self)
        if event:
            other._events[int(step)] = event
        return other

    def table(self) -> dict[str, Array]:
        """The columns of `FitResult.history`."""
        numbers = np.array(self._numbers).reshape(-1, 3)
        steps, cost, distance = numbers[numbers[:, 0] > 0].T
        events = np.array([self._events.get(int(step), "") for step in steps], str)
        return {"step": steps.astype(int), "cost": cost, "distance": distance, "event": events}


class Fits(NamedTuple):
    """Some fits, with the lanes last.

    Attributes:
        rows: Which row of the block each is.
        start: The coordinates that it began at.
        state: The solver's, with no matrix.
        axes: Those of the cost where it stopped, over all the coordinates.
        free_axes: The same over those that no bound or edge holds.
        is_verified: Whether it has converged with nothing that calls for a diagnosis.
        culprit: The coordinate that has run off, or along which the cost falls; or -1.
        history: A `History` for each. The rows of a batch keep none.
    """

    rows: Array
    start: Array
    state: State
    axes: Eigenbasis
    free_axes: Eigenbasis
    is_verified: Array
    culprit: Array
    history: Array | None

    @property
    def has_begun(self) -> Array:
        """Which have a cost."""
        return ~np.isin(self.state.status, NOT_BEGUN)

    def ending(self, status: Array) -> "Fits":
        """With these statuses."""
        return self._replace(state=self.state._replace(status=status.astype(float)))

    def restarted(self, state: State, event: str = "") -> "Fits":
        """The same fits in another state, with histories of their own that show the event."""
        history = self.history
        if history is not None:
            history = np.array(
                [h.branch(n, event) for h, n in zip(history, state.steps, strict=True)]
            )
        return self._replace(state=state, is_verified=self.is_verified & False, history=history)

    def note(self, function: CostFunction, lanes: Array, state: State) -> None:
        """Add the state of some lanes to their histories."""
        if self.history is not None:
            costs = function.reported(self.rows[lanes], state.at.cost)
            for history, *step in zip(
                self.history[lanes], state.steps, costs, state.distance, strict=True
            ):
                history.note(*step)


def _located(row: Row, entries: jax.Array) -> list[jax.Array]:
    return [row.chart.inverse(entries), row.chart.contains(entries)]


def coordinates(
    task: Task, function: CostFunction, rows: Array, entries: Array
) -> tuple[Array, Array]:
    """The coordinates of some entries, and which lanes are within their domains and bounds."""
    if task.chart.is_flat:
        x, inside = entries.astype(float), np.isfinite(entries)
    else:
        x, inside = function.block.run(Formula(_located, Reads.TIES), rows, entries)
        x = np.nan_to_num(x.astype(float), nan=np.nan, posinf=FAR, neginf=-FAR)
        inside = inside.copy()
        inside[task.chart.entry_of[task.held]] = True
    geometry = function.geometry_of(rows)
    return x, everywhere(inside) & everywhere((geometry.lower <= x) & (x <= geometry.upper))


def no_axes(task: Task, count: int) -> Eigenbasis:
    """The axes of fits that have not been evaluated. A first-order method finds one at most."""
    size = task.chart.size
    width = 1 if task.options.is_first_order else size
    return Eigenbasis(np.broadcast_to(0.0, (size, width, count)), np.zeros((width, count), np.int8))


def begin_fits(
    task: Task, function: CostFunction, rows: Array, x: Array, is_valid: Array | bool = True
) -> Fits:
    """Fits that have yet to take a step from `x`, or whose status says why they cannot."""
    status = np.where(function.used(rows) > 0, RUNNING, Status.NON_FINITE)
    count = len(rows)
    axes = no_axes(task, count)
    history = (
        None if task.is_batch or task.options.is_local else np.array([History() for _ in rows])
    )
    state, none = function.begin(rows, x), np.zeros(count, bool)
    fits = Fits(rows, x, state, axes, axes, none, np.full(count, -1), history)
    return fits.ending(np.where(is_valid, status, Status.INVALID_START))
