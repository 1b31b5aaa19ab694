"""Bands for the curve and for new points."""

import numpy as np
import pytest

import leafwise as lw
from leafwise import shapes

X = np.linspace(1, 9, 40)
TRUTH = 20 + 5 * X


@pytest.mark.parametrize("sigma", [None, 0.2 * X[:7]], ids=["equal", "weighted"])
def test_bands_are_those_of_statsmodels(sigma):
    sm = pytest.importorskip("statsmodels.api")
    x, y = X[:7], np.random.default_rng(0).normal(TRUTH[:7])
    result = lw.fit_curve(shapes.Polynomial(1), x, y, sigma=sigma, scale_errors=True)
    weights = np.ones(7) if sigma is None else sigma**-2
    theirs = sm.WLS(y, sm.add_constant(x), weights).fit().get_prediction()
    for new in (False, True):
        np.testing.assert_allclose(result.band(x, 0.9, new), theirs.conf_int(new, 0.1).T, 1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("draw", "options"),
    [
        (lambda rng, mean: rng.poisson(mean), {"noise": "poisson"}),
        (lambda rng, mean: rng.normal(mean, 0.05 * mean), {"noise": "proportional"}),
        (lambda rng, mean: mean + rng.standard_t(3, mean.shape), {"loss": "huber"}),
        (
            lambda rng, mean: rng.normal(mean, np.hypot(1, 5 * 0.2)),
            {"sigma": 1.0, "x_sigma": 0.2},
        ),
    ],
    ids=["poisson", "proportional", "robust", "x_sigma"],
)
def test_a_band_holds_its_share_of_new_points(draw, options):
    y, new = draw(np.random.default_rng(0), np.tile(TRUTH, (2, 200, 1)))
    lower, upper = lw.fit_curve(shapes.Polynomial(1), X, y, **options).band(X, 0.9, True)
    assert np.mean((lower <= new) & (new <= upper)) == pytest.approx(0.9, abs=0.03)


def test_a_robust_fit_of_few_points_warns_of_its_intervals():
    y = np.random.default_rng(0).normal(TRUTH)
    assert "may not cover" in " ".join(
        str(lw.fit_curve(shapes.Polynomial(1), X, y, loss="huber")).split()
    )


def test_a_written_noise_warns_of_few_points_and_has_no_band_for_new_ones():
    y = np.random.default_rng(0).normal(TRUTH[:6])
    result = lw.fit_curve(shapes.Polynomial(1), X[:6], y, noise=lambda y, f: -((y - f) ** 2) / 2)
    assert "may not cover" in " ".join(str(result).split())
    with pytest.raises(lw.LeafwiseError, match="what values new points can take"):
        result.band(X, new_points=True)


@pytest.mark.parametrize("step", [1, -1])
def test_replicates_give_a_new_point_their_mean_variance(step):
    x, sigma = np.repeat([1.0, 2, 3, 4], 2)[::step], np.tile([0.1, 2.0], 4)[::step]
    result = lw.fit_curve(shapes.Polynomial(1), x, x + sigma / 2, sigma=sigma)
    value, error = result.predict(2.0)
    expected = value + 1.959964 * np.sqrt(error**2 + (0.1**2 + 2**2) / 2)
    assert result.band(2.0, new_points=True)[1] == pytest.approx(expected)
