"""How large a change in cost must be to matter, and to be measured at all."""

import dataclasses
from typing import NamedTuple, Protocol

from leafwise.solvers._arrays import total
from leafwise.solvers._namespace import Array, namespace
from leafwise.solvers._state import Geometry, State, StoppingCriteria

NEGLIGIBLE = 1e-4
"""A change in cost, in squared standard errors, that no conclusion could rest on."""

MEASURABLE = 10
"""A change in cost of this many times its resolution is not rounding."""

SUM_ROUNDING = 16
"""Units in the last place that are lost in adding up a cost."""

EXACT = 100
"""A cost within this factor of its rounding is that of an exact fit."""

WELL_CONDITIONED = 1e3
"""Below this condition number, no direction can be a flat one that a small gradient has bent."""


class CostTolerances(NamedTuple):
    """Sizes of a change in cost.

    Attributes:
        variance: That of moving by one standard error.
        floor: That of rounding the coordinates, or of underflow.
        resolution: The smallest that can be measured.
        is_least: Whether the cost is, but for rounding, as low as one of its kind can be.
    """

    variance: Array
    floor: Array
    resolution: Array
    is_least: Array

    @property
    def measurable(self) -> Array:
        """One that is surely not rounding."""
        return MEASURABLE * self.resolution

    @property
    def significant(self) -> Array:
        """The smallest that is worth starting again for."""
        return namespace(self.variance).maximum(NEGLIGIBLE * self.variance, self.measurable)


class CostKind(Protocol):
    """What the size of a cost means."""

    def tolerances(
        self, state: State, geometry: Geometry, criteria: StoppingCriteria
    ) -> CostTolerances:
        """The sizes that matter at the current point."""

    def curvature_is_settled(self, condition: Array) -> Array:
        """Whether `H` can be read for flat directions while a small gradient remains."""

    def chance_gain(self, state: State) -> Array:
        """The most that a model could promise to gain by fitting noise."""


def _floor(state: State, geometry: Geometry, criteria: StoppingCriteria) -> Array:
    rounding = geometry.eps * geometry.size(state.x) * state.at.scale
    return total(rounding**2) + criteria.underflow


def _chi_square_bound(state: State) -> Array:
    """A chi-square that noise exceeds once in a million, with a degree for each coordinate."""
    bound: Array = 25 + 2 * total((state.history.largest_scale > 0) * 1.0)
    return bound


@dataclasses.dataclass(frozen=True)
class SumOfSquares:
    """The scatter of the residuals gives the variance."""

    def tolerances(
        self, state: State, geometry: Geometry, criteria: StoppingCriteria
    ) -> CostTolerances:
        xp, cost, floor = namespace(state.x), state.at.cost, _floor(state, geometry, criteria)
        variance = xp.minimum(cost / xp.maximum(state.dof, 1), criteria.most_variance)
        # Each residual's rounding is multiplied by the residual itself. This is four deviations.
        crossed = 8 * xp.sqrt(floor) * xp.sqrt(variance)
        resolution = SUM_ROUNDING * criteria.eps * cost + 4 * floor + crossed
        return CostTolerances(variance, floor, resolution, cost <= EXACT * floor)

    def curvature_is_settled(self, condition: Array) -> Array:
        return namespace(condition).ones_like(condition, bool)

    def chance_gain(self, state: State) -> Array:
        # With few residuals, the variance is itself mostly what the model has yet to explain.
        share = _chi_square_bound(state) / namespace(state.x).maximum(state.dof, 1)
        return state.at.cost * namespace(state.x).minimum(share, 0.5)


@dataclasses.dataclass(frozen=True)
class LogLikelihood:
    """The variance is 1, but a cost far below any log-likelihood is solved on its own scale."""

    def tolerances(
        self, state: State, geometry: Geometry, criteria: StoppingCriteria
    ) -> CostTolerances:
        xp, floor = namespace(state.x), _floor(state, geometry, criteria)
        resolution = SUM_ROUNDING * criteria.eps * xp.abs(state.at.cost) + 4 * floor
        return CostTolerances(self._variance(state), floor, resolution, xp.zeros_like(floor, bool))

    def curvature_is_settled(self, condition: Array) -> Array:
        return condition < WELL_CONDITIONED

    def chance_gain(self, state: State) -> Array:
        return _chi_square_bound(state) * self._variance(state)

    def _variance(self, state: State) -> Array:
        xp, cost = namespace(state.x), state.at.cost
        return xp.minimum(xp.fmax(xp.abs(cost), state.history.first_cost - cost), 1)


@dataclasses.dataclass(frozen=True)
class WeighedSquares:
    """Residuals in units of their noise, in a cost that may be offset by any constant."""

    def tolerances(
        self, state: State, geometry: Geometry, criteria: StoppingCriteria
    ) -> CostTolerances:
        xp, floor = namespace(state.x), _floor(state, geometry, criteria)
        squares = xp.maximum(state.dof, 1)
        rounding = SUM_ROUNDING * criteria.eps * (xp.abs(state.at.cost) + squares)
        resolution = rounding + 4 * floor + 8 * xp.sqrt(floor)
        return CostTolerances(xp.ones_like(floor), floor, resolution, squares <= EXACT * floor)

    def curvature_is_settled(self, condition: Array) -> Array:
        return namespace(condition).ones_like(condition, bool)

    def chance_gain(self, state: State) -> Array:
        xp = namespace(state.x)
        return xp.minimum(_chi_square_bound(state), xp.maximum(state.dof, 1) / 2)
