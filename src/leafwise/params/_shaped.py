"""Unconstrained values in the model's own structure, transformed leaf by leaf."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from leafwise.errors import LeafwiseTypeError, LeafwiseValueError
from leafwise.params._compact import first_marked
from leafwise.params._reference import Slot, floating_dtype
from leafwise.params._rules import Rules
from leafwise.params._selection import Selection
from leafwise.params._ties import on_device
from leafwise.params._transforms import constrained, contains, unconstrained
from leafwise.tree import (
    Difference,
    Node,
    check_not_released,
    compare,
    is_quantity,
    kind_name,
    quoted,
    walk,
)

_PASS_U = "Pass a tree like the one that this Parameterization's unconstrain returns."


def unconstrain(selection: Selection, model: Any) -> Any:
    """The tree of unconstrained values."""
    leaves, slots = selection.leaves(model), selection.reference.slots
    values: list[jax.Array | None] = [None] * len(leaves)
    for leaf in selection.free_leaves:
        check_not_released(leaves[leaf], slots[leaf].path)
        if not isinstance(leaves[leaf], jax.core.Tracer):
            _check_domain(selection, leaf, leaves[leaf])
        values[leaf] = unconstrained(
            selection.rules[leaf], on_device(leaves[leaf], slots[leaf].path)
        )
    return _tree_of(selection, values)


def _tree_of(selection: Selection, values: list[Any]) -> Any:
    """The model's structure around these values. A quantity with no value is None as a whole."""
    tree = selection.reference.structure.unflatten(values)
    if all(slot.unit is None for slot in selection.reference.slots):
        return tree
    return jax.tree.map(
        lambda x: None if is_quantity(x) and x.value is None else x, tree, is_leaf=is_quantity
    )


def _check_domain(selection: Selection, leaf: int, given: ArrayLike) -> None:
    slot = selection.reference.slots[leaf]
    with jax.ensure_compile_time_eval(), jax.debug_nans(False), jax.debug_infs(False):
        value = on_device(given, slot.path)
        if (inside := contains(selection.rules[leaf], value)).all():
            return
    position, values = first_marked(~np.asarray(inside), slot.shape), np.asarray(value)
    raise selection.outside(leaf, position, values.flat[position], values)


def constrain(selection: Selection, model: Any, u: Any) -> Any:
    """The model at a tree of unconstrained values."""
    leaves, slots = selection.leaves(model), selection.reference.slots
    for leaf, given in zip(selection.free_leaves, _values(selection, u), strict=True):
        slot, rules = slots[leaf], selection.rules[leaf]
        value = constrained(rules, _checked(given, slot, rules), floating_dtype(leaves[leaf]))
        if not rules.mask.all():
            check_not_released(leaves[leaf], slot.path)
            value = jnp.where(rules.mask, value, on_device(leaves[leaf], slot.path))
        leaves[leaf] = value
    return selection.reference.structure.unflatten(selection.with_ties(leaves)[0])


def _values(selection: Selection, u: Any) -> list[Any]:
    """The leaves of `u`, refused unless they are where the free leaves are."""
    free, leaves = set(selection.free_leaves), range(len(selection.reference.slots))
    like = _tree_of(selection, [np.empty(0) if leaf in free else None for leaf in leaves])
    values, found = jax.tree.flatten(u)
    expected: object = jax.tree.structure(like)
    if expected == found:
        return values
    faults = [str(fault) for fault in compare(walk(like), walk(u), _no_difference)]
    raise LeafwiseValueError(
        "u should hold an array at each free leaf and None elsewhere, but differs from that: "
        f"{'; '.join(faults[:10])}.\n{_PASS_U}"
    )


def _no_difference(*_: Node) -> Iterator[Difference]:
    return iter(())


def _checked(value: Any, slot: Slot, rules: Rules) -> jax.Array:
    if floating_dtype(value) is None:
        raise LeafwiseTypeError(
            f"In u, {quoted(slot.path)} is of type {kind_name(value)}.\nPass real floating values."
        )
    shape = rules.whole_leaf.coordinates if rules.whole_leaf else slot.shape
    if np.shape(value) != shape:
        raise LeafwiseValueError(
            f"In u, {quoted(slot.path)} has shape {np.shape(value)}, but its unconstrained values "
            f"have shape {shape}.\n{_PASS_U} For many at once, use jax.vmap."
        )
    check_not_released(value, slot.path)
    return on_device(value, slot.path)
