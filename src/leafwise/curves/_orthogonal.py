"""Errors in x: each point's distance from the curve, in units of its two errors.

ODRPACK gives each point a free true x. Those do not interact, so each is solved for here, inside
the residual. The minimum and the covariance are the same, and the fit stays an ordinary one.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.errors import LeafwiseValueError

Curve = Callable[[jax.Array], jax.Array]

_MOST_STEPS = 100
"""Newton's method needs under ten, unless its steps must be cut short."""

_LEAST_CURVATURE = 0.1
"""As a share of Gauss-Newton's. Where the distance bends less, Newton's step would be wild."""

_CUT, _REGAIN = 0.25, 2.0
"""What a point's step is multiplied by after one that failed, and one that helped."""


class _Nearest(NamedTuple):
    """Each point's shift in x, in its errors, and the squared distance and next step there."""

    shift: jax.Array
    cost: jax.Array
    step: jax.Array
    gain: jax.Array


def distances(
    curve: Curve, frozen: Curve, x: jax.Array, y: jax.Array, sigma: jax.Array, x_sigma: jax.Array
) -> jax.Array:
    """Signed distances, with exact first derivatives. `frozen` is the curve with no gradient."""
    eps = float(np.finfo(x.dtype).eps)

    def sloped(at: jax.Array) -> tuple[jax.Array, jax.Array]:
        value, slope = jax.jvp(frozen, (at,), (x_sigma,))
        return (value - y) / sigma, jnp.where(x_sigma > 0, slope, 0) / sigma

    def look(shift: jax.Array) -> _Nearest:
        (miss, slope), (_, bend) = jax.jvp(sloped, (x + x_sigma * shift,), (x_sigma,))
        curvature, gradient = 1 + slope**2, miss * slope + shift
        step = -gradient / jnp.fmax(curvature + miss * bend, _LEAST_CURVATURE * curvature)
        return _Nearest(shift, miss**2 + shift**2, step, -step * gradient)

    def is_unsettled(state: tuple[_Nearest, jax.Array, int]) -> jax.Array:
        best, share, count = state
        return jnp.any(share**2 * best.gain > eps * (1 + best.cost)) & (count < _MOST_STEPS)

    def improve(state: tuple[_Nearest, jax.Array, int]) -> tuple[_Nearest, jax.Array, int]:
        best, share, count = state
        trial = look(best.shift + share * best.step)
        helps = trial.cost < best.cost
        best = jax.tree.map(lambda new, old: jnp.where(helps, new, old), trial, best)
        return best, jnp.where(helps, jnp.minimum(_REGAIN * share, 1), _CUT * share), count + 1

    best = jax.lax.while_loop(
        is_unsettled, improve, (look(jnp.zeros_like(x)), jnp.ones_like(x), 0)
    )[0]
    # The cost cannot see an error in the shift below the root of eps; a small last step mends it.
    shift = best.shift + jnp.where(best.gain <= eps**0.5 * (1 + best.cost), best.step, 0)
    at = x + x_sigma * shift
    slope = sloped(at)[1]
    return ((y - curve(at)) / sigma + slope * shift) / jnp.sqrt(1 + slope**2)


def check_pointwise(curve: Curve, x: jax.Array) -> None:
    """Refuse a curve whose value at one point depends on the x of another."""
    mix = (2 + np.sin(np.arange(x.size))).astype(x.dtype)
    slopes = jax.jit(lambda: [jax.jvp(curve, (x,), (t,))[1] for t in (mix, np.ones_like(mix))])()
    mixed, plain = (np.nan_to_num(slope, posinf=0, neginf=0) for slope in slopes)
    if np.abs(mixed / mix - plain).max() > np.finfo(x.dtype).eps ** 0.25 * np.abs(plain).max():
        raise LeafwiseValueError(
            "x_sigma moves each point on its own, but this curve's value at one x depends on the "
            "others, as with x.mean() or a convolution.\n"
            "Compute such things from the data beforehand."
        )
