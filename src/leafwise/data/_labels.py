"""What the rows of a batch are called: the dimensions and coordinates of a cube, or some groups.

They are plain NumPy and text, so that a result needs neither pandas nor xarray to keep them.
"""

import dataclasses
import datetime
import numbers
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from leafwise.data._axes import axes_of
from leafwise.tree import is_instance

Positions = NDArray[np.intp]


class Coordinate(NamedTuple):
    """Numbers, dates or text along some axes of a batch.

    Attributes:
        is_key: Whether it names the rows, alone or with others, and does not just describe them.
        attributes: Those of xarray, such as `units`.
    """

    name: str
    axes: tuple[int, ...]
    values: NDArray[Any]
    is_key: bool = True
    attributes: tuple[tuple[str, str | float], ...] = ()

    @property
    def texts(self) -> list[str]:
        return texts_of(self.values)


@dataclasses.dataclass(frozen=True, eq=False)
class Labels:
    """The names of a batch's axes, and its coordinates.

    Attributes:
        are_groups: Whether the rows are the groups of a table.
    """

    shape: tuple[int, ...]
    dims: tuple[str, ...]
    coordinates: tuple[Coordinate, ...] = ()
    are_groups: bool = False

    @classmethod
    def plain(cls, shape: tuple[int, ...]) -> "Labels":
        """Those of a batch that has none of its own."""
        return cls(shape, tuple(_default_dim(axis, len(shape)) for axis in range(len(shape))))

    def are_same(self, other: "Labels") -> bool:
        """Whether they have the same dimensions, and no key that differs."""
        theirs = {x.name: x.values for x in other.coordinates}
        keys = (x for x in self.coordinates if x.is_key and x.name in theirs)
        return self.dims == other.dims and all(
            np.array_equal(x.values, theirs[x.name]) for x in keys
        )

    def keys(self, axis: int) -> list[Coordinate]:
        """The coordinates that name the places along an axis."""
        return [x for x in self.coordinates if x.is_key and x.axes == (axis,)]

    def keys_or_positions(self, axis: int) -> list[Coordinate]:
        """Those, or else the places' numbers."""
        return self.keys(axis) or [
            Coordinate(self.dims[axis], (axis,), np.arange(self.shape[axis]))
        ]

    @property
    def has_names(self) -> bool:
        """Whether the rows are a list of named things, as groups are and pixels are not."""
        keys = self.keys(0) if len(self.shape) == 1 else []
        return bool(keys) and (self.are_groups or all(x.values.dtype.kind == "U" for x in keys))

    def name(self, position: int) -> str:
        """What a legend or a report calls the row at a flat position."""
        places = enumerate(np.unravel_index(position, self.shape))
        keys = (key.values[at] for axis, at in places for key in self.keys_or_positions(axis))
        return ", ".join(map(text_of, keys))

    @property
    def heading(self) -> str:
        """What those names are the values of."""
        axes = range(len(self.shape))
        return ", ".join(key.name for axis in axes for key in self.keys_or_positions(axis))

    def index(self, pandas: Any) -> Any:
        """That of a data frame with a row for each fit."""
        places = np.indices(self.shape).reshape(len(self.shape), -1)
        keys = [
            (key.name, key.values[at])
            for axis, at in enumerate(places)
            for key in self.keys_or_positions(axis)
        ]
        names, levels = zip(*keys, strict=True)
        if len(keys) == 1:
            return pandas.Index(levels[0], name=names[0])
        return pandas.MultiIndex.from_arrays(levels, names=names)

    def rows(self, positions: Positions) -> "Labels":
        """Those of the rows at these flat positions, in their shape.

        An axis that is kept or sliced keeps its name. Axes that are merged, as by a mask, leave
        their coordinates along the new one. One that is split, as by unstacking pixels, gives way
        to any of its keys that then varies along a single axis.
        """
        if not self.shape or not positions.size:
            return self if positions.shape == self.shape else Labels.plain(positions.shape)
        old = np.unravel_index(positions, self.shape)
        spans = _spans([np.asarray(places) for places in old], positions.ndim)
        kept = {s[0]: axis for axis, s in enumerate(spans) if len(s) == 1 and spans.count(s) == 1}
        kept = {new: axis for new, axis in kept.items() if sum(new in s for s in spans) == 1}
        numbered = [
            self.keys_or_positions(axis)[0]
            for axis, span in enumerate(spans)
            if len(span) == 1 and axis not in kept.values() and not self.keys(axis)
        ]
        coordinates = [_picked(x, old, spans) for x in (*self.coordinates, *numbered)]
        dims: list[str] = []
        for new in range(positions.ndim):
            keys = [x.name for x in coordinates if x.is_key and x.axes == (new,)]
            if new in kept or len(keys) == 1:
                dims.append(self.dims[kept[new]] if new in kept else keys[0])
            else:
                taken = [*dims, *self.dims, *(x.name for x in coordinates)]
                dims.append(unused(_default_dim(new, positions.ndim), taken))
        return Labels(positions.shape, tuple(dims), tuple(coordinates), self.are_groups)


def _default_dim(axis: int, count: int) -> str:
    return "fit" if count == 1 else f"dim_{axis}"


def unused(name: str, taken: Collection[str]) -> str:
    """The name, with as many underscores after it as set it apart."""
    while name in taken:
        name += "_"
    return name


def _varying(values: NDArray[Any]) -> tuple[int, ...]:
    return tuple(axis for axis in range(values.ndim) if (values != values.take([0], axis)).any())


def _spans(old: Sequence[Positions], ndim: int) -> list[tuple[int, ...]]:
    """For each old axis, the new ones along which the place on it changes."""
    spans = [_varying(places) for places in old]
    if ndim == len(old) and all(span in ((), (axis,)) for axis, span in enumerate(spans)):
        return [(axis,) for axis in range(ndim)]
    # Nothing changes along an axis of length 1, so it is taken for the last that is unaccounted.
    idle = [axis for axis, span in enumerate(spans) if not span]
    for new in reversed(range(ndim)):
        if idle and not any(new in span for span in spans):
            spans[idle.pop()] = (new,)
    return spans


def _picked(
    coordinate: Coordinate, old: Sequence[Any], spans: Sequence[tuple[int, ...]]
) -> Coordinate:
    if not coordinate.axes:
        return coordinate
    values = np.asarray(coordinate.values[tuple(old[axis] for axis in coordinate.axes)])
    axes = tuple(sorted({new for axis in coordinate.axes for new in spans[axis]}))
    if any(len(spans[axis]) > 1 for axis in coordinate.axes):
        axes = _varying(values)
    values = values[tuple(slice(None) if new in axes else 0 for new in range(values.ndim))]
    return coordinate._replace(axes=axes, values=frozen(values))


def frozen(values: Any) -> NDArray[Any]:
    """A copy that cannot be changed, of numbers, dates or text. Other objects become text."""
    array = np.array(values)
    if array.dtype.kind not in "biufmMU":
        items = array.ravel().tolist()
        if all(isinstance(item, numbers.Real) for item in items):
            plain = np.array(items)
        elif all(isinstance(x, datetime.date) and not getattr(x, "tzinfo", None) for x in items):
            plain = np.array(items, "datetime64[us]")
        elif all(isinstance(item, datetime.timedelta) for item in items):
            plain = np.array(items, "timedelta64[us]")
        else:
            plain = array
        if plain.dtype.kind not in "biufmM":
            plain = np.array([text_of(item) for item in items], str)
        array = plain.reshape(array.shape)
    array.flags.writeable = False
    return array


def text_of(label: Any) -> str:
    """A label as it is shown. Labels are also matched by this, so 2 and 2.0 are the same."""
    if isinstance(label, datetime.date) and not getattr(label, "tzinfo", None):
        label = np.datetime64(label)
    if isinstance(label, np.datetime64):
        return str(np.datetime_as_string(label, unit="auto"))
    if isinstance(label, np.timedelta64 | datetime.timedelta):
        return str(np.timedelta64(label).astype("m8[us]").item())
    if isinstance(label, float | np.floating):
        return str(label + 0).removesuffix(".0")
    return label.decode(errors="replace") if isinstance(label, bytes) else str(label)


def texts_of(values: Any) -> list[str]:
    """Those of a row of labels."""
    return [text_of(label) for label in frozen(values)]


def labels_of(value: Any, kept: Sequence[int]) -> Labels | None:
    """Those that a container has for some of its axes. None if it has none. No data are read."""
    if not (axes := axes_of(value)) or not kept:
        return None
    shape = tuple(axes[axis].length for axis in kept)
    if is_instance(value, "xarray", "DataArray"):
        dims = [value.dims[axis] for axis in kept]
        return Labels(shape, tuple(map(str, dims)), tuple(_of_xarray(value, dims)))
    names, coordinates = list[str](), list[Coordinate]()
    for new, (name, _, index) in enumerate(axes[axis] for axis in kept):
        dim = _default_dim(new, len(kept)) if name is None else str(name)
        if index is not None and not _is_default_index(index):
            dim = unused(dim if index.name is None else str(index.name), names)
            for level, own in enumerate(index.names):
                own = dim if index.nlevels == 1 else f"level_{level}" if own is None else str(own)
                coordinates.append(Coordinate(own, (new,), frozen(index.get_level_values(level))))
        names.append(dim)
    is_labelled = coordinates or any(axes[axis].name is not None for axis in kept)
    return Labels(shape, tuple(names), tuple(coordinates)) if is_labelled else None


def _is_default_index(index: Any) -> bool:
    """Whether pandas only numbered the rows."""
    is_range = is_instance(index, "pandas", "RangeIndex")
    return is_range and index.name is None and (index.start, index.step) == (0, 1)


def _of_xarray(array: Any, dims: Sequence[Any]) -> Iterator[Coordinate]:
    for name, coordinate in array.coords.items():
        is_stacked = is_instance(array.indexes.get(name), "pandas", "MultiIndex") and name in dims
        if is_stacked or not set(coordinate.dims) <= set(dims):
            continue  # the levels of a stacked dimension are coordinates too
        own = [dim for dim in dims if dim in coordinate.dims]
        attributes = tuple(
            (str(key), x.item() if isinstance(x, np.generic) else x)
            for key, x in coordinate.attrs.items()
            if isinstance(x, str | int | float | np.integer | np.floating)
            and not isinstance(x, bool)
        )
        values = frozen(coordinate.variable.transpose(*own).to_numpy())
        axes = tuple(map(dims.index, own))
        yield Coordinate(str(name), axes, values, name in array.indexes, attributes)


def labels_of_mapped(labelled: Mapping[str, Any], mapped: Mapping[str, int]) -> Labels | None:
    """Those of the axis that `in_axes` maps over, from the array that says most of it."""
    each = (labels_of(x, [mapped[path]]) for path, x in labelled.items() if path in mapped)
    return max(filter(None, each), key=lambda labels: len(labels.coordinates), default=None)


def labels_state(labels: Labels) -> dict[str, Any]:
    """docs/checkpoint-format.md specifies this state."""

    def stored(values: NDArray[Any]) -> Any:
        if values.dtype.kind == "U":
            return values.ravel().tolist()
        return np.array(values, np.int64 if values.dtype.kind in "mM" else None)

    return {
        "dims": list(labels.dims),
        "are_groups": labels.are_groups,
        "coordinates": [
            {
                "name": x.name,
                "axes": list(x.axes),
                "dtype": "str" if x.values.dtype.kind == "U" else x.values.dtype.name,
                "values": stored(x.values),
                "is_key": x.is_key,
                "attributes": dict(x.attributes),
            }
            for x in labels.coordinates
        ],
    }


def labels_from_state(state: Mapping[str, Any], shape: tuple[int, ...]) -> Labels:
    """The labels whose state this is, for a batch of this shape."""
    coordinates = []
    for x in state["coordinates"]:
        axes = tuple(map(int, x["axes"]))
        values = np.asarray(x["values"]).astype(x["dtype"]).reshape([shape[axis] for axis in axes])
        attributes = tuple(x["attributes"].items())
        coordinates.append(
            Coordinate(str(x["name"]), axes, frozen(values), bool(x["is_key"]), attributes)
        )
    if len(state["dims"]) != len(shape):
        raise ValueError("its labels do not have a name for each axis")
    dims = tuple(map(str, state["dims"]))
    return Labels(shape, dims, tuple(coordinates), bool(state["are_groups"]))
