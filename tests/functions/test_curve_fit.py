"""`curve_fit` against SciPy's, argument by argument."""

import inspect

import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import leafwise as lw

X = np.linspace(0, 4, 30)
ROWS = np.random.default_rng(0).normal(3 * np.exp(-0.8 * X) + 1, 0.05, (2, 3, 30))
Y, SIGMA = ROWS[0, 0], 0.03 + 0.01 * X
MATRIX = 0.002 * np.exp(-np.abs(X - X[:, None]))


def decay(x, size, rate, level):
    return size * np.exp(-rate * x) + level


def test_the_signature_is_scipys():
    ours, theirs = (inspect.signature(m.curve_fit).parameters.values() for m in (lw, optimize))
    assert [(p.name, p.kind, p.default) for p in ours] == [
        (p.name, p.kind, p.default) for p in theirs
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"xdata": list(X), "ydata": tuple(Y), "p0": (2, 1, 0)},
        {"xdata": pd.Series(X), "ydata": pd.Series(Y)},
        {"xdata": pd.DataFrame({"t": X}), "f": lambda d, *p: decay(d["t"], *p), "p0": [1, 1, 1]},
        {"xdata": (X, X**2), "f": lambda x, a, b: a * np.cos(x[0]) + b * x[1]},
        {"f": lambda x, level: level},
        {"sigma": SIGMA},
        {"sigma": 0.2, "absolute_sigma": True},
        {"sigma": MATRIX, "absolute_sigma": True},
        {"bounds": (0, [10, 2, np.inf]), "method": "dogbox", "max_nfev": 500},
        {"bounds": optimize.Bounds([0] * 3, [5] * 3), "jac": "3-point"},
        {"ydata": np.where(X[3] == X, np.nan, Y), "sigma": MATRIX, "nan_policy": "omit"},
        {"xdata": np.where(X[3] == X, np.nan, X), "sigma": SIGMA, "nan_policy": "omit"},
        {"maxfev": 10_000, "ftol": 1e-12},
    ],
)
def test_a_call_gives_what_scipy_gives(changes):
    given = {"f": decay, "xdata": X, "ydata": Y, "full_output": True} | changes
    ours, theirs = lw.curve_fit(**given), optimize.curve_fit(**given)
    np.testing.assert_allclose(ours[0], theirs[0], rtol=1e-5)
    np.testing.assert_allclose(ours[1], theirs[1], rtol=1e-3)
    assert ours[2].keys() == theirs[2].keys()
    np.testing.assert_allclose(ours[2]["fvec"], theirs[2]["fvec"], atol=1e-4)
    assert ours[4] in (1, 2, 3, 4)
    if "fjac" in ours[2]:
        np.testing.assert_allclose(curvature(ours[2]), curvature(theirs[2]), rtol=1e-3)


def curvature(information):
    order = information["ipvt"] - information["ipvt"].min()
    root = np.triu(information["fjac"].T[: len(order)])[:, np.argsort(order)]
    return root.T @ root


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"ydata": np.where(X > 3, np.nan, Y)}, ValueError),
        ({"xdata": np.where(X > 3, np.inf, X)}, ValueError),
        ({"ydata": np.where(X > 3, np.nan, Y), "nan_policy": "raise"}, ValueError),
        ({"nan_policy": "propagate"}, ValueError),
        ({"xdata": [], "ydata": []}, ValueError),
        ({"xdata": X[:2], "ydata": Y[:2]}, TypeError),
        ({"ydata": Y[:-1]}, ValueError),
        ({"f": lambda x, *p: x}, ValueError),
        ({"sigma": SIGMA[1:]}, ValueError),
        ({"sigma": -MATRIX}, ValueError),
        ({"bounds": (0, 5), "method": "lm"}, ValueError),
        ({"bounds": (5, 0)}, ValueError),
        ({"bounds": (0, 5), "p0": [9, 1, 1]}, ValueError),
        ({"args": (1,)}, ValueError),
        ({"maxfv": 1}, TypeError),
        ({"maxfev": 2}, RuntimeError),
    ],
)
def test_a_call_raises_what_scipy_raises(changes, error):
    for module in (optimize, lw):
        with pytest.raises(error):
            module.curve_fit(**{"f": decay, "xdata": X, "ydata": Y} | changes)


@pytest.mark.parametrize(
    "given", [(decay, X[::10], Y[::10]), (lambda x, a, unused: a * x, X, Y)], ids=["exact", "flat"]
)
def test_a_covariance_that_cannot_be_estimated_is_infinite(given):
    with pytest.warns(optimize.OptimizeWarning, match="could not be estimated"):
        assert np.isinf(lw.curve_fit(*given)[1]).all()


def test_leading_axes_make_a_batch():
    sigma, p0 = SIGMA * (1 + ROWS / 10), np.broadcast_to([2.0, 1.0, 0.0], (2, 3, 3))
    popt, pcov = lw.curve_fit(decay, X, ROWS, p0, sigma)
    for row in np.ndindex(2, 3):
        expected = optimize.curve_fit(decay, X, ROWS[row], p0[row], sigma[row])
        np.testing.assert_allclose(popt[row], expected[0], rtol=1e-5)
        np.testing.assert_allclose(pcov[row], expected[1], rtol=1e-3)


def test_a_row_that_fails_is_nan_and_warned_of():
    rows = ROWS[0].copy()
    rows[1, 4] = np.nan
    with pytest.warns(optimize.OptimizeWarning, match="row 1"):
        popt, _ = lw.curve_fit(decay, X, rows, check_finite=False)
    assert np.isnan(popt).any(axis=1).tolist() == [False, True, False]


def test_masked_points_are_left_out():
    hidden = np.ma.array(np.where(X > 3, 99, Y), mask=X > 3)
    expected = optimize.curve_fit(decay, X[X <= 3], Y[X <= 3])[0]
    np.testing.assert_allclose(lw.curve_fit(decay, X, hidden)[0], expected, rtol=1e-5)


def test_a_parameter_on_its_bound_has_a_finite_covariance():
    popt, pcov = lw.curve_fit(decay, X, Y - 1.2, bounds=(0, np.inf))
    assert popt[2] == 0
    assert (np.linalg.eigvalsh(pcov) > 0).all()
