"""Checkpoints outlive changes to their classes: moves, new definitions and migrations."""

import dataclasses
import enum
import sys
import types
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import unxt
from checkpoint_tools import assert_identical, forge, run_python, split

import leafwise as lw


@pytest.fixture
def define(request):
    """Makes successive definitions of a class, as editing its source would."""

    def define(name, traced, static="", version=1):
        fields = [(field, object) for field in traced.split()]
        fields += [(field, object, lw.static()) for field in static.split()]
        cls = dataclasses.make_dataclass(name, fields, frozen=True, eq=False)
        return lw.model(cls, name=f"{request.node.name}.{name}", version=version)

    return define


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def test_a_redefined_class_with_reordered_fields_loads_by_name(define, path):
    old = define("Line", "height width")
    lw.save(path, old(height=1.0, width=2.0))
    new = define("Line", "width height")
    for like, cls in ((None, new), (new(0.0, 0.0), new), (old(0.0, 0.0), old)):
        loaded = lw.load(path, like)
        assert (type(loaded), loaded.height, loaded.width) == (cls, 1.0, 2.0)


def test_changed_fields_with_no_migration_are_all_listed(define, path):
    lw.save(path, {"line": define("Line", "fwhm height gone")(1.0, 2.0, 3.0)})
    new = define("Line", "width height added")
    with pytest.raises(ValueError, match="'line' does not fit Line") as caught:
        lw.load(path)
    assert (
        "'width' is missing; 'added' is missing; 'fwhm' is not a field; 'gone' is not a field. "
        "Give the class version=2 and add a @leafwise.migration(Line, from_version=1)"
    ) in str(caught.value)
    with pytest.raises(ValueError, match="(?s)line.fwhm.*line.gone.*line.width.*line.added"):
        lw.load(path, {"line": new(0.0, 0.0, 0.0)})


def test_a_field_that_changed_role_is_refused(define, path):
    lw.save(path, define("Line", "a", "b")(np.ones(2), 2))
    define("Line", "b", "a")
    with pytest.raises(ValueError, match="'a' has become static; 'b' is no longer static"):
        lw.load(path)


def test_a_dataclass_under_a_policy_keeps_extra_attributes_but_not_removed_fields(path):
    def register(*fields):
        cls = dataclasses.make_dataclass("Extra", fields)
        return lw.PytreePolicy().register(cls, name="tests.Extra")

    stored = register("a", "b")(1.0, 2.0)
    stored.total = 3.0
    lw.save(path, stored)
    assert lw.load(path).total == 3.0
    register("a")
    with pytest.raises(ValueError, match="now: 'b' is not a field\\."):
        lw.load(path)


def test_a_class_that_moved_out_of_a_script_is_found(path):
    source = """
import enum, leafwise as lw
class Colour(enum.Enum):
    RED = 1
@lw.model
class Travelled:
    x: float
    colour: Colour = lw.static(default=Colour.RED)
"""
    run_python(source + "import sys; lw.save(sys.argv[1], Travelled(2.0))", path)
    with pytest.raises(ValueError, match="(?s)__main__.Travelled, but no class.*Import the module"):
        lw.load(path)

    def module(name):
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, name, types.ModuleType(name))
            exec(source, vars(sys.modules[name]))
            return sys.modules[name]

    first = module("package.first")
    assert_identical(lw.load(path), first.Travelled(2.0))
    second = module("package.second")
    with pytest.raises(ValueError, match="package.first.Travelled or package.second.Travelled"):
        lw.load(path)
    assert_identical(lw.load(path, second.Travelled(0.0)), second.Travelled(2.0))


def test_nothing_that_a_file_names_is_imported(define, path, tmp_path, monkeypatch):
    (tmp_path / "tripwire.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    lw.save(path, define("Line", "x", "kind")(1.0, "a"))
    header, manifest, data = split(path)
    manifest["tree"] |= {
        "class": "tripwire.Line",
        "static": {"kind": {"enum": ["tripwire.E", "A"]}},
    }
    forge(path, header, manifest, data)
    with pytest.raises(ValueError, match="(?s)name='tripwire.Line'.*no enum tripwire.E"):
        lw.load(path)
    assert "tripwire" not in sys.modules


def test_an_enum_member_is_known_by_name(path):
    lw.save(path, enum.Enum("Renumbered", "A B").B)
    new = enum.Enum("Renumbered", "B A")
    assert lw.load(path) is new.B
    newest = enum.Enum("Renumbered", "A")
    with pytest.raises(ValueError, match=f"{newest.__name__}.B, a member that the enum no longer"):
        lw.load(path)


@pytest.mark.parametrize("sharded", [False, True])
def test_migrations_chain_to_rename_add_drop_and_reshape(define, path, sharded):
    old = define("Line", "fwhm grid junk", "kind")
    lw.save(path, [old(jnp.array(4.0), jnp.arange(4.0), np.ones(1), "g")], sharded=sharded)
    new = define("Line", "width grid", "profile order", version=3)

    @lw.migration(new, from_version=2)
    def _(fields):
        profile = {"g": "gauss"}[fields.pop("kind")]
        return {**fields, "grid": fields["grid"].reshape(2, 2), "profile": profile, "order": 2}

    @lw.migration(new, from_version=1)
    def _(fields):
        return {"width": fields["fwhm"] / 2, "grid": fields["grid"], "kind": fields["kind"]}

    expected = [new(jnp.array(2.0), jnp.array([[0.0, 1], [2, 3]]), "gauss", 2)]
    assert_identical(lw.load(path), expected)
    assert_identical(lw.load(path, jax.eval_shape(lambda: expected)), expected)
    assert lw.load(path, device=jax.devices()[1])[0].grid.devices() == {jax.devices()[1]}


def test_an_outer_migration_sees_inner_objects_already_migrated(define, path):
    line = define("Line", "fwhm")(unxt.Quantity(4.0, "nm"))
    lw.save(path, define("Spectrum", "line")(line))
    line, spectrum = define("Line", "width", version=2), define("Spectrum", "lines", version=2)
    lw.migration(line, from_version=1)(lambda fields: {"width": fields["fwhm"] / 2})
    lw.migration(spectrum, from_version=1)(
        lambda fields: {"lines": [fields["line"], line(fields["line"].width * 3)]}
    )
    assert [each.width.ustrip("nm") for each in lw.load(path).lines] == [2.0, 6.0]


def test_a_migration_can_replace_an_inner_class_by_its_namesake(define, path):
    legacy = lw.model(dataclasses.make_dataclass("Line", ["fwhm"], frozen=True), name="legacy.Line")
    lw.save(path, define("Spectrum", "line")(legacy(4.0)))
    line, spectrum = define("Line", "width", version=5), define("Spectrum", "lines", version=2)
    lw.migration(spectrum, from_version=1)(lambda f: {"lines": [line(f["line"].fwhm / 2)]})
    assert_identical(lw.load(path, spectrum([line(0.0)])), spectrum([line(2.0)]))


class Pair(NamedTuple):
    first: object
    second: object


def test_a_migration_can_move_and_read_what_only_like_can_rebuild(define, path):
    inner = define("Line", "fwhm")(2.0)
    old = define("Model", "pair limits act", "link")
    lw.save(path, old(Pair(np.ones(2), inner), Pair(3.0, 4.0), jnp.tanh, jnp.exp))
    line = define("Line", "width", version=2)
    new = define("Model", "moved upper act", "link", version=2)
    lw.migration(line, from_version=1)(lambda fields: {"width": fields["fwhm"] / 2})

    @lw.migration(new, from_version=1)
    def _(fields):
        fields.update(moved=[fields.pop("pair")], upper=fields.pop("limits").second)
        return fields

    loaded = lw.load(path, new([Pair(np.zeros(2), line(0.0))], 0.0, jnp.tanh, jnp.exp))
    assert_identical(loaded, new([Pair(np.ones(2), line(1.0))], 4.0, jnp.tanh, jnp.exp))
    with pytest.raises(ValueError, match=r"'moved\[0\]' is a .*Pair"):
        lw.load(path)


def test_new_attributes_of_a_plain_class_take_the_roles_of_its_policy(path):
    def register(version):
        policy = lw.PytreePolicy(static_keys="order")
        return policy.register(type("Plain", (), {}), name="tests.Plain", version=version)

    lw.save(path, register(1)())
    lw.migration(register(2), from_version=1)(lambda _: {"gain": 2.0, "order": 3, "name": "low"})
    loaded = lw.load(path)
    assert (lw.paths(loaded), loaded.order, loaded.name) == (["gain"], 3, "low")


def test_a_gap_in_the_chain_is_refused(define, path):
    lw.save(path, [define("Line", "x")(1.0)])
    lw.migration(define("Line", "x", version=3), from_version=1)(dict)
    with pytest.raises(ValueError, match=r"(?s)'\[0\]' was saved as version 1.*from_version=2"):
        lw.load(path)


def test_a_newer_class_version_is_refused(define, path):
    lw.save(path, define("Line", "x", version=3)(1.0))
    older = define("Line", "x", version=2)
    for like in (None, older(0.0)):
        with pytest.raises(
            ValueError, match="version 3 of Line, which is newer than the version 2"
        ):
            lw.load(path, like)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda fields: None, "returned a NoneType at 'line'"),
        (lambda fields: fields["typo"], r"failed at 'line' with KeyError: 'typo'\n.*\['x'\]"),
        (lambda fields: fields, "'line' does not fit Line: 'y' is missing; 'x' is not a field"),
        (lambda fields: {"y": 1, "z": 2}, "'line' does not fit Line: 'z' is not a field"),
    ],
)
def test_a_faulty_migration_is_named_with_the_path(define, path, function, message):
    lw.save(path, {"line": define("Line", "x")(1.0)})
    lw.migration(define("Line", "y", version=2), from_version=1)(function)
    with pytest.raises(lw.LeafwiseError, match=message):
        lw.load(path)


def test_a_migration_that_could_never_run_is_refused(define):
    with pytest.raises(ValueError, match="at version 1, but got 1"):
        lw.migration(define("Line", "x"), from_version=1)
    with pytest.raises(TypeError, match="needs a leafwise class"):
        lw.migration(Pair, from_version=1)
