"""A picture of one quantity over the rows of a batch."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from leafwise.data import Labels
from leafwise.errors import LeafwiseValueError, _require
from leafwise.fitting.results._dataset import Variable
from leafwise.fitting.results._plots import MAX_TICKS, axes_or_new, axis_label, literal
from leafwise.fitting.results._record import FitRecord
from leafwise.solvers import Array, Status
from leafwise.tree import entry_name, nearest

CLIPPED = 0.01
"""The share of values beyond each end of the colours. A few wild fits would leave the rest flat."""


class _Layer(NamedTuple):
    """One number for each row."""

    variable: Variable
    values: Array
    errors: Array | None
    unit: str


def _layers(found: Sequence[Variable], shape: tuple[int, ...]) -> dict[str, _Layer]:
    """Each entry and its error, by name. A leaf of one entry goes by its path too."""
    layers, errors = {}, {}
    for x in found:
        own = x.values.shape[len(shape) * x.has_rows :]
        for entry, at in enumerate(np.ndindex(own)):
            value = np.broadcast_to(x.values[..., *at], shape)
            error = None if x.errors is None else np.broadcast_to(x.errors[..., *at], shape)
            unit = x.units[entry] if x.units else ""
            for name in {entry_name(x.name, own, entry), *[x.name] * (math.prod(own) == 1)}:
                layers[name] = _Layer(x, value, error, unit)
                if error is not None:
                    errors[f"{name}_error"] = _Layer(x, error, None, unit)
    return errors | layers


def draw(found: Sequence[Variable], name: str, rows: FitRecord, ax: Any) -> Any:
    """An image over two axes, or points along one."""
    if len(rows.shape) not in (1, 2) or not rows.count:
        what = f"a batch of shape {rows.shape}" if rows.shape else "a single fit"
        raise LeafwiseValueError(
            f"plot_map takes a batch with one or two axes, but this is {what}.\n"
            + ("Pick a plane, as with result[0]." if rows.shape else "Print it, or use plot.")
        )
    layers = _layers(found, rows.shape)
    if not isinstance(name, str) or name not in layers:
        raise LeafwiseValueError(
            f"{name!r} is not one number in each fit.\n{nearest(str(name), list(layers))}"
        )
    layer, ax = layers[name], axes_or_new(ax, "compressed")
    is_shown = rows.shaped(rows.estimates.status == Status.CONVERGED) | layer.variable.is_outcome
    layer = layer._replace(
        values=np.ma.masked_where(~is_shown | ~np.isfinite(layer.values), layer.values)
    )
    title = axis_label(name, layer.unit)
    if len(rows.shape) == 1:
        _points(ax, layer, rows.row_labels, title)
    else:
        _image(ax, layer, rows.row_labels, title)
    return ax


def _places(axis: Any, labels: Labels, number: int) -> Array:
    """Where the rows lie along an axis of the picture, which this labels."""
    keys = labels.keys_or_positions(number)
    values, attributes = keys[0].values, dict(keys[0].attributes)
    name = ", ".join(key.name for key in keys)
    axis.set_label_text(axis_label(str(attributes.get("long_name", name)), attributes.get("units")))
    if len(keys) == 1 and values.dtype.kind in "iufM":
        is_sorted = (values[1:] > values[:-1]).all() or (values[1:] < values[:-1]).all()
        if is_sorted or len(labels.shape) == 1:
            return values
    ticks = np.arange(0, len(values), math.ceil(len(values) / MAX_TICKS))
    texts = zip(*(key._replace(values=key.values[ticks]).texts for key in keys), strict=True)
    slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    slant = slant if axis.axis_name == "x" else {}
    axis.set_ticks(ticks, [literal(", ".join(text)) for text in texts], **slant)
    return np.arange(len(values))


def _points(ax: Any, layer: _Layer, labels: Labels, title: str) -> None:
    errors = layer.errors
    errors = None if errors is None else np.where(np.isfinite(errors), errors, np.nan)
    values = np.ma.filled(layer.values.astype(float), np.nan)
    ax.errorbar(_places(ax.xaxis, labels, 0), values, errors, fmt="o", ms=4, elinewidth=0.8)
    ax.set_ylabel(title)
    if layer.variable.is_status:
        seen = np.unique(np.asarray(layer.values))
        ax.set_yticks(seen, [Status(status).name for status in seen])


def _image(ax: Any, layer: _Layer, labels: Labels, title: str) -> None:
    places = _places(ax.xaxis, labels, 1), _places(ax.yaxis, labels, 0)
    style: dict[str, Any] = {"shading": "nearest", "rasterized": True}
    if layer.variable.is_status:
        seen, codes = np.unique(np.asarray(layer.values), return_inverse=True)
        colours = _require("matplotlib", "plot").colormaps["tab10"](seen)
        style["cmap"] = _require("matplotlib.colors", "plot").ListedColormap(colours)
        codes = codes.reshape(labels.shape)
        mesh = ax.pcolormesh(*places, codes, vmin=-0.5, vmax=len(seen) - 0.5, **style)
        bar = ax.figure.colorbar(mesh, ax=ax)
        bar.set_ticks(range(len(seen)), labels=[Status(status).name for status in seen])
    else:
        shown = np.ma.compressed(layer.values)
        is_clipped = shown.size * CLIPPED >= 1
        if is_clipped:
            style["vmin"], style["vmax"] = np.quantile(shown, [CLIPPED, 1 - CLIPPED])
        mesh = ax.pcolormesh(*places, layer.values, **style)
        ax.figure.colorbar(mesh, ax=ax, label=title, extend="both" if is_clipped else "neither")
    units = {dict(labels.keys_or_positions(i)[0].attributes).get("units") for i in range(2)}
    if len(units) == 1 and (None not in units or not labels.keys(0) + labels.keys(1)):
        ax.set_aspect("equal")
