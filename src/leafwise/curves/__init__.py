"""Shapes, guesses and noise models on top of the fits. Private; import from `leafwise`."""

from leafwise.curves._api import fit_curve
from leafwise.curves._bins import Bins
from leafwise.curves._composites import Convolved, Product
from leafwise.curves._doniach import Doniach
from leafwise.curves._result import CurveResult
from leafwise.curves._shapes import (
    ExpGaussian,
    Exponential,
    Function,
    Gaussian,
    Logistic,
    Lorentzian,
    Polynomial,
    PowerLaw,
    PseudoVoigt,
    Sine,
    Voigt,
)
from leafwise.curves._splines import Spline, Tabulated
from leafwise.curves._spots import Gaussian2D
from leafwise.curves._steps import Hill, Step

__all__ = [
    "Bins",
    "Convolved",
    "CurveResult",
    "Doniach",
    "ExpGaussian",
    "Exponential",
    "Function",
    "Gaussian",
    "Gaussian2D",
    "Hill",
    "Logistic",
    "Lorentzian",
    "Polynomial",
    "PowerLaw",
    "Product",
    "PseudoVoigt",
    "Sine",
    "Spline",
    "Step",
    "Tabulated",
    "Voigt",
    "fit_curve",
]
