"""Data as people hold it, as plain arrays with the points last."""

import dataclasses
import datetime
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from leafwise.curves._features import Floats
from leafwise.errors import LeafwiseTypeError, LeafwiseValueError
from leafwise.tree import astropy_unit, check_not_narrowed, is_instance, is_quantity, meaning_of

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
        return np.take_along_axis(flat(values), np.argsort(flat(self.x), kind="stable"), 1)


def flat(array: Any) -> Any:
    """An array with the points last, as rows."""
    return array.reshape(-1, array.shape[-1])


def float_dtype() -> np.dtype[Any]:
    """That in which curves are fitted."""
    return np.dtype(jax.dtypes.canonicalize_dtype(float))


def unit_of(value: Any) -> Any:
    """The Astropy unit of a quantity or a column, or None."""
    return value.unit if is_quantity(value) else astropy_unit(value)


def step_unit(unit: Any) -> Any:
    """The unit of a difference of two values, which for magnitudes has no zero point."""
    return getattr(unit, "function_unit", unit)


def numbers(value: Any, name: str, unit: Any = None, *, of: str = "") -> Floats:
    """Floats, with NaN for what is masked. A quantity is converted to `unit`, that of `of`."""
    own = unit_of(value)
    if own is None and (meaning := meaning_of(value)):
        raise meaning.refusal(name)
    array = _floats(value.value if is_quantity(value) else value, name)
    if own is None or own == unit:
        return array
    try:
        return np.asarray(own.to("" if unit is None else unit, array))
    except (TypeError, ValueError):
        has = "has no unit" if unit is None else f"is in {unit}"
        raise LeafwiseValueError(
            f"{name} is in {own}, but {of} {has}.\nGive them units that agree, or plain numbers."
        ) from None


def _floats(value: Any, name: str) -> Floats:
    if isinstance(value, jax.core.Tracer):
        raise LeafwiseTypeError(
            f"{name} is being traced, but fit_curve cannot run under jit, vmap or grad.\n"
            "Call it directly: more axes in y make a batch."
        )
    if isinstance(value, list | tuple) and any(np.ma.isMaskedArray(item) for item in value):
        value = [np.ma.filled(np.ma.asarray(item, float), np.nan) for item in value]
    try:
        if isinstance(value, list | tuple) and any(unit_of(item) for item in value[:1]):
            raise TypeError("it is a list of quantities, and not one quantity")
        array = np.asarray(value)
        _refuse_dates(array, name)
        if array.dtype.kind == "O" and hasattr(value, "to_numpy"):
            array = value.to_numpy(float, na_value=np.nan)
        if array.dtype.kind not in "biufO":
            raise TypeError(f"it is {array.dtype}")
        floats = array.astype(float)
    except (TypeError, ValueError) as error:
        if isinstance(error, LeafwiseTypeError):
            raise
        raise LeafwiseTypeError(
            f"{name} is not an array of real numbers: {error}.\n"
            "Pass numbers, with NaN for any that are missing. For rows of unequal length, use "
            "leafwise.ragged."
        ) from None
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        floats[np.broadcast_to(value.mask, floats.shape)] = np.nan
    return floats


def _refuse_dates(array: NDArray[Any], name: str) -> None:
    first = array.flat[0] if array.size and array.dtype.kind == "O" else None
    is_date = isinstance(first, datetime.date) or is_instance(first, "pandas", "Period")
    if array.dtype.kind == "M" or is_date:
        found, elapsed = "dates", f"({name} - {name}.min())"
    elif array.dtype.kind == "m" or isinstance(first, datetime.timedelta):
        found, elapsed = "durations", name
    else:
        return
    raise LeafwiseTypeError(
        f"{name} holds {found}, and a curve needs numbers in a unit of your choice.\n"
        f"For days, pass {elapsed} / np.timedelta64(1, 'D'), with {name} a NumPy or pandas array."
    )


def refuse_where(is_bad: Any, values: Floats, name: str, fix: str) -> None:
    """Refuse the first bad entry, by its position."""
    if np.any(is_bad):
        at = np.unravel_index(np.argmax(is_bad), values.shape)
        where = f"[{', '.join(map(str, at))}]" if at else ""
        more = np.count_nonzero(is_bad) - 1
        others = f", and {more:,} more like it" if more else ""
        raise LeafwiseValueError(f"{name}{where} is {values[at]:g}{others}.\n{fix}")


def _check_precision(given: Any, values: Floats, name: str) -> None:
    if float_dtype() == values.dtype or not np.isfinite(values).any():
        return
    with np.errstate(all="ignore"):
        lost = np.nanmax(np.abs(values.astype(float_dtype()) - values))
    is_wide = getattr(getattr(given, "dtype", None), "kind", "") == "f" and given.dtype.itemsize > 4
    if is_wide or lost > _NARROWING_LOSS * (np.nanmax(values) - np.nanmin(values) or np.inf):
        check_not_narrowed(values, name)


def _along(values: Floats, name: str, shape: tuple[int, ...], axis: int) -> Floats:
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


def _covariance(given: Any, unit: Any, used: NDArray[np.bool_]) -> Floats:
    matrix = numbers(given, "covariance", unit and unit**2, of="y squared")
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


def read(
    x: Any, y: Any, sigma: Any, x_sigma: Any, covariance: Any, axis: int, *, counts: bool
) -> Points:
    """Check and convert the data of a call."""
    x_unit, y_unit = unit_of(x), unit_of(y)
    xs, ys = numbers(x, "x", x_unit), numbers(y, "y", y_unit)
    for given, values, name in ((x, xs, "x"), (y, ys, "y")):
        refuse_where(np.isinf(values), values, name, "To leave a point out, make it NaN.")
        _check_precision(given, values, name)
    if counts:
        refuse_where(
            ys < 0, ys, "y", "Counts cannot be negative. Fit a background; do not subtract it."
        )
    if ys.ndim == 2 and ys.shape[1] == 1 and xs.size == len(ys):
        ys, axis = ys[:, 0], -1
    if not isinstance(axis, int | np.integer) or not -ys.ndim <= axis < ys.ndim or not ys.size:
        raise LeafwiseValueError(
            f"y has shape {ys.shape}, with no points along axis {axis!r}.\n"
            "Pass an array of points, and as axis the one along which they lie."
        )
    xs = _along(xs, "x", ys.shape, axis)
    sigmas = x_sigmas = None
    is_missing = np.isnan(xs)
    if sigma is not None:
        sigmas = numbers(sigma, "sigma", step_unit(y_unit), of="y")
        refuse_where(
            (sigmas <= 0) & _matters(sigmas, ys),
            sigmas,
            "sigma",
            "An error must be above zero. To leave a point out, make its sigma infinite; for "
            "counts, use noise='poisson'.",
        )
        sigmas = _along(sigmas, "sigma", ys.shape, axis)
        is_missing = is_missing | ~np.isfinite(sigmas)
        sigmas = np.where(np.isfinite(sigmas) & (sigmas > 0), sigmas, 1.0)
    if x_sigma is not None:
        x_sigmas = numbers(x_sigma, "x_sigma", step_unit(x_unit), of="x")
        refuse_where(
            x_sigmas < 0, x_sigmas, "x_sigma", "An error cannot be negative; 0 is an exact x."
        )
        x_sigmas = _along(x_sigmas, "x_sigma", ys.shape, axis)
        is_missing = is_missing | ~np.isfinite(x_sigmas)
        x_sigmas = np.where(np.isfinite(x_sigmas), x_sigmas, 0.0)
    ys = np.ascontiguousarray(np.moveaxis(ys, axis, -1))
    ys[np.broadcast_to(is_missing, ys.shape)] = np.nan
    used = ~np.isnan(flat(ys)).all(axis=0)
    if not used.any():
        raise LeafwiseValueError(
            "Every point is left out: its x, y or sigma is NaN or masked, or its sigma is "
            "infinite.\nCheck the data, and that a mask is True for the points to leave out."
        )
    if np.isnan(xs).any():
        last = np.fmax.reduce(xs, axis=-1, keepdims=True)
        xs = np.where(np.isnan(xs), np.nan_to_num(last, nan=np.nanmax(xs)), xs)
    return Points(
        np.array(xs),
        ys,
        sigmas,
        x_sigmas,
        None if covariance is None else _covariance(covariance, step_unit(y_unit), used),
        int(axis),
        (_name(x, "x"), _name(y, "counts" if counts else "y")),
        (str(x_unit or ""), str(y_unit or "")),
    )


def _matters(sigma: Floats, y: Floats) -> Any:
    """Which errors belong to a point that is there."""
    return ~np.isnan(y) if sigma.shape == y.shape else True
