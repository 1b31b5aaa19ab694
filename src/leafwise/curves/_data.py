"""Check the x, y and errors of a call, and convert them to `Points`."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leafwise.curves._features import Floats
from leafwise.curves._form import PointForm, as_parts
from leafwise.curves._points import Points, flat, float_dtype
from leafwise.data import (
    Grid,
    as_floats,
    as_numbers,
    axes_of,
    is_named,
    step_unit,
    unit_of,
    unit_text,
)
from leafwise.errors import LeafwiseValueError
from leafwise.fitting import NeedsFloat64Error

_NARROWING_LOSS = 1e-4
"""Rounding to float32 may move a point by this share of the data's range, but no more."""

_ASYMMETRY = 1e-6
"""Of a covariance, as a correlation. More than float32's rounding leaves."""


def refuse_where(is_bad: Any, values: Floats, name: str, fix: str) -> None:
    """Refuse the first bad entry, by its position."""
    if np.any(is_bad):
        at = np.unravel_index(np.argmax(is_bad), values.shape)
        where = f"[{', '.join(map(str, at))}]" if at else ""
        more = np.count_nonzero(is_bad) - 1
        others = f", and {more:,} more like it" if more else ""
        raise LeafwiseValueError(f"{name}{where} is {values[at]:g}{others}.\n{fix}")


def _check_precision(values: Floats) -> None:
    """Integers and tuples have no floating dtype, but may have more digits than float32."""
    if float_dtype() == values.dtype or not (values := values[np.isfinite(values)]).size:
        return
    lost = np.max(np.abs(values.astype(float_dtype()) - values))
    if lost > _NARROWING_LOSS * (np.ptp(values) or np.inf):
        raise NeedsFloat64Error


def _points_last(values: NDArray[Any], axes: tuple[int, ...]) -> NDArray[Any]:
    """An array of y's shape, with its points along one last axis."""
    moved = np.moveaxis(values, axes, range(-len(axes), 0))
    return moved.reshape(*moved.shape[: -len(axes)], -1)


def _laid(
    values: NDArray[Any], name: str, shape: tuple[int, ...], axes: tuple[int, ...]
) -> NDArray[Any]:
    """One row for all, or `y`'s shape with the points last."""
    if len(axes) == 1:
        return _along(values, name, shape, axes[0])
    points, others = tuple(shape[axis] for axis in axes), np.delete(range(len(shape)), axes)
    if values.ndim == len(shape) and all(values.shape[axis] == 1 for axis in others):
        values = values.squeeze(tuple(others))
    # Fewer axes are not broadcast: on a square image, x and y would both run along the last.
    if not values.ndim or _broadcasts(values.shape, points):
        return np.broadcast_to(values, points).ravel()
    if _broadcasts(values.shape, shape):
        return _points_last(np.broadcast_to(values, shape), axes)
    raise LeafwiseValueError(
        f"{name} has shape {values.shape}, but y has shape {shape}, with its points in the shape "
        f"{points}.\nGive {name} the axes of either, each of its length or of 1, as np.meshgrid "
        "and np.ogrid do."
    )


def _broadcasts(own: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    return len(own) == len(shape) and all(a in (1, b) for a, b in zip(own, shape, strict=True))


def _along(values: NDArray[Any], name: str, shape: tuple[int, ...], axis: int) -> NDArray[Any]:
    count = shape[axis]
    is_row = (
        values.size == count and (values.ndim == 1 or len(shape) == 1) and count in values.shape
    )
    if is_row or (values.ndim == 0 and name != "x"):
        return np.broadcast_to(values.ravel(), count)
    if _broadcasts(values.shape, shape):
        if values.shape[axis] == count:
            return (
                np.moveaxis(np.broadcast_to(values, shape), axis, -1)
                if values.size > count
                else values.ravel()
            )
        if name != "x":
            return np.moveaxis(np.broadcast_to(values, shape), axis, -1)
    fix = f"Give {name} one value for each point, or the shape of y."
    if name == "x" and values.ndim == 1 and values.size in shape:
        fix = f"If the points lie along axis {shape.index(values.size)} of y, pass that as axis."
    elif name == "sigma" and values.shape == (count, count):
        fix = "Pass a covariance matrix as covariance=."
    elif values.ndim > 1 and values.shape == shape[-values.ndim :]:
        fix = f"If each fit is an image, pass axis={tuple(range(-values.ndim, 0))}."
    raise LeafwiseValueError(
        f"{name} has shape {values.shape}, but y has shape {shape}, with {count:,} points along "
        f"axis {axis - len(shape) if axis == len(shape) - 1 else axis}.\n{fix}"
    )


def _covariance(given: Any, unit: Any, used: NDArray[np.bool_], grid: Grid) -> Floats:
    matrix = as_floats(given, "covariance", unit and unit**2, of="y squared")
    matrix = grid.over_points(matrix, given, "covariance")
    if matrix.shape != (used.size, used.size):
        raise LeafwiseValueError(
            f"covariance has shape {matrix.shape}, but there are {used.size:,} points.\n"
            "Pass a square matrix over the points, or their standard deviations as sigma."
        )
    counts = np.outer(used, used)
    refuse_where(
        counts & ~np.isfinite(matrix), matrix, "covariance", "To leave a point out, make its y NaN."
    )
    refuse_where(
        np.diag(used) & (matrix <= 0), matrix, "covariance", "A variance must be above zero."
    )
    with np.errstate(invalid="ignore"):
        scale = np.sqrt(np.diag(matrix))
        differs = counts & (np.abs(matrix - matrix.T) > _ASYMMETRY * np.outer(scale, scale))
    refuse_where(
        differs, matrix, "covariance", "It differs from its mirror image. Pass a symmetric matrix."
    )
    return matrix


def name_of(value: Any, default: str) -> str:
    """The name of a column or a DataArray."""
    name = getattr(value, "name", None)
    return name if isinstance(name, str) and name else default


def _refuse_at_points(
    is_bad: Any, values: Floats, name: str, is_there: NDArray[np.bool_], form: PointForm, fix: str
) -> None:
    """Refuse a bad entry, unless every point that it serves is left out anyway.

    `is_there` has the shape of y, with the points last.
    """
    if np.any(is_bad):
        shaped = is_there.reshape(is_there.shape[:-1] + form.shape)
        shape = np.moveaxis(shaped, form.last_axes, form.axes).shape
        entries = _laid(np.arange(values.size).reshape(values.shape), name, shape, form.axes)
        serves = np.zeros(values.size, bool)
        serves[np.broadcast_to(entries, is_there.shape)[is_there]] = True
        refuse_where(is_bad & serves.reshape(values.shape), values, name, fix)


def variables_of(x: Any) -> dict[str, Any]:
    """Each variable, by what a message calls it."""
    return {f"x[{i}]": each for i, each in enumerate(x)} if isinstance(x, tuple) else {"x": x}


def x_unit_of(x: Any) -> Any:
    """The unit of x, or the one that all its variables have; or None."""
    first, *rest = map(unit_of, variables_of(x).values())
    return first if all(unit == first for unit in rest) else None


def checked_axes(axis: Any, y: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    """One axis or several, each by its number or by the name of its dimension."""
    dims = [own.name for own in axes_of(y)]
    given = axis if isinstance(axis, tuple | list) else [axis]
    axes = [dims.index(a) if isinstance(a, str) and a in dims else a for a in given]
    are_there = all(isinstance(a, int | np.integer) and -len(shape) <= a < len(shape) for a in axes)
    if not (are_there and all(shape) and len({a % len(shape) for a in axes}) == len(axes) > 0):
        named = f" and the dimensions {tuple(dims)}" * is_named(y)
        raise LeafwiseValueError(
            f"y has shape {shape}{named}, with no points along axis {axis!r}.\n"
            "Pass an array of points, and as axis the one along which they lie, or a tuple that "
            "has each of several once."
        )
    return tuple(map(int, axes))


def grid_of(given: Mapping[str, Any]) -> Grid:
    """The grid of a call's arguments, whose y is an array. No data are read."""
    x, y = given["x"], given["y"]
    axes = checked_axes(given["axis"], y, y.shape)
    return Grid(y, y.shape, axes, x, (given["sigma"], given["x_sigma"]))


def read(
    x: Any,
    y: Any,
    sigma: Any,
    x_sigma: Any,
    covariance: Any,
    axis: Any,
    *,
    counts: bool,
    is_batch: bool = False,
    wanted: Callable[[list[int]], Any] = lambda axes: True,
) -> tuple[Points, Grid]:
    """Check and convert the data of a call. The grid has the names and labels of their axes.

    `wanted` is given the axes of y that make the batch, and says which rows are to be fitted.
    A y of shape (n, 1) is one column of points, unless it is known that it `is_batch`.
    """
    variables, y_unit = variables_of(x), unit_of(y)
    xs = {name: as_floats(each, name, unit_of(each)) for name, each in variables.items()}
    ys = as_numbers(y, "y", y_unit)
    is_complex = np.iscomplexobj(ys)
    for values in (*xs.values(), as_parts(ys.ravel()) if is_complex else ys):
        _check_precision(values)
    is_column = ys.ndim == 2 and ys.shape[1] == 1 and {v.size for v in xs.values()} == {len(ys)}
    is_column &= not is_batch
    grid = Grid(
        y, ys.shape, checked_axes(0 if is_column else axis, y, ys.shape), x, (sigma, x_sigma)
    )
    if "x" in xs and not is_named(x):
        grid.check_coordinate(xs["x"])
    given = {name: grid.laid(xs[name], each, name) for name, each in variables.items()}
    for name, value, of in (("sigma", sigma, "y"), ("x_sigma", x_sigma, "x")):
        if value is not None:
            convert = as_numbers if is_complex and of == "y" else as_floats
            unit = step_unit(y_unit if of == "y" else x_unit_of(x))
            given[name] = grid.laid(convert(value, name, unit, of=of), value, name)
    ys, axes = (ys[:, 0], (0,)) if is_column else (ys, grid.axes)
    form = PointForm(
        axes, tuple(ys.shape[a] for a in axes), grid.dims, isinstance(x, tuple), is_complex
    )
    laid = {name: _laid(values, name, ys.shape, axes) for name, values in given.items()}
    rows = np.ascontiguousarray(_points_last(ys, axes))
    is_there = ~np.isnan(rows) & np.expand_dims(wanted([] if is_column else grid.batch), -1)
    for name, values in laid.items():
        is_there &= ~np.isnan(values) if name in xs else np.isfinite(values)
    for name, values in (given | {"y": ys}).items():
        for is_bad, fix in _faults(name, values, counts):
            _refuse_at_points(is_bad, values, name, is_there, form, fix)
    if not is_there.any() and rows.ndim == 1:
        raise every_point_left_out()
    if is_complex:
        laid = {k: as_parts(v) if np.iscomplexobj(v) else np.tile(v, 2) for k, v in laid.items()}
        rows, is_there = as_parts(rows), np.tile(is_there, 2)
    rows[~is_there] = np.nan
    used = flat(is_there).any(axis=0)
    sigmas, x_sigmas = laid.get("sigma"), laid.get("x_sigma")
    points = Points(
        tuple(map(_finite, np.broadcast_arrays(*(laid[name] for name in xs)))),
        rows,
        None if sigmas is None else np.where(np.isfinite(sigmas) & (sigmas > 0), sigmas, 1.0),
        None if x_sigmas is None else np.where(np.isfinite(x_sigmas), np.maximum(x_sigmas, 0), 0.0),
        None if covariance is None else _covariance(covariance, step_unit(y_unit), used, grid),
        form,
        (*(name_of(v, k) for k, v in variables.items()), name_of(y, "counts" if counts else "y")),
        tuple(map(unit_text, (*variables.values(), y))),
    )
    return points, grid


def every_point_left_out() -> LeafwiseValueError:
    """The error for one fit that has no points."""
    return LeafwiseValueError(
        "Every point is left out: its x, y or sigma is NaN or masked, or its sigma is "
        "infinite.\nCheck the data, and that a mask is True for the points to leave out."
    )


def _faults(name: str, values: Floats, counts: bool) -> Iterator[tuple[Any, str]]:
    """Which entries no point can have, and what to do about them."""
    if name == "sigma":
        fix = "To leave a point out, make its sigma infinite; for counts, use noise='poisson'."
        least = np.minimum(values.real, values.imag) if np.iscomplexobj(values) else values
        yield least <= 0, f"An error must be above zero. {fix}"
    elif name == "x_sigma":
        yield values < 0, "An error cannot be negative; 0 is an exact x."
    else:
        yield np.isinf(values), "To leave a point out, make it NaN."
    if name == "y" and counts and not np.iscomplexobj(values):
        yield values < 0, "Counts cannot be negative. Fit a background; do not subtract it."


def _finite(x: Floats) -> Floats:
    """A copy in which each missing x repeats its neighbour, which changes no integral over x."""
    if (is_finite := np.isfinite(x)).all():
        return np.array(x)
    places = np.where(is_finite, np.arange(x.shape[-1]), is_finite.argmax(axis=-1)[..., None])
    filled = np.take_along_axis(x, np.maximum.accumulate(places, axis=-1), -1)
    return np.where(np.isfinite(filled), filled, x[is_finite].max() if is_finite.any() else 1)
