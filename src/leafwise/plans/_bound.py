"""Take apart a bound method, a partial or a callable object, to call it on copies of its state."""

import functools
import inspect
from collections.abc import Callable, Mapping
from types import MethodType, ModuleType
from typing import Any, NamedTuple

import jax

from leafwise.plans._compile import CompiledFunction


class Bound(NamedTuple):
    """The values that a callable passes to its own code.

    Attributes:
        values: Each by the name of the parameter that receives it.
        rebind: From other values by those names, to a callable that passes them instead.
    """

    values: dict[str, Any]
    rebind: Callable[[Mapping[str, Any]], Callable[..., Any]]


def bound_values(fn: Any) -> Bound:
    """What `fn` holds; nothing for a plain function."""
    if isinstance(fn, functools.partial):
        return _of_partial(fn)
    # Equinox binds methods with a class of its own.
    obj, function = getattr(fn, "__self__", None), getattr(fn, "__func__", None)
    if function is not None and obj is not None and not isinstance(obj, type | ModuleType):
        (name,) = _positional_names(function, 1)
        return Bound({name: obj}, lambda values: MethodType(function, values[name]))
    is_wrapper = isinstance(fn, CompiledFunction) or hasattr(fn, "__wrapped__")
    is_object = not (inspect.isroutine(fn) or isinstance(fn, type) or is_wrapper)
    if jax.tree_util.is_tree_node(type(fn)) or (
        is_object and inspect.isfunction(type(fn).__call__)
    ):
        return Bound({"self": fn}, lambda values: values["self"])
    return Bound({}, lambda _: fn)


def _of_partial(fn: functools.partial[Any]) -> Bound:
    inner = bound_values(fn.func)
    names = _positional_names(fn.func, len(fn.args))

    def rebind(values: Mapping[str, Any]) -> Callable[..., Any]:
        keywords = {name: values[name] for name in fn.keywords}
        return functools.partial(inner.rebind(values), *(values[n] for n in names), **keywords)

    return Bound(inner.values | dict(zip(names, fn.args, strict=True)) | fn.keywords, rebind)


def _positional_names(fn: Any, count: int) -> list[str]:
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except ValueError:  # some built-in functions have no signature
        parameters = []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [*names, *(f"bound[{i}]" for i in range(len(names), count))][:count]
