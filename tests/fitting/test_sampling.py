"""Posteriors, against closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import leafwise as lw

X = 1e6 + np.arange(9.0)
DESIGN = np.stack([np.ones(9), X], axis=1)
Y = 2 * (X - 1e6) + np.random.default_rng(0).normal(size=(2, 9))
START = {"a": 0.0, "b": 1.0}
LEVELS = np.array([0.025, 0.16, 0.5, 0.84, 0.975])


def line(m, y):
    return m["a"] + m["b"] * X - y


def check(draws, peer):
    """The share below each quantile is right to four errors of 2,000 independent draws."""
    shares = np.mean(draws.reshape(-1, 1) < peer.ppf(LEVELS), axis=0)
    np.testing.assert_array_less(np.abs(shares - LEVELS), 4 * np.sqrt(LEVELS * (1 - LEVELS) / 2000))


@pytest.mark.slow
def test_estimated_noise_gives_students_t_in_a_row_with_gaps():
    y = Y.copy()
    y[1, :2] = np.nan
    batch = lw.fit(line, START, args=(y,), in_axes=(None, 0), nan_policy="omit")
    draws, peer = batch[1].sample(draws=2000), stats.linregress(X[2:], y[1, 2:])
    assert {path: x.shape for path, x in draws.items()} == {"a": (4, 2000), "b": (4, 2000)}
    check(draws["b"], stats.t(5, peer.slope, peer.stderr))
    assert not lw.diff(batch[1].sample(draws=2000), draws)
    assert not np.array_equal(batch[1].sample(draws=2000, seed=1)["b"], draws["b"])
    with pytest.raises(lw.LeafwiseError, match=r"result\[i\].sample"):
        batch.sample()


@pytest.mark.slow
def test_flat_priors_are_over_physical_values_within_their_limits():
    counts = np.array([0.0, 4.0, 9.0])

    def objective(m):
        poisson = m["rate"] - 3 * jnp.log(m["rate"]) + m["empty"]
        return poisson - jnp.sum((counts + 1) * jnp.log(m["shares"])) + (m["x"] - 1) ** 2 / 2

    model = {"rate": 1.0, "empty": 1.0, "shares": np.full(3, 1 / 3), "x": 0.0, "twice": 0.0}
    free = {"rate": lw.Exp(), "empty": lw.Bounds(0), "shares": lw.Simplex(), "x": None}
    params = lw.Parameterization(model, free, tied={"twice": lw.Tie("rate", scale=2.0)})
    draws = lw.minimize(objective, model, params, priors={"x": lw.Normal(3, 1)}).sample(2000)
    check(draws["rate"], stats.gamma(4))
    check(draws["empty"], stats.expon())
    check(draws["shares"][..., 1], stats.beta(6, 13))
    check(draws["x"], stats.norm(2, 0.5**0.5))
    np.testing.assert_allclose(draws["twice"], 2 * draws["rate"])


@pytest.mark.slow
def test_a_refit_keeps_what_it_holds_and_its_priors():
    priors = {"b": lw.Normal(2.0, 3e-7)}
    result = lw.fit(line, START, args=(Y[0],), priors=priors, scale_errors=False)
    draws = result.refit({"a": -2e6}).sample(2000)
    precision = X @ X + 3e-7**-2
    mean = (X @ (Y[0] + 2e6) + 2 * 3e-7**-2) / precision
    assert list(draws) == ["b"]
    check(draws["b"], stats.norm(mean, precision**-0.5))


@pytest.mark.slow
def test_a_posterior_with_no_end_and_a_cliff_is_warned_of():
    def objective(m):
        return -jnp.exp(-(m["x"] ** 2)) + jnp.where(m["y"] < 0.5, m["y"] ** 2, jnp.nan)

    with pytest.warns(lw.LeafwiseWarning, match="(?s)draws diverged.*disagree about 'x'"):
        lw.minimize(objective, {"x": 0.1, "y": 0.1}).sample(200)


def test_what_cannot_be_sampled_says_what_can(tmp_path):
    def fitted(y=Y[0], **options):
        return lw.fit(lambda m, y: m["a"] + m["b"] * np.arange(9) - y, START, args=(y,), **options)

    lw.save(tmp_path / "fit", fitted())
    with pytest.warns(lw.LeafwiseWarning):
        loose = lw.fit(lambda m: m["a"] + m["b"] - Y[0], START)
    cases = [
        (lw.load(tmp_path / "fit"), "Fit again"),
        (fitted(Y, in_axes=(None, 0), shared="b"), "Use profile"),
        (fitted(loss="huber"), "not a likelihood"),
        (fitted(errors=False), "errors=True"),
        (loose, "nothing determines 'a'"),
    ]
    for result, said in cases:
        with pytest.raises(lw.LeafwiseError, match=said):
            result.sample()
    with pytest.raises(lw.LeafwiseError, match="draws is 0"):
        fitted().sample(0)


@pytest.mark.slow
def test_fitted_noise_is_sampled_under_the_plain_likelihood():
    y = 10 + np.random.default_rng(2).normal(size=8)
    result = lw.fit_curve(lw.shapes.Polynomial(0), np.arange(8.0), y, noise="proportional")
    level, relative = np.linspace(4, 16, 600)[:, None], np.linspace(0.01, 1.5, 3000)
    density = stats.norm.pdf(y[:, None, None], level, relative * level).prod(axis=0).sum(axis=0)
    peer = stats.rv_histogram(((density[1:] + density[:-1]) / 2, relative), density=True)
    check(result.sample(4000)["noise.relative"], peer)


def velocity(m, t):
    """That of a star with several planets. `h` and `k` make each one's eccentricity vector."""
    e, omega = jnp.hypot(m["h"], m["k"])[:, None], jnp.arctan2(m["h"], m["k"])[:, None]
    mean = 2 * np.pi * t / m["period"][:, None] + m["longitude"][:, None] - omega
    eccentric = jax.lax.fori_loop(
        0, 5, lambda _, x: x - (x - e * jnp.sin(x) - mean) / (1 - e * jnp.cos(x)), mean
    )
    along = (jnp.cos(eccentric) - e) / (1 - e * jnp.cos(eccentric))
    across = jnp.sqrt(1 - e**2) * jnp.sin(eccentric) / (1 - e * jnp.cos(eccentric))
    shape = (along + e) * jnp.cos(omega) - across * jnp.sin(omega)
    return m["offset"] + m["amplitude"] @ shape


@pytest.mark.slow
def test_an_orbit_of_sixteen_parameters_needs_no_tuning():
    import arviz

    truth = {
        "period": np.array([4.617, 241.3, 1276.0]),
        "amplitude": np.array([70.0, 56.0, 12.0]),
        "longitude": np.array([0.3, 2.0, -1.0]),
        "h": np.array([0.01, 0.2, -0.1]),
        "k": np.array([0.01, -0.1, 0.25]),
        "offset": -3.0,
    }
    rng = np.random.default_rng(1)
    t = np.sort(rng.uniform(0, 3000, 120))
    y = np.asarray(velocity(truth, t)) + 4 * rng.normal(size=t.size)
    limits = {"h": lw.Bounds(-0.7, 0.7), "k": lw.Bounds(-0.7, 0.7), "amplitude": lw.Bounds(0)}
    free = {"**": None, "period": lw.Exp()} | limits
    result = lw.fit(lambda m: velocity(m, t) - y, truth, free)
    assert len(result.names) == 16
    draws = result.sample()
    posterior = arviz.convert_to_dataset(draws)
    for path, values in draws.items():
        assert (arviz.rhat(posterior)[path] < 1.01).all()
        assert (arviz.ess(posterior)[path] > 1000).all()
        assert np.all(np.abs(values.mean((0, 1)) - truth[path]) < 4 * values.std((0, 1)))
        np.testing.assert_allclose(values.std((0, 1)), result.errors[path], rtol=0.25)
