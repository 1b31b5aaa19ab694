"""Poisson fits of many spots, against a loop of iminuit's MIGRAD and HESSE."""

import jax
import jax.numpy as jnp
import numpy as np
from harness import race, report
from iminuit import Minuit

import leafwise as lw

jax.config.update("jax_enable_x64", True)

Y, X = np.mgrid[-5:6, -5:6].astype(float)
START = np.array([100.0, 0.0, 0.0, 1.5, 5.0])  # height, x, y, width, background
LOWER = np.array([0, -np.inf, -np.inf, 0.1, 0])


def expected(xp, p):
    return p[0] * xp.exp(-((X - p[1]) ** 2 + (Y - p[2]) ** 2) / (2 * p[3] ** 2)) + p[4]


def objective(xp, p, counts):
    mean = expected(xp, p)
    return xp.sum(mean - counts * xp.log(mean))


def with_leafwise(spots):
    def likelihood(p, counts):
        return objective(jnp, p, counts)

    result = lw.minimize(
        likelihood, START, {"": lw.Bounds(LOWER)}, args=(spots,), in_axes=(None, 0)
    )
    assert result.success.all()
    return result.values[""], result.errors[""]


def given(counts):
    return lambda p: objective(np, p, counts)


def with_iminuit(spots):
    fits = []
    for counts in spots:
        minuit = Minuit(given(counts), START)
        minuit.errordef, minuit.limits = Minuit.LIKELIHOOD, [(low, None) for low in LOWER]
        minuit.migrad().hesse()
        fits.append([minuit.values, minuit.errors])
    return np.moveaxis(np.array(fits), 1, 0)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    truth = START * rng.uniform(0.85, 1.15, (10_000, 5))
    truth[:, 1:3] = rng.uniform(-0.5, 0.5, (10_000, 2))
    spots = rng.poisson(expected(np, truth.T[..., None, None])).astype(float)
    (values, errors), (others, other_errors) = with_leafwise(spots), with_iminuit(spots[:200])
    assert np.all(np.abs(values[:200] - others) < 0.03 * other_errors)  # MIGRAD's own tolerance
    np.testing.assert_allclose(errors[:200], other_errors, rtol=0.01)
    ours, theirs = race(lambda: with_leafwise(spots), lambda: with_iminuit(spots[:200]), rounds=5)
    ours, theirs = 10_000 / ours, 200 / theirs
    measured = f"{ours:,.0f} against {theirs:,.0f} fits/s"
    report(
        "10,000 Poisson spots with errors, against iminuit", measured, ours / theirs, at_least=25
    )
