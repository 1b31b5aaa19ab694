"""A trace for one row, compiled by XLA for a block of lanes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from numpy.typing import NDArray

from leafwise.programs._convolutions import with_fast_convolutions
from leafwise.programs._rewriting import with_exact_division
from leafwise.programs._roles import Role
from leafwise.programs._sharding import to_host

Call = Callable[..., list[NDArray[Any]]]
"""From which row each lane reads, and the lanes' inputs, to the outputs."""

CPU_OPTIONS: dict[str, Any] = {
    "xla_cpu_prefer_vector_width": 512,
    # This pass drops barriers before fusion sees them.
    "xla_disable_hlo_passes": "cse_barrier_expander",
}

BATCH_OPTIONS: dict[str, Any] = {
    # The second pass hands small kernels to other threads, which costs more than they take. A batch
    # has a thread for each core already.
    "xla_disable_hlo_passes": "cse_barrier_expander,cpu-parallel-task-assigner",
    # The library that these fusions call is slow to set up for sums of a few terms.
    "xla_cpu_experimental_ynn_fusion_type": "",
}

ONE_LANE_OPTIONS: dict[str, Any] = {
    # With one lane the time goes in calling the kernels, and a user waits for them to compile.
    "xla_backend_optimization_level": 0,
}


CALL_BYTES, CALL_LANES = 2**21, 512
"""On a CPU one call loops over blocks of lanes, up to this much input and output. A call costs as
much as a small block."""


def compile_for(lowered: jax.stages.Lowered, options: dict[str, Any]) -> jax.stages.Compiled:
    """Compile with options that affect speed and no result, or without if XLA has dropped one."""
    try:
        return lowered.compile(options)
    except jax.errors.JaxRuntimeError:
        return lowered.compile()


def compile_solver(lowered: jax.stages.Lowered, lanes: int) -> jax.stages.Compiled:
    """Compile a step of many small kernels for a CPU."""
    options = CPU_OPTIONS | BATCH_OPTIONS
    return compile_for(lowered, options | (ONE_LANE_OPTIONS if lanes == 1 else {}))


def _in_blocks(
    function: Callable[..., Any],
    width: int,
    room: int,
    shared: Any,
    rows: Any,
    lanes: Any,
    count: Any,
) -> Any:
    """A function of `width` lanes, over the first `count` of those that there is room for."""
    if room == width:
        return function(shared, rows, lanes)
    compiled = jax.jit(function)

    def block(number: Any) -> Any:
        own = jax.tree.map(
            lambda x: x.reshape(room // width, width, *x.shape[1:])[number], (rows, lanes)
        )
        return compiled(shared, *own)

    def store(number: Any, every: Any) -> Any:
        return [old.at[number].set(new) for old, new in zip(every, block(number), strict=True)]

    blank = [jnp.zeros((room // width, *x.shape), x.dtype) for x in jax.eval_shape(block, 0)]
    found = jax.lax.fori_loop(0, (count + width - 1) // width, store, blank)
    return [x.reshape(room, *x.shape[2:]) for x in found]


class Blockwise(NamedTuple):
    """A function of the shared, the rows' and the lanes' inputs, for use in a larger program.

    Attributes:
        width: How many lanes it takes. With one, its arrays have no axis for them.
    """

    function: Callable[[Any, Any, Any], Any]
    width: int
    device: Any | None


class XlaProgram:
    """As `NativeProgram`, for any trace and any device.

    Args:
        width: How many lanes run at once. One lane runs without `vmap`.
        shared: Arrays like the shared inputs, and placed as they will be.
        device: Where to run, unless the shared inputs say.
    """

    loops_over_blocks: ClassVar[bool] = True

    def __init__(
        self,
        closed: core.ClosedJaxpr,
        roles: Sequence[Role],
        long_outputs: Sequence[bool],
        width: int,
        shared: Sequence[Any],
        device: Any | None,
    ) -> None:
        self._roles, self._long, avals = tuple(roles), tuple(long_outputs), closed.in_avals
        is_cpu = (device or jax.devices()[0]).platform == "cpu"
        own = [
            aval for aval, role in zip(avals, roles, strict=True) if role in (Role.ROW, Role.LANE)
        ]
        lane_bytes = sum(aval.size * aval.dtype.itemsize for aval in (*own, *closed.out_avals))
        blocks = min(CALL_BYTES // max(lane_bytes, 1), CALL_LANES) // width
        loops = self.loops_over_blocks and is_cpu and width > 1 and not any(long_outputs)
        self.width = width * (max(blocks, 1) if loops else 1)
        # A trace may add up in float64 although the user has x64 off.
        self._is_x64 = bool(jax.enable_x64.value) or any(aval.dtype == np.float64 for aval in own)
        with jax.enable_x64(self._is_x64):
            jaxpr = self._prepared(closed.jaxpr, is_cpu)

        def one(shared: Any, rows: Any, lanes: Any) -> Any:
            given = {Role.SHARED: iter(shared), Role.ROW: iter(rows), Role.LANE: iter(lanes)}
            inputs = (
                next(given[role]) if role in given else jnp.eye(aval.shape[0], dtype=aval.dtype)
                for role, aval in zip(roles, avals, strict=True)
            )
            return jax.core.eval_jaxpr(jaxpr, closed.consts, *inputs)

        sharding = device and jax.sharding.make_single_device_sharding(device)
        lead = (self.width,) * (width > 1)
        rows, lanes = (
            [
                jax.ShapeDtypeStruct((*lead, *aval.shape), aval.dtype, sharding=sharding)
                for aval, role in zip(avals, roles, strict=True)
                if role is wanted
            ]
            for wanted in (Role.ROW, Role.LANE)
        )
        function = jax.vmap(one, (None, 0, 0), axis_size=width) if lead else one
        self.blockwise = Blockwise(function, width, device)
        in_blocks = functools.partial(_in_blocks, function, width, self.width)
        with jax.enable_x64(self._is_x64):
            traced = jax.jit(in_blocks).trace(list(shared), rows, lanes, np.int32(0))
            options = CPU_OPTIONS | (BATCH_OPTIONS if lead else {})
            self._compiled = self._runnable(traced, options if is_cpu else {})

    def _prepared(self, jaxpr: core.Jaxpr, is_cpu: bool) -> Any:
        return with_exact_division(with_fast_convolutions(jaxpr) if is_cpu else jaxpr)

    def _runnable(self, traced: jax.stages.Traced, options: dict[str, Any]) -> Callable[..., Any]:
        return compile_for(traced.lower(), options)

    def bind(self, arrays: Sequence[Any]) -> Call:
        """The program with its shared and row inputs, given in order."""
        return functools.partial(self._call, *self.by_role(arrays))

    def by_role(self, arrays: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """The shared inputs among these, and the rows'."""
        roles = [role for role in self._roles if role in (Role.SHARED, Role.ROW)]
        shared, own = (
            [array for array, role in zip(arrays, roles, strict=True) if role is wanted]
            for wanted in (Role.SHARED, Role.ROW)
        )
        return shared, own

    def _call(self, shared: Any, own: Any, rows: NDArray[np.intp], *lanes: Any) -> list[Any]:
        by_lane = [array.transpose(-1, *range(array.ndim - 1)) for array in lanes]
        blocks = [
            self._block(shared, own, rows, by_lane, start)
            for start in range(0, len(rows), self.width)
        ]
        outputs = blocks[0] if len(blocks) == 1 else map(np.concatenate, zip(*blocks, strict=True))
        return [
            output if is_long else output.transpose(*range(1, output.ndim), 0)
            for output, is_long in zip(outputs, self._long, strict=True)
        ]

    def _block(self, shared: Any, own: Any, rows: Any, lanes: Any, start: int) -> list[Any]:
        at: Any = start
        if self.width > 1:
            at = np.minimum(np.arange(start, start + self.width), len(rows) - 1)
        count = np.int32(min(len(rows) - start, self.width))
        with jax.enable_x64(self._is_x64):
            found = self._compiled(
                shared, [x[rows[at]] for x in own], [x[at] for x in lanes], count
            )
        kept = slice(len(rows) - start) if self.width > 1 else None
        return [to_host(output)[kept] for output in found]
