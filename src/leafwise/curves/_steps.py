"""Curves that go from one level to another."""

import math
from typing import ClassVar

import numpy as np

from leafwise.curves import _features
from leafwise.curves._features import Floats
from leafwise.curves._profiles import Values, erfc, namespace
from leafwise.curves._shapes import OF_X, OF_Y, Domain, Fields, Units, ready
from leafwise.errors import _methods_ignoring_float_errors
from leafwise.nodes import model
from leafwise.params import Exp

_SLOPES, _HALVES = (1.0, 3.0, -1.0, -3.0), 9
"""A `Hill` is guessed with each of these slopes, at this many values of `half` across the data."""


@model(name="leafwise.shapes.Step")
@_methods_ignoring_float_errors
class Step:
    """A step from 0 to `amplitude` at `center`, blurred by a Gaussian of `sigma`."""

    amplitude: Values = None
    center: Values = None
    sigma: Values = None

    linear: ClassVar[str] = "amplitude"
    domain: ClassVar[Domain] = {"sigma": Exp()}
    units: ClassVar[Units] = {"amplitude": OF_Y, "center": OF_X, "sigma": OF_X}

    def __call__(self, x: Values) -> Values:
        z = (ready(self, x) - self.center) / self.sigma
        return 0.5 * self.amplitude * erfc(-z / math.sqrt(2))

    def guess(self, x: Floats, y: Floats, weights: Floats) -> Fields:
        """Steps of several widths, where the level changes most."""
        center = _features.step(x, y, weights) if self.center is None else self.center
        sigmas = _features.span(x) * np.geomspace(0.8 / x.shape[1], 0.4, 6)
        return {"center": center, "sigma": sigmas if self.sigma is None else self.sigma}


@model(name="leafwise.shapes.Hill")
@_methods_ignoring_float_errors
class Hill:
    """`amplitude / (1 + (half / x)**slope)`, for x from 0 up. It falls if `slope` is negative."""

    amplitude: Values = None
    half: Values = None
    slope: Values = None

    linear: ClassVar[str] = "amplitude"
    domain: ClassVar[Domain] = {"half": Exp()}
    units: ClassVar[Units] = {"amplitude": OF_Y, "half": OF_X}

    def __call__(self, x: Values) -> Values:
        x = ready(self, x)
        xp = namespace(x, self.half, self.slope)
        z = self.slope * (xp.log(xp.where(x <= 0, 1, x)) - xp.log(self.half))
        small = xp.exp(xp.where(z > 0, -z, z))
        at_zero = xp.where(self.slope > 0, 0.0, xp.where(self.slope < 0, 1.0, 0.5))
        share = xp.where(x == 0, at_zero, xp.where(z > 0, 1, small) / (1 + small))
        return xp.where(x < 0, xp.nan, self.amplitude * share)

    def guess(self, x: Floats, y: Floats, weights: Floats) -> Fields:
        """Halves across the doses, with gentle and steep slopes of either sign."""
        highest = np.where(x[:, -1:] > 0, x[:, -1:], 1.0)
        lowest = np.where(x > 0, x, highest).min(axis=1, keepdims=True)
        halves = lowest * (highest / lowest) ** np.linspace(0, 1, _HALVES)
        halves = halves if self.half is None else np.array(self.half, ndmin=2)
        slopes = np.array(_SLOPES if self.slope is None else self.slope, ndmin=2)
        return {
            "half": np.tile(halves, slopes.shape[1]),
            "slope": np.repeat(slopes, halves.shape[1], axis=1),
        }

    def _halves(self) -> list[Fields]:
        return [{"half": self.half * ratio, "slope": self.slope} for ratio in (0.3, 3.0)]
