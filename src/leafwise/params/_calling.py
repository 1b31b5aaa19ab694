"""What goes into a user's function of `(model, *args)`, and what must come out."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.data import as_data, label_doubts, labelled_leaves
from leafwise.errors import LeafwiseTypeError, _warn
from leafwise.params._integers import without_wrapping
from leafwise.tree import (
    check_not_narrowed,
    in_unit,
    is_array,
    is_numeric,
    kind_name,
    plain_numpy,
    walk,
)


def widened(value: Any) -> Any:
    """Narrow integers as JAX's default ones, so that counts neither wrap nor turn float32."""
    dtype, wide = value.dtype, np.dtype(jax.dtypes.canonicalize_dtype(int))
    is_raw_key = dtype == np.uint32 and value.shape[-1:] == (2,)
    if jnp.issubdtype(dtype, jnp.integer) and dtype.itemsize < wide.itemsize and not is_raw_key:
        return value.astype(wide)
    return value


def prepared_args(args: Any, function: Callable[..., Any]) -> tuple[Any, ...]:
    """`args` as `function` is called with them directly. Warns at the line above the caller."""
    root = walk(as_data(args), path="args")
    if doubts := label_doubts(labelled_leaves(tuple(args), "args")):
        _warn("\n".join(doubts), depth=2)
    leaves = []
    for leaf in root.leaves():
        value = leaf.value
        if is_array(value):
            check_not_narrowed(value, leaf.path)
            value = widened(
                value if isinstance(value, jax.Array) else jnp.array(plain_numpy(value))
            )
        leaves.append(value)
    return tuple(root.rebuild(without_wrapping(function, root, leaves)))


def real_scalar(value: Any, who: str) -> jax.Array:
    """What a function returned, refused unless it is one real number."""
    value = in_unit(value, None, f"The result of {who}")
    if not is_numeric(value) or np.shape(value) or jnp.iscomplexobj(value):
        shape = f" of shape {np.shape(value)}" if is_numeric(value) else ""
        raise LeafwiseTypeError(
            f"{who} must return a real scalar, but returned {kind_name(value)}{shape}.\n"
            "Sum its terms with jnp.sum. For an array of residuals, use fit."
        )
    return jnp.asarray(value)
