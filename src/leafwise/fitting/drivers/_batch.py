"""Feed a batch of fits to the solver in chunks, from one thread for each core or device."""

import concurrent.futures
import itertools
import os
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from leafwise.fitting.drivers._estimates import Estimates, estimates
from leafwise.fitting.drivers._fitting import fit_block, settle
from leafwise.fitting.drivers._mesh import LocalRows
from leafwise.fitting.drivers._starting import search_from
from leafwise.fitting.drivers._stepping import BATCH_LANES
from leafwise.fitting.drivers._task import Task
from leafwise.fitting.evaluators import Block, Evaluator, plain
from leafwise.fitting.tracing import Problem
from leafwise.programs import same_settings, unchecked
from leafwise.solvers import Array, State, take

CHUNK_ROWS, CHUNK_BYTES = 8192, 2**25
"""A chunk ends with lanes idle, so it should be long. These bound what a thread holds at once."""

FIRST_STEPS = 32
"""Rows that need more steps, or more care, wait for others like them. Each step of a chunk costs
the same however few of its lanes are busy."""


def starting_entries(problem: Problem, leaves: dict[int, Any], count: int) -> Array:
    """The free entries of `count` fits, with the lanes last, given the mapped leaves' rows."""
    selection = problem.selection
    entries = selection.gather(problem.leaves).astype(problem.dtype)[:, None].repeat(count, axis=1)
    ends = itertools.accumulate(e.positions.size for e in selection.free)
    for (leaf, positions), end in zip(selection.free, ends, strict=True):
        if leaf in leaves:
            rows = plain(leaves[leaf], problem.dtype).reshape(count, -1)
            entries[end - positions.size : end] = rows[:, positions].T
    return entries


def chunk_rows(problem: Problem, terms: int) -> int:
    """How many rows a thread may hold at once."""
    data = sum(x.row_size * x.dtype.itemsize for x in problem.data if x.axis is not None)
    matrices = 4 * 8 * problem.selection.solver_chart.size**2
    return max(1, min(CHUNK_ROWS, CHUNK_BYTES // (data + terms + matrices)))


def cores() -> int:
    """How many this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_threads(work: Callable[[int], None], count: int, cancelled: threading.Event) -> None:
    """Call `work` with each number below `count`. An error or Ctrl-C sets `cancelled`."""
    settings = same_settings()

    def run(number: int) -> None:
        with settings(), unchecked():
            work(number)

    with concurrent.futures.ThreadPoolExecutor(count, "leafwise") as pool:
        try:
            tasks = [pool.submit(run, number) for number in range(count)]
            for task in concurrent.futures.as_completed(tasks):
                task.result()
        except BaseException:
            cancelled.set()
            raise


class Batch:
    """This process's rows, and their results so far."""

    def __init__(
        self, task: Task, evaluators: list[Evaluator], local: LocalRows, advance: Callable[[int], None]
    ) -> None:
        self.task, self.evaluators, self.local, self.advance = task, evaluators, local, advance
        problem = task.problem
        self.mapped = [(local.local(x), x.dtype) for x in problem.data if x.axis is not None]
        models = ((e.leaf, problem.inputs.model[e.leaf]) for e in problem.selection.free)
        self.models = {leaf: local.local(x) for leaf, x in models if x.axis is not None}
        self.most = max(1, chunk_rows(problem, task.objective.terms) // task.options.starts)
        self.lock, self.taken = threading.Lock(), 0
        self.results: Estimates | None = None
        is_cpu = local.devices[0].platform == "cpu"
        threads = max(cores(), len(evaluators)) if is_cpu else max(cores(), 2 * len(evaluators))
        fits = local.rows * task.options.starts
        self.threads = max(1, min(threads, local.rows, fits // min(self.most, BATCH_LANES)))

    def run(self) -> Estimates:
        """The estimates of the rows of every process."""
        if self.local.rows:
            in_threads(self._work, self.threads, self.task.cancelled)
        else:
            self._learn_shapes()
        found: Estimates = jax.tree.map(self.local.collect, self.results)
        return found

    def _learn_shapes(self) -> None:
        """With no rows, the shapes of the results come from one that cannot begin."""
        starts = self.task.options.starts
        given = [np.zeros((starts, *rows.shape[1:]), dtype) for rows, dtype in self.mapped]
        entries = starting_entries(self.task.problem, {}, 1) * np.nan
        found = fit_block(self.task, Block(self.evaluators[0], given, starts), entries)[1]
        self.results = jax.tree.map(lambda array: array[:0], found)

    def _next_rows(self, size: int) -> Array:
        with self.lock:
            fair = max(BATCH_LANES, -(-(self.local.rows - self.taken) // self.threads))
            rows = np.arange(self.taken, min(self.local.rows, self.taken + min(size, fair, self.most)))
            self.taken += len(rows)
        return rows

    def _work(self, number: int) -> None:
        task, evaluator = self.task, self.evaluators[number % len(self.evaluators)]
        has_rounds = task.is_small and task.options.starts == 1 and not task.options.is_first_order
        waiting: list[tuple[Array, State, Array]] = []
        # The first chunk is short, so that progress shows at once.
        size = 4 * BATCH_LANES
        while not task.cancelled.is_set() and (rows := self._next_rows(size)).size:
            size *= 8
            if not has_rounds:
                self._store(rows, fit_block(task, *self._read(evaluator, rows))[1])
                continue
            waiting.append(self._first_round(evaluator, rows))
            if sum(len(rows) for rows, _, _ in waiting) >= self.most // 2:
                self._second_round(evaluator, waiting)
        self._second_round(evaluator, waiting)

    def _read(self, evaluator: Evaluator, rows: Array) -> tuple[Block, Array]:
        at = slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] + 1 == len(rows) else rows
        given = [plain(array[at], dtype) for array, dtype in self.mapped]
        if (starts := self.task.options.starts) > 1:
            given = [array.repeat(starts, axis=0) for array in given]
        models = {leaf: array[at] for leaf, array in self.models.items()}
        entries = starting_entries(self.task.problem, models, len(rows))
        return Block(evaluator, given, starts * len(rows)), entries

    def _first_round(self, evaluator: Evaluator, rows: Array) -> tuple[Array, State, Array]:
        """Store the fits that end plainly and soon, and give the others."""
        block, entries = self._read(evaluator, rows)
        search, stop = search_from(self.task, block, entries)
        lanes = np.arange(len(rows))
        state = search.begin(lanes, search.start)._replace(stop=stop)
        state, stopped = search.quickly(lanes, state, FIRST_STEPS)
        done, rest = np.flatnonzero(stopped.is_plain), np.flatnonzero(~stopped.is_plain)
        if done.size:
            stopped = take(stopped, done) if rest.size else stopped
            self._store(rows[done], estimates(search, done, stopped, entries[:, done]))
        return rows[rest], take(state, rest), block.is_guarded[rest]

    def _second_round(self, evaluator: Evaluator, waiting: list[tuple[Array, State, Array]]) -> None:
        if any(rows.size for rows, _, _ in waiting):
            rows, state, is_guarded = jax.tree.map(lambda *x: np.concatenate(x, axis=-1), *waiting)
            block, entries = self._read(evaluator, rows)
            search, lanes = search_from(self.task, block, entries)[0], np.arange(len(rows))
            block.is_guarded[:] = is_guarded
            self._store(rows, estimates(search, lanes, settle(search, lanes, state), entries))
        waiting.clear()

    def _store(self, rows: Array, found: Estimates) -> None:
        with self.lock:
            if self.results is None:
                self.results = jax.tree.map(lambda x: np.empty((self.local.rows, *x.shape[1:]), x.dtype), found)
        at = slice(rows[0], rows[-1] + 1) if rows[-1] - rows[0] + 1 == len(rows) else rows
        for every, new in zip(self.results, found, strict=True):
            if new is not None:
                every[at] = new
        self.advance(len(rows))
