"""A fit is five independent choices: the function, the data, the statistics, the arrangement, and
what is asked afterwards. Any draw of them gives what Minuit gives for the cost written out plainly.
"""

import math
import tempfile
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from iminuit import Minuit
from scipy import special, stats

import leafwise as lw

T, GROUPS, SIGMA = np.linspace(0, 5, 24), ["a", "b", "c"], 5.0
PRIOR, PRESSED_BOUND, HELD_RATE, LEVEL = (0.69, 0.02), 1.0, 1.1, 0.9

# Minuit takes the whole curvature, where least squares leaves out the part from the residuals.
ERROR_TOLERANCE = 0.03


def in_jax(t, amount=400.0, floor=40.0, rate=1.2):
    return amount * jnp.exp(-rate * t) + floor


def in_numpy(t, amount=400.0, floor=40.0, rate=1.2):
    return amount * np.exp(-rate * t) + floor


def in_python(t, amount=400.0, floor=40.0, rate=1.2):
    return np.array([amount * math.exp(-rate * each) + floor for each in t])


def arrays(ys):
    return {"x": T, "y": ys}


def masked(ys):
    return {"x": T, "y": np.ma.array(np.nan_to_num(ys, nan=-999), mask=np.isnan(ys))}


def table(ys):
    rows = pd.DataFrame(np.atleast_2d(ys), GROUPS[: ys.size // len(T)], T).rename_axis("group")
    tidy = rows.reset_index().melt("group", var_name="t").dropna().astype({"t": float})
    shuffled = tidy.sample(frac=1, random_state=0)
    return {"x": "t", "y": "value", "data": shuffled, "by": "group" if ys.ndim > 1 else None}


def cube(ys):
    labels = {"t": T, "group": GROUPS} if ys.ndim > 1 else {"t": T}
    y = xr.DataArray(ys.T, labels)
    return {"x": y.t, "y": y}


def chunks(ys):
    whole = cube(ys)
    return whole | {"y": whole["y"].chunk({"group": 2} if ys.ndim > 1 else {})}


class Plainly:
    """-2 log of the posterior of the last row, with the others if they share its rate."""

    def __init__(self, choices, ys):
        self.choices = choices
        self.ys = ys if choices["arrangement"] == "shared" else ys[-1:]
        self.used = ~np.isnan(self.ys)
        own = {"amount": 400.0} | ({} if choices["is_tied"] else {"floor": 40.0})
        self.start = np.r_[1.2, np.tile(list(own.values()), len(self.ys))]
        self.dof = self.used.sum() - len(self.start)
        self.best = self.minimum(None)
        self.values = self.named(self.best.values)

    def rows(self, p):
        own = np.reshape(p[1:], (len(self.ys), -1))
        floor = own[:, :1] / 10 if self.choices["is_tied"] else own[:, 1:]
        return {"amount": own[:, :1], "floor": floor, "rate": p[0]}

    def named(self, p):
        return {name: np.ravel(value)[-1] for name, value in self.rows(np.array(p)).items()}

    def data_and_curve(self, p):
        return self.ys[self.used], in_numpy(T, **self.rows(np.array(p)))[self.used]

    def cost(self, p):
        y, curve = self.data_and_curve(p)
        squares = ((y - curve) / SIGMA) ** 2
        of_data = {
            "scatter": self.dof * np.log(squares.sum()),
            "sigma": squares.sum(),
            "robust": 2 * (np.sqrt(1 + squares) - 1).sum(),
            "poisson": 2 * special.kl_div(y, np.maximum(curve, 1e-9)).sum(),
        }[self.choices["noise"]]
        return of_data + self.choices["has_prior"] * ((p[0] - PRIOR[0]) / PRIOR[1]) ** 2

    def log_likelihood(self, p):
        y, curve = self.data_and_curve(p)
        if self.choices["noise"] == "poisson":
            return stats.poisson.logpmf(y, curve).sum()
        scatter = SIGMA if self.choices["noise"] == "sigma" else np.mean((y - curve) ** 2) ** 0.5
        return stats.norm.logpdf(y, curve, scatter).sum()

    def minimum(self, rate):
        """The cost falls all the way to the bound, so a rate that has one is held there."""
        rate = PRESSED_BOUND if rate is None and self.choices["is_bounded"] else rate
        minuit = Minuit(self.cost, self.start)
        minuit.tol, minuit.strategy = 1e-4, 2
        minuit.limits[0] = 0, 9
        if rate is not None:
            minuit.fixto(0, rate)
        assert minuit.migrad().hesse().valid
        return minuit

    def error(self, function):
        at, steps = np.array(self.best.values), 1e-20j * np.eye(len(self.start))
        slope = np.array([function(self.named(at + step)).imag for step in steps]) * 1e20
        return np.sqrt(slope @ np.array(self.best.covariance) @ slope)


def fitted(choices, ys):
    noise = {
        "scatter": {},
        "sigma": {"sigma": SIGMA},
        "robust": {"sigma": SIGMA, "loss": "soft_l1", "loss_scale": 1.0},
        "poisson": {"noise": "poisson"},
    }[choices["noise"]]
    result = lw.fit_curve(
        choices["function"],
        **choices["data"](ys[-1] if choices["arrangement"] == "single" else ys),
        **noise,
        constraints={"rate": lw.Bounds(PRESSED_BOUND if choices["is_bounded"] else 0, 9)},
        tied={"floor": lw.Tie("amount", 0.1)} if choices["is_tied"] else None,
        priors={"rate": lw.Normal(*PRIOR)} if choices["has_prior"] else None,
        shared="rate" if choices["arrangement"] == "shared" else (),
        starts=choices["starts"],
    )
    assert np.all(result.success)
    assert result.evaluator.startswith("differences") == (choices["function"] is in_python)
    return result


def last_row(choices, result):
    return result if choices["arrangement"] == "single" else result[len(GROUPS) - 1]


def last(values):
    return np.ravel(values)[-1]


def errors(choices, result, plainly):
    row = last_row(choices, result)
    assert row.at_bound["rate"] == choices["is_bounded"]
    for name, value in plainly.values.items():
        error = plainly.error(lambda m, name=name: m[name])
        assert row.values[name] == pytest.approx(value, abs=0.02 * error)
        if error and choices["noise"] != "robust":  # test_together.py checks the sandwich
            assert row.errors[name] == pytest.approx(error, rel=ERROR_TOLERANCE)


def profile(choices, result, plainly):
    if choices["noise"] == "robust":
        with pytest.raises(lw.LeafwiseError, match="not a likelihood"):
            result.profile("rate", LEVEL)
        return
    lower, upper = map(last, result.profile("rate", LEVEL))
    assert lower <= last(result.values["rate"]) < upper
    assert (lower == PRESSED_BOUND) == choices["is_bounded"]
    rise = stats.chi2.ppf(LEVEL, 1)
    if choices["noise"] == "scatter":
        rise = plainly.dof * np.log1p(stats.f.ppf(LEVEL, 1, plainly.dof) / plainly.dof)
    for end in {lower, upper} - {PRESSED_BOUND}:
        assert plainly.minimum(end).fval - plainly.best.fval == pytest.approx(rise, rel=0.03)


def prediction(choices, result, plainly):
    value, error = map(last, result.predict(np.array([1.5])))
    expected = plainly.error(lambda m: in_numpy(1.5, **m))
    assert value == pytest.approx(in_numpy(1.5, **plainly.values), abs=0.02 * expected)
    if choices["noise"] != "robust":
        assert error == pytest.approx(expected, rel=ERROR_TOLERANCE)


def comparison(choices, result, plainly):
    fits = {"held": result.refit({"rate": HELD_RATE}), "free": result}
    if choices["noise"] == "robust":
        with pytest.raises(lw.LeafwiseError, match="robust"):
            lw.compare(fits)
        return
    found = lw.compare(fits)["log_likelihood"]
    for name, minuit in ("held", plainly.minimum(HELD_RATE)), ("free", plainly.best):
        assert last(found[name]) == pytest.approx(plainly.log_likelihood(minuit.values), abs=0.05)


def posterior(choices, result, plainly):
    is_shared = choices["arrangement"] == "shared"
    row = result if is_shared else last_row(choices, result)
    if is_shared or choices["noise"] == "robust" or choices["function"] is in_python:
        with pytest.raises(lw.LeafwiseError, match="shared|not a likelihood|exact derivatives"):
            row.sample()
        return
    draws, error = row.sample(draws=500, chains=2)["amount"], plainly.error(lambda m: m["amount"])
    assert draws.mean() == pytest.approx(plainly.values["amount"], abs=0.3 * error)
    assert draws.std() == pytest.approx(error, rel=0.2)


def file(choices, result, plainly):
    with tempfile.TemporaryDirectory() as folder:
        lw.save(Path(folder) / "result", result)
        errors(choices, lw.load(Path(folder) / "result", like=result.model), plainly)


VALUES = {
    "function": [in_jax, in_numpy, in_python],
    "data": [arrays, masked, table, cube, chunks],
    "noise": ["scatter", "sigma", "poisson", "robust"],
    "has_prior": [False, True],
    "is_bounded": [False, True],
    "is_tied": [False, True],
    "arrangement": ["single", "batch", "shared"],
    "starts": [1, 3],
    "asked": [profile, prediction, comparison, posterior, file],
}


def check(seed):
    """One seed makes every choice, since Hypothesis's own draws differ little from each other."""
    rng = np.random.default_rng(seed)
    choices = {name: values[rng.integers(len(values))] for name, values in VALUES.items()}
    truth = in_numpy(T, *np.outer([1, 0.1], [400, 500, 600])[..., None], 0.7)
    ys = rng.poisson(truth) * 1.0 if choices["noise"] == "poisson" else rng.normal(truth, SIGMA)
    ys[rng.random(ys.shape) < 0.1] = np.nan
    print(choices)
    result, plainly = fitted(choices, ys), Plainly(choices, ys)
    errors(choices, result, plainly)
    choices["asked"](choices, result, plainly)


# A rate that is held far from the truth fits badly, and the report says so.
pytestmark = pytest.mark.filterwarnings("ignore::leafwise.LeafwiseWarning")


@settings(max_examples=3, phases=[Phase.generate])
@given(st.integers(0, 2**32))
def test_a_few_draws(seed):
    check(seed)


@pytest.mark.slow
@settings(max_examples=40, phases=[Phase.generate])
@given(st.integers(0, 2**32))
def test_many_draws(seed):
    check(seed)
