"""From where fits ended to estimates: covariances, profiles and contours."""

from leafwise.fitting.inference._bounds import LOPSIDED, lopsided
from leafwise.fitting.inference._contour import contour
from leafwise.fitting.inference._covariance import CovarianceFactor
from leafwise.fitting.inference._estimates import BY_ENTRY, Estimates, estimate_rows
from leafwise.fitting.inference._joint import Inheritance
from leafwise.fitting.inference._levels import check_level, errors_for, rise_for
from leafwise.fitting.inference._profile import ProfileCurve, profile_curve, profile_intervals
from leafwise.fitting.inference._recosting import has_other_costs
from leafwise.fitting.inference._refitting import Refitter
from leafwise.fitting.inference._sampling import Draws, draw, split_r_hat
from leafwise.fitting.inference._shared import SharedRefitter, fit_shared
from leafwise.fitting.inference._surface import Minima, Target

__all__ = [
    "BY_ENTRY",
    "LOPSIDED",
    "CovarianceFactor",
    "Draws",
    "Estimates",
    "Inheritance",
    "Minima",
    "ProfileCurve",
    "Refitter",
    "SharedRefitter",
    "Target",
    "check_level",
    "contour",
    "draw",
    "errors_for",
    "estimate_rows",
    "fit_shared",
    "has_other_costs",
    "lopsided",
    "profile_curve",
    "profile_intervals",
    "rise_for",
    "split_r_hat",
]
