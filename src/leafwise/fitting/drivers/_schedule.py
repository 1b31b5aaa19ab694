"""Share rows, in chunks, among a thread for each core or device."""

import concurrent.futures
import itertools
import os
import threading
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax
import numpy as np

from leafwise.fitting.drivers._fits import Fits, begin_fits, coordinates
from leafwise.fitting.drivers._iterate import iterate_normal_equations, refine
from leafwise.fitting.drivers._minimize import PATIENCE, review
from leafwise.fitting.drivers._multistart import StartOutcomes, best_start
from leafwise.fitting.drivers._task import Task
from leafwise.fitting.evaluators import BATCH_LANES, CostFunction, as_index
from leafwise.programs import same_settings, unchecked
from leafwise.solvers import RUNNING, Array, joined, take

T = TypeVar("T")

CHUNK_ROWS, CHUNK_BYTES = 16 * BATCH_LANES, 2**25
"""A chunk ends with lanes idle, so it should be long. These bound what a thread holds at once."""

WAVE_CHUNKS = 4
"""A second pass comes after this many chunks for each thread, which bounds the states that wait."""

Finish = Callable[[Array, CostFunction, Fits, Array, StartOutcomes | None], None]
"""Is given some rows of a task, their cost, their fits, their starting entries, and where any other
starts ended."""


def in_chunks(
    task: Task,
    rows: Array,
    work: Callable[[Array, int], T],
    *,
    starts_short: bool = False,
    most: int = 0,
) -> list[T]:
    """`work` of each chunk of the rows and the number of its device, in order.

    With `starts_short`, each thread's first chunk is small, so that progress shows at once. `most`
    is the longest chunk, for work that does not hold all of its rows together.
    """
    count, most, devices = len(rows), most or _chunk_rows(task), len(task.evaluators)
    fits = count * task.options.starts
    threads = max(1, min(max(_cores(), devices), count, fits // min(most, BATCH_LANES)))
    threads = 1 if task.problem.is_opaque else threads  # the user's function may have state
    short = max(1, min(most, BATCH_LANES, -(-count // threads)))
    first = min(count, threads * short) * starts_short
    rounds = max(1, -(-(count - first) // (threads * most)))
    long = max(short, -(-(count - first) // (threads * rounds)))
    edges = [*range(0, first, short), *range(first, count, long), count]
    chunks, lock, found = enumerate(itertools.pairwise(edges)), threading.Lock(), dict[int, T]()

    def share(thread: int) -> None:
        while not task.cancelled.is_set():
            with lock:
                number, ends = next(chunks, (0, None))
            if ends is None:
                return
            found[number] = work(rows[slice(*ends)], thread % devices)

    _in_threads(share, threads, task.cancelled)
    return [found[number] for number in sorted(found)]


def solve_rows(task: Task, rows: Array, finish: Finish) -> None:
    """Fit some rows of a task, and hand each to `finish` once."""

    def fully(rows: Array, device: int) -> None:
        function, entries = task.read(rows, device, task.options.starts)
        firsts = np.arange(len(rows)) * task.options.starts
        fits, ends = best_start(task, function, *coordinates(task, function, firsts, entries))
        finish(rows, function, fits, entries, ends)

    if task.source.count <= BATCH_LANES or not task.is_small or task.options.starts > 1:
        in_chunks(task, rows, fully, starts_short=True)
        return
    most = WAVE_CHUNKS * _chunk_rows(task) * max(_cores(), len(task.evaluators))
    for number, wave in enumerate(np.array_split(rows, -(-len(rows) // most))):
        _in_two_passes(task, wave, finish, is_first=not number)


class _Unverified(NamedTuple):
    """Rows that wait for a second pass, with the lanes last."""

    rows: Array
    fits: Fits
    is_guarded: Array


def _in_two_passes(task: Task, every: Array, finish: Finish, *, is_first: bool) -> None:
    """Most rows end in compiled code. The rest wait for each other.

    A step outside compiled code costs the same however few rows take it.
    """

    def first(rows: Array, device: int) -> _Unverified:
        function, entries = task.read(rows, device)
        lanes = np.arange(len(rows))
        x, is_valid = coordinates(task, function, lanes, entries)
        function.omit_gaps(lanes, x)
        fits = begin_fits(task, function, lanes, x, is_valid)
        waits = fits.state.status == RUNNING
        fits = iterate_normal_equations(task, function, fits, np.full(len(rows), PATIENCE))
        waits &= ~fits.is_verified
        if not waits.any():
            finish(rows, function, fits, entries, None)
        elif (done := np.flatnonzero(~waits)).size:
            finish(rows[done], function, take(fits, done), entries[:, done], None)
        return take(_Unverified(rows, fits, function.block.is_guarded), waits)

    def second(places: Array, device: int) -> None:
        rows, fits, is_guarded = take(unverified, places)
        (function, entries), lanes = task.read(rows, device), np.arange(len(rows))
        function.omit_gaps(lanes, fits.start)
        function.block.is_guarded[:] = is_guarded
        fits = refine(task, function, fits._replace(rows=lanes), np.full(len(rows), PATIENCE))
        finish(rows, function, review(task, function, fits, lanes), entries, None)

    unverified = joined(in_chunks(task, every, first, starts_short=is_first))
    in_chunks(task, np.arange(len(unverified.rows)), second)


class RowStore(Generic[T]):
    """Collects trees of arrays with the rows first, from any thread and in any order."""

    def __init__(self, count: int) -> None:
        self._count, self._lock, self._every = count, threading.Lock(), list[T]()

    def store(self, rows: Array, found: T) -> None:
        with self._lock:
            if not self._every:
                self._every.append(
                    jax.tree.map(lambda x: np.empty((self._count, *x.shape[1:]), x.dtype), found)
                )
        at = as_index(rows)
        for every, new in zip(*map(jax.tree.leaves, (self.every, found)), strict=True):
            every[at] = new

    @property
    def every(self) -> T:
        """The tree for all the rows."""
        return self._every[0]


def _chunk_rows(task: Task) -> int:
    """How many rows a thread may hold at once."""
    data = sum(x.row_size * x.dtype.itemsize for x in task.problem.data if x.axis is not None)
    matrices = 4 * 8 * task.chart.size**2
    fits = min(CHUNK_ROWS, CHUNK_BYTES // (data + task.objective.terms + matrices))
    if task.problem.is_opaque:  # they are slow, and progress is known only by the chunk
        fits = min(fits, task.evaluators[0].width)
    return max(1, fits // task.options.starts)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _in_threads(work: Callable[[int], None], count: int, cancelled: threading.Event) -> None:
    """Call `work` with each number below `count`. An error or Ctrl-C sets `cancelled`."""
    if count == 1:
        return work(0)
    settings = same_settings()

    def run(number: int) -> None:
        with settings(), unchecked():
            work(number)

    cancelled.clear()  # a profile that was interrupted can be asked for again
    with concurrent.futures.ThreadPoolExecutor(count, "leafwise") as pool:
        try:
            tasks = [pool.submit(run, number) for number in range(count)]
            for task in concurrent.futures.as_completed(tasks):
                task.result()
        except BaseException:
            cancelled.set()
            raise
