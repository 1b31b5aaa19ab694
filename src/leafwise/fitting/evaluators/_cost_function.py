"""The cost of a block's rows, conditioned so that a solver need not know what is awkward about it.

Residuals are rescaled where their squares would leave the range of a float. Where the slope on a
bound is infinite, it is taken from just inside. Residuals that missing data make NaN are left out.
A Hessian that rounds a direction away is taken again in a better basis.
"""

import concurrent.futures
import contextlib
import dataclasses
import threading
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.fitting.evaluators._block import RowBlock
from leafwise.fitting.evaluators._penalty import QuadraticPenalty
from leafwise.fitting.objectives import Cost, Formula, Likelihood, Reads, Row
from leafwise.programs import making_no_nan
from leafwise.solvers import (
    ABSENT,
    Array,
    CostTolerances,
    Geometry,
    NormalEquations,
    Quadratic,
    State,
    Status,
    StoppingCriteria,
    begin,
    falls_to_bounds,
    is_steep,
    just_inside,
    on_bound,
    put,
    rescaled,
    rounded_to,
    take,
)

T = TypeVar("T")


def _largest(row: Row, x: jax.Array) -> list[jax.Array]:
    return [abs(row.at(x)).max()]


def _gaps(row: Row, x: jax.Array) -> list[jax.Array]:
    """Which residuals are NaN here, and which would be NaN anywhere."""
    entries = row.chart.forward(x)
    return [jnp.isnan(row.outputs(entries)), jnp.isnan(making_no_nan(row.outputs)(entries))]


@dataclasses.dataclass(frozen=True)
class CostFunction:
    """Lane `i` of any argument is row `rows[i]` of the block.

    Attributes:
        geometry: Its box encloses those of all the rows.
        is_small: Whether there is a compiled solver for the normal equations of this size.
        cancelled: Set by another thread to make the next evaluation give up.
        penalty: What draws some entries towards given values, for a profile.
    """

    block: RowBlock
    cost: Cost
    geometry: Geometry
    criteria: StoppingCriteria
    is_small: bool
    cancelled: threading.Event
    penalty: QuadraticPenalty | None = None

    @property
    def slope_eps(self) -> float:
        """The precision of the derivatives."""
        return max(self.criteria.eps, self.block.evaluator.problem.slope_eps)

    def used(self, rows: Array) -> Array:
        """How many of the function's outputs count."""
        counts = (
            np.count_nonzero(self.block.keep[rows], axis=1) if self.cost.omits else self.cost.terms
        )
        return np.where(self.block.is_wanted[rows], counts, 0)

    def geometry_of(self, rows: Array) -> Geometry:
        """With the box of each of these lanes, if rows have limits of their own."""
        geometry, domain = self.geometry, self.block.domain
        if domain is None:
            return geometry
        places = self.block.evaluator.problem.selection.solver_chart.nearest_entry
        own = domain[:, places[:, None], rows].astype(self.block.dtype)
        lower, upper = np.where(geometry.curved, [geometry.lower, geometry.upper], own)
        return geometry._replace(lower=lower, upper=upper)

    def begin(self, rows: Array, x: Array) -> State:
        """The state of fits that start at `x`."""
        return begin(x, self.used(rows) - np.count_nonzero(~self.geometry.held))

    def tolerances(self, state: State) -> CostTolerances:
        """The sizes of a change in cost that matter."""
        return self.cost.kind.tolerances(state, self.geometry, self.criteria)

    def inside(self, rows: Array, x: Array) -> Array:
        """The nearest points that the function can be given. The rows repeat to match them."""
        geometry = self.geometry_of(np.resize(rows, x.shape[1]))
        return rounded_to(np.clip(x, geometry.lower, geometry.upper), self.block.dtype)

    def reported(self, rows: Array, cost: Array) -> Array:
        """A solver's cost as the user sees it."""
        return cost * self.cost.cost_share * self.block.residual_scale[rows] ** 2

    def remainder(self, rows: Array, x: Array) -> Array:
        """What each fit leaves unexplained."""
        return self.cost.remainder(self.block, rows, x, self.used(rows))

    def has_normal_equations(self, rows: Array) -> Array:
        """Which rows can be stepped by the compiled solver, from `bordered`."""
        is_compiled: Array = (self.block.residual_scale[rows] == 1) & (
            self.is_small and not self.penalty
        )
        return is_compiled

    def bordered(self, rows: Array, x: Array) -> Array:
        """`H`, above half the gradient and the cost. It has no penalty, and no rescaling."""
        return self._evaluated(self.cost.normal, NormalEquations.quadratic, rows, x)

    def quadratic(self, rows: Array, x: Array) -> Quadratic:
        """The quadratic as the cost's accurate algebra holds it."""
        at = self._evaluated(self.cost.accurate, lambda at: at, rows, x)
        return self.penalty.added(self.cost, self.block, rows, x, at) if self.penalty else at

    def slope(self, rows: Array, x: Array) -> tuple[Array, Array]:
        """The cost and half its gradient, from a program that the steps have compiled already."""
        if self.has_normal_equations(rows).all():
            last = self.bordered(rows, x)[-1]
            return last[-1], last[:-1]
        return self.quadratic(rows, x)[:2]

    def gradient(self, rows: Array, x: Array) -> tuple[Array, Array]:
        """The same for a likelihood, in memory linear in the number of coordinates."""
        return self._evaluated(
            Likelihood().slope, lambda at: Quadratic(*at, np.zeros_like(at[1]), ABSENT), rows, x
        )

    def value(self, rows: Array, x: Array) -> Array:
        """The cost, or infinity where it is not finite. The point may be a wild guess."""
        with contextlib.ExitStack() as stack:
            for differences in self.block.evaluator.problem.calls.differences:
                stack.enter_context(differences.probing())
            return self._value(rows, x)

    def _value(self, rows: Array, x: Array) -> Array:
        evaluator = self.block.evaluator
        # A Hessian by XLA costs many values, so a batch soon repays another small program.
        is_dear = isinstance(self.cost, Likelihood) and evaluator.description.startswith("XLA")
        is_dear &= evaluator.problem.inputs.rows is not None
        if self.penalty or (self.is_small and not is_dear):
            cost = self.slope(rows, x)[0]
        else:
            self.check_cancelled()
            cost = self.cost.cost(self.block, rows, x)
        return np.where(np.isfinite(cost), cost, np.inf)

    def check_cancelled(self) -> None:
        """Give up if the call has been interrupted in another thread."""
        if self.cancelled.is_set():
            raise concurrent.futures.CancelledError

    def _evaluated(
        self,
        formula: Callable[[RowBlock, Array, Array], T],
        as_quadratic: Callable[[T], Quadratic],
        rows: Array,
        x: Array,
    ) -> T:
        """A formula at `x`, or from just inside a steep bound towards which the cost falls."""
        self.check_cancelled()
        found = formula(self.block, rows, x)
        if self.block.was_finite:
            return found
        at = as_quadratic(found)
        if not (lanes := np.flatnonzero(is_steep(at, x, self.geometry_of(rows)))).size:
            return found
        (at, x), geometry = take((at, x), lanes), self.geometry_of(rows[lanes])
        inside = formula(self.block, rows[lanes], just_inside(x, geometry, self.block.dtype))
        is_resting = falls_to_bounds(at, as_quadratic(inside), x, geometry)
        return put(found, lanes[is_resting], take(inside, is_resting))

    def may_hide_fall(self, rows: Array, state: State, start: Array) -> Array:
        """Which coordinates sit where the quadratic may hide a way down.

        The rule for zero times infinity can hide a slope. And `J'J` curves up even on a maximum,
        which only a start with no slope at all stays on.
        """
        is_guarded, is_unmoved = self.block.is_guarded[rows], state.x == start
        is_special = on_bound(state.x, self.geometry_of(rows)) & is_guarded
        is_special |= is_unmoved & (is_guarded | (state.at.gradient == 0))
        return is_special & ~self.geometry.held

    def rebased(self) -> "CostFunction | None":
        """The same with a root of the Hessian, if that resolves more than `quadratic` does."""
        is_exact = not self.block.evaluator.problem.is_opaque
        cost = None if self.penalty or not is_exact else self.cost.rebased(self.criteria.eps)
        return None if cost is None else dataclasses.replace(self, cost=cost)

    def needs_conditioning(self, rows: Array, state: State) -> Array:
        """Which fits `recondition` may change."""
        return self.block.is_provisional[rows] | self.is_out_of_range(state.at.cost)

    def recondition(self, rows: Array, state: State) -> tuple[Array, State]:
        """Suit the cost to where the fits have stopped: which it has changed, and their states."""
        is_rescaled, state = self._rescale(rows, state)
        is_provisional = self.block.is_provisional[rows] & (state.status != Status.NON_FINITE)
        if not (lanes := np.flatnonzero(is_provisional)).size:
            return is_rescaled, state
        # Points at which only the starting model was NaN count from now on.
        before = self.used(rows)
        self.omit_gaps(rows[lanes], state.x[:, lanes])
        has_gained = self.used(rows) > before
        fresh = self.begin(rows, state.x)._replace(steps=state.steps)
        return is_rescaled | has_gained, put(state, has_gained, take(fresh, has_gained))

    def is_out_of_range(self, cost: Array) -> Array:
        """Which costs overflow, or are so small that the squares of slight changes underflow."""
        return self.cost.is_out_of_range(cost, self.criteria.underflow / self.criteria.eps**4)

    def largest_residuals(self, rows: Array, x: Array) -> Array:
        """That of each fit, in the function's own unit."""
        return self.block.run(Formula(_largest), rows, x)[0].astype(float)

    def _rescale(self, rows: Array, state: State) -> tuple[Array, State]:
        old = self.block.residual_scale[rows]
        new = old.copy()
        if (lanes := np.flatnonzero(self.is_out_of_range(state.at.cost))).size:
            # A power of two rounds nothing.
            largest = self.largest_residuals(rows[lanes], state.x[:, lanes])
            new[lanes] = np.exp2(np.round(np.log2(largest)))
        is_changed = np.isfinite(new) & np.isfinite(1 / new) & (new != old)
        if not is_changed.any():
            return is_changed, state
        self.block.residual_scale[rows[is_changed]] = new[is_changed]
        return is_changed, put(state, is_changed, take(rescaled(state, old / new), is_changed))

    def gaps(self, rows: Array, x: Array) -> tuple[Array, Array]:
        """The residuals that are NaN at `x`, and those among them that the model has made so."""
        formula = Formula(_gaps, Reads.EVERY_RESIDUAL, is_long=True)
        absent, missing = self.block.run(formula, rows, x)
        return absent, absent & ~missing

    def omit_gaps(self, rows: Array, x: Array) -> None:
        """If the cost omits any, count only the residuals that are not NaN at `x`."""
        if self.cost.omits:
            absent, doubtful = self.gaps(rows, x)
            self.block.keep[rows], self.block.is_provisional[rows] = ~absent, doubtful.any(axis=1)
