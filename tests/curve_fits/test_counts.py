import numpy as np
import pytest
from curve_fits.spectra import CURVE, X, assert_agrees, fit_line, formula, said
from curves import compilations
from scipy import stats

import leafwise as lw
from leafwise import shapes

TRUTH = 30.0, 9.0, 1.2, 0.5
COUNTS = np.random.default_rng(0).poisson(formula(X, *TRUTH))


@pytest.mark.parametrize("missing", [[], [2, 36]])
def test_counts_agree_with_iminuit_with_empty_bins_included(missing):
    from iminuit import Minuit, cost

    is_missing = np.isin(np.arange(X.size), missing)
    x, counts = X[~is_missing], COUNTS[~is_missing]
    assert np.count_nonzero(counts == 0) > 20
    other = Minuit(lambda *p: cost.poisson_chi2(counts, formula(x, *p)), *TRUTH)
    other.tol, other.strategy = 1e-6, 2
    assert other.migrad().hesse().valid
    result = fit_line(y=np.ma.array(COUNTS, mask=is_missing), noise="poisson")
    assert_agrees(result, np.array(other.values), np.array(other.covariance), within=3e-3)
    assert (2 * result.cost, result.dof) == (pytest.approx(other.fval), x.size - 4)


def test_the_fitted_counts_add_up_to_those_seen():
    assert fit_line(y=COUNTS, noise="poisson").residuals.sum() == pytest.approx(0, abs=1e-3)


def test_with_many_counts_the_deviance_is_chi_square():
    counts = np.random.default_rng(1).poisson(2000 * formula(X, *TRUTH))
    result = fit_line(y=counts, noise="poisson")
    assert result.p_value == pytest.approx(stats.chi2.sf(2 * result.cost, 76), abs=0.005)


def test_a_start_that_expects_negative_counts_is_led_back():
    start = {"line": shapes.Gaussian(30, 9, 1.2), "sky": shapes.Polynomial(0, -0.1)}
    found = fit_line(y=COUNTS, curve=start, noise="poisson")
    assert found.cost == pytest.approx(fit_line(y=COUNTS, noise="poisson").cost)


def test_counts_that_scatter_too_much_are_noticed():
    assert "Deviance is too high" in said(fit_line(y=10 * COUNTS, noise="poisson"))


@pytest.mark.slow
def test_a_curve_that_expects_no_counts_where_some_are_seen_warns():
    curve = CURVE | {"line": shapes.Gaussian(sigma=1.0), "sky": shapes.Polynomial(0, 0.0)}
    with pytest.warns(lw.LeafwiseWarning, match="expects no counts"):
        fit_line(y=COUNTS, curve=curve, noise="poisson", fixed=["line.sigma", "sky"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fits converged")
def test_a_faint_level_is_found_under_a_bright_decay():
    x = np.linspace(0, 20, 200)
    counts = np.random.default_rng(0).poisson(1e4 * np.exp(-x) + 0.3, (100, 200))
    curve = {"decay": lw.shapes.Exponential(), "sky": lw.shapes.Polynomial(0)}
    result = lw.fit_curve(curve, x, counts, noise="poisson")
    assert np.quantile(result.steps, 0.9) < 20


@pytest.mark.filterwarnings("ignore:The curve expects no counts")
@pytest.mark.parametrize("sky", [None, -0.05], ids=["guessed", "negative"])
def test_a_faint_free_background_reaches_the_minimum_that_a_bound_gives(sky):
    counts = np.random.default_rng(0).poisson(formula(X, 40, 9, 0.6, 0.02), (40, X.size))
    bound = {"sky.coefficients": lw.Bounds(0)}
    least = fit_line(y=counts, noise="poisson", constraints=bound).cost
    start = {"line": shapes.Gaussian(40, 9, 0.6), "sky": shapes.Polynomial(0, sky)}
    free = fit_line(y=counts, curve=start if sky else CURVE, noise="poisson")
    assert free.success.all()
    assert free.steps.max() < 100
    # Nor does a row with no background gain by taking it below zero.
    np.testing.assert_allclose(free.cost, least, atol=1e-3)


def test_a_shared_level_climbs_from_zero_without_crawling():
    x = np.arange(12.0)
    line = shapes.Function(lambda x, a, b: a * x + b, a=1.0, b=0.0)
    counts = np.tile(2 * x + 1, (4, 1))
    result = lw.fit_curve(line, x, counts, noise="poisson", shared="b", max_steps=100)
    assert result.values["b"] == pytest.approx(1, rel=1e-4)


def test_a_second_batch_of_counts_compiles_nothing_and_reads_its_own_data():
    x = np.linspace(-3, 3, 30)
    first, second = np.random.default_rng(0).poisson(5 + 40 * np.exp(-(x**2)), (2, 6, 30))
    curve = [shapes.Gaussian(70.0, 0.0, 0.7), shapes.Polynomial(0, [5.0])]
    lw.fit_curve(curve, x, first, noise="poisson")
    with compilations() as seen:
        result = lw.fit_curve(curve, x + 0.1, second, noise="poisson")
        residuals = result.residuals
    assert not seen
    np.testing.assert_allclose(residuals.sum(axis=1), 0, atol=1e-2)
