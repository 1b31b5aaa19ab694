"""Any combination of features gives what SciPy gives for the same problem written out plainly."""

import os
import tempfile
from pathlib import Path
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
import unxt
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from scipy.optimize import least_squares

import leafwise as lw

T, ROWS, SIGMA = np.linspace(0, 5, 24), 3, 0.05
TRUTH = {"amount": 3.0, "floor": 0.3, "rate": 0.7}

FEATURES = st.fixed_dictionaries(
    {
        "amount": st.sampled_from([None, lw.Exp(), lw.Bounds(0), lw.Sigmoid(0, 9)]),
        "rate": st.sampled_from([None, lw.Softplus(), lw.Bounds(0.8, 5)]),  # the bound is active
        "is_tied": st.booleans(),
        "has_units": st.booleans(),
        "omits": st.booleans(),
        "loss": st.sampled_from(["linear", "soft_l1", "huber"]),
        "dtype": st.sampled_from([np.float64, np.float32]),
        "starts": st.sampled_from([1, 3]),
        "rows": st.sampled_from(["single", "batch", "shared"]),
        "native": st.sampled_from(["on", "off"]),
        "is_saved": st.booleans(),
        "seed": st.integers(0, 99),
    }
)


def misfit(xp, m, t, y):
    return m["amount"] * xp.exp(-m["rate"] * t) + m["floor"] - y


def by_leafwise(f, ys):
    def residuals(m, t, y):
        if f["has_units"]:
            m = m | {"rate": m["rate"].ustrip("1/s")}
        return misfit(jnp, m, t, y)

    start = {"amount": f["dtype"](2), "floor": f["dtype"](0.1), "rate": f["dtype"](1)}
    if f["has_units"]:
        start["rate"] = unxt.Quantity(start["rate"], "Hz")
    params = lw.Parameterization(
        start,
        {"**": None, "amount": f["amount"], "rate": f["rate"]},
        tied={"floor": lw.Tie("amount", 0.1)} if f["is_tied"] else None,
    )
    with mock.patch.dict(os.environ, LEAFWISE_NATIVE=f["native"]):
        result = lw.fit(
            residuals,
            start,
            params,
            args=(T.astype(f["dtype"]), ys[0] if f["rows"] == "single" else ys),
            loss=f["loss"],
            loss_scale=2 * SIGMA,
            nan_policy="omit" if f["omits"] else "raise",
            starts=f["starts"],
            in_axes=None if f["rows"] == "single" else (None, None, 0),
            shared="rate" if f["rows"] == "shared" else (),
        )
    if not f["is_saved"]:
        return result
    with tempfile.TemporaryDirectory() as folder:
        lw.save(Path(folder) / "result", result)
        return lw.load(Path(folder) / "result")


def by_scipy(f, ys):
    """The values and errors of the first row, fitted together with the others if they share."""
    ys = ys.astype(float)[: ROWS if f["rows"] == "shared" else 1]

    def named(p):
        amounts, floors = p[1 : len(ys) + 1, None], p[len(ys) + 1 :, None]
        return {"rate": p[0], "amount": amounts, "floor": amounts / 10 if f["is_tied"] else floors}

    start = np.repeat([1, 2, 0.1], [1, len(ys), 0 if f["is_tied"] else len(ys)])
    lower = np.full(len(start), -np.inf)
    lower[0] = 0.8 if isinstance(f["rate"], lw.Bounds) else -np.inf

    def residuals(p):
        return misfit(np, named(p), T, ys)[~np.isnan(ys)]

    tight = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15}
    found = least_squares(
        residuals, start, "cs", (lower, np.inf), loss=f["loss"], f_scale=2 * SIGMA, **tight
    )
    p = found.x
    jacobian = np.array([residuals(p + 1e-30j * unit).imag * 1e30 for unit in np.eye(len(p))]).T
    r, dof = residuals(p), len(jacobian) - len(p)
    bread, meat = np.ones(len(r)), np.full(len(r), r @ r / dof)
    if f["loss"] != "linear":
        z = np.abs(r) / (2 * SIGMA)
        slope = 1 / np.maximum(z, 1) if f["loss"] == "huber" else (1 + z**2) ** -0.5
        bread = 1.0 * (z <= 1) if f["loss"] == "huber" else slope**3
        meat = (slope * r) ** 2 * len(r) / dof
    inverse = np.linalg.inv(jacobian.T * bread @ jacobian)
    precision = np.linalg.inv(inverse @ (jacobian.T * meat @ jacobian) @ inverse)
    # The manual's rule for a bound, from the slope of -log L, which is zero away from it.
    precision[0, 0] += 12 * (found.grad[0] / (2 * found.cost / dof)) ** 2
    errors = np.sqrt(np.diag(np.linalg.inv(precision)))
    return ({name: np.ravel(x)[0] for name, x in named(v).items()} for v in (p, errors))


def check(features):
    rng = np.random.default_rng(features["seed"])
    ys = misfit(np, TRUTH, T, rng.normal(0, SIGMA, (ROWS, len(T)))).astype(features["dtype"])
    ys[rng.random(ys.shape) < 0.15 * features["omits"]] = np.nan
    result, (values, errors) = by_leafwise(features, ys), by_scipy(features, ys)
    assert np.all(result.success)
    result = result if features["rows"] == "single" else result[0]
    for name, value in values.items():
        assert result.values[name] == pytest.approx(value, abs=0.01 * errors[name])
        assert result.at_bound[name] == (name == "rate" and value < 0.8 + 1e-9 and value > 0.799)
        if not result.at_bound[name]:
            assert result.errors[name] == pytest.approx(errors[name], rel=0.01)


@settings(max_examples=8, phases=[Phase.generate])
@given(FEATURES)
def test_a_few_combinations(features):
    check(features)


@pytest.mark.slow
@settings(max_examples=60, phases=[Phase.generate])
@given(FEATURES)
def test_many_combinations(features):
    check(features)
