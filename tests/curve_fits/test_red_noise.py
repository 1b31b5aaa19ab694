import numpy as np
import pytest
from curve_fits.spectra import (
    CURVE,
    NAMES,
    TRUTH,
    assert_same,
    correlated,
    fit_line,
    formula,
    noisy,
    red_covariance,
    said,
    vector,
)
from scipy import optimize, stats
from statsmodels.tools.numdiff import approx_fprime, approx_hess

import leafwise as lw

NOISE = "noise.red", "noise.length", "noise.white"
X = np.sort(np.random.default_rng(0).uniform(0, 20, 200))
Y = formula(X, *TRUTH) + correlated(red_covariance(X, 0.3, 0.8, 0.1))


def dense(p, y=Y):
    """The negative log-likelihood, from the whole matrix."""
    matrix = red_covariance(X, *p[4:])
    return -stats.multivariate_normal.logpdf(
        y, formula(X, *p[:4]), stats.Covariance.from_cholesky(np.linalg.cholesky(matrix))
    )


def restricted(best, y=Y):
    """The negative restricted log-likelihood, with the curve's Jacobian at `best`."""
    jacobian = approx_fprime(best[:4], lambda p: formula(X, *p))

    def cost(p):
        information = jacobian.T @ np.linalg.solve(red_covariance(X, *p[4:]), jacobian)
        return dense(p, y=y) + np.linalg.slogdet(information)[1] / 2

    return cost


@pytest.fixture(scope="module")
def result():
    return fit_line(X, Y, noise="red")


@pytest.mark.slow
def test_the_fit_is_the_minimum_of_the_dense_restricted_likelihood(result):
    values, errors = (vector(found, NAMES + NOISE) for found in (result.values, result.errors))
    cost = restricted(values)
    covariance = np.linalg.inv(approx_hess(values, cost))
    np.testing.assert_allclose(covariance @ approx_fprime(values, cost) / errors, 0, atol=0.05)
    np.testing.assert_allclose(errors, np.sqrt(np.diag(covariance)), rtol=0.05)


@pytest.mark.slow
def test_the_log_likelihood_is_the_greatest_and_aic_prefers_red_noise(result):
    best = optimize.minimize(
        dense, vector(result.values, NAMES + NOISE), method="SLSQP", bounds=[(0.01, None)] * 7
    )
    assert result.log_likelihood == pytest.approx(-best.fun, abs=1e-3)
    assert result.aic == pytest.approx(2 * best.fun + 2 * 7, abs=1e-2)
    assert result.aic < fit_line(X, Y).aic - 100


def test_the_model_is_the_curve_alone_and_the_report_has_the_noise(result):
    assert lw.paths(result.model) == list(NAMES)
    assert all(name in said(result) for name in NOISE)
    assert "White noise alone" not in said(result)
    assert (result.dof, result.p_value) == (200 - 7, None)


def test_the_report_says_when_the_data_say_little_of_the_noise():
    slow, brief = (
        formula(X, *TRUTH) + correlated(red_covariance(X, 0.3, length, 0.05))
        for length in (10, 0.1)
    )
    assert "say little of the noise" in said(fit_line(X, slow, noise="red"))
    assert "say little of the noise" not in said(fit_line(X, brief, noise="red"))


def test_the_order_of_the_points_does_not_matter(result):
    order = np.random.default_rng(1).permutation(X.size)
    shuffled = fit_line(X[order], Y[order], noise="red")
    assert_same(shuffled, result)
    np.testing.assert_allclose(shuffled.residuals, result.residuals[order], atol=1e-5)


@pytest.mark.slow
def test_a_given_sigma_is_part_of_the_white_noise(result):
    found = fit_line(X, Y, noise="red", sigma=0.05)
    assert np.hypot(found.values["noise.white"], 0.05) == pytest.approx(
        result.values["noise.white"], rel=1e-4
    )
    assert found.log_likelihood == pytest.approx(result.log_likelihood)


@pytest.mark.parametrize("seed", [0, *(pytest.param(k, marks=pytest.mark.slow) for k in (1, 2, 3))])
def test_white_noise_gives_about_the_ordinary_fit_and_says_so(seed):
    y = noisy(seed=seed, x=X)
    red, white = fit_line(X, y, noise="red"), fit_line(X, y)
    assert red.success
    np.testing.assert_allclose(vector(red.errors), vector(white.errors), rtol=0.35)
    assert np.all(abs(vector(red.values) - vector(white.values)) < vector(white.errors) / 2)
    assert "White noise alone fits about as well" in said(red)


@pytest.mark.slow
def test_a_missing_point_is_as_good_as_absent():
    kept = np.arange(X.size) % 7 > 0
    holed = fit_line(X, np.where(kept, Y, np.nan), noise="red")
    assert_same(holed, fit_line(X[kept], Y[kept], noise="red"))


@pytest.mark.slow
def test_the_noise_takes_constraints():
    found = fit_line(X, Y, noise="red", constraints={"noise.length": lw.Bounds(3, 10)})
    assert found.values["noise.length"] == pytest.approx(3, rel=0.01)


@pytest.mark.slow
def test_rows_may_share_their_noise():
    y = formula(X, *TRUTH) + correlated(red_covariance(X, 0.3, 0.8, 0.1), 12)
    found = lw.fit_curve(CURVE, X, y, noise="red", shared="noise")
    rows = np.column_stack([found.values[name] for name in NAMES])
    noise, errors = vector(found.values, NOISE), vector(found.errors, NOISE)

    def total(noise):
        return sum(restricted(p, row)([*p, *noise]) for p, row in zip(rows, y, strict=True))

    assert found.success
    np.testing.assert_allclose(approx_fprime(noise, total) * errors, 0, atol=0.15)


@pytest.mark.slow
def test_100_000_points_need_no_matrix():
    from scipy.signal import lfilter

    x, rng = np.linspace(0, 20, 100_000), np.random.default_rng(2)
    kept = np.exp(-x[1] / 0.01)
    red = lfilter([0.3 * np.sqrt(1 - kept**2)], [1, -kept], rng.normal(size=x.size))
    found = fit_line(x, noisy(x=x) + red, noise="red")
    np.testing.assert_allclose(vector(found.values, NOISE), [0.3, 0.01, 0.2], rtol=0.1)


@pytest.mark.slow
def test_intervals_cover_on_a_record_of_25_lengths():
    x = np.linspace(0, 10, 80)
    y = 1 + 0.3 * x + correlated(red_covariance(x, 0.3, 0.4, 0.05), 1000)
    found = lw.fit_curve(lw.shapes.Polynomial(1), x, y, noise="red")
    reach = stats.t.ppf(0.975, found._record.noise_dof)[:, None] * found.errors["coefficients"]
    covers = abs(found.values["coefficients"] - [1, 0.3]) < reach
    np.testing.assert_allclose(covers.mean(axis=0), 0.95, atol=0.03)
