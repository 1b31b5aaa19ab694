"""The simulated spectra that the batch benchmarks share."""

import jax
import jax.numpy as jnp
import numpy as np
from scipy.optimize import curve_fit

import leafwise as lw

jax.config.update("jax_enable_x64", True)

NOISE = 0.1


def peak(xp, x, height, centre, width):
    return height * xp.exp(-0.5 * ((x - centre) / width) ** 2)


def two_peaks(xp, x, p):
    return peak(xp, x, p[0], p[1], p[2]) + peak(xp, x, p[3], p[4], p[5]) + p[6] + p[7] * x


def one_peak(xp, x, p):
    return peak(xp, x, p[0], p[1], p[2]) + p[3]


class Case:
    def __init__(self, curve, start, points):
        self.curve, self.start, self.x = curve, np.array(start), np.linspace(-5, 5, points)

    def data(self, rows, seed=0):
        rng = np.random.default_rng(seed)
        truth = self.start * (1 + rng.uniform(-0.15, 0.15, (rows, len(self.start))))
        clean = self.curve(np, self.x, truth.T[..., None])
        return clean + rng.normal(0, NOISE, clean.shape)

    def noise(self, rows):
        return np.random.default_rng(1).normal(0, NOISE, (rows, len(self.x)))

    def residuals(self, p, x, y):
        return self.curve(jnp, x, p) - y

    def leafwise(self, data, params=None, **options):
        args, axes = (self.x, data), (None, None, 0)
        return lw.fit(self.residuals, self.start, params, args=args, in_axes=axes, **options)

    def curve_fit(self, data, **options):
        """Values and errors, which are NaN where it gives up."""
        found = np.full((2, len(data), len(self.start)), np.nan)
        for row, y in enumerate(data):
            try:
                values, covariance = curve_fit(
                    lambda x, *p: self.curve(np, x, p), self.x, y, self.start, **options
                )
            except RuntimeError:
                continue
            found[:, row] = values, np.sqrt(np.diag(covariance))
        return found


TWO = Case(two_peaks, [3.0, -1.5, 0.7, 2.0, 1.5, 0.9, 0.5, 0.1], 256)
ONE = Case(one_peak, [3.0, 0.5, 1.0, 0.5], 64)
