"""What `@model` classes and classes under a policy have in common."""

import copy
import dataclasses
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from random_trees import Frozen, Mutable, assert_same_tree, trees

import leafwise as lw

both = pytest.mark.parametrize("cls", [Frozen, Mutable])
either_way = pytest.mark.parametrize(
    "register", [lw.model, lambda cls: lw.PytreePolicy().register(dataclasses.dataclass(cls))]
)


@dataclasses.dataclass(frozen=True)
class Options:
    scale: float


@given(trees())
def test_a_rebuilt_tree_has_the_same_structure_and_the_very_same_leaves(tree):
    leaves, structure = jax.tree.flatten(tree)
    again, rebuilt = jax.tree.flatten(structure.unflatten(leaves))
    assert (rebuilt, hash(rebuilt)) == (structure, hash(structure))
    assert list(map(id, again)) == list(map(id, leaves))


@given(trees())
def test_masks_have_the_structure_of_their_tree(tree):
    for value in (True, "text"):
        mask = jax.tree.map(lambda _, value=value: value, tree)
        assert jax.tree.structure(mask) == jax.tree.structure(tree)
        assert_same_tree(jax.tree.map(lambda _, leaf: leaf, copy.deepcopy(mask), tree), tree)


@both
@pytest.mark.parametrize(
    "wrap", [lambda x: x, lambda x: (1, (x,)), Options, lambda x: frozenset([x])]
)
@pytest.mark.parametrize(("a", "b"), [(2, 2.0), (1, True), (0.0, -0.0), (2.0, np.float32(2))])
def test_equal_static_values_that_compute_differently_are_different_structures(cls, wrap, a, b):
    first, again, second = (jax.tree.structure(cls(1, 1, wrap(x))) for x in (a, a, b))
    assert first == again
    assert first != second


@both
def test_jit_does_not_reuse_the_program_of_an_equal_static_value(cls):
    scale = jax.jit(lambda obj: obj.left * obj.mode)
    assert [scale(cls(jnp.int8(100), None, mode)) for mode in (2, 2.0)] == [-56, 200]


class ArrayLike:
    __hash__ = object.__hash__

    def __eq__(self, other):
        return np.array([True, True])


@both
@pytest.mark.parametrize(
    ("value", "phrase"),
    [
        (np.ones(2), "not hashable"),
        (jnp.ones(()), "not hashable"),
        ((1, np.ones(2)), "not hashable"),
        ([1], "not hashable"),
        (float("nan"), "not self-equal"),
        ((1, (float("nan"),)), "not self-equal"),
        (Options(float("nan")), "not self-equal"),
        (ArrayLike(), "scalar bool"),
    ],
)
def test_values_that_cannot_be_static_are_refused(cls, value, phrase):
    with pytest.raises(ValueError, match=f"'mode' of {cls.__name__}.*{phrase}") as caught:
        jax.tree.leaves(cls(1.0, 2.0, value))
    assert isinstance(caught.value, lw.LeafwiseError)


@either_way
def test_a_warm_cached_property_is_no_leaf(register):
    @register
    class Circle:
        radius: float

        @functools.cached_property
        def area(self):
            return self.radius**2

    circle = Circle(3.0)
    assert circle.area == 9
    assert lw.paths(circle) == ["radius"]
    assert jax.grad(lambda c: c.area)(circle).radius == 6


@either_way
def test_post_init_runs_once(register):
    @register
    class Length:
        metres: float

        def __post_init__(self):
            object.__setattr__(self, "metres", self.metres * 1000)

    assert jax.jit(lambda x: x)(jax.tree.map(lambda x: x, Length(2.0))).metres == 2000


@either_way
def test_dataclass_fields_keep_their_order(register):
    @register
    class Fields:
        z: float
        a: float

    assert lw.paths(Fields(1.0, 2.0)) == ["z", "a"]
    assert jax.tree_util.keystr(jax.tree.leaves_with_path(Fields(1.0, 2.0))[0][0]) == ".z"


@both
@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_instances_and_structures_can_be_copied_and_pickled(cls, clone):
    obj = cls(np.ones(2), [2.0], (1, "x"))
    assert_same_tree(clone(obj), obj)
    assert clone(jax.tree.structure(obj)) == jax.tree.structure(obj)


@pytest.mark.parametrize("register", [lw.model, lw.PytreePolicy().register])
def test_what_cannot_be_registered_is_refused(register):
    with pytest.raises(lw.LeafwiseError, match="Expected a class"):
        register("Line")
    with pytest.raises(lw.LeafwiseError, match="is a dict"):
        register(type("Table", (dict,), {}))
    with pytest.raises(lw.LeafwiseError, match="already"):
        register(Mutable)
    with pytest.raises(lw.LeafwiseError, match="version must be"):
        register(type("Line", (), {}), version=0)
