"""Pictures of a fit's uncertainty."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from leafwise.errors import _require
from leafwise.fitting.inference import ProfileCurve
from leafwise.fitting.results._layout import EntryLayout
from leafwise.tree import printable

MAX_TICKS = 25
"""More names than this do not fit along an axis."""

MAX_WRITTEN = 12
"""With more entries than this, the cells of a correlation matrix are too small for numbers."""

DARK = 0.6
"""The colour of a stronger correlation needs white text."""


def axes_or_new(ax: Any, layout: str = "constrained") -> Any:
    """The given axes, or those of a new figure."""
    return ax or _require("matplotlib.pyplot", "plot").subplots(layout=layout)[1]


def literal(text: str) -> str:
    """Text that Matplotlib will not read as mathematics."""
    return printable(text).replace("$", r"\$")


def axis_label(name: str, unit: Any) -> str:
    """The name of a quantity, with any unit in brackets."""
    return literal(f"{name} ({unit})" if unit else name)


def correlation(matrix: Any, names: Sequence[str], ax: Any) -> Any:
    """A correlation matrix as coloured cells; grey where there is none."""
    ax = axes_or_new(ax)
    colours = _require("matplotlib", "plot").colormaps["RdBu_r"].with_extremes(bad="0.7")
    image = ax.imshow(matrix, cmap=colours, vmin=-1, vmax=1)
    ax.figure.colorbar(image, ax=ax, label="correlation")
    ticks = range(0, len(names), math.ceil(len(names) / MAX_TICKS))
    labels = [literal(names[i]) for i in ticks]
    ax.set_xticks(ticks, labels, rotation=45, ha="right", rotation_mode="anchor")
    ax.set_yticks(ticks, labels)
    for (row, column), value in np.ndenumerate(matrix) if len(names) <= MAX_WRITTEN else ():
        if np.isfinite(value):
            colour = "white" if abs(value) > DARK else "black"
            text = f"{round(value, 2) + 0:.2f}"
            ax.text(column, row, text, ha="center", va="center", color=colour, size="x-small")
    return ax


def _label(layout: EntryLayout, place: int) -> str:
    return axis_label(layout.name(place), layout.unit_name(place))


def profile(
    curve: ProfileCurve, layout: EntryLayout, place: int, level: float, rise: float, ax: Any
) -> Any:
    """A profile, its interval, and the parabola that the symmetric error assumes."""
    ax, values = axes_or_new(ax), curve.values
    (line,) = ax.plot(values, curve.rises, label="profile")
    if math.isfinite(curve.error):
        parabola = ((values - curve.best) / curve.error) ** 2
        ax.plot(values, parabola, "--", color="0.4", label="symmetric error")
    shaded = np.clip(curve.ends, values[0], values[-1])
    ax.axvspan(*shaded, color=line.get_color(), alpha=0.15, lw=0, label=f"{level:.1%} interval")
    ax.axhline(rise, color="0.6", lw=0.8)
    ax.set(xlabel=_label(layout, place), ylabel="Δχ²", ylim=(min(0, curve.rises.min()), 4.5 * rise))
    ax.legend(loc="upper center")
    return ax


def contour(
    points: Any, best: Any, layout: EntryLayout, places: Sequence[int], level: float, ax: Any
) -> Any:
    """A region of confidence, and the best fit within it."""
    ax = axes_or_new(ax)
    (line,) = ax.plot(*points.T, label=f"{level:.1%}")
    ax.fill(*points.T, color=line.get_color(), alpha=0.15, lw=0)
    ax.plot(*best, "+", color="black")
    ax.set(xlabel=_label(layout, places[0]), ylabel=_label(layout, places[1]))
    ax.legend()
    return ax
