"""First calls in a new process, against that of `jax.jit` on the model and its Jacobian."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
from harness import duration, once, report
from peaks import TWO

import leafwise as lw

ROUNDS = 5


def bare(data):
    both = jax.jit(lambda *args: (TWO.residuals(*args), jax.jacfwd(TWO.residuals)(*args)))
    return [once(lambda: both(TWO.start, TWO.x, data[0]))[0]]


def single(data):
    seconds, result = once(lambda: lw.fit(TWO.residuals, TWO.start, args=(TWO.x, data[0])))
    np.testing.assert_allclose(result.errors[""], TWO.curve_fit(data[:1])[1, 0], rtol=1e-3)
    return [seconds]


def batch(data):
    seconds, result = once(lambda: TWO.leafwise(data))
    np.testing.assert_allclose(result.errors[""][:9], TWO.curve_fit(data[:9])[1], rtol=1e-3)
    return [seconds]


def scipy(data):
    return [once(lambda: TWO.curve_fit(data[:1]))[0]]


def follow_ups(_):
    t = np.arange(40.0)
    counts = np.random.default_rng(0).poisson(30 * np.exp(-t / 6) + 4).astype(float)

    def poisson(m):
        expected = m["signal"] * jnp.exp(-t / m["tau"]) + m["floor"]
        return jnp.sum(expected - counts * jnp.log(expected))

    first, result = once(lambda: lw.minimize(poisson, {"signal": 20.0, "tau": 5.0, "floor": 3.0}))
    later, _ = once(
        lambda: (
            result.profile("tau"),
            result.refit({"floor": 4.0}),
            result.contour("signal", "tau"),
        )
    )
    return [first, later]


def measure(*cases):
    """The median seconds of each function and environment, which take turns."""

    def run(function, environment):
        command = [sys.executable, __file__, function.__name__]
        printed = subprocess.check_output(command, env=os.environ | environment)
        return list(map(float, printed.split()))

    for case in cases:  # puts the solvers on disk
        run(*case)
    rounds = [[seconds for case in cases for seconds in run(*case)] for _ in range(ROUNDS)]
    return np.median(rounds, axis=0)


if __name__ == "__main__":
    if sys.argv[1:]:
        jax.devices()
        print(*globals()[sys.argv[1]](TWO.data(2000)))
        sys.exit()
    xla, empty = {"LEAFWISE_NATIVE": "off"}, {"LEAFWISE_CACHE": "off"}
    cases = {
        "first fit": (single, {}, 2.5),
        "first fit by XLA": (single, xla, 2.5),
        "first fit with an empty cache": (single, empty, 11),
        "first batch of 2,000": (batch, {}, 2),
        "first batch of 2,000 by XLA": (batch, xla, 5),
        "first batch of 2,000 with an empty cache": (batch, empty, None),
        "first curve_fit": (scipy, {}, None),
    }
    unit, *times, first, later = measure(
        (bare, {}), *(case[:2] for case in cases.values()), (follow_ups, {})
    )
    for (name, (*_, target)), seconds in zip(cases.items(), times, strict=True):
        measured = f"{duration(seconds)} against {duration(unit)}"
        report(f"{name}, time over bare", measured, seconds / unit, at_most=target)
    case = "profile, refit and contour, over the first fit or 0.5 s"
    report(case, f"{duration(later)} after {duration(first)}", later / max(first, 0.5), at_most=1)
