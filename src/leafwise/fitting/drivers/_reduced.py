"""The reduced objective: the cost of all the rows as a function of the shared coordinates."""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from leafwise.fitting.drivers._inner import Evaluation, InnerProblems, Totals
from leafwise.fitting.drivers._task import geometry_of
from leafwise.fitting.objectives import LeastSquares, Likelihood, Mode, Remainder, Rows
from leafwise.solvers import (
    Array,
    Orthogonal,
    ProjectedSchur,
    Quadratic,
    Spectral,
    falls_to_bounds,
    inward,
    joined,
    just_inside,
)

HOPELESS = 2.0
"""Where the cost is at least this many times the lowest, nothing asks how much more it is."""


class ReducedObjective:
    """A `Cost` over the shared coordinates, each evaluation of which is a pass over the data.

    Args:
        origin: Where the inner problems start.
        follows: Whether they start instead from the lowest evaluation so far. Each of several
            starts then has its own. Without it, no answer depends on earlier questions.
    """

    omits = False
    is_cheap: ClassVar[bool] = False
    modes: ClassVar[Sequence[Mode]] = (Mode.FORWARD, Mode.REVERSE)

    def __init__(self, inner: InnerProblems, origin: Evaluation, *, follows: bool) -> None:
        self.inner, self.origin, self._follows, objective = inner, origin, follows, inner.objective
        self.kind, self.cost_share = objective.kind, objective.cost_share
        self.most_variance = objective.most_variance
        self.terms = max(1, int(origin.totals.used - inner.own_size * origin.totals.rows))
        self._lowest = {0: origin}

    def at(self, row: int, x: Array) -> Evaluation:
        """The evaluation at one point."""
        near = self._lowest.get(row, self.origin)
        if np.array_equal(near.point.x, x):
            return near
        found = self.inner.evaluated(self.inner.table.at(x), near.fits, near.schur)
        if not np.isfinite(self._checked(found.totals) + found.complement.matrix.sum()):
            found = self._from_inside(x, near) or found
        to_beat = near.totals.cost if row in self._lowest else np.inf
        if self._follows and self._checked(found.totals) < to_beat:
            self._lowest[row] = found
        return found

    def _from_inside(self, x: Array, near: Evaluation) -> Evaluation | None:
        """The evaluation from just inside a steep bound, if the cost falls towards it."""
        common, column, none = self.inner.problem.common, x[:, None], np.zeros(len(x), bool)
        geometry = geometry_of(common, none)
        if not inward(column, geometry).any():
            return None
        point = self.inner.table.at(just_inside(column, geometry, common.dtype)[:, 0])
        found = self.inner.evaluated(point._replace(x=x.copy()), near.fits, near.schur)
        at = found.schur.quadratic(found.complement, x, none)
        return found if falls_to_bounds(at, at, column, geometry) else None

    def _checked(self, totals: Totals) -> float:
        """The cost, or NaN at a point that loses data and would seem lower for that alone."""
        first = self.origin.totals
        return totals.cost if totals.rows >= first.rows and totals.used >= first.used else np.nan

    def cost(self, data: Rows, rows: Array, x: Array) -> Array:
        return np.array([self._cost(int(row), point) for row, point in zip(rows, x.T, strict=True)])

    def _cost(self, row: int, x: Array) -> float:
        inner, near = self.inner, self._lowest.get(row, self.origin)
        point = inner.table.at(x)
        if np.array_equal(point.table[inner.is_read], near.point.table[inner.is_read], True):
            return near.totals.cost
        if not inner.own_size:
            return self._checked(self.at(row, x).totals)
        totals = inner.verified_totals(point, near.fits)
        # Far away, many rows would need restarts, and those can only add to a sum of squares.
        if isinstance(inner.objective, LeastSquares) and totals.cost > HOPELESS * near.totals.cost:
            return totals.cost
        if totals.rows < near.totals.rows:
            totals = inner.solved(point, near.fits)[1]
        return self._checked(totals)

    def normal(self, data: Rows, rows: Array, x: Array) -> Array:
        raise NotImplementedError("Only a cheap cost is stepped by its normal equations.")

    def accurate(self, data: Rows, rows: Array, x: Array) -> Quadratic:
        def quadratic(row: int, x: Array) -> Quadratic:
            found = self.at(row, x)
            at = found.schur.quadratic(found.complement, x, data.held)
            return (
                jax.tree.map(lambda x: x * np.nan, at)
                if np.isnan(self._checked(found.totals))
                else at
            )

        return joined([quadratic(int(row), point) for row, point in zip(rows, x.T, strict=True)])

    def algebra(self, eps: float) -> Orthogonal | Spectral:
        return self.origin.schur.algebra

    def rebased(self, eps: float) -> None:
        return None

    def hides_flat_axes(self, data: Rows, rows: Array, x: Array) -> Array:
        """Two rates that meet make their amplitudes one in every row, which hides their parting."""
        found = (self.at(int(row), point) for row, point in zip(rows, x.T, strict=True))
        return np.array([2 * each.complement.unresolved > each.totals.rows for each in found])

    def with_penalty(self, at: Quadratic, stretch: Quadratic) -> Quadratic:
        has_root = isinstance(self.origin.schur, ProjectedSchur)
        return (self.inner.objective if has_root else Likelihood()).with_penalty(at, stretch)

    def precision(self, eps: float, own: np.finfo[Any], sums: np.finfo[Any]) -> tuple[float, float]:
        return self.inner.objective.precision(eps, own, sums)

    def is_out_of_range(self, cost: Array, least: float) -> Array:
        return np.zeros(cost.shape, bool)

    def remainder(self, data: Rows, rows: Array, x: Array, used: Array) -> Array:
        return np.full(len(rows), Remainder.UNKNOWN)
