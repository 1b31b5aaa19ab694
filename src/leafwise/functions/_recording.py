"""The operations that a NumPy function performs, along every branch that it can take.

A function that asks `if width > 0` is run once for each answer, and the results are joined by
`where`. So the trace is right on both sides, and nothing need be checked while it runs. The runs
share what they have in common, so `max(tiny, width)` costs one selection and no second curve.
"""

import dataclasses
import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

MAX_RUNS = 256
"""Enough for eight independent conditions, as in a sum of four of lmfit's Gaussians."""

MAX_CONDITIONS = 16
"""A run that asks more is in a loop that ends by its values, and may never end without them."""

MAX_SCALAR_STEPS = 500
"""More operations on single numbers are a loop over the points, which takes seconds to record."""


class Untraceable(Exception):
    """The function needs the value of something that depends on a parameter."""


@dataclasses.dataclass(frozen=True, eq=False)
class RecordedNode:
    """An array that never changes: a tracer, or a number or NumPy array that is known already.

    Attributes:
        recipe: The function that made a tracer, and the structure of its arguments.
        operands: The leaves of those: nodes, and settings such as an axis.
    """

    array: Any
    recipe: tuple[Callable[..., Any], Any] | None = None
    operands: tuple[Any, ...] = ()

    @property
    def is_known(self) -> bool:
        return not isinstance(self.array, jax.core.Tracer)

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(getattr(self.array, "dtype", type(self.array)))


class Recording:
    """Makes each distinct node once, and answers a function's conditions."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Any] = {}
        self._script: Sequence[bool] = ()
        self._answers: dict[RecordedNode, bool] = {}
        self._runs = self._scalar_steps = 0
        self._refusal: Untraceable | None = None

    def refuse(self, reason: str) -> NoReturn:
        """Give up, even if the function catches the exception."""
        self._refusal = Untraceable(reason)
        raise self._refusal

    def node(self, value: Any) -> RecordedNode:
        """That of a tracer or a constant. An array is copied, since its owner may write to it."""
        if isinstance(value, jax.core.Tracer):
            key: Hashable = id(value)
        elif isinstance(value, np.ndarray | np.generic | jax.Array):
            value = np.array(value, order="C")
            value.setflags(write=False)
            key = value.dtype, value.shape, hashlib.blake2b(value.tobytes()).digest()
        else:
            key = _key(value)
        found: RecordedNode = self._made.setdefault(key, RecordedNode(value))
        return found

    def apply(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """A function of JAX's on nodes, with a node for each array that it returns."""
        operands, structure = jax.tree.flatten((args, kwargs))
        return self._applied((function, structure), operands)

    def _applied(self, recipe: tuple[Callable[..., Any], Any], operands: Sequence[Any]) -> Any:
        key = recipe, *map(_key, operands)
        if key not in self._made:
            args, kwargs = recipe[1].unflatten(map(as_operand, operands))
            found = recipe[0](*args, **kwargs)
            self._scalar_steps += getattr(found, "shape", None) == ()
            if self._scalar_steps > MAX_SCALAR_STEPS:
                self.refuse("it works through the points one at a time")
            self._made[key] = (
                RecordedNode(found, recipe, tuple(operands))
                if isinstance(found, jax.core.Tracer)
                else jax.tree.map(self.node, found)
            )
        return self._made[key]

    def answer(self, condition: RecordedNode) -> bool:
        """The truth of a traced condition, in this run."""
        if condition not in self._answers:
            if (asked := len(self._answers)) == MAX_CONDITIONS:
                self.refuse("it loops on a value that depends on a parameter")
            self._answers[condition] = asked >= len(self._script) or self._script[asked]
        return self._answers[condition]

    def over_branches(
        self, run: Callable[[], list[RecordedNode]], script: Sequence[bool] = ()
    ) -> list[RecordedNode]:
        """What `run` gives, whichever way the conditions after those in the `script` fall."""
        self._script, self._answers = script, {}
        self._runs += 1
        outputs, answers = run(), self._answers
        if self._refusal:
            raise self._refusal
        for depth, condition in reversed(list(enumerate(answers))[len(script) :]):
            if self._runs == MAX_RUNS:
                self.refuse(f"it can branch in more than {MAX_RUNS} ways")
            otherwise = self.over_branches(run, [*list(answers.values())[:depth], False])
            outputs = [self._either(condition, *x) for x in zip(outputs, otherwise, strict=True)]
        return outputs

    def _either(
        self, condition: RecordedNode, first: RecordedNode, second: RecordedNode
    ) -> RecordedNode:
        """`where(c, f(a), f(b))`, as `f(where(c, a, b))` wherever both are made by one `f`."""
        if first is second:
            return first
        if (key := (condition, first, second)) not in self._made:
            pairs = list(zip(first.operands, second.operands, strict=False))
            if first.recipe and first.recipe == second.recipe and all(map(_can_join, pairs)):
                operands = [
                    self._either(condition, a, b) if isinstance(a, RecordedNode) else a
                    for a, b in pairs
                ]
                self._made[key] = self._applied(first.recipe, operands)
            else:
                self._made[key] = self.apply(jnp.where, condition, first, second)
        found: RecordedNode = self._made[key]
        return found


def as_operand(operand: Any) -> Any:
    """What JAX is given. A scalar of the data would be compiled in, so it goes as an array."""
    if not isinstance(operand, RecordedNode):
        return operand
    array = operand.array
    if isinstance(array, np.ndarray) and not array.ndim and array.dtype.kind == "f":
        return jax.lax.squeeze(array.reshape(1), [0])
    return array


def _key(operand: Any) -> Hashable:
    # By repr, 0.0 differs from -0.0, and a slice can be hashed.
    return operand if isinstance(operand, RecordedNode) else (id(type(operand)), repr(operand))


def _can_join(pair: tuple[Any, Any]) -> bool:
    """Settings and indices shape an operation, so they cannot be selected as it runs."""
    a, b = pair
    if _key(a) == _key(b):
        return True
    if not (isinstance(a, RecordedNode) and isinstance(b, RecordedNode)):
        return False
    is_selectable = a.dtype.kind in "fc" or not (a.is_known or b.is_known)
    return is_selectable and (np.shape(a.array), a.dtype) == (np.shape(b.array), b.dtype)
