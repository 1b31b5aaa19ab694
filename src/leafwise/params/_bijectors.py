"""Maps from unconstrained coordinates onto open domains."""

import abc
import math
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from numpy.typing import NDArray

from leafwise.errors import LeafwiseValueError
from leafwise.params._bounds import checked_limits, float_info
from leafwise.params._values import ByValue
from leafwise.tree import is_quantity


class AbstractBijector(ByValue, abc.ABC):
    """Base class of constraints that map any real numbers, smoothly, onto the allowed values.

    The real numbers are called *coordinates*, and the allowed values *physical*. To write your own,
    define the three methods with `jax.numpy`. Instances are equal when their classes and attributes
    are, so do not change one after using it.

    Attributes:
        per_element: Whether it maps each number on its own. Set it to False in a subclass that
            takes a whole array; its coordinates then have whatever shape `inverse` returns.
    """

    per_element: ClassVar[bool] = True
    _domain: ClassVar[str] = ""

    @abc.abstractmethod
    def forward(self, x: ArrayLike) -> jax.Array:
        """The physical value at coordinates `x`."""

    @abc.abstractmethod
    def inverse(self, y: ArrayLike) -> jax.Array:
        """The coordinates of the physical value `y`."""

    @abc.abstractmethod
    def forward_log_det_jacobian(self, x: ArrayLike) -> jax.Array:
        """`log |det d forward / dx|`, as terms that the caller sums."""

    def _contains(self, y: jax.Array, eps: float) -> jax.Array:
        """Whether `y` is in the domain, as shown by a round trip that loses nothing."""
        x = self.inverse(y)
        gap = jnp.max(jnp.abs(self.forward(x) - y), initial=0)
        size = jnp.max(jnp.abs(y), initial=0)
        # Half the digits may go in an inverse that is ill-conditioned, and all of them near zero.
        return jnp.all(jnp.isfinite(x)) & (gap <= jnp.sqrt(eps) * size + 100 * eps)

    def _logarithmic_below(self, shape: tuple[int, ...]) -> ArrayLike:
        """Below what value each coordinate acts as the log of a distance from an edge."""
        return -np.inf

    def _on_edge(self, x: jax.Array, diverged: jax.Array) -> jax.Array:
        """Which entries of a whole leaf are at an edge, if these coordinates have run to one."""
        moves = jnp.abs(jax.jacfwd(self.forward)(x))
        each = tuple(range(-x.ndim, 0))
        most = moves.max(axis=tuple(range(moves.ndim - x.ndim)))
        return jnp.any(diverged & (moves > most / 2), axis=each)


def is_users(constraint: object) -> bool:
    """Whether a constraint is of a class that leafwise does not define."""
    return type(constraint).__module__.partition(".")[0] != "leafwise"


def _floating(x: ArrayLike) -> jax.Array:
    x = jnp.asarray(x)
    return x.astype(jnp.result_type(x, float))


class Identity(AbstractBijector):
    """No constraint."""

    def forward(self, x: ArrayLike) -> jax.Array:
        return _floating(x)

    def inverse(self, y: ArrayLike) -> jax.Array:
        return _floating(y)

    def forward_log_det_jacobian(self, x: ArrayLike) -> jax.Array:
        return jnp.zeros_like(_floating(x))


class Exp(AbstractBijector):
    """Positive values, as `exp(x)`. Suits scales that are uncertain by factors."""

    def forward(self, x: ArrayLike) -> jax.Array:
        return jnp.exp(x)

    def inverse(self, y: ArrayLike) -> jax.Array:
        return jnp.log(y)

    def forward_log_det_jacobian(self, x: ArrayLike) -> jax.Array:
        return _floating(x)

    def _logarithmic_below(self, shape: tuple[int, ...]) -> ArrayLike:
        return np.inf


class Softplus(AbstractBijector):
    """Positive values, as `log(1 + exp(x))`, which is nearly linear above 1."""

    def forward(self, x: ArrayLike) -> jax.Array:
        return jax.nn.softplus(x)

    def inverse(self, y: ArrayLike) -> jax.Array:
        y = _floating(y)
        return y + jnp.log(-jnp.expm1(-y))

    def forward_log_det_jacobian(self, x: ArrayLike) -> jax.Array:
        return jax.nn.log_sigmoid(x)

    def _logarithmic_below(self, shape: tuple[int, ...]) -> ArrayLike:
        return 0.0


@dataclass(frozen=True, eq=False, repr=False)
class Sigmoid(AbstractBijector):
    """Values strictly between two finite limits, which may be arrays or quantities."""

    lo: Any = 0.0
    hi: Any = 1.0

    def __post_init__(self) -> None:
        limits = checked_limits("Sigmoid", self.lo, self.hi)
        for name, limit in zip(("lo", "hi"), limits, strict=True):
            if np.isinf(np.asarray(limit.value if is_quantity(limit) else limit)).any():
                raise LeafwiseValueError(
                    f"Sigmoid needs finite limits, but {name} is {limit}.\n"
                    "Use Bounds, Exp or Softplus for a one-sided limit."
                )
            object.__setattr__(self, name, limit)

    def forward(self, x: ArrayLike) -> jax.Array:
        x = _floating(x)
        lo, hi = np.asarray(self.lo, x.dtype), np.asarray(self.hi, x.dtype)
        # Measured from the nearer limit, where the precision is needed.
        y = jnp.where(
            x < 0, lo + (hi - lo) * jax.nn.sigmoid(x), hi - (hi - lo) * jax.nn.sigmoid(-x)
        )
        if (spans_zero := (lo < 0) & (hi > 0)).any():
            # From a limit, a value near zero would be the difference of two large numbers.
            from_middle = (lo / 2 + hi / 2) + (hi / 2 - lo / 2) * jnp.tanh(x / 2)
            y = jnp.where(spans_zero & (jnp.abs(x) < 1), from_middle, y)
        return jnp.clip(y, *innermost(lo, hi))

    def inverse(self, y: ArrayLike) -> jax.Array:
        y = _floating(y)
        lo, hi = np.asarray(self.lo, y.dtype), np.asarray(self.hi, y.dtype)
        x = jnp.log(y - lo) - jnp.log(hi - y)
        if (spans_zero := (lo < 0) & (hi > 0)).any():
            is_central = spans_zero & (jnp.abs(x) < 1)
            share = jnp.where(is_central, (y - (lo / 2 + hi / 2)) / (hi / 2 - lo / 2), 0)
            x = jnp.where(is_central, jnp.log1p(share) - jnp.log1p(-share), x)
        return x

    def forward_log_det_jacobian(self, x: ArrayLike) -> jax.Array:
        x = _floating(x)
        width = np.log(np.subtract(self.hi, self.lo)).astype(x.dtype)
        return jax.nn.log_sigmoid(x) + jax.nn.log_sigmoid(-x) + jnp.asarray(width)

    def _logarithmic_below(self, shape: tuple[int, ...]) -> ArrayLike:
        return np.inf


def innermost(lo: Any, hi: Any) -> tuple[Any, Any]:
    """The first and last numbers of the limits' dtype that lie strictly between them."""
    tiny = float_info(lo.dtype).tiny  # XLA flushes anything smaller to zero
    with np.errstate(all="ignore"):  # the number next to zero underflows
        first, last = np.nextafter(lo, hi), np.nextafter(hi, lo)
        return np.maximum(first, lo + tiny), np.minimum(last, hi - tiny)


class Ordered(AbstractBijector):
    """Values that increase strictly along the last axis."""

    per_element = False
    _domain = "strictly increasing along its last axis"

    def forward(self, x: ArrayLike) -> jax.Array:
        x = _floating(x)
        y = jnp.cumsum(jnp.concatenate([x[..., :1], jnp.exp(x[..., 1:])], axis=-1), axis=-1)
        # A gap that rounding has closed is opened again, so that the result stays in the domain.
        info, closed = float_info(y.dtype), jnp.diff(y, prepend=-jnp.inf) <= 0
        gaps = jnp.where(closed, jnp.maximum(4 * info.eps * jnp.abs(y), info.tiny), 0)
        return y + jax.lax.stop_gradient(jnp.cumsum(gaps, axis=-1))

    def inverse(self, y: ArrayLike) -> jax.Array:
        y = _floating(y)
        return jnp.concatenate([y[..., :1], jnp.log(jnp.diff(y))], axis=-1)

    def forward_log_det_jacobian(self, x: ArrayLike) -> jax.Array:
        return jnp.sum(_floating(x)[..., 1:], axis=-1)

    def _logarithmic_below(self, shape: tuple[int, ...]) -> ArrayLike:
        return np.where(np.arange(shape[-1]) > 0, np.inf, -np.inf)

    def _on_edge(self, x: jax.Array, diverged: jax.Array) -> jax.Array:
        return diverged | jnp.roll(diverged, -1, axis=-1)


class Simplex(AbstractBijector):
    """Positive weights that sum to 1 along the last axis.

    The n - 1 coordinates are log ratios to the last weight. The Jacobian is that of the first
    n - 1 weights, as Dirichlet densities assume.
    """

    per_element = False
    _domain = "positive, and summing to 1 along its last axis"

    def forward(self, x: ArrayLike) -> jax.Array:
        return jax.nn.softmax(self._logits(x))

    def inverse(self, y: ArrayLike) -> jax.Array:
        logs = jnp.log(y)
        return logs[..., :-1] - logs[..., -1:]

    def forward_log_det_jacobian(self, x: ArrayLike) -> jax.Array:
        return jnp.sum(jax.nn.log_softmax(self._logits(x)), axis=-1)

    def _contains(self, y: jax.Array, eps: float) -> jax.Array:
        # Wide enough for weights that have been through float32.
        slack = max(1e-6, 16 * eps)
        return jnp.all(y > 0) & jnp.all(jnp.abs(jnp.sum(y, axis=-1) - 1) <= slack)

    def _logits(self, x: ArrayLike) -> jax.Array:
        x = _floating(x)
        return jnp.concatenate([x, jnp.zeros((*x.shape[:-1], 1), x.dtype)], axis=-1)


class Sticks(Simplex):
    """The simplex as a solver sees it: each weight in turn takes a share of what is left.

    Any weight can then vanish along one coordinate. In log ratios the last needs them all.
    """

    def forward(self, x: ArrayLike) -> jax.Array:
        x = _floating(x)
        zero = jnp.zeros((*x.shape[:-1], 1), x.dtype)
        left = jnp.concatenate([zero, jnp.cumsum(jax.nn.log_sigmoid(-x), axis=-1)], axis=-1)
        return jnp.exp(left + jnp.concatenate([jax.nn.log_sigmoid(x), zero], axis=-1))

    def inverse(self, y: ArrayLike) -> jax.Array:
        y = _floating(y)
        left = jax.lax.cumsum(y, y.ndim - 1, reverse=True)
        return jnp.log(y[..., :-1]) - jnp.log(left[..., 1:])

    def forward_log_det_jacobian(self, x: ArrayLike) -> jax.Array:
        return jnp.sum(jnp.log(self.forward(x)), axis=-1)

    def _logarithmic_below(self, shape: tuple[int, ...]) -> ArrayLike:
        return np.inf

    def _on_edge(self, x: jax.Array, diverged: jax.Array) -> jax.Array:
        weights = self.forward(jnp.where(diverged, jnp.copysign(jnp.inf, x), x))
        return (weights == 0) | (jnp.sum(weights > 0, axis=-1, keepdims=True) == 1)


class PositiveDefinite(AbstractBijector):
    """Symmetric positive definite matrices in the last two axes.

    The n(n + 1)/2 coordinates are the Cholesky factor, row by row, with the log of its diagonal.
    The Jacobian is that of the lower triangle, as Wishart densities assume.
    """

    per_element = False
    _domain = "symmetric and positive definite in its last two axes"

    def forward(self, x: ArrayLike) -> jax.Array:
        x = _floating(x)
        size, rows, columns = self._triangle(x.shape)
        diagonal = np.flatnonzero(rows == columns)
        entries = x.at[..., diagonal].set(jnp.exp(x[..., diagonal]))
        factor = jnp.zeros((*x.shape[:-1], size, size), x.dtype).at[..., rows, columns].set(entries)
        product = jnp.matmul(factor, factor.mT, precision="highest")
        # Where rounding could make it singular, a few units in the last place keep it definite.
        eps, variances = float_info(x.dtype).eps, jnp.sum(factor**2, axis=-1)
        is_near_singular = jnp.any(
            entries[..., diagonal] ** 2 < eps**0.5 * variances, axis=-1, keepdims=True
        )
        margin = jnp.where(is_near_singular, 4 * size * eps * variances, 0)[..., None] * np.eye(
            size, dtype=x.dtype
        )
        return (product + product.mT) / 2 + jax.lax.stop_gradient(margin)

    def inverse(self, y: ArrayLike) -> jax.Array:
        y = _floating(y)
        wide = jnp.promote_types(y.dtype, np.float32)  # LAPACK has nothing narrower
        factor = jnp.linalg.cholesky(y.astype(wide)).astype(y.dtype)
        rows, columns = np.tril_indices(factor.shape[-1])
        entries, diagonal = factor[..., rows, columns], np.flatnonzero(rows == columns)
        return jnp.asarray(entries.at[..., diagonal].set(jnp.log(entries[..., diagonal])))

    def forward_log_det_jacobian(self, x: ArrayLike) -> jax.Array:
        x = _floating(x)
        size, rows, columns = self._triangle(x.shape)
        powers = np.where(rows == columns, size + 1 - rows, 0).astype(x.dtype)
        return jnp.sum(x * powers, axis=-1) + size * math.log(2)

    def _logarithmic_below(self, shape: tuple[int, ...]) -> ArrayLike:
        _, rows, columns = self._triangle(shape)
        return np.where(rows == columns, np.inf, -np.inf)

    def _on_edge(self, x: jax.Array, diverged: jax.Array) -> jax.Array:
        size, rows, columns = self._triangle(x.shape)
        # A vanishing pivot makes its row and column a combination of those before.
        last = np.maximum.outer(np.arange(size), np.arange(size))
        return diverged[..., np.flatnonzero(rows == columns)[last]]

    def _triangle(self, shape: tuple[int, ...]) -> tuple[int, NDArray[np.intp], NDArray[np.intp]]:
        size = math.isqrt(2 * shape[-1])
        return size, *np.tril_indices(size)
