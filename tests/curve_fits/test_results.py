"""What is free in a curve, and what its result gives."""

import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from advice import refusal
from curve_fits.spectra import (
    CURVE,
    SIGMA,
    TRUTH,
    X,
    Y,
    assert_agrees,
    fit_line,
    formula,
    noisy,
    said,
    vector,
    with_scipy,
)
from scipy.optimize import approx_fprime

import leafwise as lw
from leafwise import shapes


def propagated(function, values, covariance):
    slopes = np.atleast_2d(approx_fprime(values, function))
    return function(values), np.sqrt(np.diag(slopes @ covariance @ slopes.T))


def test_predict_gives_the_curve_and_its_error():
    x = np.array([-5.0, 8.0, 9.5])
    expected = propagated(lambda p: formula(x, *p), *with_scipy())
    np.testing.assert_allclose(fit_line().predict(x), expected, rtol=1e-4)


def test_without_errors_predict_gives_the_curve_alone():
    value, error = fit_line(errors=False).predict(9.0)
    assert (value, error) == (pytest.approx(formula(9.0, *with_scipy()[0])), None)


def test_residuals_are_the_data_less_the_curve_whatever_the_noise():
    expected = Y - formula(X, *with_scipy()[0])
    np.testing.assert_allclose(fit_line(sigma=SIGMA).residuals, expected, atol=1e-5)


def test_the_report_gives_height_and_fwhm_with_errors():
    def properties(p):
        return np.array([p[0] / (p[2] * np.sqrt(2 * np.pi)), p[2] * np.sqrt(8 * np.log(2))])

    text, expected = said(fit_line()), propagated(properties, *with_scipy())
    for name, value, error in zip(("height", "fwhm"), *expected, strict=True):
        assert f"line.{name} {value:.3f} ± {error:.3f} derived" in text


def test_a_function_fits_as_it_does_in_curve_fit():
    def line(x, area, center, sigma, level):
        return (
            area * jnp.exp(-0.5 * ((x - center) / sigma) ** 2) / (sigma * np.sqrt(2 * np.pi))
            + level
        )

    start = {"area": 10, "center": 8, "sigma": 1, "level": 1}
    assert_agrees(fit_line(curve=shapes.Function(line, **start)), *with_scipy(), names=start)


def test_a_fixed_field_stays_and_a_tied_one_follows():
    y = Y + formula(X, 4, 15, 1.2, 0)
    curve = CURVE | {"line": shapes.Gaussian(center=9), "weak": shapes.Gaussian(center=15)}
    tied = {"weak.sigma": "line.sigma", "weak.area": lw.Tie("line.area", 1 / 3)}
    result = fit_line(y=y, curve=curve, fixed="weak.center", tied=tied)
    line, weak = result.model["line"], result.model["weak"]
    np.testing.assert_allclose(
        [weak.center, weak.sigma, weak.area], [15, line.sigma, line.area / 3]
    )
    assert result.dof == 76
    assert np.all(abs(vector(result.values) - TRUTH) < 4 * vector(result.errors))


@pytest.mark.filterwarnings("ignore::leafwise.LeafwiseWarning")
@pytest.mark.slow
def test_a_constraint_takes_the_place_of_the_natural_domain():
    result = fit_line(constraints={"*.sigma": lw.Bounds(0.5, 1)})
    assert result.at_bound["line.sigma"]
    assert result.model["line"].sigma == 1


def test_a_refit_is_the_result_of_a_curve_too():
    held = fit_line(sigma=SIGMA).refit({"line.center": 9.3})
    assert (held.model["line"].center, held.dof) == (9.3, 77)
    assert np.sum((held.residuals / SIGMA) ** 2) == pytest.approx(held.cost)


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"curve": shapes.Gaussian}, "Pass an instance: Gaussian()"),
        ({"curve": np.sin}, "shapes.Function"),
        ({"curve": CURVE | {"sky": 2.0}}, "'sky' is a float"),
        ({"curve": shapes.Gaussian(sigma=-1)}, "'sigma' is -1, outside its limits"),
        ({"curve": shapes.Gaussian(center=np.ones(3))}, "'center' has shape (3,)"),
        ({"curve": shapes.Function(lambda x, a: a * x[1:], a=1)}, "one real number for each point"),
        ({"curve": shapes.PowerLaw(1, 1), "x": X - 1}, "x[0] is -1"),
        ({"fixed": "line.centre"}, "line.center"),
        ({"constraints": ["line.area"]}, "Pass a dict"),
        ({"sigam": 0.1}, "sigma"),
        ({"in_axes": 0}, "More axes in y make a batch"),
    ],
)
def test_a_mistake_in_the_call_is_refused_with_its_fix(options, advice):
    refusal(lambda: fit_line(**options), advice)


def saved(result, folder):
    lw.save(folder / "fit.safetensors", result)
    return lw.load(folder / "fit.safetensors")


def pickled(result, folder):
    return pickle.loads(pickle.dumps(result))


SLOW = pytest.mark.slow


@pytest.mark.parametrize("copy", [saved, pickled])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"y": np.where(X < 1, np.nan, Y), "sigma": SIGMA},
        pytest.param({"y": noisy(2, 3), "sigma": SIGMA}, marks=SLOW),
        pytest.param({"y": noisy(3), "sigma": SIGMA, "shared": "line.sigma"}, marks=SLOW),
        pytest.param({"sigma": SIGMA, "x_sigma": 0.05}, marks=SLOW),
        pytest.param({"covariance": SIGMA**2 * np.eye(X.size)}, marks=SLOW),
        pytest.param({"y": np.rint(25 * Y), "noise": "poisson"}, marks=SLOW),
        pytest.param({"noise": "red"}, marks=SLOW),
    ],
    ids=lambda options: "-".join(options),
)
def test_a_copy_reports_and_predicts_as_the_original(options, copy, tmp_path):
    result = fit_line(**options)
    again = copy(result, tmp_path)
    assert str(again) == str(result)
    assert not lw.diff(again.model, result.model)
    np.testing.assert_array_equal(again.p_value, result.p_value)
    np.testing.assert_allclose(again.residuals, result.residuals, atol=1e-12)
    np.testing.assert_allclose(again.predict(X), result.predict(X), rtol=1e-10)
