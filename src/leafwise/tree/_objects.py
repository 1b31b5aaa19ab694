"""Objects as Python sees them, whether or not they are pytrees."""

import contextlib
import functools
from types import MemberDescriptorType
from typing import Any

import jax

from leafwise.tree._equinox import is_placeholder


@functools.lru_cache(maxsize=1024)
def slots_of(cls: type) -> tuple[str, ...]:
    """The names of the slots of a class and its bases."""
    bases = (vars(base) for base in cls.__mro__ if "__slots__" in vars(base))
    found = (name for own in bases for name, v in own.items() if type(v) is MemberDescriptorType)
    return tuple(dict.fromkeys(found))


def attributes_of(obj: Any) -> dict[str, Any]:
    """What an object stores, in its slots and its `__dict__`. None of its code runs."""
    kind: type = type(obj)
    state = {}
    for name in slots_of(kind):
        with contextlib.suppress(AttributeError):
            state[name] = object.__getattribute__(obj, name)
    if kind.__dictoffset__:
        with contextlib.suppress(AttributeError):
            state.update(object.__getattribute__(obj, "__dict__"))
    return state


def why_a_leaf(value: Any) -> tuple[str, str] | None:
    """For an object that JAX does not look into: what it is, and how to make JAX do so."""
    kind: type = type(value)
    name = kind.__name__
    if base := next(filter(jax.tree_util.is_tree_node, kind.__mro__), None):
        found = f"a {name}, which is not a pytree although its base class {base.__name__} is"
        if issubclass(base, dict | list | tuple):
            return found, f"Convert it to a plain {base.__name__}."
        return found, f"Register {name} too, in the same way as {base.__name__}."
    is_function = callable(value) and hasattr(value, "__name__")
    has_state = hasattr(value, "__dict__") or hasattr(value, "__slots__")
    if is_function or is_placeholder(value) or not has_state or hasattr(value, "__array__"):
        return None
    found = f"a {name}, which is neither an array nor a registered pytree"
    return found, "Register its class with @leafwise.PytreePolicy().register."
