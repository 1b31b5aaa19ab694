"""The record of a fit's steps."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import leafwise as lw

T = np.linspace(0, 4, 30)
YS = np.random.default_rng(0).normal(3 * np.exp(-0.7 * T), 0.05, (2, 30))
START = {"amount": 1.0, "rate": 3.0}
ROWS = {"args": (YS,), "in_axes": (None, 0)}


def residuals(m, y):
    return (m["amount"] * jnp.exp(-m["rate"] * T) - y) / 0.05


def half_chi_square(m, y):
    return jnp.sum(residuals(m, y) ** 2) / 2


FITS = {
    "fit": lambda: lw.fit(residuals, START, args=(YS[0],)),
    "starts": lambda: lw.fit(residuals, START, args=(YS[0],), starts=3),
    "refit": lambda: lw.fit(residuals, START, args=(YS[0],)).refit({"rate": 0.5}),
    "shared": lambda: lw.fit(residuals, START, shared="rate", **ROWS),
    "minimize": lambda: lw.minimize(half_chi_square, START, args=(YS[0],)),
    "optax": lambda: lw.minimize(half_chi_square, START, args=(YS[0],), optimizer=optax.lbfgs()),
}


@pytest.mark.slow
@pytest.mark.parametrize("how", FITS)
def test_there_is_an_entry_for_each_step_and_the_last_is_the_result(how):
    result = FITS[how]()
    history = result.history
    assert history["step"].tolist() == list(range(1, result.steps + 1))
    assert history["cost"][-1] == pytest.approx(result.cost)
    assert (np.diff(history["cost"]) <= 1e-9 * result.cost).all()
    assert history["distance"][-1] < 1e-4
    assert set(history["event"]) == {""}


def test_the_distance_is_in_standard_errors():
    whole = lw.fit(residuals, START, args=(YS[0],))
    step = np.flatnonzero(whole.history["distance"] < 0.3)[0]
    with pytest.warns(lw.LeafwiseWarning, match="MAX_STEPS"):
        early = lw.fit(residuals, START, args=(YS[0],), max_steps=int(step) + 1)
    off = np.array([early.values[name] - whole.values[name] for name in whole.names])
    expected = np.sqrt(off @ np.linalg.solve(whole.covariance, off))
    assert whole.history["distance"][step] == pytest.approx(expected, rel=0.05)


def test_a_batch_and_its_rows_have_none():
    batch = lw.fit(residuals, START, **ROWS)
    assert batch.history is batch[0].history is None
