import copy
import dataclasses
import pickle

import jax
import jax.numpy as jnp
import pytest

import leafwise as lw

POLICY = lw.PytreePolicy(
    static_keys="order", ignore_keys="_scratch", ignore_defaults={"_cache": dict, "_hits": 0}
)


class Bag:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@POLICY.register
class Registered(Bag):
    pass


def rebuilt(obj):
    return jax.tree.map(lambda leaf: leaf, obj)


def test_roles_follow_keys_and_types():
    obj = Registered(x=1.0, n=2, order=3, name="a", flag=True, _scratch=4.0, _cache={"k": 5.0})
    assert lw.paths(obj) == ["n", "x"]
    expected = {"x": 1.0, "n": 2, "order": 3, "name": "a", "flag": True, "_cache": {}, "_hits": 0}
    assert vars(rebuilt(obj)) == expected


def test_a_factory_is_called_for_each_rebuild():
    obj = Registered(x=1.0)
    assert rebuilt(obj)._cache is not rebuilt(obj)._cache


def test_the_order_of_assignment_makes_no_difference():
    total = jax.tree.map(lambda p, q: p + q, Registered(a=1, b=10), Registered(b=20, a=2))
    assert (total.a, total.b) == (3, 30)


def test_attributes_can_come_go_and_change_role():
    obj = Registered(x=1.0, y=2.0)
    assert lw.paths(obj) == ["x", "y"]
    del obj.y
    obj.x, obj.z = "now static", 3.0
    assert lw.paths(obj) == ["z"]


def test_names_that_are_no_identifiers_are_kept():
    odd = {"a b": 1.0, "class": 2.0, "it's": "s"}
    assert vars(rebuilt(Registered(**odd))).items() >= odd.items()


def test_a_property_over_a_stored_value_is_not_applied_again():
    @POLICY.register
    class Doubling(Bag):
        x = property(lambda self: 2 * vars(self)["x"])

    assert rebuilt(Doubling(x=2.0)).x == 4


def test_subclasses_are_not_registered():
    class Child(Registered):
        pass

    assert lw.paths(Child(x=1.0)) == [""]


class SlottedBase:
    __slots__ = ("__hidden", "a", "unset")

    def __init__(self):
        self.a, self.__hidden = 1.0, 2.0


@POLICY.register
class OnlySlots(SlottedBase):
    __slots__ = ("b",)


@POLICY.register
class SlotsAndDict(SlottedBase):
    pass


@pytest.mark.parametrize("cls", [OnlySlots, SlotsAndDict])
def test_slots_are_kept(cls):
    obj = cls()
    obj.b = 3.0
    doubled = jax.tree.map(lambda x: 2 * x, obj)
    assert (doubled.a, doubled._SlottedBase__hidden, doubled.b) == (2, 4, 6)
    assert not hasattr(doubled, "unset")


@pytest.mark.parametrize("cls", [OnlySlots, SlotsAndDict])
def test_masks_of_slotted_objects_keep_their_structure(cls):
    masks = [jax.tree.map(lambda _: True, cls()) for _ in range(200)]
    assert {jax.tree.structure(mask) for mask in masks} == {jax.tree.structure(cls())}


def test_register_takes_options_as_a_decorator():
    @POLICY.register(name="pkg.Point", version=2)
    @dataclasses.dataclass(frozen=True)
    class Point:
        x: float
        size: int = lw.static(default=2)

    assert jax.jit(lambda p: jnp.full(p.size, p.x))(Point(1.0)).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"static_keys": "a", "ignore_keys": ["a"]}, "both static and ignored"),
        ({"static_keys": "a", "ignore_defaults": {"a": None}}, "both static and ignored"),
        ({"static_keys": [1]}, "string attribute names"),
        ({"ignore_keys": 1}, "string attribute names"),
        ({"ignore_defaults": {1: None}}, "string attribute names"),
        ({"ignore_defaults": {"_cache": {}}}, "ignore_defaults={'_cache': dict}"),
    ],
)
def test_bad_options_are_refused(options, phrase):
    with pytest.raises(ValueError, match=phrase):
        lw.PytreePolicy(**options)


def test_a_policy_is_immutable_and_survives_copying():
    assert POLICY.static_keys == ("order",)
    assert pickle.loads(pickle.dumps(POLICY)) == copy.deepcopy(POLICY) == POLICY
    assert hash(copy.deepcopy(POLICY)) == hash(POLICY)
    with pytest.raises(dataclasses.FrozenInstanceError):
        POLICY.static_keys = ()
    with pytest.raises(TypeError):
        POLICY.ignore_defaults["other"] = 1


def test_validation_can_be_turned_off():
    children, _ = lw.flatten_func(Bag(x=1.0, s=[1]), static_keys="s", validate_static=False)
    assert children == (1.0,)


def test_the_helper_functions_round_trip_without_leaving_a_trace():
    obj = Bag(x=1.0, order=3, name="a", _cache=5)
    children, aux = lw.flatten_func(obj, static_keys=["order"], ignore_keys=["_cache"])
    again = lw.unflatten_func_class(aux, children, Bag, ignore_defaults={"_cache": None})
    assert children == (1.0,)
    assert vars(again) == {"x": 1.0, "order": 3, "name": "a", "_cache": None}


def test_the_helper_functions_keep_roles_under_other_static_types():
    children, aux = lw.flatten_func(Bag(x=1.0, n=2), static_types=int)
    again = lw.unflatten_func_class(aux, [7], Bag)
    assert (children, lw.flatten_func(again, static_types=int)) == ((1.0,), ((7,), aux))


def test_flatteners_can_be_registered_by_hand():
    class ByHand(Bag):
        pass

    jax.tree_util.register_pytree_node(ByHand, *lw.make_pytree_flatteners(ByHand, static_keys="n"))
    assert jax.grad(lambda obj: obj.x**obj.n)(ByHand(x=2.0, n=3)).x == 12


def test_a_static_key_that_nearly_names_an_attribute_warns():
    policy = lw.PytreePolicy(static_keys=("nominl", "set_later"))
    with pytest.warns(lw.LeafwiseWarning, match="names 'nominl'.*its 'nominal'"):
        policy.flatten(Bag(nominal=2.0, b=1.0))
