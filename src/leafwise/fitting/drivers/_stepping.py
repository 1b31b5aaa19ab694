"""The loop between an evaluator and a solver, for many fits at once."""

import functools
import hashlib
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise import solvers
from leafwise.programs import Cache, compile_solver, stored
from leafwise.solvers import (
    Array,
    CostKind,
    Geometry,
    Limits,
    Normal,
    Quadratic,
    Solver,
    State,
    Stop,
    begin,
    put,
    take,
)

SIZES = (4, 6, 8, 12, 16, 24, 32)
"""The numbers of coordinates that solvers are compiled for. A problem is padded to the next."""

BATCH_LANES = 512
"""Enough to hide the cost of a call, and few enough that the state stays in a core's cache."""

ALIGNMENT = 64
"""XLA copies an array that does not start on a multiple of this many bytes."""

_solvers = Cache[Any](4 * len(SIZES))


def step_on_host(
    solver: Solver,
    quadratic: Callable[[Array, Array], Quadratic],
    state: State,
    geometry: Geometry,
    limits: Limits,
    dtype: np.dtype[Any],
    pause: Array,
) -> State:
    """Step each lane in NumPy, until it stops or its steps reach `pause`.

    `quadratic` takes some lanes and their points.
    """
    lanes, ended = np.arange(len(state.stop)), None
    while True:
        state = state._replace(trial=state.trial._replace(x=rounded(state.trial.x, dtype)))
        state = solver.advance(state, quadratic(lanes, state.trial.x), geometry, limits)
        going = (state.stop == Stop.RUNNING) & (state.steps < pause[lanes])
        if not going.all():
            ended = state if ended is None else put(ended, lanes[~going], take(state, ~going))
            if not going.any():
                return ended
            lanes, state = lanes[going], take(state, going)


def rounded(x: Array, dtype: np.dtype[Any]) -> Array:
    """The point that a function of this dtype would really see."""
    return x.astype(dtype, copy=False).astype(float, copy=False)


class _Layout:
    """A state as the rows of one array, which costs one transfer rather than twenty."""

    def __init__(self, size: int) -> None:
        state = begin(np.zeros(size), 0)
        state = state._replace(at=state.at._replace(matrix=np.zeros((size, size))))
        self._like, self._structure = jax.tree.flatten(state)
        ends = list(itertools.accumulate((np.size(x) for x in self._like), initial=0))
        self._places, self.rows = [slice(*pair) for pair in itertools.pairwise(ends)], ends[-1]
        self.start: State = self._structure.unflatten(ends[:-1])

    def unpack(self, packed: Array) -> State:
        """Views of the array. `blocked` is a float among them."""
        state: State = self._structure.unflatten(
            packed[place].reshape(*np.shape(like), -1)
            for place, like in zip(self._places, self._like, strict=True)
        )
        return state


_layout = functools.cache(_Layout)


def _leading(array: Array, size: int) -> Array:
    return array[(slice(size),) * (array.ndim - 1)]


def _advance(kind: CostKind, size: int, pool: Array, constants: Array) -> Array:
    """`pool` holds the states and then the quadratics; `constants`, the geometry and the limits."""
    layout, count = _layout(size), len(Limits._fields)
    packed, found = pool[: layout.rows], pool[layout.rows :].reshape(size + 1, size + 1, -1)
    geometry, limits = constants[:-count].reshape(-1, size, 1), constants[-count:]
    state = layout.unpack(packed)
    state = state._replace(trial=state.trial._replace(blocked=state.trial.blocked != 0))
    known = Geometry(*geometry)
    flags = {
        name: getattr(known, name) != 0 for name in ("held", "curved", "open_below", "open_above")
    }
    state = Solver(Normal(), kind).advance(
        state, Normal.quadratic(found), known._replace(**flags), Limits(*limits)
    )
    rows = (x.reshape(-1, packed.shape[-1]).astype(float) for x in jax.tree.leaves(state))
    return jnp.concatenate(list(rows))


@functools.cache
def _source_digest() -> str:
    files = [Path(__file__), *sorted(Path(solvers.__file__).parent.glob("*.py"))]
    files.append(Path(compile_solver.__code__.co_filename))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def _compiled(kind: CostKind, size: int, width: int) -> Any:
    """One step by the normal equations. It knows only vectors, so it is kept on disk."""

    def load() -> Any:
        device = _host()
        sharding = jax.sharding.make_single_device_sharding(device)
        shapes = (
            (_layout(size).rows + (size + 1) ** 2, width),
            (len(Geometry._fields) * size + len(Limits._fields),),
        )
        like = [jax.ShapeDtypeStruct(shape, float, sharding=sharding) for shape in shapes]

        def make() -> jax.stages.Compiled:
            return compile_solver(
                jax.jit(functools.partial(_advance, kind, size)).lower(*like), width
            )

        with jax.enable_x64(True), jax.default_device(None):
            return stored(repr((kind, size, width, _source_digest())), device, make)

    return _solvers.get((kind, size, width), load)


class CompiledSteps:
    """Steps by the normal equations, in lanes that take a new fit as soon as one stops."""

    def __init__(
        self, kind: CostKind, geometry: Geometry, limits: Limits, dtype: np.dtype[Any], width: int
    ) -> None:
        self._size, self._width, self._dtype = len(geometry.lower), width, dtype
        self._padded = next(size for size in SIZES if size >= self._size)
        self._layout, self._step = _layout(self._padded), _compiled(kind, self._padded, width)
        # A coordinate that is all zeros has no effect, and lies on both of its bounds.
        padded = np.zeros((len(geometry), self._padded, 1))
        padded[:, : self._size] = geometry
        with jax.enable_x64(True):
            self._constants = jax.device_put(np.append(padded, limits), _host())

    def __call__(
        self, bordered: Callable[[Array, Array], Array], state: State, pause: Array
    ) -> State:
        """Step each lane until it stops, or its steps reach `pause`."""
        size, layout, start = self._size, self._layout, self._layout.start
        every = np.zeros((layout.rows, len(state.stop)))
        views = jax.tree.map(lambda x: _leading(x, size), layout.unpack(every))
        jax.tree.map(_copy, state, views, is_leaf=lambda x: x is None)
        waiting = np.flatnonzero(state.stop == Stop.RUNNING)
        lanes, waiting = waiting[: self._width].copy(), waiting[self._width :]
        both = _aligned_zeros(layout.rows + (self._padded + 1) ** 2, self._width)
        pool, found = (
            both[: layout.rows],
            both[layout.rows :].reshape(self._padded + 1, -1, self._width),
        )
        pool[:, : len(lanes)] = every[:, lanes]
        while count := len(lanes):
            trial = pool[start.trial.x : start.trial.x + size, :count]
            trial[...] = x = trial.astype(self._dtype)
            new = bordered(lanes, x)
            found[:size, :size, :count] = new[:-1, :-1]
            found[-1, :size, :count], found[-1, -1, :count] = new[-1, :-1], new[-1, -1]
            with jax.enable_x64(True):
                pool[...] = np.asarray(self._step(both, self._constants))
            stops, steps = pool[start.stop, :count], pool[start.steps, :count]
            done = np.flatnonzero((stops != Stop.RUNNING) | (steps >= pause[lanes]))
            if not done.size:
                continue
            every[:, lanes[done]] = pool[:, done]
            new, waiting = waiting[: done.size], waiting[done.size :]
            lanes[done[: new.size]], pool[:, done[: new.size]] = new, every[:, new]
            if new.size < done.size:
                kept = np.delete(np.arange(count), done[new.size :])
                lanes, pool[:, : kept.size] = lanes[kept], pool[:, kept]
                pool[start.stop, kept.size :] = Stop.CONVERGED
        return views._replace(trial=views.trial._replace(blocked=views.trial.blocked != 0))


def _host() -> jax.Device:
    return jax.local_devices(backend="cpu")[0]


def _aligned_zeros(rows: int, columns: int) -> Array:
    """An array that XLA reads where it is."""
    room = np.zeros(rows * columns + ALIGNMENT // 8)
    start = -room.ctypes.data % ALIGNMENT // 8
    return room[start : start + rows * columns].reshape(rows, columns)


def _copy(source: Array | None, target: Array) -> None:
    if source is not None:
        target[...] = source
