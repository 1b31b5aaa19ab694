"""How far new data may lie from a fitted curve. The places are last, after any axes of a batch."""

from collections.abc import Sequence

import numpy as np

from leafwise.curves._features import Floats
from leafwise.curves._points import Points


def between_points(points: Points, sizes: Floats, places: Sequence[Floats]) -> Floats:
    """Stated errors at other places, which have a row for each variable.

    Along one variable they are interpolated, and beyond the data those of the last point. Among
    several they are those of the nearest point, with each variable in units of its own range.
    Replicates at one place count as their root mean square.
    """
    *variables, sizes = np.broadcast_arrays(*points.variables, sizes)
    # The real and the imaginary parts each make a row here.
    rows = np.stack([*variables, sizes], axis=-1).reshape(-1, points.form.size, len(variables) + 1)
    wanted = np.stack(places, axis=-1)
    found = np.full((len(rows), len(wanted)), np.nan)
    for out, row in zip(found, rows, strict=True):
        if len(row := row[np.isfinite(row).all(axis=1)]):
            out[:] = _between(row[:, :-1], row[:, -1], wanted)
    return found.reshape(*sizes.shape[:-1], len(wanted) * (1 + points.form.is_complex))


def _between(known: Floats, sizes: Floats, wanted: Floats) -> Floats:
    known, place, count = np.unique(known, axis=0, return_inverse=True, return_counts=True)
    sizes = np.sqrt(np.bincount(place.ravel(), sizes**2) / count)
    if known.shape[1] == 1:
        return np.asarray(np.interp(wanted[:, 0], known[:, 0], sizes))
    from scipy.spatial import KDTree

    ranges = np.where(np.ptp(known, axis=0), np.ptp(known, axis=0), 1)
    return np.asarray(sizes[KDTree(known / ranges).query(np.nan_to_num(wanted / ranges))[1]])


def of_counts(mean: Floats, error: Floats, level: float) -> tuple[Floats, Floats]:
    """The central range of a Poisson count whose mean has a gamma distribution of this error."""
    from scipy import stats

    mean = np.maximum(mean, 0)
    shape = (mean / error) ** 2
    is_sure = (mean == 0) | (mean + error**2 == mean)
    lower, upper = (
        np.where(
            is_sure, stats.poisson.ppf(p, mean), stats.nbinom.ppf(p, shape, shape / (shape + mean))
        )
        for p in ((1 - level) / 2, (1 + level) / 2)
    )
    return lower, upper
