"""One fit's numbers on the host, for when a user's function is called with real arrays."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from leafwise.fitting.tracing._inputs import Input, Inputs
from leafwise.functions import Limits
from leafwise.params import Entries, Selection
from leafwise.programs import on_automatic_mesh, to_host
from leafwise.tree import is_random_key, plain_numpy


def row_value(leaf: Input, row: int) -> Any:
    """A traced leaf as one fit has it. A batch with no rows has ones."""
    value = leaf.value
    if is_random_key(value):
        return value
    if leaf.axis is not None:
        if not value.shape[leaf.axis]:
            return np.ones(leaf.row_shape, leaf.dtype)
        one_row = (slice(None),) * leaf.axis + (slice(row, row + 1),)
        value = on_automatic_mesh(value)[one_row].squeeze(leaf.axis)
    return np.asarray(
        plain_numpy(value if isinstance(value, np.ndarray) else to_host(value)), leaf.dtype
    )


def start_of(inputs: Inputs, selection: Selection, row: int) -> np.ndarray[Any, Any]:
    """The free entries at which one fit starts."""
    leaves = [row_value(x, row) if x.is_traced else x.value for x in inputs.model]
    return np.asarray(selection.gather(leaves))


def domain_of(inputs: Inputs, selection: Selection, row: int) -> np.ndarray[Any, Any]:
    """The lower and upper limits of one fit's free entries."""
    own = {leaf: row_value(x, row)[None] for leaf, x in inputs.limits.items()}
    return by_entry(selection.solver_chart.domain, selection.free, own)[..., 0]


def by_entry(
    domain: np.ndarray[Any, Any], free: Sequence[Entries], own: Mapping[int, Any]
) -> np.ndarray[Any, Any]:
    """The limits of the free entries, with the rows last, given some rows of `Inputs.limits`."""
    found, start = domain[..., None].repeat(next(map(len, own.values()), 1), axis=2), 0
    for leaf, positions in free:
        if leaf in own:
            limits = own[leaf].reshape(len(own[leaf]), 2, own[leaf].shape[1] // 2)
            (lower, upper), at = (
                limits[..., positions].transpose(1, 2, 0),
                slice(start, start + positions.size),
            )
            found[:, at] = np.maximum(found[0, at], lower), np.minimum(found[1, at], upper)
        start += positions.size
    return found


def starting_rows(inputs: Inputs, selection: Selection, rows: Iterable[int]) -> Iterator[int]:
    """Those of these fits that are wanted, and with whose starts the function may be called."""
    for row in rows:
        if inputs.where is None or inputs.where.value[row]:
            start, (lower, upper) = (
                start_of(inputs, selection, row),
                domain_of(inputs, selection, row),
            )
            if np.all(np.isfinite(start) & (lower <= start) & (start <= upper)):
                yield row


def check_start(inputs: Inputs, selection: Selection, leaves: Sequence[Any], dtype: Any) -> None:
    """Refuse a start that is common to all rows and outside its domain."""
    if all(inputs.model[entries.leaf].axis is None for entries in selection.free):
        selection.check_domain(selection.gather(leaves).astype(dtype))


def limits_by_path(selection: Selection) -> dict[str, Limits]:
    """Those of each leaf that has a free or tied entry, over all of its entries."""
    slots, start = selection.reference.slots, 0
    found = {i: np.repeat([[-np.inf], [np.inf]], slots[i].size, axis=1) for i in selection.varying}
    for leaf, positions in selection.free:
        found[leaf][:, positions] = selection.solver_chart.domain[:, start : start + positions.size]
        start += positions.size
    for link in selection.links:
        if link.source is not None and link.source.leaf in found:
            ends = found[link.source.leaf][:, link.source.positions.ravel()]
            with np.errstate(invalid="ignore"):
                ends = np.where(link.scale == 0, 0, ends * link.scale) + link.offset
            found[link.target.leaf][:, link.target.positions.ravel()] = np.sort(ends, axis=0)
    return {slots[i].path: Limits(*ends) for i, ends in found.items()}
