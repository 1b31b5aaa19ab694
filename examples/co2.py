"""Fit a trend and a seasonal cycle to weekly CO2 at Mauna Loa, 1958 to 2001.

The data are from C. D. Keeling and T. P. Whorf (Scripps Institution of Oceanography), as shipped
with statsmodels. The errors assume independent residuals, which this series does not have: the
plot shows them wandering for years at a time, so the true uncertainties are larger.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import pandas as pd
from statsmodels.datasets import co2

import leafwise as lw

jax.config.update("jax_enable_x64", True)


@lw.model(name="co2.Trend")
class Trend:
    base: float
    amplitude: float
    tau: float

    def __call__(self, t):
        return self.base + self.amplitude * jnp.exp(t / self.tau)


@lw.model(name="co2.Season")
class Season:
    period: float
    sin: jax.Array
    cos: jax.Array

    def __call__(self, t):
        phases = 2 * jnp.pi * jnp.outer(t / self.period, jnp.arange(1, len(self.sin) + 1))
        return jnp.sin(phases) @ self.sin + jnp.cos(phases) @ self.cos


@lw.model(name="co2.Record")
class Record:
    trend: Trend
    season: Season

    def __call__(self, t):
        return self.trend(t) + self.season(t)


START = Record(Trend(280.0, 50.0, 40.0), Season(1.0, jnp.array([1.0, 0.0]), jnp.array([1.0, 0.0])))
FREE = {"**": None, "trend.amplitude": lw.Exp(), "trend.tau": lw.Exp(), "season.period": lw.Exp()}


def residuals(model, t, ppm):
    return model(t) - ppm


def load():
    """Years since 1980, and parts per million."""
    weeks = co2.load_pandas().data["co2"].dropna()
    return (weeks.index - pd.Timestamp("1980-01-01")).days.to_numpy() / 365.25, weeks.to_numpy()


def plot(model, t, ppm, file):
    import matplotlib.pyplot as plt

    figure, (top, bottom) = plt.subplots(
        2, sharex=True, height_ratios=(3, 1), figsize=(8, 4.5), layout="constrained"
    )
    dense = jnp.linspace(t[0], t[-1], 4000)
    top.plot(1980 + t, ppm, ".", color="0.55", markersize=3, label="weekly mean")
    top.plot(1980 + dense, model(dense), color="C3", linewidth=0.8, label="fit")
    top.set(ylabel="CO₂ (ppm)", title="Mauna Loa")
    top.legend(frameon=False, markerscale=2)
    bottom.plot(1980 + t, ppm - model(t), ".", color="0.55", markersize=2)
    bottom.axhline(0, color="C3", linewidth=0.8)
    bottom.set(xlabel="year", ylabel="data − fit (ppm)")
    figure.savefig(file, dpi=110)


if __name__ == "__main__":
    t, ppm = load()
    result = lw.fit(residuals, START, FREE, args=(t, ppm))
    print(result)
    print("These errors assume independent residuals, which this series does not have.")

    output = Path("output")
    output.mkdir(exist_ok=True)
    plot(result.model, t, ppm, output / "co2.png")
    lw.save(output / "co2.safetensors", result.model, metadata={"sum_of_squares": result.cost})
    print("Wrote output/co2.png and output/co2.safetensors.")
