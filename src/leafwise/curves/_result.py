"""What `fit_curve` returns."""

import dataclasses
import numbers
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial, wraps
from typing import Any, Literal, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from leafwise.curves import _bands, _checks, _counts, _figure, _red, _report, _scatter, _storing
from leafwise.curves._choosing import NOISES
from leafwise.curves._data import Points, flat, float_dtype
from leafwise.curves._features import Floats
from leafwise.curves._fitted import Fitted, Proportional, Red
from leafwise.curves._noise import BothAxes, Known, Likelihood, Noise, Poisson, Written
from leafwise.curves._params import params_of_curve
from leafwise.curves._properties import peak_properties, peak_property
from leafwise.curves._shapes import Exponential, Function, Peak, Polynomial
from leafwise.curves._storing import Setting
from leafwise.curves._terms import NOISE, evaluate, names_noise, term_values, terms, without_noise
from leafwise.data import as_floats, unit_of
from leafwise.errors import LeafwiseValueError, _require
from leafwise.fitting import FitResult
from leafwise.fitting.inference import Refitter, check_level, errors_for
from leafwise.fitting.results import (
    Evidence,
    FitRecord,
    ModelFunction,
    SharedRecord,
    faults,
    in_scope_of_fit,
    listed,
    names,
    refit,
)
from leafwise.functions import Calls, calling, is_ours, knowing
from leafwise.params import Parameterization
from leafwise.programs import jitted
from leafwise.solvers import Curvature, Status
from leafwise.tree import StoredClass, Table, is_array, join, quoted, register_stored, walk

T = TypeVar("T")

_ROUNDING = 1e3
"""Residuals within this many roundings of the data are those of an exact fit, and not noise."""

_FEW_POINTS = 10
"""For each parameter. With 2, a 68% interval under Student's noise covers 64%."""

_FAR = 10
"""With x this many of its ranges from zero, each power of x costs over a digit."""


def arguments(
    noise: Noise, points: Points, more: dict[str, Any] | None = None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The data that a noise model reads, with one axis of fits, and their `in_axes`.

    Any `more` arrays have the shape of the batch in front.
    """
    own, lead = noise.data(points), len(points.batch)
    axes = {name: 0 if lead and array.ndim > lead else None for name, array in own.items()}
    own, axes = own | (more or {}), axes | dict.fromkeys(more or (), 0 if lead else None)
    data = {k: v if axes[k] is None else v.reshape(-1, *v.shape[lead:]) for k, v in own.items()}
    data |= noise.common(points)
    data = {
        k: v.astype(float_dtype(), copy=False) if v.dtype.kind == "f" else v
        for k, v in data.items()
    }
    return data, dict.fromkeys(data) | axes


def _knowing_empty_rows(record: FitRecord, points: Points) -> FitRecord:
    """A likelihood is one number, so its fit cannot tell a row with no points from a failure."""
    rows, has_points = record.batch, np.ravel(points.used.any(axis=-1))
    if has_points.all():
        return record
    found = rows.estimates
    found = found._replace(used=found.used * has_points, lost=found.lost * has_points)
    rows = dataclasses.replace(rows, estimates=found)
    return dataclasses.replace(record, own=rows) if isinstance(record, SharedRecord) else rows


def _of_noise(record: FitRecord) -> NDArray[np.bool_]:
    """Which entries are those of fitted noise."""
    return np.array(
        [names_noise(record.layout.name(i)) for i in range(len(record.layout.origins))], bool
    )


def _without_flags_of_noise(record: FitRecord) -> FitRecord:
    names = "at_bound", "undetermined", "switched_off"
    flags = {name: getattr(record.estimates, name) for name in names}
    kept = {name: flag & ~_of_noise(record) for name, flag in flags.items() if flag is not None}
    return dataclasses.replace(record, estimates=record.estimates._replace(**kept))


def _slopes(function: Callable[[Any], Any], at: Any) -> Any:
    try:
        return jax.jacfwd(function)(at).T
    except TypeError:  # a custom_vjp has no forward mode
        return jax.jacrev(function)(at).T


def _slope(curve: Any, noise: Any, x: Any) -> Any:
    return jax.jvp(partial(evaluate, curve), [jnp.asarray(x)], [jnp.ones_like(x)])[1]


def _known(values: Floats) -> jax.Array:
    """As JAX's array, which a function that is written with NumPy may still read."""
    array = jnp.asarray(values)
    knowing([(array, values)])
    return array


def _on_host(leaf: Any) -> Any:
    """Shapes compute with NumPy if they can, which spares JAX compiling each operation."""
    return np.asarray(leaf) if isinstance(leaf, jax.Array) else leaf


@in_scope_of_fit
class CurveResult(FitResult[T]):
    """A `FitResult` whose `model` is the fitted curve, and which keeps the data."""

    def __init__(
        self,
        record: FitRecord,
        refitter: Any,
        setting: Setting,
        unrestricted: Refitter | None = None,
    ) -> None:
        """`unrestricted` refits by the plain likelihood, where the fit's own is restricted."""
        super().__init__(_knowing_empty_rows(record, setting.points), refitter)
        self._unrestricted = unrestricted
        self._setting, self._points, self._noise = setting, setting.points, NOISES[setting.noise]

    def _code(self) -> list[Any]:
        return [*super()._code(), *(term for _, term in terms(self._setting.like))]

    @cached_property
    def _plain(self) -> FitResult[Any]:
        """The fit of the curve together with any fitted noise."""
        return FitResult(self._record, self._refitter)

    def _curve(self, model: Any) -> Any:
        return without_noise(model, self._setting.like) if self._noise.units else model

    @cached_property
    def model(self) -> T:
        """The fitted curve. Fitted noise is in `values` and `errors`, under `noise`."""
        return cast(T, self._curve(self._plain.model))

    @property
    def params(self) -> Parameterization:
        """Those of the curve, as `model` is. They leave out any fitted noise."""
        params = self._plain.params
        return params_of_curve(params, self._curve) if self._noise.units else params

    @property
    def _not_in_posterior(self) -> tuple[str, ...]:
        # The restriction stands in for integrating over the curve, which a sampler does itself.
        return ("args[0].shares",) if isinstance(self._noise, Fitted) else ()

    @property
    def model_axes(self) -> Any:
        """The `in_axes` of `model`. None for a single fit."""
        axes = self._plain.model_axes
        return None if axes is None else self._curve(axes)

    @property
    def dof(self) -> Any:
        """The points used, less the directions that they determine."""
        if not isinstance(self._noise, Likelihood):
            return self._plain.dof
        return self._per_fit(
            self._totals(self._points.used.sum(axis=-1)) - self._record.estimates.determined
        )

    @property
    def aic(self) -> Any:
        """-2 `log_likelihood` + 2k, where k counts the estimated parameters of the noise too.

        A robust loss has no likelihood, so there it is that of `fit`, and on a scale of its own.
        """
        return self._plain.aic if self._setting.is_robust else self._per_fit(self._evidence().aic)

    @property
    def bic(self) -> Any:
        """As `aic`, with k ln N for 2k."""
        return self._plain.bic if self._setting.is_robust else self._per_fit(self._evidence().bic)

    def _evidence(self, *, as_one: bool = False) -> Evidence:
        found, points, rows = super()._evidence(as_one=as_one), self._points, self._record.batch

        def totals(by_row: Any) -> Any:
            by_row = np.where(points.used.any(axis=-1), by_row, 0)
            return by_row.reshape(len(found.points), -1).sum(axis=1) if by_row.size else by_row

        noise = self._noise
        if isinstance(noise, BothAxes):
            noise, points = Known(), dataclasses.replace(points, sigma=self._residual_bars())
        surplus = 0 if self._setting.surplus is None else self._setting.surplus
        found = found._replace(
            log_likelihood=found.log_likelihood + totals(noise.constant(points) + surplus),
            points=totals(points.used.sum(axis=-1)),
            noise=self._noise.name,
            data=points.y.reshape(len(found.points), -1),
        )
        if not noise.units:
            return found
        # An entry of the noise counts even when it has no effect, as a length with no red noise.
        count, idle = totals(_of_noise(rows).sum()), 0
        if rows is not self._record:
            count = count + _of_noise(self._record).sum()
        if rows.has_errors:
            flags = (rows.estimates.undetermined | rows.estimates.switched_off) & _of_noise(rows)
            idle = totals(flags.sum(axis=1).reshape(points.batch))
        return found._replace(curve_count=found.curve_count + idle - count, noise_count=count)

    def _totals(self, by_row: Any) -> Any:
        """Sums over the rows of each fit, of which a shared fit has many."""
        return np.reshape(by_row, (np.size(self._plain.cost), -1)).sum(axis=1)

    def propagate(self, fn: Callable[[T], Any]) -> tuple[Any, Any]:
        """`(value, error)` of any function of the curve, to first order."""
        return self._plain.propagate(self._of_curve(fn) if callable(fn) else fn)

    def _of_curve(self, function: Callable[[T], Any]) -> Callable[[Any], Any]:
        """The same function, of a model that may hold fitted noise too."""
        return wraps(function, updated=())(lambda model: function(self._curve(model)))

    def profile(self, name: str | Callable[[T], Any], level: float = 0.6827) -> tuple[Any, Any]:
        """As for any fit. `name` may also be the `height` or `fwhm` of a peak."""
        function = name if callable(name) else peak_property(self._setting.like, name)
        if function is None:
            return self._plain.profile(name, level)
        return self._plain.profile(self._of_curve(function), level)

    def predict(self, x: Any) -> tuple[Any, Any]:
        """The curve at `x` and its standard error, in the unit of y, after any axes of a batch.

        The error is that of the curve, without the noise of a new point. It is None if the fit ran
        with `errors=False`.
        """
        places = self._places(x)
        row = places.ravel().astype(float_dtype())
        if self._record.has_errors:
            found = self.propagate(lambda curve: evaluate(curve, _known(row)))
        else:
            found = self._each(lambda curve, _, x: evaluate(curve, x), row, None), None
        value, error = (
            v if v is None else v.reshape(v.shape[:-1] + places.shape)[()] for v in found
        )
        return value, error

    def _places(self, x: Any) -> Floats:
        own, name = unit_of(x), self._points.units[0]
        unit = _require("astropy.units", "units").Unit(name) if own is not None and name else None
        return as_floats(x, "x", unit, of="the x of the fit")

    def band(self, x: Any, level: float = 0.95, new_points: bool = False) -> tuple[Any, Any]:
        """`(lower, upper)` at each `x`, laid out as `predict` gives the curve.

        The band holds the true curve at any one x, or with `new_points` a new, independent
        measurement there. Stated errors are interpolated to `x`.
        """
        self._needs_errors("band")
        level, places = check_level(level), self._places(x)
        curve, error = self.predict(places.ravel())
        if new_points and isinstance(self._noise, Poisson):
            ends = _bands.of_counts(curve, error, level)
        else:
            if new_points:
                error = np.hypot(error, self._new_scatter(places.ravel(), curve, level))
            reach = self._errors_for(level) * error
            ends = curve - reach, curve + reach
        lower, upper = (end.reshape(end.shape[:-1] + places.shape)[()] for end in ends)
        return lower, upper

    def _errors_for(self, level: float) -> Floats:
        """How many errors an interval reaches, for each fit and with an axis for the places."""
        return np.asarray(self._record.shaped(errors_for(level, self._record.noise_dof))[..., None])

    def _new_scatter(self, places: Floats, curve: Floats, level: float) -> Floats:
        """The standard deviation of new points; or under a robust loss, what serves for it."""
        points, noise = self._points, self._noise
        if isinstance(noise, Written):
            raise LeafwiseValueError(
                "A log_prob does not say what values new points can take.\nUse band(x) for the "
                "curve, or draw new points from your distribution about it."
            )
        stated = points.sigma if points.covariance is None else self._error_bars()
        known = None if stated is None else _bands.between_points(points, stated, places)
        if isinstance(noise, Fitted):
            every = self.values | self.fixed
            sizes = {k: every[f"{NOISE}.{k}"][..., None] for k in noise.units}
            return np.asarray(noise.deviations(sizes, curve, 0 if known is None else known))
        scatter = np.ones(1) if known is None else known
        if points.x_sigma is not None:
            step = _bands.between_points(points, points.x_sigma, places)
            slopes = self._each(_slope, places.astype(float_dtype()), None)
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

    def _each(self, function: Callable[[Any, Any, Any], Any], data: Any, axes: Any) -> Floats:
        """`function(curve, noise, data)` for every fit. Mapped data have one axis of fits."""
        structure: Any
        leaves, structure = jax.tree.flatten(self._plain.model)
        batch = self._points.batch
        mapped = structure.flatten_up_to(self._plain.model_axes) if batch else [None] * len(leaves)
        arrays = {i: np.asarray(leaf) for i, leaf in enumerate(leaves) if is_array(leaf)}
        rows = {i: None if mapped[i] is None else 0 for i in arrays}
        arrays = {
            i: a if rows[i] is None else a.reshape(-1, *a.shape[len(batch) :])
            for i, a in arrays.items()
        }

        def one(arrays: dict[int, Any], data: Any) -> Any:
            model = structure.unflatten(arrays.get(i, leaf) for i, leaf in enumerate(leaves))
            noise = model[NOISE] if self._noise.units else None
            return function(self._curve(model), noise, data)

        def each(*given: Any) -> Any:
            knowing(zip(*map(jax.tree.leaves, (given, (arrays, data))), strict=True))
            return jax.vmap(one, (rows, axes), axis_size=int(np.prod(batch)))(*given)

        with jax.debug_nans(False), calling(self._calls()):
            found = np.asarray((jitted(each) if batch else one)(arrays, data), float)
        return found.reshape(*batch, *found.shape[1:]) if batch else found

    @cached_property
    def _calls(self) -> Callable[[], Calls]:
        """How the curve's own functions can be traced, as judged at the first row's points."""
        if all(is_ours(x) and not isinstance(x, Function) for _, x in terms(self._setting.like)):
            return Calls
        row = np.resize(self._points.x, self._points.y.shape[-1]).astype(float_dtype())
        return ModelFunction(self._record, lambda m: evaluate(self._curve(m), _known(row))).calls

    def _along(self, function: Callable[[Any, Any, Any], Any], data: Any, axes: Any) -> Floats:
        """The slopes of a `function` for `_each`, per error along each axis of the covariance.

        They are by row, axis and output. The axes that the rows share come first.
        """
        fits, batch = self._record.rows(self._positions), self._points.batch
        found = fits.estimates
        factor = np.where(found.kinds[:, None] == Curvature.DETERMINED, found.factor, 0)
        each = [fits.by_path(column) for column in np.moveaxis(np.nan_to_num(factor), -1, 0)]
        moves = {path: np.stack([axis[path] for axis in each], axis=-1) for path in each[0]}
        if batch:
            moves = {path: m.reshape(-1, *m.shape[len(batch) :]) for path, m in moves.items()}

        def slopes(curve: Any, noise: Any, given: Any) -> Any:
            data, moves = given

            def moved(tree: Any, steps: Any) -> Any:
                leaves = [
                    x.value + moves[x.path] @ steps if x.path in moves else x.value
                    for x in walk(tree).leaves()
                ]
                return jax.tree.unflatten(jax.tree.structure(tree), leaves)

            def at(steps: Any) -> Any:
                sizes = noise and moved({NOISE: noise}, steps)[NOISE]
                return function(moved(curve, steps), sizes, data)

            return _slopes(at, jnp.zeros(len(each), factor.dtype))

        changes = self._each(slopes, (data, moves), (axes, 0))
        return np.nan_to_num(changes.reshape(-1, *changes.shape[-2:]), posinf=0, neginf=0)

    @property
    def _tangents(self) -> Floats:
        """The slopes of the curve at the points, along those axes."""
        given = arguments(Noise(), self._points)
        return self._along(lambda curve, _, data: evaluate(curve, data["x"]), *given)

    @cached_property
    def _fitted(self) -> Floats:
        return self._each(
            lambda curve, _, data: evaluate(curve, data["x"]), *arguments(Noise(), self._points)
        )

    @property
    def residuals(self) -> Floats:
        """The data less the curve, laid out as `y` was, with NaN where a point was left out."""
        return np.moveaxis(self._points.y - self._fitted, -1, self._points.axis)

    @cached_property
    def _test(self) -> tuple[Floats, Floats, Floats] | None:
        """The statistic that tests each fit, with its mean and variance if the model is right."""
        if (
            not self._noise.is_known
            or self._setting.is_robust
            or self._record.objective.needs_scatter
        ):
            return None
        cost, dof = np.ravel(self.cost), np.ravel(self.dof).astype(float)
        if not isinstance(self._noise, Poisson):
            return cost, dof, 2 * dof
        moments = _counts.deviance_moments(np.where(self._points.used, self._fitted, np.nan))
        mean, variance = map(self._totals, moments)
        fitted = self._totals(self._points.used.sum(axis=-1)) - dof
        return 2 * cost, mean - fitted, variance * dof / np.maximum(dof + fitted, 1)

    @property
    def p_value(self) -> Any:
        """The chance of a worse fit, if the curve and the stated noise are right.

        None if the size of the noise was fitted, or the loss is robust.
        """
        if self._test is None:
            return None
        chances = _checks.chi_square_tail(*self._test).reshape(np.shape(self.cost))
        return chances if chances.ndim else chances.item()

    def plot(self, ax: Any = None, *, level: float = 0.6827) -> Any:
        """Draw the data, the curve with its confidence band, its components, and the residuals.

        Returns the upper axes. Given axes give up their lowest quarter to the residuals.
        """
        if self._points.batch:
            raise LeafwiseValueError(
                f"plot takes one fit, but this is a batch of shape {self._points.batch}.\n"
                "Use result[i].plot()."
            )
        if not isinstance(level, numbers.Real) or not 0 < level < 1:
            raise LeafwiseValueError(f"level is {level!r}.\nPass a probability, such as 0.95.")
        if not self._points.used.any():
            raise LeafwiseValueError("Every point of this fit was left out.\nPlot another row.")
        grid = _figure.grid_for(self._points)
        order: slice | NDArray[np.intp] = slice(None)
        try:
            curve, error = self.predict(grid)
        except (TypeError, ValueError):  # the curve holds an array with a value for each point
            grid, order = self._points.x, np.argsort(self._points.x)
            curve, error = self.predict(grid)
        band = None if error is None else error[order] * self._errors_for(level).item()
        parts = {name: values[order] for name, values in self._components(grid).items()}
        drawing = _figure.Drawing(
            self._points,
            self._error_bars(),
            self.residuals,
            self._residual_bars(),
            grid[order],
            curve[order],
            band,
            level,
            parts,
        )
        return _figure.draw(drawing, ax)

    def _components(self, grid: Floats) -> dict[str, Floats]:
        """Each term, standing on the background: what is not a peak, or else the polynomials."""
        each = dict(terms(jax.tree.map(_on_host, self.model)))
        values = {
            k: np.asarray(term_values(k, v, grid.astype(float_dtype()))) for k, v in each.items()
        }
        above = [path for path, term in each.items() if isinstance(term, Peak)]
        above = above or [path for path, term in each.items() if not isinstance(term, Polynomial)]
        background = sum(v for path, v in values.items() if path not in above)
        # A lone term on its background is the fit itself.
        shown = [path for path in each if len(each) > 1 and [path] != above]
        labels = {p: f"{type(each[p]).__name__} {p}" if p.startswith("[") else p for p in shown}
        return {labels[p]: values[p] + background if p in above else values[p] for p in shown}

    def _residual_bars(self) -> Floats | None:
        """The error bars, plus what an error in x does along the slope."""
        if isinstance(self._noise, BothAxes):
            return self._each(self._noise.along_y, *arguments(self._noise, self._points))
        return self._error_bars()

    def _error_bars(self) -> Floats | None:
        points = self._points
        if points.covariance is not None:
            return np.sqrt(np.abs(np.diag(points.covariance)))
        if isinstance(self._noise, Poisson):
            return np.sqrt(np.maximum(self._fitted, 0))
        if isinstance(self._noise, Written):
            return None
        if isinstance(self._noise, Fitted):
            every = self.values | self.fixed
            sizes = {k: every[f"{NOISE}.{k}"][..., None] for k in self._noise.units}
            known = 0 if points.sigma is None else points.sigma
            return np.asarray(self._noise.deviations(sizes, self._fitted, known))
        if points.sigma is None and self.dof > 0:
            return np.full(points.y.shape, np.sqrt(self.cost / self.dof))
        return points.sigma

    def to_pandas(
        self, level: float | None = None, method: Literal["wald", "profile"] | None = None
    ) -> Any:
        """As for any fit, with the height and width of each peak among the entries.

        A batch has those only if it is asked for intervals.
        """
        frame = super().to_pandas(level, method)
        if self._setting.units and frame.index.name == "name":
            frame["unit"] = [self._setting.units.get(name, "") for name in frame.index]
        return frame

    def _derived(
        self, record: FitRecord, refitter: Any, positions: NDArray[np.intp]
    ) -> "CurveResult[T]":
        unrestricted = self._unrestricted if refitter else None
        if unrestricted and not isinstance(record, SharedRecord):
            unrestricted = unrestricted.rows(np.ravel(positions))
        return CurveResult(record, refitter, self._setting.rows(positions), unrestricted)

    def _refitted(self, held: Mapping[str, Any]) -> "CurveResult[T]":
        record, refitter = refit(self._record, self._refitter, held)
        setting, unrestricted = self._setting, None
        if self._unrestricted:
            plain, unrestricted = refit(self._record, self._unrestricted, held)
            setting = setting.with_surplus(record, plain)
            if not (_of_noise(record).any() or _of_noise(record.batch).any()):
                record = record.with_noise_dof(np.inf)  # noise that is held is known
        return CurveResult(record.blanked(), refitter, setting, unrestricted)

    def __reduce__(self) -> Any:
        return CurveResult, (self._record, None, self._setting)

    @cached_property
    def _is_white(self) -> NDArray[np.bool_]:
        """Which fits white noise alone explains about as well."""
        if not isinstance(self._noise, Red):
            return np.zeros(1, bool)
        white = self._totals(
            _red.white_objective(self._points.y - self._fitted, self._points.sigma)
        )
        return np.asarray(white + np.ravel(self.log_likelihood) < _red.SIGNIFICANT)

    @cached_property
    def _excused(self) -> FitRecord:
        """The record, less the flags that only say that one kind of noise is absent."""
        record = self._record
        if not self._noise.units:
            return record
        if isinstance(record, SharedRecord):
            record = dataclasses.replace(record, own=_without_flags_of_noise(record.own))
        return _without_flags_of_noise(record)

    def _faults(self) -> Iterator[str]:
        """What the call warns of."""
        yield from faults(self._excused)
        yield from self._far_from_zero()
        yield from self._starved()
        yield from self._without_scatter()

    def _far_from_zero(self) -> Iterator[str]:
        x, undetermined = self._points.x, self.undetermined or {}
        if np.abs(x).min() <= _FAR * np.ptp(x):
            return
        for path, term in terms(self._setting.like):
            if isinstance(term, Exponential) or (isinstance(term, Polynomial) and term.degree):
                name = join(path, f".{term.linear}")
                is_lost = np.any(undetermined.get(name, False)) or not np.any(self.success)
                if is_lost and np.ptp(x):
                    yield (
                        f"{quoted(name)} describes the curve at x = 0, far from the data, which "
                        "costs precision. Measure x from nearer them, as with x - x.min()."
                    )

    def _without_scatter(self) -> Iterator[str]:
        rows = self._record.batch
        is_refused = (rows.estimates.status == Status.INVALID_START) & ~rows.is_empty
        if self._noise.units and is_refused.any():
            yield "A row that the curve passes through exactly has no noise to fit, and ends so."

    def _starved(self) -> Iterator[str]:
        if isinstance(self._noise, Poisson):
            y = self._points.y
            if (is_starved := self._fitted < _counts.FLOOR * y).any():
                at = ", ".join(map(str, np.argwhere(is_starved)[0]))
                yield (
                    f"The curve expects no counts, or fewer, at y[{at}] and "
                    f"{is_starved.sum() - 1:,} other points, so the likelihood and its errors do "
                    "not hold. Add a background, and keep it from going negative with Bounds(0)."
                )

    def _few_points(self) -> Iterator[str]:
        rows = self._record.batch
        used, count = np.ravel(self._points.used.sum(axis=-1)), rows.estimates.determined
        if rows.has_errors and np.any(rows.began & (used < _FEW_POINTS * count)):
            yield (
                f"With under {_FEW_POINTS} points for each parameter, a log_prob may be far from "
                f"normal, so the symmetric intervals of {names(rows, rows.estimates.errors != 0)} "
                "may not cover. Use profile."
            )

    def _cautions(self) -> Iterator[str]:
        yield from self._far_from_zero()
        yield from self._starved()
        yield from self._without_scatter()
        fits = self._record.rows(self._positions, with_factor=False)
        yield from _checks.vague_noise(
            self._noise, fits.noise_dof[fits.began], listed(fits.layout, ~_of_noise(fits))
        )
        converged = np.ravel(self.success)
        if self._test is not None:
            factors = np.sqrt(self._dispersion(*self._test[:2]))
            yield from _checks.size(
                self._noise, np.ravel(self.p_value)[converged], factors[converged]
            )
        if isinstance(self._noise, Written):  # the curve need not be the mean of y
            yield from self._few_points()
            return
        points = self._points
        residuals = self._each(self._noise.for_checks, *arguments(self._noise, points))
        rows = np.flatnonzero(self._is_noisy & converged)
        can_be_red = self._noise.name in ("scatter", "sigma")
        yield from _checks.correlation(
            self._noise, points.in_order(residuals)[rows], can_be_red=can_be_red
        )
        # A robust loss has the sandwich covariance, which allows for unequal scatter.
        is_independent = can_be_red or isinstance(self._noise, Proportional)
        if is_independent and self._record.has_errors and not self._setting.is_robust:
            yield from self._unequal_scatter(flat(residuals)[rows], rows)

    @property
    def _is_noisy(self) -> NDArray[np.bool_]:
        """Which rows have residuals beyond rounding."""
        y = flat(self._points.y)
        floor = _ROUNDING * np.finfo(float_dtype()).eps * np.fmax.reduce(np.abs(y), axis=1)
        return np.asarray(np.fmax.reduce(np.abs(y - flat(self._fitted)), axis=1) > floor)

    def _dispersion(self, statistic: Floats, mean: Floats) -> Floats:
        """The variance of each fit's data over that which was stated."""
        if not isinstance(self._noise, Poisson):
            return statistic / mean
        squares, expected = map(
            self._totals, _counts.dispersion_terms(self._fitted, self._points.y)
        )
        used = self._totals(self._points.used.sum(axis=-1))
        return np.asarray(squares / expected * used / np.ravel(self.dof))

    def _unequal_scatter(self, residuals: Floats, rows: NDArray[np.intp]) -> Iterator[str]:
        x = flat(np.broadcast_to(self._points.x, self._points.y.shape))[rows]
        yield from _scatter.trend(
            residuals,
            x,
            flat(self._fitted)[rows],
            lambda some: self._influence(rows[some]),
            partial(_checks.for_unequal_scatter, self._noise),
        )
        own = self._record.batch
        if own is not self._record and own.objective.needs_scatter and own.dof is not None:
            yield from _scatter.between_rows(np.nansum(residuals**2, axis=1), own.dof[rows])

    def _influence(self, rows: NDArray[np.intp]) -> _scatter.Influence:
        part = self._derived(self._record.rows(rows), None, rows) if self._points.batch else self
        points, fits = part._points, part._record
        sigma = part._error_bars() if self._noise.units else points.sigma
        scales = np.where(points.used, 1 if sigma is None else 1 / sigma, 0)
        tangents = part._tangents * flat(scales)[:, None]
        squares = np.sum(tangents**2, axis=1)
        leverages = squares * (part._evidence().curve_count / squares.sum(axis=1))[:, None]
        factor = np.nan_to_num(fits.estimates.factor[:, ~_of_noise(fits)])
        return _scatter.Influence(leverages, factor @ tangents)

    def _properties(self) -> dict[str, tuple[Floats, Floats]]:
        if not self._record.has_errors:
            return {}
        return peak_properties(self._record.rows(self._positions), self._setting.like, self.fixed)

    def _table(self) -> Table:
        return self._report

    @cached_property
    def _report(self) -> Table:
        table = FitResult(self._excused, None)._table()
        excused = [
            path
            for path, flags in (self.at_bound.items() if self._noise.units else ())
            if path.startswith(f"{NOISE}.") and not flags.ndim and flags
        ]
        table = _report.with_rows(
            table, self._properties(), np.asarray(self.success), self._setting.units, excused
        )
        title = table.title
        if not np.ndim(self.cost):
            cost = self.cost * (2 if isinstance(self._noise, Likelihood) else 1)
            cost = -2 * self.log_likelihood if self._noise.units else cost
            statistic = "Robust cost" if self._setting.is_robust else self._noise.statistic
            opening = (
                self.message if self.success else "Not converged: this is the best point found."
            )
            title = _report.title(opening, statistic, cost, self.dof, self.p_value)
        return dataclasses.replace(
            table,
            title=title,
            warnings=[*table.warnings, *self._cautions()],
            notes=[
                *table.notes,
                *_report.notes(self._points, self._is_white),
            ],
            footer=_report.without_omissions(table.footer),
        )


def _restored(state: dict[str, Any], version: int) -> CurveResult[Any]:
    record = state["fit"]._record
    return CurveResult(record, None, _storing.from_state(state, record.batch.shape))


register_stored(
    StoredClass(
        CurveResult,
        "leafwise.CurveResult",
        _storing.VERSION,
        state=lambda result: {"fit": result._plain} | _storing.to_state(result._setting),
        restore=_restored,
        models=_storing.MODELS,
        paths=_storing.PATHS,
    )
)
