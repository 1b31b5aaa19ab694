"""The joint covariance of a shared fit, with nothing dense held for any row.

The shared coordinates have the covariance of the reduced objective. A row's entries have that of
their own fit, plus what they inherit as they follow the row's slots.
"""

from typing import NamedTuple

import numpy as np

from leafwise.fitting.inference._covariance import CovarianceFactor
from leafwise.fitting.inference._estimates import Estimates
from leafwise.fitting.inference._sandwich import symmetric_inverse, symmetric_root
from leafwise.solvers import (
    Array,
    Curvature,
    Elimination,
    Incidence,
    cancellation,
    finite_or_zero,
    lanes_first,
    or_one,
)

LEAST_BREAD = 1e-8
"""A row whose points are all outliers has no curvature under Huber's loss. With this share of its
plain curvature, its own errors are huge, and those of the other rows stay finite."""


class SlotWeights(NamedTuple):
    """How the entries of some rows move with their slots. The rows are first.

    Attributes:
        weights: The derivatives of each entry by each slot, with the own coordinates following.
        scale: How much each slot moves the row's residuals.
        rounding: What rounding leaves in an entry, for each unit by which those move.
    """

    weights: Array
    places: Array
    scale: Array
    rounding: Array


class Inheritance(NamedTuple):
    """What the entries of some rows inherit from the covariance of the table."""

    slots: SlotWeights
    table: CovarianceFactor

    def rows(self, positions: Array | slice) -> "Inheritance":
        """That of some of the rows."""
        return self._replace(slots=SlotWeights(*(array[positions] for array in self.slots)))

    def added_to(self, own: Estimates) -> Estimates:
        """The estimates of these rows, with the shared directions before their own."""
        (weights, places, scale, rounding), (table, kinds, _) = self
        reads, is_flat = Incidence(places.T, len(table)), kinds != Curvature.DETERMINED
        factor = (reads.stacked(weights) @ table).reshape(*rounding.shape, len(kinds))
        # What rounding leaves in a flat direction would make every entry look undetermined.
        moves, flat = (
            reads.stacked(scale[:, None]) @ np.abs(table[:, is_flat]),
            factor[..., is_flat],
        )
        factor[..., is_flat] = np.where(
            np.abs(flat) <= rounding[..., None] * moves[:, None], 0, flat
        )
        return own._replace(
            factor=np.concatenate([factor, own.factor], axis=-1, dtype=own.factor.dtype),
            kinds=np.concatenate([np.tile(kinds, (len(factor), 1)), own.kinds], axis=-1),
        )


class RowCovariance(NamedTuple):
    """That of each row's own coordinates, in units of the scatter. The rows are first.

    Attributes:
        factor: The directions that move this row alone.
        following: How its coordinates move with its slots, in each copy of the table in turn.
        scale: That of its own coordinates and then its slots.
    """

    factor: Array
    following: Array
    scale: Array

    @classmethod
    def plain(cls, rows: Elimination) -> "RowCovariance":
        """The one with no sandwich."""
        return cls(lanes_first(rows.basis.directions), -lanes_first(rows.coupling), rows.scale.T)

    def padded(self, lanes: Array, count: int) -> "RowCovariance":
        """As these lanes of `count`, of which the others are NaN."""
        every = RowCovariance(*(np.full((count, *x.shape[1:]), np.nan) for x in self))
        for array, some in zip(every, self, strict=True):
            array[lanes] = some
        return every

    def slot_weights(self, slopes: Array, reads: Incidence, eps: float) -> SlotWeights:
        """Those of entries with these derivatives by the own coordinates and then the slots."""
        own, slots = self.factor.shape[1], len(reads.places)
        copies, weights = self.following.shape[-1] // slots, slopes[..., :own] @ self.following
        weights[..., :slots] += slopes[..., own:]
        places = np.concatenate([reads.places + copy * reads.size for copy in range(copies)])
        reach = np.einsum("lec,lc->le", np.abs(slopes), (self.scale > 0) / or_one(self.scale))
        scale = np.pad(self.scale[:, own:], ((0, 0), (0, (copies - 1) * slots)))
        return SlotWeights(weights, places.T.astype(np.int32), scale, cancellation(eps) * reach)


class RobustRows:
    """What some rows add to Huber's covariance `A^-1 B A^-1`, with their own part eliminated.

    Args:
        columns: Each row's Jacobian, with the rows first.
        curvatures: With `scores`, the weights of each residual in `A` and in `B`.
    """

    def __init__(
        self, rows: Elimination, reads: Incidence, columns: Array, curvatures: Array, scores: Array
    ) -> None:
        self.reads, self.curvatures, self.scores = reads, curvatures[..., None], scores[..., None]
        self.directions, _, self.scale = RowCovariance.plain(rows)
        self.is_determined = (rows.basis.kinds == Curvature.DETERMINED).T[:, None]
        self.kept = np.where(self.is_determined, finite_or_zero(self.directions), 0)
        own = self.kept.shape[1]
        whitened, slots = columns[..., :own] @ self.kept, columns[..., own:]
        bread = whitened.mT @ (self.curvatures * whitened) + np.eye(own) * ~self.is_determined
        self.influence = symmetric_inverse(bread + LEAST_BREAD * np.eye(own)) @ whitened.mT
        self.coupling = self.influence @ (self.curvatures * slots)
        self.projected = slots - whitened @ self.coupling

    def layers(self, table: CovarianceFactor) -> Array:
        """Their terms of `A` and `B`, along the table's directions, where those are well scaled."""
        directions = np.where(table.kinds == Curvature.DETERMINED, table.factor, 0)

        def square(weights: Array) -> Array:
            root = self.reads.root(self.projected * np.sqrt(np.maximum(weights, 0))) @ directions
            gram: Array = root.T @ root
            return gram

        return np.stack([square(self.curvatures) - square(-self.curvatures), square(self.scores)])

    def covariance(self, correlated: Array) -> RowCovariance:
        """Given the second copy of the table, by which a row's scatter also moves the shared."""
        weighted = self.influence * self.scores.mT
        with_slots = weighted @ self.projected
        along = self.reads.stacked(with_slots) @ correlated
        along = along.reshape(*with_slots.shape[:2], correlated.shape[1])
        alone = symmetric_root(weighted @ self.influence.mT - along @ along.mT)
        factor = np.where(self.is_determined, self.kept @ alone, self.directions)
        following = self.kept @ np.concatenate([-self.coupling, with_slots], axis=-1)
        return RowCovariance(factor, following, self.scale)


def robust_mixing(layers: Array, kinds: Array) -> tuple[Array, Array]:
    """From the sum of all `layers`, how the directions mix in each copy of the table."""
    is_determined = kinds == Curvature.DETERMINED
    bread, meat = layers + np.diag(~is_determined)
    inverse = symmetric_inverse(bread)
    root = symmetric_root(inverse @ meat @ inverse)
    is_mixed = is_determined & is_determined[:, None]
    return np.where(is_mixed, root, np.diag(~is_determined)), inverse @ symmetric_inverse(
        root
    ) * is_mixed
