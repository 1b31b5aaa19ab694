"""A step of a trace that only Python can take, and traces that have one.

Such a trace is interpreted, not compiled. So the Python code runs in the caller's thread, its
exceptions arrive as they are, and nothing waits for a compiler that could not speed it up.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from numpy.typing import NDArray

from leafwise.programs._cache import Cache
from leafwise.programs._convolutions import with_fast_convolutions
from leafwise.programs._identity import program_key
from leafwise.programs._jaxprs import Jaxpr, all_equations
from leafwise.programs._xla import XlaProgram
from leafwise.programs.reference import Interpreter

Vector = NDArray[Any]

MAX_JITTED = 16
"""A result evaluates a handful of functions, so this serves a few models that take turns."""

_jitted = Cache[Callable[..., list[jax.Array]]](MAX_JITTED)


class HostFunction(Protocol):
    """A function from one vector to another, of `size` entries.

    Attributes:
        gaps: How many NaNs there are in the data that it holds.
        parameters: Which entries of its argument are not data. A NaN there makes it all NaN.
    """

    size: int
    gaps: int
    parameters: NDArray[np.intp]

    def __call__(self, point: Vector, directions: Vector) -> Vector:
        """A derivative for each row of `directions`, which is `(count, order, len(point))`.

        It is taken once along each vector in that row, so with `order` 0 it is the value.
        """


_host_call = core.Primitive("host_call")
"""Takes the point and then the directions. Their leading axes broadcast against each other."""


def host_call(function: HostFunction, point: jax.Array) -> jax.Array:
    """The function's value. It can be mapped, and differentiated forwards any number of times."""
    value: jax.Array = _host_call.bind(point, function=function)
    return value


def _leading_shape(operands: Sequence[Any]) -> tuple[int, ...]:
    return np.broadcast_shapes(*(x.shape[:-1] for x in operands))


def _on_host(*operands: Any, function: HostFunction) -> Any:
    """Hand over together all the derivatives that are wanted at one point."""
    point, *directions = map(np.asarray, operands)
    shape, length = _leading_shape(operands), point.shape[-1]
    stacked = np.empty((*shape, len(directions), length), point.dtype)
    for order, direction in enumerate(directions):
        stacked[..., order, :] = direction
    found = np.empty((*shape, function.size), point.dtype)
    for index in np.ndindex(point.shape[:-1]):
        at = tuple(i if n > 1 else slice(None) for i, n in zip(index, point.shape, strict=False))
        count = found[at].size // function.size
        along = stacked[at].reshape(count, len(directions), length)
        found[at] = function(point[index], along).reshape(found[at].shape)
    return found


def _abstract(*operands: Any, function: HostFunction) -> Any:
    return jax.core.ShapedArray((*_leading_shape(operands), function.size), operands[0].dtype)


def _derivative(primals: Any, tangents: Any, *, function: HostFunction) -> tuple[Any, Any]:
    """The point's motion adds a direction. The result is linear in each of the others."""
    call = functools.partial(_host_call.bind, function=function)
    terms = [
        call(*primals[:i], tangent, *primals[i + 1 :]) if i else call(*primals, tangent)
        for i, tangent in enumerate(tangents)
        if not isinstance(tangent, ad.Zero)
    ]
    return call(*primals), functools.reduce(jnp.add, terms)


def _mapped(operands: Any, axes: Any, *, function: HostFunction) -> tuple[Any, int]:
    leading = (
        x[None] if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in zip(operands, axes, strict=True)
    )
    return _host_call.bind(*leading, function=function), 0


def _as_callback(*operands: Any, function: HostFunction) -> Any:
    """For a loop that JAX compiles by itself, such as `lax.while_loop` outside any trace."""
    on_host = functools.partial(_on_host, function=function)
    return jax.pure_callback(on_host, _abstract(*operands, function=function), *operands)


_host_call.def_impl(_on_host)
_host_call.def_abstract_eval(_abstract)
ad.primitive_jvps[_host_call] = _derivative
batching.primitive_batchers[_host_call] = _mapped
mlir.register_lowering(_host_call, mlir.lower_fun(_as_callback, multiple_results=False))


def interpreted(closed: Jaxpr, inputs: Sequence[Any]) -> list[Any]:
    """The outputs of a trace, with nothing compiled."""
    with np.errstate(all="ignore"):
        return Interpreter().run(closed, inputs)


def _interpreting(traced: jax.stages.Traced) -> Callable[..., Any]:
    structure: Any = jax.tree.structure(traced.out_info)
    return lambda *args: structure.unflatten(interpreted(traced.jaxpr, jax.tree.leaves(args)))


def jitted(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `jax.jit`, but equal traces compile once, and one that has a host call is interpreted."""
    tracer = jax.jit(function)

    def call(*args: Any) -> Any:
        traced = tracer.trace(*args)
        jaxpr, consts = traced.jaxpr.jaxpr, traced.jaxpr.consts
        if any(eqn.primitive is _host_call for eqn in all_equations(jaxpr)):
            return _interpreting(traced)(*args)
        compiled = _jitted.get(
            program_key(jaxpr, order=0),
            lambda: jax.jit(functools.partial(jax.core.eval_jaxpr, with_fast_convolutions(jaxpr))),
        )
        outputs = compiled(consts, *jax.tree.leaves(args))
        return jax.tree.unflatten(jax.tree.structure(traced.out_info), outputs)

    return call


class InterpretedProgram(XlaProgram):
    """The same blocks of lanes, for a trace that has a host call."""

    loops_over_blocks = False

    def _prepared(self, jaxpr: core.Jaxpr, is_cpu: bool) -> Any:
        return jaxpr

    def _runnable(self, traced: jax.stages.Traced, options: dict[str, Any]) -> Callable[..., Any]:
        return _interpreting(traced)
