"""The x, y and errors of a curve, checked, as plain arrays with the points last."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from leafwise.curves._features import Floats
from leafwise.data import Grid, as_floats, is_named, step_unit, unit_of
from leafwise.errors import LeafwiseValueError
from leafwise.fitting import NeedsFloat64Error

_NARROWING_LOSS = 1e-4
"""Rounding to float32 may move a point by this share of the data's range, but no more."""

_ASYMMETRY = 1e-6
"""Of a covariance, as a correlation. More than float32's rounding leaves."""


@dataclasses.dataclass(frozen=True, eq=False)
class Points:
    """What a curve is fitted to. An array has either `y`'s shape, or one row that serves all.

    Attributes:
        x: Finite throughout: a missing one is replaced by another.
        y: NaN at every point that is left out.
        axis: Where the user's `y` has its points.
        names: What the data call x and y.
        units: Theirs, as text.
    """

    x: Floats
    y: Floats
    sigma: Floats | None
    x_sigma: Floats | None
    covariance: Floats | None
    axis: int
    names: tuple[str, str]
    units: tuple[str, str]

    @property
    def batch(self) -> tuple[int, ...]:
        return self.y.shape[:-1]

    @property
    def used(self) -> NDArray[np.bool_]:
        return ~np.isnan(self.y)

    def rows(self, positions: NDArray[np.intp]) -> "Points":
        """The rows at these flat positions, in their shape."""
        arrays = {name: getattr(self, name) for name in ("x", "y", "sigma", "x_sigma")}
        picked: dict[str, Any] = {
            k: flat(v)[positions] for k, v in arrays.items() if v is not None and v.ndim > 1
        }
        return dataclasses.replace(
            self, **picked, axis=self.axis if positions.shape == self.batch else -1
        )

    def in_order(self, values: Any) -> Any:
        """Any array over the points as rows, by ascending x."""
        order = np.argsort(flat(self.x), kind="stable")
        if len(order) == 1:  # several times quicker
            return np.take(flat(values), order[0], axis=1)
        return np.take_along_axis(flat(values), order, 1)


def flat(array: Any) -> Any:
    """An array with the points last, as rows."""
    return array.reshape(-1, array.shape[-1])


def float_dtype() -> np.dtype[Any]:
    """That in which curves are fitted."""
    return np.dtype(jax.dtypes.canonicalize_dtype(float))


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


def _along(values: NDArray[Any], name: str, shape: tuple[int, ...], axis: int) -> NDArray[Any]:
    """One row for all, or `y`'s shape with the points last."""
    count = shape[axis]
    is_row = (
        values.size == count and (values.ndim == 1 or len(shape) == 1) and count in values.shape
    )
    if is_row or (values.ndim == 0 and name != "x"):
        return np.broadcast_to(values.ravel(), count)
    if values.ndim == len(shape) and all(
        a in (1, b) for a, b in zip(values.shape, shape, strict=True)
    ):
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
    raise LeafwiseValueError(
        f"{name} has shape {values.shape}, but y has shape {shape}, with {count:,} points along "
        f"axis {axis}.\n{fix}"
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


def _name(value: Any, default: str) -> str:
    name = getattr(value, "name", None)
    return name if isinstance(name, str) and name else default


def _refuse_at_points(
    is_bad: Any, values: Floats, name: str, is_there: NDArray[np.bool_], axis: int, fix: str
) -> None:
    """Refuse a bad entry, unless every point that it serves is left out anyway.

    `is_there` has the shape of y, with the points last.
    """
    if np.any(is_bad):
        shape = np.moveaxis(is_there, -1, axis).shape
        entries = _along(np.arange(values.size).reshape(values.shape), name, shape, axis)
        serves = np.zeros(values.size, bool)
        serves[np.broadcast_to(entries, is_there.shape)[is_there]] = True
        refuse_where(is_bad & serves.reshape(values.shape), values, name, fix)


def read(
    x: Any, y: Any, sigma: Any, x_sigma: Any, covariance: Any, axis: int, *, counts: bool
) -> tuple[Points, Grid]:
    """Check and convert the data of a call. The grid has the names and labels of their axes."""
    x_unit, y_unit = unit_of(x), unit_of(y)
    xs, ys = as_floats(x, "x", x_unit), as_floats(y, "y", y_unit)
    _check_precision(xs)
    _check_precision(ys)
    is_column = ys.ndim == 2 and ys.shape[1] == 1 and xs.size == len(ys)
    axis = 0 if is_column else axis
    if not isinstance(axis, int | np.integer) or not -ys.ndim <= axis < ys.ndim or not ys.size:
        raise LeafwiseValueError(
            f"y has shape {ys.shape}, with no points along axis {axis!r}.\n"
            "Pass an array of points, and as axis the one along which they lie."
        )
    grid = Grid(y, ys.shape, int(axis), x, (sigma, x_sigma))
    if not is_named(x):
        grid.check_coordinate(xs)
    given = {"x": grid.laid(xs, x, "x")}
    for name, value, unit, of in (("sigma", sigma, y_unit, "y"), ("x_sigma", x_sigma, x_unit, "x")):
        if value is not None:
            given[name] = grid.laid(as_floats(value, name, step_unit(unit), of=of), value, name)
    ys, axis = (ys[:, 0], -1) if is_column else (ys, grid.axis)
    laid = {name: _along(values, name, ys.shape, axis) for name, values in given.items()}
    is_there = ~np.isnan(np.moveaxis(ys, axis, -1))
    for name, values in laid.items():
        is_there &= ~np.isnan(values) if name == "x" else np.isfinite(values)
    for name, values in (given | {"y": ys}).items():
        for is_bad, fix in _faults(name, values, counts):
            _refuse_at_points(is_bad, values, name, is_there, axis, fix)
    if not is_there.any() and ys.ndim == 1:
        raise every_point_left_out()
    ys = np.ascontiguousarray(np.moveaxis(ys, axis, -1))
    ys[~is_there] = np.nan
    used = flat(is_there).any(axis=0)
    sigmas, x_sigmas = laid.get("sigma"), laid.get("x_sigma")
    points = Points(
        _finite(laid["x"]),
        ys,
        None if sigmas is None else np.where(np.isfinite(sigmas) & (sigmas > 0), sigmas, 1.0),
        None if x_sigmas is None else np.where(np.isfinite(x_sigmas), np.maximum(x_sigmas, 0), 0.0),
        None if covariance is None else _covariance(covariance, step_unit(y_unit), used, grid),
        int(axis),
        (_name(x, "x"), _name(y, "counts" if counts else "y")),
        (str(x_unit or ""), str(y_unit or "")),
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
        yield values <= 0, f"An error must be above zero. {fix}"
    elif name == "x_sigma":
        yield values < 0, "An error cannot be negative; 0 is an exact x."
    else:
        yield np.isinf(values), "To leave a point out, make it NaN."
    if name == "y" and counts:
        yield values < 0, "Counts cannot be negative. Fit a background; do not subtract it."


def _finite(x: Floats) -> Floats:
    """A copy with the largest x of its row, or of any, in place of each that is missing."""
    if (is_finite := np.isfinite(x)).all():
        return np.array(x)
    last = np.fmax.reduce(np.where(is_finite, x, np.nan), axis=-1, keepdims=True)
    return np.where(
        is_finite, x, np.nan_to_num(last, nan=np.nanmax(last) if is_finite.any() else 1)
    )
