"""The figure of a fit over a plane: the data, the fit and the residuals, side by side."""

from typing import Any

import numpy as np

from leafwise.curves._features import Floats
from leafwise.curves._points import Points
from leafwise.errors import _require
from leafwise.fitting.results import axis_label, literal

_SIZE = (10.0, 3.2)
"""In inches: three square panels and their colour bars."""

_MOST_STRETCH = 4.0
"""Two variables of one unit are drawn to scale, unless their ranges differ by more than this."""


def _panels(ax: Any) -> list[Any]:
    if ax is None:
        pyplot = _require("matplotlib.pyplot", "plot")
        shared = {"sharex": True, "sharey": True}
        return list(pyplot.subplots(1, 3, figsize=_SIZE, layout="constrained", **shared)[1])
    figure, shared = ax.figure, {"sharex": ax, "sharey": ax}
    current = figure.gca()
    if ax.get_subplotspec() is None:
        left, bottom, width, height = ax.get_position().bounds
        first, *rest = ([left + i * width / 3, bottom, 0.3 * width, height] for i in range(3))
        ax.set_position(first)
        others = [figure.add_axes(box, **shared) for box in rest]
    else:
        first, *rest = ax.get_subplotspec().subgridspec(1, 3)
        ax.set_subplotspec(first)
        others = [figure.add_subplot(cell, **shared) for cell in rest]
    figure.sca(current)  # adding axes has made them the ones that pyplot draws on
    for other in others:
        other.tick_params(labelleft=False)
    return [ax, *others]


def _plane(points: Points) -> tuple[list[Floats], list[str], bool]:
    """The two coordinates of each point, their labels, and whether they make a mesh."""
    shape = points.form.shape
    variables = [variable.reshape(shape) for variable in points.variables]
    names = list(map(axis_label, points.names[:-1], points.units))
    if len(shape) != 2:
        return variables, names, False
    if len(variables) == 2 and any(map(_is_mesh, (variables, variables[::-1]))):
        return variables, names, True
    rows, columns = np.indices(shape, float)
    return [columns, rows], list(map(literal, points.form.dims[::-1])) or ["column", "row"], True


def _is_mesh(variables: list[Floats]) -> bool:
    """Whether each runs one way along its own axis."""
    steps = [np.diff(variable, axis=axis) for axis, variable in enumerate(variables)]
    return all((step > 0).all() or (step < 0).all() for step in steps)


def _cells(variable: Floats) -> Floats:
    """The corners of a mesh's cells, from their centres."""
    padded = np.pad(variable, 1, "reflect", reflect_type="odd")
    return (padded[1:, 1:] + padded[:-1, 1:] + padded[1:, :-1] + padded[:-1, :-1]) / 4


def draw(points: Points, fitted: Floats, ax: Any) -> Any:
    """The data and the fit have one scale of colours. The axes with the data are returned."""
    panels, (plane, names, is_mesh) = _panels(ax), _plane(points)
    y, misses = points.y, points.y - fitted
    both = np.append(y, fitted[points.used])
    reach = np.max(np.abs(misses), where=np.isfinite(misses), initial=0) or 1
    heights = {"vmin": np.nanmin(both), "vmax": np.nanmax(both)}
    layers: dict[str, tuple[Floats, dict[str, Any]]] = {
        "data": (y, heights),
        "fit": (fitted if is_mesh else np.where(points.used, fitted, np.nan), heights),
        "data − fit": (misses, {"vmin": -reach, "vmax": reach, "cmap": "RdBu_r"}),
    }
    spans, drawn = [np.ptp(variable) for variable in plane], []
    for panel, (title, (values, style)) in zip(panels, layers.items(), strict=True):
        if is_mesh:
            image = values.reshape(points.form.shape)
            drawn.append(panel.pcolormesh(*map(_cells, plane), image, rasterized=True, **style))
        else:
            drawn.append(panel.scatter(*plane, c=values, s=18, ec="0.6", lw=0.3, **style))
        panel.set(title=title, xlabel=names[0])
        if (
            is_mesh
            and len(set(points.units[:-1])) == 1
            and max(spans) <= _MOST_STRETCH * min(spans)
        ):
            panel.set_aspect("equal")
    panels[0].set_ylabel(names[1])
    for panel, artist in zip(panels[1:], drawn[1:], strict=True):
        bar = panel.figure.colorbar(artist, cax=panel.inset_axes([1.04, 0, 0.05, 1]))
    bar.set_label(axis_label(points.names[-1], points.units[-1]))
    return panels[0]
