"""The arrays that a traced function reads without being handed them."""

import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from leafwise.errors import LeafwiseValueError
from leafwise.fitting.tracing._inputs import Input, check_leaf
from leafwise.programs import Reached
from leafwise.tree import check_not_narrowed, join, key_step

_MAX_COLUMNS = 100
"""How many columns of a data frame are searched, since pandas takes long to hand over each."""


class _Column(np.ndarray[Any, Any]):
    """Part of a table. A function that reads it gets another array object than ours."""


def captured(consts: Sequence[Any], allows_tracers: bool) -> list[Input]:
    """The constants of a trace as inputs."""
    # A NumPy constant is a view of the user's array, or a copy that JAX shares among traces.
    inputs = [
        Input("(closed over)", c if isinstance(c, jax.Array) else np.array(c)) for c in consts
    ]
    for leaf in inputs:
        check_leaf(leaf, allows_tracers)
    return inputs


def check_none_narrowed(
    reached: Sequence[Reached], copies: Sequence[tuple[Reached, Any]], consts: Sequence[Any]
) -> None:
    """With x64 off, refuse 64-bit data that reached a trace by a closure or a static object.

    Only the user's own arrays count, since libraries keep tables of coefficients in float64.
    """
    consts = [const for const in consts if not isinstance(const, jax.core.Tracer)]
    if not consts or jax.dtypes.canonicalize_dtype(float) == np.float64:
        return
    arrays = [(name, x) for name, x in _arrays(reached) if x.dtype.kind in "iufc"]
    wide = [(name, x) for name, x in arrays if x.dtype.itemsize >= 8]
    for source, copy in copies:
        if any(copy is const for const in consts):
            check_not_narrowed(source.value, source.path)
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


def _arrays(reached: Sequence[Reached]) -> Iterator[tuple[str, Any]]:
    """The NumPy arrays among these values, and the columns of their tables."""
    pandas: Any = sys.modules.get("pandas")
    for path, value, _, _ in reached:
        if isinstance(value, np.ndarray) and not value.dtype.names:
            yield path, value if type(value) is np.ndarray else np.asarray(value).view(_Column)
        elif isinstance(value, np.ndarray):
            for field in value.dtype.names or ():
                yield join(path, key_step(field)), value[field].view(_Column)
        elif pandas and isinstance(value, pandas.Series):
            yield path, value.to_numpy().view(_Column)
        elif pandas and isinstance(value, pandas.DataFrame):
            for name, column in itertools.islice(value.items(), _MAX_COLUMNS):
                yield join(path, key_step(name)), column.to_numpy().view(_Column)
