"""Standard errors of any quantity, from its gradient and a factor of the covariance."""

from typing import NamedTuple

from leafwise.solvers import Array, Curvature, anywhere, cancellation, matmul, namespace, norm


class CovarianceFactor(NamedTuple):
    """The uncertainty of a vector of quantities. Any leading axes are those of a batch.

    Attributes:
        factor: How each moves along each direction. The covariance is the product of the
            determined columns with their transpose.
        kinds: The `Curvature` of each direction.
        at_bound: Which quantities depend only on entries that lie on a bound.
    """

    factor: Array
    kinds: Array
    at_bound: Array

    def through(self, jacobian: Array) -> "CovarianceFactor":
        """The uncertainty of quantities that have these derivatives with respect to ours."""
        xp, factor = namespace(jacobian), matmul(jacobian, self.factor)
        # A combination is determined where its movements along a flat direction cancel.
        sizes = matmul(xp.abs(jacobian), xp.abs(self.factor))
        cancels = xp.abs(factor) <= cancellation(xp.finfo(jacobian.dtype).eps) * sizes
        factor = xp.where(cancels & ~self._is(Curvature.DETERMINED), 0, factor)
        reads = jacobian != 0
        at_bound = reads.any(axis=-1) & (~reads | self.at_bound[..., None, :]).all(axis=-1)
        return CovarianceFactor(factor, self.kinds, at_bound)

    def undetermined(self) -> Array:
        """Which quantities move along a flat direction."""
        return self._moves_along(Curvature.FLAT) & ~self.at_bound

    def errors(self) -> Array:
        """Standard errors: infinite if undetermined, and NaN on a bound or where there are none."""
        xp = namespace(self.factor)
        errors = norm(xp.where(self._is(Curvature.DETERMINED), self.factor, 0), axis=-1)
        errors = xp.where(self.at_bound | self._moves_along(Curvature.DOWNHILL), xp.nan, errors)
        return xp.where(self.undetermined(), xp.inf, errors)

    def _is(self, kind: Curvature) -> Array:
        is_of_kind: Array = self.kinds[..., None, :] == kind
        return is_of_kind

    def _moves_along(self, kind: Curvature) -> Array:
        return anywhere(self._is(kind) & (abs(self.factor) > 0), axis=-1)
