"""The problems of a fit whose rows share some entries, all made from one row's trace."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from leafwise.errors import LeafwiseValueError
from leafwise.fitting.tracing._inputs import Input, captured
from leafwise.fitting.tracing._problem import Problem
from leafwise.params import Selection, divide, with_extra_leaf
from leafwise.programs import Cache, Divided, HoistedTrace, divided, to_host, unchecked
from leafwise.tree import is_random_key, quoted

SHARED = "(shared entries)"
"""The path of the datum by which the problems of a row are given the shared entries."""

MAX_DIVISIONS = 64
"""A model needs one, so this is room for all that one process is likely to fit."""

LEAST_SAVING = 1e5
"""This many costly operations take about a millisecond. Fewer would not repay another program."""

_divisions = Cache[Divided](MAX_DIVISIONS)


def forget_divisions() -> None:
    """Drop the traces that have been kept, which may hold a user's derivative rules."""
    _divisions.clear()


class SharedProblem(NamedTuple):
    """The shared entries fill a table, and the places in it that a row reads are its slots.

    Attributes:
        whole: One row, with all its entries free. It is evaluated only to name a fault.
        common: From the shared entries to the table, and to their ties.
        own: One row, with the shared entries as data. It may have no coordinates.
        local: The same, with the row's slots as further coordinates.
        linearised: The same again, if that is quicker: what depends on shared entries alone is
            then differentiated once for all rows, with no rule for zero times infinity.
        places: Takes the same, and gives the place of each slot in the table.
        slots: How many each row has.
        is_shared: Which of the free and then tied entries of `whole` are those of `common`.
    """

    whole: Problem
    common: Problem
    own: Problem
    local: Problem
    linearised: Problem
    places: Problem
    slots: int
    is_shared: NDArray[np.bool_]

    @property
    def table_size(self) -> int:
        return int(self.common.jaxpr.outvars[0].aval.size)


def with_shared(whole: Problem, shared: str | Sequence[str]) -> SharedProblem:
    """Divide a batch's problem."""
    inputs = whole.inputs
    if not inputs.rows:
        raise LeafwiseValueError(
            "shared needs a batch with at least one row.\nGive in_axes, to say which arguments "
            "have a row for each data set."
        )
    mapped = [i for i, leaf in enumerate(inputs.model) if leaf.axis is not None]
    selectors: list[Any] = (
        list(shared) if isinstance(shared, list | tuple | set | frozenset) else [shared]
    )
    division = divide(whole.selection, selectors, whole.leaves, mapped)
    for leaf in inputs.limits.keys() & {*division.common.free_leaves} - {*division.own.free_leaves}:
        raise LeafwiseValueError(
            f"{quoted(inputs.model[leaf].path)} is shared, but its limits differ from row to row.\n"
            "Give it the same lower and upper limit for all rows."
        )
    key = whole.key, division.is_shared.tobytes(), tuple(x.axis is None for x in whole.data)
    with unchecked():
        traces = _divisions.get(key, lambda: _divided(whole, division.is_shared))

    def derived(name: str, trace: HoistedTrace, like: Problem, data: list[Input]) -> Problem:
        data = [*captured(trace.constants, False), *data]
        return like._replace(data=data, jaxpr=trace.jaxpr, key=(key, name))

    entries = division.common.gather(whole.leaves).astype(whole.dtype)
    data = [Input(SHARED, entries), *whole.data]
    unmapped = [_on_host(leaf) for leaf in whole.data if leaf.axis is None]
    local = _with_slots(whole, division.own, traces.slots)
    plain = linearised = derived("local", traces.local, local, data)
    if traces.saving * inputs.rows >= LEAST_SAVING:
        linearised = derived("linearised", traces.linearised, local, data)
    return SharedProblem(
        whole,
        derived("table", traces.table, _single(whole, division.common), unmapped),
        derived("own", traces.own, whole._replace(selection=division.own), data),
        plain,
        linearised,
        derived("places", traces.places, local, data),
        traces.slots,
        division.is_shared,
    )


def _single(whole: Problem, selection: Selection) -> Problem:
    """One fit of these entries, in place of the batch."""
    model = [
        leaf._replace(value=value, axis=None)
        for leaf, value in zip(whole.inputs.model, whole.leaves, strict=True)
    ]
    return whole._replace(selection=selection, inputs=whole.inputs._replace(model=model, rows=None))


def _with_slots(whole: Problem, selection: Selection, slots: int) -> Problem:
    """The batch over these entries, and then over a further leaf that holds the slots."""
    leaf = Input("(slots)", np.zeros(slots, whole.dtype))
    return whole._replace(
        selection=with_extra_leaf(selection, slots, whole.dtype),
        inputs=whole.inputs._replace(model=[*whole.inputs.model, leaf]),
        leaves=[*whole.leaves, leaf.value],
    )


def _on_host(leaf: Input) -> Input:
    """Every process computes the whole table, wherever its data are."""
    is_placed = isinstance(leaf.value, jax.Array) and not is_random_key(leaf.value)
    return leaf._replace(value=to_host(leaf.value)) if is_placed else leaf


def _divided(whole: Problem, is_shared: NDArray[np.bool_]) -> Divided:
    mapped = [leaf.axis is not None for leaf in whole.data]
    return divided(whole.jaxpr, is_shared, mapped, order=2 if whole.outputs is None else 1)
