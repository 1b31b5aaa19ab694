"""Candidates for where a peak, a step or a period lies.

`x` ascends, and it and `weights` have either a row for each row of `y` or one for all.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_WIDTH_RATIO = 1.8
"""Between the widths tried. The nearest then finds over 95% of a peak's significance."""

_BOX_IN_FWHM = 1.19
"""The width of the box that best matches a Gaussian."""

_BEST_WIDTHS = 2
"""How many are offered. Boxes rank them only roughly, since they do not refit the background."""

_HINT_REACH = 0.5
"""In widths of a box: a hint is taken to lie within its bump, give or take."""

_CLEAR = 4.0
"""A bump this many times the noise is no accident among the few dozen boxes near a hint."""

_MEDIAN_STEP = 0.954
"""The median size of the difference of two standard normal values."""

_OVERSAMPLING = 6
"""Frequencies tried within the width of one peak of the periodogram."""

_UNEVEN_REACH = 3
"""Uneven sampling has no Nyquist frequency, so the search goes this many times further."""

_OFF_GRID = 0.02
"""Points whose gaps are typically this near to multiples of the usual gap have aliases."""

_MOST_FREQUENCIES = 2**19
"""Bounds the memory that one periodogram takes."""

_TICKS_PER_CYCLE = 16
"""Moving each point to the nearest tick, for an FFT, loses about 1% of the power."""

_MOST_PHASORS, _FEWEST_ROWS = 2**21, 16
"""A table of phasors this small, shared by this many rows, is quicker than their FFTs."""

_SPIKE_WINDOW = 5
"""A running median this long removes outliers that come alone or in pairs."""


_WIDEST_BOX = 0.6
"""As a share of the points. A wider bump cannot be told from the background."""


def despiked(y: Floats) -> Floats:
    """The running median of each row. Missing points stay missing."""
    padded = np.pad(y, ((0, 0), (_SPIKE_WINDOW // 2,) * 2), mode="reflect")
    windows = np.sort(np.lib.stride_tricks.sliding_window_view(padded, _SPIKE_WINDOW, axis=1))
    middle = np.sum(~np.isnan(windows), axis=-1, keepdims=True) // 2
    return np.where(np.isnan(y), np.nan, np.take_along_axis(windows, middle, -1)[..., 0])


def span(x: Floats) -> Floats:
    """The range of each row, as a column; 1 if all its points coincide."""
    return np.where(x[:, -1:] > x[:, :1], x[:, -1:] - x[:, :1], 1.0)


def spacing(x: Floats) -> float:
    """The usual gap between neighbours that differ."""
    gaps = np.diff(x)
    return float(np.median(gaps[gaps > 0])) if (gaps > 0).any() else 1.0


def _running(values: Floats) -> Floats:
    sums = np.zeros((len(values), values.shape[1] + 1))
    np.cumsum(values, axis=1, out=sums[:, 1:])
    return sums


def _at(values: Floats, places: NDArray[np.intp]) -> Floats:
    rows = np.arange(len(values))[:, None] if len(values) > 1 else 0
    return np.asarray(values[rows, places])


def _lengths(longest: float) -> list[int]:
    count = 1 + int(math.log(max(longest / 2, 1), _WIDTH_RATIO))
    return sorted({max(1, min(round(2 * _WIDTH_RATIO**k), int(longest))) for k in range(count)})


def _prominence(sums: Floats, totals: Floats, first: NDArray[np.intp], length: int) -> Floats:
    """How significantly each box stands out from both its flanks, with its sign.

    Against their mean alone, the level ground beside a strong peak would pass for a dip.
    """
    edges = np.clip(first + length * np.arange(-1, 3)[:, None], 0, sums.shape[1] - 1)
    amounts, weights = (np.diff(running[:, edges], axis=1) for running in (sums, totals))
    weights = np.where(weights > 0, weights, np.nan)
    means, flanks = amounts / weights, slice(None, None, 2)
    scores = (means[:, 1:2] - means[:, flanks]) / np.sqrt(
        1 / weights[:, 1:2] + 1 / weights[:, flanks]
    )
    least, most = np.fmin.reduce(scores, axis=1), np.fmax.reduce(scores, axis=1)
    return np.asarray(np.fmax(least, 0) + np.fmin(most, 0))


def noise(y: Floats, weights: Floats) -> Floats:
    """The noise of a point of unit weight, from the steps between neighbours, as a column."""
    steps = np.abs(np.diff(y)) * np.sqrt(np.minimum(weights[:, 1:], weights[:, :-1]))
    ascending = np.sort(np.pad(steps, ((0, 0), (1, 0))))
    middle = y.shape[1] - 1 - np.count_nonzero(steps, axis=1, keepdims=True) // 2
    return _at(ascending, middle) / _MEDIAN_STEP


def _narrowest_clear(contrasts: Floats, noise: Floats) -> NDArray[np.intp]:
    """The first width that is clear of the noise and beats the next, or else the best.

    A wider box may stand out more only because it takes in a stronger neighbour.
    """
    is_top = contrasts == contrasts.max(axis=1, keepdims=True)
    is_top[:, :-1] |= contrasts[:, :-1] > np.maximum(contrasts[:, 1:], _CLEAR * noise)
    return np.asarray(is_top.argmax(axis=1)[:, None])


def peaks(x: Floats, y: Floats, weights: Floats, near: Any, sign: Any) -> tuple[Floats, Floats]:
    """The centre and full width of the most significant bump of each of the best few sizes.

    If `near` is given, the narrowest bump near there that stands clear of its own flanks. If
    `sign` is, only bumps of that sign count.
    """
    count, sums, totals = y.shape[1], _running(weights * y), _running(weights)
    lengths = _lengths(_WIDEST_BOX * count)
    starts = np.empty((len(y), len(lengths)), np.intp)
    contrasts = np.empty(starts.shape)
    for i, length in enumerate(lengths):
        # Boxes that overlap by more than three quarters add little.
        first = np.arange(0, count - length + 1, stride := max(1, length // 4))
        left, right = slice(0, count - length + 1, stride), slice(length, None, stride)
        inside, weight = sums[:, right] - sums[:, left], totals[:, right] - totals[:, left]
        if near is None:
            score = inside * np.where(weight > 0, weight, np.inf) ** -0.5
        else:
            score = _prominence(sums, totals, first, length)
        score = np.abs(score) if sign is None else score * np.sign(sign)
        if near is not None:
            low, high = x[:, left], x[:, length - 1 :: stride]
            away = ((low + high) / 2 - near) / (high - low + span(x) / count)
            score = score * np.exp(-0.5 * (away / _HINT_REACH) ** 2)
        best = score.argmax(axis=1)[:, None]
        starts[:, i : i + 1], contrasts[:, i : i + 1] = first[best], _at(score, best)
    if near is None:
        best = np.argsort(-contrasts, axis=1)[:, :_BEST_WIDTHS]
    else:
        best = _narrowest_clear(contrasts, noise(y, weights))
    firsts, sizes = np.take_along_axis(starts, best, 1), np.array(lengths)[best]
    low, high = _at(x, firsts), _at(x, firsts + sizes - 1)
    widths = np.where(high > low, (high - low) * sizes / np.maximum(sizes - 1, 1), span(x) / count)
    return (low + high) / 2, widths / _BOX_IN_FWHM


def step(x: Floats, y: Floats, weights: Floats) -> Floats:
    """Where the means on either side differ most significantly, as a column."""
    sums, totals = _running(weights * y), _running(weights)
    share = totals / np.where(totals[:, -1:] > 0, totals[:, -1:], np.inf)
    variance = totals * (1 - share)
    score = (sums - share * sums[:, -1:]) ** 2 / np.where(variance > 0, variance, np.inf)
    best = score[:, :-1].argmax(axis=1)[:, None]
    return (_at(x, best) + _at(x, np.maximum(best - 1, 0))) / 2


def frequency(
    x: Floats, y: Floats, weights: Floats, band: tuple[float, float] = (0, math.inf)
) -> Floats:
    """The highest peak within `band` of the periodogram with a floating mean, as a column."""
    if len(x) > 1:
        rows = zip(*np.broadcast_arrays(x[:, None], y[:, None], weights[:, None]), strict=True)
        return np.concatenate([frequency(one, data, own, band) for one, data, own in rows])
    gaps = np.diff(x[0]) / (gap := spacing(x))
    is_even = np.abs(gaps - gaps.round()).sum() <= _OFF_GRID * gaps.size
    resolution = 1 / (_OVERSAMPLING * span(x).item())
    reach = (1 if is_even else _UNEVEN_REACH) / (2 * gap)
    lower, upper = max(band[0], 0), band[1]
    # Twice the reach takes in every alias of even points, wherever the band begins.
    top = min(upper + 2 * resolution, lower + reach * (1 if math.isinf(upper) else 2))
    count = int(np.clip(top / resolution, 2, _MOST_FREQUENCIES))
    cycles = (x[0] - x[0, 0]) * resolution
    weights, y = _centred(y, weights)
    sums = _fourier(cycles, np.concatenate([weights, weights * y]), count)
    power = _sinusoid(
        sums[len(weights) :], sums[: len(weights)], _fourier(2 * cycles, weights, count)
    )[0]
    tried = resolution * np.arange(1, count)
    is_open = (tried > lower - resolution) & (tried < upper + resolution)
    if is_even:  # of the aliases in the band, only the lowest
        is_open &= (tried <= reach) | (2 * reach * (tried // reach) - tried < lower)
    best = np.where(is_open, power[:, 1:], -np.inf).argmax(axis=1)
    return np.asarray(np.clip(tried[best, None], lower, upper), float)


def phase(x: Floats, y: Floats, weights: Floats, frequency: Floats) -> Floats:
    """The phase of the best sine at each row's frequency, as a column."""
    phasors = np.exp(-2j * np.pi * frequency * x)
    weights, y = _centred(y, weights)
    sums = (
        np.sum(v * phasors, axis=1, keepdims=True)
        for v in (weights * y, weights, weights * phasors)
    )
    return np.asarray(np.arctan2(*_sinusoid(*sums)[1:]))


def _centred(y: Floats, weights: Floats) -> tuple[Floats, Floats]:
    total = weights.sum(axis=1, keepdims=True)
    weights = weights / np.where(total > 0, total, 1)
    return weights, y - np.sum(weights * y, axis=1, keepdims=True)


def _sinusoid(data: Any, once: Any, twice: Any) -> tuple[Floats, Floats, Floats]:
    """The power, and amplitudes of cosine and sine, from sums of data and weights by phasors."""
    # Where the points cannot tell a sine from a cosine or a constant, this keeps the power finite.
    ridge = 1 / _TICKS_PER_CYCLE**2
    c, s, yc, ys = once.real, -once.imag, data.real, -data.imag
    cc, ss = (1 + twice.real) / 2 - c * c + ridge, (1 - twice.real) / 2 - s * s + ridge
    cs = -twice.imag / 2 - c * s
    determinant = np.maximum(cc * ss - cs * cs, ridge**2)
    a = yc * (ss / determinant) - ys * (cs / determinant)
    b = ys * (cc / determinant) - yc * (cs / determinant)
    return a * yc + b * ys, a, b


def _fourier(cycles: Floats, values: Floats, count: int) -> NDArray[np.complex128]:
    """Each row's sum of `values * exp(-2 pi i k cycles)`, for k below `count`."""
    if len(values) >= _FEWEST_ROWS and count * cycles.size <= _MOST_PHASORS:
        phasors = np.exp(-2j * np.pi * np.outer(cycles, np.arange(count)))
        return np.asarray(values @ phasors.view(float)).view(complex)
    size = 2 ** math.ceil(math.log2(_TICKS_PER_CYCLE * count))
    ticks = np.rint(cycles * size).astype(np.intp) % size
    return np.array([np.fft.rfft(np.bincount(ticks, row, size))[:count] for row in values])
