"""Accept or reject a trial, and resize the trust region.

The scaling and the thresholds follow Moré, "The Levenberg-Marquardt algorithm: implementation and
theory" (1978).
"""

from leafwise.solvers._arrays import anywhere, choose, length, or_one, total
from leafwise.solvers._namespace import Array, namespace
from leafwise.solvers._quadratic import Quadratic
from leafwise.solvers._state import Geometry, Region, State
from leafwise.solvers._tolerances import NEGLIGIBLE, CostTolerances

ACCEPT, SHRINK, GROW = 1e-4, 0.25, 0.75
"""The shares of the predicted fall above which a step is taken, below which the region shrinks to
a quarter of that step, and above which it grows to twice that step."""

CAUTION = 0.1
"""The share of the usual first radius which a bounded fit starts with. A bold first step flattens a
component against a bound, from where it seldom recovers."""

NEAR_ZERO = 1e-4
"""A start this small beside the first gradient step says nothing about the parameters' sizes."""


def is_finite(at: Quadratic) -> Array:
    """Whether a step can be computed from here."""
    xp = namespace(at.scale)
    return xp.isfinite(at.cost) & ~anywhere(~xp.isfinite(at.gradient + at.scale))


def judge(
    state: State, found: Quadratic, geometry: Geometry, tolerances: CostTolerances
) -> tuple[State, Array]:
    """The state after evaluating its trial, and whether that was accepted."""
    xp, history, region = namespace(state.x), state.history, state.region
    first = xp.isnan(state.at.cost)
    ratio = _share_of_predicted_fall(state, found, tolerances)
    accepted = first | (ratio > ACCEPT)
    x, at = choose(accepted, (state.trial.x, found), (state.x, state.at))

    taken = length(or_one(region.scale) * (state.trial.x - state.x))
    grown = xp.maximum(region.radius, xp.where(ratio > GROW, 2 * taken, 0))
    radius = xp.where(ratio < SHRINK, xp.minimum(taken, region.radius) / 4, grown)
    radius = xp.where(state.trial.predicted == 0, region.radius, radius)
    scale = xp.maximum(region.scale, at.scale)
    radius = xp.where(radius >= 0, radius, _first_radius(x, at, scale, geometry))
    history = history._replace(
        first_cost=xp.where(xp.isfinite(history.first_cost), history.first_cost, at.cost),
        lowest_cost=xp.minimum(history.lowest_cost, at.cost),
        largest_scale=xp.maximum(history.largest_scale, at.scale),
    )
    region = Region(scale, radius, region.damping)
    steps = xp.where(first, state.steps, state.steps + 1)
    return state._replace(x=x, at=at, region=region, history=history, steps=steps), accepted


def _share_of_predicted_fall(state: State, found: Quadratic, tolerances: CostTolerances) -> Array:
    xp, predicted = namespace(state.x), state.trial.predicted
    # Gradients still measure a fall that rounding hides in the cost itself.
    small = xp.maximum(tolerances.resolution, NEGLIGIBLE * tolerances.variance)
    hidden = (predicted <= small) & (xp.abs(found.cost - state.history.lowest_cost) <= small)
    by_gradients = -total((state.at.gradient + found.gradient) * (state.trial.x - state.x))
    fall = xp.where(hidden, by_gradients, state.at.cost - found.cost)
    return xp.where(is_finite(found) & (predicted > 0), fall / predicted, -1)


def _first_radius(x: Array, at: Quadratic, scale: Array, geometry: Geometry) -> Array:
    """Room to change each parameter by its own size, unless all are near zero."""
    xp = namespace(x)
    own = length(scale * xp.where(geometry.logarithmic(x), 1, x))
    descent = length(at.gradient / or_one(scale))
    is_bounded = anywhere(
        (geometry.upper > geometry.lower)
        & (xp.isfinite(geometry.lower) | xp.isfinite(geometry.upper))
    )
    return xp.where(own > NEAR_ZERO * descent, xp.where(is_bounded, CAUTION * own, own), descent)
