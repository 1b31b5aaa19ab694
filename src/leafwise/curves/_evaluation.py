"""A fitted curve at its own points, for every row of a batch."""

from collections.abc import Callable
from functools import cached_property, wraps
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from leafwise.curves._choosing import NOISES
from leafwise.curves._features import Floats
from leafwise.curves._fitted import FittedNoise
from leafwise.curves._form import Sites
from leafwise.curves._grids import changes_without
from leafwise.curves._noise import ErrorsInX, LogProbNoise, Noise, Poisson
from leafwise.curves._points import Points, float_dtype
from leafwise.curves._shapes import is_built_in
from leafwise.curves._storing import Setting
from leafwise.curves._terms import NOISE, evaluate, every_term, names_noise, without_noise
from leafwise.curves._witness import Witness
from leafwise.fitting import FitResult
from leafwise.fitting.results import (
    FitRecord,
    ModelFunction,
    in_scope_of_fit,
)
from leafwise.functions import Calls, calling, knowing
from leafwise.programs import jitted
from leafwise.solvers import Curvature
from leafwise.tree import is_array, walk

T = TypeVar("T")


def arguments(
    noise: Noise, points: Points, more: dict[str, Any] | None = None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The data that a noise model reads, with one axis of fits, and their `in_axes`.

    Any `more` arrays have the shape of the batch in front.
    """
    own, lead = noise.data(points), len(points.batch)
    has_rows = {k: points.has_own_x if k == "x" else v.ndim > lead for k, v in own.items()}
    axes = {name: 0 if lead and flag else None for name, flag in has_rows.items()}
    own, axes = own | (more or {}), axes | dict.fromkeys(more or (), 0 if lead else None)

    def as_rows(array: Any) -> Any:
        return array.reshape(-1, *array.shape[lead:])

    def narrowed(array: Any) -> Any:
        return array.astype(float_dtype(), copy=False) if array.dtype.kind == "f" else array

    data = {k: v if axes[k] is None else jax.tree.map(as_rows, v) for k, v in own.items()}
    data = {k: jax.tree.map(narrowed, v) for k, v in (data | noise.common(points)).items()}
    return data, dict.fromkeys(data) | axes


def of_noise(record: FitRecord) -> NDArray[np.bool_]:
    """Which entries are those of fitted noise."""
    return np.array(
        [names_noise(record.layout.name(i)) for i in range(len(record.layout.origins))], bool
    )


def _slopes(function: Callable[[Any], Any], at: Any) -> Any:
    try:
        return jax.jacfwd(function)(at).T
    except TypeError:  # a custom_vjp has no forward mode
        return jax.jacrev(function)(at).T


def as_known_arrays(values: Any) -> Any:
    """As JAX's arrays, which a function that is written with NumPy may still read."""
    arrays = jax.tree.map(jnp.asarray, values)
    knowing(zip(jax.tree.leaves(arrays), jax.tree.leaves(values), strict=True))
    return arrays


@in_scope_of_fit
class EvaluatedCurve(FitResult[T]):
    """The part of a `CurveResult` that keeps the data, and evaluates the curve on them."""

    def __init__(self, record: FitRecord, refitter: Any, setting: Setting) -> None:
        super().__init__(record, refitter)
        self._setting, self._points, self._noise = setting, setting.points, NOISES[setting.noise]

    def _code(self) -> list[Any]:
        return [*super()._code(), *(term for _, term in every_term(self._setting.like))]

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

    def _of_curve(self, function: Callable[[T], Any]) -> Callable[[Any], Any]:
        """The same function, of a model that may hold fitted noise too."""
        return wraps(function, updated=())(lambda model: function(self._curve(model)))

    def _totals(self, by_row: Any) -> Any:
        """Sums over the rows of each fit, of which a shared fit has many."""
        return np.reshape(by_row, (np.size(self._plain.cost), -1)).sum(axis=1)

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
        if self._is_built_in:
            return Calls
        row = self._points.sites_of(0)
        return ModelFunction(
            self._record, lambda m: evaluate(self._curve(m), as_known_arrays(row))
        ).calls

    @property
    def _is_built_in(self) -> bool:
        return all(is_built_in(term) for _, term in every_term(self._setting.like))

    def _changes_without(self, dropped: NDArray[np.bool_], row: int) -> bool:
        """Whether one row's curve changes at its other points, if these are dropped from x."""
        variables = [np.ravel(x) for x in Sites.of(self._points.sites_of(row)).variables]
        curve = self._curve_of_row(row)
        return changes_without(curve, self._calls(), variables, self._points.form, dropped)

    def _curve_of_row(self, row: int) -> Any:
        fits = (
            self._record.rows(np.asarray(row), with_factor=False)
            if self._points.batch
            else self._record
        )
        return self._curve(fits.model(fits.values))

    def _witness(self) -> Witness | None:
        if self._is_built_in or not (began := self._record.batch.began).any():
            return None
        row = int(began.argmax())
        return Witness.of(self._curve_of_row(row), self._points.sites_of(row))

    def _check_unchanged(self) -> None:
        if self._setting.witness:
            self._setting.witness.check()

    @property
    def _may_read_whole_x(self) -> bool:
        """Whether the curve is a user's own, and its points are a row."""
        return not self._is_built_in and len(self._points.form.shape) == 1

    def _depends_on(self, part: slice) -> bool:
        """Whether the curve at other points depends on those in this part of the data's x."""
        if not (self._may_read_whole_x and (began := self._record.batch.began).any()):
            return False
        dropped = np.zeros(self._points.form.size, bool)
        dropped[part] = True
        return self._changes_without(dropped, int(began.argmax()))

    @cached_property
    def _depends_on_spacing(self) -> bool:
        return self._depends_on(slice(1, -1, 2))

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
        self._check_unchanged()
        return self._each(
            lambda curve, _, data: evaluate(curve, data["x"]), *arguments(Noise(), self._points)
        )

    @property
    def residuals(self) -> NDArray[Any]:
        """The data less the curve, laid out as `y` was, with NaN where a point was left out.

        For the groups of a table, there is one for each of its rows, in its order.
        """
        return self._points.as_given(self._points.y - self._fitted)

    def _deviations(self, noise: FittedNoise, curve: Floats, sigma: Floats | None) -> Floats:
        """The standard deviations that fitted noise has where the curve has these values."""
        every = self.values | self.fixed
        sizes = {k: every[f"{NOISE}.{k}"][..., None] for k in noise.units}
        heights = self._points.form.moduli(curve)
        return np.asarray(noise.deviations(sizes, heights, 0 if sigma is None else sigma))

    def _residual_bars(self) -> Floats | None:
        """The error bars, plus what an error in x does along the slope."""
        if isinstance(self._noise, ErrorsInX):
            return self._each(self._noise.along_y, *arguments(self._noise, self._points))
        return self._error_bars()

    def _error_bars(self) -> Floats | None:
        points = self._points
        if points.covariance is not None:
            return np.sqrt(np.abs(np.diag(points.covariance)))
        if isinstance(self._noise, Poisson):
            return np.sqrt(np.maximum(self._fitted, 0))
        if isinstance(self._noise, LogProbNoise):
            return None
        if isinstance(self._noise, FittedNoise):
            return self._deviations(self._noise, self._fitted, points.sigma)
        if points.sigma is None and np.any(self.dof > 0):
            scatter = np.sqrt(np.divide(self.cost, np.where(self.dof > 0, self.dof, np.nan)))
            return np.broadcast_to(np.expand_dims(scatter, -1), points.y.shape)
        return points.sigma
