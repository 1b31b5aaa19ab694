"""The value and standard error of any function of a fitted model."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.errors import LeafwiseTypeError, LeafwiseValueError
from leafwise.fitting.inference import CovarianceFactor, Refitter
from leafwise.fitting.results._record import FitRecord
from leafwise.fitting.tracing import call_traced
from leafwise.functions import calling, knowing, sampled, trusted_calls
from leafwise.params import float_info, follow, on_device, put
from leafwise.programs import jitted
from leafwise.tree import flatten, is_array, is_numeric, is_quantity, kind_name, plain_numpy, quoted

_ENTRIES_AT_ONCE = 2**20
"""Bounds the memory that the covariance factors of a large batch take."""


_SAME_TIE = 1e-3
"""A tied entry that is within this share of its error from where it was has not changed."""


class ModelFunction:
    """A user's function of the model, as one of a fit's free and tied entries.

    Each method takes those, and by number the leaves of which the fit has its `own`.

    Attributes:
        calls: Makes the fastest way to call it that gives what the function really does.
    """

    def __init__(self, record: FitRecord, function: Callable[[Any], Any]) -> None:
        self._record, self._function = record.whole, function
        self._samples = _samples(record)
        record = record.whole
        self.calls = trusted_calls(self._returned, self._samples, record.limits)

    def filled(self, entries: jax.Array, own: dict[int, Any]) -> list[Any]:
        """The leaves of the model."""
        layout = self._record.layout
        slots = layout.reference.slots
        leaves = [
            own[i] if i in own else on_device(x, slots[i].path) if is_array(x) else x
            for i, x in enumerate(self._record.leaves)
        ]
        for (leaf, positions), places in layout.groups:
            leaves[leaf] = put(leaves[leaf], slots[leaf], positions, entries[places])
        return leaves

    def __call__(self, entries: jax.Array, own: dict[int, Any]) -> Any:
        with calling(self.calls()):
            return self._returned(entries, own)

    def _returned(self, entries: jax.Array, own: dict[int, Any]) -> Any:
        record, leaves = self._record, self.filled(entries, own)
        changing, model_of = (
            {*own, *record.layout.varying},
            record.layout.reference.structure.unflatten,
        )
        knowing((leaves[i], x) for i, x in enumerate(record.leaves) if i not in changing)

        def example() -> list[Any]:
            return [model_of(self.filled(*self._samples[0]))]

        found = call_traced(self._function, model_of(leaves), (), example)
        returned, structure = flatten(found, "result")
        for leaf in returned:
            if not is_numeric(leaf.value) or jnp.iscomplexobj(leaf.value):
                raise LeafwiseTypeError(
                    f"The function returned a {kind_name(leaf.value)} as {quoted(leaf.path)}.\n"
                    "Return real numbers; for a complex one, its real and imaginary parts."
                )
        return structure.unflatten(jnp.asarray(leaf.value, entries.dtype) for leaf in returned)

    def jacobians(self, entries: jax.Array, own: dict[int, Any]) -> Any:
        """The derivatives of all that it returns."""
        try:
            return jax.jacfwd(self)(entries, own)
        except TypeError:  # a custom_vjp has no forward mode
            return jax.jacrev(self)(entries, own)


def _samples(record: FitRecord) -> list[tuple[Any, dict[int, Any]]]:
    """The entries and own leaves of a few fits, or ones if there are none."""
    whole = record.whole
    if not (rows := sampled(np.flatnonzero(record.batch.began))).size:
        entries = np.ones(len(whole.layout.origins), record.estimates.values.dtype)
        like = {i: plain_numpy(whole.leaves[i]) for i in whole.mapped}
        return [(entries, {i: np.ones(x.shape[1:], x.dtype) for i, x in like.items()})]
    part = record.rows(rows, with_factor=False)
    return [
        (entries, {i: plain_numpy(part.leaves[i][row]) for i in part.mapped})
        for row, entries in enumerate(part.estimates.values)
    ]


def propagate(
    record: FitRecord, refitter: Refitter | None, function: Callable[[Any], Any]
) -> tuple[Any, Any]:
    """The value and its error, each in the structure that `function` returns."""
    if not callable(function):
        raise LeafwiseTypeError(
            f"propagate takes a function of the model, but got {function!r}.\n"
            "For example: result.propagate(lambda m: m.height * m.width)."
        )
    whole, shape = record.whole, record.batch.shape
    layout, quantities = whole.layout, ModelFunction(record, function)
    slots, count = layout.reference.slots, len(layout.origins)
    links = record.selection.links if refitter and record.selection and whole is record else ()

    def one(row: Any) -> Any:
        entries, own, covariance = row
        values, jacobians = quantities(entries, own), quantities.jacobians(entries, own)
        errors = jax.tree.map(
            lambda j, v: covariance.through(j.reshape(v.size, count)).errors().reshape(v.shape),
            jacobians,
            values,
        )
        tied = [
            follow(link, layout.reference, quantities.filled(entries, own))
            if link.function
            else None
            for link in links
        ]
        return values, errors, tied

    def computed_for(positions: Any, compiled: Any) -> Any:
        part = record.rows(positions)
        found = part.estimates
        own = {i: on_device(part.leaves[i], slots[i].path) for i in part.mapped}
        with jax.debug_nans(False), jax.debug_infs(False):
            values, errors, tied = compiled(
                (found.values, own, CovarianceFactor(found.factor, found.kinds, found.at_bound))
            )
        _check_ties(part, tied)
        return values, errors

    total, compiled = record.batch.count, jitted(jax.vmap(one))
    size = max(1, min(total, _ENTRIES_AT_ONCE // max(count, 1) ** 2))
    # The last piece repeats a row, so that one program serves them all.
    positions = np.minimum(np.arange(-(-total // size) * size), total - 1)
    pieces = [
        computed_for(some, compiled) for some in np.split(positions, range(size, total, size))
    ]
    computed = jax.tree.map(
        lambda *x: np.concatenate(x)[:total].reshape(shape + x[0].shape[1:]), *pieces
    )
    value, error = as_returned(computed)
    return value, error


def as_returned(tree: Any) -> Any:
    """With NumPy's scalars in place of arrays that have no axes."""
    return jax.tree.map(
        lambda x: x if is_quantity(x) else np.asarray(x)[()], tree, is_leaf=is_quantity
    )


def _check_ties(record: FitRecord, tied: list[Any]) -> None:
    """Refuse if a function that sets a tie no longer gives what it gave in the fit."""
    layout, found = record.layout, record.estimates
    for ((leaf, _), places), now in zip(layout.groups[len(layout.free) :], tied, strict=False):
        if now is None:
            continue
        then = found.values[:, places]
        close = float(float_info(layout.reference.slots[leaf].dtype).eps)
        # A value near zero may be a difference of large ones, which its error shows.
        slack = np.nan_to_num(_SAME_TIE * found.errors[:, places], nan=0)
        if np.any(np.abs(np.asarray(now) - then) > close**0.5 * np.abs(then) + slack):
            raise LeafwiseValueError(
                f"The function that sets {quoted(layout.name(places.start))} has changed since "
                "this fit.\nFit again, or restore the variables that it reads."
            )
