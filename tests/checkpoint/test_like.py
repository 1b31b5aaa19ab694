"""Loading into a template: other people's models, strict matching, units and placement."""

import collections
import dataclasses
import functools
from typing import NamedTuple

import astropy.units
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import unxt
from checkpoint_tools import assert_identical, round_trip
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import leafwise as lw


@lw.model
class Line:
    width: object
    profile: object = lw.static(default="gauss")


class Point(NamedTuple):
    x: object
    y: object


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Grid:
    values: object
    size: int = dataclasses.field(metadata={"static": True})


def mlp(seed, **options):
    return eqx.nn.MLP(2, 3, 4, 2, key=jax.random.key(seed), **options)


def abstract(tree):
    return jax.eval_shape(lambda: tree)


@pytest.mark.slow
@pytest.mark.parametrize("sharded", [False, True])
def test_an_equinox_model_takes_its_functions_from_like(tmp_path, sharded):
    for like in (mlp(1), eqx.filter_eval_shape(mlp, 1)):
        loaded = round_trip(tmp_path, mlp(0), like, sharded)
        assert eqx.tree_equal(loaded, mlp(0), typematch=True)


def test_another_activation_is_refused(tmp_path):
    with pytest.raises(ValueError, match="'activation' is <function relu> .* <function tanh>"):
        round_trip(tmp_path, mlp(0), mlp(0, activation=jnp.tanh))


@pytest.mark.slow
def test_an_nnx_model_loads_with_its_random_state(tmp_path):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def network(seed, rate=0.5):
        rngs = nnx.Rngs(seed)
        layers = nnx.Linear(2, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)
        return nnx.Sequential(*layers, nnx.relu, nnx.Dropout(rate, rngs=rngs))

    x = jnp.arange(6, dtype="float32").reshape(3, 2)
    for like in (network(1), nnx.eval_shape(lambda: network(1))):
        model = network(0)
        model(x)
        assert np.array_equal(round_trip(tmp_path, model, like)(x), model(x))
    assert b"_pytree__" not in (tmp_path / "file.safetensors").read_bytes()
    state = nnx.state(model)
    assert_identical(round_trip(tmp_path, state, nnx.state(network(1))), state)
    with pytest.raises(ValueError, match=r"'layers\[3\].rate' is static 0.5 .* 0.1 in like"):
        round_trip(tmp_path, model, network(1, rate=0.1))


def test_optax_state_named_tuples_and_registered_dataclasses_load(tmp_path):
    model = {"line": Line(jnp.ones(2)), "point": Point(jnp.ones(1), Grid(jnp.ones(3), 3))}
    optimiser = optax.MultiSteps(optax.inject_hyperparams(optax.adamw)(0.1), 2)
    _, state = optimiser.update(model, optimiser.init(model), model)
    assert_identical(round_trip(tmp_path, (model, state), abstract((model, state))), (model, state))


def test_without_like_every_foreign_class_and_function_is_named(tmp_path):
    with pytest.raises(ValueError, match="Cannot rebuild") as caught:
        round_trip(tmp_path, {"p": [Point(1, 2), Point(3, 4)], "f": Line(1.0, jnp.exp)})
    assert "'p[0]', 'p[1]' is a " in str(caught.value)
    assert "Point, which is not a leafwise class. Pass like=" in str(caught.value)
    assert "'f.profile' holds <function exp>, which is not data, so only its" in str(caught.value)


def test_reordered_fields_are_matched_by_name(tmp_path):
    reordered = collections.namedtuple("Point", "y x")
    loaded = round_trip(tmp_path, Point(x=np.ones(2), y=np.zeros(2)), reordered(*np.empty((2, 2))))
    assert (loaded.x.tolist(), loaded.y.tolist()) == ([1, 1], [0, 0])


def test_every_difference_is_listed(tmp_path):
    stored = {"old": 1.0, "shape": np.ones(2), "dtype": np.ones(2), "box": [1], "none": None}
    like = {"new": 1.0, "shape": np.ones(3), "dtype": np.ones(2, "f4"), "box": (1,), "none": 1}
    with pytest.raises(ValueError, match="does not match like") as caught:
        round_trip(tmp_path, stored, like)
    assert str(caught.value).splitlines()[1:-1] == [
        "  'box' is list in the checkpoint, but tuple in like",
        "  'dtype' is float64[2] in the checkpoint, but float32[2] in like",
        "  'none' is None in the checkpoint, but 1 in like",
        "  'old' is 1.0 in the checkpoint, but not in like",
        "  'shape' is float64[2] in the checkpoint, but float64[3] in like",
        "  'new' is 1.0 in like, but not in the checkpoint",
    ]


@dataclasses.dataclass(frozen=True)
class Options:
    order: int


class Plain:
    def __init__(self, order):
        self.order, self.itself = order, self


@jax.tree_util.register_pytree_node_class
@dataclasses.dataclass
class Custom:
    values: object
    order: int

    def tree_flatten(self):
        return [self.values], self.order

    @classmethod
    def tree_unflatten(cls, order, children):
        return cls(*children, order)


@pytest.mark.parametrize(
    ("make", "stored", "wanted"),
    [
        (Line, "voigt", "gauss"),
        (Line, 2, 2.0),
        (Line, (1, 0.0), (1, -0.0)),
        (Line, jnp.exp, jnp.log),
        (Line, functools.partial(jnp.round, decimals=1), functools.partial(jnp.round, decimals=2)),
        (Line, Options(1), Options(2)),
        (Line, Point(1, 2), Point(1, 3)),
        (Line, Plain(1), Plain(2)),
        (Grid, 3, 4),
        (Custom, 3, 4),
        (lambda x, s: [x, unxt.StaticQuantity(s, "m")], np.ones(2), np.zeros(2)),
    ],
)
def test_the_template_never_overrules_a_stored_static_value(tmp_path, make, stored, wanted):
    loaded = round_trip(tmp_path, make(np.ones(1), stored), make(np.zeros(1), stored))
    assert jax.tree.leaves(loaded) == [1]
    with pytest.raises(ValueError, match="is static .* in the checkpoint, but .* in like"):
        round_trip(tmp_path, make(np.ones(1), stored), make(np.zeros(1), wanted))


def test_python_numbers_stand_for_any_scalar(tmp_path):
    stored = [jnp.float32(2.5), 7, "fitted"]
    assert_identical(round_trip(tmp_path, stored, [1.0, jnp.zeros((), "int32"), "start"]), stored)
    with pytest.raises(ValueError, match=r"float64\[3\] in the checkpoint, but 1.0 in like"):
        round_trip(tmp_path, np.ones(3), 1.0)


def test_partial_warns_with_each_skipped_path(tmp_path):
    lw.save(tmp_path / "a", {"body": np.ones(2), "head": np.ones(3), "old": 1})
    like = {"body": np.zeros(2), "head": np.zeros(1), "new": 5}
    with pytest.warns(lw.LeafwiseWarning, match="(?s)skipped.*'head'.*'old'.*'new'") as warned:
        loaded = lw.load(tmp_path / "a", like, partial=True)
    assert_identical(loaded, {"body": np.ones(2), "head": np.zeros(1), "new": 5})
    assert [w.filename for w in warned] == [__file__]
    assert "'body'" not in str(warned[0].message)
    with pytest.raises(ValueError, match="nothing for 'head', 'new', where like has only a Shape"):
        lw.load(tmp_path / "a", abstract(like), partial=True)


@pytest.mark.parametrize(
    "unit", ["km / s", "", "1.234567891234e-17 erg", astropy.units.imperial.mi]
)
def test_quantities_and_units_need_no_template(tmp_path, unit):
    tree = [unxt.Quantity(jnp.arange(2.0), unit), unxt.Angle(1.0, "deg"), Line(1, unxt.unit(unit))]
    quantity, angle, line = round_trip(tmp_path, tree)
    assert (type(quantity), type(angle)) == (type(tree[0]), unxt.Angle)
    assert quantity.value.tolist() == [0, 1]
    assert quantity.unit == line.profile == unxt.unit(unit)


def test_quantities_convert_to_the_unit_of_like(tmp_path):
    stored = Line(unxt.Quantity(jnp.array([1.5], "float32"), "km"))
    loaded = round_trip(tmp_path, stored, abstract(Line(unxt.Quantity(stored.width.value, "m"))))
    assert (loaded.width.unit, loaded.width.value.tolist()) == (unxt.unit("m"), [1500.0])
    assert loaded.width.dtype == np.float32


@pytest.mark.parametrize(
    ("value", "stored", "wanted", "message"),
    [
        (1.0, "km", "s", "in km in the checkpoint, but .* in s in like"),
        (1.0, "km", None, "in km in the checkpoint"),
        (1.0, "deg_C", "K", "in deg_C in the checkpoint"),
        (1500, "m", "km", r"int64\[\] in m in the checkpoint"),
        (np.float32(1), "kpc3", "cm3", "out of the range of float32"),
    ],
)
def test_a_unit_that_would_change_the_value_is_refused(tmp_path, value, stored, wanted, message):
    like = jnp.asarray(value) if wanted is None else unxt.Quantity(value, wanted)
    with pytest.raises(ValueError, match=f"'width' .*{message}"):
        round_trip(tmp_path, Line(unxt.Quantity(value, stored)), Line(like))


def test_like_and_device_decide_where_arrays_go(tmp_path):
    devices = jax.devices()
    rows = NamedSharding(Mesh(np.array(devices), "x"), PartitionSpec("x"))
    lw.save(tmp_path / "a", [jax.device_put(jnp.arange(8.0), rows), np.arange(8.0)])
    spread, host = lw.load(tmp_path / "a")
    assert (spread.devices(), spread.committed) == ({devices[0]}, False)
    spread, host = lw.load(tmp_path / "a", device=devices[2])
    assert (spread.devices(), type(host)) == ({devices[2]}, np.ndarray)
    like = [np.empty(8), jax.ShapeDtypeStruct((8,), "float64", sharding=rows)]
    host, spread = lw.load(tmp_path / "a", like)
    assert (spread.sharding, type(host)) == (rows, np.ndarray)
    assert spread.tolist() == host.tolist() == list(range(8))
    assert lw.load(tmp_path / "a", like, device=devices[1])[1].devices() == {devices[1]}


@pytest.mark.parametrize("shape", [(), (3,)])
def test_a_sharding_that_does_not_fit_names_the_leaf(tmp_path, shape):
    lw.save(tmp_path / "a", {"bias": jnp.ones(shape)})
    rows = NamedSharding(Mesh(np.array(jax.devices()), "x"), PartitionSpec("x"))
    with pytest.raises(lw.LeafwiseError, match="'bias' has shape"):
        lw.load(tmp_path / "a", device=rows)
