"""Compiled steps give what NumPy's give, and loops of them give what single steps do."""

import functools
import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw
from leafwise.fitting.evaluators import CompiledSteps, RowBlock, _compiled_steps, _packed_step
from leafwise.programs import (
    Iterates,
    NativeProgram,
    Role,
    Unsupported,
    XlaIteration,
    _xla_iteration,
)
from leafwise.programs._iterates import LOG_ENTRIES
from leafwise.programs.native import NativeIteration, _iteration, compile_iteration, find_processor
from leafwise.solvers import (
    RUNNING,
    Geometry,
    NormalEquations,
    Solver,
    Status,
    StoppingCriteria,
    SumOfSquares,
    begin,
)

T, LANES = np.linspace(0, 4, 20), 11
YS = np.random.default_rng(0).normal(2 * np.exp(-T) + 0.02, 0.05, (LANES, len(T)))
START = np.array([1.0, 3.0, 0.5])
CRITERIA = StoppingCriteria(1e-8, 100, 2.0**-52, 1e-300, 1e9)
NO, ALL = np.zeros((3, 1), bool), np.full((3, 1), np.inf)
GEOMETRY = Geometry(np.zeros((3, 1)), ALL, NO, NO + 2.0**-52, NO, ALL, ALL, ~NO, ~NO)
LAYOUT = _packed_step.layout_for(3)


def bordered(xp, x, y):
    amount, rate, floor = x[..., None]
    decay = xp.exp(-rate * T)
    columns = xp.stack([decay, -amount * T * decay, 1 + 0 * decay, amount * decay + floor - y])
    return (columns * columns[:, None]).sum(axis=-1)


def begun(pause=np.inf):
    packed, state = LAYOUT.pack(begin(np.tile(START[:, None], LANES), len(T) - 3), GEOMETRY, pause)
    point = slice(LAYOUT.start.trial.x, LAYOUT.start.trial.x + 3)
    constants, sources = LAYOUT.constants(GEOMETRY, CRITERIA), LAYOUT.sources(NO[:, 0])
    return Iterates(packed, np.arange(LANES), constants, point, packed.dtype, [], sources), state


def native(is_wide=True):
    return _packed_step.native_step(SumOfSquares(), LAYOUT, is_wide=is_wide)


@functools.cache
def kernel():
    trace = jax.make_jaxpr(lambda y, x: bordered(jnp, x, y))(YS[0], START)
    return NativeProgram(trace, [Role.ROW, Role.LANE], [False]).bind([YS])


def assert_steps_as_numpy_does(stepper):
    iterates, state = begun()
    expected = begin(state.x.copy(), len(T) - 3)
    for number in range(100):
        if (going := np.flatnonzero(state.status == RUNNING)).size:
            found = bordered(np, state.trial.x, YS).reshape(-1, LANES).T
            stepper.step(iterates, going, np.ascontiguousarray(found[going]))
        if number < 4:
            at = NormalEquations.quadratic(bordered(np, expected.trial.x, YS))
            with np.errstate(all="ignore"):
                expected = Solver(NormalEquations(), SumOfSquares()).advance(
                    expected, at, GEOMETRY, CRITERIA
                )
            np.testing.assert_allclose(state.trial.x, expected.trial.x, rtol=1e-9)
            np.testing.assert_allclose(state.region.radius, expected.region.radius, rtol=1e-9)
    assert (state.status == Status.CONVERGED).all()
    assert 0 < np.count_nonzero(state.x[2] == 0) < LANES


@pytest.mark.parametrize("is_wide", [False, True])
def test_the_native_step_is_numpys(is_wide):
    assert_steps_as_numpy_does(native(is_wide))


@pytest.mark.slow
def test_xlas_step_is_numpys():
    width = _compiled_steps.BATCH_LANES
    assert_steps_as_numpy_does(_packed_step.xla_step(SumOfSquares(), LAYOUT, width))


@pytest.mark.parametrize("cpu", ["haswell", "sandybridge", "x86-64"])
def test_the_native_step_is_right_on_narrower_processors(cpu):
    try:
        processor = find_processor(cpu)
    except Unsupported as reason:
        pytest.skip(str(reason))
    trace = _packed_step._rehearsal(SumOfSquares(), LAYOUT).closed
    code = compile_iteration(trace, processor, is_wide=True)
    assert_steps_as_numpy_does(NativeIteration(code, LAYOUT.lengths))


def test_the_loop_pauses_each_column_at_its_own_step_and_leaves_the_others():
    iterates, state = begun(np.arange(LANES) % 3 + 1)
    before = iterates.states.copy()
    assert not native().run(kernel(), iterates, np.arange(1, LANES)).size
    np.testing.assert_array_equal(state.steps[1:], iterates.states[-1, 1:])
    np.testing.assert_array_equal(iterates.states[:, 0], before[:, 0])


def test_neither_order_nor_interruptions_change_what_the_loop_gives(monkeypatch):
    (whole, state), (broken, _) = begun(), begun()
    native().run(kernel(), whole, np.arange(LANES))
    monkeypatch.setattr(_iteration, "SLICE_SECONDS", 1e-12)
    check = mock.Mock()
    native().run(kernel(), broken._replace(check=check), np.arange(LANES)[::-1])
    assert (state.status == Status.CONVERGED).all()
    assert check.call_count > state.steps.sum() / find_processor(None).width
    np.testing.assert_array_equal(whole.states, broken.states)


def test_the_loop_shows_every_step_though_they_outnumber_its_log():
    iterates, seen = begun()[0], []
    states = np.tile(iterates.states, 20)
    iterates = iterates._replace(
        states=states,
        rows=np.tile(iterates.rows, 20),
        observe=lambda lanes, found: seen.extend(
            zip(lanes, found[LAYOUT.start.steps], strict=True)
        ),
    )
    native().run(kernel(), iterates, np.arange(20 * LANES))
    steps = states[LAYOUT.start.steps].astype(int)
    assert len(seen) > 3 * LOG_ENTRIES
    assert sorted(seen) == [(lane, k) for lane, last in enumerate(steps) for k in range(last + 1)]


def test_the_loop_hears_of_a_cancellation_before_it_ends():
    iterates, state = begun()
    check = mock.Mock(side_effect=[None, KeyboardInterrupt])
    with pytest.raises(KeyboardInterrupt):
        native().run(kernel(), iterates._replace(check=check), np.arange(LANES))
    assert np.isfinite(state.at.cost).any()
    assert (state.status == RUNNING).all()


def test_no_pointer_is_passed_to_an_array_of_the_wrong_kind():
    iterates, columns = begun()[0], np.arange(2)
    for name in ("states", "rows", "constants", "sources"):
        array = getattr(iterates, name)
        for bad in (array.astype("f4"), array.repeat(2, axis=-1)[..., ::2], array[None]):
            with pytest.raises(ValueError, match="dense array"):
                native().run(kernel(), iterates._replace(**{name: bad}), columns)
    for name, shift in itertools.product(("rows", "sources"), (1, 2**40)):
        shifted = getattr(iterates, name) + shift
        with pytest.raises(IndexError, match=f"{name.title()} from 0 to"):
            native().run(kernel(), iterates._replace(**{name: shifted}), columns)
    for bad in ([0, LANES], [-1, 0]):
        with pytest.raises(IndexError, match="Columns from 0 to 10"):
            native().step(iterates, np.array(bad), np.zeros((2, 16)))
    with pytest.raises(ValueError, match="dense array"):
        native().step(iterates, columns, np.zeros((1, 16)))


def decay(p, y):
    return p[0] * jnp.exp(-p[1] * T.astype(y.dtype)) + p[2] - y


def spreading(p, y):
    """Its slope is 0 times infinity at the first point, and infinite on a bound."""
    return p[0] * jnp.exp(-p[1] * T) + jnp.sqrt(p[2] * T) - y


def objective(p, y):
    return 200 * jnp.sum(decay(p, y) ** 2)


def batch(function=decay, ys=YS, start=START, params=None, call=lw.fit, **options):
    return call(function, start, params, args=(ys,), in_axes=(None, 0), **options)


POSITIVE = {"": lw.Bounds(0)}
FITS = {
    "robust": lambda: batch(loss="cauchy", loss_scale=0.05),
    "omitted": lambda: batch(ys=np.where(YS < 0, np.nan, YS), nan_policy="omit"),
    "float32": lambda: batch(ys=YS.astype("f4"), start=START.astype("f4")),
    "bounds": lambda: batch(params=POSITIVE),
    "a bijector": lambda: batch(params={"": lw.Exp()}, ys=YS + 0.2),
    "not finite": lambda: batch(spreading, YS - 0.1, params=POSITIVE),
    "a likelihood": lambda: batch(objective, call=lw.minimize),
    "a likelihood in float32": lambda: batch(
        objective, YS.astype("f4"), START.astype("f4"), call=lw.minimize
    ),
    "one fit": lambda: lw.fit(decay, START, args=(YS[0],)),
}


def without_loops():
    return mock.patch.object(CompiledSteps, "_loop", return_value=_compiled_steps._no_loop)


def counting(kind, name):
    return mock.patch.object(kind, name, autospec=True, side_effect=getattr(kind, name))


@pytest.mark.parametrize("case", FITS)
def test_the_native_loop_gives_exactly_what_single_steps_do(case):
    with without_loops():
        expected = FITS[case]()
    with counting(NativeIteration, "run") as loop, counting(NativeIteration, "step") as step:
        result = FITS[case]()
    assert loop.called
    assert step.called == (case == "not finite")
    assert np.all(result.success)
    np.testing.assert_array_equal(result.model, expected.model)
    np.testing.assert_array_equal(result.steps, expected.steps)


def test_the_native_loop_keeps_the_history_that_single_steps_do():
    with without_loops():
        expected = FITS["one fit"]().history
    np.testing.assert_equal(dict(FITS["one fit"]().history), dict(expected))


def test_the_native_loop_leaves_a_held_coordinate_out():
    result = batch()
    with counting(NativeIteration, "run") as loop:
        found = result.profile("[1]")
    assert (loop.call_args.args[2].sources == -1).sum() == 25 - 9
    with without_loops():
        np.testing.assert_array_equal(found, batch().profile("[1]"))


@pytest.fixture
def by_xla_loops(monkeypatch):
    """With few lanes and little room, so that lanes are refilled and rows come in pieces."""
    monkeypatch.setenv("LEAFWISE_NATIVE", "off")
    monkeypatch.setattr(CompiledSteps, "_repays_a_loop", lambda *_: True)
    monkeypatch.setattr(_xla_iteration, "CPU_LANES", 3)
    monkeypatch.setattr(_xla_iteration, "MOST_COLUMNS", 7)


@pytest.mark.slow
def test_xlas_loop_makes_no_more_calls_or_transfers_for_more_steps(by_xla_loops, monkeypatch):
    calls = []

    def one_slice(*_):
        calls.append("call")
        yield 10**6

    monkeypatch.setattr(_xla_iteration, "slices", one_slice)

    def counted(tolerance):
        calls.clear()
        with counting(RowBlock, "run") as evaluation, counting(XlaIteration, "_placed") as transfer:
            result = batch(ys=YS + 0.2, params=POSITIVE, tolerance=tolerance)
        return result, (len(calls), evaluation.call_count, transfer.call_count)

    counted(0.5)
    (rough, few), (exact, many) = counted(0.5), counted(1e-7)
    assert np.all(exact.steps > rough.steps)
    assert few == many == (2, 0, 2)
    monkeypatch.delenv("LEAFWISE_NATIVE")
    expected = batch(ys=YS + 0.2, params=POSITIVE, tolerance=1e-7)
    np.testing.assert_allclose(exact.model, expected.model, rtol=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in FITS if case != "one fit"])
def test_xlas_loop_gives_what_single_steps_do(case, by_xla_loops):
    with counting(XlaIteration, "run") as loop:
        result = FITS[case]()
    with without_loops():
        expected = FITS[case]()
    assert loop.called
    assert np.all(result.success)
    assert np.all(np.abs(result.model - expected.model) <= np.fmax(0.02 * expected.errors[""], 0))


@pytest.mark.slow
def test_xlas_loop_takes_a_single_fit_as_it_would_on_an_accelerator(by_xla_loops):
    with counting(XlaIteration, "run") as loop:
        result = lw.minimize(objective, START, args=(YS[0],))
    assert loop.call_count == 1
    np.testing.assert_array_equal(result.history["step"], 1 + np.arange(result.steps))
    np.testing.assert_allclose(result.model, lw.fit(decay, START, args=(YS[0],)).model, rtol=1e-5)


@pytest.mark.parametrize(
    ("platform", "fits", "repays"),
    [("gpu", None, True), ("cpu", None, False), ("cpu", 100, False), ("cpu", 10**6, True)],
)
def test_xlas_loop_is_for_many_rows_or_an_accelerator(platform, fits, repays, monkeypatch):
    monkeypatch.setenv("LEAFWISE_NATIVE", "off")
    program = mock.Mock(**{"blockwise.device.platform": platform})
    assert CompiledSteps(mock.Mock(), GEOMETRY, CRITERIA, fits)._repays_a_loop(program) == repays
