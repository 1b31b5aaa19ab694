"""The `args` of a user's function, with their data as arrays."""

import numbers
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from leafwise.data._axes import axes_of
from leafwise.data._containers import MOST_AXES, as_array, is_container
from leafwise.errors import LeafwiseTypeError
from leafwise.tree import is_instance, kind_name, meaning_of, quoted, walk

_NUMBERS = (numbers.Number, np.bool_, type(np.ma.masked))


def as_data(args: Any) -> tuple[Any, ...]:
    """`args`, with lists of numbers and other libraries' arrays as NumPy's, which are not copied.

    A container with no dtype, such as a data frame, is an object that the function gets whole.
    """
    if not isinstance(args, tuple | list):
        raise LeafwiseTypeError(
            f"args must be a tuple, but got {kind_name(args)}.\nWrite args=(data,), with the comma."
        )
    converted = []
    for number, arg in enumerate(args):
        root = walk(arg, _is_number_list, f"args[{number}]")
        leaves = [
            _as_argument(leaf.value, quoted(leaf.path)) if _is_data(leaf.value) else leaf.value
            for leaf in root.leaves()
        ]
        converted.append(root.rebuild(leaves))
    return tuple(converted)


def _as_argument(value: Any, name: str) -> NDArray[Any]:
    """As `as_array`. Python floats have no precision of their own, so a list of them may narrow."""
    array = as_array(value, name)
    if isinstance(value, list | tuple) and array.dtype.kind in "fc":
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
    return array


def labelled_leaves(tree: Any, path: str = "") -> dict[str, Any]:
    """The containers in a tree whose axes have names or labels, by path."""
    root = walk(tree, lambda value: type(value) is list and _is_number_list(value[:1]), path)
    return {leaf.path: leaf.value for leaf in root.leaves() if axes_of(leaf.value)}


def _is_data(value: Any) -> bool:
    if type(value) is list or isinstance(value, np.ndarray):
        return True
    return is_container(value) and hasattr(value, "dtype") and not _is_rich_table(value)


def _is_number_list(value: Any) -> bool:
    """Whether this is a rectangular list of numbers."""
    if type(value) is not list:
        return False
    level = value
    for _ in range(MOST_AXES):
        if not level or not all(type(item) in (list, tuple) for item in level):
            break
        if len(set(map(len, level))) > 1:
            return False
        level = [inner for item in level for inner in item]
    return all(issubclass(kind, _NUMBERS) for kind in set(map(type, level)))


def _is_rich_table(value: Any) -> bool:
    """Whether this is an Astropy table that would lose units or masks as a record array."""
    if not is_instance(value, "astropy.table", "Table"):
        return False
    return any(meaning_of(column) or np.ma.is_masked(column) for column in value.itercols())
