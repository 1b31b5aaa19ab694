"""Labelled data, which pandas and xarray pair by label and a traced function by position.

What a function does with its arrays is unknown, so they are never rearranged, and a pairing that
looks wrong is a warning. The rows of a batch are paired by leafwise, so a wrong one is refused.
"""

from collections.abc import Hashable, Iterator, Mapping
from types import MappingProxyType
from typing import Any

from leafwise.data._axes import Axis, are_misplaced, axes_of
from leafwise.errors import LeafwiseValueError
from leafwise.tree import quoted

_MISPLACED = (
    "have the same labels in different places, but are paired by position. Align them, as with "
    "x, y = x.align(y, join='inner') or xarray.align, or pass .to_numpy() to pair by position."
)


def check_mapped_axes(labelled: Mapping[str, Any], mapped: Mapping[str, int]) -> list[str]:
    """Refuse an `in_axes` that the names of dimensions contradict; return the lesser doubts."""
    named = {path: axes_of(value) for path, value in labelled.items()}
    first: dict[Hashable, tuple[str, Axis]] = {}
    for path in (path for path in named if path in mapped):
        if (axis := named[path][mapped[path]]).name is None:
            continue
        other, known = first.setdefault(axis.name, (path, axis))
        if are_misplaced(known.labels, axis.labels):
            raise LeafwiseValueError(
                f"{quoted(path)} and {quoted(other)} have the labels of {axis.name!r} in different "
                "places, so in_axes would pair the wrong rows.\nAlign them with xarray.align."
            )
    for path, axes in named.items():
        own = axes[mapped[path]].name if path in mapped else None
        for place, axis in enumerate(axes):
            if axis.name in first and axis.name != own:
                how = "does not map" if own is None else f"maps over {own!r} of"
                raise LeafwiseValueError(
                    f"in_axes maps over the dimension {axis.name!r} of "
                    f"{quoted(first[axis.name][0])}, but {how} {quoted(path)}, where {axis.name!r} "
                    f"is axis {place}.\nMap over the same dimension of both, or pass .to_numpy() "
                    "to pair by position."
                )
    if len(first) < 2:
        return []
    each = " and ".join(f"{name!r} of {quoted(path)}" for name, (path, _) in first.items())
    return [f"in_axes pairs {each} by position. If they are one dimension, give it one name."]


def label_doubts(
    labelled: Mapping[str, Any],
    mapped: Mapping[str, int] = MappingProxyType({}),
    *,
    with_columns: bool = False,
) -> list[str]:
    """A warning for each container whose labels disagree with those of an earlier one.

    The columns of a data frame count only `with_columns`, as a function picks them by name.
    """
    found: dict[str, str] = {}
    earlier: dict[Hashable, list[tuple[str, Axis, tuple[Axis, ...]]]] = {}
    for path, value in labelled.items():
        axes = axes_of(value)
        row = tuple(axis for place, axis in enumerate(axes) if place != mapped.get(path))
        is_table = hasattr(type(value), "columns") and not with_columns
        for key, axis in _keyed(axes[:1] if is_table else axes):
            others = earlier.setdefault(key, [])
            # The first and the last stand for all, or a joint fit would take quadratic time.
            for other, known, known_row in others[:1] + others[1:][-1:]:
                fault = _crossed(axis.name, row, known_row)
                if fault := fault or are_misplaced(known.labels, axis.labels) * _MISPLACED:
                    found.setdefault(path, f"{quoted(path)} and {quoted(other)} {fault}")
            others.append((path, axis, row))
    return list(found.values())


def _keyed(axes: tuple[Axis, ...]) -> Iterator[tuple[Hashable, Axis]]:
    """Each axis, under a key that it shares with those that it could be paired with."""
    for place, axis in enumerate(axes):
        yield (axis.name, axis.length, place if axis.name is None else None), axis


def _crossed(name: Hashable, first: tuple[Axis, ...], second: tuple[Axis, ...]) -> str:
    """What is wrong if these broadcast, but not with their dimensions of this name together."""
    names = [tuple(axis.name for axis in axes) for axes in (first, second)]
    if name is None or not all(name in own for own in names):
        return ""
    pairs = zip(reversed(first), reversed(second), strict=False)
    broadcast = all(a.length == b.length or 1 in (a.length, b.length) for a, b in pairs)
    if not broadcast or names[0][::-1].index(name) == names[1][::-1].index(name):
        return ""
    return (
        f"have the dimensions {names[0]} and {names[1]}, but axes are paired by position, from the "
        "last. Give them one order with .transpose or xarray.broadcast, or pass .to_numpy() if "
        "the function expects these orders."
    )
