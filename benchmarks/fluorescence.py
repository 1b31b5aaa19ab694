"""Time-resolved fluorescence: four decays that 49 wavelengths share.

The data are fluorescence.txt, from glotaran/pyglotaran-examples (MIT licence, Joris Snellenburg).
"""

import jax.numpy as jnp
import jax.scipy.special
import numpy as np

START = {
    "amplitudes": np.ones(4),
    "k": np.array([0.2, 0.07, 0.02, 0.00016]),
    "centre": -83.0,
    "width": 1.5,
}


def read(folder):
    """The times in ps, and a trace for each wavelength."""
    lines = (folder / "fluorescence.txt").read_text().splitlines()
    return np.array(lines[4].split(), float), np.loadtxt(lines[5:])[:, 1:]


def decays(xp, erfc, k, centre, width, times):
    d, k = times - centre, k[:, None]
    pulse = xp.exp(k * (k * width**2 / 2 - d)) * erfc((k * width**2 - d) / (2**0.5 * width)) / 2
    return pulse + (xp.exp(-k * (d + 13200)) + xp.exp(-k * (6600 - d))) / (1 - xp.exp(-13200 * k))


def residuals(m, times, trace):
    return (
        m["amplitudes"]
        @ decays(jnp, jax.scipy.special.erfc, m["k"], m["centre"], m["width"], times)
        - trace
    )
