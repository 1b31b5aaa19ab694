"""Any container of numbers as a NumPy array, with what is missing still marked.

No library is imported. A container is asked through the protocols that it shares with others:

- `.data`, for the two kinds of wrapper that label another array;
- `__dask_graph__` and `compute`, for lazy arrays, whose `__array__` drops their mask;
- `__array__`, through `np.asanyarray`, which keeps a mask. Nulls arrive as NaN or as objects.
"""

import collections
import datetime
import numbers
import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from leafwise.errors import LeafwiseTypeError
from leafwise.tree import is_array, is_instance, meaning_of

SEQUENCES = (list, tuple, range, collections.deque)

_SCALARS = (numbers.Number, np.generic, type(None), str, datetime.date, datetime.timedelta)

_FILL_ATTRIBUTES = ("_FillValue", "missing_value")
"""Those of the CF conventions, which netCDF4 and xarray both take for missing data."""

MOST_AXES = 32
"""Deeper lists are no array of NumPy's, and may hold themselves."""


def is_container(value: Any) -> bool:
    """Whether this is another library's array, column or table: not NumPy's or JAX's own."""
    is_foreign = not isinstance(value, np.ndarray | np.generic | jax.Array)
    return is_foreign and (hasattr(type(value), "__array__") or _is_nddata(value))


def may_hide_a_mask(value: Any) -> bool:
    """Whether `np.asarray`, and so JAX, could drop a mask from this. Its data are not read."""
    if isinstance(value, np.ndarray):
        return _has_masked(value)
    if _is_xarray(value):
        return bool(_fill_values(value))
    if not is_container(value):
        return False
    has_mask = hasattr(type(value), "mask") and not callable(type(value).mask)
    return has_mask or is_lazy(value)


def _has_masked(value: Any) -> bool:
    """As `np.ma.is_masked`, which fails on records: their mask has a flag for each field."""
    mask = np.ma.getmask(value)
    return mask is not np.ma.nomask and bool(np.ravel(mask).view(bool).any())


def unwrapped(value: Any) -> Any:
    """The array that xarray labels, which may be lazy or have a unit; or the value itself."""
    return value.data if _is_xarray(value) else value


def _is_xarray(value: Any) -> bool:
    return any(is_instance(value, "xarray", name) for name in ("DataArray", "Variable"))


def _fill_values(value: Any) -> list[Any]:
    """The numbers that stand for gaps in xarray's data. It drops these attributes as it decodes."""
    attributes = value.attrs if _is_xarray(value) else {}
    found = (x for name in _FILL_ATTRIBUTES for x in np.ravel(attributes.get(name, ())))
    return [x for x in found if isinstance(x, np.integer | np.floating) and not np.isnan(x)]


def with_fills_masked(array: NDArray[Any], source: Any) -> NDArray[Any]:
    """The numbers of a container, masked where they equal a fill value that it declares."""
    if not (fills := _fill_values(source)) or array.dtype.kind not in "iuf":
        return array
    # A fill value of float32 data is often written down in float64.
    is_fill = np.isin(array, np.array(fills, array.dtype if array.dtype.kind == "f" else None))
    return _masked(array, is_fill) if is_fill.any() else array


def is_lazy(value: Any) -> bool:
    return hasattr(type(value), "__dask_graph__") and value.__dask_graph__() is not None


def _is_nddata(value: Any) -> bool:
    return is_instance(value, "astropy.nddata", "NDData")


def as_array(value: Any, name: str) -> NDArray[Any]:
    """Numbers, or records of numbers, with each missing one masked or NaN.

    A NumPy array is neither read nor copied. A unit is refused, since it would be lost.
    """
    if type(value) is np.ndarray and value.dtype.kind in "biufc":
        return value
    if meaning := meaning_of(value):
        raise meaning.refusal(name)
    return bare_array(value, name)


def bare_array(value: Any, name: str, *, reads_text: bool = False, depth: int = 0) -> NDArray[Any]:
    """As `as_array`, for a caller that has dealt with the unit of the value as a whole."""
    if isinstance(value, SEQUENCES):
        return _stacked(value, name, depth)
    if _is_nddata(value):
        return _masked(bare_array(value.data, name), value.mask)
    inner = unwrapped(value)
    if is_lazy(inner):
        inner = inner.compute()
    try:
        array: NDArray[Any] = np.asanyarray(inner)
    except (TypeError, ValueError) as error:
        raise not_numbers(name, str(error)) from error
    # What a container hands over may have a unit that the container did not show.
    if not meaning_of(value) and (meaning := meaning_of(inner) or meaning_of(array)):
        raise meaning.refusal(name)
    if not np.ma.isMaskedArray(array) and (mask := np.ma.getmask(array)) is not np.ma.nomask:
        array = np.ma.MaskedArray(np.asarray(array), mask)  # Astropy's Masked
    _refuse_dates(array, name)
    if array.dtype.kind == "O":
        return _from_objects(array, name, reads_text, depth)
    if not is_array(array[array.dtype.names[0]] if array.dtype.names else array):
        raise not_numbers(name, f"it holds {array.dtype} values")
    return with_fills_masked(array, value)


def not_numbers(name: str, why: str) -> LeafwiseTypeError:
    """The error for data that are no array of numbers."""
    return LeafwiseTypeError(
        f"{name} is not an array of real numbers: {why}.\n"
        "Pass numbers, with NaN for any that are missing, and convert text with .astype(float). "
        "For rows of unequal length, use leafwise.ragged."
    )


def _masked(array: NDArray[Any], mask: Any) -> NDArray[Any]:
    if mask is None:
        return array
    return np.ma.MaskedArray(array, np.broadcast_to(np.asarray(mask, bool), array.shape))


def _stacked(items: Sequence[Any], name: str, depth: int) -> NDArray[Any]:
    """Each item is read on its own, since `np.array` of a list drops their masks and units."""
    if all(issubclass(kind, _SCALARS) for kind in set(map(type, items))):
        return bare_array(np.array(items), name)
    if depth == MOST_AXES:
        raise not_numbers(name[: name.index("[")], f"its lists are over {MOST_AXES} deep")
    rows = []
    for i, item in enumerate(items):
        if meaning := meaning_of(item):
            raise meaning.refusal(f"{name}[{i}]")
        rows.append(bare_array(item, f"{name}[{i}]", depth=depth + 1))
        if rows[i].shape != rows[0].shape:
            raise not_numbers(name, f"row {i} has shape {rows[i].shape}, and row 0 {rows[0].shape}")
    array = np.array([np.asarray(row) for row in rows])
    if not any(map(np.ma.is_masked, rows)):
        return array
    return np.ma.MaskedArray(array, np.array([np.ma.getmaskarray(row) for row in rows]))


def _from_objects(array: NDArray[Any], name: str, reads_text: bool, depth: int) -> NDArray[Any]:
    """Decimals, nullable columns and columns of lists, all of which NumPy holds as objects."""
    null = getattr(sys.modules.get("pandas"), "NA", None)
    flat = np.ma.filled(array, np.nan).ravel()
    items = [np.nan if item is None or item is null else item for item in flat]
    if text := [item for item in items if isinstance(item, str | bytes)]:
        if not reads_text:
            raise not_numbers(name, f"it holds text, such as {text[0][:20]!r}")
    elif array.ndim and any(hasattr(kind, "__len__") for kind in set(map(type, items))):
        rows = _stacked(items, name, depth)
        return rows.reshape(*array.shape, *rows.shape[1:])
    try:
        return np.array([float(item) for item in items]).reshape(array.shape)
    except (TypeError, ValueError, OverflowError) as error:
        raise not_numbers(name, str(error)) from None


def _refuse_dates(array: NDArray[Any], name: str) -> None:
    objects = np.asarray(array).flat if array.dtype.kind == "O" else ()
    first = next((item for item in objects if item is not None), None)
    is_date = isinstance(first, datetime.date) or is_instance(first, "pandas", "Period")
    variable = name if name.isidentifier() else "t"
    if array.dtype.kind == "M" or is_date:
        found, elapsed = "dates", f"({variable} - {variable}.min())"
    elif array.dtype.kind == "m" or isinstance(first, datetime.timedelta):
        found, elapsed = "durations", variable
    else:
        return
    raise LeafwiseTypeError(
        f"{name} holds {found}, and a fit needs numbers in a unit of your choice.\nFor elapsed "
        f"time in days, pass {elapsed} / np.timedelta64(1, 'D'), with {variable} a NumPy or pandas "
        "array."
    )
