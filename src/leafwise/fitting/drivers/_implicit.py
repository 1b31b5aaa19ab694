"""The derivatives of a minimum with respect to the data, by the implicit function theorem.

The gradient is zero at the minimum whatever the data, so the minimum moves by minus the inverse
Hessian times the change that the data make in the gradient. No solver step is differentiated.

`J'J` leaves out the curvature of the residuals, and gives wrong sensitivities unless they are
small. So the full Hessian is taken. Its basis whitens `J`, which keeps the condition number low.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from leafwise.fitting.drivers._traced_cost import Residuals
from leafwise.fitting.objectives import Derivatives, Mode
from leafwise.programs import unchecked
from leafwise.solvers import (
    BENDING,
    FADED,
    NEGLIGIBLE,
    Array,
    CostTolerances,
    Geometry,
    Orthogonal,
    State,
    Status,
    at_edge,
    below_rounding,
    cancellation,
    finite_or_zero,
    from_jax,
    is_active,
    jnp,
    just_inside,
    matmul,
    on_bound,
    or_one,
    to_jax,
)


class Minimum(NamedTuple):
    """Where a fit ended, with nothing that can be differentiated.

    Attributes:
        values: The coordinates, then the free entries, then the cost.
    """

    values: Array
    state: State
    geometry: Geometry
    tolerances: CostTolerances
    residual_scale: Array


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def following(function: Residuals, found: Minimum, inputs: Sequence[Array]) -> Array:
    """`found.values`, as a function of the inputs: the start, and then the data."""
    return found.values


def _following_jvp(
    function: Residuals,
    primals: tuple[Minimum, Sequence[Array]],
    tangents: tuple[Minimum, Sequence[Array | SymbolicZero]],
) -> tuple[Array, Array]:
    found, inputs = primals
    # By this rule again, so that derivatives of the derivatives follow the minimum too.
    values = following(function, found, inputs)
    changes = {
        place: tangent
        for place, tangent in enumerate(tangents[1])
        if not isinstance(tangent, SymbolicZero) and jnp.issubdtype(tangent.dtype, np.inexact)
    }
    with unchecked():
        change = jnp.concatenate([jnp.zeros(0), *map(_as_reals, changes.values())])
        x, success = values[: len(found.state.x)], found.state.status == Status.CONVERGED
        jacobian, flat = _jacobian(function, found, x, inputs, list(changes))
        tangent = matmul(jnp.where(success, jacobian, 0), change)
        flat = jax.lax.stop_gradient(jnp.pad(_with_entries(function, x, flat), ((0, 1), (0, 0))))
        return values, _where_defined(tangent, success, flat, cancellation(function.algebra.eps))


following.defjvp(_following_jvp, symbolic_zeros=True)


def _jacobian(
    function: Residuals,
    found: Minimum,
    x: Array,
    inputs: Sequence[Array],
    places: list[int],
) -> tuple[Array, Array]:
    """That of the coordinates, the entries and the cost, by the inputs at these places.

    Also gives directions, as columns, in which the solution could move at no cost.
    """
    _, state, geometry, tolerances, residual_scale = found
    scale, eps, count = state.at.scale, function.algebra.eps, len(x)
    edge, is_lost = (
        at_edge(state, geometry, tolerances),
        below_rounding(state, geometry, tolerances),
    )
    pinned = on_bound(state.x, geometry) | edge | geometry.held
    is_faint = scale <= FADED * state.history.largest_scale
    is_faint &= (scale * geometry.size(state.x)) ** 2 <= NEGLIGIBLE * tolerances.variance
    basis = _whitening(function.algebra, state, geometry, ~pinned & ~is_faint & ~is_lost)
    x = x + (just_inside(state.x, geometry, function.dtype) - state.x)
    gradient, products = _second_derivatives(function, x, basis, residual_scale, inputs, places)
    curvature = matmul(products[:, :count], basis)
    hessian = jax.lax.stop_gradient(curvature + curvature.T) / 2

    # A coordinate has been switched off if leaving a limit would give it a slope again.
    is_coupled = ((hessian != 0) & (is_active(state, geometry) | edge)).any(axis=1)
    is_off = (is_faint & is_coupled | is_lost) & ~pinned
    free = ~pinned & ~is_off
    axes, flat = _axes(hessian, free, eps)
    along = jax.lax.custom_linear_solve(
        functools.partial(matmul, jnp.where(free & free[:, None], curvature, 0)),
        jnp.where(free[:, None], -products[:, count:], 0),
        lambda _, right: matmul(axes, matmul(axes.T, right)),
        symmetric=True,
    )
    moved = matmul(_with_entries(function, x, basis), along)
    # The cost is stationary, so that it changes only by what the data do to it directly.
    jacobian = jnp.concatenate(
        [moved, 2 * gradient[None, count:] * residual_scale * residual_scale]
    )

    # What rounding leaves in a flat direction would make every entry look undetermined.
    flat = matmul(basis, flat)
    shares = abs(flat) * or_one(scale)[:, None]
    flat = jnp.where(shares > cancellation(eps) * shares.max(axis=0), flat, 0)
    return jacobian, jnp.concatenate([flat, jnp.diag(is_off.astype(float))], axis=1)


def _second_derivatives(
    function: Residuals,
    x: Array,
    basis: Array,
    residual_scale: Array,
    inputs: Sequence[Array],
    places: list[int],
) -> tuple[Array, Array]:
    """Half the gradient by `x` and these inputs, and as rows its changes along the basis."""
    parts = [x, *(_as_reals(inputs[place]) for place in places)]

    def half_cost(reals: jax.Array) -> jax.Array:
        x, *others = jnp.split(
            from_jax(reals), np.cumsum([len(part) for part in parts[:-1]], dtype=int)
        )
        changed = dict(zip(places, others, strict=True))
        data = [_from_reals(changed[i], a) if i in changed else a for i, a in enumerate(inputs)]
        return to_jax(jnp.sum((function.at(x, data[1:]).astype(float) / residual_scale) ** 2) / 2)

    def products(derivatives: Derivatives) -> tuple[Array, Array]:
        reals = jnp.concatenate(parts)
        along = jnp.pad(basis.T, ((0, 0), (0, len(reals) - len(x))))
        slope = functools.partial(derivatives.gradient, half_cost)
        gradient, changes, _ = derivatives.columns(slope, to_jax(reals), to_jax(along))
        return from_jax(gradient), from_jax(changes)

    return function.differentiated(products, (Mode.FORWARD, Mode.REVERSE, Mode.FORWARD_TWICE))()


def _whitening(algebra: Orthogonal, state: State, geometry: Geometry, used: Array) -> Array:
    """The inverse root of `J'J` among the `used` coordinates. The rest have a column each."""
    at, scale = state.at, or_one(state.at.scale)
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
    root: Array = (
        jnp.where(used & used[:, None], matmul(right.T * lengths, right), 0) / scale[:, None]
    )
    return root + jnp.diag(jnp.where(used, 0, or_one(geometry.size(state.x))))


def _axes(hessian: Array, free: Array, eps: float) -> tuple[Array, Array]:
    """The determined and the other eigenvectors among what is `free`, each with zeros for the rest.

    The determined ones have unit curvature.
    """
    hessian = jnp.where(free & free[:, None], finite_or_zero(hessian), 0)
    # Where J vanishes, its inverse root is far too long for the curvature that is really there.
    sizes = jnp.sqrt(jnp.maximum(jnp.abs(jnp.diag(hessian)), 1))
    hessian = hessian / sizes / sizes[:, None]
    # Above every eigenvalue, so that the coordinates left out come last and mix with no other.
    apart = 2 * (1 + jnp.abs(hessian).sum(axis=1).max())
    values, vectors = jnp.linalg.eigh(hessian + jnp.diag(jnp.where(free, 0, apart)))
    is_kept, is_flat = jnp.arange(len(free)) < free.sum(), values <= cancellation(eps)
    vectors = jnp.where(free[:, None] & is_kept, vectors / sizes[:, None], 0)
    return jnp.where(is_flat, 0, vectors / jnp.sqrt(values)), jnp.where(is_flat, vectors, 0)


def _with_entries(function: Residuals, x: Array, directions: Array) -> Array:
    """Columns of changes in the coordinates, each followed by the changes in the entries."""
    of_entries = jax.vmap(lambda v: jax.jvp(function.entries, [x], [v])[1], 1, 1)(directions)
    return jnp.concatenate([directions, of_entries.astype(float)])


def _as_reals(array: Array) -> Array:
    parts = [array.real, array.imag] if jnp.iscomplexobj(array) else [array]
    return jnp.concatenate([part.ravel() for part in parts]).astype(float)


def _from_reals(reals: Array, like: Array) -> Array:
    values = from_jax(jax.lax.complex(*jnp.split(reals, 2))) if jnp.iscomplexobj(like) else reals
    return values.reshape(like.shape).astype(like.dtype)


def _where_defined(tangent: Array, success: Array, flat: Array, rounding: float) -> Array:
    """The tangent, with NaN for what has no derivative.

    A product with NaN would, in reverse mode, also spoil gradients that do not depend on that part:
    those of a batch whose failures are masked, or of a combination that the data do determine.
    A linear solve is the one public way to give the two modes a rule each, under `vmap` too.
    """

    def forward(_: object, tangent: Array) -> Array:
        return jnp.where(success & ~flat.any(axis=1), tangent, jnp.nan)

    def reverse(_: object, cotangent: Array) -> Array:
        left, terms = matmul(cotangent, flat), matmul(jnp.abs(cotangent), jnp.abs(flat))
        is_undefined = jnp.where(success, (jnp.abs(left) > rounding * terms).any(), cotangent.any())
        return jnp.where(is_undefined, jnp.nan, cotangent)

    defined: Array = jax.lax.custom_linear_solve(lambda v: v, tangent, forward, reverse)
    return defined
