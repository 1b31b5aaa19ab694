"""Feed a batch of fits to compiled chunks, from one thread for each core or device."""

import concurrent.futures
import itertools
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import make_single_device_sharding
from numpy.typing import NDArray

from leafwise.fitting._lanes import shape_for, shared_stage, solve_chunk
from leafwise.fitting._mesh import Share
from leafwise.fitting._objective import Method
from leafwise.fitting._placement import on_host, placed, to_host
from leafwise.fitting._problem import Problem
from leafwise.fitting._programs import program
from leafwise.fitting._solution import Solution
from leafwise.fitting._solver import Settings
from leafwise.fitting._status import NEEDS_ACCURACY, Status
from leafwise.tree import is_random_key

MAX_NORMAL = 32
"""The most coordinates for which the normal equations are tried first."""

FIRST_ROUND_STEPS = 40
"""Rows that need more steps start again together, so that none idles a chunk's other lanes."""

CHUNK_SECONDS = 0.25


def solve_batch(
    problem: Problem,
    method: Method,
    settings: Settings,
    share: Share,
    advance: Callable[[int], None],
) -> Solution:
    """The solutions of all rows, as NumPy arrays."""
    batch = _Batch(problem, share, advance)
    fast = problem.outputs is not None and problem.selection.solver_chart.size <= MAX_NORMAL
    rows = np.arange(share.rows)
    quick = method._replace(fast=fast)
    if settings.max_steps > FIRST_ROUND_STEPS and method.optimizer is None:
        limited = settings._replace(max_steps=np.int32(FIRST_ROUND_STEPS))
        batch.run(quick, limited, rows, (Status.MAX_STEPS, NEEDS_ACCURACY))
        rows = np.flatnonzero(batch.results.status == Status.MAX_STEPS)
    batch.run(quick, settings, rows, (NEEDS_ACCURACY,))
    if (rows := np.flatnonzero(batch.results.status == NEEDS_ACCURACY)).size:
        batch.run(method, settings, rows, ())
    solution: Solution = jax.tree.map(share.collect, batch.results)
    return solution


def starts(problem: Problem, leaves: dict[int, Any], count: int) -> NDArray[Any]:
    """The free entries of `count` fits, given the rows of whichever free leaves are mapped."""
    selection = problem.selection
    entries = np.tile(selection.gather(problem.leaves).astype(problem.dtype), (count, 1))
    ends = itertools.accumulate(e.positions.size for e in selection.free)
    for (leaf, positions), end in zip(selection.free, ends, strict=True):
        if leaf in leaves:
            rows = on_host(leaves[leaf], problem.dtype).reshape(count, -1)
            entries[:, end - positions.size : end] = rows[:, positions]
    return entries


class _Batch:
    """This process's rows, and their results so far."""

    results: Solution

    def __init__(self, problem: Problem, share: Share, advance: Callable[[int], None]) -> None:
        self.problem, self.share, self.advance = problem, share, advance
        self.shape = shape_for(problem, share.devices[0].platform)
        self.mapped = [(share.local(x), x.dtype) for x in problem.data if x.axis is not None]
        models = ((e.leaf, problem.inputs.model[e.leaf]) for e in problem.selection.free)
        self.models = {leaf: share.local(x) for leaf, x in models if x.axis is not None}
        self.first_starts = starts(problem, {}, self.shape.rows)
        common = [placed(leaf) for leaf in problem.data if leaf.axis is None]
        common = [x if is_random_key(x) else to_host(x) for x in common]
        common = jax.device_put(common, share.devices[0])
        shared = program(shared_stage, problem, Method(), (common,))(common)
        self.shared = [jax.device_put(shared, device) for device in share.devices]

    def run(self, method: Method, settings: Settings, rows: Any, again: Sequence[int]) -> None:
        """Solve some rows. Those that end in one of the `again` statuses are not yet done."""
        devices = self.share.devices[: max(1, -(-len(rows) // self.shape.lanes))]
        programs = [self._program(method, settings, number) for number in range(len(devices))]
        if not hasattr(self, "results"):
            self.results = jax.tree.map(
                lambda x: np.empty((self.share.rows, *x.shape[1:]), x.dtype), programs[0].out_info
            )
        workers = max(_cores(), len(devices)) if devices[0].platform == "cpu" else 2 * len(devices)
        workers = min(workers, max(1, len(rows) // self.shape.lanes))
        lock, stop, taken = threading.Lock(), threading.Event(), 0
        wide = jax.config.jax_enable_x64  # type: ignore[attr-defined]

        def work(number: int) -> None:
            nonlocal taken
            size = 2 * self.shape.lanes
            while not stop.is_set():
                with lock:
                    fair = max(self.shape.lanes, -(-(len(rows) - taken) // workers))
                    chunk = rows[taken : taken + min(size, fair, self.shape.rows)]
                    taken += len(chunk)
                if not len(chunk):
                    return
                began = time.perf_counter()
                # Settings made by a context manager belong to the thread that entered it.
                with jax.enable_x64(wide), jax.debug_nans(False), jax.debug_infs(False):
                    status = self._solve(programs[number], self.shared[number], settings, chunk)
                self.advance(int(np.count_nonzero(~np.isin(status, again))))
                # Short chunks keep the bar moving and let Ctrl-C through.
                affordable = CHUNK_SECONDS * len(chunk) / (time.perf_counter() - began)
                size = max(2 * self.shape.lanes, int(min(affordable, 16 * size)))

        with concurrent.futures.ThreadPoolExecutor(workers, "leafwise") as pool:
            try:
                tasks = [pool.submit(work, i % len(devices)) for i in range(workers)]
                for task in concurrent.futures.as_completed(tasks):
                    task.result()
            finally:
                stop.set()

    def _program(self, method: Method, settings: Settings, number: int) -> Any:
        sharding = make_single_device_sharding(self.share.devices[number])

        def like(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((self.shape.rows, *shape), dtype, sharding=sharding)

        data = [like(array.shape[1:], dtype) for array, dtype in self.mapped]
        entries = like(self.first_starts.shape[1:], self.problem.dtype)
        args = self.shared[number], data, entries, np.int32(0), settings
        return program(solve_chunk, self.problem, method, args, self.shape)

    def _solve(self, compiled: Any, shared: Any, settings: Settings, rows: Any) -> Any:
        count = len(rows)
        if rows[-1] - rows[0] + 1 == count:
            rows = slice(rows[0], rows[-1] + 1)
        data = [self._padded(on_host(array[rows], dtype)) for array, dtype in self.mapped]
        entries = self.first_starts
        if self.models:
            models = {leaf: array[rows] for leaf, array in self.models.items()}
            entries = self._padded(starts(self.problem, models, count))
        found = compiled(shared, data, entries, np.int32(count), settings)
        for every, new in zip(*map(jax.tree.leaves, (self.results, found)), strict=True):
            every[rows] = np.asarray(new)[:count]
        return self.results.status[rows]

    def _padded(self, rows: NDArray[Any]) -> NDArray[Any]:
        if len(rows) == self.shape.rows:
            return rows
        padded = np.zeros((self.shape.rows, *rows.shape[1:]), rows.dtype)
        padded[: len(rows)] = rows
        return padded


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
