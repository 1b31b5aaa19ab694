"""One type for the arrays of NumPy and JAX, and one for their functions.

The libraries' own annotations share no base. JAX follows NumPy's interface, so its arrays are
described by NumPy's type, and cross over to it here.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias, cast

import jax
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

Array: TypeAlias = NDArray[Any]
"""A NumPy array, a JAX array or a tracer, of any rank. Only NumPy's can be written to."""

Index: TypeAlias = Array | np.integer[Any] | int
"""A position along an axis, or an array of them."""

ABSENT = cast(Array, None)
"""None, in a field whose readers know by other means that it is filled, such as the matrix of a
quadratic that has been evaluated. Where they must look, the field is an `Array | None`."""

_Unary: TypeAlias = Callable[[ArrayLike], Array]
_Binary: TypeAlias = Callable[[ArrayLike, ArrayLike], Array]
_WithOptions: TypeAlias = Callable[..., Array]


class _Linalg(Protocol):
    eigh: Callable[[Array], tuple[Array, Array]]
    qr: Callable[[Array, str], Array]
    svd: Callable[..., tuple[Array, Array, Array]]


class Namespace(Protocol):
    """What is used of `numpy` and `jax.numpy`."""

    inf: float
    nan: float
    linalg: _Linalg
    finfo: Callable[[np.dtype[Any]], np.finfo[Any]]
    iscomplexobj: Callable[[ArrayLike], bool]
    issubdtype: Callable[[DTypeLike, DTypeLike], bool]
    divmod: Callable[[ArrayLike, ArrayLike], tuple[Array, Array]]
    split: Callable[[Array, ArrayLike], list[Array]]
    where: Callable[[ArrayLike, ArrayLike, ArrayLike], Array]
    clip: Callable[[ArrayLike, ArrayLike, ArrayLike], Array]
    abs: _Unary
    arctan: _Unary
    diag: _Unary
    exp: _Unary
    isfinite: _Unary
    isinf: _Unary
    isnan: _Unary
    log: _Unary
    log1p: _Unary
    sin: _Unary
    sqrt: _Unary
    append: _Binary
    fmax: _Binary
    hypot: _Binary
    maximum: _Binary
    minimum: _Binary
    arange: _WithOptions
    array: _WithOptions
    asarray: _WithOptions
    broadcast_to: _WithOptions
    concatenate: _WithOptions
    cumsum: _WithOptions
    full: _WithOptions
    full_like: _WithOptions
    matmul: _WithOptions
    max: _WithOptions
    min: _WithOptions
    moveaxis: _WithOptions
    nan_to_num: _WithOptions
    ones: _WithOptions
    ones_like: _WithOptions
    pad: _WithOptions
    repeat: _WithOptions
    sort: _WithOptions
    squeeze: _WithOptions
    stack: _WithOptions
    sum: _WithOptions
    zeros: _WithOptions
    zeros_like: _WithOptions


jnp = cast(Namespace, jax.numpy)
"""`jax.numpy`, for code that is always traced and hands its arrays to solvers."""

NUMPY = cast(Namespace, np)


def namespace(array: Array | jax.Array) -> Namespace:
    """`jax.numpy` for a JAX array, and otherwise `numpy`."""
    return jnp if isinstance(array, jax.Array) else NUMPY


def from_jax(array: jax.Array) -> Array:
    """The same array, as solvers type it."""
    return cast(Array, array)


def to_jax(array: Array) -> jax.Array:
    """The same array, as JAX types it."""
    return cast(jax.Array, array)
