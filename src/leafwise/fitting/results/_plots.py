"""Pictures of a fit's uncertainty."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from leafwise.errors import _require
from leafwise.fitting._profile import Profile
from leafwise.tree import printable


def _axes(ax: Any) -> Any:
    return ax or _require("matplotlib.pyplot", "plot").subplots(layout="constrained")[1]


def _literal(text: str) -> str:
    """Text that Matplotlib will not read as mathematics."""
    return printable(text).replace("$", r"\$")


def correlation(matrix: Any, names: Sequence[str], ax: Any) -> Any:
    """A correlation matrix as coloured cells; grey where there is none."""
    ax = _axes(ax)
    colours = _require("matplotlib", "plot").colormaps["RdBu_r"].with_extremes(bad="0.7")
    image = ax.imshow(matrix, cmap=colours, vmin=-1, vmax=1)
    ax.figure.colorbar(image, ax=ax, label="correlation")
    ticks = range(0, len(names), math.ceil(len(names) / 25))
    labels = [_literal(names[i]) for i in ticks]
    ax.set_xticks(ticks, labels, rotation=45, ha="right", rotation_mode="anchor")
    ax.set_yticks(ticks, labels)
    for (row, column), value in np.ndenumerate(matrix) if len(names) <= 12 else ():
        if np.isfinite(value):
            colour = "white" if abs(value) > 0.6 else "black"
            text = f"{round(value, 2) + 0:.2f}"
            ax.text(column, row, text, ha="center", va="center", color=colour, size="x-small")
    return ax


def profile(curve: Profile, unit: str, level: float, rise: float, ax: Any) -> Any:
    """A profile, its interval, and the parabola that the symmetric error assumes."""
    ax, best = _axes(ax), curve.best.value
    ends = [curve.end(side, rise) for side in (-1, 1)]
    points = [curve.best]
    for side, end, limit in zip((-1, 1), ends, curve.limits, strict=True):
        reach = 2 * abs(end - best) if math.isfinite(end) else 6 * curve.width
        reach = min(reach, abs(limit - best) * (0.999 if curve.is_open else 1))
        points += [curve.at(best + side * d) for d in np.linspace(0, reach, 21)[1:] if d]
    values, rises = np.array(sorted(point[:2] for point in points)).T
    (line,) = ax.plot(values, rises, label="profile")
    if math.isfinite(curve.error):
        ax.plot(
            values, ((values - best) / curve.error) ** 2, "--", color="0.4", label="symmetric error"
        )
    shaded = np.clip(ends, values[0], values[-1])
    ax.axvspan(*shaded, color=line.get_color(), alpha=0.15, lw=0, label=f"{level:.1%} interval")
    ax.axhline(rise, color="0.6", lw=0.8)
    label = _literal(f"{curve.name} ({unit})" if unit else curve.name)
    ax.set(xlabel=label, ylabel="Δχ²", ylim=(min(0, rises.min()), 4.5 * rise))
    ax.legend(loc="upper center")
    return ax
