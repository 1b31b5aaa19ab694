"""Which function of JAX's does what one of NumPy's or SciPy's does."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_SPECIAL = frozenset(
    """beta betaln entr erf erfc erfcx erfinv expit gamma gammainc gammaincc gammaln i0 i0e i1 i1e
    log_ndtr logit ndtr ndtri psi rel_entr wofz xlog1py xlogy""".split()  # noqa: SIM905
)
"""The functions of `scipy.special` that JAX can differentiate twice in every argument."""

_MODULES = {"numpy": jnp, "numpy.fft": jnp.fft, "numpy.linalg": jnp.linalg}

TAKE_SEQUENCES = frozenset(
    {
        np.block,
        np.column_stack,
        np.concatenate,
        np.dstack,
        np.hstack,
        np.select,
        np.stack,
        np.vstack,
    }
)
"""These take a list of arrays. To any other function, a list is one array."""

GIVE_VIEWS = frozenset(
    {np.atleast_1d, np.atleast_2d, np.expand_dims, np.flip, np.moveaxis, np.ravel, np.reshape}
    | {np.squeeze, np.swapaxes, np.transpose}
)
"""Writing to what these return changes their argument."""

READ_NO_NUMBERS = frozenset(
    {np.empty_like, np.iscomplexobj, np.isrealobj, np.ndim, np.ones_like, np.result_type}
    | {np.shape, np.size, np.zeros_like}
)
"""These read none of their argument's numbers, so what they return is known."""


@functools.cache
def for_ufunc(ufunc: np.ufunc) -> Callable[..., Any] | None:
    """JAX's counterpart, for operands that are first cast as NumPy would cast them."""
    name, special = ufunc.__name__, sys.modules.get("scipy.special")
    if getattr(np, name, None) is ufunc:
        return getattr(jnp, name, None)
    if getattr(special, name, None) is not ufunc:
        return None
    if name in ("cbrt", "exp2", "expm1", "log1p"):
        return getattr(jnp, name)  # type: ignore[no-any-return]
    from jax.scipy import special as ours  # slow to import, and only now needed

    return getattr(ours, {"psi": "digamma"}.get(name, name), None) if name in _SPECIAL else None


def for_function(function: Callable[..., Any]) -> Callable[..., Any] | None:
    """JAX's counterpart of a function that is not a ufunc."""
    if function in (np.round, np.around):  # which has no slope, though what it rounds has
        return None
    if function is np.polyval:
        return _horner
    return getattr(_MODULES.get(function.__module__), function.__name__, None)


def _horner(p: Any, x: Any) -> Any:
    """JAX's own `polyval` is a loop, which native code does not take."""
    return functools.reduce(lambda total, c: total * x + c, p, jnp.zeros_like(x))


def cast(array: Any, dtype: np.dtype[Any]) -> Any:
    """In NumPy's dtype, or the narrower one that stands for it with x64 off."""
    return jnp.asarray(array).astype(jax.dtypes.canonicalize_dtype(dtype))


def indexed(array: Any, index: Any) -> Any:
    """`array[index]`."""
    return jnp.asarray(array)[index]


def assigned(array: Any, index: Any, values: Any) -> Any:
    """The array after `array[index] = values`."""
    array = jnp.asarray(array)
    return array.at[index].set(cast(values, array.dtype))


def piecewise(x: Any, conditions: Any, pieces: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    """`np.piecewise` in terms of masks, which the stand-in for an array carries out."""
    conditions = list(conditions) if isinstance(conditions, list | tuple) else [conditions]
    if len(pieces) == len(conditions) + 1:
        conditions.append(~functools.reduce(np.logical_or, conditions))
    y = np.zeros_like(x)
    for where, piece in zip(conditions, pieces, strict=True):
        y[where] = piece(x[where], *args, **kwargs) if callable(piece) else piece
    return y
