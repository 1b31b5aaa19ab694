"""The Mauna Loa fit, warm against lmfit and cold against Optimistix; a fit with a fixed eigh."""

import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import lmfit
import numpy as np
import optimistix as optx
from harness import duration, once, race, report

import leafwise as lw

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import co2

T, PPM = co2.load()
START = np.hstack(jax.tree.leaves(co2.START))
POSITIVE = np.array([0, 1, 1, 1, 0, 0, 0, 0], bool)
BEST_COST = 1652.208514


def curve(xp, p, t):
    angle = 2 * np.pi * t / p[3]
    season = sum(p[3 + k] * xp.sin(k * angle) + p[5 + k] * xp.cos(k * angle) for k in (1, 2))
    return p[0] + p[1] * xp.exp(t / p[2]) + season


def with_leafwise():
    result = lw.fit(co2.residuals, co2.START, co2.FREE, args=(T, PPM))
    return result.cost, np.hstack(list(result.errors.values()))


PARAMS = lmfit.Parameters()
for i, value in enumerate(START):
    PARAMS.add(f"p{i}", value, min=0 if POSITIVE[i] else -np.inf)


def with_lmfit():
    result = lmfit.minimize(lambda p: curve(np, list(p.valuesdict().values()), T) - PPM, PARAMS)
    return result.chisqr, np.array([p.stderr for p in result.params.values()])


def with_optimistix():
    def residuals(x, data):
        return curve(jnp, jnp.where(POSITIVE, jnp.exp(x * POSITIVE), x), data[0]) - data[1]

    start = np.where(POSITIVE, np.log(np.where(POSITIVE, START, 1)), START)
    solver = optx.LevenbergMarquardt(rtol=1e-8, atol=1e-8)
    found = optx.least_squares(residuals, solver, jnp.asarray(start), (T, PPM))
    x = np.array(found.value)
    x[POSITIVE] = np.exp(x[POSITIVE])
    return np.sum((curve(np, x, T) - PPM) ** 2), None


def first_call(name):
    return float(
        subprocess.run([sys.executable, __file__, name], capture_output=True, check=True).stdout
    )


@lw.model
class Chain:
    coupling: jax.Array
    time: float

    @lw.derived
    def rates(self):
        return jnp.linalg.eigvalsh(self.coupling)


def derived_value():
    noise = np.random.default_rng(0).normal(size=(800, 800))
    coupling = jnp.asarray(noise @ noise.T / 800)
    y = np.exp(-0.7 * np.linalg.eigvalsh(coupling)) + 0.01 * noise[0]

    def fit():
        return lw.fit(lambda m: jnp.exp(-m.rates * m.time) - y, Chain(coupling, 10.0), "time")

    result = fit()
    assert abs(result.model.time - 0.7) < 0.01
    whole, eigh = race(lambda: fit().cost, lambda: jnp.linalg.eigvalsh(coupling))
    case = f"a fit of {result.steps} steps, against its one 800 x 800 eigh"
    report(case, f"{duration(whole)} against {duration(eigh)}", whole / eigh, at_most=1.5)


if __name__ == "__main__":
    if sys.argv[1:]:
        seconds, (cost, _) = once(globals()[sys.argv[1]])
        assert abs(cost - BEST_COST) < 1e-5
        print(seconds)
        sys.exit()
    (cost, errors), (other_cost, other_errors) = with_leafwise(), with_lmfit()
    np.testing.assert_allclose([cost, other_cost], BEST_COST, rtol=1e-8)
    np.testing.assert_allclose(errors, other_errors, rtol=1e-3)
    ours, theirs = race(with_leafwise, with_lmfit, calls=10, rounds=15)
    measured = f"{duration(ours)} against {duration(theirs)}"
    report("warm CO2 fit with errors, against lmfit", measured, theirs / ours, at_least=1.5)
    cold = [[first_call(name) for name in ("with_leafwise", "with_optimistix")] for _ in range(3)]
    ours, theirs = np.median(cold, axis=0)
    measured = f"{duration(ours)} against {duration(theirs)}"
    report("first CO2 fit, time over Optimistix's first", measured, ours / theirs, at_most=1.5)
    with jax.enable_x64(True):  # or the bare eigh would be in float32, and the fit's in float64
        derived_value()
