"""One fit as pure functions: prepare, evaluate, finish. Single and batched fits share them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.fitting._jaxprs import split
from leafwise.fitting._losses import LOSSES
from leafwise.fitting._problem import Problem
from leafwise.fitting._quadratic import (
    DETERMINED,
    DOWNHILL,
    Normal,
    Orthogonal,
    Quadratic,
    Spectral,
    or_one,
)
from leafwise.fitting._solver import Geometry, Settings, Solver, State, initial
from leafwise.fitting._status import NEEDS_ACCURACY, Status
from leafwise.fitting._uncertainty import Spread, sandwiched
from leafwise.params._bounds import just_inside
from leafwise.params._rules import BOX

Array = jax.Array

MAX_DENSE = 5000
"""The most coordinates for which a square matrix is formed."""

MODES = ("forward", "reverse", "forward twice", "differences")
"""Ways to get a Jacobian (the first two), or a Hessian, in order of preference."""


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


class Ending(NamedTuple):
    """Where a solver stopped.

    Attributes:
        free: Which coordinates could still move.
        pinned: Which lie on a bound, or at the edge of their bijector's domain.
        culprit: The coordinate that has run off, or -1.
    """

    x: Array
    at: Quadratic
    free: Array
    pinned: Array
    culprit: Array
    steps: Array
    status: Array


class Solution(NamedTuple):
    """The outcome of a fit. The vectors hold the free entries and then the tied ones.

    Attributes:
        cost: In units of `unit` squared.
        used: How many residuals counted.
        factor: With `kinds`, the `Spread` of the free entries.
    """

    values: Any
    at_bound: Any
    cost: Any
    unit: Any
    used: Any
    steps: Any
    status: Any
    culprit: Any
    errors: Any = None
    undetermined: Any = None
    factor: Any = None
    kinds: Any = None


class Objective:
    """A problem's mathematics. It holds none of the data, so that programs can be kept."""

    def __init__(self, problem: Problem, method: Method) -> None:
        self.method, self.dtype, self.eps = method, problem.dtype, problem.eps
        self.stages = split(problem.jaxpr, [leaf.axis is not None for leaf in problem.data])
        self.chart = chart = problem.selection.solver_chart
        self.is_likelihood, self.residuals = problem.outputs is None, problem.size
        self.loss = LOSSES[method.loss]
        eps = np.maximum(chart.per_coordinate(lambda block: block.eps.max()), self.eps)
        self.geometry = Geometry(
            eps.astype(self.dtype),
            any(block.family is BOX for block in chart.blocks) or method.holds,
            chart.curved,
            chart.logarithmic_below.astype(self.dtype),
            (chart.entry_of >= 0) & (chart.domain[1, chart.entry_of] == np.inf),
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
            gradient, hessian, value = self.derive(self.sloped(lambda x: outputs(x)[0]), x)
            return Spectral(self.algebra.eps).build(2 * value, gradient, hessian)
        residuals, columns, _ = self.derive(lambda x: (outputs(x), ()), x)
        cost = jnp.sum(residuals**2)
        if self.loss is not None:
            cost, slopes, curvatures = self._robust(row, settings, residuals)
            # The gradient stays exact; the floor keeps outliers from bending the cost downwards.
            weights = jnp.sqrt(jnp.maximum(curvatures, 0.1 * slopes))
            columns, residuals = columns * weights, residuals * slopes / or_one(weights)
        found: Quadratic = self.algebra.build(cost, jnp.concatenate([columns, residuals[None]]))
        return found

    def _robust(self, row: Row, settings: Settings, residuals: Array) -> tuple[Any, Any, Any]:
        assert self.loss is not None
        scale = settings.loss_scale / (1 if row.unit is None else row.unit)
        losses, slopes, curvatures = self.loss((residuals / scale) ** 2)
        return scale**2 * jnp.sum(losses), slopes, curvatures

    def sloped(self, scalar: Callable[[Array], Array]) -> Callable[[Array], tuple[Array, Array]]:
        """The function that gives a scalar function's gradient, and then its value."""
        derive: Any = jax.jacfwd if self.method.mode == "forward twice" else jax.grad
        both: Callable[[Array], tuple[Array, Array]] = derive(
            lambda x: (scalar(x),) * 2, has_aux=True
        )
        return both

    def linearize(self, function: Callable[[Array], Any], x: Array) -> tuple[Array, Any, Any]:
        """For a function that returns a vector and something more: both, and `J` between them.

        In reverse mode it is the transpose of `J`, which for a Hessian is the same.
        """
        if self.method.mode in ("forward", "forward twice"):
            result, linear, more = jax.linearize(function, x, has_aux=True)
            # Otherwise XLA recomputes each sine and cosine for every column of the Jacobian.
            return result, jax.lax.optimization_barrier(linear), more
        if self.method.mode == "reverse":
            result, pull_back, more = jax.vjp(function, x, has_aux=True)
            return result, lambda v: pull_back(v)[0], more
        sizes = jnp.where(self.chart.curved | (x == 0), 1, jnp.abs(x))

        def difference(v: Array) -> Any:
            width = self.eps ** (1 / 3) / or_one(jnp.max(jnp.abs(v) / sizes))
            ends = jax.lax.map(lambda x: function(x)[0], jnp.stack([x + width * v, x - width * v]))
            return (ends[0] - ends[1]) / (2 * width)

        result, more = function(x)
        return result, difference, more

    def derive(self, function: Callable[[Array], Any], x: Array) -> tuple[Array, Array, Any]:
        """The same, with the columns of `J` as the rows of an array."""
        result, linear, more = self.linearize(function, x)
        if self.method.mode == "reverse":
            return result, _over_basis(linear, result).T, more
        return result, _over_basis(linear, x), more

    def jacobian(self, shared: Any, row: Row, x: Array) -> tuple[Array, Array]:
        """The residuals at `x`, and the columns of their Jacobian."""
        return self.derive(lambda x: (self.outputs(shared, row, self.chart.forward(x))[0], ()), x)[
            :2
        ]

    def ending(self, row: Row, settings: Settings, state: State) -> Ending:
        """What `finish` needs of a solver's last state."""
        solver = self.solver(row, settings)
        lost = solver.lost(state)
        edge = solver.at_edge(state) & ~lost & (self.chart.entry_of >= 0)
        pinned = (state.x <= settings.lower) | (state.x >= settings.upper) | edge
        culprit = jnp.where(jnp.any(lost), jnp.argmax(lost), -1).astype(jnp.int32)
        free = ~pinned & ~solver.at_edge(state)
        at = state.at
        if not self.is_likelihood:
            at = at._replace(scale=jnp.where(solver.drowned(state), 0, at.scale))
        return Ending(state.x, at, free, pinned, culprit, state.steps, state.status)

    def finish(
        self, shared: Any, row: Row, settings: Settings, end: Ending, start: Any
    ) -> Solution:
        """Physical values, flags and errors. `start` is returned where the fit never began."""
        status, culprit = end.status, end.culprit
        began = (status != Status.INVALID_START) & (status != Status.NON_FINITE)
        entries = jnp.where(began, self.chart.forward(end.x), start)
        if self.is_likelihood and end.at.matrix is not None:
            directions, kinds = self.algebra.whiten(end.at, end.free)
            saddle = (status == Status.CONVERGED) & jnp.any(kinds == DOWNHILL)
            steepest = jnp.argmax(jnp.abs(directions[:, 0]) * or_one(end.at.scale))
            status = jnp.where(saddle, Status.SADDLE, status)
            culprit = jnp.where(saddle, steepest, culprit).astype(jnp.int32)

        def reported(entries: Array) -> Array:
            return self.outputs(shared, row, entries)[1]

        values, pinned = reported(entries), end.pinned & began
        cost = jnp.where(began, end.at.cost / 2 if self.is_likelihood else end.at.cost, jnp.nan)
        if isinstance(self.algebra, Normal):
            condition = jnp.sum((self.algebra.whiten(end.at)[0] * end.at.scale[:, None]) ** 2)
            overflowed = (status == Status.NON_FINITE) & jnp.isfinite(end.at.cost)
            unsure = (began & ~(condition < self.algebra.most_condition)) | overflowed
            status = jnp.where(unsure, NEEDS_ACCURACY, status)
        unit = jnp.ones((), self.dtype) if row.unit is None else row.unit
        steps = jnp.maximum(end.steps, 0)
        found = Solution(values, None, cost, unit, self.used(row), steps, status, culprit)
        count = len(entries)
        if not self.method.errors:
            return found._replace(at_bound=self._at_bound(reported, entries, pinned, len(values)))

        spread = Spread(*self._factor(shared, row, settings, end), pinned)
        spread = spread._replace(
            factor=jnp.where(began, spread.factor, jnp.nan),
            kinds=jnp.where(began, spread.kinds, DETERMINED).astype(jnp.int8),
        )
        if not self.chart.is_flat:
            spread = spread.through(jax.jacfwd(self.chart.forward)(end.x))
        every = spread
        if len(values) > count:
            tied = spread.through(jax.jacfwd(lambda e: reported(e)[count:])(entries))
            joined = [jnp.concatenate([spread[i], tied[i]]) for i in (0, 2)]
            every = Spread(joined[0], spread.kinds, joined[1])
        return found._replace(
            at_bound=every.at_bound,
            errors=every.errors(),
            undetermined=every.undetermined(),
            factor=spread.factor,
            kinds=spread.kinds,
        )

    def _at_bound(self, reported: Any, entries: Array, pinned: Array, size: int) -> Array:
        """Which entries are on a bound, in memory linear in their number."""
        count, own = len(entries), self.chart.entry_of >= 0
        if not own.all() or count != self.chart.size:
            pinned = jnp.zeros(count, bool).at[self.chart.entry_of[own]].set(pinned[own])
        if size == count:
            return pinned
        mix = 1 + jnp.sin(jnp.arange(count, dtype=self.dtype)) / 2
        moves = [jax.jvp(reported, [entries], [mix * on])[1] != 0 for on in (pinned, ~pinned)]
        return jnp.asarray(moves[0] & ~moves[1])

    def _factor(self, shared: Any, row: Row, settings: Settings, end: Ending) -> tuple[Any, Any]:
        """The directions of the covariance in coordinates, and their kinds."""
        at = end.at
        if self.is_likelihood:
            if not self.chart.is_flat:
                # Where a gradient remains, as on a bound, a bijector adds curvature of its own.
                entries, linear = jax.linearize(self.chart.forward, end.x)
                at = self.quadratic(
                    shared, row, settings, end.x, forward=lambda x: entries + linear(x - end.x)
                )
            return tuple(self.algebra.whiten(at))
        factor, kinds = self.algebra.whiten(at)
        used = self.used(row).astype(self.dtype)
        dof = jnp.where(used > self.chart.size, used - self.chart.size, jnp.nan)
        if self.loss is not None:
            residuals, columns = self.jacobian(shared, row, end.x)
            _, slopes, curvatures = self._robust(row, settings, residuals)
            factor = sandwiched(factor, kinds, columns, slopes * residuals, curvatures)
            size = jnp.sqrt(used / dof)
        elif self.method.scale_errors:
            size = jnp.sqrt(at.cost / dof)
        else:
            size = jnp.ones((), self.dtype) if row.unit is None else 1 / row.unit
        return jnp.where(kinds == DETERMINED, factor * size, factor), kinds


def _over_basis(linear: Callable[[Array], Array], like: Array) -> Array:
    """A function of each unit vector. A bounded number run at once, which bounds the memory."""
    size = len(like)
    if size <= 64:
        return jax.vmap(linear)(jnp.eye(size, dtype=like.dtype))
    blocks = -(-size // 64)
    width = -(-size // blocks)
    places = jnp.arange(blocks * width).reshape(blocks, width)
    each = jax.vmap(lambda i: linear((jnp.arange(size) == i).astype(like.dtype)))
    return jnp.asarray(jax.lax.map(each, places).reshape(blocks * width, -1)[:size])
