"""Fit the [O III] doublet in every spectrum of a simulated galaxy, and map the results."""

from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import leafwise as lw

jax.config.update("jax_enable_x64", True)

LIGHT_SPEED = 299_792.458  # km/s
SIDE, NOISE = 100, 0.1
WAVELENGTHS = np.linspace(4940, 5025, 160)  # ångström


@lw.model
class Line:
    flux: float
    velocity: float
    dispersion: float
    rest: float = lw.static()

    def __call__(self, wavelengths):
        centre = self.rest * (1 + self.velocity / LIGHT_SPEED)
        return self.flux * jax.scipy.stats.norm.pdf(
            wavelengths, centre, self.rest * self.dispersion / LIGHT_SPEED
        )


def doublet(flux, velocity, dispersion):
    strong = Line(flux, velocity, dispersion, rest=5006.84)
    return {"strong": strong, "weak": Line(flux / 3, velocity, dispersion, 4958.91), "sky": 0.2}


def spectrum(model):
    return model["strong"](WAVELENGTHS) + model["weak"](WAVELENGTHS) + model["sky"]


def residuals(model, observed):
    return (spectrum(model) - observed) / NOISE


def simulate():
    """A tilted, rotating disc: its true velocities, and a noisy spectrum for each pixel."""
    y, x = np.mgrid[-1 : 1 : SIDE * 1j, -1 : 1 : SIDE * 1j].reshape(2, -1)
    along, across = 0.8 * x + 0.6 * y, (0.8 * y - 0.6 * x) / 0.6
    radius = np.hypot(along, across)
    velocity = 150 * np.tanh(3 * radius) * along / radius
    truth = 2 + 25 * np.exp(-2.5 * radius), velocity, 80 + 50 * np.exp(-4 * radius)
    clean = jax.vmap(lambda *pixel: spectrum(doublet(*pixel)))(*truth)
    return velocity, clean + np.random.default_rng(0).normal(0, NOISE, clean.shape)


def draw(result, file):
    figure, axes = plt.subplots(2, 2, figsize=(8, 6.5), layout="constrained")
    maps = ("flux", "flux", "magma"), ("velocity", "velocity (km/s)", "RdBu_r")
    for (left, right), (field, label, colours) in zip(axes, maps, strict=True):
        panels = (
            (left, result.values, label, colours),
            (right, result.errors, f"error in {label}", "viridis"),
        )
        for ax, by_path, title, cmap in panels:
            image = by_path[f"strong.{field}"].reshape(SIDE, SIDE)
            figure.colorbar(ax.imshow(image, origin="lower", cmap=cmap), ax=ax)
            ax.set(title=title, xticks=[], yticks=[])
    figure.suptitle("[O III] in a simulated galaxy")
    figure.savefig(file, dpi=100)


if __name__ == "__main__":
    velocity, cube = simulate()
    start = doublet(5.0, 0.0, 120.0)
    params = lw.Parameterization(
        start,
        {"**": None, "strong.flux": lw.Bounds(0), "strong.dispersion": lw.Bounds(20, 400)},
        tied={
            "weak.flux": lw.Tie("strong.flux", scale=1 / 3),
            "weak.velocity": "strong.velocity",
            "weak.dispersion": "strong.dispersion",
        },
    )
    result = lw.fit(residuals, start, params, args=(cube,), in_axes=(None, 0), scale_errors=False)
    print(result)
    misses = jnp.abs(result.values["strong.velocity"] - velocity) / result.errors["strong.velocity"]
    print(f"{jnp.mean(misses < 1):.0%} of the velocities lie within one error of the truth.")

    Path("output").mkdir(exist_ok=True)
    draw(result, "output/emission_cube.png")
    print("Wrote output/emission_cube.png.")
