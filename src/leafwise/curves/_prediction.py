"""A fitted curve at new places, with its errors and bands."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.curves import _bands
from leafwise.curves._bins import bins_in, middles_and_widths
from leafwise.curves._data import variables_of
from leafwise.curves._evaluation import EvaluatedCurve, as_known_arrays
from leafwise.curves._features import Floats
from leafwise.curves._fitted import FittedNoise
from leafwise.curves._form import PointForm, Sites
from leafwise.curves._noise import LogProbNoise, Poisson
from leafwise.curves._points import Points, float_dtype
from leafwise.curves._properties import peak_property
from leafwise.curves._terms import evaluate
from leafwise.data import as_floats, unit_of
from leafwise.errors import LeafwiseValueError, _require, _warn
from leafwise.fitting.inference import check_level, errors_for
from leafwise.fitting.results import in_scope_of_fit
from leafwise.tree import is_instance

T = TypeVar("T")


class Places(NamedTuple):
    """Where a curve is asked for. The variables all have one shape."""

    variables: tuple[Floats, ...]
    form: PointForm
    widths: tuple[Floats, ...] = ()

    @classmethod
    def of(cls, x: Any, points: Points) -> "Places":
        """From a user's x, which is converted to the units of the fit's."""
        form, count = points.form, len(points.names) - 1
        if form.is_tuple and not (isinstance(x, tuple | list) and len(x) == count):
            raise LeafwiseValueError(
                f"This fit has {count} variables in x.\nPass a tuple with the values of each, in "
                f"the order {', '.join(points.names[:-1])}."
            )
        if bins := bins_in(x):
            if len(bins) != count:
                raise LeafwiseValueError("This fit has one variable in x.\nPass one Bins.")
            edges = [
                as_floats(each.edges, "edges", _unit(each.edges, text), of="the x of the fit")
                for each, text in zip(bins, points.units, strict=False)
            ]
            middles, widths = middles_and_widths(edges)
            return cls(tuple(middles), form, tuple(widths))
        given = variables_of(tuple(x)) if form.is_tuple else {"x": x}
        if form.is_tuple and all(is_instance(each, "xarray", "DataArray") for each in x):
            paired = _require("xarray", "xarray").broadcast(*x)
            order = ..., *(dim for dim in form.dims if dim in paired[0].dims)
            given = variables_of(tuple(each.transpose(*order) for each in paired))
        each = [
            as_floats(value, name, _unit(value, text), of="the x of the fit")
            for (name, value), text in zip(given.items(), points.units, strict=False)
        ]
        try:
            return cls(tuple(np.broadcast_arrays(*each)), form)
        except ValueError:
            raise LeafwiseValueError(
                f"The variables have the shapes {', '.join(str(v.shape) for v in each)}, which do "
                "not broadcast.\nGive them one shape, as np.meshgrid does."
            ) from None

    @property
    def rows(self) -> list[Floats]:
        return [variable.ravel() for variable in self.variables]

    @property
    def sites(self) -> Any:
        given = self.rows if self.form.is_real_row else self.variables
        return self.form.sites(
            *([v.astype(float_dtype()) for v in each] for each in (given, self.widths))
        )

    def shaped(self, row: Floats | None) -> Any:
        """Values at the places in their shape, after any axes of a batch."""
        return None if row is None else self.form.shaped(row, self.variables[0].shape)[()]


def _unit(value: Any, text: str) -> Any:
    """That of the fit's x, if there is a quantity to convert to it."""
    if unit_of(value) is None or not text:
        return None
    return _require("astropy.units", "units").Unit(text, parse_strict="silent")


def _slope(curve: Any, noise: Any, x: Any) -> Any:
    return jax.jvp(partial(evaluate, curve), [jnp.asarray(x)], [jnp.ones_like(x)])[1]


@in_scope_of_fit
class PredictedCurve(EvaluatedCurve[T]):
    """The part of a `CurveResult` that gives functions of the curve, and the curve itself."""

    def propagate(self, fn: Callable[[T], Any], *, across: bool = False) -> tuple[Any, Any]:
        """`(value, error)` of any function of the curve, to first order.

        With `across`, it is a function of the whole `model`, which can combine rows.
        """
        return self._plain.propagate(self._of_curve(fn) if callable(fn) else fn, across=across)

    def profile(
        self, name: str | Callable[[T], Any], level: float = 0.6827, *, across: bool = False
    ) -> tuple[Any, Any]:
        """As for any fit. `name` may also be the `height` or `fwhm` of a peak."""
        function = name if callable(name) else peak_property(self._setting.like, name)
        if function is None or (across and not callable(name) and self._points.batch):
            return self._plain.profile(name, level, across=across)
        return self._plain.profile(self._of_curve(function), level, across=across)

    def predict(self, x: Any) -> tuple[Any, Any]:
        """The curve at `x` and its standard error, in the unit of y, after any axes of a batch.

        The error is that of the curve, without the noise of a new point. It is None if the fit ran
        with `errors=False`. For complex y, its two parts are the errors of the curve's two parts.
        `Bins` give the integral over each; other x give the curve itself, even after a fit to bins.
        """
        places = self._asked(x)
        value, error = map(places.shaped, self._predicted(places))
        return value, error

    def _asked(self, x: Any) -> Places:
        """A user's places, with a warning if the function would give another curve there."""
        places = Places.of(x, self._points)
        if self._is_another_curve(places):
            _warn(
                "This curve's value at one x depends on the others, as with a convolution or "
                "x.mean(), so on other points it is not the curve that was fitted. Predict at the "
                "x of the fit, and interpolate."
            )
        return places

    def _is_another_curve(self, places: Places) -> bool:
        if not (self._may_read_whole_x and places.rows[0].size and self._record.batch.count):
            return False
        row = int(self._record.batch.began.argmax())
        own, asked = (
            Sites.of(self._points.sites_of(row)).variables[0],
            Sites.of(places.sites).variables[0].ravel(),
        )
        if np.array_equal(own, asked):
            return False
        third = len(own) // 3
        ends = (0, slice(third)), (-1, slice(len(own) - third, None))
        return self._depends_on_spacing or any(
            asked[end] != own[end] and self._depends_on(part) for end, part in ends
        )

    def _predicted(self, places: Places) -> tuple[Floats, Any]:
        """The curve and its error at these places, as rows of real numbers."""
        self._check_unchanged()
        sites = places.sites
        if self._record.has_errors:
            return self.propagate(lambda curve: evaluate(curve, as_known_arrays(sites)))
        return self._each(lambda curve, _, x: evaluate(curve, x), sites, None), None

    def band(self, x: Any, level: float = 0.95, new_points: bool = False) -> tuple[Any, Any]:
        """`(lower, upper)`: a confidence band at each `x`, in the shape that `predict` gives.

        At any one x, the band holds the true curve with probability `level`. With `new_points` it
        is a prediction band, which holds a new measurement there with that probability. Any errors
        that you gave for the data are then interpolated to `x`.
        """
        self._needs_errors("band")
        level, places = check_level(level), self._asked(x)
        if new_points and bool(places.widths) != bool(self._points.widths):
            kind = "Bins" if self._points.widths else "points"
            raise LeafwiseValueError(
                f"The data of this fit were in {kind}, so it can predict the scatter only of new "
                f"{kind}.\nPass {kind} as x, or leave out new_points."
            )
        curve, error = self._predicted(places)
        if new_points and isinstance(self._noise, Poisson):
            ends = _bands.of_counts(curve, error, level)
        else:
            if new_points:
                error = np.hypot(error, self._new_scatter(places.rows, curve, level))
            reach = self._errors_for(level) * error
            ends = curve - reach, curve + reach
        lower, upper = map(places.shaped, ends)
        return lower, upper

    def _errors_for(self, level: float) -> Floats:
        """How many errors an interval reaches, for each fit and with an axis for the places."""
        return np.asarray(self._record.shaped(errors_for(level, self._record.noise_dof))[..., None])

    def _new_scatter(self, places: list[Floats], curve: Floats, level: float) -> Floats:
        """The standard deviation of new points; or under a robust loss, what serves for it."""
        points, noise = self._points, self._noise
        if isinstance(noise, LogProbNoise):
            raise LeafwiseValueError(
                "A log_prob does not say what values new points can take.\nUse band(x) for the "
                "curve, or draw new points from your distribution about it."
            )
        stated = points.sigma if points.covariance is None else self._error_bars()
        sigma = None if stated is None else _bands.between_points(points, stated, places)
        if isinstance(noise, FittedNoise):
            return self._deviations(noise, curve, sigma)
        scatter = np.ones(1) if sigma is None else sigma
        if points.x_sigma is not None:
            step = _bands.between_points(points, points.x_sigma, places)
            slopes = self._each(_slope, places[0].astype(float_dtype()), None)
            scatter = np.hypot(scatter, slopes * step)
        if self._setting.is_robust:  # no distribution is claimed, so the residuals' own serves
            bars = 1 if stated is None else self._residual_bars()
            assert bars is not None
            misses = np.abs((points.y - self._fitted) / bars).reshape(*np.shape(self.cost), -1)
            # A row with no points has no curve either, so any number will do for it.
            misses = np.where(np.isnan(misses).all(axis=-1, keepdims=True), 0, misses)
            reach = np.nanquantile(misses, level, axis=-1, keepdims=True)
            return np.asarray(scatter * reach / errors_for(level, np.full(1, np.inf)))
        if self._record.objective.needs_scatter:
            return np.asarray(scatter * np.sqrt(np.divide(self.cost, self.dof))[..., None])
        return scatter
