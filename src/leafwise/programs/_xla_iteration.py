"""Many small iterations by XLA: one step a call, or as a loop that holds the evaluation too."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from leafwise.programs._iterates import FLAGS, LOG_ENTRIES, Iterates, slices
from leafwise.programs._store import stored_xla
from leafwise.programs._xla import Blockwise, XlaProgram, compile_solver

Step = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
"""As `_iterates` describes it. All but the constants have the lanes last."""

ALIGNMENT = 64
"""XLA copies an array that does not start on a multiple of this many bytes."""

SLICE_SECONDS = 0.05
"""How long a loop runs before Python gets a chance to hear Ctrl-C. The device waits meanwhile."""

CPU_LANES, DEVICE_LANES = 120, 4096
"""How many lanes a loop steps together. On a CPU, more would leave the cache, and with a power of
two all the rows of a matrix would compete for one set of it."""

MOST_COLUMNS, COLUMN_BYTES = 4096, 2**24
"""How many columns a loop holds at once, and how much room they may take with their data. It ends
with lanes idle, so it should hold many."""


class XlaStep:
    """A step for `width` lanes on the host. It holds nothing of the user's, so it is kept on disk.

    Args:
        name: All that decides `step`.
        lengths: Those of its three vectors.
    """

    def __init__(self, name: str, step: Step, lengths: Sequence[int], width: int) -> None:
        state, each, shared = lengths
        self._shape, host = (state + each, width), jax.local_devices(backend="cpu")[0]

        def of_one_array(both: jax.Array, constants: jax.Array) -> jax.Array:
            return step(both[:state], both[state:], constants)[:state]

        def make() -> jax.stages.Compiled:
            sharding = jax.sharding.make_single_device_sharding(host)
            shapes = self._shape, (shared,)
            like = (jax.ShapeDtypeStruct(shape, float, sharding=sharding) for shape in shapes)
            return compile_solver(jax.jit(of_one_array).lower(*like), width)

        with jax.enable_x64(True), jax.default_device(None):
            self._compiled = stored_xla(repr((name, width)), host, make)

    def step(self, iterates: Iterates, columns: NDArray[Any], found: NDArray[Any]) -> None:
        """Take one step in at most `width` columns, given a row of `found` for each."""
        both, count, length = _aligned_zeros(self._shape), len(columns), len(iterates.states)
        both[:length, :count] = iterates.states.take(columns, axis=1)
        both[iterates.point] = both[iterates.point].astype(iterates.dtype)
        used = np.flatnonzero(iterates.sources >= 0)
        both[length + used, :count] = found.T[iterates.sources[used]]
        with jax.enable_x64(True):
            stepped = np.asarray(self._compiled(both, iterates.constants))
        iterates.states[:, columns] = stepped[:, :count]


class _LoopInputs(NamedTuple):
    """What a loop reads. `own` holds the data of each column."""

    shared: list[Any]
    own: list[Any]
    settings: list[Any]
    constants: Any
    sources: Any


class _LoopState(NamedTuple):
    """What a loop updates. Each array has a row for each column."""

    states: Any
    going: Any
    refused: Any


_Carry = tuple[_LoopState, jax.Array, jax.Array]


class XlaIteration:
    """A loop that evaluates and steps on the device of `program`, where the states stay.

    Args:
        arrays: With `iterates`, like those that it will be given.
        is_batch: Whether to take many columns at once. It then keeps no log.
    """

    def __init__(
        self,
        program: XlaProgram,
        step: Step,
        arrays: Sequence[Any],
        iterates: Iterates,
        *,
        is_batch: bool,
    ) -> None:
        self._program, self._turns, blockwise = program, 1, program.blockwise
        assert blockwise.device is not None
        self._device, is_cpu = blockwise.device, blockwise.device.platform == "cpu"
        column_bytes = sum(x[0].nbytes for x in (iterates.states.T, *program.by_role(arrays)[1]))
        self._room = min(max(COLUMN_BYTES // column_bytes, 1), MOST_COLUMNS) if is_batch else 1
        lanes = min(CPU_LANES if is_cpu else DEVICE_LANES, self._room)
        sizes = lanes, 0 if is_batch else LOG_ENTRIES
        loop = functools.partial(_loop, blockwise, step, *sizes, iterates.point, iterates.dtype)
        with jax.enable_x64(True):
            given, pool = self._placed(arrays, iterates, np.zeros(1, int))
            lowered = jax.jit(loop, donate_argnums=1).lower(given, pool, np.int64(0))
        self._compiled = compile_solver(lowered, self._room) if is_cpu else lowered.compile()

    def run(self, arrays: Sequence[Any], iterates: Iterates, columns: NDArray[Any]) -> NDArray[Any]:
        """Evaluate and step until each of these columns stops. Give those that a step refused."""
        pieces = np.array_split(columns, -(-len(columns) // self._room))
        with jax.enable_x64(True):
            return np.concatenate([self._run(arrays, iterates, piece) for piece in pieces])

    def _run(self, arrays: Sequence[Any], iterates: Iterates, columns: NDArray[Any]) -> Any:
        given, pool = self._placed(arrays, iterates, columns)
        for turns in slices(SLICE_SECONDS, iterates.check, self._turns):
            pool, log, has_work = self._compiled(given, pool, np.int64(turns))
            self._turns = turns
            if iterates.observe:
                log = np.array(log)
                log[log[:, 0] == 0, 0] = columns[0]
                iterates.read_log(log)
            if not has_work:
                break
        states, refused = jax.device_get((pool.states, pool.refused))
        iterates.states[:, columns] = states[: len(columns)].T
        return columns[refused[: len(columns)]]

    def _placed(
        self, arrays: Sequence[Any], iterates: Iterates, columns: NDArray[Any]
    ) -> tuple[_LoopInputs, _LoopState]:
        def padded(array: NDArray[Any], rows: NDArray[Any]) -> NDArray[Any]:
            whole = _aligned_zeros((self._room, *array.shape[1:]), array.dtype)
            whole[: len(rows)] = array[rows]
            return whole

        shared, own = self._program.by_role(arrays)
        own = [padded(array, iterates.rows[columns]) for array in own]
        given = _LoopInputs(shared, own, iterates.settings, iterates.constants, iterates.sources)
        going = np.arange(self._room) < len(columns)
        pool = _LoopState(padded(iterates.states.T, columns), going, np.zeros_like(going))
        placed: tuple[_LoopInputs, _LoopState] = jax.device_put((given, pool), self._device)
        return placed


def _loop(
    blockwise: Blockwise,
    step: Step,
    lanes: int,
    log_entries: int,
    point: slice,
    dtype: np.dtype[Any],
    given: _LoopInputs,
    pool: _LoopState,
    turns: jax.Array,
) -> _Carry:
    """At each turn, the first columns that are going take a step.

    Also gives the log of the first lane, and whether any column is still going.
    """

    def turn(carry: _Carry) -> _Carry:
        pool, log, number = carry
        ranks = jnp.cumsum(pool.going, dtype=jnp.int32)
        # An idle lane gets a column past the last, which reads as zeros and is never written.
        columns = jnp.searchsorted(ranks, np.arange(1, lanes + 1, dtype=np.int32))
        before = pool.states.at[columns].get(mode="fill", fill_value=0)
        x = before[:, point].astype(dtype)
        found = _evaluated(blockwise, given, columns, x, jnp.minimum(ranks[-1], lanes)).T
        found = jnp.where(given.sources[:, None] < 0, 0, found[given.sources].astype(float))
        rounded = before.at[:, point].set(x.astype(float)).T
        # The barriers keep XLA from repeating a gather or a transpose in each kernel of the step.
        rounded, found = jax.lax.optimization_barrier((rounded, found))
        after = jax.lax.optimization_barrier(step(rounded, found, given.constants))
        goes, refuses = after[-FLAGS:] != 0
        moved = jnp.where(refuses, len(ranks), columns)
        if log_entries:
            log = log.at[number].set(
                jnp.append(jnp.where(refuses[0], -1.0, 0.0), after[:-FLAGS, 0])
            )
        pool = _LoopState(
            pool.states.at[moved].set(after[:-FLAGS].T, mode="drop"),
            pool.going.at[columns].set(goes & ~refuses, mode="drop"),
            pool.refused.at[columns].set(refuses, mode="drop"),
        )
        return pool, log, number + 1

    def goes_on(carry: _Carry) -> jax.Array:
        return jnp.logical_and(carry[0].going.any(), carry[2] < most)

    most = jnp.minimum(turns, log_entries) if log_entries else turns
    log = jnp.full((log_entries, 1 + pool.states.shape[1]), -1.0)
    pool, log, _ = jax.lax.while_loop(goes_on, turn, (pool, log, jnp.zeros_like(turns)))
    return pool, log, pool.going.any()


def _evaluated(
    blockwise: Blockwise, given: _LoopInputs, columns: jax.Array, x: jax.Array, count: jax.Array
) -> jax.Array:
    """A row of numbers for each lane. Only the blocks that hold the first `count` are evaluated."""
    function, width, _ = blockwise
    blocks, lead = -(-len(x) // width), (width,) * (width > 1)
    order = np.minimum(np.arange(blocks * width), len(x) - 1).reshape(blocks, *lead)
    settings = [jnp.broadcast_to(value, (*lead, *value.shape)) for value in given.settings]
    columns, points = columns[order], x[order]

    @jax.jit
    def block(number: jax.Array) -> jax.Array:
        own = [array.at[columns[number]].get(mode="clip") for array in given.own]
        own = jax.lax.optimization_barrier(own)
        (found,) = function(given.shared, own, [points[number], *settings])
        return jnp.reshape(found, (width, -1))

    like = jax.eval_shape(block, count)
    found: jax.Array = jax.lax.fori_loop(
        0,
        (count + width - 1) // width,
        lambda number, every: every.at[number].set(block(number)),
        jnp.zeros((blocks, *like.shape), like.dtype),
    )
    return found.reshape(blocks * width, -1)[: len(x)]


def _aligned_zeros(shape: tuple[int, ...], dtype: np.dtype[Any] | type = float) -> NDArray[Any]:
    """An array that XLA reads where it is."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    room = np.zeros(size + ALIGNMENT, np.uint8)
    start = -room.ctypes.data % ALIGNMENT
    return room[start : start + size].view(dtype).reshape(shape)
