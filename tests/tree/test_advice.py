"""Whoever does what a message about a tree says gets what they wanted."""

import collections
import dataclasses
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from advice import follow, refusal

import leafwise as lw


@lw.model
class Line:
    width: object
    label: object = lw.static(default="")

    @lw.derived
    def double(self):
        return 2 * self.width


def test_paths_given_a_selector_shows_how_to_filter():
    tree = {"layers": [{"weight": 1.0, "bias": 2.0}]}
    message = refusal(lambda: lw.paths(tree, "**.weight"), "filter them")
    code = message.partition("filter them: ")[2].removesuffix(".")
    assert eval(code, {"leafwise": lw, "tree": tree}) == ["layers[0].weight"]


@pytest.mark.parametrize(
    ("selector", "advice"),
    [("lines[*].width", "such as "), ("lines[0].widht", "The nearest paths are ")],
)
def test_a_suggested_path_can_be_read(selector, advice):
    tree = {"lines": [Line(1.0), Line(2.0)]}
    message = refusal(lambda: lw.get(tree, selector), advice)
    assert lw.get(tree, re.search(f"{advice}'(.*?)'", message)[1]) == 1.0


@pytest.mark.parametrize(
    ("bad", "advice", "good"),
    [
        (0, "such as 'lines[0].width'", "lines[0].width"),
        ("lines/0/width", "Write it like Python", "lines[0].width"),
        ("x[3]", "Use an index inside that shape", "x[1]"),
        ("lines[0].double", "The nearest paths are 'lines[0].width'", "lines[0].width"),
        ("x[" + "1," * 6000 + "]", "Use a wildcard, a slice", "x[1:2]"),
    ],
    ids=["type", "syntax", "index", "derived", "length"],
)
def test_a_mended_selector_is_read(bad, advice, good):
    tree = {"lines": [Line(1.0)], "x": np.arange(3.0)}
    assert follow(lambda selector: lw.get(tree, selector), advice, bad, good) == 1


def test_a_bare_leaf_has_the_empty_path():
    assert follow(lambda path: lw.get(2.0, path), "the empty string ''", "a", "") == 2


def test_a_derived_value_changes_with_its_source():
    line = follow(
        lambda change: lw.replace(Line(1.0), change),
        "change what it is computed from",
        {"double": 6.0},
        {"width": 3.0},
    )
    assert line.double == 6


@pytest.mark.parametrize(
    ("bad", "advice", "good", "expected"),
    [
        ([("x", 2)], "a mapping such as", {"x": 2}, 2),
        ({"x[0]": 1.5}, "Cast the value", {"x[0]": int(1.5)}, [1, 0]),
        ({"x[0]": 1.5}, "replace the whole leaf", {"x": np.array([1.5, 0])}, [1.5, 0]),
        ({"x[0]": 300}, "of a wider dtype", {"x": np.array([300, 0], "int16")}, [300, 0]),
        ({"x[:]": np.ones(3, int)}, "Pass one number", {"x[:]": 1}, [1, 1]),
        ({"x[:]": np.ones(3, int)}, "or that shape", {"x[:]": np.ones(2, int)}, [1, 1]),
    ],
)
def test_a_mended_change_is_made(bad, advice, good, expected):
    changed = follow(lambda c: lw.replace({"x": np.zeros(2, "int8")}, c), advice, bad, good)
    np.testing.assert_array_equal(changed["x"], expected)


def test_changes_that_overlap_can_be_made_in_two_calls():
    tree, whole, part = {"a": Line(1.0)}, {"a": Line(2.0, "new")}, {"a.width": 3.0}
    refusal(lambda: lw.replace(tree, whole | part), "two calls")
    assert lw.diff(lw.replace(lw.replace(tree, whole), part), {"a": Line(3.0, "new")}) == []


def test_a_static_field_of_an_equinox_module_is_read_and_replaced_by_its_listed_path():
    model = {"drop": eqx.nn.LayerNorm(2, eps=0.5)}
    assert "drop.eps" in str(lw.describe(model))
    changed = lw.replace(model, {"drop.eps": 3.0})
    assert (lw.get(model, "drop.eps"), lw.get(changed, "drop.eps")) == (0.5, 3.0)
    np.testing.assert_allclose(changed["drop"](jnp.array([1.0, -1.0])), [0.5, -0.5])


@pytest.mark.parametrize("params", [None, "level"])
def test_an_unregistered_subclass_is_fitted_once_it_is_registered(params):
    @lw.PytreePolicy().register
    class Base:
        def __init__(self):
            self.level = 1.0

    class Child(Base):
        pass

    def run():
        return lw.minimize(lambda m: (m.level - 3) ** 2, Child(), params)

    refusal(run, "Register Child too, in the same way as Base")
    lw.PytreePolicy().register(Child)
    assert run().model.level == pytest.approx(3)


def test_an_unregistered_class_has_paths_once_it_is_registered():
    cls = dataclasses.make_dataclass("Plain", ["level"])
    refusal(lambda: lw.get(cls(2.0), "level"), "with @leafwise.PytreePolicy().register")
    assert lw.get(lw.PytreePolicy().register(cls)(2.0), "level") == 2


def test_a_subclass_of_dict_has_paths_once_it_is_plain():
    counts = collections.Counter(a=2)
    assert follow(lambda t: lw.get(t, "a"), "to a plain dict", counts, dict(counts)) == 2


@pytest.mark.parametrize("call", [lw.sum_leaves, lambda tree: lw.pack(tree).unpack()[0].width])
def test_a_string_can_be_left_out_or_made_static(call):
    bad = [Line(2.0), "name"]
    assert follow(call, "Leave it out of the tree", bad, bad[:1]) == 2
    assert follow(call, "make it static", bad, [Line(2.0, "name")]) == 2


def test_packed_buffers_can_be_stacked_before_their_last_axis_or_unpacked_first():
    packed = lw.pack({"a": jnp.arange(3.0)})

    def stacked(axis):
        return jax.tree.map(lambda b: jnp.stack([b, b], axis), packed).unpack()["a"]

    assert follow(stacked, "along its last axis", 1, 0).tolist() == [[0, 1, 2]] * 2


def nested(depth):
    return [nested(depth - 1)] if depth else 1.0


class Alike(int):
    def __repr__(self):
        return "alike"


@pytest.mark.parametrize(
    ("bad", "advice", "good"),
    [
        (nested(300), "in a list instead", [1.0] * 2),
        ({1: 0.0, "a": 0.0}, "one sortable type", {"1": 0.0, "a": 0.0}),
        ({(Alike(1),): 0.0, (Alike(2),): 0.0}, "distinct reprs", {"1": 0.0, "2": 0.0}),
    ],
    ids=["depth", "order", "repr"],
)
def test_a_mended_tree_has_paths(bad, advice, good):
    assert len(follow(lw.paths, advice, bad, good)) == 2


def test_a_back_reference_can_be_ignored():
    def paths(policy):
        node = policy.register(type("Node", (), {}))()
        node.value, node.parent = 1.0, node
        return lw.paths(node)

    ignoring = lw.PytreePolicy(ignore_keys="parent")
    assert follow(paths, "ignore_keys", lw.PytreePolicy(), ignoring) == ["value"]


@pytest.mark.parametrize(
    ("value", "advice", "cast"),
    [
        (np.array([0.5]), "cast it to float32", lambda x: x.astype("float32")),
        (2**40, "cast it to float ", float),
        (np.array([2**40]), "taking off any large offset", lambda x: (x - 2**40).astype("float32")),
    ],
)
def test_a_wide_number_can_be_cast_or_x64_enabled(value, advice, cast):
    with jax.enable_x64(False):
        assert follow(lw.as_arrays, advice, value, cast(value)) == cast(value)
        refusal(lambda: lw.as_arrays(value), "Enable x64")
    assert lw.as_arrays(value) == value


@pytest.mark.skipif(np.longdouble().itemsize == 8, reason="long double is double here")
def test_a_long_double_can_be_cast():
    value = np.array([0.5], np.longdouble)
    assert follow(lw.as_arrays, "Cast it to 64 bits", value, value.astype("float64")) == 0.5


def test_a_quantity_is_replaced_by_one_of_the_same_dimension():
    q = pytest.importorskip("unxt").Quantity
    tree = {"r": q(jnp.ones(2), "m")}
    changed = follow(
        lambda new: lw.replace(tree, {"r[0]": new}), "same dimension", q(1.0, "s"), q(1.0, "km")
    )
    assert changed["r"].value.tolist() == [1000, 1]


def test_an_array_that_is_kept_survives_release():
    def total(keep):
        array = jnp.ones(2)
        lw.release([array], keep=array if keep else None)
        return lw.sum_leaves(array)

    assert follow(total, "pass it to release as keep", False, True) == 2


def test_release_works_outside_jit():
    array = jnp.ones(2)
    assert follow(lambda f: f(array), "Release outside jit", jax.jit(lw.release), lw.release) == 1
