"""How far new data may lie from a fitted curve. The places are last, after any axes of a batch."""

import numpy as np

from leafwise.curves._data import Points, flat
from leafwise.curves._features import Floats


def between_points(points: Points, sizes: Floats, places: Floats) -> Floats:
    """Stated errors at other places: interpolated, and beyond the data those of the last point."""
    x, sizes = np.broadcast_arrays(points.x, sizes)
    found = np.full((len(flat(x)), len(places)), np.nan)
    for row, at, size in zip(found, flat(x), flat(sizes), strict=True):
        if (kept := np.flatnonzero(np.isfinite(at + size))).size:
            kept = kept[np.argsort(at[kept])]
            row[:] = np.interp(places, at[kept], size[kept])
    return found.reshape(*x.shape[:-1], len(places))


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
