"""The loop between an evaluator and a solver, for many fits at once."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from leafwise.fitting.drivers._compiled_steps import (
    MAX_NATIVE_SIZE,
    host,
    layout_for,
    native_step,
    xla_step,
)
from leafwise.fitting.evaluators import is_native_off
from leafwise.programs import Faulty, Unsupported
from leafwise.solvers import (
    RUNNING,
    Array,
    CostKind,
    Geometry,
    State,
    Status,
    StoppingCriteria,
)

BATCH_LANES = 504
"""Enough to hide the cost of a call, and few enough that the state stays in a core's cache. With a
power of two, all the rows of a matrix would compete for one set of that cache: 2.6 times slower."""

NATIVE_ENTRIES = 8160
"""Native code steps any number of lanes, and a small problem needs more to hide Python's time. They
have this many coordinates in all."""

ALIGNMENT = 64
"""XLA copies an array that does not start on a multiple of this many bytes."""

Bordered = Callable[[Array, Array], Array]
"""From some lanes and their points to their bordered matrices."""


Observer = Callable[[Array, State], None]
"""Is shown some lanes and their states after every step."""


class CompiledSteps:
    """Steps by the normal equations, in lanes that take a new fit as soon as one stops."""

    def __init__(
        self,
        kind: CostKind,
        geometry: Geometry,
        criteria: StoppingCriteria,
        dtype: np.dtype[Any],
        width: int,
    ) -> None:
        self._size, self._width, self._dtype, self._kind = len(geometry.lower), width, dtype, kind
        self._layout, self._native, self.fault = layout_for(self._size), None, ""
        # A coordinate that is all zeros has no effect, and lies on both of its bounds.
        padded = np.zeros((len(geometry), self._layout.size, 1))
        padded[:, : self._size] = geometry
        self._constants = np.append(padded, criteria)
        if self._size <= MAX_NATIVE_SIZE and not is_native_off():
            try:
                self._native = native_step(kind, self._layout, is_wide=width > 1)
                self._width = NATIVE_ENTRIES // self._layout.size if width > 1 else 1
            except Unsupported as reason:
                self.fault = str(reason) if isinstance(reason, Faulty) else ""

    def __call__(
        self, bordered: Bordered, state: State, pause: Array, observe: Observer | None = None
    ) -> State:
        """Step each lane until it stops, or its steps reach `pause`."""
        every = np.zeros((self._layout.rows, len(state.status)))
        views = jax.tree.map(
            lambda x: x[(slice(self._size),) * (x.ndim - 1)], self._layout.unpack(every)
        )
        jax.tree.map(_copy, state, views, is_leaf=lambda x: x is None)
        step = self._natively if self._native else self._by_xla
        step(bordered, every, np.flatnonzero(state.status == RUNNING), pause, observe)
        stepped: State = views._replace(
            trial=views.trial._replace(blocked=views.trial.blocked != 0)
        )
        return stepped

    def _pad(self, new: Array, found: Array) -> Array:
        size = self._size
        found[:size, :size] = new[:-1, :-1]
        found[-1, :size], found[-1, -1] = new[-1, :-1], new[-1, -1]
        return found

    def _natively(
        self,
        bordered: Bordered,
        every: Array,
        waiting: Array,
        pause: Array,
        observe: Observer | None,
    ) -> None:
        assert self._native
        start, side = self._layout.start, self._layout.size + 1
        states, trial = every.T.copy(), slice(start.trial.x, start.trial.x + self._size)
        lanes, waiting = waiting[: self._width], waiting[self._width :]
        while count := len(lanes):
            x = np.ascontiguousarray(states[lanes, trial].T, self._dtype)
            if x.dtype != float:
                states[lanes, trial] = x.T
            found = np.ascontiguousarray(bordered(lanes, x))
            if len(found) < side:
                found = self._pad(found, np.zeros((side, side, count)))
            self._native(states, lanes, found.reshape(-1, count), self._constants)
            if observe:
                observe(lanes, self._layout.unpack(states[lanes].T))
            stops, steps = states[lanes, start.status], states[lanes, start.steps]
            lanes = lanes[(stops == RUNNING) & (steps < pause[lanes])]
            if waiting.size:
                room = count - len(lanes)
                lanes, waiting = np.concatenate([lanes, waiting[:room]]), waiting[room:]
        every[...] = states.T

    def _by_xla(
        self,
        bordered: Bordered,
        every: Array,
        waiting: Array,
        pause: Array,
        observe: Observer | None,
    ) -> None:
        """The program has a fixed width, so the fits that are running are gathered in a pool."""
        layout, start, width = self._layout, self._layout.start, self._width
        step = xla_step(self._kind, layout, width)
        with jax.enable_x64(True):
            constants = jax.device_put(self._constants, host())
        lanes, waiting = waiting[:width].copy(), waiting[width:]
        both = _aligned_zeros(sum(layout.lengths[:2]), width)
        pool, found = both[: layout.rows], both[layout.rows :].reshape(layout.size + 1, -1, width)
        pool[:, : len(lanes)] = every[:, lanes]
        while count := len(lanes):
            trial = pool[start.trial.x : start.trial.x + self._size, :count]
            trial[...] = x = trial.astype(self._dtype)
            self._pad(bordered(lanes, x), found[..., :count])
            with jax.enable_x64(True):
                pool[...] = np.asarray(step(both, constants))
            if observe:
                observe(lanes, layout.unpack(pool[:, :count]))
            stops, steps = pool[start.status, :count], pool[start.steps, :count]
            done = np.flatnonzero((stops != RUNNING) | (steps >= pause[lanes]))
            if not done.size:
                continue
            every[:, lanes[done]] = pool[:, done]
            new, waiting = waiting[: done.size], waiting[done.size :]
            lanes[done[: new.size]], pool[:, done[: new.size]] = new, every[:, new]
            if new.size < done.size:
                kept = np.delete(np.arange(count), done[new.size :])
                lanes, pool[:, : kept.size] = lanes[kept], pool[:, kept]
                pool[start.status, kept.size :] = Status.CONVERGED


def _aligned_zeros(rows: int, columns: int) -> Array:
    """An array that XLA reads where it is."""
    room = np.zeros(rows * columns + ALIGNMENT // 8)
    start = -room.ctypes.data % ALIGNMENT // 8
    return room[start : start + rows * columns].reshape(rows, columns)


def _copy(source: Array | None, target: Array) -> None:
    if source is not None:
        target[...] = source
