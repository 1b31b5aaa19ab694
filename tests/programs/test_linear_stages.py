"""Convolutions, matrices, running sums and tables, in native code and through XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.signal
import scipy.special
from jax import lax
from jax.scipy import special
from jax.scipy.ndimage import map_coordinates

import leafwise as lw
from leafwise import shapes
from leafwise.programs import CheckedProgram
from leafwise.programs._convolutions import with_fast_convolutions
from leafwise.programs.native import NativeProgram, Role, Unsupported

pytest.importorskip("llvmlite")

RNG = np.random.default_rng(0)
T = np.linspace(0, 5, 101)
RESPONSE = np.exp(-(np.linspace(-2, 3, 19) ** 2))
MATRIX, IMAGE = RNG.uniform(size=(101, 101)), RNG.uniform(size=(12, 11))
START = np.array([1.3, 0.8, 0.21])


def native(function, *arrays, cpu=None):
    trace = jax.make_jaxpr(function)(*arrays)
    arguments = trace, [Role.SHARED] * len(arrays), [True] * len(trace.out_avals)
    program = NativeProgram(*arguments, cpu) if cpu else CheckedProgram(*arguments)
    if not cpu:
        program.check(arrays, np.zeros(1, int))
    return program.bind(arrays)(np.zeros(2, int))[0][1]  # the second lane reuses the buffers


def rewritten(function, *arrays):
    closed = jax.make_jaxpr(function)(*arrays)
    jaxpr = with_fast_convolutions(closed.jaxpr)
    assert "conv_general_dilated" not in str(jaxpr)
    return jax.jit(lambda *x: jax.core.eval_jaxpr(jaxpr, closed.consts, *x))(*arrays)[0]


def decay(p):
    return p[0] * jnp.exp(-p[1] * T)


MODELS = {
    "fixed kernel": lambda p: jnp.convolve(decay(p), RESPONSE, "same") + p[2],
    "free kernel": lambda p: jnp.convolve(decay(p), jnp.exp(-T / p[2]))[:101],
    "twice": lambda p: jnp.convolve(jnp.cumsum(decay(p)), RESPONSE ** p[2], "same"),
    "matrix": lambda p: MATRIX @ decay(p) + p[2],
    "mask": lambda p: (MATRIX > 0.5) @ decay(p) + p[2],
    "scaled matrix": lambda p: decay(p) @ (MATRIX + p[2]),
    "delay": lambda p: jnp.convolve(jnp.interp(T - p[2], T, MATRIX[0]), decay(p))[:101] + 1,
    "free table": lambda p: jnp.interp(T * 0.9, T + p[2], decay(p)),
    "short table": lambda p: jnp.cumsum(decay(p)[:20])[(T * 3 + p[2]).astype(int)] + p[2],
    "image": lambda p: p[0] * map_coordinates(IMAGE, [T * p[1], 2 * T + p[2]], 1, "nearest"),
    "special": lambda p: special.gammaln(decay(p) + p[2]) ** 2 + special.i0e(20 * decay(p)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_first_and_second_derivatives_pass_through(name):
    model, counts = MODELS[name], RNG.poisson(3, 101).astype(float)

    def cost(p):
        return jnp.sum(model(p) - special.xlogy(counts, model(p)))

    def both(p, eye):
        return [jax.vmap(jax.linearize(f, p)[1])(eye) for f in (model, jax.grad(cost))]

    closed = jax.make_jaxpr(both)(START, np.eye(3))
    program = CheckedProgram(closed, [Role.SHARED, Role.IDENTITY], [True, False])
    program.check([START], np.zeros(1, int))
    columns, hessian = program.bind([START])(np.zeros(1, int))
    quickly = {"xla_backend_optimization_level": 0}
    expected = jax.jit(both, compiler_options=quickly)(START, np.eye(3))
    for found, right in zip((columns[0], hessian[..., 0]), expected, strict=True):
        np.testing.assert_allclose(found, right, 1e-9, 1e-12 * np.abs(right).max())


@pytest.mark.parametrize("run", [native, rewritten])
@pytest.mark.parametrize(
    ("points", "taps", "mode"),
    [(1, 1, "full"), (70, 3, "same"), (65, 20, "valid"), (130, 130, "full"), (700, 600, "same")],
)
def test_a_convolution_is_numpys_even_in_where_it_is_nan(run, points, taps, mode):
    x, kernel = RNG.normal(size=(2, 4, max(points, taps)))
    x, kernel = x[:, :points], kernel[:, :taps]
    x[1, points // 8], kernel[2, -1] = np.nan, np.nan
    x[3, : points // 2], kernel[3, 1 + taps // 2 :] = 0, 0
    found = run(jax.vmap(lambda a, b: jnp.convolve(a, b, mode)), x, kernel)
    expected = [np.convolve(a, b, mode) for a, b in zip(x, kernel, strict=True)]
    np.testing.assert_allclose(found, expected, atol=1e-11)


@pytest.mark.parametrize("run", [native, rewritten])
@pytest.mark.parametrize("groups", ["feature_group_count", "batch_group_count"])
def test_strides_groups_and_any_padding_are_honoured(run, groups):
    def function(x, kernel):
        numbers = "WCN", "IWO", "CNW"
        return lax.conv_general_dilated(
            x, kernel, [3], [(-2, 90)], dimension_numbers=numbers, **{groups: 2}
        )

    x = RNG.normal(size=(80, 2 if groups.startswith("feature") else 1, 4))
    kernel = RNG.normal(size=(1, 11, 4))
    np.testing.assert_allclose(run(function, x, kernel), function(x, kernel), atol=1e-12)


@pytest.mark.parametrize("side", [2, 6])
def test_xla_convolves_images_each_with_its_own_kernel(side):
    images, kernels = RNG.normal(size=(2, 9, 8)), RNG.normal(size=(2, side, side))
    found = rewritten(jax.vmap(jax.scipy.signal.convolve2d), images, kernels)
    expected = list(map(scipy.signal.convolve2d, images, kernels))
    np.testing.assert_allclose(found, expected, atol=1e-12)


@pytest.mark.parametrize(("cpu", "dtype"), [(None, "f4"), ("haswell", "f8"), ("x86-64", "f8")])
def test_other_widths_give_the_same(cpu, dtype):
    def function(xp, x, matrix):
        return xp.convolve(xp.cumsum(matrix @ x), x[:30])[:67] @ matrix

    arrays = T.astype(dtype), MATRIX[:67].astype(dtype)
    try:
        found = native(lambda *x: function(jnp, *x), *arrays, cpu=cpu)
    except Unsupported as reason:
        if "cannot run code for" not in str(reason):
            raise
        pytest.skip(str(reason))
    np.testing.assert_allclose(found, function(np, *arrays), 100 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    "function",
    [
        lambda at, table: jnp.interp(at, T, table),
        lambda at, table: jnp.interp(T, at, jnp.exp(table)),
        lambda at, table: jnp.exp(table)[at.astype(int)],
        lambda at, table: table.at[at.astype(int)].add(T),
        lambda at, table: table.at[at.astype(int)].add(T, mode="clip"),
        lambda at, table: map_coordinates(jnp.exp(table), [at], 0),
    ],
)
def test_a_look_up_stays_inside_its_table_wherever_it_points(function):
    at = np.resize([np.nan, np.inf, -np.inf, 1e300, -1e18, 2.0**31, -1, 101, 100, 3.3, -0.0], 101)
    expected = jax.jit(function)(at, MATRIX[0])
    np.testing.assert_allclose(native(function, at, MATRIX[0]), expected, 1e-13)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (special.digamma, scipy.special.psi),
        (lambda x: lax.polygamma(1.0, x), lambda x: scipy.special.polygamma(1, x)),
        (special.i0e, scipy.special.i0e),
        (special.i1e, scipy.special.i1e),
    ],
)
def test_special_functions_are_scipys(ours, theirs):
    x = np.concatenate(
        [np.geomspace(1e-30, 1e30, 99), np.arange(-200, 200) / 10 + 0.03, [np.inf, np.nan]]
    )
    np.testing.assert_allclose(native(ours, x), theirs(x), 1e-13, 1e-14 * (ours is special.digamma))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: jnp.convolve(x, x), "FFTs are quicker"),
        (lambda x: jax.scipy.signal.convolve2d(x.reshape(50, -1), IMAGE), "several axes"),
        (lambda x: jnp.outer(x, x) @ x, "too long an array"),
        (lambda x: lax.polygamma(2.0, x), "polygamma"),
    ],
)
def test_what_xla_does_better_is_left_to_it_with_a_reason(function, reason):
    with pytest.raises(Unsupported, match=reason):
        native(function, np.ones(3000))


def test_a_decay_through_a_measured_response_is_native():
    response = shapes.Tabulated(T[:19], RESPONSE, 1.0, 0.0)
    curve = shapes.Convolved(shapes.Exponential(50.0, 1.5), response, causal=True, period=5.0)
    start = shapes.Convolved(shapes.Exponential(40.0, 1.0), response, causal=True, period=5.0)
    result = lw.fit_curve(start, T, curve(T))
    assert result.evaluator == "native"
    assert result.values["curve.decay"] == pytest.approx(1.5)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.cumsum(x, axis=0).sum(),
        lambda x: jnp.sum(x.at[np.arange(20) // 2].add(x) ** 2),
    ],
)
def test_a_short_axis_beside_a_long_one_is_still_native(function):
    x = RNG.uniform(size=(20, 300))
    np.testing.assert_allclose(native(function, x), jax.jit(function)(x), 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("setting", ["on", "off"])
def test_a_batch_with_an_input_for_each_row_gives_scipys_answers(setting, monkeypatch):
    def residuals(p, given, y):
        return np.convolve(np.interp(T - p[2], T, given), p[0] * np.exp(-p[1] * T))[:101] - y

    monkeypatch.setenv("LEAFWISE_NATIVE", setting)
    inputs = T**2 * np.exp(-RNG.uniform(2, 3, (5, 1)) * T)
    ys = RNG.normal([residuals(START, row, 0) for row in inputs], 0.001)
    result = lw.fit(residuals, START * 1.05, args=(inputs, ys), in_axes=(None, 0, 0))
    assert result.evaluator.startswith("native" if setting == "on" else "XLA")
    rows = zip(inputs, ys, strict=True)
    expected = [scipy.optimize.least_squares(residuals, START, args=row).x for row in rows]
    np.testing.assert_allclose(result.values[""], expected, 1e-5)
