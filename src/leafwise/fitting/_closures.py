"""The arrays that a traced function reads without being handed them."""

import collections
import contextlib
import functools
import inspect
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from leafwise.errors import LeafwiseValueError
from leafwise.fitting._inputs import Input, check_leaf
from leafwise.tree import check_not_narrowed, join, key_step

_MOST_OBJECTS = 2000


class _Column(np.ndarray[Any, Any]):
    """Part of a table. A function that reads it gets another array object than ours."""


def captured(consts: Sequence[Any]) -> list[Input]:
    """The constants of a trace as inputs."""
    # JAX converts an array once, and hands out that copy for as long as it lives. So nothing here
    # may keep it alive, or a later change to the array would go unseen.
    inputs = [
        Input("(closed over)", c if isinstance(c, jax.Array) else np.array(c)) for c in consts
    ]
    for leaf in inputs:
        check_leaf(leaf)
    return inputs


def check_none_narrowed(function: Any, static: Sequence[Input], consts: Sequence[Any]) -> None:
    """With x64 off, refuse 64-bit data that reached a trace by a closure or a static object.

    Only the user's own arrays count, since libraries keep tables of coefficients in float64.
    """
    if not consts or jax.dtypes.canonicalize_dtype(float) == np.float64:
        return
    arrays = [(name, x) for name, x in _arrays(function, static) if x.dtype.kind in "iufc"]
    wide = [(name, x) for name, x in arrays if x.dtype.itemsize >= 8]
    for name, array in wide:
        if type(array) is np.ndarray and array.dtype.isnative:
            converted = jax.make_jaxpr(lambda array=array: array)().consts
            if any(copy is const for copy in converted for const in consts):
                check_not_narrowed(array, name)
    # A slice or a column is a new array each time, and is known only by its values.
    for const in consts if wide else ():
        if not const.size or const.dtype not in (np.float32, np.complex64):
            continue
        sample = np.asarray(const).flat[np.linspace(0, const.size - 1, 5).astype(int)]
        holders = [(name, x) for name, x in arrays if _holds(np.asarray(x), sample)]
        cast = (type(x) is np.ndarray and x.shape == const.shape for _, x in holders)
        if any(cast) or any(np.isin(sample[~np.isnan(sample)], x).all() for _, x in holders):
            continue
        for name, array in holders:
            try:
                check_not_narrowed(array, name)
            except LeafwiseValueError as error:
                error.add_note("Cast it before the fit, rather than inside the function.")
                raise


def _holds(array: Any, sample: Any) -> bool:
    """Whether each value of a sample is an entry of the array, once that is narrowed."""
    if (array.dtype.kind == "c") != (sample.dtype.kind == "c"):
        return False
    with np.errstate(over="ignore"):
        return bool(np.all(np.isin(sample, array.astype(sample.dtype)) | np.isnan(sample)))


def _arrays(function: Any, static: Sequence[Input]) -> Iterator[tuple[str, Any]]:
    """The NumPy arrays and columns that can be reached from these, nearest first."""
    queue = collections.deque([*((leaf.path, leaf.value) for leaf in static), ("", function)])
    while isinstance(function, functools.partial):
        function = function.func
    seen: dict[int, Any] = {}
    while queue and len(seen) < _MOST_OBJECTS:
        name, value = queue.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        is_column = "pandas" in sys.modules and isinstance(value, sys.modules["pandas"].Series)
        if is_column:
            yield name, value.to_numpy().view(_Column)
        elif isinstance(value, np.ndarray) and not value.dtype.names:
            yield name, value if type(value) is np.ndarray else np.asarray(value).view(_Column)
        else:
            queue.extend(_parts(name, value, getattr(function, "__module__", None)))


def _parts(name: str, value: Any, home: str | None) -> list[tuple[str, Any]]:
    """What an object holds. A function is looked into only if it is from the module `home`."""
    pandas: Any = sys.modules.get("pandas")
    if isinstance(value, functools.partial):
        return [("", value.func), ("partial.args", value.args), *value.keywords.items()]
    if inspect.ismethod(value):
        return [("self", value.__self__), ("", value.__func__)]
    if inspect.isfunction(value):
        named = {"defaults": value.__defaults__, **(value.__kwdefaults__ or {})}
        with contextlib.suppress(ValueError):  # a variable that is not yet assigned
            found = inspect.getclosurevars(value)
            named |= {**found.globals, **found.nonlocals}
        return list(named.items()) if value.__module__ == home else []
    items: Any = ()
    if isinstance(value, np.ndarray):
        items = ((field, value[field].view(_Column)) for field in value.dtype.names or ())
    elif isinstance(value, dict) or (pandas and isinstance(value, pandas.DataFrame)):
        items = value.items()
    elif isinstance(value, list | tuple):
        items = enumerate(value)
    elif not (inspect.ismodule(value) or inspect.isclass(value) or isinstance(value, jax.Array)):
        items = getattr(value, "__dict__", {}).items()
    first = zip(range(100), items, strict=False)
    return [(join(name, key_step(key)), item) for _, (key, item) in first]
