"""The derivatives of a minimum with respect to the data, by the implicit function theorem.

The gradient is zero at the minimum whatever the data, so the minimum moves by minus the inverse
Hessian times the change that the data make in the gradient. No solver step is differentiated.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from leafwise.fitting.drivers._traced_cost import Residuals, TracedCost
from leafwise.programs import unchecked
from leafwise.solvers import cancellation, matmul


class Minimum(NamedTuple):
    """Where a fit ended, with nothing that can be differentiated.

    Attributes:
        values: The coordinates, then the free entries, then the cost.
        axes: The directions that the data determine, as columns; the other columns are zero.
        flat: Likewise, those that they do not.
    """

    values: jax.Array
    success: jax.Array
    unit: jax.Array
    axes: jax.Array
    flat: jax.Array


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def following(function: Residuals, found: Minimum, inputs: Sequence[jax.Array]) -> jax.Array:
    """`found.values`, as a function of the inputs: the start, and then the data."""
    return found.values


def _following_jvp(
    function: Residuals,
    primals: tuple[Minimum, Sequence[jax.Array]],
    tangents: tuple[Minimum, Sequence[jax.Array | SymbolicZero]],
) -> tuple[jax.Array, jax.Array]:
    found, inputs = primals
    # By this rule again, so that derivatives of the derivatives follow the minimum too.
    values = following(function, found, inputs)
    changes = {
        place: tangent
        for place, tangent in enumerate(tangents[1])
        if not isinstance(tangent, SymbolicZero) and jnp.issubdtype(tangent.dtype, jnp.inexact)
    }
    with unchecked():
        change = jnp.concatenate([jnp.zeros(0), *map(_as_reals, changes.values())])
        cost, x = TracedCost(function, inputs[1:], found.unit), values[: len(found.axes)]
        jacobian = _jacobian(cost, x, found.axes, inputs, list(changes))
        tangent = matmul(jnp.where(found.success, jacobian, 0), change)
        flat = jnp.pad(_with_entries(cost, x, found.flat), ((0, 1), (0, 0)))
        flat, rounding = jax.lax.stop_gradient(flat), cancellation(function.algebra.eps)
        return values, _where_defined(tangent, found.success, flat, rounding)


following.defjvp(_following_jvp, symbolic_zeros=True)


def _jacobian(
    cost: TracedCost, x: jax.Array, axes: jax.Array, inputs: Sequence[jax.Array], places: list[int]
) -> jax.Array:
    """That of the coordinates, the entries and the cost, by the inputs at these places."""
    count = len(x)
    ends = np.cumsum([count, *(_as_reals(inputs[place]).size for place in places)])

    def moved(change: jax.Array) -> tuple[TracedCost, jax.Array]:
        along, *parts = jnp.split(change, ends[:-1])
        changed = list(inputs)
        for place, part in zip(places, parts, strict=True):
            changed[place] = inputs[place] + _from_reals(part, inputs[place])
        return cost._replace(data=changed[1:]), x + matmul(axes, along)

    both = cost.slope_derivatives(moved, int(ends[-1]), axes)
    is_used = axes.any(axis=0)
    hessian = jnp.where(is_used & is_used[:, None], both[:-1, :count], jnp.eye(count))
    along = -jnp.linalg.solve(hessian, jnp.where(is_used[:, None], both[:-1, count:], 0))
    # The cost is stationary, so that it changes only by what the data do to it directly.
    of_cost = 2 * both[-1:, count:] * cost.unit * cost.unit
    return jnp.concatenate([matmul(_with_entries(cost, x, axes), along), of_cost])


def _with_entries(cost: TracedCost, x: jax.Array, directions: jax.Array) -> jax.Array:
    """Columns of changes in the coordinates, each followed by the changes in the entries."""
    of_entries = jax.vmap(lambda v: jax.jvp(cost.entries, [x], [v])[1], 1, 1)(directions)
    return jnp.concatenate([directions, of_entries.astype(float)])


def _as_reals(array: jax.Array) -> jax.Array:
    parts = [array.real, array.imag] if jnp.iscomplexobj(array) else [array]
    return jnp.concatenate([part.ravel() for part in parts]).astype(float)


def _from_reals(reals: jax.Array, like: jax.Array) -> jax.Array:
    values = jax.lax.complex(*jnp.split(reals, 2)) if jnp.iscomplexobj(like) else reals
    return values.reshape(like.shape).astype(like.dtype)


def _where_defined(
    tangent: jax.Array, success: jax.Array, flat: jax.Array, rounding: float
) -> jax.Array:
    """The tangent, with NaN for what has no derivative.

    A product with NaN would, in reverse mode, also spoil gradients that do not depend on that part:
    those of a batch whose failures are masked, or of a combination that the data do determine.
    A linear solve is the one public way to give the two modes a rule each, under `vmap` too.
    """

    def forward(_: object, tangent: jax.Array) -> jax.Array:
        return jnp.where(success & ~flat.any(axis=1), tangent, jnp.nan)

    def reverse(_: object, cotangent: jax.Array) -> jax.Array:
        left, terms = matmul(cotangent, flat), matmul(jnp.abs(cotangent), jnp.abs(flat))
        is_undefined = jnp.where(success, (jnp.abs(left) > rounding * terms).any(), cotangent.any())
        return jnp.where(is_undefined, jnp.nan, cotangent)

    defined: jax.Array = jax.lax.custom_linear_solve(lambda v: v, tangent, forward, reverse)
    return defined
