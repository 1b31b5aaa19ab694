"""Many small fits: tidy, with empty rows, and a million, against other fitters.

To compare with release 0.1 too, set LEAFWISE_FIRST_RELEASE to the `src` folder of a copy of it.
"""

import concurrent.futures
import ctypes
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import lineax
import lmfit
import numpy as np
import optimistix as optx
from harness import compiled, peak_memory, race, rates, report, with_xla
from peaks import ONE, TWO

import leafwise as lw


def with_lmfit(case, data):
    def residuals(params, y):
        return case.curve(np, case.x, list(params.valuesdict().values())) - y

    params = lmfit.create_params(**{f"p{i}": value for i, value in enumerate(case.start)})
    fits = (lmfit.minimize(residuals, params, args=(y,)).params for y in data)
    return np.array([list(fitted.valuesdict().values()) for fitted in fits])


def optimistix(case, linear_solver):
    solver = optx.LevenbergMarquardt(rtol=1e-6, atol=1e-6, linear_solver=linear_solver)

    def solve(y):
        def residuals(p, y):
            return case.residuals(p, case.x, y)

        p = optx.least_squares(residuals, solver, jnp.asarray(case.start), y, throw=False).value
        jacobian, misfit = jax.jacfwd(residuals)(p, y), residuals(p, y)
        variance = misfit @ misfit / (len(y) - len(p))
        return p, jnp.sqrt(jnp.diag(jnp.linalg.inv(jacobian.T @ jacobian)) * variance)

    return jax.jit(jax.vmap(solve))


def tiny_solver():
    """A function that fits `TWO` on every core, or None without g++ and Ceres's headers."""
    if (library := compiled("tiny_solver.cc")) is None:
        print("against TinySolver: not measured, for want of g++ or libceres-dev")
        return None
    solve = library.fit
    solve.argtypes = [ctypes.c_long, *[np.ctypeslib.ndpointer(float, flags="C")] * 4]

    def fit(data):
        values, errors = np.tile(TWO.start, (2, len(data), 1))
        parts = (np.array_split(x, 8 * os.cpu_count()) for x in (data, values, errors))
        with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(lambda y, *found: solve(len(y), TWO.x, y, *found), *parts))
        return values, errors

    return fit


def against_peers(label, case, rows, loop_target):
    data = case.data(rows)
    values, errors = case.curve_fit(data[:300], xtol=1e-14, ftol=1e-14)

    def check(found, found_errors=None, within=1e-2):
        count = min(len(found), len(values))
        assert np.all(np.abs(found[:count] - values[:count]) < within * errors[:count])
        if found_errors is not None:
            np.testing.assert_allclose(found_errors[:count], errors, rtol=1e-3)

    ours = [lambda: case.leafwise(data), with_xla(lambda: case.leafwise(data))]
    for result in (fit() for fit in ours):
        assert result.success.all()
        check(result.values[""], result.errors[""], within=1e-3)
    check(with_lmfit(case, data[:100]))
    peers = [
        ("a curve_fit loop", 300, lambda: case.curve_fit(data[:300]), loop_target),
        ("an lmfit loop", 100, lambda: with_lmfit(case, data[:100]), None),
    ]
    if case is TWO:
        some = jnp.asarray(data[:1000])
        solvers = [optimistix(case, s) for s in (lineax.QR(), lineax.Normal(lineax.Cholesky()))]
        times = race(*(lambda solve=solve: solve(some) for solve in solvers), rounds=1)
        best = solvers[np.argmin(times)]
        check(*best(some))
        peers.append(("vmapped Optimistix", len(some), lambda: best(some), 8))
        if tiny := tiny_solver():
            check(*tiny(data))
            peers.append(("TinySolver", rows, lambda: tiny(data), 1.5))
    native, xla, *times = race(*ours, *(peer[2] for peer in peers), rounds=5)
    for (name, count, _, target), seconds in zip(peers, times, strict=True):
        for how, taken, least in (("", native, target), (" by XLA", xla, None)):
            speeds = rows / taken, count / seconds
            case_name = f"{label}{how}, against {name}"
            report(case_name, rates(*speeds), speeds[0] / speeds[1], at_least=least)


def rate_in_a_process(*launcher, **variables):
    """Fits of two peaks a second."""
    command, environment = [*launcher, sys.executable, __file__, "rate"], os.environ | variables
    return float(subprocess.run(command, capture_output=True, check=True, env=environment).stdout)


def rate_on_cores(count):
    """In a process of its own, since XLA sizes its thread pool at the start."""
    cores = sorted(os.sched_getaffinity(0))[:count]
    return rate_in_a_process("taskset", "-c", ",".join(map(str, cores)))


def against_the_first_release():
    case = "two peaks by XLA, against release 0.1"
    if not (folder := os.environ.get("LEAFWISE_FIRST_RELEASE")):
        print(f"{case}: not measured, for want of LEAFWISE_FIRST_RELEASE")
        return
    speeds = rate_in_a_process(LEAFWISE_NATIVE="off"), rate_in_a_process(PYTHONPATH=folder)
    report(case, rates(*speeds), speeds[0] / speeds[1], at_least=1)


def scaling_with_cores():
    if not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2:
        print("two cores against one: not measured, for want of two cores to pin to")
        return
    two, one = np.median([[rate_on_cores(2), rate_on_cores(1)] for _ in range(3)], axis=0)
    report("two cores against one", rates(two, one), two / one, at_least=1.7)


def empty_rows():
    tidy, noise = TWO.data(20_000), TWO.noise(20_000)
    mixed = np.where(np.arange(len(tidy))[:, None] % 10 == 0, noise, tidy)
    heights = {"": lw.Bounds(np.where(np.isin(np.arange(8), (0, 3)), 0, -np.inf))}
    costs = [TWO.leafwise(data, heights).cost for data in (tidy, mixed)]
    np.testing.assert_array_equal(*(cost[1::10] for cost in costs))
    ours = [
        lambda: TWO.leafwise(tidy, heights),
        lambda: TWO.leafwise(mixed, heights),
        lambda: TWO.leafwise(noise[:4000]),
    ]
    *times, loop = race(*ours, *map(with_xla, ours), lambda: TWO.curve_fit(noise[:60]), rounds=3)
    for how, (none, some, every) in (("", times[:3]), (" by XLA", times[3:])):
        case, measured = f"a tenth pure noise{how}, time over none", f"{some:.2f} s, {none:.2f} s"
        report(case, measured, some / none, at_most=None if how else 3)
        case, speeds = f"all pure noise{how}, against a curve_fit loop", (4000 / every, 60 / loop)
        report(case, rates(*speeds), speeds[0] / speeds[1], at_least=None if how else 20)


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
        values, errors = TWO.curve_fit(data[:50], xtol=1e-14, ftol=1e-14)
        assert np.all(np.abs(TWO.leafwise(data).model[:50] - values) < 1e-3 * errors)
        print(len(data) / race(lambda: TWO.leafwise(data), rounds=3)[0])
        sys.exit()
    warnings.simplefilter("ignore")
    against_peers("two peaks", TWO, 50_000, 100)
    against_peers("one peak", ONE, 200_000, 200)
    against_the_first_release()
    empty_rows()
    if jax.default_backend() == "cpu":
        scaling_with_cores()
    a_million_rows()
