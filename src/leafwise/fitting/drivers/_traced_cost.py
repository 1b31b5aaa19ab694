"""The cost of one fit inside a trace, conditioned as `CostFunction` conditions it on the host."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np
from jax.extend import core

from leafwise.errors import LeafwiseError, LeafwiseTypeError
from leafwise.fitting.objectives import Derivatives, LeastSquares, Mode, plain_quadratic
from leafwise.params import Chart, float_info
from leafwise.programs import meeting_order, split
from leafwise.solvers import (
    MAX_ABSCISSAE,
    PLACES,
    Array,
    CostTolerances,
    Geometry,
    Orthogonal,
    Quadratic,
    State,
    StoppingCriteria,
    SumOfSquares,
    choose,
    falls_to_bounds,
    from_jax,
    is_finite,
    is_steep,
    jnp,
    just_inside,
    matmul,
    to_jax,
)

T = TypeVar("T")


class Residuals(NamedTuple):
    """A problem without its data, which may be tracers and so must not be kept."""

    jaxpr: core.Jaxpr
    chart: Chart
    dtype: np.dtype[Any]
    algebra: Orthogonal

    def entries(self, x: Array) -> Array:
        """The free entries at coordinates `x`."""
        return jnp.asarray(self.chart.forward(to_jax(x.astype(self.dtype))))

    def at(self, x: Array, data: Sequence[Array]) -> Array:
        """The residuals as one vector, in the function's own dtype."""
        return jnp.asarray(jax.core.eval_jaxpr(self.jaxpr, [], self.entries(x), *data)[0])

    def differentiated(
        self, formula: Callable[..., T], modes: Sequence[Mode], *like: Any
    ) -> Callable[..., T]:
        """A formula in the first of these modes that the function supports, traced only once.

        Zero times infinity is always zero, since a trace cannot wait to see whether that arises.
        """
        failures = []
        for mode in modes:
            derivatives = Derivatives(mode, True, self.algebra.eps, self.chart.curved, None)
            found = jax.jit(functools.partial(formula, derivatives))
            try:
                found.eval_shape(*like)
            except LeafwiseError:
                raise
            except (TypeError, ValueError, NotImplementedError, RuntimeError) as error:
                failures.append(error)
            else:
                return found
        reason = str(failures[0]).partition("\n")[0]
        raise LeafwiseTypeError(
            f"solve needs a derivative of the function that JAX cannot take: {reason}\n"
            "Write that step with jax.numpy, or give it a jax.custom_jvp whose rule JAX can "
            "differentiate. Differentiating a solution takes two derivatives; fit needs only one."
        ) from failures[0]


class TracedCost(NamedTuple):
    """Coordinates and sums are in the widest float at hand, whatever the function computes in.

    Attributes:
        expansion: Gives the columns of the Jacobian and then the residuals, as rows.
        residual_scale: What the residuals are divided by, to keep their squares in range.
    """

    function: Residuals
    data: Sequence[Array]
    geometry: Geometry
    criteria: StoppingCriteria
    expansion: Callable[[Array], Array]
    residual_scale: Array

    @classmethod
    def of(
        cls,
        function: Residuals,
        data: Sequence[Array],
        geometry: Geometry,
        criteria: StoppingCriteria,
    ) -> "TracedCost":
        """That of these data, with residuals in their own unit."""

        def expansion(derivatives: Derivatives, x: Array) -> Array:
            residuals, columns, _ = derivatives.columns(
                lambda x: (function.at(from_jax(x), data), ()), to_jax(x.astype(function.dtype))
            )
            return jnp.concatenate([columns, residuals[None]]).astype(float)

        traced = function.differentiated(expansion, LeastSquares.modes, geometry.lower)
        return cls(function, data, geometry, criteria, traced, jnp.ones(()))

    def tolerances(self, state: State) -> CostTolerances:
        """The sizes of a change in cost that matter."""
        return SumOfSquares().tolerances(state, self.geometry, self.criteria)

    def inside(self, x: Array) -> Array:
        """The nearest point, or columns of them, that the function can be given."""
        kind, x = float_info(self.function.dtype), jnp.clip(x.T, *self.geometry[:2]).T
        # XLA may drop a cast there and back.
        return from_jax(jax.lax.reduce_precision(x, kind.nexp, kind.nmant))

    def residuals(self, x: Array) -> Array:
        """The residuals as one vector."""
        scaled: Array = self.function.at(x, self.data).astype(float) / self.residual_scale
        return scaled

    def value(self, x: Array) -> Array:
        """The cost at the nearest point that the function can be given."""
        return jnp.sum(self.residuals(self.inside(x)) ** 2)

    def gram(self, x: Array) -> Array:
        """The Gram matrix of `[J r]`."""
        rows = self.expansion(x) / self.residual_scale
        return jnp.asarray(matmul(rows, rows.T))

    def bordered(self, points: Array) -> Array:
        """That at each column, taken in turn so as to hold only one Jacobian."""
        return jnp.moveaxis(jax.lax.map(self.gram, points.T), 0, -1)

    def slope(self, points: Array) -> tuple[Array, Array]:
        """The cost and half its gradient at each column."""
        last = self.bordered(points)[-1]
        return last[-1], last[:-1]

    def quadratic(self, x: Array, like: Quadratic) -> Quadratic:
        """That at `x`, or just inside a steep bound. It is a loop so as to be compiled once."""
        geometry = self.geometry

        def is_wanted(carry: tuple[Array, Quadratic]) -> Array:
            tries, at = carry
            return jnp.asarray((tries == 0) | (tries == 1) & is_steep(at, x, geometry))

        def evaluate(carry: tuple[Array, Quadratic]) -> tuple[Array, Quadratic]:
            tries, at = carry
            point = jnp.where(tries == 0, x, just_inside(x, geometry, self.function.dtype))
            new = plain_quadratic(self.expansion(point), self.residual_scale)
            return tries + 1, choose((tries == 0) | falls_to_bounds(at, new, x, geometry), new, at)

        return jax.lax.while_loop(is_wanted, evaluate, (jnp.zeros((), int), like))[1]

    def suitable_scale(self, state: State) -> Array:
        """The scale to carry on with: the largest residual's, if squares have left their range."""
        underflow, eps = self.criteria.underflow, self.criteria.eps
        is_out_of_range = ~is_finite(state.at) | (state.at.cost < underflow / eps**4)
        largest = abs(self.function.at(state.x, self.data)).max().astype(float)
        # The Jacobian is divided by it too, and must stay in range.
        steepest = jnp.where(state.at.scale < jnp.inf, state.at.scale, 0).max()
        scale = jnp.maximum(largest, steepest * jnp.sqrt(underflow) * self.residual_scale)
        # A power of two rounds nothing.
        scale = from_jax(jax.lax.reduce_precision(scale, float_info(scale.dtype).nexp, 0))
        is_usable = (largest > 0) & jnp.isfinite(scale) & jnp.isfinite(1 / scale)
        return jnp.where(is_out_of_range & is_usable, scale, self.residual_scale)

    def abscissae(self) -> Array:
        """Quantiles of the first arrays that meet the coordinates, in case one is a position."""
        stages = split(self.function.jaxpr, [False] * len(self.data))
        data = [to_jax(array) for array in self.data]
        shared = [*data, *stages.shared(*(data[i] for i in stages.shared.shared))]
        met = (shared[stages.first.shared[i]] for i in meeting_order(stages.first.jaxpr))
        arrays = [a for a in met if a.size > 2 and getattr(a.dtype, "kind", "O") in "fiu"]
        found = [jnp.zeros(0)]
        for array in arrays[:MAX_ABSCISSAE]:
            ranks = np.linspace(0, array.size - 1, min(PLACES, array.size)).round().astype(int)
            found.append(jnp.sort(array.ravel(), stable=False)[ranks].astype(float))
        return jnp.concatenate(found)
