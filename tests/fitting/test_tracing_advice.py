"""Whoever does what a message about a fit's function says gets their fit."""

import jax.numpy as jnp
import numpy as np
import pytest
from advice import follow

import leafwise as lw

Y = np.array([1.0, 2.0, 3.0])


def residuals(level):
    return level - Y


@pytest.mark.parametrize(
    ("bad", "advice", "good"),
    [
        ((1.0, residuals), "Pass the function first", (residuals, 1.0)),
        ((residuals, 1), "write 1.0 rather than 1", (residuals, 1.0)),
        ((lambda m: (m - Y, "done"), 1.0), "Return only residuals", (lambda m: (m - Y,), 1.0)),
        ((lambda m: None, 1.0), "ends with a return", (residuals, 1.0)),
    ],
)
def test_a_mended_call_is_fitted(bad, advice, good):
    assert follow(lambda call: lw.fit(*call), advice, bad, good).model == pytest.approx(2)


@pytest.mark.slow
def test_solve_takes_only_jax():
    bad, good = (lambda m: np.abs(m) - Y), (lambda m: jnp.abs(m) - Y)
    assert follow(lambda f: lw.solve(f, 1.0), "Use jax.numpy", bad, good).model == pytest.approx(2)


def test_a_list_is_passed_in_args():
    with pytest.raises(TypeError) as caught:
        lw.fit(lambda m: m - jnp.abs(Y.tolist()), 1.0)
    assert "if it is passed in args" in caught.value.__notes__[0]
    found = lw.fit(lambda m, y: m - jnp.abs(y), 1.0, args=(Y.tolist(),))
    assert found.model == pytest.approx(2)
