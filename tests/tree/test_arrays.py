import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw


def test_numbers_become_strongly_typed_arrays():
    tree = lw.as_arrays([1.5, 2, True, 1j, np.float32(1), np.ones(2, "i2"), jnp.asarray(1.0)])
    assert all(isinstance(leaf, jax.Array) and not leaf.weak_type for leaf in tree)
    expected = ["float64", "int64", "bool", "complex128", "float32", "int16", "float64"]
    assert [str(leaf.dtype) for leaf in tree] == expected


def test_other_leaves_stay_as_they_are():
    tree = ["text", len, jax.random.key(0), np.array(["a"])]
    assert all(a is b for a, b in zip(lw.as_arrays(tree), tree, strict=True))


def test_big_endian_and_masked_arrays_keep_their_meaning():
    swapped, masked = lw.as_arrays([np.array([1, 2], ">f8"), np.ma.array([1, 2], mask=[0, 1])])
    assert swapped.tolist() == [1, 2]
    np.testing.assert_array_equal(masked, [1, np.nan])


def test_a_converted_array_does_not_follow_its_source():
    source = np.zeros(4096)
    converted = lw.as_arrays(source)
    source[:] = 1
    assert converted.sum() == 0


@pytest.mark.parametrize(
    "value", [np.ones(2), np.ones(2, ">f8"), np.complex128(1), np.array([2**40]), 2**40]
)
def test_narrowing_is_refused_with_both_fixes(value):
    with jax.enable_x64(False), pytest.raises(ValueError, match=r"(?s)'t' is.*x64.*or cast"):
        lw.as_arrays({"t": value})


def test_a_64_bit_jax_array_is_refused_once_x64_is_off():
    wide = jnp.ones(2, "f8")
    with jax.enable_x64(False), pytest.raises(lw.LeafwiseError, match="'t' is float64"):
        lw.as_arrays({"t": wide})


def test_python_floats_and_small_integers_narrow():
    with jax.enable_x64(False):
        tree = lw.as_arrays([0.5, np.arange(3)])
    assert [str(leaf.dtype) for leaf in tree] == ["float32", "int32"]


def test_sum_leaves_adds_every_element():
    tree = {"w": jnp.array([[1, 2], [3, 4]]), "b": np.array([5, 6])}
    assert lw.sum_leaves(tree) == jax.jit(lw.sum_leaves)(tree) == 21
    assert lw.sum_leaves(tree).shape == ()


@pytest.mark.parametrize("tree", [jnp.zeros((0, 3)), {}, None])
def test_the_sum_of_nothing_is_zero(tree):
    assert lw.sum_leaves(tree) == 0


def test_small_integers_do_not_overflow_in_the_sum():
    assert lw.sum_leaves([np.full(3, 100, "i1"), np.ones(2, bool), 0.5]) == 302.5


def test_sum_leaves_has_a_gradient_of_ones():
    assert jax.grad(lw.sum_leaves)({"a": jnp.zeros(2)})["a"].tolist() == [1, 1]


@pytest.mark.parametrize("leaf", ["text", jax.random.key(0)])
def test_what_cannot_be_summed_is_named(leaf):
    with pytest.raises(TypeError, match=r"'a\[1\]' is a"):
        lw.sum_leaves({"a": [1.0, leaf]})


def test_integers_beside_a_float_neither_wrap_round_nor_lose_digits():
    with jax.enable_x64(False):
        assert lw.sum_leaves([np.int32([2**30, 2**30]), 0.0]) == 2.0**31
        assert lw.sum_leaves([2**30, 2**30, 0.0]) == 2.0**31
        assert lw.sum_leaves([2**30 + 1, -(2**30), 0.5]) == 1.5
