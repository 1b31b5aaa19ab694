"""What the full Hessian says of the point where a traced fit has stopped.

`J'J` leaves out the curvature of the residuals, so it cannot show a saddle, and it gives wrong
sensitivities unless the residuals are small. The Hessian is taken along directions that whiten `J`,
so that the condition number is not squared.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from leafwise.fitting.drivers._traced_cost import TracedCost
from leafwise.solvers import (
    BENDING,
    FADED,
    NEGLIGIBLE,
    CostTolerances,
    Curvature,
    Eigenbasis,
    Geometry,
    State,
    at_edge,
    below_rounding,
    cancellation,
    finite_or_zero,
    is_active,
    just_inside,
    matmul,
    on_bound,
    or_one,
)


class Shape(NamedTuple):
    """The cost around a point, to second order.

    Attributes:
        axes: Among the coordinates that no limit holds; the columns left over are zero. Those that
            are not flat have a curvature of 1 or -1.
        at_rest: Which coordinates are held, have run to an edge, or are `switched_off`.
        switched_off: Which have no effect, because another is on its limit or the fit is exact.
        gain: The fall in cost that a Newton step along the determined axes promises.
    """

    axes: Eigenbasis
    at_rest: jax.Array
    switched_off: jax.Array
    gain: jax.Array

    def along(self, kind: Curvature) -> jax.Array:
        """The axes of one kind, with zeros for the rest."""
        return jnp.where(self.axes.kinds == kind.value, self.axes.directions, 0)


def shape_at(
    cost: TracedCost, state: State, geometry: Geometry, tolerances: CostTolerances
) -> Shape:
    """The shape of the cost at `state.x`."""
    x, at, eps = state.x, state.at, cost.function.algebra.eps
    edge = at_edge(state, geometry, tolerances)
    pinned = on_bound(x, geometry) | edge | geometry.held
    is_lost = below_rounding(state, geometry, tolerances)
    is_faint = (at.scale <= FADED * state.history.largest_scale) & (
        (at.scale * geometry.size(x)) ** 2 <= NEGLIGIBLE * tolerances.variance
    )
    basis = _whitening(cost, state, geometry, ~pinned & ~is_faint & ~is_lost)
    inside = just_inside(x, geometry, cost.function.dtype)
    moved = cost.slope_derivatives(lambda z: (cost, inside + matmul(basis, z)), len(x), basis)
    hessian = (moved[:-1] + moved[:-1].T) / 2

    # A coordinate has been switched off if leaving a limit would give it a slope again.
    pressed = is_active(state, geometry)
    is_coupled = ((hessian != 0) & (pressed | edge)).any(axis=1)
    switched_off = (is_faint & is_coupled & ~pressed & ~edge | is_lost) & ~geometry.held
    axes = _axes(hessian, basis, ~pinned & ~switched_off, eps)
    determined = jnp.where(axes.kinds == Curvature.DETERMINED.value, axes.directions, 0)
    gain = jnp.sum(matmul(at.gradient, determined) ** 2)
    return Shape(axes, geometry.held | edge | switched_off, switched_off & ~pinned, gain)


def _whitening(cost: TracedCost, state: State, geometry: Geometry, used: jax.Array) -> jax.Array:
    """The inverse root of `J'J` among the `used` coordinates. The rest have a column each."""
    at, algebra, scale = state.at, cost.function.algebra, or_one(state.at.scale)
    _, singular, right = jnp.linalg.svd(
        finite_or_zero(jnp.where(used, at.matrix[:, :-1] / scale, 0))
    )
    is_flat = singular <= algebra.cutoff(len(used))
    # The gradient that remains bends a flat valley. Shorten those directions until it cannot show.
    size = jnp.where(geometry.curved, 1, jnp.abs(state.x))
    bend = jnp.where(used & (size > 0), jnp.abs(at.gradient) / scale / (scale * size), 0)
    rounding = cancellation(algebra.eps)
    involved = is_flat[:, None] & (jnp.abs(right) > rounding)
    bent = BENDING * jnp.sum(jnp.where(involved, right**2 * bend, 0))
    lengths = jnp.where(is_flat, jnp.sqrt(rounding / (rounding + bent)), 1 / singular)
    root: jax.Array = (
        jnp.where(used & used[:, None], matmul(right.T * lengths, right), 0) / scale[:, None]
    )
    return root + jnp.diag(jnp.where(used, 0, or_one(geometry.size(state.x))))


def _axes(hessian: jax.Array, basis: jax.Array, free: jax.Array, eps: float) -> Eigenbasis:
    """The eigenvectors of a Hessian along the columns of `basis`, among those that are `free`."""
    hessian = jnp.where(free & free[:, None], finite_or_zero(hessian), 0)
    # Where J vanishes, its inverse root is far too long for the curvature that is really there.
    sizes = jnp.sqrt(jnp.maximum(jnp.abs(jnp.diag(hessian)), 1))
    hessian = hessian / sizes / sizes[:, None]
    # Above every eigenvalue, so that the coordinates left out come last and mix with no other.
    apart = 2 * (1 + jnp.abs(hessian).sum(axis=1).max())
    values, vectors = jnp.linalg.eigh(hessian + jnp.diag(jnp.where(free, 0, apart)))
    is_kept, is_flat = jnp.arange(len(free)) < free.sum(), jnp.abs(values) <= cancellation(eps)
    directions = matmul(jnp.where(free, basis / sizes, 0), vectors)
    directions /= jnp.where(is_flat, 1, jnp.sqrt(jnp.abs(values)))
    kinds = jnp.where(values < 0, Curvature.DOWNHILL.value, Curvature.DETERMINED.value)
    kinds = jnp.where(is_flat | ~is_kept, Curvature.FLAT.value, kinds)
    return Eigenbasis(jnp.where(is_kept, directions, 0), kinds)


def undetermined(shape: Shape, state: State, eps: float) -> jax.Array:
    """Directions, as columns, in which the solution could move at no cost."""
    flat = shape.along(Curvature.FLAT)
    # What rounding leaves in a flat direction would make every entry look undetermined.
    shares = jnp.abs(flat) * or_one(state.at.scale)[:, None]
    flat = jnp.where(shares > cancellation(eps) * shares.max(axis=0), flat, 0)
    return jnp.concatenate([flat, jnp.diag(shape.switched_off.astype(float))], axis=1)
