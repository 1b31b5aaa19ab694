"""Trace a function, and check that its data still mean in the trace what they meant outside."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from leafwise.errors import LeafwiseTypeError
from leafwise.fitting.tracing._held_starts import held_starts
from leafwise.fitting.tracing._inputs import Input, Inputs, with_containers_read
from leafwise.fitting.tracing._problem import Problem, trace
from leafwise.fitting.tracing._units_and_masks import guarding_meaning, name_of
from leafwise.functions import Trust
from leafwise.params import IntegerData, Selection, needed_as_integers, safer_dtypes
from leafwise.programs import crosses_a_row, integers_to_cast
from leafwise.tree import quoted


def screened(
    function: Callable[..., Any],
    inputs: Inputs,
    selection: Selection,
    *,
    residuals: bool,
    trust: Trust = Trust.JAX_TRACERS,
) -> Problem:
    """As `trace`, with no unit dropped and no integer wrapped. `inputs.doubts` has the warnings."""
    try:
        with guarding_meaning(function, inputs):
            problem = trace(function, inputs, selection, residuals=residuals, trust=trust)
    except (TypeError, ValueError):
        # A function may pick an object apart itself. If it takes it for an array, it gets one.
        if (read := with_containers_read(inputs)) is None:
            raise
        return screened(function, read, selection, residuals=residuals, trust=trust)
    if not problem.calls.is_all_jax and (read := with_containers_read(inputs)):
        with contextlib.suppress(TypeError, ValueError, AttributeError):
            return screened(function, read, selection, residuals=residuals, trust=trust)
    problem = _differentiable(function, problem)
    while casts := safer_dtypes(problem.jaxpr, integers := _integers(function, problem)):
        try:
            problem = retraced(function, problem, _cast(problem, casts))
        except (TypeError, ValueError, IndexError) as error:
            raise needed_as_integers(integers[min(casts)]) from error
    doubts = (
        *inputs.doubts,
        *problem.cache_doubts,
        *_crossed(function, problem),
        *held_starts(function, problem),
    )
    return _with_casts(problem._replace(inputs=problem.inputs._replace(doubts=doubts)))


def retraced(
    function: Callable[..., Any], problem: Problem, inputs: Inputs, trust: Trust | None = None
) -> Problem:
    """The same problem with other inputs, or with less trust."""
    trust = problem.calls.trust if trust is None else trust
    return trace(
        function, inputs, problem.selection, residuals=problem.outputs is not None, trust=trust
    )


def _differentiable(function: Callable[..., Any], problem: Problem) -> Problem:
    """With floats for the integers that JAX's own derivative rules fail on."""
    tried: set[int] = set()
    while suspects := integers_to_cast(problem.jaxpr):
        given = {i for i in suspects if _is_given(problem.data[i - 1], problem.inputs)} - tried
        if not given:
            name = quoted(_named(function, problem.data[suspects[0] - 1], problem.inputs))
            raise LeafwiseTypeError(
                f"JAX cannot differentiate a step that gets the integers of {name}.\n"
                "Convert them with .astype(float) where the function uses them."
            )
        tried.add(min(given))
        inputs = _cast(problem, {min(given): np.dtype(jax.dtypes.canonicalize_dtype(float))})
        with contextlib.suppress(TypeError, ValueError, IndexError):  # an index must stay one
            problem = retraced(function, problem, inputs)
    return problem


def _with_casts(problem: Problem) -> Problem:
    """The problem, with its JAX arrays in the dtypes that its trace takes."""
    return problem._replace(data=[_on_device_cast(leaf) for leaf in problem.data])


def _is_given(leaf: Input, inputs: Inputs) -> bool:
    return any(leaf is given for given in (*inputs.model, *inputs.args))


def _named(function: Callable[..., Any], leaf: Input, inputs: Inputs) -> str:
    return leaf.path if _is_given(leaf, inputs) else name_of(function, inputs, leaf)


def _integers(function: Callable[..., Any], problem: Problem) -> dict[int, IntegerData]:
    """By position among the trace's inputs, of which the free entries are the first."""
    inputs = problem.inputs
    return {
        i: IntegerData(_named(function, x, inputs), x.value, x.dtype, _is_given(x, inputs))
        for i, x in enumerate(problem.data, 1)
        if getattr(x.dtype, "kind", None) in ("i", "u")
    }


def _cast(problem: Problem, casts: dict[int, np.dtype[Any]]) -> Inputs:
    dtypes = {id(problem.data[i - 1]): dtype for i, dtype in casts.items()}
    model, args = (
        [leaf._replace(cast=dtypes.get(id(leaf), leaf.cast)) for leaf in leaves]
        for leaves in (problem.inputs.model, problem.inputs.args)
    )
    return problem.inputs._replace(model=model, args=args)


def _on_device_cast(leaf: Input) -> Input:
    """NumPy data are cast a chunk at a time as they are sent, but a JAX array is not sent."""
    if leaf.cast is None or not isinstance(leaf.value, jax.Array):
        return leaf
    return leaf._replace(value=leaf.value.astype(leaf.cast))


def _crossed(function: Callable[..., Any], problem: Problem) -> Iterator[str]:
    """A warning for each column that broadcasts against a row."""
    shapes = [var.aval.shape for var in problem.jaxpr.invars[1:]]
    for i, (leaf, shape) in enumerate(zip(problem.data, shapes, strict=True), 1):
        if len(shape) != 2 or shape[1] != 1 or (n := shape[0]) < 2:
            continue
        # Someone who passes both (n, 1) and (1, n), as np.ogrid gives, wants the grid.
        if (1, n) not in shapes and crosses_a_row(problem.jaxpr, i):
            yield (
                f"{quoted(_named(function, leaf, problem.inputs))} is a column of shape {shape} "
                f"that broadcasts against a row, so each of its points is compared with all {n:,}. "
                "Drop its last axis with [..., 0]. If you do want every pair of points, drop the "
                "axis all the same, and add it back inside the function with [:, None]."
            )
