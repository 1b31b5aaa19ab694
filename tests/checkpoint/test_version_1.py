"""Files of format 1 load for ever. The fixtures are what `save` wrote; never write them again."""

import collections
import datetime
import enum
import pathlib
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import unxt
from checkpoint_tools import assert_identical, split

import leafwise as lw

FIXTURES = pathlib.Path(__file__).parent / "fixtures"
METADATA = {"step": 7, "day": datetime.date(2020, 1, 2), "loss": np.float32(0.5)}

Profile = enum.Enum("Profile", "GAUSS VOIGT", module="fixtures")
Mask = enum.Flag("Mask", "HOT DEAD", module="fixtures")


@lw.model(name="fixtures.Line")
class Line:
    width: object
    setting: object = lw.static(default="gauss")


class Pair(NamedTuple):
    first: object
    second: object


Pair.__module__ = "fixtures"


def everything():
    return {
        "lines": [Line(jnp.arange(3.0), Profile.VOIGT), Line(2.5, (1, -0.0, frozenset({"a"})))],
        "jax": (jnp.array([1.5], "bfloat16"), jnp.asarray(1.0), jnp.array([1 + 2j]), jnp.ones(0)),
        "narrow": [jnp.array([-3, 7], "int4"), jnp.array([0.5], "float8_e4m3fn")],
        "key": jax.random.wrap_key_data(jnp.array([1, 2], "uint32"), impl="threefry2x32"),
        "numpy": [
            np.array([[1, 2]], ">i2"),
            np.float32(2),
            np.array(["ab"]),
            np.array([1], "M8[s]"),
        ],
        "python": [None, True, 2**70, float("nan"), 1j, "é", b"\0", ..., {1}, range(3), slice(1)],
        "rare": [Mask.HOT | Mask.DEAD, pathlib.Path("a/b"), datetime.datetime(2020, 1, 2, 3)],
        "types": [int, np.float32, jnp.float32, np.dtype("int8"), np.dtype(">f4")],
        "dicts": [{2: 1}, collections.OrderedDict(b=1, a=2), collections.defaultdict(list)],
        "units": Line(unxt.Quantity(jnp.ones(2), "km / s"), unxt.unit("nm")),
        "__metadata__": np.ones(1, "bool"),
    }


def foreign():
    return Pair(Line(jnp.ones(2, "float32"), Pair(1, 2)), abs)


@pytest.mark.parametrize("name", ["everything.safetensors", "everything.sharded"])
def test_every_kind_of_entry_loads(name):
    assert_identical(lw.load(FIXTURES / name), everything())
    assert repr(lw.read_metadata(FIXTURES / name)) == repr(METADATA)


def test_foreign_nodes_and_functions_load_with_like():
    like = jax.tree.map(lambda x: x if callable(x) else 0 * x, foreign())
    assert_identical(lw.load(FIXTURES / "foreign.safetensors", like), foreign())


def test_the_manifest_that_is_written_today_is_still_that_of_format_1(tmp_path):
    for make in (everything, foreign):
        lw.save(tmp_path / "a", make(), metadata=METADATA)
        assert split(tmp_path / "a")[1] == split(FIXTURES / f"{make.__name__}.safetensors")[1]


@pytest.mark.parametrize("name", ["packed-by-position", "packed"])
def test_a_packed_tree_opens_whether_or_not_its_file_has_its_paths(name):
    like = lw.pack({"a": np.float32(0), "b": np.zeros(2, "f4"), "n": np.int32(0)})
    found = lw.load(FIXTURES / f"{name}.safetensors", like).unpack()
    assert {key: value.tolist() for key, value in found.items()} == {"a": 1, "b": [2, 3], "n": 4}
