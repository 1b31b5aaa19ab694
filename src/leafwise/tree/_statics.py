"""The identity of static values.

Python calls `2` and `2.0` equal, as it does `1` and `True`, or `0.0` and `-0.0`. A program compiled
for one is wrong for the other, so a static value is compared together with its fingerprint.
"""

import dataclasses
import enum
import inspect
import itertools
import math
from collections.abc import Mapping
from types import MethodType
from typing import Any, cast

import jax
import numpy as np

from leafwise.errors import LeafwiseValueError
from leafwise.tree._equinox import is_placeholder

PLAIN_TYPES = frozenset({str, int, bool, bytes, type(None)})
"""Types that are always valid as static values, and whose fingerprint is just the type."""

_CONSTANT_TYPES = (float, complex, np.number, np.bool_, enum.Enum, type)


def fingerprint(value: Any) -> Any:
    """What tells `value` from the values that Python calls equal to it."""
    kind: Any = type(value)
    if kind in PLAIN_TYPES:
        return kind
    if isinstance(value, float | np.floating):
        return kind, math.copysign(1.0, value)
    if isinstance(value, complex | np.complexfloating):
        return kind, math.copysign(1.0, value.real), math.copysign(1.0, value.imag)
    if isinstance(value, frozenset):
        return kind, frozenset((item, fingerprint(item)) for item in value)
    if isinstance(value, Mapping):
        return kind, frozenset((k, fingerprint(k), fingerprint(v)) for k, v in value.items())
    if hasattr(kind, "m_as"):  # Pint calls 1 km and 1000 m equal
        return kind, str(value.units), fingerprint(value.magnitude)
    return kind, *map(fingerprint, _members(value))


def _members(value: Any) -> tuple[Any, ...]:
    """The values that take part when a container is compared."""
    if isinstance(value, tuple | list | frozenset):
        return tuple(value)
    if isinstance(value, Mapping):
        return tuple(value.values())
    kind: Any = type(value)
    if kind.__eq__ is not object.__eq__ and dataclasses.is_dataclass(kind):
        return tuple(getattr(value, f.name) for f in dataclasses.fields(value) if f.compare)
    return ()


def node_data(structure: Any) -> list[Any]:
    """The dict keys or static values of each container in a tree structure, children first.

    JAX compares these with `==`, so it takes their fingerprints to tell structures apart.
    """
    found: list[Any] = []
    leaves = itertools.repeat(None, structure.num_leaves)
    structure.walk(lambda _, data: found.append(data), lambda _: None, leaves)
    return found


def same_static(left: Any, right: Any) -> bool:
    """Whether two static values select the same program."""
    if left is right or (is_placeholder(left) and is_placeholder(right)):
        return True
    if fingerprint(left) != fingerprint(right):
        return False
    try:
        return bool(np.all(left == right))
    except ValueError:  # other libraries' metadata may hold arrays, which have no truth value
        return False


def can_change(value: Any, *, is_leaf: bool = False) -> bool:
    """Whether a static value, or a leaf that is no JAX array, could change in place unnoticed.

    Functions count as constant. A class that hashes by value promises not to change, but a leaf has
    made no such promise.
    """
    kind: Any = type(value)
    if kind in PLAIN_TYPES or isinstance(value, _CONSTANT_TYPES) or is_placeholder(value):
        return False
    if isinstance(value, MethodType):
        return can_change(value.__self__)
    if inspect.isroutine(value) or (callable(value) and hasattr(value, "__wrapped__")):
        return False
    if is_leaf or kind.__hash__ is None or kind.__eq__ is object.__eq__:
        return True
    if dataclasses.is_dataclass(kind) and not cast(Any, kind).__dataclass_params__.frozen:
        return True
    return any(map(can_change, _members(value)))


def check_static(value: Any, what: str) -> None:
    """Refuse a value that cannot identify a compiled program. `what` names it in the message."""
    if type(value) in PLAIN_TYPES:
        return
    if isinstance(value, jax.Array | np.ndarray):
        raise LeafwiseValueError(
            f"{what} holds an array, which is not hashable.\n"
            "Make it traced, or store a tuple of Python numbers."
        )
    try:
        hash(value)
    except TypeError as error:
        for member in _members(value) if isinstance(value, tuple) else ():
            check_static(member, what)
        raise LeafwiseValueError(
            f"{what} holds a {type(value).__name__} that is not hashable ({error}).\n"
            "Use an immutable value, such as a tuple or frozenset, or make it traced."
        ) from error
    equal = value == value
    if not isinstance(equal, bool | np.bool_):
        raise LeafwiseValueError(
            f"{what} holds a {type(value).__name__} whose == gives a {type(equal).__name__}, "
            "not a scalar bool.\nMake it traced, or give its class an == that returns a bool."
        )
    if not equal:
        raise LeafwiseValueError(
            f"{what} holds {value!r}, which is not self-equal, so every call would compile again.\n"
            "Use None to mean 'no value', or make it traced."
        )
    for member in _members(value):
        check_static(member, what)
