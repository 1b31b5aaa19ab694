"""Least squares for a sum of parts, each proportional to its linear field.

It is in NumPy, so that trying another set of parts compiles nothing. Arrays have a row for each fit
or one for all, and the points last.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from leafwise import solvers
from leafwise.curves._features import Floats, span
from leafwise.curves._parts import CurvePart
from leafwise.curves._shapes import Fields, linear_shape

_REDUNDANT = 1e-9
"""A candidate with less than this share of its squared length outside the others is rounding."""

_POLISHING_STEPS = 12
"""Enough to tell which of two arrangements is the better. The fit itself takes the rest."""

_NUDGE = 1e-7
"""The step of a finite difference, as a share of the value, or of the range for a position."""

_MOST_SHRINKING = 10.0
"""Polishing divides a positive field by no more than this, so that it never reaches zero."""

Positions = NDArray[np.intp]

Placed = dict[CurvePart, Fields]
"""The fields, other than the linear one, of the parts placed so far. Each is a column."""


class LinearFit(NamedTuple):
    """Placed parts with their linear fields at their best.

    Attributes:
        columns: Weighted, of shape (rows, columns, points), in the order of `placed`.
        gram: Their products with each other.
    """

    placed: Placed
    columns: Floats
    gram: Floats
    coefficients: Floats
    residuals: Floats
    cost: Floats

    def places(self) -> dict[CurvePart, slice]:
        """Which columns are each part's."""
        ends = np.cumsum([0, *map(_width, self.placed)]).tolist()
        return dict(zip(self.placed, map(slice, ends, ends[1:]), strict=True))

    def explain(self, others: Floats) -> tuple[Floats, Floats]:
        """The products of the columns with some others, and the coefficients that best fit each."""
        crossed = _products(self.columns, others)
        return crossed, solvers.regress(solvers.lanes_last(self.gram, 2), crossed)

    def take(self, rows: Positions) -> "LinearFit":
        if len(rows) == len(self.cost):
            return self
        placed = {p: {k: v[rows] for k, v in own.items()} for p, own in self.placed.items()}
        return LinearFit(placed, *(array[rows] for array in self[1:]))

    def improved(self, other: "LinearFit", rows: Positions | None = None) -> "LinearFit":
        """With the rows of `other`, which stand for these `rows`, that have a lower cost."""
        rows = np.arange(len(self.cost)) if rows is None else rows
        better = np.flatnonzero(other.cost < self.cost[rows])
        if len(better) in (0, len(self.cost)):
            return other if len(better) else self

        def put(old: Floats, new: Floats) -> Floats:
            values = old.copy()
            values[rows[better]] = new[better]
            return values

        placed = {
            part: {name: put(old, other.placed[part][name]) for name, old in fields.items()}
            for part, fields in self.placed.items()
        }
        return LinearFit(placed, *map(put, self[1:], other[1:]))


def own(array: Any, rows: Positions) -> Any:
    """Some rows of an array, unless it has one for all."""
    return array if len(array) == 1 else array[rows]


def _width(part: CurvePart) -> int:
    return linear_shape(part.shape)[0] if part.linear and linear_shape(part.shape) else 1


def _products(a: Floats, b: Floats) -> Floats:
    """The products of two sets of columns, with the lanes last as solvers hold them."""
    return np.asarray(np.vecdot(a.swapaxes(0, 1)[:, None], b.swapaxes(0, 1)), order="C")


class Separable:
    """Some rows of the data, which are at `positions` in the batch."""

    def __init__(
        self,
        parts: Sequence[CurvePart],
        x: Floats,
        y: Floats,
        weights: Floats,
        positions: Positions,
    ) -> None:
        self.parts, self.x, self.weights, self.roots = parts, x, weights, np.sqrt(weights)
        self.data, self.y, self.positions = y, y * self.roots, positions

    def rows(self, rows: Positions) -> Self:
        if len(rows) == len(self.y):
            return self
        x, weights = own(self.x, rows), own(self.weights, rows)
        return type(self)(self.parts, x, self.data[rows], weights, self.positions[rows])

    def sign(self, part: CurvePart) -> Any:
        return own(part.sign, self.positions) if np.ndim(part.sign) else part.sign

    def evaluate(self, part: CurvePart, fields: Fields) -> Floats:
        """Weighted values, of shape (rows, candidates or columns, points)."""
        if part.values is None:
            values = {name: v[..., None] for name, v in fields.items()}
            if part.linear:
                is_vector = bool(linear_shape(part.shape))
                values[part.linear] = np.eye(_width(part))[:, None] if is_vector else 1.0
            found = part.at(values, self.x, self.positions)
        else:
            found = own(part.values, self.positions)[:, None]
        found = found * self.roots[:, None]
        return found if self.roots.all() else np.where(self.roots[:, None] > 0, found, 0)

    def solve(self, placed: Placed, like: LinearFit | None = None) -> LinearFit:
        """The best linear fields. Parts with the very fields of `like` keep their columns."""
        places = like.places() if like else {}
        blocks = {
            part: like.columns[:, places[part]]
            if like and like.placed.get(part) is fields
            else self.evaluate(part, fields)
            for part, fields in placed.items()
        }
        return self.projected(placed, blocks)

    def projected(self, placed: Placed, columns: dict[CurvePart, Floats]) -> LinearFit:
        count, points = self.y.shape
        placed = {
            part: {name: np.broadcast_to(v, (count, 1)) for name, v in placed[part].items()}
            for part in self.parts
            if part in placed
        }
        blocks = [*map(columns.__getitem__, placed), self.y[:, None]]
        both = np.concatenate([np.broadcast_to(b, (count, b.shape[1], points)) for b in blocks], 1)
        bordered = _products(both, both)
        # A part that has no value somewhere is left out, so that the others are still guessed.
        if not (is_finite := np.isfinite(solvers.diagonal(bordered))).all():
            both[~is_finite.T] = 0
            bordered = _products(both, both)
        coefficients = -solvers.project(bordered, np.zeros(bordered[1:, 0].shape), True).x.T
        # The cost is summed afresh, since the Gram matrix loses it beside a large offset.
        left = self.y - (coefficients[:, None] @ both[:, :-1])[:, 0]
        gram = solvers.lanes_first(bordered[:-1, :-1])
        return LinearFit(placed, both[:, :-1], gram, coefficients, left, np.vecdot(left, left))

    def with_best(self, found: LinearFit, part: CurvePart, candidates: Fields) -> LinearFit:
        """With one more part, at the candidate that lowers the cost most."""
        values = self.evaluate(part, candidates)
        known = {p: found.columns[:, at] for p, at in found.places().items()}
        if values.shape[1] == 1:
            return self.projected(found.placed | {part: candidates}, known | {part: values})
        whole, overlap = np.vecdot(values, values), np.vecdot(values, found.residuals[:, None])
        crossed, shares = found.explain(values)
        length = whole - solvers.total(crossed * shares).T
        if part.linear is None:
            gain = 2 * overlap - length
        else:
            sign = self.sign(part)
            gain = overlap * (overlap if sign is None else abs(overlap) * sign)
            gain = np.where(length > _REDUNDANT * whole, gain / length, -np.inf)
        best = np.where(np.isnan(gain), -np.inf, gain).argmax(axis=1)

        def picked(array: Floats) -> Floats:
            return array[np.arange(len(array)), best, None]

        fields = {name: picked(values) for name, values in candidates.items()}
        return self.projected(found.placed | {part: fields}, known | {part: picked(values)})

    def polish(
        self, found: LinearFit, tolerance: float, parts: Sequence[CurvePart] = ()
    ) -> LinearFit:
        """With the solver's steps in the other fields of `parts`, or by default of them all."""
        placed = found.placed
        free = [(p, k) for p in parts or placed if p.linear for k in placed[p] if k not in p.held]
        if not free:
            return found
        # The coordinates are displacements, so that no step depends on where x has its zero.
        start = np.array([placed[part][name][:, 0] for part, name in free])
        lower, upper = np.stack([p.limits_at(k, self.positions)[..., 0] for p, k in free], axis=1)
        lower, upper = np.fmin(lower, start), np.fmax(upper, start)
        lower = np.where(lower == 0, start / _MOST_SHRINKING, lower)
        no, zero, floats = np.zeros(start.shape, bool), np.zeros(start.shape), np.finfo(float)
        box = lower - start, upper - start
        geometry = solvers.Geometry(*box, no, zero + floats.eps, no, zero, zero, ~no, ~no)
        criteria = solvers.StoppingCriteria(
            tolerance, _POLISHING_STEPS, floats.eps, floats.tiny, np.inf
        )
        solver = solvers.Solver(solvers.NormalEquations(), solvers.SumOfSquares())
        state = solvers.begin(zero, self.y.shape[1])
        best, some, rows = found, self, np.arange(len(self.y))
        while True:
            at = solvers.NormalEquations.quadratic(some.reduced(found, free))
            state = solver.advance(state, at, geometry, criteria)
            going = np.flatnonzero(state.status == solvers.RUNNING)
            if not going.size:
                return best
            if going.size < rows.size:
                state, geometry = solvers.take((state, geometry), going)
                some, rows, found = some.rows(going), rows[going], found.take(going)
            trial = dict(found.placed)
            for (part, name), values in zip(free, start[:, rows] + state.trial.x, strict=True):
                trial[part] = trial[part] | {name: values[:, None]}
            found = some.solve(trial, found)
            best = best.improved(found, rows)

    def reduced(self, found: LinearFit, free: Sequence[tuple[CurvePart, str]]) -> Floats:
        """The bordered Gram matrix of the free fields, with Kaufman's (1975) Jacobian."""
        both = np.stack([*self.slopes(found, free), found.residuals], axis=1)
        crossed, shares = found.explain(both)
        return np.asarray(
            _products(both, both) - solvers.product(solvers.transposed(crossed), shares)
        )

    def slopes(self, found: LinearFit, free: Sequence[tuple[CurvePart, str]]) -> Iterator[Floats]:
        """Those of the residuals, with the linear fields held."""
        places = found.places()
        for part, name in free:
            fields, at = found.placed[part], places[part].start
            value = fields[name]
            size = span(self.x) if name == "center" else np.where(value, abs(value), 1)
            nudged = value + np.maximum(_NUDGE * size, np.spacing(abs(value)))
            change = self.evaluate(part, fields | {name: nudged})[:, 0] - found.columns[:, at]
            yield change * (found.coefficients[:, at, None] / (value - nudged))
