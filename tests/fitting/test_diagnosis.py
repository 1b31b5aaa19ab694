"""The verdict on fits that do not plainly converge."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import leafwise as lw

X = np.array([0.5, 1, 2, 3, 5, 6, 7.5, 9])
APART, MIXED = np.where(X > 4, 1.0, -1.0), np.array([-1.0, -1, 1, -1, 1, -1, 1, 1])


def logistic(p, design, sign):
    return jnp.logaddexp(0, -sign * (design @ p)).sum()


DESIGNS = {
    "apart": (np.column_stack([X**0, X]), APART),
    "apart but for a tie": (np.column_stack([X**0, np.where(abs(X - 4) == 1, 4, X)]), APART),
    "one group all alike": (np.column_stack([X**0, X > 7]), MIXED),
    "the reference group all alike": (np.column_stack([X**0, X < 7]), MIXED),
}


@pytest.mark.parametrize("name", DESIGNS)
def test_a_likelihood_with_no_minimum_is_no_success(name):
    design, sign = DESIGNS[name]
    with pytest.warns(lw.LeafwiseWarning, match="has run off"):
        assert not lw.minimize(logistic, np.zeros(2), args=(design, sign)).success
    args = np.stack([design, np.column_stack([X**0, X])]), np.stack([sign, MIXED])
    with pytest.warns(lw.LeafwiseWarning, match="1 of 2 fits converged"):
        batch = lw.minimize(logistic, np.zeros(2), args=args, in_axes=(None, 0, 0))
    assert batch.status.tolist() == [lw.Status.STALLED, lw.Status.CONVERGED]


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [None, optax.lbfgs()])
def test_nor_is_it_to_a_first_order_method(optimizer):
    rng = np.random.default_rng(0)
    args = rng.normal(size=(100, 300)), rng.choice([-1.0, 1.0], 100)
    with pytest.warns(lw.LeafwiseWarning, match="failed"):
        lw.minimize(logistic, np.zeros(300), args=args, errors=False, optimizer=optimizer)


def test_a_valley_that_the_data_leave_undetermined_is_still_a_minimum():
    design = np.column_stack([X**0, X, X])
    with pytest.warns(lw.LeafwiseWarning, match="undetermined"):
        assert lw.minimize(logistic, np.ones(3), args=(design, MIXED)).success


def test_a_strong_signal_in_a_narrow_valley_is_never_nothing_there():
    x = np.arange(438, 448, 0.25)
    ys = np.random.default_rng(0).poisson(200 * (x / 440) ** -3.2, (6, x.size)) * 1.0
    batch = lw.fit(
        lambda p, y: p[0] * x ** p[1] - y, np.array([200.0, 0]), args=(ys,), in_axes=(None, 0)
    )
    assert batch.success.all()


def test_a_strong_signal_whose_time_constant_runs_off_is_a_failure():
    y = np.random.default_rng(0).normal(5 + 1e-2 * X, 0.01)
    free = {"amount": None, "time": lw.Exp()}
    with pytest.warns(lw.LeafwiseWarning, match="STALLED.*'time' has run off"):
        lw.fit(lambda m: m["amount"] * jnp.exp(-X / m["time"]) - y, dict.fromkeys(free, 1.0), free)


@pytest.mark.parametrize("in_axes", [None, (None, 0)])
def test_a_start_on_a_maximum_where_the_jacobian_does_not_vanish_is_left(in_axes):
    def residuals(angle, target):
        return jnp.array([jnp.cos(angle), jnp.sin(angle)]) - target

    target = np.array([-1.2, 0.0])
    result = lw.fit(residuals, 0.0, args=(target[None] if in_axes else target,), in_axes=in_axes)
    assert result.cost == pytest.approx(0.04)


def test_a_valley_that_rounding_makes_look_like_a_minimum_is_scanned():
    x = np.linspace(0, 10, 50, dtype="f4")
    y = np.random.default_rng(0).normal(1e3 + 3 * np.exp(-0.5 * x), 0.05).astype("f4")
    result = lw.fit(lambda p: p[0] + p[1] * jnp.exp(-p[2] * x) - y, np.array([0, 1, 1], "f4"))
    assert result.model[2] == pytest.approx(0.5, abs=0.05)


@pytest.mark.slow
def test_a_common_freedom_that_starts_at_zero_has_not_run_off():
    rng = np.random.default_rng(2)
    which, gains = rng.integers(3, size=(8, 5)), np.array([0.5, 1, 2])
    ys = rng.normal(rng.uniform(1, 10, (8, 1)) * gains[which], 0.02)
    with pytest.warns(lw.LeafwiseWarning, match="undetermined"):
        result = lw.fit(
            lambda m, which, y: m["flux"] * m["gain"][which] - y,
            {"flux": 0.0, "gain": np.zeros(3)},
            args=(which, ys),
            in_axes=(None, 0, 0),
            shared="gain",
        )
    assert result.success
    found = result.values["gain"]
    np.testing.assert_allclose(found / found[1], gains, rtol=0.01)
