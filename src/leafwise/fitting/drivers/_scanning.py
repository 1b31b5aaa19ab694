"""Find a better start for fits that got nowhere, by scanning each coordinate over many decades.

A start in the wrong unit leaves the model flat, or sends it down a valley with no end. Coordinates
on which the residuals depend linearly are solved for at each point of the scan, so that a wrong
amplitude cannot hide a right rate (variable projection; Golub and Pereyra, 1973).
"""

import numpy as np

from leafwise.fitting.drivers._reviving import if_lower
from leafwise.fitting.drivers._search import Search, Stopped
from leafwise.fitting.objectives import Remainder
from leafwise.solvers import RUNNING, Array, Curvature, Normal, Status, or_one
from leafwise.tree import is_random_key, plain_numpy

_POWERS = np.concatenate([np.arange(1, 17) / 16, np.arange(5, 17) / 4, np.arange(5, 31)])
FACTORS = 10.0 ** np.append(0, np.column_stack([_POWERS, -_POWERS]))
"""Fine near the start, where it is probably about right, and then in decades."""

PLACES, MAX_ARRAYS = 64, 3
"""How many values are tried from each of how many arrays. The abscissae are usually the first."""

VANTAGES = np.array([1, 1e3, 1e-3])
"""Multiples of the start at which linearity is tested."""

TIE = 1e-6
"""Projected costs within this share of each other differ by rounding and damping alone."""

SWEEPS = 2
"""The second lets each coordinate answer to what the others found."""

SAME_COLUMN = 1e3
"""Units in the last place by which the column of a linear coordinate may seem to change."""

MAX_ROWS = 64
"""How many fits are scanned together, which bounds the memory."""


def scan(search: Search, rows: Array, stopped: Stopped) -> tuple[Array, Stopped]:
    """Once for each lost fit, try again from the best point of a scan around its start."""
    lanes = np.flatnonzero(_is_lost(search, rows, stopped))
    search.may_scan[rows[lanes]] = False
    if lanes.size and search.task.problem.inputs.rows is not None:
        # A batch has many rows with nothing in them, and a scan costs a hundred fits.
        lanes = lanes[search.remainder(rows[lanes], stopped.state.x[:, lanes]) == Remainder.SIGNAL]
    x = stopped.state.x.copy()
    for some in np.split(lanes, range(MAX_ROWS, len(lanes), MAX_ROWS)) if lanes.size else ():
        x[:, some] = _scanned(search, rows[some])
    return if_lower(search, rows, stopped, x)


def _is_lost(search: Search, rows: Array, stopped: Stopped) -> Array:
    state, task = stopped.state, search.task
    can_scan = search.may_scan[rows] & search.is_quick(rows) & ~search.tolerances(state).is_least
    can_scan &= task.criteria.max_steps - state.steps >= SWEEPS * len(FACTORS)
    if not can_scan.any():
        return can_scan
    is_flat = (stopped.axes.kinds != Curvature.DETERMINED).sum(axis=0) > (
        task.held | task.unread
    ).sum()
    is_flat &= state.status == Status.CONVERGED
    return can_scan & (
        is_flat | np.isin(state.status, (RUNNING, Status.STALLED, Status.WEAK_SIGNAL))
    )


def _scanned(search: Search, rows: Array) -> Array:
    x, lanes, geometry = search.start[:, rows], np.arange(len(rows)), search.geometry
    is_linear, places = _linear(search, rows, x), _places(search)
    x = search.inside(np.where(is_linear, 0, x))
    scanned = np.flatnonzero(~is_linear.all(axis=1) & ~search.task.held & ~search.task.unread)
    # Two zeros in a product hide each other.
    is_zero = (x == 0) & ~is_linear & ~geometry.curved & ~geometry.held
    x = search.inside(np.where(is_zero & (is_zero.sum(axis=0) > 1), 1, x))
    for i in np.tile(scanned, SWEEPS):
        values = x[i] + np.log(FACTORS)[:, None]
        if not geometry.curved[i]:
            values = np.where(x[i] == 0, 1, x[i]) * FACTORS[:, None]
            values = np.concatenate(
                [x[None, i], search.start[i, rows][None], values, places.repeat(len(rows), axis=1)]
            )
        trials = x[:, None].repeat(len(values), axis=1)
        trials[i] = values
        trials = search.inside(trials.reshape(len(x), -1))
        tiled = np.tile(rows, len(values)), trials, np.tile(is_linear, len(values))
        costs = _projected(search, *tiled)[0].reshape(len(values), -1)
        lowest = costs.min(axis=0)
        # The first of the best, so that a coordinate with no effect stays where it is.
        x = trials[:, (costs <= lowest + TIE * np.abs(lowest)).argmax(axis=0) * len(rows) + lanes]
    return _projected(search, rows, x, is_linear)[1]


def _places(search: Search) -> Array:
    """Values from the data, as a column. A position, such as a peak's, lies among them."""
    data = (leaf.value for leaf in search.task.problem.data if leaf.axis is None)
    arrays = [
        x
        for x in data
        if np.size(x) > 2
        and np.isrealobj(x)
        and getattr(x, "is_fully_addressable", True)
        and not is_random_key(x)
    ]
    found = [np.zeros(0)]
    for array in arrays[:MAX_ARRAYS]:
        values = np.unique(plain_numpy(array).astype(float))
        values = values[np.isfinite(values)]
        found.append(values[:: max(1, -(-len(values) // PLACES))])
    return np.concatenate(found)[:, None]


def _linear(search: Search, rows: Array, start: Array) -> Array:
    """Coordinates that can all move without changing each other's columns."""
    geometry, close = search.geometry, SAME_COLUMN * search.task.eps
    # At the start itself a column may be all zeros, which stays so whatever moves.
    x = np.where(
        geometry.curved | geometry.held,
        start,
        np.where(start == 0, 1, start) * VANTAGES[:, None, None],
    )
    x, rows = search.inside(np.concatenate(x, axis=1)), np.tile(rows, len(VANTAGES))
    before = Normal.quadratic(search.bordered(rows, x)).scale
    is_linear = np.zeros(start.shape, bool)
    for i in np.flatnonzero(~geometry.curved[:, 0] & ~search.task.held):
        tried = np.tile(is_linear, len(VANTAGES))
        tried[i] = True
        moved = search.inside(np.where(tried, 0.7 * x, x))
        after = Normal.quadratic(search.bordered(rows, moved)).scale
        has_changed = (tried & (np.abs(after - before) > close * before)).any(axis=0)
        is_seen = (before[i] > 0) & np.isfinite(before[i] + after[i]) & (moved[i] != x[i])
        has_changed, is_seen = (
            flags.reshape(len(VANTAGES), -1).any(axis=0) for flags in (has_changed, is_seen)
        )
        is_linear[i] = is_seen & ~has_changed
    return is_linear


def _projected(search: Search, rows: Array, x: Array, is_linear: Array) -> tuple[Array, Array]:
    """The cost with the linear coordinates at their best, and that point."""
    bordered = search.bordered(rows, x)
    kept = np.append(is_linear, np.ones((1, len(rows)), bool), axis=0)
    at, algebra = Normal.quadratic(np.where(kept & kept[:, None], bordered, 0)), Normal()
    scale, free = or_one(at.scale), is_linear & (at.scale > 0)
    step = algebra.solver(at, scale, free, 0 * x)(np.full(len(rows), search.task.eps**0.5)).step
    best = search.inside(x + np.where(free, step / scale, 0))
    cost = (
        at.cost + 2 * (at.gradient * (best - x)).sum(axis=0) + algebra.quadratic_form(at, best - x)
    )
    is_sound = np.isfinite(cost) & np.isfinite(bordered).all(axis=(0, 1))
    return np.where(is_sound, cost, np.inf), np.where(is_sound, best, x)
