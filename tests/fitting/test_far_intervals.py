"""Profiles and contours that reach far from where the curvature says they should."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import leafwise as lw

X = np.linspace(0, 10, 40)
Y = np.random.default_rng(0).normal(3 * np.exp(-0.5 * X), 0.2)


def test_a_contour_follows_a_curved_valley_to_its_ends():
    x = np.linspace(20, 30, 40)
    y = np.random.default_rng(0).normal(0.001 * x**3, 3)
    result = lw.fit(
        lambda m: (m["a"] * x ** m["k"] - y) / 3, {"a": 1e-3, "k": 3.0}, scale_errors=False
    )
    a, k = result.contour("a", "k", level=0.95).T
    rise = stats.chi2.ppf(0.95, 2)
    costs = np.sum((a[:, None] * x ** k[:, None] - y) ** 2, axis=1) / 9
    np.testing.assert_allclose(costs - result.cost, rise, rtol=0.03)
    powers = np.linspace(1, 5, 2001)
    columns = x ** powers[:, None]
    lowest = (y @ y - (columns @ y) ** 2 / np.sum(columns**2, axis=1)) / 9
    inside = powers[lowest < result.cost + rise]
    np.testing.assert_allclose([k.min(), k.max()], inside[[0, -1]], atol=0.02)
    assert np.sum(a[:-1] * k[1:] - a[1:] * k[:-1]) > 0


@pytest.mark.parametrize("size", [1.0, 1e-20])
def test_no_counts_give_an_upper_limit_though_the_function_is_nan_at_zero(size):
    def poisson(mean, counts):
        return jnp.sum(mean / size - counts * jnp.log(mean))

    result = lw.minimize(poisson, size, {"": lw.Bounds(0)}, args=([0.0],))
    assert (result.success, result.values[""]) == (True, 0)
    assert result.profile("") == pytest.approx((0, size / 2), rel=1e-3, abs=0)


def test_all_successes_rest_on_a_probability_of_one():
    def binomial(p, hits, misses):
        return -hits * jnp.log(p) - misses * jnp.log(1 - p)

    result = lw.minimize(binomial, 0.5, {"": lw.Bounds(0, 1)}, args=(20.0, 0.0))
    assert (result.success, result.values[""]) == (True, 1)
    assert result.profile("") == pytest.approx((np.exp(-0.5 / 20), 1), rel=1e-5)


@pytest.mark.filterwarnings("ignore::leafwise.LeafwiseWarning")
def test_a_lower_limit_is_found_from_a_value_that_has_run_off():
    result = lw.minimize(lambda life: 15 / life, 1e15, {"": lw.Bounds(0)}, max_steps=0)
    assert result.profile("")[0] == pytest.approx(30, rel=3e-3)


def test_a_profile_gets_past_places_where_only_its_start_is_nan():
    def held_apart(p):
        return 0.5 * p[0] ** 2 + 0.5 * (p[1] - p[0]) ** 2 - jnp.log(0.2 - (p[1] - p[0]) ** 2)

    assert lw.minimize(held_apart, np.zeros(2)).profile("[0]") == pytest.approx((-1, 1), rel=1e-3)


@pytest.mark.parametrize(("there", "back"), [(lambda x: 1 / x,) * 2, (jnp.square, jnp.sqrt)])
def test_a_bijector_that_is_not_monotonic_has_the_same_profile(there, back):
    class Own(lw.AbstractBijector):
        forward, inverse = staticmethod(there), staticmethod(back)

        def forward_log_det_jacobian(self, x):
            raise NotImplementedError

    ours, plain = (
        lw.fit(lambda k: 3 * jnp.exp(-k * X) - Y, 1.0, {"": bijector}) for bijector in (Own(), None)
    )
    assert ours.profile("") == pytest.approx(plain.profile(""))


def test_an_exact_fit_has_no_contour_and_a_huge_cost_still_has_an_aic():
    exact = lw.fit(lambda p: p[0] * X + p[1] - np.pi * X - 0.1, np.ones(2))
    with pytest.raises(lw.LeafwiseError, match="no scatter"):
        exact.contour("[0]", "[1]")
    plain, huge = (lw.fit(lambda p, s=s: (p - Y) * s, 0.0) for s in (1, 1e170))
    assert huge.aic - plain.aic == pytest.approx(2 * len(X) * np.log(1e170))
    with pytest.raises(lw.LeafwiseError, match="cannot hold its cost"):
        huge.profile("")
