"""What the report of a curve adds to that of its fit."""

import dataclasses
import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leafwise.curves._checks import where
from leafwise.curves._points import Points
from leafwise.fitting.results import counted, rounded
from leafwise.tree import Table


def title(opening: str, statistic: str, cost: float, dof: int, p_value: float | None) -> str:
    """How one fit ended, and how well it fits."""
    chance = "" if p_value is None or math.isnan(p_value) else f", p = {p_value:.2g}"
    return f"{opening} {statistic} {cost:.6g} on {counted(dof, 'degree')} of freedom{chance}."


def _cells(value: Any, error: Any, converged: NDArray[np.bool_]) -> dict[str, str]:
    """The cells that a single fit or a batch might show."""
    values, errors, is_one_fit = np.ravel(value), np.ravel(error), not converged.ndim
    is_common = (values == values[0]).all() and np.allclose(
        errors, errors[0], atol=0, equal_nan=True
    )
    if is_one_fit and is_common:
        text = rounded(values[0].item(), errors[0].item())
        return {"value": text[0], "error": f"± {text[1]}"}
    cells: dict[str, str] = {}
    kept = (is_one_fit | np.ravel(converged)) & np.isfinite(values)
    if np.any(kept):
        finite = errors[kept & np.isfinite(errors)]
        typical = float(np.median(finite)) if finite.size else math.nan
        pairs = [rounded(float(q), typical) for q in np.quantile(values[kept], [0.05, 0.5, 0.95])]
        cells |= {name: pair[0] for name, pair in zip(("5%", "median", "95%"), pairs, strict=True)}
        cells["median error"] = pairs[0][1] if finite.size else ""
    return cells


def _lines(
    value: Any, error: Any, converged: NDArray[np.bool_], groups: Mapping[str, list[str]]
) -> list[dict[str, str]]:
    """Those of a property: one for each group if they are shown, unless the groups share it."""
    cells = _cells(value, error, converged)
    if not groups or "value" in cells:
        return [cells]
    return [
        {heading: names[row] for heading, names in groups.items()}
        | _cells(value[row], error[row], np.asarray(True))
        for row in np.flatnonzero(np.isfinite(value))
    ]


def with_rows(
    table: Table,
    properties: Mapping[str, tuple[Any, Any]],
    converged: NDArray[np.bool_],
    units: Mapping[str, str],
    at_bound: Collection[str],
    groups: Mapping[str, list[str]],
) -> Table:
    """With each shape's properties after its fields, with units, and with more entries flagged."""
    rows = [dict(zip(table.columns, row, strict=True)) for row in table.rows]
    for name, (value, error) in properties.items() if rows else ():
        owner = name.rpartition(".")[0]
        own = [i for i, row in enumerate(rows) if row["name"].rpartition(".")[0] == owner]
        if own and np.any(error != 0):
            lines = _lines(value, error, converged, groups)
            rows[own[-1] + 1 : own[-1] + 1] = [{"name": name, "note": "derived"} | x for x in lines]
    for row in rows:
        row["unit"] = units.get(row["name"], "")
        if row["name"] in at_bound and "value" in row:
            row |= {"error": "", "note": "at bound"}
    names = [*(name for name in table.columns if name not in ("unit", "note")), "unit", "note"]
    names = [name for name in names if any(row.get(name) for row in rows)]
    return dataclasses.replace(
        table, columns=names, rows=[[row.get(k, "") for k in names] for row in rows]
    )


def notes(points: Points, is_white: NDArray[np.bool_]) -> Iterator[str]:
    """What was left out, and whether red noise was looked for in vain."""
    used, given = points.counts
    if used < given:
        yield f"Left out as missing: {given - used:,} of {counted(given, 'point')}."
    if is_white.any():
        yield (
            f"White noise alone fits about as well{where(is_white)}, so the red size and length "
            "mean little."
        )


def without_omissions(footer: str) -> str:
    """A fit's footer, less its count of omitted residuals, which `notes` gives as points."""
    return re.sub(r"Omitted as NaN: [^.]*\. ?", "", footer).strip()
