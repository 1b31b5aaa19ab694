"""The three problems of a fit whose rows share some entries."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from leafwise.errors import LeafwiseValueError
from leafwise.fitting.tracing._problem import Problem, trace
from leafwise.fitting.tracing._screening import with_casts
from leafwise.params import divide
from leafwise.tree import plain_numpy


class SharedProblem(NamedTuple):
    """One function, traced with different entries free.

    Attributes:
        whole: One row, with all its entries free.
        own: One row, with the shared entries as data. None if every entry is shared.
        common: The shared entries and their ties. Its output means nothing.
        is_shared: Which of the free and then tied entries of `whole` are those of `common`.
    """

    whole: Problem
    own: Problem | None
    common: Problem
    is_shared: NDArray[np.bool_]

    def shared_data(self, entries: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """The leaves that have shared entries, by path, with these values in them."""
        slots, start, leaves = self.common.selection.reference.slots, 0, {}
        for leaf, positions in self.common.selection.free:
            value = np.array(plain_numpy(self.whole.leaves[leaf]), slots[leaf].dtype)
            value.flat[positions] = entries[start : start + positions.size]
            leaves[slots[leaf].path], start = value, start + positions.size
        return leaves


def with_shared(
    function: Callable[..., Any], whole: Problem, shared: str | Sequence[str]
) -> SharedProblem:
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
    slots, model = whole.selection.reference.slots, list(inputs.model)
    for leaf in division.common.free_leaves:  # a Python float would be weakly typed as data
        model[leaf] = model[leaf]._replace(
            value=np.asarray(plain_numpy(model[leaf].value), slots[leaf].dtype)
        )
    own = None
    if division.own.free_leaves:
        residuals = whole.outputs is not None
        own = with_casts(
            trace(function, inputs._replace(model=model), division.own, residuals=residuals)
        )
    single = [
        leaf._replace(value=value, axis=None)
        for leaf, value in zip(model, whole.leaves, strict=True)
    ]
    alone = inputs._replace(model=single, args=[], args_structure=_NO_ARGS, rows=None)
    common = trace(_nothing, alone, division.common, residuals=False)
    return SharedProblem(whole, own, common._replace(eps=whole.eps), division.is_shared)


_NO_ARGS = jax.tree.structure(())


def _nothing(model: Any) -> float:
    return 0.0
