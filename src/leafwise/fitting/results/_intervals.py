"""The intervals of a record's entries, and of functions of its model."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.errors import LeafwiseValueError, _warn
from leafwise.fitting.drivers import MAX_DENSE
from leafwise.fitting.inference import (
    CovarianceFactor,
    Minima,
    Refitter,
    SharedRefitter,
    Target,
    errors_for,
    profile_intervals,
    rise_for,
)
from leafwise.fitting.objectives import PenalizedSquares
from leafwise.fitting.results._frame import Column
from leafwise.fitting.results._propagation import ModelFunction, as_returned
from leafwise.fitting.results._record import FitRecord
from leafwise.fitting.results._shared import SharedRecord
from leafwise.fitting.results._warnings import row_name
from leafwise.params import on_device
from leafwise.programs import jitted
from leafwise.solvers import Array
from leafwise.tree import entry_name, flatten, quoted

LANES_AT_ONCE = 256
"""A function is compiled once, for this many fits, however many are still being followed."""


def warn_of(warnings: list[str]) -> None:
    """Warn once of all that some profiles came upon."""
    if warnings:
        _warn(" ".join(warnings))


def wald(record: FitRecord, column: Column, level: float) -> Array:
    """The two ends of a symmetric interval for each fit, within the column's limits."""
    # What a prior adds to a variance is known, which gains freedom (Satterthwaite, 1946).
    dof = record.noise_dof / (1 - np.nan_to_num(column.prior_share).clip(0, 1)) ** 2
    reach = errors_for(level, dof) * column.errors
    ends: Array = np.clip([column.values - reach, column.values + reach], *column.limits)
    return ends


def profile(
    record: FitRecord, refitter: Refitter | None, what: str | Callable[[Any], Any], level: float
) -> tuple[Any, Any]:
    """The two ends for an entry, or in the structure that a function of the model returns."""

    whole = record
    if isinstance(record, SharedRecord) and (callable(what) or _is_own(record, what)):
        record, refitter = of_rows(record, refitter, what)

    def ends(target: Target) -> Array:
        fits = minima(whole, refitter, [target], level)
        if record is not whole:
            each = np.where(record.began, 1.0, np.nan)
            fits = fits._replace(
                estimates=record.estimates,
                cost=fits.cost * each,
                variance=fits.variance * each,
                rise=fits.rise * each,
                where=lambda row: f" in {row_name(record, row)}",
            )
        found, warnings = profile_intervals(fits, target)
        warn_of(warnings)
        return found

    if not callable(what):
        both = ends(entry(record, what))
        lower, upper = map(record.shaped, both) if record.shape else both[:, 0].tolist()
        return lower, upper
    outputs = _Outputs(record, _checked(whole, refitter, "function"), what)
    both = np.reshape(
        [ends(outputs.target(i)) for i in range(len(outputs.names))],
        (len(outputs.names), 2, record.count),
    )
    return outputs.restructured(both[:, 0].T), outputs.restructured(both[:, 1].T)


def _is_own(record: SharedRecord, name: str) -> bool:
    layout = record.whole.layout
    return layout.name(layout.place(name)) not in map(
        record.layout.name, range(len(record.layout.origins))
    )


def of_rows(
    record: SharedRecord, refitter: Refitter | None, what: str | Callable[[Any], Any]
) -> tuple[FitRecord, Refitter]:
    """The whole rows of a shared fit as a batch, in which each is fitted among the others."""
    refitter = _checked(record, refitter, "function" if callable(what) else what)
    assert isinstance(refitter, SharedRefitter)
    refitter, shared = refitter.of_rows(record.own.estimates.values)
    positions = np.arange(record.own.count).reshape(record.own.shape)
    rows = record.rows(positions, with_factor=callable(what))
    origins = record.joined(shared[record.layout.origins], record.own.layout.origins)
    layout = dataclasses.replace(rows.layout, origins=origins)
    return dataclasses.replace(rows, layout=layout), refitter


class _Outputs:
    """Each number that a function of the model returns, as a target."""

    def __init__(
        self, record: FitRecord, refitter: Refitter, function: Callable[[Any], Any]
    ) -> None:
        self._record, self._refitter = record, refitter
        quantities = ModelFunction(record, function)
        one = self._arguments(np.zeros(min(record.count, 1), int), refitter.values[:1].T)
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), one)
        self._returned = jax.eval_shape(quantities, *shapes)
        self.names = [
            entry_name(leaf.path, leaf.value.shape, position)
            for leaf in flatten(self._returned, "function")[0]
            for position in range(leaf.value.size)
        ]

        def output(index: jax.Array, entries: jax.Array, own: Any) -> list[jax.Array]:
            values, slopes = map(
                jax.tree.leaves, (quantities(entries, own), quantities.jacobians(entries, own))
            )
            return [
                jnp.concatenate([x.ravel() for x in values])[index],
                jnp.concatenate([x.reshape(-1, len(entries)) for x in slopes])[index],
            ]

        self._compiled = jitted(jax.vmap(output, (None, 0, 0)))

    def _arguments(self, fits: Array, entries: Array) -> tuple[Array, dict[int, Any]]:
        record, slots = self._record, self._record.layout.reference.slots
        own = {i: on_device(record.leaves[i][fits], slots[i].path) for i in record.mapped}
        return entries[record.layout.origins].T.astype(record.estimates.values.dtype), own

    def _quantity(self, index: int, fits: Array, entries: Array) -> tuple[Array, Array]:
        values, slopes = np.zeros(len(fits)), np.zeros(entries.shape)
        size, origins = min(self._record.count, LANES_AT_ONCE), self._record.layout.origins
        for start in range(0, len(fits), max(size, 1)):
            at = np.minimum(np.arange(start, start + size), len(fits) - 1)
            with jax.debug_nans(False), jax.debug_infs(False):
                values[at], found = self._compiled(
                    index, *self._arguments(fits[at], entries[:, at])
                )
            slopes[np.ix_(origins, at)] = np.transpose(found)
        return values, slopes

    def target(self, index: int) -> Target:
        """That of one of `names`."""
        record, entries = self._record, self._refitter.values.T
        quantity, found = functools.partial(self._quantity, index), record.estimates
        errors = np.full(record.count, np.nan)
        if record.has_errors:
            slopes = quantity(np.arange(record.count), entries)[1][record.layout.origins]
            covariance = CovarianceFactor(found.factor, found.kinds, found.at_bound & False)
            errors = covariance.through(slopes.T[:, None]).errors()[:, 0]
        return Target(self.names[index], len(entries), errors, None, quantity)

    def restructured(self, numbers: Array) -> Any:
        """A row of numbers for each fit, in the structure that the function returns."""
        leaves, structure = jax.tree.flatten(self._returned)
        parts = np.split(numbers, np.cumsum([leaf.size for leaf in leaves]), axis=1)
        shaped = (
            part.reshape(self._record.shape + leaf.shape)
            for part, leaf in zip(parts, leaves, strict=False)
        )
        return as_returned(jax.tree.unflatten(structure, shaped))


def entry(record: FitRecord, name: str) -> Target:
    """The one free or tied entry that a name selects."""
    place, found = record.layout.place(name), record.estimates
    factor = None if found.factor is None else found.factor[:, place].astype(float)
    errors = found.errors[:, place] if record.has_errors else np.full(record.count, np.nan)
    if factor is not None:
        errors = np.where(found.at_bound[:, place], np.linalg.norm(factor, axis=-1), errors)
    return Target(record.layout.name(place), int(record.layout.origins[place]), errors, factor)


def minima(
    record: FitRecord, refitter: Refitter | None, targets: Sequence[Target], level: float
) -> Minima:
    """The fits of a record, to be followed along one target or two as far as a level."""
    refitter = _checked(record, refitter, targets[0].name)
    objective, cost = refitter.objective, record.minimized
    is_logarithmic = not objective.needs_scatter or (
        isinstance(objective, PenalizedSquares) and objective.is_logarithmic
    )
    rise = rise_for(level, len(targets), record.noise_dof, is_logarithmic=is_logarithmic)
    return Minima(
        refitter,
        record.estimates,
        cost,
        objective.variance(cost, record.noise_dof),
        rise,
        lambda fit: f" in {row_name(record, fit)}" if record.shape else "",
    )


def _checked(record: FitRecord, refitter: Refitter | None, name: str) -> Refitter:
    """Refuse a result whose cost cannot be followed along an entry."""
    if refitter is None:
        raise LeafwiseValueError(
            f"{quoted(name)} has no profile, because this result no longer has the function that "
            "was fitted: it was saved or pickled, is one row of a shared fit, or was merged.\n"
            "Fit again, starting from result.model. For a shared fit, call profile on the whole "
            "result. For a merged one, call it on the result that the row came from."
        )
    reason, found = None, record.estimates
    if record.count and not np.isfinite(found.cost).any():
        reason = "this fit never began.\nSee its message."
    elif refitter.problem.selection.solver_chart.size > MAX_DENSE:
        reason = f"there are more than {MAX_DENSE} free coordinates.\nFix some of them."
    elif record.count and ((found.cost > 0) & np.isin(record.cost, (0, np.inf))).all():
        reason = "a float cannot hold its cost.\nDivide the residuals by their errors."
    elif record.count:
        scatter = np.where(found.is_exact, 0, record.cost)
        reason = record.objective.why_no_profile(scatter, record.dof)
    if reason:
        raise LeafwiseValueError(f"{quoted(name)} has no profile, because {reason}")
    return refitter
