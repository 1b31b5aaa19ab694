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


# The solver was not tuned on these before they were first run.
SECOND_HALF = []


def later(*args, **options):
    return model(*args, group=SECOND_HALF, **options)


@later(np.linspace(2.86e9, 2.88e9, 101), (1.0, 0.04, 2.8703e9, 1.5e6), (0, 1, 3), 0.002)
def resonance_dip(xp, frequency, level, contrast, centre, width):
    return level * (1 - contrast / (1 + ((frequency - centre) / width) ** 2))


@later(np.linspace(0, 10, 120), (2.0, 1.8, 4.0, 0.5), (0, 3))
def fano_line(xp, energy, size, q, centre, gamma):
    reduced = (energy - centre) / gamma
    return size * (q + reduced) ** 2 / (1 + reduced**2)


@later(np.geomspace(1e-3, 8, 20), (3.5e5, 0.95, 0.8), (0, 1, 2), 0.01)
def inversion_recovery(xp, delay, full, efficiency, t1):
    return full * (1 - 2 * efficiency * xp.exp(-delay / t1))


@later(np.geomspace(1e-6, 1, 90), (2.5, 2e-4, 0.2, 3e-6), (0, 1, 2, 3), 0.003)
def correlation_curve(xp, lag, number, transit, triplet, blink):
    diffusion = 1 / (1 + lag / transit) / xp.sqrt(1 + lag / (25 * transit))
    return diffusion / number * (1 + triplet * xp.exp(-lag / blink))


@later(np.r_[0, 0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 16, 24], (12.0, 1.4, 0.17), (0, 1, 2))
def oral_dose(xp, hours, scale, absorption, elimination):
    fall = xp.exp(-elimination * hours) - xp.exp(-absorption * hours)
    return scale * absorption / (absorption - elimination) * fall


@later(np.linspace(0, 48, 49), (1.3, 0.12, 6.0), (0, 1, 2), 0.01)
def gompertz_growth(xp, hours, capacity, rate, lag):
    return capacity * xp.exp(-xp.exp(rate * np.e / capacity * (lag - hours) + 1))


@later(np.linspace(0, 1800, 46), (1.0, 3e-8, 2.6), (0, 1, 2), 0.01)
def avrami(xp, seconds, final, k, n):
    return final * (1 - xp.exp(-k * seconds**n))


@later(np.r_[0, np.geomspace(1e-9, 1e-5, 15)], (60.0, 220.0, 8e-8), (1, 2), 0.01)
def tight_binding(xp, ligand, free, bound, kd):
    total = 5e-8 + ligand + kd
    return free + (bound - free) * (total - xp.sqrt(total**2 - 2e-7 * ligand)) / 1e-7


@later(np.linspace(298, 368, 71), (-21.0, -4.0, 3.2e5, 331.0), (2, 3), 0.01)
def melting_curve(xp, kelvin, folded, unfolded, enthalpy, melting):
    constant = xp.exp(enthalpy / 8.314 * (1 / melting - 1 / kelvin))
    return (folded + unfolded * constant) / (1 + constant)


@later(np.arange(0, 10.5, 0.5), (1.0, 0.2, 0.03), (0, 1, 2), 0.005)
def cell_survival(xp, gray, plating, alpha, beta):
    return plating * xp.exp(-alpha * gray - beta * gray**2)


@later(PIXELS, (4000.0, 4.8, 5.4, 1.9, 2.5, 210.0), (0, 3, 4), 0.003)
def moffat_star(xp, pixels, peak, x0, y0, core, beta, sky):
    squared = (pixels[0] - x0) ** 2 + (pixels[1] - y0) ** 2
    return peak * (1 + squared / core**2) ** -beta + sky


@later(np.linspace(59000, 59120, 80), (0.2, 59061.0, 18.0, 1500.0), (0, 2, 3), 0.005)
def microlensing(xp, day, impact, peak_day, crossing, flux):
    u = xp.sqrt(impact**2 + ((day - peak_day) / crossing) ** 2)
    return flux * (u**2 + 2) / (u * xp.sqrt(u**2 + 4))


@later(np.geomspace(2e9, 8e10, 30), (4e-3, 3e10, -0.4), (0, 1), 0.005)
def schechter(xp, luminosity, density, knee, slope):
    return density * (luminosity / knee) ** slope * xp.exp(-luminosity / knee)


@later(np.linspace(0.5, 30, 40), (420.0, 9.0), (0, 1))
def rotation_curve(xp, kpc, speed, radius):
    u = kpc / radius
    return speed * xp.sqrt((xp.log(1 + u) - u / (1 + u)) / u)


@later(np.linspace(100, 160, 60), (3000.0, 0.03, 260.0, 125.1, 1.8), (0, 1, 2, 4), 0.005)
def bump_on_background(xp, mass, level, fall, height, centre, width):
    return level * xp.exp(-fall * (mass - 100)) + gauss(xp, mass, height, centre, width)


@later(np.linspace(0, 0.65, 40), (2e-9, 1.8), (0, 1), 0.003)
def diode(xp, volts, saturation, ideality):
    return saturation * (xp.exp(volts / (ideality * 0.02585)) - 1)


@later(np.linspace(0, 4e-6, 120), (0.45, 1.6e6, 2.5e-6, 0.5), (0, 1, 2))
def rabi_oscillation(xp, seconds, contrast, frequency, coherence, level):
    return level - contrast * xp.cos(2 * np.pi * frequency * seconds) * xp.exp(-seconds / coherence)
