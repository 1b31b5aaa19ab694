import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from random_trees import Foreign, Frozen, assert_same_tree, trees

import leafwise as lw


def state():
    return {"a": jnp.array([[1.0, 2.0], [3.0, 4.0]]), "n": jnp.arange(2), "z": Frozen(5.0, None)}


@pytest.mark.slow
@settings(max_examples=25)
@given(trees())
def test_unpack_undoes_pack(tree):
    packed = lw.pack(tree)
    assert_same_tree(packed.unpack(), tree)
    assert_same_tree(jax.jit(lw.Packed.unpack)(packed), tree)
    assert len(jax.tree.leaves(packed)) == len({leaf.dtype for leaf in jax.tree.leaves(tree)})


def test_buffers_hold_leaves_in_leaf_order_then_c_order():
    packed = lw.pack(state())
    assert {k: v.tolist() for k, v in packed.buffers.items()} == {
        "float64": [1, 2, 3, 4, 5],
        "int64": [0, 1],
    }
    assert lw.paths(packed) == ["buffers.float64", "buffers.int64"]


def test_a_packed_loop_keeps_one_plan():
    step = lw.compile_tree(
        lambda packed: lw.pack(jax.tree.map(lambda x: 2 * x, packed.unpack())),
        donate_argnames="packed",
    )
    packed = lw.pack(state())
    for _ in range(3):
        packed = step(packed)
    assert len(step.plans) == 1
    assert packed.unpack()["a"].tolist() == [[8, 16], [24, 32]]


def test_gradients_come_back_packed():
    gradient = jax.grad(lambda p: p.unpack()[0] * p.unpack()[1].sum())(lw.pack([2.0, jnp.ones(3)]))
    assert [leaf.tolist() for leaf in gradient.unpack()] == [3, [2, 2, 2]]


def test_axes_added_by_vmap_lead_every_leaf():
    tree = {"a": jnp.arange(6.0).reshape(3, 2), "b": jnp.arange(3.0)}
    assert_same_tree(jax.vmap(lw.pack)(tree).unpack(), tree)


def test_random_keys_are_packed():
    keys = [jax.random.key(1), jax.random.split(jax.random.key(2))]
    assert all((a == b).all() for a, b in zip(lw.pack(keys).unpack(), keys, strict=True))


def test_packing_and_unpacking_never_borrow():
    original = jnp.arange(3.0)
    packed = lw.pack(original)
    unpacked = packed.unpack()
    lw.release(packed)
    assert original.tolist() == unpacked.tolist() == [0, 1, 2]


def test_equal_static_values_of_other_types_come_back_as_they_went():
    both = lw.pack(Foreign(1.0, 2)), lw.pack(Foreign(1.0, 2.0))
    assert [type(packed.unpack().label) for packed in both] == [int, float]


def test_a_pickled_pack_has_the_same_structure():
    packed = lw.pack(state())
    assert_same_tree(pickle.loads(pickle.dumps(packed)), packed)


def test_what_cannot_be_packed_or_unpacked_is_refused():
    with pytest.raises(lw.LeafwiseError, match="'name' is a str"):
        lw.pack({"name": "x"})
    with jax.enable_x64(False), pytest.raises(lw.LeafwiseError, match="'t' is float64"):
        lw.pack({"t": np.ones(2)})
    with pytest.raises(lw.LeafwiseError, match=r"float64 buffer has shape \(4,\)"):
        jax.tree.map(lambda buffer: buffer[1:], lw.pack(state())).unpack()
