"""A pickled or deep-copied object behaves as the original does."""

import copy
import functools
import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import unxt
from hypothesis import given, settings
from hypothesis import strategies as st
from selections import assert_same_behaviour, entrywise, on_vectors, selections, ties

import leafwise as lw


def pickled(value):
    return pickle.loads(pickle.dumps(value))


copiers = pytest.mark.parametrize("copier", [pickled, copy.deepcopy])


class Scaled(lw.AbstractBijector):
    def __init__(self, scale, note=None):
        self.scale, self.note = scale, note

    def forward(self, x):
        return self.scale * jnp.sinh(x)

    def inverse(self, y):
        return jnp.arcsinh(y / self.scale)

    def forward_log_det_jacobian(self, x):
        return jnp.log(self.scale * jnp.cosh(x))


def times_height(factor, model):
    return factor * model["peak"].height


own = st.builds(Scaled, st.floats(1, 2), st.sampled_from([None, float("nan"), {"a"}, np.ones(2)]))
functions = st.builds(functools.partial, st.just(times_height), st.floats(1, 2))


@pytest.mark.slow
@copiers
@settings(max_examples=20)
@given(selections(entrywise | own, ties | functions))
def test_a_parameterization(copier, case):
    model, p = case
    hash(p)  # what it has cached must not spoil the copy
    assert_same_behaviour(copier(p), p, model)


@pytest.mark.slow
@copiers
@settings(max_examples=20)
@given(constraint=entrywise | on_vectors | own, tie=ties)
def test_constraints_and_ties(copier, constraint, tie):
    model = {"peak": {"height": 0.5, "widths": np.array([0.25, 0.3125, 0.4375])}, "n": 3, "t": 1.0}

    def built(constraint, tie):
        return lw.Parameterization(model, {"peak.widths": constraint}, tied={"t": tie})

    assert hash(copier((constraint, tie))) == hash((constraint, tie))
    assert_same_behaviour(built(*copier((constraint, tie))), built(constraint, tie), model)


@copiers
@pytest.mark.parametrize("constraint", [lw.Sigmoid, lw.Bounds])
def test_a_copy_fits_within_its_limits_and_does_not_spoil_the_original(copier, constraint):
    model = {"a": unxt.Quantity(0.5, "km")}
    p = lw.Parameterization(model, {"a": constraint(0, unxt.Quantity(10_000.0, "m"))})
    for q in (copier(p), p):
        assert q.from_vector(model, [0.0])["a"].value == pytest.approx(5)
        result = lw.fit(lambda m: m["a"].value - np.array([3.9, 4.1]), model, q)
        assert result.values["a"] == pytest.approx(4)


def test_a_copy_does_not_share_the_key_of_what_it_no_longer_shares():
    p = lw.Parameterization({"a": 1.0}, {"a": Scaled(1.0, bytearray(b"counts by identity"))})
    hash(p)
    assert copy.deepcopy(p) != p


@copiers
def test_a_copy_accepts_the_equinox_module_that_it_was_built_on(copier):
    model = eqx.nn.Linear(2, 1, key=jax.random.key(0))
    p = copier(lw.Parameterization(model, {"weight": lw.Exp()}))
    assert p.from_vector(model, jnp.zeros(2)).weight.tolist() == [[1, 1]]


@copiers
def test_a_copy_still_warns_of_an_int_that_it_passed_over(copier):
    model = {"slope": 1.0, "offset": 1}
    x = np.arange(3.0)
    with pytest.warns(lw.LeafwiseWarning, match="'offset'"):
        lw.fit(
            lambda m: m["slope"] * x + m["offset"] - 2, model, copier(lw.Parameterization(model))
        )


def test_a_fit_returns_its_own_static_values_after_a_fit_with_equal_ones():
    class Level(eqx.Module):
        height: float
        flag: object = eqx.field(static=True)

    for flag in (1, True):
        result = lw.fit(lambda m: m.height - np.array([1.0, 2.0]), Level(1.0, flag), "height")
        assert result.model.flag is flag
