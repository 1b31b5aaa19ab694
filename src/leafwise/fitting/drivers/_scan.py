"""Which fits are worth a scan for a better start, and that scan for some rows at a time."""

import functools

import numpy as np

from leafwise.fitting.drivers._fits import Fits
from leafwise.fitting.drivers._task import Task
from leafwise.fitting.evaluators import CostFunction
from leafwise.fitting.objectives import Remainder
from leafwise.solvers import (
    NEGLIGIBLE,
    SCAN_POINTS,
    Array,
    Curvature,
    NormalEquations,
    Scan,
    detects_little,
    is_lost,
    on_bound,
    or_one,
    take,
)

MAX_ENTRIES = 2**22
"""How many entries the matrices of the points that are scanned together may have in all."""


def is_worth_scanning(task: Task, function: CostFunction, fits: Fits) -> Array:
    """Which fits are lost: they are slow, have failed, or have converged on a flat place."""
    state = fits.state
    tolerances = function.tolerances(state)
    is_flat = (fits.axes.kinds != Curvature.DETERMINED).sum(axis=0) > task.idle.sum()
    is_flat |= detects_little(state, fits.free_axes, function.geometry_of(fits.rows), tolerances)
    is_worth = is_lost(state, is_flat, task.criteria, tolerances) & task.is_small
    is_worth &= function.block.residual_scale[fits.rows] == 1
    if task.source.count > 1 and (lanes := np.flatnonzero(is_worth)).size:
        # A batch has many rows with nothing in them, and a scan costs a hundred fits.
        state, start, variance = take((state, fits.start, tolerances.variance), lanes)
        left = function.remainder(fits.rows[lanes], state.x)
        # A likelihood has no residuals to judge by, but a start in the wrong unit is blind.
        at_start = NormalEquations.quadratic(function.bordered(fits.rows[lanes], start))
        effect = at_start.scale * or_one(task.geometry.size(start))
        is_blind = ~(effect**2 > NEGLIGIBLE * variance) & ~task.idle
        is_unknown = (left == Remainder.UNKNOWN) & is_blind.any(axis=0)
        # A bound explains a flat place.
        is_unknown &= ~on_bound(state.x, function.geometry_of(fits.rows[lanes])).any(axis=0)
        is_worth[lanes] = (left == Remainder.SIGNAL) | is_unknown
    return is_worth


def scanned(task: Task, function: CostFunction, rows: Array, start: Array) -> Array:
    """The best point of a scan around each start."""
    together = max(1, MAX_ENTRIES // (SCAN_POINTS * len(start) ** 2))
    pieces = np.split(np.arange(len(rows)), range(together, len(rows), together))
    return np.hstack([_swept(task, function, rows[some], start[:, some]) for some in pieces])


def _swept(task: Task, function: CostFunction, rows: Array, start: Array) -> Array:
    def bordered(points: Array) -> Array:
        return function.bordered(np.resize(rows, points.shape[1]), points)

    places = task.abscissae(function, rows)
    return Scan(bordered, functools.partial(function.inside, rows), task.geometry, task.idle).best(
        start, places
    )
