"""Take some rows of a block from a state until each stops or reaches its pause.

Where the evaluation and the step can be compiled into one loop, Python only starts that loop and
evaluates what it hands back. Otherwise Python evaluates many lanes, and then steps them all.
"""

import functools
from collections.abc import Callable

import numpy as np

from leafwise.fitting.evaluators._block import RowBlock
from leafwise.fitting.evaluators._cost_function import CostFunction
from leafwise.fitting.evaluators._evaluator import is_native_off
from leafwise.fitting.evaluators._packed_step import layout_for, native_step, packed_step, xla_step
from leafwise.fitting.objectives import Objective
from leafwise.programs import (
    Faulty,
    Iterates,
    NativeIteration,
    XlaIteration,
    XlaProgram,
)
from leafwise.solvers import RUNNING, Array, Geometry, State, StoppingCriteria

BATCH_LANES = 504
"""How many lanes Python evaluates at once. Enough to hide the cost of a call, and few enough that
the state stays in a core's cache. With a power of two, all the rows of a matrix would compete for
one set of that cache: 2.6 times slower."""

MAX_NATIVE_SIZE = 12
"""Native code is written out in full, so it grows as the cube of the size."""

LEAST_XLA_LOOP_COORDINATES = 250_000
"""On a CPU, XLA's loop saves half a microsecond for each coordinate of each step. With this many in
all the rows, and twenty steps for each, that repays a few seconds of compilation."""

Observer = Callable[[Array, State], None]
"""Is shown the state after every step, in order, and the lane of each. A batch has none."""

Loop = Callable[[Iterates, Array], Array]
"""Takes these columns as far as it can, and gives those that wait for Python to evaluate them."""


class CompiledSteps:
    """Steps by the normal equations, in lanes that take a new fit as soon as one stops.

    Args:
        fits: How many the call has in all, or None if it is a single fit.
    """

    def __init__(
        self, objective: Objective, geometry: Geometry, criteria: StoppingCriteria, fits: int | None
    ) -> None:
        self._objective, self._size, self._fits = objective, len(geometry.lower), fits
        self._layout = layout = layout_for(self._size)
        self._constants = layout.constants(geometry, criteria)
        self._sources = layout.sources(geometry.held[:, 0])
        self._width = 1 if fits is None else BATCH_LANES
        step = None
        if self._size <= MAX_NATIVE_SIZE and not is_native_off():
            step = native_step(objective.kind, layout, is_wide=fits is not None)
        self._native = step if isinstance(step, NativeIteration) else None
        self._fault = step if isinstance(step, Faulty) else None

    def __call__(
        self,
        function: CostFunction,
        rows: Array,
        state: State,
        pause: Array,
        observe: Observer | None = None,
    ) -> State:
        """Step each lane until it stops, or its steps reach `pause`."""
        block = function.block
        packed, views = self._layout.pack(state, function.geometry_of(rows), pause)
        start = self._layout.start
        iterates = Iterates(
            states=packed,
            rows=np.ascontiguousarray(rows, np.int64),
            constants=self._constants,
            point=slice(start.trial.x, start.trial.x + self._size),
            dtype=block.dtype,
            settings=[
                np.array(x, block.evaluator.sum_dtype) for x in self._objective.normal_settings
            ],
            sources=self._sources,
            check=function.check_cancelled,
            observe=observe and (lambda lanes, packed: observe(lanes, self._layout.unpack(packed))),
        )
        self._iterate(function, iterates, views)
        if self._fault:
            block.evaluator.note(f"the solver ran through XLA, because {self._fault}")
        stepped: State = views._replace(
            trial=views.trial._replace(blocked=views.trial.blocked != 0)
        )
        return stepped

    def _iterate(self, function: CostFunction, iterates: Iterates, state: State) -> None:
        """`state` holds views of the iterates."""
        block, rows, pause = function.block, iterates.rows, iterates.states[-1]
        loops: dict[bool, Loop] = {}

        def in_loops(columns: Array) -> Array:
            left, guarded = [columns[:0]], block.is_guarded[rows[columns]]
            for is_guarded in (False, True):
                if (some := columns[guarded == is_guarded]).size:
                    if is_guarded not in loops:
                        loops[is_guarded] = self._loop(block, iterates, some, is_guarded)
                    left.append(loops[is_guarded](iterates, some))
            return np.concatenate(left)

        waiting = in_loops(np.flatnonzero(state.status == RUNNING))
        while waiting.size:
            lanes, waiting = waiting[: self._width], waiting[self._width :]
            x = state.trial.x[:, lanes].astype(iterates.dtype, order="C")
            found = function.bordered(rows[lanes], x).reshape(-1, len(lanes))
            stepper = self._native or xla_step(self._objective.kind, self._layout, self._width)
            stepper.step(iterates, lanes, np.ascontiguousarray(found.T))
            if iterates.observe:
                iterates.observe(lanes, iterates.states[:, lanes])
            going = (state.status[lanes] == RUNNING) & (state.steps[lanes] < pause[lanes])
            waiting = np.concatenate([in_loops(lanes[going]), waiting])

    def _loop(self, block: RowBlock, iterates: Iterates, columns: Array, is_guarded: bool) -> Loop:
        """The quickest way to evaluate and step columns like these."""
        formula = self._objective.normal_formula._replace(is_guarded=is_guarded)
        x = iterates.states[iterates.point, columns].astype(iterates.dtype)
        settings = (np.full(len(columns), value) for value in self._objective.normal_settings)
        program = block.program(formula, iterates.rows[columns], (x, *settings))
        code, data, native = program.code, block.data(formula, not program.why_xla), self._native
        if not isinstance(code, XlaProgram):
            return functools.partial(native.run, code.bind(data)) if native else _no_loop
        if (formula.reduction and not program.reduces) or not self._repays_a_loop(code):
            return _no_loop
        step = functools.partial(packed_step, self._objective.kind, self._layout)
        loop: XlaIteration = block.evaluator.cached(
            (code, self._fits is None),
            lambda: XlaIteration(code, step, data, iterates, is_batch=self._fits is not None),
        )
        return functools.partial(loop.run, data)

    def _repays_a_loop(self, program: XlaProgram) -> bool:
        """The solver needs true float64, and data on several devices have no one home for it."""
        if (device := program.blockwise.device) is None:
            return False
        if device.platform != "cpu":
            return bool(device.platform == "gpu")
        return not self._native and (self._fits or 1) * self._size >= LEAST_XLA_LOOP_COORDINATES


def _no_loop(iterates: Iterates, columns: Array) -> Array:
    return columns
