"""Find rows by their labels: for an index into a batch, and for values that belong to its rows."""

import datetime
import difflib
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leafwise.data._axes import axes_of, is_named
from leafwise.data._containers import as_array
from leafwise.data._grid import are_same_coordinates
from leafwise.data._labels import (
    Coordinate,
    Labels,
    Positions,
    frozen,
    text_of,
    texts_of,
)
from leafwise.errors import LeafwiseIndexError, LeafwiseValueError

_MOST_SUGGESTED = 5
"""How many names a message offers in place of a misspelt one."""


def nearest_names(name: str, candidates: Sequence[str]) -> str:
    """Those most like a name, or else the first few, quoted."""
    known = list(dict.fromkeys(candidates))
    close = difflib.get_close_matches(name[:200], known, n=_MOST_SUGGESTED, cutoff=0.5)
    rest = "" if close or len(known) <= _MOST_SUGGESTED else ", ..."
    return ", ".join(map(repr, close or known[:_MOST_SUGGESTED])) + rest


def located(index: Any, labels: Labels) -> Any:
    """An index with positions in place of any labels in it.

    An integer is a position, as in any batch. It is refused if it is also another group's label.
    """
    parts = index if isinstance(index, tuple) else (index,)
    if len(labels.shape) == 1 and len(keys := labels.keys(0)) >= len(parts) > 1:
        return _found(parts, keys)
    if any(part is Ellipsis or part is None for part in parts):
        return index
    found = list(parts)
    for axis, part in enumerate(parts[: len(labels.shape)]):
        if not (keys := labels.keys(axis)):
            continue
        if _is_label(part):
            found[axis] = _found([part], keys)
        elif isinstance(part, list) and part and all(map(_is_label, part)):
            found[axis] = np.hstack([_found([label], keys) for label in part])
        elif labels.are_groups:
            for position in part if isinstance(part, list) else [part]:
                _check_position(position, keys[0])
    return tuple(found)


def _is_label(value: Any) -> bool:
    return isinstance(
        value, str | float | np.floating | np.datetime64 | datetime.date | datetime.timedelta
    )


def _check_position(position: Any, key: Coordinate) -> None:
    is_whole = isinstance(position, numbers.Integral) and not isinstance(position, bool)
    if not is_whole or key.values.dtype.kind not in "iuf":
        return
    if (named := np.flatnonzero(key.values == position).tolist()) not in ([], [position]):
        raise LeafwiseIndexError(
            f"{position} could be a position, or the {key.name!r} of the group at position "
            f"{named[0]}.\nWrite result['{position}'] for the label, or list(result)[{position}] "
            "for the position."
        )


def _found(wanted: Sequence[Any], keys: Sequence[Coordinate]) -> Any:
    """The one place with these labels; or all those that begin with them."""
    is_match = np.ones(len(keys[0].values), bool)
    for label, key in zip(wanted, keys, strict=False):
        texts = np.array(key.texts)
        if not (narrowed := is_match & (texts == text_of(label))).any():
            raise LeafwiseIndexError(
                f"No row has the {key.name!r} {label!r}.\nThe nearest are "
                f"{nearest_names(text_of(label), texts[is_match].tolist())}. For a parameter, use "
                "result.values[path]."
            )
        is_match = narrowed
    places = np.flatnonzero(is_match)
    return places[0] if len(places) == 1 and len(wanted) == len(keys) else places


def is_by_label(value: Any, labels: Labels) -> bool:
    """Whether a container's own labels say which rows its values belong to."""
    if not (axes := axes_of(value)):
        return False
    if is_named(value):
        return any(str(axis.name) in labels.dims for axis in axes)
    if len(labels.shape) != 1 or (index := axes[0].labels) is None:
        return False
    keys = [key.name for key in labels.keys(0)]
    return bool(keys) and (labels.are_groups or set(map(str, index.names)) <= set(keys))


def per_row(
    value: Any, labels: Labels, name: str, values: NDArray[Any] | None = None
) -> NDArray[Any] | None:
    """A value for each row, as an array with the batch's axes in front; or None if it is not one.

    A DataArray is paired by the names of its dimensions, and repeated along those that it lacks. A
    Series or data frame is looked up by the labels of the groups. Anything else must begin with
    the batch's shape. The dtype is kept, and the result may be a view.

    Args:
        value: As the user gave it.
        labels: Those of the batch. `Labels.plain(shape)` serves for one that has none.
        name: What a message calls the value.
        values: Its numbers, if they have been read already, as those with a unit must be.
    """
    values = as_array(value, name) if values is None else values
    count = len(labels.shape)
    if not is_by_label(value, labels):
        return values if count and values.shape[:count] == labels.shape else None
    names = [str(axis.name) for axis in axes_of(value)] if is_named(value) else labels.dims
    paired = {axis: names.index(dim) for axis, dim in enumerate(labels.dims) if dim in names}
    for axis, own in paired.items():
        values = values.take(_positions(value, own, labels, axis, name), own)
    values = np.moveaxis(values, list(paired.values()), range(len(paired)))
    for axis in (axis for axis in range(count) if axis not in paired):
        values = np.expand_dims(values, axis).repeat(labels.shape[axis], axis)
    return values


def _positions(value: Any, own: int, labels: Labels, axis: int, name: str) -> Positions:
    """Where along its `own` axis a container has each place on an axis of the batch."""
    pairs = _paired_keys(value, own, labels.keys(axis), name)
    length, dim = value.shape[own], labels.dims[axis]
    if length == labels.shape[axis] and all(_are_same(key.values, given) for key, given in pairs):
        return np.arange(length)
    if not pairs:
        raise LeafwiseValueError(
            f"{name} has {length:,} values along {dim!r}, but there are {labels.shape[axis]:,} "
            "rows.\nGive it one for each."
        )
    places: dict[tuple[str, ...], list[int]] = {}
    for place, label in enumerate(zip(*(texts_of(given) for _, given in pairs), strict=True)):
        places.setdefault(label, []).append(place)
    wanted = list(zip(*(key.texts for key, _ in pairs), strict=True))
    for label in (label for label in wanted if len(places.get(label, ())) != 1):
        which = ", ".join(f"{key.name} {x!r}" for (key, _), x in zip(pairs, label, strict=True))
        raise LeafwiseValueError(
            f"{name} has {len(places.get(label, ())) or 'no'} values for {which}.\nGive it one for "
            "each, under that label, or pass .to_numpy() to pair by position."
        )
    return np.array([places[label][0] for label in wanted], np.intp)


def _paired_keys(
    value: Any, own: int, keys: Sequence[Coordinate], name: str
) -> list[tuple[Coordinate, NDArray[Any]]]:
    """Those of the batch's keys that a container has too, each with the container's labels."""
    if is_named(value):
        along = (axes_of(value)[own].name,)
        found = {str(k): x for k, x in getattr(value, "coords", {}).items() if x.dims == along}
        return [(key, frozen(found[key.name].to_numpy())) for key in keys if key.name in found]
    index, by_name = value.index, {key.name: key for key in keys}
    levels = [frozen(index.get_level_values(level)) for level in range(index.nlevels)]
    if set(map(str, index.names)) <= by_name.keys():
        return [(by_name[str(k)], level) for k, level in zip(index.names, levels, strict=True)]
    # Row numbers that happen to include the groups' labels would pass for them.
    is_numbered = index.names == [None] and index.dtype.kind in "iu"
    is_numbered = is_numbered and not np.array_equal(np.sort(levels[0]), keys[0].values)
    if len(levels) != len(keys) or is_numbered:
        by = repr(keys[0].name) if len(keys) == 1 else str(list(by_name))
        raise LeafwiseValueError(
            f"{name} is not indexed by {by}, so its values cannot be matched to the groups.\nUse "
            f"one such as data.groupby({by})[column].first(), or pass .to_numpy() with a value for "
            "each group, in sorted order."
        )
    return list(zip(keys, levels, strict=True))


def _are_same(first: NDArray[Any], second: NDArray[Any]) -> bool:
    if first.dtype.kind == second.dtype.kind == "f" and first.dtype != second.dtype:
        return are_same_coordinates(first, second)
    return first.dtype.kind == second.dtype.kind and np.array_equal(first, second)
