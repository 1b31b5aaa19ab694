"""Whether the residuals look like the noise that was stated."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from leafwise.curves._features import Floats
from leafwise.curves._fitted import RedNoise
from leafwise.curves._noise import Noise, Poisson
from leafwise.curves._red import autocorrelation, memory

ALARM = 0.002
"""How often each of four checks fires on a sound fit. Together they stay under 1%."""

MATTERS = 1.06
"""Errors that are off by a smaller factor go unmentioned, however sure it is: a 68% interval then
covers within 3 points of its rate."""

_TOLERABLE = 1.2
"""Red noise only approximates real noise. What it leaves is mentioned once errors are this many
times too small, when a 68% interval covers 60%."""

_FEW_DEGREES = 10
"""Of noise with several parts. With fewer, 68% intervals cover from 61% to 76% in simulations."""


def chi_square_tail(value: Floats, mean: Floats, variance: Floats) -> Floats:
    """The chance of a higher value, from the scaled chi-square that has these moments."""
    from scipy.special import chdtrc

    with np.errstate(all="ignore"):
        chance = chdtrc(2 * mean**2 / variance, np.maximum(value, 0) * 2 * mean / variance)
    return np.where((mean > 0) & (variance > 0), chance, np.nan)


def normal_tail(scores: Floats) -> Floats:
    """The chance of a higher standard normal. Importing SciPy's takes longer than a small fit."""
    return np.asarray(np.vectorize(math.erfc, [float])(scores / math.sqrt(2)) / 2)


def alarming(chances: Floats) -> NDArray[np.bool_]:
    """Which fits fail a test; none, if neither their number nor the worst is beyond chance."""
    if not (flags := chances < ALARM).any():
        return flags
    from scipy.special import bdtrc

    are_many = bdtrc(np.count_nonzero(flags) - 1, flags.size, ALARM) < ALARM
    return flags & (are_many or np.any(chances * flags.size < ALARM))


def where(flags: NDArray[np.bool_]) -> str:
    """In how many fits of a batch."""
    return f" in {np.count_nonzero(flags):,} of {flags.size:,} fits" if flags.size > 1 else ""


def correlation(
    noise: Noise, residuals: Floats, *, can_be_red: bool, is_along_x: bool
) -> Iterator[str]:
    """A caution if neighbours in these rows are alike."""
    packed = np.take_along_axis(residuals, np.argsort(np.isnan(residuals), kind="stable"), 1)
    count = np.maximum(np.sum(~np.isnan(packed), axis=1), 1)
    with np.errstate(all="ignore"):
        scaled = np.nan_to_num(packed / np.sqrt(np.nansum(packed**2, axis=1) / count)[:, None])
        products = scaled[:, 1:] * scaled[:, :-1]
        # The first variance holds for equal errors; the second also for unequal or skewed ones.
        variance = np.maximum(count, np.sum(products**2, axis=1))
    if not (flags := alarming(normal_tail(products.sum(axis=1) / np.sqrt(variance)))).any():
        return
    correlations = autocorrelation(scaled[flags])
    factor = np.median(np.sqrt(1 + 2 * memory(correlations)))
    if factor < (_TOLERABLE if isinstance(noise, RedNoise) else MATTERS):
        return
    fix = "try noise='red'" if can_be_red else "fit with sigma and noise='red', or a covariance"
    fix = fix if is_along_x else "pass their covariance"
    fix = "the noise is of some other kind" if isinstance(noise, RedNoise) else fix
    yield (
        f"The residuals are correlated{' along x' * is_along_x}{where(flags)} "
        f"({np.median(correlations[:, 1]):.2f} between neighbours), so the errors may be "
        f"{factor:.1f} times too small. Either the curve misses something, or {fix}."
    )


def size(noise: Noise, p_values: Floats, factors: Floats) -> Iterator[str]:
    """A caution if the cost is far from what the stated noise gives.

    `factors` say how many times as much as stated the data scatter.
    """
    subject, stated, high, low = noise.statistic, "the stated errors allow", p_values, 1 - p_values
    if isinstance(noise, Poisson):
        stated = "counts would"
        fix = "multiply the errors by that factor; y in other units needs dividing by its gain"
        high = low = np.minimum(high, low)  # sparse counts that come in clumps lower the deviance
    elif noise.name == "x_sigma":
        fix = "correct the stated errors"
    else:
        fix = f"leave out {noise.name} to take the errors from the scatter, or keep its weights "
        fix += "with scale_errors=True"
    if (flags := alarming(np.where(factors > MATTERS, high, 1))).any():
        subject = subject if np.all(p_values[flags] < ALARM) else "The scatter"
        yield (
            f"{subject} is too high{where(flags)}: the data scatter "
            f"{np.median(factors[flags]):.3g} times as much as {stated}, so the errors are too "
            f"small by about that factor. Either the curve misses something, or {fix}."
        )
    if (flags := alarming(np.where(factors < 1 / MATTERS, low, 1))).any():
        yield (
            f"{subject} is too low{where(flags)}: the data scatter only "
            f"{np.median(factors[flags]):.3g} times as much as {stated}, so the errors are too "
            f"large. Check that the data are not smoothed or scaled, or {fix}."
        )


def vague_noise(noise: Noise, dof: Floats, entries: str) -> Iterator[str]:
    """A caution if the data cannot tell the parts of the fitted noise apart."""
    flags = dof < _FEW_DEGREES
    if len(noise.units) > 1 and flags.any():
        yield (
            f"The data say little of the noise{where(flags)}: it has {np.median(dof[flags]):.1f} "
            f"degrees of freedom, so the intervals of {entries} are wider than the errors, and may "
            "still not cover. Take them from profile. More data, or rows that share the noise, "
            "would help."
        )


def for_unequal_scatter(noise: Noise, grows: bool) -> str:
    """What to do if the scatter has a trend, which may be that it `grows` with the curve."""
    if grows and noise.name in ("scatter", "sigma"):
        return "try noise='combined', or 'proportional' if the scatter has no floor"
    if noise.name == "proportional" and not grows:
        return "try noise='combined'"
    instead = " in place of noise" * bool(noise.units)
    return f"pass a sigma that follows the scatter{instead}, with scale_errors=True"
