"""What a fit returns."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any, Generic, Literal, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from leafwise.data import as_array, is_by_label, is_container, is_named, located, per_row, unit_of
from leafwise.errors import (
    LeafwiseIndexError,
    LeafwiseTypeError,
    LeafwiseValueError,
    _warn,
)
from leafwise.fitting.inference import Refitter, check_level, contour, profile_curve
from leafwise.fitting.results import (
    _across,
    _dataset,
    _frame,
    _intervals,
    _maps,
    _plots,
    _report,
    _storing,
)
from leafwise.fitting.results._evidence import Evidence, evidence
from leafwise.fitting.results._fixed import fixed_values
from leafwise.fitting.results._gathering import is_better, is_other_problem, merged, unlike
from leafwise.fitting.results._propagation import propagate
from leafwise.fitting.results._record import FitRecord
from leafwise.fitting.results._refit import refit
from leafwise.fitting.results._sample import sample
from leafwise.fitting.results._scope import in_scope_of_fit
from leafwise.fitting.results._shared import refuse_own_entries
from leafwise.fitting.results._warnings import message, warn_of_faults
from leafwise.params import Parameterization
from leafwise.programs import caller_has_x64
from leafwise.solvers import Array, Status
from leafwise.tree import StoredClass, Table, kind_name, register_stored

T = TypeVar("T")


@in_scope_of_fit
class FitResult(Generic[T]):
    """What `fit` and `minimize` return: the fitted model, its errors, and how the fit ended.

    `values`, `errors` and the like are dicts whose keys are paths, such as `"line.center"`. An
    *entry* is one number of the model: a scalar, or one element of an array. If the fit ran with
    `errors=False`, then `errors`, `undetermined`, `covariance` and `correlation` are None.

    For a batch, whatever differs between the fits has a leading axis, and `result[i]` is the
    result of one fit. If the data had labels, so is `result["label"]`. A fit that could not start
    has NaN for its values.

    With `shared`, all the rows make one fit. So `cost` and the like are single numbers, `names`
    are the shared entries, and only values that each row has for itself have a leading axis.
    """

    def __init__(self, record: FitRecord, refitter: Refitter | None) -> None:
        self._record, self._refitter = record, refitter

    def _code(self) -> list[Any]:
        """The user's functions that a method may call, apart from those that it is passed."""
        selection = self._record.batch.selection
        return [link.function for link in selection.links] if selection else []

    def _per_fit(self, value: Any) -> Any:
        if value is None:
            return None
        return self._record.shaped(value) if self._record.shape else value.item()

    def _by_path(self, name: str) -> Any:
        return self._record.field(name)

    @cached_property
    def model(self) -> T:
        """The model with its fitted values, in the classes of the start, and with ties applied.

        Fitted values are JAX arrays, except that float64 ones are NumPy's while JAX's x64 is off.
        """
        return cast(T, self._record.model(self._record.values))

    @property
    def params(self) -> Parameterization:
        """What was free, constrained and tied. Pass it with `model` to carry on a saved fit."""
        if self._record.batch.row_limits:
            raise LeafwiseValueError(
                "The rows of this fit had limits of their own, which a Parameterization cannot "
                "hold.\nPass the same Bounds again, in a dict."
            )
        # None would not do: as the params of a fit, it frees everything.
        if (selection := self._record.batch.selection) is None:
            raise LeafwiseValueError(
                "This result was saved without its params: they held a tie by function or a "
                "bijector of your own, or release 0.2 saved it, or the model has changed since.\n"
                "Build the Parameterization again, on result.model."
            )
        return Parameterization._of(selection if caller_has_x64() else selection.narrowed())

    @property
    def model_axes(self) -> Any:
        """The `in_axes` of `model`, for `jax.vmap` or another fit. None for a single fit."""
        record = self._record
        return (
            record.layout.reference.structure.unflatten(record.axes) if record.batch.shape else None
        )

    @property
    def success(self) -> Any:
        """Whether the fit converged: a bool, or an array of them."""
        return self._per_fit(self._record.estimates.status == Status.CONVERGED)

    @property
    def status(self) -> Any:
        """A `Status`, or an integer array of them."""
        status = self._record.estimates.status
        return self._record.shaped(status) if self._record.shape else Status(status.item())

    @property
    def message(self) -> str:
        """How the fit ended and what to try; for a batch, a summary."""
        return message(self._record)

    @property
    def steps(self) -> Any:
        """How many steps were tried."""
        return self._per_fit(self._record.estimates.steps)

    @property
    def history(self) -> dict[str, NDArray[Any]] | None:
        """Arrays with an entry for each step of a single or shared fit. None for a batch.

        They are `step`; the `cost` after it; the `distance` left to the minimum, in standard
        errors; and `event`, which is empty unless the step was a restart.
        """
        history = self._record.history
        return None if history is None else {name: x.copy() for name, x in history.items()}

    @property
    def cost(self) -> Any:
        """The sum of squares (twice SciPy's `cost`), or the objective of `minimize`."""
        return self._per_fit(self._record.cost)

    @property
    def dof(self) -> Any:
        """Degrees of freedom: residuals less the parameters they determine. None for `minimize`."""
        return self._per_fit(self._record.dof)

    @property
    def log_likelihood(self) -> Any:
        """The log-likelihood at the fitted values, without any priors. None for a robust loss.

        For `fit` it assumes normal residuals and includes every constant. Their standard deviation
        is estimated from the scatter, or is 1 with `scale_errors=False`. For `minimize` it is minus
        your function, with whatever constants that has.
        """
        is_robust = self._record.objective.is_robust
        return None if is_robust else self._per_fit(self._evidence().log_likelihood)

    def _evidence(self, *, as_one: bool = False) -> Evidence:
        return evidence(self._record, as_one=as_one)

    @property
    def aic(self) -> Any:
        """Akaike's criterion, -2 log L + 2k, where k counts the parameters the data determine.

        Here -2 log L is `N ln(cost / N)` for N residuals, or `cost` with `scale_errors=False`, or
        twice `cost` for `minimize`.
        """
        return self._per_fit(self._record.deviance + 2 * self._record.estimates.determined)

    @property
    def bic(self) -> Any:
        """As `aic`, but with k ln N in place of 2k. None for `minimize`, which does not know N."""
        record, found = self._record, self._record.estimates
        if record.dof is None:
            return None
        return self._per_fit(record.deviance + found.determined * np.log(np.maximum(found.used, 1)))

    @property
    def evaluator(self) -> str:
        """How the function ran: `"native"`, or else by XLA or finite differences, and why."""
        return self._record.evaluator

    @cached_property
    def values(self) -> dict[str, NDArray[Any]]:
        """The fitted values by path: every number or array that has a free or tied entry."""
        return {path: array.copy() for path, array in self._record.values.items()}

    @property
    def fixed(self) -> dict[str, NDArray[Any]]:
        """The numbers and arrays that were not fitted, by path: those that `values` lacks."""
        return fixed_values(self._record.whole)

    @cached_property
    def errors(self) -> dict[str, NDArray[Any]]:
        """Standard errors, like `values`: 0 if fixed, NaN on a bound, inf if undetermined."""
        errors: dict[str, NDArray[Any]] = self._by_path("errors")
        return errors

    @cached_property
    def at_bound(self) -> dict[str, NDArray[np.bool_]]:
        """Which entries lie on a bound, or have run to the edge of their bijector's domain."""
        flags: dict[str, NDArray[np.bool_]] = self._by_path("at_bound")
        return flags

    @cached_property
    def undetermined(self) -> dict[str, NDArray[np.bool_]]:
        """Which entries can change, alone or together, without changing the cost."""
        flags: dict[str, NDArray[np.bool_]] = self._by_path("undetermined")
        return flags

    @property
    def names(self) -> tuple[str, ...]:
        """The free entries, which label `covariance` and `correlation`."""
        return self._record.layout.free_names

    @cached_property
    def covariance(self) -> NDArray[np.float64]:
        """The covariance matrix, with its rows and columns in the order of `names`.

        Its diagonal is the squared errors. An entry with no finite error has NaN for its
        covariances with the others.
        """
        covariance: Any = (
            self._record.shaped(self._record.covariance()) if self._record.has_errors else None
        )
        return covariance  # type: ignore[no-any-return]

    @cached_property
    def correlation(self) -> NDArray[np.float64]:
        """The correlation matrix, with its rows and columns in the order of `names`."""
        if not self._record.has_errors:
            return self.covariance
        errors = np.sqrt(np.einsum("...ii->...i", self.covariance))
        with np.errstate(invalid="ignore", divide="ignore"):
            return np.asarray(
                np.clip(self.covariance / errors[..., None] / errors[..., None, :], -1, 1)
            )

    def propagate(self, fn: Callable[[T], Any], *, across: bool = False) -> tuple[Any, Any]:
        """`(value, error)` of any function of the model, by linear propagation of the covariance.

        `fn` may return an array, a quantity or any tree of them. Its error is finite if the data
        determine it, even when they do not determine the parameters that it is made of.

        In a batch or a shared fit, `fn` is called with the model of each row. With `across=True`
        it is called once with the whole of `model`, so it can combine rows, as in
        `m.center[0] / m.center[1]`.
        """
        self._needs_errors("propagate")
        if across and self._record.batch.shape and callable(fn):
            return _across.propagate(self._record, fn)
        return propagate(self._record, self._refitter, fn)

    def profile(
        self, name: str | Callable[[T], Any], level: float = 0.6827, *, across: bool = False
    ) -> tuple[Any, Any]:
        """`(lower, upper)`: the profile-likelihood interval of one entry or function of the model.

        The quantity is moved away from its best value while the other parameters are fitted again.
        Each end is where the cost has risen by the chi-square quantile of one degree of freedom,
        or by that of F if the noise is estimated. If the cost never rises that far, the end is the
        entry's bound, or infinite. It warns if it finds a better minimum on the way.

        Args:
            name: The path of one entry, or a function of the model as for `propagate`.
            level: The level of confidence. The default corresponds to one standard error.
            across: Whether the function takes the whole `model` of a shared fit, and not one row.

        Returns:
            The two ends. For a batch they are arrays, with NaN for fits that could not start.
            They are arrays for a shared fit too, unless `name` is shared or `across` is True.
        """
        if across and self._record.batch.shape:
            return _across.profile(self._record, self._refitter, name, level)
        return _intervals.profile(self._record, self._refitter, name, level)

    def plot_profile(self, name: str, ax: Any = None, *, level: float = 0.6827) -> Any:
        """Draw one entry's profile on Matplotlib axes, new ones by default, and return them."""
        self._needs_one("plot_profile")
        record, target = self._record, _intervals.entry(self._record, name)
        minima = _intervals.minima(record, self._refitter, [target], level)
        curve, place = profile_curve(minima, target), record.layout.place(name)
        _intervals.warn_of(curve.warnings)
        return _plots.profile(curve, record.layout, place, level, minima.rise.item(), ax)

    def contour(self, a: str, b: str, level: float = 0.6827) -> NDArray[np.float64]:
        """A closed curve of shape (points, 2) around the region of confidence of two entries.

        On it the cost, with all the others fitted again, has risen by the chi-square quantile of
        two degrees of freedom, or by twice that of F if the noise is estimated. Where a bound
        cuts the region, it follows the bound.
        """
        points, _, warnings = self._contour("contour", a, b, level)
        _intervals.warn_of(warnings)
        return points

    def plot_contour(self, a: str, b: str, ax: Any = None, *, level: float = 0.6827) -> Any:
        """Draw `contour` on Matplotlib axes, new ones by default, and return them."""
        points, places, warnings = self._contour("plot_contour", a, b, level)
        _intervals.warn_of(warnings)
        best = self._record.estimates.values[0, places]
        return _plots.contour(points, best, self._record.layout, places, level, ax)

    def _contour(
        self, what: str, a: str, b: str, level: float
    ) -> tuple[NDArray[np.float64], list[int], list[str]]:
        self._needs_one(what)
        record = self._record
        for name in (a, b):
            refuse_own_entries(record, name, what)
        places = [record.layout.place(a), record.layout.place(b)]
        if places[0] == places[1]:
            raise LeafwiseValueError(
                f"{a!r} and {b!r} are the same entry.\nName two, or use profile."
            )
        pair = [_intervals.entry(record, name) for name in (a, b)]
        points, warnings = contour(_intervals.minima(record, self._refitter, pair, level), pair)
        return points, places, warnings

    def sample(self, draws: int = 1000, chains: int = 4, seed: int = 0) -> dict[str, NDArray[Any]]:
        """Draws from the posterior by NUTS: like `values`, with axes of chains and draws in front.

        An entry with no prior has a flat one within its limits, over the value in the model and
        not over any bijector's transform of it. If the errors come from the scatter, the size of
        the noise is integrated out. It warns of divergences, and of chains that disagree. It needs
        the extra `leafwise[sample]`.
        """
        self._needs_one("sample")
        self._needs_errors("sample")
        found, warnings = sample(
            self._record, self._refitter, self._not_in_posterior, draws, chains, seed
        )
        _intervals.warn_of(warnings)
        return found

    @property
    def _not_in_posterior(self) -> tuple[str, ...]:
        """The paths of data that weigh terms of the objective which are not of the posterior."""
        return ()

    def refit(self, held: Mapping[str, Any]) -> "FitResult[T]":
        """Hold some parameters at given values, and fit the rest again, starting from this result.

        `held` maps paths or patterns to values, as in `result.refit({"signal": 0.0})`. In a batch,
        a value may have a row for each fit. A DataArray or a Series is matched to them by label.
        """
        if isinstance(held, Mapping):
            held = {name: self._held(name, value) for name, value in held.items()}
        result = self._refitted(held)
        warn_of_faults(result._record)
        return result

    def merge(self, other: "FitResult[T]") -> "FitResult[T]":
        """For each row of a batch, keep the better of this fit and the one in `other`.

        Both must be fits of the same model to the same data. The better has the lower cost or, if
        the costs are equal, is the one that converged. To retry the rows that failed, make the same
        call again with more `starts` and `where=~result.success`, and merge its result.
        """
        if not isinstance(other, FitResult) or type(other) is not type(self):
            raise LeafwiseTypeError(
                f"merge takes another {type(self).__name__}, but got a {kind_name(other)}.\n"
                "Pass the result of the same call, made again with other starts."
            )
        is_other = is_better(self._record, other._record)
        result = self._merged(other, is_other)
        if self._has_one_cost and is_other_problem(self._record, self._refitter, other._record):
            raise unlike("function, data or priors")
        return result

    @property
    def _has_one_cost(self) -> bool:
        """Whether the cost at given values is the same, wherever a fit of these data starts."""
        return True

    def _merged(self, other: Any, is_other: Array) -> "FitResult[T]":
        record = merged(self._record, other._record, is_other)
        return FitResult(record, self._refitter_of(record, other, "_refitter"))

    def _refitter_of(self, record: FitRecord, other: "FitResult[T]", name: str) -> Any:
        """That of either result, at the merged values, if it has all the rows and their limits."""
        for result in (self, other):
            own, refitter = result._record, getattr(result, name)
            is_whole = not (own.is_empty & record.began).any() and own.selection is not None
            is_same = np.allclose(own.domain, record.domain, 0, 0, equal_nan=True)
            if isinstance(refitter, Refitter) and is_whole and is_same:
                values = refitter.values.copy()
                values[:, record.layout.origins] = record.estimates.values
                return refitter._replace(values=values)
        return None

    def _refitted(self, held: Mapping[str, Any]) -> "FitResult[T]":
        record, refitter = refit(self._record, self._refitter, held)
        return self._derived(record.blanked(), refitter, self._positions)

    def _held(self, name: str, value: Any) -> Any:
        labels = self._record.row_labels
        if self._record.shape and is_by_label(value, labels):
            return per_row(value, labels, f"The value for {name!r}")
        if is_named(value) and self._record.shape:
            _warn(
                f"The values for {name!r} are paired with the fits by position, since they have "
                f"none of the dimensions {labels.dims}. Rename theirs, or pass .to_numpy()."
            )
        is_quantity = unit_of(value) is not None and hasattr(value, "value")
        is_data = is_container(value) or isinstance(value, list | tuple | np.ndarray)
        return as_array(value, f"The value for {name!r}") if is_data and not is_quantity else value

    def reshape(self, *shape: int) -> "FitResult[T]":
        """The same batch with several leading axes, so that `result[i, j]` is one fit."""
        self._needs_rows()
        try:
            positions = self._positions.reshape(*shape)
        except (TypeError, ValueError):
            positions = np.zeros((), int)
        if not positions.ndim:
            raise LeafwiseValueError(
                f"A batch of {self._positions.size:,} fits cannot take the shape {shape}.\n"
                "Give lengths whose product is that many; one of them may be -1."
            )
        return self._derived(self._record.reshaped(positions.shape), self._refitter, positions)

    def plot_correlation(self, ax: Any = None) -> Any:
        """Draw the correlations on Matplotlib axes, new ones by default, and return them."""
        self._needs_one("plot_correlation")
        self._needs_errors("plot_correlation")
        return _plots.correlation(self.correlation, self.names, ax)

    def to_pandas(
        self, level: float | None = None, method: Literal["wald", "profile"] | None = None
    ) -> Any:
        """A data frame with a row for each entry, or for each fit of a batch.

        Passing either argument adds the columns `lower` and `upper`, the ends of an interval.

        Args:
            level: Its level of confidence, 0.95 by default.
            method: `"wald"`, the default, is the value plus or minus a multiple of its error,
                kept within its bounds. `"profile"` is the interval that `profile` gives.
        """
        if method not in (None, "wald", "profile"):
            raise LeafwiseValueError(f"method is {method!r}.\nChoose 'wald' or 'profile'.")
        record = self._record.rows(self._positions, with_factor=False)
        if level is None and method is None:
            return _frame.data_frame(record, {} if record.shape else self._properties(), None)
        confidence = check_level(0.95 if level is None else level)
        if method != "profile":
            self._needs_errors("A Wald interval")

        def ends(column: _frame.Column) -> Array:
            if method == "profile":
                return np.reshape(self.profile(column.name, confidence), (2, -1))
            return _intervals.wald(record, column, confidence)

        return _frame.data_frame(record, self._properties(), ends)

    def to_xarray(self) -> Any:
        """A Dataset on the coordinates of the data, ready for `to_netcdf`.

        It has a variable for each of `values`, its `<name>_error`, and each row's `status` and
        `cost`. A name is changed only as far as netCDF needs, and `long_name` keeps it whole.
        """
        return _dataset.dataset(self._variables(), self._record.row_labels)

    def plot_map(self, name: str, ax: Any = None) -> Any:
        """Draw a variable of `to_xarray` over the batch, on Matplotlib axes that are returned.

        Two axes make an image and one a series of points. Fits that did not converge are blank,
        except in `status` and `cost`, and the colours span the central 98% of the values.
        """
        rows = self._record.rows(self._positions, with_factor=False)
        return _maps.draw(self._variables(), name, rows, ax)

    def _variables(self) -> list[_dataset.Variable]:
        rows = self._record.rows(self._positions, with_factor=False)
        return _dataset.variables(self._record, rows, self._properties(), self._units())

    def _units(self) -> Mapping[str, str]:
        """Those that the model does not hold itself, by the name of the entry."""
        return {}

    def _properties(self) -> dict[str, tuple[Array, Array]]:
        """The values and errors of what a table derives from the entries, for each fit."""
        return {}

    def _needs_one(self, what: str) -> None:
        if self._record.shape:
            raise LeafwiseValueError(
                f"{what} takes one fit, but this is a batch of {len(self)}.\nUse result[i].{what}."
            )

    def _needs_errors(self, what: str) -> None:
        if not self._record.has_errors:
            raise LeafwiseValueError(
                f"{what} needs a covariance, but this fit ran with errors=False.\n"
                "Fit again with errors=True."
            )

    def _needs_rows(self) -> None:
        if not self._record.batch.shape:
            raise LeafwiseTypeError(
                "This is a single fit, which has no rows.\n"
                "Read result.model, result.values[path] or result.errors[path]."
            )

    def __len__(self) -> int:
        self._needs_rows()
        return self._record.batch.shape[0]

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> "FitResult[T]":
        """One fit of a batch; or, for a slice, mask or list, a smaller batch.

        Text picks rows by their labels. An integer is always a position.
        """
        self._needs_rows()
        labels = self._record.row_labels
        if is_by_label(index, labels) and as_array(index, "The mask").dtype == bool:
            index = np.ma.filled(np.asanyarray(per_row(index, labels, "The mask")), False)
        places = located(index, labels)
        try:
            positions = np.asarray(self._positions[places])
        except IndexError:
            shape = " by ".join(map(str, self._record.batch.shape))
            raise LeafwiseIndexError(
                f"{index!r} does not pick rows from a batch of {shape} fits.\n"
                "Use a row number, slice or mask. For a parameter, use result.values[path]."
            ) from None
        return self._picked(positions)

    def _picked(self, positions: NDArray[np.intp]) -> "FitResult[T]":
        refitter = (
            self._refitter.rows(positions.ravel())
            if self._refitter and self._record.shape
            else None
        )
        return self._derived(self._record.rows(positions), refitter, positions)

    def _derived(
        self, record: FitRecord, refitter: Refitter | None, positions: NDArray[np.intp]
    ) -> "FitResult[T]":
        """A result of this kind for the fits at `positions`, picked, reshaped or refitted."""
        return FitResult(record, refitter)

    def _table(self) -> Table:
        return _report.table(self._record)

    @cached_property
    def _positions(self) -> NDArray[np.intp]:
        return np.arange(self._record.batch.count).reshape(self._record.batch.shape)

    def __iter__(self) -> Iterator["FitResult[T]"]:
        return (self._picked(np.asarray(self._positions[row])) for row in range(len(self)))

    def __reduce__(self) -> Any:
        return FitResult, (self._record, None)

    def __repr__(self) -> str:
        return repr(self._table())

    def __rich__(self) -> Any:
        return self._table()

    def _repr_html_(self) -> str:
        return self._table()._repr_html_()


register_stored(
    StoredClass(
        FitResult,
        "leafwise.FitResult",
        _storing.VERSION,
        state=lambda result: _storing.to_state(result._record),
        restore=lambda state, _: FitResult(_storing.from_state(state), None),
        models=_storing.MODELS,
        paths=_storing.PATHS,
    )
)
