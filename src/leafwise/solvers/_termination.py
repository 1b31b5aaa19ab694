"""Stop, reset the trust region, or carry on.

Distance is measured by the Newton decrement: the fall in cost that a full Newton step promises,
which is the square of that step's length in standard errors.
"""

from leafwise.solvers._arrays import anywhere, choose, total
from leafwise.solvers._namespace import Array, namespace
from leafwise.solvers._quadratic import Algebra, Damped
from leafwise.solvers._state import Progress, Region, State, StoppingCriteria, Trial
from leafwise.solvers._status import NEEDS_ACCURACY, RUNNING, Status
from leafwise.solvers._tolerances import NEGLIGIBLE, CostKind, CostTolerances

SHRINKING = 0.7
"""Steps too small to show in the cost are still progress while they cut the decrement to this."""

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
conclusion. If it is also below this share of the decrement, the optimum is out of reach."""

FAINT_STEPS = 32
"""Beyond this many steps, ever more is expected of a fit with a part that is as faint as the noise.
The residuals bend its cost as much as the model does, so its steps zigzag for ever."""

UNDAMPED = 1e-8
"""Less damping than this does not make up for the digits that the normal equations lose."""


def note_progress(
    before: State, after: State, accepted: Array, decrement: Array, tolerances: CostTolerances
) -> State:
    """Count the steps that have achieved nothing measurable."""
    xp, history, promised = namespace(after.x), after.history, abs(before.trial.predicted)
    fell = before.history.lowest_cost - history.lowest_cost > tolerances.resolution
    progress = fell | (decrement < SHRINKING * history.least_decrement)
    waking = accepted & (after.trial.predicted > WAKING * promised)
    idle = xp.where((promised <= tolerances.resolution) & ~waking, history.idle + 1, history.idle)
    history = history._replace(
        least_decrement=xp.where(progress, decrement, history.least_decrement),
        idle=xp.where(progress, 0, idle),
    )
    return after._replace(history=history)


def conclude(
    algebra: Algebra,
    kind: CostKind,
    state: State,
    criteria: StoppingCriteria,
    free: Array,
    newton: Damped,
    tolerances: CostTolerances,
) -> State:
    """The state with its verdict."""
    xp, decrement, history = namespace(state.x), newton.decrement, state.history
    ill_conditioned = ~(newton.condition <= criteria.most_condition)
    stuck = history.idle >= xp.where(decrement <= tolerances.floor, 1, PATIENCE)
    stuck |= ~xp.isfinite(state.trial.predicted)
    review = state.steps % REVIEW_STEPS == 0
    hopeless = review & _is_hopeless(kind, state, free, decrement, tolerances)
    converged = _is_near(kind, state, criteria, free, newton, tolerances)
    converged |= (stuck | hopeless) & _is_as_near_as_can_be(criteria, decrement, tolerances)

    # Scales left over from a far start can make live directions look flat, or block them.
    stale = anywhere(free & (state.region.scale > STALE * state.at.scale) & (state.at.scale > 0))
    fell = history.reset_cost - state.at.cost > STALE * tolerances.resolution
    reset = converged & stale & ill_conditioned | stuck & ~converged & fell
    is_unseen = (
        free & (state.at.scale < algebra.least_scale * state.region.scale) & (state.at.scale > 0)
    )
    reset |= (
        review
        & anywhere(is_unseen)
        & fell
        & (decrement > NEGLIGIBLE * tolerances.variance)
        & ~hopeless
    )

    status = xp.where(state.steps >= criteria.max_steps, Status.MAX_STEPS, RUNNING)
    verdict = xp.where(
        converged, Status.CONVERGED, xp.where(stuck, Status.STALLED, Status.WEAK_SIGNAL)
    )
    ending = (converged | stuck | hopeless & (history.perseverance == 0)) & ~reset
    status = xp.where(ending, verdict, status)
    if not algebra.is_accurate:
        # A fit that follows noise often passes a singular place. That counts only at a review.
        matters = review | ~(decrement <= kind.chance_gain(state))
        is_undamped = ~(state.region.damping > UNDAMPED)
        unsure = ill_conditioned & (converged | stuck | is_undamped & matters)
        status, reset = xp.where(unsure, NEEDS_ACCURACY, status), reset & ~unsure
    reviewed = review & (status == RUNNING)
    history = history._replace(review_cost=xp.where(reviewed, state.at.cost, history.review_cost))
    kept = state.region, state.trial, history
    region, trial, history = choose(reset, _reset(state, history), kept)
    return state._replace(
        region=region, trial=trial, history=history, status=status.astype(decrement.dtype)
    )


def _is_near(
    kind: CostKind,
    state: State,
    criteria: StoppingCriteria,
    free: Array,
    newton: Damped,
    tolerances: CostTolerances,
) -> Array:
    """Whether the optimum is within the tolerance."""
    # Any gradient left over bends a flat direction of a Hessian, and would hide it. The bend is
    # about the root of the decrement, and must be well below what is taken for rounding.
    spent = (newton.decrement <= criteria.eps**1.75 * tolerances.variance) | (
        state.history.idle > 0
    )
    fading = namespace(state.x).where(free, state.region.scale / state.at.scale, 0).max(axis=0)
    settled = kind.curvature_is_settled(newton.condition + fading**2) | spent
    is_near: Array = (newton.decrement <= criteria.tolerance**2 * tolerances.variance) & settled
    return is_near


def _is_as_near_as_can_be(
    criteria: StoppingCriteria, decrement: Array, tolerances: CostTolerances
) -> Array:
    """Whether a fit that can get no further is at its optimum for every purpose."""
    # An exact fit has no standard errors. It is near if it keeps two thirds of its digits.
    is_slight: Array = (decrement <= NEGLIGIBLE * tolerances.variance) | (
        decrement <= tolerances.floor * criteria.eps ** (-2 / 3)
    )
    return is_slight


def _is_hopeless(
    kind: CostKind, state: State, free: Array, decrement: Array, tolerances: CostTolerances
) -> Array:
    """Whether the fit is creeping after a gain that noise alone could offer."""
    xp = namespace(decrement)
    fall = state.history.review_cost - state.at.cost
    chance = kind.chance_gain(state)
    # One coordinate that noise could explain is common, as an offset. Two are a height and a shape.
    is_faint = free & ((state.x * state.at.scale) ** 2 <= chance)
    impatience = (state.steps / FAINT_STEPS) ** 2
    expected = impatience * xp.maximum(decrement, NEGLIGIBLE * tolerances.variance)
    expected = xp.where((total(is_faint * 1.0) >= 2) & (impatience > 1), expected, decrement)
    slow = (fall < WORTHLESS * tolerances.variance) & (fall < WORTHLESS * expected)
    return slow & (fall > tolerances.resolution) & (decrement <= chance)


def _reset(state: State, history: Progress) -> tuple[Region, Trial, Progress]:
    xp = namespace(state.x)
    zero = xp.zeros_like(state.steps)
    return (
        Region(state.at.scale, zero + xp.nan, zero),
        Trial(state.x, zero, state.trial.blocked),
        history._replace(idle=zero, reset_cost=state.at.cost),
    )
