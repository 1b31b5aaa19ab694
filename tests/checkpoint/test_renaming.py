"""`rename`, a model as the template of its result, and `load`'s options on a series."""

import ast
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from advice import refusal

import leafwise as lw

X = np.arange(6.0)
Y = np.array([1.1, 2.9, 5.0, 7.1, 8.8, 11.2])


def line(*names, ours=False):
    """A class with a slope and a level under these names, and then any other fields."""

    def call(self, x):
        return getattr(self, names[0]) * x + getattr(self, names[1])

    body = {"__annotations__": dict.fromkeys(names, float), "__call__": call}
    return lw.model(type("Line", (), body)) if ours else type("Line", (eqx.Module,), body)


Old, New = line("sigma", "level"), line("gain", "level")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "a.safetensors"


def advised(file, like):
    """What loads with the rules that the refusal spells out."""
    message = refusal(lambda: lw.load(file, like), "rename={")
    return lw.load(file, like, rename=ast.literal_eval(re.search("rename=({.*})", message)[1]))


def test_the_advice_for_a_new_name_reaches_optimiser_state_and_a_parameterization(file):
    def run(cls, name, value):
        model = cls(jnp.array(value), jnp.array(2 * value))
        p = lw.Parameterization(model, {name: lw.Exp()}, tied={"level": lw.Tie(name, 2)})
        state = optax.adam(0.1).update(model, optax.adam(0.1).init(model))[1]
        return {"model": model, "p": p, "state": state}

    lw.save(file, run(Old, "sigma", 3.0))
    like = run(New, "gain", 1.0)
    assert "migration" not in refusal(lambda: lw.load(file, like), "{'**.sigma': 'gain'}")
    assert lw.diff(advised(file, like), run(New, "gain", 3.0)) == []
    refusal(lambda: lw.migration(New, from_version=1), "rename=")


def test_the_advice_spares_a_namesake_and_does_not_guess_among_several(file):
    lw.save(file, {"line": Old(1.0, 2.0), "sigma": 3.0})
    found = advised(file, {"line": New(0.0, 0.0), "sigma": 0.0})
    assert found == {"line": New(1.0, 2.0), "sigma": 3.0}
    refusal(lambda: lw.load(file, {"line": line("a", "b")(0.0, 0.0), "sigma": 0.0}), "'new_name'")


def test_keys_containers_and_static_fields_are_renamed_from_their_stored_names(file):
    def module(name):
        body = {"__annotations__": {name: str}, name: eqx.field(static=True)}
        return type("Named", (eqx.Module,), body)("text")

    lw.save(file, {"x": 1, "y": 2, "in": {"z": module("label")}})
    rules = {"x": "y", "y": "x", "in": "odd key", "in.z": "w", "in.z.label": "title"}
    like = {"x": 0, "y": 0, "odd key": {"w": module("title")}}
    assert lw.load(file, like, rename=rules) == like | {"x": 2, "y": 1}
    assert lw.load(file, raw=True, rename=rules)["odd key"] == {"w": {"title": "text"}}


def test_our_own_classes_need_neither_like_nor_a_migration(file):
    lw.save(file, [line("sigma", "level", ours=True)(1.0, 2.0)])
    cls = line("gain", "level", ours=True)
    refusal(lambda: lw.load(file), "pass rename=")
    assert lw.diff(lw.load(file, rename={"[*].sigma": "gain"}), [cls(1.0, 2.0)]) == []
    refusal(lambda: lw.load(file, rename={"[0].sigma": "[0].gain"}), "only the new name")
    refusal(lambda: lw.load(file, [cls(1.0, 2.0)]), "add a migration")


@pytest.mark.parametrize(
    ("rules", "advice"),
    [
        ({"**.sgima": "gain"}, "nearest paths are '[0].sigma'"),
        ({"[0].sigma[0]": "gain"}, "matches no field"),
        ({"[0][0]": "gain"}, "matches no field"),
        ({"": "gain"}, "matches no field"),
        ({"[0]": "first"}, "no name to change"),
        ({"**.sigma": "level"}, "both be called 'level'"),
        ({"**.sigma": "a", "[0].sigma": "b"}, "Two rules"),
        ({"**.sigma": 1}, "as in {'**.scale': 'gain'}"),
        ("sigma", "as in {'**.scale': 'gain'}"),
        ({"a..b": "c"}, "Cannot read the selector"),
    ],
)
def test_a_bad_rule_is_refused(file, rules, advice):
    lw.save(file, [Old(np.ones(2), 2.0)])
    refusal(lambda: lw.load(file, raw=True, rename=rules), advice)


def residuals(model, y):
    return model(X) - y


ROWS = {"args": (np.stack([Y, 2 * Y]),), "in_axes": (None, 0)}
FITS = {
    "single": lambda: lw.fit(residuals, Old(1.0, 0.0), args=(Y,)),
    "batch": lambda: lw.fit(residuals, Old(1.0, 0.0), **ROWS),
    "shared": lambda: lw.fit(residuals, Old(1.0, 0.0), shared="level", **ROWS),
    "curve": lambda: lw.fit_curve(Old(1.0, 0.0), X, Y, sigma=0.1),
    "noise": lambda: lw.fit_curve(Old(1.0, 0.0), X, Y, noise="red"),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::leafwise.LeafwiseWarning")
@pytest.mark.parametrize("kind", FITS)
def test_a_result_loads_with_its_model_as_it_was_or_has_become(file, kind):
    result = FITS[kind]()
    lw.save(file, {"run": result})
    for like in (Old(0.0, 0.0), Old(jnp.zeros((), "f4"), np.zeros(())), result):
        assert lw.diff(lw.load(file, {"run": like})["run"], result) == []
    like = {"run": New(0.0, 0.0)}
    wider = {"run": line("sigma", "level", "added")(0.0, 0.0, 7.0)}
    added = lw.load(file, wider, partial=True)["run"]
    assert np.all(added.model.added == 7)
    np.testing.assert_array_equal(added.errors["sigma"], result.errors["sigma"])
    for found in (advised(file, like), lw.load(file, like, rename={"run.sigma": "gain"})):
        assert type(found["run"]) is type(result)
        np.testing.assert_array_equal(found["run"].model.gain, result.model.sigma)
        np.testing.assert_array_equal(found["run"].errors["gain"], result.errors["sigma"])
    refusal(lambda: lw.load(file, like, partial=True), "rename=")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::leafwise.LeafwiseWarning")
def test_renamed_terms_of_a_curve_keep_their_values_in_their_new_order(file):
    terms = {"a": Old(1.0, 0.0), "b": Old(0.0, 5.0)}
    result = lw.fit_curve(terms, X, Y, noise="red", fixed={"b.sigma": 0.0, "b.level": 5.0})
    lw.save(file, result)
    found = lw.load(file, {"z": terms["a"], "b": terms["b"]}, rename={"a": "z"})
    assert lw.diff(found.model, {"z": result.model["a"], "b": result.model["b"]}) == []


def test_a_curve_whose_starts_were_guessed_is_a_template_as_it_was_given(file):
    def decay(x, height, rate):
        return height * jnp.exp(-rate * x)

    x = np.linspace(0, 10, 60)
    y = 3 * np.exp(-((x - 5) ** 2)) + 0.1 * x + decay(x, 2, 1) + 0.01 * np.sin(40 * x)
    shapes = lw.shapes
    curve = [shapes.Gaussian(), shapes.Polynomial(1), shapes.Function(decay, height=2, rate=1)]
    lw.save(file, result := lw.fit_curve(curve, x, y))
    assert lw.diff(lw.load(file, curve), result) == []


def test_equal_values_are_told_apart_and_a_results_own_parts_are_out_of_reach(file):
    result = lw.fit(
        lambda m: [m["a"] - 1, 2 * (m["b"] - 1)], {"a": 1.0, "b": 1.0}, scale_errors=False
    )
    lw.save(file, result)
    assert lw.load(file, rename={"a": "b", "model.b": "a"}).errors == {"b": 1, "a": 0.5}
    for own in ("**.cost", "model", "fits"):
        refusal(lambda: lw.load(file, rename={own: "x"}), "matches no field")  # noqa: B023


def test_a_series_takes_the_options_of_load(tmp_path):
    series, device = lw.CheckpointSeries(tmp_path), jax.devices()[1]
    series.save(1, Old(jnp.ones(()), 2.0))
    like = line("gain", "level", "added")(0.0, 0.0, 3.0)
    for step in (None, 1):
        with pytest.warns(lw.LeafwiseWarning, match="'added'") as caught:
            _, found = series.load(
                like, step, partial=True, device=device, rename={"sigma": "gain"}
            )
        assert (caught[0].filename, found.gain.device) == (__file__, device)
        assert jax.tree.leaves(found) == [1, 2, 3]
    assert series.load(raw=True) == (1, {"sigma": 1, "level": 2})
