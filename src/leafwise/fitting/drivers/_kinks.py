"""Tell a minimum from a stall where the quadratic misleads: on a kink, or where `J` vanishes.

There no step works, yet the gain stays large. If some average of the gradients close by is zero,
the point is a minimum; if not, the smallest average points along the kink, and downhill
(Lemaréchal's and Wolfe's bundle methods, 1975).
"""

import numpy as np

from leafwise.fitting.drivers._probes import OF_NEWTON_STEP, restarted, significant
from leafwise.fitting.drivers._search import Search, Stopped
from leafwise.programs import has_corners
from leafwise.solvers import Array, Curvature, Status, take, total, transposed, weighted

MAX_COORDINATES = 32
"""Each gradient takes a Jacobian at many points, which is too slow for more."""

MAX_GRADIENTS = 12
"""Kinks that meet at a minimum take one gradient each. More are seldom resolved by adding more."""


def cross_kinks(search: Search, rows: Array, stopped: Stopped) -> tuple[Array, Stopped]:
    """Find that stalled fits have converged, or carry on along their kinks."""
    is_stalled = stopped.state.status == Status.STALLED
    # Closing in on a kink looks like creeping after noise.
    if (is_slow := stopped.state.status == Status.WEAK_SIGNAL).any():
        is_stalled |= is_slow & has_corners(search.task.traced)
    lanes = np.flatnonzero(is_stalled)
    if not lanes.size or search.task.chart.size > MAX_COORDINATES:
        return lanes[:0], stopped
    x, status = stopped.state.x.copy(), stopped.state.status.copy()
    x[:, lanes], is_minimum = _bundle(search, rows[lanes], take(stopped, lanes))
    status[lanes[is_minimum]] = Status.CONVERGED
    return restarted(search, rows, stopped._replace(state=stopped.state._replace(status=status)), x)


def _bundle(search: Search, rows: Array, stopped: Stopped) -> tuple[Array, Array]:
    """A lower point for each fit if one was found, and which fits are at a minimum."""
    state, (directions, kinds) = stopped.state, stopped.loose
    directions = np.where(kinds == Curvature.DETERMINED, directions, 0)
    small, best = significant(search, state), state.x.copy()
    bundle = weighted(directions, state.at.gradient)[None]
    # Without curvature there is no measure of how small a gradient is.
    unmeasured = (state.at.scale == 0) & (state.at.gradient != 0) & search.movable(state)
    lanes, is_minimum = np.flatnonzero(~unmeasured.any(axis=0)), np.zeros(len(rows), bool)
    for _ in range(MAX_GRADIENTS) if lanes.size else ():
        least = np.stack([_least_average(bundle[..., lane]) for lane in lanes], axis=-1)
        is_minimum[lanes] = total(least**2) <= small[lanes]
        step = -weighted(transposed(directions[..., lanes]), least)
        x, cost = state.x[:, None, lanes], state.at.cost[lanes]
        trials = search.inside((x + step[:, None] * OF_NEWTON_STEP[:, None]).reshape(len(x), -1))
        costs, gradients = search.slope(np.tile(rows[lanes], len(OF_NEWTON_STEP)), trials)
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
        new = np.zeros_like(bundle[:1])
        new[0][:, lanes] = weighted(
            directions[..., lanes], gradients[:, is_close.argmax(axis=0), each]
        )
        # On a plateau the gradient fades, but never turns.
        is_news = total(new[0][:, lanes] * least) < 0
        bundle = np.concatenate([bundle, new])
        lanes = lanes[is_close.any(axis=0) & is_news & ~has_fallen & ~is_minimum[lanes]]
        if not lanes.size:
            break
    return best, is_minimum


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
