import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import unxt
from hypothesis import given
from random_trees import Foreign, Frozen, Mutable, trees

import leafwise as lw


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ({"x": np.ones(2)}, {"x": np.ones(3)}, "x: shape (2,) -> (3,)"),
        ({"x": np.ones(2)}, {"x": np.ones(2, "f4")}, "x: dtype float64 -> float32"),
        ({"x": 1.0}, {"x": 2.0}, "x: value 1.0 -> 2.0"),
        ({"x": "a"}, {"x": "b"}, "x: value 'a' -> 'b'"),
        ({"x": 1.0}, {}, "x: structure float -> missing"),
        ([1], [1, jnp.ones(1)], "[1]: structure missing -> array"),
        ({"x": [1]}, {"x": (1,)}, "x: structure list -> tuple"),
        (None, 1.0, "(root): structure NoneType -> float"),
        (Frozen(1, 1, 2), Frozen(1, 1, 2.0), "mode: static 2 -> 2.0"),
        (Mutable(1, 1, (0.0,)), Mutable(1, 1, (-0.0,)), "mode: static (0.0,) -> (-0.0,)"),
        (Foreign(1, "a"), Foreign(1, "b"), "label: static 'a' -> 'b'"),
        (jax.random.key(0), jax.random.key(0)[None], "(root): shape () -> (1,)"),
    ],
)
def test_each_kind_of_difference_is_named_by_path(a, b, expected):
    assert [str(difference) for difference in lw.diff(a, b)] == [expected]


def test_a_difference_holds_both_sides():
    assert lw.diff({"a": 1.0}, {"a": 2.0}) == [lw.Difference("a", "value", 1.0, 2.0)]


def test_nan_byte_order_and_device_make_no_difference():
    elsewhere = jax.device_put(jnp.array([np.nan, 1]), jax.devices()[1])
    assert lw.diff(np.array([np.nan, 1], ">f8"), elsewhere) == []


def test_random_keys_compare_by_value():
    assert lw.diff(jax.random.key(0), jax.random.key(0)) == []
    assert [d.kind for d in lw.diff(jax.random.key(0), jax.random.key(1))] == ["value"]


def test_units_are_compared():
    (found,) = lw.diff({"r": unxt.Quantity(1.0, "km")}, {"r": unxt.Quantity(1.0, "m")})
    assert (found.path, found.kind, str(found.left)) == ("r.unit", "static", "km")


def test_ignored_attributes_make_no_difference():
    warm = Mutable(1.0, 2.0)
    warm._cache["key"] = 3
    assert lw.diff(warm, Mutable(1.0, 2.0)) == []


def test_a_dataclass_flattened_by_position_has_no_static_fields():
    @jax.tree_util.register_pytree_node_class
    @dataclasses.dataclass
    class ByHand:
        x: float

        def tree_flatten(self):
            return (self.x,), None

        @classmethod
        def tree_unflatten(cls, _, children):
            return cls(*children)

    assert lw.diff(ByHand(1.0), ByHand(2.0)) == [lw.Difference("[0]", "value", 1.0, 2.0)]


def test_a_released_array_is_refused_by_path():
    gone = jnp.arange(2.0)
    gone.delete()
    with pytest.raises(lw.LeafwiseError, match="'a' has been released"):
        lw.diff({"a": gone}, {"a": np.ones(2)})


def test_keys_cannot_drive_a_terminal():
    class Loud:
        def __repr__(self):
            return "\x1b[2J"

    assert "\x1b" not in str(lw.diff({"\x1b[2J": Loud()}, {"\x1b[2J": 1})[0])


@given(trees())
def test_a_tree_does_not_differ_from_its_copy(tree):
    assert lw.diff(tree, jax.tree.map(np.array, tree)) == []


@given(trees(max_leaves=3), trees(max_leaves=3))
def test_other_structures_always_differ(a, b):
    if jax.tree.structure(a) != jax.tree.structure(b):
        assert {"structure", "static"} & {d.kind for d in lw.diff(a, b)}
