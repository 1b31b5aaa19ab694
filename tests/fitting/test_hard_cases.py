"""One table of hard cases, against every way of posing a fit.

Each case needs one mechanism. Most allow too few steps for a scan, which could stand in for it.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import NamedTuple

import everyday
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import least_squares

import leafwise as lw
from leafwise.fitting.drivers import _minimize
from leafwise.fitting.evaluators import CostFunction, _cost_function

NO_SCAN = 200


class Case(NamedTuple):
    curve: Callable
    x: np.ndarray
    truth: tuple
    start: tuple
    sigma: float
    lower: tuple | float = -np.inf
    max_steps: int = NO_SCAN
    seed: int = 0

    @property
    def y(self):
        rng = np.random.default_rng(self.seed)
        return rng.normal(self.curve(np, self.x, *self.truth), self.sigma)

    @property
    def free(self):
        return {"p": lw.Bounds(np.broadcast_to(self.lower, len(self.start)))}

    @property
    def model(self):
        return {"p": np.array(self.start, float)}

    def residuals(self, m, x, y):
        return (self.curve(jnp, x, *m["p"]) - y) / self.sigma

    def half_chi_square(self, m, x, y):
        return jnp.sum(self.residuals(m, x, y) ** 2) / 2

    def chi_square(self, p):
        return np.sum(((self.curve(np, self.x, *p) - self.y) / self.sigma) ** 2)


def front(xp, t, offset, rate):
    return offset + xp.sqrt(rate * t)


def sinking_front(xp, t, offset, rate):
    """Data that fall are made from a negative rate, which the fit may not have."""
    return offset + (-0.1 * t if xp is np and rate < 0 else xp.sqrt(rate * t))


def guinier(xp, q, size):
    return xp.exp(-((q * size) ** 2))


def twins(xp, t, a, b):
    return (a + b) * t + (a - b) ** 2 * t**2


def on_the_saddle(case):
    """Twins that start equal, and at their best as long as they stay so."""
    return case._replace(start=(case.x @ case.y / (case.x @ case.x) / 2,) * 2)


def line_on_floor(xp, x, height, centre, width, floor):
    return everyday.gauss(xp, x, height, centre, width) + floor


def decay(xp, t, amount, rate):
    return amount * xp.exp(-rate * t)


def line(xp, t, offset, slope):
    return offset + slope * t


def power_law(xp, x, amplitude, exponent):
    return amplitude * x**exponent


T, KNEE = np.linspace(0, 8, 40), np.linspace(5000, 9000, 21)
CASES = {
    "off a bound": Case(front, T, (1, 3), (0.1, 0), 0.02, (-np.inf, 0)),
    "off a saddle": on_the_saddle(Case(twins, T, (1, 1.5), (), 0.05)),
    "off a plateau": Case(guinier, T / 4, (0.8,), (0,), 0.01),
    "along a kink": Case(
        everyday.broken_line, KNEE, (7000, 0.9, 2e-5, 5e-5), (6500, 1, 0, 1e-4), 0.004, seed=57
    ),
    "revived": Case(
        line_on_floor, np.linspace(-5, 5, 50), (3, 1, 0.7, 1), (1, -1, 1, 5), 0.05, (0, -np.inf) * 2
    ),
    "scanned": Case(
        line_on_floor, np.linspace(6500, 6600, 100), (5, 6563, 2, 1), (1,) * 4, 0.1, max_steps=5000
    ),
    "wrong unit": Case(decay, T * 1e6, (3, 7e-7), (1, 1), 0.02, max_steps=5000),
    "steep bound": Case(sinking_front, T, (0, -1), (0, 1), 0.1, (-np.inf, 0)),
    "far origin": Case(line, 1.7e9 + np.arange(12.0), (-8.5e8, 0.5), (0, 0), 0.1),
    "narrow window": Case(
        power_law, np.arange(438, 448, 0.25), (5.7e10, -3.2), (2e9, -2.65), 14, max_steps=5000
    ),
}


def linear_chi_square(case, *columns):
    return np.linalg.lstsq(np.column_stack(columns), case.y)[1].item() / case.sigma**2


@functools.cache
def lowest(name):
    """The least chi-square, in closed form or by SciPy from the truth."""
    case = CASES[name]
    x = case.x
    if name == "along a kink":
        return linear_chi_square(case, x**0, np.minimum(x - 7000, 0), np.maximum(x - 7000, 0))
    if name == "steep bound":
        return linear_chi_square(case, x**0)
    if name == "far origin":
        return linear_chi_square(case, x**0, x - x.mean())
    if name == "narrow window":
        case = case._replace(x=x / 440, truth=(case.truth[0] * 440 ** case.truth[1], case.truth[1]))
    truth, y = np.array(case.truth, float), CASES[name].y
    found = least_squares(lambda q: (case.curve(np, case.x, *q * truth) - y) / case.sigma, truth**0)
    return 2 * found.cost


def single(case, **options):
    args, steps = (case.x, case.y), case.max_steps
    return lw.fit(case.residuals, case.model, case.free, args=args, max_steps=steps, **options)


def in_rows(method, function, case, model, free, **options):
    """Two rows with the same data."""
    args = case.x, np.stack([case.y] * 2)
    options |= {"in_axes": (None, None, 0), "max_steps": case.max_steps}
    return method(function, model, free, args=args, **options)


def batch(case):
    return in_rows(lw.fit, case.residuals, case, case.model, case.free)[1]


def shared(case):
    return in_rows(lw.fit, case.residuals, case, case.model, case.free, shared="p")


def beside_shared(case):
    """The hard entries are each row's own."""

    def residuals(m, x, y):
        return case.residuals(m, x, y), m["other"] - np.array([1.0, 1.0])

    model, free = case.model | {"other": 0.5}, case.free | {"other": None}
    return in_rows(lw.fit, residuals, case, model, free, shared="other")[1]


def likelihood(case, **options):
    options = {"args": (case.x, case.y), "max_steps": case.max_steps} | options
    return lw.minimize(case.half_chi_square, case.model, case.free, **options)


def likelihood_batch(case):
    return in_rows(lw.minimize, case.half_chi_square, case, case.model, case.free)[1]


def by_lbfgs(case):
    """With so many more entries that Newton steps are not the default."""

    def objective(m, x, y):
        return case.half_chi_square(m, x, y) + jnp.sum((m["more"] - 1) ** 2) / 2

    model, free = case.model | {"more": np.zeros(200)}, case.free | {"more": None}
    return lw.minimize(objective, model, free, args=(case.x, case.y))


def traced(case):
    """Under `jit` and `vmap`, with x and y both traced."""

    def one(x, y):
        args = x, y
        return lw.solve(case.residuals, case.model, case.free, args=args, max_steps=case.max_steps)

    found = jax.jit(jax.vmap(one))(case.x[None], case.y[None])
    return jax.tree.map(lambda rows: rows[0], found)


ARRANGEMENTS = {
    "single": single,
    "batch": batch,
    "starts": functools.partial(single, starts=2),
    "shared": shared,
    "beside shared": beside_shared,
    "likelihood": likelihood,
    "likelihood batch": likelihood_batch,
    "L-BFGS-B": by_lbfgs,
    "solve": traced,
}
QUICK = {("single", "on"), ("batch", "on")}


def is_solved(name, arrangement=single):
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(lw.LeafwiseError):
        result = arrangement(CASES[name])
        reached = CASES[name].chi_square(np.asarray(result.model["p"]))
        return bool(result.success) and reached == pytest.approx(lowest(name), abs=0.01)
    return False


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(
    ("arrangement", "native"),
    [
        pytest.param(*pair, marks=[pytest.mark.slow] * (pair not in QUICK))
        for pair in [*((name, "on") for name in ARRANGEMENTS), ("single", "off"), ("batch", "off")]
    ],
)
def test_every_arrangement_reaches_the_minimum(name, arrangement, native, monkeypatch):
    monkeypatch.setenv("LEAFWISE_NATIVE", native)
    assert is_solved(name, ARRANGEMENTS[arrangement])


@pytest.mark.parametrize("generator", _minimize.GENERATORS, ids=lambda generator: generator.name)
def test_each_restart_is_needed_and_shows_in_the_history(generator, monkeypatch):
    assert generator.name in single(CASES[generator.name]).history["event"]
    others = [other for other in _minimize.GENERATORS if other is not generator]
    monkeypatch.setattr(_minimize, "GENERATORS", others)
    assert not is_solved(generator.name)


def test_the_slope_from_inside_a_steep_bound_is_needed(monkeypatch):
    monkeypatch.setattr(_cost_function, "is_steep", lambda at, x, geometry: np.zeros(1, bool))
    assert not is_solved("steep bound")


def test_the_rebased_hessian_is_needed(monkeypatch):
    monkeypatch.setattr(CostFunction, "rebased", lambda self: None)
    assert not is_solved("far origin", likelihood)


def test_gradients_that_balance_on_a_kink_are_needed(monkeypatch):
    case = CASES["along a kink"]._replace(seed=30)
    assert single(case).success
    monkeypatch.setattr("leafwise.fitting.drivers._kinks.MAX_BUNDLED", 0)
    with pytest.warns(lw.LeafwiseWarning, match="failed"):
        single(case)


def test_the_order_and_place_of_the_data_do_not_matter_to_a_scan():
    case = CASES["scanned"]
    ones, start = np.linspace(1, 2, len(case.x)), case.model

    def weighted(m, y, a, b, c, x):
        weights = jnp.sqrt(a * b) / c
        return weights * case.residuals(m, x, y)

    for result in (
        lw.fit(weighted, start, args=(case.y, ones, ones.copy(), ones.copy(), case.x)),
        lw.fit(lambda m: case.residuals(m, jnp.exp(np.log(case.x)), case.y), start),
        lw.fit(case.residuals, start, args=(case.x[None], case.y[None]), in_axes=(None, 0, 0))[0],
    ):
        assert result.cost == pytest.approx(lowest("scanned"))
