"""Objects that are saved as their state: a `Parameterization`, and any class that registers."""

import dataclasses
import pathlib
from typing import NamedTuple

import jax
import numpy as np
import pytest
import unxt
from checkpoint_tools import forge, round_trip, split
from hypothesis import given, settings
from selections import assert_same_behaviour, selections

import leafwise as lw
from leafwise import cli
from leafwise.tree import StoredClass, register_stored

FIXTURES = pathlib.Path(__file__).parent / "fixtures"
MODEL = {"a": 1.0, "b": np.array([1.0, 2.0, 3.0]), "c": 2.0}


@lw.model(name="stored.Run")
class Run:
    model: object
    params: object = lw.static(default=None)


@pytest.mark.slow
@settings(max_examples=20)
@given(selections())
def test_a_parameterization_behaves_the_same_after_a_save(tmp_path_factory, case):
    model, p = case
    folder = tmp_path_factory.getbasetemp()
    assert_same_behaviour(round_trip(folder, p), p, model)
    assert round_trip(folder, p, like=p) is p


@pytest.mark.parametrize("sharded", [False, True])
def test_it_loads_with_its_classes_and_units_wherever_it_is_held(tmp_path, sharded):
    model = Run([unxt.Quantity(2.0, "km"), None, 3, "text", np.ones(0)], "gauss")
    p = lw.Parameterization(model, {"model[0]": lw.Bounds(0, unxt.Quantity(5000.0, "m"))})
    back = round_trip(tmp_path, {"in": [p], "run": Run(model, p)}, sharded=sharded)
    assert back["in"] == [p]
    assert jax.tree.structure(back["run"]) == jax.tree.structure(Run(model, p))
    assert back["run"].params.from_vector(model, [0.0]).model[0].value == 2.5


def params(free=None, model=MODEL, **options):
    free = {"**": None, "a": lw.Exp(), "b": lw.Bounds(0, [5, 6, 7])} | (free or {})
    return lw.Parameterization(model, free, **{"tied": {"c": "a"}} | options)


OTHERS = {
    "leaves.a.constraint' is 'Exp' in the checkpoint, but 'Softplus'": params({"a": lw.Softplus()}),
    r"leaves.b.upper\[1\]' is 6.0 in the checkpoint, but 9.0": params(
        {"b": lw.Bounds(0, [5, 9, 7])}
    ),
    "leaves.a.free' is True in the checkpoint, but False": params(fixed="a"),
    "leaves.b.free' is True in the checkpoint, but bool": params(fixed="b[1]"),
    r"ties.c\[0\].scale' is 1.0 in the checkpoint, but 2.0": params(tied={"c": lw.Tie("a", 2)}),
    "model.d' is 0.0 in like, but not": params(model=MODEL | {"d": 1}),
    "' is not the one saved.*'c' is tied by a function": params(tied={"c": lambda m: m["a"]}),
}


@pytest.mark.parametrize("message", OTHERS)
@pytest.mark.parametrize("hold", [lambda step, p: {"model": step, "params": p}, Run])
def test_resuming_under_other_constraints_names_what_differs(tmp_path, message, hold):
    lw.save(tmp_path / "a", hold(7, params()))
    like = hold(0, OTHERS[message])
    with pytest.raises(ValueError, match=f"'params.?{message}"):
        lw.load(tmp_path / "a", like)
    with pytest.warns(lw.LeafwiseWarning, match=message):
        assert lw.diff(lw.load(tmp_path / "a", like, partial=True), hold(7, OTHERS[message])) == []
    assert lw.diff(lw.load(tmp_path / "a", hold(0, params())), hold(7, params())) == []


def test_the_command_tells_two_parameterizations_apart(tmp_path, capsys):
    lw.save(tmp_path / "a", params())
    lw.save(tmp_path / "b", params({"a": lw.Softplus()}))
    assert cli._main(["diff", str(tmp_path / "a"), str(tmp_path / "b")]) == 1
    assert capsys.readouterr().out == "leaves.a.constraint: value 'Exp' -> 'Softplus'\n"


class Pair(NamedTuple):
    first: float
    second: float


def test_one_over_another_librarys_class_needs_like_as_its_model_does(tmp_path):
    p = lw.Parameterization(Pair(1.0, 2.0), "first")
    with pytest.raises(ValueError, match="'model' is a .*Pair.*like="):
        round_trip(tmp_path, p)
    assert round_trip(tmp_path, p, like=p) == p
    with pytest.raises(ValueError, match="'leaves.second.free'"):
        round_trip(tmp_path, p, like=p.free("second"))


def test_one_over_a_class_that_has_changed_is_not_carried_over(tmp_path):
    @lw.model(name="stored.Line")
    class Line:
        width: float

    lw.save(tmp_path / "a", [Line(4.0), lw.Parameterization(Line(4.0), {"width": lw.Bounds(3)})])

    @lw.model(name="stored.Line", version=2)
    class Line:
        width: float

    lw.migration(Line, from_version=1)(lambda fields: {"width": fields["width"] / 2})
    with pytest.raises(ValueError, match=r"'\[1\].model' was built for version 1.*partial=True"):
        lw.load(tmp_path / "a")
    new = lw.Parameterization(Line(1.0), {"width": lw.Bounds(1.5)})
    with pytest.warns(lw.LeafwiseWarning, match="Line version 1"):
        line, p = lw.load(tmp_path / "a", [Line(0.0), new], partial=True)
    assert (line.width, p) == (2, new)


@pytest.mark.parametrize("model", [MODEL, Pair(1.0, 2.0)])
def test_it_passes_through_the_migration_of_what_holds_it(tmp_path, model):
    @lw.model(name="stored.Job")
    class Job:
        old: object = lw.static()

    p = params() if model is MODEL else lw.Parameterization(model)
    lw.save(tmp_path / "a", Job(p))

    @lw.model(name="stored.Job", version=2)
    class Job:
        new: object = lw.static()

    lw.migration(Job, from_version=1)(lambda fields: {"new": fields["old"]})
    assert lw.load(tmp_path / "a", Job(p)).new == p
    if model is MODEL:
        assert lw.load(tmp_path / "a").new == p


def test_a_state_that_makes_no_sense_or_is_newer_is_refused_by_path(tmp_path):
    lw.save(tmp_path / "a", {"p": params()})
    header, manifest, data = split(tmp_path / "a")
    node = manifest["tree"]["children"][".p"]
    node["children"][".leaves"]["children"][".a"]["children"][".constraint"]["value"] = "print"
    forge(tmp_path / "a", header, manifest, data)
    with pytest.raises(lw.LeafwiseError, match="'p' is not the state of a Parameterization"):
        lw.load(tmp_path / "a")
    node["version"] = 2
    forge(tmp_path / "a", header, manifest, data)
    with pytest.raises(ValueError, match="'p' is a Parameterization of version 2.*upgrade"):
        lw.load(tmp_path / "a")


def test_the_state_of_version_1_loads_for_ever(tmp_path):
    assert lw.load(FIXTURES / "parameterization.safetensors").params == params()
    lw.save(tmp_path / "a", Run(MODEL, params()))
    assert split(tmp_path / "a")[1] == split(FIXTURES / "parameterization.safetensors")[1]


@pytest.mark.parametrize("p", [params(), params(tied={"c": lambda m: m["a"]})])
def test_a_file_that_holds_nothing_of_it_opens_with_a_warning(p):
    path = FIXTURES / "unstored.safetensors"
    with pytest.raises(ValueError, match="stored nothing. Pass like="):
        lw.load(path)
    with pytest.warns(lw.LeafwiseWarning, match=r"stored nothing of '\[0\]', '\[1\].params'"):
        first, run, nested = lw.load(path, [p, Run(0, p), Run(0, (p,))])
    assert (first, run.model, run.params, nested.model) == (p, 7, p, 8)


def test_saving_such_a_file_again_stores_it_whole(tmp_path):
    p = params()
    with pytest.warns(lw.LeafwiseWarning, match="Save it again"):
        tree = lw.load(FIXTURES / "unstored.safetensors", [p, Run(0, p), Run(0, (p,))])
    first, run = round_trip(tmp_path, tree[:2])
    assert first == run.params == p


@dataclasses.dataclass
class Outcome:
    """Not a pytree, and with a function that is left behind."""

    model: object
    errors: np.ndarray
    message: str
    params: object
    function: object = None


def register(version, name):
    register_stored(
        StoredClass(
            Outcome,
            "tests.Outcome",
            version,
            lambda o: {"model": o.model, "errors": o.errors, name: o.message, "params": o.params},
            lambda s, v: Outcome(s["model"], s["errors"], s[("text", "note")[v - 1]], s["params"]),
        )
    )


@pytest.mark.parametrize("version", [1, 2])
def test_any_class_can_be_saved_as_its_state_and_read_at_a_later_version(tmp_path, version):
    register(1, "text")
    lw.save(tmp_path / "a", [Outcome(Run(2.0), np.ones(2), "done", params(), print)])
    register(version, ("text", "note")[version - 1])
    for like in (None, [Outcome(Run(0.0), np.zeros(2), "", params())]):
        [back] = lw.load(tmp_path / "a", like)
        assert (back.model.model, back.errors.tolist(), back.message) == (2, [1, 1], "done")
        assert (back.params, back.function) == (params(), None)
    with pytest.raises(ValueError, match=r"'\[0\].params.leaves.a.free'"):
        lw.load(tmp_path / "a", [Outcome(Run(0.0), np.zeros(2), "", params(fixed="a"))])
