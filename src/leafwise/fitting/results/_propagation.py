"""The value and standard error of any function of a fitted model."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.errors import LeafwiseTypeError, LeafwiseValueError
from leafwise.fitting._outcome import Outcome
from leafwise.fitting._problem import call_traced
from leafwise.fitting._uncertainty import Spread
from leafwise.params import float_info, on_device
from leafwise.tree import flatten, is_array, is_numeric, is_quantity, kind_name, quoted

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

    def quantities(entries: jax.Array, own: dict[int, Any]) -> tuple[Any, Any]:
        leaves = [
            own[i] if i in own else on_device(x, slots[i].path) if is_array(x) else x
            for i, x in enumerate(outcome.leaves)
        ]
        leaves, tied = selection.scatter(entries, leaves)
        model = selection.reference.structure.unflatten(leaves)
        found, structure = flatten(call_traced(function, model, ()), "result")
        for leaf in found:
            if not is_numeric(leaf.value) or jnp.iscomplexobj(leaf.value):
                raise LeafwiseTypeError(
                    f"The function returned a {kind_name(leaf.value)} as {quoted(leaf.path)}.\n"
                    "Return real numbers; for a complex one, its real and imaginary parts."
                )
        return structure.unflatten(jnp.asarray(leaf.value, entries.dtype) for leaf in found), tied

    def one(row: Any) -> Any:
        entries, own, spread = row
        values, tied = quantities(entries, own)
        try:
            jacobians, _ = jax.jacfwd(quantities, has_aux=True)(entries, own)
        except TypeError:  # a custom_vjp has no forward mode
            jacobians, _ = jax.jacrev(quantities, has_aux=True)(entries, own)
        errors = jax.tree.map(
            lambda j: spread.through(j.reshape(-1, count)).errors().reshape(j.shape[:-1]), jacobians
        )
        return values, errors, tied

    spread = Spread(solution.factor, solution.kinds, solution.at_bound[..., :count])
    rows = solution.values[..., :count], mapped, spread
    with jax.debug_nans(False), jax.debug_infs(False):
        if not outcome.batch:
            found = jax.jit(one)(rows)
        elif outcome.batch[0] <= _ROWS_AT_ONCE:
            found = jax.jit(jax.vmap(one))(rows)
        else:
            found = jax.lax.map(one, rows, batch_size=_ROWS_AT_ONCE)
    _check_ties(outcome, found[2])
    value, error = jax.tree.map(
        lambda x: x if is_quantity(x) else np.asarray(x)[()], found[:2], is_leaf=is_quantity
    )
    return value, error


def _check_ties(outcome: Outcome, tied: list[Any]) -> None:
    """Refuse if a function that sets a tie no longer gives what it gave in the fit."""
    groups = outcome.groups[len(outcome.selection.free) :]
    for link, (_, places), now in zip(outcome.selection.links, groups, tied, strict=True):
        if link.function is None:
            continue
        then = outcome.solution.values[..., places]
        close = float(float_info(outcome.selection.reference.slots[link.target.leaf].dtype).eps)
        # A value near zero may be a difference of large ones, which its error shows.
        slack = np.nan_to_num(1e-3 * outcome.solution.errors[..., places], nan=0)
        if np.any(np.abs(np.asarray(now) - then) > close**0.5 * np.abs(then) + slack):
            raise LeafwiseValueError(
                f"The function that sets {quoted(outcome.name(places.start))} has changed since "
                "this fit.\nFit again, or restore the variables that it reads."
            )
