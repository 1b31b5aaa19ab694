import collections
import enum

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import unxt
from hypothesis import given
from random_trees import Foreign, Frozen, Mutable, Pair, assert_same_tree, trees

import leafwise as lw


def spectrum():
    lines = [Frozen(1.0, 2.0), Frozen(3.0, 4.0, "b")]
    return {"lines": lines, "matrix": np.arange(6.0).reshape(2, 3), "odd key": 5.0}


def test_paths_read_like_python():
    tree = {"a": [1, Pair(2, {"odd key": 3})], "b": {3: 4}, "c": Foreign(5), "d": None}
    assert lw.paths(tree) == ["a[0]", "a[1].first", "a[1].second['odd key']", "b[3]", "c.inner"]


def test_bare_leaves_empty_arrays_and_unregistered_objects_are_one_leaf():
    assert lw.paths(1.0) == lw.paths(np.zeros(0)) == lw.paths(object()) == [""]
    assert lw.paths(None) == []


def test_dict_keys_are_sorted_and_ordered_dicts_keep_their_order():
    assert lw.paths({"b": 1, "a": 2}) == ["a", "b"]
    assert lw.paths(collections.OrderedDict(b=1, a=2)) == ["b", "a"]


def test_is_leaf_stops_the_descent():
    assert lw.paths({"a": [1, 2], "b": 3}, is_leaf=lambda x: isinstance(x, list)) == ["a", "b"]


def test_wrappers_add_no_step():
    radius = unxt.Quantity(2.0, "km")
    assert lw.paths({"orbit": {"radius": radius}}) == ["orbit.radius"]
    assert lw.get({"radius": radius}, "radius") is radius


def test_equinox_modules_have_paths_in_field_order():
    assert lw.paths(eqx.nn.Linear(2, 3, key=jax.random.key(0))) == ["weight", "bias"]


def test_enum_keys_have_usable_paths():
    Band = enum.IntEnum("Band", ["RED", "BLUE"])
    tree = {Band.RED: 1.0, Band.BLUE: 2.0}
    assert [lw.get(tree, path) for path in lw.paths(tree)] == [1.0, 2.0]


@given(trees())
def test_get_of_every_path_gives_the_leaves_in_order(tree):
    found = [lw.get(tree, path) for path in lw.paths(tree)]
    assert [id(leaf) for leaf in found] == [id(leaf) for leaf in jax.tree.leaves(tree)]


@given(trees())
def test_replacing_every_path_equals_a_map(tree):
    changes = {path: lw.get(tree, path) * 2 for path in lw.paths(tree)}
    assert_same_tree(lw.replace(tree, changes), jax.tree.map(lambda leaf: leaf * 2, tree))


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("lines[1].left", 3.0),
        ("lines[-1].right", 4.0),
        ("lines[1].mode", "b"),
        ("['odd key']", 5.0),
        ('["lines"][0].left', 1.0),
        ("matrix[1, 2]", 5.0),
        ("matrix[1][0]", 3.0),
        ("matrix[0, 1:]", [1.0, 2.0]),
        ("matrix[..., [0, 2]]", [[0.0, 2.0], [3.0, 5.0]]),
    ],
)
def test_get_reads_leaves_entries_and_static_fields(path, expected):
    np.testing.assert_array_equal(lw.get(spectrum(), path), expected)


@pytest.mark.parametrize("selector", ["lines[*].left", "**", "lines[:]", "lines[1:].left"])
def test_get_refuses_what_can_name_several_values(selector):
    with pytest.raises(lw.LeafwiseError, match="several values"):
        lw.get(spectrum(), selector)


@pytest.mark.parametrize(
    ("selector", "changed"),
    [
        ("lines[*].left", ["lines[0].left", "lines[1].left"]),
        ("**.right", ["lines[0].right", "lines[1].right"]),
        ("lines[0].*", ["lines[0].left", "lines[0].right"]),
        ("lines[1:].left", ["lines[1].left"]),
        ("lines[1].**", ["lines[1].left", "lines[1].right"]),
        ("**.mode", ["lines[0].mode", "lines[1].mode"]),
    ],
)
def test_wildcards_select_by_level(selector, changed):
    tree = spectrum()
    assert [d.path for d in lw.diff(tree, lw.replace(tree, {selector: -1.0}))] == changed


def test_a_selector_that_matches_nothing_lists_the_nearest_paths():
    with pytest.raises(ValueError, match=r"matches nothing.\nThe nearest paths are 'lines\[0\].le"):
        lw.get(spectrum(), "lines[0].lefy")


@pytest.mark.parametrize("selector", ["lines[", "lines..left", ".lines", "a b", 3, "a" * 10_001])
def test_unreadable_selectors_are_refused(selector):
    with pytest.raises(lw.LeafwiseError, match="selector"):
        lw.get(spectrum(), selector)


def test_selectors_are_never_evaluated():
    with pytest.raises(lw.LeafwiseError, match="matches nothing"):
        lw.get(spectrum(), "matrix[0 + 1]")


def test_an_index_outside_a_leaf_gives_its_shape():
    with pytest.raises(lw.LeafwiseError, match=r"'matrix', which has shape \(2, 3\)"):
        lw.get(spectrum(), "matrix[2]")


@pytest.mark.parametrize("array", [np.asarray, jnp.asarray, np.asfortranarray])
def test_replacing_entries_leaves_the_original_alone(array):
    tree = {"m": array([[0.0, 1.0], [2.0, 3.0]])}
    changed = lw.replace(tree, {"m[0]": [8, 9], "m[:, 1]": 7})
    assert changed["m"].tolist() == [[8, 7], [2, 7]]
    assert tree["m"].tolist() == [[0, 1], [2, 3]]


def test_replace_carries_gradients():
    def loss(x):
        return jnp.sum(lw.replace({"v": np.ones(3)}, {"v[1:]": x})["v"] ** 2)

    assert jax.grad(loss)(3.0) == 12


@pytest.mark.parametrize(
    ("value", "message"), [(0.5, "cannot keep"), (300, "does not fit"), ([1, 2], "shape")]
)
@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
def test_entries_that_a_leaf_cannot_hold_are_refused(array, value, message):
    with pytest.raises(lw.LeafwiseError, match=f"'n'.*{message}"):
        lw.replace({"n": array(np.zeros(3, np.int8))}, {"n[:]": value})


@pytest.mark.parametrize("cls", [Frozen, Mutable])
def test_replace_changes_static_fields_and_checks_them(cls):
    changed = lw.replace([cls(1.0, 2.0)], {"[0].mode": 3, "[0].left": 5.0})
    assert (changed[0].mode, jax.tree.leaves(changed)) == (3, [5.0, 2.0])
    with pytest.raises(lw.LeafwiseError, match=r"'\[0\].mode' holds an array"):
        lw.replace(changed, {"[0].mode": np.ones(2)})


def test_a_change_inside_a_replaced_container_is_refused():
    with pytest.raises(lw.LeafwiseError, match="would be lost"):
        lw.replace(spectrum(), {"lines": [], "lines[0].left": 1.0})


def test_replace_keeps_and_converts_units():
    tree = {"r": unxt.Quantity(jnp.array([1.0, 2.0]), "km")}
    changed = lw.replace(tree, {"r[0]": unxt.Quantity(500.0, "m"), "r[1]": 7.0})["r"]
    assert (changed.value.tolist(), str(changed.unit)) == ([0.5, 7.0], "km")
    with pytest.raises(lw.LeafwiseError, match="'r' is in s"):
        lw.replace(tree, {"r[0]": unxt.Quantity(1.0, "s")})


ENTRY_POINTS = {
    "paths": lw.paths,
    "get": lambda tree: lw.get(tree, "a"),
    "replace": lambda tree: lw.replace(tree, {}),
    "describe": lw.describe,
    "diff": lambda tree: lw.diff(tree, tree),
    "sum_leaves": lw.sum_leaves,
    "as_arrays": lw.as_arrays,
    "release": lw.release,
    "keep": lambda tree: lw.release([], keep=tree),
    "owned": lambda tree: lw.owned(tree).__enter__(),
    "pack": lw.pack,
    "call": lambda tree: lw.compile_tree(lambda x: x)(tree),
    "result": lambda tree: lw.compile_tree(lambda: tree)(),
    "explain": lambda tree: lw.compile_tree(lambda x: x).explain(tree),
    "audit": lambda tree: lw.audit(lambda x: x, tree),
}
each_entry_point = pytest.mark.parametrize("call", ENTRY_POINTS.values(), ids=ENTRY_POINTS)


def nested(depth):
    tree = jnp.ones(1)
    for _ in range(depth):
        tree = {"a": tree}
    return tree


@each_entry_point
def test_a_cycle_is_refused_with_its_path(call):
    tree = Mutable([], None)
    tree.left.append(tree)
    with pytest.raises(lw.LeafwiseError, match=r"left\[0\]' refers back to"):
        call(tree)


@each_entry_point
def test_nesting_is_refused_past_200_levels(call):
    call(nested(200))
    for depth in (201, 5000):
        with pytest.raises(lw.LeafwiseError, match="nested past 200 levels"):
            call(nested(depth))


@each_entry_point
def test_unsortable_keys_are_refused_with_their_path(call):
    with pytest.raises(lw.LeafwiseError, match=r"a' has keys that cannot be sorted \(int and str"):
        call({"a": {1: jnp.ones(1), "b": jnp.ones(1)}})


def test_one_object_at_two_paths_is_no_cycle():
    shared = [1.0]
    assert lw.paths([shared, shared]) == ["[0][0]", "[1][0]"]
