"""Normal noise whose sizes are fitted with the curve, by restricted maximum likelihood.

A curve absorbs some of the noise, so the plain likelihood makes the noise too small. The
restricted one (REML) adds `log det(J' C^-1 J) / 2`, for the curve's Jacobian `J` and the noise's
covariance `C`. `restriction` turns that into a sum over a few fixed columns, which the objective
whitens along with the residuals.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.curves import _red
from leafwise.curves._features import Floats
from leafwise.curves._form import Sites, other_parts
from leafwise.curves._noise import Data, LikelihoodNoise
from leafwise.curves._points import Points, flat
from leafwise.curves._terms import evaluate
from leafwise.params import Bounds

Sizes = Mapping[str, Any]
"""The fitted entries of the noise, by their names under `noise`."""

MOST_COLUMNS = 8
"""Each column costs as much as the residuals do, so beyond this many, like ones are merged."""

_DEPENDENT = 1e-10
"""A combination of tangents whose squared length is below this share of the longest is none."""

_CROSSOVERS = 12
"""How many heights are tried for where relative noise overtakes white, to find a start."""


class FittedNoise(LikelihoodNoise):
    """Normal noise of unknown size. Any `sigma` is a known part of its white noise.

    Attributes:
        rounds: How many fits by least squares find the start, each weighted by the one before.
    """

    statistic = "-2 log L"
    rounds: ClassVar[int]

    def whitened(self, noise: Sizes, data: Data, fitted: Any, columns: Any) -> tuple[Any, Any]:
        """Rows over the points as independent, standard values; and the log of each divisor.

        Missing points have 0 in `columns`, and give 0 in both.
        """
        raise NotImplementedError

    def weights(self, points: Points, fitted: Floats | None) -> Floats | None:
        """The sigma of a fit by least squares, up to a factor, given the one before if any."""
        raise NotImplementedError

    def weighted(self, points: Points, fitted: Floats | None) -> Points:
        """The points with those weights."""
        return dataclasses.replace(points, sigma=self.weights(points, fitted))

    def deviations(self, noise: Sizes, fitted: Any, known: Any) -> Any:
        """The standard deviation of points where the curve is `fitted` and sigma is `known`."""
        raise NotImplementedError

    def is_noiseless(self, points: Points, fitted: Any) -> Any:
        """Which points could have no scatter at all, so that the likelihood has no maximum."""
        return False

    def start(self, points: Points, fitted: Floats) -> dict[str, Floats]:
        """Each entry, for each row."""
        raise NotImplementedError

    def domain(self, points: Points) -> dict[str, Bounds]:
        """The natural limits of the entries."""
        return dict.fromkeys(self.units, Bounds(0))

    def within(self, limits: Mapping[str, Any]) -> dict[str, Floats]:
        """More data for the objective, given the lower and upper limit of each entry."""
        return {}

    def objective(self, curve: Any, noise: Any, data: Data) -> Any:
        fitted = evaluate(curve, data["x"])
        is_used = ~jnp.isnan(data["y"])
        columns = jnp.concatenate(
            [jnp.where(is_used, data["y"] - fitted, 0)[None], data["columns"]]
        )
        standard, logs = self.whitened(noise, data, fitted, columns)
        squares = jnp.sum(standard**2, axis=1)
        restriction = jnp.sum(data["shares"] * _logs(squares[1:], data))
        return (
            jnp.sum(logs + is_used * np.log(2 * np.pi).item() / 2) + (squares[0] + restriction) / 2
        )

    def log_precisions(self, curve: Any, noise: Sizes, data: Data) -> Any:
        """How well each column's direction of the curve is known, given this noise."""
        standard, _ = self.whitened(noise, data, evaluate(curve, data["x"]), data["columns"])
        return _logs(jnp.sum(standard**2, axis=1), data)

    def residuals(self, curve: Any, noise: Any, data: Data) -> Any:
        fitted, is_used = evaluate(curve, data["x"]), ~jnp.isnan(data["y"])
        misses = jnp.where(is_used, data["y"] - fitted, 0)
        return jnp.where(is_used, self.whitened(noise, data, fitted, misses[None])[0][0], jnp.nan)


def _logs(squares: Any, data: Data) -> Any:
    return jnp.log(jnp.where(data["shares"] > 0, squares, 1))


def restriction(plain: Floats, standard: Floats, shared: int) -> dict[str, Floats]:
    """The `columns`, and the `shares` by which the logs of their whitened squares add up.

    The determinant is the product of the squared lengths of columns that are orthogonal once
    whitened. These are so both at the starting noise and for equal, independent errors, and thus
    nearly so at any noise between. A direction that rows share counts once in all, so each row has
    its part of it.

    Args:
        plain: The curve's tangents, by row, direction and point.
        standard: Those whitened by the starting noise.
        shared: How many of the directions, the first ones, are common to all the rows.
    """
    lengths, axes = np.linalg.eigh(standard[:, shared:] @ standard[:, shared:].mT)
    is_real = lengths > _DEPENDENT * lengths[:, -1:]
    to_unit = axes.mT * (is_real / np.sqrt(np.where(is_real, lengths, 1)))[..., None]
    own = to_unit @ plain[:, shared:]
    turn = np.linalg.eigh(own @ own.mT)[1].mT
    counts = np.sum((turn @ to_unit @ standard[:, shared:]) ** 2, axis=-1)
    parts = np.sum(standard[:, :shared] ** 2, axis=-1)
    totals = np.where(parts.any(axis=0), parts.sum(axis=0), 1)
    common = plain[:, :shared] / np.sqrt(totals)[:, None]
    columns = np.concatenate([_merged(common), _merged(turn @ own)], axis=1)
    shares = np.concatenate([_merged(parts / totals), _merged(counts)], axis=1)
    shares = np.where(shares > _DEPENDENT, shares, 0)
    # At unit length, the restriction starts from 0 whatever the units.
    return {
        "columns": columns / np.sqrt(np.where(shares, shares, np.inf))[..., None],
        "shares": shares,
    }


def _merged(array: Floats) -> Floats:
    """With neighbours along the second axis summed, if there are too many."""
    if (count := array.shape[1]) <= MOST_COLUMNS:
        return array
    return np.add.reduceat(array, np.arange(MOST_COLUMNS) * count // MOST_COLUMNS, axis=1)


def _heights(points: Points) -> Floats:
    """The size of each y, never 0. It is the median with its neighbours, in case it is a fluke."""
    from scipy.ndimage import median_filter

    sizes = points.in_order(points.form.moduli(points.y))
    sizes = median_filter(_above_zero(sizes), (1, 3), mode="nearest")
    places = np.argsort(np.argsort(flat(points.x), kind="stable"))
    return np.take_along_axis(sizes, places, axis=1).reshape(points.y.shape)


def _above_zero(sizes: Floats) -> Floats:
    """With each row's least positive size in place of any that is zero or missing."""
    is_sound = (sizes > 0) & np.isfinite(sizes)
    least = np.min(sizes, axis=-1, keepdims=True, where=is_sound, initial=np.inf)
    return np.where(is_sound, sizes, np.where(np.isfinite(least), least, 1))


def _mean(values: Floats) -> Floats:
    """Along the last axis, of those that are not NaN."""
    return np.asarray(np.nansum(values, axis=-1) / np.sum(~np.isnan(values), axis=-1))


class Proportional(FittedNoise):
    """Independent noise of `relative` times the curve, or times its modulus if complex."""

    name, rounds = "proportional", 2
    units: ClassVar[Mapping[str, str]] = {"relative": ""}

    def data(self, points: Points) -> dict[str, Any]:
        # Over many decades, squares of data in their own unit might not fit in float32.
        known = {} if points.sigma is None else {"known": points.sigma}
        return super().data(points) | known | {"unit": _heights(points)}

    def deviations(self, noise: Sizes, fitted: Any, known: Any) -> Any:
        return np.hypot(np.hypot(noise.get("white", 0), known), noise["relative"] * fitted)

    def is_noiseless(self, points: Points, fitted: Any) -> Any:
        return (points.form.moduli(fitted) == 0) & (points.sigma is None)

    def whitened(self, noise: Sizes, data: Data, fitted: Any, columns: Any) -> tuple[Any, Any]:
        is_used, unit = ~jnp.isnan(data["y"]), data["unit"]
        parts = [noise["relative"] * jnp.where(is_used, fitted, 0)]
        parts += [other_parts(parts[0])] if Sites.of(data["x"]).is_complex else []
        parts += [part for part in (noise.get("white"), data.get("known")) if part is not None]
        variances = jnp.where(is_used, sum((part / unit) ** 2 for part in parts), 1)
        logs = jnp.log(variances) / 2 + jnp.where(is_used, jnp.log(unit), 0)
        return columns / unit * jax.lax.rsqrt(variances), logs

    def weights(self, points: Points, fitted: Floats | None) -> Floats | None:
        if fitted is None:
            return _heights(points)
        noise = {k: v.reshape(*points.batch, 1) for k, v in self.start(points, fitted).items()}
        known = 0 if points.sigma is None else points.sigma
        return _above_zero(self.deviations(noise, points.form.moduli(fitted), known))

    def start(self, points: Points, fitted: Floats) -> dict[str, Floats]:
        known = 0 if points.sigma is None else points.sigma
        misses = flat((points.y - fitted) / np.hypot(points.form.moduli(fitted), known))
        return {"relative": np.sqrt(_mean(np.where(np.isinf(misses), np.nan, misses) ** 2))}


class Combined(Proportional):
    """Proportional noise plus `white` noise, in quadrature."""

    name, rounds = "combined", 3
    units: ClassVar[Mapping[str, str]] = {"relative": "", "white": "y"}

    def is_noiseless(self, points: Points, fitted: Any) -> Any:
        is_zero = super().is_noiseless(points, fitted)
        return is_zero & ~np.any(is_zero & (np.abs(points.y) > 0), axis=-1, keepdims=True)

    def weights(self, points: Points, fitted: Floats | None) -> Floats | None:
        if fitted is None:  # halfway, in the logarithm, between equal and proportional errors
            return np.sqrt(_heights(points))
        return super().weights(points, fitted)

    def start(self, points: Points, fitted: Floats) -> dict[str, Floats]:
        misses, heights = flat(points.y - fitted), flat(_heights(points))
        fitted = points.form.moduli(fitted)
        crossovers = np.geomspace(heights.min(axis=1), heights.max(axis=1), _CROSSOVERS)
        sizes, costs = np.empty((2, *crossovers.shape))
        for i, crossover in enumerate(crossovers):
            shape = np.where(np.isnan(misses), np.nan, np.hypot(crossover[:, None], flat(fitted)))
            sizes[i] = np.sqrt(_mean((misses / shape) ** 2))
            costs[i] = np.log(sizes[i]) + _mean(np.log(shape))
        best = np.argmin(costs, axis=0), np.arange(len(misses))
        return {"relative": sizes[best], "white": sizes[best] * crossovers[best]}


class RedNoise(FittedNoise):
    """White noise plus red."""

    name, rounds = "red", 1
    units: ClassVar[Mapping[str, str]] = {"length": "x", "red": "y", "white": "y"}

    def data(self, points: Points) -> dict[str, Any]:
        order = np.argsort(points.x, kind="stable")
        x = np.take_along_axis(points.x, order, -1)
        return super().data(points) | {
            "order": order.astype(np.int32),
            "places": np.argsort(order).astype(np.int32),
            "gaps": np.diff(x, prepend=x[..., :1]),
            "known": np.zeros(x.shape[-1]) if points.sigma is None else points.sigma,
        }

    def common(self, points: Points) -> dict[str, Any]:
        # Squares of data in their own unit might not fit in float32.
        spread = np.nanstd(points.y) if points.used.any() else 0.0
        return {"unit": np.asarray(spread or 1.0)}

    def deviations(self, noise: Sizes, fitted: Any, known: Any) -> Any:
        return np.hypot(np.hypot(noise["white"], known), noise["red"]) + 0 * fitted

    def whitened(self, noise: Sizes, data: Data, fitted: Any, columns: Any) -> tuple[Any, Any]:
        if "easing" in data:
            noise = {**noise, "length": _red.eased(noise["length"], data["easing"])}
        order, unit = data["order"], data["unit"]
        is_used, known = ~jnp.isnan(data["y"][order]), data["known"][order]
        new, variances = _red.innovations(
            noise, data["gaps"], columns[:, order].T, is_used, known, unit
        )
        logs = jnp.where(is_used, jnp.log(variances) / 2 + jnp.log(unit), 0)
        return jnp.where(is_used, new.T, 0)[:, data["places"]], logs[data["places"]]

    def weights(self, points: Points, fitted: Floats | None) -> Floats | None:
        return points.sigma

    def start(self, points: Points, fitted: Floats) -> dict[str, Floats]:
        return _red.starting_noise(points.in_order(points.x), points.in_order(points.y - fitted))

    def domain(self, points: Points) -> dict[str, Bounds]:
        limits = _red.length_limits(points.in_order(points.x))
        return super().domain(points) | {"length": Bounds(*limits)}

    def within(self, limits: Mapping[str, Any]) -> dict[str, Floats]:
        return {"easing": _red.easing(*np.ravel(limits.get("length", [0, np.inf])))}
