"""The value and standard error of any function of a fitted model."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.errors import LeafwiseTypeError, LeafwiseValueError
from leafwise.fitting.drivers import Refitter
from leafwise.fitting.objectives import Spread
from leafwise.fitting.results._record import FitRecord
from leafwise.fitting.tracing import call_traced
from leafwise.params import float_info, follow, on_device, put
from leafwise.tree import flatten, is_array, is_numeric, is_quantity, kind_name, quoted

_ROWS_AT_ONCE = 4096
"""Bounds the memory that the Jacobians of a large batch take."""


def propagate(
    record: FitRecord, refitter: Refitter | None, function: Callable[[Any], Any]
) -> tuple[Any, Any]:
    """Both in the structure that `function` returns, as NumPy values or quantities."""
    if not callable(function):
        raise LeafwiseTypeError(
            f"propagate takes a function of the model, but got {function!r}.\n"
            "For example: result.propagate(lambda m: m.height * m.width)."
        )
    layout, found = record.layout, record.estimates
    slots, count = layout.reference.slots, len(layout.origins)
    mapped = {i: on_device(record.leaves[i], slots[i].path) for i in record.mapped}

    def filled(entries: jax.Array, own: dict[int, Any]) -> list[Any]:
        leaves = [
            own[i] if i in own else on_device(x, slots[i].path) if is_array(x) else x
            for i, x in enumerate(record.leaves)
        ]
        for (leaf, positions), places in layout.groups:
            leaves[leaf] = put(leaves[leaf], slots[leaf], positions, entries[places])
        return leaves

    def quantities(entries: jax.Array, own: dict[int, Any]) -> Any:
        model = layout.reference.structure.unflatten(filled(entries, own))
        returned, structure = flatten(call_traced(function, model, ()), "result")
        for leaf in returned:
            if not is_numeric(leaf.value) or jnp.iscomplexobj(leaf.value):
                raise LeafwiseTypeError(
                    f"The function returned a {kind_name(leaf.value)} as {quoted(leaf.path)}.\n"
                    "Return real numbers; for a complex one, its real and imaginary parts."
                )
        return structure.unflatten(jnp.asarray(leaf.value, entries.dtype) for leaf in returned)

    def one(row: Any) -> Any:
        entries, own, spread = row
        values = quantities(entries, own)
        try:
            jacobians = jax.jacfwd(quantities)(entries, own)
        except TypeError:  # a custom_vjp has no forward mode
            jacobians = jax.jacrev(quantities)(entries, own)
        errors = jax.tree.map(
            lambda j, v: spread.through(j.reshape(v.size, count)).errors().reshape(v.shape),
            jacobians,
            values,
        )
        links = refitter.problem.selection.links if refitter else ()
        tied = [
            follow(link, layout.reference, filled(entries, own)) if link.function else None
            for link in links
        ]
        return values, errors, tied

    rows = found.values, mapped, Spread(found.factor, found.kinds, found.at_bound)
    with jax.debug_nans(False), jax.debug_infs(False):
        if not record.shape:
            computed = jax.jit(one)(jax.tree.map(lambda x: x[0], rows))
        elif record.count <= _ROWS_AT_ONCE:
            computed = jax.jit(jax.vmap(one))(rows)
        else:
            computed = jax.lax.map(one, rows, batch_size=_ROWS_AT_ONCE)
    _check_ties(record, computed[2])
    computed = jax.tree.map(record.shaped, computed[:2]) if record.shape else computed[:2]
    value, error = jax.tree.map(
        lambda x: x if is_quantity(x) else np.asarray(x)[()], computed, is_leaf=is_quantity
    )
    return value, error


def _check_ties(record: FitRecord, tied: list[Any]) -> None:
    """Refuse if a function that sets a tie no longer gives what it gave in the fit."""
    layout, found = record.layout, record.estimates
    for ((leaf, _), places), now in zip(layout.groups[len(layout.free) :], tied, strict=False):
        if now is None:
            continue
        then, close = (
            found.values[:, places],
            float(float_info(layout.reference.slots[leaf].dtype).eps),
        )
        # A value near zero may be a difference of large ones, which its error shows.
        slack = np.nan_to_num(1e-3 * found.errors[:, places], nan=0)
        if np.any(np.abs(np.asarray(now) - then) > close**0.5 * np.abs(then) + slack):
            raise LeafwiseValueError(
                f"The function that sets {quoted(layout.name(places.start))} has changed since "
                "this fit.\nFit again, or restore the variables that it reads."
            )
