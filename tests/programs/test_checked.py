"""Native code gives what JAX gives, and a check against the reference notices when it does not."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend import core

from leafwise.programs import CheckedProgram, Faulty, Rehearsal, Role, Unsupported, _checked
from leafwise.programs._iterates import GOES_ON
from leafwise.programs.native._elementwise import ELEMENTWISE
from leafwise.programs.reference import _comparison, _interpreter, agrees

X = np.linspace(0.1, 9.9, 99)
ROW = np.zeros(1, int)


def checked(function, shared, lane):
    """The outputs for one lane, from a program that has passed its check."""
    trace = jax.make_jaxpr(function)(shared, lane)
    program = CheckedProgram(trace, [Role.SHARED, Role.LANE], [True] * len(trace.out_avals))
    program.check([shared], ROW, np.asarray(lane)[..., None])
    return [x[0] for x in program.bind([shared])(ROW, np.asarray(lane)[..., None])]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_what_cancels_in_numpy_cancels_exactly(dtype):
    def function(x, at):
        return (x / at, (1 - x / at) ** 0.3, jnp.sqrt(at * at - x * x), x * 3 - at * 3)

    x = X.astype(dtype)
    program = CheckedProgram(
        jax.make_jaxpr(function)(x, x[0]), [Role.SHARED, Role.LANE], [True] * 4
    )
    ones, *zeros = map(np.diagonal, program.bind([x])(np.zeros(len(x), int), x))
    np.testing.assert_array_equal(ones, 1)
    np.testing.assert_array_equal(zeros, 0)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u4", "i8", "u8"])
def test_integers_wrap_and_indices_are_clamped_as_in_xla(dtype):
    limits = np.iinfo(dtype)
    values = np.array([limits.min, limits.max, limits.max // 2 + 1, 0, 1, 2, 100], dtype)

    def function(k, a):
        return (
            jax.vmap(lambda k: lax.dynamic_slice(a, (k,), (1,))[0])(k),
            lax.dynamic_slice(a, (k[1],), (2,)),
            lax.dynamic_update_slice(a, -a[:2], (k[1],)),
            *(a.at[k].get(mode=mode) for mode in ("clip", "fill")),
            *(a.at[k].add(1.0, mode=mode) for mode in ("clip", "drop")),
            jnp.sum(jnp.broadcast_to(k[4], (300,)), dtype=dtype),
            *(f(k, dtype=dtype) for f in (jnp.sum, jnp.cumsum, jnp.prod)),
            *(k @ k, k**3, -k, k.max(), k.argmax(), k.astype("f4"), k.astype("i1")),
            (a * 1e19 - 2e19).astype(dtype),
            lax.iota(dtype, 300),
        )

    a = np.arange(1.0, 6)
    pairs = zip(checked(function, values, a), jax.jit(function)(values, a), strict=True)
    for number, (ours, theirs) in enumerate(pairs):
        np.testing.assert_array_equal(ours, theirs, err_msg=str(number), strict=True)


def test_zeros_keep_their_sign_and_their_nans():
    def function(x, zero):
        return 1 / (x * zero), 1 / (x + 0.0 - x), 1 / (0.0 - x * zero), x * 0.0, 0.0 / x, x - x

    x = np.array([-2, 2, 0, -0.0, np.inf, -np.inf, np.nan])
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(checked(function, x, 0.0), function(x, 0.0))


@pytest.mark.parametrize("name", ["exp", "copy", "jit", "input"])
def test_a_primitive_is_not_known_by_its_name(name):
    impostor = core.Primitive(name)
    impostor.def_abstract_eval(lambda x: x)
    with pytest.raises(Unsupported, match=f"uses the primitive {name}"):
        checked(lambda x, a: impostor.bind(a * x), X, 1.0)


def test_a_function_applied_by_index_is_not_taken_for_an_assignment():
    with pytest.raises(Unsupported, match=r"uses \.at\[.*apply"):
        checked(lambda x, a: (a * x).at[np.array([1, 2])].apply(jnp.sin), X, 1.0)


def test_jax_runs_an_equation_that_has_a_parameter_new_to_the_reference(monkeypatch):
    trace = jax.make_jaxpr(jnp.exp)(X)
    monkeypatch.setattr(_interpreter, "_in_jax", lambda *_: 2 * np.exp(X))
    assert agrees(trace, [X], [np.exp(X)], absorbs=False)
    monkeypatch.setitem(trace.eqns[0].params, "scale", 2)
    assert not agrees(trace, [X], [np.exp(X)], absorbs=False)


DELICATE = {
    "a sum that cancels": lambda x, a: jnp.sum((x - 5) * jnp.exp(-((x - 5) ** 2) / a)),
    "a difference that cancels": lambda x, a: jnp.exp(jnp.log(a * x)) - a * x,
    "a knife edge": lambda x, a: jnp.exp(jnp.log(a * x)) < a * x,
    "the root of rounding": lambda x, a: jnp.sqrt(jnp.exp(jnp.log(a * x)) - a * x),
    "a huge argument": lambda x, a: jnp.sin(jnp.exp(4 * a * x)),
    "subnormals": lambda x, a: jnp.log(jnp.exp(-80 * a * x)),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", DELICATE)
def test_rounding_raises_no_alarm(name, dtype):
    (found,) = checked(DELICATE[name], X.astype(dtype), dtype(1))
    assert found.size in (1, X.size)


SABOTAGE = {
    "in the ninth digit": ("sin", lambda _, x: ELEMENTWISE["cos"](_, x - np.pi / 2) * (1 + 1e-9)),
    "in the last place of a quotient": ("div", lambda _, x, y: x * (1 / y)),
    "hidden by a start of 1": ("pow", lambda _, x, y: x * y),
    "by an exception": ("sin", lambda _, x: 1 // 0),
}


@pytest.mark.parametrize("name", SABOTAGE)
def test_a_wrong_rule_is_noticed(name, monkeypatch):
    def function(x, a):
        return jnp.sin(a * x), x**a, x / (49 * a) == 1

    x = np.arange(50.0)
    checked(function, x, 1.0)
    monkeypatch.setitem(ELEMENTWISE, *SABOTAGE[name])
    with pytest.raises(Faulty, match="ZeroDivisionError" if "exception" in name else "disagreed"):
        checked(function, x, 1.0)


def test_nan_in_the_first_data_does_not_use_up_the_check(monkeypatch):
    monkeypatch.setitem(ELEMENTWISE, "sin", ELEMENTWISE["cos"])
    trace = jax.make_jaxpr(lambda x, a: jnp.sin(a * x))(X, 1.0)
    program, data = CheckedProgram(trace, [Role.ROW, Role.LANE], [True]), np.stack([X * np.nan, X])
    program.check([data], ROW, np.ones(1))
    with pytest.raises(Faulty):
        program.check([data], np.array([0, 0, 1]), np.ones(3))


def test_threads_share_one_check_and_all_hear_of_its_failure(monkeypatch):
    trace, start, calls = jax.make_jaxpr(jnp.sin)(1.0), threading.Barrier(4), []
    program = CheckedProgram(trace, [Role.LANE], [False])
    monkeypatch.setattr(_checked, "agrees", lambda *_, **__: calls.append(1))

    def use(_):
        start.wait()
        with pytest.raises(Faulty):
            program.check([], ROW, np.ones(1))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(use, range(4)))
    assert calls == [1]


@pytest.mark.parametrize("is_wide", [False, True])
def test_a_step_is_rehearsed_through_its_loops(is_wide, monkeypatch):
    def step(state, found, limit):
        state = lax.while_loop(lambda x: x[0] < limit[0], lambda x: x + 1 + jnp.sqrt(found), state)
        return jnp.append(state, jnp.array(GOES_ON))

    trace = jax.make_jaxpr(step)(np.ones(2), np.ones(2), np.ones(1))
    found = np.arange(1.0, 7).reshape(1, 3, 2)
    rehearsal = Rehearsal(trace, np.zeros((2, 3)), found, np.array([9.0]))
    assert _checked.checked_iteration(rehearsal, is_wide=is_wide)
    monkeypatch.setitem(ELEMENTWISE, "sqrt", ELEMENTWISE["abs"])
    with pytest.raises(Faulty, match="disagreed"):
        _checked.checked_iteration(rehearsal, is_wide=is_wide)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_long_sum_is_checked_by_xla_alone_unless_it_is_wrong(dtype, monkeypatch):
    def function(x, a):
        columns = jnp.stack([jnp.exp(-a * x * x), x]).astype(float)
        return columns @ columns.T

    x = np.linspace(-5, 5, _comparison.MAX_INTERPRETED, dtype=dtype)
    with monkeypatch.context() as patch:
        patch.setattr(_comparison, "Interpreter", None)
        checked(function, x, dtype(1))
    monkeypatch.setitem(ELEMENTWISE, "exp", ELEMENTWISE["expm1"])
    monkeypatch.setattr(_comparison, "MAX_NOISY_RUNS", 1)
    with pytest.raises(Faulty, match="disagreed"):
        checked(function, x, dtype(1))
