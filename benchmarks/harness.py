"""Timing and reporting that every benchmark shares."""

import ctypes
import os
import statistics
import subprocess
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import jax

os.environ.setdefault("LEAFWISE_CACHE", str(Path(__file__).parents[1] / ".cache" / "benchmarks"))


def once(function):
    """Seconds for one call, waiting for its arrays, and what it returned."""
    start = time.perf_counter()
    result = jax.block_until_ready(function())
    return time.perf_counter() - start, result


def race(*functions, calls=1, rounds=7):
    """Median warm seconds per call of each function. They take turns, so that drift is shared."""
    times = [[] for _ in functions]
    for function in functions:
        once(function)
    for _ in range(rounds):
        for function, seen in zip(functions, times, strict=True):
            seconds, _ = once(lambda function=function: _repeat(function, calls))
            seen.append(seconds / calls)
    return [statistics.median(seen) for seen in times]


def _repeat(function, calls):
    for _ in range(calls):
        result = function()
    return result


def with_xla(function):
    """The same call without the native evaluator."""
    return mock.patch.dict(os.environ, LEAFWISE_NATIVE="off")(lambda: function())


def compiled(name):
    """A C++ file in this folder as a library, or None without g++ and the headers that it needs."""
    flags = "-O3 -march=native -mprefer-vector-width=512 -ffast-math -fPIC -I/usr/include/eigen3"
    source = Path(__file__).resolve().with_name(name)
    with tempfile.TemporaryDirectory() as folder:
        try:
            # Linked apart, or -ffast-math would change the rounding of the whole process.
            for command in (
                ["g++", *flags.split(), "-DNDEBUG", "-c", source, "-o", "peer.o"],
                ["g++", "-shared", "peer.o", "-o", "peer.so", "-lmvec", "-lm"],
            ):
                subprocess.run(command, cwd=folder, check=True, capture_output=True)
        except (OSError, subprocess.CalledProcessError):
            return None
        return ctypes.CDLL(f"{folder}/peer.so")


def peak_memory(function):
    """The most memory that was added apart from mapped files, and the result."""
    import psutil

    process, done = psutil.Process(), threading.Event()

    def held():
        memory = process.memory_info()
        return memory.rss - getattr(memory, "shared", 0)

    def watch():
        while not done.is_set():
            seen.append(held())
            time.sleep(0.02)

    seen = [held()]
    watcher = threading.Thread(target=watch)
    watcher.start()
    result = function()
    done.set()
    watcher.join()
    return max(*seen, held()) - seen[0], result


def rates(ours, theirs):
    """Two speeds, in fits a second."""
    return f"{ours:,.0f} against {theirs:,.0f} fits/s"


def duration(seconds):
    """Seconds in a readable unit."""
    for unit, scale in (("s", 1), ("ms", 1e-3)):
        if seconds >= scale:
            return f"{seconds / scale:.3g} {unit}"
    return f"{seconds / 1e-6:.3g} µs"


def report(case, measured, ratio, *, at_least=None, at_most=None):
    """Print one figure beside its target."""
    verdict = ""
    if at_least is not None:
        verdict = f"target >= {at_least}: {'met' if ratio >= at_least else 'MISSED'}"
    if at_most is not None:
        verdict = f"target <= {at_most}: {'met' if ratio <= at_most else 'MISSED'}"
    print(f"{case:<62} {measured:<34} {ratio:8.2f}  {verdict}", flush=True)
