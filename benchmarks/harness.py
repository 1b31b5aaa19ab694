"""Timing and reporting that every benchmark shares."""

import statistics
import time

import jax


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
