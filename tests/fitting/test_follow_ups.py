"""What a result can be asked after the fit."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from curves import (
    FIELDS,
    START,
    X,
    compilations,
    curve,
    fit_peak,
    fit_peaks,
    noisy,
    peak_residuals,
    vector,
)
from iminuit import Minuit
from scipy import stats

import leafwise as lw

T, COUNTS = np.arange(8.0), np.array([48, 33, 15, 14, 6, 7, 3, 4.0])
MANY = 5 * COUNTS  # Minuit finds no contour with fewer
DECAY = {"amount": 50.0, "floor": 2.0, "rate": 1.0}


def poisson(m, counts=COUNTS):
    expected = m["amount"] * jnp.exp(-m["rate"] * T) + m["floor"]
    return jnp.sum(expected - counts * jnp.log(expected))


def minuit(**start):
    cost = jax.jit(functools.partial(poisson, counts=MANY))
    fitter = Minuit(lambda *p: cost(dict(zip(DECAY, p, strict=True))), name=[*DECAY], **start)
    fitter.errordef, fitter.tol, fitter.strategy = 0.5, 1e-4, 2
    return fitter


def test_a_profile_a_refit_and_a_contour_agree_with_minuit_and_compile_nothing():
    result = lw.minimize(poisson, DECAY, args=(MANY,))
    with compilations() as compiled:
        interval, null = result.profile("rate"), result.refit({"floor": 0.0})
        points = result.contour("rate", "amount")
    assert not compiled
    other = minuit(**DECAY).migrad().minos("rate")
    sides = other.merrors["rate"]
    np.testing.assert_allclose(interval - result.values["rate"], (sides.lower, sides.upper), 2e-3)
    theirs = other.mncontour("rate", "amount", cl=0.6827, size=40)
    np.testing.assert_array_equal(points[0], points[-1])
    dense = np.linspace(points[:-1], points[1:], 30).reshape(-1, 2)
    gaps = np.linalg.norm((theirs[:, None] - dense) / np.ptp(points, axis=0), axis=-1)
    assert gaps.min(axis=1).max() < 0.01
    other = minuit(**DECAY).fixto("floor", 0).migrad().hesse()
    assert (null.names, null.fixed["floor"], null.model["floor"]) == (("amount", "rate"), 0, 0)
    assert null.cost == pytest.approx(other.fval, abs=1e-5)
    assert null.errors["rate"] == pytest.approx(other.errors["rate"], rel=1e-3)


def test_a_contour_follows_a_bound_that_cuts_it():
    result = lw.minimize(poisson, DECAY, {"**": None, "floor": lw.Bounds(0)})
    points = result.contour("rate", "floor", level=0.95)
    assert points[:, 1].min() == 0
    for rate, floor in points[points[:, 1] > 0][::9]:
        rise = 2 * (result.refit({"rate": rate, "floor": floor}).cost - result.cost)
        assert rise == pytest.approx(stats.chi2.ppf(0.95, 2), rel=2e-3)
    ax = result.plot_contour("rate", "floor", level=0.95)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("rate", "floor")


def test_a_batch_answers_as_each_of_its_fits():
    ys = noisy(6)
    batch, single = fit_peaks(ys), fit_peak(ys[4])
    np.testing.assert_allclose(
        np.array(batch.profile("width"))[:, 4], single.profile("width"), 1e-5
    )
    widths = np.linspace(0.9, 1.1, 6)
    assert batch.refit({"width": widths}).cost[4] == pytest.approx(
        single.refit({"width": widths[4]}).cost
    )
    grid = batch.reshape(2, -1)
    assert (grid.cost.shape, grid.model.width.shape, grid.covariance.shape[:2]) == ((2, 3),) * 3
    assert grid[1, 1].cost == grid[1][1].cost == batch[4].cost
    assert grid.profile("width")[0][1, 1] == batch.profile("width")[0][4]
    assert grid.propagate(lambda m: 2 * m.width)[1][1, 1] == pytest.approx(
        2 * batch.errors["width"][4]
    )
    with pytest.raises(ValueError, match="6 fits cannot take the shape"):
        batch.reshape(4, -1)


@pytest.mark.parametrize(
    ("held", "expected"),
    [
        ({"widht": 1.0}, "'width'"),
        ({"width": -1.0}, r"'width' cannot be held at -1.0, outside its limits"),
        ({"width": "1"}, "Give a real number"),
        ({"floor": 1.0}, "'floor' is not among the free entries"),
        ("width", "takes a dict"),
    ],
)
def test_what_cannot_be_held_is_refused(held, expected):
    result = fit_peak(noisy(), {"height": None, "width": lw.Bounds(0)})
    with pytest.raises(lw.LeafwiseError, match=expected):
        result.refit(held)


def test_information_criteria():
    y = noisy()
    scaled, known = fit_peak(y), fit_peak(y, scale_errors=False)
    deviance = 64 * np.log(np.sum((curve(vector(scaled.values)) - y) ** 2) / 64)
    assert (scaled.aic, scaled.bic) == pytest.approx((deviance + 8, deviance + 4 * np.log(64)))
    assert (known.aic, known.bic) == pytest.approx((known.cost + 8, known.cost + 4 * np.log(64)))
    likely = lw.minimize(poisson, DECAY)
    assert (likely.aic, likely.bic) == (pytest.approx(2 * likely.cost + 6), None)


def test_ragged_rows_fit_as_each_does_alone():
    xs, ys = (
        [row[:n] for row, n in zip(a, (64, 50, 45), strict=True)] for a in ([X] * 3, noisy(3))
    )
    with pytest.raises(lw.LeafwiseError, match="ragged"):
        lw.fit(peak_residuals, START, args=(xs, ys), in_axes=(None, 0, 0))
    batch = lw.fit(peak_residuals, START, args=(lw.ragged(xs), lw.ragged(ys)), in_axes=(None, 0, 0))
    alone = lw.fit(peak_residuals, START, args=(xs[2], ys[2]))
    assert batch.dof.tolist() == [60, 46, 41]
    for name in FIELDS:
        assert batch.errors[name][2] == pytest.approx(alone.errors[name], rel=1e-4)


def test_a_fit_to_noiseless_data_says_that_its_errors_mean_nothing():
    result = fit_peak(noisy(noise=0))
    assert "no scatter" in str(result)
    assert "no scatter" not in str(fit_peak(noisy(noise=0), scale_errors=False))
    assert "no scatter" not in str(fit_peak(noisy(noise=1e-9)))


def test_ragged_indices_are_told_how_to_stay_integers():
    def fitted(indices):
        args = indices, lw.ragged([[1, 2, 1.2, 2.2], [3, 4, 4.2]])
        return lw.fit(lambda p, i, y: p[i] - y, np.zeros(2), args=args, in_axes=(None, 0, 0))

    indices = lw.ragged([[0, 1, 0, 1], [0, 1, 1]])
    with pytest.raises(IndexError, match=r"pass array.filled\(0\)"):
        fitted(indices)
    np.testing.assert_allclose(fitted(indices.filled(0)).values[""], [[1.1, 2.1], [3, 4.1]])
