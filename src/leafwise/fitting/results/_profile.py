"""Profiles: the lowest cost at each value of one entry."""

import math
import numbers
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from leafwise.errors import LeafwiseValueError
from leafwise.fitting._objective import MAX_DENSE, Method, Objective, Pull
from leafwise.fitting._outcome import Outcome
from leafwise.fitting._problem import Problem
from leafwise.fitting._single import bound, iterate
from leafwise.fitting._solver import Settings
from leafwise.fitting._status import Status
from leafwise.params import just_inside
from leafwise.tree import quoted


class Rerun(NamedTuple):
    """What it takes to solve one fit again."""

    problem: Problem
    start: Any
    settings: Settings


class Point(NamedTuple):
    """The best fit at one value of the entry.

    Attributes:
        rise: How far the cost is above the fit's, in squared standard errors.
        entries: All the free entries there.
    """

    value: float
    rise: float
    entries: Any
    converged: bool


def _constrained(
    objective: Objective,
    data: Any,
    start: Any,
    settings: Settings,
    entries: Any,
    held: Any,
    pull: Any,
) -> Any:
    """Minimise from `entries`, with the `held` coordinates still or an entry on a spring."""
    shared = objective.stages.shared(data)
    row = objective.prepare(shared, [], start, settings)  # so that the same residuals count
    unit = 1 if row.unit is None else row.unit
    x = objective.chart.inverse(entries)
    x = jnp.where(held, x, just_inside(x, settings.lower, settings.upper, objective.geometry.eps))
    lower, upper = jnp.where(held, x, settings.lower), jnp.where(held, x, settings.upper)
    pull = pull and pull._replace(stiffness=pull.stiffness / unit)
    settings = settings._replace(lower=lower, upper=upper)
    state = iterate(objective, shared, row._replace(start=x), settings, pull)
    result, values = objective.outputs(shared, row, objective.chart.forward(state.x))
    cost = 2 * result[0] if objective.is_likelihood else jnp.sum(result**2)
    return values, cost, unit, state.status


def check_level(level: Any) -> float:
    """The rise, in squared standard errors, that bounds an interval of this confidence."""
    from scipy import special

    if not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
        raise LeafwiseValueError(
            f"level must lie strictly between 0 and 1, but got {level!r}.\n"
            "Use 0.6827 for one standard error, or 0.95 for 95%."
        )
    return float(2 * special.erfinv(level) ** 2)


class Profile:
    """The profile of one free or tied entry of one fit.

    An entry with a coordinate of its own is held at each value. Any other is drawn there by a
    stiff spring: wherever it comes to rest, the rest of the cost is at its least for that value.
    """

    def __init__(self, outcome: Outcome, rerun: Rerun, name: str) -> None:
        solution, chart = outcome.solution, outcome.selection.solver_chart
        self.place = place = outcome.place(name)
        self.name, self.warnings = outcome.name(place), dict[str, str]()
        self.cost, self.variance = float(outcome.cost), 1.0
        _check_profilable(outcome, self.name)
        if outcome.residuals is None:
            self.cost *= 2
        elif outcome.method.scale_errors:
            self.variance = self.cost / int(outcome.dof)
        value, self.count = float(solution.values[place]), outcome.free_count
        self.best = Point(value, 0.0, solution.values[: self.count], True)
        self.error = math.nan if solution.errors is None else float(solution.errors[place])
        if solution.errors is not None and solution.at_bound[place] and place < self.count:
            self.error = float(np.linalg.norm(solution.factor[place]))
        self.width = self.error if 0 < self.error < math.inf else abs(value) / 10 or 0.1
        self.held = chart.entry_of == place
        self.limits = chart.domain[:, place] if self.held.any() else (-math.inf, math.inf)
        self.is_open = bool(chart.curved[self.held].any())
        self.points, self.dtype = [self.best], rerun.problem.dtype
        self.eps = rerun.problem.eps
        method = Method(omit=outcome.method.omit, holds=True)
        self._fixed = rerun.start, rerun.settings
        self._run = bound(_constrained, rerun.problem, method, *self._arguments(value, self.best))
        self._check_data()

    def _arguments(self, target: float, near: Point) -> tuple[Any, ...]:
        entries, pull = near.entries.copy(), None
        if self.held.any():
            entries[self.place] = target
        else:
            stiffness = 30 * math.sqrt(self.variance) / self.width
            pull = Pull(np.int32(self.place), self.dtype.type(target), self.dtype.type(stiffness))
        return *self._fixed, entries, self.held, pull

    def _check_data(self) -> None:
        start, settings, entries, held, pull = self._arguments(self.best.value, self.best)
        _, cost, unit, _ = self._run(start, settings, entries, held | True, pull)
        slack = 1e-3 * self.variance + self.eps**0.7 * abs(self.cost)
        if not abs(float(cost) * float(unit) ** 2 - self.cost) <= slack:
            raise LeafwiseValueError(
                f"The data have changed since this fit, so {quoted(self.name)} cannot be profiled."
                "\nFit again, or pass a copy of arrays that you go on to change."
            )

    def at(self, target: float) -> Point:
        """The point of the profile at, or on a spring very near, `target`."""
        inner = sorted((self.best.value, target))
        known = (p for p in self.points if inner[0] <= p.value <= inner[1] and p.converged)
        near = min(known, key=lambda point: abs(point.value - target))
        values, cost, unit, status = self._run(*self._arguments(target, near))
        rise = (float(cost) * float(unit) ** 2 - self.cost) / self.variance
        if status == Status.NON_FINITE or math.isnan(rise):
            return Point(target, math.inf, near.entries, False)
        point = Point(
            float(values[self.place]), rise, values[: self.count], status == Status.CONVERGED
        )
        noise = 1e-2 + 100 * self.eps * abs(self.cost) / self.variance
        if rise < min(-noise, *(known.rise for known in self.points)):
            self.warnings["better"] = (
                f"The profile found a better minimum, at {quoted(self.name)} = {point.value:.8g}, "
                f"lower by {-rise:.3g} in chi-square. Fit again from there."
            )
        self.points.append(point)
        return point

    def end(self, side: int, rise: float) -> float:
        """Where the profile first reaches `rise`, below the best value (-1) or above it (1)."""
        from scipy import optimize

        if (noise := self.eps * abs(self.cost) / self.variance) > 0.02 * rise:
            self.warnings["rounding"] = (
                f"Rounding blurs the cost by about {noise:.2g} in chi-square, so the profile of "
                f"{quoted(self.name)} is unreliable. Use float64, or subtract each term's constant."
            )
        limit, inner, point = self.limits[int(side > 0)], self.best.value, self.best
        found = {inner: point}

        def excess(target: float) -> float:
            if target not in found:
                found[target] = self.at(target)
            return math.sqrt(min(max(found[target].rise, 0), 100 * rise)) - math.sqrt(rise)

        for target in self._outwards(side, math.sqrt(rise) * self.width):
            if excess(target) >= 0:
                close = max(1e-7, 10 * self.eps) * abs(target - inner)
                root = optimize.brentq(excess, inner, target, xtol=close, disp=False)
                if not found[root].converged and math.isfinite(found[root].rise):
                    self.warnings["unsure"] = (
                        f"The fit at {quoted(self.name)} = {root:.8g} did not converge, so that "
                        "end of the interval may be too close. Raise max_steps."
                    )
                beyond = min((t for t in found if excess(t) >= 0), key=lambda t: abs(t - root))
                if math.isinf(found[beyond].rise):
                    self.warnings[f"cliff {side}"] = (
                        f"The function is not finite beyond {quoted(self.name)} = {root:.8g}, so "
                        "the interval ends there, short of its level. If it is a limit, use Bounds."
                    )
                return found[root].value
            inner, point = target, found[target]
            if (
                abs(point.value - target)
                > 1e3 * abs(point.value - self.best.value) + 1e3 * self.width
            ):
                return point.value  # however hard the spring pulls, the domain ends here
        return float(limit)

    def _outwards(self, side: int, distance: float) -> Iterator[float]:
        value, limit = self.best.value, float(self.limits[int(side > 0)])
        last = value
        # Short strides at first, so as not to step over the first crossing or another well.
        for strides in (
            *np.arange(0.6, 4, 0.5),
            *2.0 ** np.arange(2.5, 12),
            *4.0 ** np.arange(7, 26),
        ):
            target = value + side * distance * float(strides)
            if side * (target - limit) >= 0:
                break
            yield (last := target)
        else:
            return
        if last == limit:
            return
        # Models degenerate at their limits, so look on the way there.
        for share in (0.3, 0.03, 1e-4, 1e-12 if self.is_open else 0):
            target = float(self.dtype.type(limit + share * (last - limit)))
            if target != limit or not self.is_open:
                yield target


def _check_profilable(outcome: Outcome, name: str) -> None:
    reason = None
    if outcome.method.loss != "linear":
        reason = (
            f"the {outcome.method.loss} loss is not a likelihood.\n"
            "Use the errors, or write the likelihood for minimize."
        )
    elif not np.isfinite(outcome.cost):
        reason = "this fit never began.\nSee its message."
    elif outcome.method.scale_errors and not (outcome.dof > 0 and outcome.cost > 0):
        reason = (
            "the fit leaves no scatter to scale by.\n"
            "Divide the residuals by known errors and pass scale_errors=False."
        )
    elif outcome.selection.solver_chart.size > MAX_DENSE:
        reason = f"there are more than {MAX_DENSE} free coordinates.\nFix some of them."
    if reason:
        raise LeafwiseValueError(f"{quoted(name)} has no profile, because {reason}")
