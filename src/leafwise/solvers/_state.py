"""What a solver is told about a problem, and what it remembers between steps."""

import math
from typing import NamedTuple

from leafwise.solvers._namespace import ABSENT, Array, namespace
from leafwise.solvers._quadratic import Quadratic
from leafwise.solvers._status import RUNNING


class Geometry(NamedTuple):
    """What is known of each coordinate.

    Attributes:
        held: Which must stay where they start.
        eps: The precision of each.
        curved: Which belong to a bijector.
        logarithmic_from: With `logarithmic_to`, the range in which each acts as the log of a
            distance from an edge.
        open_below: With `open_above`, which reach infinity on that side, and not an edge.
    """

    lower: Array
    upper: Array
    held: Array
    eps: Array
    curved: Array
    logarithmic_from: Array
    logarithmic_to: Array
    open_below: Array
    open_above: Array

    def logarithmic(self, x: Array) -> Array:
        """Which coordinates act as logs at `x`."""
        return (self.logarithmic_from < x) & (x < self.logarithmic_to)

    def size(self, x: Array) -> Array:
        """What each coordinate's rounding is relative to."""
        xp = namespace(x)
        return xp.maximum(xp.abs(x), self.curved)


class StoppingCriteria(NamedTuple):
    """When to stop. Under a trace, each number is a tracer.

    Attributes:
        tolerance: A distance from the optimum, in standard errors.
        eps: The precision of the least precise coordinate.
        underflow: The cost below which terms are lost.
        most_condition: The condition number above which the normal equations are not believed.
        most_variance: The most that moving by one standard error can cost.
    """

    tolerance: float
    max_steps: int
    eps: float
    underflow: float
    most_condition: float
    most_variance: float = math.inf


class Region(NamedTuple):
    """The trust region: steps whose product with `scale` is no longer than `radius`.

    Attributes:
        scale: The largest scale that each coordinate has had since the region was last reset.
        radius: NaN until it is chosen.
        damping: That of the last step.
    """

    scale: Array
    radius: Array
    damping: Array


class Trial(NamedTuple):
    """Where to evaluate next, the fall predicted there, and which coordinates a bound cut short."""

    x: Array
    predicted: Array
    blocked: Array


class Progress(NamedTuple):
    """What tells progress from its absence.

    Attributes:
        least_decrement: The smallest since the cost last fell by more than rounding.
        idle: How many steps since then have been too small to measure.
        reset_cost: The cost when the trust region was last reset.
        review_cost: The cost when progress was last reviewed.
        largest_scale: The largest scale that each coordinate has ever had.
        perseverance: 1 if slow progress is no reason to stop, and otherwise 0.
    """

    first_cost: Array
    lowest_cost: Array
    least_decrement: Array
    idle: Array
    reset_cost: Array
    review_cost: Array
    largest_scale: Array
    perseverance: Array


class State(NamedTuple):
    """A fit in progress. The cost in `at` is NaN until `x` has been evaluated.

    Attributes:
        dof: The residuals less the coordinates, if the cost is a sum of squares.
        distance: How far off the quadratic puts the minimum, in standard errors.
    """

    x: Array
    at: Quadratic
    region: Region
    trial: Trial
    history: Progress
    dof: Array
    steps: Array
    status: Array
    distance: Array


def begin(x: Array, dof: Array | int) -> State:
    """The state before the first evaluation. Its quadratic has no matrix yet."""
    xp = namespace(x)
    nothing, zero = xp.zeros_like(x), xp.zeros_like(x[0])
    unknown, never = zero + xp.nan, zero + xp.inf
    return State(
        x=x,
        at=Quadratic(unknown, nothing, nothing, ABSENT),
        region=Region(nothing, unknown, zero),
        trial=Trial(x, zero, nothing != 0),
        history=Progress(unknown, never, never, zero, never, never, nothing, zero),
        dof=zero + dof,
        steps=zero,
        status=zero + RUNNING,
        distance=unknown,
    )


def resume(state: State) -> State:
    """The same fit, ready to carry on under another algebra."""
    fresh = begin(state.x, state.dof)
    history = state.history._replace(
        least_decrement=fresh.history.least_decrement, idle=fresh.history.idle
    )
    return fresh._replace(region=state.region, history=history, steps=state.steps)


def restart(state: State, x: Array) -> State:
    """The same fit, ready to carry on from `x` with a new trust region."""
    fresh = begin(x, state.dof)
    history = fresh.history._replace(
        first_cost=state.history.first_cost, largest_scale=state.history.largest_scale
    )
    return fresh._replace(history=history, steps=state.steps)


def rescaled(state: State, ratio: Array) -> State:
    """The same fit, ready to carry on with its residuals multiplied by `ratio`."""
    fresh = restart(state, state.x)
    scale = namespace(ratio).nan_to_num(fresh.history.largest_scale * ratio, posinf=0)
    return fresh._replace(history=fresh.history._replace(largest_scale=scale))


def persevere(state: State, lanes: Array) -> State:
    """The same fits, of which the flagged ones will no longer stop for being slow."""
    perseverance = namespace(state.x).maximum(state.history.perseverance, lanes)
    return state._replace(history=state.history._replace(perseverance=perseverance))
