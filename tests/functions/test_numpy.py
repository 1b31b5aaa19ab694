"""Functions that are written with NumPy compile, and give what SciPy gives."""

import importlib.util
import os
import warnings
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special

import leafwise as lw
from leafwise import shapes

X = np.linspace(0.1, 5, 40)
NOISE = np.random.default_rng(0).normal(0, 0.02, X.size)


def by_mask(x, a, b):
    y = np.zeros_like(x)
    late = x > b
    y[late] = a * np.sqrt(x[late] - b + 1) - a
    return y


def through_an_alias(x, a, b):
    y = 1 / (1 + b * x)
    same = y
    same *= a
    return y


def through_a_view(x, a, b):
    y = np.exp(-b * x)
    tail = y[10:]
    tail += a
    return y


def by_branches(x, a, b):
    return a * np.exp(-x / max(1e-9, b)) if a > 0.7 else a * np.cos(b * x)


def with_a_series(x, a, b, weights=pd.Series(X)):  # noqa: B008
    return weights * a + special.erf(b * x)


def from_a_list(x, a, b):
    return np.polyval([a, b, 1.0], np.asarray(x, float))


@pytest.mark.parametrize(
    "f", [by_mask, through_an_alias, through_a_view, by_branches, with_a_series, from_a_list]
)
def test_an_idiom_compiles_and_agrees_with_scipy(f):
    y = np.asarray(f(X, 2.0, 1.3)) + NOISE
    popt, pcov = optimize.curve_fit(f, X, y, [1.0, 1.0])
    result = lw.fit_curve(shapes.Function(f, a=1, b=1), X, y)
    assert not result.evaluator.startswith("differences")
    np.testing.assert_allclose([result.values["a"], result.values["b"]], popt, rtol=1e-5)
    np.testing.assert_allclose(result.covariance, pcov, rtol=1e-3)
    np.testing.assert_allclose(result.predict(X)[0], f(X, *popt), atol=1e-5)


def test_a_branch_is_right_on_the_side_where_no_row_starts():
    truths = np.array([[2.0, 1.3], [0.5, 1.1]])
    y = np.array([by_branches(X, *truth) for truth in truths])
    result = lw.fit_curve(shapes.Function(by_branches, a=np.array([1.0, 0.6]), b=1), X, y)
    np.testing.assert_allclose(np.transpose(list(result.values.values())), truths, rtol=1e-6)


@pytest.mark.parametrize("since", [0.0, 1.5])
def test_a_trace_that_is_wrong_at_the_start_or_the_answer_is_not_used(since):
    def f(x, a):
        return a * np.sqrt(x) + isinstance(x, np.ndarray) * (a > since) * 0.1

    y = f(X, 2.0) + NOISE
    result = lw.fit_curve(f, X, y)
    assert result.evaluator.startswith("differences, because a trace")
    assert result.values["a"] == pytest.approx(optimize.curve_fit(f, X, y)[0][0], rel=1e-6)
    np.testing.assert_allclose(result.predict(X)[0], f(X, result.values["a"]))


def test_a_function_that_catches_every_exception_is_not_taken_for_a_constant():
    def cost(mean):
        try:
            return float(np.sum((X - mean) ** 2) / 2)
        except Exception:
            return 1e10

    assert lw.minimize(cost, 0.5).model == pytest.approx(X.mean(), abs=1e-4)


def test_a_bare_function_starts_from_its_defaults_and_keeps_its_settings():
    def wave(x, size, frequency=3, kind="sin"):
        return size * getattr(np, kind)(frequency * x)

    result = lw.fit_curve({"wave": wave, "sky": shapes.Polynomial(0)}, X, wave(X, 2, 3.1) + 1)
    assert result.values["wave.frequency"] == pytest.approx(3.1)
    assert result.values["wave.size"] == pytest.approx(2)


def test_what_is_asked_afterwards_may_be_written_with_numpy_too():
    result = lw.fit_curve(through_an_alias, X, through_an_alias(X, 2, 1.3) + NOISE)
    expected = result.propagate(lambda m: jnp.log(m.b))
    np.testing.assert_allclose(result.propagate(lambda m: np.log(m.b)), expected)
    np.testing.assert_allclose(result.propagate(lambda m: float(np.log(m.b))), expected, 1e-6)
    ends = result.profile(lambda m: float(np.log(m.b)))
    np.testing.assert_allclose(ends, np.log(result.profile("b")), rtol=1e-3)


def test_an_integer_start_is_still_warned_of():
    with pytest.warns(lw.LeafwiseWarning, match="'b' is of type int"):
        lw.fit(lambda m: m["a"] * np.exp(-m["b"] * X) - 1 / X, {"a": 1.0, "b": 1})


def published_models():
    path = Path(os.environ.get("LEAFWISE_DATA", "data")).parent / "numpy_models.py"
    if not path.exists():
        pytest.skip("needs numpy_models.py beside the folder that LEAFWISE_DATA names")
    spec = importlib.util.spec_from_file_location("numpy_models", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.slow
def test_models_in_common_idioms_fit_as_well_as_in_scipy():
    models = published_models()
    for case in models.SAMPLE + models.STRESS:
        y = case.f(case.x, *case.truth)
        y = np.random.default_rng(0).normal(y, 0.01 * np.ptp(y))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optimize.OptimizeWarning)
            popt, pcov = lw.curve_fit(case.f, case.x, y, case.start)
            theirs = optimize.curve_fit(lambda _, *p, c=case: c.f(c.x, *p), 0, y, case.start)
        ours, least = (np.sum((case.f(case.x, *p) - y) ** 2) for p in (popt, theirs[0]))
        assert ours <= least * (1 + 1e-8), case.name
        if "degenerate" in case.name:
            assert np.isinf(pcov).all()
        else:
            np.testing.assert_allclose(np.diag(pcov), np.diag(theirs[1]), 0.01, err_msg=case.name)


@pytest.mark.parametrize(
    "f",
    [
        lambda x, a, b: a * pd.Series(np.sqrt(b + 0.3 * x)).fillna(0).to_numpy(),
        lambda x, a, b: np.round(a * np.exp(b * x), 6),
    ],
    ids=["NaN that pandas fills", "rounded"],
)
def test_a_trace_that_would_mislead_the_solver_is_not_used(f):
    with np.errstate(invalid="ignore"):
        y = f(X, 3, -0.1) + NOISE
        expected = optimize.curve_fit(f, X, y, [3, -0.1], epsfcn=1e-6)[0]
    np.testing.assert_allclose(lw.curve_fit(f, X, y, [1, 0.3])[0], expected, rtol=1e-3)


def test_a_missing_x_changes_no_integral_and_is_warned_of_where_it_does_matter():
    def normalised(x, a, b):
        return a * np.exp(-b * x) / np.trapezoid(np.exp(-b * x), x)

    x, y, kept = np.where(X[7] == X, np.nan, X), normalised(X, 3, 1) + NOISE, X[7] != X
    expected = optimize.curve_fit(normalised, X[kept], y[kept])[0]
    assert lw.fit_curve(normalised, x, y).values["a"] == pytest.approx(expected[0])
    with pytest.warns(lw.LeafwiseWarning, match="uses x as a whole"):
        lw.fit_curve(lambda x, a, b: a + b * (x - x.mean()), x, y)
    rows = [y, np.where(X < 1, np.nan, y)]
    with pytest.warns(optimize.OptimizeWarning, match="uses xdata as a whole"):
        lw.curve_fit(lambda x, a, b: a * np.exp(b * (x[0] - x)), X, rows, nan_policy="omit")


def test_a_curve_that_depends_on_its_grid_is_drawn_on_the_datas():
    def blurred(x, a, b):
        return np.convolve(a * np.exp(-b * x), np.ones(5) / 5, "same")

    result = lw.fit_curve(blurred, X, blurred(X, 3, 1) + NOISE)
    fitted = blurred(X, **result.values)
    assert any(np.array_equal(x.get_ydata().round(9), fitted.round(9)) for x in result.plot().lines)
    np.testing.assert_allclose(result.predict(X)[0], fitted)
    with pytest.warns(lw.LeafwiseWarning, match="not the curve that was fitted"):
        result.predict(np.linspace(0.1, 5, 100))


def test_a_nan_is_blamed_on_the_argument_that_holds_it():
    y = np.where(X > 4, np.nan, NOISE)
    with pytest.raises(lw.LeafwiseError, match=r"masked values in 'args\[1\]'"):
        lw.fit(lambda rate, x, y: np.exp(-rate * x) - y, 1.0, args=(X, y))
