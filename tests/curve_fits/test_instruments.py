import os
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import interpolate, special, stats

import leafwise as lw
from leafwise import shapes
from leafwise.shapes import Convolved, Exponential, Gaussian, Lorentzian, Polynomial, Product

X = np.linspace(0, 20, 120)
UNEVEN = np.random.default_rng(0).normal(0, 3, 60)
LAGS = np.linspace(-7, 7, 57)
RESPONSES = {
    "peak": Gaussian(3.0, 0.0, 1.0),
    "table": shapes.Tabulated(LAGS, 5 * stats.norm.pdf(LAGS), 2.0, 0.0),
    "uneven": shapes.Tabulated(t := np.sinh(LAGS / 2.6), stats.norm.pdf(t), 1.0, 0.0),
    "function": lambda lag: np.exp(-(lag**2) / 2),
}


def table(**fields):
    return shapes.Tabulated(0.3 * LAGS, stats.norm.pdf(LAGS), **fields)


def assert_near(found, expected, share=1e-3):
    np.testing.assert_allclose(found, expected, rtol=0, atol=share * np.abs(expected).max())


def decay_through_normal(x, decay):
    return decay * stats.exponnorm.pdf(x, decay)


@pytest.mark.parametrize("response", RESPONSES.values(), ids=RESPONSES)
def test_a_convolution_is_right_for_any_ratio_of_widths(response):
    for gamma in (1e-3, 0.1, 1, 1e3):
        x = UNEVEN * (1 + gamma)
        found = Convolved(Lorentzian(1.0, 0.0, gamma), response)(x)
        assert_near(found, special.voigt_profile(x, 1, gamma))
    for decay in (1e-3, 0.02, 0.5, 30):
        own = shapes.Function(lambda t, decay: np.exp(-t / decay), decay=decay)
        pulses = sum(decay_through_normal(UNEVEN + 40 * k, decay) for k in range(-1, 20))
        for curve in (Exponential(1.0, decay), own):
            found = Convolved(curve, response, causal=True)(UNEVEN)
            assert_near(found, decay_through_normal(UNEVEN, decay))
            assert_near(Convolved(curve, response, causal=True, period=40)(UNEVEN), pulses)


def test_a_response_may_be_longer_than_the_period():
    pulses = sum(decay_through_normal(UNEVEN + 4 * k, 2.0) for k in range(-5, 20))
    assert_near(Convolved(Exponential(1.0, 2.0), RESPONSES["table"], True, 4)(UNEVEN), pulses)


def test_a_convolution_means_the_same_on_any_grid():
    curve = Convolved([Lorentzian(1.0, 0.0, 0.2), shapes.Step(1.0, 2.0, 0.1)], RESPONSES["table"])
    assert curve(UNEVEN[7]) == pytest.approx(curve(UNEVEN)[7], rel=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("decay", [1e-3, 0.02, 2.0])
def test_a_decay_through_a_table_has_its_slope_in_float32(decay):
    def curve(decay):
        return Convolved(Exponential(1.0, decay), RESPONSES["table"], True)(UNEVEN.astype("f4"))

    with jax.enable_x64(False):
        found = jax.jvp(curve, (np.float32(decay),), (np.float32(1),))
    above, below = (decay_through_normal(UNEVEN, decay * ratio) for ratio in (1.001, 0.999))
    assert_near(found[0], decay_through_normal(UNEVEN, decay))
    assert_near(found[1], (above - below) / (0.002 * decay))


def test_the_shapes_agree_with_scipy_and_closed_forms():
    assert_near(shapes.Step(2.0, 9.0, 1.5)(X), 2 * stats.norm.cdf(X, 9, 1.5), 1e-14)
    assert_near(shapes.Hill(2.0, 3.0, 1.5)(X), 2 * stats.fisk.cdf(X, 1.5, scale=3), 1e-14)
    assert_near(shapes.Hill(2.0, 3.0, -1.5)(X), 2 * stats.fisk.sf(X, 1.5, scale=3), 1e-14)
    knots, heights = [1, 4, 5.5, 12, 18], UNEVEN[:7]
    spline = interpolate.BSpline([1, 1, 1, *knots, 18, 18, 18], heights, 3)
    assert_near(shapes.Spline(knots, heights)(X), spline(X), 1e-13)
    moved = interpolate.CubicSpline(knots, UNEVEN[:5], extrapolate=False)(X - 0.5)
    assert_near(shapes.Tabulated(knots, UNEVEN[:5], 2.0, 0.5)(X), 2 * np.nan_to_num(moved), 1e-13)
    assert shapes.Tabulated(knots, [0, 0, 9, 0.01, 0], 1.0, 0.0)(X).min() >= -1e-15
    turn = np.array([[np.cos(0.4), -np.sin(0.4)], [np.sin(0.4), np.cos(0.4)]])
    normal = stats.multivariate_normal([1, -1], turn @ np.diag([9, 4]) @ turn.T)
    plane = UNEVEN.reshape(2, -1)
    assert_near(
        shapes.Gaussian2D(2, 1, -1, 3, 2, 0.4)(tuple(plane)), 2 * normal.pdf(plane.T), 1e-14
    )


def test_the_doniach_line_has_its_height_and_width():
    x, line = np.linspace(-9, 9, 180_001), shapes.Doniach(2.0, 1.0, 0.5, 0.3)
    y = 2 * np.real(np.exp(0.15j * np.pi) * (0.5 - 1j * (x - 1)) ** -0.7)
    assert_near(line(x), y, 1e-13)
    assert (line.height, line.fwhm) == pytest.approx((y.max(), np.ptp(x[y > y.max() / 2])), 2e-4)


CASES = {
    "hill": (shapes.Hill(3.0, 2.0, -2.0), shapes.Hill(), []),
    "step": (shapes.Step(-3.0, 12.0, 1.5), shapes.Step(), []),
    "doniach": (shapes.Doniach(3.0, 12.0, 0.5, 0.2), shapes.Doniach(), []),
    "spline": (shapes.Spline([0, 9, 20], [1, 2, 0, 3, 1]), shapes.Spline([0, 9, 20]), []),
    "table": (table(amplitude=9.0, shift=7.0), table(), []),
    "ringing": (
        Product(Exponential(3.0, 6.0), shapes.Sine(1.0, 0.7, 1.0)),
        Product(Exponential(), shapes.Sine()),
        ["factors[1].amplitude"],
    ),
    "edge": (
        Product(shapes.Step(1.0, 9.0, 0.5), Polynomial(1, [2, 0.1])),
        Product(shapes.Step(), Polynomial(1)),
        ["factors[0].amplitude"],
    ),
    "voigt": (
        Convolved(Lorentzian(8.0, 9.0, 0.4), Gaussian(1.0, 0.0, 0.6)),
        Convolved(Lorentzian(), Gaussian()),
        ["response.area", "response.center"],
    ),
    "decays": (
        Convolved([Exponential(9.0, 0.5), Exponential(3.0, 4.0)], Gaussian(1, 3, 0.2), True, 20),
        Convolved([Exponential(), Exponential()], Gaussian(), causal=True, period=20),
        ["response.area"],
    ),
    "measured": (
        Convolved(Exponential(3.0, 2.0), table(amplitude=1.0, shift=3.0), causal=True),
        Convolved(Exponential(), table(), causal=True),
        ["response.amplitude"],
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(("true", "curve", "held"), CASES.values(), ids=CASES)
def test_each_is_guessed_fitted_and_saved(true, curve, held, tmp_path):
    y = np.random.default_rng(0).normal(true(X), 0.02)
    result = lw.fit_curve(curve, X, y, sigma=0.02)
    assert list(result.fixed) == held
    for name, value in result.values.items():
        assert np.all(abs(value - lw.get(true, name)) < 4 * result.errors[name]), name
    lw.save(tmp_path / "fit", result)
    np.testing.assert_array_equal(lw.load(tmp_path / "fit").model(X), result.model(X))


@pytest.mark.slow
def test_two_turned_spots_in_an_image_are_guessed():
    x = tuple(np.meshgrid(np.arange(30.0), np.arange(24.0)))
    true = [shapes.Gaussian2D(90, 8, 15, 2, 1.2, 0.4), shapes.Gaussian2D(-60, 21, 7, 1.5, 2.5, 0.2)]
    image = np.random.default_rng(0).normal(true[0](x) + true[1](x) + 1, 0.05)
    curve = [shapes.Gaussian2D(), shapes.Gaussian2D(), Polynomial(0)]
    result = lw.fit_curve(curve, x, image, axis=(0, 1), sigma=0.05)
    assert result.p_value > 0.01
    assert "[0].height" in str(result)


@pytest.mark.slow
def test_a_line_of_known_place_frees_the_shift_of_the_response():
    y = special.voigt_profile(X - 9.2, 0.3, 0.5)
    curve = Convolved(Lorentzian(center=9), table())
    result = lw.fit_curve(curve, X, y, sigma=0.01, fixed="curve.center")
    assert result.values["response.shift"] == pytest.approx(0.2, abs=1e-4)


def test_a_function_that_cannot_be_traced_is_convolved():
    def decay(t, amplitude=1.0, lifetime=1.0):
        return amplitude * np.exp(-np.array(t.tolist()) / lifetime)

    y = decay_through_normal(X - 4, 2.0)
    result = lw.fit_curve(Convolved(decay, Gaussian(), causal=True), X, y, sigma=0.01)
    assert result.values["curve.lifetime"] == pytest.approx(2, rel=1e-5)


def test_a_factor_may_be_a_function_with_nothing_free():
    curve = Product(Gaussian(), lambda x, slope=0.1: 1 + slope * x)
    y = 3 * stats.norm.pdf(X, 9) * (1 + 0.1 * X)
    result = lw.fit_curve(curve, X, y, sigma=0.1, fixed="factors[1].slope")
    assert result.values["factors[0].area"] == pytest.approx(3, rel=1e-5)


def test_a_convolution_that_misses_its_accuracy_says_so():
    def needle(x, area=1.0):
        return area * np.exp(-0.5 * ((x - 9) / 0.02) ** 2)

    curve = Convolved(needle, Gaussian(sigma=1.0))
    with pytest.warns(lw.LeafwiseWarning, match="convolution in the curve is off by"):
        lw.fit_curve(curve, X, stats.norm.pdf(X, 9), fixed="response.sigma")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Convolved(Exponential(), Gaussian(), period=2), "causal=True"),
        (lambda: Convolved(Exponential(), Gaussian(), True, -1), "above 0"),
        (lambda: Convolved(Gaussian(), Polynomial(0)), "finite area"),
        (lambda: Convolved(Gaussian(), table())(X), "has no 'area'"),
        (lambda: Product(Gaussian, Gaussian()), "is a class"),
        (lambda: Product([Gaussian(), Gaussian()]), "two or more"),
        (lambda: shapes.Tabulated([0, 1, 1], [1, 2, 3]), "more than once"),
        (lambda: shapes.Tabulated([0, 1], [1, np.nan]), "missing value"),
        (lambda: shapes.Spline([0, 1], [1, 2]), "has 4 coefficients"),
        (lambda: lw.fit_curve(shapes.Gaussian2D(), X, X), "two variables"),
        (lambda: lw.fit_curve(shapes.Hill(), X - 1, X), "from 0 up"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(lw.LeafwiseError, match=message):
        call()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::leafwise.LeafwiseWarning")
def test_a_real_lifetime_image_gives_its_two_lifetimes():
    if not (path := Path(os.environ.get("LEAFWISE_DATA", "")) / "flim.npz").exists():
        pytest.skip("LEAFWISE_DATA has no flim.npz")
    data = np.load(path)
    time, counts = data["time"][10:236], data["counts"][..., 10:236]
    response = shapes.Tabulated(data["response_time"], data["response"])
    decays = Convolved([Exponential(), Exponential()], response, True, 256 * data["time"][1])
    result = lw.fit_curve(
        [decays, Polynomial(0)],
        time,
        counts[counts.sum(axis=-1) > 60],
        noise="poisson",
        shared=["**.decay", "**.shift"],
        constraints={"**.amplitude": lw.Bounds(0)},
    )
    lifetimes = [float(term.decay) for term in result.model[0].curve]
    assert lifetimes == pytest.approx([0.345, 2.66], rel=0.02)


@pytest.mark.parametrize(
    ("curve", "response", "path"),
    [
        (Lorentzian(), lambda u: np.exp(-(u**2)) / np.exp(-(u**2)).sum(), "response"),
        (Lorentzian(), lambda u: np.exp(-(u**2)) / np.trapezoid(np.exp(-(u**2)), u), "response"),
        (lambda x, a=1.0: a * np.exp(-((x - x.mean()) ** 2)), Gaussian(sigma=0.5), "curve"),
    ],
)
def test_a_part_that_uses_its_x_as_a_whole_is_refused(curve, response, path):
    with pytest.raises(ValueError, match=f"value of '{path}' at one x depends on the others"):
        lw.fit_curve(Convolved(curve, response), X, stats.norm.pdf(X, 10))


@pytest.mark.slow
def test_a_tied_spacing_leaves_the_response_held_in_place():
    y = 5 * special.voigt_profile(X - 9, 0.5, 0.2) + 2 * special.voigt_profile(X - 11, 0.5, 0.2)
    doublet = Convolved({"a": Lorentzian(), "b": Lorentzian()}, Gaussian(sigma=0.5))
    tied = {"curve.b.center": lw.Tie("curve.a.center", 1, 2)}
    noisy = np.random.default_rng(0).normal(y, 0.01)
    result = lw.fit_curve(doublet, X, noisy, sigma=0.01, fixed="response.sigma", tied=tied)
    assert result.fixed["response.center"] == 0
    assert result.values["curve.a.center"] == pytest.approx(9, abs=0.01)


def test_a_curve_with_no_value_below_zero_asks_for_causal():
    seen = Convolved(shapes.Hill(), Gaussian(sigma=0.5))
    with pytest.raises(ValueError, match=r"(?s)'curve' is a Hill.*causal=True"):
        lw.fit_curve(seen, X, X**3 / (X**3 + 8), fixed="response.sigma")
