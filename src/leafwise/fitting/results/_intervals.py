"""Profiles and contours of a record: what can be followed, and what it is called."""

from collections.abc import Sequence

import numpy as np

from leafwise.errors import LeafwiseValueError
from leafwise.fitting.drivers import MAX_DENSE
from leafwise.fitting.inference import Minima, Refitter, Target, rise_for
from leafwise.fitting.objectives import PenalizedSquares
from leafwise.fitting.results._record import FitRecord
from leafwise.fitting.results._warnings import row_name
from leafwise.tree import quoted


def entry(record: FitRecord, name: str) -> Target:
    """The one free or tied entry that a name selects."""
    place, found = record.layout.place(name), record.estimates
    factor = None if found.factor is None else found.factor[:, place].astype(float)
    errors = np.full(record.count, np.nan)
    if factor is not None:
        errors = np.where(
            found.at_bound[:, place], np.linalg.norm(factor, axis=-1), found.errors[:, place]
        )
    return Target(record.layout.name(place), int(record.layout.origins[place]), errors, factor)


def minima(
    record: FitRecord, refitter: Refitter | None, targets: Sequence[Target], level: float
) -> Minima:
    """The fits of a record, to be followed along one target or two as far as a level."""
    refitter = _checked(record, refitter, targets[0].name)
    objective, minimized = refitter.objective, record.estimates.minimized
    cost = record.cost if minimized is None else minimized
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
            f"{quoted(name)} cannot be held and the rest fitted again, because a saved or pickled "
            "result, or a row of a shared one, holds neither function nor data.\nFit again, "
            "starting from result.model. For a shared entry, ask the whole result."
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
