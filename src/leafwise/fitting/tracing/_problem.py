"""Trace a user's function into a problem on vectors.

Every call traces afresh, because a function may close over data that has since been reassigned.
"""

import functools
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.errors import LeafwiseTypeError, LeafwiseValueError
from leafwise.fitting.tracing._hidden import cache_doubts
from leafwise.fitting.tracing._inputs import Input, Inputs, captured
from leafwise.fitting.tracing._row_values import (
    check_start,
    limits_by_path,
    row_value,
    start_of,
    starting_rows,
)
from leafwise.fitting.tracing._user_function import call_traced, residual_arrays
from leafwise.functions import Calls, Trust, calling, knowing
from leafwise.params import (
    Parameterization,
    Selection,
    float_info,
    is_users,
    real_scalar,
    selection_for,
    widened,
)
from leafwise.programs import (
    hoist_constants,
    program_key,
    reachable,
    refresh_narrowed_copies,
    used_pieces,
    without_leaks,
)
from leafwise.tree import (
    entry_name,
    kind_name,
    quoted,
    why_a_leaf,
)


class Problem(NamedTuple):
    """A traced function from the free entries and `data` to the outputs and the tied entries.

    Attributes:
        leaves: The leaves of one model.
        data: The captured arrays, then the traced leaves of the model and the arguments.
        key: Equal for problems that one compiled program can solve, under the settings in force
            when they were traced.
        outputs: The path and shape of each array of residuals; None for a likelihood.
        eps: The precision of the outputs.
        cache_doubts: Warnings of values that the model computes once, from entries that are free.
        calls: How the user's functions took part in the trace.
        slope_eps: The precision of the derivatives, if they are differences.
    """

    selection: Selection
    inputs: Inputs
    leaves: list[Any]
    data: list[Input]
    jaxpr: Any
    key: Hashable
    dtype: Any
    outputs: list[tuple[str, tuple[int, ...]]] | None
    eps: float
    calls: Calls
    cache_doubts: tuple[str, ...] = ()
    slope_eps: float = 0.0

    @property
    def is_opaque(self) -> bool:
        """Whether each evaluation calls Python, which is slow and may have state."""
        return bool(self.calls.differences)

    @property
    def size(self) -> int:
        """How many residuals there are."""
        return sum(math.prod(shape) for _, shape in self.outputs or ())

    @property
    def unread(self) -> tuple[str, ...]:
        """The paths of the free leaves that the function never reads, not even through a tie."""
        free, slots = self.selection.free, self.selection.reference.slots
        used = used_pieces(self.jaxpr, len(free))
        return tuple(slots[e.leaf].path for e, read in zip(free, used, strict=True) if not read)

    def residual_name(self, position: int) -> str:
        """Where a residual sits in what the function returns."""
        for path, shape in self.outputs or ():
            if position < math.prod(shape):
                return entry_name(path, shape, position)
            position -= math.prod(shape)
        return "the objective"


def selection_of(function: Any, inputs: Inputs, params: Any) -> Selection:
    """What a call frees. This costs little, so a limit on it can be checked before any tracing."""
    if not callable(function):
        raise LeafwiseTypeError(
            f"The first argument must be a function of (model, *args), but is a "
            f"{kind_name(function)}.\nPass the function first, then the model."
        )
    if isinstance(params, Parameterization):
        return params._selection.widened_for([x.value for x in inputs.model])
    return selection_for(inputs.one_model(), "**" if params is None else params)


def trace(
    function: Any,
    inputs: Inputs,
    selection: Selection,
    *,
    residuals: bool,
    trust: Trust = Trust.JAX_TRACERS,
) -> Problem:
    """The problem of minimising `function`: its sum of squares, or its value."""
    leaves = selection.leaves(inputs.one_model())
    if not selection.solver_chart.size:
        raise _nothing_free(selection, leaves)
    with jax.numpy_dtype_promotion("standard"):
        dtype = jnp.promote_types(selection.dtype(leaves), np.float32)
    slots = selection.reference.slots
    replaced = {e.leaf for e in selection.free if e.positions.size == slots[e.leaf].size}
    every = [*inputs.model, *inputs.args]
    traced = [i for i, leaf in enumerate(every) if leaf.is_traced and i not in replaced]
    more = [*inputs.limits.values(), *(inputs.priors.data if inputs.priors else [])]
    returned: dict[str, Any] = {}

    def build(entries: jax.Array, *data: jax.Array) -> tuple[Any, Any, list[jax.Array]]:
        values = [*leaves, *(leaf.value for leaf in inputs.args)]
        for i, value in zip(traced, data, strict=True):
            values[i] = value if i < len(leaves) else widened(value)
        filled, tied = selection.scatter(entries, values[: len(leaves)])
        args = inputs.args_structure.unflatten(values[len(leaves) :])
        return inputs.model_structure.unflatten(filled), args, tied

    def example() -> Any:
        check_start(inputs, selection, leaves, dtype)
        row = next(starting_rows(inputs, selection, range(inputs.rows or 0)), 0)
        start = np.nan_to_num(start_of(inputs, selection, row), nan=1)
        start = start.clip(*selection.solver_chart.domain).astype(dtype)
        model, args, _ = build(start, *(row_value(every[i], row) for i in traced))
        return model, *args

    def flat(entries: jax.Array, *data: jax.Array) -> list[jax.Array]:
        model, args, tied = build(entries, *data[: len(traced)])
        filled = jax.tree.leaves(model) if inputs.priors else []
        given = jax.tree.leaves((model, args))
        knowing(
            (given[i], every[i].value)
            for i in traced
            if every[i].axis is None and i not in selection.varying
        )
        own = {slots[i].path: x for i, x in zip(inputs.limits, data[len(traced) :], strict=False)}
        calls.row_limits.update(own)
        result = call_traced(function, model, args, None if inputs.allows_tracers else example)
        named = residual_arrays(result) if residuals else {"": real_scalar(result, "The objective")}
        returned.update({path: jax.typeof(array) for path, array in named.items()})
        outputs = _joined(list(named.values()), dtype)
        if inputs.priors:
            of_priors = data[len(traced) + len(own) :]
            outputs = [inputs.priors.appended(outputs[0], filled, of_priors, residuals)]
        return outputs + _joined(tied, dtype)

    shapes = [jax.ShapeDtypeStruct((sum(e.positions.size for e in selection.free),), dtype)]
    shapes += [_abstract(every[i]) for i in traced]
    reached = reachable(function, ((x.path, x.value) for x in every if not x.is_traced))
    refresh_narrowed_copies(reached)
    order = 1 if residuals else 2  # least squares needs a Jacobian, and a likelihood a Hessian
    calls = Calls(functools.partial(limits_by_path, selection), trust)
    with without_leaks(reached), calling(calls):
        closed = jax.make_jaxpr(flat)(*shapes, *map(_abstract, more))
        data = captured(closed.consts, inputs.allows_tracers)
        jaxpr = hoist_constants(closed)
        program = program_key(jaxpr, order=order, varying=1)
    data += [every[i] for i in traced] + more
    eps = max(map(_precision, [dtype, *(array.dtype for array in returned.values())]))
    key = program, _chart_key(selection, dtype, order), residuals, eps
    caches: tuple[str, ...] = ()
    if calls.is_all_jax:
        caches = cache_doubts(function, reached, build, shapes, inputs, selection, key)
    outputs = [(path, array.shape) for path, array in returned.items()] if residuals else None
    return Problem(selection, inputs, leaves, data, jaxpr, key, dtype, outputs, eps, calls, caches)


def _chart_key(selection: Selection, dtype: Any, order: int) -> Hashable:
    """A user's bijector may read more than its attributes, so it is known by its trace too."""
    chart = selection.solver_chart
    constraints: list[Any] = [block.family.constraint for block in chart.blocks]
    written = [c for c in constraints if is_users(c)]
    if not written:
        return chart.key
    reached = reachable(None, (("", method) for c in written for method in (c.forward, c.inverse)))
    refresh_narrowed_copies(reached)

    def both_ways(coordinates: jax.Array, entries: jax.Array) -> tuple[jax.Array, jax.Array]:
        return chart.forward(coordinates), chart.inverse(entries)

    sizes = chart.size, sum(block.entries.size for block in chart.blocks)
    with without_leaks(reached):
        try:
            closed = jax.make_jaxpr(both_ways)(*(jax.ShapeDtypeStruct((n,), dtype) for n in sizes))
        except (TypeError, ValueError):  # no program is reused, and compiling says what is wrong
            return object()
        return chart.key, program_key(closed, order=order, varying=1)


def _nothing_free(selection: Selection, leaves: list[Any]) -> LeafwiseValueError:
    slots = selection.reference.slots
    for slot, leaf in zip(slots, leaves, strict=True):
        if why := why_a_leaf(leaf):
            name = quoted(slot.path) if slot.path else "the model"
            return LeafwiseValueError(f"There is no free parameter: {name} is {why[0]}.\n{why[1]}")
    others = [f"{quoted(slot.path)} is {slot.kind}" for slot in slots if slot.kind]
    hint = f" ({', '.join(others[:3])})" if others else ""
    return LeafwiseValueError(
        f"There is no free parameter{hint}.\n"
        "Free at least one floating value, and write 1.0 rather than 1."
    )


def _abstract(leaf: Input) -> jax.ShapeDtypeStruct:
    weak = type(leaf.value) in (float, complex) or getattr(leaf.value, "weak_type", False)
    return jax.ShapeDtypeStruct(leaf.row_shape, leaf.dtype, weak_type=weak)


def _precision(dtype: Any) -> float:
    return float(float_info(dtype).eps) if jnp.issubdtype(dtype, jnp.floating) else 0.0


def _joined(arrays: list[jax.Array], dtype: Any) -> list[jax.Array]:
    """One vector, or none. Each operation that is skipped shortens every call's trace."""
    flat = [a if a.ndim == 1 else a.ravel() for a in arrays]
    flat = [a if a.dtype == dtype and not a.weak_type else a.astype(dtype) for a in flat]
    return flat if len(flat) < 2 else [jnp.concatenate(flat)]
