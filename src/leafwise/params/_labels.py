"""Labelled data, which pandas and xarray pair by label and a traced function by position."""

import sys
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from leafwise.tree import is_instance, quoted, walk


def misaligned(args: Sequence[Any], is_leaf: Any) -> list[str]:
    """A warning for each argument whose labels disagree with those of an earlier one."""
    if "pandas" not in sys.modules:
        return []
    found: dict[str, str] = {}
    earlier: dict[Hashable, list[tuple[str, Any]]] = {}
    for leaf in walk(tuple(args), is_leaf, "args").leaves():
        for axis, labels in _labels(leaf.value):
            others = earlier.setdefault(axis, [])
            # The first and the last stand for all, or a joint fit would take quadratic time.
            for path, known in others[:1] + others[1:][-1:]:
                if fault := _disagreement(known, labels):
                    found.setdefault(leaf.path, f"{quoted(leaf.path)} and {quoted(path)} {fault}")
            others.append((leaf.path, labels))
    return list(found.values())


def _labels(value: Any) -> Iterator[tuple[Hashable, Any]]:
    """Each sequence of labels, under a key that it shares with those it could be paired with."""
    if is_instance(value, "pandas", "Series") or is_instance(value, "pandas", "DataFrame"):
        yield len(value), value.index
    elif is_instance(value, "xarray", "DataArray"):
        yield frozenset(value.dims), value.dims
        yield from (((name, len(index)), index) for name, index in value.indexes.items())


def _disagreement(first: Any, second: Any) -> str | None:
    if isinstance(first, tuple):
        return (
            None
            if first == second
            else (
                f"have the dimensions {second} and {first}, but axes are paired by position. "
                "Give them one order with .transpose."
            )
        )
    if first.equals(second):
        return None
    # Indexes with no label in common belong to separate data sets.
    shared = second.to_flat_index().isin(first.to_flat_index())
    if first[shared].equals(second[shared]):
        return None
    return (
        "have the same labels in different places, but are paired by position. Align them, as "
        "with x, y = x.align(y, join='inner') or xarray.align, or pass .to_numpy() if position "
        "is meant."
    )
