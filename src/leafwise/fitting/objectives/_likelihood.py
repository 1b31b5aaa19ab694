"""A negative log-likelihood. The solver's cost is twice it."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.fitting.objectives._derivatives import Mode
from leafwise.fitting.objectives._objective import Formula, Remainder, Row, Rows
from leafwise.solvers import (
    Array,
    CostKind,
    Eigenbasis,
    LogLikelihood,
    Orthogonal,
    Quadratic,
    Spectral,
    diagonal,
    finite_or_zero,
    lanes_first,
    lanes_last,
    or_one,
)

WHITENINGS = 4
"""Each resolves a further `eps**-RESOLVED` of the condition number, and all pass `eps**-2`."""

RESOLVED = 0.6
"""The share of a float's digits that one round trusts in the eigenvalues."""

_Outputs = Callable[[jax.Array], jax.Array]


def _bordered(row: Row, outputs: _Outputs, x: jax.Array, along: jax.Array | None) -> jax.Array:
    """The Hessian, or its products with the rows of `along`, above the gradient and the cost."""
    gradient, columns, value = row.derivatives.columns(
        lambda x: row.derivatives.gradient(lambda x: outputs(x)[0], x), x, along
    )
    if along is None:  # exactly symmetric, and only half of it need be computed
        columns = jnp.where(np.tri(len(x), dtype=bool), columns, columns.T)
    last = jnp.concatenate([gradient, 2 * value[None]])
    return jnp.concatenate([jnp.pad(columns, ((0, 0), (0, 1))), last[None]])


def _hessian(row: Row, x: jax.Array) -> list[jax.Array]:
    return [_bordered(row, row.at, x, None)]


def _hessian_along(row: Row, x: jax.Array, along: jax.Array) -> list[jax.Array]:
    return [_bordered(row, row.at, x, along)]


def _straight_hessian(row: Row, x: jax.Array) -> list[jax.Array]:
    entries, linear = jax.linearize(row.chart.forward, x)
    return [_bordered(row, lambda near: row.outputs(entries + linear(near - x)), x, None)]


def _gradient(row: Row, x: jax.Array) -> list[jax.Array]:
    gradient, value = row.derivatives.gradient(lambda x: row.at(x)[0], x)
    return [jnp.concatenate([gradient, 2 * value[None]])[None]]


def _cost(row: Row, x: jax.Array) -> list[jax.Array]:
    return [2 * row.at(x)[0]]


@dataclasses.dataclass(frozen=True)
class Likelihood:
    """What `minimize` minimises."""

    kind: ClassVar[CostKind] = LogLikelihood()
    # A Hessian may come from differences of exact gradients.
    modes: ClassVar[Sequence[Mode]] = tuple(Mode)
    cost_share: ClassVar[float] = 0.5
    name: ClassVar[str] = "Objective"
    terms: ClassVar[int] = 1
    omits: ClassVar[bool] = False
    is_cheap: ClassVar[bool] = True
    most_variance: ClassVar[float] = np.inf
    is_robust: ClassVar[bool] = False
    needs_scatter: ClassVar[bool] = False
    normal_formula: ClassVar[Formula] = Formula(_hessian)
    normal_settings: ClassVar[tuple[float, ...]] = ()

    def normal(self, data: Rows, rows: Array, x: Array) -> Array:
        return data.bordered(self.normal_formula, rows, x, is_symmetric=True)

    def cost(self, data: Rows, rows: Array, x: Array) -> Array:
        return data.run(Formula(_cost), rows, x)[0].astype(float)

    def slope(self, data: Rows, rows: Array, x: Array) -> tuple[Array, Array]:
        """The cost and half its gradient, in memory linear in the coordinates."""
        (found,) = data.bordered(Formula(_gradient), rows, x, is_symmetric=False)
        return found[-1], found[:-1]

    def along(self, data: Rows, rows: Array, x: Array, directions: Array) -> Array:
        """The products of `H` with the rows of `directions`, bordered."""
        return data.bordered(Formula(_hessian_along), rows, x, directions, is_symmetric=False)

    def remainder(self, data: Rows, rows: Array, x: Array, used: Array) -> Array:
        return np.full(len(rows), Remainder.UNKNOWN)

    def algebra(self, eps: float) -> Orthogonal | Spectral:
        return Spectral(eps)

    def accurate(self, data: Rows, rows: Array, x: Array) -> Quadratic:
        return Spectral.quadratic(self.normal(data, rows, x))

    def rebased(self, eps: float) -> "Likelihood":
        return _Rebased(eps)

    def hides_flat_axes(self, data: Rows, rows: Array, x: Array) -> Array:
        return np.zeros(len(rows), bool)

    def precision(self, eps: float, own: np.finfo[Any], sums: np.finfo[Any]) -> tuple[float, float]:
        return eps, float(own.tiny)

    def is_out_of_range(self, cost: Array, least: float) -> Array:
        return np.zeros(cost.shape, bool)

    def derivatives(self, data: Rows, rows: Array, x: Array, is_dense: bool) -> Array:
        gradient = self.slope(data, rows, x)[1]
        if not is_dense or not np.isfinite(gradient).all():
            return gradient
        return self.accurate(data, rows, x).scale

    def not_finite(self, name: str, value: float, count: int) -> tuple[str, str]:
        said = f"The objective is {value} at the start."
        return said, "Start where it is finite, and drop any missing data."

    def straight(self, data: Rows, rows: Array, x: Array) -> Array:
        return data.bordered(Formula(_straight_hessian), rows, x, is_symmetric=True)

    def straightened(
        self, data: Rows, rows: Array, x: Array, axes: Eigenbasis, eps: float
    ) -> Eigenbasis:
        at = Spectral.quadratic(self.straight(data, rows, x))
        return Spectral(eps).axes(at, np.isfinite(at.scale) & ~data.held[:, None])

    def with_penalty(self, at: Quadratic, stretch: Quadratic) -> Quadratic:
        slope = stretch.gradient
        matrix = at.matrix + slope * slope[:, None] + stretch.cost * stretch.matrix
        scale = np.sqrt(np.abs(diagonal(matrix)))
        return Quadratic(
            at.cost + stretch.cost**2, at.gradient + stretch.cost * slope, scale, matrix
        )

    def error_size(
        self, cost: Array, used: Array, dof: Array | None, residual_scale: Array
    ) -> Array:
        return np.ones_like(cost)

    def sandwich_layers(self, data: Rows, rows: Array, x: Array, axes: Eigenbasis) -> Array:
        return np.broadcast_to(np.eye(len(x)), (2, len(rows), len(x), len(x)))

    def dof(self, used: Array, determined: Array) -> None:
        return None

    def variance(self, cost: Array, dof: Array | None) -> Array:
        return np.full_like(cost, 0.5)

    def deviance(self, cost: Array, used: Array, residual_scale: Array) -> Array:
        return 2 * cost

    def why_no_profile(self, cost: Array, dof: Array | None) -> None:
        return None

    def footnotes(self, used: Array, has_errors: bool) -> Iterator[str]:
        return iter(())


@dataclasses.dataclass(frozen=True)
class _Rebased(Likelihood):
    """Resolves directions that the Hessian rounds away, as for a line in Unix seconds.

    A Hessian squares the condition number. Its products with directions that nearly whiten it do
    not, because the cancellation then happens before the squaring. A few rounds give a root of the
    Hessian as accurate as the triangle of least squares, and the same algebra solves with it.
    """

    eps: float

    def algebra(self, eps: float) -> Orthogonal:
        return Orthogonal(eps, self.terms)

    def accurate(self, data: Rows, rows: Array, x: Array) -> Quadratic:
        at = super().accurate(data, rows, x)
        scale, is_live = or_one(at.scale).T, (at.scale > 0).T[:, None]
        identity = np.eye(len(x))
        # The rows of `basis` come ever closer to unit curvature, and `root` stays its inverse.
        basis, root = identity * is_live / scale[:, None], identity * is_live * scale[:, None]
        curvature = basis @ lanes_first(at.matrix) @ basis.mT
        for number in range(WHITENINGS):
            if number:
                products = lanes_first(self.along(data, rows, x, lanes_last(basis, 2))[:-1, :-1])
                curvature = (products @ basis.mT + basis @ products.mT) / 2
            values, vectors = np.linalg.eigh(finite_or_zero(curvature))
            sizes = np.sqrt(np.maximum(np.abs(values), self.eps**RESOLVED))[..., None]
            basis, root = vectors.mT @ basis / sizes, vectors.mT @ root * sizes
        matrix = np.concatenate([root, basis @ at.gradient.T[..., None]], axis=-1)
        return at._replace(matrix=lanes_last(matrix, 2))
