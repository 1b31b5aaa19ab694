"""Proportional and combined noise, and noise that the user writes."""

import os
import pickle
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from curve_fits.spectra import said
from scipy import optimize, stats

import leafwise as lw
from leafwise import shapes

X = np.linspace(0, 10, 30)
DECAY = shapes.Exponential()


def decay(x, amplitude=10.0, decay=3.0):
    return amplitude * np.exp(-x / decay)


def simulated(relative, white, *batch, x=X):
    rng = np.random.default_rng(0)
    return rng.normal(decay(x), np.hypot(relative * decay(x), white), (*batch, len(x)))


def puromycin_or_theoph(name):
    if not (folder := os.environ.get("LEAFWISE_DATA")):
        pytest.skip("Set LEAFWISE_DATA to the folder of real data.")
    return pd.read_csv(Path(folder) / f"{name}.csv")


Y = simulated(0.05, 0)


@pytest.fixture(scope="module")
def result():
    return lw.fit_curve(DECAY, X, Y, noise="proportional")


def test_proportional_noise_agrees_with_reweighting_in_statsmodels(result):
    family = sm.families.Gamma(sm.families.links.Log())
    other = sm.GLM(Y, sm.add_constant(X), family=family).fit()
    values = np.array([np.exp(other.params[0]), -1 / other.params[1]])
    errors = other.bse * [values[0], values[1] ** 2]
    for name, value, error in zip(("amplitude", "decay"), values, errors, strict=True):
        assert result.values[name] == pytest.approx(value, abs=0.1 * error)
        assert result.errors[name] == pytest.approx(error, rel=0.05)
    assert result.values["noise.relative"] == pytest.approx(other.scale**0.5, rel=0.01)
    assert lw.paths(result.model) == ["amplitude", "decay"]
    assert "Warning" not in said(result)


@pytest.mark.slow
@pytest.mark.parametrize(("noise", "white"), [("proportional", 0), ("combined", 0.1)])
def test_the_log_likelihood_is_the_greatest_and_k_counts_the_noise(noise, white):
    y = simulated(0.05, white)
    found = lw.fit_curve(DECAY, X, y, noise=noise)

    def cost(p):
        curve = decay(X, *p[:2])
        return -stats.norm.logpdf(y, curve, np.hypot(p[2] * curve, sum(p[3:]))).sum()

    start = [10, 3, 0.05, white][: 3 + bool(white)]
    best = optimize.minimize(cost, start, method="Nelder-Mead", options={"fatol": 1e-9})
    assert found.log_likelihood == pytest.approx(-best.fun, abs=1e-4)
    assert found.aic == pytest.approx(2 * best.fun + 2 * len(start), abs=1e-3)


def test_a_constant_with_proportional_noise_has_students_interval():
    y = Y[:6] / decay(X[:6])
    found = lw.fit_curve(shapes.Polynomial(0), X[:6], y, noise="proportional")
    expected = stats.t.interval(0.95, 5, y.mean(), stats.sem(y))
    np.testing.assert_allclose(found.profile("coefficients[0]", 0.95), expected, rtol=1e-3)


@pytest.mark.slow
def test_rows_are_the_single_fits_and_may_share_their_noise():
    y = simulated(0.05, 0, 3)
    y[1, 4], y[2] = np.nan, np.nan
    batch = lw.fit_curve(DECAY, X, y, noise="proportional")
    alone = lw.fit_curve(DECAY, np.delete(X, 4), np.delete(y[1], 4), noise="proportional")
    np.testing.assert_allclose(batch[1].covariance, alone.covariance, rtol=1e-2, atol=1e-7)
    assert batch[1].aic == pytest.approx(alone.aic)
    shared = lw.fit_curve(DECAY, X, y, noise="proportional", shared=["decay", "noise"])
    misses = shared.residuals / (y - shared.residuals)
    expected = np.sqrt(np.nansum(misses**2) / (59 - 3))
    assert shared.values["noise.relative"] == pytest.approx(expected, rel=1e-4)
    assert shared.aic == pytest.approx(2 * 4 - 2 * shared.log_likelihood)


def test_a_saved_result_keeps_its_noise_and_likelihood(result, tmp_path):
    lw.save(tmp_path / "fit.safetensors", result)
    loaded = lw.load(tmp_path / "fit.safetensors")
    assert (loaded.aic, str(loaded)) == (result.aic, str(result))


@pytest.mark.parametrize("noise", ["proportional", "combined"])
def test_a_point_that_could_have_no_scatter_is_refused(noise):
    line = shapes.Function(lambda x, slope: slope * x, slope=1.0)
    with pytest.raises(lw.LeafwiseError, match=r"(?s)y\[0\] is 0.*NaN.*sigma"):
        lw.fit_curve(line, X, X * Y / decay(X), noise=noise)


def test_data_with_no_scatter_are_refused_and_such_a_row_is_no_success():
    with pytest.raises(lw.LeafwiseError, match="passes through every point"):
        lw.fit_curve(DECAY, X, decay(X), noise="proportional")
    with pytest.warns(lw.LeafwiseWarning, match="no noise to fit"):
        found = lw.fit_curve(DECAY, X, np.stack([Y, decay(X), Y]), noise="proportional")
    assert list(found.success) == [True, False, True]


def test_theophylline_is_near_the_reweighted_fits_of_r_and_scipy():
    rows = puromycin_or_theoph("theoph").query("Subject == 1 and Time > 0")

    def oral(t, ke, ka, cl):
        rise_and_fall = jnp.exp(-jnp.exp(ke) * t) - jnp.exp(-jnp.exp(ka) * t)
        return 4.02 * jnp.exp(ke + ka - cl) * rise_and_fall / (jnp.exp(ka) - jnp.exp(ke))

    curve = shapes.Function(oral, ke=-2.5, ka=0.5, cl=-3.0)
    found = lw.fit_curve(curve, rows.Time, rows.conc, noise="proportional")
    rs = {"ke": -2.988, "ka": 0.431, "cl": -3.968}
    values, t = list(rs.values()), rows.Time.to_numpy()
    for _ in range(5):
        values, covariance = optimize.curve_fit(oral, t, rows.conc, values, oral(t, *values))
    for name, value, error in zip(rs, values, np.sqrt(np.diag(covariance)), strict=True):
        assert [found.values[name]] * 2 == pytest.approx([rs[name], value], abs=0.3 * error)
        assert found.errors[name] == pytest.approx(error, rel=0.1)


def test_a_written_binomial_is_statsmodels_logistic_regression():
    trials = np.arange(10.0, 40.0)
    y = np.random.default_rng(0).binomial(trials.astype(int), 1 / (1 + np.exp(5 - X))) * 1.0
    y[3] = np.nan

    def log_prob(y, logit):
        return y * logit - trials * jnp.logaddexp(0, logit)

    found = lw.fit_curve(shapes.Polynomial(1, [0.0, 0.0]), X, y, noise=log_prob)
    outcomes = np.column_stack([y, trials - y])
    other = sm.GLM(outcomes, sm.add_constant(X), sm.families.Binomial(), missing="drop").fit()
    np.testing.assert_allclose(found.values["coefficients"], other.params, rtol=1e-6)
    np.testing.assert_allclose(found.errors["coefficients"], other.bse, rtol=1e-5)
    expected = np.nansum(log_prob(y, np.polyval(other.params[::-1], X)))
    assert found.log_likelihood == pytest.approx(expected)
    assert "Warning" not in said(found)


def test_written_noise_must_give_a_term_for_each_point_and_is_not_pickled():
    with pytest.raises(lw.LeafwiseError, match="without summing"):
        lw.fit_curve(DECAY, X, Y, noise=lambda y, curve: -jnp.sum((y - curve) ** 2))
    found = lw.fit_curve(DECAY, X, Y, noise=lambda y, curve: -((y - curve) ** 2))
    assert pickle.loads(pickle.dumps(found)).aic == found.aic


@pytest.mark.slow
@pytest.mark.parametrize(
    ("noise", "white", "count"), [("proportional", 0, 6), ("combined", 0.2, 12)]
)
def test_intervals_cover_with_few_points(noise, white, count):
    x = np.linspace(0, 10, count)
    found = lw.fit_curve(DECAY, x, simulated(0.1, white, 2000, x=x), noise=noise)
    reach = stats.t.ppf(0.975, found._record.noise_dof)
    for name, truth in {"amplitude": 10, "decay": 3}.items():
        covers = abs(found.values[name] - truth) < reach * found.errors[name]
        assert covers.mean() == pytest.approx(0.95, abs=0.03)


@pytest.mark.slow
def test_a_prior_on_the_noise_adds_to_its_degrees_of_freedom():
    x, y = np.arange(1.0, 6), np.array([3.1, 5.4, 6.6, 9.9, 10.2])
    for width, dof in [(1e-3, np.inf), (30.0, 3)]:
        prior = lw.Normal(0.08, 0.08 * width)
        options = {"noise": "proportional", "priors": {"noise.relative": prior}}
        result = lw.fit_curve(shapes.Polynomial(1), x, y, **options)
        curve, error = result.predict(3.0)
        assert (result.band(3.0)[1] - curve) / error == pytest.approx(stats.t.ppf(0.975, dof), 0.02)
