"""`@derived`: properties that are remembered only while that is safe."""

import functools
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Self, TypeVar, cast, overload

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state

from leafwise.errors import LeafwiseError, LeafwiseTypeError
from leafwise.nodes._notes import DERIVED
from leafwise.tree import (
    can_change,
    class_info,
    current_settings,
    fingerprint,
    is_concrete,
    is_released,
    node_data,
    walk,
)

T = TypeVar("T")


class LeafwiseAttributeError(LeafwiseError, AttributeError):
    """An assignment to a derived value."""


class _Snapshot(NamedTuple):
    """A tree as it was. Holding the leaves keeps their identities from being reused."""

    structure: Any
    leaves: list[Any]
    contents: list[bytes]

    def matches(self, other: "_Snapshot | None") -> bool:
        return (
            other is not None
            and self.structure == other.structure
            and all(a is b for a, b in zip(self.leaves, other.leaves, strict=True))
            and self.contents == other.contents
        )


class _Memory(NamedTuple):
    settings: tuple[Any, ...]
    source: _Snapshot
    result: _Snapshot
    value: Any


class _Memories(dict[Any, _Memory]):
    """What one object remembers. Pickles and deep copies start empty."""

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, ()


class derived(Generic[T]):
    """A read-only property for an expensive value computed from the object's own state.

    The value is never a leaf, never saved and never stale, and gradients flow through it. It is
    remembered until a traced or static attribute changes, at any depth. Where that cannot be
    guaranteed it is computed on each read: under tracing, while the object holds something that
    can change in place (such as a NumPy array), and on a class that has only `__slots__` or was not
    registered by `model` or a `PytreePolicy`.
    """

    def __init__(self, method: Callable[[Any], T], /) -> None:
        if not callable(method):
            raise LeafwiseTypeError(
                f"derived takes a method, but got a {type(method).__name__}.\n"
                "Use @derived in place of @property, not on top of it."
            )
        self._method = method
        functools.update_wrapper(cast(Any, self), method, updated=())

    @overload
    def __get__(self, obj: None, owner: type | None = None) -> Self: ...
    @overload
    def __get__(self, obj: object, owner: type | None = None) -> T: ...
    def __get__(self, obj: Any, owner: type | None = None) -> Any:
        if obj is None:
            return self
        if class_info(type(obj)) is None or not hasattr(obj, "__dict__"):
            return self._method(obj)
        state, settings, source = vars(obj), current_settings(), _snapshot(obj, is_result=False)
        known = state.get(DERIVED, {}).get(self)
        if (
            known is not None
            and known.settings == settings
            and known.source.matches(source)
            and known.result.matches(_snapshot(known.value, is_result=True))
        ):
            return known.value
        value = self._method(obj)
        # A new table each time, because a shallow copy of the object shares the old one.
        memories = _Memories(state.get(DERIVED, {}))
        memories.pop(self, None)
        result = None if source is None or _is_tracing() else _snapshot(value, is_result=True)
        if source is not None and result is not None:
            memories[self] = _Memory(settings, source, result, value)
        if memories or known is not None:
            state[DERIVED] = memories
        return value

    def __set__(self, obj: Any, value: Any) -> None:
        name = getattr(self._method, "__name__", "it")
        raise LeafwiseAttributeError(
            f"Cannot assign '{name}': it is derived from the rest of the {type(obj).__name__}.\n"
            "Change the attributes it is computed from."
        )


def _is_tracing() -> bool:
    """Whether a value made now may hold a tracer, even out of sight inside a function."""
    state = get_opaque_trace_state()
    with jax.core.eval_context():
        return bool(state != get_opaque_trace_state())


def _snapshot(tree: Any, *, is_result: bool) -> _Snapshot | None:
    """None if `tree` holds a tracer, or could change without a later snapshot showing it."""
    try:
        root = walk(tree)
    except AttributeError:  # read from __post_init__, before every field is set
        return None
    except LeafwiseError:
        if is_result:  # the value need not be a valid tree
            return None
        raise
    leaves, contents = [], []
    for node in root.nodes():
        value = node.value
        if not node.is_leaf:
            if any(map(can_change, node.statics().values())):
                return None
            continue
        if is_result and type(value) is np.ndarray and not value.dtype.hasobject:
            contents.append(value.tobytes())  # whoever reads it may write to it
        elif is_released(value) if is_concrete(value) else can_change(value, is_leaf=True):
            return None
        leaves.append(value)
    structure = jax.tree.structure(tree)
    return _Snapshot((structure, fingerprint(node_data(structure))), leaves, contents)
