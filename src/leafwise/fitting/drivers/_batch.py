"""Feed a batch of fits to the solver in chunks, from one thread for each core or device."""

import itertools
import threading
from collections.abc import Callable, Iterator

import jax
import numpy as np

from leafwise.fitting.drivers._estimates import Estimates, estimates
from leafwise.fitting.drivers._fitting import fit_block, settle
from leafwise.fitting.drivers._sources import RowSource, as_index
from leafwise.fitting.drivers._starting import search_from
from leafwise.fitting.drivers._stepping import BATCH_LANES
from leafwise.fitting.drivers._task import Task
from leafwise.fitting.drivers._threads import chunk_rows, cores, in_threads
from leafwise.fitting.evaluators import Evaluator
from leafwise.solvers import Array, State, take

FIRST_STEPS = 32
"""Rows that need more steps, or more care, wait for others like them. Each step of a chunk costs
the same however few of its lanes are busy."""


class Batch:
    """Some rows, and their results so far."""

    def __init__(
        self,
        task: Task,
        evaluators: list[Evaluator],
        source: RowSource,
        advance: Callable[[int], None],
    ) -> None:
        self.task, self.evaluators, self.source, self.advance = task, evaluators, source, advance
        self.most = max(1, chunk_rows(task.problem, task.objective.terms) // task.options.starts)
        self.lock = threading.Lock()
        self.results: Estimates | None = None
        fits = source.count * task.options.starts
        self.threads = max(
            1, min(max(cores(), len(evaluators)), source.count, fits // min(self.most, BATCH_LANES))
        )

    def run(self) -> Estimates:
        """The estimates of every row."""
        if self.source.count:
            self.chunks = self._chunks()
            in_threads(self._work, self.threads, self.task.cancelled)
            assert self.results is not None
            return self.results
        # With no rows, the shapes of the results come from one that cannot begin.
        found = fit_block(
            self.task, *self.source.blank(self.evaluators[0], self.task.options.starts)
        )[1]
        empty: Estimates = jax.tree.map(lambda array: array[:0], found)
        return empty

    def _chunks(self) -> Iterator[Array]:
        """A short one for each thread, so that progress shows at once, and then equal long ones."""
        count, threads = self.source.count, self.threads
        short = min(self.most, BATCH_LANES, -(-count // threads))
        first = min(count, threads * short)
        rounds = max(1, -(-(count - first) // (threads * self.most)))
        long = max(short, -(-(count - first) // (threads * rounds)))
        starts = [*range(0, first, short), *range(first, count, long), count]
        return (np.arange(*ends) for ends in itertools.pairwise(starts))

    def _next_rows(self) -> Array:
        with self.lock:
            return next(self.chunks, None)

    def _work(self, number: int) -> None:
        task, evaluator = self.task, self.evaluators[number % len(self.evaluators)]
        has_rounds = task.is_small and task.options.starts == 1 and not task.options.is_first_order
        waiting: list[tuple[Array, State, Array]] = []
        while not task.cancelled.is_set() and (rows := self._next_rows()) is not None:
            if not has_rounds:
                self._store(
                    rows,
                    fit_block(task, *self.source.read(evaluator, rows, task.options.starts))[1],
                )
                continue
            waiting.append(self._first_round(evaluator, rows))
            if sum(len(rows) for rows, _, _ in waiting) >= self.most // 2:
                self._second_round(evaluator, waiting)
        self._second_round(evaluator, waiting)

    def _first_round(self, evaluator: Evaluator, rows: Array) -> tuple[Array, State, Array]:
        """Store the fits that end plainly and soon, and give the others."""
        block, entries = self.source.read(evaluator, rows)
        search, status = search_from(self.task, block, entries)
        lanes = np.arange(len(rows))
        state = search.begin(lanes, search.start)._replace(status=status)
        state, stopped = search.quickly(lanes, state, np.full(len(rows), FIRST_STEPS))
        done, rest = np.flatnonzero(stopped.is_plain), np.flatnonzero(~stopped.is_plain)
        if done.size:
            stopped = take(stopped, done) if rest.size else stopped
            self._store(rows[done], estimates(search, done, stopped, entries[:, done]))
        return rows[rest], take(state, rest), block.is_guarded[rest]

    def _second_round(
        self, evaluator: Evaluator, waiting: list[tuple[Array, State, Array]]
    ) -> None:
        if any(rows.size for rows, _, _ in waiting):
            rows, state, is_guarded = jax.tree.map(lambda *x: np.concatenate(x, axis=-1), *waiting)
            block, entries = self.source.read(evaluator, rows)
            search, lanes = search_from(self.task, block, entries)[0], np.arange(len(rows))
            block.is_guarded[:] = is_guarded
            self._store(rows, estimates(search, lanes, settle(search, lanes, state), entries))
        waiting.clear()

    def _store(self, rows: Array, found: Estimates) -> None:
        with self.lock:
            if self.results is None:
                self.results = jax.tree.map(
                    lambda x: np.empty((self.source.count, *x.shape[1:]), x.dtype), found
                )
        at = as_index(rows)
        for every, new in zip(self.results, found, strict=True):
            if new is not None:
                every[at] = new
        self.advance(len(rows))
