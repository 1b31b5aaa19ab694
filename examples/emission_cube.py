"""Fit the [O III] doublet across a simulated galaxy, choosing none, one or two components."""

import warnings
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import numpy as np

import leafwise as lw

LIGHT_SPEED = 299_792.458  # km/s
SIDE, NOISE = 100, 0.1
WAVELENGTHS = np.linspace(4940, 5025, 160)  # ångström


@lw.model
class Gas:
    flux: float
    velocity: float
    dispersion: float

    def line(self, rest):
        centre = rest * (1 + self.velocity / LIGHT_SPEED)
        width = rest * self.dispersion / LIGHT_SPEED
        return self.flux * jax.scipy.stats.norm.pdf(WAVELENGTHS, centre, width)

    def doublet(self):
        return self.line(5006.84) + self.line(4958.91) / 3  # a ratio that atomic physics fixes


def spectrum(model):
    return model["sky"] + sum(gas.doublet() for gas in model["gas"])


def residuals(model, observed):
    return (spectrum(model) - observed) / NOISE


def simulate():
    """A rotating disc with a wind at its centre: the disc's velocities, and noisy spectra."""
    y, x = np.mgrid[-1 : 1 : SIDE * 1j, -1 : 1 : SIDE * 1j].reshape(2, -1, 1)
    along, across = 0.8 * x + 0.6 * y, (0.8 * y - 0.6 * x) / 0.6
    radius = np.hypot(along, across)
    disc = Gas(25 * np.exp(-6 * radius**2), 150 * np.tanh(4 * radius) * along / radius, 70.0)
    wind = Gas(15 * np.exp(-40 * (x**2 + y**2)), -200.0, 300.0)
    clean = spectrum({"gas": [disc, wind], "sky": 0.2})
    noise = np.random.default_rng(0).normal(0, NOISE, clean.shape)
    return disc.velocity.reshape(SIDE, SIDE), clean + noise


def fit(cube, components):
    """Every pixel, with the first so many of a disc and a wind."""
    start = {"gas": [Gas(5.0, 0.0, 100.0), Gas(2.0, -100.0, 300.0)][:components], "sky": 0.0}
    free = {"sky": None}
    for i, widths in enumerate([lw.Bounds(40, 150), lw.Bounds(200, 500)][:components]):
        free[f"gas[{i}].flux"] = lw.Bounds(0)
        free[f"gas[{i}].velocity"] = lw.Bounds(-400, 400)
        free[f"gas[{i}].dispersion"] = widths
    # Where there is only sky, the gas is undetermined. That is expected here.
    with warnings.catch_warnings(action="ignore", category=lw.LeafwiseWarning):
        result = lw.fit(residuals, start, free, args=(cube,), in_axes=(None, 0), scale_errors=False)
    return result.reshape(SIDE, SIDE)


def draw(maps, file):
    figure, axes = plt.subplots(2, 2, figsize=(8, 6.5), layout="constrained")
    colours = plt.colormaps["cividis"].resampled(3), "magma", "RdBu_r", "viridis"
    for ax, (title, image), cmap in zip(axes.flat, maps.items(), colours, strict=True):
        ticks = [0, 1, 2] if image.dtype.kind == "i" else None
        figure.colorbar(ax.imshow(image, origin="lower", cmap=cmap), ax=ax, ticks=ticks)
        ax.set(title=title, xticks=[], yticks=[], facecolor="0.85")
    figure.suptitle("[O III] in a simulated galaxy")
    figure.savefig(file, dpi=100)


if __name__ == "__main__":
    true_velocity, cube = simulate()
    results = [fit(cube, components) for components in range(3)]
    components = np.argmin([result.bic for result in results], axis=0)
    print("Pixels with none, one and two components:", np.bincount(components.ravel()))
    print(results[1][components == 1])

    def chosen(field, path):
        one, two = (getattr(result, field)[path] for result in results[1:])
        return np.choose(components, [np.nan, one, two])

    velocity, error = chosen("values", "gas[0].velocity"), chosen("errors", "gas[0].velocity")
    misses = (np.abs(velocity - true_velocity) / error)[components > 0]
    print(f"{np.mean(misses < 1):.0%} of the velocities lie within one error of the truth.")

    Path("output").mkdir(exist_ok=True)
    lw.save("output/emission_cube.safetensors", {"fits": results, "components": components})
    maps = {
        "components": components,
        "flux of the disc": chosen("values", "gas[0].flux"),
        "velocity (km/s)": velocity,
        "error in velocity (km/s)": error,
    }
    draw(maps, "output/emission_cube.png")
    print("Wrote output/emission_cube.png and output/emission_cube.safetensors.")
