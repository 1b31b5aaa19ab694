"""The Poisson deviance, and what it should come to."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.curves._features import Floats

FLOOR = 1e-9
"""Below this many expected counts for each one seen, the deviance goes on rising, ever more gently.
So a curve that starts at or below zero is led back, where a logarithm would give NaN. A parabola
that began so steeply would outweigh every other bin, and Newton's steps would crawl along it."""

_WALL = 1e-6
"""How far below zero an empty bin can pull the curve. It gains half of this by doing so."""

_SPARSE = 0.5
"""Added to the expected counts that weight squares, or one count in a faint bin would rule them."""

_TABULATED = 1e-8, 200.0
"""Expected counts. Above these, the moments of a bin's deviance are chi-square's to 0.2%."""


def half_deviances(expected: jax.Array, counts: jax.Array) -> jax.Array:
    """Each bin's negative log-likelihood, less that of a perfect fit; 0 if it is missing."""
    seen = jnp.where(counts > 0, counts, 1)
    ratio = expected / seen
    above = jnp.where(ratio > FLOOR, ratio, FLOOR)
    below = jnp.where(ratio > FLOOR, 0, 1 - ratio / FLOOR)
    filled = seen * (ratio - 1 - jnp.log(above) + jnp.log1p(below))
    wall = jnp.where(expected < 0, expected, 0) ** 2 / (2 * _WALL)
    return jnp.where(counts >= 0, jnp.where(counts > 0, filled, expected) + wall, 0)


@functools.cache
def _moments() -> tuple[Floats, Floats, Floats]:
    from scipy.special import gammaln, xlogy

    expected = np.geomspace(*_TABULATED, 400)[:, None]
    counts = np.arange(2 * _TABULATED[1])
    chances = np.exp(xlogy(counts, expected) - expected - gammaln(counts + 1))
    deviances = 2 * (expected - counts + xlogy(counts, counts / expected))
    mean = np.sum(chances * deviances, axis=1)
    return np.log(expected[:, 0]), mean, np.sum(chances * deviances**2, axis=1) - mean**2


def dispersion_terms(expected: Floats, counts: Floats) -> tuple[Floats, Floats]:
    """Each row's weighted sum of squares, and what it is for Poisson counts. NaN is left out."""
    weights = np.where(np.isnan(counts), np.nan, 1 / (np.maximum(expected, 0) + _SPARSE))
    squares = np.nansum(weights * (counts - expected) ** 2, axis=-1)
    return squares, np.nansum(weights * expected, axis=-1)


def deviance_moments(expected: Floats) -> tuple[Floats, Floats]:
    """The mean and variance of each row's deviance. With few counts, they are not chi-square's."""
    grid, *tables = _moments()
    places = np.log(np.maximum(expected, _TABULATED[0]))
    mean, variance = (np.nansum(np.interp(places, grid, table), axis=-1) for table in tables)
    return mean, variance
