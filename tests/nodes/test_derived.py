import copy
import pickle
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw

COMPUTED = []


@pytest.fixture(autouse=True)
def _count_from_zero():
    COMPUTED.clear()


class Powers:
    @lw.derived
    def power(self):
        """The leaves, summed and raised."""
        COMPUTED.append(1)
        return sum(jax.tree.leaves(self.x)) ** getattr(self.order, "value", self.order)


@lw.model
class Frozen(Powers):
    x: Any
    order: Any = lw.static(default=2)


@lw.PytreePolicy(static_keys="order").register
class Mutable(Powers):
    def __init__(self, x, order=2):
        self.x, self.order = x, order


both = pytest.mark.parametrize("cls", [Frozen, Mutable])


@both
@pytest.mark.parametrize("x", [3.0, jnp.array(3.0), np.float64(3), [1.0, {"a": jnp.array(2.0)}]])
def test_it_is_computed_once_and_is_no_leaf(cls, x):
    obj = cls(x)
    structure = jax.tree.structure(obj)
    assert (obj.power, obj.power, len(COMPUTED)) == (9, 9, 1)
    assert jax.tree.structure(obj) == structure
    assert "leafwise" not in str(lw.describe(obj))


@both
def test_gradients_flow_through_a_warm_value(cls):
    obj = cls(jnp.array(3.0))
    assert obj.power == 9
    assert jax.grad(lambda o: o.power)(obj).x == 6
    assert jax.grad(lw.compile_tree(lambda o: o.power))(obj).x == 6


@both
def test_a_changed_copy_computes_its_own(cls):
    obj = cls(jnp.array(3.0))
    assert obj.power == 9
    assert (lw.replace(obj, {"x": 4.0}).power, lw.replace(obj, {"order": 3}).power) == (16, 27)


def test_assignment_at_any_depth_is_seen():
    inner = Mutable([jnp.array(1.0)])
    outer = Frozen(inner)
    seen = [outer.power]
    inner.x.append(1.0)
    seen.append(outer.power)
    inner.x[0] = jnp.array(2.0)
    seen.append(outer.power)
    inner.x = 4.0
    assert [*seen, outer.power] == [1, 4, 9, 16]


def test_a_change_of_static_type_is_seen():
    obj = Mutable(jnp.int8(12))
    assert obj.power == 144 - 256
    obj.order = 2.0
    assert obj.power == 144


@both
def test_a_numpy_leaf_changed_in_place_is_seen(cls):
    obj = cls(np.array([3.0]))
    assert obj.power == 9
    obj.x[0] = 4
    assert obj.power == 16


def test_a_static_object_changed_in_place_is_seen():
    class Setting:
        value = 2

    obj = Frozen(3.0, Setting())
    assert obj.power == 9
    obj.order.value = 3
    assert obj.power == 27


@both
@pytest.mark.parametrize(
    "trace",
    [
        lambda read: jax.jit(read)(),
        lambda read: jax.lax.scan(lambda *_: (read(), None), jnp.zeros(()), length=2)[0],
        lambda read: jax.lax.cond(True, read, read),
    ],
)
def test_a_read_under_tracing_leaks_nothing(cls, trace):
    obj = cls(jnp.array(3.0))
    with jax.check_tracer_leaks():
        assert trace(lambda: obj.power) == 9
    assert obj.power == 9
    assert trace(lambda: obj.power) == 9


def test_a_tracer_hidden_in_a_function_is_not_remembered():
    @lw.model
    class Scaler:
        x: Any

        @lw.derived
        def scale(self):
            factor = self.x * 2
            return lambda y: factor * y

    obj = Scaler(jnp.array(3.0))
    assert jax.jit(lambda y: obj.scale(y))(1.0) == obj.scale(1.0) == 6


def test_concrete_and_traced_leaves_can_mix():
    fixed = jnp.array(1.0)
    assert jax.jit(jax.grad(lambda free: Frozen([fixed, free]).power))(2.0) == 6


def test_a_value_that_its_reader_changed_or_released_is_recomputed():
    @lw.model
    class Tables:
        n: int = lw.static()

        @lw.derived
        def tables(self):
            return {"host": np.arange(self.n), "device": jnp.arange(self.n)}

    obj = Tables(2)
    assert obj.tables is obj.tables
    obj.tables["host"][0] = 9
    assert obj.tables["host"].tolist() == [0, 1]
    obj.tables.clear()
    assert lw.release(obj.tables) == 1
    assert obj.tables["device"].tolist() == [0, 1]


def test_the_value_need_not_be_a_valid_tree():
    class Mixed(Frozen):
        table = lw.derived(lambda self: {1: self.x, "a": 2.0})

    assert Mixed(3.0).table == {1: 3.0, "a": 2.0}


def test_a_cycle_in_the_object_is_refused():
    obj = Mutable([])
    obj.x.append(obj)
    with pytest.raises(lw.LeafwiseError, match="makes a cycle"):
        _ = obj.power


def test_it_follows_x64():
    @lw.model
    class Grid:
        @lw.derived
        def points(self):
            return jnp.zeros(2)

    grid = Grid()
    with jax.enable_x64(False):
        assert grid.points.dtype == "float32"
    assert grid.points.dtype == "float64"


@both
def test_it_is_never_pickled(cls):
    obj = cls(jnp.arange(3.0))
    assert obj.power.tolist() == [0, 1, 4]
    for clone in (pickle.loads(pickle.dumps(obj)), copy.deepcopy(obj)):
        assert clone.power.tolist() == [0, 1, 4]
    assert len(COMPUTED) == 3


def test_shallow_copies_do_not_disturb_each_other():
    obj = Mutable(3.0)
    assert obj.power == 9
    other = copy.copy(obj)
    other.x = 4.0
    assert (other.power, obj.power, len(COMPUTED)) == (16, 9, 2)


def test_an_override_can_build_on_the_inherited_value():
    class More(Frozen):
        @lw.derived
        def power(self):
            return super().power + 1

    obj = More(3.0)
    assert (obj.power, obj.power) == (10, 10)


def test_it_works_with_slots_and_in_post_init():
    @lw.PytreePolicy().register
    class Slotted:
        __slots__ = ("x",)
        double = lw.derived(lambda self: 2 * self.x)

    class Late(Frozen):
        first: float = lw.static(init=False)

        def __post_init__(self):
            object.__setattr__(self, "first", self.power)

    obj = Slotted()
    obj.x = 2.0
    assert (obj.double, Late(3.0).first) == (4, 9)


def test_it_is_read_only_and_keeps_its_docstring():
    with pytest.raises(AttributeError, match="Cannot assign 'power'"):
        Mutable(1.0).power = 2
    assert Mutable.power.__doc__ == "The leaves, summed and raised."
