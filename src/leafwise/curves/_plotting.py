"""Which picture suits a result, and the numbers that go into it."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leafwise.curves import _figure, _images
from leafwise.curves._composites import Convolved
from leafwise.curves._features import Floats
from leafwise.curves._points import Points, flat
from leafwise.curves._prediction import Places, PredictedCurve
from leafwise.curves._shapes import Basis, is_peak
from leafwise.curves._terms import on_host, term_values, terms
from leafwise.errors import LeafwiseValueError
from leafwise.fitting.inference import check_level
from leafwise.fitting.results import MAX_GROUPS, axis_label


def plot(result: PredictedCurve[Any], ax: Any, level: float) -> Any:
    """Draw it, and return the axes that have the data."""
    points, form = result._points, result._points.form
    is_image = len(form.shape) == 2 and not form.is_complex
    if points.batch and (is_image or math.prod(points.batch) > MAX_GROUPS):
        raise LeafwiseValueError(
            f"plot takes one fit, or overlays up to {MAX_GROUPS} curves, but this is a batch of "
            f"{'images of ' * is_image}shape {points.batch}.\nUse result[i].plot(), or plot_map."
        )
    check_level(level)
    if not points.used.any():
        raise LeafwiseValueError("Every point of this fit was left out.\nPlot another row.")
    if is_image or (len(points.variables) == 2 and not (points.batch or form.is_complex)):
        return _images.draw(points, result._fitted, ax)
    if form.is_real_row and not points.batch:
        return _figure.draw(_drawing(result, level), ax)
    x, *_, y = map(axis_label, points.names, points.units)
    heading = result._record.row_labels.heading if points.batch else ""
    series = list(_series(result, level))
    return _figure.overlay(series, heading, x if _has_line(result) else f"fitted {y}", y, ax)


def _has_line(result: PredictedCurve[Any]) -> bool:
    """Whether the curve can be drawn against x. If not, the data are drawn against the fit."""
    form = result._points.form
    return len(form.shape) == 1 and not form.is_tuple


def _places(points: Points, grid: Floats) -> Places:
    """For bins, the curve is drawn as its integral over a bin that slides from each to the next."""
    x, order = points.variables[0], np.argsort(points.variables[0])
    widths = (np.interp(grid, x[order], width[order]) for width in points.widths)
    return Places((grid,), points.form, tuple(widths))


def _on_grid(result: PredictedCurve[Any], grid: Floats) -> tuple[Any, Any] | None:
    """The curve and its error, unless it can be drawn only at the data's own x."""
    places = _places(result._points, grid)
    try:
        return None if result._is_another_curve(places) else result._predicted(places)
    except (TypeError, ValueError):  # the curve holds an array with a value for each point
        return None


def _drawing(result: PredictedCurve[Any], level: float) -> _figure.Drawing:
    points, grid = result._points, _figure.grid_for(result._points)
    order: slice | NDArray[np.intp] = slice(None)
    if (found := _on_grid(result, grid)) is None:
        grid, order = points.x, np.argsort(points.x)
    curve, error = found or result._predicted(_places(points, grid))
    return _figure.Drawing(
        points,
        result._error_bars(),
        points.y - result._fitted,
        result._residual_bars(),
        grid[order],
        curve[order],
        None if error is None else error[order] * result._errors_for(level).item(),
        level,
        {name: values[order] for name, values in _components(result, grid).items()},
    )


def _curves(result: PredictedCurve[Any], x: Floats, level: float) -> tuple[Any, Any, Any]:
    """The places at which to draw each row's curve, its values there, and its band."""
    points = result._points
    if _has_line(result):
        grid = _figure.grid_for(points)
        if found := _on_grid(result, grid):
            curve, error = found
            band = np.nan if error is None else error * result._errors_for(level)
            return np.tile(grid, 1 + points.form.is_complex), curve, band
    return x, result._fitted, np.nan


def _series(result: PredictedCurve[Any], level: float) -> Iterator[_figure.Series]:
    """One for each row that has points, or two if they are complex."""
    points, labels = result._points, result._record.row_labels
    parts = ["real", "imaginary"] if points.form.is_complex else [""]
    x = points.variables[0] if _has_line(result) else result._fitted
    bars = (np.nan if e is None else e for e in (result._error_bars(), result._residual_bars()))
    at_points = np.broadcast_arrays(x, points.y, points.y - result._fitted, *bars)
    on_grid = np.broadcast_arrays(*_curves(result, x, level))
    for row in range(len(flat(points.y))):
        for i, part in enumerate(parts):
            at, y, misses, errors, miss_errors, grid, curve, band = (
                np.split(flat(array)[row], len(parts))[i] for array in (*at_points, *on_grid)
            )
            if not (used := ~np.isnan(y + at)).any():
                continue
            shown = np.flatnonzero((at[used].min() <= grid) & (grid <= at[used].max()))
            shown = shown[np.argsort(grid[shown])]
            yield _figure.Series(
                ", ".join(filter(None, [labels.name(row) if points.batch else "", part])),
                *(array[used] for array in (at, y, errors, misses, miss_errors)),
                *(array[shown] for array in (grid, curve, band)),
            )


def _is_line(term: Any) -> bool:
    """Whether this is a peak, even if seen through a response."""
    own = term.curve if isinstance(term, Convolved) else term
    return any(is_peak(each) for _, each in terms(own))


def _components(result: PredictedCurve[Any], grid: Floats) -> dict[str, Floats]:
    """Each term, standing on the background: what is not a peak, or else each `Basis`."""
    each = dict(terms(on_host(result.model)))
    sites = _places(result._points, grid).sites
    values = {k: np.asarray(term_values(k, v, sites)) for k, v in each.items()}
    above = [path for path, term in each.items() if _is_line(term)]
    above = above or [path for path, term in each.items() if not isinstance(term, Basis)]
    background = sum(v for path, v in values.items() if path not in above)
    # A lone term on its background is the fit itself.
    shown = [path for path in each if len(each) > 1 and [path] != above]
    labels = {p: f"{type(each[p]).__name__} {p}" if p.startswith("[") else p for p in shown}
    return {labels[p]: values[p] + background if p in above else values[p] for p in shown}
