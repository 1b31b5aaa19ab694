"""The rows of a shared fit as the objective of one small, ordinary fit."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from leafwise.fitting.drivers._estimates import entries_at
from leafwise.fitting.drivers._pool import Pass, Pool
from leafwise.fitting.objectives import Likelihood, Mode, Remainder, Rows
from leafwise.solvers import Array, Quadratic, Spectral, without_rounding


class Pooled:
    """A `Cost` over the shared coordinates, each evaluation of which is a pass over the data.

    Attributes:
        anchors: For each of several starts, its lowest pass, from which the rows start the next.
        origin: Where the rows start if there is no anchor.
    """

    omits = False
    is_cheap: ClassVar[bool] = False
    modes: ClassVar[Sequence[Mode]] = (Mode.FORWARD, Mode.REVERSE)

    def __init__(self, pool: Pool, origin: Pass) -> None:
        self.pool, self.origin, self.kind = pool, origin, pool.objective.kind
        self.cost_share = pool.objective.cost_share
        self.anchors: dict[int, tuple[Array, Pass]] = {}
        self.is_anchored = False
        own = len(pool.order) - pool.shared
        self.terms = max(1, origin.used - own * (pool.local.total - origin.left_out))

    def at(self, data: Rows, row: int, x: Array) -> Pass:
        """The pass at one point."""
        point, anchor = self.anchors.get(row, (None, self.origin))
        if np.array_equal(point, x):
            return anchor
        chart = self.pool.problem.common.selection.solver_chart
        found = self.pool.visit(x, entries_at(data, chart, x[:, None])[:, 0], anchor.own)
        is_lower = point is None or found.total.bordered[-1, -1] < anchor.total.bordered[-1, -1]
        if is_lower and self._is_whole(found) and not self.is_anchored:
            self.anchors[row] = x.copy(), found
        return found

    def _is_whole(self, found: Pass) -> bool:
        """A point at which a row is lost would seem lower for that alone."""
        return found.left_out <= self.origin.left_out

    def normal(self, data: Rows, rows: Array, x: Array) -> Array:
        held = np.append(data.held, False)
        bordered = np.empty((len(held), len(held), len(rows)))
        for lane, row in enumerate(rows):
            found = self.at(data, int(row), x[:, lane])
            total = found.total._replace(
                bordered=np.where(held | held[:, None], 0, found.total.bordered)
            )
            bordered[..., lane] = (
                without_rounding(total, x[:, lane], self.pool.eps)
                if self._is_whole(found)
                else np.nan
            )
        return bordered

    def cost(self, data: Rows, rows: Array, x: Array) -> Array:
        return self.normal(data, rows, x)[-1, -1]

    def algebra(self, eps: float) -> Spectral:
        return Spectral(self.pool.eps)

    def accurate(self, data: Rows, rows: Array, x: Array) -> Quadratic:
        return Spectral.quadratic(self.normal(data, rows, x))

    def with_spring(self, at: Quadratic, stretch: Quadratic) -> Quadratic:
        return Likelihood().with_spring(at, stretch)

    def precision(self, eps: float, own: np.finfo[Any], sums: np.finfo[Any]) -> tuple[float, float]:
        return self.pool.objective.precision(eps, own, sums)

    def is_out_of_range(self, cost: Array, least: float) -> Array:
        return np.zeros(cost.shape, bool)

    def remainder(self, data: Rows, rows: Array, x: Array, used: Array) -> Array:
        return np.full(len(rows), Remainder.UNKNOWN)
