"""Two problems whose rows each read a few of many shared entries, and leave a common freedom."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy import optimize, sparse

import leafwise as lw


class Calibration(NamedTuple):
    """`misfit(xp, model, which, *data)` works for one row or all. Each row has its own `own`."""

    misfit: Callable
    shared: dict
    own: np.ndarray
    args: tuple

    def residuals(self, m, *args):
        return self.misfit(jnp, m, *args)

    def by_leafwise(self, params=None, **options):
        in_axes = dict.fromkeys(self.shared) | {"own": 0}, *(0 for _ in self.args)
        options = {"args": self.args, "in_axes": in_axes, "shared": list(self.shared)} | options
        return lw.fit(self.residuals, self.shared | {"own": self.own}, params, **options)

    def by_scipy(self):
        start = self.shared | {"own": self.own}
        ends = np.cumsum([x.size for x in start.values()])

        def model(vector):
            parts = zip(start.items(), np.split(vector, ends[:-1]), strict=True)
            return {name: part.reshape(like.shape) for (name, like), part in parts}

        # Each observation reads what its instrument has of the shared entries, and its row's own.
        numbers, which = model(np.arange(ends[-1])), self.args[0]
        reads = [numbers[name][which].reshape(which.size, -1) for name in self.shared]
        reads = np.hstack([*reads, numbers["own"].repeat(which.shape[1], axis=0)])
        reads = reads.repeat(self.args[-1].size // which.size, axis=0)
        pattern = sparse.coo_array(
            (np.ones(reads.size), (np.indices(reads.shape)[0].ravel(), reads.ravel()))
        )
        return optimize.least_squares(
            lambda vector: self.misfit(np, model(vector), *self.args).ravel(),
            np.concatenate([x.ravel() for x in start.values()]),
            jac_sparsity=pattern,
            x_scale="jac",
        )


def _photometry(xp, m, which, air, seen):
    return m["own"] * m["gain"][which] * xp.exp(-m["k"][which] * air) - seen


def stars(count, detectors):
    """Each is seen by five detectors. A factor between the gains and the fluxes is free."""
    rng = np.random.default_rng(0)
    which, air = rng.integers(detectors, size=(count, 5)), rng.uniform(1, 2, (count, 5))
    truth = {
        "gain": rng.uniform(0.5, 2, detectors),
        "k": rng.uniform(0.1, 0.3, detectors),
        "own": rng.uniform(1, 10, (count, 1)),
    }
    seen = rng.normal(_photometry(np, truth, which, air, 0), 0.05)
    shared = {"gain": np.ones(detectors), "k": np.full(detectors, 0.1)}
    return Calibration(_photometry, shared, np.ones((count, 1)), (which, air, seen))


def _reprojection(xp, m, which, pixels):
    """A camera is a rotation vector, a translation, a focal length and two radial distortions."""
    camera, point = m["cameras"][which], m["own"][..., None, :]
    angle = xp.linalg.norm(camera[..., :3], axis=-1, keepdims=True)
    axis, cos = camera[..., :3] / angle, xp.cos(angle)
    along = (axis * point).sum(axis=-1, keepdims=True) * axis
    turned = cos * point + xp.sin(angle) * xp.cross(axis, point) + (1 - cos) * along
    moved = turned + camera[..., 3:6]
    image = moved[..., :2] / moved[..., 2:]
    square = (image * image).sum(axis=-1, keepdims=True)
    return (
        camera[..., 6:7] * (1 + square * (camera[..., 7:8] + square * camera[..., 8:])) * image
        - pixels
    )


def bundle(points, cameras, views=4):
    """A bundle adjustment. The scene's position, orientation and size are free."""
    rng = np.random.default_rng(0)
    which = rng.random((points, cameras)).argsort(axis=1)[:, :views]
    typical, spread = np.array(
        [[0, 0, 0, 0, 0, 6, 800, -0.1, 0], [0.6] * 3 + [0.5] * 3 + [40, 0.02, 0.01]]
    )
    truth = {
        "cameras": rng.normal(typical, spread, (cameras, 9)),
        "own": rng.uniform(-1.5, 1.5, (points, 3)),
    }
    pixels = rng.normal(_reprojection(np, truth, which, 0), 0.5)
    shared = {"cameras": rng.normal(truth["cameras"], spread / 20)}
    return Calibration(_reprojection, shared, rng.normal(truth["own"], 0.05), (which, pixels))
