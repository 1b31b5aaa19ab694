"""Whoever does what a message about a class says gets what they wanted."""

import jax
import numpy as np
import pytest
from advice import follow, refusal

import leafwise as lw


def new_class(*bases, **members):
    return type("Thing", bases, members)


def rebuilt(options, **attributes):
    obj = lw.PytreePolicy(**options).register(new_class())()
    vars(obj).update(attributes)
    return jax.tree.map(lambda leaf: leaf, obj)


@lw.model
class Line:
    width: float

    def __post_init__(self):
        object.__setattr__(self, "width", abs(self.width))

    @lw.derived
    def double(self):
        return 2 * self.width


def test_a_frozen_model_is_changed_by_replace_or_in_post_init():
    line = Line(-1.0)
    message = refusal(lambda: setattr(line, "width", 2.0), "replace(obj, {'width': value})")
    assert "object.__setattr__(self, 'width', value)" in message
    assert (line.width, lw.replace(line, {"width": 2.0}).width) == (1, 2)


@pytest.mark.parametrize("cls", [Line, lw.PytreePolicy().register(new_class(double=Line.double))])
def test_a_derived_value_is_changed_through_its_source(cls):
    obj = object.__new__(cls)
    vars(obj)["width"] = 1.0
    refusal(lambda: setattr(obj, "double", 6.0), "Change the attributes it is computed from")
    assert lw.replace(obj, {"width": 3.0}).double == 6


def test_a_new_attribute_of_a_model_is_declared_or_derived():
    @lw.model
    class Declared(Line):
        height: float = 0.0

    refusal(lambda: setattr(Line(1.0), "height", 2.0), "Declare 'height' as a field, or compute")
    assert lw.replace(Declared(1.0), {"height": 2.0}).height == 2


def test_derived_goes_in_place_of_property():
    def read(method):
        return new_class(value=lw.derived(method))().value

    assert follow(read, "in place of @property", property(lambda _: 1), lambda _: 1) == 1


class Elementwise:
    __hash__ = object.__hash__

    def __eq__(self, other):
        return np.ones(2, bool)


@pytest.mark.parametrize(
    ("bad", "advice", "good"),
    [
        (np.ones(2), "a tuple of Python numbers", (1.0, 1.0)),
        ([1, 2], "such as a tuple", (1, 2)),
        ({1, 2}, "or frozenset", frozenset({1, 2})),
        (float("nan"), "Use None", None),
        (
            Elementwise(),
            "an == that returns a bool",
            new_class(Elementwise, __eq__=object.__eq__, __hash__=object.__hash__)(),
        ),
    ],
)
def test_a_static_value_can_be_mended_or_made_traced(bad, advice, good):
    assert follow(lambda v: rebuilt({"static_keys": "v"}, v=v), advice, bad, good).v == good
    assert "it traced" in refusal(lambda: rebuilt({"static_keys": "v"}, v=bad), advice)
    assert jax.tree.leaves(rebuilt({}, v=bad))


@pytest.mark.parametrize(
    ("bad", "advice", "good"),
    [
        ({"static_keys": "c", "ignore_keys": "c"}, "caches in ignore_keys", {"ignore_keys": "c"}),
        ({"ignore_defaults": ["c"]}, "a mapping such as", {"ignore_defaults": {"c": dict}}),
        ({"ignore_defaults": {"c": {}}}, "{'c': dict}", {"ignore_defaults": {"c": dict}}),
        ({"ignore_defaults": {"c": [1]}}, "lambda: ...", {"ignore_defaults": {"c": lambda: [1]}}),
    ],
)
def test_a_mended_policy_ignores_the_cache(bad, advice, good):
    obj = follow(lambda options: rebuilt(options, c=5.0, v=1.0), advice, bad, good)
    assert obj.v == 1
    assert getattr(obj, "c", None) != 5


@pytest.mark.parametrize(
    ("second", "advice"),
    [(lw.model, "Use @model or the policy"), (lw.PytreePolicy().register, "each class once")],
)
def test_a_class_is_registered_in_one_way(second, advice):
    cls = follow(second, advice, lw.PytreePolicy().register(new_class()), new_class())
    assert jax.tree.leaves(cls()) == []


def test_a_name_is_passed_by_keyword():
    refusal(lambda: lw.model("test_advice.Named"), "as in name='Line'")
    assert jax.tree.leaves(lw.model(name="test_advice.Named")(new_class())()) == []


def test_a_list_is_held_rather_than_inherited():
    refusal(lambda: lw.PytreePolicy().register(new_class(list)), "Hold the list in an attribute")
    assert lw.paths(rebuilt({}, items=[1.0])) == ["items[0]"]
