"""Coverage under every noise, from 6 to 400 points, on and off a bound, with and without a prior.

Each cell has 3,000 simulations of a decay on a level, which gives 68% a standard error of 0.85
points. The level has a bound at 0, and its truth is there or well above. A prior is on the height,
about as wide as the data's own error, and each simulation draws its height from it. The intervals
are those of `to_pandas`, and one that is missing does not cover.

- batch: one fit for each simulation. With the fewest points, the rate is also profiled.
- shared: the simulations are the rows of one fit, with one rate and one noise. Each row's own
  entries are counted, since the shared ones have only one interval.
- single: a simulation of the batch is fitted alone, and must have the same intervals.

An entry that is over 3 points off is excused if most reports, of the first 12, warn of it by name.
Otherwise it is "wide" if it covers too often, as when the truth is on a bound, or else "MISSED".
"""

import itertools
import warnings

import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

import leafwise as lw
from leafwise import shapes

COUNT, POINTS, LEVELS, ALLOWED, REPORTS = 3000, (6, 30, 400), (0.6827, 0.95), 3, 12
HEIGHT, RATE, LEVEL = 200.0, 1.0, 60.0
CURVE = shapes.Function(
    lambda x, height, rate, level: height * jnp.exp(-rate * x) + level,
    height=HEIGHT,
    rate=RATE,
    level=10.0,
)


def red_matrix(x):
    return 4 * np.exp(-abs(x - x[:, None]) / 0.15) + 4 * np.eye(x.size)


def red_noise(rng, x, mean):
    return mean + rng.normal(size=mean.shape) @ np.linalg.cholesky(red_matrix(x)).T


def student(y, curve):
    return stats.t.logpdf(y, 8, curve, 3)


def with_sigma(rng, x, mean):
    sigma = rng.uniform(1.5, 4, x.size)
    return x, rng.normal(mean, sigma), {"sigma": sigma}


NOISES = {
    "scatter": lambda rng, x, mean: (x, rng.normal(mean, 3), {}),
    "sigma": with_sigma,
    "covariance": lambda rng, x, mean: (x, red_noise(rng, x, mean), {"covariance": red_matrix(x)}),
    "x_sigma": lambda rng, x, mean: (
        rng.normal(x, 0.02, mean.shape),
        rng.normal(mean, 3),
        {"sigma": 3.0, "x_sigma": 0.02},
    ),
    "poisson": lambda rng, x, mean: (x, rng.poisson(mean), {"noise": "poisson"}),
    "huber": lambda rng, x, mean: (
        x,
        mean + 3 * rng.standard_t(4, mean.shape),
        {"loss": "huber", "loss_scale": 4.0},
    ),
    "log_prob": lambda rng, x, mean: (
        x,
        mean + 3 * rng.standard_t(8, mean.shape),
        {"noise": student},
    ),
    "proportional": lambda rng, x, mean: (
        x,
        rng.normal(mean, 0.03 * mean),
        {"noise": "proportional"},
    ),
    "combined": lambda rng, x, mean: (
        x,
        rng.normal(mean, np.hypot(2, 0.03 * mean)),
        {"noise": "combined"},
    ),
    "red": lambda rng, x, mean: (x, red_noise(rng, x, mean), {"noise": "red"}),
}
"""From the true curves to x, y, and what `fit_curve` is told."""


def fitted(x, y, options):
    return lw.fit_curve(CURVE, x, y, constraints={"level": lw.Bounds(0)}, progress=False, **options)


def rates(table, name, truth):
    return 100 * np.mean((table[f"{name} lower"] <= truth) & (truth <= table[f"{name} upper"]))


def is_warned_of(name, results):
    def warns(result):
        return repr(name) in str(result).partition("Warning")[2]

    return np.mean([warns(result) for result in results]) > 0.5


def verdict(found, results):
    """From the percentage of each entry at each level: the worst of them, and what it means."""
    off = {key: abs(rate - 100 * key[1]) for key, rate in found.items()}
    beyond = {name for (name, _), miss in off.items() if miss > ALLOWED}
    silent = {name for name in beyond if not is_warned_of(name, results)}
    name, level = max((key for key in off if key[0] in silent or not silent), key=off.get)
    is_short = any(k in silent and 100 * p - rate > ALLOWED for (k, p), rate in found.items())
    word = "MISSED" if is_short else "wide" if silent else "warned" if beyond else "met"
    return word, f"{name} {found[name, level]:.1f}/{level:.0%} {word}"


def cell(noise, points, level, prior_width, is_shared):
    """The verdict for each kind of interval, and the median error of the height."""
    rng = np.random.default_rng([list(NOISES).index(noise), points, int(level), is_shared])
    x = np.linspace(0, 4, points)
    truth = {"height": rng.normal(HEIGHT, prior_width, COUNT), "rate": RATE, "level": level}
    x, y, options = NOISES[noise](rng, x, truth["height"][:, None] * np.exp(-RATE * x) + level)
    if prior_width:
        options["priors"] = {"height": lw.Normal(HEIGHT, prior_width)}
    if is_shared:
        options["shared"] = ["rate"] + ["noise"] * (noise in ("proportional", "combined", "red"))
        del truth["rate"]
    result = fitted(x, y, options)
    some = [result] if is_shared else list(result[:REPORTS])
    tables = {p: result.to_pandas(p) for p in LEVELS}
    found = {(k, p): rates(tables[p], k, v) for k, v in truth.items() for p in LEVELS}
    verdicts = {"shared" if is_shared else "batch": verdict(found, some)}
    if points == POINTS[0] and not is_shared:
        alone = fitted(x[0] if x.ndim > 1 else x, y[0], options).to_pandas(0.95).loc[list(truth)]
        ends = tables[0.95].loc[0, [f"{name} upper" for name in truth]].astype(float)
        is_same = np.allclose(alone.upper, ends, rtol=1e-3, equal_nan=True)
        verdicts["single"] = ("met", "same") if is_same else ("MISSED", "differs MISSED")
        if noise != "huber":
            lower, upper = result.profile("rate", 0.95)
            rate = 100 * np.mean((lower <= RATE) & (upper >= RATE))
            verdicts["profile"] = verdict({("rate", 0.95): rate}, some)
    return verdicts, float(np.nanmedian(result.errors["height"]))


def print_table(noises=NOISES, sizes=POINTS):
    """Print a line for each case, and count the verdicts."""
    words = []
    for noise, points, level in itertools.product(noises, sizes, (LEVEL, 0.0)):
        width = 0.0
        for prior in ("no prior", "prior"):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", lw.LeafwiseWarning)
                shared, _ = cell(noise, points, level, width, is_shared=True)
                batch, width = cell(noise, points, level, width, is_shared=False)
            words += [word for word, _ in (batch | shared).values()]
            cells = "  ".join(f"{kind}: {said:<23}" for kind, (_, said) in (shared | batch).items())
            print(
                f"{noise:<13}{points:>4} {'off' if level else 'on':<4}{prior:<9}{cells}", flush=True
            )
    print(", ".join(f"{words.count(word)} {word}" for word in ("met", "warned", "wide", "MISSED")))
