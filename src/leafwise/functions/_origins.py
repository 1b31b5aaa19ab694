"""Whose code a function is, and which line of it could not be traced."""

import linecache
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import jax

from leafwise.functions._recording import Untraceable
from leafwise.programs import Reached, is_library, reachable

_WITHOUT_JAX = sys.stdlib_module_names | {"leafwise", "numpy", "pandas", "scipy"}
"""Any other library may be built on JAX."""


def is_ours(function: Any) -> bool:
    """Whether this is code of leafwise's own, which hands any user's function to `call` itself."""
    return str(getattr(function, "__module__", "")).startswith("leafwise.")


def is_plain_python(reached: Sequence[Reached], arguments: Any) -> bool:
    """Whether nothing that a function can read, or is given, shows that it was written for JAX."""

    def is_plain(found: Sequence[Reached]) -> bool:
        return not any(_may_use_jax(x.value) for x in found if x.is_named)

    return is_plain(reached) and is_plain(reachable(reached[0].value, [("", arguments)]))


def _may_use_jax(value: Any) -> bool:
    if isinstance(value, jax.core.Tracer):
        return False
    if isinstance(value, ModuleType):
        module = value.__name__
    else:
        module = (value if isinstance(value, type | FunctionType) else type(value)).__module__ or ""
    return module.partition(".")[0] not in _WITHOUT_JAX and is_library(module)


def obstacle(error: Exception) -> str:
    """The user's line at which tracing stopped, and why."""
    frames = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not frame.f_globals.get("__name__", "").startswith("leafwise.")
    ]
    own = [x for x in frames if not is_library(x[0].f_globals.get("__name__", ""))] or frames[:1]
    reason = str(error).partition("\n")[0]
    if not isinstance(error, Untraceable):
        reason = f"{type(error).__name__}: {reason}"
    if not own:
        return f"the function cannot be traced ({reason})"
    code, line = own[-1][0].f_code, own[-1][1]
    source = linecache.getline(code.co_filename, line).strip()
    place = f"line {line} of {Path(code.co_filename).name}"
    return f"{place}{f', `{source}`,' * bool(source)} cannot be traced ({reason})"
