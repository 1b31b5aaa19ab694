"""What goes into a user's function of `(model, *args)`, and what must come out."""

import numbers
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.errors import LeafwiseTypeError, _warn
from leafwise.params._integers import without_wrapping
from leafwise.params._labels import misaligned
from leafwise.tree import (
    check_not_narrowed,
    check_only_numbers,
    in_unit,
    is_array,
    is_instance,
    is_numeric,
    kind_name,
    meaning_of,
    plain_numpy,
    quoted,
    walk,
)


def as_data(args: Any) -> tuple[Any, ...]:
    """`args`, with lists of numbers and pandas Series as arrays. No array is read or copied."""
    if not isinstance(args, tuple | list):
        raise LeafwiseTypeError(
            f"args must be a tuple, but got {kind_name(args)}.\nWrite args=(data,), with the comma."
        )
    converted = []
    for number, arg in enumerate(args):
        root = walk(arg, _is_number_list, f"args[{number}]")
        leaves = [_as_data(leaf.value, leaf.path) for leaf in root.leaves()]
        converted.append(root.rebuild(leaves))
    return tuple(converted)


def label_doubts(args: Any) -> list[str]:
    """Warnings of labelled arguments that `as_data` pairs otherwise than their library would."""
    return misaligned(args, lambda value: type(value) is list and _is_number_list(value[:1]))


def _is_number_list(value: Any) -> bool:
    """Whether this is a rectangular list of numbers."""
    if type(value) is not list:
        return False
    level = value
    for _ in range(32):
        if not level or not all(type(item) in (list, tuple) for item in level):
            break
        if len(set(map(len, level))) > 1:
            return False
        level = [inner for item in level for inner in item]
    return all(issubclass(kind, numbers.Number | np.bool_) for kind in set(map(type, level)))


def _as_data(value: Any, path: str) -> Any:
    if hasattr(value, "dtype"):  # any other object reaches the function as it is, unit and all
        check_only_numbers(value, path)
    if type(value) is list:
        array = np.array(value)
        if array.dtype.kind in "fc":  # Python floats may narrow
            return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
    elif isinstance(value, jax.Array | np.generic) or not hasattr(value, "dtype"):
        return value
    elif isinstance(value, np.ndarray):
        array = value
    elif _is_rich_table(value):
        return value
    elif hasattr(value, "to_numpy") and "pandas" in sys.modules and hasattr(value, "isna"):
        # Nullable columns hold pandas.NA, which NumPy can only keep as an object.
        lacking = value.dtype.kind in "biuf" and value.isna().any()
        array = value.to_numpy(float, na_value=np.nan) if lacking else value.to_numpy()
    elif hasattr(value, "__array__") and not isinstance(value, type):
        array = np.asanyarray(value)  # keeps a mask
        check_only_numbers(array, path)
    else:
        return value
    if not is_array(array) and not (array.dtype.names and is_array(array[array.dtype.names[0]])):
        raise LeafwiseTypeError(
            f"{quoted(path)} holds {array.dtype} values, not numbers.\nConvert it first: "
            ".astype(float) for numbers held as text or objects, elapsed time for dates."
        )
    return array


def _is_rich_table(value: Any) -> bool:
    """Whether this is an Astropy table that would lose units or masks as a record array."""
    if not is_instance(value, "astropy.table", "Table"):
        return False
    return any(meaning_of(column) or np.ma.is_masked(column) for column in value.itercols())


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
    if doubts := label_doubts(args):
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
