"""Models that are seen through an instrument: lifetimes, perfusion curves and spots.

Name some of `lifetimes`, `perfusion` and `spots` to run only those. The first needs `flim.npz`, a
fluorescence-lifetime image from pyTCSPC's sample data, in the folder that LEAFWISE_DATA names.
"""

import concurrent.futures
import ctypes
import functools
import os
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from harness import compiled, duration, once, race, rates, report, with_xla
from iminuit import Minuit

import leafwise as lw
from leafwise import shapes

jax.config.update("jax_enable_x64", True)


def first_call(case, function, most=None):
    """Time a call that has to compile, and give its result."""
    seconds, result = once(function)
    report(f"{case}, first call in seconds", duration(seconds), seconds, at_most=most)
    return result


def in_order(result, paths):
    """The values and errors of a fit that ran as native code, with a column for each path."""
    assert result.evaluator.startswith("native"), result.evaluator
    return [np.column_stack([x[path] for path in paths]) for x in (result.values, result.errors)]


def given(cost, counts):
    return lambda p: cost(p, counts)


class Lifetimes:
    """Two decays, wrapped round the laser's period and convolved with its response, on a floor."""

    SOUND = slice(10, 236)
    START = np.array([3.0, 10.0, 2.5, 0.4, 0.05])  # two heights, two lifetimes and the floor
    LOWER = np.array([0, 0, 1.0, 0.05, 1e-4])
    UPPER = np.array([np.inf, np.inf, 10.0, 1.0, np.inf])

    def __init__(self, path):
        data = np.load(path)
        self.time, counts = data["time"], data["counts"].reshape(-1, len(data["time"]))
        self.counts = counts[counts.sum(axis=1) > 60][:, self.SOUND].astype(float)
        self.period = len(self.time) * self.time[1]
        binned = data["response"].reshape(len(self.time), -1).sum(axis=1)
        self.response = binned / binned.sum()
        lags = np.flatnonzero(self.response)
        self.taps = self.response[lags[0] : lags[-1] + 1]
        # The times since the last pulse, for each bin that a sound one sees through the response.
        seen = np.arange(self.SOUND.start - lags[-1], self.SOUND.stop - lags[0])
        self.since = self.time[seen % len(self.time)]

    def likelihood(self, xp):
        def cost(p, counts):
            decays = p[0] * xp.exp(-self.since / p[2]) + p[1] * xp.exp(-self.since / p[3])
            mean = xp.convolve(decays, self.taps, "valid") + p[4]
            return xp.sum(mean - counts * xp.log(mean))

        return cost

    def with_leafwise(self, xp):
        bounds = {"": lw.Bounds(self.LOWER, self.UPPER)}
        cost = self.likelihood(xp)
        result = lw.minimize(cost, self.START, bounds, args=(self.counts,), in_axes=(None, 0))
        return in_order(result, [""])

    def with_shapes(self):
        """Nearly the same model. Its decays are continuous, and begin half a bin sooner."""
        response = shapes.Tabulated(self.time, self.response, 1.0, -self.time[1] / 2)
        decays = [shapes.Exponential(*self.START[[k, k + 2]]) for k in (0, 1)]
        seen = shapes.Convolved(decays, response, causal=True, period=self.period)
        paths = [f"seen.curve[{k}].{name}" for name in ("amplitude", "decay") for k in (0, 1)]
        paths.append("floor.coefficients")
        result = lw.fit_curve(
            {"seen": seen, "floor": shapes.Polynomial(0, self.START[4:])},
            self.time[self.SOUND],
            self.counts,
            noise="poisson",
            fixed="seen.response.shift",
            constraints=dict(zip(paths, map(lw.Bounds, self.LOWER, self.UPPER), strict=True)),
        )
        return in_order(result, paths)

    def with_iminuit(self, rows):
        cost, fits = self.likelihood(np), []
        for counts in self.counts[rows]:
            minuit = Minuit(given(cost, counts), self.START)
            minuit.errordef = Minuit.LIKELIHOOD
            minuit.limits = list(zip(self.LOWER, self.UPPER, strict=True))
            minuit.migrad().hesse()
            fits.append([minuit.values, minuit.errors])
        return np.moveaxis(np.array(fits), 1, 0)

    def costs(self, values, rows):
        return np.array(list(map(self.likelihood(np), values, self.counts[rows])))


def lifetimes():
    path = Path(os.environ.get("LEAFWISE_DATA", ""), "flim.npz")
    if not path.exists():
        print("lifetimes: not measured, for want of flim.npz in LEAFWISE_DATA")
        return
    image = Lifetimes(path)
    pixels = len(image.counts)
    some = np.arange(0, pixels, 13)
    others, other_errors = image.with_iminuit(some)
    ours = {
        "jnp.convolve": lambda: image.with_leafwise(jnp),
        "np.convolve": lambda: image.with_leafwise(np),
        "Convolved": image.with_shapes,
    }
    for name, fit in ours.items():
        values, errors = first_call(f"{pixels:,} lifetime pixels by {name}", fit)
        # With about a hundred counts some pixels have two minima, or a decay that has died.
        distances = np.abs(values[some] - others) / other_errors
        if name == "Convolved":  # whose heights are those of half a bin sooner
            assert np.mean(np.all(distances[:, 2:] < 0.1, axis=1)) > 0.75
        else:
            assert np.mean(np.all(distances < 0.1, axis=1)) > 0.8
            assert np.all(image.costs(values[some], some) < image.costs(others, some) + 1e-3)
            assert np.nanmedian(np.abs(errors[some] / other_errors - 1)) < 0.05
    *times, theirs = race(*ours.values(), lambda: image.with_iminuit(some), rounds=5)
    for name, seconds in zip(ours, times, strict=True):
        speeds = pixels / seconds, len(some) / theirs
        case = f"lifetime pixels by {name}, against iminuit"
        report(case, rates(*speeds), speeds[0] / speeds[1], at_least=80)
    measured = f"{duration(times[-1])} against {duration(times[0])}"
    report("Convolved, against jnp.convolve", measured, times[0] / times[-1], at_least=1)


MINUTES = np.arange(330) / 60
TOFTS_START = np.array([0.2, 0.5, 0.05, 0.11])  # transfer, washout, plasma share and delay


def tofts(xp):
    def residuals(p, arterial, tissue):
        plasma = xp.interp(MINUTES - p[3], MINUTES, arterial)
        leaked = xp.convolve(plasma, xp.exp(-p[1] * MINUTES))[: len(MINUTES)] * MINUTES[1]
        return p[0] * leaked + p[2] * plasma - tissue

    return residuals


def perfusion(rows=5000, few=150):
    rng, model = np.random.default_rng(0), tofts(np)
    since = np.maximum(MINUTES - 0.3, 0) / rng.uniform(0.08, 0.12, (rows, 1))
    inputs = 8 * since**2 * np.exp(-since) + (1 - np.exp(-since)) * np.exp(-0.17 * MINUTES)
    truth = TOFTS_START * rng.uniform(0.6, 1.4, (rows, 4))
    curves = rng.normal([model(*row, 0) for row in zip(truth, inputs, strict=True)], 0.005)

    def ours(count=few):
        data = inputs[:count], curves[:count]
        result = lw.fit(tofts(jnp), TOFTS_START, args=data, in_axes=(None, 0, 0))
        return result.values[""], result.errors[""]

    def theirs():
        fits = []
        for row in zip(inputs[:few], curves[:few], strict=True):
            fit = scipy.optimize.least_squares(model, TOFTS_START, method="lm", args=row)
            variances = np.diag(np.linalg.inv(fit.jac.T @ fit.jac)) * np.var(fit.fun, ddof=4)
            fits.append([fit.x, np.sqrt(variances)])
        return np.moveaxis(np.array(fits), 1, 0)

    others, other_errors = theirs()
    for how, fit, most in (("", ours, 5), (" by XLA", with_xla(ours), None)):
        values, errors = first_call(f"{few} Tofts curves{how}", fit, most)
        assert np.all(np.abs(values - others) < 0.05 * other_errors)
        # A delay of a whole number of samples is a corner, with other slopes on each side.
        samples = values[:, 3] / MINUTES[1]
        is_smooth = np.abs(samples - samples.round()) > 1e-3
        np.testing.assert_allclose(errors[is_smooth], other_errors[is_smooth], rtol=0.02)
    *times, loop = race(lambda: ours(rows), ours, with_xla(ours), theirs, rounds=5)
    cases = (rows, "", 30), (few, "", 30), (few, " by XLA", None)
    for (count, how, least), seconds in zip(cases, times, strict=True):
        speeds, case = (count / seconds, few / loop), f"{count:,} Tofts curves{how}, against SciPy"
        report(case, rates(*speeds), speeds[0] / speeds[1], at_least=least)


Y, X = np.mgrid[:5, :5].astype(float)


def spot(xp, p):
    volume, x, y, sigma, floor = p
    rate = 0.5 / sigma**2
    return volume * rate / np.pi * xp.exp(-rate * ((X - x) ** 2 + (Y - y) ** 2)) + floor


def spots_in_cpp():
    """A function that guesses and fits on every core, or None without g++."""
    if (library := compiled("poisson_spots.cc")) is None:
        return None
    library.fit.argtypes = [ctypes.c_long, *[np.ctypeslib.ndpointer(float, flags="C")] * 3]

    def fit(counts):
        values, errors = np.empty((2, len(counts), 5))
        parts = (np.array_split(x, 8 * os.cpu_count()) for x in (counts, values, errors))
        with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(lambda y, *found: library.fit(len(y), y, *found), *parts))
        return values, errors

    return fit


def by_moments(counts):
    """The start that the C++ fit takes."""
    flat = counts.reshape(len(counts), -1)
    powers = np.stack([X**0, X, Y, X**2 + Y**2]).reshape(4, -1)
    floor = np.maximum(flat.min(axis=1), 0.5)
    volume, *sums = powers @ flat.T - powers.sum(axis=1)[:, None] * floor
    x, y, square = sums / volume
    return np.stack([volume, x, y, np.sqrt((square - x * x - y * y) / 2), floor], axis=1)


def spots_by_hand(counts):
    def cost(p, counts):
        mean = spot(jnp, p)
        return jnp.sum(mean - counts * jnp.log(mean))

    bounds = {"": lw.Bounds(np.array([0, -np.inf, -np.inf, 0.1, 0]))}
    result = lw.minimize(cost, by_moments(counts), bounds, args=(counts,), in_axes=(0, 0))
    return result.values[""], result.errors[""]


def spots_by_shapes(counts):
    result = lw.fit_curve(
        {"spot": shapes.Gaussian2D(angle=0.0), "floor": shapes.Polynomial(0)},
        (X, Y),
        counts,
        noise="poisson",
        fixed="spot.angle",
        tied={"spot.sigma_y": "spot.sigma_x"},
        axis=(1, 2),
    )
    return in_order(
        result, ["spot.volume", "spot.x", "spot.y", "spot.sigma_x", "floor.coefficients"]
    )


def cramer_rao(truth):
    """The least variance of each value, for each spot."""
    slopes = jax.vmap(jax.jacfwd(lambda p: 2 * jnp.sqrt(spot(jnp, p)).ravel()))(truth)
    return np.einsum("kii->ki", np.linalg.inv(slopes.mT @ slopes))


def spots(rows=1_000_000, checked=50_000):
    rng = np.random.default_rng(0)
    truth = rng.uniform([800, 1.5, 1.5, 0.8, 15], [1200, 2.5, 2.5, 1.0, 25], (rows, 5))
    counts = rng.poisson(spot(np, truth.T[..., None, None])).astype(float)
    ours, peer = {"by hand": spots_by_hand, "by Gaussian2D": spots_by_shapes}, spots_in_cpp()
    some, least = counts[:checked], cramer_rao(truth[:checked])[:, 1:3]
    for name, fit in ours.items():
        values, errors = first_call(f"{checked:,} spots {name}", functools.partial(fit, some))
        ratio = np.sqrt(np.mean((values - truth[:checked])[:, 1:3] ** 2 / least))
        case = f"spots {name}, scatter over the Cramér-Rao bound"
        report(case, f"{np.sqrt(least.mean()):.3f} pixels at best", ratio, at_most=1.02)
        if peer:
            others, other_errors = peer(some)
            assert np.all(np.abs(values - others) < 0.01 * other_errors)
            np.testing.assert_allclose(errors, other_errors, rtol=0.01)
    fits = [*ours.values(), *[peer] * bool(peer)]
    times = race(*(functools.partial(fit, counts) for fit in fits), rounds=2)
    for name, seconds in zip(ours, times, strict=False):
        case, speed = f"{rows:,} spots {name}", rows / seconds
        report(f"{case}, over 500,000 a second", f"{speed:,.0f} fits/s", speed / 5e5, at_least=1)
        if peer:
            report(f"{case}, against C++", rates(speed, rows / times[-1]), times[-1] / seconds)
    if not peer:
        print("spots against C++: not measured, for want of g++")


if __name__ == "__main__":
    warnings.simplefilter("ignore", lw.LeafwiseWarning)  # of pixels that have only one decay
    for run in (perfusion, lifetimes, spots):
        if run.__name__ in sys.argv[1:] or not sys.argv[1:]:
            run()
