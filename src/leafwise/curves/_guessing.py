"""Starting values for a sum of shapes, for all the rows of a batch at once.

Shapes are placed one at a time, each at the candidate that best fits what the others leave. Linear
fields are always solved for, and a few steps of variable projection polish the rest, so that a
strong feature leaves no remnant to be mistaken for a weak one.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from leafwise.curves._features import Floats, frequency
from leafwise.curves._shapes import Fields, Peak, Sine, linear_shape, with_fields
from leafwise.errors import LeafwiseValueError
from leafwise.tree import join, quoted

_POINTS_AT_ONCE = 2**15
"""Rows are taken in blocks of about this many points, whose candidates stay in the cache."""

_DEPENDENT = 1e-12
"""A column with less than this share of its length outside the others is rounding."""

_REDUNDANT = 1e-9
"""The same for the squared length of a candidate, which is found by subtraction."""

_POLISHING_STEPS, _SETTLED = 12, 1.0
"""Polishing ends sooner once a step could gain less than this much chi-square."""

_STRAGGLERS = 0.6
"""Once under this share of the rows are moving, setting them apart saves more than it costs."""

_FIRST_DAMPING, _DAMPING_RATIO = 1e-2, 8.0
"""Levenberg and Marquardt's, on columns of unit length."""

_NUDGE = 1e-7
"""The step of a finite difference, as a share of the value, or of the range for a position."""

_LARGEST_RATIO = 3.0
"""A positive field changes by at most this factor in a step, so that it never reaches zero."""

_DETUNING = 1.25
"""A given frequency may be out by this factor, which stops short of its nearest harmonics."""

_SIDELOBE = 1 / 3
"""A sine under this share of another's amplitude may be only its sidelobe, which reaches 0.22."""

_CLEAR_GAIN = 25.0
"""In chi-square. Noise does not gain this much, five errors, anywhere in a band of frequencies."""


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """One term of the sum.

    Attributes:
        given: The fields that the user gave, as columns with one row or a row for each fit.
        missing: Those left as None.
        held: Those given that the fit will not move.
        limits: The lower and upper limit of each constrained field.
        values: For a term with no guess of its own, what it is at the points.
    """

    path: str
    shape: Any
    given: Fields
    missing: tuple[str, ...]
    held: frozenset[str]
    limits: Mapping[str, tuple[float, float]]
    values: Floats | None = None

    @property
    def linear(self) -> str | None:
        return None if self.values is not None else getattr(self.shape, "linear", None)

    @property
    def searched(self) -> list[str]:
        return [name for name in (*self.given, *self.missing) if name != self.linear]

    @property
    def guessed(self) -> set[str]:
        return {*self.given, *self.missing} - self.held

    @property
    def is_hinted(self) -> bool:
        return any(name != self.linear for name in self.given)

    def detuned(self) -> "Part":
        """A sine whose given frequency may move, as one to be found near it. Else itself."""
        if not isinstance(self.shape, Sine) or "frequency" not in self.given.keys() - self.held:
            return self
        given = dict(self.given)
        hint, limits = given.pop("frequency"), self.limits.get("frequency", (0, np.inf))
        lower, upper = np.clip([hint.min() / _DETUNING, hint.max() * _DETUNING], *limits)
        return dataclasses.replace(
            self,
            shape=with_fields(self.shape, {"frequency": None}),
            given=given,
            missing=("frequency", *self.missing),
            limits={**self.limits, "frequency": (lower, upper)},
        )

    def origin(self, x: Floats) -> Floats | None:
        """Where x is measured from while it is guessed, if not from 0."""
        is_moved = self.values is None and hasattr(self.shape, "_origin")
        return self.shape._origin(x) if is_moved else None

    def own_x(self, x: Floats) -> Floats:
        origin = self.origin(x)
        return x if origin is None else x - origin

    @property
    def sign(self) -> Any:
        """That which its linear field should have, or None."""
        if self.linear is None or linear_shape(self.shape):
            return None
        if self.linear in self.given and np.all(self.given[self.linear]):
            return np.sign(self.given[self.linear])
        lower, upper = self.limits.get(self.linear, (-1, 1))
        return 1.0 if lower >= 0 else -1.0 if upper <= 0 else None


Placed = dict[Part, Fields]
"""The fields, other than the linear one, of the parts placed so far. Each is a column."""

Scored = tuple[Placed, Floats]
"""Those, and each row's cost."""


class _Solution(NamedTuple):
    """The best linear fields for some placed parts. `basis` spans their weighted columns."""

    columns: dict[Part, list[Floats]]
    basis: list[Floats]
    coefficients: dict[Part, list[Floats]]
    residuals: Floats
    cost: Floats

    def updated(self, is_better: Any, new: "_Solution") -> "_Solution":
        """With the rows of `new` where they are better."""
        if is_better.all() or not is_better.any():
            return new if is_better.any() else self

        def pick(news: Any, olds: Any) -> list[Floats]:
            return [np.where(is_better, a, b) for a, b in zip(news, olds, strict=True)]

        return _Solution(
            {part: pick(new.columns[part], old) for part, old in self.columns.items()},
            pick(new.basis, self.basis),
            {part: pick(new.coefficients[part], old) for part, old in self.coefficients.items()},
            *pick((new.residuals, new.cost), (self.residuals, self.cost)),
        )


def guess(parts: Sequence[Part], x: Floats, y: Floats, weights: Floats) -> list[Fields]:
    """Each part's fields, with a row for each row of `y`. Missing points have no weight."""
    step, blocks = max(1, _POINTS_AT_ONCE // y.shape[1]), []
    for start in range(0, len(y), step):
        rows = np.arange(start, min(start + step, len(y)))
        with np.errstate(all="ignore"):
            blocks.append(_Search(_own(x, rows), y[rows], _own(weights, rows), rows).run(parts))
    return [
        {name: np.concatenate([block[i][name] for block in blocks]) for name in blocks[0][i]}
        for i in range(len(parts))
    ]


def _dot(a: Floats, b: Floats) -> Floats:
    return np.asarray(np.vecdot(a, b)[..., None])


def _outside(column: Floats, basis: Sequence[Floats]) -> Floats:
    for unit in basis:
        column = column - _dot(unit, column) * unit
    return column


def _chosen(is_better: Any, new: Placed, old: Placed) -> Placed:
    return {p: {k: np.where(is_better, new[p][k], v) for k, v in old[p].items()} for p in old}


def _own(array: Any, rows: Any) -> Any:
    """Some rows of an array, unless it has one for all."""
    return array if array is None or len(array) == 1 else array[rows]


def _rows(placed: Placed, rows: Any) -> Placed:
    return {p: {k: _own(v, rows) for k, v in fields.items()} for p, fields in placed.items()}


def _merged(every: Scored, some: Scored, rows: Any) -> Scored:
    """With these rows replaced."""

    def put(old: Floats, new: Floats) -> Floats:
        values = np.array(np.broadcast_to(old, every[1].shape))
        values[rows] = new
        return values

    placed = {p: {k: put(v, some[0][p][k]) for k, v in old.items()} for p, old in every[0].items()}
    return placed, put(every[1], some[1])


class _Search:
    """The search over some rows, which are at `positions` in the batch."""

    def __init__(self, x: Floats, y: Floats, weights: Floats, positions: Any) -> None:
        self.x, self.weights, self.roots = x, weights, np.sqrt(weights)
        self.data, self.y, self.positions = y, y * self.roots, positions
        self.is_used: Any = True if weights.all() else weights > 0

    def rows(self, rows: Any) -> "_Search":
        x, weights = _own(self.x, rows), _own(self.weights, rows)
        return _Search(x, self.data[rows], weights, self.positions[rows])

    def run(self, parts: Sequence[Part]) -> list[Fields]:
        fields, cost = self.search(parts)
        detuned = [part.detuned() for part in parts]
        if detuned == list(parts):
            return fields
        # A fit finds a frequency only from within one cycle over the range of x. A hint further
        # out ends on a sidelobe, and then gives way to the peak near it.
        others, least = self.search(detuned)
        is_lost, is_near = np.zeros(len(self.y), bool), np.ones(len(self.y), bool)
        for part, loose, old, new in zip(parts, detuned, fields, others, strict=True):
            if loose is not part:
                ratio = new["frequency"] / _own(part.given["frequency"], self.positions)[:, 0]
                is_near &= (ratio <= _DETUNING) & (ratio >= 1 / _DETUNING)
                is_lost |= abs(old.get("amplitude", 0)) < _SIDELOBE * abs(new.get("amplitude", 1))
        moves = is_lost & is_near & (cost > least * (1 + _CLEAR_GAIN / self.y.shape[1]))[:, 0]
        return [
            {name: np.where(moves, new[name].T, values.T).T for name, values in old.items()}
            for old, new in zip(fields, others, strict=True)
        ]

    def search(self, parts: Sequence[Part]) -> tuple[list[Fields], Floats]:
        # Broad shapes go before peaks, which would otherwise be spent on the background.
        waiting = sorted((p for p in parts if p.searched), key=lambda p: isinstance(p.shape, Peak))
        placed: Placed = {part: {} for part in parts if not part.searched}
        if len(waiting) == 1 and isinstance(waiting[0].shape, Peak):
            placed = self.place(placed, waiting[0])
        elif waiting:
            placed = self.arrange(placed, waiting)
        found = self.solve(placed)
        fields = {part: self.finished(part, placed[part], found) for part in parts}
        _sort_like_parts(fields)
        return list(fields.values()), found.cost

    def arrange(self, placed: Placed, waiting: list[Part]) -> Placed:
        hinted = [part for part in waiting if part.is_hinted]
        loose = [part for part in waiting if not part.is_hinted]
        is_mixed = len({type(part.shape) for part in loose}) > 1
        orders = [loose, loose[::-1]] if is_mixed else [loose]
        followed = self.follow(placed, hinted)
        trials = [self.grow(followed[0], order) for order in orders]
        broad = [part for part in loose if not isinstance(part.shape, Peak)]
        if hinted and broad:  # a hinted peak that goes first may be spent on the background
            followed = self.follow(self.grow(placed, broad)[0], hinted)
            trials.append(self.grow(followed[0], [part for part in loose if part not in broad]))
        best = self.best(trials)
        if len(waiting) > 2 or is_mixed:
            rows = np.flatnonzero(self.is_doubtful(best[0]))
            if rows.size:
                again = self.rows(rows).revise((_rows(best[0], rows), best[1][rows]), waiting)
                best = _merged(best, again, rows)
        return best[0]

    def follow(self, placed: Placed, hinted: Sequence[Part]) -> Scored:
        """With the parts that have hints: at the features near those, or right on them."""
        for part in hinted:
            placed = self.place(placed, part)
        peaks = [p for p in hinted if isinstance(p.shape, Peak) and "center" in p.given]
        trials = [placed, placed | self.side_by_side(placed, peaks)] if peaks[1:] else [placed]
        return self.best(map(self.polish, trials))

    def side_by_side(self, placed: Placed, peaks: Sequence[Part]) -> Placed:
        """Peaks at their given centres, no wider than the gaps. A blend shows only one bump."""
        given = {
            p: {k: _own(p.given[k], self.positions) for k in placed[p] if k in p.given}
            for p in peaks
        }
        widest = functools.reduce(
            np.fmax, (with_fields(p.shape, placed[p])._rough_fwhm() for p in peaks)
        )
        found = {}
        for part, own in given.items():
            gaps = (abs(own["center"] - given[p]["center"]) for p in peaks)
            fwhm = functools.reduce(np.fmin, (np.where(gap, gap, np.inf) for gap in gaps), widest)
            widths = {k: v + np.zeros_like(fwhm) for k, v in part.shape._widths(fwhm).items()}
            found[part] = self.limited(part, widths | own)
        return found

    def is_doubtful(self, placed: Placed) -> Any:
        """Which rows have residuals whose neighbours are alike, as a missed feature makes them."""
        residuals = self.solve(placed).residuals
        return ~(_dot(residuals[:, 1:], residuals[:, :-1]) <= 0)

    def revise(self, best: Scored, parts: Sequence[Part]) -> Scored:
        """With each part in turn taken out and added again, where that helps."""
        for part in parts:
            others = {p: fields for p, fields in best[0].items() if p is not part}
            best = self.best([best, self.add(others, part)])
        return best

    def grow(self, placed: Placed, parts: Sequence[Part]) -> Scored:
        found = placed, self.solve(placed).cost
        for part in parts:
            found = self.add(found[0], part)
        return found

    def add(self, placed: Placed, part: Part) -> Scored:
        """With one more part: where most is left over, or as half of one like it."""
        trials = [self.place(placed, part)]
        if hasattr(part.shape, "_halves") and not part.is_hinted:
            for other in (
                p for p in placed if type(p.shape) is type(part.shape) and not p.is_hinted
            ):
                halves = zip(
                    (other, part), with_fields(other.shape, placed[other])._halves(), strict=True
                )
                trials.append(placed | {p: self.limited(p, fields) for p, fields in halves})
        return self.best(map(self.polish, trials))

    def best(self, trials: Any) -> Scored:
        (placed, cost), *others = trials
        for other, other_cost in others:
            placed, cost = _chosen(other_cost < cost, other, placed), np.fmin(cost, other_cost)
        return placed, cost

    def sign(self, part: Part) -> Any:
        return _own(part.sign, self.positions) if np.ndim(part.sign) else part.sign

    def limited(self, part: Part, fields: Fields) -> Fields:
        return {
            k: np.clip(v, *part.limits[k]) if k in part.limits else v for k, v in fields.items()
        }

    def evaluate(self, part: Part, fields: Fields, linear: Any = 1.0) -> Floats:
        """Weighted values, of shape (rows, candidates, points)."""
        if part.values is None:
            values = {name: np.asarray(v)[..., None] for name, v in fields.items()}
            shape = with_fields(part.shape, values | ({part.linear: linear} if part.linear else {}))
            found = np.asarray(shape(part.own_x(self.x)[:, None]))
        else:
            found = _own(part.values, self.positions)[:, None]
        found = found * self.roots[:, None]
        return found if self.is_used is True else np.where(self.is_used[:, None], found, 0)

    def columns(self, part: Part, fields: Fields) -> list[Floats]:
        size = linear_shape(part.shape) if part.linear else ()
        return [
            self.evaluate(part, fields, one)[:, 0] for one in (np.eye(size[0]) if size else [1.0])
        ]

    def solve(self, placed: Placed) -> _Solution:
        """Least squares by modified Gram-Schmidt, which is vectorised over the rows."""
        columns = {part: self.columns(part, fields) for part, fields in placed.items()}
        flat = [column for own in columns.values() for column in own]
        basis: list[Floats] = []
        lengths, shares, residuals = [], [], self.y
        for column in flat:
            rest = _outside(column, basis)
            length = np.sqrt(_dot(rest, rest))
            counts = length > _DEPENDENT * np.sqrt(_dot(column, column))
            lengths.append(np.where(counts, length, np.inf))
            basis.append(rest / length if counts.all() else np.where(counts, rest / length, 0))
            shares.append(_dot(basis[-1], residuals))
            residuals = residuals - shares[-1] * basis[-1]
        for i in reversed(range(len(flat))):
            later = sum(_dot(basis[i], flat[j]) * shares[j] for j in range(i + 1, len(flat)))
            shares[i] = np.nan_to_num((shares[i] - later) / lengths[i])
        each = iter(shares)
        coefficients = {part: [next(each) for _ in own] for part, own in columns.items()}
        return _Solution(columns, basis, coefficients, residuals, _dot(residuals, residuals))

    def candidates(self, part: Part, residuals: Floats) -> Fields:
        """Each searched field, with shape (rows or 1, candidates)."""
        given = {name: _own(values, self.positions) for name, values in part.given.items()}
        hints = given | ({part.linear: self.sign(part)} if part.linear else {})
        x, weights = part.own_x(self.x), self.weights
        if "center" in part.limits:
            weights = weights * (x >= part.limits["center"][0]) * (x <= part.limits["center"][1])
        left = residuals / np.where(self.roots > 0, self.roots, np.inf)
        if isinstance(part.shape, Sine) and "frequency" in part.limits.keys() - given.keys():
            hints["frequency"] = frequency(x, left, weights, part.limits["frequency"])
        offered = with_fields(part.shape, hints).guess(x, left, weights)
        offered = given | dict(offered) | {name: given[name] for name in part.held}
        for name in (name for name in part.searched if name not in offered):
            raise LeafwiseValueError(
                f"{quoted(join(part.path, '.' + name))} is None, and "
                f"{type(part.shape).__name__}.guess gives nothing for it.\n"
                "Give it a starting value, or return candidates for it."
            )
        arrays = np.broadcast_arrays(*(np.array(offered[k], float, ndmin=2) for k in part.searched))
        return self.limited(part, dict(zip(part.searched, arrays, strict=True)))

    def place(self, placed: Placed, part: Part) -> Placed:
        """With this part at the candidate that lowers the cost most."""
        found = self.solve(placed)
        candidates = self.candidates(part, found.residuals)
        values = self.evaluate(part, candidates)
        whole = np.vecdot(values, values)
        length = whole - sum(np.vecdot(values, unit[:, None]) ** 2 for unit in found.basis)
        overlap = np.vecdot(values, found.residuals[:, None])
        if part.linear is None:
            gain = 2 * overlap - length
        else:
            sign = self.sign(part)
            gain = overlap * (overlap if sign is None else abs(overlap) * sign)
            gain = np.where(length > _REDUNDANT * whole, gain / length, -np.inf)
        best = np.where(np.isnan(gain), -np.inf, gain).argmax(axis=1)[:, None]
        picked = {k: np.take_along_axis(v, best, 1) for k, v in candidates.items()}
        return placed | {part: picked}

    def polish(
        self, placed: Placed, damping: Any = _FIRST_DAMPING, most: int = _POLISHING_STEPS
    ) -> Scored:
        """Levenberg-Marquardt steps, with Kaufman's Jacobian."""
        free = [(p, k) for p in placed if p.linear for k in placed[p] if k not in p.held]
        found = self.solve(placed)
        damping = np.broadcast_to(damping, found.cost.shape)
        is_moving = np.ones(damping.shape, bool)
        for left in reversed(range(most if free else 0)):
            trial, gain = self.stepped(placed, free, found, damping)
            is_moving &= gain * self.y.shape[1] > _SETTLED * found.cost
            rows = np.flatnonzero(is_moving)
            if not rows.size:
                break
            if rows.size < _STRAGGLERS * is_moving.size:
                some = self.rows(rows).polish(_rows(placed, rows), damping[rows], left + 1)
                return _merged((placed, found.cost), some, rows)
            tried = self.solve(trial)
            is_better = is_moving & (tried.cost < found.cost)
            placed, found = _chosen(is_better, trial, placed), found.updated(is_better, tried)
            damping = np.where(is_better, damping / _DAMPING_RATIO, damping * _DAMPING_RATIO)
        return placed, found.cost

    def stepped(
        self, placed: Placed, free: list[tuple[Part, str]], found: _Solution, damping: Floats
    ) -> tuple[Placed, Floats]:
        """One step on, and what it should take off the cost."""
        slopes = np.stack([self.slope(p, placed[p], k, found) for p, k in free], axis=1)
        basis = np.stack(np.broadcast_arrays(*found.basis), axis=1)
        slopes -= (slopes @ basis.mT) @ basis
        normal, gradient = slopes @ slopes.mT, (slopes @ found.residuals[..., None])[..., 0]
        lengths = np.sqrt(np.einsum("...ii->...i", normal))
        scales = np.where(lengths > 0, 1 / lengths, 0)
        normal = np.nan_to_num(normal * scales[:, None] * scales[..., None], posinf=0, neginf=0)
        gradient = np.nan_to_num(gradient * scales, posinf=0, neginf=0)
        normal += damping[..., None] * np.eye(len(free))
        steps = np.linalg.solve(normal, gradient[..., None])[..., 0]
        trial = {part: dict(fields) for part, fields in placed.items()}
        for (part, name), step in zip(free, (steps * scales).T, strict=True):
            old = placed[part][name]
            new = old + step[:, None]
            if part.limits.get(name, (None,))[0] == 0:
                new = np.clip(new, old / _LARGEST_RATIO, old * _LARGEST_RATIO)
            trial[part] |= self.limited(part, {name: new})
        return trial, _dot(np.asarray(steps, float), gradient)

    def slope(self, part: Part, fields: Fields, name: str, found: _Solution) -> Floats:
        value = fields[name]
        size = (
            self.x[:, -1:] - self.x[:, :1] if name == "center" else np.where(value, abs(value), 1)
        )
        nudged = value + np.maximum(_NUDGE * size, np.spacing(abs(value)))
        moved = self.columns(part, fields | {name: nudged})
        each = zip(moved, found.columns[part], found.coefficients[part], strict=True)
        first, *rest = ((new - old) * (share / (nudged - value)) for new, old, share in each)
        return np.asarray(sum(rest, first))

    def finished(self, part: Part, fields: Fields, found: _Solution) -> Fields:
        if part.linear:
            fields = fields | {part.linear: np.hstack(found.coefficients[part])}
        if (origin := part.origin(self.x)) is not None:
            fields = fields | with_fields(part.shape, fields)._moved(origin)
        rows = {k: np.broadcast_to(v[:, 0], len(self.y)) for k, v in fields.items()}
        if part.linear:
            rows[part.linear] = fields[part.linear].reshape(-1, *linear_shape(part.shape))
        return {name: values for name, values in rows.items() if name not in part.held}


def like_parts(parts: Sequence[Part]) -> Iterator[list[Part]]:
    """The groups of parts that have the same shape, limits and hints."""
    groups: dict[Any, list[Part]] = {}
    for part in (part for part in parts if part.searched and part.missing):
        hints = tuple((name, values.tobytes()) for name, values in part.given.items())
        key = type(part.shape), tuple(part.limits.items()), hints, part.held
        groups.setdefault(key, []).append(part)
    return (group for group in groups.values() if len(group) > 1)


def _sort_like_parts(fields: dict[Part, Fields]) -> None:
    """Put parts that nothing tells apart in the order of their first searched field."""
    for group in like_parts([part for part in fields if not part.given]):
        order = np.argsort([fields[part][group[0].searched[0]] for part in group], axis=0)
        for name in fields[group[0]]:
            values = np.take_along_axis(np.array([fields[part][name] for part in group]), order, 0)
            for part, row in zip(group, values, strict=True):
                fields[part][name] = row
