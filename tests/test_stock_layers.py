"""Equinox's layers survive stacking, saving, compiling and training, as they do in Equinox."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from advice import refusal
from equinox import nn
from stock_layers import KEY, LAYERS, X, built, configuration

import leafwise as lw

each_layer = pytest.mark.parametrize("name", LAYERS)


@pytest.mark.slow
@each_layer
def test_a_stack_computes_what_its_members_do(name):
    members, call = [built(name, seed) for seed in range(2)], LAYERS[name][1]
    ensemble, expected = lw.stack(members), list(map(call, members))
    np.testing.assert_allclose(
        eqx.filter_jit(eqx.filter_vmap(call))(ensemble), expected, atol=1e-12
    )
    np.testing.assert_array_equal(call(lw.unstack(ensemble)[1]), expected[1])


@pytest.mark.slow
@each_layer
def test_a_saved_model_computes_the_same(name, tmp_path):
    model, call = built(name, 0), LAYERS[name][1]
    lw.save(tmp_path / "a", model)
    for like in (built(name, 1), eqx.filter_eval_shape(built, name, 1)):
        np.testing.assert_array_equal(call(lw.load(tmp_path / "a", like)), call(model))


@pytest.mark.slow
@each_layer
def test_a_wildcard_frees_what_equinox_trains(name, tmp_path):
    model, call = built(name, 0), LAYERS[name][1]
    p = lw.Parameterization(model, "**")
    u = p.unconstrain(model)
    assert lw.paths(u) == lw.paths(eqx.filter(model, eqx.is_inexact_array))
    decayed = p.constrain(model, jax.tree.map(lambda x: x / 2, u))
    assert configuration(decayed) == configuration(model)
    jax.eval_shape(jax.grad(lambda u: call(p.constrain(model, u)).sum()), u)
    lw.save(tmp_path / "a", (p, u))
    assert lw.diff(lw.load(tmp_path / "a", (p, p.unconstrain(decayed)))[1], u) == []


@pytest.mark.slow
@pytest.mark.parametrize("name", ["dropout", "shared", "attention"])
def test_the_advice_of_a_compiled_call_works_and_audits_clean(name):
    model, call = built(name, 0), LAYERS[name][1]
    message = refusal(lambda: lw.compile_tree(lambda m: call(m))(model), "static_leaves='m'")
    assert "as_arrays" not in message
    assert "Register" not in message
    compiled = lw.compile_tree(lambda m: (call(m), m), static_leaves="m")
    np.testing.assert_allclose(compiled(model)[0], call(model))
    assert lw.audit(compiled, model) == []


def test_a_rate_is_freed_only_by_its_name():
    model = lw.as_arrays(built("dropout", 0))
    weights = lw.Parameterization(model, "layers[0]")
    for p in (
        *(lw.Parameterization(model, free) for free in ("**", "layers", "layers[*].*")),
        weights.free("**"),
        lw.Parameterization.from_where(model, lambda m: m.layers),
        lw.Parameterization.from_filter(model, True),
    ):
        assert p.names == weights.names
    for rate in ("layers[1].p", "**.p"):
        assert lw.Parameterization(model, rate).names == ("layers[1].p",)


def test_a_users_own_numbers_stay_data():
    class Line(eqx.Module):
        p: float

    assert lw.Parameterization(Line(1.0)).names == ("p",)
    assert lw.stack([Line(1.0)] * 2).p.shape == lw.stack([{"on": True}] * 2)["on"].shape == (2,)


def test_settings_that_differ_are_stacked():
    assert lw.stack([nn.Dropout(0.25), nn.Dropout(0.5)]).p.tolist() == [0.25, 0.5]
    mixed = [built("dropout", 0), built("inference", 1)]
    with pytest.warns(lw.LeafwiseWarning, match=r"'layers\[1\].inference'.*\n.*inference_mode"):
        lw.stack(mixed)
    assert lw.stack(nn.inference_mode(mixed)).layers[1].inference is True


def test_members_with_state_are_made_as_the_refusal_says():
    def make():
        return nn.BatchNorm(2, "rows", mode="ema")

    refusal(lambda: lw.stack([make(), make()]), "make_with_state")
    assert lw.stack([nn.make_with_state(make)() for _ in "ab"])[0].weight.shape == (2, 2)


def test_functions_that_close_over_other_values_are_not_taken_for_one():
    def scaling(by):
        return nn.Lambda(lambda x: by * x)

    assert lw.stack([scaling(2), scaling(2)]).fn(1) == 2
    for one, other in ((2, 3), (2, 2.0), (jnp.ones(1), jnp.ones(2))):
        refusal(lambda: lw.stack([scaling(one), scaling(other)]), "at fn")  # noqa: B023


def test_a_renamed_layer_with_state_loads_as_the_refusals_say(tmp_path):
    def build(name, seed):
        body = {"__annotations__": {name: nn.SpectralNorm}}
        key = jax.random.key(seed)
        layer = nn.SpectralNorm(nn.Linear(2, 2, key=key), "weight", key=key)
        return nn.make_with_state(type("Net", (eqx.Module,), body))(layer)

    saved, like, rules = build("old", 0), build("new", 1), {"**.old": "new"}
    lw.save(tmp_path / "a", saved)
    refusal(lambda: lw.load(tmp_path / "a", like), f"rename={rules}")
    refusal(lambda: lw.load(tmp_path / "a", like, rename=rules), "partial=True")
    with pytest.warns(lw.LeafwiseWarning, match="marker"):  # Equinox names state by its path
        found = lw.load(tmp_path / "a", like, rename=rules, partial=True)
    assert lw.diff(jax.tree.leaves(found), jax.tree.leaves(saved)) == []


def test_a_saved_inference_flag_comes_back(tmp_path):
    lw.save(tmp_path / "a", built("inference", 0))
    assert lw.load(tmp_path / "a", built("dropout", 1)).layers[1].inference is True


def test_a_network_with_dropout_and_a_shared_part_is_fitted_saved_and_loaded(tmp_path):
    def build():
        first = nn.Linear(1, 1, use_bias=False, key=KEY)
        layers = nn.Sequential([first, nn.Dropout(0.5, inference=True), first])
        return nn.Shared(layers, lambda s: s[2].weight, lambda s: s[0].weight)

    x = X.reshape(-1, 1)
    result = lw.fit(lambda m: jax.vmap(m())(x) - 4 * x - 0.1, build())
    assert abs(result.model.pytree[0].weight.item()) == pytest.approx(2)
    lw.save(tmp_path / "a", result)
    assert lw.load(tmp_path / "a", like=build()).errors == result.errors
