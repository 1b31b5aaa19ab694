"""Take the priors' share out of a record's cost, and find how much of each error is theirs."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from leafwise.fitting.inference import Estimates
from leafwise.fitting.objectives import Objective, PenalizedSquares, Priors, Term
from leafwise.fitting.results._record import FitRecord, PriorNote
from leafwise.fitting.results._shared import SharedRecord
from leafwise.fitting.results._warnings import in_how_many, listed
from leafwise.fitting.tracing import Problem
from leafwise.solvers import Array, Curvature, finite_or_zero
from leafwise.tree import entry_name, plain_numpy, quoted

MOSTLY = 0.5
"""A prior sets an error if more than this share of the variance is due to it."""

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
        slopes.append(term.density.slopes(values, *settings) if record.has_errors else None)
    own, shared = np.where(rows.began, costs, 0)
    of_rows = _separated(rows, problem, objective, priors, own + shared / priors.rows, slopes)
    if not isinstance(record, SharedRecord):
        return of_rows
    total = np.sum(own + shared / priors.rows, keepdims=True)
    first = [x if x is None else x[[np.argmax(rows.began)]] for x in slopes]
    common = _separated(record, problem, objective, priors, total, first)
    assert isinstance(common, SharedRecord)
    unseen = np.sum(rows.estimates.determined - of_rows.estimates.determined)
    found = common.estimates._replace(determined=common.estimates.determined - unseen)
    return dataclasses.replace(common, estimates=found, own=of_rows)


def _values(record: FitRecord, term: Term) -> Array:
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
    found, (leaves, positions) = record.estimates, record.layout.entries
    factor = np.where(
        (found.kinds == Curvature.DETERMINED)[:, None], finite_or_zero(found.factor), 0
    )
    blocks = []
    for term, slope in zip(priors.terms, slopes, strict=True):
        places = np.full(record.layout.reference.slots[term.leaf].size, -1)
        places[positions[leaves == term.leaf]] = np.flatnonzero(leaves == term.leaf)
        kept = np.flatnonzero((places := places[term.positions]) >= 0)
        slope, moves = finite_or_zero(slope[..., kept]), factor[:, places[kept]]
        blocks.append(slope @ moves if term.density.is_joint else slope[..., None] * moves)
    known = np.concatenate(blocks, axis=1)
    shares = np.sum((factor @ known.mT) ** 2, axis=-1) / found.errors**2
    # Half the digits survive the inversion of a matrix that is fit to be inverted.
    whole, unseen = 1 - np.finfo(priors.dtype).eps ** 0.5, np.zeros_like(found.determined)
    if (some := np.flatnonzero(np.sum(known**2, axis=(1, 2)) > whole)).size:
        unseen[some] = np.sum(np.linalg.eigvalsh(known[some] @ known[some].mT) > whole, axis=1)
    shares = np.nan_to_num(shares, posinf=0).astype(np.float32)
    return found._replace(prior_share=shares, determined=found.determined - unseen)


def set_by_prior(record: FitRecord) -> Array:
    """Which entries of each fit have an error that is mostly the priors'."""
    shares = record.estimates.prior_share
    return np.zeros(record.estimates.values.shape, bool) if shares is None else shares > MOSTLY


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
                f"{listed(part.layout, flags.any(axis=0))}{in_how_many(part, flags.any(axis=1))}."
            )


def _name(record: FitRecord, note: PriorNote) -> str:
    slot = record.layout.reference.slots[note.leaf]
    if note.positions.size == 1:
        return quoted(entry_name(slot.path, slot.shape, int(note.positions[0])))
    return f"{'part of ' * (note.positions.size < slot.size)}{quoted(slot.path)}"
