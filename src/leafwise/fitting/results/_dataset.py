"""The estimates of a batch as labelled arrays."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from leafwise.data import Labels, unused
from leafwise.errors import _require
from leafwise.fitting.results._record import FitRecord
from leafwise.solvers import Array, Status
from leafwise.tree import entry_name

MAX_NAME_BYTES = 200
"""netCDF allows 256, and a name may yet gain `_error` or underscores."""


class Variable(NamedTuple):
    """A leaf, something derived from the leaves, or how the fits ended.

    Attributes:
        has_rows: Whether the batch's axes are in front of its own. A shared leaf has none.
        units: One for each of its entries, or nothing if none has any.
        is_outcome: Whether it is the status or the cost.
    """

    name: str
    values: Array
    errors: Array | None = None
    has_rows: bool = True
    units: tuple[str, ...] = ()
    is_outcome: bool = False

    @property
    def is_status(self) -> bool:
        return self.is_outcome and self.values.dtype.kind == "i"


def variables(
    record: FitRecord,
    rows: FitRecord,
    derived: Mapping[str, tuple[Array, Array]],
    units: Mapping[str, str],
) -> list[Variable]:
    """All that a record has. `rows` are its whole rows, as independent fits."""
    errors, found = record.field("errors") or {}, []
    slots = {slot.path: slot for slot in record.layout.reference.slots}
    for path, values in record.values.items():
        slot, own = slots[path], tuple[str, ...]()
        if units or slot.unit is not None:
            names = (entry_name(path, slot.shape, entry) for entry in range(slot.size))
            own = tuple(units.get(name) or str(slot.unit or "") for name in names)
        found.append(Variable(path, values, errors.get(path), values.ndim > len(slot.shape), own))
    for name, (values, error) in derived.items():
        if np.any(error != 0):
            unit = (units.get(name, ""),)
            found.append(Variable(name, rows.shaped(values), rows.shaped(error), units=unit))
    outcomes = {"status": rows.estimates.status.astype(np.int8), "cost": rows.cost}
    return found + [
        Variable(f"fit_{name}" if name in slots else name, rows.shaped(values), is_outcome=True)
        for name, values in outcomes.items()
    ]


def _legal(name: str) -> str:
    """The nearest name that netCDF takes. A slash would make a group of it."""
    name = unicodedata.normalize("NFC", name)
    name = "".join(c if c.isprintable() and c != "/" else "_" for c in name)
    name = name if re.match(r"\w", name) else f"value{name}"
    return name.encode()[:MAX_NAME_BYTES].decode(errors="ignore").rstrip()


def dataset(found: Sequence[Variable], labels: Labels) -> Any:
    """The names of the data's own dimensions and coordinates go first, if two would be the same."""
    xarray, taken = _require("xarray", "xarray"), set[str]()

    def claimed(name: str) -> str:
        taken.add(name := unused(_legal(name), taken))
        return name

    given = dict.fromkeys((*labels.dims, *(x.name for x in labels.coordinates)))
    names = {name: claimed(name) for name in given}
    dims, coordinates = [names[dim] for dim in labels.dims], {}
    for x in labels.coordinates:
        attributes = {"long_name": x.name} if names[x.name] != x.name else {}
        along = [dims[axis] for axis in x.axes]
        coordinates[names[x.name]] = along, x.values.copy(), attributes | dict(x.attributes)
    arrays = {}
    for variable, name in [(x, claimed(x.name)) for x in found]:
        along = dims * variable.has_rows
        along += [claimed(f"{name}_dim_{i}") for i in range(variable.values.ndim - len(along))]
        arrays[name] = along, variable.values.copy(), _attributes(variable, variable.name or name)
        if variable.errors is not None:
            described = _attributes(variable, f"standard error of {variable.name or name}")
            arrays[claimed(f"{name}_error")] = along, variable.errors.copy(), described
    return xarray.Dataset(arrays, coordinates)


def _attributes(variable: Variable, long_name: str) -> dict[str, Any]:
    """As the CF conventions have them."""
    found: dict[str, Any] = {"long_name": long_name}
    if len(set(variable.units)) > 1:  # as the coefficients of a polynomial have
        found["units_by_entry"] = "; ".join(variable.units)
    elif any(variable.units):
        found["units"] = variable.units[0]
    if variable.is_status:
        found["flag_values"] = np.array(list(Status), np.int8)
        found["flag_meanings"] = " ".join(status.name for status in Status)
    return found
