"""Shapes, guesses and noise models on top of the fits. Private; import from `leafwise`."""

from leafwise.curves._api import fit_curve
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

__all__ = [
    "CurveResult",
    "ExpGaussian",
    "Exponential",
    "Function",
    "Gaussian",
    "Logistic",
    "Lorentzian",
    "Polynomial",
    "PowerLaw",
    "PseudoVoigt",
    "Sine",
    "Voigt",
    "fit_curve",
]
