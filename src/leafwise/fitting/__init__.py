"""Vectors into answers. Private; import from `leafwise`."""

from leafwise.data import ragged
from leafwise.fitting._api import check_options, check_size, fit, minimize, without_warning
from leafwise.fitting._curve_fit import curve_fit
from leafwise.fitting._precision import NeedsFloat64Error, choosing_precision, confirm_columns
from leafwise.fitting._solve import solve
from leafwise.fitting.objectives import LogNormal, Normal, Prior, with_units
from leafwise.fitting.results import FitResult, compare
from leafwise.solvers import Status

__all__ = [
    "FitResult",
    "LogNormal",
    "NeedsFloat64Error",
    "Normal",
    "Prior",
    "Status",
    "check_options",
    "check_size",
    "choosing_precision",
    "compare",
    "confirm_columns",
    "curve_fit",
    "fit",
    "minimize",
    "ragged",
    "solve",
    "with_units",
    "without_warning",
]
