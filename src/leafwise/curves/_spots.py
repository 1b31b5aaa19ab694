"""A Gaussian over a plane."""

import math
from typing import Any, ClassVar

import numpy as np

from leafwise.curves._features import Floats
from leafwise.curves._profiles import Values, namespace
from leafwise.curves._shapes import OF_X, OF_Y, Domain, Fields, Units, ready
from leafwise.errors import LeafwiseValueError, _methods_ignoring_float_errors
from leafwise.nodes import model
from leafwise.params import Exp

_CUT = 0.15
"""Moments are those of what stands above this share of the top, which leaves out most noise."""

_DEPTH = -math.log(_CUT)
_KEPT = (1 - _CUT * (1 + _DEPTH + _DEPTH**2 / 2)) / (1 - _CUT * (1 + _DEPTH))
"""The share of a Gaussian's variance that is left above the cut."""

_LEAST_SIGMA = 0.4
"""In pixels. One bright pixel has no second moment, but is no narrower than about this."""

_STAMP = 100
"""More points than this may hold other spots, or so much noise that moments mislead."""

_SIZES = 6
"""Of the round spots that are also tried in such an image."""


@model(name="leafwise.shapes.Gaussian2D")
@_methods_ignoring_float_errors
class Gaussian2D:
    """A normal density over `(X, Y)` times `volume`. It also has `height`.

    `angle`, in radians, turns the axis of `sigma_x` from X towards Y.
    """

    volume: Values = None
    x: Values = None
    y: Values = None
    sigma_x: Values = None
    sigma_y: Values = None
    angle: Values = None

    linear: ClassVar[str] = "volume"
    domain: ClassVar[Domain] = {"sigma_x": Exp(), "sigma_y": Exp()}
    units: ClassVar[Units] = {"volume": (2, 1), "height": OF_Y} | dict.fromkeys(
        ("x", "y", "sigma_x", "sigma_y"), OF_X
    )
    _reported: ClassVar[tuple[str, ...]] = ("height",)

    def __call__(self, x: Any) -> Values:
        if not isinstance(x, tuple | list) or len(x) != 2:
            raise LeafwiseValueError(
                "A Gaussian2D takes two variables.\nPass a tuple (X, Y), as np.meshgrid gives it."
            )
        dx, dy = ready(self, x[0]) - self.x, ready(self, x[1]) - self.y
        xp = namespace(dx, dy, self.angle, self.sigma_x, self.sigma_y)
        cos, sin = xp.cos(self.angle), xp.sin(self.angle)
        along = dx * (cos / self.sigma_x) + dy * (sin / self.sigma_x)
        across = dy * (cos / self.sigma_y) - dx * (sin / self.sigma_y)
        return self.height * xp.exp(-0.5 * (along * along + across * across))

    @property
    def height(self) -> Values:
        """The value at the top."""
        return self.volume / (2 * math.pi * self.sigma_x * self.sigma_y)

    def guess(self, x: Any, y: Floats, weights: Floats) -> Fields:
        """The moments of the spot; and in a larger image, round spots at its brightest point."""
        if self.volume is None:
            sign = np.where(np.vecdot(y * y, y) < 0, -1.0, 1.0)[:, None]
        else:
            sign = np.sign(self.volume)
        heights = y * sign  # a missing point has 0
        pixel = _pixel(*x)
        found = self._by_moments(x, heights, _LEAST_SIGMA * pixel)
        if y.shape[1] > _STAMP:
            top = (heights * np.sqrt(weights)).argmax(axis=1)[:, None]
            center = [np.take_along_axis(np.broadcast_to(v, y.shape), top, 1) for v in x]
            sigmas = pixel * np.geomspace(0.7, math.sqrt(y.shape[1]) / 5, _SIZES)
            more: Fields = dict(zip(found, (*center, sigmas, sigmas, 0.0), strict=True))
            shape = len(y), _SIZES
            found = {k: np.hstack([v, np.broadcast_to(more[k], shape)]) for k, v in found.items()}
        return {name: values for name, values in found.items() if getattr(self, name) is None}

    def _by_moments(self, x: Any, heights: Floats, least: Floats) -> Fields:
        # The heights are about their mean, so the background lies below 0.
        floor = np.minimum(heights, 0) @ np.full((heights.shape[1], 1), 2 / heights.shape[1])
        top = np.take_along_axis(heights, heights.argmax(axis=1)[:, None], 1)
        mass = np.maximum(heights - (floor + _CUT * (top - floor)), 0)
        origin = [v[:, :1] for v in x]
        u, v = (each - first for each, first in zip(x, origin, strict=True))
        powers = np.stack([np.ones_like(u), u, v, u * u, v * v, u * v], axis=-1)
        sums = mass @ powers[0] if len(powers) == 1 else (mass[:, None] @ powers)[:, 0]
        sums = np.where(sums[:, :1] > 0, sums, powers.sum(axis=1))  # a flat image has no mass
        mu, mv, uu, vv, uv = (sums[:, 1:] / sums[:, :1]).T[..., None]
        uu, vv, uv = uu - mu * mu, vv - mv * mv, uv - mu * mv
        angle = self.angle
        if angle is None:  # within 45 degrees, so that sigma_x is the width nearer to X
            angle = np.arctan2(2 * uv * np.where(uu < vv, -1, 1), abs(uu - vv)) / 2
        excess = (uu - vv) * np.cos(2 * angle) + 2 * uv * np.sin(2 * angle)
        sigma_x, sigma_y = (
            np.sqrt(np.maximum((uu + vv + side * excess) / (2 * _KEPT), least**2))
            for side in (1, -1)
        )
        center = {"x": mu + origin[0], "y": mv + origin[1]}
        return center | {"sigma_x": sigma_x, "sigma_y": sigma_y, "angle": angle + 0 * mu}


def _pixel(u: Floats, v: Floats) -> Floats:
    """The side of a square that has one point's share of the plane, as a column."""
    area = np.ptp(u, axis=1, keepdims=True) * np.ptp(v, axis=1, keepdims=True)
    return np.asarray(np.sqrt(np.where(area > 0, area, 1)) / max(math.sqrt(u.shape[1]) - 1, 1))
