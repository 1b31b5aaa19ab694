"""A tie follows what it reads at any values, not only at the start."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw

START = {"a": 0.0, "b": 0.0, "c": 0.0, "s": -1.0}


@pytest.mark.parametrize(
    "branch",
    [
        lambda s, x: jnp.where(s > 0, x, 0.0),
        lambda s, x: jax.lax.cond(s > 0, lambda: x, lambda: 0.0),
        lambda s, x: jnp.stack([0.0, x])[jnp.int32(s > 0)],
        lambda s, x: jax.lax.stop_gradient(jnp.select([s > 0], [x])),
        lambda s, x: x if s > 0 else 0.0,
        lambda s, x: float(np.where(float(s) > 0, x, 0.0)),
    ],
)
def test_a_branch_that_the_start_does_not_take_reads_new_values(branch):
    tied = {
        "a": lambda m: branch(m["s"], m["b"]),
        "b": lambda m: branch(m["s"], m["c"]),
        "c": lw.Tie("s", 2),
    }
    p = lw.Parameterization(START, tied=tied)
    assert p.from_vector(START, [3.0]) == {"a": 6, "b": 6, "c": 6, "s": 3}


@pytest.mark.parametrize(
    "second",
    [
        lambda w: w[1],
        lambda w: w[::-1][1],
        lambda w: jnp.take(w, jnp.array([1]))[0],
        lambda w: w[np.array([False, True, False])].sum(),
        lambda w: jnp.where(jnp.arange(3) == 1, w, 0).sum(),
        lambda w: jnp.log(jnp.exp(w))[1],
        lambda w: jax.nn.relu(w)[1],
        lambda w: jnp.roll(w, -1)[0],
        lambda w: w.at[0].set(0).sum() - w[2],
        lambda w: jax.lax.cumsum(w, reverse=True)[1] - w[2],
        lambda w: (w[:, None] * np.ones((1, 2))).mean(axis=1)[1],
        lambda w: jnp.unstack(w)[1],
    ],
)
def test_entries_of_one_leaf_are_told_apart(second):
    model = {"w": jnp.array([0.0, 0.0, -1.0])}
    tied = {
        "w[0]": lambda m: jnp.where(m["w"][2] > 0, second(m["w"]), 0.0),
        "w[1]": lambda m: 2 * m["w"][2],
    }
    new = lw.Parameterization(model, tied=tied).from_vector(model, [3.0])
    np.testing.assert_allclose(new["w"], [6, 6, 3])


def test_an_index_in_the_model_may_change():
    def start(i):
        return {"a": 0.0, "i": i, "w": jnp.zeros(2)}

    tied = {"a": lambda m: m["w"][m["i"]], "w[1]": lw.Tie("w[0]", 2)}
    assert lw.Parameterization(start(0), tied=tied).from_vector(start(1), [3.0])["a"] == 6


def test_a_circle_on_a_branch_that_the_start_does_not_take_is_refused():
    tied = {"a": lambda m: jnp.where(m["s"] > 0, m["b"], 0.0), "b": "a"}
    with pytest.raises(ValueError, match="'a' -> 'b' -> 'a'"):
        lw.Parameterization(START, tied=tied)


def test_ties_are_ordered_when_built_under_jit():
    @jax.jit
    def build(model, factor):
        tied = {"a": lambda m: jnp.where(m["s"] > 0, factor * m["b"], 0.0), "b": "s"}
        return lw.Parameterization(model, "s", tied=tied).from_vector(model, [3.0])["a"]

    assert build(START, 2.0) == 6


@pytest.mark.parametrize("tie", [lambda m: np.exp(m["s"]), lambda m: max(m["s"], 0.0)])
def test_a_tie_that_a_fit_cannot_trace_is_named(tie):
    params = lw.Parameterization(START, "s", tied={"a": tie})
    with pytest.raises(lw.LeafwiseError, match=r"(?s)sets 'a' cannot be traced.*jax.numpy"):
        lw.fit(lambda m: m["a"] - jnp.arange(3.0), START, params)
