"""Errors in x: each point's distance from the curve, in units of its two errors.

ODRPACK gives each point a free true x. Those do not interact, so each is solved for here, inside
the residual. The minimum and the covariance are the same, and the fit stays an ordinary one.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

Curve = Callable[[jax.Array], jax.Array]

_MOST_STEPS = 100
"""Newton's method needs under ten, unless its steps must be cut short."""

_LEAST_CURVATURE = 0.1
"""As a share of Gauss-Newton's. Where the distance bends less, Newton's step would be wild."""

_CUT, _REGAIN = 0.25, 2.0
"""What a point's step is multiplied by after one that failed, and one that helped."""

_CHORDS = 12
"""How many straight pieces stand for the curve on each side of a point, to find its nearest arc."""


class _Nearest(NamedTuple):
    """Each point's shift in x, in its errors, and the squared distance and next step there."""

    shift: jax.Array
    cost: jax.Array
    step: jax.Array
    decrement: jax.Array


class _Chords(NamedTuple):
    """The miss in y at the end of a polygon, and its nearest shift and squared distance."""

    miss: jax.Array
    shift: jax.Array
    cost: jax.Array


def _where(is_better: jax.Array, new: _Nearest, old: _Nearest) -> _Nearest:
    return _Nearest(*(jnp.where(is_better, a, b) for a, b in zip(new, old, strict=True)))


def distances(
    curve: Curve, frozen: Curve, x: jax.Array, y: jax.Array, sigma: jax.Array, x_sigma: jax.Array
) -> jax.Array:
    """Signed distances, with exact first derivatives. `frozen` is the curve with no gradient."""
    eps = float(np.finfo(x.dtype).eps)

    def sloped(at: jax.Array) -> tuple[jax.Array, jax.Array]:
        value, slope = jax.jvp(frozen, (at,), (x_sigma,))
        return (value - y) / sigma, jnp.where(x_sigma > 0, slope, 0) / sigma

    def newton_at(shift: jax.Array) -> _Nearest:
        (miss, slope), (_, second) = jax.jvp(sloped, (x + x_sigma * shift,), (x_sigma,))
        curvature, gradient = 1 + slope**2, miss * slope + shift
        step = -gradient / jnp.fmax(curvature + miss * second, _LEAST_CURVATURE * curvature)
        return _Nearest(shift, miss**2 + shift**2, step, -step * gradient)

    def is_unfinished(state: tuple[_Nearest, jax.Array, int]) -> jax.Array:
        best, share, count = state
        return jnp.any(share**2 * best.decrement > eps * (1 + best.cost)) & (count < _MOST_STEPS)

    def improve(state: tuple[_Nearest, jax.Array, int]) -> tuple[_Nearest, jax.Array, int]:
        best, share, count = state
        trial = newton_at(best.shift + share * best.step)
        helps = trial.cost < best.cost
        share = jnp.where(helps, jnp.minimum(_REGAIN * share, 1), _CUT * share)
        return _where(helps, trial, best), share, count + 1

    def on_chords(reach: jax.Array) -> jax.Array:
        """The shift, from 0 to `reach`, that is nearest on a polygon drawn through the curve."""
        run = reach / _CHORDS

        def extend(i: jax.Array, state: _Chords) -> _Chords:
            miss = (frozen(x + x_sigma * run * (i + 1)) - y) / sigma
            rise = miss - state.miss
            share = jnp.clip(-(i * run**2 + state.miss * rise) / (run**2 + rise**2), 0, 1)
            shift = run * (i + share)
            cost = shift**2 + (state.miss + share * rise) ** 2
            shift = jnp.where(cost < state.cost, shift, state.shift)
            return _Chords(miss, shift, jnp.fmin(cost, state.cost))

        first = _Chords((frozen(x) - y) / sigma, jnp.zeros_like(x), jnp.full_like(x, jnp.inf))
        last: _Chords = jax.lax.fori_loop(0, _CHORDS, extend, first)
        return last.shift

    def try_side(best: _Nearest, side: jax.Array) -> tuple[_Nearest, None]:
        # No shift longer than the distance already found can be nearer.
        start = newton_at(on_chords(side * jnp.sqrt(best.cost)))
        trial = jax.lax.while_loop(is_unfinished, improve, (start, jnp.ones_like(x), 0))[0]
        return _where((side == 0) | (trial.cost < best.cost), trial, best), None

    # Newton's method finds only the nearest point of one arc, and a peak has a flank on each side.
    nothing = _Nearest(*[jnp.zeros_like(x)] * len(_Nearest._fields))
    best = jax.lax.scan(try_side, nothing, jnp.array([0, -1, 1], x.dtype))[0]
    # The cost cannot see an error in the shift below the root of eps; a small last step mends it.
    shift = best.shift + jnp.where(best.decrement <= eps**0.5 * (1 + best.cost), best.step, 0)
    at = x + x_sigma * shift
    slope = sloped(at)[1]
    return ((y - curve(at)) / sigma + slope * shift) / jnp.sqrt(1 + slope**2)
