"""Rows of unequal length as one array."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from leafwise.data._containers import SEQUENCES, as_array, is_container
from leafwise.errors import LeafwiseTypeError, LeafwiseValueError, _ignoring_float_errors
from leafwise.tree import is_instance, kind_name


class Padded(np.ma.MaskedArray[Any, Any]):
    """A masked array whose mask `fit` leaves out without being asked."""


@_ignoring_float_errors
def ragged(arrays: Iterable[Any]) -> np.ma.MaskedArray[Any, Any]:
    """Rows of unequal length as one masked array, padded at their ends, for `in_axes`.

    The function sees the padding as NaN. `fit` omits those residuals; a likelihood adds its terms
    with `jnp.nansum`. Rows may have further axes, which must agree.
    """
    if is_instance(arrays, "pyarrow", "Array") or is_instance(arrays, "pyarrow", "ChunkedArray"):
        arrays = np.asarray(arrays)  # the items of a column of lists are no arrays themselves
    if not isinstance(arrays, Iterable) or isinstance(arrays, str | dict):
        raise LeafwiseTypeError(
            f"ragged takes a list of arrays, but got a {kind_name(arrays)}.\nPass one for each row."
        )
    rows = [_row(row, f"'arrays[{number}]'") for number, row in enumerate(arrays)]
    filled = [(number, row) for number, row in enumerate(rows) if len(row)]
    rest = filled[0][1].shape[1:] if filled else ()
    for number, row in filled:
        if row.shape[1:] != rest:
            raise LeafwiseValueError(
                f"'arrays[{number}]' has shape {row.shape}, but 'arrays[{filled[0][0]}]' has "
                f"{filled[0][1].shape}.\nOnly the first axis may differ in length."
            )
    dtype = np.result_type(*({row.dtype for _, row in filled} or [float]))
    shape = len(rows), max(map(len, rows), default=0), *rest
    data, mask = np.zeros(shape, dtype), np.ones(shape, bool)
    for number, row in filled:
        data[number, : len(row)], mask[number, : len(row)] = row, np.ma.getmask(row)
    return Padded(data, mask)


def _row(value: Any, name: str) -> np.ndarray[Any, Any]:
    is_row = isinstance(value, SEQUENCES) or is_container(value) or hasattr(value, "ndim")
    row = as_array(value, name) if is_row else None
    if row is None or not row.ndim or row.dtype.kind not in "biufc":
        raise LeafwiseTypeError(
            f"{name} is a {kind_name(value)}, and not a row of numbers.\nPass a list with an array "
            "for each row, and take off any units."
        )
    return row


def is_padded(value: Any) -> bool:
    """Whether this came from `ragged`."""
    return isinstance(value, Padded)


def is_only_padded(values: Iterable[Any]) -> bool:
    """Whether some of these came from `ragged`, and none of those has a NaN of its own."""
    padded = [value for value in values if is_padded(value)]
    return bool(padded) and not any(np.isnan(value.data).any() for value in padded)
