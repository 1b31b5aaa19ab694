"""Fit a trend and a seasonal cycle to weekly CO2 at Mauna Loa, 1958 to 2001.

The data are from C. D. Keeling and T. P. Whorf (Scripps Institution of Oceanography), as shipped
with statsmodels. The residuals wander for years at a time, so errors that assume independent noise
are far too small. Fitting the noise as red gives honest ones.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import pandas as pd
from statsmodels.datasets import co2

import leafwise as lw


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
    """The naive fit as `lw.fit` takes it, which the benchmarks time."""
    return model(t) - ppm


def load():
    """Years since 1980, and parts per million."""
    weeks = co2.load_pandas().data["co2"].dropna()
    return (weeks.index - pd.Timestamp("1980-01-01")).days.to_numpy() / 365.25, weeks.to_numpy()


def side_by_side(naive, honest):
    naive, honest = naive.to_pandas(), honest.to_pandas()
    yield f"{'':<16}{'white noise (naive)':^23}{'red noise (honest)':^23}  error grows by"
    for name in naive.index:
        cells = (f"{f.value[name]:>11.4f} ± {f.error[name]:<9.4f}" for f in (naive, honest))
        yield f"{name:<16}{''.join(cells)}{honest.error[name] / naive.error[name]:>10.1f}"


def plot(result, file):
    figure, ax = plt.subplots(figsize=(8, 4.5), layout="constrained")
    ax.set(title="Mauna Loa", xlabel="years since 1980", ylabel="CO₂ (ppm)")
    result.plot(ax)
    figure.savefig(file, dpi=110)


if __name__ == "__main__":
    t, ppm = load()
    naive = lw.fit_curve(START, t, ppm, constraints=FREE)
    result = lw.fit_curve(START, t, ppm, constraints=FREE, noise="red")
    print(result, "", *side_by_side(naive, result), "", sep="\n")

    output = Path("output")
    output.mkdir(exist_ok=True)
    plot(result, output / "co2.png")
    lw.save(output / "co2.safetensors", result)
    print("Wrote output/co2.png and output/co2.safetensors.")
