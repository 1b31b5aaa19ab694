import jax.numpy as jnp
import numpy as np
import pytest
from curves import fit_peak, noisy

import leafwise as lw

T = np.linspace(0, 6, 40)
NOISE = np.random.default_rng(0).normal(0, 0.05, (3, len(T)))
FREE = {"size": None, "rate": lw.Bounds(0.5, 8)}


def wave(m, y):
    return m["size"] * jnp.cos(m["rate"] * T) - y


def test_several_starts_find_what_one_does_not_and_the_same_every_time():
    y, start = np.cos(5 * T) + NOISE[0], {"size": 1.0, "rate": 1.0}
    one, many, again = (lw.fit(wave, start, FREE, args=(y,), starts=n) for n in (1, 16, 16))
    assert abs(one.model["rate"] - 5) > 1
    assert many.model["rate"] == pytest.approx(5, abs=0.02)
    assert not lw.diff(many.model, again.model)
    assert "of 16 starts reached the best minimum" in str(many)


def test_each_row_of_a_batch_keeps_its_own_best():
    rates = np.array([2.0, 5.0, 7.0])
    ys, start = np.cos(rates[:, None] * T) + NOISE, {"size": 1.0, "rate": 1.0}
    batch = lw.fit(wave, start, FREE, args=(ys,), in_axes=(None, 0), starts=24)
    np.testing.assert_allclose(batch.values["rate"], rates, atol=0.02)


def test_a_different_solution_that_fits_as_well_is_warned_of():
    free = {"size": None, "rate": lw.Bounds(-2, 2)}
    with pytest.warns(lw.LeafwiseWarning, match="clearly different solution"):
        lw.fit(wave, {"size": 1.0, "rate": 1.0}, free, args=(np.cos(T) + NOISE[0],), starts=8)


def test_exchanged_components_are_one_solution_in_the_users_order():
    y = 2 * np.exp(-0.3 * T) + 3 * np.exp(-2 * T) + NOISE[0] / 10
    start = {"a": np.ones(2), "k": np.array([3.0, 0.2])}
    result = lw.fit(
        lambda m: m["a"] @ jnp.exp(-m["k"][:, None] * T) - y,
        start,
        {"a": None, "k": lw.Bounds(0, 5)},
        starts=12,
    )
    np.testing.assert_allclose(result.values["k"], [2, 0.3], rtol=0.03)


@pytest.mark.parametrize("starts", [0, 2.5, True, [1, 2], 10**6])
def test_starts_is_a_count(starts):
    with pytest.raises(ValueError, match="starts is .*\nPass how many"):
        fit_peak(noisy(), starts=starts)
