"""A jaxpr as a graph of arrays, with its calls, branches and short scans inlined."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from jax.extend import core

from leafwise.programs._jaxprs import CALLS, Atom, Jaxpr, interpret
from leafwise.programs._primitives import expanded_search, primitive_name
from leafwise.programs._roles import Role, Unsupported

Shape = tuple[int, ...]

MAX_UNROLLED = 64
"""The most terms written out one by one. More are points, rather than components."""

MAX_EQUATIONS = 50_000
"""More would not compile within a second, and nested calls can multiply without limit."""

TOO_LARGE = "the function is too large to compile quickly as native code"

_TRANSPARENT = frozenset({"copy", "name", "optimization_barrier", "stop_gradient"})
_DTYPES = frozenset(map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f4 f8".split()))  # noqa: SIM905


@dataclass(eq=False, slots=True, repr=False)
class Value:
    """An array: a primitive applied to others, an `input` or a `literal`.

    Attributes:
        output: Which of the primitive's results it is.
        tangent: Whether it is computed from an identity matrix.
    """

    primitive: str
    operands: Sequence["Value"]
    params: Mapping[str, Any]
    shape: Shape
    dtype: np.dtype[Any]
    output: int = 0
    tangent: bool = False


def check_dtype(value: Value) -> None:
    """Refuse an array whose numbers have no native form."""
    if value.dtype not in _DTYPES:
        raise Unsupported(f"the function uses values of type {value.dtype}")


class While(NamedTuple):
    """A loop, whose `going` and `following` are computed from the `carried` values."""

    carried: tuple[Value, ...]
    going: Value
    following: tuple[Value, ...]


def inline(
    closed: core.ClosedJaxpr, roles: Sequence[Role], *, with_loops: bool = False
) -> tuple[list[Value], list[Value]]:
    """The inputs and outputs of a trace. Only `with_loops` is a `while` looked into."""
    if closed.effects:
        raise Unsupported("the function has side effects, such as printing or a callback")
    inputs = [
        _like(var, "input", (), {"role": role, "number": number})
        for number, (var, role) in enumerate(zip(closed.jaxpr.invars, roles, strict=True))
    ]
    for value, role in zip(inputs, roles, strict=True):
        value.tangent = role is Role.IDENTITY
    return inputs, _Inliner(with_loops).call(closed, inputs)


def _like(var: Atom, primitive: str, operands: Sequence[Value], params: Mapping[str, Any]) -> Value:
    if not hasattr(var.aval, "dtype"):
        raise Unsupported(f"the function uses values of type {var.aval}")
    shape, dtype = var.aval.shape, var.aval.dtype
    tangent = any(operand.tangent for operand in operands) and _is_float(dtype)
    return Value(primitive, operands, params, shape, dtype, tangent=tangent)


def _literal(atom: Atom, array: Any) -> Value:
    return _like(atom, "literal", (), {"array": array})


def _is_float(dtype: object) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind == "f"


def _same_ranks(outer: Sequence[Atom], inner: Sequence[Any]) -> int:
    return sum(var.aval.ndim == aval.ndim for var, aval in zip(outer, inner, strict=True))


class _Inliner:
    def __init__(self, with_loops: bool) -> None:
        self.equations, self.with_loops = 0, with_loops

    def call(self, called: Jaxpr, operands: Sequence[Value]) -> list[Value]:
        return interpret(called, operands, self.equation, _literal, enter=CALLS)

    def equation(self, eqn: core.JaxprEqn, operands: list[Value]) -> list[Value]:
        self.equations += 1
        if self.equations > MAX_EQUATIONS:
            raise Unsupported(TOO_LARGE)
        name, params = primitive_name(eqn), eqn.params
        if name in _TRANSPARENT:
            return operands
        if (expanded := expanded_search(eqn)) is not None:
            return self.call(expanded, operands)
        if name == "cond":
            branches = [self.call(branch, operands[1:]) for branch in params["branches"]]
            return [
                _like(var, "select_n", (operands[0], *cases), {})
                for var, *cases in zip(eqn.outvars, *branches, strict=True)
            ]
        if name == "scan" and 0 < params["length"] <= MAX_UNROLLED:
            return self.scan(eqn, operands)
        if name == "while" and self.with_loops:
            name, (operands, params) = "repeated", self.loop(eqn, operands)
        results = [_like(var, name, operands, params) for var in eqn.outvars]
        for output, result in enumerate(results):
            result.output = output
        return results

    def loop(
        self, eqn: core.JaxprEqn, operands: list[Value]
    ) -> tuple[list[Value], dict[str, While]]:
        first = eqn.params["cond_nconsts"]
        last = first + eqn.params["body_nconsts"]
        carried = tuple(_like(var, "carried", (), {}) for var in eqn.outvars)
        (going,) = self.call(eqn.params["cond_jaxpr"], [*operands[:first], *carried])
        following = self.call(eqn.params["body_jaxpr"], [*operands[first:last], *carried])
        return operands[last:], {"loop": While(carried, going, tuple(following))}

    def scan(self, eqn: core.JaxprEqn, operands: list[Value]) -> list[Value]:
        body, length = eqn.params["jaxpr"], eqn.params["length"]
        # Versions of JAX count the operands differently, but in all the stacked ones gain an axis.
        carried = _same_ranks(eqn.outvars, body.out_avals)
        fixed = _same_ranks(eqn.invars, body.in_avals) - carried
        carry, stacked = operands[fixed : fixed + carried], {}
        for turn in range(length)[:: -1 if eqn.params["reverse"] else 1]:
            items = [
                Value("unstack", (xs,), {"axis": 0}, xs.shape[1:], xs.dtype, turn, xs.tangent)
                for xs in operands[fixed + carried :]
            ]
            results = self.call(body, [*operands[:fixed], *carry, *items])
            carry, stacked[turn] = results[:carried], results[carried:]
        return carry + [
            _like(var, "stack", [stacked[turn][k] for turn in range(length)], {"axis": 0})
            for k, var in enumerate(eqn.outvars[carried:])
        ]
