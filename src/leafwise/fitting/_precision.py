"""The precision of a fit whose caller has x64 off: float64, unless all its arrays are float32."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from numbers import Number
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.data import as_array, is_container
from leafwise.errors import LeafwiseError
from leafwise.fitting.tracing import Input, Inputs, is_table, screened
from leafwise.params import Selection
from leafwise.programs import Reached, in_float64, inner_constants, reachable
from leafwise.tree import is_array, walk

P = ParamSpec("P")
T = TypeVar("T")


class NeedsFloat64Error(Exception):
    """Tells `choosing_precision` to begin the call again. It never reaches the user."""


def choosing_precision(model: str, *data: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Run an entry point in the precision of its arrays. `model` and `data` name its arguments.

    A call is tried in float32 if it can read a float32 array and is given no float64 one. What its
    function really reads is known only from a trace, so `confirm_float32` has the last word.
    """

    def decorate(entry: Callable[P, T]) -> Callable[P, T]:
        names = list(inspect.signature(entry).parameters)
        run: Callable[..., T] = entry

        @functools.wraps(entry)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            if jax.enable_x64.value:
                return entry(*args, **kwargs)
            by_place = list(map(_reusable, args))
            by_name = {name: _reusable(value) for name, value in kwargs.items()}
            given = dict(zip(names, by_place, strict=False)) | by_name
            reached = reachable(given.get(names[0]), given.items())
            if _may_be_float32(given.get(model), [given.get(name) for name in data], reached):
                with contextlib.suppress(NeedsFloat64Error):
                    return run(*by_place, **by_name)
            with in_float64(reached):
                return run(*by_place, **by_name)

        return call

    return decorate


def always_in_float64(entry: Callable[P, T]) -> Callable[P, T]:
    """Run an entry point in float64, whatever its arrays are."""

    @functools.wraps(entry)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if jax.enable_x64.value:
            return entry(*args, **kwargs)
        functions = filter(callable, (*args, *kwargs.values()))
        with in_float64([x for function in functions for x in reachable(function)]):
            return entry(*args, **kwargs)

    return call


def confirm_float32(
    function: Callable[..., Any], inputs: Inputs, selection: Selection, *, residuals: bool
) -> None:
    """With x64 off, send the call to float64 unless its function reads float32 arrays alone.

    JAX narrows what a function closes over and leaves no sign of it, but a trace with x64 on has
    each array as it is.
    """
    if jax.enable_x64.value:
        return
    given = [*inputs.model, *inputs.args]
    reached = reachable(function, ((x.path, x.value) for x in given))
    # Constants that follow the dtype of a start must not pass for the user's data.
    probe = inputs._replace(model=list(map(_as_float32, inputs.model)), priors=None)
    problem = None
    # It may work only with x64 off, or else the fit itself will say what is wrong.
    with contextlib.suppress(Exception), in_float64(reached):
        problem = screened(function, probe, selection, residuals=residuals)
    if problem is None or not problem.calls.is_all_jax:  # NumPy's arithmetic leaves no trace
        read = [x.value for x in reached if x.is_named]
        is_float32 = not any(_is_wide(x) or _has_dtypes_inside(x) for x in read)
    else:
        starts = {id(x.value) for x in probe.model}
        read = [x.value for x in problem.data if id(x.value) not in starts]
        read += [*(x.value for x in inputs.model), *inner_constants(problem.jaxpr)]
        # A scalar constant is as likely to be np.sqrt(2) as data, and counts as a Python float.
        read = [x for x in read if is_array(x) and (x.ndim or _is_narrow(x))]
        is_float32 = any(map(_is_narrow, read)) and not any(map(_is_wide, read))
    if not is_float32:
        raise NeedsFloat64Error


def confirm_columns(columns: Sequence[Any]) -> None:
    """With x64 off, send the call to float64 unless what it reads of a table is float32."""
    if not (jax.enable_x64.value or _may_be_float32(None, columns, ())):
        raise NeedsFloat64Error


def _may_be_float32(model: Any, data: Sequence[Any], reached: Sequence[Reached]) -> bool:
    given = list(_leaves(model, data))
    has_narrow = any(_is_narrow(x) or is_table(x) for x in [*given, *(x.value for x in reached)])
    return has_narrow and not any(map(_is_wide, given))


def _reusable(argument: Any) -> Any:
    return list(argument) if isinstance(argument, Iterator) else argument


def _as_float32(leaf: Input) -> Input:
    return leaf._replace(value=np.float32(leaf.value)) if type(leaf.value) is float else leaf


def _leaves(model: Any, data: Sequence[Any]) -> Iterator[Any]:
    """What a call is given, with arrays for the data that do not tell their dtype."""
    yield from (leaf.value for leaf in walk(model).leaves())
    for tree in data:
        for leaf in walk(tree, _is_number_list).leaves():
            value = leaf.value
            if _is_number_list(value) or (_dtype(value) is None and _is_column(value)):
                with contextlib.suppress(LeafwiseError):  # the fit itself says what is wrong
                    value = as_array(value, leaf.path)
            yield value


def _is_number_list(value: Any) -> bool:
    return (
        type(value) is list
        and bool(value)
        and all(issubclass(kind, Number) for kind in set(map(type, value)))
    )


def _is_column(value: Any) -> bool:
    return is_container(value) and not is_table(value)


def _has_dtypes_inside(value: Any) -> bool:
    """Whether this is a table, records or a nullable column, which may hold float64."""
    if isinstance(value, np.ndarray):
        return value.dtype.names is not None
    return is_container(value) and _dtype(value) is None


def _dtype(value: Any) -> np.dtype[Any] | None:
    dtype = getattr(value, "dtype", None) if is_array(value) or is_container(value) else None
    return dtype if isinstance(dtype, np.dtype) else None


def _is_narrow(value: Any) -> bool:
    """Whether this is an array of floats with fewer than 64 bits."""
    dtype = _dtype(value)
    return dtype is not None and jnp.issubdtype(dtype, jnp.inexact) and not _is_wide(value)


def _is_wide(value: Any) -> bool:
    """Whether this is an array that JAX would change with x64 off."""
    dtype = _dtype(value)
    if dtype is None or dtype.kind not in "iufc" or dtype.itemsize < 8:
        return False
    if dtype.kind in "fc":
        return dtype.type is not np.complex64
    limits, values = np.iinfo(f"{dtype.kind}4"), np.asarray(value)
    return bool(values.size and (values.min() < limits.min or values.max() > limits.max))
