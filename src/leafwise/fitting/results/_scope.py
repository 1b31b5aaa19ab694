"""A result answers in the precision of its fit."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from leafwise.errors import _ignoring_float_errors, _with_methods_wrapped
from leafwise.programs import in_float64, reachable

T = TypeVar("T")


def in_scope_of_fit(cls: type[T]) -> type[T]:
    """Run each method and property of a result as its fit ran: in float64, and quiet about NaN."""
    return _with_methods_wrapped(cls, lambda method: _ignoring_float_errors(_in_precision(method)))


def _in_precision(method: Callable[..., T]) -> Callable[..., T]:
    if method.__name__ in ("__init__", "_code"):  # these come before the scope
        return method

    @functools.wraps(method)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> T:
        if jax.enable_x64.value or not self._record.is_x64:
            return method(self, *args, **kwargs)
        code = filter(callable, (*args, *kwargs.values(), *self._code()))
        with in_float64([x for function in code for x in reachable(function)]):
            return method(self, *args, **kwargs)

    return call
