"""The names and labels of a container's axes."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from leafwise.data._containers import is_container


class Axis(NamedTuple):
    """One axis of some data.

    Attributes:
        name: Its dimension in xarray or netCDF, or None.
        labels: Its coordinate in xarray or its index in pandas, as a pandas index; or None.
    """

    name: Hashable
    length: int
    labels: Any = None


def axes_of(value: Any) -> tuple[Axis, ...]:
    """Empty unless the container names or labels them. Its data are not read."""
    kind = type(value)
    if not is_container(value) or not hasattr(kind, "shape"):
        return ()
    for attribute in ("dims", "dimensions"):
        if hasattr(kind, attribute) and isinstance(names := getattr(value, attribute), tuple):
            labels = value.indexes if hasattr(kind, "indexes") else {}
            # xarray makes these up, so two that are alike say nothing.
            is_made_up = names == tuple(f"dim_{i}" for i in range(len(names)))
            return tuple(
                Axis(None if is_made_up else name, length, labels.get(name))
                for name, length in zip(names, value.shape, strict=True)
            )
    if hasattr(kind, "axes") and hasattr(kind, "reindex"):
        return tuple(Axis(None, len(index), index) for index in value.axes)
    return ()


def axes_of_rows(value: Any) -> list[tuple[Axis, ...]]:
    """Those of each item, if this is a list or tuple of named containers; otherwise empty."""
    is_list = isinstance(value, list | tuple) and all(map(is_named, value))
    return [axes_of(row) for row in value] if is_list else []


def is_named(value: Any) -> bool:
    """Whether this is a container whose axes have names."""
    return any(axis.name is not None for axis in axes_of(value))


def are_misplaced(first: Any, second: Any) -> bool:
    """Whether two indexes of one length have the same label in different places.

    Indexes with no label in common belong to separate data sets.
    """
    if first is None or second is None or len(first) != len(second) or first.equals(second):
        return False
    shared = second.to_flat_index().isin(first.to_flat_index())
    return not first[shared].equals(second[shared])
