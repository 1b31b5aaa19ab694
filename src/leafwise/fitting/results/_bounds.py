"""Which entries have an interval that a bound cuts short."""

import numpy as np

from leafwise.fitting.inference import LOPSIDED, lopsided
from leafwise.fitting.results._record import FitRecord
from leafwise.fitting.results._shared import SharedRecord
from leafwise.solvers import Array, Curvature, finite_or_zero, or_one

ENTRIES_AT_ONCE = 2**21
"""Bounds the memory that the covariance factors of a shared fit's rows take."""


def _room(record: FitRecord) -> Array:
    """How many errors each entry is from its nearer limit."""
    found, count = record.estimates, record.layout.free_count
    room = np.full(found.values.shape, np.inf)
    if record.has_errors:
        lower, upper = record.domain
        values, errors = found.values[:, :count], found.errors[:, :count]
        with np.errstate(all="ignore"):
            distance = np.minimum(values - lower, upper - values) / errors
        room[:, :count] = np.where(np.isfinite(distance + errors), distance, np.inf)
        room[:, :count][found.at_bound[:, :count]] = 0
    return room


def near_bound(record: FitRecord) -> Array:
    """Which entries have a limit within one error."""
    return (_room(record) < 1) & ~record.estimates.at_bound


def lopsided_entries(record: FitRecord) -> dict[FitRecord, Array]:
    """Which are clear of their own limits but not of another's: in a record, and in its batch."""
    rooms = {part: _room(part) for part in (record, record.batch)}
    flags = {part: np.zeros(room.shape, bool) for part, room in rooms.items()}
    if not any((room < 1).any() for room in rooms.values()):
        return flags
    found, room = record.estimates, rooms[record]
    if (fits := np.flatnonzero((room < 1).any(axis=1))).size:
        flags[record][fits] = lopsided(found.factor[fits], found.kinds[fits], room[fits])
    if isinstance(record, SharedRecord):
        common, flags[record.own] = _across_rows(record, room[0], rooms[record.own])
        flags[record] |= common
    return {
        part: flags[part] & (room >= 1) & (finite_or_zero(part.estimates.errors) > 0)
        for part, room in rooms.items()
    }


def _across_rows(record: SharedRecord, common: Array, own: Array) -> tuple[Array, Array]:
    """The flags of the shared entries for the rows' bounds, and of the rows' for any bound.

    Each row's bounds may matter little to the shared entries, and yet all together matter much.
    """
    found, flags = record.estimates, np.zeros(own.shape, bool)
    factor = np.where(found.kinds == Curvature.DETERMINED, finite_or_zero(found.factor[0]), 0)
    near, size = np.flatnonzero(common < 1), factor.shape[1]
    rows = np.flatnonzero((own < 1).any(axis=1) | bool(near.size))
    precision, each = np.eye(size), (own.shape[1] + near.size) * (size + own.shape[1])
    for some in np.array_split(rows, 1 + rows.size * each // ENTRIES_AT_ONCE) if own.size else ():
        part = record.own_in_full(some).estimates
        shared = np.pad(factor[near], ((0, 0), (0, part.factor.shape[2] - size)))
        joint = np.concatenate([part.factor, np.tile(shared, (len(some), 1, 1))], axis=1)
        room = np.column_stack([own[some], np.tile(common[near], (len(some), 1))])
        flags[some] = lopsided(joint, part.kinds, room)[:, : own.shape[1]]
        is_kept = (part.kinds == Curvature.DETERMINED)[:, None] & part.at_bound[..., None]
        held = np.where(is_kept, finite_or_zero(part.factor), 0).astype(float)
        held /= or_one(np.linalg.norm(held, axis=-1, keepdims=True))
        moves = (np.linalg.pinv(held[..., size:]) @ held[..., :size]).reshape(-1, size)
        precision += moves.T @ moves
    variance = np.sum(factor.T * np.linalg.solve(precision, factor.T), axis=0)
    return np.sum(factor**2, axis=1) > LOPSIDED**2 * variance, flags
