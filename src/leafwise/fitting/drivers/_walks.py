"""Walk out from where a traced fit has stopped, to see whether the cost itself rises.

Derivatives cannot tell a minimum from a plateau, or from a fall of third order. Each walk ends at
the first rise, so at an ordinary minimum all of them take one step.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.fitting.drivers._full_hessian import Shape
from leafwise.fitting.drivers._traced_cost import TracedCost
from leafwise.solvers import (
    NEGLIGIBLE,
    Curvature,
    Geometry,
    State,
    StoppingCriteria,
    SumOfSquares,
    is_active,
    matmul,
    or_one,
)

MIXTURES = 4
"""How many mixtures of the doubtful directions are tried."""

STRIDE = 4.0
"""Each point is this many times further than the last: close enough for one to land in a dip."""

POINTS = 18
"""From a fiftieth of a standard error to more than any signal-to-noise ratio, or from a millionth
of a coordinate to ten thousand times it."""

OF_OWN_SIZE = STRIDE**-10
"""The first step of a coordinate that has no effect, and so no standard error."""

BLIND_POINTS = 112
"""For a coordinate that is zero as well, so that nothing tells its unit: 1e-34 to 1e33."""

BLIND_STEP = STRIDE ** -(BLIND_POINTS // 2)

SHALLOW = STRIDE**-4
"""A walk downhill starts this much closer, since the dip beside a saddle may be slight."""

MEASURABLE = 10
"""A change in cost of this many times its resolution is not rounding."""


class Findings(NamedTuple):
    """What the walks met.

    Attributes:
        x: The lowest point, which is where they began unless the cost `has_fallen`.
        is_confined: Whether no coordinate can wander off without the cost rising.
    """

    x: jax.Array
    has_fallen: jax.Array
    is_confined: jax.Array


class _Walks(NamedTuple):
    """One entry, or one row, for each walk. It has ended when no points are `left`."""

    step: jax.Array
    left: jax.Array
    lowest: jax.Array
    best: jax.Array
    has_risen: jax.Array
    was_finite: jax.Array


def walk_out(
    cost: TracedCost,
    state: State,
    geometry: Geometry,
    criteria: StoppingCriteria,
    shape: Shape,
    is_wanted: jax.Array,
) -> Findings:
    """Walk both ways along each coordinate, each doubtful axis, and some mixtures of them."""
    x, here, kind = state.x, state.at.cost, SumOfSquares()
    tolerances = kind.tolerances(state, geometry, criteria)
    # A fall within the tolerance is no news, unless it leads off a saddle.
    slight = jnp.maximum(NEGLIGIBLE, criteria.tolerance**2) * tolerances.variance
    least_fall = jnp.where(shape.along(Curvature.DOWNHILL).any(), 0, slight)
    reach = 2 * jnp.sqrt(jnp.maximum(slight, MEASURABLE * tolerances.resolution))
    # The slope on a bound may be all but infinite, so it tells neither how far off a rise is, nor
    # the rounding there.
    pressed = is_active(state, geometry) & ~geometry.held & (geometry.lower < geometry.upper)
    steps, points = _first_steps(state, geometry, shape, reach, pressed)
    scale = jnp.where(pressed, 0, state.at.scale)
    away = state._replace(at=state.at._replace(scale=scale))

    def advance(walks: _Walks) -> _Walks:
        trials = cost.rounded(jnp.clip(x + walks.step, geometry.lower, geometry.upper))
        costs = jax.vmap(cost.at)(trials)
        # Far along a flat direction, rounding alone moves the cost.
        there = jax.vmap(lambda x: kind.tolerances(away._replace(x=x), geometry, criteria))(trials)
        rounding = MEASURABLE * jnp.maximum(there.resolution, tolerances.resolution)
        counts = (walks.left > 0) & jnp.isfinite(trials).all(axis=1) & ~jnp.isnan(costs)
        falls = counts & (costs < walks.lowest - jnp.maximum(least_fall, rounding))
        rises = counts & (costs > here + jnp.maximum(NEGLIGIBLE * tolerances.variance, rounding))
        is_spent = rises | (walks.lowest < here) & ~falls
        return _Walks(
            step=walks.step * STRIDE,
            left=jnp.where(is_spent, 0, walks.left - 1),
            lowest=jnp.where(falls, costs, walks.lowest),
            best=jnp.where(falls[:, None], trials, walks.best),
            has_risen=walks.has_risen | rises,
            was_finite=walks.was_finite | counts,
        )

    steps = jnp.concatenate([steps, -steps])
    is_open = ((steps > 0) & (x < geometry.upper) | (steps < 0) & (x > geometry.lower)).any(axis=1)
    left, never = jnp.where(is_wanted & is_open, jnp.tile(points, 2), 0), jnp.zeros_like(is_open)
    start = _Walks(
        steps, left, jnp.full(len(steps), here), jnp.broadcast_to(x, steps.shape), never, never
    )
    walks = jax.lax.while_loop(lambda walks: (walks.left > 0).any(), advance, start)
    lowest = jnp.argmin(walks.lowest)
    is_confined = (_is_confined(walks, geometry) | shape.at_rest).all()
    return Findings(walks.best[lowest], walks.lowest[lowest] < here, is_confined)


def _first_steps(
    state: State, geometry: Geometry, shape: Shape, reach: jax.Array, pressed: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Steps as rows, the coordinates first, and how many points each walk may take.

    `reach` is the root of the change in cost that a first step aims for.
    """
    scale, size, count = state.at.scale, geometry.size(state.x), len(state.x)
    is_inert = (scale == 0) & ~shape.at_rest
    is_blind = is_inert & (size == 0)
    guessed = jnp.where(is_blind, BLIND_STEP, OF_OWN_SIZE * size)
    own = jnp.where(is_inert, guessed, reach / or_one(scale))
    own = jnp.where(shape.at_rest, 0, jnp.where(pressed, jnp.maximum(own, BLIND_STEP), own))
    flat = reach * shape.along(Curvature.FLAT)
    axes = flat + SHALLOW * reach * shape.along(Curvature.DOWNHILL)
    # Signs by rank, so that the first few directions meet in every combination.
    number, uneven = np.arange(MIXTURES)[:, None], 1 + np.sin(np.arange(count)) / 2

    def weights(active: jax.Array) -> jax.Array:
        signs = 1 - 2 * (number >> (jnp.cumsum(active) - 1) % 3 & 1)
        return jnp.where(active, signs * uneven, 0)

    among_inert = weights(is_inert) * jnp.where(state.x >= geometry.upper, -own, own)
    among_flat = matmul(weights(flat.any(axis=0)), flat.T)
    mixtures = jnp.where(is_inert.any(), among_inert, among_flat)
    is_long = jnp.concatenate(
        [is_blind | pressed, jnp.zeros(count, bool), is_blind.any().repeat(MIXTURES)]
    )
    steps = jnp.concatenate([jnp.diag(own), axes.T, mixtures])
    return steps, jnp.where(is_long, BLIND_POINTS, POINTS)


def _is_confined(walks: _Walks, geometry: Geometry) -> jax.Array:
    """Which coordinates meet a rise on one side, and on the other a rise or the end of a domain."""
    has_risen, was_finite = (
        flags.reshape(2, -1)[:, : len(geometry.lower)]
        for flags in (walks.has_risen, walks.was_finite)
    )
    is_endless = jnp.stack(
        [
            geometry.open_above & jnp.isinf(geometry.upper),
            geometry.open_below & jnp.isinf(geometry.lower),
        ]
    )
    is_barred = (has_risen | ~is_endless | ~was_finite).all(axis=0)
    return jnp.asarray(is_barred & has_risen.any(axis=0) | (geometry.lower == geometry.upper))
