"""Profiles: the lowest cost at each value of one entry."""

import math
from typing import NamedTuple

import numpy as np

from leafwise.fitting.inference._refitting import ProfileSolver
from leafwise.fitting.inference._surface import Minima, Surface, Target
from leafwise.solvers import Array, take

TINY = 1e-6
"""Strides that begin with this one pass every ordinary size."""

PLOTTED_POINTS = 20
"""On each side. A curve through this many looks smooth."""


OPEN_REACH, NEAR_EDGE = 6, 0.999
"""A plot goes this many errors along a side with no end, and this share of the way to the edge of
a bijector's domain, which no coordinate reaches."""


def _ends(surface: Surface) -> Array:
    ends = np.full((2, len(surface.is_sound)), np.nan)
    if (lanes := np.flatnonzero(surface.is_sound)).size:
        for end, side in zip(ends, (-1, 1), strict=True):
            direction = side * np.sqrt(surface.rise[lanes]) * surface.widths[:, lanes]
            end[lanes] = surface.crossing(lanes, take(surface.best, lanes), direction).at[0]
            # A value that has all but reached zero says nothing of how far to look.
            if (lost := lanes[np.isinf(end[lanes]) & (np.abs(direction[0]) < TINY)]).size:
                direction = np.full((1, lost.size), side * TINY)
                end[lost] = surface.crossing(lost, take(surface.best, lost), direction).at[0]
    return ends


def profile_intervals(minima: Minima, target: Target) -> tuple[Array, list[str]]:
    """The lower and upper ends for each fit, NaN where it has none, and any warnings."""
    warnings: dict[str, str] = {}

    def work(fits: Array, solver: ProfileSolver) -> Array:
        surface = Surface(minima, [target], fits, solver)
        ends = _ends(surface)
        warnings.update(surface.warnings)
        return ends

    found = (
        minima.refitter.profiling(np.array([target.place]), work, quantity=target.quantity)
        if minima.cost.size
        else []
    )
    return np.concatenate([np.zeros((2, 0)), *found], axis=1), list(warnings.values())


class ProfileCurve(NamedTuple):
    """A profile to draw: its points, its interval, and the symmetric error of its best value."""

    values: Array
    rises: Array
    ends: Array
    best: float
    error: float
    warnings: list[str]


def profile_curve(minima: Minima, target: Target) -> ProfileCurve:
    """The profile of a single fit, out to twice its interval."""

    def work(fits: Array, solver: ProfileSolver) -> ProfileCurve:
        surface, lanes = Surface(minima, [target], fits, solver), np.zeros(1, int)
        ends, best, points = _ends(surface)[:, 0], surface.best.at.item(), [surface.best]
        for side, end, limit in zip((-1, 1), ends, surface.limits[:, 0, 0], strict=True):
            reach = (
                2 * abs(end - best) if math.isfinite(end) else OPEN_REACH * surface.widths.item()
            )
            reach = min(reach, abs(limit - best) * (NEAR_EDGE if surface.is_open else 1))
            near = surface.best
            for distance in np.linspace(0, reach, PLOTTED_POINTS + 1)[1:] if reach else ():
                points.append(
                    near := surface.at(lanes, np.full((1, 1), best + side * distance), near)
                )
        values, rises = np.array(sorted((p.at.item(), p.rise.item()) for p in points)).T
        return ProfileCurve(
            values, rises, ends, best, surface.errors.item(), list(surface.warnings.values())
        )

    return minima.refitter.profiling(np.array([target.place]), work, quantity=target.quantity)[0]
