"""A function that cannot be traced gets all that a traced one does, by differences."""

import math
import threading

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import integrate, stats

import leafwise as lw
from leafwise import shapes

X = np.linspace(0, 4, 25)
Y = np.random.default_rng(0).normal(30 * np.exp(-0.8 * X) * [[1], [1.5], [2]] + 10, 0.5)
GAPS = np.where(np.arange(25) % 7 == 3, np.nan, Y)


def exact(x, size, rate, level):
    return size * jnp.exp(-rate * x) + level


def opaque(x, size, rate, level):
    return np.array([size * math.exp(-rate * each) + level for each in x])


def fitted(f, y, **options):
    return lw.fit_curve(shapes.Function(f, size=20, rate=1, level=5), X, y, **options)


CASES = {
    "single": (Y[0], {}),
    "no errors": (Y[0], {"errors": False}),
    "bound": (Y[0], {"constraints": {"level": lw.Bounds(0, 9)}}),
    "bijector": (Y[0], {"constraints": {"rate": lw.Exp()}}),
    "tie": (Y[0], {"tied": {"level": lw.Tie("size", 0.33)}}),
    "prior": (Y[0], {"priors": {"rate": lw.Normal(0.7, 0.02)}}),
    "robust": (Y[0], {"loss": "huber"}),
    "starts": (Y[0], {"starts": 3}),
    "poisson": (Y[0].round(), {"noise": "poisson"}),
    "proportional": (Y[0], {"noise": "proportional"}),
    "x_sigma": (Y[0], {"sigma": 0.5, "x_sigma": 0.02}),
    "batch with gaps": (GAPS, {}),
    "shared": (GAPS, {"shared": ["rate", "level"]}),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_differences_give_what_exact_derivatives_give(case):
    y, options = CASES[case]
    expected, found = fitted(exact, y, **options), fitted(opaque, y, **options)
    assert found.evaluator.startswith("differences")
    assert np.all(found.success)
    for name, value in expected.values.items():
        np.testing.assert_allclose(found.values[name], value, rtol=1e-4)
        if expected.errors:
            np.testing.assert_allclose(found.errors[name], expected.errors[name], rtol=2e-3)
    np.testing.assert_allclose(found.predict(X[:3])[0], expected.predict(X[:3])[0], rtol=1e-4)
    if case in ("single", "poisson", "shared"):
        np.testing.assert_allclose(found.profile("rate"), expected.profile("rate"), rtol=1e-4)
        assert "math.exp" in str(found)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [None, optax.adam(0.05)])
def test_a_likelihood_from_scipy_has_the_errors_of_the_closed_form(optimizer):
    def cost(m):
        return -stats.norm.logpdf(Y[0], m["mean"], m["width"]).sum()

    free = {"mean": None, "width": lw.Exp()}
    result = lw.minimize(cost, {"mean": 15.0, "width": 5.0}, free, optimizer=optimizer)
    assert result.values["mean"] == pytest.approx(Y[0].mean(), rel=1e-4)
    assert result.errors["width"] == pytest.approx(Y[0].std() / 50**0.5, rel=1e-3)


def test_gaps_in_data_that_the_function_holds_are_missing_data():
    y = GAPS[0]
    found, expected = (
        lw.fit(lambda rate, f=f: f(X, 30, rate, 10) - y, 1.0, nan_policy="omit")
        for f in (opaque, exact)
    )
    assert found.dof == expected.dof
    np.testing.assert_allclose(found.model, expected.model, rtol=1e-5)


def test_noise_may_be_written_with_scipy():
    found = fitted(exact, Y[0].round(), noise=stats.poisson.logpmf)
    expected = fitted(exact, Y[0].round(), noise="poisson")
    np.testing.assert_allclose(found.covariance, expected.covariance, rtol=1e-3)


@pytest.mark.parametrize("y", [Y[0], Y])
def test_no_call_is_outside_a_bound_or_in_another_thread(y):
    def guarded(x, size, rate, level):
        values = opaque(x, size, rate, level)
        assert 0.9 <= rate <= 1
        assert level <= 0.25 * 20 + 4
        assert threading.current_thread() is threading.main_thread()
        return values

    bounds = {"rate": lw.Bounds(0.9, 1), "level": lw.Bounds(upper=9)}
    result = fitted(guarded, y, constraints=bounds)
    assert np.all(result.at_bound["rate"])
    result.profile("size")
    result.predict(X)
    str(result)


def test_a_loose_integrator_gives_the_errors_of_the_closed_form():
    def integrated(x, size, rate, level):
        found = integrate.solve_ivp(lambda _, y: -rate * y, (0, 4), [size], t_eval=x, rtol=1e-5)
        return found.y[0] + level

    found, expected = fitted(integrated, Y[0]), fitted(exact, Y[0])
    np.testing.assert_allclose(found.covariance, expected.covariance, rtol=5e-3)


def rounded(digits):
    return lambda x, size, rate, level: opaque(x, size, rate, level).round(digits)


def test_steps_grow_until_they_clear_the_noise():
    found, expected = fitted(rounded(5), Y[0]), fitted(exact, Y[0])
    assert found.success
    np.testing.assert_allclose(found.covariance, expected.covariance, rtol=0.01)


@pytest.mark.slow
def test_errors_that_the_noise_spoils_are_flagged_by_name():
    with pytest.warns(lw.LeafwiseWarning, match="nois[ey].*'rate'"):
        fitted(rounded(1), Y[0])


def test_entries_that_cannot_be_told_apart_are_undetermined():
    with pytest.warns(lw.LeafwiseWarning, match="'a', 'b' undetermined"):
        lw.fit_curve(lambda x, a, b, c: opaque(x, a * b**2, c, 10), X, Y[0])


def test_an_exception_arrives_as_it_was_raised():
    def fails_late(x, size, rate, level):
        values = opaque(x, size, rate, level)
        if size > 25:
            raise KeyError("mine")
        return values

    with pytest.raises(KeyError, match="mine") as caught:
        fitted(fails_late, Y[0])
    assert caught.traceback[-1].name == "fails_late"
    assert "size = " in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("residuals", "words"),
    [
        (lambda a: None, "ends with a return"),
        (lambda a: (X - float(a))[a < X], "length must not depend"),
        (lambda a: np.emath.sqrt(2 - float(a)) * X + 1, "complex"),
        (lambda a: np.log(X - float(a)), "nan at the start"),
    ],
)
def test_a_bad_return_is_explained(residuals, words):
    with pytest.raises(lw.LeafwiseError, match=words):
        lw.fit(residuals, 1.0)


def test_a_result_refuses_what_its_function_can_no_longer_give():
    y = Y[0].copy()
    result = lw.fit(lambda rate: opaque(X, 30, rate, 10) - y, 1.0)
    with pytest.raises(lw.LeafwiseError, match=r"exact derivatives.*math\.exp"):
        result.sample()
    y += 1
    with pytest.raises(lw.LeafwiseError, match="has changed"):
        result.profile("")


@pytest.mark.parametrize("origin", [1800, 2000, 59_000])
def test_a_parabola_far_from_zero_reaches_its_minimum(origin):
    def parabola(x, a, b, c):
        return np.polyval(np.array([a, b, c], float), x)

    popt, pcov = lw.curve_fit(parabola, 2.5 * X + origin, Y[0])
    expected, covariance = np.polyfit(2.5 * X, Y[0], 2, cov=True)
    np.testing.assert_allclose([popt[0], pcov[0, 0]], [expected[0], covariance[0, 0]], rtol=1e-3)


def test_a_likelihood_far_from_zero_has_the_right_error():
    result = lw.minimize(
        lambda m: np.sum((float(m[0]) * (X + 2e4) + m[1] - Y[0]) ** 2) / 2, [0.0] * 2
    )
    assert result.errors["[0]"] == pytest.approx(1 / (5 * X.std()), rel=0.01)


def by_math(t, amount=5.0, rate=0.5):
    return np.array([amount * math.exp(-rate * each) for each in t])


def by_numpy(t, amount=5.0, rate=0.5):
    return amount * np.exp(-rate * t)


TIMES = np.linspace(0.2, 6, 12)
DECAYS = np.random.default_rng(0).normal(by_numpy(TIMES, 6, 0.4), 0.1, (3, 12))


def assert_as_by_numpy(function, *args, **options):
    found, expected = (lw.fit_curve(f, *args, **options) for f in (function, by_numpy))
    np.testing.assert_array_equal(found.status, expected.status)
    np.testing.assert_allclose(found.values["rate"], expected.values["rate"], rtol=1e-4)


@pytest.mark.slow
def test_a_batch_may_have_errors_in_x():
    assert_as_by_numpy(by_math, TIMES, DECAYS, sigma=0.1, x_sigma=0.1)


def test_an_empty_row_is_skipped_beside_one_with_a_gap():
    y = DECAYS.copy()
    y[0, 3], y[2] = np.nan, np.nan
    assert_as_by_numpy(by_math, TIMES, y)


def test_a_function_that_refuses_repeated_times_fits_groups_of_unequal_size():
    def integrated(t, amount=5.0, rate=0.5):
        solved = integrate.solve_ivp(lambda t, y: -rate * y, (0, 6), [amount], t_eval=t, rtol=1e-9)
        return solved.y[0]

    x, y = np.r_[TIMES, TIMES[:7]], np.r_[DECAYS[0], DECAYS[1, :7]]
    assert_as_by_numpy(integrated, x, y, by=np.repeat([0, 1], [12, 7]))


@pytest.mark.parametrize("exp", [np.exp, jnp.exp, np.vectorize(math.exp)])
def test_a_variable_that_has_changed_since_the_fit_is_warned_of(exp):
    def scaled(t, rate=0.5):
        return dose * exp(-rate * t)

    dose = 6.0
    result = lw.fit_curve(scaled, TIMES, DECAYS[0])
    assert result.predict(0.0)[0] == pytest.approx(6)
    dose = 12.0
    for ask in (lambda: result.predict(0.0), lambda: result.residuals):
        with pytest.warns(lw.LeafwiseWarning, match="other values than it did") as caught:
            ask()
        assert caught[0].filename == __file__


def test_starts_for_another_number_of_rows_are_named():
    curve = shapes.Function(by_numpy, amount=np.ones(2), rate=0.5)
    with pytest.raises(lw.LeafwiseError, match=r"'amount' has the shape \(2,\), but the batch"):
        lw.fit_curve(curve, TIMES, DECAYS)
