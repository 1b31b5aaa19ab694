"""Other libraries' models in leafwise, and leafwise's classes in other libraries."""

import dataclasses
from typing import NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import optimistix as optx
import pytest
import treescope
from curves import START, X, noisy, peak_residuals, scipy_fit, scipy_peak

import leafwise as lw

Y = 2 * X - 1 + np.sin(7 * X) / 10


class Pair(NamedTuple):
    slope: jax.Array
    offset: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Record:
    slope: jax.Array
    offset: jax.Array
    name: str = dataclasses.field(default="line", metadata={"static": True})


class Module(eqx.Module):
    slope: jax.Array
    offset: jax.Array


def nnx_line(slope, offset):
    # Flax uses JAX's private modules, so a new JAX can leave it unable to import.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Line(nnx.Module):
        def __init__(self):
            self.slope, self.offset = nnx.Param(slope), nnx.Param(offset)

    return Line()


@pytest.mark.parametrize("make", [Pair, Record, Module, nnx_line])
def test_a_foreign_model_is_selected_compiled_fitted_saved_and_loaded(make, tmp_path):
    def residuals(m, x, y):
        return m.slope[...] * x + m.offset[...] - y

    start = make(jnp.array(1.0), jnp.array(0.0))
    params = lw.Parameterization(start, {"slope": lw.Exp(), "offset": None})
    result = lw.fit(residuals, start, params, args=(X, Y))
    assert type(result.model) is type(start)
    assert start.slope[...] == 1
    np.testing.assert_allclose(
        [result.values["slope"], result.values["offset"]], np.polyfit(X, Y, 1)
    )
    lw.save(tmp_path / "line", result.model)
    loaded = lw.load(tmp_path / "line", like=start)
    assert jnp.sum(lw.compile_tree(residuals)(loaded, X, Y) ** 2) == pytest.approx(result.cost)
    batch = lw.fit(
        residuals, start, params, args=(X, np.stack([Y, 2 * Y])), in_axes=(None, None, 0)
    )
    rows = jax.vmap(residuals, (batch.model_axes, None, None))(batch.model, X, 0)
    np.testing.assert_allclose(rows[1], 2 * rows[0], atol=1e-5)


def test_function_leaves_pass_through_a_fit_and_are_refused_by_compile_tree(tmp_path):
    network = eqx.nn.MLP(1, "scalar", 6, 1, jnp.tanh, key=jax.random.key(0))

    def residuals(m):
        return jax.vmap(m)(X[:, None]) - Y

    result = lw.fit(residuals, network, "layers[1]")
    hidden = jnp.tanh(jax.vmap(network.layers[0])(X[:, None]))
    assert result.cost == pytest.approx(np.linalg.lstsq(np.c_[hidden, np.ones(64)], Y)[1][0])
    assert result.model.activation is jnp.tanh
    same = lw.minimize(lambda m: jnp.sum(residuals(m) ** 2), network, "layers[1]", errors=False)
    assert same.cost == pytest.approx(result.cost)
    lw.save(tmp_path / "network", result.model)
    assert not lw.diff(lw.load(tmp_path / "network", like=network), result.model)
    with pytest.raises(lw.LeafwiseError, match=r"(?s)activation.*(static|partition)"):
        lw.compile_tree(residuals)(network)


@pytest.mark.slow
@pytest.mark.parametrize("adjoint", [diffrax.RecursiveCheckpointAdjoint(), diffrax.ForwardMode()])
def test_an_ode_fits_with_either_kind_of_derivative(adjoint):
    times = np.linspace(0, 4, 12)
    y = 3 * np.exp(-0.7 * times) + np.sin(9 * times) / 50

    def residuals(m):
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, state, rate: -rate * state),
            diffrax.Tsit5(),
            *(0.0, 4.0, 0.1, m["amount"], m["rate"]),
            saveat=diffrax.SaveAt(ts=times),
            adjoint=adjoint,
            max_steps=64,
        )
        return solution.ys - y

    start, free = {"amount": 2.0, "rate": 1.0}, {"**": lw.Exp()}
    values, errors, _ = scipy_fit(lambda p: p[0] * jnp.exp(-p[1] * times) - y, [2.0, 1.0])
    result = lw.fit(residuals, start, free)
    np.testing.assert_allclose(list(result.values.values()), values, rtol=1e-6)
    np.testing.assert_allclose(list(result.errors.values()), errors, rtol=1e-5)
    variance = result.cost / result.dof
    likely = lw.minimize(lambda m: jnp.sum(residuals(m) ** 2) / (2 * variance), start, free)
    np.testing.assert_allclose(list(likely.values.values()), values, rtol=1e-6)
    np.testing.assert_allclose(list(likely.errors.values()), errors, rtol=0.02)


def test_our_classes_work_in_equinox():
    peak = lw.replace(START, {"width": jnp.array(1.2)})
    arrays, rest = eqx.partition(peak, eqx.is_array)
    assert (lw.paths(arrays), rest.width) == (["width"], None)
    assert not lw.diff(eqx.combine(arrays, rest), peak)
    assert eqx.tree_at(lambda m: m.width, peak, 7.0).width == 7


def test_our_classes_work_in_optax_and_optimistix():
    y, peak = noisy(), lw.as_arrays(START)
    optimizer = optax.adam(0.1)
    gradient = jax.grad(lambda m: m.height)(peak)
    updates, _ = optimizer.update(gradient, optimizer.init(peak))
    assert optax.apply_updates(peak, updates).height == pytest.approx(2.4)
    solver = optx.LevenbergMarquardt(1e-10, 1e-10)
    found = optx.least_squares(lambda m, y: peak_residuals(m, X, y), solver, peak, y).value
    np.testing.assert_allclose(jax.tree.leaves(found), scipy_peak(y)[0], rtol=1e-7)


def test_treescope_shows_our_fields():
    assert "Peak(height=2.5, centre=0.3" in " ".join(treescope.render_to_text(START).split())
