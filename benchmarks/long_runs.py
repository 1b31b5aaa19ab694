"""What `where`, limits for each row and `checkpoint` cost, against the same fits without them."""

import tempfile

import numpy as np
from harness import duration, race, report
from peaks import ONE, TWO

import leafwise as lw
from leafwise import shapes

ROWS = 200_000


def checkpointed(fit):
    with tempfile.TemporaryDirectory() as folder:
        return fit(checkpoint=folder)


def compare(name, fit, plain, other, **target):
    np.testing.assert_allclose(np.nansum(fit().cost), np.nansum(plain().cost), rtol=1e-6)
    ours, theirs = race(lambda: fit().cost, lambda: plain().cost, rounds=5)
    report(
        f"{name}, over {other}",
        f"{duration(ours)} against {duration(theirs)}",
        ours / theirs,
        **target,
    )


def run(name, fit, data):
    where = np.random.default_rng(0).random(len(data)) < 0.25
    chosen = data[where]
    compare(
        f"{name}: where", lambda: fit(data, where=where), lambda: fit(chosen), "those rows alone"
    )
    compare(
        f"{name}: checkpoint",
        lambda: checkpointed(lambda **options: fit(data, **options)),
        lambda: fit(data),
        "none",
        at_most=1.05,
    )


if __name__ == "__main__":
    two, one = TWO.data(ROWS), ONE.data(ROWS)
    run("Two peaks", TWO.leafwise, two)
    run("One peak", ONE.leafwise, one)
    curve = [shapes.Gaussian(), shapes.Polynomial(0)]
    run("One guessed peak", lambda y, **options: lw.fit_curve(curve, ONE.x, y, **options), one)
    lower = TWO.start - 5
    compare(
        "Two peaks: limits for each row",
        lambda: TWO.leafwise(two, {"": lw.Bounds(np.tile(lower, (ROWS, 1)))}),
        lambda: TWO.leafwise(two, {"": lw.Bounds(lower)}),
        "common ones",
    )
