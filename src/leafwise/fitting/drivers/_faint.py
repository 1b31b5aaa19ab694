"""End the slow rows of a batch whose parts only cancel each other.

A very broad peak and the line beneath it can grow together for thousands of steps, to follow a bend
in the noise. Each alone is large, so only the covariance shows that none of them means anything.
"""

import numpy as np

from leafwise.fitting.drivers._search import Search, Stopped
from leafwise.fitting.objectives import Remainder
from leafwise.solvers import RUNNING, Array, Curvature, Status, norm, put, take, total, weighted

DETECTED = 3.0
"""A coordinate within this many standard errors of zero has not been detected."""

LITTLE_GAIN = 0.25
"""In squared standard errors. A fit this close to its promised minimum can change no conclusion."""


def give_up(search: Search, rows: Array, stopped: Stopped) -> tuple[Array, Stopped]:
    """Stop slow fits that leave only noise, have little to gain, and detect few coordinates."""
    lanes = np.flatnonzero(stopped.state.status == RUNNING)
    if not lanes.size or search.task.problem.inputs.rows is None:
        return lanes[:0], stopped
    state, (directions, kinds) = take((stopped.state, stopped.loose), lanes)
    unit, is_determined = search.tolerances(state).variance, kinds == Curvature.DETERMINED
    gain = total(weighted(np.where(is_determined, directions, 0), state.at.gradient) ** 2)
    errors = norm(np.where(is_determined, directions, 0), axis=1) * np.sqrt(unit)
    is_moving = search.movable(state) & (state.at.scale > 0)
    is_detected = is_moving & (search.geometry.size(state.x) > DETECTED * errors)
    is_faint = (gain <= LITTLE_GAIN * unit) & (2 * is_detected.sum(axis=0) < is_moving.sum(axis=0))
    if (lanes := lanes[is_faint]).size:
        lanes = lanes[search.remainder(rows[lanes], state.x[:, is_faint]) == Remainder.NOISE]
    status = put(stopped.state.status, lanes, Status.WEAK_SIGNAL)
    return lanes[:0], stopped._replace(state=stopped.state._replace(status=status))
