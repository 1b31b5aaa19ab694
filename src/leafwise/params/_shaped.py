"""Unconstrained values in the model's own structure, transformed leaf by leaf."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from leafwise.errors import LeafwiseTypeError, LeafwiseValueError
from leafwise.params._bijectors import Identity, innermost
from leafwise.params._bounds import float_info
from leafwise.params._compact import first_marked
from leafwise.params._leaves import on_device
from leafwise.params._reference import Slot, floating_dtype
from leafwise.params._rounding import warn_of_lost_digits
from leafwise.params._rules import Rules
from leafwise.params._selection import Selection
from leafwise.params._transforms import Transform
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
        values[leaf] = _unconstrained(
            selection.rules[leaf], on_device(leaves[leaf], slots[leaf].path)
        )
    warn_of_lost_digits(selection, leaves)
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
        if (inside := _contains(selection.rules[leaf], value)).all():
            return
    position, values = first_marked(~np.asarray(inside), slot.shape), np.asarray(value)
    raise selection.outside(leaf, position, values.flat[position], values)


def constrain(selection: Selection, model: Any, u: Any) -> Any:
    """The model at a tree of unconstrained values."""
    leaves, slots = selection.leaves(model), selection.reference.slots
    for leaf, given in zip(selection.free_leaves, _values(selection, u), strict=True):
        slot, rules = slots[leaf], selection.rules[leaf]
        value = _constrained(rules, _checked(given, slot, rules), floating_dtype(leaves[leaf]))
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


def _constrained(rules: Rules, u: jax.Array, dtype: DTypeLike) -> jax.Array:
    """The physical values at `u`. Those of entries that are not free mean nothing."""
    for transform in _transforms(rules, dtype):
        u = transform.forward(u.astype(_working(u.dtype, dtype)))
    return _strong(u, dtype)


def _unconstrained(rules: Rules, value: jax.Array) -> jax.Array:
    """A new array of unconstrained values, with zeros for the entries that are not free."""
    u = value
    for transform in _transforms(rules, value.dtype):
        u = transform.inverse(u.astype(_working(u.dtype)))
    u = _strong(u, value.dtype)
    # A copy, so that a training step may donate it and leave the model whole.
    return jnp.copy(u) if rules.mask.all() else jnp.where(rules.mask, u, 0)


def _contains(rules: Rules, value: jax.Array) -> jax.Array:
    """Which entries lie in their domains, or are not free."""
    inside = jnp.isfinite(value) | ~rules.mask
    for transform in _transforms(rules, value.dtype):
        rounded = [limit.astype(value.dtype) for limit in transform.limits]
        inside &= transform._replace(limits=rounded).contains(value.astype(_working(value.dtype)))
    return inside


def _transforms(rules: Rules, dtype: DTypeLike) -> Iterator[Transform]:
    """One for each constraint on free entries. No two share an entry, so they apply in turn."""
    eps = np.array(float(float_info(dtype).eps))
    for family, mask, lower, upper in rules.given:
        if (free := mask & rules.mask).any() and type(family.constraint) is not Identity:
            first, last = innermost(lower.astype(dtype), upper.astype(dtype))
            yield Transform(family, (lower, upper, first, last), eps, free)


def _strong(value: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Never weakly typed, or a step would compile again once an update made it strong."""
    return jax.lax.convert_element_type(value, dtype)


def _working(*dtypes: DTypeLike) -> DTypeLike:
    """At least single precision, which factorisations need."""
    return jnp.result_type(np.float32, *dtypes)
