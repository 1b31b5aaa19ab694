"""Simulated decays with two rates in common: each fitted alone, and all of them together."""

import warnings
from pathlib import Path

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import leafwise as lw

TIMES = np.linspace(0, 10, 64)
RATES, NOISE, ROWS = np.array([2.0, 0.3]), 0.08, 2000


def decay(model):
    return model["amounts"] @ jnp.exp(-model["rates"][:, None] * TIMES)


def residuals(model, observed):
    return decay(model) - observed


def draw(data, alone, together, file):
    figure, (left, right) = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
    for row in range(4):
        (points,) = left.plot(TIMES, data[row], ".", ms=4)
        left.plot(TIMES, decay(together[row].model), color=points.get_color())
    left.set(xlabel="time", ylabel="signal", title=f"4 of {ROWS:,} decays")
    right.plot(*alone.values["rates"].T, ".", ms=2, color="0.6", label="each alone")
    right.plot(*together.values["rates"], "o", color="C3", label="together")
    right.set(xlabel="fast rate", ylabel="slow rate", xlim=(0.5, 4.5), ylim=(0.15, 0.42))
    right.legend(loc="lower right")
    figure.savefig(file, dpi=100)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    data = decay({"amounts": rng.uniform(0.5, 2, (ROWS, 2)), "rates": RATES})
    data += rng.normal(0, NOISE, data.shape)
    start = {"amounts": np.ones(2), "rates": np.array([1.0, 0.1])}

    together = lw.fit(residuals, start, args=(data,), in_axes=(None, 0), shared="rates")
    print(together)
    with warnings.catch_warnings(action="ignore", category=lw.LeafwiseWarning):
        alone = lw.fit(residuals, start, args=(data,), in_axes=(None, 0))
    gain = np.median(alone.errors["rates"], axis=0) / together.errors["rates"]
    print(f"Sharing makes the rates {gain.min():.0f} times as precise.")

    Path("output").mkdir(exist_ok=True)
    draw(data, alone, together, "output/shared_rates.png")
    print("Wrote output/shared_rates.png.")
