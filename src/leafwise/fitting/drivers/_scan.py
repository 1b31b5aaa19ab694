"""Find a better start for fits that got nowhere, by scanning each coordinate over many decades.

A start in the wrong unit leaves the model flat, or sends it down a valley with no end. Coordinates
on which the residuals depend linearly are solved for at each point of the scan, so that a wrong
amplitude cannot hide a right rate.
"""

import numpy as np

from leafwise.fitting.drivers._fits import Fits
from leafwise.fitting.drivers._task import Task
from leafwise.fitting.evaluators import CostFunction
from leafwise.fitting.objectives import Remainder
from leafwise.solvers import (
    NEGLIGIBLE,
    RUNNING,
    Array,
    Curvature,
    Normal,
    Status,
    or_one,
    project,
    take,
)

_POWERS = np.concatenate([np.arange(1, 17) / 16, np.arange(5, 17) / 4, np.arange(5, 31)])
FACTORS = 10.0 ** np.append(0, np.column_stack([_POWERS, -_POWERS]))
"""Fine near the start, where it is probably about right, and then in decades."""

PLACES, MAX_ARRAYS = 64, 3
"""How many values are tried from each of how many arrays of data, in case one is a position."""

VANTAGES = np.array([1, 1e3, 1e-3])
"""Multiples of the start at which linearity is tested."""

NUDGE = 0.7
"""What a coordinate is multiplied by to test it. Any factor would do that rounds, and is near 1."""

SAME_COLUMN = 1e3
"""Units in the last place by which the column of a linear coordinate may seem to change."""

TIE = 1e-6
"""Projected costs within this share of each other differ by rounding alone."""

SWEEPS = 2
"""The second lets each coordinate answer to what the others found."""

MAX_ENTRIES = 2**22
"""How many entries the matrices of the points that are scanned together may have in all."""


def is_worth_scanning(task: Task, function: CostFunction, fits: Fits) -> Array:
    """Which fits are lost: they are slow, have failed, or have converged on a flat place."""
    state = fits.state
    tolerances = function.tolerances(state)
    is_lost = (task.criteria.max_steps - state.steps >= SWEEPS * len(FACTORS)) & task.is_cheap
    is_lost &= (function.block.residual_scale[fits.rows] == 1) & ~tolerances.is_least
    if not is_lost.any():
        return is_lost
    is_flat = (fits.axes.kinds != Curvature.DETERMINED).sum(axis=0) > task.idle.sum()
    has_failed = np.isin(state.status, (RUNNING, Status.STALLED, Status.WEAK_SIGNAL))
    is_lost &= has_failed | is_flat & (state.status == Status.CONVERGED)
    if task.source.count > 1 and (lanes := np.flatnonzero(is_lost)).size:
        # A batch has many rows with nothing in them, and a scan costs a hundred fits.
        state, start, variance = take((state, fits.start, tolerances.variance), lanes)
        left = function.remainder(fits.rows[lanes], state.x)
        # A likelihood has no residuals to judge by, but a start in the wrong unit is blind.
        at_start = Normal.quadratic(function.bordered(fits.rows[lanes], start))
        effect = at_start.scale * or_one(task.geometry.size(start))
        is_blind = ~(effect**2 > NEGLIGIBLE * variance) & ~task.idle
        is_unknown = (left == Remainder.UNKNOWN) & is_blind.any(axis=0)
        is_lost[lanes] = (left == Remainder.SIGNAL) | is_unknown
    return is_lost


def scanned(task: Task, function: CostFunction, rows: Array, start: Array) -> Array:
    """The best point of a scan around each start."""
    together = max(1, MAX_ENTRIES // ((len(FACTORS) + PLACES * MAX_ARRAYS) * len(start) ** 2))
    pieces = np.split(np.arange(len(rows)), range(together, len(rows), together))
    return np.hstack([_swept(task, function, rows[some], start[:, some]) for some in pieces])


def _swept(task: Task, function: CostFunction, rows: Array, start: Array) -> Array:
    geometry, lanes = task.geometry, np.arange(len(rows))
    is_linear = _linear(task, function, rows, start)
    places = function.block.abscissae(rows, MAX_ARRAYS, PLACES)
    x = function.inside(np.where(is_linear, 0, start))
    # Two zeros in a product hide each other.
    is_zero = (x == 0) & ~is_linear & ~geometry.curved & ~geometry.held
    x = function.inside(np.where(is_zero & (is_zero.sum(axis=0) > 1), 1, x))

    def projected(points: Array) -> tuple[Array, Array]:
        count = points.shape[1] // len(rows)
        bordered = function.bordered(np.tile(rows, count), points)
        return project(bordered, points, np.tile(is_linear, count), function.inside)

    for i in np.tile(np.flatnonzero((~is_linear & ~task.idle).any(axis=1)), SWEEPS):
        if geometry.curved[i]:
            values = x[i] + np.log(FACTORS)[:, None]
        else:
            multiples = np.where(x[i] == 0, 1, x[i]) * FACTORS[:, None]
            values = np.vstack([x[i], start[i], multiples, places])
        points = x[:, None].repeat(len(values), axis=1)
        points[i] = np.where(is_linear[i], x[i], values)
        points = function.inside(points.reshape(len(x), -1))
        costs = projected(points)[0].reshape(len(values), -1)
        lowest = costs.min(axis=0)
        # The first of the best, so that a coordinate with no effect stays where it is.
        x = points[:, (costs <= lowest + TIE * np.abs(lowest)).argmax(axis=0) * len(rows) + lanes]
    return projected(x)[1]


def _linear(task: Task, function: CostFunction, rows: Array, start: Array) -> Array:
    """Coordinates that can all move without changing each other's columns."""
    geometry, close = task.geometry, SAME_COLUMN * task.criteria.eps
    is_flat = ~geometry.curved & ~geometry.held
    # At the start itself a column may be all zeros, which stays so whatever moves.
    x = np.where(is_flat, np.where(start == 0, 1, start) * VANTAGES[:, None, None], start)
    x, rows = function.inside(np.hstack(list(x))), np.tile(rows, len(VANTAGES))
    before = Normal.quadratic(function.bordered(rows, x)).scale
    is_linear = np.zeros(start.shape, bool)
    for i in np.flatnonzero(is_flat):
        tried = np.tile(is_linear, len(VANTAGES))
        tried[i] = True
        moved = function.inside(np.where(tried, NUDGE * x, x))
        after = Normal.quadratic(function.bordered(rows, moved)).scale
        has_changed = (tried & (np.abs(after - before) > close * before)).any(axis=0)
        is_seen = (before[i] > 0) & np.isfinite(before[i] + after[i]) & (moved[i] != x[i])
        has_changed, is_seen = (
            flags.reshape(len(VANTAGES), -1).any(axis=0) for flags in (has_changed, is_seen)
        )
        is_linear[i] = is_seen & ~has_changed
    return is_linear
