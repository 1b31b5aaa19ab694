"""How often default settings reach the best minimum, against curve_fit and lmfit.

A run reaches it if its chi-square is within `SAME` of the lowest that anything found. A success is
false if SciPy, carrying on from there with tight tolerances, lowers the chi-square by `FALL`.
"""

import collections
import contextlib
import sys
import warnings
import zlib

import everyday
import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

import leafwise as lw

KINDS = ("near", "ten times off", "all ones", "on a bound")
SAME, FALL = 0.1, 1.0


class Run:
    """One model with seeded data, and a start of one kind."""

    def __init__(self, model, kind, seed):
        rng = np.random.default_rng([zlib.crc32(model.name.encode()), KINDS.index(kind), seed])
        self.model, self.kind, self.seed, truth = model, kind, seed, np.array(model.truth)
        clean = model.curve(np, model.x, *truth)
        self.sigma = model.noise * np.abs(clean).max()
        self.y = clean + rng.normal(0, self.sigma, clean.shape)
        self.lower = np.full(len(truth), -np.inf)
        # A position is known to a share of the range of x, not of its own size.
        span = np.ptp(model.x)
        is_position = (model.x.min() < truth) & (truth < model.x.max()) & (np.abs(truth) > span)
        size = np.where(is_position, span / 4, np.abs(truth))
        self.start = truth + size * rng.uniform(-0.2, 0.2, len(truth))
        if kind == "ten times off":
            off = rng.permutation(np.flatnonzero(~is_position))[: max(1, len(truth) // 2)]
            self.start[off] *= 10.0 ** rng.choice([-1, 1], len(off))
        elif kind == "all ones":
            self.start[:] = 1
        elif kind == "on a bound":
            self.lower[list(model.positive)] = 0
            self.start[model.positive[seed % len(model.positive)]] = 0

    def residuals(self, p):
        return (self.model.curve(np, self.model.x, *p) - self.y) / self.sigma

    def chi_square(self, p):
        return np.nan_to_num(np.sum(self.residuals(np.asarray(p)) ** 2), nan=np.inf, posinf=np.inf)

    def polished(self, p):
        """The chi-square that SciPy gets to from here, and from a hair's breadth away."""
        lowest, hair = self.chi_square(p), 1e-6 * np.sin(np.arange(1.0, len(p) + 1))
        for start in (p, np.maximum(p * (1 + hair), self.lower)):
            unit = np.where(start == 0, np.abs(self.model.truth), np.abs(start))
            with contextlib.suppress(ValueError, np.linalg.LinAlgError):
                found = optimize.least_squares(
                    lambda q, unit=unit: self.residuals(q * unit),
                    start / unit,
                    bounds=(self.lower, np.inf),
                    max_nfev=100,
                    ftol=1e-12,
                    xtol=1e-12,
                    gtol=None,
                )
                lowest = min(lowest, 2 * found.cost)
        return lowest

    def leafwise(self):
        def residuals(p, x, y):
            return self.model.curve(jnp, x, *p) - y

        free = {"": lw.Bounds(self.lower)} if self.kind == "on a bound" else None
        result = lw.fit(residuals, self.start, free, args=(self.model.x, self.y))
        return result.values[""], result.success

    def curve_fit(self):
        def curve(x, *p):
            return self.model.curve(np, x, *p)

        bounds = self.lower, np.inf
        return optimize.curve_fit(curve, self.model.x, self.y, self.start, bounds=bounds)[0], True

    def lmfit(self):
        import lmfit

        def residuals(params):
            return self.sigma * self.residuals(np.array(list(params.valuesdict().values())))

        params = lmfit.Parameters()
        for i, (value, lower) in enumerate(zip(self.start, self.lower, strict=True)):
            params.add(f"p{i}", value, min=lower)
        found = lmfit.minimize(residuals, params)
        return np.array(list(found.params.valuesdict().values())), found.success


def outcomes(run, fitters):
    """For each fitter, whether it reached the best minimum, and whether its success was false."""
    ends = {}
    for name in fitters:
        try:
            ends[name] = getattr(run, name)()
        except (ValueError, RuntimeError):
            ends[name] = np.full(len(run.start), np.nan), False
    costs = {name: run.chi_square(p) for name, (p, _) in ends.items()}
    best = min(run.polished(np.array(run.model.truth)), *costs.values())
    return {
        name: (
            costs[name] <= best + SAME,
            success and costs[name] > best + FALL and run.polished(p) < costs[name] - FALL,
        )
        for name, (p, success) in ends.items()
    }


def survey(models, seeds, fitters=("leafwise", "curve_fit", "lmfit")):
    """Yields each run with its outcomes."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        runs = [Run(model, kind, seed) for model in models for kind in KINDS for seed in seeds]
        found = [(run, outcomes(run, fitters)) for run in runs]
    return found


def summarise(label, found):
    print(f"{label}: share that reach the best minimum (false successes)")
    for kind in (*KINDS, "overall"):
        chosen = [result for run, result in found if kind in (run.kind, "overall")]
        totals = {name: np.sum([result[name] for result in chosen], axis=0) for name in chosen[0]}
        cells = [f"{n} {best / len(chosen):6.1%} ({false})" for n, (best, false) in totals.items()]
        best, false = totals.pop("leafwise")
        is_met = not false and all(best >= peer for peer, _ in totals.values())
        print(
            f"  {kind:14} {len(chosen):4} runs  {'  '.join(cells)}  {'met' if is_met else 'MISSED'}"
        )
    behind = collections.Counter(
        f"{run.model.name}, {run.kind}"
        for run, result in found
        if result["leafwise"][1] or any(best > result["leafwise"][0] for best, _ in result.values())
    )
    print(
        "  behind a peer, or false:", "; ".join(f"{k} ({n})" for k, n in behind.items()) or "none"
    )


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    seeds = range(int(sys.argv[1]) if sys.argv[1:] else 8)
    halves = [survey(models, seeds) for models in (everyday.FIRST_HALF, everyday.SECOND_HALF)]
    summarise("First half", halves[0])
    summarise("Second half", halves[1])
    summarise("All", halves[0] + halves[1])
