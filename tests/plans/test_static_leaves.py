"""`static_leaves` and `lower`."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pint
import pytest
from advice import refusal

import leafwise as lw

X = jnp.array([0.5, -1.0])


@pytest.fixture(scope="module")
def mlp():
    return eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(0))


def apply(model, x):
    return model(x)


@pytest.mark.parametrize(
    "rule", [callable, "model", "**", ["*.activation", "model.final_activation"]]
)
def test_a_stock_module_compiles_as_it_is(mlp, rule):
    f = lw.compile_tree(apply, static_leaves=rule)
    other = lw.replace(mlp, {"activation": jnp.tanh})
    for model in (mlp, mlp, other, mlp):
        np.testing.assert_allclose(f(model, x=X), model(X))
    assert [plan.calls for plan in f.plans] == [3, 1]
    assert f.plans[1].reason.startswith("model.activation: static")


def test_the_default_is_strict_and_its_advice_works(mlp):
    refusal(lambda: lw.compile_tree(apply)(mlp, X), "static_leaves='model'")
    f = lw.compile_tree(lambda tree: tree["x"], static_leaves=callable)
    refusal(lambda: f({"f": abs, "rate": 0.1, "x": X}), "'tree.rate' is the Python float")


@pytest.mark.parametrize("rule", [callable, "model"])
def test_a_training_step_returns_the_module(mlp, rule):
    def step(model):
        gradient = eqx.filter_grad(lambda m: m(X).sum())(model)
        return eqx.apply_updates(model, gradient), 1.0

    f = lw.compile_tree(step, static_leaves=rule, on_recompile="raise")
    found, one = f(f(mlp)[0])
    assert lw.diff(found, step(step(mlp)[0])[0], atol=1e-12) == []
    assert isinstance(one, jax.Array)
    assert lw.audit(f, mlp) == []


def test_values_that_python_calls_equal_get_their_own_plans():
    f = lw.compile_tree(
        lambda *a, k: a[0]["n"] * a[1] * k, static_leaves="a[0].n", static_argnames="k"
    )
    found = [f({"n": n}, jnp.int32(3), k=2) for n in (2, 2.0, 3)]
    assert [(x.item(), x.dtype.kind) for x in found] == [(12, "i"), (12.0, "f"), (18, "i")]


def test_it_works_under_transformations_and_after_pickling(mlp):
    f = pickle.loads(pickle.dumps(lw.compile_tree(apply, static_leaves=callable)))
    np.testing.assert_allclose(jax.jacrev(lambda x: f(mlp, x))(X), jax.jacrev(mlp)(X))


@pytest.mark.parametrize(
    ("rule", "value", "advice"),
    [
        ("tree.nn", 1, "nearest paths are 'tree.n'"),
        ("tree.n", X, "an array cannot be static"),
        ("tree.n", {1}, "static leaf 'tree.n' holds a set"),
        ("tree.n", float("nan"), "not self-equal"),
        (True, 1, "such as callable"),
        (int, 1, "such as callable"),
        ("tree..n", 1, "Cannot read the selector"),
    ],
)
def test_bad_input_is_refused(rule, value, advice):
    refusal(lambda: lw.compile_tree(lambda tree: 0.0, static_leaves=rule)({"n": value}), advice)


def test_lower_takes_shapes_and_its_executable_is_called_as_jits_is():
    def f(tree, power, *, z, shift):
        return {"y": tree["x"] ** power + shift - z}

    options = {"static_argnames": "power", "donate_argnames": "shift"}
    compiled = lw.compile_tree(f, **options)
    tree = {"x": jax.ShapeDtypeStruct((2,), float)}
    lowered = compiled.lower(tree, 3, shift=X, z=np.ones(2))
    assert (
        lowered.args_info == jax.jit(f, **options).lower(tree, 3, shift=X, z=np.ones(2)).args_info
    )
    assert compiled.plans == ()
    found = lowered.compile()({"x": X}, shift=jnp.full(2, 3.0), z=jnp.ones(2))
    np.testing.assert_array_equal(found["y"], [2.125, 1.0])
    refusal(lambda: compiled.lower({"x": 1.0}, 3, shift=X, z=X), "'tree.x' is the Python float")


def test_a_lowered_call_has_none_for_static_leaves(mlp):
    run = lw.compile_tree(apply, static_leaves=callable).lower(mlp, X).compile()
    np.testing.assert_allclose(run(eqx.filter(mlp, eqx.is_array), X), mlp(X))


def test_a_method_is_lowered_with_its_object():
    @lw.model
    class Scale:
        factor: jax.Array

        @lw.compile_tree
        def times(self, x):
            return self.factor * x

    np.testing.assert_array_equal(Scale(X).times.lower(X).compile()(Scale(2 * X), X), [0.5, 2.0])


@pytest.mark.parametrize("how", [{"static_leaves": "length"}, {"static_argnames": "length"}])
def test_equal_quantities_in_other_units_get_programs_of_their_own(how):
    scaled = lw.compile_tree(lambda x, length: x * length.magnitude, **how)
    for size, unit in [(1.0, "km"), (1000.0, "m"), (1.0, "km")]:
        np.testing.assert_array_equal(scaled(X, pint.Quantity(size, unit)), size * X)
