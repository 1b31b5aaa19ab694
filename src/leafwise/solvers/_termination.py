"""Stop, reset the trust region, or carry on.

Distance is measured by the gain, the fall in cost that a full Newton step promises, which is the
square of that step's length in standard errors.
"""

from leafwise.solvers._arrays import Array, anywhere, choose, namespace, total
from leafwise.solvers._noise import NEGLIGIBLE, CostKind, Noise
from leafwise.solvers._quadratic import Algebra, Damped
from leafwise.solvers._state import History, Limits, Region, State, Stop, Trial

SHRINKING = 0.7
"""Steps too small to show in the cost are still progress while they cut the gain to this share."""

WAKING = 4
"""Nor are they idle while each promises this many times more than the last, as the region grows."""

PATIENCE = 5
"""How many idle steps show that no step works. They shrink the region a thousandfold."""

STALE = 10
"""A scale this many times a coordinate's present one is left over from somewhere else."""

REVIEW_STEPS = 16
"""How often progress is reviewed: enough steps for the region to recover from a few rejections."""

WORTHLESS = 2e-2
"""A fall between reviews that is below this share of a squared standard error changes no
conclusion. If it is also below this share of the gain, the optimum is too far off to be reached."""

FAINT_STEPS = 32
"""Beyond this many steps, ever more is expected of a fit with a part that is as faint as the noise.
The residuals bend its cost as much as the model does, so its steps zigzag for ever."""

UNDAMPED = 1e-8
"""Less damping than this does not make up for the digits that the normal equations lose."""


def note_progress(before: State, after: State, accepted: Array, gain: Array, noise: Noise) -> State:
    """Count the steps that have achieved nothing measurable."""
    xp, history, promised = namespace(after.x), after.history, abs(before.trial.predicted)
    fell = before.history.lowest_cost - history.lowest_cost > noise.resolution
    progress = fell | (gain < SHRINKING * history.best_gain)
    waking = accepted & (after.trial.predicted > WAKING * promised)
    idle = xp.where((promised <= noise.resolution) & ~waking, history.idle + 1, history.idle)
    history = history._replace(
        best_gain=xp.where(progress, gain, history.best_gain), idle=xp.where(progress, 0, idle)
    )
    return after._replace(history=history)


def conclude(
    algebra: Algebra,
    kind: CostKind,
    state: State,
    limits: Limits,
    free: Array,
    newton: Damped,
    noise: Noise,
) -> State:
    """The state with its verdict."""
    xp, gain, history = namespace(state.x), newton.gain, state.history
    ill_conditioned = ~(newton.condition <= limits.most_condition)
    stuck = history.idle >= xp.where(gain <= noise.floor, 1, PATIENCE)
    stuck |= ~xp.isfinite(state.trial.predicted)
    review = state.steps % REVIEW_STEPS == 0
    hopeless = review & _is_hopeless(kind, state, free, gain, noise)
    converged = _is_near(kind, state, limits, free, newton, noise)
    converged |= (stuck | hopeless) & _is_as_near_as_can_be(limits, gain, noise)

    # Scales left over from a far start can make live directions look flat, or block them.
    stale = anywhere(free & (state.region.scale > STALE * state.at.scale) & (state.at.scale > 0))
    fell = history.reset_cost - state.at.cost > STALE * noise.resolution
    reset = converged & stale & ill_conditioned | stuck & ~converged & fell

    stop = xp.where(state.steps >= limits.max_steps, Stop.MAX_STEPS, Stop.RUNNING)
    verdict = xp.where(converged, Stop.CONVERGED, xp.where(stuck, Stop.STALLED, Stop.WEAK_SIGNAL))
    ending = (converged | stuck | hopeless) & ~reset
    stop = xp.where(ending, verdict, stop)
    if not algebra.is_accurate:
        unsure = ill_conditioned & (converged | stuck | ~(state.region.damping > UNDAMPED))
        stop, reset = xp.where(unsure, Stop.NEEDS_ACCURACY, stop), reset & ~unsure
    reviewed = review & (stop == Stop.RUNNING)
    history = history._replace(review_cost=xp.where(reviewed, state.at.cost, history.review_cost))
    kept = state.region, state.trial, history
    region, trial, history = choose(reset, _reset(state, history), kept)
    return state._replace(region=region, trial=trial, history=history, stop=stop.astype(gain.dtype))


def _is_near(
    kind: CostKind, state: State, limits: Limits, free: Array, newton: Damped, noise: Noise
) -> Array:
    """Whether the optimum is within the tolerance."""
    # Any gradient left over bends a flat direction of a Hessian, and would hide it. The bend is
    # about the root of the gain, and must be well below what is taken for rounding.
    spent = (newton.gain <= limits.eps**1.75 * noise.unit) | (state.history.idle > 0)
    fading = namespace(state.x).where(free, state.region.scale / state.at.scale, 0).max(axis=0)
    settled = kind.curvature_is_settled(newton.condition + fading**2) | spent
    return (newton.gain <= limits.tolerance**2 * noise.unit) & settled


def _is_as_near_as_can_be(limits: Limits, gain: Array, noise: Noise) -> Array:
    """Whether a fit that can get no further is at its optimum for every purpose."""
    # An exact fit has no standard errors. It is near if it keeps two thirds of its digits.
    return (gain <= NEGLIGIBLE * noise.unit) | (gain <= noise.floor * limits.eps ** (-2 / 3))


def _is_hopeless(kind: CostKind, state: State, free: Array, gain: Array, noise: Noise) -> Array:
    """Whether the fit is creeping after a gain that noise alone could offer."""
    xp = namespace(gain)
    fall = state.history.review_cost - state.at.cost
    chance = kind.chance_gain(state)
    # One coordinate that noise could explain is common, as an offset. Two are a height and a shape.
    is_faint = free & ((state.x * state.at.scale) ** 2 <= chance)
    impatience = (state.steps / FAINT_STEPS) ** 2
    expected = impatience * xp.maximum(gain, NEGLIGIBLE * noise.unit)
    expected = xp.where((total(is_faint * 1.0) >= 2) & (impatience > 1), expected, gain)
    slow = (fall < WORTHLESS * noise.unit) & (fall < WORTHLESS * expected)
    return slow & (fall > noise.resolution) & (gain <= chance)


def _reset(state: State, history: History) -> tuple[Region, Trial, History]:
    xp = namespace(state.x)
    zero = xp.zeros_like(state.steps)
    return (
        Region(state.at.scale, zero + xp.nan, zero),
        Trial(state.x, zero, state.trial.blocked),
        history._replace(idle=zero, reset_cost=state.at.cost),
    )
