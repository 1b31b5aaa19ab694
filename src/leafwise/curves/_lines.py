"""The start of a straight line with errors in x, found by its angle.

Its chi-square stays finite as the line turns vertical, and often has two minima. Downhill may lead
through the vertical, which no slope can pass, so every angle is tried first.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from leafwise.curves._constraints import inside, limits_of, selected_entries
from leafwise.curves._features import Floats
from leafwise.curves._points import Points, flat, float_dtype
from leafwise.curves._shapes import Polynomial
from leafwise.curves._start import Start
from leafwise.curves._terms import terms
from leafwise.tree import join, walk

_ANGLES = 48
"""Under four degrees apart, on axes that make the points as wide as they are high."""


def at_best_angle(start: Start, points: Points, free: Mapping[str, Any], fixed: list[str]) -> Start:
    """A lone line at the best angle within its limits, if that beats its own. Else the start."""
    (path, line), *others = terms(start.one)
    if others or not isinstance(line, Polynomial) or line.degree != 1:
        return start
    path, root = join(path, ".coefficients"), walk(start.one)
    given = np.zeros((len(flat(points.y)), 2))
    given[:] = start.rows.get(path, line.coefficients)
    limits = limits_of(root, free).get(path, np.array([[-np.inf] * 2, [np.inf] * 2]))
    is_held = selected_entries(root, fixed, "fixed").get(0, np.zeros(2, bool))
    if is_held[1]:
        return start
    used = flat(points.used)
    x, y = (np.where(used, flat(values), 0) for values in (points.x, points.y))
    across, up = flat(points.x_sigma) ** 2, flat(points.sigma) ** 2

    def fitted(slope: Floats, intercept: Floats | None) -> tuple[Floats, Floats]:
        """The line of this slope, by default with its best intercept, and its chi-square."""
        weights = np.where(used, 1 / (up + slope[:, None] ** 2 * across), 0)
        left = y - slope[:, None] * x
        if intercept is None:
            intercept = np.clip(np.vecdot(weights, left) / weights.sum(axis=1), *limits[:, 0])
        cost = np.vecdot(weights, (left - intercept[:, None]) ** 2)
        return np.column_stack([intercept, slope]), cost

    with np.errstate(all="ignore"):
        best, least = fitted(given[:, 1], given[:, 0])
        aspect = _spread(y, used) / _spread(x, used)
        for angle in np.pi * ((np.arange(_ANGLES) + 0.5) / _ANGLES - 0.5):
            slope = np.clip(aspect * np.tan(angle), *limits[:, 1])
            trial, cost = fitted(slope, given[:, 0] if is_held[0] else None)
            trial = np.where(is_held, given, inside(trial, limits))
            best, least = np.where((cost < least)[:, None], trial, best), np.fmin(cost, least)
    # A start outside its limits is kept, for the fit to refuse.
    is_valid = ((limits[0] <= given) & (given <= limits[1]) | is_held).all(axis=1, keepdims=True)
    best = np.where(is_valid, best, given).astype(float_dtype())
    return Start(start.one, start.rows | {path: best})


def _spread(values: Floats, used: Any) -> Floats:
    highest = np.max(values, axis=1, where=used, initial=-np.inf)
    return np.asarray(highest - np.min(values, axis=1, where=used, initial=np.inf))
