import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from curves import (
    FIELDS,
    START,
    TRUTH,
    Peak,
    X,
    curve,
    fit_peak,
    noisy,
    peak_residuals,
    scipy_fit,
    scipy_peak,
    vector,
)

import leafwise as lw

Y = noisy()


@pytest.mark.parametrize(
    "constraint", [None, lw.Exp(), lw.Softplus(), lw.Sigmoid(0, 10), lw.Bounds(0, 10)]
)
def test_values_and_errors_are_physical_under_any_constraint(constraint):
    values, errors, found = scipy_peak(Y)
    result = fit_peak(Y, {"**": constraint})
    assert (result.success, result.status, result.dof) == (True, lw.Status.CONVERGED, 60)
    assert result.names == FIELDS
    assert result.cost == pytest.approx(2 * found.cost, rel=1e-12)
    np.testing.assert_allclose(jax.tree.leaves(result.model), values, rtol=1e-8)
    np.testing.assert_allclose(vector(result.errors), errors, rtol=1e-7)
    expected = np.linalg.inv(found.jac.T @ found.jac) * result.cost / 60
    np.testing.assert_allclose(result.covariance, expected, rtol=1e-5, atol=1e-12)
    np.testing.assert_allclose(result.correlation, expected / np.outer(errors, errors), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_bounded_fits_agree_with_scipy(seed):
    rng = np.random.default_rng(seed)
    mixing = rng.normal(size=(30, 6)) + 2 * rng.normal(size=(30, 1))
    y, scale = 3 * rng.normal(size=30), 10.0 ** rng.integers(-6, 6, 6)
    lower, upper = -rng.uniform(0, 0.6, 6), rng.uniform(0, 0.6, 6)
    start = np.choose(rng.integers(3, size=6), [lower, upper, (lower + upper) / 2])

    def residuals(p, mixing, y, scale):
        return mixing @ jnp.sinh(p / scale) - y

    values, _, found = scipy_fit(
        lambda p: residuals(p, mixing, y, 1), (lower + upper) / 2, bounds=(lower, upper)
    )
    box = {"": lw.Bounds(lower * scale, upper * scale)}
    result = lw.fit(residuals, start * scale, box, args=(mixing, y, scale))
    assert result.success
    np.testing.assert_allclose(result.values[""] / scale, values, atol=1e-6)
    np.testing.assert_array_equal(
        result.at_bound[""], np.minimum(values - lower, upper - values) < 1e-8
    )
    assert result.cost <= 2 * found.cost * (1 + 1e-12)


def test_an_optimum_on_a_bound_keeps_the_other_errors():
    result = fit_peak(Y, {"**": None, "floor": lw.Bounds(upper=0.45)})
    assert result.success
    assert result.model.floor == 0.45
    assert vector(result.at_bound).tolist() == [False, False, False, True]
    errors = [np.ptp(result.profile(name)) / 2 for name in FIELDS[:3]]
    np.testing.assert_allclose(vector(result.errors), [*errors, np.nan], rtol=0.05)


@pytest.mark.parametrize("constraint", [lw.Exp(), lw.Softplus(), lw.Sigmoid(0, 1)])
def test_an_optimum_beyond_an_open_domain_is_at_its_edge(constraint):
    result = fit_peak(Y - 0.7, {"**": None, "floor": constraint})
    boxed = fit_peak(Y - 0.7, {"**": None, "floor": lw.Bounds(0)})
    assert result.success
    assert result.at_bound["floor"]
    np.testing.assert_allclose(vector(result.values), vector(boxed.values), atol=1e-6)
    np.testing.assert_allclose(vector(result.errors), vector(boxed.errors), rtol=1e-4)


@pytest.mark.parametrize("shape", [jnp.square, jnp.sqrt])
def test_a_start_on_a_bound_where_the_slope_degenerates_still_moves(shape):
    result = lw.fit(lambda p, y: shape(p) - y, 0.0, {"": lw.Bounds(0)}, args=([1.9, 2.1],))
    assert shape(result.model) == pytest.approx(2)


def test_a_minimum_where_the_jacobian_vanishes_is_success():
    result = lw.fit(lambda p: p[0] ** 2 + p[1] * X + 1 - X, np.array([1.0, 0.0]))
    assert result.success
    np.testing.assert_allclose(result.model, [0, 1], atol=1e-5)


def test_undetermined_entries_are_named_and_the_rest_are_right():
    def residuals(m):
        return curve((m["a"] * m["b"], *m["rest"])) - Y

    start = {"a": 1.0, "b": 2.0, "ignored": 7.0, "rest": np.array([0.3, 1.2, 0.4])}
    with pytest.warns(lw.LeafwiseWarning, match="'a', 'b', 'ignored' undetermined") as caught:
        result = lw.fit(residuals, start)
    assert [warning.filename for warning in caught] == [__file__]
    values, errors, _ = scipy_peak(Y)
    assert (result.success, result.dof) == (True, 60)
    assert result.model["ignored"] == 7
    assert [result.errors[name] for name in ("a", "b", "ignored")] == [np.inf] * 3
    np.testing.assert_allclose(result.errors["rest"], errors[1:], rtol=1e-6)
    np.testing.assert_allclose(result.propagate(lambda m: m["a"] * m["b"]), (values[0], errors[0]))
    assert result.propagate(lambda m: m["a"] / m["b"])[1] == np.inf


def test_chained_ties_propagate_like_the_direct_definition():
    tied = {"floor": lw.Tie("centre", 2, -0.5), "centre": lambda m: m.width**2 / 2}
    result = fit_peak(Y, lw.Parameterization(START, tied=tied))
    (_, w), (_, error), _ = scipy_fit(
        lambda p: curve((p[0], p[1] ** 2 / 2, p[1], p[1] ** 2 - 0.5)) - Y, [2.5, 1.2]
    )
    assert result.names == ("height", "width")
    assert result.model.floor == pytest.approx(w**2 - 0.5)
    np.testing.assert_allclose(
        vector(result.errors)[1:], np.array([w, 1, 2 * w]) * error, rtol=1e-6
    )


def test_fixed_entries_of_a_free_leaf_have_no_error():
    result = lw.fit(lambda p: curve(p) - Y, TRUTH, "[1:3]")
    assert result.values[""][[0, 3]].tolist() == [3.0, 0.5]
    assert (result.errors[""] > 0).tolist() == [False, True, True, False]


def test_whole_leaf_bijectors_give_the_errors_of_a_direct_fit():
    rng = np.random.default_rng(0)
    basis = rng.normal(size=(40, 3))
    y = basis @ [0.2, 0.3, 0.5] + rng.normal(0, 0.05, 40)
    start = np.array([0.1, 0.4, 0.5])
    result = lw.fit(lambda w: basis @ w - y, start, {"": lw.Simplex()})
    direct = lw.fit(lambda w: basis @ jnp.append(w, 1 - w.sum()) - y, start[:2])
    assert (result.dof, len(result.names)) == (38, 3)
    expected = direct.propagate(lambda w: jnp.append(w, 1 - w.sum()))
    np.testing.assert_allclose((result.values[""], result.errors[""]), expected, rtol=1e-6)
    ordered, plain = (lw.fit(lambda w: basis @ w - y, start, {"": c}) for c in (lw.Ordered(), None))
    np.testing.assert_allclose(ordered.covariance, plain.covariance, rtol=1e-6)


def test_residuals_may_be_a_tree_and_complex():
    z = np.array([1 + 2j, 3 + 1j, 2 + 3j])
    result = lw.fit(lambda m: {"z": m[0] + 1j * m[1] - z, "more": [m[0] - 6]}, [0.0, 0.0])
    np.testing.assert_allclose(result.model, [3, 2])
    assert result.dof == 7 - 2


def test_an_ill_conditioned_polynomial_keeps_its_digits():
    x = np.linspace(-9, -3, 80)
    y = np.sin(x) + np.random.default_rng(0).normal(0, 0.003, 80)
    expected = np.polynomial.Polynomial.fit(x, y, 10).convert().coef
    result = lw.fit(lambda c: np.vander(x, 11, increasing=True) @ c - y, np.zeros(11))
    assert result.success
    np.testing.assert_allclose(result.values[""], expected, rtol=1e-4)


def test_a_start_that_blows_up_is_not_mistaken_for_converged():
    x = np.linspace(0, 10, 30)
    result = lw.fit(
        lambda p: p[0] * jnp.exp(p[1] * x) + p[2] - 2 * np.exp(0.3 * x), np.array([1, 5.0, 0])
    )
    np.testing.assert_allclose(result.model, [2, 0.3, 0], atol=1e-7)


@pytest.mark.parametrize("flux", [1.0, 1e-22, 1e20])
def test_float32_stops_promptly_at_any_scale(flux):
    values, errors, _ = scipy_peak(Y)
    scale = np.array([flux, 1, 1, flux])
    with jax.enable_x64(False):
        start, y = Peak(2.5 * flux, 0.3, 1.2, 0.4 * flux), (Y * flux).astype("f4")
        result = lw.fit(peak_residuals, start, args=(X.astype("f4"), y), tolerance=1e-14)
    assert result.success
    assert result.steps < 30
    assert result.model.height.dtype == np.float32
    np.testing.assert_allclose(vector(result.values) / scale, values, rtol=1e-4)
    np.testing.assert_allclose(vector(result.errors) / scale, errors, rtol=1e-3)


def test_float32_and_float64_leaves_fit_together():
    result = fit_peak(Y, start=lw.replace(START, {"width": np.float32(1.2)}))
    assert result.success
    assert (result.model.width.dtype, result.model.height.dtype) == (np.float32, np.float64)
    np.testing.assert_allclose(vector(result.values), scipy_peak(Y)[0], rtol=1e-4)


def test_a_step_into_nan_is_shortened():
    result = lw.fit(lambda p: jnp.log(p - 9) - np.array([-5.1, -4.9]), 20.0)
    assert result.model == pytest.approx(9 + np.exp(-5), rel=1e-12)


@pytest.mark.parametrize("loss", ["soft_l1", "huber", "cauchy", "arctan"])
def test_robust_losses_agree_with_scipy(loss):
    y = Y.copy()
    y[[5, 30, 50]] += [3, -2, 4]
    values, _, found = scipy_peak(y, loss=loss, f_scale=0.3)
    result = fit_peak(y, loss=loss, loss_scale=0.3)
    np.testing.assert_allclose(vector(result.values), values, rtol=1e-6)
    assert result.cost == pytest.approx(2 * found.cost)


def test_no_degrees_of_freedom_give_nan_errors_and_a_warning():
    with pytest.warns(lw.LeafwiseWarning, match="no degrees of freedom"):
        assert np.isnan(lw.fit(lambda p: 2 * p - 1, 0.0).errors[""])
    assert lw.fit(lambda p: 2 * p - 1, 0.0, scale_errors=False).errors[""] == 0.5


def test_the_step_limit_returns_the_best_point_with_advice():
    with pytest.warns(lw.LeafwiseWarning, match="raise max_steps"):
        result = fit_peak(Y, max_steps=1)
    assert (result.success, result.status, result.steps) == (False, lw.Status.MAX_STEPS, 1)
    assert result.cost == pytest.approx(np.sum(peak_residuals(result.model, X, Y) ** 2))
    assert result.cost < np.sum(peak_residuals(START, X, Y) ** 2)


def test_a_wrong_derivative_is_not_success():
    backwards = jax.custom_jvp(lambda p: p)
    backwards.defjvp(lambda p, dp: (p[0], -dp[0]))
    with pytest.warns(lw.LeafwiseWarning, match="STALLED"):
        assert not lw.fit(lambda p: backwards(p) - Y, 5.0).success


def test_a_parameter_that_runs_off_is_named():
    x = np.linspace(0, 1, 20)
    with pytest.warns(lw.LeafwiseWarning, match="'tau' has run off"):
        result = lw.fit(lambda m: jnp.exp(-x / m["tau"]) - 1.1, {"tau": 1.0}, {"tau": lw.Exp()})
    assert result.status == lw.Status.STALLED


@pytest.mark.parametrize("start", [[4.2, 7e4, -368.0], [1.2862, 2.5476e5, 2.0019e4]])
def test_a_model_that_has_collapsed_is_never_a_silent_success(start):
    x = np.linspace(50, 125, 16)
    y = 0.0056 * np.exp(6181 / (x + 345)) + np.sin(x)
    with pytest.warns(lw.LeafwiseWarning, match=r"The fit failed \((STALLED|MAX_STEPS)\)"):
        result = lw.fit(
            lambda b: b[0] * jnp.exp(b[1] / (x + b[2])) - y, np.array(start), max_steps=200
        )
    assert not result.success
    assert result.cost > 10 * np.sum(np.sin(x) ** 2)


def test_errors_can_be_skipped():
    tied = lw.Parameterization(
        START, {"**": None, "floor": lw.Bounds(upper=0.45)}, tied={"centre": "floor"}
    )
    result = fit_peak(Y, tied, errors=False)
    assert (result.errors, result.covariance, result.correlation) == (None, None, None)
    assert vector(result.at_bound).tolist() == [False, True, False, True]
    assert "height" in str(result)
    with pytest.raises(ValueError, match="errors=False"):
        result.propagate(lambda m: m.height)


def test_a_pickled_result_keeps_its_numbers():
    result = fit_peak(Y)
    copy = pickle.loads(pickle.dumps(result))
    assert str(copy) == str(result)
    assert copy.propagate(lambda m: m.width) == result.propagate(lambda m: m.width)
    with pytest.raises(ValueError, match="pickled"):
        copy.profile("width")
