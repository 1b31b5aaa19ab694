"""Many small fits, against loops of curve_fit and lmfit and against vmapped Optimistix."""

import os
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import lineax
import lmfit
import numpy as np
import optimistix as optx
import psutil
from harness import race, report
from scipy.optimize import curve_fit

import leafwise as lw

jax.config.update("jax_enable_x64", True)


def peak(xp, x, height, centre, width):
    return height * xp.exp(-0.5 * ((x - centre) / width) ** 2)


def two_peaks(xp, x, p):
    return peak(xp, x, p[0], p[1], p[2]) + peak(xp, x, p[3], p[4], p[5]) + p[6] + p[7] * x


def one_peak(xp, x, p):
    return peak(xp, x, p[0], p[1], p[2]) + p[3]


class Case:
    def __init__(self, curve, start, points):
        self.curve, self.start, self.x = curve, np.array(start), np.linspace(-5, 5, points)

    def data(self, rows, seed=0):
        rng = np.random.default_rng(seed)
        truth = self.start * (1 + rng.uniform(-0.15, 0.15, (rows, len(self.start))))
        clean = self.curve(np, self.x, truth.T[..., None])
        return clean + rng.normal(0, 0.1, clean.shape)

    def residuals(self, p, x, y):
        return self.curve(jnp, x, p) - y

    def leafwise(self, data, **options):
        args, axes = (self.x, data), (None, None, 0)
        return lw.fit(self.residuals, self.start, args=args, in_axes=axes, **options)

    def curve_fit(self, data, **options):
        def curve(x, *p):
            return self.curve(np, x, p)

        fits = [curve_fit(curve, self.x, y, self.start, **options) for y in data]
        return np.array([p for p, _ in fits]), np.sqrt([np.diag(c) for _, c in fits])

    def lmfit(self, data):
        def residuals(params, y):
            return self.curve(np, self.x, list(params.valuesdict().values())) - y

        params = lmfit.create_params(**{f"p{i}": value for i, value in enumerate(self.start)})
        fits = (lmfit.minimize(residuals, params, args=(y,)).params for y in data)
        return np.array([list(fitted.valuesdict().values()) for fitted in fits])

    def optimistix(self, linear_solver):
        solver = optx.LevenbergMarquardt(rtol=1e-6, atol=1e-6, linear_solver=linear_solver)

        def solve(y):
            def residuals(p, y):
                return self.residuals(p, self.x, y)

            p = optx.least_squares(residuals, solver, jnp.asarray(self.start), y, throw=False).value
            jacobian, misfit = jax.jacfwd(residuals)(p, y), residuals(p, y)
            variance = misfit @ misfit / (len(y) - len(p))
            return p, jnp.sqrt(jnp.diag(jnp.linalg.inv(jacobian.T @ jacobian)) * variance)

        return jax.jit(jax.vmap(solve))


TWO = Case(two_peaks, [3.0, -1.5, 0.7, 2.0, 1.5, 0.9, 0.5, 0.1], 256)
ONE = Case(one_peak, [3.0, 0.5, 1.0, 0.5], 64)


def rates(ours, theirs):
    return f"{ours:,.0f} against {theirs:,.0f} fits/s"


def against_peers(label, case, rows, loop_target, vmap_target=None):
    data = case.data(rows)
    result = case.leafwise(data)
    values, errors = case.curve_fit(data[:300], xtol=1e-14, ftol=1e-14)
    assert result.success.all()
    assert np.all(np.abs(result.values[""][:300] - values) < 1e-3 * errors)
    np.testing.assert_allclose(result.errors[""][:300], errors, rtol=1e-3)
    assert np.all(np.abs(case.lmfit(data[:100]) - values[:100]) < 1e-2 * errors[:100])
    peers = [
        ("a curve_fit loop", 300, lambda: case.curve_fit(data[:300]), loop_target),
        ("an lmfit loop", 100, lambda: case.lmfit(data[:100]), None),
    ]
    if vmap_target:
        some = jnp.asarray(data[:1000])
        solvers = [case.optimistix(s) for s in (lineax.QR(), lineax.Normal(lineax.Cholesky()))]
        times = race(*(lambda solve=solve: solve(some) for solve in solvers), rounds=1)
        best = solvers[np.argmin(times)]
        assert np.all(np.abs(best(some)[0][:300] - values) < 1e-2 * errors)
        peers.append(("vmapped Optimistix", len(some), lambda: best(some), vmap_target))
    ours, *times = race(lambda: case.leafwise(data), *(peer[2] for peer in peers), rounds=5)
    for (name, count, _, target), seconds in zip(peers, times, strict=True):
        ratio = (rows / ours) / (count / seconds)
        report(
            f"{label}, against {name}",
            rates(rows / ours, count / seconds),
            ratio,
            at_least=target,
        )


def rate_on_cores(count):
    """In a process of its own, since XLA sizes its thread pool at the start."""
    cores = sorted(os.sched_getaffinity(0))[:count]
    command = ["taskset", "-c", ",".join(map(str, cores)), sys.executable, __file__, "rate"]
    return float(subprocess.run(command, capture_output=True, check=True).stdout)


def scaling_with_cores():
    if not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2:
        print("two cores against one: not measured, for want of two cores to pin to")
        return
    two, one = np.median([[rate_on_cores(2), rate_on_cores(1)] for _ in range(3)], axis=0)
    report("two cores against one", rates(two, one), two / one, at_least=1.7)


def slow_rows():
    """Time against steps, when 1% of the rows never end."""

    def residuals(p, y, drag):
        """A slope that is `drag` times too steep makes the steps that much too short."""
        misfit = ONE.residuals(p, ONE.x, y)
        return misfit + (drag - 1) * (misfit - jax.lax.stop_gradient(misfit))

    def fit(*args):
        return lw.fit(residuals, ONE.start, args=args, in_axes=(None, 0, 0), max_steps=500)

    clean, slow = ONE.data(100_000), np.arange(100_000) % 100 == 0
    # A parabola is fitted ever better by a taller, wider peak, which needs the accurate solve.
    parabolas = np.where(slow[:, None], 3 - 0.1 * ONE.x**2 - 0.001 * ONE.x**4, clean)
    cases = (
        (clean, np.ones(len(clean))),
        (clean, np.where(slow, 2000.0, 1)),
        (parabolas, 1.0 + 0 * slow),
    )
    with warnings.catch_warnings(action="ignore", category=lw.LeafwiseWarning):
        plain, *results = (fit(*args) for args in cases)
        base, *times = race(*(lambda args=args: fit(*args) for args in cases), rounds=5)
    for kind, result, seconds in zip(("well", "ill"), results, times, strict=True):
        assert np.all(result.status[slow] == lw.Status.MAX_STEPS)
        steps = np.sum(result.steps + 1) / np.sum(plain.steps + 1)
        measured = f"{seconds / base:.2f}x the time for {steps:.2f}x the steps"
        case = f"1% of rows, {kind} conditioned, run to 500 steps"
        report(case, measured, seconds / base / steps, at_most=1.3)


def peak_memory(function):
    """The most memory that was added apart from mapped files, and the result."""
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


def a_million_rows():
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "cube.npy"
        cube = np.lib.format.open_memmap(file, "w+", float, (10**6, len(TWO.x)))
        for block in range(20):
            cube[block * 50_000 : (block + 1) * 50_000] = TWO.data(50_000, seed=block)
        cube.flush()
        cube = np.load(file, mmap_mode="r")
        TWO.leafwise(cube[:100])
        added, result = peak_memory(lambda: TWO.leafwise(cube))
        # Every tenth in turn, so that both timings read the same pages and last as long.
        tenths, whole = race(
            lambda: [TWO.leafwise(part).success for part in np.split(cube, 10)],
            lambda: TWO.leafwise(cube).success,
            rounds=1,
        )
    tenth = tenths / 10
    assert result.success.all()
    measured = f"{whole:.1f} s against {tenth:.2f} s"
    report("10^6 memory-mapped rows against 10^5", measured, whole / tenth, at_most=11)
    report("memory added by 10^6 rows, results included (GiB)", "", added / 2**30, at_most=1)


if __name__ == "__main__":
    if sys.argv[1:] == ["rate"]:
        data = TWO.data(50_000)
        print(len(data) / race(lambda: TWO.leafwise(data), rounds=3)[0])
        sys.exit()
    on_cpu = jax.default_backend() == "cpu"
    against_peers("two peaks on a slope", TWO, 50_000, 25, 8 if on_cpu else 5)
    against_peers("one peak on a floor", ONE, 200_000, 60)
    if on_cpu:
        scaling_with_cores()
    slow_rows()
    a_million_rows()
