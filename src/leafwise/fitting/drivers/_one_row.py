"""The cost of a whole shared fit as a function of one row's entries, shared and own.

That is the row's own cost, plus the reduced objective of all the others. A profile of it is that of
an ordinary batch, with a lane for each row.
"""

import numpy as np

from leafwise.fitting.drivers._reduced import ReducedObjective
from leafwise.fitting.objectives import Likelihood, Rows
from leafwise.solvers import (
    Array,
    Orthogonal,
    Quadratic,
    Spectral,
    Status,
    finite_or_zero,
    lanes_first,
    or_one,
    put,
)

SLIGHT = 0.05
"""A row with less than this share of what is known of the shared entries moves them by a fraction
of their error, over which the other rows' cost is a quadratic. At most 20 rows for each shared
entry have more, so only those need passes over all the data, however many rows there are."""


def _pseudo_inverse(matrix: Array) -> Array:
    """That of symmetric matrices, whatever the units of their coordinates."""
    scale = or_one(np.sqrt(np.abs(np.einsum("...ii->...i", matrix))))
    scale = scale[..., None] * scale[..., None, :]
    inverse: Array = np.linalg.pinv(finite_or_zero(matrix / scale), hermitian=True) / scale
    return inverse


class RowAmongOthers(ReducedObjective):
    """A `Cost` over the coordinates of a whole row. Lane `i` of a block is row `numbers[i]`."""

    def __init__(self, reduced: ReducedObjective, numbers: Array) -> None:
        inner = reduced.inner
        super().__init__(inner, reduced.origin, follows=False)
        self.omits, self.terms = inner.objective.omits, inner.objective.terms
        self._numbers = numbers
        self._is_shared = inner.problem.is_shared[inner.whole.chart.nearest_entry]
        self._expansions: tuple[Array, Array] | None = None

    def _bordered(self, at: Quadratic) -> Array:
        """A quadratic of the reduced objective as `H`, bordered by the gradient and the cost."""
        matrix, gradient = at.matrix[..., 0], at.gradient
        if isinstance(self.origin.schur.algebra, Orthogonal):
            matrix = matrix[:, :-1].T @ matrix[:, :-1]
        return np.block([[matrix, gradient], [gradient.T, at.cost[None]]])

    def _expanded(self, data: Rows) -> tuple[Array, Array]:
        """For each lane, the others' quadratic at the minimum, and whether that will do."""
        origin, is_shared, count = self.origin, self._is_shared, len(self._numbers)
        x = np.empty((len(is_shared), count))
        x[is_shared], x[~is_shared] = origin.point.x[:, None], origin.fits.x[:, self._numbers]
        every, own = np.append(is_shared, True), np.append(~is_shared, False)
        row = self.inner.objective.normal(data, np.arange(count), x)
        row = lanes_first(
            np.where(np.tri(len(every), dtype=bool)[..., None], row, row.swapaxes(0, 1))
        )
        free = ~origin.fits.resting[:, self._numbers].T
        coupling = row[:, own][..., every] * free[..., None]
        coupling[..., -1] = 0  # the own coordinates are at their best
        inverse = _pseudo_inverse(row[:, own][..., own] * (free[:, None] & free[..., None]))
        reduced = row[:, every][..., every] - coupling.mT @ inverse @ coupling
        at = origin.schur.quadratic(origin.complement, origin.point.x, data.held[is_shared])
        total = self._bordered(at)
        share = np.einsum("ij,lij->l", _pseudo_inverse(total[:-1, :-1]), reduced[:, :-1, :-1])
        return total - reduced, ~(np.abs(share) >= SLIGHT)

    def _without(self, number: int, x: Array, held: Array) -> Array:
        """The bordered reduced objective of all the rows but one."""
        origin = self.origin
        near = origin.fits._replace(status=put(origin.fits.status, number, Status.NON_FINITE))
        found = self.inner.evaluated(self.inner.table.at(x), near, origin.schur)
        bordered = self._bordered(found.schur.quadratic(found.complement, x, held))
        return bordered if found.totals.rows >= origin.totals.rows - 1 else bordered * np.nan

    def accurate(self, data: Rows, rows: Array, x: Array) -> Quadratic:
        if self._expansions is None:
            self._expansions = self._expanded(data)
        others, is_slight = (array[rows] for array in self._expansions)
        shared, held = x[self._is_shared].T, data.held[self._is_shared]
        step = shared - self.origin.point.x
        change = np.einsum("lij,lj->li", others[:, :-1, :-1], step)
        others[:, -1, -1] += np.sum((2 * others[:, -1, :-1] + change) * step, axis=1)
        others[:, -1, :-1] += change
        for lane in np.flatnonzero(~is_slight):
            others[lane] = self._without(self._numbers[rows[lane]], shared[lane], held)
        bordered = self.inner.objective.normal(data, rows, x).copy()
        every = np.append(self._is_shared, True)
        bordered[np.ix_(every, every)] += others.transpose(1, 2, 0)
        return Spectral.quadratic(bordered)

    def cost(self, data: Rows, rows: Array, x: Array) -> Array:
        return self.accurate(data, rows, x).cost

    def algebra(self, eps: float) -> Spectral:
        return Spectral(eps)

    def hides_flat_axes(self, data: Rows, rows: Array, x: Array) -> Array:
        return np.zeros(len(rows), bool)

    def with_penalty(self, at: Quadratic, stretch: Quadratic) -> Quadratic:
        return Likelihood().with_penalty(at, stretch)
