"""Everyday models, written the naive way, in the units that their users have.

Each takes `xp` (NumPy or `jax.numpy`), `x` and its parameters. `positive` lists those that a user
would bound below by zero, and `noise` is a share of the largest value.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Model(NamedTuple):
    name: str
    curve: Callable
    x: np.ndarray
    truth: tuple
    positive: tuple
    noise: float


FIRST_HALF = []


def model(x, truth, positive, noise=0.02, group=FIRST_HALF):
    def add(curve):
        group.append(Model(curve.__name__, curve, np.asarray(x, float), truth, positive, noise))
        return curve

    return add


def gauss(xp, x, height, centre, width):
    return height * xp.exp(-0.5 * ((x - centre) / width) ** 2)


PIXELS = np.mgrid[:11, :11].reshape(2, -1)
DOSES = np.repeat([0, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300], 2)


@model(np.linspace(6540, 6590, 120), (4e-17, 6563.2, 2.5, 1e-17), (0, 2))
def emission_line(xp, x, height, centre, width, continuum):
    return gauss(xp, x, height, centre, width) + continuum


@model(np.linspace(-8, 8, 150), (3.0, -1.5, 0.9, 1.8, 1.2, 1.3, 0.2), (0, 2, 3, 5))
def blended_doublet(xp, x, a, m, s, b, n, t, floor):
    return gauss(xp, x, a, m, s) + gauss(xp, x, b, n, t) + floor


@model(np.linspace(480, 560, 160), (12000.0, 520.7, 2.1, 900.0, -0.8), (0, 2))
def raman_peak(xp, x, height, centre, gamma, level, slope):
    return height * gamma**2 / ((x - centre) ** 2 + gamma**2) + level + slope * x


@model(np.linspace(0, 2e-7, 100), (5000.0, 2.5e-8, 40.0), (0, 1), 0.005)
def lifetime(xp, t, counts, tau, dark):
    return counts * xp.exp(-t / tau) + dark


@model(np.r_[0, np.geomspace(0.05, 48, 24)], (80.0, 1.8, 20.0, 0.09), (0, 1, 2, 3), 0.005)
def two_compartments(xp, t, a, alpha, b, beta):
    return a * xp.exp(-alpha * t) + b * xp.exp(-beta * t)


@model(np.linspace(0, 900, 60), (1.0, 140.0, 0.6), (0, 1, 2), 0.01)
def stretched_decay(xp, t, size, tau, beta):
    return size * xp.exp(-((t / tau) ** beta))


@model(np.r_[0, np.geomspace(1e-6, 2e-3, 14)], (3.2e-8, 4.5e-5), (0, 1))
def michaelis_menten(xp, s, vmax, km):
    return vmax * s / (km + s)


@model(np.linspace(290, 370, 17), (2e7, 52000.0), (0, 1), 0.01)
def arrhenius(xp, temperature, prefactor, energy):
    return prefactor * xp.exp(-energy / (8.314 * temperature))


@model(DOSES, (4.0, 98.0, 5.0, 0.7), (1, 2, 3))
def hill(xp, dose, bottom, top, ic50, slope):
    return bottom + (top - bottom) / (1 + (dose / ic50) ** slope)


@model(np.arange(0, 1001.0, 5), (10.0, 0.8, 900.0), (0, 1), 0.01)
def logistic_edge(xp, x, top, steepness, middle):
    return top / (1 + xp.exp(-steepness * (x - middle)))


@model(np.linspace(0, 3600, 40), (0.4, 3e-4), (1,))
def diffusion_front(xp, t, offset, diffusivity):
    return offset + xp.sqrt(diffusivity * t)


@model(PIXELS, (900.0, 5.3, 4.6, 1.4, 100.0), (0, 3, 4), 0.01)
def star_image(xp, pixels, peak, x0, y0, sigma, sky):
    radius = xp.sqrt((pixels[0] - x0) ** 2 + (pixels[1] - y0) ** 2)
    return peak * xp.exp(-0.5 * (radius / sigma) ** 2) + sky


@model(np.geomspace(3e-7, 2e-5, 50), (2e-22, 3400.0), (0, 1), 0.01)
def blackbody(xp, wavelength, scale, temperature):
    return scale / wavelength**5 / (xp.exp(0.014388 / (wavelength * temperature)) - 1)


@model(np.linspace(0, 30, 60), (120.0, 6.0, 2.5), (0, 1, 2), 0.002)
def sersic_profile(xp, r, brightness, radius, index):
    return brightness * xp.exp(-(2 * index - 1 / 3) * ((r / radius) ** (1 / index) - 1))


@model(np.linspace(0, 5, 200), (2.0, 0.6, 7.0, 0.4), (0, 1))
def ringdown(xp, t, size, damping, omega, phase):
    return size * xp.exp(-damping * t) * xp.cos(omega * t + phase)


@model(np.linspace(0, 2e6, 30), (4e5, 6e-7), (0, 1))
def dead_time(xp, rate, ceiling, loss):
    return ceiling * (1 - xp.exp(-rate * loss))


@model(np.linspace(5000, 9000, 41), (7000.0, 0.9, 2e-5, 5e-5), (3,), 0.004)
def broken_line(xp, x, knee, level, left, right):
    return level + xp.where(x < knee, left, right) * (x - knee)
