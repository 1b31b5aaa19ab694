"""Least squares and likelihood: each owns its quadratic, its degrees of freedom and its errors."""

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

__all__ = [
    "LOSSES",
    "Cost",
    "Derivatives",
    "Formula",
    "LeastSquares",
    "Likelihood",
    "Mode",
    "Objective",
    "Reads",
    "Remainder",
    "Row",
    "Rows",
    "plain_quadratic",
]
