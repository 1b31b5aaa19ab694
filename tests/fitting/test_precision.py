"""With x64 off, a fit is in float64 unless all its arrays are float32."""

import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import leafwise as lw
from leafwise import shapes

EPOCH = 1e9 + 0.25  # float32 rounds it to 1e9, and its neighbours are 64 away
T = EPOCH + np.linspace(-3, 3, 25)
NOISE = np.random.default_rng(0).normal(0, 0.02, (3, 25))
YS = 2 * np.exp(-((T - EPOCH) ** 2) / 2) + NOISE
FRAME = pd.DataFrame({"t": T})
SMALL = np.float32([1, 2, 6])


@pytest.fixture(autouse=True)
def x64_off():
    with jax.enable_x64(False):
        yield
        assert not jax.enable_x64.value


def residuals(m, t, y):
    return m["height"] * jnp.exp(-((t - m["center"]) ** 2) / 2) - y


def assert_as_with_x64_on(answers):
    found = jax.tree.leaves(answers())
    with jax.enable_x64(True):
        expected = jax.tree.leaves(answers())
    assert not any(isinstance(x, jax.Array) for x in found)
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_array_equal(a, b, strict=True)


def test_a_fit_and_all_that_is_asked_of_it():
    def answers():
        start = {"height": jnp.asarray(1.0), "center": EPOCH + 0.25}
        params = lw.Parameterization(start, {"**": None, "center": lw.Bounds(1e9, EPOCH + 0.5)})
        priors = {"center": lw.Normal(EPOCH, 0.125)}
        result = lw.fit(residuals, start, params, args=(T, YS[0]), priors=priors)
        again = lw.fit(residuals, result.model, result.params, args=(T, YS[0]), priors=priors)
        assert result.params == params
        assert result.model["center"] - EPOCH == pytest.approx(0, abs=0.02)
        return [
            *(result.model, result.values, result.errors, again.model, str(result)),
            result.propagate(lambda m: jnp.sin(m["center"])),
            result.profile("center"),
            result.refit({"center": EPOCH}).model,
            result.to_pandas().to_numpy(str),
        ]

    assert_as_with_x64_on(answers)


def test_a_batch_of_curves_and_its_file(tmp_path):
    def answers():
        batch = lw.fit_curve(shapes.Gaussian(), T, YS)
        lw.save(tmp_path / "fit", {"result": batch, "row": batch[1], "model": batch.model})
        loaded = lw.load(tmp_path / "fit")
        copies = batch[1], loaded["result"][1], loaded["row"], pickle.loads(pickle.dumps(batch[1]))
        return loaded["model"], batch.residuals, copies[0].band(T), [x.model for x in copies]

    assert_as_with_x64_on(answers)


@pytest.mark.parametrize("read", [lambda: T, lambda: T[:], lambda: FRAME.t.values])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_float64_in_a_closure_outweighs_float32_arguments(read, wrap):
    result = lw.fit(wrap(lambda p, w: w[0] * (p - read())), jnp.asarray(1e9), args=(SMALL,))
    assert type(result.model) is np.float64
    assert result.model == pytest.approx(EPOCH, abs=1e-6, rel=0)


@pytest.mark.parametrize(
    ("call", "dtype"),
    [
        (lambda: lw.fit(lambda p, y: p - y, 0.0, args=(SMALL,)), "f4"),
        (lambda: lw.fit(lambda p: (p - SMALL) * np.sqrt(2), 0.0), "f4"),
        (lambda: lw.minimize(lambda p: (p - T.size + 22) ** 2, jnp.zeros(())), "f4"),
        (lambda: lw.fit(lambda p, y: p - y, 0.0, args=([1.0, 2.0, 6.0],)), "f8"),
        (lambda: lw.minimize(lambda p: (p - SMALL.size) ** 2, 0.0), "f8"),
        (lambda: lw.minimize(lambda p: (p - 3) ** 2, 0.0), "f8"),
    ],
)
def test_only_float32_arrays_keep_a_fit_in_float32(call, dtype):
    model = call().model
    assert (model.dtype, isinstance(model, jax.Array)) == (dtype, dtype == "f4")
    assert model == pytest.approx(3, rel=1e-4)


@pytest.mark.parametrize("is_closed_over", [False, True])
@pytest.mark.parametrize("hold", [pd.DataFrame, lambda x: pd.DataFrame(x).to_records()])
def test_a_numpy_function_reads_a_table_in_float64(hold, is_closed_over):
    table = hold({"t": T, "y": YS[0]})

    def in_numpy(m, own=table):
        return m["height"] * np.exp(-((own["t"] - m["center"]) ** 2) / 2) - own["y"]

    start = {"height": np.float32(1), "center": EPOCH + 0.25}
    result = lw.fit(in_numpy, start, args=() if is_closed_over else (table,))
    assert result.values["center"] - EPOCH == pytest.approx(0, abs=0.02)


def test_a_curve_begins_again_in_float64_with_all_its_arguments():
    curve = shapes.Function(lambda x, a, b: a * (T - EPOCH) + b + 0 * x, a=1.0, b=0.0)
    x = np.float32(T - EPOCH)
    result = lw.fit_curve(curve, x, 2 * x + 1, fixed=iter(["b"]))
    assert result.values == {"a": pytest.approx(2, rel=1e-9)}


def test_a_jitted_function_works_before_during_and_after_a_fit():
    """JAX keeps its conversion of an array for as long as a trace does, whatever the switch."""
    times = T.copy()
    offsets = jax.jit(lambda p: p - times)
    assert not offsets(1e9).any()
    result = lw.fit(offsets, 1e9)
    assert result.model == pytest.approx(EPOCH, abs=1e-6, rel=0)
    assert offsets(jnp.ones(25)).dtype == (jnp.ones(25) * times).dtype == np.float32
    np.testing.assert_allclose(result.propagate(offsets)[0], EPOCH - T, atol=1e-6)
    assert (jnp.ones(25) * times).dtype == np.float32


def test_a_batch_is_profiled_after_the_user_has_traced_its_data():
    def solved(p, t, y):  # linear algebra runs through XLA
        return jnp.linalg.solve(jnp.eye(2), p * jnp.ones(2))[0] - (t - EPOCH) - y

    times = T.copy()
    batch = lw.fit(solved, 0.0, args=(times, YS), in_axes=(None, None, 0))
    offsets = jax.jit(lambda p: p - times)
    offsets(0.0)
    np.testing.assert_allclose(np.mean(batch.profile("**"), axis=0), YS.mean(axis=1), atol=1e-3)


def test_solve_follows_the_switch():
    with pytest.raises(ValueError, match="is float64.*\n.*Enable x64"):
        lw.solve(lambda p, t: p - t, 0.0, args=(T,))


@pytest.mark.slow
def test_a_new_process_needs_no_switch_even_on_worker_threads():
    script = """
import jax, numpy as np, leafwise as lw
y = 1e9 + np.arange(20_000)[:, None] / 4 + [-1, 1]
batch = lw.fit(lambda p, y: p - y, 1e9, args=(y,), in_axes=(None, 0))
assert np.abs(batch.model - y.mean(axis=1)).max() < 1e-4
assert type(batch.model) is np.ndarray and not jax.config.jax_enable_x64
"""
    done = subprocess.run([sys.executable, "-Werror", "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_model_of_python_floats_can_still_be_compiled_after_its_fit():
    with jax.enable_x64(False):
        model = lw.fit(lambda m, y: m["level"] - y, {"level": 0.0}, args=([1.0, 2.0],)).model
        assert lw.compile_tree(lambda m: 2 * m["level"])(model) == 3
        assert lw.Parameterization(model, "level").to_vector(model) == 1.5
