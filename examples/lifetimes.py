"""A lifetime image, from simulated photon counts to a map and a figure."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from scipy.stats import exponnorm, norm

import leafwise as lw
from leafwise import shapes

PERIOD, DELAY, JITTER = 12.5, 1.5, 0.12  # ns
TIME = np.arange(128) * PERIOD / 128


def simulated_image():
    """A cell of 3 ns with a nucleus of 1.2 ns, on a dark field; and a measured response."""
    rng = np.random.default_rng(0)
    row, column = np.mgrid[-1:1:32j, -1:1:32j]
    lifetime = np.where(np.hypot(row - 0.15, column - 0.2) < 0.3, 1.2, 3.0)
    photons = 2000 * (np.hypot(row / 0.7, column / 0.9) < 1)
    ratio = lifetime[..., None] / JITTER
    pulses = sum(exponnorm.pdf(TIME + k * PERIOD, ratio, DELAY, JITTER) for k in range(4))
    counts = rng.poisson(photons[..., None] * pulses * TIME[1] + 0.5)
    lags = np.linspace(0, 3, 150)
    return counts, lags, rng.poisson(1e4 * norm.pdf(lags, DELAY, JITTER)), lifetime


Path("output").mkdir(exist_ok=True)
counts, lags, response, truth = simulated_image()
bright = counts.sum(axis=-1) > 300

measured = shapes.Tabulated(lags, response, shift=0)
curve = {
    "dye": shapes.Convolved(shapes.Exponential(), measured, causal=True, period=PERIOD),
    "dark": shapes.Polynomial(0),
}
result = lw.fit_curve(
    curve, TIME, counts, noise="poisson", fixed="dye.response.shift", where=bright
)
print(result)

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
result.plot_map("dye.curve.decay", ax=left)
left.set(title="Lifetime (ns)", xlabel="column", ylabel="row")
result[16, 8].plot(right).set(title="One pixel", yscale="log")
figure.savefig("output/lifetimes.png")
