"""The native evaluator stands in for `jit(vmap(f))`, or else says why it cannot."""

import contextlib
import gc
import importlib
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import lax

from leafwise.programs import CheckedProgram
from leafwise.programs.native import NativeProgram, Role, Unsupported
from leafwise.programs.native._compile import find_processor

pytest.importorskip("llvmlite")

SHARED, ROW, LANE, IDENTITY = Role.SHARED, Role.ROW, Role.LANE, Role.IDENTITY
ROWS = np.array([2, 0, 2, 1])
QUICKLY = {"xla_backend_optimization_level": 0}


def build(function, roles, arrays, long=False, cpu=None):
    one = {ROW: lambda x: x[0], LANE: lambda x: x[..., 0]}
    examples = [one.get(role, np.asarray)(x) for role, x in zip(roles, arrays, strict=True)]
    trace = jax.make_jaxpr(function)(*examples)
    long = [long] * len(trace.out_avals) if isinstance(long, bool) else long
    return NativeProgram(trace, roles, long, cpu) if cpu else CheckedProgram(trace, roles, long)


def runnable_cpus():
    cpus = [None]
    for cpu in ("haswell", "sandybridge", "x86-64"):
        with contextlib.suppress(Unsupported):
            find_processor(cpu)
            cpus.append(cpu)
    return cpus


def having(wanted, roles, arrays):
    return [x for role, x in zip(roles, arrays, strict=True) if role in wanted]


def run(function, roles, arrays, long=False, cpu=None):
    """The outputs. Every case here is also one in which the check must raise no alarm."""
    program = build(function, roles, arrays, long, cpu)
    data, lanes = having([SHARED, ROW], roles, arrays), having([LANE], roles, arrays)
    if not cpu:
        program.check(data, ROWS, *lanes)
    return program.bind(data)(ROWS, *lanes)


def xla(function, roles, arrays):
    """The outputs, each with the lanes first."""
    axes = [{ROW: 0, LANE: -1}.get(role) for role in roles]
    arrays = [x[ROWS] if role is ROW else x for role, x in zip(roles, arrays, strict=True)]
    compiled = jax.jit(jax.vmap(function, axes), compiler_options=QUICKLY)
    return [np.asarray(x) for x in jax.tree.leaves(compiled(*arrays))]


def assert_agrees(function, roles, arrays, longs=(False,), cpus=(None,)):
    expected = xla(function, roles, arrays)
    for long, cpu in itertools.product(longs, cpus):
        found = run(function, roles, arrays, long, cpu)
        flags = np.broadcast_to(long, len(found))
        for ours, theirs, is_long in zip(found, expected, flags, strict=True):
            ours = ours if is_long else np.moveaxis(ours, -1, 0)
            # Sums are taken in another order, so errors are relative to the largest entry.
            rtol = 500 * np.finfo(theirs.dtype).eps if theirs.dtype.kind == "f" else 0
            atol = rtol * np.abs(theirs[np.isfinite(theirs)].astype(float)).max(initial=0)
            np.testing.assert_allclose(ours, theirs, rtol, atol, err_msg=str(cpu), strict=True)


def augmented(residuals, z, eye):
    r, linear = jax.linearize(residuals, z)
    return jnp.concatenate([jax.vmap(linear)(eye), r[None]])


def least_squares(model):
    def function(z, eye, x, y, keep):
        def residuals(z):
            found = model(z, x)
            return jnp.concatenate([found[: y.size] - y, found[y.size :]])

        a = augmented(residuals, z, eye)
        a = jnp.where(jnp.pad(keep, (0, a.shape[1] - keep.size), constant_values=True), a, 0)
        a = a * (1 + a[-1] ** 2) ** -0.25
        return a @ a.T, jnp.sum(a[-1] ** 2) / 2, jnp.abs(a).max(axis=1), keep.sum(), a

    return function


FIT = [LANE, IDENTITY, SHARED, ROW, ROW]
LAST_IS_LONG = [False, False, False, False, True]


def problem(parameters=8, points=90, dtype=np.float64):
    rng = np.random.default_rng(0)
    keep = rng.uniform(size=(3, points)) < 0.9
    y = np.where(keep, rng.uniform(1, 2, keep.shape), np.nan)
    z, x = rng.uniform(0.5, 1.5, (parameters, ROWS.size)), np.linspace(0.1, 3, points)
    return [*(a.astype(dtype) for a in (z, np.eye(parameters), x, y)), keep]


def peak(x, height, centre, width):
    return height * jnp.exp(-0.5 * ((x - centre) / width) ** 2)


def two_peaks(p, x):
    return peak(x, *p[:3]) + peak(x, *p[3:6]) + p[6] + p[7] * x


def components(p, x):
    return peak(x[:, None], *p[:-2].reshape(3, -1)).sum(axis=1) + p[-2] * x + p[-1]


def image(p, x):
    u, v = jnp.meshgrid(x[:10], jnp.arange(9.0))
    return (p[0] * (1 + ((u - p[1]) ** 2 + (v - p[2]) ** 2) / p[3]) ** -p[4] + p[5] * v).ravel()


def tied_with_priors(z, x):
    p = jnp.ones(9).at[np.array([0, 2, 5])].set(jnp.exp(z[:3])).at[6:8].set(jax.nn.softplus(z[3:5]))
    p = p.at[1].set(jax.nn.sigmoid(z[5])).at[3].add(2 * p[0]).at[4].set(z[np.array([6, 7])].sum())
    return jnp.concatenate([two_peaks(p, x), (p[0] - 1)[None], p[1:6] / 3])


@jax.custom_jvp
def odd_slope(x):
    return jnp.sin(x)


odd_slope.defjvp(lambda xs, ts: (odd_slope(*xs), 3 * ts[0]))

MODELS = {
    "components": components,
    "image": image,
    "ties and priors": tied_with_priors,
    "polyval": jnp.polyval,
    "basis": lambda p, x: x[:, None] ** jnp.arange(8) @ p,
    "wrapped": lambda p, x: jax.jit(two_peaks)(p, x) + odd_slope(p[0] * x) + jax.nn.relu(x - p[1]),
    "special": lambda p, x: lax.erf(x - p[0]) + jnp.tanh(p[1] * x) + jnp.sinc(x * p[2]),
    "densities": lambda p, x: jax.scipy.stats.norm.cdf(x, *p[:2]) + jnp.logaddexp(p[2], x),
    "branches": lambda p, x: lax.cond(p[0] > 1, jnp.cos, jnp.sqrt, jnp.where(x < p[1], x, p[2])),
    "normalised": lambda p, x: two_peaks(p, x) / two_peaks(p, x).mean(),
    "groups": lambda p, x: p[(2 * x).astype(int)] * x + jnp.cumsum(jax.nn.softmax(p))[3],
    "differences": lambda p, x: jnp.diff(two_peaks(p, x[::-1]), prepend=0.0),
    "two data sets": lambda p, x: jnp.concatenate([two_peaks(p, x[:45]), jnp.polyval(p, x[45:])]),
}


@pytest.mark.parametrize("name", MODELS)
def test_least_squares_agrees_with_xla(name):
    assert_agrees(least_squares(MODELS[name]), FIT, problem(), [LAST_IS_LONG])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_gram_matrix_of_several_blocks_is_right_on_each_processor(dtype):
    arrays = problem(points=1003, dtype=dtype)
    assert_agrees(least_squares(two_peaks), FIT, arrays, [LAST_IS_LONG], runnable_cpus())


def gram(z, eye, x, *_):
    a = augmented(lambda p: components(p, x), z, eye)
    return a @ a.T


def test_thirty_two_parameters_are_supported():
    assert_agrees(gram, FIT, problem(parameters=32))


def test_any_number_of_points_shares_one_kernel():
    def function(z, x):
        powers = jnp.stack([(z * x) ** k for k in range(9)])
        return powers @ powers.T / x.size

    kernels = []
    for points in (13, 16, 335, 336, 337):  # 336 points fill a block exactly.
        x = np.linspace(0, 1, points)
        program = build(function, [LANE, SHARED], [np.ones(1), x])
        kernels.append(program._kernel)
        powers = np.vander(2 * x, 9, increasing=True)
        (found,) = program.bind([x])([0], [2.0])
        np.testing.assert_allclose(found[..., 0], powers.T @ powers / points, 1e-13)
    assert all(kernel is kernels[0] for kernel in kernels)


@pytest.mark.parametrize("points", [0, 1, 3, 4])
def test_very_few_points_agree_with_xla(points):
    assert_agrees(gram, FIT, problem(points=points))


def test_work_on_parameters_alone_is_not_repeated_for_each_point(monkeypatch):
    texts = []
    module = sys.modules[NativeProgram.__module__]
    compile_kernel = module.compile_kernel
    monkeypatch.setattr(
        module, "compile_kernel", lambda *a: texts.append(a[0]) or compile_kernel(*a)
    )
    build(
        lambda p, x: jnp.sqrt(p + jnp.ones_like(x)) @ x, [LANE, SHARED], [np.ones(1), np.ones(99)]
    )
    assert "@llvm.sqrt.f64" in texts[0]
    assert "@llvm.sqrt.v" not in texts[0]


@pytest.mark.slow
@pytest.mark.parametrize("inner", [jax.grad, jax.jacfwd])
def test_a_likelihood_and_its_derivatives_agree_with_xla(inner):
    def function(z, eye, x, y, keep):
        def cost(p):
            rate = two_peaks(p, x)
            return jnp.sum(rate - jnp.where(keep, y, 0) * jnp.log(rate))

        gradient, linear = jax.linearize(inner(cost), z)
        return cost(z), gradient, jax.vmap(linear)(eye)

    assert_agrees(function, FIT, problem())


def test_zeros_of_the_identity_annihilate_infinity_and_other_zeros_do_not():
    def function(z, eye, x):
        return augmented(lambda p: jnp.sqrt(p[0] * x) + p[1] * x, z, eye)

    arrays = [np.ones((2, ROWS.size)), np.eye(2), np.arange(5.0)]
    (found,) = run(function, [LANE, IDENTITY, SHARED], arrays, long=True)
    np.testing.assert_allclose(found[0, 0], [np.nan, *np.sqrt([1, 2, 3, 4]) / 2])
    np.testing.assert_array_equal(found[0, 1], np.arange(5))


def test_guarded_products_follow_the_zero_rule():
    def times(a, b):
        return jnp.where(jnp.isnan(a * b) & ((a == 0) | (b == 0)), 0, a * b)

    def function(z, eye, x):
        return times(times(eye[:, :1], x), 0.5 / jnp.sqrt(z[0] * x)) + times(eye[:, 1:], x)

    arrays = [np.ones((2, ROWS.size)), np.eye(2), np.array([0, 1, 4, np.inf, np.nan])]
    (found,) = run(function, [LANE, IDENTITY, SHARED], arrays, long=True)
    np.testing.assert_array_equal(found[0], [[0, 0.5, 1, 0, np.nan], arrays[2]])


# None of these magnifies a rounding error without limit, except by cancellation.
OPERATIONS = [
    lambda a, _: jnp.exp(jnp.minimum(a, 3)),
    lambda a, _: jnp.log(a),
    lambda a, _: jnp.log1p(jnp.abs(a)),
    lambda a, _: jnp.sqrt(a),
    lambda a, _: jnp.sin(jnp.arctan(a)),
    lambda a, _: jnp.tanh(a),
    lambda a, _: lax.erf(a),
    lambda a, _: a**2,
    lambda a, b: a + b,
    lambda a, b: a - 0.37 * b,
    lambda a, b: a * b,
    lambda a, b: a / (1 + jnp.abs(b)),
    lambda a, b: jnp.maximum(a, 0.9 * b),
    lambda a, b: jnp.where(a > 0.123, a, b),
]
EXPRESSIONS = st.lists(
    st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 2), st.integers(0, 9)),
    min_size=4,
    max_size=9,
)


def evaluate(steps, *leaves):
    values = [leaves[0] * leaves[1], *leaves]
    for operation, a, b in steps:
        values.insert(0, operation(values[a], values[b % len(values)]))
    return values[: len(steps)]


@pytest.mark.slow
@settings(max_examples=15)
@given(EXPRESSIONS, st.sampled_from([np.float32, np.float64]), st.integers(1, 40))
def test_random_expressions_agree_with_xla_at_special_values(steps, dtype, points):
    rng = np.random.default_rng(points)
    special = [0, -0.0, np.inf, -np.inf, np.nan, np.finfo(dtype).tiny / 4, 1, -1]
    pool = np.array([*special, *rng.normal(size=16)], dtype)
    arrays = [rng.choice(pool, shape) for shape in (points, (3, points), ROWS.size)]
    assert_agrees(lambda *x: evaluate(steps, *x), [SHARED, ROW, LANE], arrays, [True])


@pytest.mark.slow
@settings(max_examples=6)
@given(EXPRESSIONS, st.integers(4, 40))
def test_gram_matrices_of_random_expressions_agree_with_xla(steps, points):
    def function(z, eye, x, *_):
        def residuals(p):
            # Logarithms and roots are kept within their domains, where the zero rule is idle.
            safe = [(lambda a, b, f=f: f(a * a + 0.1, b), i, j) for f, i, j in steps]
            return sum(evaluate(safe, x, p[0], p[1] * x, p[2], x - p[3])) * p[4] + p[5] * x

        a = augmented(residuals, z, eye)
        return a @ a.T

    assert_agrees(function, FIT, problem(6, points))


REARRANGEMENTS = {
    "transpose": lambda a, _: a.T.reshape(2, -1),
    "strides": lambda a, _: a[::2, 5:1:-1],
    "pad": lambda a, _: lax.pad(a, 7.0, [(1, 0, 0), (-1, 2, 1)]),
    "roll": lambda a, _: jnp.roll(a, 3, axis=1),
    "tile": lambda a, _: jnp.tile(a, (2, 2)),
    "stack": lambda a, _: jnp.stack(jnp.split(a, [4, 8], axis=1)[:2], axis=-1),
    "dynamic slice": lambda a, k: lax.dynamic_slice(a, (k, k), (2, 3)),
    "dynamic update": lambda a, k: lax.dynamic_update_slice(a, -a[:2, :3], (k, k)),
    "gather": lambda a, k: a.at[:, k * jnp.arange(5)].get(mode="fill", fill_value=-1),
    "along an axis": lambda a, k: jnp.take_along_axis(a, (k + jnp.arange(6))[:, None] % 9, 1),
    "scatter": lambda a, k: a.at[k].mul(a[0]).at[np.array([1, 1]), k].add(a[2, :2]),
    "reductions": lambda a, _: a.prod(0) + a.min(0) + (a > 0).any(0) + (a > 0).all() + a.max(),
    "scan": lambda a, k: lax.scan(lambda c, x: (c * x + k, (c, x)), a[0], a, reverse=True),
    "fori_loop": lambda a, k: lax.fori_loop(0, 4, lambda i, c: c * k + a[i], a[5]),
    "select": lambda a, k: jnp.select([a[0] > 0, a[1] > 0], [a[2], a[3]], k),
    "extremes": lambda a, _: (jnp.log(a + 1).argmax(0), a.round().argmin(0)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", REARRANGEMENTS)
def test_rearrangements_agree_with_xla_even_at_indices_out_of_range(name):
    arrays = [np.random.default_rng(0).normal(size=(3, 6, 9)), np.array([1, -2, 40, 4])]
    assert_agrees(REARRANGEMENTS[name], [ROW, LANE], arrays, longs=[False, True])


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (jnp.sort, "uses sort"),
        (lambda x: jnp.fft.fft(x).real, "uses"),
        (jnp.cumprod, "along a long axis"),
        (lambda x: lax.while_loop(lambda x: x[0] < 9, lambda x: x + 1, x), "uses while"),
        (lambda x: x.astype(jnp.bfloat16), "type bfloat16"),
        (lambda x: jax.debug.print("{}", x) or x, "side effects"),
        (lambda x: jnp.exp(x - x[:, None]).sum(axis=1), "not pointwise"),
    ],
)
def test_what_is_unknown_is_unsupported_with_a_reason(function, reason):
    with pytest.raises(Unsupported, match=reason):
        build(function, [SHARED], [np.ones(500)], long=True)


def test_llvmlite_is_imported_late_and_its_absence_names_the_extra(monkeypatch):
    package = "leafwise.programs.native"
    monkeypatch.setattr(package, None)
    for name in [name for name in sys.modules if name.startswith(package)]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "llvmlite", None)
    monkeypatch.setitem(sys.modules, "llvmlite.binding", None)
    fresh = importlib.import_module(package)
    with pytest.raises(Unsupported, match=r"leafwise\[native\]"):
        fresh.NativeProgram(jax.make_jaxpr(abs)(1.0), [LANE], [False])


@pytest.fixture(scope="module")
def dot():
    return build(jnp.dot, [ROW, LANE], [np.ones((3, 5)), np.ones((5, 1))])


@pytest.mark.parametrize(
    ("data", "rows", "lanes", "error", "message"),
    [
        ([np.ones((3, 4))], [0], [np.ones((5, 1))], ValueError, "Input 0 has shape"),
        ([np.ones((3, 5), "f4")], [0], [np.ones((5, 1))], TypeError, "Input 0 has dtype"),
        ([], [0], [np.ones((5, 1))], ValueError, "arrays has 0 entries"),
        ([np.ones((3, 5))], [0], [], ValueError, "lane_arrays has 0 entries"),
        ([np.ones((3, 5))], [0, 1], [np.ones((5, 1))], ValueError, "Input 1 has shape"),
        ([np.ones((3, 5))], [0], [np.ones((5, 1), int)], TypeError, "Input 1 has dtype"),
        ([np.ones((3, 5))], [0.0], [np.ones((5, 1))], TypeError, "vector of integers"),
        ([np.ones((3, 5))], [[0]], [np.ones((5, 1))], TypeError, "vector of integers"),
        ([np.ones((3, 5))], [3], [np.ones((5, 1))], IndexError, "from 0 to 2"),
        ([np.ones((3, 5))], [-1], [np.ones((5, 1))], IndexError, "from 0 to 2"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(dot, data, rows, lanes, error, message):
    with pytest.raises(error, match=message):
        dot.bind(data)(np.array(rows), *lanes)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        np.asfortranarray,
        jnp.asarray,
        lambda x: np.repeat(x, 2, axis=-1)[..., ::2],
        lambda x: x.astype(x.dtype.newbyteorder()),
        lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    ],
)
def test_any_layout_in_memory_is_read_rightly(dot, change):
    data, z = np.arange(15.0).reshape(3, 5), np.arange(20.0).reshape(5, 4)
    bound = dot.bind([change(data)])
    gc.collect()
    np.testing.assert_array_equal(bound(change(ROWS), change(z))[0], (data[ROWS] * z.T).sum(1))


def test_no_lanes_give_empty_outputs(dot):
    assert dot.bind([np.ones((3, 5))])(np.zeros(0, int), np.ones((5, 0)))[0].shape == (0,)


def test_threads_and_other_lanes_do_not_change_a_result():
    z, _, *data = arrays = problem(points=2000)
    bound = build(gram, FIT, arrays).bind(data)
    (together,), start = bound(ROWS, z), threading.Barrier(ROWS.size)

    def alone(k):
        start.wait()
        return [bound(ROWS[k : k + 1], z[:, k : k + 1])[0][..., 0] for _ in range(50)]

    with ThreadPoolExecutor(ROWS.size) as pool:
        for k, results in enumerate(pool.map(alone, range(ROWS.size))):
            assert (np.array(results) == together[..., k]).all()
