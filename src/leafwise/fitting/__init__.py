"""Vectors into answers. Private; import from `leafwise`."""

from leafwise.fitting._api import fit, minimize
from leafwise.fitting._result import FitResult
from leafwise.fitting._status import Status

__all__ = ["FitResult", "Status", "fit", "minimize"]
