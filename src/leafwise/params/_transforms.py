"""The one place where a constraint is applied to an array.

`Chart` hands it entries that it has picked out of the vector. `unconstrain` and `constrain` hand it
a whole leaf and a mask that broadcasts, so that a large leaf needs no index as large as itself, and
keeps its sharding.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from leafwise.params._bijectors import AbstractBijector, Identity, Sigmoid, is_users
from leafwise.params._bounds import just_inside
from leafwise.params._compact import Mask
from leafwise.params._rules import BOX, INTERVAL, Family

Map = Callable[[jax.Array], jax.Array]

_ALL = np.array(True)


class _Piece(NamedTuple):
    """The entries that one bijector transforms, and its three functions."""

    mask: Mask
    forward: Map
    inverse: Map
    log_det_jacobian: Map


class Transform(NamedTuple):
    """A constraint, as functions of an array. Entries outside the mask pass through unchanged.

    Attributes:
        limits: Lower and upper, then the first and last numbers between them in the dtype of the
            leaf. They broadcast to the array, as `eps` and `mask` do.
        eps: The precision of the leaf.
    """

    family: Family
    limits: Sequence[NDArray[Any]]
    eps: NDArray[np.float64]
    mask: Mask = _ALL

    def forward(self, x: jax.Array) -> jax.Array:
        """The physical values at coordinates `x`."""
        for piece in self._pieces():
            # Other entries are kept out of the map, where they could overflow and spoil gradients.
            mapped = piece.forward(_where(piece.mask, x, 0))
            x = _where(piece.mask, jnp.asarray(mapped, x.dtype), x)
        return x

    def inverse(self, y: jax.Array) -> jax.Array:
        """The coordinates of the physical values `y`. One on an edge of `Bounds` moves inside."""
        for piece in self._pieces():
            inside = y
            if not piece.mask.all():
                inside = jnp.where(piece.mask, y, piece.forward(jnp.zeros_like(y)).astype(y.dtype))
            y = _where(piece.mask, jnp.asarray(piece.inverse(inside), y.dtype), y)
        return y

    def log_det_jacobian(self, x: jax.Array) -> jax.Array:
        """The log of the determinant of the Jacobian of `forward`."""
        terms = (
            _where(piece.mask, piece.log_det_jacobian(_where(piece.mask, x, 0)), 0)
            for piece in self._pieces()
        )
        return sum((jnp.sum(term).astype(x.dtype) for term in terms), jnp.zeros((), x.dtype))

    def contains(self, y: Any) -> Any:
        """Which entries lie in the domain. Limits are compared in NumPy if `y` is NumPy's."""
        constraint, (lower, upper, *_) = self.family.constraint, self.limits
        eps = float(self.eps.max())
        if not isinstance(constraint, AbstractBijector):
            inside = (y >= lower) & (y <= upper)
        elif self.family.coordinates is not None:
            inside = jnp.broadcast_to(constraint._contains(y, eps), y.shape)
        elif is_users(constraint):
            inside = _each(lambda entry: constraint._contains(entry, eps))(y)
        else:
            inside = (y > lower) & (y < upper)
        return _where(self.mask, inside, True)

    def _pieces(self) -> Iterator[_Piece]:
        bijector: Any = self.family.constraint
        if self.family in (BOX, INTERVAL):
            has_lower, has_upper = map(np.isfinite, self.limits[:2])
            if (self.mask & (both := has_lower & has_upper)).any():
                yield self._between_limits(both)
            if (self.mask & (one := has_lower ^ has_upper)).any():
                yield self._from_one_limit(one)
        elif type(bijector) is not Identity:
            maps = [bijector.forward, bijector.inverse, bijector.forward_log_det_jacobian]
            takes_numbers = is_users(bijector) and self.family.coordinates is None
            yield _Piece(self.mask, *(map(_each, maps) if takes_numbers else maps))

    def _between_limits(self, both: Mask) -> _Piece:
        """A sigmoid. Entries without two limits get those of (0, 1), which keep it finite."""
        lower, upper, first, last = (
            np.where(both, np.asarray(limit, float), other)
            for limit, other in zip(self.limits, (0, 1, 0, 1), strict=True)
        )
        sigmoid = Sigmoid(lower, upper)
        return _Piece(
            self.mask & both,
            # The leaf may be narrower than `x`, and would round onto the limit.
            lambda x: jnp.clip(sigmoid.forward(x), first.astype(x.dtype), last.astype(x.dtype)),
            lambda y: sigmoid.inverse(self._off_edge(y, lower, upper)),
            sigmoid.forward_log_det_jacobian,
        )

    def _from_one_limit(self, one: Mask) -> _Piece:
        """An exponential, up from a lower limit or down from an upper one."""
        lower, upper, *_ = self.limits
        has_lower = np.isfinite(lower)
        edge, side = np.where(one, np.where(has_lower, lower, upper), 0), np.where(has_lower, 1, -1)

        def inverse(y: jax.Array) -> jax.Array:
            distance = self._off_edge(y, lower, upper) - edge.astype(y.dtype)
            return jnp.log(side.astype(y.dtype) * distance)

        return _Piece(
            self.mask & one,
            lambda x: edge.astype(x.dtype) + side.astype(x.dtype) * jnp.exp(x),
            inverse,
            lambda x: x,
        )

    def _off_edge(self, y: jax.Array, lower: NDArray[Any], upper: NDArray[Any]) -> jax.Array:
        if self.family is not BOX:
            return y
        return just_inside(y, *(array.astype(y.dtype) for array in (lower, upper, self.eps)))


def _where(mask: Mask, marked: jax.Array, others: Any) -> jax.Array:
    return marked if mask.all() else jnp.where(mask, marked, others)


def _each(function: Map) -> Map:
    """A user's bijector is handed one number at a time, as `per_element` promises."""
    return lambda x: jax.vmap(lambda entry: function(entry))(x.ravel()).reshape(x.shape)
