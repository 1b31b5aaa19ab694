"""The report of a fit, as a table."""

import math
from collections.abc import Iterator

import numpy as np

from leafwise.fitting.objectives import LeastSquares
from leafwise.fitting.results._bounds import lopsided_entries, near_bound
from leafwise.fitting.results._fixed import fixed_summary
from leafwise.fitting.results._priors import prior_notes, set_by_prior, vague_weight
from leafwise.fitting.results._record import FitRecord
from leafwise.fitting.results._warnings import (
    counted,
    faults,
    foremost,
    in_how_many,
    listed,
    message,
    names,
    row_name,
)
from leafwise.solvers import Array, Status
from leafwise.tree import Table

MAX_ROWS = 200
"""A few screens. The rest are in the result."""

HEADINGS = "name", "value", "error", "5%", "median", "95%", "median error", "unit", "note"

MAX_GROUPS = 20
"""Up to this many named rows are reported one by one. More are summed up by their quantiles."""

WORST_ROWS = 3
"""How many of a shared fit's rows are named as fitting worst."""

IDLE_LOSS = 10
"""A robust loss whose scale is this many times the scatter takes plain outliers for good points."""

SANDWICH_POINTS = 30
"""Residuals for each parameter. With 10, a sandwich's 68% interval covers 64%; with 2, 59%."""

VAGUE_RATIO = 10
"""An error this many times its value leaves not even the value's order of magnitude known."""


def _vague(record: FitRecord) -> Array:
    """Which entries have an error that dwarfs their value: in a batch, in most converged fits."""
    found = record.estimates
    if not record.has_errors:
        return np.zeros(found.values.shape[-1], bool)
    vague = np.isfinite(found.errors) & (found.errors / VAGUE_RATIO > np.abs(found.values))
    vague = vague[found.status == Status.CONVERGED] if record.shape else vague
    is_mostly_vague: Array = 2 * vague.sum(axis=0) > len(vague)
    return is_mostly_vague


def _has_no_scatter(record: FitRecord) -> Array:
    """Which fits have errors that are scaled by rounding."""
    found = record.estimates
    return found.is_exact & record.objective.needs_scatter & (found.used > found.determined)


def _notes(record: FitRecord) -> Iterator[str]:
    if (vague := _vague(record)).any():
        yield (
            f"The error is over {VAGUE_RATIO} times the value for {listed(record.layout, vague)}"
            f"{' in most fits' * bool(record.shape)}, so the value means nothing: the data only "
            "limit its size."
        )
    if record.has_errors and (exact := _has_no_scatter(record)).any():
        yield (
            f"The residuals are only rounding{in_how_many(record, exact)}, and "
            "errors scaled by no scatter mean nothing. For a forecast, divide the residuals by the "
            "errors that you expect and pass scale_errors=False."
        )
    if record.starts > 1 and record.count:
        agreeing = record.estimates.agreeing
        said = f"{int(np.median(agreeing)):,} of {record.starts:,} starts reached the best minimum"
        lone = int(np.sum(agreeing == 1))
        yield (
            f"Typically {said}; in {counted(lone, 'fit')} only one did."
            if record.shape
            else f"{said}."
        )
    if (rows := record.batch) is not record and rows.count <= WORST_ROWS and few_groups(record):
        began = np.flatnonzero(rows.began).tolist()
        each = (f"{rows.cost[i]:.4g} in {row_name(rows, i)}" for i in began)
        yield f"The cost is {', '.join(each)}."
    elif rows is not record:
        cost = np.nan_to_num(rows.cost / np.maximum(rows.estimates.used, 1), nan=-np.inf)
        worst = [i for i in np.argsort(-cost)[:WORST_ROWS] if np.isfinite(cost[i])]
        named = ", ".join(f"{row_name(rows, i)} ({rows.cost[i]:.4g})" for i in worst)
        yield (
            f"Of {counted(rows.count, 'row')}, with a median cost of "
            f"{np.nanmedian(rows.cost):.4g}, the worst are {named}."
        )
    if empty := int(np.count_nonzero(record.batch.is_empty)):
        yield f"With no points at all, and so not fitted: {counted(empty, 'row')}."
    yield from prior_notes(record)
    yield from fixed_summary(record.whole)


def _cautions(record: FitRecord, lopsided: dict[FitRecord, Array]) -> Iterator[str]:
    yield from faults(record)
    for part, flags in lopsided.items():
        yield from _of_bounds(part, flags)
    yield from _idle_loss(record)
    yield from vague_weight(record)
    for part in lopsided if record.objective.is_robust and record.has_errors else ():
        found = part.estimates
        is_thin = (found.used < SANDWICH_POINTS * found.determined) & part.began
        if (flags := is_thin[:, None] & (found.errors != 0)).any():
            yield (
                f"With under {SANDWICH_POINTS} residuals for each parameter, the errors of a "
                f"robust loss are too small, so the intervals of {names(part, flags)} may not "
                "cover. Fit a likelihood with heavy tails instead, such as Student's t."
            )


def _idle_loss(record: FitRecord) -> Iterator[str]:
    objective, found = record.objective, record.estimates
    if not (isinstance(objective, LeastSquares) and objective.is_robust):
        return
    with np.errstate(all="ignore"):
        sizes = found.unit * np.sqrt(found.cost / record.dof)
    is_idle = (sizes * IDLE_LOSS < objective.loss_scale) & ~found.is_exact
    if 2 * np.count_nonzero(is_idle) > np.count_nonzero(record.began):
        yield (
            f"loss_scale is {objective.loss_scale:g}, but a typical residual is "
            f"{np.median(sizes[is_idle]):.2g}{in_how_many(record, is_idle)}, so the "
            f"{objective.loss} loss resists only far larger outliers, if any. Set loss_scale to "
            "the scatter of the good points, in the unit of the residuals."
        )


def _of_bounds(record: FitRecord, lopsided: Array) -> Iterator[str]:
    if (at_bound := record.estimates.at_bound).any():
        yield (
            f"On a bound, with no symmetric error: {names(record, at_bound)}. "
            "Use profile for a one-sided interval."
        )
    if (near := near_bound(record)).any():
        yield (
            f"A bound lies within one error of {names(record, near)}, so the symmetric error is "
            "unreliable. Use profile."
        )
    if lopsided.any():
        yield (
            f"Another entry's bound makes the interval of {names(record, lopsided)} lopsided, so "
            "the symmetric error is unreliable. Use profile."
        )


def rounded(value: float, error: float) -> tuple[str, str]:
    """An error to two digits, and its value to the same place but never to fewer than two."""
    if not (0 < error < math.inf and math.isfinite(value)):
        return f"{value:.6g}", f"{error:.2g}"
    place = int(f"{error:.1e}".partition("e")[2]) - 1
    if error > VAGUE_RATIO * abs(value) > 0:  # all it can still say is where the fit ended
        return f"{value:.6g}", rounded(0.0, error)[1]
    if 0 < abs(value) < 10.0 ** (place + 1):
        return f"{value:#.2g}".removesuffix("."), rounded(0.0, error)[1]
    power = math.floor(math.log10(max(abs(value), error)))
    if power - place > 15:
        return f"{value:.15g}", f"{error:.2g}"
    if place <= 3 and power >= -4 and place >= -10:
        value, error = (f"{round(x, -place) + 0:.{max(-place, 0)}f}" for x in (value, error))  # type: ignore[assignment]
        return str(value), str(error)
    digits = max(power - place, 0)
    return f"{round(value / 10.0**power, digits) + 0:.{digits}f}e{power:+03d}", f"{error:.1e}"


def few_groups(record: FitRecord) -> dict[str, list[str]]:
    """The names of the rows under their heading, if the report shows each row. Otherwise empty."""
    rows, labels = record.batch, record.row_labels
    is_short = rows.count <= MAX_GROUPS and rows.count * len(rows.layout.origins) <= MAX_ROWS
    if not (labels.has_names and is_short):
        return {}
    heading = labels.heading + " (group)" * (labels.heading in HEADINGS)
    return {heading: [labels.name(row) for row in range(rows.count)]}


def table(record: FitRecord) -> Table:
    """The report that prints in a terminal and shows in a notebook."""
    groups = few_groups(record)
    parts = [_columns(part, groups) for part in dict.fromkeys((record, record.batch))]
    every = HEADINGS[0], *groups, *HEADINGS[1:]
    headings = [name for name in every if any(any(part.get(name, ())) for part in parts)]
    columns = {
        name: [cell for part in parts for cell in part.get(name) or [""] * len(part["name"])]
        for name in headings
    }
    numeric = [name for name in headings if name not in ("name", *groups, "unit", "note")]
    rest = len(record.whole.layout.origins) - sum(len(set(part["name"])) for part in parts)
    footer = [f"{rest:,} more entries are in values, errors and to_pandas()."] if rest else []
    footer += record.objective.footnotes(record.batch.estimates.used, record.has_errors)
    if record.evaluator.startswith("differences"):
        footer.append(f"The fit was not compiled. It took {record.evaluator}.")
    return Table(
        list(columns),
        list(zip(*columns.values(), strict=True)),
        right_aligned=numeric,
        warnings=list(_cautions(record, lopsided_entries(record))),
        title=_title(record),
        footer=" ".join(footer),
        notes=list(_notes(record)),
    )


def _columns(record: FitRecord, groups: dict[str, list[str]]) -> dict[str, list[str]]:
    if record.shape and groups:
        return _group_columns(record, groups)
    layout = record.layout
    shown = foremost(layout, layout.in_model_order, MAX_ROWS)
    columns = _batch_columns(record, shown) if record.shape else _single_columns(record, shown)
    named = [layout.name(place) or "(root)" for place in shown]
    return columns | {"name": named, "unit": [layout.unit_name(place) for place in shown]}


def _group_columns(record: FitRecord, groups: dict[str, list[str]]) -> dict[str, list[str]]:
    """A line for each entry and group. The groups of an entry are together, to be compared."""
    each = [_columns(record.rows(np.array(row)), {}) for row in range(record.count)]
    for row, own in enumerate(each):
        own |= {heading: [names[row]] * len(own["name"]) for heading, names in groups.items()}
        if (status := Status(record.estimates.status[row])) != Status.CONVERGED:
            own["note"] = ["no points" if record.is_empty[row] else status.name] * len(own["name"])
        if not record.began[row]:
            own["value"] = own["error"] = [""] * len(own["name"])
    return {
        heading: [
            cell for cells in zip(*(own[heading] for own in each), strict=True) for cell in cells
        ]
        for heading in each[0]
    }


def _single_columns(record: FitRecord, places: Array) -> dict[str, list[str]]:
    found = record.estimates
    errors = found.errors[0, places] if record.has_errors else np.full(len(places), np.nan)
    pairs = [
        rounded(*pair)
        for pair in zip(found.values[0, places].tolist(), errors.tolist(), strict=True)
    ]
    flags = {
        "tied": np.arange(found.values.shape[1]) >= record.layout.free_count,
        "at bound": found.at_bound[0],
        "near bound": near_bound(record)[0],
        **({"undetermined": found.undetermined[0]} if record.has_errors else {}),
        "poorly determined": _vague(record),
        "set by prior": set_by_prior(record)[0],
    }
    return {
        "value": [value for value, _ in pairs],
        "error": [f"± {error}" * record.has_errors for _, error in pairs],
        "note": [", ".join(name for name, on in flags.items() if on[place]) for place in places],
    }


def _batch_columns(record: FitRecord, places: Array) -> dict[str, list[str]]:
    found = record.estimates
    converged = found.status == Status.CONVERGED
    columns: dict[str, list[str]] = {name: [] for name in ("5%", "median", "95%", "median error")}
    for place in places if converged.any() else ():
        errors = found.errors[converged, place] if record.has_errors else np.zeros(0)
        errors = errors[np.isfinite(errors)]
        error = float(np.median(errors)) if errors.size else math.nan
        quantiles = np.quantile(found.values[converged, place], [0.05, 0.5, 0.95])
        pairs = [rounded(float(value), error) for value in quantiles]
        cells = [*(value for value, _ in pairs), pairs[0][1] if errors.size else ""]
        for column, cell in zip(columns.values(), cells, strict=True):
            column.append(cell)
    return columns


def _title(record: FitRecord) -> str:
    if record.shape:
        return message(record).partition(".")[0] + "."
    converged = record.estimates.status[0] == Status.CONVERGED
    opening = message(record) if converged else "Not converged: this is the best point found."
    if record.dof is None:
        return f"{opening} {record.objective.name} {record.cost[0]:.8g}."
    freedom = f"{counted(record.dof[0], 'degree')} of freedom"
    return f"{opening} {record.objective.name} {record.cost[0]:.6g} on {freedom}."
