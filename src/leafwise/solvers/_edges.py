"""Which coordinates can still move, and which have reached a limit or lost their effect."""

from leafwise.solvers._arrays import Array, anywhere, namespace
from leafwise.solvers._noise import EXACT, Noise
from leafwise.solvers._state import Geometry, State

EDGE_GAIN = 1e-11
"""On a log scale, the gradient is all that is left to gain before the edge. Below this many squared
standard errors, the edge has been reached."""

EDGE_FADING = 1e-2
"""A coordinate at an edge has at most this share of the effect that it had on the way there."""


def on_bound(x: Array, geometry: Geometry) -> Array:
    """Which coordinates lie on a side of their box."""
    return (x <= geometry.lower) | (x >= geometry.upper)


def is_pressed(state: State, geometry: Geometry) -> Array:
    """Which coordinates a slope holds against a side of their box."""
    x, gradient = state.x, state.at.gradient
    return (x <= geometry.lower) & (gradient > 0) | (x >= geometry.upper) & (gradient < 0)


def at_edge(state: State, geometry: Geometry, noise: Noise) -> Array:
    """Which bijectors' coordinates are heading for infinity, with nothing left to gain."""
    xp, at = namespace(state.x), state.at
    pull = xp.abs(at.gradient)
    has_edge = ~xp.where(state.x > 0, geometry.open_above, geometry.open_below) & geometry.curved
    outward = (geometry.logarithmic(state.x) | has_edge) & (at.gradient * state.x <= 0)
    spent = pull <= xp.maximum(EDGE_GAIN * noise.unit, noise.resolution)
    faded = (at.scale <= EDGE_FADING * state.region.scale) & (state.history.largest_scale > 0)
    # A minimum close to the edge has a Newton step that shrinks. One beyond it never does.
    receding = 2 * pull >= at.scale**2
    return outward & spent & faded & receding


def free(state: State, geometry: Geometry, noise: Noise) -> Array:
    """Which coordinates can move downhill."""
    x, gradient = state.x, state.at.gradient
    pressed = (x <= geometry.lower) & (gradient >= 0) | (x >= geometry.upper) & (gradient <= 0)
    inert = (state.at.scale == 0) & (gradient == 0)
    return ~(pressed | inert | geometry.held | at_edge(state, geometry, noise))


def is_exact(state: State, noise: Noise) -> Array:
    """Whether nothing but rounding is left of the cost."""
    return abs(state.at.cost) <= EXACT * noise.floor


def vanished(state: State) -> Array:
    """Which coordinates once affected the cost, and no longer do."""
    return (state.history.largest_scale > 0) & (state.at.scale == 0) & (state.at.gradient == 0)


def run_off(state: State, geometry: Geometry, noise: Noise) -> Array:
    """Which coordinates have gone so far that they no longer affect the cost."""
    edge = at_edge(state, geometry, noise)
    # A parameter on a limit, such as an amplitude of zero, may rightly switch others off.
    excused = anywhere(on_bound(state.x, geometry) | edge | geometry.held) | is_exact(state, noise)
    endless = namespace(state.x).where(state.x > 0, geometry.open_above, geometry.open_below)
    return (vanished(state) & ~excused | edge & endless) & ~geometry.held


def below_rounding(state: State, geometry: Geometry, noise: Noise) -> Array:
    """Which coordinates of an exact fit have come to matter less than its rounding.

    A flat spectrum is fitted by a peak of height 1e-17, whose position means nothing.
    """
    scale = state.at.scale
    slight = (scale * geometry.size(state.x)) ** 2 <= EXACT**2 * noise.floor
    faded = scale <= geometry.eps**0.5 * state.history.largest_scale
    return noise.is_least & slight & faded & ~at_edge(state, geometry, noise)
