"""A sum of squares and its derivatives, for use inside a trace."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.extend import core

from leafwise.errors import LeafwiseError, LeafwiseTypeError
from leafwise.fitting.objectives import Derivatives, LeastSquares, Mode, plain_quadratic
from leafwise.params import Chart, float_info
from leafwise.solvers import Orthogonal, Quadratic, matmul

T = TypeVar("T")


class Residuals(NamedTuple):
    """A problem without its data, which may be tracers and so must not be kept."""

    jaxpr: core.Jaxpr
    chart: Chart
    dtype: jnp.dtype
    algebra: Orthogonal


class TracedCost(NamedTuple):
    """The cost of one fit, whose residuals are divided by `unit` to keep their squares in range.

    Coordinates and sums are in the widest float at hand, whatever the function computes in.
    """

    function: Residuals
    data: Sequence[jax.Array]
    unit: jax.Array

    def entries(self, x: jax.Array) -> jax.Array:
        """The free entries at coordinates `x`."""
        return jnp.asarray(self.function.chart.forward(x.astype(self.function.dtype)))

    def rounded(self, x: jax.Array) -> jax.Array:
        """The point that the function really sees. XLA may drop a cast there and back."""
        kind = float_info(self.function.dtype)
        return jax.lax.reduce_precision(x, kind.nexp, kind.nmant)

    def residuals(self, x: jax.Array) -> jax.Array:
        """The residuals as one vector."""
        return self._own_residuals(x).astype(float) / self.unit

    def at(self, x: jax.Array) -> jax.Array:
        """The sum of their squares."""
        return jnp.sum(self.residuals(x) ** 2)

    def quadratic(self, x: jax.Array) -> Quadratic:
        """The quadratic as `Orthogonal` holds it."""

        def expansion(derivatives: Derivatives) -> jax.Array:
            residuals, columns, _ = derivatives.columns(
                lambda x: (self._own_residuals(x), ()), x.astype(self.function.dtype)
            )
            return jnp.concatenate([columns, residuals[None]])

        return plain_quadratic(self.differentiated(expansion, LeastSquares.modes), self.unit)

    def slope(self, derivatives: Derivatives, x: jax.Array, axes: jax.Array) -> jax.Array:
        """Half the gradient along each column of `axes`, and then half the cost."""
        gradient, half = derivatives.gradient(lambda x: self.at(x) / 2, x)
        # A coordinate that no axis moves may have an infinite slope.
        return jnp.append(matmul(jnp.where(axes.any(axis=1), gradient, 0), axes), half)

    def slope_derivatives(
        self,
        moved: Callable[[jax.Array], tuple["TracedCost", jax.Array]],
        size: int,
        axes: jax.Array,
    ) -> jax.Array:
        """The Jacobian of `slope` by a vector of this size, at zero.

        `moved` gives the cost and the point for each value of the vector.
        """

        def jacobian(derivatives: Derivatives) -> jax.Array:
            def slope(change: jax.Array) -> tuple[jax.Array, tuple[()]]:
                cost, x = moved(change)
                return cost.slope(derivatives, x, axes), ()

            return derivatives.columns(slope, jnp.zeros(size))[1].T

        return self.differentiated(jacobian, (Mode.REVERSE, Mode.FORWARD_TWICE))

    def differentiated(self, formula: Callable[[Derivatives], T], modes: Sequence[Mode]) -> T:
        """A formula, in the first of these modes that the function supports.

        Zero times infinity is always zero, since a trace cannot wait to see whether that arises.
        """
        failures, function = [], self.function
        for mode in modes:
            derivatives = Derivatives(mode, True, function.algebra.eps, function.chart.curved, None)
            try:
                # Under a jit of its own, an attempt that fails leaves nothing in the outer trace.
                found: T = jax.jit(functools.partial(formula, derivatives))()
            except LeafwiseError:
                raise
            except (TypeError, ValueError, NotImplementedError, RuntimeError) as error:
                failures.append(error)
            else:
                return found
        reason = str(failures[0]).partition("\n")[0]
        raise LeafwiseTypeError(
            f"solve needs two derivatives of the function, which JAX cannot take: {reason}\n"
            "Write that step with jax.numpy, or give it a jax.custom_jvp whose rule JAX can "
            "differentiate. fit needs only one."
        ) from failures[0]

    def _own_residuals(self, x: jax.Array) -> jax.Array:
        outputs = jax.core.eval_jaxpr(self.function.jaxpr, [], self.entries(x), *self.data)
        return jnp.asarray(outputs[0])
