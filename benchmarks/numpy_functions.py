"""Functions that are written with NumPy: against the same in JAX, and against SciPy.

With LEAFWISE_DATA set, it also fits the models of `numpy_models.py` beside that folder.
"""

import inspect
import os
import sys
import warnings
from pathlib import Path

import jax.numpy as jnp
import numpy as np
from harness import duration, once, race, rates, report
from lmfit import lineshapes
from peaks import ONE, TWO
from scipy import optimize

import leafwise as lw

ROWS, LOOPED = 50_000, 500


def batch(name, case):
    data = case.data(ROWS)

    def fit(xp):
        return lambda: lw.curve_fit(lambda x, *p: case.curve(xp, x, p), case.x, data, case.start)

    first, (popt, pcov) = once(fit(np))
    values, errors = case.curve_fit(data[:LOOPED])
    assert (np.abs(popt[:LOOPED] - values) < 0.01 * errors).all()
    np.testing.assert_allclose(np.einsum("rii->ri", pcov[:LOOPED]) ** 0.5, errors, rtol=0.01)
    ours, in_jax, loop = race(fit(np), fit(jnp), lambda: case.curve_fit(data[:LOOPED]), rounds=5)
    report(f"{name}: NumPy's time over JAX's", duration(ours), ours / in_jax, at_most=1.1)
    speeds = ROWS / ours, LOOPED / loop
    report("  over a curve_fit loop", rates(*speeds), speeds[0] / speeds[1], at_least=60)
    report("  first call, over that loop", duration(first), ROWS / first / speeds[1])


def compared(f, x, truth, start):
    """Whether it compiled; its calls and those of `least_squares`; and the time of each."""
    y, calls = f(x, *truth), [0]
    y = np.random.default_rng(0).normal(y, 0.01 * np.ptp(y))

    def residuals(p):
        calls[0] += 1
        return f(x, *p) - y

    their_time, theirs = once(lambda: optimize.least_squares(residuals, start))
    their_calls, calls[0] = calls[0], 0
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", lw.LeafwiseWarning)  # some of the models are degenerate
        our_time, ours = once(lambda: lw.fit(residuals, list(map(float, start))))
    assert ours.cost <= 2 * theirs.cost * (1 + 1e-8), f.__name__
    is_compiled = not ours.evaluator.startswith("differences")
    return is_compiled, calls[0], their_calls, our_time, their_time


def survey(name, cases, at_least=None):
    found = np.array([compared(*case) for case in cases])
    is_compiled = found[:, 0] == 1
    share = f"{is_compiled.sum()} of {len(found)}"
    report(f"{name}: share that compiles", share, is_compiled.mean(), at_least=at_least)
    report("  median first call, in seconds", "", np.median(found[is_compiled, 3]))
    if (rest := found[~is_compiled, 1:]).size:
        ours, theirs, our_time, their_time = rest.sum(axis=0)
        each = ", ".join(f"{ratio:.2f}" for ratio in rest[:, 0] / rest[:, 1])
        report("  calls of the rest, over least_squares's", each, ours / theirs, at_most=1.5)
        report("  their time, over least_squares's", duration(our_time), our_time / their_time)


def line_shapes():
    for name in lineshapes.functions:
        f, x = getattr(lineshapes, name), np.linspace(0.2, 6, 150)
        defaults = [p.default for p in inspect.signature(f).parameters.values()][1:]
        count = next((i for i, d in enumerate(defaults) if not isinstance(d, int | float)), None)
        start = np.array([d or 0.4 for d in defaults[:count]])
        if start.size:
            yield f, x, 1.1 * start, start


if __name__ == "__main__":
    batch("Two peaks", TWO)
    batch("One peak", ONE)
    survey("lmfit's line shapes", line_shapes())
    if folder := os.environ.get("LEAFWISE_DATA"):
        sys.path.append(str(Path(folder).parent))
        from numpy_models import SAMPLE, STRESS

        survey("Common idioms", [case[2:] for case in SAMPLE], at_least=0.7)
        survey("Rare idioms", [case[2:] for case in STRESS])
