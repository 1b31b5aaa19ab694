"""Vectors into answers. Private; import from `leafwise`."""

from leafwise.data import ragged
from leafwise.fitting._api import check_options, check_size, fit, minimize, without_warning
from leafwise.fitting._by_row import in_batch_order
from leafwise.fitting._chunks import Box, Chunked, Deferred, Rerun, boxes_of, cut, cutter
from leafwise.fitting._curve_fit import curve_fit
from leafwise.fitting._journal import Journal, digest, journal_of
from leafwise.fitting._precision import NeedsFloat64Error, choosing_precision, confirm_columns
from leafwise.fitting._solve import solve
from leafwise.fitting.objectives import LogNormal, Normal, Prior, with_units
from leafwise.fitting.results import FitResult, compare
from leafwise.solvers import Status

__all__ = [
    "Box",
    "Chunked",
    "Deferred",
    "FitResult",
    "Journal",
    "LogNormal",
    "NeedsFloat64Error",
    "Normal",
    "Prior",
    "Rerun",
    "Status",
    "boxes_of",
    "check_options",
    "check_size",
    "choosing_precision",
    "compare",
    "confirm_columns",
    "curve_fit",
    "cut",
    "cutter",
    "digest",
    "fit",
    "in_batch_order",
    "journal_of",
    "minimize",
    "ragged",
    "solve",
    "with_units",
    "without_warning",
]
