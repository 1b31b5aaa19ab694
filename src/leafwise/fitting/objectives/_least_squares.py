"""The sum of squared residuals, perhaps under a robust loss."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.fitting.objectives._derivatives import Mode
from leafwise.fitting.objectives._losses import LOSSES
from leafwise.fitting.objectives._objective import Formula, Remainder, Row, Rows
from leafwise.solvers import (
    Array,
    CostKind,
    Curvature,
    Eigenbasis,
    Orthogonal,
    Quadratic,
    SumOfSquares,
    finite_or_zero,
    is_noise,
    lanes_first,
    lanes_last,
    matmul,
    namespace,
    or_one,
)
from leafwise.tree import quoted

LEAST_CURVATURE = 0.1
"""The least weight of a residual under a robust loss, as a share of the loss's slope. Without it
outliers would bend the cost downwards. The gradient stays exact."""

JACOBIAN_BYTES = 2**22
"""How much of the Jacobians of a batch is held at once."""


def _expansion(row: Row, x: jax.Array) -> list[jax.Array]:
    """The columns of the Jacobian and then the residuals, as the rows of one array."""
    residuals, columns, _ = row.derivatives.columns(lambda x: (row.at(x), ()), x)
    return [jnp.concatenate([columns, residuals[None]])]


def _residuals(row: Row, x: jax.Array) -> list[jax.Array]:
    return [row.at(x)[None]]


def _pieces(count: int, entries: int) -> Iterator[slice]:
    width = max(1, JACOBIAN_BYTES // (8 * entries))
    return (slice(start, start + width) for start in range(0, count, width))


def _widened(expansion: Array) -> Array:
    """In the widest float at hand, where squares of float32 neither round nor leave the range."""
    if isinstance(expansion, jax.Array):
        return expansion.astype(float)
    return np.asarray(expansion, float)


def _reweighted(expansion: Array, loss: str, scale: Array) -> tuple[Array, Array]:
    """The expansion whose plain least squares matches a robust loss here, and the robust cost."""
    xp, residuals = namespace(expansion), expansion[..., -1:, :]
    losses, slopes, curvatures = LOSSES[loss]((residuals / scale[..., None, None]) ** 2)
    weights = xp.sqrt(xp.maximum(curvatures, LEAST_CURVATURE * slopes))
    parts = expansion[..., :-1, :] * weights, residuals * slopes / or_one(weights)
    return xp.concatenate(parts, axis=-2), scale**2 * losses[..., 0, :].sum(axis=-1)


def _with_cost(matrix: Array, cost: Array) -> Array:
    """The matrix with the cost as its last entry."""
    is_last_row, is_last_column = (np.arange(n) == n - 1 for n in matrix.shape[-2:])
    corner = is_last_row[:, None] & is_last_column
    return namespace(matrix).where(corner, cost[..., None, None], matrix)


@dataclasses.dataclass(frozen=True)
class _Gram:
    """`[J | r]' [J | r]`, given the scale of the loss."""

    loss: str
    is_pointwise: ClassVar[bool] = True

    def __call__(self, expansion: Array, scale: Array, /, *, shards: int) -> Array:
        expansion = _widened(expansion)
        if self.loss == "linear":
            return _products(expansion)
        expansion, cost = _reweighted(expansion, self.loss, scale)
        return _with_cost(_products(expansion), cost)


def _products(rows: Array) -> Array:
    if isinstance(rows, jax.Array):
        return matmul(rows, rows.mT)
    # NumPy sends a matrix times its own transpose to syrk, which is slow for a few long rows.
    square = np.empty((*rows.shape[:-1], rows.shape[-2]))
    np.matmul(rows[..., :-1, :], rows.mT, out=square[..., :-1, :])
    np.matmul(rows[..., -1:, :], rows.mT, out=square[..., -1:, :])
    return square


@dataclasses.dataclass(frozen=True)
class _Triangle:
    """The triangular factor of `[J | r]`, given a weight for each column and the loss's scale."""

    loss: str
    is_pointwise: ClassVar[bool] = False

    def __call__(self, expansion: Array, settings: Array, /, *, shards: int) -> Array:
        xp, weights, scale = namespace(expansion), settings[..., :-1, None], settings[..., -1]
        expansion = xp.where(weights > 0, _widened(expansion) * weights, 0)
        cost = (expansion[..., -1, :] ** 2).sum(axis=-1)
        if self.loss != "linear":
            expansion, cost = _reweighted(expansion, self.loss, scale)
        *lanes, width, length = expansion.shape
        tall = expansion.mT
        if shards > 1 and length % shards == 0:
            # Each device factors its own rows, so that only triangles travel.
            tall = xp.linalg.qr(tall.reshape(shards, -1, width), "r").reshape(-1, width)
        if tall.shape[-2] < width:
            tall = xp.concatenate([tall, xp.zeros((*lanes, width, width), tall.dtype)], axis=-2)
        return _with_cost(xp.linalg.qr(tall, "r"), cost)


@dataclasses.dataclass(frozen=True)
class _Tall:
    """`[J | r]` itself, above a row that ends in the cost, given the scale of the loss."""

    loss: str
    is_pointwise: ClassVar[bool] = False

    def __call__(self, expansion: Array, scale: Array, /, *, shards: int) -> Array:
        xp, expansion = namespace(expansion), _widened(expansion)
        cost = (expansion[..., -1, :] ** 2).sum(axis=-1)
        if self.loss != "linear":
            expansion, cost = _reweighted(expansion, self.loss, scale)
        last = xp.where(np.arange(expansion.shape[-2])[::-1] == 0, cost[..., None, None], 0)
        return xp.concatenate([expansion.mT, last], axis=-2)


def plain_quadratic(expansion: Array, residual_scale: Array) -> Quadratic:
    """The quadratic of one fit with no robust loss, from the Jacobian's columns and residuals."""
    settings = namespace(expansion).ones(len(expansion) + 1) / residual_scale
    return Orthogonal.quadratic(_Triangle("linear")(expansion, settings, shards=1))


@dataclasses.dataclass(frozen=True)
class LeastSquares:
    """The options of `fit`, for a function that returns `terms` residuals."""

    terms: int
    loss: str
    loss_scale: float
    scale_errors: bool
    omits: bool

    kind: ClassVar[CostKind] = SumOfSquares()
    # A Jacobian is always exact.
    modes: ClassVar[Sequence[Mode]] = (Mode.FORWARD, Mode.REVERSE)
    cost_share: ClassVar[float] = 1.0
    is_cheap: ClassVar[bool] = True

    @property
    def most_variance(self) -> float:
        return self.loss_scale * self.loss_scale if self.is_robust else np.inf

    @property
    def name(self) -> str:
        return "Sum of squares" if self.loss == "linear" else f"Cost ({self.loss})"

    @property
    def _is_scaled(self) -> bool:
        return self.scale_errors and self.loss == "linear"

    def expansion(self, data: Rows, rows: Array, x: Array) -> Array:
        """The columns of the Jacobian and then the residuals, with the lanes first."""
        return data.run(Formula(_expansion, is_long=True), rows, x)[0]

    @property
    def normal_formula(self) -> Formula:
        return Formula(_expansion, reduction=_Gram(self.loss))

    @property
    def normal_settings(self) -> tuple[float, ...]:
        return (self.loss_scale,)

    def normal(self, data: Rows, rows: Array, x: Array) -> Array:
        scale = np.full(len(rows), self.loss_scale)
        return data.bordered(self.normal_formula, rows, x, scale, is_symmetric=True)

    def jacobian(self, data: Rows, rows: Array, x: Array) -> Array:
        """The `[J | r]` whose square is `normal`, above a row that ends in the cost."""
        formula, scale = Formula(_expansion, reduction=_Tall(self.loss)), self.loss_scale
        return data.bordered(formula, rows, x, np.full(len(rows), scale), is_symmetric=False)

    def cost(self, data: Rows, rows: Array, x: Array) -> Array:
        settings = np.array([[1.0], [self.loss_scale]]) / data.residual_scale[rows]
        formula = Formula(_residuals, reduction=_Triangle(self.loss))
        costs: Array = data.run(formula, rows, x, settings)[0][0, 0]
        return costs

    def precision(self, eps: float, own: np.finfo[Any], sums: np.finfo[Any]) -> tuple[float, float]:
        return float(sums.eps), max(float(sums.tiny), float(own.tiny) ** 2)

    def is_out_of_range(self, cost: Array, least: float) -> Array:
        is_outside: Array = (cost < least) | (cost == np.inf)
        return is_outside

    def derivatives(self, data: Rows, rows: Array, x: Array, is_dense: bool) -> Array:
        return self.expansion(data, rows, x)[0, :-1]

    def not_finite(self, name: str, value: float, count: int) -> tuple[str, str]:
        omit = ", or pass nan_policy='omit' to drop NaN residuals" * bool(np.isnan(value))
        said = f"{quoted(name)} is {value} at the start; {count} of {self.terms} are not finite."
        return said, f"Correct the data or the start{omit}."

    def straightened(
        self, data: Rows, rows: Array, x: Array, axes: Eigenbasis, eps: float
    ) -> Eigenbasis:
        return axes  # J'J has no second derivatives in it

    def remainder(self, data: Rows, rows: Array, x: Array, used: Array) -> Array:
        found = np.empty(len(rows), int)
        for at in _pieces(len(rows), self.terms * len(x)):
            residuals = self.expansion(data, rows[at], x[:, at])[:, -1].astype(float)
            found[at] = np.where(is_noise(residuals.T, used[at]), Remainder.NOISE, Remainder.SIGNAL)
        return found

    def algebra(self, eps: float) -> Orthogonal:
        return Orthogonal(eps, self.terms)

    def accurate(self, data: Rows, rows: Array, x: Array) -> Quadratic:
        settings = np.append(~data.held, [1, self.loss_scale])[:, None] / data.residual_scale[rows]
        formula = Formula(_expansion, reduction=_Triangle(self.loss))
        return Orthogonal.quadratic(data.bordered(formula, rows, x, settings, is_symmetric=False))

    def rebased(self, eps: float) -> None:
        return None  # the triangle is a root already

    def hides_flat_axes(self, data: Rows, rows: Array, x: Array) -> Array:
        return np.zeros(len(rows), bool)

    def with_penalty(self, at: Quadratic, stretch: Quadratic) -> Quadratic:
        row = np.concatenate([stretch.gradient, stretch.cost[None]])
        tall = lanes_first(np.concatenate([at.matrix, row[None]]))
        square = namespace(tall).linalg.qr(tall, "r")
        return Orthogonal.quadratic(lanes_last(_with_cost(square, at.cost + stretch.cost**2), 2))

    def straight(self, data: Rows, rows: Array, x: Array) -> Array:
        return self.normal(data, rows, x)

    def error_size(
        self, cost: Array, used: Array, dof: Array | None, residual_scale: Array
    ) -> Array:
        assert dof is not None
        dof = np.where(dof > 0, dof, np.nan)
        if self.is_robust:
            return np.sqrt(used / dof)
        return np.sqrt(cost / dof) if self.scale_errors else 1 / residual_scale

    @property
    def is_robust(self) -> bool:
        return self.loss != "linear"

    def sandwich_layers(self, data: Rows, rows: Array, x: Array, axes: Eigenbasis) -> Array:
        is_determined = (axes.kinds == Curvature.DETERMINED).T[:, None]
        kept = np.where(is_determined, finite_or_zero(lanes_first(axes.directions)), 0)
        layers = np.stack([np.eye(len(x)) * ~is_determined] * 2)
        for at in _pieces(len(rows), self.terms * len(x)):
            jacobian, *weights = self.sandwich_terms(data, rows[at], x[:, at])
            whitened = jacobian @ kept[at]
            for layer, weight in zip(layers, weights, strict=True):
                layer[at] += whitened.mT * weight[:, None] @ whitened
        return layers

    def sandwich_terms(self, data: Rows, rows: Array, x: Array) -> tuple[Array, Array, Array]:
        """The Jacobian, and the loss's curvatures and squared scores, with the lanes first."""
        residual_scale = data.residual_scale[rows, None]
        expansion = finite_or_zero(self.expansion(data, rows, x) / residual_scale[..., None])
        residuals = expansion[:, -1]
        _, slopes, curvatures = LOSSES[self.loss](
            (residuals * (residual_scale / self.loss_scale)) ** 2
        )
        return expansion[:, :-1].mT, curvatures, (slopes * residuals) ** 2

    def dof(self, used: Array, determined: Array) -> Array:
        return used - determined

    def variance(self, cost: Array, dof: Array | None) -> Array:
        assert dof is not None
        if self.loss == "linear" and not self.scale_errors:
            return np.ones_like(cost)
        return cost / np.where(dof > 0, dof, np.nan)

    def deviance(self, cost: Array, used: Array, residual_scale: Array) -> Array:
        if self._is_scaled:
            profiled: Array = used * (np.log(cost / used) + 2 * np.log(residual_scale))
            return profiled
        squares: Array = cost * residual_scale**2
        return squares

    def why_no_profile(self, cost: Array, dof: Array | None) -> str | None:
        assert dof is not None
        if self.loss != "linear":
            return (
                f"the {self.loss} loss is not a likelihood.\n"
                "Use the errors, or write the likelihood for minimize."
            )
        if self.scale_errors and not np.any((dof > 0) & (cost > 0)):
            return (
                "the fit leaves no scatter to scale by.\n"
                "Divide the residuals by known errors and pass scale_errors=False."
            )
        return None

    @property
    def needs_scatter(self) -> bool:
        return self.scale_errors or self.is_robust

    def footnotes(self, used: Array, has_errors: bool) -> Iterator[str]:
        if omitted := int(np.sum(self.terms - used)):
            yield f"Omitted as NaN: {omitted:,} residual{'s' * (omitted > 1)}."
        if has_errors and self.loss != "linear":
            yield "Errors come from the sandwich covariance."
        elif has_errors and self.scale_errors:
            yield "Errors are scaled by the scatter of the residuals."
