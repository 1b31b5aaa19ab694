"""What goes in comes out, and what could not is refused before anything is written."""

import collections
import dataclasses
import datetime
import enum
import functools
import pathlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from checkpoint_tools import assert_identical, round_trip, run_python
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import leafwise as lw


@lw.model
class Box:
    content: object
    setting: object = lw.static(default=None)


class Shape(enum.Enum):
    GAUSS = 1
    VOIGT = 2


class Access(enum.IntFlag):
    READ = 1
    WRITE = 2


NUMBERS = [
    *("bool", "int8", "uint16", "int32", "uint64", "float16", "float32", "float64", "bfloat16"),
    *("complex64", "complex128", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn", "int4", "uint2"),
]


@pytest.mark.parametrize("sharded", [False, True])
def test_arrays_keep_their_library_dtype_and_shape(tmp_path, sharded):
    tree = {
        name: [
            xp.asarray(np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(jnp.dtype(name)))
            for xp in (np, jnp)
            for shape in [(), (0, 3), (2, 1, 2)]
        ]
        for name in NUMBERS
    }
    tree["scalars"] = [np.float32(1.5), np.int8(-3), np.bool_(True), np.complex128(1j)]
    assert_identical(round_trip(tmp_path, tree, sharded=sharded), tree)


@pytest.mark.parametrize("sharded", [False, True])
def test_random_keys_give_the_same_numbers(tmp_path, sharded):
    keys = [jax.random.key(1), jax.random.split(jax.random.key(2, impl="rbg"), (2, 3))]
    tree = [*keys, jax.random.PRNGKey(3)]
    for like in (None, jax.eval_shape(lambda: tree)):
        loaded = round_trip(tmp_path, tree, like, sharded)
        assert_identical(loaded, tree)
        assert jax.random.normal(loaded[0]) == jax.random.normal(keys[0])


def test_weakly_typed_arrays_promote_as_before(tmp_path):
    with jax.enable_x64(False):
        narrow = jnp.full(2, 0.1)
    tree = [jnp.asarray(0.1), jnp.asarray(3), jnp.asarray(1j), narrow]
    loaded = round_trip(tmp_path, tree)
    assert_identical(loaded, tree)
    assert (loaded[0] * jnp.ones(2, "float16")).dtype == np.float16


LEAVES = [
    *(1, True, 1.0, -0.0, float("nan"), -float("inf"), 2**200, complex(1, float("inf"))),
    *("", "ünï\ud800\x00", b"\xff", None, Shape.VOIGT, frozenset({1}), np.str_("a")),
    np.array(["H-alpha", "OIII"]),
    np.array([b"ab"]),
    np.array(["2020-01-01", "NaT"], "datetime64[ns]"),
    np.timedelta64(3, "D"),
    np.arange(3, dtype=">f8"),
    np.arange(3, dtype=">c16"),
]


@pytest.mark.parametrize("leaf", LEAVES, ids=ascii)
def test_a_leaf_comes_back_as_it_went_alone_or_inside(tmp_path, leaf):
    assert_identical(round_trip(tmp_path, leaf), leaf)
    assert_identical(round_trip(tmp_path, [leaf], like=[leaf]), [leaf])


@pytest.mark.parametrize(
    "view",
    [
        np.transpose,
        lambda a: a[::2, ::-1],
        np.asfortranarray,
        lambda a: np.broadcast_to(a[0], (3, 4)),
    ],
)
@pytest.mark.parametrize("dtype", ["float32", ">i4", "complex128"])
def test_a_strided_array_keeps_its_elements(tmp_path, view, dtype):
    array = view(np.arange(12).reshape(3, 4).astype(dtype))
    loaded = round_trip(tmp_path, array)
    assert loaded.tolist() == array.tolist()
    assert loaded.flags.writeable


def test_containers_keep_their_types_and_keys(tmp_path):
    tree = {
        "ints": {3: np.ones(1), -1: None},
        "tuples": {(1, "a"): 1.0},
        "enums": {Access.READ: (), Access.WRITE: []},
        "odd key/['x']": {"": np.ones(2), "a.b": np.ones(3), "a": {"b": np.ones(4)}},
        "__metadata__": np.ones(5),
        "ordered": collections.OrderedDict(z=1, a=2),
        "default": collections.defaultdict(list, a=[1]),
    }
    loaded = round_trip(tmp_path, tree)
    assert_identical(loaded, tree)
    assert [type(key) for key in loaded["enums"]] == [Access, Access]
    assert loaded["default"]["new"] == []


STATICS = [
    *(2, 2.0, True, -0.0, "2", b"2", None, ..., 1j, float("inf"), range(1, 9, 2)),
    *((1, (2.0, "x")), frozenset({(1, 2)}), Shape.GAUSS, Access.READ | Access.WRITE),
    *(np.dtype("float32"), np.dtype(">i2"), np.float32, jnp.float32, jnp.bfloat16, jnp.bool_),
    *(float, np.bool_, np.float32(0.1), pathlib.Path("a/b"), datetime.datetime(2020, 1, 2, 3)),
]


@pytest.mark.parametrize("setting", STATICS, ids=repr)
def test_a_static_value_keeps_its_exact_type(tmp_path, setting):
    loaded = round_trip(tmp_path, Box(1.0, setting)).setting
    assert (type(loaded), repr(loaded)) == (type(setting), repr(setting))


def test_loading_runs_no_constructor_and_keeps_roles(tmp_path):
    @lw.PytreePolicy(static_keys="order", ignore_defaults={"cache": dict}).register
    class Filter:
        def __init__(self, gain):
            self.gain, self.order, self.name, self.cache = 2 * gain, 3, "low", {"stale": 1}

    loaded = round_trip(tmp_path, Filter(1.0))
    assert (loaded.gain, loaded.order, loaded.name, loaded.cache) == (2.0, 3, "low", {})
    mask = jax.tree.map(lambda _: True, loaded)
    assert jax.tree.leaves(round_trip(tmp_path, mask)) == [True]


def test_a_tree_as_deep_as_is_allowed_loads(tmp_path):
    setting = 0
    for _ in range(32):
        setting = (setting,)
    tree = Box(np.ones(1), setting)
    for _ in range(199):
        tree = Box(tree)
    assert_identical(round_trip(tmp_path, tree), tree)
    assert_identical(round_trip(tmp_path, tree, like=tree), tree)


def test_a_loaded_array_can_be_donated(tmp_path):
    loaded = round_trip(tmp_path, jnp.arange(4096.0))
    assert jax.jit(lambda x: x + 1, donate_argnums=0)(loaded)[-1] == 4096


def test_metadata_comes_back_with_its_types(tmp_path):
    metadata = {
        "step": 3,
        "run": {"shape": (2, 3), "tags": ["a"]},
        "day": datetime.date(2020, 1, 2),
    }
    lw.save(tmp_path / "a", 1, metadata={**metadata, "loss": jnp.float32(0.5)})
    assert repr(lw.read_metadata(tmp_path / "a")) == repr({**metadata, "loss": np.float32(0.5)})
    lw.save(tmp_path / "a", 1)
    assert lw.read_metadata(tmp_path / "a") == {}


def test_other_readers_find_arrays_under_their_paths(tmp_path):
    tree = {"box": [Box(jnp.arange(3.0))], "z": np.array([1 + 2j]), "__metadata__": np.ones(1)}
    lw.save(tmp_path / "a", tree)
    tensors = safetensors.numpy.load_file(tmp_path / "a")
    assert sorted(tensors) == ["['__metadata__']", "box[0].content", "z"]
    assert tensors["box[0].content"].tolist() == [0, 1, 2]
    assert tensors["z"].view("complex128").tolist() == [[1 + 2j]]


def test_equal_trees_give_equal_files(tmp_path):
    for name, keys in (("a", "xyz"), ("b", "zyx")):
        lw.save(tmp_path / name, {key: Box(np.ones(2), frozenset(keys)) for key in keys})
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


@dataclasses.dataclass
class Unregistered:
    weights: object = 1.0

    def __call__(self):
        return self.weights


def released():
    array = jnp.ones(3)
    array.delete()
    return array


def cycle():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Unregistered, "Unregistered.*\n.*registered"),
        (lambda: np.array([object()]), "array of object"),
        (lambda: np.zeros(2, "f4,i4"), "columns"),
        (lambda: np.ma.masked_invalid([1.0, np.nan]), r"\.mask"),
        (lambda: jax.ShapeDtypeStruct((2,), "float32"), "no data"),
        (released, "released or donated"),
        (cycle, "cycle"),
        (lambda: np.ones([1] * 33), "32 axes"),
        (lambda: collections.OrderedDict({object(): 1, object(): 2}), "keys do not tell"),
        (lambda: 2**5000, "4096 bits"),
        (lambda: {"k" * 10_001: 1}, "10,000 characters"),
        (lambda: Box(1, functools.reduce(lambda x, _: (x,), range(33), 0)), "32 levels"),
    ],
)
@pytest.mark.parametrize("sharded", [False, True])
def test_what_cannot_be_stored_is_refused_before_writing(tmp_path, make, message, sharded):
    with pytest.raises(lw.LeafwiseError, match=rf"(?s)'bad\[0\].*{message}"):
        lw.save(tmp_path / "new" / "a", {"a": jnp.ones(2), "bad": [make()]}, sharded=sharded)
    assert list(tmp_path.iterdir()) == []


def test_saving_under_jit_is_refused(tmp_path):
    with pytest.raises(TypeError, match="'x' is a .*Tracer"):
        jax.jit(lambda x: lw.save(tmp_path / "a", {"x": x}))(1.0)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"run": {"history": np.ones(3)}}, "'metadata.run.history' is a float64 array"),
        ({"f": len}, "'metadata.f'"),
        ("note", "Pass a dict"),
        ({"log": "x" * 32_000_000}, "32,000,000"),
    ],
    ids=["array", "function", "string", "huge"],
)
def test_metadata_that_cannot_be_stored_is_refused(tmp_path, metadata, message):
    with pytest.raises(lw.LeafwiseError, match=message):
        lw.save(tmp_path / "a", 1, metadata=metadata)
    assert list(tmp_path.iterdir()) == []


def test_mistaken_arguments_say_what_to_pass(tmp_path):
    lw.save(tmp_path / "a", 1)
    with pytest.raises(TypeError, match="path comes first"):
        lw.save({"a": 1}, "model.safetensors")
    with pytest.raises(ValueError, match="not a path on a file system"):
        lw.save("scheme://bucket/model", 1)
    with pytest.raises(TypeError, match="jax.devices"):
        lw.load(tmp_path / "a", device="cpu")
    with pytest.raises(ValueError, match="like="):
        lw.load(tmp_path / "a", partial=True)


def test_with_x64_off_only_64_bit_jax_leaves_are_refused(tmp_path):
    lw.save(tmp_path / "jax", {"t": jnp.array([2459000.123456]), "n": jnp.arange(2)})
    lw.save(tmp_path / "host", {"t": np.array([2459000.123456]), "x": 0.1})
    with jax.enable_x64(False):
        with pytest.raises(ValueError, match="(?s)float64 and int64 data of 'n', 't'.*enable_x64"):
            lw.load(tmp_path / "jax")
        assert lw.load(tmp_path / "host") == {"t": [2459000.123456], "x": 0.1}
        like = {"t": np.zeros(1), "n": np.zeros(2, "int64")}
        assert lw.load(tmp_path / "jax", like)["t"].tolist() == [2459000.123456]


@pytest.mark.slow
def test_plain_checkpoints_import_no_optional_library(tmp_path):
    script = """
import sys, leafwise as lw, jax.numpy as jnp
lw.save(sys.argv[1], {"x": jnp.ones(2)})
lw.load(sys.argv[1])
print([name for name in ("orbax.checkpoint", "rich", "unxt", "astropy") if name in sys.modules])
sys.modules["orbax.checkpoint"] = None
try:
    lw.save(sys.argv[1] + "2", 1, sharded=True)
except ImportError as error:
    print(str(error).split()[-1])
"""
    assert run_python(script, tmp_path / "a").split() == ["[]", "'leafwise[sharded]'"]


plain = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5)
settings = st.recursive(
    plain, lambda s: st.tuples(s, s) | st.frozensets(s, max_size=2), max_leaves=4
)
shapes = npst.array_shapes(min_dims=0, min_side=0, max_side=3)
numbers = npst.arrays(st.sampled_from(["?", "i1", "u4", "i8", "f2", "f4", "f8", "c16"]), shapes)
anything = npst.arrays(npst.scalar_dtypes() | npst.unicode_string_dtypes(min_len=1), shapes)
trees = st.recursive(
    plain
    | st.complex_numbers()
    | anything
    | numbers.map(np.transpose)
    | numbers.map(jax.device_put),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text(max_size=3), inner, max_size=3)
        | st.dictionaries(st.integers(), inner, max_size=3)
        | st.builds(Box, inner, settings)
    ),
    max_leaves=12,
)


@pytest.mark.slow
@given(trees)
def test_random_trees_round_trip_exactly(tmp_path_factory, tree):
    folder = tmp_path_factory.getbasetemp()
    assert_identical(round_trip(folder, tree), tree)
    assert_identical(round_trip(folder, tree, like=tree), tree)
