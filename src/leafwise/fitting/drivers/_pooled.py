"""The rows of a shared fit as the objective of one small, ordinary fit."""

from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from leafwise.fitting.drivers._pool import Pass, Pool
from leafwise.fitting.objectives import Formula, Likelihood, Mode, Reads, Remainder, Row, Rows
from leafwise.params import Chart
from leafwise.solvers import (
    Array,
    Complement,
    Orthogonal,
    Quadratic,
    Spectral,
    root_without_rounding,
    without_rounding,
)


def _entries(row: Row, x: jax.Array) -> list[jax.Array]:
    return [row.chart.forward(x)]


def entries_at(block: Rows, chart: Chart, x: Array) -> Array:
    """The free entries at coordinates `x` of a single fit."""
    return x if chart.is_flat else block.run(Formula(_entries, Reads.TIES), np.zeros(1, int), x)[0]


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
        self.cost_share, self.most_variance = (
            pool.objective.cost_share,
            pool.objective.most_variance,
        )
        self.anchors: dict[int, tuple[Array, Pass]] = {}
        self.is_anchored = False
        self._roots = pool.roots if origin.has_roots else None
        own = len(pool.order) - pool.shared
        self.terms = max(1, origin.used - own * (pool.local.total - origin.left_out))

    def at(self, data: Rows, row: int, x: Array) -> Pass:
        """The pass at one point."""
        point, anchor = self.anchors.get(row, (None, self.origin))
        if np.array_equal(point, x):
            return anchor
        chart = self.pool.problem.common.selection.solver_chart
        found = self.pool.visit(
            x, entries_at(data, chart, x[:, None])[:, 0], anchor.own, has_roots=anchor.has_roots
        )
        is_lower = point is None or found.total.bordered[-1, -1] < anchor.total.bordered[-1, -1]
        if is_lower and self._is_whole(found) and not self.is_anchored:
            self.anchors[row] = x.copy(), found
        return found

    def _is_whole(self, found: Pass) -> bool:
        """A point at which a row is lost would seem lower for that alone."""
        return found.left_out <= self.origin.left_out

    def bordered(self, total: Complement, x: Array, held: Array) -> Array:
        """The matrix that the algebra takes, with nothing for the held coordinates."""
        kept = np.append(~held, True)
        if self._roots:
            return root_without_rounding(total._replace(root=total.root * kept), self._roots)
        total = total._replace(bordered=np.where(kept & kept[:, None], total.bordered, 0))
        return without_rounding(total, x, self.pool.eps)

    def normal(self, data: Rows, rows: Array, x: Array) -> Array:
        passes = (self.at(data, int(row), point) for row, point in zip(rows, x.T, strict=True))
        return np.stack(
            [p.total.bordered * (1 if self._is_whole(p) else np.nan) for p in passes], axis=-1
        )

    def cost(self, data: Rows, rows: Array, x: Array) -> Array:
        return self.normal(data, rows, x)[-1, -1]

    def algebra(self, eps: float) -> Orthogonal | Spectral:
        return self._roots or Spectral(self.pool.eps)

    def accurate(self, data: Rows, rows: Array, x: Array) -> Quadratic:
        bordered = np.full((len(x) + 1, len(x) + 1, len(rows)), np.nan)
        for lane, row in enumerate(rows):
            if self._is_whole(found := self.at(data, int(row), x[:, lane])):
                bordered[..., lane] = self.bordered(found.total, x[:, lane], data.held)
        return self.algebra(self.pool.eps).quadratic(bordered)

    def rebased(self, eps: float) -> None:
        return None

    def hides_flat_axes(self, data: Rows, rows: Array, x: Array) -> Array:
        """Two rates that meet make their amplitudes one in every row, and hide the fall beside."""
        passes = (self.at(data, int(row), point) for row, point in zip(rows, x.T, strict=True))
        return np.array([2 * p.total.unresolved > self.pool.local.total for p in passes])

    def with_penalty(self, at: Quadratic, stretch: Quadratic) -> Quadratic:
        return (self.pool.objective if self._roots else Likelihood()).with_penalty(at, stretch)

    def precision(self, eps: float, own: np.finfo[Any], sums: np.finfo[Any]) -> tuple[float, float]:
        return self.pool.objective.precision(eps, own, sums)

    def is_out_of_range(self, cost: Array, least: float) -> Array:
        return np.zeros(cost.shape, bool)

    def remainder(self, data: Rows, rows: Array, x: Array, used: Array) -> Array:
        return np.full(len(rows), Remainder.UNKNOWN)
