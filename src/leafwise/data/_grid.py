"""Lay arrays along the axes of the data, by the names of their dimensions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from leafwise.data._axes import Axis, are_misplaced, axes_of, axes_of_rows, is_named
from leafwise.errors import LeafwiseValueError
from leafwise.tree import is_instance

_ROUNDING = 1e-6
"""Coordinates this close, relative to their size, differ only by having been kept in float32."""

_SHARE_OF_STEP = 0.01
"""They must also be this close beside their spacing, or Julian dates a day apart would be equal."""


def are_same_coordinates(first: Any, second: Any) -> bool:
    """Whether two rows of numbers are equal but for rounding."""
    step = np.diff(np.unique(np.asarray(second, float))).min(initial=np.inf)
    return np.allclose(first, second, _ROUNDING, 0) and np.allclose(
        first, second, 0, min(_SHARE_OF_STEP * step, np.finfo(float).max)
    )


class Grid:
    """The axes of y, which are never rearranged: all else is laid along them.

    Attributes:
        axes: Those along which the points lie. They follow x, if that names its dimensions.
        doubts: Warnings of whatever had to be paired by position despite its labels.
    """

    def __init__(
        self, y: Any, shape: tuple[int, ...], axes: tuple[int, ...], x: Any, others: Sequence[Any]
    ) -> None:
        """`x` is a tuple if there are several variables, and `axes` are as the user gave them."""
        self.doubts: list[str] = []
        self.axes, axis = tuple(sorted(axis % len(shape) for axis in axes)), axes[-1]
        self._axes = list(axes_of(y) or (Axis(None, length) for length in shape))
        along = axes_of(x) if is_named(x) and len(axes) == 1 else ()
        if not is_named(y):  # then the rest must at least agree among themselves
            whole = (v for v in (x, *others) if is_named(v) and v.shape == shape)
            own = self._of_rows(y) if along else ()
            self._axes = list(axes_of(next(whole, None)) or own or self._axes)
            is_unknown = all(own.name is None for own in self._axes)
            if is_unknown and len(along) == 1 and along[0].length == shape[axis]:
                self._axes[axis] = along[0]
        if len(along) == 1 and any(own.name is not None for own in self._axes):
            (place,) = self._places(along, "x")
            if axis != -1 and place != axis % len(shape):
                raise LeafwiseValueError(
                    f"x lies along {along[0].name!r}, which is axis {place} of y, but axis is "
                    f"{axis}.\nLeave axis out."
                )
            self.axes = (place,)
        if isinstance(x, tuple) and axes == (-1,) and is_named(y) and all(map(is_named, x)):
            places = {place for each in x for place in self._places(axes_of(each), "x")}
            self.axes = tuple(sorted(places))

    @property
    def batch(self) -> list[int]:
        """The other axes."""
        return [axis for axis in range(len(self._axes)) if axis not in self.axes]

    @property
    def dims(self) -> tuple[str, ...]:
        """The names of the axes of the points, if they all have one."""
        names = [self._axes[axis].name for axis in self.axes]
        return () if None in names else tuple(map(str, names))

    def laid(self, values: NDArray[Any], given: Any, name: str) -> NDArray[Any]:
        """The `values` of a named container with y's axes, of length 1 for those that it lacks.

        Those of any other container are returned as they are.
        """
        if not is_named(given) or all(axis.name is None for axis in self._axes):
            self._check_index(given, name)
            return values
        axes = axes_of(given)
        return self._arranged(values, axes, self._places(axes, name), name)

    def for_rows(self, values: NDArray[Any], given: Any, name: str) -> NDArray[Any] | None:
        """With the batch's axes first, if the container has any of them by name; or else None."""
        batch = self.batch
        places = {self._axes[i].name: i for i in batch if self._axes[i].name is not None}
        axes, shape = axes_of(given), tuple(self._axes[i].length for i in batch)
        if not any(axis.name in places for axis in axes):
            if places and is_named(given) and values.shape[: len(shape)] == shape:
                self._doubt(
                    f"{name} has the dimensions {_names(axes)}, and the rows of y have "
                    f"{tuple(places)}, so they are paired by position. Give them the same names."
                )
            return None
        arranged = self._arranged(values, axes, [places.get(axis.name) for axis in axes], name)
        arranged = arranged.squeeze(self.axes)
        return np.array(np.broadcast_to(arranged, shape + arranged.shape[len(shape) :]))

    def over_points(self, values: NDArray[Any], given: Any, name: str) -> NDArray[Any]:
        """A matrix each of whose axes runs over the points, in their order."""
        axes = axes_of(given) if is_named(given) and len(self.axes) == 1 else ()
        for place, axis in enumerate(axes):
            # Its second dimension cannot have the name of the first, nor always its coordinate.
            labels = axes[place - 1].labels if axis.labels is None else axis.labels
            if labels is not None and len(labels) == axis.length:
                values = self._in_order(values, place, labels, self._axes[self.axes[0]], name)
        return values

    def check_coordinate(self, x: NDArray[Any]) -> None:
        """Doubt a bare x that is the coordinate of another axis than that of the points."""
        holders = [
            place
            for place, axis in enumerate(self._axes)
            if not is_instance(axis.labels, "pandas", "RangeIndex")
            and np.array_equal(axis.labels, x)
        ]
        if holders and len(self.axes) == 1 and self.axes[0] not in holders:
            self._doubt(
                f"x is the coordinate of axis {holders[0]} of y, but the points are taken along "
                f"axis {self.axes[0]}. If that is not meant, pass axis={holders[0]}."
            )

    def _check_index(self, given: Any, name: str) -> None:
        """Doubt errors that are taken for the points', but have the labels of the rows."""
        if (
            name.partition("[")[0] == "x"
            or len(axes := axes_of(given)) != 1
            or (labels := axes[0].labels) is None
        ):
            return
        holders = [i for i, own in enumerate(self._axes) if labels.equals(own.labels)]
        is_default = is_instance(labels, "pandas", "RangeIndex")
        if holders and not is_default and not set(self.axes) & set(holders):
            self._doubt(
                f"{name} has the labels of axis {holders[0]} of y, but is paired with the points, "
                f"along axis {self.axes[-1]}. For one value in each row, pass it with .to_frame()."
            )

    def _of_rows(self, y: Any) -> tuple[Axis, ...]:
        """The axes of a list of named arrays: that of the list, and then those of the first."""
        if not (rows := axes_of_rows(y)):
            return ()
        for i, row in enumerate(rows):
            pairs = zip(rows[0], row, strict=True)
            if any(a.name != b.name or are_misplaced(a.labels, b.labels) for a, b in pairs):
                self._doubt(
                    f"y[{i}] and y[0] differ in their dimensions or in the order of their labels, "
                    "but are paired by position. Join them with xarray.concat."
                )
                break
        return Axis(None, len(rows)), *rows[0]

    def _doubt(self, warning: str) -> None:
        if warning not in self.doubts:
            self.doubts.append(warning)

    def _places(self, axes: Sequence[Axis], name: str) -> list[int]:
        """The axis of y for each of these: that of its name, or else the only one of its length."""
        names, places = _names(self._axes), list[int]()
        for axis in axes:
            alike = [
                place
                for place, own in enumerate(self._axes)
                if place not in places
                and (own.name == axis.name if axis.name in names else own.length == axis.length)
                and (own.name == axis.name or own.name not in _names(axes))
            ]
            if len(alike) != 1:
                raise LeafwiseValueError(
                    f"{name} has the dimension {axis.name!r}, which cannot be matched to one of "
                    f"those of y, {names}.\nGive them the same names, as with .rename, or pass "
                    ".to_numpy() to pair by position."
                )
            if (found := names[alike[0]]) not in (axis.name, None):
                self._doubt(
                    f"{name} lies along {axis.name!r}, which y lacks, so it is paired with "
                    f"{found!r}, of the same length. If that is meant, give them one name."
                )
            places += alike
        return places

    def _arranged(
        self, values: NDArray[Any], axes: Sequence[Axis], places: Sequence[int | None], name: str
    ) -> NDArray[Any]:
        """With y's axes first, and then those that have no place among them."""
        paired = {place: i for i, place in enumerate(places) if place is not None}
        for place, i in paired.items():
            own = self._axes[place]
            if own.name == axes[i].name:
                values = self._in_order(values, i, axes[i].labels, own, name)
            if values.shape[i] not in (1, own.length):
                raise LeafwiseValueError(
                    f"{name} has {axes[i].length:,} values along {own.name!r}, but y has "
                    f"{own.length:,}.\nSelect the same ones from both, as with xarray.align."
                )
        values = np.moveaxis(
            values, [paired[place] for place in sorted(paired)], range(len(paired))
        )
        return np.expand_dims(values, [i for i in range(len(self._axes)) if i not in paired])

    def _in_order(
        self, values: NDArray[Any], place: int, labels: Any, own: Axis, name: str
    ) -> NDArray[Any]:
        """The values at y's labels, if they have each of those once."""
        if labels is None or own.labels is None or labels.equals(own.labels):
            return values
        if labels.is_unique and ((positions := labels.get_indexer(own.labels)) >= 0).all():
            return np.asarray(values.take(positions, place))
        if len(labels) not in (1, own.length):  # the caller refuses it
            return values
        is_real = labels.dtype.kind in "iuf" and own.labels.dtype.kind in "iuf"
        if not (is_real and are_same_coordinates(labels, own.labels)):
            self._doubt(
                f"{name} and y have different coordinates along {own.name!r}, so they are paired "
                f"by position. Align them, or pass {name} as .to_numpy() to pair by position."
            )
        return values


def _names(axes: Sequence[Axis]) -> tuple[Any, ...]:
    return tuple(axis.name for axis in axes)
