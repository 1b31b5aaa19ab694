"""The integral of `curve(t) response(x - t)`, for one term of each.

Every x has an integral of its own, so the result does not depend on the grid. A decay that begins
at 0 is exact, through a Gaussian or a table. For the rest, the range of t is cut in two, and each
part has nodes that are graded by a sinh away from one feature: the curve's, or the response's. So a
fixed number of nodes serves widths that differ a thousandfold.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from leafwise.curves._doniach import Doniach
from leafwise.curves._profiles import Values, exp_gaussian, namespace
from leafwise.curves._shapes import ExpGaussian, Exponential, Gaussian, Logistic, Peak
from leafwise.curves._splines import Tabulated
from leafwise.curves._steps import Hill, Step
from leafwise.curves._terms import Composite

_NODES, _CELLS = 48, 64
"""In each part: Gauss-Legendre nodes for a smooth response, and cells for a table."""

_PULSES = 12
"""How many earlier ones are added up, where their sum has no closed form."""

_GAUSSIAN_REACH, _DECAY_REACH, _TAIL_REACH = 6.5, 20.0, 1e5
"""In sigmas, decays and half widths. Under 1e-5 of any response's area lies beyond."""

_ONSET = 0.003
"""In the response's width: the finest scale that is looked for where a causal curve begins."""

_LAGS = np.geomspace(1e-15, 1e15, 2048)
"""Where a user's own response is looked for, on both sides of 0: 3% apart, in any unit."""

_LOST = 1e-6
"""The share of such a response's area that is left out at each end."""


class Term(NamedTuple):
    """One term of a curve or of a response, and the function that evaluates it."""

    shape: Any
    at: Callable[[Values], Values]


class Extent(NamedTuple):
    """Where a function changes fastest, over what distance, and the limits of its support."""

    center: Values
    width: Values
    lower: Values = -math.inf
    upper: Values = math.inf


def _extent(shape: Any) -> Extent | None:
    """None, unless the shape is known to have one feature."""
    match shape:
        case Gaussian() | ExpGaussian():
            reach = _GAUSSIAN_REACH * shape.sigma
            tail = _DECAY_REACH / shape.rate if isinstance(shape, ExpGaussian) else 0
            ends = shape.center - reach, shape.center + reach + tail
            return Extent(shape.center, 2 * shape.sigma, *ends)
        case Peak() | Doniach():
            return Extent(shape.center, shape._rough_fwhm() / 2)
        case Step():
            return Extent(shape.center, shape.sigma)
        case Logistic():
            return Extent(shape.center, 2 * shape.width)
        case Hill():
            return Extent(shape.half, shape.half / 2)
        case Tabulated():
            (top, width), (first, last) = shape._cubics.top, shape._cubics.ends
            return Extent(top + shape.shift, width, first + shape.shift, last + shape.shift)
    factors = getattr(shape, "factors", ()) if isinstance(shape, Composite) else ()
    return next(filter(None, map(_extent, factors)), None)


def _response_extent(response: Term, like: Values) -> Extent:
    xp = namespace(like)
    if (found := _extent(response.shape)) is None:
        lags = np.concatenate([-_LAGS[::-1], _LAGS]).astype(like.dtype)
        mass = abs(_constant(response.at(xp.asarray(lags))) * lags)
        passed = xp.cumsum(xp.nan_to_num(mass, posinf=0))
        # The limits lie a step further out, so that they enclose a sharp edge.
        shares = ((_LOST, -1), (0.2, -1), (0.5, 0), (0.8, 0), (1 - _LOST, 1))
        lower, low, middle, high, upper = (
            xp.take(lags, xp.sum(passed < share * passed[-1]) + step, mode="clip")
            for share, step in shares
        )
        found = Extent(middle, high - low, lower, upper)
    reach = _TAIL_REACH * found.width
    return found._replace(
        lower=xp.maximum(found.lower, found.center - reach),
        upper=xp.minimum(found.upper, found.center + reach),
    )


def _constant(values: Values) -> Values:
    return jax.lax.stop_gradient(values) if isinstance(values, jax.Array) else values


def _graded(a: Extent, b: Extent, places: Values) -> Iterator[tuple[Values, Values]]:
    """For each part, the t at these places from 0 to 1 along a new first axis, and its slope.

    The parts meet where their nodes would be equally dense. An integral does not depend on its
    nodes, so they have no derivatives.
    """
    xp = namespace(*a, *b)
    values = xp.broadcast_arrays(*(_constant(xp.asarray(v)) for v in (*a, *b)))
    a, b, dtype = Extent(*values[:4]), Extent(*values[4:]), values[4].dtype
    lower = xp.maximum(a.lower, b.lower)
    upper = xp.maximum(xp.minimum(a.upper, b.upper), lower)
    is_first = a.center <= b.center
    left = [xp.where(is_first, u, v) for u, v in zip(a[:2], b[:2], strict=True)]
    right = [xp.where(is_first, v, u) for u, v in zip(a[:2], b[:2], strict=True)]
    both = a.width + b.width
    gap = xp.maximum(right[0] - left[0], both / _TAIL_REACH)
    cut = xp.clip(left[0] + gap / 2 + (right[1] - left[1]) * (both / (2 * gap)), lower, upper)
    places = places.reshape(-1, *[1] * lower.ndim).astype(dtype)
    for (center, width), ends in ((left, (lower, cut)), (right, (cut, upper))):
        first, last = (xp.arcsinh((end - center) / width) for end in ends)
        grown = xp.exp(first + (last - first) * places)
        t = xp.clip(center + width / 2 * (grown - 1 / grown), *ends)
        yield t, width / 2 * (grown + 1 / grown) * (last - first)


def _by_nodes(a: Extent, b: Extent, integrand: Callable[[Values], Values], effort: int) -> Values:
    nodes, weights = np.polynomial.legendre.leggauss(_NODES * effort)
    t, slopes = zip(*_graded(a, b, (nodes + 1) / 2), strict=True)
    xp, shape = namespace(*t), (-1, *[1] * (t[0].ndim - 1))
    shares = np.tile(weights / 2, 2).reshape(shape).astype(t[0].dtype)
    return (integrand(xp.concatenate(t)) * (xp.concatenate(slopes) * shares)).sum(axis=0)


def _by_cells(
    a: Extent, b: Extent, curve: Term, table: Tabulated, x: Values, effort: int
) -> Values:
    """Each cell has the table's exact mass, so no noise in the table falls between two nodes.

    This is the trapezoidal rule for a Stieltjes integral, with one step of Richardson's.
    """
    (left, _), (right, _) = _graded(a, b, np.linspace(0, 1, _CELLS * effort + 1))
    t = namespace(left).concatenate([left, right[1:]])
    heights, passed = curve.at(t), table._cubics.integral(x - table.shift - t)

    def trapezoids(step: int) -> Values:
        h, p = heights[::step], passed[::step]
        return ((h[1:] + h[:-1]) * (p[:-1] - p[1:])).sum(axis=0) / 2

    return table.amplitude * (4 * trapezoids(1) - trapezoids(2)) / 3


def area(response: Term, like: Values, effort: int) -> Values:
    """The area of one term of a response. `like` is an array of the kind to compute with."""
    if isinstance(response.shape, Tabulated):
        return response.shape.amplitude * response.shape._cubics.area
    if isinstance(response.shape, Peak):
        return response.shape.area
    extent = _response_extent(response, like)
    return _by_nodes(extent, extent, response.at, effort)


def has_closed_form(curve: Any, response: Any, *, causal: bool) -> bool:
    """Whether two shapes have a closed form, and take no nodes."""
    return causal and isinstance(curve, Exponential) and isinstance(response, Gaussian | Tabulated)


def one_pulse(curve: Term, response: Term, x: Values, *, causal: bool, effort: int) -> Values:
    """The integral, with the response as it is. `effort` multiplies the nodes."""
    if has_closed_form(curve.shape, shape := response.shape, causal=causal):
        amplitude, decay = curve.shape.amplitude, curve.shape.decay
        if isinstance(shape, Tabulated):
            return amplitude * shape.amplitude * shape._cubics.decayed(x - shape.shift, 1 / decay)
        scale = amplitude * decay * shape.area
        return scale * exp_gaussian(x - shape.center, shape.sigma, 1 / decay)
    xp, lag = namespace(x), _response_extent(response, x)
    seen = Extent(x - lag.center, lag.width, x - lag.upper, x - lag.lower)
    own = _extent(curve.shape)
    if causal:
        # A power of t has no derivative at 0 itself.
        start = lag.width / _TAIL_REACH**2
        own = own or Extent(0.0, _ONSET * lag.width)
        own = own._replace(lower=xp.maximum(own.lower, start))
    own = own or Extent(seen.center, seen.width)
    if isinstance(response.shape, Tabulated):
        return _by_cells(own, seen, curve, response.shape, x, effort)
    if isinstance(curve.shape, Tabulated) and not causal:
        return one_pulse(response, curve, x, causal=False, effort=effort)
    return _by_nodes(own, seen, lambda t: curve.at(t) * response.at(x - t), effort)


def every_pulse(curve: Term, response: Term, x: Values, period: float, effort: int) -> Values:
    """The same for a causal curve that begins again after each period."""
    xp = namespace(x)
    if isinstance(response.shape, Tabulated):
        first, last = response.shape._cubics.ends
        begin, pulses = first + response.shape.shift, range(math.ceil((last - first) / period))
    else:
        begin, pulses = _response_extent(response, x).center - period / 2, range(1 - effort, effort)
    x = x - period * xp.floor(_constant(x - begin) / period)
    if isinstance(table := response.shape, Tabulated) and isinstance(curve.shape, Exponential):
        scale = curve.shape.amplitude * table.amplitude
        return scale * table._cubics.decayed(x - table.shift, 1 / curve.shape.decay, period)
    recent = sum(
        one_pulse(curve, response, x + k * period, causal=True, effort=effort) for k in pulses
    )
    # By now the response to the start of each older pulse is over.
    x = x + pulses.stop * period
    if isinstance(curve.shape, Exponential):
        latest = one_pulse(curve, response, x, causal=True, effort=effort)
        return recent - latest / xp.expm1(-period / curve.shape.decay)

    def train(t: Values) -> Values:
        lags = period * np.arange(_PULSES * effort, dtype=t.dtype).reshape(-1, *[1] * t.ndim)
        return curve.at(t + lags).sum(axis=0)

    return recent + one_pulse(Term(None, train), response, x, causal=True, effort=effort)
