"""What a compiled call refuses, and why."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from leafwise.errors import LeafwiseTypeError, LeafwiseValueError
from leafwise.tree import (
    PYTHON_NUMBERS,
    Node,
    buffers_of,
    check_not_narrowed,
    check_not_released,
    device_name,
    is_array,
    is_concrete,
    is_numeric,
    quoted,
    short_repr,
)

_MAKE_STATIC = "mark the field with leafwise.static(), or list the argument in static_argnames"


def check_inputs(leaves: Sequence[Node]) -> None:
    """Refuse leaves that are not arrays, or that JAX could not use as they are."""
    for leaf in leaves:
        if not is_array(leaf.value):
            raise not_an_array(leaf)
        check_not_released(leaf.value, leaf.path)
        check_not_narrowed(leaf.value, leaf.path)
    pinned = [leaf for leaf in leaves if is_concrete(leaf.value) and leaf.value.committed]
    for leaf in pinned[1:]:
        first, other = pinned[0].value.sharding, leaf.value.sharding
        if first.device_set != other.device_set:
            raise LeafwiseValueError(
                f"{quoted(pinned[0].path)} is on {device_name(first)}, but {quoted(leaf.path)} is "
                f"on {device_name(other)}.\nPut them on the same devices with jax.device_put."
            )


def check_outputs(leaves: Sequence[Node]) -> None:
    """Refuse result leaves that a compiled program cannot return."""
    for leaf in leaves:
        if not is_numeric(leaf.value):
            raise not_an_array(leaf, "return it in a field marked with leafwise.static()")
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


def not_an_array(leaf: Node, make_static: str = _MAKE_STATIC) -> LeafwiseTypeError:
    """The refusal of a leaf, with the fix that suits what it is."""
    value, name = leaf.value, type(leaf.value).__name__
    base = next(filter(jax.tree_util.is_tree_node, type(value).__mro__), None)
    register = "with @leafwise.model or PytreePolicy().register"
    if base is not None:
        found = f"a {name}, which is not a pytree although its base class {base.__name__} is"
        fix = f"Register {name} too, {register}."
        if issubclass(base, dict | list | tuple):
            fix = f"Convert it to a plain {base.__name__}."
    elif isinstance(value, PYTHON_NUMBERS):
        found = f"the Python {name} {short_repr(value)}, not an array"
        fix = f"Convert it with leafwise.as_arrays(tree). If it is configuration, {make_static}."
    elif isinstance(value, np.ndarray | np.generic):
        found = f"a NumPy array of {value.dtype}, which JAX cannot hold"
        fix = "Convert it to numbers with .astype, or leave it out of the tree."
    elif hasattr(value, "__array__"):
        found, fix = f"a {name}, not a JAX or NumPy array", "Convert it with numpy.asarray."
    elif hasattr(value, "__dict__") or hasattr(value, "__slots__"):
        found = f"a {name}, which is neither an array nor a registered pytree"
        fix = f"Register its class {register}. If it is configuration, {make_static}."
        if callable(value) and hasattr(value, "__name__"):
            found, fix = f"a {name}, not an array", f"To make it static, {make_static}."
    else:
        found, fix = f"a {name}, not an array", f"To make it static, {make_static}."
    return LeafwiseTypeError(f"{quoted(leaf.path)} is {found}.\n{fix}")
