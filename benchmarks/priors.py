"""A batch with Normal priors, against the same batch without them."""

import jax
import jax.numpy as jnp
import numpy as np
from harness import race, report

import leafwise as lw

jax.config.update("jax_enable_x64", True)

ROWS = 100_000
X = np.linspace(-5, 5, 64)
START = {"height": 25.0, "center": 0.2, "width": 1.2, "floor": 2.0}
PRIORS = {
    "height": lw.Normal(30.0, 3.0),
    "center": lw.Normal(0.0, 0.3),
    "width": lw.Normal(1.0, 0.1),
    "floor": lw.Normal(3.0, 1.0),
}
"""The data say more than these do, so that they spare the solver no steps."""


def curve(xp, m):
    return m["height"] * xp.exp(-0.5 * ((X - m["center"]) / m["width"]) ** 2) + m["floor"]


def residuals(m, y):
    return curve(jnp, m) - y


def fitted(y, priors, scale_errors):
    options = {"priors": priors, "scale_errors": scale_errors}
    result = lw.fit(residuals, START, args=(y,), in_axes=(None, 0), **options)
    assert result.success.all()
    return result.values, result.errors


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    truth = {name: rng.normal(p.mean, p.sigma, (ROWS, 1)) for name, p in PRIORS.items()}
    y = curve(np, truth) + rng.normal(size=(ROWS, len(X)))
    for scale_errors, noise in ((True, "estimated"), (False, "known")):
        values, errors = fitted(y, PRIORS, scale_errors)
        pulls = (values["width"] - truth["width"][:, 0]) / errors["width"]
        assert abs(pulls.std() - 1) < 0.03
        ours, plain = race(*(lambda p=p, s=scale_errors: fitted(y, p, s) for p in (PRIORS, None)))
        case = f"{ROWS:,} peaks with four priors, {noise} noise"
        report(case, f"{ours:.3f} s against {plain:.3f} s", ours / plain, at_most=1.2)
