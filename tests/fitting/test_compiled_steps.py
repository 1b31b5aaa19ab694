"""The solver's step gives the same in NumPy, by XLA and as native code."""

import functools

import jax
import numpy as np
import pytest

from leafwise.fitting.drivers import _compiled_steps, _stepping
from leafwise.programs import Unsupported
from leafwise.programs.native import InPlaceProgram, compile_in_place, find_processor
from leafwise.solvers import (
    RUNNING,
    Geometry,
    Normal,
    Solver,
    Status,
    StoppingCriteria,
    SumOfSquares,
    begin,
    choose,
)

T, LANES = np.linspace(0, 4, 20), 11
YS = np.random.default_rng(0).normal(2 * np.exp(-T) + 0.02, 0.05, (LANES, len(T)))
LIMITS = StoppingCriteria(1e-8, 100, 2.0**-52, 1e-300, 1e9)
NO, ALL = np.zeros((3, 1), bool), np.full((3, 1), np.inf)
GEOMETRY = Geometry(np.zeros((3, 1)), ALL, NO, NO + 2.0**-52, NO, ALL, ALL, ~NO, ~NO)


def bordered(lanes, x):
    amount, rate, floor = x[..., None]
    decay = np.exp(-rate * T)
    columns = np.stack(
        [decay, -amount * T * decay, 1 + 0 * decay, amount * decay + floor - YS[lanes]]
    )
    return np.einsum("ilp,jlp->ijl", columns, columns)


def stepped(steps, width=None):
    state, pause = begin(np.tile([[1.0], [3.0], [0.5]], LANES), len(T) - 3), np.full(LANES, steps)
    if width:
        compiled = _stepping.CompiledSteps(SumOfSquares(), GEOMETRY, LIMITS, np.dtype(float), width)
        return compiled(bordered, state, pause)
    with np.errstate(all="ignore"):
        solver = Solver(Normal(), SumOfSquares())
        while (is_going := (state.status == RUNNING) & (state.steps < pause)).any():
            found = Normal.quadratic(bordered(np.arange(LANES), state.trial.x))
            new = solver.advance(state, found, GEOMETRY, LIMITS)
            state = new if is_going.all() else choose(is_going, new, state)
    return state


def assert_as_in_numpy(width):
    early, expected = stepped(3, width), stepped(3)
    np.testing.assert_allclose(early.trial.x, expected.trial.x, rtol=1e-9)
    np.testing.assert_allclose(early.region.radius, expected.region.radius, rtol=1e-9)
    ended, expected = stepped(100, width), stepped(100)
    assert (ended.status == Status.CONVERGED).all()
    assert 0 < np.count_nonzero(ended.x[2] == 0) < LANES
    np.testing.assert_allclose(ended.x, expected.x, rtol=1e-7)


@pytest.mark.parametrize("native", ["on", "off"])
@pytest.mark.parametrize("width", [1, 5])
def test_lanes_that_are_refilled_step_as_numpy_does(native, width, monkeypatch):
    monkeypatch.setenv("LEAFWISE_NATIVE", native)
    assert_as_in_numpy(width)


@pytest.mark.parametrize("cpu", ["haswell", "sandybridge", "x86-64"])
def test_the_native_step_is_right_on_narrower_processors(cpu, monkeypatch):
    try:
        processor = find_processor(cpu)
    except Unsupported as reason:
        pytest.skip(str(reason))
    layout = _compiled_steps.layout_for(3)
    advance = functools.partial(_compiled_steps._advance, SumOfSquares(), layout)
    trace = jax.make_jaxpr(advance)(*map(np.zeros, layout.lengths))
    program = InPlaceProgram(compile_in_place(trace, processor, is_wide=True), layout.lengths)
    monkeypatch.setattr(_stepping, "native_step", lambda *_, **__: program)
    assert_as_in_numpy(5)


def test_no_pointer_is_passed_to_an_array_of_the_wrong_kind():
    layout = _compiled_steps.layout_for(3)
    step = _compiled_steps.native_step(SumOfSquares(), layout, is_wide=False)
    state, each, shared = layout.lengths
    good = [np.zeros((2, state)), np.arange(2), np.zeros((each, 2)), np.zeros(shared)]
    for place, array in enumerate(good):
        for bad in (array.astype("f4"), array.repeat(2, axis=-1)[..., ::2], array[..., None]):
            with pytest.raises(ValueError, match="dense array"):
                step(*good[:place], bad, *good[place + 1 :])
    for rows in ([0, 2], [-1, 0]):
        with pytest.raises(IndexError, match="Rows from 0 to 1"):
            step(good[0], np.array(rows), *good[2:])
