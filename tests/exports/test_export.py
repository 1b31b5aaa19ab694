"""Exported functions: what they take, what they refuse, and where they run."""

import datetime
import enum
import pickle
import sys
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import unxt
from advice import refusal
from checkpoint_tools import flip, run_python

import leafwise as lw

X = np.array([0.0, 1.0, 2.0])


class Band(enum.IntEnum):
    RED = 1


@lw.model
class Line:
    slope: object
    power: int = lw.static(default=2)


@lw.model
class Other:
    slope: object
    power: int = lw.static(default=2)


class Answer(NamedTuple):
    y: object
    line: object


@lw.compile_tree(static_argnames="scale")
def predict(line, x, scale=1):
    return Answer(scale * line.slope * x**line.power, line)


@pytest.fixture
def file(tmp_path):
    path = tmp_path / "predict.safetensors"
    lw.export(path, predict, Line(jnp.array(1.0)), jax.ShapeDtypeStruct((3,), float))
    return path


@pytest.mark.parametrize(
    "line", [Line(jnp.array(3.0)), Line(3), {"slope": 3.0}, {"slope": np.float64(3), "power": 2}]
)
def test_it_takes_new_values_in_classes_or_dicts(file, line):
    found = lw.load_export(file)(line, x=X)
    np.testing.assert_array_equal(found["y"], [0, 3, 12])
    assert found["line"] == {"slope": 3.0, "power": 2}


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda f: f(Line(1.0), X[:2]), "'x' is float64[2], but was exported as float64[3]"),
        (lambda f: f(Line(1.0), X.astype("f4")), "'x' is float32[3]"),
        (lambda f: f(Line(1.0), list(X)), "'x' is list"),
        (lambda f: f(Line(1.0), unxt.Quantity(X, "km")), "'x' is float64[3] in km"),
        (lambda f: f(Line(1j), X), "'line.slope' is 1j"),
        (lambda f: f(Line(1.0, 3), X), "'line.power' is 3, but was exported as the static value 2"),
        (lambda f: f({"slope": 1.0, "power": 2.0}, X), "'line.power' is 2.0"),
        (lambda f: f(Other(1.0), X), "'line' is Other, but was exported as Line"),
        (lambda f: f({}, X), "'line.slope' is missing"),
        (lambda f: f({"slope": 1.0, "tilt": 0}, X), "'line.tilt' was not there"),
        (lambda f: f(None, X), "'line' is None"),
        (lambda f: f(Line(1.0), X, scale=2), "'scale' is 2"),
        (lambda f: f(Line(1.0), jax.ShapeDtypeStruct((3,), float)), "which has no data"),
        (lambda f: jax.grad(lambda s: f(Line(s), X)["y"][1])(1.0), "jax.value_and_grad"),
        (lambda f: f(Line(1.0)), "needs 'x'"),
        (lambda f: f(Line(1.0), X, 1), "Call it as predict(line, x, scale=...)"),
        (lambda f: f(Line(1.0), X, x=X), "'x' twice"),
        (lambda f: f(Line(1.0), y=X), "no argument 'y'"),
    ],
)
def test_arguments_are_checked_by_path(file, call, advice):
    refusal(lambda: call(lw.load_export(file)), advice)


def test_it_runs_under_jit_and_is_not_narrowed(file):
    f = lw.load_export(file)
    np.testing.assert_array_equal(jax.jit(lambda s: f({"slope": s}, X)["y"])(2.0), [0, 2, 8])
    with jax.enable_x64(False):
        refusal(lambda: f(Line(1.0), X.astype("f4")), "Enable x64")


def test_it_can_be_mapped_pickled_and_given_masked_data(file):
    f = pickle.loads(pickle.dumps(lw.load_export(file)))
    found = jax.vmap(lambda s: f(Line(s), np.ma.masked_less(X, 1))["y"])(jnp.array([1.0, 2.0]))
    np.testing.assert_array_equal(found, [[np.nan, 1, 4], [np.nan, 2, 8]])


def test_a_gradient_can_be_exported(file):
    lw.export(file, jax.value_and_grad(lambda m: m.slope**m.power), Line(jnp.array(1.0)))
    assert lw.load_export(file)({"slope": 3.0}) == (9, {"slope": 6, "power": 2})


def test_keywords_keys_units_shards_and_odd_dict_keys_survive(tmp_path):
    def f(unused, *, b, a):
        return b["q"] * jax.random.uniform(a[Band.RED]), a[2] - b["n"]

    def given(seed):
        b = {"q": unxt.Quantity(jnp.arange(4.0) + seed, "km"), "n": np.array([seed], ">i8")}
        return {"a": {Band.RED: jax.random.key(seed), 2: jnp.arange(4)}, "b": b}

    example = given(0)
    rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "x"), jax.P("x"))
    example["a"][2] = jax.device_put(example["a"][2], rows)
    lw.export(tmp_path / "f", f, X, **example)
    expected = lw.compile_tree(f)(X, **given(5))
    assert lw.diff(lw.load_export(tmp_path / "f")(X, **given(5)), expected) == []


def test_a_parameterization_must_be_the_one_exported(tmp_path):
    model = {"w": jnp.arange(3.0)}
    first, second = (lw.Parameterization(model, [f"w[{i}]"]) for i in (0, 1))
    lw.export(tmp_path / "f", lambda p, m: p.to_vector(m), first, model)
    f = lw.load_export(tmp_path / "f")
    assert f(first, {"w": X + 5}) == 5
    refusal(lambda: f(second, model), "'p.")


READER = """
import sys
import jax
import numpy as np
import leafwise as lw

jax.config.update("jax_enable_x64", True)
f, model = lw.load_export(sys.argv[1]), lw.load(sys.argv[2], raw=True)
print(float(f(model, np.array([[4.0, 0.0], [0.0, 9.0]]))[0]), "equinox" in sys.modules)
"""


@pytest.mark.slow
def test_a_module_runs_with_new_weights_in_a_process_without_its_library(tmp_path):
    def f(model, matrix):
        return model(jnp.diag(jnp.linalg.cholesky(matrix)))

    old, new = (eqx.nn.MLP(2, 1, 8, 1, key=jax.random.key(seed)) for seed in (0, 1))
    lw.export(tmp_path / "f", lw.compile_tree(f, static_leaves=callable), old, jnp.eye(2))
    lw.save(tmp_path / "model", new)
    value, imported = run_python(READER, tmp_path / "f", tmp_path / "model").split()
    assert float(value) == pytest.approx(float(new(jnp.array([2.0, 3.0]))[0]), rel=1e-12)
    assert imported == "False"
    other = lw.replace(new, {"activation": jnp.tanh})
    refusal(lambda: lw.load_export(tmp_path / "f")(other, jnp.eye(2)), "'model.activation' is")


def test_what_cannot_be_exported_leaves_the_old_file(file):
    def chatty(x):
        return jax.pure_callback(np.sin, x, x)

    before = file.read_bytes()
    refusal(lambda: lw.export(file, chatty, X), "cannot call back into Python")
    refusal(lambda: lw.export(file, predict, Line(1.0), X), "'line.slope' is the Python float")
    refusal(lambda: lw.export(predict, file, X), "The path comes first")
    assert file.read_bytes() == before


def test_load_gives_data_and_never_touches_the_program(file, monkeypatch):
    monkeypatch.delattr(jax.export, "deserialize")
    assert lw.load(file)["program"].dtype == np.uint8


def test_damage_and_other_files_are_refused(file, tmp_path):
    tree = lw.load(file)
    for changed, version, advice in [
        (tree, None, "Read it with leafwise.load"),
        (tree, 3, "export format 3"),
        (tree | {"signature": "{}"}, 1, "is damaged"),
        (tree | {"program": np.zeros(8, np.uint8)}, 1, "cannot read the program"),
    ]:
        lw.save(tmp_path / "b", changed, metadata={"leafwise_export": version})
        refusal(lambda: lw.load_export(tmp_path / "b"), advice)
    flip(file, file.stat().st_size - 1)
    refusal(lambda: lw.load_export(file), "'program' does not match its checksum")


def rewrite(file, days_ago=0, **about):
    tree = lw.load(file)
    date = datetime.datetime.now(datetime.UTC).date() - datetime.timedelta(days_ago)
    tree["about"] |= {"date": date.isoformat(), **about}
    lw.save(file, tree, metadata=lw.read_metadata(file))


@pytest.mark.parametrize(("version", "days"), [(jax.__version__, 5000), ("0.9.0", 180)])
def test_it_runs_while_jax_promises_to(file, version, days):
    rewrite(file, days, jax=version)
    assert lw.load_export(file)(Line(1.0), X)["y"][2] == 4


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"jax": "0.9.0", "days_ago": 185}, "pip install 'jax==0.9.0'"),
        ({"jax": "99.0.0"}, "this is the earlier JAX"),
        ({"platforms": ["tpu"]}, "exported for tpu"),
    ],
)
def test_it_is_refused_beyond_that(file, changes, advice):
    rewrite(file, **changes)
    refusal(lambda: lw.load_export(file), advice)


def test_the_missing_extra_is_named(file, monkeypatch):
    monkeypatch.setitem(sys.modules, "flatbuffers", None)
    refusal(lambda: lw.load_export(file), "leafwise[export]")
    refusal(lambda: lw.export(file, jnp.sin, X), "leafwise[export]")
