"""Say what a fit found, and what is suspect about it."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from leafwise.errors import _require
from leafwise.fitting._fixed import fixed_summary
from leafwise.fitting._outcome import Outcome
from leafwise.fitting._status import ADVICE, Status
from leafwise.tree import Table, quoted

MAX_ROWS = 200
"""A few screens. The rest are in the result."""

MAX_NAMED = 8
"""How many entries one sentence names. An array with more is long, and is listed last."""

VAGUE_RATIO = 10
"""An error this many times its value leaves not even the value's order of magnitude known."""


def message(outcome: Outcome) -> str:
    """How the fit ended and what to try, or a summary of a batch."""
    solution = outcome.solution
    if outcome.batch:
        failed = [(s, np.flatnonzero(solution.status == s)) for s in Status if s]
        counts = [
            f" {rows.size:,} ended {status.name}, the first in row {rows[0]}: {ADVICE[status]}"
            for status, rows in failed
            if rows.size
        ]
        converged = np.count_nonzero(solution.status == Status.CONVERGED)
        return f"{converged:,} of {outcome.batch[0]:,} fits converged.{''.join(counts)}"
    status, steps = Status(int(solution.status)), _count(int(solution.steps), "step")
    if status == Status.CONVERGED:
        return f"Converged in {steps}."
    advice = ADVICE[status]
    if solution.culprit >= 0 and status in (Status.STALLED, Status.SADDLE):
        name = quoted(outcome.selection.coordinate_names[solution.culprit])
        advice += f" The objective falls most along {name}."
        if status == Status.STALLED:
            advice = (
                f"{name} has run off to where it no longer affects the result. Start it closer, "
                "give it bounds, or fix it."
            )
    return f"The fit failed ({status.name}) after {steps}. {advice}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _names(outcome: Outcome, flags: Any) -> str:
    """The entries flagged in any fit, and for a batch, in how many."""
    flagged = flags.any(axis=0) if outcome.batch else flags
    return _listed(outcome, flagged) + _share(outcome, flags.any(axis=-1))


def _listed(outcome: Outcome, flags: Any) -> str:
    places = _foremost(outcome, np.flatnonzero(flags), MAX_NAMED)
    rest = np.count_nonzero(flags) - places.size
    names = ", ".join(quoted(outcome.name(place)) for place in places)
    return f"{names} and {rest:,} more" if rest else names


def _foremost(outcome: Outcome, places: Any, most: int) -> Any:
    """At most `most` of these places, in their order but with long arrays last.

    The leaves take turns, smallest first, so that none crowds out another.
    """
    leaves = np.empty(outcome.solution.values.shape[-1], int)
    for entries, where in outcome.groups:
        leaves[where] = entries.leaf
    leaves = leaves[places]
    sizes = np.bincount(leaves)[leaves]
    by_leaf = np.argsort(leaves, kind="stable")
    turns = np.empty_like(leaves)
    turns[by_leaf] = np.arange(len(leaves)) - np.searchsorted(leaves[by_leaf], leaves[by_leaf])
    is_long = sizes > MAX_NAMED
    kept = np.sort(np.lexsort((sizes, turns))[:most])
    return places[kept[np.argsort(is_long[kept], kind="stable")]]


def _share(outcome: Outcome, fits: Any) -> str:
    return f" (in {_count(int(np.count_nonzero(fits)), 'fit')})" if outcome.batch else ""


def faults(outcome: Outcome) -> Iterator[str]:
    """What the call itself warns of."""
    solution = outcome.solution
    yield from outcome.doubts
    if np.any(solution.status != Status.CONVERGED):
        yield message(outcome)
    if solution.errors is None:
        return
    if solution.undetermined.any():
        yield (
            f"The data leave {_names(outcome, solution.undetermined)} undetermined. "
            "Fix or tie what the model ignores, or uses only in combination."
        )
        if solution.values.dtype == np.float32:
            yield (
                "In float32, strongly correlated parameters look the same, and the fit may stop "
                "short of their optimum. Centre the data, or use float64."
            )
    if np.any(indefinite := outcome.indefinite() & (solution.status != Status.SADDLE)):
        yield (
            f"The Hessian is not positive definite{_share(outcome, indefinite)}, so some errors "
            "are NaN. On a bound, use profile."
        )
    needs_scatter = outcome.method.scale_errors or outcome.method.loss != "linear"
    if needs_scatter and np.any(few := (outcome.dof <= 0) & np.isfinite(solution.cost)):
        yield (
            f"There are no degrees of freedom (dof <= 0){_share(outcome, few)}, so the errors are "
            "NaN. Add data, or divide the residuals by known errors and pass scale_errors=False."
        )


def _near_bound(outcome: Outcome) -> Any:
    """Which entries have a limit within one error."""
    solution, count = outcome.solution, outcome.free_count
    near = np.zeros(solution.values.shape, bool)
    if solution.errors is not None:
        lower, upper = outcome.selection.solver_chart.domain
        values, errors = solution.values[..., :count], solution.errors[..., :count]
        with np.errstate(invalid="ignore"):
            room = np.minimum(values - lower, upper - values)
        near[..., :count] = (room < errors) & np.isfinite(errors)
    return near


def _vague(outcome: Outcome) -> Any:
    """Which entries have an error that dwarfs their value: in a batch, in most converged fits."""
    solution = outcome.solution
    if solution.errors is None:
        return np.zeros(solution.values.shape[-1], bool)
    vague = np.isfinite(solution.errors) & (solution.errors / VAGUE_RATIO > np.abs(solution.values))
    if not outcome.batch:
        return vague
    vague = vague[solution.status == Status.CONVERGED]
    return 2 * vague.sum(axis=0) > len(vague)


def _notes(outcome: Outcome) -> Iterator[str]:
    if (vague := _vague(outcome)).any():
        yield (
            f"The error is over {VAGUE_RATIO} times the value for {_listed(outcome, vague)}"
            f"{' in most fits' * bool(outcome.batch)}, so the value means nothing: the data only "
            "limit its size."
        )
    yield from fixed_summary(outcome)


def _cautions(outcome: Outcome) -> Iterator[str]:
    yield from faults(outcome)
    if outcome.solution.at_bound.any():
        yield (
            f"On a bound, with no symmetric error: {_names(outcome, outcome.solution.at_bound)}. "
            "Use profile for a one-sided interval."
        )
    if (near := _near_bound(outcome)).any():
        yield (
            f"A bound lies within one error of {_names(outcome, near)}, so the symmetric error is "
            "unreliable. Use profile."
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


def table(outcome: Outcome) -> Table:
    """The report that prints in a terminal and shows in a notebook."""
    places = outcome.in_model_order
    shown = _foremost(outcome, places, MAX_ROWS)
    columns = _batch_columns(outcome, shown) if outcome.batch else _single_columns(outcome, shown)
    numeric = [name for name in columns if name != "note"]
    notes = {"note": columns.pop("note")} if "note" in columns else {}
    columns = {"name": [outcome.name(place) or "(root)" for place in shown]} | columns
    columns |= {"unit": [outcome.unit(place) for place in shown]} | notes
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    rest = places.size - shown.size
    footer = [f"{rest:,} more entries are in values, errors and to_pandas()."] if rest else []
    return Table(
        list(columns),
        list(zip(*columns.values(), strict=True)),
        right_aligned=numeric,
        warnings=list(_cautions(outcome)),
        title=_title(outcome),
        footer=" ".join([*footer, *_footnotes(outcome)]),
        notes=list(_notes(outcome)),
    )


def _single_columns(outcome: Outcome, places: Any) -> dict[str, list[str]]:
    solution = outcome.solution
    errors = np.full(len(places), np.nan) if solution.errors is None else solution.errors[places]
    pairs = [
        rounded(*pair)
        for pair in zip(solution.values[places].tolist(), errors.tolist(), strict=True)
    ]
    flags = {
        "tied": np.arange(len(solution.values)) >= outcome.free_count,
        "at bound": solution.at_bound,
        "near bound": _near_bound(outcome),
        "undetermined": solution.undetermined,
        "poorly determined": _vague(outcome),
    }
    return {
        "value": [value for value, _ in pairs],
        "error": ["" if solution.errors is None else f"± {error}" for _, error in pairs],
        "note": [
            ", ".join(n for n, on in flags.items() if on is not None and on[p]) for p in places
        ],
    }


def _batch_columns(outcome: Outcome, places: Any) -> dict[str, list[str]]:
    solution = outcome.solution
    converged = solution.status == Status.CONVERGED
    columns: dict[str, list[str]] = {name: [] for name in ("5%", "median", "95%", "median error")}
    for place in places if converged.any() else ():
        errors = np.zeros(0) if solution.errors is None else solution.errors[converged, place]
        errors = errors[np.isfinite(errors)]
        error = float(np.median(errors)) if errors.size else math.nan
        quantiles = np.quantile(solution.values[converged, place], [0.05, 0.5, 0.95])
        pairs = [rounded(float(value), error) for value in quantiles]
        cells = [*(value for value, _ in pairs), pairs[0][1] if errors.size else ""]
        for column, cell in zip(columns.values(), cells, strict=True):
            column.append(cell)
    return columns


def _title(outcome: Outcome) -> str:
    if outcome.batch:
        return message(outcome).partition(".")[0] + "."
    converged = outcome.solution.status == Status.CONVERGED
    opening = message(outcome) if converged else "Not converged: this is the best point found."
    if outcome.residuals is None:
        return f"{opening} Objective {outcome.cost:.8g}."
    cost = "Sum of squares" if outcome.method.loss == "linear" else f"Cost ({outcome.method.loss})"
    return (
        f"{opening} {cost} {outcome.cost:.6g} on {_count(int(outcome.dof), 'degree')} of freedom."
    )


def _footnotes(outcome: Outcome) -> Iterator[str]:
    method = outcome.method
    if outcome.residuals is None:
        return
    if omitted := int(np.sum(outcome.residuals - outcome.solution.used)):
        yield f"Omitted as NaN: {_count(omitted, 'residual')}."
    if method.errors and method.loss != "linear":
        yield "Errors come from the sandwich covariance."
    elif method.errors and method.scale_errors:
        yield "Errors are scaled by the scatter of the residuals."


def data_frame(outcome: Outcome) -> Any:
    """A row for each entry of one fit, or for each fit of a batch."""
    pandas = _require("pandas", "pandas")
    solution, places = outcome.solution, outcome.in_model_order
    names = [outcome.name(place) for place in places]
    if not outcome.batch:
        fields = {
            "value": solution.values,
            "error": solution.errors,
            "at_bound": solution.at_bound,
            "undetermined": solution.undetermined,
            "tied": np.arange(len(places)) >= outcome.free_count,
        }
        columns = {name: field[places] for name, field in fields.items() if field is not None}
        if any(units := [outcome.unit(place) for place in places]):
            columns["unit"] = units
        return pandas.DataFrame(columns, index=pandas.Index(names, name="name"))
    columns = {}
    for name, place in zip(names, places, strict=True):
        columns[name] = solution.values[:, place]
        if solution.errors is not None:
            columns[f"{name} error"] = solution.errors[:, place]
    overall = {
        "success": solution.status == Status.CONVERGED,
        "status": pandas.Categorical.from_codes(
            solution.status, [status.name for status in Status]
        ),
        "steps": solution.steps,
        "cost": outcome.cost,
        "dof": outcome.dof,
    }
    # A parameter may be called cost too. No path holds a space, so this name is never taken.
    columns |= {f"fit {k}" if k in columns else k: v for k, v in overall.items() if v is not None}
    return pandas.DataFrame(columns, index=pandas.RangeIndex(outcome.batch[0], name="fit"))
