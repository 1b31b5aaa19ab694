from unittest import mock

import astropy.units as u
import guesses
import jax.numpy as jnp
import numpy as np
import pytest
from advice import refusal
from curve_fits.spectra import CURVE, SIGMA, X, Y, assert_agrees, fit_line, formula, with_scipy
from scipy.optimize import curve_fit

import leafwise as lw
from leafwise import shapes

TWO = formula(X, 12, 5, 0.8, 2) + formula(X, 4, 14, 0.8, 0) + (Y - formula(X, 12, 9, 1.2, 2))


def reached(name, count, seed):
    """Whether each guess leads to the minimum that the truth leads to."""
    best, found = guesses.chi_squares(*guesses.problems(name, count, seed))
    return found <= best + guesses.SAME


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("three Gaussians and dips", marks=pytest.mark.slow),
        pytest.param("two overlapping Gaussians", marks=pytest.mark.slow),
        "a sine on uneven Julian dates",
        "two decays",
        "a line of 1e-17 near 6,500",
    ],
)
def test_a_fit_needs_no_start_whatever_the_order_of_x(name):
    assert reached(name, count=3, seed=1).all()


@pytest.mark.slow
def test_97_in_100_guesses_reach_the_best_minimum():
    each = np.hstack([reached(name, count=25, seed=2) for name in guesses.KINDS])
    assert each.size == 500
    assert each.mean() >= 0.97


@pytest.mark.parametrize(("hint", "center"), [(None, 5), (13, 14), (6, 5)])
def test_a_given_center_picks_the_peak_near_it(hint, center):
    result = fit_line(y=TWO, curve=CURVE | {"line": shapes.Gaussian(center=hint)})
    assert result.model["line"].center == pytest.approx(center, abs=0.2)


def test_a_hint_holds_beside_a_stronger_line_that_the_curve_leaves_out():
    rng = np.random.default_rng(0)
    centers, areas = rng.uniform(8, 12, (200, 1)), rng.uniform(2, 10, (200, 1))
    others = centers + rng.choice([-1, 1], (200, 1)) * rng.uniform(3, 6, (200, 1))
    y = rng.normal(formula(X, 2, centers, 0.4, 2) + formula(X, areas, others, 0.4, 0), SIGMA)
    line = shapes.Gaussian(center=rng.normal(centers[:, 0], 0.2))
    found = fit_line(y=y, curve=CURVE | {"line": line}).model["line"].center
    assert np.mean(abs(found - centers[:, 0]) < 0.4) >= 0.95


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "least"),
    [
        ("a Gaussian on a decay", 0.97),
        ("four Lorentzians and dips", 0.97),
        ("two overlapping Gaussians", 0.85),
    ],
)
def test_rough_centers_lead_to_the_best_minimum(name, least):
    best, found = guesses.chi_squares(*guesses.problems(name, 100, seed=3), hinted=True)
    assert np.mean(found <= best + guesses.SAME) >= least


def test_the_sign_of_a_given_area_picks_a_dip_over_a_stronger_peak():
    y = TWO - 2 * formula(X, 4, 14, 0.8, 0)
    result = fit_line(y=y, curve=CURVE | {"line": shapes.Gaussian(area=-1)})
    assert result.model["line"].center == pytest.approx(14, abs=0.8)
    assert result.model["line"].area < 0


def test_limits_on_the_center_confine_the_search():
    limits = {"line.center": lw.Bounds(11, 18), "line.area": lw.Bounds(0)}
    result = fit_line(y=TWO, constraints=limits)
    assert result.model["line"].center == pytest.approx(14, abs=0.2)


def test_like_peaks_come_out_in_order_of_center():
    curve = [shapes.Gaussian(), shapes.Gaussian(), shapes.Polynomial(0)]
    first, second, _ = lw.fit_curve(curve, X, np.array([TWO, TWO[::-1]])).model
    np.testing.assert_allclose([first.center, second.center], [[5, 6], [14, 15]], atol=0.2)


def test_each_row_of_a_batch_gets_its_own_guess():
    rng = np.random.default_rng(0)
    centers, areas = rng.uniform(3, 17, 500), rng.choice([-8, 8], 500)
    y = rng.normal(formula(X, areas[:, None], centers[:, None], 0.6, 2), SIGMA)
    np.testing.assert_allclose(fit_line(y=y).model["line"].center, centers, atol=0.1)


@pytest.mark.slow
def test_outliers_do_not_capture_the_guess_of_a_robust_fit():
    y = Y + 200 * np.isin(np.arange(X.size), [5, 70])
    result = fit_line(y=y, sigma=SIGMA, loss="cauchy")
    assert result.model["line"].center == pytest.approx(9, abs=0.1)
    assert result.p_value is None


@lw.model
class Bell:
    area: float = None
    center: float = None
    sigma: float = None

    linear = "area"
    domain = {"sigma": lw.Exp()}
    units = {"sigma": (1, 0)}

    def __call__(self, x):
        z = (x - self.center) / self.sigma
        return self.area * jnp.exp(-z * z / 2) / (self.sigma * np.sqrt(2 * np.pi))

    def guess(self, x, y, weights):
        top = np.take_along_axis(x, y.argmax(axis=1)[:, None], 1)
        return {"center": top, "sigma": [0.1, 1.0, 10.0]}


def test_a_users_shape_supplies_a_guess_and_a_domain():
    assert_agrees(fit_line(curve=CURVE | {"line": Bell()}), *with_scipy())
    refusal(lambda: fit_line(curve=CURVE | {"line": Bell(sigma=-1.0)}), "'line.sigma' is -1")


def test_a_users_shape_supplies_its_units():
    result = fit_line(X * u.nm, curve=CURVE | {"line": Bell()})
    assert result.to_pandas()["unit"]["line.sigma"] == "nm"


def test_a_field_that_a_users_guess_leaves_out_is_named():
    @lw.model
    class Vague:
        slope: float = None

        def __call__(self, x):
            return self.slope * x

        def guess(self, x, y, weights):
            return {}

    refusal(lambda: fit_line(curve={"a": Vague()}), "'a.slope' is None, and Vague.guess")


def test_a_fixed_field_needs_a_value():
    refusal(lambda: fit_line(fixed="line.sigma"), "'line.sigma' is fixed, but has no value")


def test_a_decay_far_from_zero_is_refused_with_the_shift_to_make():
    y = np.exp(-X / 4)
    refusal(lambda: lw.fit_curve(shapes.Exponential(), X + 2_459_000, y), "x - x.min()")


@pytest.mark.parametrize(
    "tied",
    [{"b.area": lw.Tie("a.area", 1 / 3)}, {"b.center": lambda m: m["a"].center - 9}],
    ids=["areas", "centres"],
)
def test_ties_decide_which_like_shape_takes_which_peak(tied):
    curve = {"a": shapes.Gaussian(), "b": shapes.Gaussian(), "sky": shapes.Polynomial(0)}
    result = fit_line(
        y=TWO - formula(X, 8, 5, 0.8, 0) + formula(X, 8, 14, 0.8, 0), curve=curve, tied=tied
    )
    assert result.model["a"].center == pytest.approx(14, abs=0.2)
    assert result.model["b"].center == pytest.approx(5, abs=0.2)


@pytest.mark.slow
def test_each_row_has_the_order_that_its_ties_need():
    x = np.linspace(0, 20, 200)
    areas = np.array([[9, 3, 5, 7, 2], [3, 9, 5, 7, 2]])
    y = sum(formula(x, areas[:, [i]], 2 + 4 * i, 0.3, 0) for i in range(5))
    y = np.random.default_rng(0).normal(y, 0.05)
    tied = {"[1].area": lw.Tie("[0].area", 1 / 3)}
    result = lw.fit_curve([shapes.Gaussian()] * 5, x, y, sigma=0.05, tied=tied)
    np.testing.assert_allclose(result.model[0].center, [2, 6], atol=0.1)
    np.testing.assert_allclose(result.model[1].center, [6, 2], atol=0.1)


def test_a_tie_that_holds_in_any_order_keeps_the_order_of_centres():
    y = TWO - formula(X, 12, 5, 0.8, 0) + formula(X, 3, 5, 0.4, 0) + formula(X, 20, 14, 0.8, 0)
    curve = {"a": shapes.Gaussian(), "b": shapes.Gaussian(), "sky": shapes.Polynomial(0)}
    model = fit_line(y=y, curve=curve, tied={"b.sigma": "a.sigma"}).model
    assert model["a"].center < model["b"].center


T = np.linspace(0, 20, 200)


def waves(t, *pairs):
    clean = sum(amplitude * np.sin(2 * np.pi * frequency * t + 1) for amplitude, frequency in pairs)
    return np.random.default_rng(0).normal(clean, 0.2)


@pytest.mark.parametrize("hint", [1.8, 2.0, 2.1, 2.4])
def test_a_rough_frequency_finds_the_sine_near_it(hint):
    result = lw.fit_curve(shapes.Sine(frequency=hint), T, waves(T, (3, 2.1), (4, 0.7)))
    assert result.model.frequency == pytest.approx(2.1, abs=0.01)


def test_right_frequencies_keep_their_sines_beside_a_stronger_one():
    curve = [shapes.Sine(frequency=2.0), shapes.Sine(frequency=2.2)]
    model = lw.fit_curve(curve, T, waves(T, (0.5, 2.0), (4, 2.2))).model
    np.testing.assert_allclose([sine.frequency for sine in model], [2.0, 2.2], atol=0.01)


@pytest.mark.parametrize(
    ("t", "band", "truth"),
    [
        (T, (1.5, 3), 2.1),
        (T, (0.5, 100), 0.7),
        (T, (11, 14), 12.1),
        (np.sort(np.random.default_rng(1).uniform(0, 20, 200)), (30, 40), 36.3),
    ],
    ids=["weaker", "wide", "undersampled", "uneven"],
)
def test_bounds_on_a_frequency_confine_the_search(t, band, truth):
    y = waves(t, (3, truth), (4, 0.7))
    result = lw.fit_curve(shapes.Sine(), t, y, constraints={"frequency": lw.Bounds(*band)})
    assert result.model.frequency == pytest.approx(truth, abs=0.01)


def test_one_coefficient_is_not_held_at_a_guess():
    with pytest.raises(ValueError, match="'coefficients' is fixed, but has no value"):
        fit_line(curve=shapes.Polynomial(2), fixed="coefficients[0]")


@pytest.mark.parametrize("empty", [4, 60])
def test_a_shared_guess_follows_the_rows_with_signal(empty):
    rng, t = np.random.default_rng(0), np.linspace(0, 30, 80)
    sizes, phases = np.repeat([1, 0.05], [2, empty]), rng.uniform(-3, 3, 2 + empty)
    y = rng.normal(sizes[:, None] * np.sin(2 * np.pi * 0.17 * t + phases[:, None]), 0.3)
    model = lw.fit_curve(shapes.Sine(), t, y, shared="frequency").model
    assert model.frequency == pytest.approx(0.17, abs=0.003)


def test_rows_with_no_signal_are_guessed_at_the_shared_peak():
    areas = np.repeat([12.0, 0.0], [2, 9])
    y = np.random.default_rng(0).normal(formula(X, areas[:, None], 4, 0.8, 2), SIGMA)
    line = fit_line(y=y, shared=["line.center", "line.sigma"]).model["line"]
    assert (line.center, line.sigma) == pytest.approx((4, 0.8), abs=0.05)
    np.testing.assert_allclose(line.area, areas, atol=1)


def test_power_laws_over_a_narrow_window_start_at_their_minima():
    x = np.arange(438, 448, 0.25)
    y = np.random.default_rng(0).poisson(200 * (x / 440) ** -3.2, (40, x.size))
    result = lw.fit_curve(shapes.PowerLaw(), x, y)
    exponents = [curve_fit(lambda x, a, k: a * (x / 440) ** k, x, row, (200, 0))[0][1] for row in y]
    assert result.success.all()
    assert result.steps.max() < 10
    np.testing.assert_allclose(result.model.exponent, exponents, atol=1e-3)


def test_power_laws_of_counts_start_at_their_minima_too():
    x = np.arange(438, 448, 0.25)
    y = np.random.default_rng(0).poisson(200 * (x / 440) ** -3.2, (40, x.size))
    expected = guessed(shapes.PowerLaw(), x, y, noise="poisson")(x[:, None]).T
    # The likelihood's slopes by the log of the amplitude and by the exponent, in standard errors.
    for column in (np.ones_like(x), np.log(x) - np.log(x).mean()):
        slopes = (y - expected) @ column / np.sqrt(expected @ column**2)
        assert abs(slopes).max() < 1e-3


def guessed(curve, x, y, **options):
    """The start alone, for which nothing need be compiled."""
    unfitted = mock.patch("leafwise.curves._api.fit_once", side_effect=InterruptedError)
    with unfitted as solve, pytest.raises(InterruptedError):
        lw.fit_curve(curve, x, y, **options)
    return solve.call_args.args[1].model()


def test_each_of_many_lines_gets_a_shape_of_its_own():
    rng, x, centers = np.random.default_rng(0), np.linspace(0, 120, 600), 5.0 + 10 * np.arange(12)
    y = rng.normal(np.exp(-((x[:, None] - centers) ** 2) / 2) @ rng.uniform(2, 4, 12), 0.1)
    found = guessed([shapes.Gaussian()] * 12, x, y)
    np.testing.assert_allclose([line.center for line in found], centers, atol=0.4)


def test_a_faint_peak_is_found_on_a_huge_cubic_far_from_zero():
    x, sky = X + 5000, 1e7 + 1e3 * (X - 10) ** 2 + 50 * (X - 10) ** 3
    found = guessed([shapes.Gaussian(), shapes.Polynomial(3)], x, Y + sky)
    assert found[0].center == pytest.approx(5009, abs=0.5)
    np.testing.assert_allclose(found[1](x), sky + 2, atol=1.5)
