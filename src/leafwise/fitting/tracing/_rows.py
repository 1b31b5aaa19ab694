"""What a call says of each row of a batch, beside its data: whether to fit it, and its limits."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from leafwise.data import Labels, as_array, per_row
from leafwise.errors import LeafwiseTypeError, LeafwiseValueError
from leafwise.fitting.tracing._inputs import Input, Inputs
from leafwise.params import Bounds, Reference, Selection
from leafwise.tree import in_unit, quoted, walk

RowBounds = Mapping[str, NDArray[np.float64]]
"""By selector, limits of the shape (rows, 2, *selected entries)."""


class ByRow(NamedTuple):
    """As the `params` of a fit: some whose `Bounds` enclose those of every row, and the rows'."""

    params: Any
    bounds: RowBounds


def flags_of(where: Any, labels: Labels) -> NDArray[np.bool_]:
    """`where` in the shape of the batch. What is masked or missing is not to be fitted."""
    if not labels.shape:
        raise LeafwiseValueError(
            "where chooses rows of a batch, but this is one fit.\nTo leave out points, make them "
            "NaN or mask them."
        )
    given = as_array(where, "where")
    flags = per_row(where, labels, "where", given)
    if flags is None and len(labels.shape) == 1 and given.size == labels.shape[0]:
        flags = given.ravel()  # a map, for pixels that have been flattened
    if flags is None or flags.shape != labels.shape:
        raise LeafwiseValueError(
            f"where has shape {given.shape}, but the batch has shape {labels.shape}.\n"
            "Give True or False for each row. To leave out points, make them NaN or mask them."
        )
    flags = np.ma.filled(flags, 0)
    flags = np.nan_to_num(flags) if flags.dtype.kind == "f" else flags
    if not np.isin(flags, (0, 1)).all():
        raise LeafwiseTypeError(
            f"where holds {flags[~np.isin(flags, (0, 1))].flat[0]}, which is neither True nor "
            "False.\nPass a mask that is True for the rows to fit, such as signal > threshold."
        )
    return np.asarray(flags, bool)


def with_where(inputs: Inputs, where: Any) -> Inputs:
    """The inputs of a call that fits only some of its rows."""
    if where is None:
        return inputs
    return inputs._replace(where=Input("where", flags_of(where, inputs.row_labels), 0))


def apart_by_row(params: Any, model: Any, batch: tuple[int, ...]) -> ByRow:
    """Take out the `Bounds` that have the batch's axes in front of their entries' own."""
    if isinstance(params, ByRow):
        return params
    if not (batch and isinstance(params, Mapping)):
        return ByRow(params, {})
    params, by_row, rows = dict(params), {}, math.prod(batch)
    for selector, rule in params.items():
        if not (isinstance(rule, Bounds) and any(map(np.ndim, (rule.lower, rule.upper)))):
            continue
        root = walk(model)
        reference = Reference.of(root)
        named = reference.floating(root, selector, "free")
        kinds = {(at.shape, reference.slots[leaf].unit) for leaf, at in named}
        if len(kinds) != 1:
            continue
        (shape, unit), what = kinds.pop(), f"A limit of {selector!r}"
        ends = [np.asarray(in_unit(x, unit, what), float) for x in (rule.lower, rule.upper)]
        leads = [end.shape[: max(end.ndim - len(shape), 0)] for end in ends]
        if not any(leads):
            continue
        try:
            each = [np.broadcast_to(end, max(leads, key=len) + shape) for end in ends]
            limits = np.stack([x.reshape(rows, *shape) for x in each], axis=1)
        except ValueError:
            raise LeafwiseValueError(
                f"{what} has shape {max(ends, key=np.ndim).shape}.\nGive one number, an array of "
                f"shape {shape} for all rows, or an array of shape {batch + shape} so that each "
                "row has its own limit."
            ) from None
        by_row[selector] = limits
        least = np.fmin.reduce(limits[:, 0], initial=np.inf)
        most = np.fmax.reduce(limits[:, 1], initial=-np.inf)
        is_known = least < most  # it is not, if no row has any
        params[selector] = Bounds(
            np.where(is_known, least, -np.inf), np.where(is_known, most, np.inf)
        )
    return ByRow(params, by_row)


def by_leaf(reference: Reference, bounds: RowBounds) -> dict[int, NDArray[np.float64]]:
    """The limits of all the entries of each leaf that has any, of the shape (rows, 2, entries)."""
    found = dict[int, NDArray[np.float64]]()
    for selector, limits in bounds.items():
        for leaf, at in reference.floating(reference.skeleton(), selector, "free"):
            if leaf not in found:
                found[leaf] = np.empty((len(limits), 2, reference.slots[leaf].size))
                found[leaf][:, 0], found[leaf][:, 1] = -np.inf, np.inf
            found[leaf][:, :, at.ravel()] = limits.reshape(len(limits), 2, at.size)
    return found


def with_row_bounds(inputs: Inputs, selection: Selection, bounds: RowBounds) -> Inputs:
    """The inputs of a call whose rows have these limits."""
    limits = {}
    for leaf, each in by_leaf(selection.reference, bounds).items():
        if leaf in selection.free_leaves:
            slot = selection.reference.slots[leaf]
            rows = each.reshape(len(each), 2 * slot.size).astype(slot.dtype)
            limits[leaf] = Input(f"(limits of {quoted(slot.path)})", rows, 0)
    return inputs._replace(limits=limits)
