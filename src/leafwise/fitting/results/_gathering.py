"""Make one batch out of the rows of several."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leafwise.errors import LeafwiseValueError
from leafwise.fitting.inference import Estimates, Refitter
from leafwise.fitting.results._record import FitRecord
from leafwise.solvers import Array, Status
from leafwise.tree import is_numeric, plain_numpy, quoted

SAME_COST = 1e-7
"""Costs within this share of each other are those of one minimum, so success decides."""

Positions = NDArray[np.intp]


def scattered(positions: Sequence[Positions], arrays: Sequence[Any]) -> Array:
    """The array whose rows at each of these flat positions are those of the matching array."""
    count = sum(at.size for at in positions)
    whole = np.empty((count, *arrays[0].shape[1:]), np.result_type(*arrays))
    for at, array in zip(positions, arrays, strict=True):
        whole[at.ravel()] = array
    return whole


def gathered(
    positions: Sequence[Positions], parts: Sequence[FitRecord], shape: tuple[int, ...]
) -> FitRecord:
    """A batch of this shape, with no labels. Each of its rows is at one of the `positions`."""
    first = parts[0]

    def joined(arrays: Sequence[Any]) -> Any:
        return None if any(x is None for x in arrays) else scattered(positions, arrays)

    leaves, mapped = list(first.leaves), set[int]()
    for leaf in (i for i in range(len(leaves)) if _differs_by_row(parts, i)):
        leaves[leaf] = joined([_by_row(part, leaf) for part in parts])
        mapped.add(leaf)
    limits, domains = {}, np.array([part.layout.domain for part in parts])
    if any(part.row_limits for part in parts) or (domains != domains[0]).any():
        each = [part.limits_by_leaf() for part in parts]
        limits = {leaf: joined([own[leaf] for own in each]) for leaf in each[0]}
    domain = np.stack([domains[:, 0].min(axis=0), domains[:, 1].max(axis=0)])
    keys = {part.selection and part.selection.key for part in parts}
    objective = first.objective
    if omitting := [part.objective for part in parts if part.objective.omits]:
        objective = omitting[0]
    return dataclasses.replace(
        first,
        layout=dataclasses.replace(first.layout, domain=domain),
        leaves=leaves,
        mapped=frozenset(mapped),
        estimates=Estimates(*map(joined, zip(*(part.estimates for part in parts), strict=True))),
        shape=shape,
        objective=objective,
        starts=max(part.starts for part in parts),
        evaluator=max((part.evaluator for part in parts), key=len),
        doubts=tuple(dict.fromkeys(doubt for part in parts for doubt in part.doubts)),
        is_x64=any(part.is_x64 for part in parts),
        given_noise_dof=joined([part.given_noise_dof for part in parts]),
        selection=first.selection if len(keys) == 1 else None,
        row_limits=limits,
        labels=None,
    )


def _differs_by_row(parts: Sequence[FitRecord], leaf: int) -> bool:
    """Whether a leaf does so in any entry that the fits have held still."""
    value = parts[0].leaves[leaf]
    if _is_all_varying(parts[0], leaf):
        return leaf in parts[0].mapped
    return any(leaf in part.mapped for part in parts) or (
        is_numeric(value)
        and not all(np.array_equal(value, part.leaves[leaf], equal_nan=True) for part in parts[1:])
    )


def _is_all_varying(record: FitRecord, leaf: int) -> bool:
    layout = record.layout
    return bool(np.count_nonzero(layout.leaves == leaf) == layout.reference.slots[leaf].size)


def _by_row(record: FitRecord, leaf: int) -> Array:
    value = plain_numpy(record.leaves[leaf])
    return value if leaf in record.mapped else np.broadcast_to(value, (record.count, *value.shape))


def is_better(record: FitRecord, other: FitRecord) -> Array:
    """In which rows `other` has the better fit. Refuses batches that cannot be compared."""
    _check_alike(record, other)
    ours, theirs = (np.where(x.began, x.minimized, np.inf) for x in (record, other))
    failed = record.estimates.status != Status.CONVERGED
    succeeded = other.estimates.status == Status.CONVERGED
    is_tie = np.isclose(theirs, ours, SAME_COST, 0)
    is_news = record.is_empty & ~other.is_empty
    better: Array = np.where(is_tie, failed & succeeded | is_news, theirs < ours)
    return better


def _check_alike(record: FitRecord, other: FitRecord) -> None:
    if any(x.batch is not x or not x.shape for x in (record, other)):
        raise LeafwiseValueError(
            "merge chooses between the independent fits of two batches, but a single or shared "
            "fit is one whole.\nKeep the one with the lower cost."
        )
    if record.shape != other.shape:
        raise LeafwiseValueError(
            f"merge takes batches of one shape, but these have {record.shape} and {other.shape}.\n"
            "To fit only some rows again, pass all of the data and choose the rows with where."
        )
    if record.labels and other.labels and not record.labels.are_same(other.labels):
        raise unlike("labels of their rows")
    a, b = record.layout, other.layout
    if a.reference.structure != b.reference.structure or not np.array_equal(a.entries, b.entries):
        names = [{x.name(i) for i in range(len(x.origins))} for x in (a, b)]
        odd = ", ".join(map(quoted, sorted(names[0] ^ names[1])[:3]))
        raise unlike(f"free entries, {odd}" if odd else "models")
    if _statistics(record) != _statistics(other):
        raise unlike("noise, loss or priors")
    if record.has_errors != other.has_errors:
        raise unlike("errors option")
    is_odd = record.began & other.began & (record.estimates.used != other.estimates.used)
    if is_odd.any():
        raise unlike(f"number of points, first in row {int(is_odd.argmax())}")


def _statistics(record: FitRecord) -> Any:
    options = {k: v for k, v in vars(record.objective).items() if k != "omits"}
    return type(record.objective), options, [(x.leaf, x.description) for x in record.priors]


def is_other_problem(record: FitRecord, refitter: Refitter | None, other: FitRecord) -> bool:
    """Whether the first batch's problem gives the second's values other costs, if it can tell."""
    is_held_alike = all(
        np.array_equal(_by_row(record, i), _by_row(other, i), equal_nan=True)
        for i, leaf in enumerate(record.leaves)
        if is_numeric(leaf) and not _is_all_varying(record, i)
    )
    if not (isinstance(refitter, Refitter) and is_held_alike) or refitter.held.any():
        return False
    return refitter.has_other_costs(other.estimates)


def unlike(what: str) -> LeafwiseValueError:
    """The error for two results that cannot be merged."""
    return LeafwiseValueError(
        f"The two results differ in the {what}, so their costs cannot be compared.\nFit the same "
        "data with the same options again, changing only the starts, the limits or where."
    )


def merged(record: FitRecord, other: FitRecord, is_other: Array) -> FitRecord:
    """The first batch, with the flagged rows of the second."""
    positions = [np.flatnonzero(~is_other), np.flatnonzero(is_other)]
    parts = [x.with_labels(None).rows(at) for x, at in zip((record, other), positions, strict=True)]
    return gathered(positions, parts, record.shape).with_labels(record.labels or other.labels)
