"""Summarise what a function can read apart from its arguments, to tell later what has changed."""

import functools
import inspect
import itertools
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import jax
import numpy as np

from leafwise.tree import is_array, is_random_key, is_released, join, key_step

# Every capture pays for this summary, so it is bounded. Past the bounds `audit` still sees a change
# in the result, but cannot name the variable.
_MAX_VALUES = 5_000
_MAX_BYTES = 1 << 25

_SCALARS = (bool, int, float, complex, str, bytes, type(None))


def read_closure(fn: Any, statics: Mapping[str, Any]) -> dict[str, Any]:
    """A summary by path of the variables that `fn` names, and of its static arguments.

    It follows containers, attributes that the code mentions, and functions of the same module, and
    keeps no array alive.
    """
    summary: dict[str, Any] = {}
    queue = deque([("", fn), *statics.items()])
    names: set[str] = set()
    seen: set[int] = set()
    home = None
    bytes_left = _MAX_BYTES
    for _ in range(_MAX_VALUES):
        if not queue:
            break
        path, value = queue.popleft()
        if path in summary:
            continue
        if isinstance(value, _SCALARS):
            summary[path] = type(value), repr(value) if isinstance(value, float) else value
        elif is_array(value):
            is_read = _is_readable(value) and value.nbytes <= bytes_left
            bytes_left -= value.nbytes if is_read else 0
            summary[path] = value.shape, value.dtype, _checksum(value) if is_read else None
        elif isinstance(value, FunctionType) and not hasattr(value, "__wrapped__"):
            home = value.__globals__ if home is None else home
            summary[path] = value.__code__.co_code, value.__qualname__
            if value.__globals__ is home and id(value) not in seen:
                seen.add(id(value))
                used = dict.fromkeys(_names_in(value.__code__))
                names.update(used)
                queue.extend(_variables(value, used))
        else:
            if path and not callable(value):
                summary[path] = type(value), len(value) if type(value) in (list, tuple) else None
            is_new = id(value) not in seen and not isinstance(value, ModuleType | type)
            if is_new and len(queue) < _MAX_VALUES:
                seen.add(id(value))
                queue.extend(itertools.islice(_parts(path, value, names), _MAX_VALUES))
    return summary


def changed_paths(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """The paths whose summaries differ."""
    return [path for path in before if path in after and before[path] != after[path]]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _variables(fn: FunctionType, used: Mapping[str, None]) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        try:
            yield name, cell.cell_contents
        except ValueError:  # not assigned yet
            continue
    yield from ((name, fn.__globals__[name]) for name in used if name in fn.__globals__)


def _parts(path: str, value: Any, names: set[str]) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        yield from ((join(path, key_step(key)), item) for key, item in value.copy().items())
    elif isinstance(value, list | tuple):
        steps = getattr(value, "_fields", range(len(value)))
        yield from ((join(path, key_step(s)), item) for s, item in zip(steps, value, strict=False))
    elif isinstance(value, MethodType):
        yield from [(f"{path}()" if path else "", value.__func__), (path or "self", value.__self__)]
    elif isinstance(value, functools.partial):
        yield path, value.func
        yield from ((join(path, f".args[{i}]"), item) for i, item in enumerate(value.args))
        yield from ((join(path, key_step(key)), item) for key, item in value.keywords.items())
    else:
        state = getattr(value, "__dict__", {})
        if "__wrapped__" in state:
            yield path, state["__wrapped__"]
            return
        call = inspect.getattr_static(type(value), "__call__", None)
        own = set(_names_in(call.__code__)) if isinstance(call, FunctionType) else set()
        for name in sorted((names | own) & state.keys()):
            yield join(path or "self", key_step(name)), state[name]


def _is_readable(array: Any) -> bool:
    if isinstance(array, jax.core.Tracer) or is_released(array) or is_random_key(array):
        return False
    return not isinstance(array, jax.Array) or array.is_fully_addressable


def _checksum(array: Any) -> int:
    return zlib.crc32(np.asarray(jax.device_get(array)).tobytes())
