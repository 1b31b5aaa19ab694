"""The line of photoelectron spectra."""

import math
from typing import ClassVar

from leafwise.curves import _features
from leafwise.curves._features import Floats
from leafwise.curves._profiles import Values, crossing, namespace
from leafwise.curves._shapes import OF_X, OF_Y, Domain, Fields, Units, ready, split_peak
from leafwise.errors import _methods_ignoring_float_errors
from leafwise.nodes import model
from leafwise.params import Bounds, Exp

_USUAL_ASYMMETRY = 0.1
"""Those of metals lie between 0 and about 0.25."""


_USUAL_FWHM = 2.3
"""About the full width at that asymmetry, in units of `gamma`."""


@model(name="leafwise.shapes.Doniach")
@_methods_ignoring_float_errors
class Doniach:
    """The line of Doniach and Šunjić, with its tail towards low x. It also has `height` and `fwhm`.

    With d = x - center and a = asymmetry, it is
    `amplitude * cos(pi a / 2 + (1 - a) atan(d / gamma)) / (gamma**2 + d**2)**((1 - a) / 2)`.
    Its area is infinite unless `asymmetry` is 0.
    """

    amplitude: Values = None
    center: Values = None
    gamma: Values = None
    asymmetry: Values = None

    linear: ClassVar[str] = "amplitude"
    domain: ClassVar[Domain] = {"gamma": Exp(), "asymmetry": Bounds(0, 1)}
    units: ClassVar[Units] = {"height": OF_Y} | dict.fromkeys(("center", "gamma", "fwhm"), OF_X)
    _reported: ClassVar[tuple[str, ...]] = ("height", "fwhm")

    def __call__(self, x: Values) -> Values:
        return self._scale() * self._profile((ready(self, x) - self.center) / self.gamma)

    @property
    def height(self) -> Values:
        """The value at the top, which lies before `center`."""
        return self._scale() * self._at_angle(self._top_angle())

    @property
    def fwhm(self) -> Values:
        """The full width at half maximum."""
        top = self._top_angle()
        xp, half = namespace(top), self._at_angle(top) / 2
        left, right = (
            xp.tan(crossing(lambda angle: self._at_angle(angle) - half, top, side * math.pi / 2))
            for side in (-1, 1)
        )
        return self.gamma * (right - left)

    def guess(self, x: Floats, y: Floats, weights: Floats) -> Fields:
        """The most significant bump of each width, or the one near a given centre."""
        center, fwhm = _features.peaks(x, y, weights, self.center, self.amplitude)
        widths = {k: v for k, v in self._widths(fwhm).items() if getattr(self, k) is None}
        return {"center": center} | widths

    def _scale(self) -> Values:
        return self.amplitude * self.gamma ** (self.asymmetry - 1)

    def _profile(self, z: Values) -> Values:
        xp, rest = namespace(z, self.asymmetry), 1 - self.asymmetry
        phase = math.pi / 2 * self.asymmetry + rest * xp.arctan(z)
        return xp.cos(phase) * xp.exp(-rest / 2 * xp.log(1 + z * z))

    def _at_angle(self, angle: Values) -> Values:
        return self._profile(namespace(angle).tan(angle))

    def _top_angle(self) -> Values:
        return -math.pi / 2 * self.asymmetry / (2 - self.asymmetry)

    def _widths(self, fwhm: Floats) -> Fields:
        return {"gamma": fwhm / _USUAL_FWHM, "asymmetry": _USUAL_ASYMMETRY}

    def _rough_fwhm(self) -> Values:
        return _USUAL_FWHM * self.gamma

    def _halves(self) -> list[Fields]:
        return split_peak(self.center, self._rough_fwhm(), self._widths)
