"""Whoever does what a message about a compiled call says gets what they wanted."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from advice import follow, refusal

import leafwise as lw

X = jnp.array([1.0, 2.0])


def under_policy(attributes, **options):
    obj = lw.PytreePolicy(**options).register(type("Thing", (), {}))()
    vars(obj).update(attributes)
    return obj


def as_model(attributes, static=()):
    fields = [(name, object, lw.static()) if name in static else name for name in attributes]
    return lw.model(dataclasses.make_dataclass("Thing", fields, frozen=True))(**attributes)


def doubled(x, steps):
    for _ in range(steps):
        x = 2 * x
    return x


def run(thing):
    return lw.compile_tree(lambda thing: doubled(thing.x, thing.steps))(thing).tolist()


def test_an_equinox_module_is_partitioned():
    mlp = eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(0))
    message = refusal(lambda: lw.compile_tree(lambda m, x: m(x))(mlp, X), "equinox.partition")
    assert "leafwise.static" not in message
    arrays, rest = eqx.partition(mlp, eqx.is_array)
    found = lw.compile_tree(lambda arrays, x: eqx.combine(arrays, rest)(x))(arrays, X)
    np.testing.assert_allclose(found, mlp(X))
    returned = follow(lambda m: lw.compile_tree(lambda: m)(), "and return only arrays", mlp, arrays)
    assert lw.diff(returned, arrays) == []


def test_a_loop_count_under_a_policy_goes_in_static_keys():
    given = {"x": X, "steps": 2}
    bad, good = under_policy(given), under_policy(given, static_keys="steps")
    assert follow(run, "add 'steps' to static_keys in the policy of Thing", bad, good) == [4, 8]
    with pytest.raises(jax.errors.TracerIntegerConversionError) as caught:
        run(lw.as_arrays(bad))
    assert "add 'steps' to static_keys" in caught.value.__notes__[-1]


def test_a_loop_count_in_a_model_is_marked_static():
    given = {"x": X, "steps": 2}
    advice = "mark the field 'steps' of Thing with leafwise.static()"
    assert follow(run, advice, as_model(given), as_model(given, ["steps"])) == [4, 8]


@pytest.mark.parametrize(
    ("make", "static", "how"),
    [
        (as_model, {"static": ["steps"]}, "leafwise.static()"),
        (under_policy, {"static_keys": "steps"}, "static_keys"),
    ],
)
def test_a_loop_count_among_arrays_moves_to_a_field_of_its_own(make, static, how):
    given = {"x": X, "steps": 2}
    advice = f"a field of its own in Thing, and declare that with {how}"
    assert follow(run, advice, make({"all": given}), make(given, **static)) == [4, 8]


def test_a_list_of_sizes_becomes_a_static_tuple():
    f = lw.compile_tree(lambda thing: jnp.ones(thing.sizes))
    bad, good = under_policy({"sizes": [2]}), under_policy({"sizes": (2,)}, static_keys="sizes")
    assert follow(f, "as a tuple that holds no array", bad, good).shape == (2,)


def test_a_loop_count_becomes_a_static_argument():
    refusal(lambda: lw.compile_tree(doubled)(X, 2), "pass static_argnames='steps'")
    in_dict = lw.compile_tree(lambda given: doubled(**given))
    refusal(lambda: in_dict({"x": X, "steps": 2}), "an argument of its own")
    assert lw.compile_tree(doubled, static_argnames="steps")(X, 2).tolist() == [4, 8]


def test_another_librarys_object_is_closed_over_or_taken_apart():
    cls = jax.tree_util.register_dataclass(dataclasses.make_dataclass("Other", ["x", "name"]))
    other = cls(X, "name")
    refusal(lambda: lw.compile_tree(lambda o: o.x)(other), "close over the Other")
    assert lw.compile_tree(lambda x: x * len(other.name))(other.x).tolist() == [4, 8]
    returned = follow(lambda r: lw.compile_tree(lambda: r)(), "return the arrays", other, other.x)
    assert returned.tolist() == [1, 2]


def test_a_string_is_returned_in_a_static_field():
    good = as_model({"x": X, "name": "a"}, ["name"])
    returned = follow(lambda r: lw.compile_tree(lambda: r)(), "in a field of a", (X, "a"), good)
    assert returned.name == "a"


class Readable:
    def __array__(self, dtype=None, copy=None):
        return np.array([1.0, 2.0])


@pytest.mark.parametrize(
    ("bad", "advice", "mend"),
    [
        (3.0, "leafwise.as_arrays(tree)", lw.as_arrays),
        (3, "If it is data, convert it with leafwise.as_arrays", lw.as_arrays),
        (np.array(["1", "2"]), "with .astype", lambda x: x.astype(float)),
        (Readable(), "numpy.asarray", np.asarray),
    ],
)
def test_a_converted_leaf_is_taken(bad, advice, mend):
    assert follow(lw.compile_tree(jnp.sum), advice, bad, mend(bad)) == 3


def test_a_set_is_frozen_and_made_static():
    def count(items):
        return jnp.array(len(items))

    refusal(lambda: lw.compile_tree(count)({1, 2}), "frozenset or bytes, and pass static_argnames")
    assert lw.compile_tree(count, static_argnames="items")(frozenset({1, 2})) == 2


def test_arrays_are_put_on_the_same_device():
    here, there = (jax.device_put(X, device) for device in jax.devices()[:2])
    moved = jax.device_put(there, here.device)
    add = lw.compile_tree(jnp.add)
    assert follow(lambda y: add(here, y), "jax.device_put", there, moved).tolist() == [2, 4]


def test_a_donated_buffer_is_copied_and_then_the_result_is_used():
    f, x = lw.compile_tree(lambda a, b: a + b, donate_argnames="a"), jnp.ones(2)
    result = follow(lambda b: f(x, b), "jnp.copy(array)", x, jnp.copy(x))
    assert follow(lambda a: f(a, X), "Use the result of the call", x, result).tolist() == [3, 4]


def test_recompiling_is_avoided_or_allowed():
    def twice(second, on_recompile="raise"):
        f = lw.compile_tree(jnp.sum, on_recompile=on_recompile)
        return f(X) + f(second)

    assert follow(twice, "Keep that the same", X[:1], 2 * X) == 9
    assert (
        follow(lambda option: twice(X[:1], option), "on_recompile='allow'", "raise", "allow") == 4
    )


def test_a_current_plan_is_evicted():
    f, g = lw.compile_tree(jnp.sum), lw.compile_tree(jnp.sum)
    f(X), g(X)
    follow(f.evict, "one of its current plans", g.plans[0], f.plans[0])
    assert f.plans == ()


def test_options_are_passed_by_keyword_and_name_parameters():
    refusal(lambda: lw.compile_tree("steps"), "Pass the function first")
    for bad in ("step", 1):
        f = follow(lambda n: lw.compile_tree(doubled, static_argnames=n), "x, steps", bad, "steps")
        assert f(X, 1).tolist() == [2, 4]


def only_finding(advice, fn, *args):
    (finding,) = lw.audit(fn, *args)
    assert advice in finding.message


def test_a_stale_cache_is_reset_or_derived():
    def area(thing):
        if thing.area is None:
            thing.area = thing.side**2
        return thing.area

    thing = under_policy({"side": X, "area": X}, ignore_defaults={"area": None})
    only_finding("Reset it whenever its sources change, or replace it with @derived", area, thing)
    thing.area = None
    assert lw.audit(area, thing) == []


def test_ignored_state_is_made_traced_or_static():
    def scaled(thing):
        return thing.x * thing.gain

    given = {"x": X, "gain": 3.0}
    only_finding("traced or static", scaled, under_policy(given, ignore_defaults={"gain": 1.0}))
    assert lw.audit(scaled, under_policy(given)) == []
    assert lw.audit(scaled, under_policy(given, static_keys="gain")) == []


def test_a_new_value_is_returned_rather_than_assigned():
    def step(state):
        state["x"] = state["x"] + 1
        return state["x"]

    only_finding("Return the new value", step, {"x": X})
    assert lw.audit(lambda state: {"x": state["x"] + 1}, {"x": X}) == []


def test_what_init_computed_is_derived():
    only_finding(
        "make that one @derived", lambda t: t.time, under_policy({"rate": X, "time": 1 / X})
    )
    thing = under_policy({"rate": X})
    type(thing).time = lw.derived(lambda self: 1 / self.rate)
    assert lw.audit(lambda t: t.time, thing) == []


def test_random_numbers_come_from_a_key():
    generator = np.random.default_rng(0)
    only_finding("Pass random keys", lambda x: x + generator.normal(), X)
    assert lw.audit(lambda x, key: x + jax.random.normal(key), X, jax.random.key(0)) == []


def test_a_changed_variable_is_passed_or_the_plans_are_cleared():
    gain = 2.0
    f, g = lw.compile_tree(lambda x: gain * x), lw.compile_tree(lambda x, gain: gain * x)
    f(X), g(X, lw.as_arrays(gain))
    gain = 3.0
    only_finding("Pass it as a traced argument, or call clear()", f, X)
    f.clear()
    assert f(X).tolist() == g(X, lw.as_arrays(gain)).tolist() == [3, 6]
    assert lw.audit(f, X) == []


def test_a_dict_of_flags_in_a_registered_class_becomes_static_leaves():
    @lw.PytreePolicy().register
    class Theirs:
        def __init__(self):
            self.h, self._flags = jnp.array(3.0), {"squared": True}

    def rate(c):
        return c.h**2 if c._flags["squared"] else c.h

    refusal(lambda: lw.compile_tree(rate)(Theirs()), "static_leaves='c._flags'")
    assert lw.compile_tree(rate, static_leaves="c._flags")(Theirs()) == 9
