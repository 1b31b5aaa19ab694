"""The first step of `fit_curve`: from the names of columns, and `by`, to arrays."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from leafwise.curves import _data
from leafwise.curves._points import Points
from leafwise.curves._terms import takes_one_variable, terms
from leafwise.data import (
    PADDING,
    Groups,
    Labels,
    as_numbers,
    column,
    grouped,
    label_doubts,
    labels_of,
    per_row,
    unit_of,
)
from leafwise.errors import LeafwiseTypeError, LeafwiseValueError
from leafwise.fitting import confirm_columns
from leafwise.tree import is_instance


class Columns(NamedTuple):
    """The data of a call. With `groups`, each array has a row for each, padded with NaN.

    Attributes:
        x: A tuple only if there are several variables.
        names: What the table calls each variable and then y; empty where it is not a column.
        doubts: Warnings of how the rows of the table were taken.
    """

    x: Any
    y: Any
    sigma: Any
    x_sigma: Any
    names: tuple[str, ...]
    groups: Groups | None = None
    doubts: tuple[str, ...] = ()

    def described(self, points: Points) -> Points:
        """The points that were read from these arrays, with what the table adds."""
        names = tuple(a or b for a, b in zip(self.names, points.names, strict=True))
        points = dataclasses.replace(points, names=names)
        if self.groups is None:
            return points
        return dataclasses.replace(
            points, members=self.groups.members, table_length=self.groups.length
        )

    def labels(self, axes: list[int]) -> Labels | None:
        """Those of the batch, which has these axes of y."""
        return self.groups.labels if self.groups else labels_of(self.y, axes)


def columns(
    curve: Any, given: Mapping[str, Any], data: Any, by: Any, axis: Any, *, counts: bool
) -> Columns:
    """`given` has `x`, `y`, `sigma`, `x_sigma` and `covariance`, as the user passed them."""
    x = given["x"]
    if isinstance(x, list) and x and all(isinstance(item, str) for item in x) and data is not None:
        x = tuple(x)
    if isinstance(x, tuple) and not _are_variables(x, given["y"], curve, axis):
        x = list(x)
    named = [*(x if isinstance(x, tuple) else [x]), given["y"]]
    names = tuple(value if isinstance(value, str) else "" for value in named)
    if data is not None and not any(names) and by is None:
        raise LeafwiseTypeError(
            "data is given, but neither x nor y is the name of a column.\nName them, as in "
            "fit_curve(curve, 'dose', 'mass', data=frame), or leave data out."
        )

    def found(value: Any, use: str) -> Any:
        return column(data, value, use) if isinstance(value, str) else value

    x = tuple(found(each, "x") for each in x) if isinstance(x, tuple) else found(x, "x")
    y, sigma, x_sigma = (found(given[use], use) for use in ("y", "sigma", "x_sigma"))
    whole = Columns(x, y, sigma, x_sigma, names)
    if data is not None:
        confirm_columns(whole[:4])
    if by is None:
        return whole
    if given["covariance"] is not None:
        raise LeafwiseValueError(
            "covariance is one matrix for every row of a batch, but each group has points of its "
            "own.\nPass sigma or noise='red', or leave by out and give y a row for each group."
        )
    is_several = isinstance(by, list | tuple) and all(isinstance(k, str) or np.ndim(k) for k in by)
    keys = list(by) if is_several and (data is not None or not all(map(_is_text, by))) else [by]
    if not keys:
        raise LeafwiseValueError("by is empty.\nName a column, or leave by out for one fit.")
    return _grouped(whole, [(_key_name(key), found(key, "by")) for key in keys], axis, counts)


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _key_name(key: Any) -> str:
    return key if isinstance(key, str) else _data.name_of(key, "group")


def _are_variables(x: tuple[Any, ...], y: Any, curve: Any, axis: Any) -> bool:
    """A tuple may also hold the points themselves, or the x of each row of a batch."""
    if any(map(_is_text, x)):
        return True
    if not any(isinstance(each, list | tuple) or getattr(each, "shape", ()) for each in x):
        return False
    if isinstance(axis, tuple | list) and len(axis) > 1:
        return True
    rows = [np.shape(row) for row in y] if isinstance(y, list | tuple) else None
    shape = getattr(y, "shape", ()) if rows is None else (len(rows), *max(rows, default=()))
    could_be_rows = len(shape) > 1 and [np.shape(each) for each in x] == [shape[1:]] * shape[0]
    takes_one = any(takes_one_variable(term) for _, term in terms(curve))
    return not (could_be_rows and (isinstance(y, tuple) or takes_one))


def _grouped(whole: Columns, keys: list[tuple[str, Any]], axis: Any, counts: bool) -> Columns:
    shape = as_numbers(whole.y, "y", unit_of(whole.y)).shape
    if len(shape) != 1 or axis not in (-1, 0):
        raise LeafwiseValueError(
            f"by divides one column of points into groups, but y has shape {shape} and axis is "
            f"{axis!r}.\nPass a column and leave axis out, or leave by out."
        )
    groups = grouped(keys, shape[0])
    errors = {"sigma": whole.sigma, "x_sigma": whole.x_sigma}
    of_groups = {k: v for k, v in errors.items() if _is_indexed_by(v, groups)}
    of_points = dict.fromkeys(errors) | {k: v for k, v in errors.items() if k not in of_groups}
    # Checked before they are padded, a bad value is named by its row in the table.
    points, grid = _data.read(
        whole.x, whole.y, of_points["sigma"], of_points["x_sigma"], None, -1, counts=counts
    )

    def padded(value: Any, name: str) -> Any:
        if value is None:
            return None
        values = as_numbers(value, name, unit := unit_of(value))
        if name in of_groups:
            values = np.asarray(per_row(value, groups.labels, name, values))[:, None]
        else:
            values = grid.laid(values, value, name)
            values = groups.padded(np.broadcast_to(values.ravel(), groups.length))
        return values if unit is None else values * unit

    x = whole.x
    indexed = dict(keys) | _data.variables_of(x) | {"y": whole.y} | of_points
    doubts = [*grid.doubts, *label_doubts(indexed, with_columns=True)]
    if lost := groups.length - np.count_nonzero(groups.members != PADDING):
        doubts.append(
            f"Left out, having no {' or no '.join(repr(name) for name, _ in keys)}: {lost:,} of "
            f"the {groups.length:,} rows of the table. Drop them, or give them a label."
        )
    return Columns(
        tuple(padded(each, "x") for each in x) if isinstance(x, tuple) else padded(x, "x"),
        padded(whole.y, "y"),
        padded(whole.sigma, "sigma"),
        padded(whole.x_sigma, "x_sigma"),
        whole.described(points).names,
        groups,
        tuple(doubts),
    )


def _is_indexed_by(value: Any, groups: Groups) -> bool:
    """Whether errors are a Series with one for each group, and not one for each point."""
    if not is_instance(value, "pandas", "Series") or len(value) == groups.length:
        return False
    keys = {key.name for key in groups.labels.keys(0)}
    return set(value.index.names) <= keys or len(value) == len(groups.members)
