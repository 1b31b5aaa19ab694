"""Derivatives of a function that can only be called, by differences.

A short step drowns in the function's noise, and a long one in its curvature. Neither is known
beforehand, so steps are tried on a ladder until the differences bear each other out, as Moré and
Wild (2012) do with an estimate of the noise. A step that has worked is remembered.
"""

import collections
import contextlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]

FIRST_STEP = {1: 2.0**-20, 2: 2.0**-10}
"""By the order of the derivative, as a share of the entry's size. The first is longer than the
root of float64's precision, since a function that cannot be traced is often an integrator."""

RUNG = 16
"""The ratio of neighbouring steps. Steps are powers of two, which add to a float exactly."""

SHORTEST, LONGEST = 2.0**-46, 2.0**-4
"""The ends of the ladder: a few dozen units in the last place, and a few percent."""

GOOD_ENOUGH = 1e-4
"""A slope that is off by this share changes no error that is not itself flagged."""

BEST = 1e-12
"""No search for a step goes on once it has this precision. A linear term reaches it, and needs it
if its x is far from zero."""

USABLE = 0.03
"""Differences that disagree by more are of a kink, or of a change that is lost in the noise."""

NO_CHANGE = 1e30
"""The error of a step that changes nothing. Only one that leaves the function's domain is worse."""

MOVED = 64
"""A step is found afresh once its entry has grown or shrunk by this factor."""

SLACK = 4
"""A step may have this many times the error that was last reached, before a better is sought."""

FEW_OUTPUTS = 8
"""With fewer, noise can make three points fall on a line by chance, so five are compared."""

MEMO_BYTES, MEMO_VALUES = 2**25, (8, 2**14)
"""Values are kept, since a derivative and its neighbours need the same ones. One derivative needs
the first of these numbers, however large they are."""

UNCHANGED = 1e-9
"""A function that repeats its value to this share, or to its own noise, is the same function."""


class Limits(NamedTuple):
    """The least and the greatest value that each of some entries may take."""

    lower: Vector
    upper: Vector


class Precision(NamedTuple):
    """How well a function and its derivatives are known.

    Attributes:
        value: The noise, as the share by which the entries would have to move to cause it.
        derivative: The relative error of the worst derivative that is of any use.
        unresolved: The names of the entries whose derivatives are not.
    """

    value: float = 0.0
    derivative: float = 0.0
    unresolved: frozenset[str] = frozenset()

    def worst(self, other: "Precision") -> "Precision":
        """The poorer of two, in each respect."""
        numbers = max(self.value, other.value), max(self.derivative, other.derivative)
        return Precision(*numbers, self.unresolved | other.unresolved)


class _TriedStep(NamedTuple):
    """A step, the relative error of its derivative, and the size of what it cannot explain."""

    step: float
    error: float
    noise: float


class _LineFunction:
    """A function along one direction from a point, with a `share` of the room to its limits."""

    def __init__(
        self, owner: "Differences", point: Vector, direction: Vector, share: float
    ) -> None:
        self._owner, self.point, self.direction = owner, point, direction
        moved = np.flatnonzero(direction)
        x, rates = point[moved], direction[moved]
        sizes = np.where(x == 0, 1, np.abs(x)) / np.abs(rates)
        self.support, self.size = moved.tobytes(), float(sizes.min())
        self.leader = int(moved[sizes.argmin()])
        self.rate = abs(float(direction[self.leader]))
        self.longest = LONGEST * float((np.maximum(np.abs(x), 1) / np.abs(rates)).min())
        ends = np.array([limit[moved] - x for limit in owner.limits(point)]) / rates * share
        self.ahead, self.behind = max(ends.max(axis=0).min(), 0), max(-ends.min(axis=0).max(), 0)
        self.blocked = moved[ends.max(axis=0) < SHORTEST * sizes]

    @property
    def is_cornered(self) -> bool:
        """Whether limits stop it both ways."""
        return bool(max(self.ahead, self.behind) < SHORTEST * self.size)

    def rounded(self, step: float) -> float:
        """The nearest step that there is room for, and that moves the leader by a power of two."""
        step = min(step, max(self.ahead, self.behind) / 2)
        # The factor keeps rounding from taking an exact power of two down to the next.
        return math.ldexp(0.5, math.frexp(step * self.rate * (1 + 1e-9))[1]) / self.rate

    def _rise(self, offset: float) -> Vector:
        value = self._owner.value
        return value(self.point + offset * self.direction) - value(self.point)

    def _has_room(self, offset: float) -> bool:
        """Where the function stops being finite is a limit too."""
        if not -self.behind <= offset <= self.ahead:
            return False
        at_point = np.isfinite(self._owner.value(self.point))
        return bool(np.isfinite(self._rise(offset)[at_point]).all())

    def forward(self, step: float) -> Vector | None:
        """The slope from one further call, or None if nothing changed."""
        offset = step if self._has_room(step) else -step
        if not self._has_room(offset) or not _norm(rise := self._rise(offset)):
            return None
        return rise / offset

    def stencil(self, step: float) -> list[tuple[float, float]]:
        """The offsets and weights of a slope that is exact for a parabola."""
        if self._has_room(step) and self._has_room(-step):
            return [(step, 0.5 / step), (-step, -0.5 / step)]
        step = step if self.behind < 2 * step or self._has_room(2 * step) else -step
        return [(step, 2 / step), (2 * step, -0.5 / step), (0, -1.5 / step)]

    def parabola(self, step: float) -> tuple[Vector, Vector]:
        """The first and the second difference over a step."""
        (a, first), (b, second), *_ = self.stencil(step)
        near, far = self._rise(a), self._rise(b)
        return (first * near + second * far) * step, near + far if a == -b else far - 2 * near

    def tried(self, step: float, order: int, goal: float, *, is_forward: bool) -> _TriedStep:
        """Judge a step by how far the function bends over it, or else against a shorter one."""
        slope, bend = self.parabola(step)
        if not all(self._has_room(offset) for offset, _ in self.stencil(step)):
            return _TriedStep(step, np.inf, 0)
        if _norm(slope) + _norm(bend) == 0:
            return _TriedStep(step, NO_CHANGE, 0)
        # A second difference holds the noise of three values, with weights 1, -2 and 1.
        plain = _TriedStep(step, _share(bend, slope) / 2, _norm(bend) / math.sqrt(6))
        if is_forward or (order == 1 and len(slope) >= FEW_OUTPUTS and plain.error <= goal):
            return plain
        short_slope, short_bend = self.parabola(step / 4)
        off_slope, off_bend = _norm(slope - 4 * short_slope), _norm(bend - 16 * short_bend)
        if order == 1:
            error = (off_slope + off_bend / 16) / (_norm(slope) + _norm(bend))
        else:  # a straight line has no bend, and needs none
            error = off_bend / (_norm(bend) + LONGEST * _norm(slope) * step / self.size)
        return _TriedStep(step, error, off_bend / (16 * math.sqrt(6)))


class _Remembered(NamedTuple):
    """A step in the leading entry's own unit, that entry's size at the time, and the error."""

    step: float
    size: float
    error: float


class Differences:
    """A `HostFunction` for a function of one vector, which it never calls outside the limits.

    Args:
        limits: Those of the fit that a point belongs to.
        parameters: Which entries are not data. The function is not called if one is NaN.
        name: Of the entry at a position.

    Attributes:
        is_careful: Whether every slope is checked. Otherwise each takes one call, once a step has
            been found for it.
        measured: If not None, gathers how precise the derivatives are.
        goal: The relative error at which the search for a step ends.
    """

    def __init__(
        self,
        function: Callable[[Vector], Vector],
        size: int,
        limits: Callable[[Vector], Limits],
        parameters: NDArray[np.intp],
        name: Callable[[int], str],
    ) -> None:
        self.function, self.size, self.limits = function, size, limits
        self.parameters, self._name = parameters, name
        self.gaps = 0
        self.is_careful, self.goal = True, GOOD_ENOUGH
        self.measured: Precision | None = None
        self._steps: dict[tuple[bytes, int], _Remembered] = {}
        self._excused: tuple[type[Exception], ...] = ()
        self._witness: tuple[Vector, Vector, float] | None = None
        self.memo = collections.OrderedDict[bytes, Vector]()

    @contextlib.contextmanager
    def measuring(self, *, is_thorough: bool) -> Iterator[None]:
        """Gather the precision in this block. If thorough, seek the best steps now and after."""
        self.measured, self.goal = Precision(), BEST if is_thorough else GOOD_ENOUGH
        try:
            yield
        finally:
            if is_thorough and self.measured:
                self.goal = min(max(SLACK * self.measured.derivative, BEST), GOOD_ENOUGH)
            self.measured = None

    @contextlib.contextmanager
    def probing(self) -> Iterator[None]:
        """Take an overflow or a domain error for NaN, as NumPy would, within this block."""
        before, self._excused = self._excused, (ArithmeticError, ValueError)
        try:
            yield
        finally:
            self._excused = before

    def value(self, point: Vector) -> Vector:
        """The function itself."""
        point = np.clip(point, *self.limits(point))  # rounding may have taken it just outside
        if (key := point.tobytes()) not in self.memo:
            if not np.isfinite(point[self.parameters]).all():
                return np.full(self.size, np.nan)
            try:
                self.memo[key] = self.function(point)
            except self._excused:
                return np.full(self.size, np.nan)
            if len(self.memo) > self._room(len(key)):
                self.memo.popitem(last=False)
        self.memo.move_to_end(key)
        return self.memo[key]

    def _room(self, key_bytes: int) -> int:
        least, most = MEMO_VALUES
        return min(max(MEMO_BYTES // (key_bytes + 8 * self.size), least), most)

    @property
    def has_changed(self) -> bool:
        """Whether the function now gives another value where its precision was last measured."""
        if self._witness is None:
            return False
        point, value, noise = self._witness
        now, allowed = self.function(point), UNCHANGED * _norm(value) + RUNG * noise
        return not np.allclose(now, value, 0, allowed, equal_nan=True)

    def __call__(self, point: Vector, directions: Vector) -> Vector:
        point, (count, order, _) = point.astype(float), directions.shape
        value = self.value(point)
        if not order or not np.isfinite(value).any():
            return np.broadcast_to(value if not order else np.nan, (count, self.size))
        lines: dict[bytes, tuple[_LineFunction, _TriedStep]] = {}
        found = np.array([self._along(point, list(row), lines) for row in directions.astype(float)])
        if self.measured is not None:
            self.measured = self.measured.worst(self._precision(value, lines.values()))
            noise = max((trial.noise for _, trial in lines.values()), default=0)
            self._witness = np.clip(point, *self.limits(point)), value, noise
        return found

    def _along(
        self,
        point: Vector,
        directions: list[Vector],
        lines: dict[bytes, tuple[_LineFunction, _TriedStep]],
    ) -> Vector:
        """One derivative. `lines` holds the steps that have been chosen at this point."""
        order, chosen = len(directions), []
        if not all(direction.any() for direction in directions):
            return np.zeros(self.size)
        if not all(np.isfinite(x).all() and np.isfinite(point[x != 0]).all() for x in directions):
            return np.full(self.size, np.nan)
        for number, direction in enumerate(directions):
            if (key := direction.tobytes()) not in lines:
                line = _LineFunction(self, point, direction, 1 / order)
                if line.is_cornered:
                    each = (
                        [*directions[:number], part, *directions[number + 1 :]]
                        for part in _apart(direction, line.blocked)
                    )
                    return sum((self._along(point, x, lines) for x in each), np.zeros(self.size))
                if order == 1 and (slope := self._quickly(line)) is not None:
                    return slope
                lines[key] = line, self._searched(line, min(order, 2))
            chosen.append(lines[key])
        (line, trial), *others = chosen
        is_forward = not (others or self.is_careful)
        if is_forward and (slope := line.forward(trial.step)) is not None:
            return slope
        return self._by_stencils(point, chosen)

    def _by_stencils(
        self, point: Vector, chosen: Sequence[tuple[_LineFunction, _TriedStep]]
    ) -> Vector:
        total, centre = np.zeros(self.size), self.value(point)
        for nodes in itertools.product(*(line.stencil(trial.step) for line, trial in chosen)):
            offsets, weights = zip(*nodes, strict=True)
            move = sum(x * line.direction for x, (line, _) in zip(offsets, chosen, strict=True))
            total += math.prod(weights) * (self.value(point + move) - centre)
        return total

    def _remembered(self, line: _LineFunction, order: int) -> _Remembered | None:
        known = self._steps.get((line.support, order))
        return known if known and 1 / MOVED < line.size * line.rate / known.size < MOVED else None

    def _quickly(self, line: _LineFunction) -> Vector | None:
        """The slope from one call, if that is allowed and a step is known to work."""
        if self.is_careful or self.measured or not (known := self._remembered(line, 1)):
            return None
        return line.forward(line.rounded(known.step / line.rate))

    def _searched(self, line: _LineFunction, order: int) -> _TriedStep:
        """The first step on the ladder that meets the goal, or else the best."""
        known, is_forward = self._remembered(line, order), order == 1 and not self.is_careful
        goal = self.goal
        if known and self.measured is None:  # what has worked need not be bettered every time
            goal = max(goal, min(SLACK * known.error, USABLE))
        first = known.step / line.rate if known else FIRST_STEP[order] * line.size
        trials: list[_TriedStep] = []
        for step in _ladder(line, line.rounded(first), trials):
            trials.append(line.tried(step, order, goal, is_forward=is_forward))
            if trials[-1].error <= goal:
                break
        best = min(trials, key=lambda trial: trial.error)
        if best.error < NO_CHANGE:
            in_units = best.step * line.rate, line.size * line.rate
            self._steps[line.support, order] = _Remembered(*in_units, best.error)
        return best

    def _precision(
        self, value: Vector, lines: Iterable[tuple[_LineFunction, _TriedStep]]
    ) -> Precision:
        chosen = [(line, trial) for line, trial in lines if trial.error < NO_CHANGE]
        usable = [(line, trial) for line, trial in chosen if trial.error <= USABLE]
        scale = _norm(value) + sum(
            _norm(line.parabola(trial.step)[0]) * line.size / trial.step for line, trial in usable
        )
        return Precision(
            max((trial.noise / scale for _, trial in usable), default=0),
            max((trial.error for _, trial in usable), default=0),
            frozenset(self._name(line.leader) for line, trial in chosen if trial.error > USABLE),
        )


def _ladder(line: _LineFunction, first: float, trials: Sequence[_TriedStep]) -> Iterator[float]:
    """Steps ever further from the first, each way in turn, for as long as either way may help."""
    yield first
    ends = {RUNG: trials[0], 1 / RUNG: trials[0]}
    while ends:
        for ratio, end in list(ends.items()):
            least, step = min(trial.error for trial in trials), line.rounded(end.step * ratio)
            is_past_the_best = least <= USABLE and end.error > 2 * least
            is_too_short = ratio < 1 and end.error == NO_CHANGE
            is_on_ladder = SHORTEST * line.size <= step <= line.longest and step != end.step
            if is_past_the_best or is_too_short or not is_on_ladder:
                del ends[ratio]
            else:
                yield step
                ends[ratio] = trials[-1]


def _apart(direction: Vector, blocked: NDArray[np.intp]) -> list[Vector]:
    """The part that can go ahead and the part that can go back, or else each entry alone."""
    moved = np.flatnonzero(direction)
    groups = [blocked, np.setdiff1d(moved, blocked)] if 0 < len(blocked) < len(moved) else moved
    places = np.arange(len(direction))
    return [np.where(np.isin(places, x), direction, 0) for x in groups] if len(moved) > 1 else []


def _norm(values: Vector) -> float:
    """The largest entry that is finite. Missing data make the others NaN."""
    return float(np.max(np.abs(values), where=np.isfinite(values), initial=0))


def _share(part: Vector, whole: Vector) -> float:
    return _norm(part) / _norm(whole) if _norm(whole) else 1 / np.finfo(float).eps
