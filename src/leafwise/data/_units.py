"""Real data as floats in a given unit."""

from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from leafwise.data._axes import is_named
from leafwise.data._containers import (
    SEQUENCES,
    bare_array,
    not_numbers,
    unwrapped,
    with_fills_masked,
)
from leafwise.errors import LeafwiseTypeError, LeafwiseValueError
from leafwise.tree import astropy_unit, is_instance, is_quantity, meaning_of

_MOST_NESTED = 8
"""How far down nested lists a unit is looked for. One that lies deeper is refused, not lost."""


def unit_of(value: Any) -> Any:
    """The Astropy unit of a quantity, column or image, or of the first in a list; or None."""
    for _ in range(_MOST_NESTED):
        if isinstance(value, SEQUENCES) and value:
            value = value[0]
    value = unwrapped(value)
    has_own = is_quantity(value) or is_instance(value, "astropy.nddata", "NDData")
    return value.unit if has_own else astropy_unit(value)


def unit_text(value: Any) -> str:
    """Its Astropy unit, or else the `units` that xarray or netCDF keep as text; or nothing."""
    if (unit := unit_of(value)) is not None:
        return str(unit)
    attributes = getattr(value, "attrs", None) if is_named(value) else {}
    text = getattr(value, "units", "") if attributes is None else attributes.get("units")
    return text if isinstance(text, str) else ""


def step_unit(unit: Any) -> Any:
    """The unit of a difference of two values, which for magnitudes has no zero point."""
    return getattr(unit, "function_unit", unit)


def as_floats(value: Any, name: str, unit: Any = None, *, of: str = "") -> NDArray[np.float64]:
    """A new array, with NaN for what is missing. A quantity is put in `unit`, that of `of`."""
    if (array := as_numbers(value, name, unit, of=of)).dtype.kind == "c":
        raise not_numbers(name, f"it is {getattr(value, 'dtype', array.dtype)}")
    return array


def as_numbers(value: Any, name: str, unit: Any = None, *, of: str = "") -> NDArray[Any]:
    """As `as_floats`, but complex numbers stay so."""
    if isinstance(value, jax.core.Tracer):
        raise LeafwiseTypeError(
            f"{name} is being traced, but fit_curve cannot run under jit, vmap or grad.\n"
            "Call it directly: more axes in y make a batch."
        )
    source, own, value = value, unit_of(value), unwrapped(value)
    if own is not None and isinstance(value, SEQUENCES):
        rows = [as_numbers(item, f"{name}[{i}]", unit, of=of) for i, item in enumerate(value)]
        return bare_array(rows, name)
    if own is None and (meaning := meaning_of(value)):
        raise meaning.refusal(name)
    array = bare_array(value.value if is_quantity(value) else value, name, reads_text=True)
    if array.dtype.names:
        raise not_numbers(name, f"it is {array.dtype}")
    array = with_fills_masked(array, source)
    floats = np.array(array, complex if array.dtype.kind == "c" else float)
    if np.ma.is_masked(array):
        floats[np.ma.getmaskarray(array)] = np.nan
    if own is None or own == unit:
        return floats
    try:
        return np.asarray(own.to("" if unit is None else unit, floats))
    except (TypeError, ValueError):
        has = "has no unit" if unit is None else f"is in {unit}"
        raise LeafwiseValueError(
            f"{name} is in {own}, but {of} {has}.\nGive them units that agree, or plain numbers."
        ) from None
