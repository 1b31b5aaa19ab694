"""From the vector to a model of many like components, one field at a time.

A loss over such a model stacks each field across the components. XLA drops a stack of pieces that
were split from one array in that order. Any other stack of hundreds of pieces, and its transpose,
take it ten times as long to compile. So each field is transformed and split as its own array.
"""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from leafwise.params._reference import floating_dtype
from leafwise.params._selection import Selection

MIN_COMPONENTS = 16
"""A name that fewer leaves share is no field. So few pieces compile quickly in any order."""

_INDICES = re.compile(r"(\[\d+\])+$")
_LAST_STEP = re.compile(r"(\w+|\[[^\[]*\])?$")


class Field(NamedTuple):
    """Some free leaves, and where their coordinates are in the whole vector."""

    selection: Selection
    coordinates: NDArray[np.intp]


def fields_of(selection: Selection) -> list[Field]:
    """The free leaves by the last name in their paths. Empty if that would not divide them."""
    free, slots = selection.free_leaves, selection.reference.slots
    if len(free) <= MIN_COMPONENTS:
        return []
    names = [_last_name(slots[leaf].path) for leaf in free]
    counts = Counter(names)
    groups: dict[str | None, list[int]] = {}
    for leaf, name in zip(free, names, strict=True):
        groups.setdefault(name if counts[name] >= MIN_COMPONENTS else None, []).append(leaf)
    if len(groups) == 1:
        return []
    ends = itertools.accumulate((selection.rules[leaf].coordinates for leaf in free), initial=0)
    places = dict(zip(free, itertools.starmap(np.arange, itertools.pairwise(ends)), strict=True))
    return [
        Field(
            Selection(selection.reference, {leaf: selection.rules[leaf] for leaf in leaves}, ()),
            np.concatenate([places[leaf] for leaf in leaves]),
        )
        for leaves in groups.values()
    ]


def _last_name(path: str) -> str:
    """`width` for `lines[3].width`, and for `width[3]`."""
    found = _LAST_STEP.search(_INDICES.sub("", path))
    return found[0] if found else ""


def set_from_vector(
    selection: Selection, fields: Sequence[Field], vec: jax.Array, leaves: Sequence[Any]
) -> list[Any]:
    """The leaves with their free entries set from `vec`, and the ties applied."""
    if not fields:
        return selection.scatter(selection.chart.forward(vec), leaves)[0]
    leaves, slots = list(leaves), selection.reference.slots
    for part, coordinates in fields:
        entries = part.chart.forward(_strided_pick(vec, coordinates))
        dtypes = {floating_dtype(leaves[leaf]) for leaf in part.free_leaves}
        if len(dtypes) == 1 and not any(slots[leaf].shape for leaf in part.free_leaves):
            # Quicker to trace than a split and a reshape for each.
            values = jnp.unstack(entries.astype(dtypes.pop()))
            for leaf, value in zip(part.free_leaves, values, strict=True):
                leaves[leaf] = value
        else:
            leaves, _ = part.scatter(entries, leaves)
    return selection.with_ties(leaves)[0]


def _strided_pick(vec: jax.Array, at: NDArray[np.intp]) -> jax.Array:
    """`vec[at]` for increasing positions, as a slice where they are evenly spaced."""
    steps = np.unique(np.diff(at))
    if at.size and steps.size == 1:
        return jax.lax.slice_in_dim(vec, int(at[0]), int(at[-1]) + 1, int(steps[0]))
    return vec[at]
