"""The estimates of a fit as a data frame."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from leafwise.errors import _require
from leafwise.fitting.results._record import FitRecord
from leafwise.solvers import Array, Status


class Column(NamedTuple):
    """An entry, or something derived from the entries. Arrays have an element for each fit."""

    name: str
    values: Array
    errors: Array
    at_bound: Array
    undetermined: Array
    is_tied: bool = False
    unit: str = ""
    limits: Array | tuple[float, float] = (-np.inf, np.inf)
    prior_share: Array | float = 0.0


IntervalOf = Callable[[Column], Array]
"""The lower and upper ends of an interval, for each fit or for them all."""


def _columns(record: FitRecord, derived: Mapping[str, tuple[Array, Array]]) -> list[Column]:
    """The entries in the model's order, with what is derived after the last field of its owner."""
    found, layout, columns = record.estimates, record.layout, []
    domain = record.domain
    fields = found.values, found.errors, found.at_bound, found.undetermined
    for place in layout.in_model_order:
        values, errors, at_bound, undetermined = (x if x is None else x[:, place] for x in fields)
        is_tied, unit = place >= layout.free_count, layout.unit_name(place)
        column = Column(layout.name(place), values, errors, at_bound, undetermined, is_tied, unit)
        if found.prior_share is not None:
            column = column._replace(prior_share=found.prior_share[:, place])
        columns.append(column if is_tied else column._replace(limits=domain[..., place]))
    for name, (values, errors) in derived.items():
        owner = name.rpartition(".")[0]
        own = [i for i, column in enumerate(columns) if column.name.rpartition(".")[0] == owner]
        if own and np.any(errors != 0):
            flags = np.zeros(record.count, bool), np.isinf(errors)
            columns.insert(own[-1] + 1, Column(name, values, errors, *flags))
    return columns


def data_frame(
    record: FitRecord, derived: Mapping[str, tuple[Array, Array]], ends: IntervalOf | None
) -> Any:
    """A row for each entry of one fit, or for each fit of a batch."""
    pandas, columns = _require("pandas", "pandas"), _columns(record, derived)
    cells = [{"value": c.values, "error": c.errors} for c in columns]
    for own, column in zip(cells, columns, strict=True):
        if ends:
            own["lower"], own["upper"] = np.broadcast_to(ends(column), (2, record.count))
    if record.shape:
        named = {
            column.name if kind == "value" else f"{column.name} {kind}": array
            for column, own in zip(columns, cells, strict=True)
            for kind, array in own.items()
            if array is not None
        }
        return _of_batch(pandas, record, named)
    for own, column in zip(cells, columns, strict=True):
        own |= {"at_bound": column.at_bound, "undetermined": column.undetermined}
        own |= {"tied": np.array([column.is_tied])}
    kinds = [kind for kind, x in cells[0].items() if x is not None] if cells else ["value"]
    table: dict[str, Any] = {kind: np.array([own[kind][0] for own in cells]) for kind in kinds}
    if any(units := [column.unit for column in columns]):
        table["unit"] = units
    return pandas.DataFrame(table, index=pandas.Index([c.name for c in columns], name="name"))


def _of_batch(pandas: Any, record: FitRecord, columns: dict[str, Array]) -> Any:
    found = record.estimates
    overall = {
        "success": found.status == Status.CONVERGED,
        "status": pandas.Categorical.from_codes(found.status, [status.name for status in Status]),
        "steps": found.steps,
        "cost": record.cost,
        "dof": record.dof,
    }
    # A parameter may be called cost too. No path holds a space, so this name is never taken.
    columns |= {f"fit {k}" if k in columns else k: v for k, v in overall.items() if v is not None}
    index = pandas.RangeIndex(record.count, name="fit")
    if record.labels:
        index = record.labels.index(pandas)
    elif len(record.shape) > 1:
        index = pandas.MultiIndex.from_product(list(map(range, record.shape)))
    return pandas.DataFrame(columns, index=index)
