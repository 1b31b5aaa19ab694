"""Which calls share a plan, and how plans are explained and dropped."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.extend.backend import get_backend
from random_trees import Frozen, arrays, statics, trees

import leafwise as lw


def reasons(f):
    return [plan.reason for plan in f.plans]


def sizes(f):
    return [plan.inputs["x"].shape[0] for plan in f.plans]


def split_over_devices(x, *spec):
    return jax.device_put(x, jax.NamedSharding(jax.make_mesh((4,), ("i",)), jax.P(*spec)))


@pytest.mark.parametrize(
    ("second", "reason"),
    [
        (lambda x: Frozen(x[:2], None), "t.left: shape (4,) -> (2,)"),
        (lambda x: Frozen(x.astype("f4"), None), "t.left: dtype float64 -> float32"),
        (lambda x: Frozen(jnp.full(4, 1.0), None), "t.left: weak_type False -> True"),
        (lambda x: Frozen(x, None, "b"), "t.mode: static 'a' -> 'b'"),
        (lambda x: Frozen(x, x), "t.right: structure NoneType -> array"),
        (lambda x: [x], "t: structure Frozen -> list"),
        (
            lambda x: Frozen(jax.device_put(x, jax.devices()[1]), None),
            "t.left: device cpu:0 -> cpu:1",
        ),
        (
            lambda x: Frozen(split_over_devices(x, "i"), None),
            "t.left: device cpu:0 -> cpu:0,1,2,3 split ('i',)",
        ),
    ],
)
def test_each_part_of_the_signature_makes_a_plan_and_is_explained(second, reason):
    f, x = lw.compile_tree(lambda t: t), jnp.arange(4.0)
    f(Frozen(x, None))
    assert [str(d) for d in f.explain(second(x))] == [reason]
    assert len(f.plans) == 1
    for _ in range(2):
        result = f(second(x))
        assert jax.tree.leaves(result)[0].devices() == jax.tree.leaves(second(x))[0].devices()
        f(Frozen(x + 1, None))
    assert [(plan.reason, plan.calls) for plan in f.plans] == [("first call", 3), (reason, 2)]


def test_another_sharding_of_the_same_devices_is_another_plan():
    f = lw.compile_tree(jnp.sum)
    assert [f(split_over_devices(jnp.arange(4.0), *s)) for s in (["i"], [], ["i"])] == [6] * 3
    assert reasons(f)[1:] == ["a: device cpu:0,1,2,3 split ('i',) -> cpu:0,1,2,3 replicated"]


def test_a_numpy_array_shares_the_plan_of_an_array_on_the_default_device():
    f = lw.compile_tree(lambda x: x + 1, on_recompile="raise")
    with jax.default_device(jax.devices()[2]):
        result = f(f(np.zeros(1)))
    assert (result.tolist(), result.device) == ([2], jax.devices()[2])


def test_arrays_pinned_to_different_devices_are_refused_by_path():
    f = lw.compile_tree(lambda a, b: a + b)
    here, there = (jax.device_put(np.ones(2), device) for device in jax.devices()[:2])
    assert f(jnp.ones(2), there).tolist() == [2, 2]
    with pytest.raises(lw.LeafwiseError, match="'a' is on cpu:0, but 'b' is on cpu:1"):
        f(here, there)


@st.composite
def near_pairs(draw):
    """Two trees that are often alike in all but values, and otherwise differ in little."""
    leaves = arrays(shapes=((), (2,)), dtypes=("f4",))
    first = draw(trees(leaves, max_leaves=3))
    second = draw(
        st.just(jax.tree.map(lambda leaf: leaf + 1, first))
        | st.just(jax.tree.map(lambda _: draw(leaves), first))
        | trees(leaves, max_leaves=2)
    )
    mode = draw(statics)
    return Frozen(first, None, mode), Frozen(second, None, draw(st.just(mode) | statics))


@pytest.mark.slow
@settings(max_examples=80)
@given(near_pairs())
def test_two_inputs_share_a_plan_exactly_when_explain_is_empty(pair):
    f = lw.compile_tree(lambda tree: None)
    f(pair[0])
    explained = f.explain(pair[1])
    f(pair[1])
    a, b = ((jax.tree.structure(t), list(map(np.shape, jax.tree.leaves(t)))) for t in pair)
    assert (explained == []) == (len(f.plans) == 1) == (a == b)
    assert all(difference.path.startswith("tree") for difference in explained)


def test_explain_runs_nothing_and_reports_a_missing_first_plan():
    f = lw.compile_tree(lambda x: pytest.fail("the body ran"))
    assert [str(d) for d in f.explain(jnp.ones(1))] == ["(root): structure no plan -> first call"]
    assert f.plans == ()


def test_the_reason_comes_from_the_nearest_plan():
    f = lw.compile_tree(lambda a, b: None)
    f(np.ones(1), np.ones(1))
    f(np.ones(2), np.ones(2))
    f(np.ones(1), np.ones(3))
    assert reasons(f)[2] == "b: shape (1,) -> (3,)"


def test_a_plan_of_the_same_structure_is_nearer_than_one_of_another():
    f = lw.compile_tree(lambda t: None)
    f([np.ones(1), np.ones(1)])
    f(np.ones(1))
    assert [d.kind for d in f.explain([np.ones(2), np.ones(2)])] == ["shape", "shape"]


def test_a_long_reason_is_cut_short():
    f = lw.compile_tree(lambda xs: None)
    f([np.ones(1)] * 8)
    assert len(f.explain([np.ones(2)] * 8)) == 8
    f([np.ones(2)] * 8)
    assert reasons(f)[1].endswith("xs[4]: shape (1,) -> (2,); and 3 more")


def test_a_fresh_lambda_is_named_in_the_reason():
    f = lw.compile_tree(lambda model: model.mode(model.left))
    for _ in range(2):
        f(Frozen(jnp.ones(1), None, lambda x: x))
    assert reasons(f)[1].startswith("model.mode: static <function")


@pytest.mark.parametrize("ones", [np.ones, jnp.ones])
def test_the_least_recently_used_plan_goes_first(ones):
    f = lw.compile_tree(lambda x: x, max_plans=3)
    for size in (1, 2, 3, 1):
        f(ones(size))
    f.explain(ones(2))
    f(ones(4))
    assert sizes(f) == [1, 3, 4]


def test_evict_and_clear_make_the_next_call_capture_again():
    captures = []
    f = lw.compile_tree(lambda x: captures.append(x.size))
    f(jnp.ones(1))
    f(jnp.ones(2))
    dropped = f.plans[1]
    f.evict(dropped)
    assert sizes(f) == [1]
    with pytest.raises(lw.LeafwiseError, match="does not hold"):
        f.evict(dropped)
    f(jnp.ones(2))
    f.clear()
    f(jnp.ones(2))
    assert (captures, reasons(f)) == ([1, 2, 2, 2], ["first call"])


@pytest.mark.parametrize("donated", [(), "x"])
def test_dropping_a_plan_frees_its_executable_even_while_its_record_is_held(donated):
    def live():
        return len(get_backend().live_executables())

    f, records = lw.compile_tree(lambda x: jax.lax.neg(x), max_plans=2, donate_argnames=donated), []
    gc.collect()
    before = live()
    for size in range(1, 6):
        f(np.ones(size))
        records += f.plans
    assert live() == before + 2
    f.evict(f.plans[0])
    assert live() == before + 1
    f.clear()
    assert live() == before


def test_a_plan_keeps_no_argument_or_result_alive():
    f = lw.compile_tree(lambda tree: tree.left + 1)
    tree = Frozen(jnp.arange(3.0), None)
    references = [weakref.ref(value) for value in (f(tree), f(tree), tree, tree.left)]
    del tree
    assert [reference() for reference in references] == [None] * 4


def test_a_recompile_can_warn_at_the_callers_line():
    f = lw.compile_tree(lambda x: x.sum(), on_recompile="warn")
    f(np.ones(1))
    with pytest.warns(lw.LeafwiseWarning, match=r"x: shape \(1,\) -> \(2,\)") as caught:
        assert f(np.ones(2)) == 2
    assert [warning.filename for warning in caught] == [__file__]


def test_a_recompile_can_raise_and_leaves_the_plan_usable():
    f = lw.compile_tree(lambda x: x.sum(), on_recompile="raise")
    f(jnp.ones(1))
    with pytest.raises(lw.LeafwiseError, match=r"x: shape \(1,\) -> \(2,\)"):
        f(jnp.ones(2))
    assert (f(jnp.ones(1)), sizes(f)) == (1, [1])


def test_threads_racing_on_a_first_call_make_one_plan():
    captures, barrier = [], threading.Barrier(8)
    f = lw.compile_tree(lambda x: (captures.append(1), x * 2)[1], on_recompile="raise")

    def call(x):
        barrier.wait()
        return f(x).item()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(call, list(jnp.arange(8)))) == list(range(0, 16, 2))
    assert (captures, [plan.calls for plan in f.plans]) == ([1], [8])


def test_threads_get_right_answers_while_plans_are_evicted():
    f = lw.compile_tree(lambda x: x.sum(), max_plans=2)
    wanted = [1, 2, 1, 3] * 6
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: f(jnp.ones(n)).item(), wanted)) == wanted
    assert len(f.plans) == 2


@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
def test_x64_never_replays_the_wrong_program(array):
    f, x = lw.compile_tree(lambda x: x + jnp.zeros(1)), array(np.ones(1, "f4"))
    for x64 in (True, True, False, False, True, False):
        with jax.enable_x64(x64):
            assert f(x).dtype == ("float64" if x64 else "float32")
    assert reasons(f) == ["first call", "jax_enable_x64: setting True -> False"]
    assert [plan.calls for plan in f.plans] == [3, 3]


@pytest.mark.parametrize(
    ("setting", "name"),
    [
        (lambda: jax.default_matmul_precision("highest"), "jax_default_matmul_precision"),
        (lambda: jax.default_device(jax.devices()[1]), "jax_default_device"),
        (lambda: jax.default_prng_impl("rbg"), "jax_default_prng_impl"),
        (lambda: jax.numpy_dtype_promotion("strict"), "jax_numpy_dtype_promotion"),
        (lambda: jax.numpy_rank_promotion("raise"), "jax_numpy_rank_promotion"),
        (lambda: jax.threefry_partitionable(False), "jax_threefry_partitionable"),
        (lambda: jax.set_mesh(jax.make_mesh((4,), ("i",))), "jax.set_mesh"),
    ],
)
def test_a_setting_that_changes_tracing_is_another_plan(setting, name):
    f, x = lw.compile_tree(lambda x: x + x), jnp.ones(1)
    f(x)
    f(x)
    with setting():
        assert [(d.path, d.kind) for d in f.explain(x)] == [(name, "setting")]
        f(x)
    f(x)
    assert [plan.calls for plan in f.plans] == [3, 1]


def test_nothing_is_public_by_accident():
    def public(obj):
        return {name for name in dir(obj) if not name.startswith("_")}

    f = lw.compile_tree(lambda: None)
    f()
    assert public(f) == {"plans", "explain", "lower", "evict", "clear"}
    assert public(f.plans[0]) == {"inputs", "outputs", "calls", "compile_seconds", "reason"}
    assert public(lw.pack([])) == {"buffers", "unpack"}
    assert public(lw.describe([])) == public(lw.derived(len)) == set()
