"""The noise models: how each turns a curve and the data into something to minimise."""

from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.curves import _counts, _orthogonal, _red
from leafwise.curves._data import Points, flat
from leafwise.curves._features import Floats
from leafwise.curves._profiles import namespace
from leafwise.curves._terms import evaluate
from leafwise.errors import LeafwiseValueError

Data = Mapping[str, Any]


class Noise:
    """Equal, unknown errors. Other models change what they must.

    Attributes:
        name: What a saved result calls it.
        statistic: What the report calls the cost.
        is_known: Whether the size of the noise is stated, so that the cost tests the fit.
    """

    name: ClassVar[str] = "scatter"
    statistic: ClassVar[str] = "Sum of squares"
    is_known: ClassVar[bool] = False

    def data(self, points: Points) -> dict[str, Any]:
        """The arrays that `residuals` reads. Those in the batch's shape vary by fit."""
        return {"x": points.x, "y": points.y}

    def common(self, points: Points) -> dict[str, Any]:
        """More arrays, which all the fits share whatever their shape."""
        return {}

    def residuals(self, curve: Any, noise: Any, data: Data) -> Any:
        """Residuals, independent and equally large if the model is right; NaN if missing."""
        return data["y"] - evaluate(curve, data["x"])

    def for_checks(self, curve: Any, noise: Any, data: Data) -> Any:
        """Those residuals, or a close likeness that a report can have without compiling."""
        return self.residuals(curve, noise, data)

    def in_order(self, points: Points, residuals: Floats) -> Floats:
        """Those residuals as rows, by ascending x."""
        return np.asarray(points.in_order(residuals))


class Known(Noise):
    """A standard deviation for each point."""

    name, statistic, is_known = "sigma", "Chi-square", True

    def data(self, points: Points) -> dict[str, Any]:
        return {"x": points.x, "y": points.y, "sigma": points.sigma}

    def residuals(self, curve: Any, noise: Any, data: Data) -> Any:
        return (data["y"] - evaluate(curve, data["x"])) * (1 / data["sigma"])


class BothAxes(Known):
    """Standard deviations in x and in y."""

    name = "x_sigma"

    def data(self, points: Points) -> dict[str, Any]:
        return super().data(points) | {"x_sigma": points.x_sigma}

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


class Correlated(Noise):
    """A covariance matrix, whose inverse Cholesky factor makes the residuals independent."""

    name, statistic, is_known = "covariance", "Chi-square", True

    def data(self, points: Points) -> dict[str, Any]:
        data = {"x": points.x, "y": points.y}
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
            f"covariance is not positive definite: the points before it leave covariance[{at}, "
            f"{at}] no variance of its own.\n"
            "Check that row, or add each point's independent variance to the diagonal."
        )
    whitener = np.zeros(matrix.shape)
    if scale.size:
        whitener[block] = solve_triangular(factor, np.diag(1 / scale), lower=True)
    return whitener


class Likelihood(Noise):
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


class Poisson(Likelihood):
    """Counts. The objective is half the deviance."""

    name, statistic, is_known = "poisson", "Deviance", True

    def objective(self, curve: Any, noise: Any, data: Data) -> Any:
        return jnp.sum(_counts.half_deviances(evaluate(curve, data["x"]), data["y"]))

    def residuals(self, curve: Any, noise: Any, data: Data) -> Any:
        expected = evaluate(curve, data["x"])
        return (data["y"] - expected) / jnp.sqrt(jnp.maximum(expected, _counts.FLOOR))


class Red(Likelihood):
    """White noise plus red, both fitted. Any `sigma` is more white noise."""

    name, statistic = "red", "-2 log L"

    def data(self, points: Points) -> dict[str, Any]:
        order = np.argsort(points.x, kind="stable")
        x = np.take_along_axis(points.x, order, -1)
        known = np.zeros(x.shape[-1]) if points.sigma is None else points.sigma
        if points.sigma is not None:
            known, places = np.broadcast_arrays(known, order)
            known = np.take_along_axis(known, places, -1)
        gaps = np.diff(x, prepend=x[..., :1])
        return super().data(points) | {
            "order": order.astype(np.int32),
            "gaps": gaps,
            "known": known,
        }

    def common(self, points: Points) -> dict[str, Any]:
        # Squares of data in their own unit might not fit in float32.
        spread = np.nanstd(points.y) if points.used.any() else 0.0
        return {"unit": np.asarray(spread or 1.0)}

    def objective(self, curve: Any, noise: Any, data: Data) -> Any:
        noise = noise | {"length": _red.eased(noise["length"], data["easing"])}
        new, variances = self._innovations(curve, noise, data)
        is_used = ~jnp.isnan(data["y"][data["order"]])
        logs = jnp.log(2 * np.pi * variances) + 2 * jnp.log(data["unit"])
        return jnp.sum(jnp.where(is_used, new**2 + logs, 0)) / 2

    def residuals(self, curve: Any, noise: Any, data: Data) -> Any:
        new = self._innovations(curve, noise, data)[0]
        return jnp.where(jnp.isnan(data["y"][data["order"]]), jnp.nan, new)

    def in_order(self, points: Points, residuals: Floats) -> Floats:
        return np.asarray(flat(residuals))

    def _innovations(self, curve: Any, noise: Any, data: Data) -> tuple[jax.Array, jax.Array]:
        y = data["y"][data["order"]]
        misses = jnp.where(jnp.isnan(y), 0, y - evaluate(curve, data["x"])[data["order"]])
        new, variances = _red.innovations(
            noise, data["gaps"], misses, ~jnp.isnan(y), data["known"], data["unit"]
        )
        return new, variances


NOISES = {
    noise.name: noise for noise in (Noise(), Known(), BothAxes(), Correlated(), Poisson(), Red())
}


def choose(noise: Any, **given: Any) -> Noise:
    """The model that the arguments of `fit_curve` describe."""
    if noise is not None and not (isinstance(noise, str) and noise in ("poisson", "red")):
        raise LeafwiseValueError(
            f"noise is {noise!r}.\nChoose 'poisson' or 'red', or leave it out. Known errors go in "
            "sigma."
        )
    stated = [name for name, value in given.items() if value is not None]
    match noise, stated:
        case None, []:
            return NOISES["scatter"]
        case None, ["sigma"] | ["covariance"] | ["sigma", "x_sigma"]:
            return NOISES[stated[-1]]
        case ("poisson" | "red", []) | ("red", ["sigma"]):
            return NOISES[noise]
        case None, ["x_sigma"]:
            raise LeafwiseValueError(
                "x_sigma needs sigma, since the fit weighs the errors in x against those in y.\n"
                "Pass both."
            )
    named = " and ".join([f"noise={noise!r}"] * (noise is not None) + stated)
    raise LeafwiseValueError(
        f"{named} describe the noise in different ways.\n"
        "Pass one. Only x_sigma and noise='red' go with sigma."
    )
