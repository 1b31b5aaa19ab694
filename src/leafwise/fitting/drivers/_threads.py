"""Share rows among a thread for each core or device."""

import concurrent.futures
import os
import threading
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from leafwise.fitting.drivers._stepping import BATCH_LANES
from leafwise.fitting.tracing import Problem
from leafwise.programs import same_settings, unchecked
from leafwise.solvers import Array

T = TypeVar("T")

CHUNK_ROWS, CHUNK_BYTES = 16 * BATCH_LANES, 2**25
"""A chunk ends with lanes idle, so it should be long. These bound what a thread holds at once."""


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
    if count == 1:
        return work(0)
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


def in_chunks(
    work: Callable[[Array, int], T], rows: int, most: int, devices: int, cancelled: threading.Event
) -> list[T]:
    """`work` of each chunk of at most `most` rows and the number of its device, in order."""
    threads = max(1, min(max(cores(), devices), rows // min(max(most, 1), BATCH_LANES)))
    size = max(1, min(most, -(-rows // threads)))
    starts, lock, found = iter(range(0, rows, size)), threading.Lock(), dict[int, T]()

    def share(thread: int) -> None:
        while not cancelled.is_set():
            with lock:
                start = next(starts, None)
            if start is None:
                return
            found[start] = work(np.arange(start, min(start + size, rows)), thread % devices)

    in_threads(share, threads, cancelled)
    return [found[start] for start in sorted(found)]
