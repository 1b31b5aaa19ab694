"""Intervals with estimated noise, beside bounds, of functions, and in tables."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, stats

import leafwise as lw
from leafwise import shapes

# Treloar's (1974) rates of an enzyme, treated with Puromycin and not. The figures are those of R.
CONC = np.repeat([0.02, 0.06, 0.11, 0.22, 0.56, 1.1], 2)
RATES = np.array(
    [
        [76.0, 47, 97, 107, 123, 139, 159, 152, 191, 201, 207, 200],
        [67, 51, 84, 86, 98, 115, 131, 124, 144, 158, 160, np.nan],
    ]
)
ENZYME = shapes.Function(lambda x, Vm, K: Vm * x / (K + x), Vm=200.0, K=0.05)


@pytest.fixture(scope="module")
def treated():
    return lw.fit_curve(ENZYME, CONC, RATES[0])


def squares(top, half):
    return np.sum((top * CONC / (half + CONC) - RATES[0]) ** 2)


def test_a_profile_allows_for_estimated_noise(treated):
    assert treated.profile("Vm", 0.95) == pytest.approx((197.302, 229.290), abs=5e-3)


def test_a_contour_allows_for_estimated_noise(treated):
    rises = [squares(*point) / treated.cost - 1 for point in treated.contour("Vm", "K", 0.9)]
    np.testing.assert_allclose(rises, 2 / 10 * stats.f.ppf(0.9, 2, 10), rtol=1e-4)


def test_each_row_of_a_batch_has_its_own_freedom():
    y = np.array([[1.0, 2, 4, 8], [1, 2, 4, np.nan]])
    batch = lw.fit_curve(shapes.Polynomial(0), np.arange(4.0), y)
    expected = [stats.ttest_1samp(row, 0, nan_policy="omit").confidence_interval(0.9) for row in y]
    for method in ("wald", "profile"):
        table = batch.to_pandas(0.9, method)[["coefficients[0] lower", "coefficients[0] upper"]]
        np.testing.assert_allclose(table, expected, rtol=1e-6)


def test_a_function_has_the_profile_that_it_would_have_as_an_entry(treated):
    def excess(slope):
        least = optimize.minimize_scalar(lambda k: squares(slope * k, k), (0.03, 0.1), tol=1e-12)
        return least.fun / treated.cost - 1 - stats.f.ppf(0.95, 1, 10) / 10

    expected = optimize.brentq(excess, 2000, 3300), optimize.brentq(excess, 3300, 5000)
    lower, upper = treated.profile(lambda m: {"slope": m.Vm / m.K, "tops": m.Vm * np.ones(2)}, 0.95)
    assert (lower["slope"], upper["slope"]) == pytest.approx(expected, rel=1e-5)
    np.testing.assert_allclose(upper["tops"], [229.290] * 2, atol=5e-3)


def test_a_function_is_followed_in_each_row_after_a_refit():
    counts = np.array([[4.0, 9], [30, 1]])
    batch = lw.minimize(
        lambda m, n: jnp.sum(m["rates"] - n * jnp.log(m["rates"])),
        {"rates": np.ones(2), "time": np.array([2.0, 5.0])},
        {"rates": lw.Exp()},
        args=(counts,),
        in_axes=({"rates": None, "time": 0}, 0),
    )
    totals = np.array(batch.profile(lambda m: m["rates"].sum() * m["time"], 0.9)) / [2, 5]
    n = counts.sum(axis=1)
    deviance = 2 * (totals - n - n * np.log(totals / n))
    np.testing.assert_allclose(deviance, stats.chi2.ppf(0.9, 1), rtol=1e-4)
    held = batch.refit({"rates[0]": 3.0})
    np.testing.assert_allclose(
        held.profile(lambda m: m["rates"].sum()), np.add(held.profile("rates[1]"), 3), rtol=1e-5
    )


def test_a_table_has_derived_rows_and_intervals_on_request():
    x = np.linspace(0, 10, 12)
    y = np.random.default_rng(0).normal(np.exp(-((x - 5) ** 2) / 2), 0.05)
    result = lw.fit_curve({"line": shapes.Gaussian()}, x, y)
    plain, wald = result.to_pandas(), result.to_pandas(level=0.9)
    assert list(plain) == ["value", "error", "at_bound", "undetermined", "tied"]
    assert list(plain.index[-2:]) == ["line.height", "line.fwhm"]
    np.testing.assert_allclose(wald.upper - wald.value, stats.t.ppf(0.95, 9) * wald.error)
    ends = result.to_pandas(method="profile")[["lower", "upper"]]
    np.testing.assert_allclose(ends.loc["line.sigma"], result.profile("line.sigma", 0.95))
    np.testing.assert_allclose(ends.loc["line.fwhm"], 2.354820 * ends.loc["line.sigma"], rtol=1e-5)
    with pytest.raises(lw.LeafwiseError, match="Choose 'wald' or 'profile'"):
        result.to_pandas(method="minos")
    with pytest.raises(lw.LeafwiseError, match="between 0 and 1"):
        result.to_pandas(level=95)


def is_flagged(result, name):
    return any(repr(name) in line for line in result._table().warnings)


def correlated(p, pressure, correlation):
    """Unit errors, and a minimum that lies `pressure` errors beyond the bound of p[0]."""
    shifted = p[0] + pressure
    return jnp.stack([shifted, (p[1] - correlation * shifted) / jnp.sqrt(1 - correlation**2)])


@pytest.mark.parametrize("is_likelihood", [False, True])
def test_an_error_beside_a_bound_is_the_half_width_or_is_flagged(is_likelihood):
    cases = np.array([(z, r) for z in (-3, -0.3, 0, 0.2, 0.5, 1, 3, 30) for r in (0.3, 0.8, 0.99)])
    given = np.ones(2), {"[0]": lw.Bounds(0), "[1]": None}
    options = {"args": tuple(cases.T), "in_axes": (None, 0, 0)}
    if is_likelihood:
        batch = lw.minimize(lambda *a: jnp.sum(correlated(*a) ** 2) / 2, *given, **options)
    else:
        batch = lw.fit(correlated, *given, scale_errors=False, **options)
    lower, upper = batch.profile("[1]")
    errors = batch.errors[""][:, 1]
    agrees = abs(2 * errors / (upper - lower) - 1) < 0.2
    flagged = np.array([is_flagged(one, "[1]") for one in batch])
    assert (agrees | flagged).all()
    assert agrees[cases[:, 0] >= 1].all()
    assert not flagged[(cases[:, 1] == 0.3) | np.isin(cases[:, 0], (-3, 30))].any()
    np.testing.assert_allclose(errors[cases[:, 0] <= 0], 1, rtol=1e-4)
    np.testing.assert_allclose(batch.propagate(lambda p: p[1])[1], errors)
    np.testing.assert_allclose(batch.covariance[:, 1, 1], errors**2)


@pytest.mark.slow
def test_empty_bins_of_a_template_do_not_inflate_a_yield():
    counts = np.array([60.0, 52, 95, 41, 30])
    templates = np.array([[40.0, 36, 30, 25, 19], [0, 3, 50, 4, 0]])
    xlogy = jax.scipy.special.xlogy

    def objective(p):
        expected = p["yields"] @ (p["t"] / p["t"].sum(1, keepdims=True))
        return (expected - xlogy(counts, expected)).sum() + (
            p["t"] - xlogy(templates, p["t"])
        ).sum()

    start = {"yields": np.array([200.0, 50.0]), "t": templates}
    result = lw.minimize(objective, start, {"*": lw.Bounds(0)})
    half_width = np.ptp(result.profile("yields[1]")) / 2
    assert result.errors["yields"][1] == pytest.approx(half_width, rel=0.1)


@pytest.mark.parametrize("domain", [lw.Bounds(0), lw.Exp()])
def test_a_peak_on_no_background_has_the_errors_of_its_counts(domain):
    y = np.zeros(60)
    y[24:37] = [1, 2, 1, 5, 9, 18, 19, 14, 17, 4, 1, 1, 1]
    curve = {"peak": shapes.Gaussian(), "sky": shapes.Polynomial(0, [0.1])}
    result = lw.fit_curve(
        curve, np.arange(60.0), y, noise="poisson", constraints={"sky.coefficients": domain}
    )
    assert result.errors["peak.area"] == pytest.approx(y.sum() ** 0.5, rel=0.05)
    expected = result.values["peak.sigma"] / (2 * y.sum()) ** 0.5
    assert result.errors["peak.sigma"] == pytest.approx(expected, rel=0.15)


@pytest.mark.slow
def test_each_row_of_a_shared_fit_has_the_profile_of_its_own_entry():
    result = lw.fit_curve(ENZYME, CONC, RATES, shared="K")
    ends = np.array(result.profile("Vm", 0.95))
    assert ends[:, 0] == pytest.approx((196.394, 221.509), abs=5e-3)
    np.testing.assert_allclose(result.profile(lambda m: m.Vm**2, 0.95), ends**2, rtol=1e-5)
    table = result.to_pandas(method="profile")
    np.testing.assert_allclose(table[["Vm lower", "Vm upper"]].T, ends)
    np.testing.assert_allclose(table["K upper"], result.profile("K", 0.95)[1])
    held = result.refit({"K": 0.06})
    np.testing.assert_allclose(held.profile("Vm", 0.95)[0], held.to_pandas(0.95)["Vm lower"], 1e-6)


@pytest.mark.slow
def test_many_rows_have_the_profiles_of_one_large_fit_even_if_one_dominates():
    rng, x = np.random.default_rng(0), np.linspace(0, 3, 8)
    heights = np.append(12.0, np.full(24, 3.0))
    y = rng.normal(heights[:, None] * np.exp(-x), 0.3)
    y[5] = np.nan
    decay = shapes.Function(lambda x, height, rate: height * jnp.exp(-rate * x), height=3, rate=1)
    ends = np.array(lw.fit_curve(decay, x, y, shared="rate").profile("height", 0.95))
    dense = lw.fit(
        lambda m: m["heights"][:, None] * jnp.exp(-m["rate"] * x) - np.delete(y, 5, axis=0),
        {"heights": heights[:-1], "rate": 1.0},
    )
    expected = [dense.profile(f"heights[{row}]", 0.95) for row in (0, 1, 23)]
    np.testing.assert_allclose(ends[:, [0, 1, 24]].T, expected, atol=2e-4)
    assert np.isnan(ends[:, 5]).all()


def test_the_bounds_of_many_rows_confine_a_shared_entry_or_flag_it():
    def residuals(m, pressure):
        return correlated(jnp.stack([m["own"], m["common"]]), pressure, 0.9)

    for pressure in (0.05, 10.0):
        result = lw.fit(
            residuals,
            {"own": 1.0, "common": 0.0},
            {"own": lw.Bounds(0), "common": None},
            args=(np.full(30, pressure),),
            in_axes=(None, 0),
            shared="common",
            scale_errors=False,
        )
        assert result.at_bound["own"].all()
        assert is_flagged(result, "common") == (pressure < 1)
    assert result.errors["common"] == pytest.approx(np.ptp(result.profile("common")) / 2, rel=0.01)


def test_an_entry_that_its_prior_sets_owes_nothing_to_the_estimate_of_the_noise():
    result = lw.fit_curve(ENZYME, CONC, RATES[0], priors={"K": lw.Normal(0.06, 1e-5)})
    row = result.to_pandas(0.95).loc["K"]
    assert row.upper - row.value == pytest.approx(stats.norm.ppf(0.975) * 1e-5, rel=1e-3)
