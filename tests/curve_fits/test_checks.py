"""What the report says of the stated noise, and whether intervals cover."""

import re

import intervals
import numpy as np
import pytest
from curve_fits.spectra import (
    SIGMA,
    TRUTH,
    X,
    correlated,
    fit_line,
    formula,
    noisy,
    red_covariance,
    said,
)

WANDERING = formula(X, *TRUTH) + correlated(red_covariance(X, 0.3, 1.5, 0.05))


@pytest.mark.parametrize("sigma", [None, SIGMA])
def test_a_sound_fit_raises_no_alarm(sigma):
    assert not any(alarm in said(fit_line(sigma=sigma)) for alarm in intervals.ALARMS)


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_correlated_residuals_are_noticed_along_x(is_shuffled):
    order = np.random.default_rng(0).permutation(X.size) if is_shuffled else slice(None)
    text = said(fit_line(X[order], WANDERING[order]))
    assert re.search(r"correlated along x .* times too small.* try noise='red'", text)


@pytest.mark.parametrize(
    ("sigma", "verdict", "effect"), [(SIGMA / 3, "high", "small"), (SIGMA * 3, "low", "large")]
)
def test_a_wrong_sigma_is_noticed_with_its_factor_and_the_fix(sigma, verdict, effect):
    result = fit_line(sigma=sigma)
    factor = np.sqrt(np.sum(result.residuals**2) / 76) / sigma
    pattern = rf"too {verdict}: .* {factor:.3g} times .* errors are too {effect}.* leave out sigma"
    assert re.search(pattern, said(result))


def test_the_rounding_of_an_exact_fit_is_not_taken_for_noise():
    assert "correlated along x" not in said(fit_line(y=formula(X, *TRUTH)))


def test_a_batch_raises_an_alarm_only_for_more_rows_than_chance_explains():
    y = noisy(1000)
    assert not any(alarm in said(fit_line(y=y, sigma=SIGMA)) for alarm in intervals.ALARMS)
    y[:50] = WANDERING
    assert re.search(r"correlated along x in 5\d of 1,000 fits", said(fit_line(y=y, sigma=SIGMA)))


@pytest.mark.slow
@pytest.mark.parametrize("name", [k for k, (_, allowed) in intervals.CASES.items() if allowed])
def test_intervals_cover_and_false_alarms_are_rare(name):
    # Red noise is slow to fit, and so are reports to write. The benchmark takes all 2,000 of each.
    result = intervals.simulated(name, 400 if name.startswith("red") else intervals.COUNT)
    for level, rate in intervals.coverage(result).items():
        chance = 3 * np.sqrt(level * (100 - level) / len(result))
        assert abs(rate - level) <= max(intervals.CASES[name][1], chance)
    assert intervals.alarms(result[:400]) <= 1


@pytest.mark.slow
def test_red_noise_taken_for_white_covers_badly_and_is_noticed():
    result = intervals.simulated("nothing given, on red noise", 200)
    assert intervals.coverage(result)[68.27] < 45
    assert intervals.alarms(result) > 95


def test_errors_that_are_rescaled_are_not_called_too_large():
    result = fit_line(sigma=5 * SIGMA, scale_errors=True)
    assert result.p_value is None
    assert "Warning" not in str(result)
