"""One fit as pure functions: prepare and evaluate. Single and batched fits share them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.fitting._derivatives import MODES, Derivatives
from leafwise.fitting._losses import LOSSES
from leafwise.fitting._problem import Problem
from leafwise.fitting._quadratic import (
    Normal,
    Orthogonal,
    Quadratic,
    Spectral,
    or_one,
)
from leafwise.fitting._solver import Geometry, Settings, Solver, State, initial
from leafwise.fitting._status import Status
from leafwise.params import BOX, just_inside
from leafwise.programs import split

Array = jax.Array

MAX_DENSE = 5000
"""The most coordinates for which a square matrix is formed."""


class Method(NamedTuple):
    """The options that a program is compiled for.

    Attributes:
        fast: Use the normal equations, and hand back the rows that they cannot solve.
        shards: Over how many devices one fit's data are spread.
        holds: Some coordinates may be held still, by a box of no width.
    """

    loss: str = "linear"
    omit: bool = False
    errors: bool = True
    scale_errors: bool = False
    optimizer: Any = None
    fast: bool = False
    shards: int = 1
    holds: bool = False
    mode: str = MODES[0]


class Pull(NamedTuple):
    """A spring that draws one free or tied entry towards a value, for profiles."""

    entry: Any
    target: Any
    stiffness: Any


class Row(NamedTuple):
    """What stays the same through one fit.

    Attributes:
        own: What each step needs of this fit's data.
        keep: Which residuals count, if some may not.
        unit: What residuals are divided by, if their squares might leave the range of their dtype.
    """

    start: Array
    valid: Array
    own: list[Array]
    keep: Array | None
    unit: Array | None


class Objective:
    """A problem's mathematics. It holds none of the data, so that programs can be kept."""

    def __init__(self, problem: Problem, method: Method) -> None:
        self.method, self.dtype, self.eps = method, problem.dtype, problem.eps
        self.stages = split(problem.jaxpr, [leaf.axis is not None for leaf in problem.data])
        self.chart = chart = problem.selection.solver_chart
        self.is_likelihood, self.residuals = problem.outputs is None, problem.size
        self.derivatives = Derivatives(method.mode, self.eps, chart.curved)
        self.loss = LOSSES[method.loss]
        eps = np.maximum(chart.per_coordinate(lambda block: block.eps.max()), self.eps)
        self.geometry = Geometry(
            eps.astype(self.dtype),
            any(block.family is BOX for block in chart.blocks) or method.holds,
            chart.curved,
            chart.logarithmic_below.astype(self.dtype),
            chart.open_above,
        )
        self.algebra: Any = Orthogonal(float(eps.max()), problem.size, method.shards)
        if self.is_likelihood or method.fast:
            self.algebra = (Spectral if self.is_likelihood else Normal)(float(eps.max()))

    def prepare(self, shared: Any, data: Any, entries: Array, settings: Settings) -> Row:
        """Everything that one fit computes once, from its own data and starting entries."""
        x = self.chart.inverse(entries)
        valid = jnp.all(self.chart.contains(entries))
        if self.geometry.boxed:
            valid &= jnp.all((settings.lower <= x) & (x <= settings.upper))
            # On a bound a model often has no derivative, or one that vanishes.
            x = just_inside(x, settings.lower, settings.upper, self.geometry.eps)
        row = Row(x, valid, self.stages.own(shared, data), None, None)
        narrow = self.dtype == np.float32 and not self.is_likelihood
        if not (self.method.omit or narrow):
            return row
        residuals = self.outputs(shared, row, self.chart.forward(x))[0]
        keep = ~jnp.isnan(residuals)
        largest = jnp.max(jnp.where(jnp.isfinite(residuals), jnp.abs(residuals), 0))
        unit = jnp.exp2(jnp.round(jnp.log2(or_one(largest))))
        return row._replace(keep=keep if self.method.omit else None, unit=unit if narrow else None)

    def outputs(self, shared: Any, row: Row, entries: Array) -> tuple[Array, Array]:
        """The residuals that count, or the objective; and the free and tied entries."""
        result, *tied = self.stages.step(shared, row.own, [entries])
        if row.unit is not None:
            result = result / row.unit
        if row.keep is not None:
            result = jnp.where(row.keep, result, 0)
        return result, jnp.concatenate([entries, *tied])

    def value(self, shared: Any, row: Row, x: Array) -> Array:
        """A likelihood's objective at coordinates `x`."""
        return self.outputs(shared, row, self.chart.forward(x))[0][0]

    def used(self, row: Row) -> Any:
        """How many residuals count."""
        return jnp.int32(self.residuals) if row.keep is None else jnp.sum(row.keep, dtype=jnp.int32)

    def solver(self, row: Row, settings: Settings) -> Solver:
        """The solver for one fit."""
        dof = None if self.is_likelihood else (self.used(row) - self.chart.size).astype(self.dtype)
        return Solver(self.algebra, self.geometry, settings, dof)

    def begin(self, row: Row) -> State:
        """The solver's state before the first evaluation."""
        size = self.chart.size
        shapes = (), (size,), (size,), (size, size + isinstance(self.algebra, Orthogonal))
        blank = Quadratic(*(jnp.zeros(shape, self.dtype) for shape in shapes))
        state = initial(row.start, blank, row.valid)
        empty = row.valid & (self.used(row) == 0) & (not self.is_likelihood)
        return state._replace(status=jnp.where(empty, Status.NON_FINITE, state.status))

    def quadratic(
        self,
        shared: Any,
        row: Row,
        settings: Settings,
        x: Array,
        pull: Pull | None = None,
        forward: Callable[[Array], Array] | None = None,
    ) -> Quadratic:
        """The cost near `x`. `forward` stands in for the chart."""

        def outputs(x: Array) -> Array:
            result, values = self.outputs(shared, row, (forward or self.chart.forward)(x))
            if pull is None:
                return result
            stretch = pull.stiffness * (values[pull.entry] - pull.target)
            return result + stretch**2 / 2 if self.is_likelihood else jnp.append(result, stretch)

        if self.is_likelihood:
            gradient, hessian, value = self.derivatives.derive(
                self.derivatives.sloped(lambda x: outputs(x)[0]), x
            )
            return Spectral(self.algebra.eps).build(2 * value, gradient, hessian)
        residuals, columns, _ = self.derivatives.derive(lambda x: (outputs(x), ()), x)
        cost = jnp.sum(residuals**2)
        if self.loss is not None:
            cost, slopes, curvatures = self.robust(row, settings, residuals)
            # The gradient stays exact; the floor keeps outliers from bending the cost downwards.
            weights = jnp.sqrt(jnp.maximum(curvatures, 0.1 * slopes))
            columns, residuals = columns * weights, residuals * slopes / or_one(weights)
        found: Quadratic = self.algebra.build(cost, jnp.concatenate([columns, residuals[None]]))
        return found

    def robust(self, row: Row, settings: Settings, residuals: Array) -> tuple[Any, Any, Any]:
        """The robust cost, and the slope and curvature of the loss at each residual."""
        assert self.loss is not None
        scale = settings.loss_scale / (1 if row.unit is None else row.unit)
        losses, slopes, curvatures = self.loss((residuals / scale) ** 2)
        return scale**2 * jnp.sum(losses), slopes, curvatures

    def jacobian(self, shared: Any, row: Row, x: Array) -> tuple[Array, Array]:
        """The residuals at `x`, and the columns of their Jacobian."""

        def residuals(x: Array) -> Any:
            return self.outputs(shared, row, self.chart.forward(x))[0], ()

        return self.derivatives.derive(residuals, x)[:2]
