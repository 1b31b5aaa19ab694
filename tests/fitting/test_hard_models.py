"""Models as people write them, from the starts that people give."""

import everyday
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import robustness
from scipy.optimize import curve_fit

import leafwise as lw

DOSES = np.array([0, 0.1, 0.3, 1, 3, 10, 30, 100, 300])
PIXELS = np.mgrid[:7, :7].reshape(2, -1) * 1.0


def noise(size, count, seed=0):
    return np.random.default_rng(seed).normal(0, size, count)


def hill(xp, x, top, k, n):
    return top / (1 + (x / k) ** n)


def front(xp, t, offset, rate):
    return offset + xp.sqrt(rate * t)


def edge(xp, x, top, k, middle):
    return top / (1 + xp.exp(-k * (x - middle)))


def spot(xp, at, height, x, y):
    return height * xp.exp(-(xp.sqrt((at[0] - x) ** 2 + (at[1] - y) ** 2) ** 2) / 4)


NAN_DERIVATIVES = {
    hill: (DOSES, (100, 5, 0.7), (90.0, 3.0, 1.0)),
    front: (np.arange(9.0), (1, 3), (0.1, 1.0)),
    edge: (np.arange(0, 1001.0, 2), (10, 0.8, 900), (9.0, 0.1, 890.0)),
    spot: (PIXELS, (10, 3.3, 2.8), (8.0, 3.0, 3.0)),
}


@pytest.mark.slow
@pytest.mark.parametrize("curve", NAN_DERIVATIVES)
@np.errstate(all="ignore")
def test_a_finite_function_with_nan_derivatives_fits_as_written(curve):
    x, truth, start = NAN_DERIVATIVES[curve]
    y = curve(np, x, *truth) + noise(0.1, x.shape[-1])
    values, covariance = curve_fit(
        lambda *a: curve(np, *a), x, y, start, 0 * y + 0.1, absolute_sigma=True, xtol=1e-13
    )
    errors = np.sqrt(np.diag(covariance))

    def residuals(p, x, y):
        return (curve(jnp, x, *p) - y) / 0.1

    start, known = np.array(start), {"scale_errors": False}
    single = lw.fit(residuals, start, args=(x, y), **known)
    batch = lw.fit(residuals, start, args=(x, y[None]), in_axes=(None, None, 0), **known)
    likely = lw.minimize(lambda *a: jnp.sum(residuals(*a) ** 2) / 2, start, args=(x, y))
    for result, close in ((single, 1e-3), (batch[0], 1e-3), (likely, 0.2)):
        assert np.all(np.abs(result.values[""] - values) < 1e-2 * errors)
        np.testing.assert_allclose(result.errors[""], errors, rtol=close)
    assert np.ptp(single.profile("[0]")) == pytest.approx(2 * errors[0], rel=0.02)


def test_a_rate_with_no_counts_is_zero_with_an_upper_limit():
    def nll(mu, counts):
        return -jnp.sum(jax.scipy.stats.poisson.logpmf(counts, mu * np.array([3.0, 5.0, 2.0])))

    result = lw.minimize(nll, 1.0, {"": lw.Bounds(0)}, args=(np.zeros(3),))
    assert (result.success, result.model, result.at_bound[""]) == (True, 0, True)
    assert result.profile("") == pytest.approx((0, 0.05), rel=1e-3)


@pytest.mark.parametrize("in_axes", [None, (None, 0)])
def test_a_minimum_on_a_bound_where_the_slope_is_infinite(in_axes):
    t = np.arange(8.0)
    y = noise(0.1, 8) - 0.1 * t
    result = lw.fit(
        lambda m, y: jnp.sqrt(m["spread"] * t) + m["offset"] - y,
        {"spread": 1.0, "offset": 0.0},
        {"**": None, "spread": lw.Bounds(0)},
        args=(y if in_axes is None else y[None],),
        in_axes=in_axes,
    )
    assert (result.success, result.values["spread"], result.at_bound["spread"]) == (True, 0, True)
    assert result.values["offset"] == pytest.approx(y.mean())


def test_nansum_skips_missing_points():
    y = np.ma.array([1.0, 2.0, 3.0, 99.0], mask=[0, 0, 0, 1])
    result = lw.minimize(lambda mean, y: jnp.nansum((mean - y) ** 2) / 2, 0.0, args=(y,))
    assert (result.model, result.errors[""]) == pytest.approx((2, 3**-0.5))


def test_an_infinite_slope_is_named_and_not_taken_for_zero():
    t = np.arange(6.0)

    def residuals(m):
        return m["base"] + jnp.sqrt(m["rate"] * t) - np.sqrt(3 * t) - noise(0.01, 6)

    start = {"base": 0.1, "rate": 0.0}
    with pytest.raises(ValueError, match=r"'residuals\[1\]' with respect to 'rate'.*\n.*bound"):
        lw.fit(residuals, start)
    result = lw.fit(residuals, start, {"**": None, "rate": lw.Bounds(0)})
    assert result.values["rate"] == pytest.approx(3, rel=0.02)


def test_a_start_on_a_maximum_is_left():
    b = np.linspace(0.1, 2, 12)
    y = np.exp(-((0.8 * b) ** 2)) + noise(0.01, 12)
    expected = curve_fit(lambda b, size: np.exp(-((b * size) ** 2)), b, y, [1])[0]
    result = lw.fit(lambda size: jnp.exp(-((b * size) ** 2)) - y, 0.0)
    assert abs(result.model) == pytest.approx(expected[0])


@pytest.mark.parametrize("method", [lw.fit, lw.minimize])
def test_two_decays_that_start_equal_part(method):
    t = np.linspace(0, 8, 40)
    y = 2 * np.exp(-0.3 * t) + 3 * np.exp(-2 * t) + noise(0.002, 40)

    def cost(m):
        misfit = (m["a"] @ jnp.exp(-m["k"][:, None] * t) - y) / 0.002
        return misfit if method is lw.fit else misfit @ misfit / 2

    result = method(cost, {"a": np.ones(2), "k": np.ones(2)})
    np.testing.assert_allclose(np.sort(result.values["k"]), [0.3, 2], rtol=0.01)


@pytest.mark.parametrize("unit", [1e-5, 1e-9, 1e6])
def test_units_do_not_matter_to_a_first_order_method(unit):
    design = noise(1, (600, 300)) * np.logspace(0, 1.5, 300)
    y = design @ (3 + noise(1, 300, seed=1)) + noise(1, 600, seed=2)
    best = np.linalg.lstsq(design, y)[1].item() / 2
    design[:, 0] *= unit
    result = lw.minimize(
        lambda m, x, y: jnp.sum((x @ m - y) ** 2) / 2, np.zeros(300), args=(design, y), errors=False
    )
    assert result.cost == pytest.approx(best, abs=1e-3)


@pytest.mark.parametrize(("dtype", "size"), [("f4", 1e-20), ("f8", 1e-170), ("f8", 1e170)])
def test_squares_that_leave_the_range_change_nothing(dtype, size):
    def fitted(size, start):
        x = np.linspace(0, 4, 30, dtype=dtype)
        y = (size * (3 * np.exp(-0.7 * x) + noise(0.02, 30))).astype(dtype)
        start = np.array([start, 1], dtype)
        return lw.fit(lambda p, x, y: p[0] * jnp.exp(-p[1] * x) - y, start, args=(x, y))

    result, expected = fitted(size, 1 if dtype == "f4" else size), fitted(1, 1)
    for field in ("values", "errors"):
        found, wanted = (getattr(r, field)[""] for r in (result, expected))
        np.testing.assert_allclose(found / [size, 1], wanted, rtol=1e-3)


def test_a_start_far_too_low_or_tiny_on_a_bound():
    t = np.linspace(0, 4, 16)
    y = 1e5 * np.exp(-1.46 * t) + noise(500, 16)

    def fitted(start, unit=1.0, params=None):
        return lw.fit(lambda p: p[0] * jnp.exp(-p[1] * t / unit) - y, np.array(start), params)

    expected = fitted([1e5, 1.46]).model
    np.testing.assert_allclose(fitted([5.0, 1.0]).model, expected)
    tiny = fitted([5e4, 0.0], 1e-16, {"": lw.Bounds(0)})
    np.testing.assert_allclose(tiny.model / np.array([1, 1e-16]), expected)


def test_a_minimum_on_a_kink_is_a_success():
    x = np.linspace(5000, 9000, 21)
    y = everyday.broken_line(np, x, 7000, 0.9, 2e-5, 5e-5) + noise(0.004, 21, seed=30)
    design = np.column_stack([x**0, np.minimum(x - 7000, 0), np.maximum(x - 7000, 0)])
    result = lw.fit(lambda p: everyday.broken_line(jnp, x, *p) - y, (6500.0, 1.0, 0.0, 1e-4))
    assert result.success
    assert result.cost == pytest.approx(np.linalg.lstsq(design, y)[1].item(), rel=1e-5)


@pytest.mark.parametrize(("dtype", "epoch"), [("f8", 1.7e9), ("f4", 2000.0)])
def test_a_line_far_from_its_origin_under_minimize(dtype, epoch):
    k = np.arange(12.0)
    t, y = (epoch + k).astype(dtype), (3 + 0.5 * k + noise(0.1, 12)).astype(dtype)
    result = lw.minimize(
        lambda p: jnp.sum(((p[0] + p[1] * t - y) / 0.1) ** 2) / 2, np.zeros(2, dtype)
    )
    error = 0.1 / np.linalg.norm(k - k.mean())
    assert result.model[1] == pytest.approx(np.polyfit(k, y, 1)[0], abs=0.02 * error)
    assert result.errors[""][1] == pytest.approx(error, rel=0.01)


class Positive(lw.AbstractBijector):
    def forward(self, x):
        return jnp.exp(x)

    def inverse(self, y):
        return jnp.log(y)

    def forward_log_det_jacobian(self, x):
        return x


def test_a_users_bijector_has_edges_like_ours():
    result = lw.fit(lambda p: p + np.array([0.9, 1.1]), 1.0, {"": Positive()})
    assert (result.success, result.at_bound[""], np.isnan(result.errors[""])) == (True,) * 3


def test_a_component_that_dies_is_named_with_the_advice_that_revives_it():
    x = np.linspace(-6, 6, 60)
    y = 3 * np.exp(-2 * (x - 3) ** 2) - np.exp(-((x + 3) ** 2) / 4) + noise(0.01, 60)

    def residuals(m):
        return m["height"] * jnp.exp(-2 * (x - m["centre"]) ** 2) - y

    free = {"height": lw.Bounds(0), "centre": lw.Bounds(-6, 6)}
    start = {"height": 1.0, "centre": -3.0}
    with pytest.warns(lw.LeafwiseWarning, match="has died.*'height'.*'centre'.*starts=8"):
        lw.fit(residuals, start, free, max_steps=100)
    assert lw.fit(residuals, start, free, starts=8).model["centre"] == pytest.approx(3, abs=0.01)


@pytest.mark.slow
def test_a_slice_of_everyday_models_has_no_false_success():
    models = everyday.FIRST_HALF[3::7] + everyday.SECOND_HALF[3::7]
    found = [result for _, result in robustness.survey(models, [0], ("leafwise", "curve_fit"))]
    ours, theirs = (np.sum([result[name] for result in found], axis=0) for name in found[0])
    assert ours[0] >= theirs[0]
    assert ours[1] == 0


@pytest.mark.parametrize("loss", ["huber", "soft_l1"])
def test_the_size_of_an_outlier_does_not_matter_to_a_robust_loss(loss):
    x = np.linspace(0, 10, 40)
    y = np.random.default_rng(0).normal(3 * np.exp(-0.5 * x), 0.2)

    def fitted(fill):
        data = [np.where(x == x[20], fill, y)]
        options = {"args": data, "loss": loss, "loss_scale": 0.4}
        return lw.fit(lambda p, y: p[0] * jnp.exp(-p[1] * x) - y, np.ones(2), **options)

    np.testing.assert_allclose(fitted(9.97e36).model, fitted(1e3).model, rtol=1e-6)


def test_two_zeros_in_a_product_do_not_hide_each_other():
    x, truth = np.linspace(0, 10, 60), np.array([10, 8, 0.9])

    def gompertz(p):
        return p[0] * jnp.exp(-p[1] * jnp.exp(-p[2] * x))

    y = np.random.default_rng(0).normal(gompertz(truth), 0.1)
    result = lw.fit(lambda p: gompertz(p) - y, np.zeros(3), {"": lw.Bounds(0)})
    np.testing.assert_allclose(result.model, truth, rtol=0.05)
