"""Whether the residuals look like the noise that was stated."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from leafwise.curves._features import Floats
from leafwise.curves._noise import Noise, Poisson, Red
from leafwise.curves._red import autocorrelation, memory

ALARM = 0.002
"""How often each of three checks fires on a sound fit. Together they stay under 1%."""

_TOLERABLE = 1.2
"""Red noise only approximates real noise. What it leaves is mentioned once errors are this many
times too small, when a 68% interval covers 60%."""


def chi_square_tail(value: Floats, mean: Floats, variance: Floats) -> Floats:
    """The chance of a higher value, from the scaled chi-square that has these moments."""
    from scipy.special import chdtrc

    with np.errstate(all="ignore"):
        chance = chdtrc(2 * mean**2 / variance, np.maximum(value, 0) * 2 * mean / variance)
    return np.where((mean > 0) & (variance > 0), chance, np.nan)


def _is_alarming(flags: NDArray[np.bool_]) -> bool:
    """Whether more fits are flagged than chance explains."""
    from scipy.special import bdtrc

    count = np.count_nonzero(flags)
    return bool(count and (flags.size == 1 or bdtrc(count - 1, flags.size, ALARM) < ALARM))


def _where(flags: NDArray[np.bool_]) -> str:
    return f" in {np.count_nonzero(flags):,} of {flags.size:,} fits" if flags.size > 1 else ""


def correlation(noise: Noise, residuals: Floats, *, can_be_red: bool) -> Iterator[str]:
    """A caution if neighbours in these rows are alike."""
    from scipy.special import ndtr

    packed = np.take_along_axis(residuals, np.argsort(np.isnan(residuals), kind="stable"), 1)
    count = np.maximum(np.sum(~np.isnan(packed), axis=1), 1)
    with np.errstate(all="ignore"):
        scaled = np.nan_to_num(packed / np.sqrt(np.nansum(packed**2, axis=1) / count)[:, None])
        products = scaled[:, 1:] * scaled[:, :-1]
        # The first variance holds for equal errors; the second also for unequal or skewed ones.
        variance = np.maximum(count, np.sum(products**2, axis=1))
    flags = ndtr(-products.sum(axis=1) / np.sqrt(variance)) < ALARM
    if not _is_alarming(flags):
        return
    correlations = autocorrelation(scaled[flags])
    factor = np.median(np.sqrt(1 + 2 * memory(correlations)))
    if isinstance(noise, Red) and factor < _TOLERABLE:
        return
    fix = "try noise='red'" if can_be_red else "fit with sigma and noise='red', or a covariance"
    fix = "the noise is of some other kind" if isinstance(noise, Red) else fix
    yield (
        f"The residuals are correlated along x{_where(flags)} ({np.median(correlations[:, 1]):.2f} "
        f"between neighbours), so the errors may be {factor:.1f} times too small. Either the curve "
        f"misses something, or {fix}."
    )


def size(noise: Noise, p_values: Floats, ratios: Floats) -> Iterator[str]:
    """A caution if the cost is far from what the stated noise gives. `ratios` are of the two."""
    are_counts = isinstance(noise, Poisson)
    stated = "counts would" if are_counts else "the stated errors allow"
    rescale = (
        "leave out noise='poisson'" if are_counts else f"leave out {noise.name.removeprefix('x_')}"
    )
    rescale = (
        "correct the stated errors"
        if noise.name == "x_sigma"
        else f"{rescale} to take the errors from the scatter"
    )
    if _is_alarming(flags := p_values < ALARM):
        factor = np.sqrt(np.median(ratios[flags]))
        yield (
            f"{noise.statistic} is too high{_where(flags)}: the data scatter {factor:.3g} times "
            f"as much as {stated}, so the errors are too small by about that factor. Either the "
            f"curve misses something, or {rescale}."
        )
    if _is_alarming(flags := p_values > 1 - ALARM):
        factor = np.sqrt(np.median(ratios[flags]))
        yield (
            f"{noise.statistic} is too low{_where(flags)}: the data scatter only {factor:.3g} "
            f"times as much as {stated}, so the errors are too large. Check that the data are not "
            f"smoothed or scaled, or {rescale}."
        )
