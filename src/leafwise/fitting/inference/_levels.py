"""How far an interval reaches at a level of confidence, with known or estimated noise."""

import numbers

import numpy as np

from leafwise.errors import LeafwiseValueError
from leafwise.solvers import Array


def check_level(level: object) -> float:
    """A level of confidence as a float."""
    if not isinstance(level, numbers.Real) or not 0 < float(level) < 1:
        raise LeafwiseValueError(
            f"level must lie strictly between 0 and 1, but got {level!r}.\n"
            "Use 0.6827 for one standard error, or 0.95 for 95%."
        )
    return float(level)


def errors_for(level: object, noise_dof: Array) -> Array:
    """The half-width of an interval in standard errors: Student's t, or NaN with no freedom."""
    from scipy.special import ndtri, stdtrit

    tail = (1 - check_level(level)) / 2
    dof, which = np.unique(noise_dof, return_inverse=True)
    quantiles: Array = -np.where(np.isinf(dof), ndtri(tail), stdtrit(dof, tail))[which]
    return quantiles


def rise_for(level: object, entries: int, noise_dof: Array, *, is_logarithmic: bool) -> Array:
    """How far the cost rises to the edge of a region of one or two entries, in squared errors.

    That is `entries` times the quantile of F (Bates and Watts 1988, section 6.1), which for known
    noise is that of chi-square. A likelihood that fits its noise again at each point is
    `noise_dof` times the logarithm of the sum of squares, and so rises less.
    """
    is_known = np.isinf(noise_dof)
    dof = np.where(is_known | (noise_dof <= 0), np.nan, noise_dof)
    if entries == 1:
        rise = errors_for(level, noise_dof) ** 2
    else:
        chi_square = -2 * np.log1p(-check_level(level))
        rise = np.where(is_known, chi_square, dof * np.expm1(chi_square / dof))
    return np.where(is_known, rise, dof * np.log1p(rise / dof)) if is_logarithmic else rise
