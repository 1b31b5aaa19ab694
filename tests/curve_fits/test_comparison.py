"""`log_likelihood`, the criteria and `compare`."""

import numpy as np
import pytest
import statsmodels.api as sm
from curve_fits.spectra import red_covariance
from curve_fits.test_fitted_noise import puromycin_or_theoph
from scipy import stats

import leafwise as lw
from leafwise import shapes

X = np.linspace(0, 4, 20)
Y = np.random.default_rng(0).poisson(20 + 5 * X + X**2, (3, 20)).astype(float)
SIGMA = np.linspace(4, 7, 20)
MATRIX = red_covariance(X, 3, 1, 4)


def polynomial(degree, y=Y[0], **options):
    return lw.fit_curve(shapes.Polynomial(degree), X, y, **options)


def with_statsmodels(degree, y=Y[0], weights=1.0):
    return sm.WLS(y, np.vander(X, degree + 1), weights).fit()


@pytest.mark.parametrize(
    ("options", "k", "expected"),
    [
        ({}, 3, lambda _: with_statsmodels(1).llf),
        (
            {"sigma": SIGMA, "scale_errors": True},
            3,
            lambda _: with_statsmodels(1, Y[0], SIGMA**-2).llf,
        ),
        ({"sigma": SIGMA}, 2, lambda curve: stats.norm.logpdf(Y[0], curve, SIGMA).sum()),
        (
            {"covariance": MATRIX},
            2,
            lambda curve: stats.multivariate_normal.logpdf(Y[0], curve, MATRIX),
        ),
        ({"noise": "poisson"}, 2, lambda curve: stats.poisson.logpmf(Y[0], curve).sum()),
        (
            {"sigma": SIGMA, "priors": {"coefficients[1]": lw.Normal(5, 0.5)}},
            2,
            lambda curve: stats.norm.logpdf(Y[0], curve, SIGMA).sum(),
        ),
    ],
)
def test_every_noise_has_its_constants(options, k, expected):
    result = polynomial(1, **options)
    log_l = expected(Y[0] - result.residuals)
    assert result.log_likelihood == pytest.approx(log_l)
    assert (result.aic, result.bic) == pytest.approx(
        (2 * k - 2 * log_l, k * np.log(20) - 2 * log_l)
    )


def test_scatter_is_tested_by_f_in_either_order_and_fit_by_fit():
    expected = [with_statsmodels(2, y).compare_f_test(with_statsmodels(1, y))[1] for y in Y]
    table = lw.compare({"line": polynomial(1), "parabola": polynomial(2), "back": polynomial(1)})
    assert list(table.columns) == ["k", "log_likelihood", "aic", "bic", "p_value"]
    np.testing.assert_allclose(table.p_value, [np.nan, expected[0], expected[0]])
    table = lw.compare({"line": polynomial(1, Y), "parabola": polynomial(2, Y)})
    np.testing.assert_allclose(table.p_value["parabola"], expected)


def test_known_noise_is_tested_by_the_likelihood_ratio():
    line, parabola = polynomial(1, sigma=SIGMA), polynomial(2, sigma=SIGMA)
    found = lw.compare({"line": line, "parabola": parabola}).p_value["parabola"]
    assert found == pytest.approx(stats.chi2.sf(line.cost - parabola.cost, 1))


def test_a_batch_beside_a_shared_fit_is_one_model():
    table = lw.compare({"one": polynomial(1, Y, shared="coefficients"), "each": polynomial(1, Y)})
    design = np.vander(X, 2)
    one, each = (
        sm.OLS(Y.ravel(), np.kron(rows, design)).fit() for rows in (np.ones((3, 1)), np.eye(3))
    )
    assert list(table.k) == [3, 7]
    np.testing.assert_allclose(table.log_likelihood, [one.llf, each.llf])
    assert table.p_value["each"] == pytest.approx(each.compare_f_test(one)[1])


def test_puromycin_gives_rs_figures():
    groups = dict(list(puromycin_or_theoph("puromycin").groupby("state")))
    x, y = (
        lw.ragged([rows[name].to_numpy(float) for rows in groups.values()])
        for name in ("conc", "rate")
    )
    curve = shapes.Function(lambda x, top, half: top * x / (half + x), top=200.0, half=0.1)
    each, shared = lw.fit_curve(curve, x, y), lw.fit_curve(curve, x, y, shared="half")
    assert each[0].log_likelihood == pytest.approx(-44.6355, abs=1e-4)
    table = lw.compare({"shared": shared, "each": each})
    assert table.p_value["each"] == pytest.approx(0.2056, abs=1e-4)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: polynomial(2, Y[1]), "'a' and 'b' are fits of different data: their y"),
        (lambda: polynomial(2, np.where(X > 0, Y[0], np.nan)), "20 points and the other 19"),
        (lambda: polynomial(2, loss="huber"), "'b' was fitted with a robust loss"),
        (lambda: 3.0, "'b' is a float"),
    ],
)
def test_what_cannot_be_compared_is_refused(other, message):
    with pytest.raises(lw.LeafwiseError, match=message):
        lw.compare({"a": polynomial(1), "b": other()})


@pytest.mark.slow
def test_a_refit_that_holds_all_the_noise_is_the_fit_with_that_noise_known():
    held = {"noise.red": 3.0, "noise.length": 1.0, "noise.white": 4.0}
    matrix = 9 * np.exp(-np.abs(X[:, None] - X)) + 16 * np.eye(len(X))
    batch, known = polynomial(1, Y, noise="red"), polynomial(1, Y, covariance=matrix)
    for found, expected in [
        (batch.refit(held), known),
        (
            batch[1:][1].refit({"noise.length": 1.0}).refit({"noise.red": 3, "noise.white": 4}),
            known[2],
        ),
    ]:
        np.testing.assert_allclose(found.log_likelihood, expected.log_likelihood, atol=1e-4)
        np.testing.assert_allclose(found.aic, expected.aic, atol=1e-3)
        np.testing.assert_allclose(found.band(2.0), expected.band(2.0), rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("shared", [[], ["coefficients[1]", "noise.relative"]])
def test_a_refit_finds_the_greatest_likelihood_anew(shared):
    held = polynomial(1, Y, noise="proportional", shared=shared).refit({"coefficients[1]": 5.0})
    line = shapes.Polynomial(1, [20.0, 5.0])
    options = {"noise": "proportional", "fixed": "coefficients[1]", "shared": shared[1:]}
    expected = lw.fit_curve(line, X, Y, **options)
    np.testing.assert_allclose(held.log_likelihood, expected.log_likelihood, atol=1e-4)


def test_a_likelihood_that_may_lack_constants_is_warned_of_beside_another_kind():
    line = lw.fit(lambda p: (p[0] + p[1] * X - Y[0]) / SIGMA, np.ones(2), scale_errors=False)
    with pytest.warns(lw.LeafwiseWarning, match="one scale: that of 'line' lacks -sum"):
        lw.compare({"line": line, "parabola": polynomial(2, sigma=SIGMA)})
    held = line.refit({"[1]": 8.0})
    found = lw.compare({"held": held, "line": line}).p_value["line"]
    assert found == pytest.approx(stats.chi2.sf(held.cost - line.cost, 1))


def test_a_fit_with_priors_is_not_tested():
    pulled = polynomial(1, sigma=SIGMA, priors={"coefficients[1]": lw.Normal(5, 0.5)})
    fits = [
        polynomial(2, sigma=SIGMA),
        pulled,
        polynomial(2, sigma=SIGMA),
        polynomial(1, sigma=SIGMA),
    ]
    assert list(lw.compare(dict(enumerate(fits))).p_value.isna()) == [True, True, True, False]


def test_a_shared_fit_says_why_it_cannot_hold_an_entry_of_each_row():
    result = polynomial(1, Y, shared="coefficients[1]")
    with pytest.raises(lw.LeafwiseError, match="refit takes only shared entries, and each row"):
        result.refit({"coefficients[0]": 20.0})
    with pytest.raises(lw.LeafwiseError, match="contour takes only shared entries, and each row"):
        result.contour("coefficients[1]", "coefficients[0]")
    assert result.refit({"coefficients[1]": 9.0}).dof == result.dof + 1
