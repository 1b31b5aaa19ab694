"""Take the priors' share out of a record's cost, and find how much of each error is theirs."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from leafwise.fitting.inference import Estimates
from leafwise.fitting.objectives import Objective, PenalizedSquares, Priors, PriorTerm
from leafwise.fitting.results._record import FitRecord, PriorNote
from leafwise.fitting.results._shared import SharedRecord
from leafwise.fitting.results._warnings import in_how_many, listed, names
from leafwise.fitting.tracing import Problem
from leafwise.solvers import Array, Curvature, anywhere
from leafwise.tree import entry_name, plain_numpy, quoted

MOSTLY = 0.5
"""A prior sets an error if more than this share of the variance is due to it."""

FEW_DEGREES, NOTICEABLE = 10, 0.05
"""A 68% interval covers 61% if the weight of the data against a prior is estimated from 3 degrees
of freedom. From 10 up it is within 3 points, as it is if the prior has this little share in it."""

CACHED_ENTRIES = 2**15
"""How much of a batch's covariance is worked on at once, so that it stays in a core's cache."""

MAX_LISTED = 8
"""How many priors a report spells out."""


def apart_from_priors(
    record: FitRecord, problem: Problem, objective: Objective, numbers: Array
) -> FitRecord:
    """The record with the data's own cost, from one with the cost that the solver minimised.

    `numbers` says which row of the problem each row of the record is.
    """
    if not isinstance(priors := problem.inputs.priors, Priors):
        return record
    rows, costs, slopes = record.batch, np.zeros((2, record.batch.count)), []
    for term in priors.terms:
        values, settings = _values(record, term).astype(priors.dtype), term.settings_of(numbers)
        each = term.density.costs(values, *settings).astype(float)
        costs += [each[:, ~term.is_shared].sum(axis=1), each[:, term.is_shared].sum(axis=1)]
        if record.has_errors:
            slopes.append(term.density.slopes(values, *settings))
    own, shared = np.where(rows.began, costs, 0)
    of_rows = _separated(rows, problem, objective, priors, own + shared / priors.rows, slopes)
    if not isinstance(record, SharedRecord):
        return of_rows
    total = np.sum(own + shared / priors.rows, keepdims=True)
    first = [x[[np.argmax(rows.began)]] for x in slopes]
    common = _separated(record, problem, objective, priors, total, first)
    assert isinstance(common, SharedRecord)
    unseen = np.sum(rows.estimates.determined - of_rows.estimates.determined)
    found = common.estimates._replace(determined=common.estimates.determined - unseen)
    return dataclasses.replace(common, estimates=found, own=of_rows)


def _values(record: FitRecord, term: PriorTerm) -> Array:
    """The entries of a term in each row. A refit may have fixed them all."""
    slot = record.layout.reference.slots[term.leaf]
    leaf = record.values.get(slot.path)
    leaf = plain_numpy(record.whole.leaves[term.leaf]) if leaf is None else leaf
    values = leaf.reshape(-1, slot.size)[:, term.positions]
    return np.broadcast_to(values, (record.batch.count, len(term.positions)))


def _separated(
    record: FitRecord,
    problem: Problem,
    objective: Objective,
    priors: Priors,
    cost: Array,
    slopes: list[Array],
) -> FitRecord:
    found = record.estimates
    if isinstance(objective, PenalizedSquares):
        size = problem.selection.solver_chart.size - priors.held
        of_data = objective.squares(found.cost - cost, found.used, size, priors.variance)
    else:
        of_data = found.cost - cost * objective.cost_share
    if record.has_errors:
        found = _with_shares(record, priors, slopes)
    found = found._replace(cost=of_data, minimized=found.cost)
    notes = tuple(PriorNote(term.leaf, term.positions, term.description) for term in priors.terms)
    return dataclasses.replace(record, estimates=found, priors=notes)


def _with_shares(record: FitRecord, priors: Priors, slopes: list[Array]) -> Estimates:
    """With each entry's `prior_share`, and as `determined` only what the data determine.

    With `F` the factor of the covariance and `J` the Jacobian of the priors' residuals, `J F` says
    how much the priors know of each direction: a singular value of 1 leaves nothing to the data.
    """
    found = record.estimates
    shares, unseen = np.empty(found.errors.shape, np.float32), np.zeros_like(found.determined)
    places = [_places(record, term) for term in priors.terms]
    # Half the digits survive the inversion of a matrix that is fit to be inverted.
    whole = 1 - np.finfo(priors.dtype).eps ** 0.5
    width = max(1, CACHED_ENTRIES // max(1, math.prod(found.factor.shape[1:])))
    for at in (slice(start, start + width) for start in range(0, record.count, width)):
        factor = np.ascontiguousarray(np.moveaxis(found.factor[at], 0, -1))
        if not (is_determined := found.kinds[at].T == Curvature.DETERMINED).all():
            factor = np.where(is_determined, factor, 0)
        known = np.concatenate(
            [_moved(slope[at], factor, own) for slope, own in zip(slopes, places, strict=True)]
        )
        parts = np.einsum("edr,pdr->epr", factor, known)
        shares[at] = np.einsum("epr,epr->re", parts, parts) / found.errors[at] ** 2
        totals = np.einsum("pdr,pdr->r", known, known)
        if (some := np.flatnonzero((totals > whole) & np.isfinite(totals))).size:
            square = np.einsum("pdr,qdr->rpq", known[..., some], known[..., some])
            unseen[at][some] = np.sum(np.linalg.eigvalsh(square) > whole, axis=1)
    return found._replace(prior_share=shares, determined=found.determined - unseen)


def _places(record: FitRecord, term: PriorTerm) -> Array:
    """Where each entry of a term is among those of the record, or -1."""
    leaves, positions = record.layout.entries
    places = np.full(record.layout.reference.slots[term.leaf].size, -1)
    places[positions[leaves == term.leaf]] = np.flatnonzero(leaves == term.leaf)
    return places[term.positions]


def _moved(slopes: Array, factor: Array, places: Array) -> Array:
    """How a term's residuals move along each direction. Only `slopes` has the rows first."""
    slopes, moves = slopes[..., places >= 0], factor[places[places >= 0]]
    return (
        np.einsum("rpe,edr->pdr", slopes, moves) if slopes.ndim > 2 else slopes.T[:, None] * moves
    )


def set_by_prior(record: FitRecord) -> Array:
    """Which entries of each fit have an error that is mostly the priors'."""
    shares = record.estimates.prior_share
    return np.zeros(record.estimates.values.shape, bool) if shares is None else shares > MOSTLY


def vague_weight(record: FitRecord) -> Iterator[str]:
    """A caution if too few points say how much the data count against the priors."""
    for part in dict.fromkeys((record, record.batch)):
        if (shares := part.estimates.prior_share) is not None:
            flags = (shares > NOTICEABLE) & (record.noise_dof < FEW_DEGREES)[:, None]
            if flags.any():
                yield (
                    f"The scatter has under {FEW_DEGREES} degrees of freedom, too few to weigh the "
                    f"data against a prior, so the intervals of {names(part, flags)} may be too "
                    "short. Use profile, or state the errors of the data."
                )


def prior_notes(record: FitRecord) -> Iterator[str]:
    """What a report says of the priors."""
    if record.priors:
        said = [f"{_name(record, note)} {note.description}" for note in record.priors[:MAX_LISTED]]
        more = len(record.priors) - len(said)
        yield (
            f"Priors: {', '.join(said)}{f', and {more:,} more' * (more > 0)}. The cost is that of "
            "the data alone."
        )
    for part in dict.fromkeys((record, record.batch)):
        if (flags := set_by_prior(part)).any():
            yield (
                "The prior, and not the data, sets the error of "
                f"{listed(part.layout, anywhere(flags))}{in_how_many(part, anywhere(flags, 1))}."
            )


def _name(record: FitRecord, note: PriorNote) -> str:
    slot = record.layout.reference.slots[note.leaf]
    if note.positions.size == 1:
        return quoted(entry_name(slot.path, slot.shape, int(note.positions[0])))
    return f"{'part of ' * (note.positions.size < slot.size)}{quoted(slot.path)}"
