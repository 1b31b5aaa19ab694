"""How often the intervals of `fit_curve` cover the truth, and its report raises a false alarm.

Each noise model gets 2,000 simulations of a Gaussian on a level. An interval is the value plus or
minus Student's t errors, and one that is missing does not cover. The figure given is that of the
parameter furthest from the nominal rate. The data span 50 lengths of red noise, unless stated.

Then comes the table of `coverage_table.py`.
"""

import warnings

import coverage_table
import jax
import numpy as np
from harness import report
from scipy import stats

import leafwise as lw
from leafwise import shapes

jax.config.update("jax_enable_x64", True)

COUNT = 2000
LEVELS = 68.27, 95.0
TRUTH = {"line": shapes.Gaussian(60.0, 48.0, 4.0), "level": shapes.Polynomial(0, [2.0])}
CURVE = {"line": shapes.Gaussian(), "level": shapes.Polynomial(0)}
X = np.linspace(0, 100, 400)
ALARMS = "correlated along x", "is too high", "is too low", "is not equal"


def truth_at(x):
    return sum(shape(x) for shape in TRUTH.values())


def covariance(red, length, white):
    return red**2 * np.exp(-abs(X - X[:, None]) / length) + white**2 * np.eye(X.size)


def gaussian(rng, count, matrix):
    return truth_at(X) + rng.normal(size=(count, X.size)) @ np.linalg.cholesky(matrix).T


def scatter(rng, count):
    return X, rng.normal(truth_at(X), 0.5, (count, X.size)), {}


def sigma(rng, count):
    errors = rng.uniform(0.2, 1, X.size)
    return X, rng.normal(truth_at(X), errors, (count, X.size)), {"sigma": errors}


def known_covariance(rng, count):
    matrix = covariance(0.3, 2, 0.3)
    return X, gaussian(rng, count, matrix), {"covariance": matrix}


def x_sigma(rng, count):
    _, y, _ = scatter(rng, count)
    return rng.normal(X, 0.4, y.shape), y, {"sigma": 0.5, "x_sigma": 0.4}


def poisson(rng, count, exposure=1.0):
    return X, rng.poisson(exposure * truth_at(X), (count, X.size)), {"noise": "poisson"}


def red(rng, count, length=2):
    return X, gaussian(rng, count, covariance(0.3, length, 0.3)), {"noise": "red"}


CASES = {
    "nothing given": (scatter, 3),
    "sigma": (sigma, 3),
    "covariance": (known_covariance, 3),
    "x_sigma": (x_sigma, 3),
    "poisson": (poisson, 3),
    "red": (red, 5),
    "red, on white noise": (lambda *args: (*scatter(*args)[:2], {"noise": "red"}), 5),
    "nothing given, on red noise": (lambda *args: (*red(*args)[:2], {}), None),
    "red, over 200 lengths": (lambda *args: red(*args, length=0.5), 5),
}
"""How to simulate each, and by how many points coverage may miss. None for misstated noise."""


def simulated(name, count=COUNT):
    x, y, noise = CASES[name][0](np.random.default_rng(list(CASES).index(name)), count)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", lw.LeafwiseWarning)
        return lw.fit_curve(CURVE, x, y, progress=False, **noise)


def coverage(result):
    """At each level, the percentage for the parameter that is furthest from it."""
    misses = np.column_stack(
        [abs(result.values[p] - lw.get(TRUTH, p)) / result.errors[p] for p in lw.paths(TRUTH)]
    )
    reaches = {level: stats.t.ppf(0.5 + level / 200, result._record.noise_dof) for level in LEVELS}
    rates = {level: 100 * np.mean(reach > misses.T, axis=1) for level, reach in reaches.items()}
    return {level: each[np.argmax(abs(each - level))] for level, each in rates.items()}


def alarms(result):
    """The percentage of fits whose own report doubts the noise."""
    return 100 * np.mean([any(alarm in text for alarm in ALARMS) for text in map(repr, result)])


if __name__ == "__main__":
    for name, (_, allowed) in CASES.items():
        result = simulated(name)
        for level, rate in coverage(result).items():
            case = f"{name}: {level:.0f}% interval, points off"
            report(case, f"covers {rate:.1f}%", abs(rate - level), at_most=allowed)
        converged = f"{result.success.sum():,} of {COUNT:,} converged"
        report(f"{name}: alarms, %", converged, alarms(result), at_most=allowed and 1)
    coverage_table.print_table()
