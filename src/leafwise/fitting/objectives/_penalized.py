"""Least squares with priors, in which the data count as much as their noise says.

The cost is -2 log of the posterior. With `S` the data's sum of squares and `P` the priors' cost,
it is `S / variance + P` where the variance of a residual is given. Where each fit estimates its
own, it is `dof log S + P`, whose gradient is that of the first at `variance = S / dof`. The same
holds for Gauss and Newton's `H`, so its inverse is the covariance with no further scaling.

The trace gives the data's residuals and then the tail that `Priors.appended` describes. A formula
here turns the last number of that tail into the degrees of freedom.
"""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.fitting.objectives._least_squares import (
    LeastSquares,
    _Gram,
    _products,
    _reweighted,
    _Tall,
    _Triangle,
    _widened,
    _with_cost,
)
from leafwise.fitting.objectives._losses import LOSSES
from leafwise.fitting.objectives._objective import Formula, Reduction, Row, Rows
from leafwise.solvers import (
    Array,
    CostKind,
    Orthogonal,
    Quadratic,
    WeighedSquares,
    finite_or_zero,
    namespace,
)

TAIL_NUMBERS = 3
"""The priors' cost, the given variance and the degrees of freedom end the tail."""


def _outputs(row: Row, x: jax.Array) -> jax.Array:
    outputs = row.with_priors(row.chart.forward(x))
    dof = jnp.maximum(row.used - len(x) + outputs[-1:], 1)
    return jnp.concatenate([outputs[:-1], dof])


def _expansion(row: Row, x: jax.Array) -> list[jax.Array]:
    outputs, columns, _ = row.derivatives.columns(lambda x: (_outputs(row, x), ()), x)
    return [jnp.concatenate([columns, outputs[None]])]


def _values(row: Row, x: jax.Array) -> list[jax.Array]:
    return [_outputs(row, x)[None]]


class _Parts(NamedTuple):
    """An expansion, taken apart."""

    data: Array
    priors: Array
    prior_cost: Array
    variance: Array
    dof: Array

    @classmethod
    def of(cls, expansion: Array, terms: int) -> "_Parts":
        numbers = (_widened(expansion[..., -1, i]) for i in range(-TAIL_NUMBERS, 0))
        data, priors = expansion[..., :terms], expansion[..., terms:-TAIL_NUMBERS]
        return cls(_widened(data), _widened(priors), *numbers)

    def weighed(self, squares: Array, is_estimated: bool) -> tuple[Array, Array]:
        """The weight of the data's squares, as a matrix would take it, and the whole cost."""
        if not is_estimated:
            return 1 / self.variance[..., None, None], squares / self.variance + self.prior_cost
        # An exact fit would have no finite cost or weight.
        squares = squares + np.finfo(squares.dtype).tiny ** 0.75
        cost = self.dof * namespace(squares).log(squares) + self.prior_cost
        return (self.dof / squares)[..., None, None], cost


@dataclasses.dataclass(frozen=True)
class _WeighedGram:
    """The bordered `H`. The data are summed before they are weighed, which takes one pass."""

    terms: int
    loss: str
    is_estimated: bool
    is_pointwise: ClassVar[bool] = True

    def __call__(self, expansion: Array, scale: Array, /, *, shards: int) -> Array:
        parts = _Parts.of(expansion, self.terms)
        data = _Gram(self.loss)(parts.data, scale, shards=shards)
        weight, cost = parts.weighed(data[..., -1, -1], self.is_estimated)
        return _with_cost(data * weight + _products(parts.priors), cost)


@dataclasses.dataclass(frozen=True)
class _Stacked:
    """A plain reduction of the weighed data and the priors. The last setting scales the loss."""

    terms: int
    loss: str
    is_estimated: bool
    plain: Reduction
    is_pointwise: ClassVar[bool] = False

    def __call__(self, expansion: Array, settings: Array, /, *, shards: int) -> Array:
        xp, parts = namespace(expansion), _Parts.of(expansion, self.terms)
        data, squares = parts.data, (parts.data[..., -1, :] ** 2).sum(axis=-1)
        if self.loss != "linear":
            scale = settings if settings.ndim == squares.ndim else settings[..., -1]
            data, squares = _reweighted(data, self.loss, scale)
        weight, cost = parts.weighed(squares, self.is_estimated)
        stacked = xp.concatenate([data * xp.sqrt(weight), parts.priors], axis=-1)
        return _with_cost(self.plain(stacked, settings, shards=1), cost)


@dataclasses.dataclass(frozen=True)
class PenalizedSquares(LeastSquares):
    """What `fit` minimises if it has priors.

    Attributes:
        is_pooled: Whether the rows make one fit. Their costs must then add, so an estimated
            variance is given to them, and found by fitting again.
    """

    is_pooled: bool = False

    kind: ClassVar[CostKind] = WeighedSquares()

    @property
    def of_data(self) -> LeastSquares:
        """The same with no priors."""
        return LeastSquares(self.terms, self.loss, self.loss_scale, self.scale_errors, self.omits)

    @property
    def is_logarithmic(self) -> bool:
        """Whether each fit estimates its own variance."""
        return self.scale_errors and not self.is_pooled

    def _stacked(self, plain: Reduction) -> _Stacked:
        return _Stacked(self.terms, self.loss, self.is_logarithmic, plain)

    @property
    def normal_formula(self) -> Formula:
        reduction = _WeighedGram(self.terms, self.loss, self.is_logarithmic)
        return Formula(_expansion, reduction=reduction)

    def jacobian(self, data: Rows, rows: Array, x: Array) -> Array:
        formula = Formula(_expansion, reduction=self._stacked(_Tall("linear")))
        scale = np.full(len(rows), self.loss_scale)
        return data.bordered(formula, rows, x, scale, is_symmetric=False)

    def cost(self, data: Rows, rows: Array, x: Array) -> Array:
        settings = np.array([[1.0], [self.loss_scale]]).repeat(len(rows), axis=1)
        formula = Formula(_values, reduction=self._stacked(_Triangle("linear")))
        costs: Array = data.run(formula, rows, x, settings)[0][0, 0]
        return costs

    def accurate(self, data: Rows, rows: Array, x: Array) -> Quadratic:
        settings = np.append(~data.held, [1, self.loss_scale])[:, None].repeat(len(rows), axis=1)
        formula = Formula(_expansion, reduction=self._stacked(_Triangle("linear")))
        return Orthogonal.quadratic(data.bordered(formula, rows, x, settings, is_symmetric=False))

    def is_out_of_range(self, cost: Array, least: float) -> Array:
        return np.zeros(cost.shape, bool)  # it has no unit

    def sandwich_terms(self, data: Rows, rows: Array, x: Array) -> tuple[Array, Array, Array]:
        """A prior is a measurement that no loss bends, and whose variance is known."""
        expansion = data.run(Formula(_expansion, is_long=True), rows, x)[0]
        parts = _Parts.of(finite_or_zero(expansion), self.terms)
        residuals = parts.data[:, -1]
        losses, slopes, curvatures = LOSSES[self.loss]((residuals / self.loss_scale) ** 2)
        weight = parts.weighed(self.loss_scale**2 * losses.sum(axis=1), self.is_logarithmic)[0]
        jacobian = np.concatenate([parts.data * np.sqrt(weight), parts.priors], axis=-1)[:, :-1]
        ones = np.ones(parts.priors[:, -1].shape)
        # This undoes what `error_size` allows for the degrees of freedom that the data have lost.
        known = ones if self.is_pooled else ones * (parts.dof / (parts.dof + len(x)))[:, None]
        scores = weight[:, 0] * (slopes * residuals) ** 2
        return jacobian.mT, np.hstack([curvatures, ones]), np.hstack([scores, known])

    def error_size(
        self, cost: Array, used: Array, dof: Array | None, residual_scale: Array
    ) -> Array:
        assert dof is not None
        if self.is_robust:
            return super().error_size(cost, used, dof, residual_scale)
        return np.where((dof > 0) | (not self.scale_errors), 1.0, np.nan)

    def variance(self, cost: Array, dof: Array | None) -> Array:
        assert dof is not None
        return np.where((dof > 0) | (not self.scale_errors), np.ones_like(cost), np.nan)

    def prior_cost(self, outputs: jax.Array) -> jax.Array:
        """That of the priors, from the outputs of the trace."""
        return outputs[-TAIL_NUMBERS]

    def squares(self, cost: Array, used: Array, coordinates: int, variance: float) -> Array:
        """The data's sum of squares, from the cost less that of the priors."""
        if self.is_logarithmic:
            squares: Array = np.exp(cost / np.maximum(used - coordinates, 1))
            return squares
        return np.maximum(cost, 0) * variance
