import jax
import jax.numpy as jnp
import numpy as np
import pytest
from curves import FIELDS, START, X, curve, fit_peak, noisy
from iminuit import Minuit
from scipy import optimize, stats

import leafwise as lw

Y = noisy(noise=0.6)


def minos(chi_square, start, name, level, limits=None):
    minuit = Minuit(jax.jit(chi_square), start, name=FIELDS)
    minuit.errordef, minuit.tol, minuit.strategy = 1, 1e-5, 2
    minuit.limits["floor"] = limits
    minuit.migrad().minos(name, cl=level)
    return minuit.merrors[name].lower, minuit.merrors[name].upper


def least_chi_square(name, value, limits):
    def residuals(others):
        return (curve(np.insert(others, FIELDS.index(name), value)) - Y) / 0.6

    start = np.delete([2.5, 0.3, 1.2, 0.8], FIELDS.index(name))
    lower = [-np.inf, -np.inf, limits[0] if limits else -np.inf]
    return 2 * optimize.least_squares(residuals, start, bounds=(lower, np.inf), ftol=1e-13).cost


@pytest.mark.parametrize("limits", [None, (0.7, np.inf)], ids=["free", "floor on its bound"])
@pytest.mark.parametrize(("name", "level"), [("width", 0.6827), ("height", 0.95)])
def test_intervals_match_minos(name, level, limits):
    def residuals(m):
        return (curve(jax.tree.leaves(m)) - Y) / 0.6

    start = lw.replace(START, {"floor": 0.8})
    free = {"**": None, "width": lw.Exp(), "floor": limits and lw.Bounds(*limits)}
    expected = minos(
        lambda p: jnp.sum(residuals(list(p)) ** 2), jax.tree.leaves(start), name, level, limits
    )
    for result in (
        lw.fit(residuals, start, free, scale_errors=False),
        lw.minimize(lambda m: jnp.sum(residuals(m) ** 2) / 2, start, free),
    ):
        assert result.at_bound["floor"] == bool(limits)
        ends = result.profile(name, level)
        np.testing.assert_allclose(ends, result.values[name] + np.array(expected), rtol=5e-4)
        # MINOS stops at about three digits, so SciPy checks the rise at each end more finely.
        for end in ends:
            rise = least_chi_square(name, end, limits) - least_chi_square(
                name, result.values[name], limits
            )
            assert rise == pytest.approx(stats.chi2.ppf(level, 1), rel=1e-5)


def test_a_linear_fit_has_its_symmetric_interval_even_through_a_tie():
    model = {"line": np.zeros(2), "sum": 0.0}
    params = lw.Parameterization(model, tied={"sum": lambda m: m["line"].sum()})
    result = lw.fit(lambda m: m["line"][0] * X + m["line"][1] - Y, model, params)
    reach = stats.t.ppf(0.95, result.dof) * np.array([-1, 1])
    for name, path, index in (("line[1]", "line", 1), ("sum", "sum", ())):
        expected = result.values[path][index] + reach * result.errors[path][index]
        np.testing.assert_allclose(result.profile(name, 0.9), expected, rtol=1e-6)


def test_a_simplex_weight_has_its_binomial_interval():
    counts = np.array([3.0, 12.0, 0.3])
    result = lw.minimize(lambda w: -counts @ jnp.log(w), np.full(3, 1 / 3), {"": lw.Simplex()})
    for i, k in enumerate(counts):
        n = counts.sum()

        def excess(w, k=k, n=n):
            return 2 * (
                k * np.log(k / n / w) + (n - k) * np.log((1 - k / n) / (1 - w))
            ) - stats.chi2.ppf(0.6827, 1)

        expected = optimize.brentq(excess, 1e-9, k / n), optimize.brentq(excess, k / n, 1 - 1e-9)
        np.testing.assert_allclose(result.profile(f"[{i}]"), expected, rtol=1e-4)


@pytest.mark.parametrize("constraint", [lw.Bounds(0), lw.Exp()])
@pytest.mark.parametrize("centre", [-0.5, 0.5])
def test_an_interval_is_one_sided_at_a_bound(centre, constraint):
    result = lw.minimize(lambda p, c: (p - c) ** 2 / 2, 2.0, {"": constraint}, args=(centre,))
    upper = centre + np.sqrt(stats.chi2.ppf(0.6827, 1) + min(centre, 0) ** 2)
    assert result.profile("") == (0, pytest.approx(upper, rel=1e-6))
    assert "Use profile" in str(result)


def test_a_profile_that_never_crosses_has_an_open_end():
    result = lw.minimize(lambda p: 0.3 * (1 - jnp.exp(-p)) ** 2, 0.2)
    assert result.profile("") == (pytest.approx(-np.log1p(np.sqrt(1 / 0.6)), rel=1e-4), np.inf)


def test_a_better_minimum_is_reported():
    result = lw.minimize(lambda p: 0.1 * (p**2 - 1) ** 2 + 0.05 * p, 1.0)
    with pytest.warns(lw.LeafwiseWarning, match="better minimum"):
        result.profile("")


def test_a_result_keeps_its_own_data():
    y = Y.copy()
    result, batch = fit_peak(y), fit_peak(y[None], in_axes=(None, None, 0))
    before = result.profile("width")
    y *= 2
    assert result.profile("width") == before
    with pytest.raises(ValueError, match="data have changed"):
        batch[0].profile("width")


@pytest.mark.parametrize(
    ("options", "name", "level", "expected"),
    [
        ({}, "widht", 0.5, "nearest paths are 'width'"),
        ({"params": "height"}, "width", 0.5, "not a single free or tied entry"),
        ({}, "*", 0.5, "not a single"),
        *[({}, "width", level, "between 0 and 1") for level in (0, 1, 95, np.nan, "95%")],
        ({"loss": "huber"}, "width", 0.5, "huber loss is not a likelihood"),
    ],
)
def test_bad_requests_are_refused(options, name, level, expected):
    with pytest.raises(lw.LeafwiseError, match=expected):
        fit_peak(Y, **options).profile(name, level)
