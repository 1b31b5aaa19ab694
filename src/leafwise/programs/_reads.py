"""Which entries of its inputs a trace can read, whichever branches it takes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from leafwise.programs._jaxprs import CALLS, Atom, Equation, Jaxpr, interpret
from leafwise.programs._primitives import primitive_name

Mask = NDArray[np.bool_]

_CUMULATIVE = ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
_REDUCING = ("reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "reduce_and", "reduce_or")
_ENTRYWISE = frozenset(
    """abs acos acosh add and asin asinh atan atan2 atanh cbrt ceil clamp convert_element_type copy
    cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor ge gt integer_pow is_finite le
    lgamma log log1p logistic lt max min mul ne neg not or pow rem round rsqrt select_n sign sin
    sinh sqrt square stop_gradient sub tan tanh xor""".split()  # noqa: SIM905
)
_MOVING = {
    **dict.fromkeys(
        ("broadcast_in_dim", "concatenate", "pad", "reshape", "rev", "slice", "split", "squeeze"),
        slice(None),
    ),
    **dict.fromkeys(("stack", "tile", "transpose", "unstack"), slice(None)),
    **dict.fromkeys(("dynamic_slice", "gather"), slice(1)),
    "dynamic_update_slice": slice(2),
    "scatter": slice(0, None, 2),
    "select_n": slice(1, None),
}
"""Primitives that only move entries, with the operands that they move. The others say where."""


@dataclass(eq=False)
class _TrackedArray:
    """An array in a trace whose calls are laid out flat.

    Attributes:
        constant: Its value, if no input changes it and it has been worked out.
        made_by: The step that works it out, if no input changes it.
    """

    shape: tuple[int, ...]
    constant: Any = None
    made_by: "_Operation | None" = None
    read: Mask = field(init=False)

    def __post_init__(self) -> None:
        self.read = np.broadcast_to(False, self.shape)


@dataclass(eq=False)
class _Operation:
    equation: Equation
    inputs: list[_TrackedArray]
    outputs: list[_TrackedArray]


def entries_read(trace: Jaxpr) -> list[Mask]:
    """For each input of a closed jaxpr, the entries on which the outputs can depend.

    It errs one way: a primitive that is not known here reads all of its operands.
    """
    inputs = [_TrackedArray(_shape(var)) for var in trace.jaxpr.invars]
    steps: list[_Operation] = []

    def lay_out(equation: Equation, operands: list[_TrackedArray]) -> list[_TrackedArray]:
        steps.append(step := _Operation(equation, operands, []))
        made_by = None if equation.effects or not all(map(_is_fixed, operands)) else step
        step.outputs = [_TrackedArray(_shape(var), made_by=made_by) for var in equation.outvars]
        return step.outputs

    def constant(atom: Atom, value: Any) -> _TrackedArray:
        return _TrackedArray(_shape(atom), None if isinstance(value, jax.core.Tracer) else value)

    for output in interpret(trace, inputs, lay_out, constant, enter=CALLS):
        output.read = np.broadcast_to(True, output.shape)
    with jax.ensure_compile_time_eval():
        for step in reversed(steps):
            if any(output.read.any() for output in step.outputs):
                for value, mask in zip(step.inputs, _read_by(step), strict=True):
                    value.read = value.read | mask
    return [value.read for value in inputs]


def _shape(atom: Atom) -> tuple[int, ...]:
    return tuple(getattr(atom.aval, "shape", ()))


def _run(step: _Operation, operands: Sequence[Any], **changes: Any) -> list[Any]:
    primitive = step.equation.primitive
    results = primitive.bind(*operands, **step.equation.params | changes)
    return list(results) if primitive.multiple_results else [results]


def _is_fixed(value: _TrackedArray) -> bool:
    return value.constant is not None or value.made_by is not None


def _constant(value: _TrackedArray) -> Any:
    if value.constant is None and (step := value.made_by) is not None:
        results = _run(step, [_constant(operand) for operand in step.inputs])
        value.constant = results[step.outputs.index(value)]
    return value.constant


def _read_by(step: _Operation) -> list[Any]:
    """What a step reads of each operand to give the entries that are read of its results."""
    name, params = primitive_name(step.equation), step.equation.params
    read = step.outputs[0].read
    if name in _MOVING:
        moved = range(len(step.inputs))[_MOVING[name]]
        if all(i in moved or _is_fixed(value) for i, value in enumerate(step.inputs)):
            return _moved_from(step, moved)
    if name in _ENTRYWISE:
        return [_before_broadcast(read, value.shape) for value in step.inputs]
    if name in _REDUCING:
        return [np.expand_dims(read, tuple(params["axes"]))]
    if name in _CUMULATIVE:
        flipped = () if params["reverse"] else params["axis"]
        return [np.flip(np.logical_or.accumulate(np.flip(read, flipped), params["axis"]), flipped)]
    return [True] * len(step.inputs)


def _before_broadcast(read: Mask, shape: tuple[int, ...]) -> Any:
    stretched = tuple(axis for axis, length in enumerate(shape) if length == 1)
    return read.any(stretched, keepdims=True) if shape else read.any()


def _moved_from(step: _Operation, moved: range) -> list[Any]:
    """Number the entries of the operands, move the numbers, and see which arrive."""
    operands: list[Any] = [None if i in moved else _constant(v) for i, v in enumerate(step.inputs)]
    count = 0
    for i in moved:
        value = step.inputs[i]
        operands[i] = np.arange(count, count + value.read.size, dtype=np.int32).reshape(value.shape)
        count += value.read.size
    fill = {"fill_value": -1} if "fill_value" in step.equation.params else {}
    results = zip(_run(step, operands, **fill), step.outputs, strict=True)
    arrived = np.concatenate([np.asarray(result)[output.read] for result, output in results])
    return [i in moved and np.isin(operand, arrived) for i, operand in enumerate(operands)]
