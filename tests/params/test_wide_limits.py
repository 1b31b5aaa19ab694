"""Limits that are far wider than the value, or too narrow for its dtype."""

import jax
import numpy as np
import pytest

import leafwise as lw


@pytest.mark.parametrize(("dtype", "limit"), [(np.float32, 1e6), (np.float64, 1e20)])
def test_symmetric_limits_lose_no_digits(dtype, limit):
    model = {"a": dtype(1.234)}
    p = lw.Parameterization(model, {"a": lw.Bounds(-limit, limit)})
    vector = p.to_vector(model)
    assert vector[0] == pytest.approx(2 * 1.234 / limit, rel=1e-6, abs=0)
    assert p.from_vector(model, vector)["a"] == pytest.approx(1.234, rel=1e-6)


@pytest.mark.parametrize(
    ("value", "limits", "fault"),
    [
        (1.234, (-1e10, None), "wide"),
        (1.234, (-1e6, 2e6), "wide"),
        (2459000.12, (2459000.1, 2459000.2), "close"),
    ],
)
def test_limits_that_leave_few_digits_are_named(value, limits, fault):
    model = {"a": np.float32(value)}
    p = lw.Parameterization(model, {"a": lw.Bounds(*limits)})
    for convert in p.to_vector, p.unconstrain:
        with pytest.warns(lw.LeafwiseWarning, match=f"limits of 'a' are so {fault}") as caught:
            convert(model)
        assert caught[0].filename == __file__
        jax.eval_shape(convert, model)


def test_a_leaf_is_judged_by_its_largest_value():
    model = {"w": np.float32([1e-9, 0.1]), "zeros": np.float32([0, 0])}
    lw.Parameterization(model, {"*": lw.Bounds(-1, 2)}).to_vector(model)


def test_a_fit_names_a_sigmoid_that_blurs_its_value():
    y = np.float32([1.24, 1.25, 1.26])
    with pytest.warns(lw.LeafwiseWarning, match="Sigmoid of 'a' has limits so wide"):
        lw.fit(lambda m: m["a"] - y, {"a": np.float32(1)}, {"a": lw.Sigmoid(-1e6, 1e6)})
