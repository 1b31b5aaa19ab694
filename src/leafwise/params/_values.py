"""Compare constraints and ties by the values they hold, arrays and quantities included."""

import functools
from typing import Any

import jax
import numpy as np

from leafwise.tree import attributes_of, is_quantity, is_random_key


def value_key(value: Any) -> Any:
    """A key that is equal for equal values. What cannot be hashed counts by identity."""
    if is_quantity(value):
        return value_key(value.value), value.unit
    if isinstance(value, jax.Array | np.ndarray) and not isinstance(value, jax.core.Tracer):
        array = np.asarray(jax.random.key_data(value) if is_random_key(value) else value)
        if array.ndim == 0:
            return value_key(array.item())
        return array.shape, array.dtype, array.tobytes()
    if isinstance(value, float | np.floating) and np.isnan(value):
        return float, "nan"  # NaN equals itself only by identity, which a copy loses
    if isinstance(value, set):
        return frozenset(value)
    if type(value) is functools.partial:
        return functools.partial, value_key((value.func, value.args, value.keywords))
    if isinstance(value, list | tuple):
        return tuple(map(value_key, value))
    if isinstance(value, dict):
        return frozenset((name, value_key(item)) for name, item in value.items())
    if isinstance(value, ByValue):
        return type(value), value_key(
            {k: x for k, x in attributes_of(value).items() if k != "_labelled"}
        )
    try:
        hash(value)
    except TypeError:
        return type(value), id(value)
    return value


class ByValue:
    """Equal, hashed and shown by its class and attributes."""

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and value_key(self) == value_key(other)

    def __hash__(self) -> int:
        return hash(value_key(self))

    def __repr__(self) -> str:
        shown = (f"{k}={v!r}" for k, v in attributes_of(self).items() if not k.startswith("_"))
        return f"{type(self).__name__}({', '.join(shown)})"
