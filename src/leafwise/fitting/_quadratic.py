"""The cost near a point, and three ways to solve with its curvature.

Near `x`, `cost(x + p) = cost + 2 gradient . p + p . H . p`. For least squares `H` is `J'J`; for a
likelihood the cost is twice the objective and `H` is its Hessian. Either way, the inverse of `H`
is a covariance.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

Array = jax.Array

DETERMINED, FLAT, DOWNHILL = 0, 1, 2
"""What the curvature is along a direction: positive, nil or negative."""


class Quadratic(NamedTuple):
    """`scale` is the root of the diagonal of `H`, and `matrix` is `H` as its algebra holds it."""

    cost: Array
    gradient: Array
    scale: Array
    matrix: Array


class Damped(NamedTuple):
    """The minimiser `z` of the scaled quadratic plus `damping |z|^2`.

    Attributes:
        slope: `z . (H + damping)^-1 . z`, which is how fast `|z|^2 / 2` falls with damping.
        gain: How far the damped quadratic falls.
        least: The least curvature, relative to what the algebra can tell from none.
    """

    step: Array
    slope: Array
    gain: Array
    least: Array


class Algebra(Protocol):
    """How a quadratic is held and solved."""

    def solver(
        self, at: Quadratic, scale: Array, free: Array, held: Array
    ) -> Callable[[Array], Damped]:
        """Solves for the `free` coordinates, in units of `1 / scale`; the rest step by `held`."""

    def bend(self, at: Quadratic, step: Array) -> Array:
        """`step . H . step`."""

    def whiten(self, at: Quadratic) -> tuple[Array, Array]:
        """Directions as columns, and their kinds. Determined ones have unit curvature."""


def dot(a: Any, b: Any) -> Array:
    """A matrix product in full precision, which accelerators do not give by default."""
    return jnp.matmul(a, b, precision="highest")


def combine(rows: Array, weights: Array) -> Any:
    """`weights @ rows` for a small matrix, in a form that fuses and vectorises."""
    return functools.reduce(jnp.add, (row * weights[j] for j, row in enumerate(rows)))


def norm(values: Array, axis: int = -1) -> Array:
    """The Euclidean norm, with no overflow or underflow on the way."""
    largest = jnp.max(jnp.abs(values), axis=axis, keepdims=True, initial=0)
    return jnp.squeeze(largest, axis) * jnp.sqrt(jnp.sum((values / or_one(largest)) ** 2, axis))


def or_one(scale: Array) -> Array:
    """A scale that can be divided by."""
    return jnp.where(scale > 0, scale, 1)


def _spectral(basis: Array, values: Array, parts: Array, least: Array) -> Callable[[Array], Damped]:
    """A solver from the eigenvectors and eigenvalues of `H`, and the gradient in that basis."""

    def solve(damping: Array) -> Damped:
        z = -parts / (values + damping)
        slope = jnp.sum(z * z / (values + damping))
        return Damped(dot(basis, z), slope, -jnp.sum(z * parts), least)

    return solve


def _directions(basis: Array, root: Array, kinds: Array, scale: Array, eps: float) -> Array:
    # What rounding leaves in a flat direction would make every parameter look undetermined.
    cleaned = jnp.where(jnp.abs(basis) > eps**0.4, basis, 0)
    return jnp.where(kinds == DETERMINED, basis / or_one(root), cleaned) / or_one(scale)[:, None]


class Orthogonal(NamedTuple):
    """Least squares by QR and SVD, which do not square the condition number.

    `matrix` is `[R | Q'r]`.

    Attributes:
        eps: The precision of the Jacobian.
        rows: How many residuals there are.
        shards: Over how many devices they are spread.
    """

    eps: float
    rows: int
    shards: int = 1

    def build(self, cost: Array, columns: Array) -> Quadratic:
        """From the columns of the Jacobian and then the residuals, as the rows of one array."""
        width, tall = len(columns), columns.T
        if self.shards > 1 and self.rows % self.shards == 0:
            # Each device factors its own rows, so that only triangles travel.
            tall = jnp.linalg.qr(tall.reshape(self.shards, -1, width), "r").reshape(-1, width)
        tall = jnp.pad(tall, ((0, max(width - len(tall), 0)), (0, 0)))
        matrix = jnp.linalg.qr(tall, "r")[:-1]
        triangle = matrix[:, :-1]
        return Quadratic(cost, dot(triangle.T, matrix[:, -1]), norm(triangle, 0), matrix)

    def _cutoff(self, size: int) -> Any:
        return 4 * self.eps * (size + min(self.rows, 1000) ** 0.5)

    def solver(
        self, at: Quadratic, scale: Array, free: Array, held: Array
    ) -> Callable[[Array], Damped]:
        triangle = at.matrix[:, :-1]
        left, singular, right = _svd(jnp.where(free, triangle / scale, 0))
        kept = singular > self._cutoff(len(free)) * singular[0]
        parts = dot(left.T, at.matrix[:, -1] + dot(triangle, held)) * singular
        least = (jnp.sum(kept) == jnp.sum(free)).astype(scale.dtype) * 2
        values = jnp.where(kept, singular**2, 1)
        return _spectral(right.T, values, jnp.where(kept, parts, 0), least)

    def bend(self, at: Quadratic, step: Array) -> Array:
        return jnp.sum(dot(at.matrix[:, :-1], step) ** 2)

    def whiten(self, at: Quadratic) -> tuple[Array, Array]:
        _, singular, right = _svd(jnp.where(at.scale > 0, at.matrix[:, :-1] / at.scale, 0))
        kinds = jnp.where(singular > self._cutoff(len(singular)), DETERMINED, FLAT)
        return _directions(right.T, singular, kinds, at.scale, self.eps), kinds


def _svd(matrix: Array) -> Any:
    return jnp.linalg.svd(jnp.where(jnp.isfinite(matrix), matrix, 0))


def _scaled(at: Quadratic, scale: Array, free: Any) -> Array:
    """`H` in units of `1 / scale`, with the identity in place of what is not free."""
    both = free[:, None] & free
    return jnp.where(
        both, at.matrix / scale / scale[:, None], jnp.eye(len(scale), dtype=scale.dtype)
    )


class Spectral(NamedTuple):
    """A Hessian that may be indefinite, by its eigenvectors. `matrix` is the Hessian.

    Steps use the size of each eigenvalue, which keeps them downhill (Dauphin et al., 2014).
    """

    eps: float

    def build(self, cost: Array, gradient: Array, hessian: Array) -> Quadratic:
        """From twice the objective, and the objective's own derivatives."""
        hessian = (hessian + hessian.T) / 2
        return Quadratic(cost, gradient, jnp.sqrt(jnp.abs(jnp.diagonal(hessian))), hessian)

    def _eigen(self, at: Quadratic, scale: Array, free: Any) -> tuple[Array, Array, Array]:
        matrix = _scaled(at, scale, free)
        values, basis = jnp.linalg.eigh(jnp.where(jnp.isfinite(matrix), matrix, 0))
        return values, basis, self.eps**0.8 * jnp.maximum(jnp.max(jnp.abs(values)), 1)

    def solver(
        self, at: Quadratic, scale: Array, free: Array, held: Array
    ) -> Callable[[Array], Damped]:
        values, basis, cutoff = self._eigen(at, scale, free)
        gradient = jnp.where(free, at.gradient + dot(at.matrix, held), 0) / scale
        sizes = jnp.abs(values)
        parts = dot(basis.T, gradient)
        return _spectral(basis, jnp.maximum(sizes, cutoff), parts, jnp.min(sizes) / cutoff)

    def bend(self, at: Quadratic, step: Array) -> Array:
        return jnp.sum(step * dot(at.matrix, step))

    def whiten(self, at: Quadratic, free: Any = None) -> tuple[Array, Array]:
        free = jnp.ones(len(at.scale), bool) if free is None else free
        values, basis, cutoff = self._eigen(at, or_one(at.scale), free)
        kinds = jnp.where(values > cutoff, DETERMINED, jnp.where(values < -cutoff, DOWNHILL, FLAT))
        return _directions(basis, jnp.sqrt(jnp.abs(values)), kinds, at.scale, self.eps), kinds


class Normal(NamedTuple):
    """Least squares by the normal equations: fast for many small, well-posed fits.

    `matrix` is `J'J`. Where `least` is below 1, the answer cannot be trusted.
    """

    eps: float

    def build(self, cost: Array, columns: Array) -> Quadratic:
        """From the columns of the Jacobian and then the residuals, as the rows of one array."""
        count, length = columns.shape
        if jax.default_backend() == "cpu" and 5 < count <= 13 and length >= 128:
            products = _folded_products(columns)
            matrix, gradient = products[:-1, :-1], products[-1, :-1]
        else:
            jacobian = columns[:-1]
            matrix, gradient = dot(jacobian, jacobian.T), jnp.sum(jacobian * columns[-1], axis=-1)
        return Quadratic(cost, gradient, jnp.sqrt(jnp.diagonal(matrix)), matrix)

    def solver(
        self, at: Quadratic, scale: Array, free: Array, held: Array
    ) -> Callable[[Array], Damped]:
        gradient = jnp.where(free, at.gradient + combine(at.matrix, held), 0)

        def solve(damping: Array) -> Damped:
            own = or_one(jnp.sqrt(at.scale**2 + damping * scale**2))
            inverse = _sweep(_correlations(at, own, free))[0]
            step = -combine(inverse, gradient / own) / own
            again = step * scale * (scale / own)
            terms = again * combine(inverse, again), -gradient * step, jnp.abs(inverse.diagonal())
            slope, gain, condition = jnp.sum(jnp.stack(terms), axis=-1)
            return Damped(step * scale, slope, gain, self.most_condition / condition)

        return solve

    def bend(self, at: Quadratic, step: Array) -> Array:
        return jnp.sum(step * combine(at.matrix, step))

    def whiten(self, at: Quadratic) -> tuple[Array, Array]:
        scale, used = or_one(at.scale), at.scale > 0
        directions = _sweep(_correlations(at, scale, used))[1]
        return directions.T / scale[:, None], jnp.where(used, DETERMINED, FLAT)

    @property
    def most_condition(self) -> Any:
        """The largest condition number that leaves the errors enough digits."""
        return self.eps**-0.6


def _folded_products(rows: Array) -> Array:
    """`rows @ rows.T`, for a few long rows, where a CPU's matrix product is mostly overhead.

    Each pair is multiplied once, and summed in 16 strips, which XLA vectorises.
    """
    count = len(rows)
    strips = jnp.pad(rows, ((0, 0), (0, -rows.shape[1] % 16))).reshape(count, 16, -1)
    partial = [sum(strips[i, k] * strips[i:, k] for k in range(16)) for i in range(count)]
    upper, place = np.triu_indices(count), np.zeros((count, count), int)
    place[upper] = place.T[upper] = np.arange(len(upper[0]))
    return jnp.sum(jnp.concatenate(partial), axis=-1)[place]


def _correlations(at: Quadratic, scale: Array, free: Array) -> Array:
    """`H` in units that make its diagonal 1, with the identity in place of what is not free."""
    weights = jnp.where(free, 1 / scale, 0)
    return jnp.where(np.eye(len(scale), dtype=bool), 1, at.matrix * weights * weights[:, None])


def _sweep(matrix: Array) -> tuple[Array, Array]:
    """The inverse of a correlation matrix, and the inverse of its Cholesky factor.

    By the sweep operator (Goodnight, 1979), which is one rank-one update for each coordinate. The
    update leaves 2 too much on the diagonal, and the sign reversed.
    """
    index = jnp.arange(len(matrix))

    def sweep(work: Array, j: Array) -> tuple[Array, Array]:
        row, pivot = work[j], work[j, j]
        update = row - (index == j)
        direction = jnp.where(index < j, -row, index == j) * jax.lax.rsqrt(pivot)
        return work - update * (update / pivot)[:, None], direction

    swept, directions = jax.lax.scan(sweep, matrix, index)
    return 2 * jnp.eye(len(matrix), dtype=matrix.dtype) - swept, directions
