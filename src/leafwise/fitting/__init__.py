"""Vectors into answers. Private; import from `leafwise`."""

from leafwise.fitting._api import fit, minimize
from leafwise.fitting._status import Status
from leafwise.fitting.results import FitResult

__all__ = ["FitResult", "Status", "fit", "minimize"]
