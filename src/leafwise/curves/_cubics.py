"""A table as a cubic in each of its cells, and exact integrals of that."""

import dataclasses
import math
from functools import cached_property

import numpy as np

from leafwise.curves._features import Floats
from leafwise.curves._profiles import Values, namespace

_EVEN = 1e-9
"""Knots within this share of a cell from an even grid are found by division, with no search."""

_SERIES_BELOW, _SERIES_TERMS = 0.5, 9
"""The phi functions are summed below this argument, where their recurrence would lose digits. The
first term left out is 1e-11 of the sum."""

_HEADROOM = 0.7
"""The share of a float's range of exponents that a scale may take. Derivatives need the rest."""

_MEMORY = 14.0
"""In decays. What lies further back has fallen to a millionth."""


@dataclasses.dataclass(frozen=True, eq=False)
class Cubics:
    """A function that is 0 outside its knots.

    Attributes:
        coefficients: By power, lowest first, and by cell. They are in the share of the cell passed.
    """

    knots: Floats
    coefficients: Floats

    @classmethod
    def through(cls, x: Floats, y: Floats) -> "Cubics":
        """The not-a-knot spline, flat wherever the table stays at 0, and without such ends."""
        from scipy.interpolate import CubicSpline

        slopes, gaps = CubicSpline(x, y)(x, 1), np.diff(x)
        if (y >= 0).all():  # Hyman's (1983) limits, within which a cubic stays positive
            lowest, highest = np.append(-3 * y[:-1] / gaps, -np.inf), 3 * y[1:] / gaps
            slopes = np.clip(slopes, lowest, np.append(np.inf, highest))
        is_empty = np.pad((y[:-1] == 0) & (y[1:] == 0), 1)
        slopes[is_empty[:-1] | is_empty[1:]] = 0
        first, last = np.flatnonzero(~is_empty[1:-1])[[0, -1]]
        rise, before, after = np.diff(y), slopes[:-1] * gaps, slopes[1:] * gaps
        powers = [y[:-1], before, 3 * rise - 2 * before - after, before + after - 2 * rise]
        return cls(x[first : last + 2], np.array(powers)[:, first : last + 1])

    @property
    def ends(self) -> tuple[float, float]:
        return self.knots[0].item(), self.knots[-1].item()

    @cached_property
    def area(self) -> float:
        return float(self._sums[-1])

    @cached_property
    def top(self) -> tuple[float, float]:
        """Where the function is furthest from 0, and about its half width there."""
        sizes = abs(self.coefficients[0] + self.coefficients.sum(axis=0))
        at = sizes.argmax()
        width = (sizes @ np.diff(self.knots)) / (2 * sizes[at]) if sizes[at] else np.ptp(self.knots)
        return self.knots[at : at + 2].mean().item(), float(width)

    def at(self, x: Values) -> Values:
        cell, share, _ = self._locate(x)
        c0, c1, c2, c3 = (_taken(c, cell, share) for c in self.coefficients)
        is_outside = (x < self.ends[0]) | (x > self.ends[1])
        return namespace(x).where(is_outside, 0, c0 + share * (c1 + share * (c2 + share * c3)))

    def integral(self, x: Values) -> Values:
        """From the first knot up to x."""
        cell, share, gap = self._locate(x)
        c0, c1, c2, c3 = (_taken(c / (k + 1), cell, share) for k, c in enumerate(self.coefficients))
        within = share * (c0 + share * (c1 + share * (c2 + share * c3)))
        return _taken(self._sums, cell, share) + gap * within

    def decayed(self, x: Values, rate: Values, period: float | None = None) -> Values:
        """The integral up to x of the function at u times `exp(-rate (x - u))`.

        With a `period`, the function repeats that often, and x is within one of the first knot.
        """
        xp, (first, last) = namespace(x, rate), self.ends
        x = xp.asarray(x)
        states = self._states(xp.asarray(rate, x.dtype)[..., None])
        if period is None:
            return self._decayed(x, rate, states)
        count = math.ceil((last - first) / period)
        recent = sum(self._decayed(x + k * period, rate, states) for k in range(count))
        # Of older pulses only the decay is left, and they make a geometric series.
        oldest = states[..., -1] / -xp.expm1(-rate * period)
        return recent + oldest * xp.exp(-rate * (x + (count * period - last)))

    def _decayed(self, x: Values, rate: Values, states: Values) -> Values:
        xp = namespace(x)
        cell, share, gap = self._locate(x)
        if states.ndim == 1:
            before = _taken(states, cell, share)
        else:
            states, cells = _of_one_rank(states, cell[..., None])
            before = xp.take_along_axis(states, cells, axis=-1)[..., 0]
        own = [_taken(c, cell, share) for c in self.coefficients]
        fading, within = _over_cell(own, share, rate * gap)
        beyond = xp.where(x > self.ends[1], x - self.ends[1], 0)
        return (before * fading + gap * within) * xp.exp(-rate * beyond)

    @cached_property
    def _step(self) -> float | None:
        """The gap between knots, if it is one."""
        even, step = np.linspace(*self.ends, self.knots.size, retstep=True)
        return float(step) if abs(even - self.knots).max() <= _EVEN * step else None

    @cached_property
    def _sums(self) -> Floats:
        cells = np.diff(self.knots) * (1 / np.arange(1, 5) @ self.coefficients)
        return np.append(0, np.cumsum(cells))

    def _locate(self, x: Values) -> tuple[Values, Values, Values]:
        """The nearest cell, the share of it that lies below x, and its width."""
        xp, (first, last), count = namespace(x), self.ends, self.knots.size - 1
        # Unlike clip, these leave the whole derivative at the ends.
        x = xp.where(x < first, first, xp.where(x > last, last, x))
        if self._step is not None:
            place = (x - first) / self._step
            whole = xp.where(place >= 0, xp.minimum(xp.floor(place), count - 1), 0)
            return whole.astype(np.int32), place - whole, self._step
        cell = xp.clip(xp.searchsorted(self.knots.astype(x.dtype), x, "right") - 1, 0, count - 1)
        gap = _taken(np.diff(self.knots), cell, x)
        return cell, (x - _taken(self.knots, cell, x)) / gap, gap

    def _states(self, rate: Values) -> Values:
        """`decayed` at each knot, along the last axis.

        That is a cumulative sum, scaled by `exp(rate * u)`. A decay so short that this would
        overflow remembers only a few cells, which are added up directly.
        """
        xp, knots, dtype = namespace(rate), self.knots, rate.dtype
        gaps = self._step or np.diff(knots, prepend=knots[0]).astype(dtype)
        cubics = list(np.pad(self.coefficients, ((0, 0), (1, 0))).astype(dtype))
        gained = gaps * _over_cell(cubics, 1.0, rate * gaps)[1]
        fastest = _HEADROOM * math.log(np.finfo(dtype).max) / (np.ptp(knots).item() / 2)
        is_slow = abs(rate) < fastest
        exponent = xp.where(is_slow, rate, 0) * (knots - np.mean(self.ends)).astype(dtype)
        size = abs(self.coefficients).max().item() * np.ptp(knots).item()
        slow = xp.cumsum(gained / size * xp.exp(exponent), axis=-1) * xp.exp(-exponent) * size
        places = np.arange(knots.size)
        reach = places - np.searchsorted(knots, knots - _MEMORY / fastest)
        earlier = np.maximum(places - np.arange(reach.max() + 1)[:, None], 0)
        if self._step is None:
            lags = (knots - knots[earlier]).astype(dtype)
        else:
            lags = (self._step * np.arange(len(earlier))[:, None]).astype(dtype)
        fast = xp.take(gained, earlier, axis=-1, mode="clip") * xp.exp(-rate[..., None] * lags)
        return xp.where(is_slow, slow, fast.sum(axis=-2))


def _taken(table: Values, cell: Values, like: Values) -> Values:
    return namespace(table, cell).take(table.astype(like.dtype), cell, mode="clip")


def _of_one_rank(*arrays: Values) -> list[Values]:
    rank = max(array.ndim for array in arrays)
    return [array.reshape((1,) * (rank - array.ndim) + array.shape) for array in arrays]


def _over_cell(coefficients: list[Values], share: Values, rate: Values) -> tuple[Values, Values]:
    """The fall of a decay over this share of a cell, and its convolution there with the cubic.

    That of the power k is `k! share**(k + 1) phi(k + 1, -rate share)`, with the phi functions of
    exponential integrators.
    """
    z = -rate * share
    xp = namespace(z)
    is_small = abs(z) < _SERIES_BELOW
    small, large, fading = xp.where(is_small, z, 0), xp.where(is_small, 1, z), xp.exp(z)
    series: list[Values] = [0.0]
    for k in range(3 + _SERIES_TERMS, 0, -1):
        series.insert(0, 1 / math.factorial(k) + small * series[0])
    total, phi, power, inverse = 0.0, fading, share, 1 / large
    for k, coefficient in enumerate(coefficients):
        phi = (phi - 1 / math.factorial(k)) * inverse
        total += coefficient * (math.factorial(k) * power) * xp.where(is_small, series[k], phi)
        power = power * share
    return fading, total
