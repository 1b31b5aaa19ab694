"""How often a fit with no starting values reaches the minimum that a start at the truth reaches.

There are 25 seeded problems of each of 20 kinds. A third have x descending, and a third shuffled.
The weakest feature is 5 to 50 times the noise. lmfit is given each component's own `guess`, the
background first and then the feature on what that leaves, with the sign of a dip. It has no guess
for two components of one kind.
"""

import warnings
from functools import partial

import jax
import numpy as np
from harness import duration, once, race, report

import leafwise as lw
from leafwise import shapes

jax.config.update("jax_enable_x64", True)

POINTS, EACH = 200, 25
SAME = 0.01
"""Minima whose chi-squares are this close are the same."""

FWHM = 2.3548
PEAKS = {
    "Gaussian": lambda rng, c, w: shapes.Gaussian(1.0, c, w / FWHM),
    "Lorentzian": lambda rng, c, w: shapes.Lorentzian(1.0, c, w / 2),
    "Voigt": lambda rng, c, w: shapes.Voigt(1.0, c, *(w * rng.uniform(0.12, 0.35, 2))),
    "PseudoVoigt": lambda rng, c, w: shapes.PseudoVoigt(1.0, c, w, rng.uniform(0.1, 0.9)),
    "ExpGaussian": lambda rng, c, w: shapes.ExpGaussian(
        1.0, c, w * rng.uniform(0.15, 0.3), rng.uniform(0.8, 2) / w
    ),
}


def between(rng, low, high):
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def size(rng, dips=0.3):
    """Of a feature, in units of the noise."""
    return between(rng, 5, 50) * (-1 if rng.random() < dips else 1)


def peak(rng, kind, center, width, height):
    unit = PEAKS[kind](rng, center, width)
    return lw.replace(unit, {"area": float(height / unit.height)})


def line(rng, x):
    slope = rng.normal(0, 20) / np.ptp(x)
    return shapes.Polynomial(1, [rng.normal(0, 30) - slope * x.mean(), slope])


def level(rng):
    return shapes.Polynomial(0, [rng.normal(0, 30)])


def axis(rng):
    return rng.uniform(-2, 5) * (span := between(rng, 0.1, 1000)) + np.linspace(0, span, POINTS)


def somewhere(rng, kind, x, dips=0.3):
    center, width = x[0] + np.ptp(x) * rng.uniform(0.2, 0.8), np.ptp(x) * between(rng, 0.02, 0.15)
    return peak(rng, kind, center, width, size(rng, dips))


def one_peak(kind, rng):
    return (x := axis(rng)), [line(rng, x), somewhere(rng, kind, x)]


def several_peaks(kind, count, rng):
    x = axis(rng)
    places = (np.arange(count) + rng.uniform(0.25, 0.75, count)) / count * 0.8 + 0.1
    widths = [np.ptp(x) * between(rng, 0.02, 0.2 / count) for _ in places]
    each = zip(x[0] + np.ptp(x) * places, widths, strict=True)
    return x, [line(rng, x), *(peak(rng, kind, c, w, size(rng)) for c, w in each)]


def overlapping(kind, rng):
    x = axis(rng)
    width, center = np.ptp(x) * between(rng, 0.04, 0.1), x[0] + np.ptp(x) * rng.uniform(0.3, 0.6)
    centers = center, center + width * rng.uniform(0.7, 1.5)
    pair = (peak(rng, kind, c, width * rng.uniform(0.7, 1.3), size(rng, 0)) for c in centers)
    return x, [line(rng, x), *pair]


def faint_line(rng):
    x = np.linspace(6450, 6650, POINTS)
    return x, [line(rng, x), somewhere(rng, "Gaussian", x)]


def decays(count, rng):
    x = np.linspace(0, span := between(rng, 1e-3, 1e3), POINTS)
    slow = span * between(rng, 0.15, 0.5)
    times = [slow, slow / between(rng, 4, 12)][:count]
    return x, [level(rng)] * (count == 1) + [shapes.Exponential(size(rng, 0), t) for t in times]


def power_law(rng):
    x, exponent = np.geomspace(1, 100, POINTS) * between(rng, 0.01, 100), rng.uniform(-3, 3)
    return x, [shapes.PowerLaw(size(rng, 0) / np.max(x**exponent), exponent)]


def step(rng):
    x = axis(rng)
    center, width = x[0] + np.ptp(x) * rng.uniform(0.2, 0.8), np.ptp(x) * between(rng, 0.005, 0.08)
    return x, [level(rng), shapes.Logistic(size(rng), center, width)]


def sines(count, is_uneven, rng):
    x = 2_459_000 + np.sort(rng.uniform(0, 300, POINTS)) if is_uneven else axis(rng)
    cycles = between(rng, 2, 25) * np.array([1, rng.uniform(1.6, 3)])[:count]
    waves = (shapes.Sine(size(rng, 0), n / np.ptp(x), rng.uniform(-3, 3)) for n in cycles)
    return x, [level(rng), *waves]


def cubic(rng):
    return np.linspace(-1, 2, POINTS), [shapes.Polynomial(3, [size(rng) for _ in range(4)])]


def peak_on_decay(rng):
    x = np.linspace(0, span := between(rng, 1, 1000), POINTS)
    background = shapes.Exponential(3 * size(rng, 0), span * between(rng, 0.15, 0.6))
    return x, [background, somewhere(rng, "Gaussian", x)]


def peak_on_power_law(rng):
    x, exponent = np.linspace(1, 6, POINTS) * between(rng, 0.1, 100), rng.uniform(-2.5, -0.5)
    background = shapes.PowerLaw(3 * size(rng, 0) / x[0] ** exponent, exponent)
    return x, [background, somewhere(rng, "Lorentzian", x)]


KINDS = {f"{kind} on a slope": partial(one_peak, kind) for kind in PEAKS} | {
    "three Gaussians and dips": partial(several_peaks, "Gaussian", 3),
    "four Lorentzians and dips": partial(several_peaks, "Lorentzian", 4),
    "two overlapping Gaussians": partial(overlapping, "Gaussian"),
    "two overlapping PseudoVoigts": partial(overlapping, "PseudoVoigt"),
    "a line of 1e-17 near 6,500": faint_line,
    "a decay to a level": partial(decays, 1),
    "two decays": partial(decays, 2),
    "a power law": power_law,
    "a step": step,
    "a sine": partial(sines, 1, False),
    "a sine on uneven Julian dates": partial(sines, 1, True),
    "two sines on uneven Julian dates": partial(sines, 2, True),
    "a cubic": cubic,
    "a Gaussian on a decay": peak_on_decay,
    "a Lorentzian on a power law": peak_on_power_law,
}


def blank(shape):
    return shapes.Polynomial(shape.degree) if hasattr(shape, "degree") else type(shape)()


def problems(name, count=EACH, seed=0):
    """x, y, the noise, and each row's true curve."""
    rng = np.random.default_rng([seed, list(KINDS).index(name)])
    noise, rows = 1e-18 if "1e-17" in name else 1.0, []
    for i in range(count):
        x, truth = KINDS[name](rng)
        truth = [lw.replace(s, {s.linear: noise * getattr(s, s.linear)}) for s in truth]
        x = (x, x[::-1], rng.permutation(x))[i % 3]
        rows.append((x, sum(s(x) for s in truth) + rng.normal(0, noise, POINTS), truth))
    x, y, truths = zip(*rows, strict=True)
    return np.array(x), np.array(y), noise, truths


def with_hint(shape, rng):
    """Blank, but for the centre of a peak, which is off by up to 0.4 of its full width."""
    if type(shape).__name__ not in PEAKS:
        return blank(shape)
    misses = rng.uniform(-0.4, 0.4, shape.center.shape)
    return type(shape)(center=shape.center + misses * shape.fwhm)


def chi_squares(x, y, noise, truths, hinted=False):
    """Those reached from the truth and from our guess."""
    stacked = jax.tree.map(lambda *leaves: np.array(leaves), *truths)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", lw.LeafwiseWarning)
        start = partial(with_hint, rng=np.random.default_rng(0)) if hinted else blank
        curves = stacked, [start(shape) for shape in stacked]
        return [lw.fit_curve(curve, x, y, sigma=noise).cost for curve in curves]


def with_lmfit(x, y, noise, truth):
    from lmfit import models

    if len({type(shape) for shape in truth}) < len(truth):
        return None
    renamed = {"ExpGaussian": "ExponentialGaussian", "Logistic": "Step"}
    total, params, left = None, None, y
    try:
        for i, shape in enumerate(truth):
            name = type(shape).__name__
            options = {"Polynomial": {"degree": getattr(shape, "degree", 0)}}
            options["Logistic"] = {"form": "logistic"}
            part = getattr(models, f"{renamed.get(name, name)}Model")
            part = part(prefix=f"m{i}_", **options.get(name, {}))
            sign = {"negative": shape.area < 0} if name in PEAKS else {}
            own = part.guess(left, x=x, **sign)
            if name == "Voigt":
                own[f"m{i}_gamma"].set(value=own[f"m{i}_sigma"].value, vary=True, expr="", min=0)
            left = left - part.eval(own, x=x)
            total, params = (part, own) if total is None else (total + part, params + own)
        return total.fit(y, params, x=x, weights=np.full(POINTS, 1 / noise), max_nfev=2000).chisqr
    except (ValueError, TypeError):  # its model gave NaN, or its guess failed
        return np.inf


def cost_of_guessing(name, count, at_most=None):
    """The time of a whole call with no starts, over that of one that starts at the truth."""
    x, y, noise, (truth,) = problems(name, 1)
    y = sum(s(x[0]) for s in truth) + np.random.default_rng(1).normal(0, noise, (count, POINTS))
    y, curve = y if count > 1 else y[0], [blank(shape) for shape in truth]
    run = partial(lw.fit_curve, x=x[0], y=y, sigma=noise, progress=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", lw.LeafwiseWarning)
        assert np.mean(run(curve).cost <= run(truth).cost + SAME) > 0.99
        guessed, given = race(lambda: run(curve).cost, lambda: run(truth).cost, rounds=5)
    case, measured = f"{count:,} of {name}", f"{duration(guessed)} / {duration(given)}"
    report(f"guessed / given, {case}", measured, guessed / given, at_most=at_most)


def time_for_lines(count):
    """Seconds to guess and fit one spectrum of lines, two of which are blended."""
    rng, x = np.random.default_rng(0), np.linspace(0, 300, 1800)
    centers = (np.arange(count) + 0.5) * 300 / count
    centers[1] = centers[0] + 2.5
    truth = [shapes.Gaussian(rng.uniform(5, 10), center, 1.0) for center in centers]
    y = rng.normal(sum(line(x) for line in truth), 0.1)
    run = partial(lw.fit_curve, x=x, y=y, sigma=0.1, progress=False)
    least = run(truth).cost
    seconds, cost = once(lambda: run([shapes.Gaussian()] * count).cost)
    assert cost <= least + SAME
    return seconds


def growth_with_shapes(fewer=8, more=30):
    short, long = time_for_lines(fewer), time_for_lines(more)
    power = np.log(long / short) / np.log(more / fewer)
    case = f"time as a power of the shapes, {more} lines / {fewer}"
    report(case, f"{duration(long)} / {duration(short)}", power, at_most=2)


if __name__ == "__main__":
    ours, theirs, ours_there, hinted = [], [], [], []
    for name in KINDS:
        x, y, noise, truths = problems(name)
        best, found = chi_squares(x, y, noise, truths)
        ours += (reached := list(found <= best + SAME))
        if any(type(shape).__name__ in PEAKS for shape in truths[0]):
            hinted += list(chi_squares(x, y, noise, truths, hinted=True)[1] <= best + SAME)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            other = [with_lmfit(a, b, noise, t) for a, b, t in zip(x, y, truths, strict=True)]
        said = "no guess"
        if other[0] is not None:
            theirs += list(other <= best + SAME)
            ours_there += reached
            said = sum(theirs[-EACH:])
        print(f"{name:<36} of {EACH}: leafwise {sum(reached)}, lmfit {said}", flush=True)
    report("reached, %", f"{sum(ours)} of {len(ours)}", 100 * np.mean(ours), at_least=97)
    report("with rough centres, %", f"{sum(hinted)} of {len(hinted)}", 100 * np.mean(hinted))
    print(
        f"Of the {len(theirs)} that lmfit guesses: leafwise {sum(ours_there)}, lmfit {sum(theirs)}"
    )
    targets = {"Gaussian on a slope": 2, "three Gaussians and dips": 8}
    for name in (*targets, "two decays", "a sine"):
        cost_of_guessing(name, 1)
        cost_of_guessing(name, 2000, targets.get(name))
    growth_with_shapes()
