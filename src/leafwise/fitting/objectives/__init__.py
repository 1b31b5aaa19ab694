"""Least squares and likelihood: each owns its quadratic, its degrees of freedom and its errors."""

from leafwise.fitting.objectives._densities import LogNormal, Normal, Prior
from leafwise.fitting.objectives._derivatives import Derivatives, Mode
from leafwise.fitting.objectives._least_squares import LeastSquares, plain_quadratic
from leafwise.fitting.objectives._likelihood import Likelihood
from leafwise.fitting.objectives._losses import LOSSES
from leafwise.fitting.objectives._objective import (
    Cost,
    Formula,
    Objective,
    Reads,
    Remainder,
    Row,
    Rows,
)
from leafwise.fitting.objectives._penalized import TAIL_NUMBERS, PenalizedSquares
from leafwise.fitting.objectives._priors import Priors, PriorTerm, with_priors, with_units

__all__ = [
    "LOSSES",
    "TAIL_NUMBERS",
    "Cost",
    "Derivatives",
    "Formula",
    "LeastSquares",
    "Likelihood",
    "LogNormal",
    "Mode",
    "Normal",
    "Objective",
    "PenalizedSquares",
    "Prior",
    "PriorTerm",
    "Priors",
    "Reads",
    "Remainder",
    "Row",
    "Rows",
    "plain_quadratic",
    "with_priors",
    "with_units",
]
