"""Native code that is used only once it has given what the reference gives."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend import core
from numpy.typing import NDArray

from leafwise.programs._iterates import GOES_ON, Iterates
from leafwise.programs._roles import Faulty, Role, Unsupported
from leafwise.programs._stages import largest_array
from leafwise.programs.native import (
    NativeIteration,
    NativeProgram,
    compile_iteration,
    find_processor,
)
from leafwise.programs.reference import agrees

Array = NDArray[Any]

NUDGE = 0.01
"""Starts such as 0 and 1 hide mistakes, so a point about this far away is checked too."""

MAX_CHEAP_ENTRIES = 2**16
"""A trace with larger arrays is checked at one point only, since each then takes a while."""

DISAGREED = "native code disagreed with a second evaluation"


@contextlib.contextmanager
def as_faults() -> Iterator[None]:
    """Turn whatever goes wrong in native code, or in its check, into a reason to use XLA."""
    try:
        yield
    except Unsupported:
        raise
    except Exception as error:
        said = str(error).partition("\n")[0]
        raise Faulty(f"native code failed with {type(error).__name__}: {said}") from error


class CheckedProgram(NativeProgram):
    """A `NativeProgram` that keeps its trace until `check` has compared the two."""

    def __init__(
        self, closed: core.ClosedJaxpr, roles: Sequence[Role], long_outputs: Sequence[bool]
    ) -> None:
        self._unchecked: core.ClosedJaxpr | None = closed
        self._long, self._lock, self._fault = long_outputs, threading.Lock(), ""
        with as_faults():
            super().__init__(closed, roles, long_outputs)

    def check(self, arrays: Sequence[Any], rows: Array, *lane_arrays: Array) -> None:
        """Raise `Faulty` if it is wrong for these arguments of `bind` and a call, or ever was.

        This costs nothing once a lane with finite outputs has passed.
        """
        with self._lock:
            if self._unchecked is not None:
                try:
                    with as_faults():
                        if self._compare(self._unchecked, arrays, rows, lane_arrays):
                            self._unchecked = None
                except Faulty as fault:
                    self._unchecked, self._fault = None, str(fault)
        if self._fault:
            raise Faulty(self._fault)

    def _compare(
        self, closed: core.ClosedJaxpr, arrays: Sequence[Any], rows: Array, lanes: Sequence[Array]
    ) -> bool:
        """Whether any lane had finite outputs. NaN in the data would hide every mistake."""
        call, is_cheap = self.bind(arrays), largest_array(closed.jaxpr) <= MAX_CHEAP_ENTRIES

        def is_finite(lane: int, inputs: list[Array], *, compare: bool) -> bool:
            outputs = call(rows[lane : lane + 1], *(x[..., None] for x in inputs))
            found = [x[0] if k else x[..., 0] for x, k in zip(outputs, self._long, strict=True)]
            if compare:
                given = self._for_one_row(closed, arrays, rows[lane], inputs)
                if not agrees(closed, given, found, absorbs=Role.IDENTITY in self._roles):
                    raise Faulty(DISAGREED)
            return all(np.isfinite(x).all() for x in found)

        def at(lane: int) -> list[Array]:
            return [np.asarray(x)[..., lane] for x in lanes]

        if not len(rows):
            return False
        lane = 0
        if not (passed := is_finite(0, at(0), compare=True)):
            others = (k for k in range(1, len(rows)) if is_finite(k, at(k), compare=False))
            lane = next(others, 0)
            passed = lane > 0 and is_finite(lane, at(lane), compare=True)
        if is_cheap or not passed:
            passed |= is_finite(lane, list(map(_nudged, at(lane))), compare=True)
        return passed

    def _for_one_row(
        self, closed: core.ClosedJaxpr, arrays: Sequence[Any], row: int, lane: Sequence[Array]
    ) -> list[Array]:
        bound, own, inputs = iter(arrays), iter(lane), []
        for role, aval in zip(self._roles, closed.in_avals, strict=True):
            if role is Role.IDENTITY:
                inputs.append(np.eye(aval.shape[0], dtype=aval.dtype))
            else:
                array = np.asarray(next(own if role is Role.LANE else bound))
                inputs.append(array[row] if role is Role.ROW else array)
        return inputs


def _nudged(x: Array) -> Array:
    if x.dtype.kind != "f":
        return x
    shares = np.random.default_rng(0).uniform(NUDGE / 2, NUDGE, x.shape)
    with np.errstate(all="ignore"):
        return np.asarray(x + shares * np.where(x == 0, 1, x), x.dtype)


class Rehearsal(NamedTuple):
    """The trace of a step, and a few calls that take it down its main branches and never stop it.

    Attributes:
        states: `(length, lanes)`, before the first call.
        found: `(calls, lanes, length)`.
    """

    closed: core.ClosedJaxpr
    states: Array
    found: Array
    constants: Array


def checked_iteration(rehearsal: Rehearsal, *, is_wide: bool) -> bytes:
    """Object code for this machine that has passed its rehearsal."""
    closed, states, found, constants = rehearsal
    columns, sources = np.arange(states.shape[1]), np.arange(found.shape[-1])
    with as_faults():
        code = compile_iteration(closed, find_processor(None), is_wide=is_wide)
        iteration = NativeIteration(code, [aval.size for aval in closed.in_avals])
        states = states.copy()
        iterates = Iterates(states, columns, constants, slice(0, 1), states.dtype, [], sources)
        for each in found:
            before = states.copy()
            iteration.step(iterates, columns, each)
            for old, own, new in zip(before.T, each, states.T, strict=True):
                if not agrees(
                    closed, [old, own, constants], [np.append(new, GOES_ON)], absorbs=False
                ):
                    raise Faulty(DISAGREED)
    return code
