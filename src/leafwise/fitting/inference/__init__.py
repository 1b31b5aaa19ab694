"""From where fits ended to estimates: covariances, and the fits that profiles need."""

from leafwise.fitting.inference._covariance import CovarianceFactor
from leafwise.fitting.inference._estimates import BY_ENTRY, Estimates, estimate_rows
from leafwise.fitting.inference._refitting import ProfileSolver, Refitter
from leafwise.fitting.inference._shared import SharedRefitter, fit_shared

__all__ = [
    "BY_ENTRY",
    "CovarianceFactor",
    "Estimates",
    "ProfileSolver",
    "Refitter",
    "SharedRefitter",
    "estimate_rows",
    "fit_shared",
]
