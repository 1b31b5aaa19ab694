"""Say how a fit ended, and what is suspect about it."""

from collections.abc import Iterator

import numpy as np

from leafwise.errors import _warn
from leafwise.fitting.results._layout import EntryLayout
from leafwise.fitting.results._record import FitRecord
from leafwise.params import coordinate_rounding
from leafwise.solvers import Array, Curvature, Status, anywhere
from leafwise.tree import quoted

MAX_NAMED = 8
"""How many entries one sentence names. An array with more is long, and is listed last."""

ABOUT_AS_WELL = 4.0
"""A solution whose chi-square is higher by less than this is within two standard errors."""

SIZEABLE_ROUNDING = 0.1
"""Rounding by more than this share of an error shows in the digits that a report prints."""

NEARLY_EXACT = 1e-4
"""An exact fit has no error to compare with, and may lose this share of a value or its start."""

ADVICE = {
    Status.MAX_STEPS: "It reached the step limit. Start closer, add bounds, or raise max_steps.",
    Status.STALLED: (
        "No step lowers the cost, yet this is not a minimum. Try another start, add bounds, and "
        "check that the function is smooth and finite here."
    ),
    Status.NON_FINITE: (
        "The function or its derivatives are not finite at the start. Check the data for NaN, "
        "which needs nan_policy='omit' or jnp.nansum, and start away from singular points."
    ),
    Status.INVALID_START: "The start lies outside its bounds or domain. Move it inside.",
    Status.SADDLE: (
        "This is a saddle point, where the Hessian is not positive definite. Start away from it, "
        "and give symmetric parameters different values."
    ),
    Status.WEAK_SIGNAL: (
        "Some part of the model has nothing but noise to follow, so further steps would gain "
        "nothing significant. Leave that part out, or fix its shape."
    ),
}


def counted(number: int, noun: str) -> str:
    """A number and its noun."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def row_name(record: FitRecord, position: int) -> str:
    """What indexes one fit of a batch."""
    if record.labels and record.labels.has_names:
        return repr(record.labels.name(position))
    index = tuple(map(int, np.unravel_index(position, record.shape)))
    return f"row {index[0] if len(index) == 1 else index}"


def message(record: FitRecord) -> str:
    """How the fit ended and what to try, or a summary of a batch."""
    found = record.estimates
    if record.shape:
        converged = np.count_nonzero(found.status == Status.CONVERGED)
        sentences = [f"{converged:,} of {record.count:,} fits converged."]
        is_empty = record.is_empty
        if empty := int(np.count_nonzero(is_empty)):
            sentences.append(f"{counted(empty, 'row')} had no points to fit, or lay outside where.")
        for status in (Status.WEAK_SIGNAL, *(s for s in ADVICE if s != Status.WEAK_SIGNAL)):
            if (rows := np.flatnonzero((found.status == status) & ~is_empty)).size:
                how = "found nothing there and ended" if status == Status.WEAK_SIGNAL else "ended"
                first = row_name(record, rows[0])
                sentences.append(
                    f"{rows.size:,} {how} {status.name}, the first in {first}: {ADVICE[status]}"
                )
        return " ".join(sentences)
    status, steps = Status(found.status[0]), counted(found.steps[0], "step")
    if status == Status.CONVERGED:
        return f"Converged in {steps}."
    if record.is_empty[0]:
        return "There were no points to fit."
    advice = ADVICE[status]
    if found.culprit[0] >= 0 and status != Status.MAX_STEPS:
        name = quoted(record.layout.name(found.culprit[0]))
        advice += f" The objective falls most along {name}."
        if status != Status.SADDLE:
            advice = (
                f"{name} has run off to where it no longer affects the result. Start it closer, "
                "give it bounds, or fix it."
            )
    how = "stopped" if status == Status.WEAK_SIGNAL else "failed"
    return f"The fit {how} ({status.name}) after {steps}. {advice}"


def names(record: FitRecord, flags: Array) -> str:
    """The entries flagged in any fit, and for a batch, in how many."""
    return listed(record.layout, anywhere(flags)) + in_how_many(record, anywhere(flags, axis=-1))


def listed(layout: EntryLayout, flags: Array) -> str:
    """The names of some entries."""
    places = foremost(layout, np.flatnonzero(flags), MAX_NAMED)
    rest = np.count_nonzero(flags) - places.size
    named = ", ".join(quoted(layout.name(place)) for place in places)
    return f"{named} and {rest:,} more" if rest else named


def foremost(layout: EntryLayout, places: Array, most: int) -> Array:
    """At most `most` of these places, in their order but with long arrays last.

    The leaves take turns, smallest first, so that none crowds out another.
    """
    leaves = layout.leaves[places]
    sizes = np.bincount(leaves)[leaves]
    by_leaf = np.argsort(leaves, kind="stable")
    turns = np.empty_like(leaves)
    turns[by_leaf] = np.arange(len(leaves)) - np.searchsorted(leaves[by_leaf], leaves[by_leaf])
    is_long = sizes > MAX_NAMED
    kept = np.sort(np.lexsort((sizes, turns))[:most])
    return places[kept[np.argsort(is_long[kept], kind="stable")]]


def in_how_many(record: FitRecord, fits: Array) -> str:
    """For a batch, how many fits are flagged, in brackets."""
    return f" (in {counted(int(np.count_nonzero(fits)), 'fit')})" if record.shape else ""


def warn_of_faults(record: FitRecord) -> None:
    """Warn once, at the user's line."""
    if found := list(faults(record)):
        _warn("\n".join(found))


def faults(record: FitRecord) -> Iterator[str]:
    """What the call itself warns of."""
    found = record.estimates
    yield from record.doubts
    if np.any((found.status != Status.CONVERGED) & ~record.is_empty):
        yield message(record)
    elif record.count and record.is_empty.all():
        yield (
            "Every point is left out, so nothing was fitted. If that is a surprise, check that a "
            "mask is True for the points to leave out, and that where= is True for the rows to "
            "fit."
        )
    if found.lost.any():
        yield (
            "The function itself, and not missing data, makes "
            f"{counted(found.lost.sum(), 'residual')} NaN{in_how_many(record, found.lost)}, so "
            "good points may have been omitted. Start where it is finite for every point, and "
            "add bounds that keep it so."
        )
    if np.any(is_ambiguous := found.rival < ABOUT_AS_WELL):
        yield (
            f"A clearly different solution fits about as well{in_how_many(record, is_ambiguous)}: "
            f"its chi-square is higher by {found.rival.min():.2f}, which the errors do not allow "
            "for. Add bounds that choose between them."
        )
    if record.has_errors:
        yield from _undetermined(record)
        yield from _lacking_errors(record)
        yield from _coarsely_rounded(record)
    if record.batch is not record:
        yield from _faults_of_rows(record.batch)


def _faults_of_rows(rows: FitRecord) -> Iterator[str]:
    """Those of the rows of a shared fit."""
    for status, advice in ADVICE.items():
        if (positions := np.flatnonzero((rows.estimates.status == status) & ~rows.is_empty)).size:
            named = ", ".join(row_name(rows, position) for position in positions[:MAX_NAMED])
            rest = f" and {positions.size - MAX_NAMED:,} more" * (positions.size > MAX_NAMED)
            is_out = status in (Status.NON_FINITE, Status.INVALID_START)
            how = (
                "Left out, having failed to begin"
                if is_out
                else "The entries that are not shared did not converge"
            )
            yield f"{how} ({status.name}): {named}{rest}. {advice}"
    if rows.has_errors:
        yield from _undetermined(rows)
        yield from _coarsely_rounded(rows)


def _undetermined(record: FitRecord) -> Iterator[str]:
    found, layout = record.estimates, record.layout
    if not (found.undetermined.any() or found.switched_off.any()):
        return
    paths = np.array([slot.path in record.unread for slot in layout.reference.slots])
    is_unread = found.undetermined & paths[layout.leaves]
    is_dead = found.switched_off.any(axis=1, keepdims=True)
    if (flags := found.undetermined & ~found.switched_off).any():
        who = "fit leaves" if is_unread.any() else "data leave"
        fix = (
            "The model uses them only in combination, so hold one with fixed, or tie them."
            * bool((flags & ~is_unread).any())
        )
        yield f"The {who} {names(record, flags)} undetermined.{fix}"
    if is_unread.any():
        yield (
            f"The function never reads {listed(layout, is_unread.any(axis=0))}. If a class "
            "computes something from it in __init__, compute that in a method instead, or fit "
            "the computed value. Otherwise list it in fixed."
        )
    if is_dead.any():
        yield (
            f"A component has died: with {listed(layout, anywhere(found.at_bound & is_dead))} "
            f"on a bound, it leaves {names(record, found.switched_off)} undetermined. If it "
            f"should be there, try {'more starts' if record.starts > 1 else 'starts=8'}."
        )
    if (flags & ~is_unread).any() and found.values.dtype == np.float32:
        yield (
            "In float32, very strongly correlated parameters look the same. Centre the data, or "
            "use float64."
        )


def _coarsely_rounded(record: FitRecord) -> Iterator[str]:
    found, layout, selection = record.estimates, record.layout, record.selection
    if selection is None or not selection.has_sigmoid or not layout.free:
        return
    values, errors = found.values[:, : layout.free_count], found.errors[:, : layout.free_count]
    moved = coordinate_rounding(
        values, layout.domain[0], layout.domain[1], values.dtype, for_solver=True
    )
    # Only where the value alone would be rounded far less, so that the limits are to blame.
    is_coarse = moved > np.maximum(SIZEABLE_ROUNDING * errors, 10 * np.spacing(np.abs(values)))
    is_coarse &= np.concatenate([selection.under_sigmoid(entries) for entries in layout.free])
    is_coarse &= ~found.at_bound[:, : layout.free_count]
    if is_coarse.any():  # rounding this coarse also makes a fit seem exact
        starts = [float(np.max(np.abs(record.leaves[leaf]))) or 1 for leaf, _ in layout.free]
        sizes = np.fmax(np.abs(values), np.repeat(starts, [at.size for _, at in layout.free]))
        is_coarse &= ~found.is_exact[:, None] | (moved > NEARLY_EXACT * sizes)
    if is_coarse.any():
        yield (
            f"The Sigmoid of {names(record, is_coarse)} has limits so wide that a fit in "
            f"{values.dtype} finds the value only to about {moved[is_coarse].max():.1g}, which its "
            "error does not allow for. Bring the limits closer, or use Bounds, which loses no "
            "digits in a fit."
        )


def _lacking_errors(record: FitRecord) -> Iterator[str]:
    found = record.estimates
    is_indefinite = (found.kinds == Curvature.DOWNHILL).any(axis=-1) & (
        found.status != Status.SADDLE
    )
    if is_indefinite.any():
        yield (
            f"The Hessian is not positive definite{in_how_many(record, is_indefinite)}, so some "
            "errors are NaN. On a bound, use profile."
        )
    few = (found.used <= found.determined) & np.isfinite(found.cost)
    few &= record.objective.needs_scatter & ~np.isfinite(found.errors).any(axis=1)
    if few.any():
        yield (
            f"There are no degrees of freedom (dof <= 0){in_how_many(record, few)}, so the errors "
            "are NaN. Add data, or divide the residuals by known errors and pass "
            "scale_errors=False."
        )
