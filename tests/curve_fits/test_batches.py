import pickle

import numpy as np
import pytest
from advice import refusal
from curve_fits.spectra import (
    CURVE,
    SIGMA,
    TRUTH,
    X,
    assert_agrees,
    fit_line,
    formula,
    noisy,
    said,
    with_scipy,
)
from scipy.optimize import curve_fit
from scipy.stats import norm

import leafwise as lw
from leafwise import shapes


def test_the_other_axes_of_y_make_a_batch_of_their_shape():
    cube = np.moveaxis(noisy(2, 3), -1, 0)
    result = fit_line(y=cube, sigma=SIGMA, axis=0)
    assert result.model["line"].center.shape == result.p_value.shape == (2, 3)
    assert result.residuals.shape == cube.shape
    values, covariance = with_scipy(y=cube[:, 1, 2], sigma=SIGMA)
    assert_agrees(result[1, 2], values, covariance)
    for residuals in (result.residuals[:, 1, 2], result[1, 2].residuals):
        np.testing.assert_allclose(residuals, cube[:, 1, 2] - formula(X, *values), atol=1e-5)
    value, error = result.predict([8.0, 9.0])
    assert value.shape == error.shape == (2, 3, 2)
    np.testing.assert_allclose(value[1, 2], formula(np.array([8, 9]), *values), rtol=1e-5)


@pytest.mark.slow
def test_rows_may_have_their_own_x_sigma_and_length():
    xs, sigmas = [X, X[:60] + 0.1], [SIGMA, 2 * SIGMA]
    ys = [noisy(x=x) for x in xs]
    result = fit_line(lw.ragged(xs), lw.ragged(ys), sigma=np.c_[sigmas])
    for row, *data in zip(result, xs, ys, sigmas, strict=True):
        assert_agrees(row, *with_scipy(*data))


@pytest.mark.slow
def test_a_hint_may_differ_by_row():
    y = noisy(2) + formula(X, 12, 16, 1, 0)
    result = fit_line(y=y, curve=CURVE | {"line": shapes.Gaussian(center=np.array([16, 9]))})
    np.testing.assert_allclose(result.model["line"].center, [16, 9], atol=0.3)


@pytest.mark.filterwarnings("ignore::leafwise.LeafwiseWarning")
@pytest.mark.parametrize(
    "noise", [None, *(pytest.param(name, marks=pytest.mark.slow) for name in ("poisson", "red"))]
)
def test_a_row_with_no_points_is_not_a_success(noise):
    y = noisy(3)
    y[1] = np.nan
    result = fit_line(y=y, noise=noise)
    assert result.success.tolist() == [True, False, True]
    assert "not fitted: 1 row" in said(result)


def test_shared_entries_agree_with_one_large_fit():
    def joined(x, sigma, *own):
        return np.hstack([formula(x, a, c, sigma, b) for a, c, b in np.reshape(own, (3, 3))])

    y, start = noisy(3), [TRUTH[2], *np.tile(TRUTH[[0, 1, 3]], 3)]
    values, covariance = curve_fit(joined, X, y.ravel(), start, np.full(240, SIGMA), True)
    errors, result = np.sqrt(np.diag(covariance)), fit_line(y=y, sigma=SIGMA, shared="line.sigma")
    for found, expected in ((result.values, values), (result.errors, errors)):
        assert found["line.sigma"] == pytest.approx(expected[0], rel=1e-4)
        np.testing.assert_allclose(found["line.area"], expected[1::3], rtol=1e-4)
    assert result.dof == 230
    assert np.sum((result.residuals / SIGMA) ** 2) == pytest.approx(result.cost)
    assert 0 < result.p_value < 1
    assert "line.fwhm" in said(result)
    np.testing.assert_allclose(result[1].residuals, result.residuals[1], atol=1e-12)


def test_sharing_needs_rows():
    refusal(lambda: fit_line(shared="line.sigma"), "y is one row")


def test_guessed_lines_can_share_their_slope_alone():
    x, levels = np.linspace(0, 10, 20), np.array([[0.0], [3.0], [5.0]])
    y = np.random.default_rng(0).normal(levels + 2 * x, 0.01)
    result = lw.fit_curve(shapes.Polynomial(1), x, y, shared="coefficients[1]")
    expected = np.column_stack([levels, np.full(3, 2)])
    np.testing.assert_allclose(result.values["coefficients"], expected, atol=0.02)


LINE_X = np.linspace(0, 1, 12)
LINE_Y = 1 + 2 * LINE_X + 0.1 * np.random.default_rng(0).normal(size=(3, 12))


@pytest.mark.parametrize("missing", ["x", "sigma"])
def test_a_merged_row_brings_its_own_x_and_errors(missing):
    whole = {"x": np.tile(LINE_X, (3, 1)), "y": LINE_Y, "sigma": np.full((3, 12), 0.1)}
    gappy = whole | {missing: whole[missing] * [[1], [np.nan], [1]]}
    first, second = (lw.fit_curve(shapes.Polynomial(1), **data) for data in (gappy, whole))
    merged = first.merge(second)
    misses = LINE_Y - [np.polyval(np.polyfit(LINE_X, y, 1), LINE_X) for y in LINE_Y]
    np.testing.assert_allclose(merged.residuals, misses, atol=1e-5)
    expected = norm.logpdf(misses, scale=0.1).sum(axis=1)
    np.testing.assert_allclose(merged.log_likelihood, expected, rtol=1e-5)


def test_saved_fits_with_different_covariances_are_not_merged():
    first, second = (
        lw.fit_curve(shapes.Polynomial(1), LINE_X, LINE_Y, covariance=variance * np.eye(12))
        for variance in (0.01, 1.0)
    )
    saved = pickle.loads(pickle.dumps(first))
    refusal(lambda: saved.merge(second), "differ in their covariance")
    assert saved.merge(first).success.all()
