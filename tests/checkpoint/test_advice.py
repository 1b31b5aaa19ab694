"""Each message of `save` and `load` that names a fix, and that fix followed."""

import dataclasses
import datetime
import enum
import functools
import importlib
import shutil
import sys
from pathlib import Path
from typing import NamedTuple
from zoneinfo import ZoneInfo

import astropy.units as u
import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import unxt
from checkpoint_tools import assert_identical, flip, run_python

import leafwise as lw


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def refused(message):
    return pytest.raises(lw.LeafwiseError, match=f"(?s){message}")


@dataclasses.dataclass
class Plain:
    x: float


@lw.model
class Box:
    content: object
    setting: object = lw.static(default=None)


class Pair(NamedTuple):
    first: object
    second: object


class Tagged(np.float64):
    pass


class Changing(datetime.tzinfo):
    def utcoffset(self, when):
        return datetime.timedelta(hours=-4 - when.fold)

    def dst(self, when):
        return datetime.timedelta(0)


class Open(enum.Enum):
    KNOWN = 1

    @classmethod
    def _missing_(cls, value):
        member = object.__new__(cls)
        member._name_, member._value_ = f"UNKNOWN_{value}", value
        return member


class Log(lw.Exp):
    pass


def released():
    array = jnp.ones(2)
    array.delete()
    return array


def own_key():
    parts = ("key_shape", "seed", "split", "random_bits", "fold_in")
    threefry = jax.extend.random.threefry_prng_impl
    generator = jax.extend.random.define_prng_impl(**{p: getattr(threefry, p) for p in parts})
    return jax.random.key(0, impl=generator)


def chosen(constraint=None, tie="a"):
    return lw.Parameterization({"a": 1.0, "b": 2.0}, {"a": constraint}, tied={"b": tie})


# The message, what is refused, and each fix that the message names.
VALUES = [
    ("plain data.*registered", lambda: Plain(1.0), dataclasses.asdict, lambda p: Box(p.x)),
    (r"\.data and \.mask.*filled", lambda: np.ma.masked_less([1.0, 2.0], 2),
     lambda a: (a.data, a.mask), lambda a: a.filled(np.nan)),
    ("np.asarray of it", lambda: [1.0] * u.km, lambda q: (np.asarray(q), q.unit)),
    ("columns as a dict", lambda: np.zeros(2, "f4,i4"), lambda a: {n: a[n] for n in a.dtype.names}),
    ("numbers or fixed-width text", lambda: np.array(["1"], object),
     lambda a: a.astype(float), lambda a: a.astype(str)),
    ("Store it as bytes", lambda: 2**5000, lambda n: n.to_bytes(626)),
    ("surrogatepass", lambda: "\ud83d\ude00", lambda s: s.encode("utf-8", "surrogatepass")),
    ("Python's own str", lambda: np.str_("a\0"), lambda s: "".join(s)),
    (r"its \.item\(\)", lambda: Tagged(1), lambda x: x.item()),
    (r"its \.value", lambda: Open(7), lambda member: member.value),
    (r"astimezone\(datetime.UTC\)", lambda: datetime.datetime(2020, 11, 1, tzinfo=Changing()),
     lambda when: when.astimezone(datetime.UTC),
     lambda when: when.replace(tzinfo=ZoneInfo("America/New_York"))),
    ("Convert it to a standard unit", lambda: unxt.Quantity(1.0, u.def_unit("h")),
     lambda q: unxt.Quantity(q.value, u.ct)),
    ("jax.random.key_data of it", own_key, jax.random.key_data),
    ("flatter form", lambda: Box(1, functools.reduce(lambda x, _: (x,), range(33), 0)),
     lambda _: Box(1, (0,))),
    ("less nesting", lambda: np.ones([1] * 33), np.squeeze),
    ("Save real arrays", lambda: jax.ShapeDtypeStruct((2,), "f4"), jnp.zeros_like),
    ("Save the tree before that", released, lambda _: jnp.ones(2)),
    ("'a' is under Log.*built-in constraint, or leave", lambda: chosen(Log()),
     lambda _: chosen(lw.Exp()), lambda _: None),
    ("'b' is tied by a function.*Use a path or a Tie", lambda: chosen(tie=lambda m: m["a"]),
     lambda _: chosen(tie="a"), lambda _: chosen(tie=lw.Tie("a", 2))),
]  # fmt: skip


@pytest.mark.parametrize("case", VALUES, ids=lambda case: case[0])
def test_a_refused_value_comes_back_once_changed_as_advised(case):
    message, make, *fixes = case
    with refused(f"'bad.*{message}"):
        lw.save("a", {"bad": make()})
    assert not list(Path().iterdir())
    for fix in fixes:
        lw.save("a", {"bad": fix(make())})
        assert_identical(lw.load("a"), {"bad": fix(make())})


def test_what_metadata_cannot_hold_goes_in_the_tree():
    for value, message in (
        (np.ones(2), "Put arrays in the tree"),
        (chosen(), "Put it in the tree"),
    ):
        with refused(message):
            lw.save("a", 1, metadata={"x": value})
        lw.save("a", {"x": value})
        assert_identical(lw.load("a"), {"x": value})


def test_a_long_list_fits_as_an_array(monkeypatch):
    monkeypatch.setattr("leafwise.checkpoint._manifest.MAX_MANIFEST", 1000)
    with refused("Hold long lists of numbers as arrays"):
        lw.save("a", [0.5] * 100)
    lw.save("a", np.array([0.5] * 100))


def test_mistaken_arguments():
    with refused("The path comes first"):
        lw.save({"a": 1}, "a")
    with refused("Name a local or mounted file"):
        lw.save("", 1)
    with refused("Pass a dict, such as"):
        lw.save("a", 1, metadata=100)
    lw.save("a", jnp.ones(2), metadata={"step": 100})
    with refused(r"jax.devices\('cpu'\)\[0\]"):
        lw.load("a", device="cpu")
    lw.load("a", device=jax.devices("cpu")[0])
    with refused("Pass it as like="):
        lw.load("a", partial=True)
    lw.load("a", like=np.zeros(2), partial=True)


def test_paths_that_are_taken():
    Path("empty").mkdir()
    with refused("Name a file, or pass sharded=True"):
        lw.save("empty", 1)
    lw.save("empty/a", 1)
    with refused("Choose another path, or remove it first"):
        lw.save("empty/a", 1, sharded=True)
    Path("empty/a").unlink()
    lw.save("empty", 2, sharded=True)
    assert lw.load("empty") == 2


def test_paths_that_hold_no_checkpoint():
    lw.save("runs/a", 1)
    Path("runs/notes").write_text("Not a checkpoint, but longer than a header.")
    for path in ("runs", "runs/notes"):
        with refused("Pass a path that leafwise.save wrote"):
            lw.load(path)
    assert lw.load("runs/a") == 1


def test_a_folder_of_other_files_is_not_offered_to_a_sharded_save():
    lw.save("runs/a", 1)
    with refused("Name a file") as caught:
        lw.save("runs", 1)
    assert "sharded" not in str(caught.value)


def test_files_that_are_not_whole_checkpoints():
    safetensors.numpy.save_file({"x": np.ones(1)}, "other")
    with refused("safetensors.numpy.load_file"):
        lw.load("other")
    assert safetensors.numpy.load_file("other")["x"] == 1
    lw.save("a", np.ones(1))
    shutil.copy("a", "backup")
    for fix in (lambda: shutil.copy("backup", "a"), lambda: lw.save("a", np.ones(1))):
        flip(Path("a"), -1)
        with refused("Restore it from a backup, or save it again"):
            lw.load("a")
        fix()
        assert lw.load("a") == 1


@pytest.mark.parametrize("tree", [Pair(1, 2), [abs], Box(1, Pair(1, 2))])
def test_what_the_file_cannot_rebuild_comes_from_like(tree):
    lw.save("a", tree)
    with refused("Pass like="):
        lw.load("a")
    assert_identical(lw.load("a", like=tree), tree)


def test_a_template_that_does_not_match():
    lw.save("a", {"x": 1})
    shape = jax.ShapeDtypeStruct((), "f4")
    with refused("Change like.*partial=True"):
        lw.load("a", {"x": 0, "y": shape})
    assert lw.load("a", {"x": 0}) == {"x": 1}
    with refused("Put real arrays there"):
        lw.load("a", {"x": 0, "y": shape}, partial=True)
    with pytest.warns(lw.LeafwiseWarning):
        assert lw.load("a", {"x": 0, "y": np.ones(())}, partial=True) == {"x": 1, "y": 1}


def test_arrays_that_cannot_be_placed():
    lw.save("a", jnp.ones(3, "float64"))
    with jax.enable_x64(False):
        with refused("jax_enable_x64.*NumPy arrays with like="):
            lw.load("a")
        lw.load("a", like=np.zeros(3))
    mesh = jax.sharding.Mesh(jax.devices(), ("x",))
    with refused("a sharding that suits it, in like="):
        lw.load("a", device=jax.NamedSharding(mesh, jax.P("x")))
    lw.load("a", jax.ShapeDtypeStruct((3,), "f8", sharding=jax.NamedSharding(mesh, jax.P())))


def test_units_that_cannot_be_read_or_converted():
    widget = u.def_unit("widget")
    lw.save("a", unxt.Quantity(1.0, widget))
    with refused("add_enabled_units"):
        lw.load("a")
    with u.add_enabled_units(widget):
        assert lw.load("a").unit == widget
    far = unxt.Quantity(jnp.float32(1e30), "pc")
    lw.save("a", far)
    with refused("Use the stored unit"):
        lw.load("a", unxt.Quantity(jnp.float32(0), "nm"))
    assert lw.load("a", 0 * far).value == far.value


def test_a_class_that_has_changed():
    def define(version, field, name="advice.Line"):
        cls = type("Line", (), {"__annotations__": {field: float}})
        return lw.model(name=name, version=version)(cls)

    with refused("Register the class"):
        lw.migration(Plain, from_version=1)
    lw.save("a", define(1, "fwhm")(2.0))
    line = define(1, "width")
    with refused(r"version=2 and add a @leafwise.migration\(Line, from_version=1\)"):
        lw.load("a")
    with refused("Raise the class's version first"):
        lw.migration(line, from_version=1)
    line = define(2, "width")
    with refused("Add one: @leafwise.migration"):
        lw.load("a")
    for step, message in ((list, "Return a dict"), (dict, "Return exactly the fields")):
        lw.migration(line, from_version=1)(step)
        with refused(message):
            lw.load("a")
    lw.migration(line, from_version=1)(lambda fields: {"width": fields["fwhm"]})
    lw.save("a", lw.load("a"))
    define(1, "width")
    with refused("Update the code that defines Line"):
        lw.load("a")
    define(2, "width")
    assert lw.load("a").width == 2


@pytest.mark.slow
def test_a_class_or_enum_that_is_not_imported(tmp_path, monkeypatch):
    source = """
import enum, leafwise as lw
Kind = enum.Enum("Kind", {members})
@lw.model
class Peak:
    kind: object
"""
    Path("advised.py").write_text(source.format(members={"OLD": 1}))
    run_python("import advised as a, leafwise; leafwise.save('a', a.Peak(a.Kind.OLD))")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    with refused("Import the module.*name='advised.Peak'.*no enum advised.Kind.*Import the"):
        lw.load("a")
    Path("advised.py").write_text(source.format(members={"NEWER": 1}))
    module = importlib.import_module("advised")
    with refused("Add it back, as an alias"):
        lw.load("a")
    Path("advised.py").write_text(source.format(members={"NEWER": 1, "OLD": 1}))
    importlib.reload(module)
    assert lw.load("a").kind is module.Kind.NEWER
    renamed = lw.model(name="advised.Peak")(type("Bump", (), {"__annotations__": {"kind": object}}))
    assert type(lw.load("a")) is renamed


def test_a_class_from_a_script_that_could_now_be_either_of_two():
    def define(module):
        namespace = {"__module__": module, "__annotations__": {"x": float}}
        return lw.model(type("Wanderer", (), namespace))

    run_python(
        "import leafwise as lw\n@lw.model\nclass Wanderer: x: float\nlw.save('a', Wanderer(2.0))"
    )
    first, _ = define("one"), define("other")
    with refused("could now be one.Wanderer or other.Wanderer. Pass like="):
        lw.load("a")
    assert_identical(lw.load("a", like=first(0.0)), first(2.0))
