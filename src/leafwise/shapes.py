"""Shapes for `fit_curve`. Each is a model to call with x; a field left as None is guessed."""

from leafwise.curves import (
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
]
