"""The value and standard error of any function of a fitted model."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.errors import LeafwiseTypeError
from leafwise.fitting._outcome import Outcome
from leafwise.fitting._uncertainty import Spread
from leafwise.params._ties import on_device
from leafwise.tree._arrays import is_array, is_numeric, kind_name
from leafwise.tree._walk import flatten, quoted
from leafwise.tree._wrappers import is_quantity

_ROWS_AT_ONCE = 4096


def propagate(outcome: Outcome, function: Callable[[Any], Any]) -> tuple[Any, Any]:
    """Both in the structure that `function` returns, as NumPy values or quantities."""
    if not callable(function):
        raise LeafwiseTypeError(
            f"propagate takes a function of the model, but got {function!r}.\n"
            "For example: result.propagate(lambda m: m.height * m.width)."
        )
    selection, solution, count = outcome.selection, outcome.solution, outcome.free_count
    slots = selection.reference.slots
    mapped = {i: on_device(outcome.leaves[i], slots[i].path) for i in outcome.mapped}

    def quantities(entries: jax.Array, own: dict[int, Any]) -> Any:
        leaves = [
            own[i] if i in own else on_device(x, slots[i].path) if is_array(x) else x
            for i, x in enumerate(outcome.leaves)
        ]
        model = selection.reference.structure.unflatten(selection.scatter(entries, leaves)[0])
        found, structure = flatten(function(model), "result")
        for leaf in found:
            if not is_numeric(leaf.value) or jnp.iscomplexobj(leaf.value):
                raise LeafwiseTypeError(
                    f"The function returned a {kind_name(leaf.value)} as {quoted(leaf.path)}.\n"
                    "Return real numbers; for a complex one, its real and imaginary parts."
                )
        return structure.unflatten(jnp.asarray(leaf.value, entries.dtype) for leaf in found)

    def one(row: Any) -> Any:
        entries, own, spread = row
        values = quantities(entries, own)
        try:
            jacobians = jax.jacfwd(quantities)(entries, own)
        except TypeError:  # a custom_vjp has no forward mode
            jacobians = jax.jacrev(quantities)(entries, own)
        return values, jax.tree.map(
            lambda j: spread.through(j.reshape(-1, count)).errors().reshape(j.shape[:-1]), jacobians
        )

    spread = Spread(solution.factor, solution.kinds, solution.at_bound[..., :count])
    rows = solution.values[..., :count], mapped, spread
    with jax.debug_nans(False), jax.debug_infs(False):
        if not outcome.batch:
            found = jax.jit(one)(rows)
        elif outcome.batch[0] <= _ROWS_AT_ONCE:
            found = jax.jit(jax.vmap(one))(rows)
        else:
            found = jax.lax.map(one, rows, batch_size=_ROWS_AT_ONCE)
    value, error = jax.tree.map(
        lambda x: x if is_quantity(x) else np.asarray(x)[()], found, is_leaf=is_quantity
    )
    return value, error
