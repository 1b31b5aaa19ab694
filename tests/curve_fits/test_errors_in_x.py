import numpy as np
import pytest
from advice import refusal
from curve_fits.spectra import SIGMA, TRUTH, X, Y, assert_agrees, fit_line, formula, with_scipy

import leafwise as lw
from leafwise import shapes

ANY, SLOW = (-np.inf, np.inf), pytest.mark.slow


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


@pytest.mark.slow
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


@pytest.mark.slow
def test_each_point_takes_the_nearer_flank_of_a_peak_and_the_fit_converges():
    true, rngs = np.linspace(0, 10, 40), [np.random.default_rng(seed) for seed in range(10)]
    x = np.array([rng.normal(true, 0.3) for rng in rngs])
    y = np.array([rng.normal(formula(true, 10, 5, 1, 0), 0.03) for rng in rngs])
    result = lw.fit_curve(shapes.Gaussian(), x, y, sigma=0.03, x_sigma=0.3)
    assert result.success.all()
    shifts = np.linspace(-5, 5, 10_001)[:, None, None]

    def chi_square(*values):
        misses = (y - formula(x + 0.3 * shifts, *values, 0)) / 0.03
        return (misses**2 + shifts**2).min(axis=0).sum(axis=1)

    fitted = (result.values[name][:, None] for name in ("area", "center", "sigma"))
    np.testing.assert_allclose(result.cost, chi_square(*fitted), atol=0.01)
    assert (result.cost < chi_square(10, 5, 1)).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "options", "ends"),
    [
        (None, {}, ANY),
        ([0.0, -50.0], {}, ANY),
        pytest.param([0.0, -50.0], {"fixed": "coefficients[0]"}, ANY, marks=SLOW),
        pytest.param(
            None, {"constraints": {"coefficients[1]": lw.Bounds(0, 9)}}, (0, 9), marks=SLOW
        ),
    ],
    ids=["guessed", "given", "through the origin", "bounded"],
)
def test_a_line_reaches_its_best_angle_even_beyond_the_vertical(start, options, ends):
    rng, true = np.random.default_rng(0), np.linspace(30, 60, 6)
    x_sigma, sigma = rng.uniform(1, 22, (2, 50, 6))
    x, y = rng.normal(true, x_sigma), rng.normal(3 * true, sigma)
    line = shapes.Polynomial(1, start)
    result = lw.fit_curve(line, x, y, sigma=sigma, x_sigma=x_sigma, **options)
    slopes = np.clip(np.tan(np.linspace(-1.57, 1.57, 5001)), *ends)[:, None, None]
    weights, left = 1 / (sigma**2 + slopes**2 * x_sigma**2), y - slopes * x
    if "fixed" not in options:
        left = left - np.average(left, axis=-1, weights=weights, keepdims=True)
    np.testing.assert_allclose(result.cost, np.sum(weights * left**2, -1).min(axis=0), atol=0.01)
