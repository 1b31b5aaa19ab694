"""What a compiled function takes, returns and refuses."""

import copy
import functools
import inspect
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import unxt
from hypothesis import given, settings
from random_trees import Frozen, Mutable, assert_same_tree, trees

import leafwise as lw


@lw.model
class Batch:
    x: jax.Array
    params: dict


@lw.model
class Report:
    predictions: jax.Array
    mean: jax.Array


def test_the_walk_through():
    captured = []

    @lw.compile_tree
    def predict(batch):
        captured.append(lw.paths(batch))
        predictions = batch.x @ batch.params["weights"] + batch.params["bias"]
        return Report(predictions, predictions.mean())

    def call(x, **params):
        report = predict(
            Batch(np.array(x, float), {k: np.array(v, float) for k, v in params.items()})
        )
        return report.predictions.ravel().tolist(), report.mean, len(predict.plans)

    x, params = [[1, 2], [3, 4]], {"weights": [[2], [-1]], "bias": [0.5]}
    assert call(x, **params) == ([0.5, 2.5], 1.5, 1)
    assert call([[2, 2], [3, 4]], **params) == ([2.5, 2.5], 2.5, 1)
    assert call(x, bias=[-1], weights=[[1], [1]]) == ([2, 6], 4, 1)
    assert call([*x, [5, 6]], **params) == ([0.5, 2.5, 4.5], 2.5, 2)
    assert call(x, **params) == ([0.5, 2.5], 1.5, 2)
    with pytest.raises(TypeError, match=r"'batch.params.rate' is the Python float 0.1"):
        predict(
            Batch(np.ones((2, 2)), {"weights": np.ones((2, 1)), "bias": np.ones(1), "rate": 0.1})
        )
    assert captured == [["x", "params.bias", "params.weights"]] * 2

    first, second = predict.plans
    assert (first.reason, first.calls) == ("first call", 4)
    assert (second.reason, second.calls) == ("batch.x: shape (2, 2) -> (3, 2)", 1)
    assert [(path, spec.shape) for path, spec in second.inputs.items()] == [
        ("batch.x", (3, 2)),
        ("batch.params.bias", (1,)),
        ("batch.params.weights", (2, 1)),
    ]
    assert {path: spec.shape for path, spec in second.outputs.items()} == {
        "predictions": (3, 1),
        "mean": (),
    }
    assert first.compile_seconds > 0


@pytest.mark.slow
@settings(max_examples=25)
@given(trees())
def test_a_compiled_result_equals_the_eager_one(tree):
    def fn(tree):
        return {"squared": jax.tree.map(lambda x: x * x, tree), "last": jax.tree.leaves(tree)[-1:]}

    compiled = lw.compile_tree(fn)
    for given_tree in (tree, lw.as_arrays(tree), lw.as_arrays(tree)):
        assert_same_tree(compiled(given_tree), fn(tree))
    assert len(compiled.plans) == 1


class Child(Mutable):
    pass


class Unregistered:
    pass


class Delegating:
    def __getattr__(self, name):
        return getattr(jnp.zeros(()), name)


@pytest.mark.parametrize(
    ("leaf", "fix"),
    [
        (0.0, "as_arrays"),
        (1, "as_arrays"),
        (True, "as_arrays"),
        ("text", "static_argnames"),
        (np.sin, "static_argnames"),
        (np.array(["a"]), "Convert it to numbers"),
        (np.ones(2, "m8[s]"), "Convert it to numbers"),
        (pd.Series([1.0]), "numpy.asarray"),
        (Unregistered(), "Register its class with @leafwise.PytreePolicy"),
        (Child(1.0, 2.0), "base class Mutable is.\nRegister Child too"),
        (jax.ShapeDtypeStruct((), "f8"), "neither an array"),
        (Delegating(), "Delegating"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_leaf_that_is_no_array_is_refused_on_every_call_even_if_unused(leaf, fix):
    captures = []
    f = lw.compile_tree(lambda tree: captures.append(1))
    for earlier in (None, jnp.asarray(0.0), np.zeros(()), jnp.zeros(())):
        if earlier is not None:
            f({"a": earlier})
        count = len(captures)
        for call in (f, f, f.explain):
            with pytest.raises(TypeError, match=f"(?s)'tree.a' is.*{fix}") as caught:
                call({"a": leaf})
            assert isinstance(caught.value, lw.LeafwiseError)
        assert len(captures) == count == len(f.plans)


def test_a_warm_function_names_the_path_of_a_tree_it_cannot_flatten():
    f = lw.compile_tree(lambda tree: None)
    f(jnp.ones(1))
    with pytest.raises(lw.LeafwiseError, match=r"'tree\[0\]' has keys that cannot be sorted"):
        f([{1: None, "a": None}])
    with pytest.raises(lw.LeafwiseError, match=r"At 'tree\[0\]'.*'mode' of Mutable holds an array"):
        f([Mutable(None, None, np.ones(2))])


def test_a_result_that_is_no_array_is_refused():
    f = lw.compile_tree(lambda x: {"x": x, "label": "done"})
    with pytest.raises(lw.LeafwiseError, match="'result.label' is a str"):
        f(jnp.ones(1))
    assert f.plans == ()


def test_data_as_users_hold_it_gives_the_result_of_clean_data():
    f = lw.compile_tree(lambda x: x * 2)
    assert f(np.array([1, 2], ">f8")).tolist() == f(np.arange(1.0, 3, 0.5)[::2]).tolist() == [2, 4]
    np.testing.assert_array_equal(f(np.ma.array([1.0, 2.0], mask=[0, 1])), [2, np.nan])
    assert len(f.plans) == 1
    assert f(np.float32(2)) == f(np.array(2, jnp.bfloat16)) == 4


def test_nothing_is_narrowed_in_silence_even_with_a_plan():
    f, wide = lw.compile_tree(lambda t: t + 0), jnp.ones(1, "f8")
    f(wide)
    with jax.enable_x64(False):
        for value in (wide, np.array([2459000.123456]), np.array([2**40])):
            with pytest.raises(lw.LeafwiseError, match=r"(?s)'t' is.*x64.*or cast"):
                f(value)
            assert f(np.array([7])).tolist() == [7]


def test_random_keys_and_other_libraries_trees_are_inputs():
    key = jax.random.key(0)
    draw = lw.compile_tree(lambda key: jax.random.normal(key))
    assert draw(key) == draw(key) == jax.random.normal(key)
    apply, x = lw.compile_tree(lambda layer, x: layer(x)), jnp.ones(2)
    for layer in (eqx.nn.Linear(2, 3, key=k) for k in jax.random.split(key)):
        np.testing.assert_allclose(apply(layer, x), layer(x), rtol=1e-6)
    assert len(apply.plans) == 1
    square = lw.compile_tree(lambda r: r * r)
    assert [str(square(unxt.Quantity(x, unit)).unit) for unit in ("m", "km")] == ["m2", "km2"]
    assert square.plans[1].reason.startswith("r.unit: static")


def test_every_way_to_write_one_call_shares_a_plan():
    f = lw.compile_tree(lambda a, b, n=2: (a - b) ** n, static_argnames="n")
    a, b = jnp.array(5.0), jnp.array(2.0)
    assert f(a, b) == f(b=b, a=a) == f(a, b, 2) == f(a, n=2, b=b) == 9
    assert f(a, b, n=3) == 27
    assert [plan.reason for plan in f.plans] == ["first call", "n: static 2 -> 3"]


def test_the_same_arrays_under_other_names_are_another_plan():
    f = lw.compile_tree(lambda a=0, b=0: a - b)
    one = jnp.array(1.0)
    assert (f(one), f(b=one)) == (1, -1)
    assert f.plans[1].reason == "a: structure given -> missing; b: structure missing -> given"


def test_variadic_arguments_have_paths():
    f = lw.compile_tree(lambda *xs, **kw: sum(xs) * kw["k"] ** kw["n"], static_argnames=["n"])
    assert f(jnp.array(1), jnp.array(2), n=2, k=jnp.array(3)) == 27
    assert list(f.plans[0].inputs) == ["xs[0]", "xs[1]", "k"]


def test_callables_of_any_kind_can_be_compiled():
    x = jnp.array(3.0)
    assert lw.compile_tree(jnp.add)(x, x) == 6
    assert lw.compile_tree(functools.partial(jnp.multiply, 2))(x) == 6
    assert lw.compile_tree(jax.grad(lambda x: x**2))(x) == 6


def test_a_wrong_call_gives_pythons_own_error():
    with pytest.raises(TypeError, match="unexpected keyword argument 'y'"):
        lw.compile_tree(lambda x: x)(y=jnp.ones(1))


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x,)])
@pytest.mark.parametrize(("a", "b"), [(2, 2.0), (1, True), (0.0, -0.0)])
def test_equal_static_arguments_that_compute_differently_have_their_own_plans(wrap, a, b):
    f = lw.compile_tree(lambda x, k: x * jax.tree.leaves(k)[0], static_argnames="k")
    x = jnp.int8(100)
    for k in (a, b, a):
        assert repr(f(x, wrap(k)).item()) == repr((x * k).item())
    assert len(f.plans) == 2


@pytest.mark.parametrize("value", [[1], np.ones(2), float("nan")])
def test_a_bad_static_argument_is_refused(value):
    with pytest.raises(lw.LeafwiseError, match="The static argument 'k'"):
        lw.compile_tree(lambda k: None, static_argnames="k")(value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"static_argnames": "y"}, "parameters are: x"),
        ({"donate_argnames": 0}, "must hold names"),
        ({"static_argnames": "x", "donate_argnames": "x"}, "both static and donated"),
        ({"max_plans": 0}, "max_plans"),
        ({"on_recompile": "error"}, "'allow', 'warn' or 'raise'"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(lw.LeafwiseError, match=message):
        lw.compile_tree(lambda x: x, **options)


def test_donated_arguments_are_consumed_and_others_are_not():
    f = lw.compile_tree(lambda keep, state: state["a"] + keep, donate_argnames="state")
    keep = jnp.ones(2)
    for _ in range(2):
        state = {"a": jnp.arange(2.0)}
        assert f(state=state, keep=keep).tolist() == [1, 2]
        assert (state["a"].is_deleted(), keep.is_deleted()) == (True, False)
    with pytest.raises(lw.LeafwiseError, match="'state.a' has been released or donated"):
        f(keep, state)


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("donated", ["a", "b", ("a", "b")])
@pytest.mark.parametrize("alias", [lambda x: x, lambda x: jax.device_put(x, x.device)])
def test_a_donated_buffer_passed_twice_is_refused_and_survives(alias, donated, warm):
    f = lw.compile_tree(lambda a, b: (a + 1, b + 1), donate_argnames=donated)
    if warm:
        f(jnp.arange(2.0), jnp.arange(2.0))
    x = jnp.arange(2.0)
    with pytest.raises(lw.LeafwiseError, match="'a' and 'b' share one buffer"):
        f(x, alias(x))
    assert x.tolist() == [0, 1]


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("fn", [lambda a, b: a + b, lambda a, b: a + 1])
def test_a_released_array_is_refused_even_if_unused(fn, warm):
    f = lw.compile_tree(fn)
    gone = jnp.arange(2.0)
    for _ in range(2 * warm):
        f(gone, gone)
    lw.release(gone)
    with pytest.raises(lw.LeafwiseError, match="'b' has been released"):
        f(jnp.arange(2.0), gone)


def test_a_result_never_borrows_from_an_input():
    f, x = lw.compile_tree(lambda x: [x, x]), jnp.arange(2.0)
    for _ in range(2):
        lw.release(f(x))
    assert x.tolist() == [0, 1]


def test_a_body_that_raises_leaves_no_plan_and_evicts_none():
    f = lw.compile_tree(lambda x: x.reshape(2), max_plans=1)
    f(jnp.ones(2))
    plans = f.plans
    with pytest.raises(TypeError, match="reshape"):
        f(jnp.ones(3))
    assert f.plans == plans


def test_jaxs_tracing_errors_name_the_path():
    def branch(line):
        return 1 if line.right else 0

    with pytest.raises(
        jax.errors.TracerBoolConversionError, match=r"(?s)branch.*argument line.right"
    ):
        lw.compile_tree(branch)(Frozen(jnp.ones(()), jnp.ones(())))


@lw.model
class Scaler:
    factor: jax.Array

    @lw.compile_tree(static_argnames="n")
    def apply(self, x, n=1):
        """Scale x."""
        return self.factor**n * x


def test_instances_share_the_plans_of_a_method():
    Scaler.apply.clear()
    two, three, x = Scaler(jnp.array(2.0)), Scaler(jnp.array(3.0)), jnp.ones(())
    assert (two.apply(x), three.apply(x), Scaler.apply(two, x)) == (2, 3, 2)
    assert list(two.apply.plans[0].inputs) == ["self.factor", "x"]
    assert [str(d) for d in three.apply.explain(x, n=2)] == ["n: static 1 -> 2"]
    assert two.apply == two.apply != three.apply
    assert jax.vmap(two.apply)(jnp.ones(2)).tolist() == [2, 2]
    two.apply.clear()
    assert Scaler.apply.plans == ()


def test_it_looks_copies_and_pickles_like_the_function():
    assert (Scaler.apply.__name__, Scaler.apply.__doc__) == ("apply", "Scale x.")
    assert list(inspect.signature(Scaler.apply).parameters) == ["self", "x", "n"]
    assert pickle.loads(pickle.dumps(Scaler.apply)) is copy.deepcopy(Scaler.apply) is Scaler.apply
    assert pickle.loads(pickle.dumps(lw.compile_tree(abs)))(jnp.array(-2)) == 2
    assert pickle.loads(pickle.dumps(Scaler(jnp.array(2.0)).apply))(jnp.array(2.0)) == 4


@pytest.mark.parametrize("eager_first", [False, True])
def test_one_plan_serves_eager_calls_grad_vmap_and_jit(eager_first):
    f = lw.compile_tree(lambda obj: obj.left**2 * obj.right, on_recompile="raise")
    obj = lw.as_arrays(Frozen(3.0, 2.0))
    if eager_first:
        assert f(obj) == 18
    assert jax.tree.leaves(jax.grad(f)(obj)) == [12, 9]
    assert jax.vmap(f)(Frozen(jnp.arange(3.0), jnp.ones(3))).tolist() == [0, 1, 4]
    assert jax.jit(f)(obj) == f(obj) == f(obj) == 18
    assert jax.jit(jax.hessian(lambda x: f(Frozen(x, obj.right))))(obj.left) == 4
    (plan,) = f.plans
    assert plan.inputs["obj.left"].sharding == obj.left.sharding


def test_the_body_runs_eagerly_while_jit_is_disabled():
    f = lw.compile_tree(lambda x: x if x > 0 else -x)
    with jax.disable_jit():
        assert [f(jnp.array(x)) for x in (1.0, -2.0)] == [1, 2]


def test_capture_keeps_no_tracer():
    f = lw.compile_tree(lambda obj: obj.left * 2)
    with jax.check_tracer_leaks():
        assert jax.jit(f)(Mutable(jnp.ones(()), None)) == 2


def test_a_function_can_call_itself():
    @lw.compile_tree(static_argnames="n")
    def power(x, n):
        return x if n == 1 else x * power(x, n - 1)

    assert power(jnp.array(2.0), 3) == 8
