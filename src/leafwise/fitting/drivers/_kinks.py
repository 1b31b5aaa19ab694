"""Tell a minimum from a stall where the quadratic misleads: on a kink, or where `J` vanishes.

There no step works, yet the Newton decrement stays large. If some average of the gradients close by
is zero, the point is a minimum; if not, the smallest average points along the kink, and downhill
(Lemaréchal's and Wolfe's bundle methods, 1975).
"""

from typing import NamedTuple

import numpy as np

from leafwise.fitting.drivers._fits import Fits
from leafwise.fitting.drivers._task import Task
from leafwise.fitting.evaluators import CostFunction
from leafwise.programs import has_corners
from leafwise.solvers import Array, Curvature, Status, movable, total, transposed, weighted

OF_NEWTON_STEP = 4.0 ** -np.arange(28)
"""Shares of a Newton step, down to its last digit."""

MAX_COORDINATES = 32
"""Each gradient takes a Jacobian at many points, which is too slow for more unless it is cheap."""

MAX_GRADIENTS = 12
"""Kinks that meet at a minimum take one gradient each. More are seldom resolved by adding more."""


class Bundle(NamedTuple):
    """For each fit, a lower point or else its own, and whether it is at a minimum."""

    lowest: Array
    is_minimum: Array


def may_be_on_kink(task: Task, fits: Fits) -> Array:
    """Which fits the gradients around them can tell more about."""
    is_stalled = fits.state.status == Status.STALLED
    # Closing in on a kink looks like creeping after noise.
    if (is_slow := fits.state.status == Status.WEAK_SIGNAL).any():
        is_stalled |= is_slow & has_corners(task.traced.jaxpr)
    is_affordable = task.is_cheap or task.chart.size <= MAX_COORDINATES
    return is_stalled & (is_affordable and not task.options.is_first_order)


def bundle(function: CostFunction, fits: Fits) -> Bundle:
    """Gather gradients around each fit until they balance, or show a way down."""
    rows, state, (directions, kinds) = fits.rows, fits.state, fits.free_axes
    directions = np.where(kinds == Curvature.DETERMINED, directions, 0)
    tolerances = function.tolerances(state)
    small, best = tolerances.significant, state.x.copy()
    gathered = weighted(directions, state.at.gradient)[None]
    # Without curvature there is no measure of how small a gradient is.
    unmeasured = (state.at.scale == 0) & (state.at.gradient != 0)
    unmeasured &= movable(state, function.geometry, tolerances)
    lanes, is_minimum = np.flatnonzero(~unmeasured.any(axis=0)), np.zeros(len(rows), bool)
    for _ in range(MAX_GRADIENTS) if lanes.size else ():
        least = np.stack([_least_average(gathered[..., lane]) for lane in lanes], axis=-1)
        is_minimum[lanes] = total(least**2) <= small[lanes]
        step = -weighted(transposed(directions[..., lanes]), least)
        x, cost = state.x[:, None, lanes], state.at.cost[lanes]
        trials = function.inside((x + step[:, None] * OF_NEWTON_STEP[:, None]).reshape(len(x), -1))
        costs, gradients = function.slope(np.tile(rows[lanes], len(OF_NEWTON_STEP)), trials)
        trials, gradients = (
            a.reshape(len(x), len(OF_NEWTON_STEP), -1) for a in (trials, gradients)
        )
        falls = np.nan_to_num(cost - costs.reshape(len(OF_NEWTON_STEP), -1), nan=-np.inf)
        each = np.arange(len(lanes))
        has_fallen = falls.max(axis=0) > small[lanes]
        best[:, lanes[has_fallen]] = trials[:, falls.argmax(axis=0), each][:, has_fallen]
        is_minimum[lanes[has_fallen]] = False
        # A gradient counts if the cost there, and its tangent's height here, are close to ours.
        errors = np.abs(falls) + np.abs(falls - 2 * total(gradients * (x - trials)))
        is_close = errors <= small[lanes]
        new = np.zeros_like(gathered[:1])
        new[0][:, lanes] = weighted(
            directions[..., lanes], gradients[:, is_close.argmax(axis=0), each]
        )
        # On a plateau the gradient fades, but never turns.
        is_news = total(new[0][:, lanes] * least) < 0
        gathered = np.concatenate([gathered, new])
        lanes = lanes[is_close.any(axis=0) & is_news & ~has_fallen & ~is_minimum[lanes]]
        if not lanes.size:
            break
    return Bundle(best, is_minimum)


def _least_average(vectors: Array) -> Array:
    """The shortest weighted average of a matrix's rows."""
    from scipy import optimize

    lengths = np.linalg.norm(vectors, axis=1)
    if not (np.isfinite(lengths).all() and lengths.all()):
        return vectors[0] * lengths.all()
    # Lawson and Hanson's least-distance problem, with columns of like size.
    matrix = np.vstack([vectors.T, np.full(len(vectors), lengths.min())]) / lengths
    weights = (
        optimize.nnls(matrix, np.eye(len(matrix))[-1], maxiter=100 * len(vectors))[0] / lengths
    )
    return weights @ vectors / weights.sum()
