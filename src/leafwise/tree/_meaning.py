"""Values that mean more than their numbers, which are all that JAX would keep.

No library is imported here: a value comes from one only if the user has imported it.
"""

import sys
from typing import Any, NamedTuple

import numpy as np

from leafwise.errors import LeafwiseTypeError

_OPERATORS = ("__array_ufunc__", "__add__", "__sub__", "__mul__", "__truediv__", "__pow__")

_ORDINARY_ARITHMETIC = (
    ("numpy", "memmap"),
    ("numpy.ma", "MaskedArray"),
    ("astropy.table", "Column"),
    ("astropy.utils.masked", "Masked"),
)
"""Array subclasses whose operators, if they have their own, still compute what NumPy's do."""


class Meaning(NamedTuple):
    """What a value is, and how to pass it instead."""

    found: str
    fix: str

    def refusal(self, subject: str) -> LeafwiseTypeError:
        """The error for a value that a message calls `subject`."""
        return LeafwiseTypeError(
            f"{subject} is {self.found}, of which JAX would keep only the numbers.\n{self.fix}"
        )


def is_instance(value: object, module: str, name: str) -> bool:
    """Whether this is of a class from a library that may not have been imported."""
    cls = getattr(sys.modules.get(module), name, None)
    return cls is not None and cls in type(value).__mro__


def astropy_unit(value: Any) -> Any:
    """The unit of an Astropy quantity or column; None for anything else."""
    is_column = is_instance(value, "astropy.table", "Column") or is_instance(
        value, "astropy.table", "MaskedColumn"
    )
    return value.unit if is_column or is_instance(value, "astropy.units", "Quantity") else None


def meaning_of(value: Any) -> Meaning | None:
    """What a value carries besides numbers and a mask, if anything. Its data are not read."""
    kind = type(value)
    if kind is np.ndarray or kind.__module__.startswith(("builtins", "jax", "unxt")):
        return None
    if (unit := astropy_unit(value)) is not None:
        return _astropy_meaning(value, unit)
    if is_instance(value, "astropy.time", "TimeBase"):
        fix = "Pass elapsed time as plain numbers, such as (t - t.min()).to_value('s')."
        return Meaning(f"an Astropy {kind.__name__}", fix)
    if is_instance(value, "xarray", "DataArray"):
        # Its attributes are only labels, but it may wrap a quantity.
        inner = meaning_of(value.data) if hasattr(value.data, "units") else None
        return inner and Meaning(f"a DataArray of {inner.found}", f"Take its .data. {inner.fix}")
    if kind.__module__.startswith("pandas"):
        unit = getattr(getattr(value, "dtype", None), "units", None)  # as pint-pandas holds it
    elif hasattr(kind, "__array__") or is_instance(value, "astropy.nddata", "NDData"):
        units = (_attribute(value, name) for name in ("unit", "units"))
        unit = next((unit for unit in units if unit is not None), None)
    if unit is not None and str(unit) not in ("", "dimensionless"):
        how = f".m_as({str(unit)!r})" if hasattr(kind, "m_as") else "np.asarray"
        if is_instance(value, "astropy.nddata", "NDData"):
            how = "np.ma.array(image.data, mask=image.mask)"
        fix = f"Convert to units that agree, and pass plain numbers: use {how}."
        return Meaning(f"a {kind.__name__} in {unit}", fix)
    if isinstance(value, np.ndarray) and _has_own_arithmetic(value):
        fix = "Pass np.asarray of it, and write out in the function what its operators did."
        return Meaning(f"a {kind.__name__}, an array with arithmetic of its own", fix)
    return None


def _astropy_meaning(value: Any, unit: Any) -> Meaning | None:
    if unit == sys.modules["astropy.units"].dimensionless_unscaled:
        return None
    how = f".to_value({str(unit)!r})" if hasattr(value, "to_value") else ".value"
    return Meaning(
        f"an Astropy {type(value).__name__} in {unit}",
        f"Convert to units that agree, and pass plain numbers: use {how}. To keep the unit, "
        "pass unxt.Quantity(q.value, q.unit).",
    )


def _attribute(value: Any, name: str) -> Any:
    """An attribute, unless it is only a table's column of that name."""
    is_own = hasattr(type(value), name) or name in getattr(value, "__dict__", ())
    return getattr(value, name, None) if is_own else None


def _has_own_arithmetic(array: np.ndarray[Any, Any]) -> bool:
    if any(is_instance(array, module, name) for module, name in _ORDINARY_ARITHMETIC):
        return False
    return any(getattr(type(array), name) is not getattr(np.ndarray, name) for name in _OPERATORS)
