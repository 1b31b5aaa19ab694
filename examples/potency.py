"""Two herbicides: from a table to a figure, a table of intervals and their potency ratio."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import leafwise as lw


def log_logistic(dose, top=4.0, slope=1.0, ed50=0.1):
    return top / (1 + (dose / ed50) ** slope)


def simulated_trial():
    """Bentazone halves the growth at a third of the dose of glyphosate, which has more plots."""
    rng = np.random.default_rng(0)
    doses = np.geomspace(0.005, 2, 8)
    frame = pd.DataFrame({"dose": np.tile(doses, 7)})
    frame["agent"] = ["Glyphosate"] * 32 + ["Bentazone"] * 24
    ed50 = frame["agent"].map({"Bentazone": 0.05, "Glyphosate": 0.15})
    frame["mass"] = rng.normal(log_logistic(frame["dose"], 3.8, 1.6, ed50), 0.15)
    return frame


Path("output").mkdir(exist_ok=True)
frame = simulated_trial()

fit = lw.fit_curve(log_logistic, "dose", "mass", data=frame, by="agent", shared=["top", "slope"])
fit.plot().set(xscale="log")
plt.savefig("output/potency.png")
print(fit.to_pandas(method="profile").filter(like="ed50"))
print("Potency ratio, 95%:", *fit.profile(lambda m: m.ed50[1] / m.ed50[0], 0.95, across=True))
