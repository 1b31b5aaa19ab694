"""Two bounded Gaussians in each pixel of a real cube, against SciPy's trf from the same starts.

Set LEAFWISE_DATA to a folder with l1448_13co.fits, from the astropy/astropy-data repository.
"""

import os
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from harness import once, race, rates, report, with_xla
from scipy.optimize import least_squares

import leafwise as lw

jax.config.update("jax_enable_x64", True)


def misfit(xp, p, velocity, spectrum, noise):
    peaks = (p[i] * xp.exp(-0.5 * ((velocity - p[i + 1]) / p[i + 2]) ** 2) for i in (0, 3))
    return (sum(peaks) - spectrum) / noise


def residuals(p, velocity, spectrum, noise):
    return misfit(jnp, p, velocity, spectrum, noise)


class Cube:
    def __init__(self, path):
        from astropy.io import fits

        data, header = fits.getdata(path, header=True)
        channels = np.arange(len(data)) + 1 - header["CRPIX3"]
        self.velocity = v = (header["CRVAL3"] + header["CDELT3"] * channels) / 1000
        self.spectra = data.reshape(len(data), -1).T.astype(float)
        self.noise = np.diff(self.spectra, 2).std(axis=1) / 6**0.5
        self.bounds = np.tile([[0, v.min(), 0.05], [20, v.max(), 2]], 2)
        weights = np.maximum(self.spectra, 0) / np.maximum(self.spectra, 0).sum(1, keepdims=True)
        centre = weights @ v
        width = np.sqrt(weights @ v**2 - centre**2)
        height = self.spectra.max(axis=1) / 2
        starts = [[height, centre + side * width / 2, width / 2] for side in (-1, 1)]
        self.starts = np.clip(np.concatenate(starts).T, *self.bounds)

    def leafwise(self, rows=slice(None), **options):
        args = self.velocity, self.spectra[rows], self.noise[rows]
        free = {"": lw.Bounds(*self.bounds)}
        return lw.fit(
            residuals, self.starts[rows], free, args=args, in_axes=(0, None, 0, 0), **options
        )

    def scipy(self, rows):
        def solve(row):
            args = self.velocity, self.spectra[row], self.noise[row]
            found = least_squares(
                lambda p: misfit(np, p, *args), self.starts[row], bounds=self.bounds
            )
            return 2 * found.cost

        return np.array([solve(row) for row in rows])


if __name__ == "__main__":
    if "LEAFWISE_DATA" not in os.environ:
        print("not measured: set LEAFWISE_DATA")
        sys.exit()
    warnings.simplefilter("ignore", lw.LeafwiseWarning)
    cube = Cube(Path(os.environ["LEAFWISE_DATA"]) / "l1448_13co.fits")
    rows = np.random.default_rng(0).choice(len(cube.spectra), 900, replace=False)
    seconds, theirs = once(lambda: cube.scipy(rows))
    for starts in (1, 8):
        gap = cube.leafwise(rows, starts=starts).cost - theirs
        worse, better = np.sum(gap > 1), np.sum(gap < -1)
        measured = f"{worse} worse, {better} better in {len(rows)}"
        if starts == 1:
            report("minima against trf: worse over better", measured, worse / better, at_most=1)
        else:
            report("with starts=8: percent worse", measured, 100 * worse / len(rows), at_most=1)
    ours = cube.leafwise, with_xla(cube.leafwise)
    for how, taken in zip(("", " by XLA"), race(*ours, rounds=3), strict=True):
        speeds = len(cube.spectra) / taken, len(rows) / seconds
        case = f"every pixel{how}, against a least_squares loop"
        report(case, rates(*speeds), speeds[0] / speeds[1], at_least=None if how else 400)
