import jax
import jax.numpy as jnp
import numpy as np
import pytest
from advice import refusal
from scipy import integrate, optimize, special, stats

import leafwise as lw
from leafwise import shapes

X = np.linspace(0, 12, 49)
FWHM = np.sqrt(8 * np.log(2))
PEAKS = {
    "Gaussian": (shapes.Gaussian(3.0, 5.0, 0.7), lambda x: 3 * stats.norm.pdf(x, 5, 0.7)),
    "Lorentzian": (shapes.Lorentzian(3.0, 5.0, 0.7), lambda x: 3 * stats.cauchy.pdf(x, 5, 0.7)),
    "Voigt": (
        shapes.Voigt(3.0, 5.0, 0.7, 0.4),
        lambda x: 3 * special.voigt_profile(x - 5, 0.7, 0.4),
    ),
    "PseudoVoigt": (
        shapes.PseudoVoigt(3.0, 5.0, 1.4, 0.25),
        lambda x: 2.25 * stats.norm.pdf(x, 5, 1.4 / FWHM) + 0.75 * stats.cauchy.pdf(x, 5, 0.7),
    ),
    "ExpGaussian": (
        shapes.ExpGaussian(3.0, 5.0, 0.7, 0.8),
        lambda x: 3 * stats.exponnorm.pdf(x, 1 / (0.7 * 0.8), 5, 0.7),
    ),
}
SHAPES = PEAKS | {
    "Exponential": (shapes.Exponential(3.0, 4.0), lambda x: 12 * stats.expon.pdf(x, scale=4)),
    "PowerLaw": (shapes.PowerLaw(3.0, 1.5), lambda x: 3 * x**1.5),
    "Logistic": (shapes.Logistic(3.0, 5.0, 0.7), lambda x: 3 * special.expit((x - 5) / 0.7)),
    "Sine": (shapes.Sine(3.0, 0.3, 0.5), lambda x: 3 * np.sin(0.6 * np.pi * x + 0.5)),
    "Polynomial": (shapes.Polynomial(2, [3.0, 1.0, 0.5]), np.polynomial.Polynomial([3, 1, 0.5])),
}

evaluate = jax.jit(lambda shape, x: shape(x))
forward = jax.jit(jax.jacfwd(lambda shape, x: shape(x)))
backward = jax.jit(jax.grad(lambda shape, x: shape(x).sum(), argnums=(0, 1)))
BOTH = pytest.mark.parametrize("call", [lambda s, x: s(x), evaluate], ids=["numpy", "jax"])


@BOTH
@pytest.mark.parametrize("name", SHAPES)
def test_values_agree_with_scipy(name, call):
    shape, expected = SHAPES[name]
    np.testing.assert_allclose(call(shape, X), expected(X), rtol=1e-12)


@pytest.mark.parametrize("name", PEAKS)
def test_a_peak_integrates_to_its_area(name):
    halves = (integrate.quad(PEAKS[name][0], *ends)[0] for ends in ((-np.inf, 5), (5, np.inf)))
    assert sum(halves) == pytest.approx(3, rel=1e-8)


@pytest.mark.parametrize("name", PEAKS)
def test_height_and_fwhm_are_those_of_the_curve(name):
    shape, expected = PEAKS[name]
    top = optimize.minimize_scalar(lambda x: -expected(x), (4, 5, 8), tol=1e-10)
    left, right = (optimize.brentq(lambda x: expected(x) + top.fun / 2, top.x, e) for e in (0, 20))
    assert (shape.height, shape.fwhm) == pytest.approx((-top.fun, right - left), rel=1e-9)


@BOTH
def test_a_voigt_is_accurate_from_one_limit_to_the_other_and_far_out(call):
    x = np.hstack([np.linspace(0, 8, 33), np.geomspace(10, 1e8, 16)])
    small = [0.0, *np.geomspace(1e-12, 1, 13)]
    for sigma, gamma in [(1.0, width) for width in small] + [(width, 1.0) for width in small]:
        found = call(shapes.Voigt(1.0, 0.0, sigma, gamma), x)
        np.testing.assert_allclose(found, special.voigt_profile(x, sigma, gamma), rtol=1e-11)


@BOTH
def test_an_exp_gaussian_meets_both_its_limits(call):
    x = X + 0.1
    quick, sharp = shapes.ExpGaussian(1.0, 5.0, 0.7, 1e12), shapes.ExpGaussian(1.0, 5.0, 1e-12, 2.0)
    np.testing.assert_allclose(call(quick, x), stats.norm.pdf(x, 5, 0.7), rtol=1e-9)
    np.testing.assert_allclose(call(sharp, x), stats.expon.pdf(x, 5, 0.5), rtol=1e-9)


@BOTH
@pytest.mark.parametrize("rate", [0.01, 1.0, 8.0, 300.0])
def test_an_exp_gaussian_is_accurate_in_its_tails(rate, call):
    x = np.linspace(-30, 30, 49)
    expected = np.exp(np.log(rate) + rate * (rate / 2 - x) + special.log_ndtr(x - rate))
    found = call(shapes.ExpGaussian(1.0, 0.0, 1.0, rate), x)
    np.testing.assert_allclose(found, expected, rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", SHAPES)
def test_derivatives_agree_with_finite_differences(name):
    shape, step = SHAPES[name][0], 1e-6
    slopes = forward(shape, X)
    for path in lw.paths(shape):
        above, below = (lw.replace(shape, {path: lw.get(shape, path) + d}) for d in (step, -step))
        found = np.reshape(lw.get(slopes, path), (len(X), -1)).sum(axis=1)
        np.testing.assert_allclose(found, (above(X) - below(X)) / (2 * step), rtol=1e-6, atol=1e-7)


EXTREMES = [
    shapes.Gaussian(1.0, 0.0, 1e-9),
    shapes.Lorentzian(1.0, 0.0, 1e-9),
    *(shapes.PseudoVoigt(1.0, 0.0, 1.0, fraction) for fraction in (0.0, 1.0)),
    *(shapes.Voigt(1.0, 0.0, *w) for w in ((1.0, 0.0), (0.0, 1.0), (1.0, 1e-12), (1e-12, 1.0))),
    *(shapes.ExpGaussian(1.0, 0.0, *w) for w in ((1.0, 1e9), (1e-9, 1.0), (1.0, 1e-9))),
    shapes.Logistic(1.0, 0.0, 1e-9),
    shapes.Exponential(1.0, 1e-9),
    *(shapes.PowerLaw(1.0, exponent) for exponent in (0.0, 0.5, 2.0)),
]


@pytest.mark.slow
@pytest.mark.parametrize("shape", EXTREMES, ids=lambda shape: type(shape).__name__)
def test_derivatives_are_finite_at_zero_in_the_tails_and_at_the_limits(shape):
    far = np.geomspace(1e-12, 1e12, 24)
    is_one_sided = isinstance(shape, shapes.PowerLaw | shapes.Exponential)
    x = np.hstack([far if is_one_sided else -far, 0, far])
    for found in jax.tree.leaves([evaluate(shape, x), forward(shape, x), backward(shape, x)]):
        assert np.isfinite(found).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Voigt", "ExpGaussian"])
def test_a_width_that_is_solved_for_has_a_derivative(name):
    shape, step = PEAKS[name][0], 1e-5
    slopes = jax.jit(jax.grad(lambda shape: shape.fwhm))(shape)
    above, below = (lw.replace(shape, {"sigma": 0.7 + d}).fwhm for d in (step, -step))
    assert slopes.sigma == pytest.approx((above - below) / (2 * step), rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", SHAPES)
def test_every_shape_is_fitted_by_native_code(name):
    shape, expected = SHAPES[name]
    result = lw.fit_curve(shape, X, expected(X) + np.random.default_rng(0).normal(0, 0.01, X.size))
    assert (result.success, result.evaluator) == (True, "native")
    assert np.abs(result.model(X) - expected(X)).max() < 0.02


def test_a_shape_is_an_ordinary_model_for_fit():
    y = PEAKS["Gaussian"][1](X)
    result = lw.fit(lambda shape: shape(X) - y, shapes.Gaussian(2.0, 4.5, 1.0))
    assert jax.tree.leaves(result.model) == pytest.approx([3, 5, 0.7])


def test_a_function_has_its_keywords_as_fields():
    shape = shapes.Function(lambda x, slope, level: slope * x + level, slope=2.0, level=1.0)
    assert (lw.paths(shape), shape.slope) == (["slope", "level"], 2.0)
    np.testing.assert_allclose(lw.replace(shape, {"slope": 3.0})(jnp.asarray(X)), 3 * X + 1)


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda: shapes.Gaussian(1.0, 0.0)(X), "has no 'sigma'"),
        (lambda: shapes.Polynomial(-1), "whole number from 0 up"),
        (lambda: shapes.Polynomial(1, [1.0]), "one for each power"),
        (lambda: shapes.Function(2.0), "takes a function first"),
        (lambda: shapes.Function(lambda x, a, b: a * x, a=1), "a start for each of its arguments"),
        (lambda: shapes.Function(lambda x, a: a * x, a=None), "cannot guess"),
    ],
)
def test_a_shape_that_is_not_whole_is_refused(call, advice):
    refusal(call, advice)
