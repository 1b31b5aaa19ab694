"""Many small iterations in native code, and the checks that stand between arrays and its pointers.

The step is compiled here, with the loop about it. The evaluation is a kernel that is given at run
time, so nothing in this code is the user's.
"""

import ctypes
from collections.abc import Sequence

import numpy as np
from jax.extend import core

from leafwise.programs._iterates import Iterates, slices
from leafwise.programs.native._across_lanes import step_text
from leafwise.programs.native._compile import Processor, load_object, object_code
from leafwise.programs.native._expressions import FLOAT64, INT64, Array, DType
from leafwise.programs.native._iteration_text import PARAMETERS, loop_text
from leafwise.programs.native._program import BoundProgram

SLICE_SECONDS = 5e-3
"""How long native code runs before Python gets a chance to hear Ctrl-C."""

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(PARAMETERS))
_FLOATS = np.dtype(np.float32), FLOAT64


def compile_iteration(closed: core.ClosedJaxpr, processor: Processor, *, is_wide: bool) -> bytes:
    """Object code for the loop about the trace of a step.

    Code that is not `is_wide` takes a lane at a time. It compiles sooner, and runs slower.
    """
    width = processor.width if is_wide else 1
    state, each, _ = (aval.shape[0] for aval in closed.in_avals)
    text = step_text(closed, width) + loop_text(state, each, width, processor)
    return object_code(text, processor, is_optimised=is_wide)


class NativeIteration:
    """Loaded object code, and the lengths of the vectors that it was compiled for.

    A column's result does not depend on the others, or on the lane that it is given.
    """

    def __init__(self, code: bytes, lengths: Sequence[int]) -> None:
        self._kernel, self._lengths = load_object(code), tuple(lengths)
        self._function = _SIGNATURE(self._kernel.address)

    def step(self, iterates: Iterates, columns: Array, found: Array) -> None:
        """Take one step in each of these columns, given a row of `found` for each."""
        _check(found, FLOAT64, (len(columns), found.shape[-1]))
        queue, refused, x = self._room(iterates, columns)
        arguments = self._arguments(iterates, refused, x, found[0])
        turns, no_kernel = len(queue), (0, 0, 0, 0, 0)
        self._function(turns, len(queue), _at(queue), *arguments, found[0].nbytes, *no_kernel)

    def run(self, program: BoundProgram, iterates: Iterates, columns: Array) -> Array:
        """Evaluate and step until each of these columns stops. Give those that a step refused."""
        queue, refused, x = self._room(iterates, columns)
        _check(iterates.rows, INT64, refused.shape)
        _check_range("Rows", iterates.rows, program.count)
        row = np.zeros(1, INT64)
        arrays = program.arguments(row, x, *(value[..., None] for value in iterates.settings))
        arguments = self._arguments(iterates, refused, x, arrays[-1])
        kernel = program.address, id(arrays), _at(iterates.rows), _at(row)
        for turns in slices(SLICE_SECONDS, iterates.check):
            log = iterates.blank_log()
            rest = *arguments, 0, *kernel, _at(log) if len(log) else 0
            queue = queue[self._function(turns, len(queue), _at(queue), *rest) :]
            iterates.read_log(log)
            if not len(queue):
                break
        return np.flatnonzero(refused)

    def _room(self, iterates: Iterates, columns: Array) -> tuple[Array, Array, Array]:
        """The arrays that the loop writes to: the queue, a flag for each column, and a point."""
        queue, refused = np.array(columns, INT64), np.zeros(iterates.states.shape[-1], bool)
        _check_range("Columns", queue, len(refused))
        size = iterates.point.stop - iterates.point.start
        return queue, refused, np.empty((size, 1), iterates.dtype)

    def _arguments(self, iterates: Iterates, refused: Array, x: Array, found: Array) -> list[int]:
        """The parameters from `states` to `found.bytes`."""
        states, point, (state, each, shared) = iterates.states, iterates.point, self._lengths
        _check(states, FLOAT64, (state, len(refused)))
        _check(iterates.constants, FLOAT64, (shared,))
        _check(iterates.sources, INT64, (each,))
        _check_range("Sources", np.maximum(iterates.sources, 0), found.size)
        if not (states.flags.writeable and 0 <= point.start < point.stop <= state):
            raise ValueError("States that can be written to, and hold the point, are needed.")
        if x.dtype not in _FLOATS or found.dtype not in _FLOATS:
            raise ValueError("Points and evaluations in float32 or float64 are needed.")
        return [
            *(_at(states), len(refused), _at(refused), _at(iterates.constants)),
            *(point.start, len(x), _at(x), x.itemsize),
            *(_at(iterates.sources), _at(found), found.itemsize),
        ]


def _at(array: Array) -> int:
    return array.ctypes.data


def _check(array: Array, dtype: DType, shape: tuple[int, ...]) -> None:
    is_dense = array.flags.c_contiguous and array.flags.aligned
    if array.dtype != dtype or array.shape != shape or not is_dense:
        raise ValueError(f"A dense array of {dtype} and shape {shape} is needed.")


def _check_range(name: str, indices: Array, count: int) -> None:
    if indices.ndim != 1 or not len(indices) or indices.view(np.uint64).max() >= count:
        raise IndexError(f"{name} from 0 to {count - 1} are needed.")
