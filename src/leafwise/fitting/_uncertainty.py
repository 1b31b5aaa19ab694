"""Standard errors of any quantity, from its gradient and a factor of the covariance."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from leafwise.fitting._quadratic import DETERMINED, DOWNHILL, FLAT, dot, norm
from leafwise.params import float_info

Array = jax.Array


class Spread(NamedTuple):
    """The uncertainty of a vector of quantities.

    Attributes:
        factor: How each moves along each direction. The covariance is the product of the
            determined columns with their transpose.
        kinds: The kind of each direction.
        at_bound: Which quantities depend only on entries that lie on a bound.
    """

    factor: Array
    kinds: Array
    at_bound: Array

    def through(self, jacobian: Array) -> "Spread":
        """The uncertainty of quantities that have these derivatives with respect to ours."""
        factor, sizes = dot(jacobian, self.factor), dot(jnp.abs(jacobian), jnp.abs(self.factor))
        # A combination is determined where its movements along a flat direction cancel.
        cancels = jnp.abs(factor) <= float(float_info(factor.dtype).eps) ** 0.4 * sizes
        factor = jnp.where(cancels & (self.kinds != DETERMINED), 0, factor)
        reads = jacobian != 0
        at_bound = jnp.any(reads, axis=-1) & jnp.all(~reads | self.at_bound, axis=-1)
        return Spread(factor, self.kinds, at_bound)

    def undetermined(self) -> Array:
        """Which quantities move along a flat direction."""
        return self._moves_along(FLAT) & ~self.at_bound

    def errors(self) -> Array:
        """Standard errors: infinite if undetermined, and NaN on a bound or where there are none."""
        errors = norm(jnp.where(self.kinds == DETERMINED, self.factor, 0))
        errors = jnp.where(self.at_bound | self._moves_along(DOWNHILL), jnp.nan, errors)
        return jnp.where(self.undetermined(), jnp.inf, errors)

    def _moves_along(self, kind: int) -> Array:
        return jnp.any((self.kinds == kind) & (jnp.abs(self.factor) > 0), axis=-1)


def sandwiched(factor: Array, kinds: Array, columns: Array, scores: Any, curvatures: Any) -> Array:
    """A factor of Huber's covariance `A^-1 B A^-1` for a robust loss.

    `A` and `B` weight the Jacobian's rows by the loss's curvatures and squared scores. They are
    formed along the directions in `factor`, where they are well conditioned.
    """
    determined = kinds == DETERMINED
    whitened = dot(jnp.where(determined, factor, 0).T, columns)
    padding = jnp.diag(~determined).astype(factor.dtype)
    bread = dot(whitened * curvatures, whitened.T) + padding
    tall = jnp.concatenate([(whitened * scores).T, padding])
    root = jnp.linalg.solve(bread, jnp.linalg.qr(tall, "r").T)
    return jnp.where(determined, dot(jnp.where(determined, factor, 0), root), factor)
