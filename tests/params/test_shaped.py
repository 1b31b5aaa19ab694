"""`unconstrain` and `constrain`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import unxt
from hypothesis import given, settings
from selections import selections

import leafwise as lw

P = lw.Parameterization


@pytest.mark.slow
@settings(max_examples=12)
@given(selections())
def test_the_tree_holds_the_coordinates_of_the_vector(case):
    model, p = case

    @jax.jit
    def both(model):
        u, vec = p.unconstrain(model), p.to_vector(model)
        moved = p.constrain(model, jax.tree.map(lambda x: x + 0.5, u))
        return u, vec, moved, p.from_vector(model, vec + 0.5)

    u, vec, moved, expected = jax.device_get(both(model))
    np.testing.assert_allclose([lw.get(u, name) for name in p.names], vec, atol=1e-5)
    assert lw.diff(moved, expected, rtol=1e-5, atol=1e-5) == []


def test_values_are_as_in_closed_form():
    model = {
        "w": np.array([np.nan, 1, 0.25, 3, 7]),
        "k": np.float32(1),
        "n": 2,
        "s": np.ones(2) / 2,
    }
    free = {"w[1]": lw.Exp(), "w[2:]": lw.Bounds([0, -np.inf, -np.inf], [1, 5, np.inf])}
    p = P(model, free | {"s": lw.Simplex()})
    u = p.unconstrain(model)
    expected = {"w": np.array([0, 0, -np.log(3), np.log(2), 7]), "s": np.zeros(1)}
    assert lw.diff(u, expected | {"k": None, "n": None}, atol=1e-12) == []
    assert lw.diff(p.constrain(model, u), model, rtol=1e-12) == []


def test_gradients_pass_through_ties_and_never_reach_fixed_entries():
    model = {"w": jnp.array([-5.0, 2.0, 1e6]), "t": 0.0}
    p = P(model, {"w[1]": lw.Exp(), "w[2]": None}, tied={"t": lw.Tie("w[1]", 3)})
    with jax.debug_nans(True):
        u = p.unconstrain(model)
        gradient = jax.grad(lambda u: lw.sum_leaves(p.constrain(model, u)))(u)
    assert lw.diff(gradient, {"w": np.array([0.0, 8, 1]), "t": None}, rtol=1e-12) == []


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32])
def test_each_leaf_keeps_its_dtype_and_stays_inside(dtype):
    model = {"p": jnp.array([0, 1], dtype), "c": jnp.eye(2, dtype=dtype), "x": 1.0}
    p = P(model, {"p": lw.Bounds(0, 1), "c": lw.PositiveDefinite(), "x": None})
    u = p.unconstrain(model)
    assert (u["p"].dtype, u["c"].dtype, u["c"].shape) == (dtype, dtype, (3,))
    assert jnp.isfinite(u["p"]).all()
    assert not u["x"].weak_type
    far = p.constrain(model, u | {"p": jnp.full(2, 50, dtype)})
    assert (far["p"].dtype, far["c"].dtype) == (dtype, dtype)
    assert (far["p"] < 1).all()


def test_units_are_kept_and_the_tree_is_saved_by_path(tmp_path):
    model = {"far": unxt.Quantity(2.0, "km"), "near": unxt.Quantity(0.0, "m")}
    p = P(model, {"far": lw.Exp()}, tied={"near": "far"})
    lw.save(tmp_path / "u", p.unconstrain(model))
    u = lw.load(tmp_path / "u")
    assert (u["near"], u["far"].value) == (None, pytest.approx(np.log(2)))
    assert p.constrain(model, u)["near"].value == pytest.approx(2000)
    with pytest.raises(ValueError, match="far.unit"):
        p.constrain(model, u | {"far": unxt.Quantity(1.0, "m")})


def test_donating_leaves_the_model_whole_and_sharding_is_kept():
    mesh = jax.sharding.Mesh(jax.devices(), "rows")
    rows = jax.NamedSharding(mesh, jax.P("rows"))
    model = {name: jax.device_put(np.ones((8, 2)), rows) for name in "ab"}
    u = P(model, {"a": None, "b": lw.Exp()}, fixed="b[0]").unconstrain(model)
    assert all(leaf.sharding.is_equivalent_to(rows, 2) for leaf in u.values())
    jax.jit(lambda u: jax.tree.map(jnp.negative, u), donate_argnums=0)(u)
    assert u["a"].is_deleted()
    assert model["a"].sum() == 16


def test_optax_sets_rates_and_decay_by_path_on_a_callable_module():
    model = eqx.nn.MLP(2, 1, 2, 1, key=jax.random.key(0))
    p = P(model, fixed=["layers[0].weight[0]", "layers[0].bias"])
    optimizer = optax.chain(
        optax.add_decayed_weights(1.0, lambda u: lw.labels(u, {"**.bias": False}, True)),
        optax.multi_transform(
            {"slow": optax.sgd(0.25), "fast": optax.sgd(0.5)},
            lambda u: lw.labels(u, {"layers[1]": "fast"}, "slow"),
        ),
    )
    u = p.unconstrain(model)
    updates, _ = optimizer.update(jax.tree.map(jnp.zeros_like, u), optimizer.init(u), u)
    first, last = (layer.weight for layer in model.layers)
    changes = {"layers[0].weight[1]": 0.75 * first[1], "layers[1].weight": 0.5 * last}
    moved = p.constrain(model, optax.apply_updates(u, updates))
    assert lw.diff(moved, lw.replace(model, changes), rtol=1e-6) == []


class Tanh(lw.AbstractBijector):
    def forward(self, x):
        return jnp.tanh(x)

    def inverse(self, y):
        return jnp.arctanh(y)

    def forward_log_det_jacobian(self, x):
        return -2 * jnp.log(jnp.cosh(x))


@pytest.mark.slow
@pytest.mark.parametrize("constraint", [lw.Exp(), lw.Bounds(0, 1), Tanh(), lw.Ordered()])
def test_a_start_outside_its_domain_is_refused_as_by_to_vector(constraint):
    model = {"w": np.array([[0.25, 0.5], [0.5, -2.0]])}
    p = P(model, {"w": constraint})
    with pytest.raises(ValueError, match="outside the domain") as expected:
        p.to_vector(model)
    with pytest.raises(ValueError, match="'w") as found:
        jax.jit(lambda: p.unconstrain(model))()
    assert found.value.args == expected.value.args


@pytest.mark.parametrize(
    ("u", "message"),
    [
        ({"a": np.ones(2), "b": 1.0}, "b: structure NoneType -> float"),
        ({"a": None, "b": None}, "a: structure array -> NoneType"),
        (np.ones(2), "dict -> array"),
        ({"a": np.ones((3, 2)), "b": None}, r"'a' has shape \(3, 2\)"),
        ({"a": np.ones(2, int), "b": None}, "'a' is of type int64"),
    ],
)
def test_a_tree_that_does_not_fit_is_refused_by_path(u, message):
    model = {"a": np.ones(2), "b": 1.0}
    with pytest.raises(lw.LeafwiseError, match=message):
        P(model, "a").constrain(model, u)


def test_the_vector_of_a_bfloat16_leaf_can_have_two_limits():
    model = {"p": jnp.array([0.25, 0.5], jnp.bfloat16)}
    vec = P(model, {"p": lw.Bounds(0, 1)}).to_vector(model)
    np.testing.assert_allclose(vec.astype(float), [-np.log(3), 0], atol=0.01)


def test_limits_of_every_kind_in_one_leaf_give_the_closed_form_jacobian():
    model = {"w": np.array([2.5, 6, 0, 7])}
    p = P(model, {"w": lw.Bounds([2, 5, -np.inf, -np.inf], [4, np.inf, 3, np.inf])})
    with jax.debug_nans(True):
        vec = p.to_vector(model)
        np.testing.assert_allclose(vec, [-np.log(3), 0, np.log(3), 7], atol=1e-12)
        assert p.log_det_jacobian(vec) == pytest.approx(np.log(0.5 * 1.5 / 2 * 3))
        gradient = jax.grad(lambda vec: p.from_vector(model, vec)["w"].sum())(vec.at[3].set(1e4))
    np.testing.assert_allclose(gradient, [0.375, 1, -3, 1])
