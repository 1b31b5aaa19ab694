"""White noise plus an Ornstein-Uhlenbeck process, whose likelihood a Kalman filter gives."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.curves._features import Floats, spacing, span

_SHORTEST = 0.5
"""In gaps between points. Noise with a shorter memory cannot be told from white noise."""

_LONGEST = 10.0
"""In ranges of x. The data see only the ratio of a longer memory to the variance."""

_LEAST_SHARE = 0.1
"""Each kind starts with at least this share of the variance, since at zero it has no gradient."""

_EASING, _LAST_SLOPE = 0.01, 0.1
"""The share of a limit over which the length is eased into it, and the slope that is left there."""

SIGNIFICANT = 3.0
"""Two more parameters lower the negative log-likelihood by this much 5% of the time."""


def easing(lower: float, upper: float) -> Floats:
    """For each limit of the length, where easing into it begins and how far it goes."""
    ends = np.array([lower if lower > 0 else -np.inf, upper])
    zones = np.where(np.isfinite(ends), _EASING * np.minimum(ends, upper - lower), 1)
    return np.array([ends + zones * [1, -1], zones])


def eased(length: jax.Array, easing: jax.Array) -> jax.Array:
    """The length, flattening as it meets a limit.

    In white noise it often ends on one with the likelihood still rising. The Hessian there need not
    be positive definite, which would leave the curve with no errors. Flattened, it is a true
    minimum.
    """
    (first, last), zones = easing
    below, above = jnp.maximum(first - length, 0), jnp.maximum(length - last, 0)
    return length + (1 - _LAST_SLOPE) / 2 * jnp.subtract(below**2 / zones[0], above**2 / zones[1])


def white_objective(residuals: Floats, known: Floats | None) -> Floats:
    """Each row's negative log-likelihood if its noise is white, and no less than `known`."""
    floor = 0 if known is None else known**2
    count = np.maximum(np.sum(~np.isnan(residuals), axis=-1, keepdims=True), 1)
    excess = np.nansum(residuals**2 - floor, axis=-1, keepdims=True) / count
    variances = floor + np.maximum(excess, 0)
    with np.errstate(all="ignore"):
        terms = residuals**2 / variances + np.log(2 * np.pi * variances)
    return np.asarray(np.nansum(terms, axis=-1) / 2)


def length_limits(x: Floats) -> tuple[float, float]:
    """The correlation lengths that ascending rows of x can measure."""
    return _SHORTEST * spacing(x), _LONGEST * float(span(x).max())


@jax.jit
def innovations(
    noise: Mapping[str, Any],
    gaps: jax.Array,
    residuals: jax.Array,
    is_used: jax.Array,
    known: jax.Array,
    unit: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """What is new in each residual, in its standard deviation; and that variance over `unit**2`.

    The points ascend in x, along the first axis, and `residuals` has a column for each series.
    `known` is the part of their white noise that is not fitted.
    """
    red, white = (noise["red"] / unit) ** 2, (noise["white"] / unit) ** 2 + (known / unit) ** 2

    def step(state: Any, point: Any) -> Any:
        forgotten, residual, white, is_used = point
        mean = (1 - forgotten) * state[0]
        variance = state[1] + forgotten * (2 - forgotten) * (red - state[1])
        total = variance + white
        gain = jnp.where(is_used, variance / total, 0)
        return (mean + gain * (residual - mean), (1 - gain) * variance), (residual - mean, total)

    points = -jnp.expm1(-gaps / noise["length"]), residuals / unit, white, is_used
    new, variances = jax.lax.scan(step, (jnp.zeros_like(residuals[0]), red), points)[1]
    return new / jnp.sqrt(variances)[:, None], variances


def autocorrelation(residuals: Floats) -> Floats:
    """Of each row, at each lag. Missing residuals count as zero."""
    count = residuals.shape[1]
    power = np.abs(np.fft.rfft(np.nan_to_num(residuals), 2 * count)) ** 2
    sums = np.fft.irfft(power)[:, :count]
    return np.asarray(sums / np.where(sums[:, :1] > 0, sums[:, :1], np.inf))


def memory(correlations: Floats) -> Floats:
    """The sum of each row's correlations from lag 1, for as long as they stay positive."""
    later = correlations[:, 1:]
    return np.asarray(np.sum(later * np.logical_and.accumulate(later > 0, axis=1), axis=1))


def starting_noise(x: Floats, residuals: Floats) -> dict[str, Floats]:
    """For each row of residuals, by ascending x, from their autocorrelation."""
    used = np.maximum(np.sum(~np.isnan(residuals), axis=1), 1)
    size = np.sqrt(np.nansum(residuals**2, axis=1) / used)
    correlations = autocorrelation(residuals)
    share = np.clip(correlations[:, 1:2].sum(axis=1), _LEAST_SHARE, 1 - _LEAST_SHARE)
    length = spacing(x) * np.maximum(memory(correlations) / share, 1)
    return {"length": length, "red": size * np.sqrt(share), "white": size * np.sqrt(1 - share)}
