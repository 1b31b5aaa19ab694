"""Hold some entries of a result at given values, and fit the rest again."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from leafwise.errors import LeafwiseTypeError, LeafwiseValueError
from leafwise.fitting.inference import Refitter, SharedRefitter
from leafwise.fitting.results._priors import apart_from_priors
from leafwise.fitting.results._record import FitRecord
from leafwise.fitting.results._shared import SharedRecord, refuse_own_entries
from leafwise.params import Parameterization
from leafwise.solvers import Array
from leafwise.tree import in_unit, quoted


def refit(
    record: FitRecord, refitter: Refitter | None, held: Mapping[str, Any]
) -> tuple[FitRecord, Refitter]:
    """The record of the new fit, in which the held entries are fixed."""
    if not isinstance(held, Mapping) or not all(isinstance(name, str) for name in held):
        raise LeafwiseTypeError(
            f"refit takes a dict from names to values, but got {held!r}.\n"
            "For example: result.refit({'signal': 0.0})."
        )
    if refitter is None:
        raise LeafwiseValueError(
            "A saved or pickled result no longer has the function that was fitted, so it cannot "
            "be refitted. The same goes for a merged result, unless one of the two had all its "
            "rows and limits.\nFit again, starting from result.model."
        )
    layout, values = record.layout, record.estimates.values.copy()
    is_held = np.zeros(values.shape[1], bool)
    for name, value in held.items():
        refuse_own_entries(record, name, "refit")
        for places in layout.selected(name) or [np.full((), -1)]:
            _check_holdable(record, refitter, name, places.ravel())
            values[:, places.ravel()] = _targets(record, name, places, value)
            is_held[places] = True
    places = np.flatnonzero(is_held)
    asked = layout.origins[places], values[:, places]
    smaller, leaves = layout.only(~is_held), list(record.leaves)
    changed = set(layout.leaves[places].tolist())
    for leaf, array in zip(
        layout.varying, record.by_path(values, over_model=True).values(), strict=True
    ):
        if leaf in changed:
            leaves[leaf] = (
                array.reshape(-1, *array.shape[len(record.shape) :]) if record.shape else array
            )
    mapped = record.mapped | changed if record.shape else record.mapped
    selection = record.batch.selection
    selection = selection and Parameterization._of(selection).fix(*held)._selection
    held_record = dataclasses.replace(
        record, layout=smaller, leaves=leaves, mapped=mapped, selection=selection
    )
    history: dict[str, Array] | None
    if isinstance(held_record, SharedRecord) and isinstance(refitter, SharedRefitter):
        (found, rows, inheritance, history, _), refitter = refitter.refit_shared(*asked)
        leaves = [leaves[i] if i in changed else x for i, x in enumerate(held_record.own.leaves)]
        held_record = dataclasses.replace(
            held_record,
            own=dataclasses.replace(
                held_record.own, leaves=leaves, selection=selection, estimates=rows
            ),
            inheritance=inheritance,
        )
    else:
        refitter, found, history = refitter.refit(*asked)
    if record.given_noise_dof is not None:
        freed = record.estimates.determined - found.determined
        held_record = held_record.with_noise_dof(record.given_noise_dof + freed)
    record = dataclasses.replace(
        held_record, estimates=found.only(smaller.origins), history=history
    )
    problem = refitter.parent.problem if refitter.parent else refitter.problem
    numbers = np.arange(record.batch.count) if refitter.parent else refitter.numbers
    return apart_from_priors(record, problem, refitter.objective, numbers), refitter


def _check_holdable(record: FitRecord, refitter: Refitter, name: str, places: Array) -> None:
    layout = record.layout
    if (places < 0).any():
        raise LeafwiseValueError(
            f"{name!r} is not among the free entries of this fit.\n{layout.suggestion(name)} To "
            "change a fixed value, fit again."
        )
    is_own = np.isin(layout.origins[places], refitter.problem.selection.solver_chart.entry_of)
    for place in places[~is_own][:1]:
        why = (
            "is tied"
            if place >= layout.free_count
            else "is constrained together with its whole leaf"
        )
        raise LeafwiseValueError(
            f"{quoted(layout.name(place))} {why}, so it cannot be held on its own.\n"
            "Use profile for its interval, or fit again with other params."
        )


def _targets(record: FitRecord, name: str, places: Array, value: Any) -> Array:
    """A row of values for each fit."""
    layout, shape = record.layout, record.shape + places.shape
    number = in_unit(value, layout.unit(places.flat[0]), f"The value for {name!r}")
    try:
        if np.asarray(number).dtype.kind not in "iuf":
            raise TypeError(number)
        targets: Array = np.broadcast_to(np.ma.filled(np.ma.asarray(number, float), np.nan), shape)
    except (TypeError, ValueError):
        raise LeafwiseValueError(
            f"{name!r} cannot be held at {value!r}.\nGive a real number, or an array of shape "
            f"{shape}."
        ) from None
    targets = targets.reshape(record.count, places.size)
    lower, upper = np.broadcast_to(record.domain[..., places.ravel()], (2, *targets.shape))
    is_valid = (lower <= targets) & (targets <= upper) & np.isfinite(targets)
    for row, column in np.argwhere(~is_valid & ~record.is_empty[:, None])[:1]:
        raise LeafwiseValueError(
            f"{quoted(layout.name(places.flat[column]))} cannot be held at "
            f"{targets[row, column]}, outside its limits [{lower[row, column]:.15g}, "
            f"{upper[row, column]:.15g}].\nHold it inside them, or fit again with wider ones."
        )
    return targets
