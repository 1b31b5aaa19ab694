"""Each elementary function of the native evaluator, across its range and at its edges."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from jax import lax

from leafwise.programs.native import NativeProgram, Role, Unsupported
from leafwise.programs.reference import agrees

pytest.importorskip("llvmlite")

FLOATS = [np.float32, np.float64]
CPUS = [None, "haswell", "x86-64"]

MAX_ULPS = 4
"""What C's library promises of its least accurate function here, which XLA does not better."""

UNARY = {
    "exp": (lax.exp, np.exp),
    "expm1": (lax.expm1, np.expm1),
    "log": (lax.log, np.log),
    "log1p": (lax.log1p, np.log1p),
    "sqrt": (lax.sqrt, np.sqrt),
    "rsqrt": (lax.rsqrt, lambda x: 1 / np.sqrt(x)),
    "cbrt": (lax.cbrt, np.cbrt),
    "exp2": (lax.exp2, np.exp2),
    "logistic": (lax.logistic, lambda x: 1 / (1 + np.exp(-x))),
    "sin": (lax.sin, np.sin),
    "cos": (lax.cos, np.cos),
    "tan": (lax.tan, np.tan),
    "asin": (lax.asin, np.arcsin),
    "acos": (lax.acos, np.arccos),
    "atan": (lax.atan, np.arctan),
    "sinh": (lax.sinh, np.sinh),
    "cosh": (lax.cosh, np.cosh),
    "tanh": (lax.tanh, np.tanh),
    "asinh": (lax.asinh, np.arcsinh),
    "acosh": (lax.acosh, np.arccosh),
    "atanh": (lax.atanh, np.arctanh),
    "erf": (lax.erf, lambda x: scipy.special.erf(x.astype(float))),
    "cube": (lambda x: x**3, lambda x: x**3),
    "power": (lambda x: x**1.5, lambda x: x**1.5),
}

EXACT = {
    "add": lax.add,
    "sub": lax.sub,
    "mul": lax.mul,
    "div": lax.div,
    "max": lax.max,
    "min": lax.min,
    "rem": lax.rem,
    "lt": lax.lt,
    "ge": lax.ge,
    "eq": lax.eq,
    "ne": lax.ne,
    "abs": lambda x, _: jnp.abs(x),
    "neg": lambda x, _: -x,
    "sign": lambda x, _: jnp.sign(x),
    "clip": lambda x, y: jnp.clip(x, y, 2),
}
EXACT_ON_FLOATS = EXACT | {
    "floor": lambda x, _: jnp.floor(x),
    "ceil": lambda x, _: jnp.ceil(x),
    "round": lambda x, _: jnp.round(x),
    "round away": lambda x, _: lax.round(x),
    "isfinite": lambda x, _: jnp.isfinite(x),
    "signbit": lambda x, _: jnp.signbit(x),
    "to int": lambda x, _: x.astype(np.int32),
    "to bool": lambda x, _: x.astype(bool),
    "to float32": lambda x, _: x.astype(np.float32),
}
EXACT_ON_INTEGERS = EXACT | {
    "floor_divide": jnp.floor_divide,
    "bits": lambda x, y: (x & y) ^ (~x | y),
    "shift_left": lax.shift_left,
    "shift_right_logical": lax.shift_right_logical,
    "shift_right_arithmetic": lax.shift_right_arithmetic,
    "to float": lambda x, _: x.astype(float),
    "to int16": lambda x, _: x.astype(np.int16),
}


def native(function, *arrays, cpu=None):
    """A function that gives a dict of arrays, as a loop over their elements."""
    trace, shapes = jax.make_jaxpr(function, return_shape=True)(*arrays)
    try:
        program = NativeProgram(trace, [Role.SHARED] * len(arrays), [True] * len(shapes), cpu)
    except Unsupported as reason:
        if "cannot run code for" in str(reason):
            pytest.skip(str(reason))
        raise
    found = [x[0] for x in program.bind(arrays)([0])]
    assert cpu or agrees(trace, arrays, found, absorbs=False)
    return dict(zip(sorted(shapes), found, strict=True))


def flushed(x):
    return np.where(np.abs(x) < np.finfo(x.dtype).tiny, np.copysign(0, x), x)


def edges(dtype):
    info = np.finfo(dtype)
    sizes = [0, info.smallest_subnormal, info.tiny / 2, 8 * info.tiny, 0.5, 1, 2, 2.5, 3, 1e4]
    sizes = np.array([*sizes, info.max, np.inf], dtype)
    return np.concatenate([sizes, -sizes, np.array([np.nan], dtype)])


def whole_range(dtype):
    """Every binade, the places where functions overflow, and the neighbours of 1 and of zeros."""
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    limits = np.abs(np.log([info.max, info.tiny]))
    sizes = [
        2 ** rng.uniform(info.minexp, info.maxexp - 0.01, 4000),
        2 ** rng.uniform(-10, 30, 4000),
        rng.uniform(0, 8, 4000),
        rng.uniform(0, 1.1 * limits[0], 4000),
        *(limit + rng.uniform(-1, 1, 500) for limit in limits),
        1 + rng.choice([-1, 1], 1000) * 2 ** rng.uniform(-info.nmant, 0, 1000),
        np.arange(1, 1000) * np.pi / 2,
    ]
    sizes = np.concatenate(sizes).astype(dtype)
    return np.concatenate([sizes, -sizes, flushed(edges(dtype))])


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("dtype", FLOATS)
def test_functions_are_accurate_across_their_range(dtype, cpu):
    x = whole_range(dtype)
    found = native(lambda x: {name: f(x) for name, (f, _) in UNARY.items()}, x, cpu=cpu)
    for name, (_, reference) in UNARY.items():
        with np.errstate(all="ignore"):
            expected = reference(x.astype(np.longdouble)).astype(dtype)
            if name == "power":  # NumPy differs from C, and so from XLA, at minus infinity.
                expected[x == -np.inf] = np.inf
            # Either may be flushed where the other just escapes it.
            allowed = np.maximum(
                MAX_ULPS * np.spacing(np.abs(expected)),
                np.finfo(dtype).tiny * (np.abs(expected) <= np.finfo(dtype).tiny),
            )
            close = np.abs(found[name] - expected) <= allowed
        same = (found[name] == expected) | (np.isnan(found[name]) & np.isnan(expected))
        assert (close | same).all(), (name, x[~(close | same)][:5])


@pytest.mark.parametrize("dtype", FLOATS)
def test_special_functions_agree_with_scipy(dtype):
    x = np.linspace(-8.03, 9, 1000, dtype=dtype)
    found = native(lambda x: {"erfc": lax.erfc(x), "lgamma": lax.lgamma(x)}, x)
    rtol = 100 * np.finfo(dtype).eps  # SciPy's own error in the tail of erfc
    np.testing.assert_allclose(found["erfc"], scipy.special.erfc(x.astype(float)), rtol)
    np.testing.assert_allclose(found["lgamma"], scipy.special.gammaln(x.astype(float)), rtol, rtol)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", FLOATS)
def test_infinities_nan_and_subnormals_give_what_xla_gives(dtype):
    def apply(x, y):
        results = {name: f(x) for name, (f, _) in UNARY.items()}
        return results | {"pow": x**y, "atan2": lax.atan2(x, y), "inverse": x**-2}

    x, y = np.array(list(itertools.product(edges(dtype), repeat=2))).T
    found, tiny = native(apply, x, y), np.finfo(dtype).tiny
    # XLA passes these to C's library, where what a subnormal gives depends on the library.
    from_c = {"cbrt", "pow", "power", "atan2"}
    is_normal = np.logical_and(*((np.abs(a) >= tiny) | (a == 0) | np.isnan(a) for a in (x, y)))
    for name, expected in jax.jit(apply)(x, y).items():
        where = is_normal if name in from_c else ...
        np.testing.assert_allclose(
            found[name][where], np.asarray(expected)[where], 1e-5, tiny, err_msg=name
        )


@pytest.mark.slow
@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("dtype", [*FLOATS, np.int32, np.int64, np.uint8])
def test_exact_operations_equal_those_of_xla(dtype, cpu):
    if dtype in FLOATS:
        table, values = EXACT_ON_FLOATS, edges(dtype)
    else:
        table, info = EXACT_ON_INTEGERS, np.iinfo(dtype)
        values = np.array([info.min, -7, -1, 0, 1, 2, 7, 31, 64, info.max]).astype(dtype)

    def apply(x, y):
        return {name: f(x, y) for name, f in table.items()}

    x, y = np.array(list(itertools.product(values, repeat=2))).T
    found = native(apply, x, y, cpu=cpu)
    for name, expected in jax.jit(apply)(x, y).items():
        pair = [found[name], np.asarray(expected)]
        if pair[1].dtype.kind == "f":
            pair = map(flushed, pair)
        np.testing.assert_array_equal(*pair, err_msg=name, strict=True)


@pytest.mark.parametrize("dtype", FLOATS)
def test_division_by_one_number_is_right_at_the_edges(dtype):
    x = edges(dtype)
    trace = jax.make_jaxpr(lax.div)(x, x[0])
    (found,) = NativeProgram(trace, [Role.SHARED, Role.LANE], [True]).bind([x])(
        np.arange(x.size), x
    )
    with np.errstate(all="ignore"):
        expected = flushed(flushed(x) / flushed(x)[:, None])
    np.testing.assert_array_equal(found, expected)


def test_a_quotient_that_is_rounded_down_is_exact():
    x = 49.0 * np.arange(100)  # 49 * (1 / 49) is just below 1.
    found = native(lambda x, y: {"floor": jnp.floor(x / y)}, x, np.float64(49))
    np.testing.assert_array_equal(found["floor"], np.arange(100))


def test_subnormals_are_flushed_in_the_kernel_and_not_after_it():
    x = np.full(5, 1e-308)
    assert not native(lambda x: {"sum": x + x + x}, x)["sum"].any()
    assert (x + x + x > 2e-308).all()
