"""Fits inside programs. Each new problem compiles a whole loop, so most of these are slow."""

import jax
import jax.numpy as jnp
import nist
import numpy as np
import pytest
from advice import refusal
from jax.flatten_util import ravel_pytree
from scipy.optimize import least_squares

import leafwise as lw

X = np.linspace(0, 4, 12)
START = {"floor": 0.1, "height": 1.0, "rate": 1.0, "tilt": 0.05}
FREE = {"floor": lw.Bounds(0), "height": None, "rate": lw.Exp()}


def noise(size, count=12, seed=0):
    return np.random.default_rng(seed).normal(0, size, count)


DECAY = 3 * np.exp(-0.7 * X)
DATA = {
    "small residuals": DECAY + 0.5 + noise(0.01),
    "large residuals": DECAY + 1.5 + np.cos(5 * X),
    "a bound active": DECAY - 0.3 + noise(0.2),
}
Y = DATA["small residuals"]


def decay(m, y):
    return m["floor"] + m["height"] * jnp.exp(-m["rate"] * X) + m["tilt"] * X - y


def outcome(method, y, tilt, power, **options):
    """The free values and the cost, given data, a fixed leaf and a closed-over value."""
    found = method(
        lambda m, y: decay(m, y) * (1 + X) ** power,
        START | {"tilt": tilt},
        FREE,
        args=(y,),
        **options,
    )
    return jnp.array([*(found.model[name] for name in FREE), found.cost])


def solved(*inputs):
    return outcome(lw.solve, *inputs)


def fitted(*inputs):
    return np.asarray(outcome(lw.fit, *inputs, tolerance=1e-12, errors=False))


def differences(function, *inputs, step=1e-5):
    """The Jacobian by central differences, with a column for each entry of the inputs."""
    flat, rebuild = ravel_pytree(inputs)
    columns = [
        (function(*rebuild(flat + change)) - function(*rebuild(flat - change))) / (2 * step)
        for change in step * np.eye(len(flat))
    ]
    return np.stack(columns, axis=-1)


backward = jax.jit(lambda *inputs: jnp.column_stack(jax.jacrev(solved, (0, 1, 2))(*inputs)))
forward = jax.jit(lambda *inputs: jnp.column_stack(jax.jacfwd(solved, (0, 1, 2))(*inputs)))
MODES = [pytest.param(backward, id="back"), pytest.param(forward, id="on", marks=pytest.mark.slow)]


@pytest.mark.parametrize("case", DATA)
def test_the_solution_is_scipys(case):
    def plain(p):
        return p[0] + p[1] * np.exp(-p[2] * X) + 0.05 * X - DATA[case]

    bounds, tight = ([0, -np.inf, 0], np.inf), dict.fromkeys(("xtol", "ftol", "gtol"), 1e-15)
    expected = least_squares(plain, [0.1, 1, 1], "3-point", bounds, **tight)
    found = lw.solve(decay, START, FREE, args=(DATA[case],))
    assert (found.success, found.status) == (True, lw.Status.CONVERGED)
    np.testing.assert_allclose([found.model[n] for n in FREE], expected.x, rtol=1e-6, atol=1e-12)
    assert found.cost == pytest.approx(2 * expected.cost, rel=1e-10)
    assert found.model["tilt"] == 0.05


@pytest.mark.slow
@pytest.mark.parametrize("jacobian", MODES)
@pytest.mark.parametrize("case", DATA)
def test_derivatives_by_data_fixed_leaves_and_closures_match_differences(case, jacobian):
    inputs = DATA[case], 0.05, 0.3
    found = jacobian(*inputs)
    np.testing.assert_allclose(found, differences(fitted, *inputs), rtol=1e-5, atol=1e-7)
    assert (found[0] == 0).all() == (case == "a bound active")


@pytest.mark.slow
def test_the_large_residuals_here_are_beyond_gauss_newton():
    y = DATA["large residuals"]
    _, height, rate, _ = fitted(y, 0.05, 0.0)
    columns = np.column_stack([X**0, np.exp(-rate * X), -height * X * np.exp(-rate * X)])
    found = backward(y, 0.05, 0.0)[:3, :-2]
    assert np.abs(found - np.linalg.pinv(columns)).max() > 0.05 * np.abs(found).max()


@pytest.mark.parametrize("jacobian", MODES)
def test_a_fit_that_failed_has_nan_derivatives(jacobian):
    assert np.isnan(jacobian(np.where(X == 0, np.nan, Y), 0.05, 0.3)).all()


def test_failure_is_a_status_and_neither_an_error_nor_a_warning():
    short = lw.solve(decay, START, FREE, args=(Y,), max_steps=1)
    assert (short.success, short.status) == (False, lw.Status.MAX_STEPS)
    assert short.cost == pytest.approx(np.sum(decay(short.model, Y) ** 2))
    missing = lw.solve(decay, START, FREE, args=(Y * np.nan,))
    assert (missing.success, missing.status) == (False, lw.Status.NON_FINITE)
    assert missing.model == START


@pytest.mark.slow
def test_a_second_call_sees_a_reassigned_closure():
    def residuals(m):
        return decay(m, y)

    y = Y
    first = lw.solve(residuals, START, FREE)
    y = Y + 1
    assert lw.solve(residuals, START, FREE).model["floor"] == pytest.approx(
        first.model["floor"] + 1
    )


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.grad])
@pytest.mark.parametrize("method", [lw.fit, lw.minimize])
def test_a_fit_under_a_transformation_points_to_solve(method, transform):
    for call in (
        lambda y: method(lambda m, y: jnp.sum(m - y), 0.0, args=(y,)).cost,
        lambda y: method(lambda m: jnp.sum(m - y), 0.0).cost,
        lambda y: method(lambda m: jnp.sum(m), y).cost,
    ):
        refusal(lambda call=call: transform(call)(Y), "leafwise.solve")


@pytest.mark.parametrize(
    ("model", "options", "advice"),
    [
        (START, {"max_steps": -1}, "Pass a whole number"),
        (START, {"tolerance": 0}, "Pass a positive"),
        (START | {"rate": -1.0}, {}, "'rate' starts at -1.0"),
        (START | {"height": np.ones(5001)}, {"args": ()}, "of them in 'height'"),
    ],
)
def test_bad_input_is_refused_under_jit_too(model, options, advice):
    def call():
        return lw.solve(lambda m: m["height"] + m["rate"], model, FREE, **options)

    refusal(call, advice)
    refusal(jax.jit(call), advice)


@pytest.mark.slow
def test_rows_under_vmap_end_apart_and_a_masked_failure_spoils_no_gradient():
    rows = np.stack([*DATA.values(), Y * np.nan, Y])
    rates = np.array([1.0, 1.0, 1.0, 1.0, -1.0])

    def total(rows):
        found = jax.vmap(lambda y, rate: lw.solve(decay, START | {"rate": rate}, FREE, args=(y,)))(
            rows, rates
        )
        return jnp.where(found.success, found.model["rate"], 0).sum(), found

    gradient, found = jax.grad(total, has_aux=True)(rows)
    assert found.status.tolist() == [0, 0, 0, lw.Status.NON_FINITE, lw.Status.INVALID_START]
    for row, y in enumerate(DATA.values()):
        assert found.model["rate"][row] == pytest.approx(fitted(y, 0.05, 0.0)[2], rel=1e-7)
        expected = differences(lambda y: fitted(y, 0.05, 0.0)[2], y)
        np.testing.assert_allclose(gradient[row], expected, rtol=1e-5, atol=1e-7)
    assert (gradient[3:] == 0).all()


@pytest.mark.slow
def test_a_scan_starts_each_fit_from_the_last_and_can_be_differentiated():
    rows = np.stack(list(DATA.values()))

    def rates(tilt):
        def follow(model, y):
            model = lw.solve(decay, model, FREE, args=(y,)).model
            return model, model["rate"]

        return jax.lax.scan(follow, lw.as_arrays(START | {"tilt": tilt}), rows)[1]

    def expected(tilt):
        return np.array([fitted(y, tilt, 0.0)[2] for y in rows])

    slopes, found = jax.jacrev(lambda tilt: (rates(tilt),) * 2, has_aux=True)(0.05)
    np.testing.assert_allclose(found, expected(0.05), rtol=1e-7)
    np.testing.assert_allclose(slopes, differences(expected, 0.05)[:, 0], rtol=1e-5)


@pytest.mark.slow
def test_second_derivatives_match_differences_of_the_first():
    y = DATA["large residuals"]
    found = jax.jit(jax.hessian(lambda tilt: solved(y, tilt, 0.3)))(0.05)
    # Differences magnify what the tolerance leaves, so the reference is solved more tightly.
    first = jax.jit(jax.jacrev(lambda tilt: outcome(lw.solve, y, tilt, 0.3, tolerance=1e-12)))
    np.testing.assert_allclose(found, differences(first, 0.05, step=1e-4)[:, 0], rtol=1e-4)


@pytest.mark.slow
def test_ties_whole_leaf_bijectors_and_partly_free_leaves_are_differentiated():
    shapes = np.stack([np.exp(-X), X / 4, np.cos(X)])
    y = np.array([0.5, 0.3, 0.2]) @ shapes * 2 + 0.4 + noise(0.05)

    def values(method, pinned, ratio):
        model = {"mix": np.ones(3) / 3, "line": jnp.array([pinned, 1.0]), "offset": 0.0}
        tied = {"offset": lambda m: ratio * m["line"][1]}
        p = lw.Parameterization(model, {"mix": lw.Simplex(), "line[1]": None}, tied=tied)
        found = method(
            lambda m: m["line"][1] * m["mix"] @ shapes + m["line"][0] * X + m["offset"] - y,
            model,
            p,
        )
        return ravel_pytree(found.model)[0]

    found = jax.jacrev(lambda *inputs: values(lw.solve, *inputs), (0, 1))(0.01, 0.2)
    expected = differences(lambda *inputs: values(lw.fit, *inputs), 0.01, 0.2, step=1e-4)
    np.testing.assert_allclose(np.column_stack(found), expected, rtol=1e-4, atol=1e-6)


@pytest.mark.slow
def test_the_start_has_no_effect_and_an_unfinished_fit_no_derivative():
    def rate(start, y, max_steps=None):
        found = lw.solve(decay, START | {"rate": start}, FREE, args=(y,), max_steps=max_steps)
        return found.model["rate"]

    assert jax.grad(rate)(2.0, Y) == 0
    assert np.isnan(jax.grad(rate, 1)(2.0, Y, 1)).all()


@pytest.mark.slow
def test_only_what_the_data_determine_has_a_derivative():
    def parts(y):
        a, b, c = lw.solve(lambda p: p[0] * p[1] * X + p[2] - y, np.ones(3)).model
        return jnp.array([a, a * b, c])

    found = jax.jacrev(parts)(2 * X + noise(0.1))
    assert np.isnan(found[0]).all()
    np.testing.assert_allclose(found[1:], np.linalg.pinv(np.column_stack([X, X**0])), atol=1e-7)


@pytest.mark.slow
def test_float32_and_complex_data():
    x = X.astype("f4")

    def amplitude(y):
        found = lw.solve(lambda a, y: a * jnp.exp(1j * x) - y, np.float32(1), args=(y,))
        return found.model, found.success

    y = (2 * np.exp(1j * X) + noise(0.1)).astype("c8")
    with jax.enable_x64(False):
        (found, success), slopes = jax.value_and_grad(amplitude, has_aux=True)(y)
    assert (success, found.dtype) == (True, np.float32)
    assert found == pytest.approx(np.mean(y * np.exp(-1j * X)).real, rel=1e-5)
    np.testing.assert_allclose(slopes, np.exp(-1j * X) / len(X), atol=1e-6)


@pytest.mark.slow
def test_a_function_with_only_a_forward_derivative():
    def power(base):
        return jax.lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[1] * base), (0, 1.0))[
            1
        ]

    def root(y):
        return lw.solve(lambda m: power(m) - y, 1.0).model

    assert jax.value_and_grad(root)(8.0) == pytest.approx((2, 1 / 12))


@pytest.mark.slow
def test_a_function_without_a_second_derivative_is_solved_but_not_differentiated():
    @jax.custom_jvp
    def sine(x):
        return jnp.sin(x)

    @sine.defjvp
    def _(primals, tangents):
        slope = jax.pure_callback(np.cos, primals[0], primals[0], vmap_method="expand_dims")
        return sine(primals[0]), slope * tangents[0]

    def angle(y):
        return lw.solve(lambda m, y: sine(m) - y, 0.1, args=(y,)).model

    assert angle(0.5) == pytest.approx(np.pi / 6)
    refusal(lambda: jax.grad(angle)(0.5), "fit needs only one")


@pytest.mark.slow
def test_an_exported_batch_recovers_from_starts_that_each_need_a_restart():
    t, truth = np.linspace(0, 8, 40), np.array([2, 3, 0.3, 2])

    def two_decays(p, y):
        return p[0] * jnp.exp(-p[2] * t) + p[1] * jnp.exp(-p[3] * t) - y

    y = two_decays(truth, noise(0.002, 40))
    starts = {
        "equal": [1, 1, 1, 1],
        "zeros": [0, 0, 0, 0],
        "the wrong unit": [1, 1, 1e6, 1e7],
        "one dies on its bound": [20, 0.01, 2, 0.001],
    }
    starts = np.array(list(starts.values()))
    batch = jax.jit(jax.vmap(lambda p: lw.solve(two_decays, p, {"": lw.Bounds(0)}, args=(y,))[1:]))
    success, _, cost = jax.export.export(batch)(starts).call(starts)
    assert success.all()
    np.testing.assert_allclose(
        cost, 2 * least_squares(two_decays, truth, args=(y,)).cost, rtol=1e-6
    )


@pytest.mark.slow
def test_a_maximum_is_left_where_the_jacobian_does_not_vanish():
    found = lw.solve(lambda angle: jnp.array([jnp.cos(angle) + 2, jnp.sin(angle)]), 0.0)
    assert (found.success, found.cost) == (True, pytest.approx(1, abs=1e-3))  # from 9


@pytest.mark.slow
def test_a_minimum_where_the_jacobian_vanishes_is_found_and_differentiated():
    def place(y):
        found = lw.solve(lambda m: (m - y) ** 2 + 1, 0.3)
        return found.model, found.success

    (found, success), slope = jax.value_and_grad(place, has_aux=True)(2.0)
    assert (success, found, slope) == (True, pytest.approx(2, abs=0.01), pytest.approx(1))


@pytest.mark.slow
def test_running_off_to_infinity_is_no_success():
    found = lw.solve(lambda m: jnp.exp(-m) + np.array([1.0, 2.0]), 0.0)
    assert not found.success


@pytest.mark.slow
@pytest.mark.parametrize(("power", "side"), [(0.5, 1), (0.25, -1)])
def test_a_minimum_on_a_bound_where_the_slope_is_infinite(power, side):
    free = {"[0]": lw.Bounds(0) if side > 0 else lw.Bounds(-np.inf, 0), "[1]": None}

    def offset(y):
        found = lw.solve(
            lambda m: (side * m[0]) ** power * np.sqrt(X) + m[1] - y, (float(side), 0.0), free
        )
        return found.model[1], found

    y = noise(0.1) - 0.1 * X
    slopes, found = jax.grad(offset, has_aux=True)(y)
    assert (found.success, *found.model) == (True, 0, pytest.approx(y.mean()))
    np.testing.assert_allclose(slopes, 1 / len(X))


@pytest.mark.slow
def test_squares_that_leave_the_range_change_nothing():
    def rate(size):
        start, y = np.array([size, 1.0]), size * (DECAY + noise(0.02))
        found = lw.solve(lambda p, y: p[0] * jnp.exp(-p[1] * X) - y, start, args=(y,))
        assert found.success
        return float(found.model[1])

    assert [rate(1e-170), rate(1e170)] == pytest.approx([rate(1.0)] * 2, rel=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize("name", nist.cases("Hahn1", "MGH10", "Thurber"))
def test_hard_certified_problems_reach_their_digits(name):
    problem = nist.read(name)
    for start in problem.starts:
        found = lw.solve(problem.residuals, start, args=problem.args)
        assert found.success
        assert nist.digits(found.model, problem.values) >= 6
