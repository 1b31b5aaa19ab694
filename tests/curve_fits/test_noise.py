"""Errors that are unknown, known, or have a known covariance."""

import numpy as np
import pytest
from advice import refusal
from curve_fits.spectra import (
    SIGMA,
    X,
    Y,
    assert_agrees,
    correlated,
    fit_line,
    formula,
    noisy,
    red_covariance,
    said,
    with_scipy,
)
from scipy import stats

import leafwise as lw
from leafwise import shapes

MATRIX = red_covariance(X, 0.2, 1.5, 0.1)


def test_unknown_errors_come_from_the_scatter():
    result = fit_line()
    assert_agrees(result, *with_scipy())
    assert (result.dof, result.p_value) == (76, None)


@pytest.mark.parametrize("sigma", [0.22, np.linspace(0.15, 0.3, X.size)], ids=["one", "each"])
def test_known_errors_are_not_rescaled_and_test_the_fit(sigma):
    result, (values, covariance) = fit_line(sigma=sigma), with_scipy(sigma=sigma)
    assert_agrees(result, values, covariance)
    chi_square = np.sum(((Y - formula(X, *values)) / sigma) ** 2)
    chance = stats.chi2.sf(chi_square, 76)
    assert (result.cost, result.p_value) == pytest.approx((chi_square, chance))
    assert f"Chi-square {chi_square:.6g} on 76 degrees of freedom, p = {chance:.2g}" in said(result)


@pytest.mark.parametrize("missing", [[], [0, 17, 18]])
def test_a_covariance_agrees_with_generalised_least_squares(missing):
    from statsmodels.regression.linear_model import GLS

    y, kept = 1 + 0.3 * X - 0.02 * X**2 + correlated(MATRIX), np.delete(np.arange(80), missing)
    y[missing] = np.nan
    result = lw.fit_curve(shapes.Polynomial(2), X, y, covariance=MATRIX)
    other = GLS(y[kept], np.vander(X[kept], 3, True), MATRIX[np.ix_(kept, kept)]).fit()
    np.testing.assert_allclose(result.model.coefficients, other.params, rtol=1e-7)
    np.testing.assert_allclose(result.covariance, other.normalized_cov_params, rtol=1e-7)
    assert (result.cost, result.dof) == (pytest.approx(other.ssr), other.df_resid)


@pytest.mark.slow
def test_rows_under_one_covariance_may_miss_different_points():
    y = noisy(2)
    y[0, 3] = y[1, 40] = np.nan
    for row, result in zip(y, fit_line(y=y, covariance=MATRIX), strict=True):
        kept = ~np.isnan(row)
        assert_agrees(result, *with_scipy(X[kept], row[kept], MATRIX[np.ix_(kept, kept)]))


def changed(array, value, *places):
    array = np.array(array, float)
    for place in places:
        array[place] = value
    return array


ERRORS = np.full(X.size, SIGMA)
REFUSED = {
    "sigma[7] is 0": {"sigma": changed(ERRORS, 0, 7)},
    "sigma[7] is -1, and 1 more": {"sigma": changed(ERRORS, -1, 7, 9)},
    "x_sigma[3] is -1": {"sigma": SIGMA, "x_sigma": changed(ERRORS, -1, 3)},
    "y[4] is -1": {"y": changed(Y, -1, 4), "noise": "poisson"},
    "covariance[6, 6] is too small": {"covariance": changed(np.eye(80), 2, (5, 6), (6, 5))},
    "covariance[9, 9] is too small": {"covariance": changed(np.eye(80), 1, (2, 9), (9, 2))},
    "covariance[5, 5] is 0": {"covariance": changed(MATRIX, 0, (5, 5))},
    "covariance[1, 2] is nan": {"covariance": changed(MATRIX, np.nan, (1, 2))},
    "Pass a symmetric matrix": {"covariance": changed(MATRIX, 0, (1, 2))},
    "standard deviations as sigma": {"covariance": ERRORS},
    "as covariance=": {"sigma": MATRIX},
    "x_sigma needs sigma": {"x_sigma": 0.1},
    "noise is 'pink'": {"noise": "pink"},
    "sigma and covariance describe": {"sigma": SIGMA, "covariance": MATRIX},
    "noise='poisson' and sigma describe": {"sigma": SIGMA, "noise": "poisson"},
    "belongs to least squares": {"noise": "red", "loss": "huber"},
    "fitted noise cannot be given a value": {"noise": "red", "fixed": "noise.length"},
}


@pytest.mark.parametrize("advice", REFUSED)
def test_impossible_noise_is_refused_by_position(advice):
    refusal(lambda: fit_line(**REFUSED[advice]), advice)
