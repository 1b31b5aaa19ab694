"""The columns of a table, by name, and its rows in groups."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from leafwise.data._labels import Coordinate, Labels, Positions, frozen, text_of, unused
from leafwise.data._matching import nearest_names
from leafwise.errors import LeafwiseTypeError, LeafwiseValueError
from leafwise.tree import is_instance, kind_name

PADDING = -1
"""In place of a row of the table, after the last that a group has."""


def column(table: Any, name: str, use: str) -> Any:
    """A column of a data frame, an Arrow or Astropy table, a Dataset, records or a dict."""
    if table is None:
        raise LeafwiseTypeError(
            f"{use} is {name!r}, but there is no table to find that column in.\n"
            "Pass the table as data=, or the values themselves."
        )
    names = _column_names(table)
    levels = list(table.index.names) if is_instance(table, "pandas", "DataFrame") else []
    if names.count(name) == 1:
        return table[name]
    if name in names:
        raise LeafwiseValueError(
            f"{use} is {name!r}, but data has {names.count(name)} columns of that name.\n"
            "Rename or drop the others."
        )
    if name in levels:
        return table.index.get_level_values(name)
    known = [x for x in (*names, *levels) if isinstance(x, str)]
    raise LeafwiseValueError(
        f"{use} is {name!r}, but data has no such column.\n"
        + (
            f"The nearest are {nearest_names(name, known)}."
            if known
            else "It has none with a name."
        )
    )


def _column_names(table: Any) -> list[Any]:
    if is_instance(table, "xarray", "Dataset"):
        return list(table.variables)
    if isinstance(table, Mapping):
        return list(table)
    if isinstance(table, np.ndarray) and table.dtype.names:
        return list(table.dtype.names)
    is_lazy = is_instance(table, "polars", "LazyFrame")
    for attribute in () if is_lazy else ("column_names", "columns"):
        if hasattr(type(table), attribute) or attribute in getattr(table, "__dict__", ()):
            return list(getattr(table, attribute))
    raise LeafwiseTypeError(
        f"data is a {kind_name(table)}, which has no columns to read.\n"
        + ("Pass data.collect()." if is_lazy else "Pass a data frame, or a dict of columns.")
    )


class Groups(NamedTuple):
    """The rows of a table, by group.

    Attributes:
        members: For each group, its rows in the table's order, and then `PADDING`.
        length: That of the table. A row with a missing key is in no group.
    """

    labels: Labels
    members: Positions
    length: int

    def padded(self, values: NDArray[Any]) -> NDArray[Any]:
        """A column of floats with a row for each group, and NaN after its last point."""
        return np.where(self.members == PADDING, np.nan, values[self.members])


def grouped(keys: Sequence[tuple[str, Any]], length: int) -> Groups:
    """By these named columns, in sorted order. Only the combinations that occur make groups."""
    levels, codes = zip(*(_factorized(key, name, length) for name, key in keys), strict=True)
    rows = np.flatnonzero((np.array(codes) >= 0).all(axis=0))
    if not rows.size:
        raise LeafwiseValueError(
            f"No row has a value for {' and '.join(repr(name) for name, _ in keys)}, so there are "
            "no groups.\nCheck by, or leave it out for one fit."
        )
    rows = rows[np.lexsort([code[rows] for code in reversed(codes)])]
    ordered = np.array(codes)[:, rows]
    is_first = np.append(True, np.diff(ordered).any(axis=0))
    starts, group = np.flatnonzero(is_first), np.cumsum(is_first) - 1
    places = np.arange(len(rows)) - starts[group]
    # With only one place for each group, they would pass for a single column of points.
    members = np.full((len(starts), max(places.max() + 1, 2)), PADDING, np.intp)
    members[group, places] = rows
    names: list[str] = []
    for name, _ in keys:
        names.append(unused(name, names))
    coordinates = tuple(
        Coordinate(name, (0,), frozen(level[code[starts]]))
        for name, level, code in zip(names, levels, ordered, strict=True)
    )
    dim = names[0] if len(names) == 1 else unused("group", names)
    return Groups(Labels((len(starts),), (dim,), coordinates, are_groups=True), members, length)


def _factorized(key: Any, name: str, length: int) -> tuple[NDArray[Any], Positions]:
    """The labels that occur, sorted, and which of them each row has; -1 if it is missing."""
    if np.ndim(key) != 1 or len(key) != length:
        raise LeafwiseValueError(
            f"by has shape {np.shape(key)} in {name!r}, but there are {length:,} points.\n"
            "Name a column of data, or give a label for each point."
        )
    items = _items(key)
    present = [item for item in dict.fromkeys(items) if item is not None]
    if ranks := {label: rank for rank, label in enumerate(_declared_order(key))}:
        present.sort(key=ranks.__getitem__)
    else:
        try:
            present.sort()
        except TypeError:  # numbers among text
            present.sort(key=text_of)
    numbers = {label: number for number, label in enumerate(present)}
    labels = frozen(np.fromiter(present, object))
    if labels.dtype.kind == "f" and getattr(key, "dtype", None) == np.float32:
        labels = labels.astype(np.float32)  # or 0.1 would be shown as 0.10000000149011612
    return labels, np.array([numbers.get(item, -1) for item in items], np.intp)


def _items(key: Any) -> list[Any]:
    """As Python's objects, with None for each that is missing. Integers stay exact beside those."""
    if hasattr(key, "isna"):
        return [None if gap else x for x, gap in zip(key.tolist(), key.isna(), strict=True)]
    for method in ("to_list", "to_pylist"):
        if hasattr(key, method):
            items = getattr(key, method)()
            break
    else:
        array = np.asanyarray(key, object if isinstance(key, list) else None)
        items = (array.astype("datetime64[us]") if array.dtype.kind == "M" else array).tolist()
    return [None if x != x else x for x in items]


def _declared_order(key: Any) -> list[Any]:
    """The categories of an ordered categorical of pandas, or of an Enum of Polars."""
    dtype: Any = getattr(key, "dtype", None)
    is_ordered = getattr(dtype, "ordered", False) or is_instance(dtype, "polars", "Enum")
    return list(dtype.categories) if is_ordered else []
