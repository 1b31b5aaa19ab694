"""Notice an integer or complex leaf that was meant as a start, and that a fit can only hold."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from leafwise.fitting.tracing._inputs import Input
from leafwise.fitting.tracing._problem import Problem
from leafwise.fitting.tracing._row_values import row_value
from leafwise.fitting.tracing._user_function import call_traced
from leafwise.functions import Calls, calling
from leafwise.params import widened
from leafwise.programs import Cache, interpreted, reachable, varies_with, without_leaks
from leafwise.tree import kind_name, quoted

_MOST_TRIED = 16
"""Each leaf that is tried costs a trace. The smallest go first, being the likeliest starts."""

_LONGEST_START = 32
"""A likelihood does not say how many data there are, so a longer array is taken to be data."""

_FRACTION = 1e-3
"""Adding this to a count changes nothing, once it is made whole again."""

_MOST_KEPT = 256
"""More verdicts than there are compiled programs, so a warm fit traces only once."""

_verdicts = Cache[list[int]](_MOST_KEPT)


def held_starts(function: Callable[..., Any], problem: Problem) -> Iterator[str]:
    """A warning for the passed-over leaves that would work as floats, and affect the result.

    A count, an index or a switch fails one of those two tests.
    """
    inputs = problem.inputs
    longest = _LONGEST_START if problem.outputs is None else max(problem.size - 1, 1)
    leaves = [i for i in problem.selection.passed_over if inputs.model[i].row_size <= longest]
    if not leaves:
        return
    leaves = sorted(leaves, key=lambda i: inputs.model[i].row_size)[:_MOST_TRIED]
    code = getattr(function, "__code__", type(function))
    key = hash((problem.key, code, *((i, inputs.model[i].path) for i in leaves)))
    verdict = _verdicts.get(
        key, lambda: [i for i in sorted(leaves) if _could_vary(function, problem, i)]
    )
    for leaf in (inputs.model[i] for i in verdict):
        fix = "write it as a float: 3.0 rather than 3, or .astype(float)"
        if np.iscomplexobj(leaf.value):
            fix = "hold its real and imaginary parts as two leaves"
        yield (
            f"{quoted(leaf.path)} is of type {kind_name(leaf.value)}, so it was held at its start. "
            f"To fit it, {fix}. To hold it, give a Parameterization fixed={leaf.path!r}."
        )


def _could_vary(function: Callable[..., Any], problem: Problem, tried: int) -> bool:
    inputs, calls = problem.inputs, Calls()
    is_for_jax = problem.calls.is_all_jax and not problem.calls.is_claim
    every = [*inputs.model, *inputs.args]
    traced = [tried, *(i for i, leaf in enumerate(every) if leaf.is_traced and i != tried)]

    def arguments(*arrays: Any) -> tuple[Any, Any]:
        values = [leaf.value for leaf in every]
        for i, array in zip(traced, arrays, strict=True):
            values[i] = widened(array)
        own = len(inputs.model)
        model = inputs.model_structure.unflatten(values[:own])
        return model, inputs.args_structure.unflatten(values[own:])

    def numbers(added: float) -> list[Any]:
        first, *rest = (row_value(every[i], 0) for i in traced)
        return [first.astype(_as_inexact(every[tried]).dtype) + added, *rest]

    def example() -> Any:
        model, args = arguments(*numbers(0))
        return model, *args

    def call(*arrays: jax.Array) -> Any:
        return call_traced(function, *arguments(*arrays), None if is_for_jax else example)

    shapes = [jax.ShapeDtypeStruct(every[i].row_shape, every[i].dtype) for i in traced[1:]]
    static = [(leaf.path, leaf.value) for leaf in every if not leaf.is_traced]
    try:
        with without_leaks(reachable(function, static)), calling(calls):
            closed = jax.make_jaxpr(call)(_as_inexact(every[tried]), *shapes)
        if calls.differences:  # the trace does not show what Python does with it
            here, near = (interpreted(closed, numbers(added)) for added in (0, _FRACTION))
            return not all(np.array_equal(*x, equal_nan=True) for x in zip(here, near, strict=True))
    except Exception:  # it traced with the leaf as given, so any failure means it needs an integer
        return False
    return varies_with(closed.jaxpr, 0)


def _as_inexact(leaf: Input) -> jax.ShapeDtypeStruct:
    kind = complex if np.iscomplexobj(leaf.value) else float
    return jax.ShapeDtypeStruct(leaf.row_shape, jax.dtypes.canonicalize_dtype(kind))
