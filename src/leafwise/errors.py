"""The errors and the warning that leafwise raises, and those of NumPy that it does not."""

import functools
import importlib
import itertools
import sys
import traceback
import warnings
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, ParamSpec, TypeVar

import numpy as np

__all__ = ["LeafwiseError", "LeafwiseWarning"]

_P = ParamSpec("_P")
_T = TypeVar("_T")


class LeafwiseError(Exception):
    """Base of every error leafwise raises.

    Each one is also the fitting built-in (`ValueError`, `TypeError`, ...), and its message gives
    the path, what was found, and the fix.
    """


class LeafwiseWarning(UserWarning):
    """Category of every warning leafwise gives."""


class LeafwiseValueError(LeafwiseError, ValueError):
    """A value of the right kind that cannot be used."""


class LeafwiseTypeError(LeafwiseError, TypeError):
    """A value of the wrong kind."""


class LeafwiseIndexError(LeafwiseError, IndexError):
    """A position past the end."""


class LeafwiseRuntimeError(LeafwiseError, RuntimeError):
    """Work that could not be finished."""


class LeafwiseImportError(LeafwiseError, ImportError):
    """An optional library is missing."""


def _require(module: str, extra: str) -> ModuleType:
    """Import an optional library, naming its extra if it is missing."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise LeafwiseImportError(
            f"This needs {module}, which could not be imported ({error}).\n"
            f"Install it with: pip install 'leafwise[{extra}]'"
        ) from error


def _warn(
    message: str, *, depth: int | None = None, category: type[Warning] = LeafwiseWarning
) -> None:
    """Warn at the user's line: `depth` frames above the caller, or the first outside leafwise."""
    if depth is None:
        frames = traceback.walk_stack(sys._getframe(1))
        modules = (frame.f_globals.get("__name__", "") for frame, _ in frames)
        ours = "leafwise.", "functools"  # the second runs our cached properties
        depth = len(list(itertools.takewhile(lambda name: name.startswith(ours), modules)))
    warnings.warn(message, category, stacklevel=depth + 2)


def _ignoring_float_errors(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Run a function whatever `np.seterr` says, which changes for this thread and call alone.

    The tail of a peak underflows, and a missing point is NaN. Neither is an error here.
    """

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        with np.errstate(all="ignore"):
            return function(*args, **kwargs)

    return call


def _methods_ignoring_float_errors(cls: type[_T]) -> type[_T]:
    """Apply `_ignoring_float_errors` to every method and property that a class defines."""
    return _with_methods_wrapped(cls, _ignoring_float_errors)


def _with_methods_wrapped(cls: type[_T], wrap: Callable[[Any], Any]) -> type[_T]:
    """Apply a decorator to every method and property that a class defines."""
    for name, member in list(vars(cls).items()):
        if isinstance(member, FunctionType):
            setattr(cls, name, wrap(member))
        elif isinstance(member, property) and member.fget:
            setattr(cls, name, member.getter(wrap(member.fget)))
        elif isinstance(member, functools.cached_property):
            member.func = wrap(member.func)
    return cls
