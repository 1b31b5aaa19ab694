"""Vectors into answers. Private; import from `leafwise`."""

from leafwise.fitting._api import fit, minimize
from leafwise.fitting._solve import solve
from leafwise.fitting._status import Status
from leafwise.fitting.results import FitResult
from leafwise.fitting.tracing import ragged

__all__ = ["FitResult", "Status", "fit", "minimize", "ragged", "solve"]
