"""The greatest likelihood of a fit, and the counts that a comparison weighs it by."""

from typing import NamedTuple

import numpy as np

from leafwise.fitting.results._record import FitRecord
from leafwise.solvers import Array


class Evidence(NamedTuple):
    """Each array has an entry for each fit.

    Attributes:
        curve_count: How many directions of the model the data determine.
        noise_count: How many parameters of the noise were estimated.
        points: How many were used, or NaN if that is not known.
        noise: What kind it is. The F test holds only between fits with the same.
        data: What was fitted, as rows with NaN for missing points, if the result keeps it.
    """

    log_likelihood: Array
    curve_count: Array
    noise_count: Array
    points: Array
    noise_dof: Array
    noise: str
    data: Array | None = None

    @property
    def parameter_count(self) -> Array:
        """The k of the criteria."""
        return self.curve_count + self.noise_count

    @property
    def aic(self) -> Array:
        aic: Array = 2 * (self.parameter_count - self.log_likelihood)
        return aic

    @property
    def bic(self) -> Array:
        bic: Array = (
            self.parameter_count * np.log(np.maximum(self.points, 1)) - 2 * self.log_likelihood
        )
        return bic


def evidence(record: FitRecord, *, as_one: bool = False) -> Evidence:
    """The evidence of a likelihood, or of residuals that are normal, perhaps once scaled.

    With `as_one` a batch counts as a single model, with one scatter, as in a shared fit.
    """
    from scipy.special import logsumexp

    found, is_scaled = record.estimates, record.objective.needs_scatter
    each: tuple[Array, ...] = record.deviance, found.determined, found.used, record.noise_dof
    if as_one and record.shape:
        each = tuple(array[~record.is_empty] for array in each)
        deviances, _, counts, _ = each
        deviance, determined, used, dof = (array.sum(keepdims=True) for array in each)
        if is_scaled:
            deviance = used * logsumexp(deviances / counts, b=counts / used)
    else:
        deviance, determined, used, dof = each
    if record.dof is None:
        points, noise = np.full(len(used), np.nan), "likelihood"
    else:
        points, noise = used, "scatter" if is_scaled else "sigma"
        deviance = deviance + used * (np.log(2 * np.pi) + is_scaled)
    scales = np.full(len(used), int(is_scaled))
    return Evidence(-deviance / 2, determined, scales, points, dof, noise)
