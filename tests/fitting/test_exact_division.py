"""A quotient of equal numbers is exactly 1, whichever code evaluates the model."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import leafwise as lw

CRITICAL = 49.0  # the least integer whose product with its own reciprocal is not 1
T = np.arange(20.0, 50.0)
TRUTH = [1.3, 0.125]
Y = TRUTH[0] * (1 - T / CRITICAL) ** TRUTH[1]


def residuals(p, t, y):
    return p[0] * jnp.maximum(1 - t / CRITICAL, 0) ** p[1] - y


@pytest.mark.parametrize(
    ("function", "y", "in_axes"),
    [
        (residuals, Y, None),
        (jax.jit(residuals), np.stack([Y, Y]), (None, None, 0)),
    ],
    ids=["one fit", "in a call, in a batch"],
)
def test_an_order_parameter_vanishes_at_its_critical_point(monkeypatch, function, y, in_axes):
    monkeypatch.setenv("LEAFWISE_NATIVE", "off")
    result = lw.fit(function, np.array([1.0, 0.2]), args=(T, y), in_axes=in_axes)
    np.testing.assert_allclose(np.reshape(result.model, (-1, 2))[-1], TRUTH, rtol=1e-6)
