"""Trace a user's function into a problem on vectors.

Every call traces afresh, because a function may close over data that has since been reassigned.
"""

import functools
import math
import re
import traceback
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.data import is_container
from leafwise.errors import LeafwiseError, LeafwiseTypeError, LeafwiseValueError
from leafwise.fitting.tracing._closures import captured
from leafwise.fitting.tracing._hidden import cache_doubts
from leafwise.fitting.tracing._inputs import Input, Inputs
from leafwise.fitting.tracing._samples import (
    check_start,
    first_valid_row,
    limits_by_path,
    row_value,
    start_of,
)
from leafwise.functions import Calls, Trust, call, calling, knowing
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
    is_numeric,
    is_quantity,
    kind_name,
    meaning_of,
    quoted,
    walk,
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
    of_priors = inputs.priors.data if inputs.priors else []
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
        row = first_valid_row(inputs, selection) or 0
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
        result = call_traced(function, model, args, None if inputs.allows_tracers else example)
        named = (
            _residual_arrays(result) if residuals else {"": real_scalar(result, "The objective")}
        )
        returned.update({path: jax.typeof(array) for path, array in named.items()})
        outputs = _joined(list(named.values()), dtype)
        if inputs.priors:
            outputs = [inputs.priors.appended(outputs[0], filled, data[len(traced) :], residuals)]
        return outputs + _joined(tied, dtype)

    shapes = [jax.ShapeDtypeStruct((sum(e.positions.size for e in selection.free),), dtype)]
    shapes += [_abstract(every[i]) for i in traced]
    reached = reachable(function, ((x.path, x.value) for x in every if not x.is_traced))
    refresh_narrowed_copies(reached)
    order = 1 if residuals else 2  # least squares needs a Jacobian, and a likelihood a Hessian
    calls = Calls(functools.partial(limits_by_path, selection), trust)
    with without_leaks(reached), calling(calls):
        closed = jax.make_jaxpr(flat)(*shapes, *map(_abstract, of_priors))
        data = captured(closed.consts, inputs.allows_tracers)
        jaxpr = hoist_constants(closed)
        program = program_key(jaxpr, order=order, varying=1)
    data += [every[i] for i in traced] + of_priors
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


def call_traced(
    function: Callable[..., Any],
    model: Any,
    args: Any,
    example: Callable[[], Sequence[Any]] | None,
) -> Any:
    """Call a user's function on tracers, and say what to change if it fails.

    `example` gives concrete arguments. Without any, the function must be written with JAX.
    """
    try:
        if example is None:
            return function(model, *args)
        named = {"": model} | {f"args[{i}]": arg for i, arg in enumerate(args)}
        return call(function, named, example=example)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        if (container := _container_at_fault(error)) is not None:
            raise _mixed_with_tracers(container) from error
        raise LeafwiseTypeError(
            f"The function cannot be traced: {str(error).splitlines()[0]}\n"
            "Use jax.numpy rather than numpy or math, and jnp.where rather than if. Floats and "
            "arrays in the model and in args are traced; ints, bools and strings are not."
        ) from error
    except (TypeError, ValueError, IndexError) as error:
        if "Tracer" in str(error) and (container := _container_at_fault(error)) is not None:
            raise _mixed_with_tracers(container) from error
        if found := re.search(
            r"(Series|DataFrame|DataArray)'> is not a valid JAX type", str(error)
        ):
            raise LeafwiseTypeError(
                f"The function hands a {found[1]} to jax.numpy, which takes only arrays.\nPass "
                "each column in args, where it becomes an array, or write the function with NumPy."
            ) from error
        if not isinstance(error, LeafwiseError) and re.search(
            "list|Series|pyarrow|JAX type|JAX value|masked array", str(error)
        ):
            error.add_note(
                "A rectangular list of numbers, a pandas Series, or a masked or big-endian array "
                "becomes a JAX array if it is passed in args. Use np.stack for a list of arrays, "
                "NaN rather than None, and .filled(np.nan) on a masked column of a table."
            )
        if re.search("Indexer must have integer|indices must be of integer", str(error)):
            error.add_note(
                "Masked or ragged integers reach the function as floats, with NaN for the gaps. "
                "For indices, pass array.filled(0) instead."
            )
        raise


def _mixed_with_tracers(container: Any) -> LeafwiseTypeError:
    kind = type(container)
    return LeafwiseTypeError(
        f"The function combines a {kind.__name__} of {kind.__module__.partition('.')[0]} with a "
        "traced value, which only arrays can do.\nPass each column in args, where it becomes an "
        "array, or use .to_numpy() on it in the function."
    )


def _container_at_fault(error: BaseException) -> Any:
    """The column or labelled array whose own method raised this, if one did."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    is_data = (owner for owner in owners if is_container(owner) and not is_quantity(owner))
    return next(is_data, None)


def _residual_arrays(result: Any) -> dict[str, jax.Array]:
    named: dict[str, jax.Array] = {}
    for leaf in walk(result, path="residuals").leaves():
        if is_container(leaf.value) and not meaning_of(leaf.value):
            raise _mixed_with_tracers(leaf.value)
        if not is_numeric(leaf.value) or jnp.result_type(leaf.value) == np.bool_:
            raise LeafwiseTypeError(
                f"The function returned a {kind_name(leaf.value)} as {quoted(leaf.path)}.\n"
                "Return only residuals: real or complex arrays, alone or in any container."
            )
        array = jnp.asarray(leaf.value)
        if jnp.iscomplexobj(array):
            named |= {f"{leaf.path}.real": array.real, f"{leaf.path}.imag": array.imag}
        else:
            named[leaf.path] = array
    if not any(array.size for array in named.values()):
        raise LeafwiseValueError(
            "The function returned no residuals.\n"
            "Check that the data are not empty, and that it ends with a return."
        )
    return named
