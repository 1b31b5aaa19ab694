"""Rows that share two rates or many entries, against sparse SciPy; and fluorescence, against lmfit.

The latter needs LEAFWISE_DATA to name a folder with the file that `fluorescence.py` describes.
"""

import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import calibration
import fluorescence
import jax
import jax.numpy as jnp
import lmfit
import numpy as np
from harness import duration, once, peak_memory, race, report, with_xla
from scipy import optimize, sparse, special

import leafwise as lw

jax.config.update("jax_enable_x64", True)

T = np.linspace(0, 10, 64)
START = {"a": 1.0, "b": 1.0, "c": 0.0, "k1": 1.5, "k2": 0.2}


def misfit(xp, m, y):
    return m["a"] * xp.exp(-m["k1"] * T) + m["b"] * xp.exp(-m["k2"] * T) + m["c"] - y


def simulated(rows, seed=0):
    rng = np.random.default_rng(seed)
    a, b, c = rng.uniform([0.5, 0.5, 0], [2, 2, 0.3], (rows, 3)).T[..., None]
    return misfit(np, {"a": a, "b": b, "c": c, "k1": 2, "k2": 0.3}, rng.normal(0, 0.02, (rows, 64)))


def with_leafwise(data):
    def residuals(m, y):
        return misfit(jnp, m, y)

    return lw.fit(residuals, START, args=(data,), in_axes=(None, 0), shared=["k1", "k2"])


def with_scipy(data):
    def residuals(p):
        own = p[2:].reshape(-1, 3).T[..., None]
        return misfit(np, dict(zip(START, (*own, *p[:2]), strict=True)), data).ravel()

    blocks = sparse.kron(sparse.eye(len(data)), np.ones((len(T), 3)))
    pattern = sparse.hstack([np.ones((data.size, 2)), blocks]).tocsr()
    start = np.r_[START["k1"], START["k2"], np.tile([START[name] for name in "abc"], len(data))]
    # With its default scaling it is slower, and stops a third of an error short.
    options = {"jac_sparsity": pattern, "x_scale": "jac"}
    return lambda: optimize.least_squares(residuals, start, **options).x[:2]


def against_scipy():
    data = simulated(5000)
    result, peer = with_leafwise(data), with_scipy(data)
    for name, value in zip(result.names, peer(), strict=True):
        assert abs(result.values[name] - value) < 0.1 * result.errors[name]
    ours = [lambda: with_leafwise(data), with_xla(lambda: with_leafwise(data))]
    *times, theirs = race(*ours, peer, rounds=3)
    for how, seconds in zip(("", " by XLA"), times, strict=True):
        case = f"5,000 rows{how}, against sparse least_squares"
        measured = f"{duration(seconds)} against {duration(theirs)}"
        report(case, measured, theirs / seconds, at_least=None if how else 10)


def a_million_rows():
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "rows.npy"
        np.save(file, np.concatenate([simulated(10**5, seed) for seed in range(10)]))
        data = np.load(file, mmap_mode="r")
        (tenth,) = race(lambda: with_leafwise(data[: 10**5]), rounds=3)
        added, (whole, result) = peak_memory(lambda: once(lambda: with_leafwise(data)))
    assert abs(result.values["k1"] - 2) < 4 * result.errors["k1"]
    report(
        "10^6 rows against 10^5", f"{whole:.1f} s against {tenth:.2f} s", whole / tenth, at_most=12
    )
    report("memory added by 10^6 rows, results included (GiB)", "", added / 2**30, at_most=1)


def many_shared_entries():
    cases = {
        "150 shared entries, 3,000 stars": (calibration.stars(3000, 75), 1),
        "16 cameras, 20,000 points": (calibration.bundle(20_000, 16), None),
    }
    for case, (problem, target) in cases.items():
        with warnings.catch_warnings(action="ignore", category=lw.LeafwiseWarning):
            (first, _), (ours, result) = once(problem.by_leafwise), once(problem.by_leafwise)
        theirs, peer = once(problem.by_scipy)
        # The freedom moves the values, so the costs are compared, in squared standard errors.
        assert result.success
        assert abs(result.cost - 2 * peer.cost) < 0.1 * result.cost / result.dof
        measured = f"{duration(ours)} against {duration(theirs)}"
        report(f"{case}, against sparse least_squares", measured, theirs / ours, at_least=target)
        report(f"{case}, first call (s)", "", first, at_most=120)


def traces_by_leafwise(times, traces):
    options = {"in_axes": (None, None, 0), "shared": ["k", "centre", "width"]}
    result = lw.fit(fluorescence.residuals, fluorescence.START, args=(times, traces), **options)
    return result.values["k"]


def traces_by_lmfit(times, traces):
    """By variable projection: the amplitudes are solved for inside the residuals."""

    def residuals(params):
        *k, centre, width = params.valuesdict().values()
        basis = fluorescence.decays(np, special.erfc, np.array(k), centre, width, times).T
        return (basis @ np.linalg.lstsq(basis, traces.T)[0] - traces.T).ravel()

    start = fluorescence.START
    rates = {f"k{i}": k for i, k in enumerate(start["k"])}
    params = lmfit.create_params(**rates, centre=start["centre"], width=start["width"])
    return list(lmfit.minimize(residuals, params).params.valuesdict().values())[:4]


def real_traces():
    if "LEAFWISE_DATA" not in os.environ:
        print("fluorescence: not measured; set LEAFWISE_DATA")
        return
    commands = [[sys.executable, __file__, f"traces_by_{name}"] for name in ("leafwise", "lmfit")]
    rounds = [[subprocess.check_output(command).split() for command in commands] for _ in range(4)]
    medians = np.median(np.array(rounds[1:], float), axis=0)
    for call, (ours, theirs) in zip(("first", "warm"), medians.T, strict=True):
        case = f"fluorescence, {call} call, against lmfit with projection"
        measured = f"{duration(ours)} against {duration(theirs)}"
        report(case, measured, theirs / ours, at_least=2 if call == "warm" else 1)


if __name__ == "__main__":
    if sys.argv[1:]:
        data = fluorescence.read(Path(os.environ["LEAFWISE_DATA"]))
        for _ in ("first", "warm"):
            seconds, found = once(lambda: globals()[sys.argv[1]](*data))
            np.testing.assert_allclose(found, [0.22498, 0.068069, 0.0212251, 1.5968e-4], rtol=2e-4)
            print(seconds)
        sys.exit()
    against_scipy()
    a_million_rows()
    many_shared_entries()
    real_traces()
