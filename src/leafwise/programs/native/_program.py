"""A compiled trace, and the checks that stand between arrays and its pointers."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple, TypeGuard

import numpy as np
from jax.extend import core
from numpy.typing import ArrayLike

from leafwise.errors import LeafwiseIndexError, LeafwiseTypeError, LeafwiseValueError
from leafwise.programs._roles import Role
from leafwise.programs.native._compile import compile_kernel, find_processor
from leafwise.programs.native._emit import emit
from leafwise.programs.native._expressions import INT64, Array, DType, Graph
from leafwise.programs.native._lane import CACHE_LINE
from leafwise.programs.native._scalarise import scalarise
from leafwise.programs.native._values import Shape, check_dtype, inline

_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64, ctypes.py_object)


class _InputSpec(NamedTuple):
    """An input, as one row sees it."""

    number: int
    shape: Shape
    dtype: DType


class NativeProgram:
    """A trace for one row, compiled as a loop over lanes.

    A lane's result does not depend on the other lanes, or on how many there are.

    Args:
        closed_jaxpr: The trace.
        roles: How each input is supplied.
        long_outputs: For each output, True to loop over its last axis and return it as
            `(lanes, *shape)`, or False to unroll it and return it as `(*shape, lanes)`.
        cpu: A narrower processor to compile for, such as "x86-64" or "haswell".

    Raises:
        Unsupported: If the trace, the machine or the installation does not allow it.
    """

    def __init__(
        self,
        closed_jaxpr: core.ClosedJaxpr,
        roles: Sequence[Role],
        long_outputs: Sequence[bool],
        cpu: str | None = None,
    ) -> None:
        inputs, outputs = inline(closed_jaxpr, roles)
        self._roles = tuple(roles)
        self._inputs = [_InputSpec(k, value.shape, value.dtype) for k, value in enumerate(inputs)]
        for value in inputs:
            check_dtype(value)
        self._lane_inputs = self._having(Role.LANE)
        self._outputs = [
            (value.shape, value.dtype, bool(is_long))
            for value, is_long in zip(outputs, long_outputs, strict=True)
        ]
        graph = Graph()
        try:
            stores = scalarise(graph, outputs, long_outputs)
            processor = find_processor(cpu)
            source = emit(inputs, outputs, stores, processor)
        finally:
            graph.nodes.clear()  # Nodes refer to their graph, and their tables can be large.
        self._words, self._held, self._scratch = source.words, source.held, source.scratch
        self._kernel = compile_kernel(source.text, source.libm, processor)
        self._function = _SIGNATURE(self._kernel.address)

    def _having(self, *roles: Role) -> list[_InputSpec]:
        return [spec for spec in self._inputs if self._roles[spec.number] in roles]

    def bind(self, arrays: Sequence[ArrayLike]) -> "BoundProgram":
        """The program with its shared and row inputs, given in order. They must not be changed."""
        return BoundProgram(self, arrays)


class BoundProgram:
    """A program and its data. Several threads may call it at once.

    Attributes:
        address: That of the kernel, which takes a number of lanes and its `arguments`.
        count: How many rows it may read.
    """

    def __init__(self, program: NativeProgram, arrays: Sequence[ArrayLike]) -> None:
        specs = program._having(Role.SHARED, Role.ROW)
        _check_count("arrays", len(arrays), len(specs))
        self._program = program
        self._arrays: list[Array] = []
        self._rows: int | None = None
        addresses = [0] * len(program._inputs)
        for spec, given in zip(specs, arrays, strict=True):
            array, shape = np.asarray(given), spec.shape
            if program._roles[spec.number] is Role.ROW:
                if self._rows is None:
                    self._rows = len(array) if array.ndim else 1
                shape = (self._rows, *shape)
            self._arrays.append(_checked(array, spec, shape))
            addresses[spec.number] = self._arrays[-1].ctypes.data
        self.address = program._kernel.address
        self.count = np.iinfo(INT64).max if self._rows is None else self._rows
        self._environment = np.array([self.count, *addresses, *program._words], INT64)

    def __call__(self, rows: ArrayLike, *lane_arrays: ArrayLike) -> list[Array]:
        """The outputs, as new arrays, for lanes that read these rows."""
        program, arguments = self._program, self.arguments(rows, *lane_arrays)
        rows = arguments[1]
        # The kernel checks each row before it reads it, which is quicker than NumPy can.
        if program._function(len(rows), arguments):
            allowed = "from 0" if self._rows is None else f"from 0 to {self._rows - 1}"
            raise LeafwiseIndexError(
                f"rows run from {rows.min()} to {rows.max()}.\nGive rows {allowed}."
            )
        return list(arguments[len(arguments) - len(program._outputs) :])

    def arguments(self, rows: ArrayLike, *lane_arrays: ArrayLike) -> tuple[Array, ...]:
        """The environment, these arrays, copied only if they must be, and room for the outputs."""
        program = self._program
        if not _is_ready(rows, INT64) or rows.ndim != 1:
            rows = _checked_rows(np.asarray(rows))
        if len(lane_arrays) != len(program._lane_inputs):
            _check_count("lane_arrays", len(lane_arrays), len(program._lane_inputs))
        lanes = rows.shape
        inputs = [self._environment, rows]
        if program._scratch:  # one for each call, so that threads share none
            room = np.zeros(program._scratch + CACHE_LINE, np.uint8)
            inputs.append(room[-room.ctypes.data % CACHE_LINE :])
        for array, spec in zip(lane_arrays, program._lane_inputs):  # noqa: B905 (counted above)
            if not _is_ready(array, spec.dtype) or array.shape != spec.shape + lanes:
                array = _checked(np.asarray(array), spec, spec.shape + lanes)
            inputs.append(array)
        outputs = []
        for shape, dtype, is_long in program._outputs:
            outputs.append(np.empty(lanes + shape if is_long else shape + lanes, dtype))
        return (*inputs, *outputs)


def _check_count(name: str, found: int, expected: int) -> None:
    if found != expected:
        raise LeafwiseValueError(f"{name} has {found} entries.\nThe trace needs {expected}.")


def _is_ready(array: object, dtype: DType) -> TypeGuard[Array]:
    """A quick test that most arrays pass, and that spares them the full one."""
    return type(array) is np.ndarray and array.dtype is dtype and array.flags.carray


def _checked_rows(rows: Array) -> Array:
    if rows.ndim != 1 or rows.dtype.kind not in "iu":
        raise LeafwiseTypeError(
            f"rows has shape {rows.shape} and dtype {rows.dtype}.\nGive a vector of integers."
        )
    return _dense(rows, INT64)


def _checked(array: Array, spec: _InputSpec, shape: Shape) -> Array:
    if array.shape != shape:
        raise LeafwiseValueError(
            f"Input {spec.number} has shape {array.shape}.\nThe program needs {shape}."
        )
    if array.dtype != spec.dtype and array.dtype.newbyteorder("=") != spec.dtype:
        raise LeafwiseTypeError(
            f"Input {spec.number} has dtype {array.dtype}.\nThe program needs {spec.dtype}."
        )
    return _dense(array, spec.dtype)


def _dense(array: Array, dtype: DType) -> Array:
    """The array in C order, aligned and in the machine's byte order, copied only if need be."""
    flags = array.flags
    if flags.c_contiguous and flags.aligned and array.dtype == dtype:
        return array
    return np.array(array, dtype, order="C")
