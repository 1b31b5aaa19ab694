"""The noise models: how each turns a curve and the data into something to minimise."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.curves import _counts, _orthogonal
from leafwise.curves._features import Floats
from leafwise.curves._form import Sites, from_parts
from leafwise.curves._points import Points, flat
from leafwise.curves._profiles import namespace
from leafwise.curves._terms import evaluate
from leafwise.errors import LeafwiseValueError
from leafwise.functions import call
from leafwise.tree import kind_name

Data = Mapping[str, Any]


class Noise:
    """Equal, unknown errors. Other models change what they must.

    Attributes:
        name: What a saved result calls it.
        statistic: What the report calls the cost.
        is_known: Whether the size of the noise is stated, so that the cost tests the fit.
        units: The entries that are fitted under `noise`, each with its unit: `"x"`, `"y"` or none.
    """

    name: ClassVar[str] = "scatter"
    statistic: ClassVar[str] = "Sum of squares"
    is_known: ClassVar[bool] = False
    units: ClassVar[Mapping[str, str]] = {}

    def data(self, points: Points) -> dict[str, Any]:
        """The arrays that `residuals` reads. Those in the batch's shape vary by fit."""
        return {"x": points.sites, "y": points.y}

    def common(self, points: Points) -> dict[str, Any]:
        """More arrays, which all the fits share whatever their shape."""
        return {}

    def residuals(self, curve: Any, noise: Any, data: Data) -> Any:
        """Residuals, independent and equally large if the model is right; NaN if missing."""
        return data["y"] - evaluate(curve, data["x"])

    def for_checks(self, curve: Any, noise: Any, data: Data) -> Any:
        """Those residuals, or a close likeness that a report can have without compiling."""
        return self.residuals(curve, noise, data)

    def constant(self, points: Points) -> Floats | float:
        """For each row, the part of log L that the objective leaves out."""
        return 0.0


class KnownSigma(Noise):
    """A standard deviation for each point."""

    name, statistic, is_known = "sigma", "Chi-square", True

    def data(self, points: Points) -> dict[str, Any]:
        return {"x": points.sites, "y": points.y, "sigma": points.sigma}

    def residuals(self, curve: Any, noise: Any, data: Data) -> Any:
        return (data["y"] - evaluate(curve, data["x"])) * (1 / data["sigma"])

    def constant(self, points: Points) -> Floats | float:
        assert points.sigma is not None
        return np.asarray(-np.sum(np.where(points.used, np.log(points.sigma), 0), axis=-1))


class ErrorsInX(KnownSigma):
    """Standard deviations in x and in y."""

    name = "x_sigma"

    def data(self, points: Points) -> dict[str, Any]:
        return super().data(points) | {"x": points.x, "x_sigma": points.x_sigma}

    def residuals(self, curve: Any, noise: Any, data: Data) -> Any:
        frozen = jax.tree.map(
            lambda v: jax.lax.stop_gradient(v) if isinstance(v, jax.Array) else v, curve
        )
        return _orthogonal.distances(
            lambda x: evaluate(curve, x), lambda x: evaluate(frozen, x), **data
        )

    def for_checks(self, curve: Any, noise: Any, data: Data) -> Any:
        return (data["y"] - evaluate(curve, data["x"])) / self.along_y(curve, noise, data)

    def along_y(self, curve: Any, noise: Any, data: Data) -> Any:
        """The error in y, with what the error in x adds to it through the curve."""
        at, *sides = (evaluate(curve, data["x"] + k * data["x_sigma"]) for k in (0, -1, 1))
        xp = namespace(at, data["sigma"])
        moved = xp.nan_to_num(abs(xp.stack(sides) - at), posinf=0)
        return xp.hypot(data["sigma"], moved.mean(axis=0))


class KnownCovariance(Noise):
    """A covariance matrix, whose inverse Cholesky factor makes the residuals independent."""

    name, statistic, is_known = "covariance", "Chi-square", True

    def data(self, points: Points) -> dict[str, Any]:
        data = {"x": points.sites, "y": points.y}
        if not self._has_one_mask(points):
            masks, which = np.unique(flat(points.used), axis=0, return_inverse=True)
            data["whitener"] = np.array([_whitener(points, mask) for mask in masks])[
                which.reshape(points.batch)
            ]
        return data

    def common(self, points: Points) -> dict[str, Any]:
        return (
            {"whitener": _whitener(points, flat(points.used)[0])}
            if self._has_one_mask(points)
            else {}
        )

    def residuals(self, curve: Any, noise: Any, data: Data) -> Any:
        is_missing = jnp.isnan(data["y"])
        misses = jnp.where(is_missing, 0, data["y"] - evaluate(curve, data["x"]))
        return data["whitener"] @ misses + jnp.where(is_missing, data["y"], 0)

    def constant(self, points: Points) -> Floats | float:
        masks, which = np.unique(flat(points.used), axis=0, return_inverse=True)
        logs = np.array([np.log(np.diag(_whitener(points, mask))[mask]).sum() for mask in masks])
        return logs[which.reshape(points.batch)]

    def _has_one_mask(self, points: Points) -> bool:
        return bool((flat(points.used) == flat(points.used)[0]).all())


def _whitener(points: Points, used: Any) -> Floats:
    from scipy.linalg import lapack, solve_triangular

    matrix, block = np.asarray(points.covariance), np.ix_(used, used)
    scale = np.sqrt(np.diag(matrix)[used])
    factor, failed = lapack.dpotrf(matrix[block] / np.outer(scale, scale), lower=True)
    # A pivot no larger than the rounding in the sum that made it is zero.
    lost = np.flatnonzero(np.diag(factor) ** 2 <= scale.size * np.finfo(float).eps)
    if failed or lost.size:
        at = np.flatnonzero(used)[failed - 1 if failed else lost[0]]
        raise LeafwiseValueError(
            f"covariance is not positive definite: covariance[{at}, {at}] is too small for that "
            "point's covariances with the points before it.\nCheck that row, or add each point's "
            "independent variance to the diagonal."
        )
    whitener = np.zeros(matrix.shape)
    if scale.size:
        whitener[block] = solve_triangular(factor, np.diag(1 / scale), lower=True)
    return whitener


class LikelihoodNoise(Noise):
    """Noise that is fitted by `minimize`."""

    def objective(self, curve: Any, noise: Any, data: Data) -> Any:
        """The negative log-likelihood."""
        raise NotImplementedError

    def checked(self, curve: Any, noise: Any, data: Data) -> Any:
        """The objective; or NaN for a row with no points, which would pass for a perfect fit."""
        return self.objective(curve, noise, data) + data["void"][0]

    def data(self, points: Points) -> dict[str, Any]:
        has_points = points.used.any(axis=-1, keepdims=True)
        return super().data(points) | {"void": np.where(has_points, 0.0, np.nan)}


class Poisson(LikelihoodNoise):
    """Counts. The objective is half the deviance."""

    name, statistic, is_known = "poisson", "Deviance", True

    def objective(self, curve: Any, noise: Any, data: Data) -> Any:
        return jnp.sum(_counts.half_deviances(evaluate(curve, data["x"]), data["y"]))

    def residuals(self, curve: Any, noise: Any, data: Data) -> Any:
        expected = evaluate(curve, data["x"])
        return (data["y"] - expected) / jnp.sqrt(jnp.maximum(expected, _counts.FLOOR))

    def constant(self, points: Points) -> Floats | float:
        from scipy.special import gammaln, xlogy

        y = points.y
        return np.asarray(np.nansum(xlogy(y, y) - y - gammaln(y + 1), axis=-1))


class LogProbNoise(LikelihoodNoise):
    """The user's `log_prob(y, curve)`. A result keeps only the name."""

    name, statistic = "log_prob", "-2 log L"

    def __init__(self, log_prob: Callable[[Any, Any], Any] | None = None) -> None:
        self._log_prob = log_prob

    def objective(self, curve: Any, noise: Any, data: Data) -> Any:
        fitted, is_used = evaluate(curve, data["x"]), ~jnp.isnan(data["y"])
        # Whatever the function makes of a missing point reaches neither value nor derivative.
        fitted = jnp.where(is_used, fitted, jax.lax.stop_gradient(fitted))
        sites, given = Sites.of(data["x"]), {"(y)": data["y"], "(curve)": fitted}
        if sites.is_complex:
            given, is_used = jax.tree.map(from_parts, given), jnp.split(is_used, 2)[0]
        given = {name: given[name].reshape(sites.shape) for name in ("(y)", "(curve)")}
        like, is_used = np.broadcast_to(0.0, sites.shape), is_used.reshape(sites.shape)
        terms = call(self._terms, given, returns=like, holds=self._log_prob)
        return -jnp.sum(jnp.where(is_used, terms, 0))

    def _terms(self, y: Any, fitted: Any) -> Any:
        assert self._log_prob is not None
        terms = self._log_prob(y, fitted)
        if getattr(terms, "shape", None) != fitted.shape or np.iscomplexobj(terms):
            raise LeafwiseValueError(
                f"noise returns a {kind_name(terms)} of shape {getattr(terms, 'shape', ())} for y "
                f"of shape {fitted.shape}.\nlog_prob(y, curve) must return the real logarithm of "
                "each point's probability, without summing them."
            )
        return terms
