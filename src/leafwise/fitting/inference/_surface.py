"""The lowest cost as a function of one or two entries, and where it reaches a level."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from leafwise.errors import LeafwiseValueError
from leafwise.fitting.drivers import SAME_MINIMUM
from leafwise.fitting.inference._estimates import Estimates
from leafwise.fitting.inference._recosting import cost_slack
from leafwise.fitting.inference._refitting import ProfileSolver, Quantity, Refitter
from leafwise.solvers import Array, choose, put, take
from leafwise.tree import quoted

STRIDES = np.concatenate(
    [np.arange(0.6, 4, 0.5), 2.0 ** np.arange(2.5, 12), 4.0 ** np.arange(7, 26)]
)
"""Multiples of the expected distance. Short at first, so as not to step over another well."""

APPROACH = np.array([0.3, 0.03, 1e-4, 1e-12])
"""Shares of the way still left to a limit. Models degenerate there, so look on the way."""

STIFFNESS = 30.0
"""Of the penalty that draws a quantity to its target, in standard errors for each one that it
misses by. The fit then ends within 0.1% of the target."""

BEYOND_REACH = 1e3
"""A quantity whose target is this many times as far away as it has moved has met a limit."""

CLOSE = 1e-7
"""A crossing is found to this share of its distance."""

MAX_RETRIES = 12
"""Each narrows a crossing by `CLOSE` again, or gets past a place where only the start was NaN."""

AFTER_CLIFF = 0.3
"""The share of their length that strides keep where long ones have led to NaN."""

ON_LEVEL = 1e-3
"""In standard errors. A crossing that is further than this from its level is tried again."""

MAX_REFINEMENTS = 60
"""Bisection, which a cliff forces, has reached the last digit by then."""


ROUNDINGS = 100
"""A fall in the cost of this many roundings is real."""

BLURRED = 0.02
"""Rounding of this share of the rise moves the end of an interval by 1%, which is warned of."""

STEEP = 100
"""A cost that has risen this many times too far says little of where it crossed the level."""


class Target(NamedTuple):
    """What a profile follows. Arrays have a row for each fit.

    Attributes:
        place: Which of the problem's free and tied entries it is. A `quantity` comes after them.
        errors: Its standard error, or on a bound what that would be without the bound; or NaN.
        factor: Its row of the `CovarianceFactor`, if there is one.
    """

    name: str
    place: int
    errors: Array
    factor: Array | None
    quantity: Quantity | None = None


class Minima(NamedTuple):
    """The fits that profiles start from. Arrays have a row for each.

    Attributes:
        variance: The rise in `cost` that makes one standard error.
        rise: How many of those the cost rises by at the end of an interval.
        where: The words that name a fit of a batch in a message.
    """

    refitter: Refitter
    estimates: Estimates
    cost: Array
    variance: Array
    rise: Array
    where: Callable[[int], str]


class ProfilePoints(NamedTuple):
    """The best fits at some values of the entries, with the lanes last.

    Attributes:
        at: Those values. Under a penalty, they are where the fit ended, and not its targets.
        rise: How far the cost is above the fit's, in squared standard errors.
        values: All the free and tied entries there.
    """

    at: Array
    rise: Array
    values: Array
    has_converged: Array


class Surface:
    """The profiled cost of some fits. Lane `i` is `fits[i]`, and row `i` of `solver`.

    Attributes:
        rise: That of the cost at the end of each lane's interval.
        widths: The standard error of each entry, or a stand-in for it.
        warnings: What has been noticed so far, by kind.
    """

    def __init__(
        self, minima: Minima, targets: Sequence[Target], fits: Array, solver: ProfileSolver
    ) -> None:
        self._minima, self._fits, self._solver = minima, fits, solver
        refitter, found = minima.refitter, minima.estimates
        chart = refitter.problem.selection.solver_chart
        self._origins, self._eps = np.array([t.place for t in targets]), refitter.problem.eps
        self._name = " and ".join(quoted(target.name) for target in targets)
        self._cost, self._variance = minima.cost[fits], minima.variance[fits]
        self.rise = minima.rise[fits]
        values = solver.extended(np.arange(len(fits)), refitter.values[fits].T)[0]
        self.is_sound = np.isfinite(self._cost + self.rise) & (self._variance > 0)
        self.is_sound &= ~np.isnan(values[self._origins]).any(axis=0)
        self.best = ProfilePoints(values[self._origins], 0 * self._cost, values, self.is_sound)
        self.errors = np.array([target.errors[fits] for target in targets], float)
        stand_in = np.where(self.best.at != 0, np.abs(self.best.at), 1) / 10
        self.widths = np.where((self.errors > 0) & np.isfinite(self.errors), self.errors, stand_in)
        is_own = np.isin(self._origins, chart.entry_of)
        limits = solver.domain[:, np.where(is_own, self._origins, 0)]
        self.limits = np.where(is_own[:, None], limits, [[[-np.inf]], [[np.inf]]])
        self.is_open = np.isin(self._origins, chart.entry_of[chart.curved])[:, None]
        self.warnings: dict[str, str] = {}
        self._lowest = 0.0
        slack = cost_slack(self._cost, self._variance, self._eps)
        now = solver.cost_at_start()
        is_limit = np.isnan(now) & found.at_bound[fits].any(axis=1)  # as of 0 * log(0)
        if np.any(self.is_sound & ~is_limit & ~(np.abs(now - self._cost) <= slack)):
            raise LeafwiseValueError(
                f"The data have changed since this fit, so {self._name} cannot be profiled."
                "\nFit again, or pass a copy of arrays that you go on to change."
            )

    def _where(self, points: ProfilePoints, lanes: Array, flags: Array) -> str:
        first = int(flags.argmax())
        row = self._minima.where(self._fits[lanes[first]])
        return f"{self._name} = {', '.join(f'{x:.8g}' for x in points.at[:, first])}{row}"

    def at(self, lanes: Array, targets: Array, near: ProfilePoints) -> ProfilePoints:
        """The points at `targets`, or under a penalty very near them."""
        variance, share = self._variance[lanes], self._minima.refitter.objective.cost_share
        stiffness = STIFFNESS * np.sqrt(variance / share) / self.widths[:, lanes]
        fits = self._solver.at(lanes, near.values, targets, stiffness)
        rise = (fits.cost - self._cost[lanes]) / variance
        is_lost = np.isinf(rise)
        points = ProfilePoints(
            np.where(is_lost, targets, fits.values[self._origins]),
            rise,
            np.where(is_lost, near.values, fits.values),
            fits.has_converged,
        )
        noise = SAME_MINIMUM + ROUNDINGS * self._eps * np.abs(self._cost[lanes]) / variance
        if (is_better := (rise < -noise) & (rise < self._lowest) & (rise == rise.min())).any():
            self._lowest = rise.min()
            self.warnings["better"] = (
                f"The profile found a better minimum, at {self._where(points, lanes, is_better)}, "
                f"lower by {-self._lowest:.3g} in chi-square. Fit again from there."
            )
        return points

    def crossing(
        self, lanes: Array, start: ProfilePoints, direction: Array, retries: int = MAX_RETRIES
    ) -> ProfilePoints:
        """Where the cost first passes its level, going from `start` about as far as `direction`.

        If it never does, that is the limit of the entries, or infinitely far.
        """
        noise = np.max(self._eps * np.abs(self._cost[lanes]) / self._variance[lanes])
        if noise > BLURRED * self.rise[lanes].min():
            self.warnings["rounding"] = (
                f"Rounding blurs the cost by about {noise:.2g} in chi-square, so the profile of "
                f"{self._name} is unreliable. Use float64, or subtract each term's constant."
            )
        ray = _Ray(self, lanes, start, direction)
        inner, outer, has_crossed = ray.bracket()
        points = inner.points
        if (some := np.flatnonzero(has_crossed)).size:
            near, far = ray.refine(some, take(inner, some), take(outer, some))
            closer = choose(np.abs(far.excess) < np.abs(near.excess), far.points, near.points)
            points = put(points, some, closer)
            again, onward = self._unfinished(lanes[some], near, far, direction[:, some])
            if retries and again.any():
                rest = lanes[some[again]], take(near.points, again), onward[:, again]
                points = put(points, some[again], self.crossing(*rest, retries - 1))
                some, near, far, closer = take((some, near, far, closer), ~again)
            if (is_cliff := np.isinf(far.points.rise) | np.isinf(near.points.rise)).any():
                self.warnings[f"cliff {np.sign(direction.flat[0])}"] = (
                    "The function is not finite beyond "
                    f"{self._where(closer, lanes[some], is_cliff)}, so the interval ends there, "
                    "before the cost has risen far enough. If that is a real limit, give it as "
                    "Bounds."
                )
            if (is_unsure := ~closer.has_converged & ~is_cliff).any():
                self.warnings["unsure"] = (
                    f"The fit at {self._where(closer, lanes[some], is_unsure)} did not converge, "
                    "so that end of the interval may be too close. Raise max_steps."
                )
        return points

    def _unfinished(
        self, lanes: Array, near: "_Stop", far: "_Stop", direction: Array
    ) -> tuple[Array, Array]:
        """Which brackets hold no crossing yet, and in what direction to carry on from `near`."""
        gap, is_cliff = far.points.at - near.points.at, np.isinf(far.points.rise)
        # From a start that is many decades away, a narrow bracket may still be wide where it is.
        is_wide = (np.abs(gap) > CLOSE**0.5 * np.abs(near.points.at)).any(axis=0)
        again = is_wide & (np.minimum(-near.excess, far.excess) > ON_LEVEL)
        if (some := np.flatnonzero(is_cliff & ~is_wide)).size:
            beyond = self.at(lanes[some], far.points.at[:, some], take(near.points, some))
            again[some] = np.isfinite(beyond.rise)
        return again, np.where(is_wide, gap, AFTER_CLIFF * direction)


class _Stop(NamedTuple):
    """A place on a ray. `excess` is negative before the crossing, and nearly linear in distance."""

    distance: Array
    excess: Array
    points: ProfilePoints


class _Ray:
    """The search along one direction for where the cost crosses its level."""

    def __init__(
        self, surface: Surface, lanes: Array, start: ProfilePoints, direction: Array
    ) -> None:
        self.surface = surface
        self.lanes = lanes
        self.start = start
        self.direction = direction
        self.rise = surface.rise[lanes]
        self.sense = np.where(start.rise < self.rise, 1, -1)
        self.limits = surface.limits[..., lanes]
        limit = np.where(direction < 0, *self.limits)
        room = np.where(direction == 0, np.inf, (limit - start.at) / direction)
        self.reach = np.maximum(room.min(axis=0), 0)
        self.is_open = ((room == room.min(axis=0)) & surface.is_open).any(axis=0)
        moved = np.where(direction == 0, start.at, start.at + self.reach * direction)
        self.end = np.where((room == room.min(axis=0)) & (direction != 0), limit, moved)

    def _excess(self, some: Array, rise: Array) -> Array:
        signed: Array = self.sense[some] * (
            np.sqrt(np.clip(rise, 0, STEEP * self.rise[some])) - np.sqrt(self.rise[some])
        )
        return signed

    def _visit(self, some: Array, distance: Array, near: ProfilePoints) -> _Stop:
        targets = self.start.at[:, some] + distance * self.direction[:, some]
        targets = np.where(
            distance >= self.reach[some],
            self.end[:, some],
            np.clip(targets, *self.limits[..., some]),
        )
        points = self.surface.at(self.lanes[some], targets, near)
        return _Stop(distance, self._excess(some, points.rise), points)

    def bracket(self) -> tuple[_Stop, _Stop, Array]:
        """The last stop before each crossing and the first after it, and which lanes have one."""
        count = len(self.lanes)
        inner = outer = _Stop(
            np.zeros(count), self._excess(np.arange(count), self.start.rise), self.start
        )
        has_crossed, is_walled = np.zeros(count, bool), np.zeros(count, bool)
        strides = np.searchsorted(STRIDES, self.reach)
        left = self.reach - np.append(0, STRIDES)[strides]
        last = strides + np.where(np.isfinite(self.reach) & (self.reach > 0), len(APPROACH), 0)
        for number in range(last.max()):
            if not (some := np.flatnonzero((number < last) & ~has_crossed & ~is_walled)).size:
                break
            share = APPROACH[np.clip(number - strides[some], 0, len(APPROACH) - 1)]
            share = np.where((share == APPROACH[-1]) & ~self.is_open[some], 0, share)
            distance = np.where(
                number < strides[some],
                STRIDES[min(number, len(STRIDES) - 1)],
                self.reach[some] - share * left[some],
            )
            stop = self._visit(some, distance, take(inner.points, some))
            has_crossed[some] = is_past = stop.excess >= 0
            inner, outer = put(inner, some[~is_past], take(stop, ~is_past)), put(outer, some, stop)
            moved = np.abs(
                (stop.points.at - self.start.at[:, some]) / self.surface.widths[:, self.lanes[some]]
            ).max(axis=0)
            asked = np.abs(
                distance * self.direction[:, some] / self.surface.widths[:, self.lanes[some]]
            ).max(axis=0)
            is_walled[some] = asked > BEYOND_REACH * (moved + 1)
        at = np.where(has_crossed | is_walled, inner.points.at, self.end)
        return inner._replace(points=inner.points._replace(at=at)), outer, has_crossed

    def refine(self, some: Array, near: _Stop, far: _Stop) -> tuple[_Stop, _Stop]:
        """Narrow each bracket, by the Illinois form of false position."""
        close = max(CLOSE, 10 * self.surface._eps)
        weights, side = np.ones((2, len(some))), np.zeros(len(some))
        for _ in range(MAX_REFINEMENTS):
            gap = far.distance - near.distance
            is_loose = (gap > close * far.distance) & (
                np.minimum(-near.excess, far.excess) > close * np.sqrt(self.rise[some])
            )
            if not (at := np.flatnonzero(is_loose)).size:
                break
            low, high = -near.excess * weights[0], far.excess * weights[1]
            share = np.where(
                np.maximum(near.points.rise, far.points.rise) < STEEP * self.rise[some],
                low / (low + high),
                0.5,
            )
            stop = self._visit(some[at], (near.distance + share * gap)[at], take(near.points, at))
            is_past = stop.excess >= 0
            now = np.where(is_past, 1, -1)
            kept = np.where(now == side[at], weights[1 - is_past, at] / 2, 1)
            weights[:, at], side[at] = (
                np.where(is_past == np.array([[True], [False]]), kept, 1),
                now,
            )
            near = put(near, at[~is_past], take(stop, ~is_past))
            far = put(far, at[is_past], take(stop, is_past))
        return near, far
