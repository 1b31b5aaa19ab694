"""Read some rows of a batch's data, and their starting entries."""

import copy
import itertools
from typing import Any

import numpy as np

from leafwise.fitting.evaluators._mesh import LocalRows
from leafwise.fitting.evaluators._placement import plain
from leafwise.fitting.tracing import Problem, by_entry
from leafwise.solvers import Array


def as_index(rows: Array) -> Array | slice:
    """A slice where one will do, so that nothing is copied."""
    is_run = rows.size and rows[-1] - rows[0] + 1 == len(rows) and (np.diff(rows) == 1).all()
    return slice(rows[0], rows[-1] + 1) if is_run else rows


class RowSource:
    """The rows that this process fits. A single fit is one row, with no data of its own."""

    def __init__(self, problem: Problem, local: LocalRows | None) -> None:
        self._problem, self.count = problem, 1 if local is None else local.rows
        self.devices = [None] if local is None else local.devices
        self._mapped: list[tuple[Any, Any]] = []
        self._models: dict[int, Any] = {}
        self._numbers: Array | None = None
        self._entries: Array | None = None
        self._wanted: Array | None = None
        self._limits: dict[int, Array] = {}
        if local is not None:
            self._wanted = problem.inputs.where and local.local(problem.inputs.where)
            self._limits = {leaf: local.local(x) for leaf, x in problem.inputs.limits.items()}
            self._mapped = [(local.local(x), x.dtype) for x in problem.data if x.axis is not None]
            models = ((e.leaf, problem.inputs.model[e.leaf]) for e in problem.selection.free)
            self._models = {leaf: local.local(x) for leaf, x in models if x.axis is not None}

    def picking(self, numbers: Array, entries: Array) -> "RowSource":
        """Only these rows, starting from other entries, which have the rows first."""
        picked = copy.copy(self)
        picked._numbers, picked._entries, picked.count = numbers, entries, len(numbers)
        return picked

    def blank(self) -> "RowSource":
        """One row that cannot begin."""
        size = sum(entries.positions.size for entries in self._problem.selection.free)
        blank = self.picking(np.zeros(1, int), np.full((1, size), np.nan, self._problem.dtype))
        blank._mapped = [(np.zeros((1, *x.shape[1:]), dtype), dtype) for x, dtype in self._mapped]
        blank._wanted, blank._limits = np.zeros(1, bool), {}
        return blank

    def _at(self, rows: Array) -> Array | slice:
        return as_index(rows if self._numbers is None else self._numbers[rows])

    def wanted(self, rows: Array) -> Array:
        """Which of these rows are to be fitted."""
        if self._wanted is None or not rows.size:
            return np.ones(len(rows), bool)
        return self._wanted[self._at(rows)]

    def domain(self, rows: Array) -> Array | None:
        """The lower and upper limits of the entries, with the lanes last, if they differ by row."""
        selection, own = self._problem.selection, self._limits.items()
        if not own:
            return None
        limits = {leaf: x[self._at(rows)] for leaf, x in own}
        return by_entry(selection.solver_chart.domain, selection.free, limits)

    def read(self, rows: Array, repeats: int) -> tuple[list[Array], Array]:
        """The data of each row `repeats` times over, and the rows' entries with the lanes last."""
        at = self._at(rows)
        given = [plain(array[at], dtype) for array, dtype in self._mapped]
        if repeats > 1:
            given = [array.repeat(repeats, axis=0) for array in given]
        entries = self._starts(at, len(rows)) if self._entries is None else self._entries[rows].T
        return given, entries

    def _starts(self, at: Array | slice, count: int) -> Array:
        selection, dtype = self._problem.selection, self._problem.dtype
        entries: Array = (
            selection.gather(self._problem.leaves).astype(dtype)[:, None].repeat(count, axis=1)
        )
        ends = itertools.accumulate(e.positions.size for e in selection.free)
        for (leaf, positions), end in zip(selection.free, ends, strict=True):
            if leaf in self._models:
                rows = plain(self._models[leaf][at], dtype).reshape(count, -1)
                entries[end - positions.size : end] = rows[:, positions].T
        return entries
