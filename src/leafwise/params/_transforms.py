"""The constraints of one leaf, applied to an array in the leaf's own shape.

It gives the coordinates that `Chart` gives, but by masks that broadcast and not by positions, so a
large leaf needs no index as large as itself, and keeps its sharding.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from leafwise.params._bijectors import AbstractBijector, Identity, Sigmoid, innermost
from leafwise.params._bounds import float_info, just_inside
from leafwise.params._chart import is_users
from leafwise.params._compact import Mask
from leafwise.params._rules import BOX, INTERVAL, Given, Rules

Map = Callable[[jax.Array], jax.Array]


class _Piece(NamedTuple):
    """The free entries that one map transforms."""

    mask: Mask
    forward: Map
    inverse: Map


def constrained(rules: Rules, u: jax.Array, dtype: DTypeLike) -> jax.Array:
    """The physical values at `u`. Those of entries that are not free mean nothing."""
    value = _strong(u, dtype)
    for mask, forward, _ in _pieces(rules, dtype):
        # Other entries are kept out of the map, where they could overflow and spoil the gradient.
        mapped = forward(_where(mask, u.astype(_working(u.dtype, dtype)), 0))
        value = _where(mask, _strong(mapped, dtype), value)
    return value


def unconstrained(rules: Rules, value: jax.Array) -> jax.Array:
    """A new array of unconstrained values, with zeros for the entries that are not free."""
    u, dtype = _strong(value, value.dtype), value.dtype
    for mask, forward, inverse in _pieces(rules, dtype):
        inside = value.astype(_working(dtype))
        if not mask.all():
            inside = jnp.where(mask, inside, forward(jnp.zeros_like(inside)))
        u = _where(mask, _strong(inverse(inside), dtype), u)
    # A copy, so that a training step may donate it and leave the model whole.
    return jnp.copy(u) if rules.mask.all() else jnp.where(rules.mask, u, 0)


def contains(rules: Rules, value: jax.Array) -> jax.Array:
    """Which entries lie in their domains, or are not free."""
    inside, eps = jnp.isfinite(value), float(float_info(value.dtype).eps)
    for family, mask, *limits in rules.given:
        constraint = family.constraint
        lower, upper = (limit.astype(value.dtype) for limit in limits)
        if not isinstance(constraint, AbstractBijector):
            within = (value >= lower) & (value <= upper)
        elif family.coordinates is not None:
            within = constraint._contains(value.astype(_working(value.dtype)), eps)
        elif is_users(constraint):
            within = jnp.vectorize(lambda y, c=constraint: c._contains(y, eps))(value)
        else:
            within = (value > lower) & (value < upper)
        inside &= _where(mask, within, True)
    return _where(rules.mask, inside, True)


def _where(mask: Mask, marked: jax.Array, others: Any) -> jax.Array:
    return marked if mask.all() else jnp.where(mask, marked, others)


def _strong(value: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Never weakly typed, or a step would compile again once an update made it strong."""
    return jax.lax.convert_element_type(value, dtype)


def _working(*dtypes: DTypeLike) -> DTypeLike:
    """At least single precision, which factorisations need."""
    return jnp.result_type(np.float32, *dtypes)


def _pieces(rules: Rules, dtype: DTypeLike) -> Iterator[_Piece]:
    for given in rules.given:
        bijector: Any = given.family.constraint
        mask = given.mask & rules.mask
        if not mask.any() or type(bijector) is Identity:
            continue
        if given.family in (BOX, INTERVAL):
            yield from _limited(given._replace(mask=mask), dtype)
        elif is_users(bijector) and given.family.coordinates is None:
            # As in the vector, it is handed one number at a time.
            yield _Piece(mask, _each(bijector.forward), _each(bijector.inverse))
        else:
            yield _Piece(mask, bijector.forward, bijector.inverse)


def _each(function: Map) -> Map:
    return lambda x: jax.vmap(lambda entry: function(entry))(x.ravel()).reshape(x.shape)


def _limited(given: Given, dtype: DTypeLike) -> Iterator[_Piece]:
    """A sigmoid between two limits, and an exponential from one."""
    family, mask, lower, upper = given
    has_lower, has_upper = np.isfinite(lower), np.isfinite(upper)

    def off_edge(y: jax.Array) -> jax.Array:
        if family is not BOX:
            return y
        eps = np.asarray(float_info(dtype).eps, y.dtype)
        return just_inside(y, lower.astype(y.dtype), upper.astype(y.dtype), eps)

    if (mask & (both := has_lower & has_upper)).any():
        low, high = np.where(both, lower, 0), np.where(both, upper, 1)
        sigmoid, ends = Sigmoid(low, high), innermost(low.astype(dtype), high.astype(dtype))
        yield _Piece(
            mask & both,
            # The leaf may be narrower than the working dtype, and would round onto the limit.
            lambda x: jnp.clip(sigmoid.forward(x), *(end.astype(x.dtype) for end in ends)),
            lambda y: sigmoid.inverse(off_edge(y)),
        )
    if (mask & (one := has_lower ^ has_upper)).any():
        edge = np.where(one, np.where(has_lower, lower, upper), 0)
        side = np.where(has_lower, 1, -1)
        yield _Piece(
            mask & one,
            lambda x: edge.astype(x.dtype) + side.astype(x.dtype) * jnp.exp(x),
            lambda y: jnp.log(side.astype(y.dtype) * (off_edge(y) - edge.astype(y.dtype))),
        )
