"""Which entries of a curve are free, and within what limits."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from leafwise.errors import LeafwiseTypeError
from leafwise.fitting.tracing import RowBounds, by_leaf
from leafwise.params import Bounds, Exp, Reference, Sigmoid, Softplus
from leafwise.tree import Node, entry_name, join, walk

_INSIDE = 1e-3
"""A guess keeps this share of its own size, or of the room there is, away from a limit."""


def selected_entries(root: Node, selectors: Any, use: str) -> dict[int, Any]:
    """Which entries of each leaf the selectors name."""
    reference = Reference.of(root)
    flags: dict[int, Any] = {}
    for selector in [selectors] if isinstance(selectors, str) else selectors:
        for leaf, positions in reference.floating(root, selector, use):
            flags.setdefault(leaf, np.zeros(reference.slots[leaf].size, bool))[positions] = True
    return flags


def touched_leaves(model: Any, selectors: Any, use: str) -> set[str]:
    """The paths of the leaves any of whose entries the selectors name."""
    root = walk(model)
    leaves = root.leaves()
    return {
        leaves[i].path for i, flags in selected_entries(root, selectors, use).items() if flags.any()
    }


def named_leaves(model: Any, selectors: Any, use: Literal["fixed", "shared"]) -> set[str]:
    """The paths of the leaves that are wholly fixed, or that have any shared entry."""
    root, counts = walk(model), np.all if use == "fixed" else np.any
    leaves, named = root.leaves(), selected_entries(root, selectors, use)
    return {leaves[i].path for i, flags in named.items() if counts(flags)}


def free_entries(model: Any, constraints: Any, natural: Mapping[str, Any]) -> dict[str, Any]:
    """Everything, under the user's constraints and elsewhere under the natural ones."""
    if not isinstance(constraints, Mapping):
        raise LeafwiseTypeError(
            f"constraints is {constraints!r}.\n"
            f"Pass a dict such as {{'line.area': leafwise.Bounds(0)}}."
        )
    root, natural = walk(model), dict(natural)
    for node in root.nodes():
        if isinstance(domain := getattr(type(node.value), "domain", None), Mapping):
            natural |= {join(node.path, f".{name}"): rule for name, rule in domain.items()}
    leaves, taken, free = root.leaves(), selected_entries(root, constraints, "free"), {"**": None}
    for selector, rule in natural.items():
        for i, flags in selected_entries(root, selector, "free").items():
            path, shape = leaves[i].path, np.shape(leaves[i].value)
            left = flags & ~taken.get(i, np.False_)
            names = (
                [path]
                if left.all()
                else [entry_name(path, shape, int(k)) for k in np.flatnonzero(left)]
            )
            free |= dict.fromkeys(names, rule)
    return free | dict(constraints)


def ends_of(rule: Bounds | Sigmoid) -> tuple[Any, Any]:
    """The lower and upper limit of a constraint."""
    return (rule.lower, rule.upper) if isinstance(rule, Bounds) else (rule.lo, rule.hi)


def limits_of(root: Node, free: Mapping[str, Any]) -> dict[str, Any]:
    """The lower and upper limits of the constrained leaves, over their flat entries."""
    reference = Reference.of(root)
    found: dict[str, Any] = {}
    for selector, rule in free.items():
        if isinstance(rule, Bounds | Sigmoid):
            ends = ends_of(rule)
        elif isinstance(rule, Exp | Softplus):
            ends = 0.0, np.inf
        else:
            continue
        for leaf, positions in reference.floating(root, selector, "free"):
            slot = reference.slots[leaf]
            limits = found.setdefault(
                slot.path, np.repeat([[-np.inf], [np.inf]], slot.size, axis=1)
            )
            for row, end in zip(limits, ends, strict=True):
                row[positions] = np.ravel(end)[positions] if np.size(end) == slot.size else end
    return found


def row_limits_of(root: Node, by_row: RowBounds) -> dict[str, Any]:
    """The limits that differ by row: by path, with the shape (rows, 2, entries)."""
    reference = Reference.of(root)
    return {reference.slots[leaf].path: x for leaf, x in by_leaf(reference, by_row).items()}


def inside(values: Any, limits: Any) -> Any:
    """The guesses, moved just inside their limits. On one, a bijector cannot start."""
    if limits is None:
        return values
    lower, upper = limits.reshape(2, *values.shape[1:])
    margin = _INSIDE * np.minimum(np.where(values, abs(values), 1), upper - lower)
    return np.where(
        values <= lower, lower + margin, np.where(values >= upper, upper - margin, values)
    )
