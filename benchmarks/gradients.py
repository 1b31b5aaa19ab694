"""The gradient of a fitted rate by the data, first and warm, against Optimistix."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optimistix as optx
from harness import duration, once, race, report

import leafwise as lw

jax.config.update("jax_enable_x64", True)

T = np.linspace(0, 4, 40)
Y = np.random.default_rng(0).normal(3 * np.exp(-0.7 * T) + 0.5, 0.05)


def residuals(p, y):
    return p[0] * jnp.exp(-p[1] * T) + p[2] - y


@jax.jit
@jax.grad
def with_leafwise(y):
    return lw.solve(residuals, np.ones(3), args=(y,)).model[1]


@jax.jit
@jax.grad
def with_optimistix(y):
    solver = optx.LevenbergMarquardt(rtol=1e-8, atol=1e-8)
    return optx.least_squares(residuals, solver, jnp.ones(3), y).value[1]


def first_call(name):
    return float(
        subprocess.run([sys.executable, __file__, name], capture_output=True, check=True).stdout
    )


if __name__ == "__main__":
    if sys.argv[1:]:
        print(once(lambda: globals()[sys.argv[1]](Y))[0])
        sys.exit()
    np.testing.assert_allclose(with_leafwise(Y), with_optimistix(Y), rtol=1e-6, atol=1e-8)
    cold = [[first_call(name) for name in ("with_leafwise", "with_optimistix")] for _ in range(3)]
    ours, theirs = np.median(cold, axis=0)
    measured = f"{duration(ours)} against {duration(theirs)}"
    report("first gradient of a fit, time over Optimistix's", measured, ours / theirs, at_most=2)
    ours, theirs = race(lambda: with_leafwise(Y), lambda: with_optimistix(Y), calls=100)
    measured = f"{duration(ours)} against {duration(theirs)}"
    report("warm gradient of a fit, time over Optimistix's", measured, ours / theirs)
