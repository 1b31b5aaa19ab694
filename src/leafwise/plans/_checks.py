"""What a compiled call refuses, and why."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from leafwise.errors import LeafwiseTypeError, LeafwiseValueError
from leafwise.plans._advice import how_to_make_static
from leafwise.tree import (
    PYTHON_NUMBERS,
    Node,
    buffers_of,
    can_change,
    check_not_narrowed,
    check_not_released,
    device_name,
    is_array,
    is_concrete,
    is_numeric,
    layer_settings,
    quoted,
    short_repr,
    why_a_leaf,
)


def check_inputs(roots: Sequence[Node], *, arrays_only: bool = True, shapes: bool = False) -> None:
    """Refuse leaves that JAX could not use as they are.

    Without `arrays_only`, other leaves that cannot change in place are let through. With `shapes`,
    a `ShapeDtypeStruct` can stand for an array.
    """
    leaves = [leaf for root in roots for leaf in root.leaves()]
    for leaf in leaves:
        if is_array(leaf.value):
            check_not_released(leaf.value, leaf.path)
            check_not_narrowed(leaf.value, leaf.path)
        elif shapes and isinstance(leaf.value, jax.ShapeDtypeStruct):
            if isinstance(leaf.value.dtype, np.dtype):
                check_not_narrowed(np.empty(0, leaf.value.dtype), leaf.path)
        elif arrays_only or can_change(leaf.value, is_leaf=True):
            is_setting = any(leaf in layer_settings(root) for root in roots)
            raise _not_an_array(leaf, how_to_make_static(leaf.path, roots), is_setting=is_setting)
    pinned = [leaf for leaf in leaves if is_concrete(leaf.value) and leaf.value.committed]
    for leaf in pinned[1:]:
        first, other = pinned[0].value.sharding, leaf.value.sharding
        if first.device_set != other.device_set:
            raise LeafwiseValueError(
                f"{quoted(pinned[0].path)} is on {device_name(first)}, but {quoted(leaf.path)} is "
                f"on {device_name(other)}.\nPut them on the same devices with jax.device_put."
            )


def check_outputs(root: Node) -> None:
    """Refuse result leaves that a compiled program cannot return."""
    for leaf in root.leaves():
        if not is_numeric(leaf.value):
            raise _not_an_array(leaf, how_to_make_static(leaf.path, [root], is_result=True))
        check_not_narrowed(leaf.value, leaf.path)


def check_donation(leaves: Sequence[Any], donated: Sequence[int], paths: Sequence[str]) -> None:
    """Refuse to donate a buffer that the call also receives at another path."""
    given = set(donated)
    first: dict[Hashable, int] = {}
    for i, leaf in enumerate(leaves):
        for buffer in buffers_of(leaf) if is_concrete(leaf) else ():
            j = first.setdefault(buffer, i)
            if j != i and (i in given or j in given):
                raise LeafwiseValueError(
                    f"{quoted(paths[j])} and {quoted(paths[i])} share one buffer, and a donated "
                    "buffer can be passed only once.\nPass a copy for one of them: jnp.copy(array)."
                )


def _not_an_array(leaf: Node, make_static: str, *, is_setting: bool = False) -> LeafwiseTypeError:
    """The refusal of a leaf, with the fix that suits what it is."""
    value, name = leaf.value, type(leaf.value).__name__
    if is_setting:
        found, fix = "a setting of its layer, not an array", f"To keep it as it is, {make_static}."
    elif isinstance(value, PYTHON_NUMBERS):
        found = f"the Python {name} {short_repr(value)}, not an array"
        fix = f"Convert it with leafwise.as_arrays(tree). If it is configuration, {make_static}."
        if isinstance(value, int):
            fix = (
                f"If it is configuration, such as a loop count, a shape or a flag, {make_static}. "
                "If it is data, convert it with leafwise.as_arrays(tree)."
            )
    elif jax.export.is_symbolic_dim(value):
        found, fix = f"the symbolic length {value}", "Convert it with jax.numpy.asarray."
    elif isinstance(value, np.ndarray | np.generic):
        found = f"a NumPy array of {value.dtype}, which JAX cannot hold"
        fix = "Convert it to numbers with .astype, or leave it out of the tree."
    elif why := why_a_leaf(value):
        found, fix = why
        if type(value).__hash__ is not None:
            fix += f" If it is configuration, {make_static}."
    elif hasattr(value, "__array__"):
        found, fix = f"a {name}, not a JAX or NumPy array", "Convert it with numpy.asarray."
    elif type(value).__hash__ is None:
        found = f"a {name}, not an array"
        fix = f"Make it immutable, as a tuple, frozenset or bytes, and {make_static}."
    else:
        found, fix = f"a {name}, not an array", f"To keep it as it is, {make_static}."
    return LeafwiseTypeError(f"{quoted(leaf.path)} is {found}.\n{fix}")
