"""Doubts about the noise are raised when they matter, and their advice works."""

import numpy as np
import pytest
from curve_fits.spectra import said
from scipy import stats

import leafwise as lw
from leafwise import shapes
from leafwise.curves._scatter import _ranks

LINE = shapes.Polynomial(1, [0.0, 1.0])


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


@pytest.mark.parametrize(("excess", "is_said"), [(1.02, False), (1.2, True)])
def test_a_sure_excess_of_scatter_is_mentioned_only_if_it_is_large(excess, is_said):
    x = np.linspace(0, 1, 100_000)
    result = lw.fit_curve(LINE, x, excess * normal(x.size), sigma=1.0)
    assert result.p_value < 1e-6
    assert ("too high" in said(result)) == is_said


def test_sparse_counts_in_pairs_scatter_too_much():
    x = np.linspace(0, 1, 4000)
    y = 2 * np.random.default_rng(0).poisson(0.05, x.size)
    assert "too high: the data scatter 1.4" in said(lw.fit_curve(LINE, x, y, noise="poisson"))


@pytest.mark.slow
def test_scatter_that_follows_a_power_law_is_noticed_and_the_advice_mends_it():
    x = np.geomspace(1, 1e5, 30)
    y = x**-2 * (1 + 0.2 * normal(20, 30))
    result = lw.fit_curve(shapes.PowerLaw(), x, y)
    for report in map(said, (result, result[0], result[1])):
        assert "grows with the curve" in report
        assert "'proportional'" in report
    for noise in ("proportional", "combined"):
        mended = lw.fit_curve(shapes.PowerLaw(), x, y, noise=noise)
        assert np.all(abs(mended.values["amplitude"] - 1) < 4 * mended.errors["amplitude"])
        assert "not equal" not in said(mended)


@pytest.mark.parametrize("shared", [(), "coefficients[1]"])
@pytest.mark.parametrize(("growth", "is_said"), [(0, False), (4, True)])
def test_short_rows_show_a_trend_together(shared, growth, is_said):
    x = np.linspace(0, 1, 8)
    y = 1 + 9 * x + 0.1 * (1 + growth * x) * normal(300, 8)
    assert ("not equal" in said(lw.fit_curve(LINE, x, y, shared=shared))) == is_said


def test_a_slight_trend_is_not_mentioned_however_sure():
    x = np.linspace(0, 1, 100_000)
    assert "Warning" not in said(lw.fit_curve(LINE, x, x + (1 + 0.08 * x) * normal(x.size)))


def test_rows_of_a_shared_fit_that_differ_in_scatter_are_noticed():
    x = np.linspace(0, 1, 30)
    y = x + np.array([[0.1], [0.5]]) * normal(2, 30)
    assert "between rows" in said(lw.fit_curve(LINE, x, y, shared="coefficients[1]"))


def test_a_loss_whose_scale_dwarfs_the_residuals_is_noticed():
    x = np.linspace(0, 1, 50)
    y = np.where(x > 0.95, 9e-9, 2e-9 * x + 5e-11 * normal(50))
    idle, mended = (
        lw.fit(lambda slope: slope * x - y, 1e-9, loss="cauchy", loss_scale=scale)
        for scale in (1, 5e-11)
    )
    assert "Set loss_scale" in said(idle)
    assert "loss_scale" not in said(mended)
    assert mended.model == pytest.approx(2e-9, rel=0.05)


def test_ranks_are_scipys_with_ties_and_gaps():
    rows = np.where(normal(5, 30) > 1, np.nan, normal(30, 5).T.round())
    counts = np.sum(~np.isnan(rows), axis=1, keepdims=True)
    expected = stats.rankdata(rows, axis=1, nan_policy="omit") / (counts + 1)
    np.testing.assert_allclose(_ranks(rows), expected)
