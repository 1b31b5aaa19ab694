"""Contours: where the lowest cost at each value of two entries reaches a level."""

import math

import jax
import numpy as np

from leafwise.errors import LeafwiseValueError
from leafwise.fitting.inference._profile import profile_intervals
from leafwise.fitting.inference._refitting import ProfileSolver
from leafwise.fitting.inference._surface import Minima, ProfilePoints, Surface, Target
from leafwise.solvers import Array, Curvature, put, take
from leafwise.tree import quoted

RAYS = 48
"""The chords of an ellipse with this many points lie within 0.3% of it."""

MAX_SAG = 0.02
"""A side is split if the level at its middle, in standard errors, is out by over this share."""

MAX_SHORTFALL = 0.01
"""The share of an entry's interval by which a contour may fall short of either end."""

MAX_SPLITS = 12
"""Rounds of splitting. Each halves the sides that cut a corner, or follows a bend further."""


def contour(minima: Minima, pair: list[Target]) -> tuple[Array, list[str]]:
    """The points of a single fit's contour, anticlockwise and closed, and any warnings."""
    extent = np.concatenate([profile_intervals(minima, target)[0].T for target in pair])
    _check_closed(pair, extent)
    tried = []
    # Rays from the best fit cannot see round a bend. Rungs across one entry's interval can.
    for along in (None, 0, 1):
        rungs = None if along is None else _floor(minima, pair[along], extent[along])
        at, warnings = _traced(minima, pair, along, rungs)
        reached = np.column_stack([at.min(axis=0), at.max(axis=0)])
        short = ((reached - extent) * [1, -1]).max(axis=1) / np.ptp(extent, axis=1)
        if not (short > MAX_SHORTFALL).any():
            return at, warnings
        tried.append((short.max(), at, warnings))
    _, at, warnings = min(tried, key=lambda attempt: attempt[0])
    a, b = (quoted(target.name) for target in pair)
    said = f"The contour misses part of the region, which the profiles of {a} and {b} reach."
    return at, [
        *warnings,
        f"{said} Use profile, or choose parameters whose region is closer to an ellipse.",
    ]


def _floor(minima: Minima, target: Target, ends: Array) -> ProfilePoints:
    """The best fits across an entry's interval, closer together near its ends."""
    count = RAYS // 2

    def work(fits: Array, solver: ProfileSolver) -> ProfilePoints:
        surface = Surface(minima, [target], fits.repeat(count), solver)
        targets = ends[0] + np.ptp(ends) * np.sin(np.linspace(0, np.pi / 2, count)) ** 2
        return surface.at(np.arange(count), np.clip(targets, *ends)[None], surface.best)

    return minima.refitter.profiling(np.array([target.place]), work, count)[0]


def _traced(
    minima: Minima, pair: list[Target], along: int | None, floor: ProfilePoints | None
) -> tuple[Array, list[str]]:
    """By rays from the best fit, or else by rungs from the `floor` that runs `along` one entry."""
    origins, lanes = np.array([target.place for target in pair]), np.arange(RAYS)
    rise = minima.rise.item()

    def work(fits: Array, solver: ProfileSolver) -> tuple[Array, list[str]]:
        surface = Surface(minima, pair, fits.repeat(RAYS), solver)
        root = _root(minima, pair, surface.widths[:, 0]) * math.sqrt(rise)
        if floor is None or along is None:
            angles = 2 * np.pi * lanes / RAYS
            directions = root @ [np.cos(angles), np.sin(angles)]
            points = surface.crossing(lanes, surface.best, directions)
        else:
            points = take(floor._replace(at=floor.values[origins]), np.minimum(lanes, lanes[::-1]))
            width = np.linalg.det(root) / np.linalg.norm(root[along])
            across = np.eye(2)[:, [1 - along]] * width * (2 * along - 1)
            some = np.flatnonzero(points.rise < (1 - MAX_SAG) * rise)
            directions = across * np.where(some < RAYS // 2, 1, -1)
            points = put(points, some, surface.crossing(some, take(points, some), directions))
        is_rough = np.ones(RAYS, bool)
        for _ in range(MAX_SPLITS):
            _check_closed(pair, points.at)
            if not is_rough.any():
                break
            points, is_rough = _split(surface, points, is_rough, root, rise)
        at = points.at[:, (points.at != np.roll(points.at, 1, axis=1)).any(axis=0)].T
        return np.concatenate([at, at[:1]]), list(surface.warnings.values())

    return minima.refitter.profiling(origins, work, RAYS)[0]


def _root(minima: Minima, pair: list[Target], widths: Array) -> Array:
    """A factor of the two entries' covariance, with a positive determinant."""
    correlation = 0.0
    if (kinds := minima.estimates.kinds) is not None:
        factor = np.array([target.factor for target in pair])[:, 0]
        a, b = factor[:, kinds[0] == Curvature.DETERMINED] / widths[:, None]
        correlation = float(np.nan_to_num(a @ b / np.sqrt((a @ a) * (b @ b))))
    across = math.sqrt(max(1 - correlation**2, np.finfo(float).eps))
    root: Array = widths[:, None] * np.array([[1, 0], [correlation, across]])
    return root


def _check_closed(pair: list[Target], values: Array) -> None:
    if not np.isfinite(values).all():
        a, b = (quoted(target.name) for target in pair)
        raise LeafwiseValueError(
            f"The contour of {a} and {b} does not close: in some direction the cost never rises "
            "that far.\nLower the level, or give them Bounds."
        )


def _split(
    surface: Surface, points: ProfilePoints, is_rough: Array, root: Array, rise: float
) -> tuple[ProfilePoints, Array]:
    """Add a point across the middle of each rough side. That follows a contour that bends back.

    Side `i` runs from point `i` to the next.
    """
    chords = np.roll(points.at, -1, axis=1) - points.at
    sides = np.flatnonzero(is_rough & chords.any(axis=0))[:RAYS]
    is_rough = is_rough & (
        np.arange(len(is_rough)) > sides.max(initial=len(is_rough)) if sides.size == RAYS else False
    )
    if not sides.size:
        return points, is_rough
    lanes, near = np.arange(len(sides)), take(points, sides)
    middles = surface.at(lanes, near.at + chords[:, sides] / 2, near)
    sag = np.sqrt(np.clip(middles.rise / rise, 0, 4)) - 1
    along = np.linalg.solve(root, chords[:, sides])
    outward = root @ [along[1], -along[0]] / 4
    is_blocked = (
        (middles.at <= surface.limits[0, :, :1]) & (outward < 0)
        | (middles.at >= surface.limits[1, :, :1]) & (outward > 0)
    ).any(axis=0)
    if not (some := np.flatnonzero((np.abs(sag) > MAX_SAG) & ~(is_blocked & (sag < 0)))).size:
        return points, is_rough
    new = surface.crossing(lanes[some], take(middles, some), (outward * -np.sign(sag))[:, some])
    # From outside, a line may miss the region altogether.
    is_found = (sag[some] < 0) | (np.abs(new.rise / rise - 1) < MAX_SAG)
    sides, new = sides[some[is_found]], take(new, is_found)
    is_rough[sides] = True
    points = jax.tree.map(lambda old, added: np.insert(old, sides + 1, added, axis=-1), points, new)
    return points, np.insert(is_rough, sides + 1, True)
