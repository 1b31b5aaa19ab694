import numpy as np
import pytest
from advice import refusal
from curve_fits.spectra import SIGMA, TRUTH, X, Y, assert_agrees, fit_line, formula, with_scipy

import leafwise as lw
from leafwise import shapes


def test_pearsons_data_with_yorks_weights_give_the_published_line():
    x = [0.0, 0.9, 1.8, 2.6, 3.3, 4.4, 5.2, 6.1, 6.5, 7.4]
    y = [5.9, 5.4, 4.4, 4.6, 3.5, 3.7, 2.8, 2.8, 2.4, 1.5]
    x_weights = np.array([1000, 1000, 500, 800, 200, 80, 60, 20, 1.8, 1])
    y_weights = np.array([1, 1.8, 4, 8, 20, 20, 70, 70, 100, 500])
    result = lw.fit_curve(
        shapes.Polynomial(1), x, y, sigma=y_weights**-0.5, x_sigma=x_weights**-0.5
    )
    np.testing.assert_allclose(result.values["coefficients"], [5.479910, -0.480533], atol=2e-6)
    np.testing.assert_allclose(result.errors["coefficients"], [0.294971, 0.057985], atol=1e-6)
    assert (result.cost, result.dof) == (pytest.approx(11.866353, abs=1e-6), 8)


def with_odrpack(function, x, y, start, x_sigma):
    odrpack = pytest.importorskip("odrpack")
    weights = {"weight_x": x_sigma**-2.0, "weight_y": SIGMA**-2}
    tight = {"sstol": 1e-14, "partol": 1e-14, "maxit": 500, "diff_scheme": "central"}
    return odrpack.odr_fit(lambda x, p: function(x, *p), x, y, start, **weights, **tight)


def test_a_peak_agrees_with_odrpack():
    x_sigma = np.linspace(0.05, 0.2, X.size)
    x = np.random.default_rng(1).normal(X, x_sigma)
    result, other = (
        fit_line(x, sigma=SIGMA, x_sigma=x_sigma),
        with_odrpack(formula, x, Y, TRUTH, x_sigma),
    )
    assert_agrees(result, other.beta, other.cov_beta)
    assert result.cost == pytest.approx(other.sum_square)


@pytest.mark.slow
def test_a_steep_decay_agrees_with_odrpack():
    rng = np.random.default_rng(2)
    x, y = rng.normal(X, 0.3), rng.normal(50 * np.exp(-X / 3), SIGMA)
    result = lw.fit_curve(shapes.Exponential(), x, y, sigma=SIGMA, x_sigma=0.3)
    other = with_odrpack(lambda x, a, t: a * np.exp(-x / t), x, y, [50.0, 3.0], 0.3)
    assert_agrees(result, other.beta, other.cov_beta, ("amplitude", "decay"))


def test_an_exact_x_gives_the_ordinary_fit():
    assert_agrees(fit_line(sigma=SIGMA, x_sigma=0), *with_scipy(sigma=SIGMA))


@pytest.mark.slow
def test_100_000_points_give_demings_line():
    rng, true = np.random.default_rng(3), np.linspace(0, 10, 100_000)
    x, y = rng.normal(true, 1), rng.normal(1 + 2 * true, 1)
    result = lw.fit_curve(shapes.Polynomial(1), x, y, sigma=1, x_sigma=1)
    run, rise = np.linalg.eigh(np.cov(x, y))[1][:, -1]
    expected = [y.mean() - rise / run * x.mean(), rise / run]
    np.testing.assert_allclose(result.model.coefficients, expected, atol=1e-5)


def test_a_curve_that_mixes_its_points_is_refused():
    curve = shapes.Function(lambda x, slope: slope * (x - x.mean()), slope=1.0)
    refusal(lambda: fit_line(curve=curve, sigma=1, x_sigma=1), "depends on the others")
