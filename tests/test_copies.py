"""Trees, policies and compiled functions behave the same after they are copied or pickled."""

import copy
import pickle

import jax
import jax.numpy as jnp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from random_trees import assert_same_tree, trees

import leafwise as lw

COPIERS = {"pickle": lambda x: pickle.loads(pickle.dumps(x)), "deepcopy": copy.deepcopy}
pytestmark = pytest.mark.parametrize("copied", COPIERS.values(), ids=COPIERS)
few = settings(max_examples=15)


@lw.model
class Line:
    width: jax.Array
    order: int = lw.static(default=2)

    @lw.derived
    def power(self):
        return self.width**self.order

    @lw.compile_tree
    def scaled(self, factor):
        return self.width * factor


@lw.PytreePolicy(ignore_defaults={"_cache": dict}).register
class Plain:
    def __init__(self, value, label):
        self.value, self.label = value, label


@lw.PytreePolicy().register
class Slotted:
    __slots__ = ("label", "value")

    def __init__(self, value, label):
        self.value, self.label = value, label


def power(x, order):
    return x**order


@few
@given(tree=trees())
def test_a_tree_keeps_its_structure_paths_and_values(copied, tree):
    other = copied(tree)
    assert jax.tree.structure(other) == jax.tree.structure(tree)
    assert lw.paths(other) == lw.paths(tree)
    assert lw.diff(other, tree) == []


@pytest.mark.slow
@few
@given(tree=trees())
def test_a_packed_tree_unpacks_alike_and_shares_a_plan(copied, tree):
    packed = lw.pack(tree)
    other = copied(packed)
    assert_same_tree(other.unpack(), packed.unpack())
    assert jax.tree.structure(other) == jax.tree.structure(packed)


@few
@given(left=trees(), right=trees())
def test_descriptions_and_differences_print_alike(copied, left, right):
    description, differences = lw.describe(left), lw.diff(left, right)
    assert repr(copied(description)) == repr(description)
    assert copied(description)._repr_html_() == description._repr_html_()
    assert list(map(str, copied(differences))) == list(map(str, differences))


@pytest.mark.parametrize("cls", [Plain, Slotted])
@pytest.mark.parametrize("leaf", [True, "text", 1.0])
def test_a_mask_keeps_the_roles_of_its_attributes(copied, cls, leaf):
    obj = cls(jnp.ones(2), "label")
    mask = copied(jax.tree.map(lambda _: leaf, obj))
    assert jax.tree.leaves(mask) == [leaf]
    assert jax.tree.structure(mask) == jax.tree.structure(obj)


@few
@given(
    static=st.sampled_from([(), "value"]),
    defaults=st.sampled_from([None, {"_cache": dict}, {"_cache": 0}]),
    types=st.sampled_from([(), (str,), (str, int)]),
    validate=st.booleans(),
)
def test_a_policy_flattens_and_rebuilds_alike(copied, static, defaults, types, validate):
    def outcome(policy):
        children, aux = policy.flatten(Plain(3, "label"))
        return children, aux, vars(policy.unflatten(aux, children, Plain))

    policy = lw.PytreePolicy(static, (), defaults, types, validate)
    assert outcome(copied(policy)) == outcome(policy)
    assert {policy: 1}[copied(policy)] == 1


def test_a_derived_value_follows_the_copy_and_not_the_original(copied):
    line = Line(jnp.array(3.0))
    assert line.power == 9
    other = copied(line)
    object.__setattr__(other, "width", jnp.array(4.0))
    assert (other.power, line.power) == (16, 9)


def test_a_compiled_function_keeps_its_options(copied):
    f = lw.compile_tree(power, static_argnames="order", on_recompile="raise")
    f(jnp.array(3.0), 2)
    other = copied(f)
    assert other(jnp.array(4.0), 2) == 16
    with pytest.raises(lw.LeafwiseError, match="order: static 2 -> 3"):
        other(jnp.array(4.0), 3)


def test_a_compiled_method_keeps_its_object_and_the_plans_of_its_class(copied):
    method = Line(jnp.array(3.0)).scaled
    method(jnp.array(1.0))
    assert copied(method).explain(jnp.array(2.0)) == []
    assert copied(method)(jnp.array(2.0)) == 6


def test_plans_explanations_and_findings_say_the_same(copied):
    f = lw.compile_tree(power, static_argnames="order")
    f(jnp.ones(2), 2)
    (plan,) = f.plans
    for name in ("inputs", "outputs", "calls", "compile_seconds", "reason"):
        assert getattr(copied(plan), name) == getattr(plan, name)
    with jax.default_device(jax.devices()[1]):
        differences = f.explain(jnp.ones(3), 3)
    assert {d.kind for d in differences} == {"setting", "shape", "device", "static"}
    assert copied(differences) == differences
    (finding,) = lw.audit(lambda x, y: x, 1.0, 2.0)
    assert copied(finding) == finding


def test_an_error_keeps_its_class_and_message(copied):
    for fail in (lambda: setattr(Line(1.0), "width", 2), lambda: lw.get({}, "a")):
        with pytest.raises(lw.LeafwiseError) as caught:
            fail()
        other = copied(caught.value)
        assert (type(other), str(other)) == (caught.type, str(caught.value))
