"""Which coordinates can still move, and which have reached a limit or lost their effect."""

from leafwise.solvers._arrays import anywhere
from leafwise.solvers._namespace import Array, namespace
from leafwise.solvers._state import Geometry, State
from leafwise.solvers._tolerances import EXACT, CostTolerances

EDGE_GAIN = 1e-11
"""On a log scale, the gradient is all that is left to gain before the edge. Below this many squared
standard errors, the edge has been reached."""

EDGE_FADING = 1e-2
"""A coordinate at an edge has at most this share of the effect that it had on the way there."""

FADED = 1e-6
"""A coordinate left with this share of the effect that it once had has been switched off."""


def on_bound(x: Array, geometry: Geometry) -> Array:
    """Which coordinates lie on a side of their box."""
    return (x <= geometry.lower) | (x >= geometry.upper)


def is_active(state: State, geometry: Geometry) -> Array:
    """Which coordinates a slope holds against a side of their box."""
    x, gradient = state.x, state.at.gradient
    return (x <= geometry.lower) & (gradient > 0) | (x >= geometry.upper) & (gradient < 0)


def at_edge(state: State, geometry: Geometry, tolerances: CostTolerances) -> Array:
    """Which bijectors' coordinates are heading for infinity, with nothing left to gain."""
    xp, at = namespace(state.x), state.at
    pull = xp.abs(at.gradient)
    has_edge = ~xp.where(state.x > 0, geometry.open_above, geometry.open_below) & geometry.curved
    outward = (geometry.logarithmic(state.x) | has_edge) & (at.gradient * state.x <= 0)
    spent = pull <= xp.maximum(EDGE_GAIN * tolerances.variance, tolerances.resolution)
    faded = (at.scale <= EDGE_FADING * state.region.scale) & (state.history.largest_scale > 0)
    # A minimum close to the edge has a Newton step that shrinks. One beyond it never does.
    receding = 2 * pull >= at.scale**2
    return outward & spent & faded & receding


def movable(state: State, geometry: Geometry, tolerances: CostTolerances) -> Array:
    """Which coordinates no bound or edge is holding."""
    return ~(is_active(state, geometry) | geometry.held | at_edge(state, geometry, tolerances))


def free(state: State, geometry: Geometry, tolerances: CostTolerances) -> Array:
    """Which coordinates can move downhill."""
    has_no_slope = (state.at.gradient == 0) & ((state.at.scale == 0) | on_bound(state.x, geometry))
    active: Array = movable(state, geometry, tolerances) & ~has_no_slope
    return active


def is_exact(state: State, tolerances: CostTolerances) -> Array:
    """Whether nothing but rounding is left of the cost."""
    return abs(state.at.cost) <= EXACT * tolerances.floor


def vanished(state: State) -> Array:
    """Which coordinates once affected the cost, and no longer do."""
    has_vanished: Array = (
        (state.history.largest_scale > 0) & (state.at.scale == 0) & (state.at.gradient == 0)
    )
    return has_vanished


def switched_off(state: State, geometry: Geometry) -> Array:
    """Which coordinates have all but lost the effect that they once had."""
    largest = state.history.largest_scale
    return (state.at.scale <= FADED * largest) & (largest > 0) & ~geometry.held


def run_off(state: State, geometry: Geometry, tolerances: CostTolerances) -> Array:
    """Which coordinates have gone so far that they no longer affect the cost."""
    edge = at_edge(state, geometry, tolerances)
    # A parameter on a limit, such as an amplitude of zero, may rightly switch others off.
    excused = anywhere(on_bound(state.x, geometry) | edge | geometry.held) | is_exact(
        state, tolerances
    )
    endless = namespace(state.x).where(state.x > 0, geometry.open_above, geometry.open_below)
    return (vanished(state) & ~excused | edge & endless) & ~geometry.held


def below_rounding(state: State, geometry: Geometry, tolerances: CostTolerances) -> Array:
    """Which coordinates of an exact fit have come to matter less than its rounding.

    A flat spectrum is fitted by a peak of height 1e-17, whose position means nothing.
    """
    scale = state.at.scale
    slight = (scale * geometry.size(state.x)) ** 2 <= EXACT**2 * tolerances.floor
    faded = scale <= geometry.eps**0.5 * state.history.largest_scale
    is_below: Array = tolerances.is_least & slight & faded & ~at_edge(state, geometry, tolerances)
    return is_below
