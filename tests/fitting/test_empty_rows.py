"""Batches that are mostly noise."""

import numpy as np
import peaks
import pytest
from curves import X, fit_peak, fit_peaks, noisy

import leafwise as lw

NOISE = np.random.default_rng(1).normal(0, 0.1, (200, len(X)))


@pytest.mark.parametrize("params", [None, {"**": None, "height": lw.Bounds(0)}])
def test_rows_of_noise_end_soon_and_are_told_from_failures(params):
    ys = np.concatenate([noisy(20), NOISE])
    with pytest.warns(lw.LeafwiseWarning, match="found nothing there"):
        batch = fit_peaks(ys, params)
    assert batch.success[:20].all()
    np.testing.assert_array_equal(batch.cost[:20], fit_peaks(ys[:20], params).cost)
    assert np.isin(batch.status, (lw.Status.CONVERGED, lw.Status.WEAK_SIGNAL)).mean() > 0.98
    assert batch.steps[20:].mean() < 60
    assert batch.steps.max() < 1000


def test_a_model_that_runs_off_after_real_signal_is_not_said_to_find_nothing():
    with pytest.warns(lw.LeafwiseWarning) as caught:
        batch = fit_peaks(np.sign(np.sin(3 * X))[None] + np.exp(X)[None] / 10, max_steps=600)
    assert batch.status[0] != lw.Status.WEAK_SIGNAL
    assert "nothing there" not in str(caught[0].message)


def test_a_faint_real_peak_is_still_fitted_to_the_end():
    ys = noisy(50, truth=np.array([0.3, 0.5, 1.0, 0.5]))
    batch = fit_peaks(ys)
    assert batch.cost[7] == pytest.approx(fit_peak(ys[7]).cost)
    assert batch.success.all()


def test_a_broad_peak_and_a_line_that_only_cancel_are_given_up():
    noise = peaks.TWO.noise(10_881)[[5840, 10_880]]
    heights = {"": lw.Bounds(np.where(np.isin(np.arange(8), (0, 3)), 0, -np.inf))}
    with pytest.warns(lw.LeafwiseWarning, match="2 found nothing there"):
        assert peaks.TWO.leafwise(noise, heights).steps.max() < 600
