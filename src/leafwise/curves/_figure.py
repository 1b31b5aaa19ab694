"""The figure of one curve, or of several that are overlaid."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from leafwise.curves._features import Floats
from leafwise.curves._points import Points
from leafwise.errors import _require
from leafwise.fitting.results import axis_label, literal

_GRID = 1500
"""More places than a printed figure has dots across."""

_MOST_BARS = 250
"""More error bars than this merge into a smear. The points are then dots, with binned means."""

_MOST_VECTORS = 5000
"""More points than this are drawn as an image, to keep a PDF small."""

_BINS = 60
"""Of the residuals of many points."""

_UNEQUAL = 5.0
"""Once errors differ by this ratio, the largest residuals would flatten the rest into a line. Each
is then drawn in units of its own error."""

_LEGEND_ROWS = 6
"""A longer legend takes another column."""

_CURVE, _DATA = "#c1272d", "0.2"
_BAND = {"color": _CURVE, "alpha": 0.25, "lw": 0, "zorder": 3}
_COMPONENTS = ("#0072b2", "#009e73", "#e69f00", "#7b3294", "#56b4e9", "#8c510a")


class Drawing(NamedTuple):
    """What is drawn. The errors and residuals are at the points, and the rest on `grid`."""

    points: Points
    errors: Floats | None
    residuals: Floats
    residual_errors: Floats | None
    grid: Floats
    curve: Floats
    band: Floats | None
    level: float
    components: dict[str, Floats]


class Series(NamedTuple):
    """One of several overlaid curves, with only the points that it uses. Errors may be NaN."""

    name: str
    x: Floats
    y: Floats
    errors: Floats
    residuals: Floats
    residual_errors: Floats
    grid: Floats
    curve: Floats
    band: Floats


def grid_for(points: Points) -> Floats:
    """Places that draw a smooth curve on linear or log axes, and wherever the points are dense."""
    x = np.sort(np.broadcast_to(points.variables[0], points.y.shape)[points.used])
    grids = [np.linspace(x[0], x[-1], _GRID), np.quantile(x, np.linspace(0, 1, _GRID))]
    if (positive := x[x > 0]).size:
        grids.append(np.geomspace(positive[0], x[-1], _GRID))
    return np.unique(np.concatenate(grids))


def _panels(ax: Any) -> tuple[Any, Any]:
    if ax is None:
        pyplot = _require("matplotlib.pyplot", "plot")
        return tuple(pyplot.subplots(2, sharex=True, height_ratios=(3, 1), layout="constrained")[1])
    current = ax.figure.gca()
    if ax.get_subplotspec() is None:
        left, bottom, width, height = ax.get_position().bounds
        ax.set_position([left, bottom + 0.28 * height, width, 0.72 * height])
        below = ax.figure.add_axes([left, bottom, width, 0.24 * height], sharex=ax)
    else:
        cells = ax.get_subplotspec().subgridspec(2, 1, height_ratios=(3, 1), hspace=0.05)
        ax.set_subplotspec(cells[0])
        below = ax.figure.add_subplot(cells[1], sharex=ax)
    ax.figure.sca(current)  # adding axes has made them the ones that pyplot draws on
    ax.tick_params(which="both", labelbottom=False)
    return ax, below


def _scatter(ax: Any, x: Floats, y: Floats, errors: Any, x_errors: Any, colour: Any = None) -> Any:
    if x.size <= _MOST_BARS:
        size = float(np.clip(30 / np.sqrt(x.size), 2.2, 4.5))
        return ax.errorbar(
            x,
            y,
            errors,
            x_errors,
            "o",
            ms=size,
            color=colour or _DATA,
            ecolor=colour or "0.55",
            elinewidth=0.8,
            zorder=2,
        )
    size = float(np.clip(100 / np.sqrt(x.size), 0.7, 2.5))
    return ax.plot(
        x,
        y,
        "o",
        ms=size,
        mew=0,
        color=colour or "0.55",
        zorder=1,
        rasterized=x.size > _MOST_VECTORS,
    )[0]


def _binned(ax: Any, x: Floats, residuals: Floats) -> None:
    groups = np.array_split(np.argsort(x), min(_BINS, x.size // 10))
    rows = [
        (x[g].mean(), residuals[g].mean(), residuals[g].std(ddof=1) / np.sqrt(g.size))
        for g in groups
    ]
    ax.errorbar(*np.transpose(rows), fmt="o", ms=2.2, color=_DATA, elinewidth=0.8, zorder=4)


def _are_unequal(errors: Floats) -> bool:
    return bool(0 < _UNEQUAL * errors.min() < np.quantile(errors, 0.95))


def _draw_residuals(drawing: Drawing, ax: Any) -> None:
    used, band = drawing.points.used, drawing.band
    x, residuals = drawing.points.x[used], drawing.residuals[used]
    errors = None if drawing.residual_errors is None else drawing.residual_errors[used]
    ax.set_ylabel("data − fit")
    if errors is not None and _are_unequal(errors):
        residuals, errors = residuals / errors, np.ones(x.size)
        ax.set_ylabel("residual / error")
    elif band is not None:
        ax.fill_between(drawing.grid, -band, band, **_BAND)
    _scatter(ax, x, residuals, errors, None)
    if x.size > _MOST_BARS:
        _binned(ax, x, residuals)
    ax.axhline(0, color=_CURVE, lw=1, zorder=3)


def draw(drawing: Drawing, ax: Any) -> Any:
    """Data, curve, band and components on the axes that are returned, and residuals below them."""
    top, below = _panels(ax)
    points, used, grid = drawing.points, drawing.points.used, drawing.grid
    x, band = points.x[used], drawing.band
    errors, x_errors = (None if e is None else e[used] for e in (drawing.errors, points.x_sigma))
    legend = [(_scatter(top, x, points.y[used], errors, x_errors), "data")]
    legend.append((top.plot(grid, drawing.curve, color=_CURVE, lw=1.3, zorder=4)[0], "fit"))
    if band is not None and np.isfinite(band).any():
        shaded = top.fill_between(grid, drawing.curve - band, drawing.curve + band, **_BAND)
        legend.append((shaded, f"{100 * drawing.level:.3g}% confidence"))
    lines = _require("matplotlib.lines", "plot")
    for i, (name, values) in enumerate(drawing.components.items()):
        # As a plain artist it does not set the limits, which its tails would ruin on log axes.
        line = lines.Line2D(
            grid, values, color=_COMPONENTS[i % len(_COMPONENTS)], ls="--", lw=1, zorder=3
        )
        legend.append((top.add_artist(line), literal(name)))
    top.legend(
        *zip(*legend, strict=True),
        frameon=False,
        fontsize="small",
        markerscale=1 if x.size <= _MOST_BARS else 3,
    )
    _draw_residuals(drawing, below)
    _label_panels(top, below, *map(axis_label, points.names, points.units))
    return top


def _label_panels(top: Any, below: Any, x: str, y: str) -> None:
    top.set_ylabel(top.get_ylabel() or y)
    below.set_xlabel(top.get_xlabel() or x)
    top.set_xlabel("")
    top.figure.align_ylabels([top, below])


def overlay(every: Sequence[Series], heading: str, x: str, y: str, ax: Any) -> Any:
    """Each series in a colour of its own, with the residuals below. `x` and `y` label the axes."""
    top, below = _panels(ax)
    palette = _require("matplotlib", "plot").colormaps["tab20"].colors
    colours = _COMPONENTS if len(every) <= len(_COMPONENTS) else palette[::2] + palette[1::2]
    is_scaled = _are_unequal(np.concatenate([series.residual_errors for series in every]))
    handles = []
    for series, colour in zip(every, itertools.cycle(colours)):
        dots = _scatter(top, series.x, series.y, series.errors, None, colour)
        (line,) = top.plot(series.grid, series.curve, color=colour, lw=1.3, zorder=4)
        ends = series.curve - series.band, series.curve + series.band
        top.fill_between(series.grid, *ends, **_BAND | {"color": colour})
        scale = series.residual_errors if is_scaled else 1
        errors = series.residual_errors / scale
        _scatter(below, series.x, series.residuals / scale, errors, None, colour)
        handles.append((dots[0] if series.x.size <= _MOST_BARS else dots, line))
    names = [literal(series.name) for series in every]
    if any(names):
        style = {"frameon": False, "fontsize": "small", "ncols": -(-len(every) // _LEGEND_ROWS)}
        legend = top.legend(handles, [" "] * len(every), title=literal(heading), **style)
        for text, name in zip(legend.get_texts(), names, strict=True):
            text.set_text(name)  # as a label, one that begins with an underscore may be dropped
    below.axhline(0, color=_DATA, lw=0.8, zorder=1)
    below.set_ylabel("residual / error" if is_scaled else "data − fit")
    _label_panels(top, below, x, y)
    return top
