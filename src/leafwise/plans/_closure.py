"""Guard what a function closes over while it is traced, and tell later what of it has changed."""

import contextlib
import zlib
from collections.abc import Hashable, Mapping
from types import FunctionType, ModuleType
from typing import Any

import jax
import numpy as np

from leafwise.programs import reachable, refresh_narrowed_copies, without_leaks
from leafwise.tree import is_array, is_random_key, is_released

# Every capture pays for the summary, so it reads only so much. Past that `audit` still sees a
# change, but cannot name the variable.
_MAX_BYTES = 1 << 25

_SCALARS = (bool, int, float, complex, str, bytes, type(None))


def tracing(fn: Any, statics: Mapping[str, Any]) -> contextlib.AbstractContextManager[None]:
    """A context in which a trace of `fn` reads its closure afresh, and leaves no tracer in it."""
    reached = reachable(fn, statics.items())
    refresh_narrowed_copies(reached)
    return without_leaks(reached)


def read_closure(fn: Any, statics: Mapping[str, Any]) -> dict[str, Hashable]:
    """A summary by path of the values that `fn` names, and of its static arguments.

    It keeps no array alive.
    """
    summary: dict[str, Hashable] = {}
    bytes_left = _MAX_BYTES
    for path, value, is_named, _ in reachable(fn, statics.items()):
        if not is_named or path in summary:
            continue
        kind: Any = type(value)
        if isinstance(value, _SCALARS):
            summary[path] = kind, repr(value) if isinstance(value, float) else value
        elif is_array(value):
            is_read = _is_readable(value) and value.nbytes <= bytes_left
            bytes_left -= value.nbytes if is_read else 0
            summary[path] = value.shape, value.dtype, _checksum(value) if is_read else None
        elif isinstance(value, FunctionType) and not hasattr(value, "__wrapped__"):
            summary[path] = value.__code__.co_code, value.__qualname__
        elif path and not callable(value) and not isinstance(value, ModuleType):
            summary[path] = kind, len(value) if kind in (list, tuple) else None
    return summary


def changed_paths(before: Mapping[str, Hashable], after: Mapping[str, Hashable]) -> list[str]:
    """The paths whose summaries differ."""
    return [path for path in before if path in after and before[path] != after[path]]


def _is_readable(array: Any) -> bool:
    if isinstance(array, jax.core.Tracer) or is_released(array) or is_random_key(array):
        return False
    return not isinstance(array, jax.Array) or array.is_fully_addressable


def _checksum(array: Any) -> int:
    return zlib.crc32(np.asarray(jax.device_get(array)).tobytes())
