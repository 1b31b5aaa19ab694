import functools
import itertools
import threading

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from random_trees import Frozen, Mutable

import leafwise as lw

SCALE = 2.0


def found(fn, *args, **kwargs):
    return [(finding.path, finding.kind) for finding in lw.audit(fn, *args, **kwargs)]


@lw.PytreePolicy(ignore_defaults={"_square": None, "_count": 0}, ignore_keys="_extra").register
class Stateful:
    def __init__(self, x):
        self.x, self._square, self._count = jnp.array(x), None, 0

    def square(self):
        if self._square is None:
            self._square = self.x**2
        return self._square

    def counted(self):
        self._count += 1
        return self.x * self._count

    def advance(self):
        self.x += 1
        return self.x

    @functools.cached_property
    def cube(self):
        return self.x**3

    @lw.compile_tree
    def compiled_square(self):
        return self.square()


def test_a_sound_function_has_no_findings_with_a_cold_or_a_fresh_cache():
    obj = Stateful(3.0)
    assert found(Stateful.square, obj) == []
    assert obj._square is None
    obj.square()
    obj._extra = threading.Lock()
    assert found(Stateful.square, obj) == found(obj.compiled_square) == []


def test_a_stale_cache_is_reported_with_both_results():
    obj = Stateful(3.0)
    obj.square()
    obj.x = jnp.array(4.0)
    assert (obj.square(), obj.compiled_square()) == (9, 16)
    (finding,) = lw.audit(obj.compiled_square)
    assert (finding.path, finding.kind) == ("self._square", "stale_cache")
    assert "9.0 against 16.0" in str(finding)
    assert obj._square == 9


def test_only_the_stale_caches_among_many_are_blamed():
    objects = [Stateful(1e-12) for _ in range(6)]
    assert all(obj.cube > 0 for obj in objects)
    objects[1].x = objects[4].x = jnp.array(2e-12)
    assert found(lambda objs: sum(obj.cube for obj in objs), objects) == [
        ("objs[1].cube", "stale_cache"),
        ("objs[4].cube", "stale_cache"),
    ]


def test_a_stale_dict_cache_is_reported():
    obj = Mutable(jnp.array(4.0), None)
    obj._cache["square"] = 9.0
    assert found(lambda o: o._cache.setdefault("square", o.left**2), obj) == [
        ("o._cache", "stale_cache")
    ]


def test_attributes_that_matter_only_together_are_both_blamed():
    obj = Stateful(4.0)
    obj._square, obj._count, obj._extra = 9.0, 1, "harmless"
    blamed = found(lambda o: o._square if o._count and o._square else o.x**2, obj)
    assert [path for path, _ in blamed] == ["o._square", "o._count"]


@pytest.mark.parametrize("earlier_calls", [0, 3])
def test_a_counter_in_an_ignored_attribute_is_meaningful_state(earlier_calls):
    obj = Stateful(3.0)
    for _ in range(earlier_calls):
        obj.counted()
    assert found(Stateful.counted, obj) == [("self._count", "ignored_state")]
    assert obj._count == earlier_calls


def test_an_attribute_that_a_rebuild_loses_is_meaningful_state():
    @lw.model
    class Scaled:
        x: float

        def __post_init__(self):
            object.__setattr__(self, "factor", 2)

    (finding,) = lw.audit(lambda obj: obj.x * obj.factor, Scaled(1.0))
    assert (finding.path, finding.kind) == ("obj.factor", "ignored_state")
    assert "AttributeError" in finding.message


def test_state_that_another_librarys_node_drops_is_reported():
    class ByHand:
        def __init__(self, x, gain=1):
            self.x, self.gain = x, gain

    jax.tree_util.register_pytree_node(ByHand, lambda o: ([o.x], None), lambda _, c: ByHand(*c))
    assert found(lambda o: o.x * o.gain, ByHand(1.0, 5)) == [("o.gain", "ignored_state")]


def test_an_update_in_place_is_reported_and_does_not_reach_the_argument():
    obj = Stateful(3.0)
    assert found(Stateful.advance, obj) == [("self.x", "mutation")]
    assert obj.x == 3


def test_changes_to_numpy_arrays_and_containers_are_mutations():
    def careless(data, log):
        data *= 2
        log["last"] = data
        return data

    data, log = np.ones(2), {}
    assert found(careless, data, log=log) == [("data", "mutation"), ("log.last", "mutation")]
    assert (data.tolist(), log) == ([1, 1], {})


def test_a_change_to_a_static_object_is_a_mutation():
    class Counter:
        def __init__(self):
            self.n = 0

        @lw.compile_tree(static_argnames="self")
        def tick(self, x):
            self.n += 1
            return x * self.n

    counter = Counter()
    assert found(counter.tick, jnp.ones(1)) == [("self.n", "mutation")]
    assert counter.n == 0


def test_the_source_of_a_leaf_computed_in_init_is_reported():
    @lw.PytreePolicy().register
    class Gaussian:
        def __init__(self, sigma):
            self.sigma, self.variance, self.count, self.none = sigma, sigma**2, 3, jnp.zeros(0)

    assert found(jax.jit(lambda g: 1 / g.variance), Gaussian(2.0)) == [("g.sigma", "unused_leaf")]


def test_a_leaf_whose_gradient_merely_vanishes_here_is_used():
    assert found(lambda a, b: jnp.where(a > 0, a**2, b), 0.0, 0.0) == []


def test_rounding_is_not_a_finding():
    x = jnp.linspace(0.1, 30, 500, dtype="f4")
    assert found(lambda x: [x / 3 * 3 - x, jnp.sin(x) ** 2 + jnp.cos(x) ** 2 - 1, x / 0], x) == []


def test_other_libraries_models_and_random_keys_pass():
    key, x = jax.random.key(0), jnp.ones(2)
    net = eqx.nn.MLP(2, 1, 3, 1, key=key)
    assert found(lambda n, x, k: (n(x) + jax.random.normal(k), k), net, x, key) == []


def test_a_function_that_varies_by_itself_is_impure():
    counter = itertools.count()
    assert found(lambda x: x + next(counter), jnp.ones(1)) == [("", "impure")]


def test_what_breaks_only_when_compiled_is_reported():
    (finding,) = lw.audit(lambda t: 1.0 if t.left > 0 else 0.0, Frozen(1.0, None))
    assert finding.kind == "compile"
    assert "argument t.left" in finding.message
    assert found(lambda x: x if isinstance(x, float) else -x, 1.0) == [("", "compile")]


def test_the_functions_own_error_is_raised():
    with pytest.raises(ZeroDivisionError):
        lw.audit(lambda: 1 / 0)


def test_an_unregistered_object_is_refused():
    with pytest.raises(lw.LeafwiseError, match="'obj' is a Event.*\nRegister"):
        lw.audit(lambda obj: None, threading.Event())


def test_a_changed_closure_is_named_until_the_plans_are_cleared():
    offset, table, log = 1.0, {"gain": np.ones(2)}, []

    @lw.compile_tree
    def f(x):
        log.append(1)
        return x * table["gain"] + offset

    x = jnp.ones(2)
    f(x)
    assert found(f, x) == found(f, x) == []
    offset = 5.0
    table["gain"][0] = 7
    assert found(f, x) == [("offset", "closure"), ("table.gain", "closure")]
    assert [plan.calls for plan in f.plans] == [1]
    f.clear()
    assert found(f, x) == []


def test_a_changed_global_is_named_even_where_it_has_no_effect(monkeypatch):
    def helper(x):
        return x * SCALE

    f = lw.compile_tree(lambda x: helper(x))
    f(jnp.zeros(1))
    monkeypatch.setitem(globals(), "SCALE", 3.0)
    assert found(f, jnp.zeros(1)) == found(f, jnp.zeros(2)) == [("SCALE", "closure")]


def test_the_object_of_a_compiled_bound_method_is_a_closure():
    class Amplifier:
        def __init__(self):
            self.gain, self.note = jnp.array(3.0), "unread"

        def apply(self, x):
            return self.gain * x

    amplifier = Amplifier()
    f = lw.compile_tree(amplifier.apply)
    f(jnp.ones(()))
    amplifier.gain, amplifier.note = jnp.array(4.0), "changed"
    assert found(f, jnp.ones(())) == [("self.gain", "closure")]


@pytest.mark.parametrize("path", ["Config.gain", ""])
def test_a_changed_class_attribute_is_reported_even_if_it_cannot_be_named(path):
    class Config:
        gain = 1.0

    f = lw.compile_tree((lambda x: x * Config.gain) if path else lambda x: x * vars(Config)["gain"])
    f(jnp.ones(1))
    Config.gain = 2.0
    assert found(f, jnp.ones(1)) == [(path, "closure")]


def test_donated_arguments_survive_an_audit():
    f = lw.compile_tree(lambda x: x + 1, donate_argnames="x")
    x = f(jnp.zeros(2))
    assert found(f, x) == found(jax.jit(lambda x: x + 1, donate_argnums=0), x) == []
    assert x.tolist() == [1, 1]


@pytest.mark.parametrize("rule", [callable, "tile.shape", lambda leaf: True])
def test_static_leaves_hide_nothing(rule):
    @lw.PytreePolicy(ignore_defaults={"_area": None}).register
    class Tile:
        def __init__(self, side):
            self.side, self.calls, self.spare = side, jnp.array(0), jnp.array(1.0)
            self.shape, self._area = jnp.square, None

    def area(tile):
        tile.calls = tile.calls + 1
        if tile._area is None:
            tile._area = tile.shape(tile.side)
        return tile._area

    tile = Tile(jnp.array(3.0))
    area(tile)
    tile.side = jnp.array(4.0)
    found = lw.audit(lw.compile_tree(area, static_leaves=rule), tile)
    assert {(finding.path, finding.kind) for finding in found} == {
        ("tile.calls", "mutation"),
        ("tile._area", "stale_cache"),
        ("tile.spare", "unused_leaf"),
    }


def test_a_static_float_is_not_traced_and_a_changed_closure_is_still_found():
    scale = [2.0]

    @lw.compile_tree(static_leaves="m.rate")
    def f(m):
        return scale[0] * m["x"] if m["rate"] > 0 else m["x"]

    m = {"x": jnp.ones(2), "rate": 0.5}
    f(m)
    assert lw.audit(f, m) == []
    scale[0] = 3.0
    assert [finding.kind for finding in lw.audit(f, m)] == ["closure"]
