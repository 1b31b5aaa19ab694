"""What a fit returns."""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any, Generic, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from leafwise.errors import LeafwiseIndexError, LeafwiseTypeError, LeafwiseValueError, _warn
from leafwise.fitting import _plots, _report
from leafwise.fitting._fixed import fixed_values
from leafwise.fitting._outcome import Outcome
from leafwise.fitting._profile import Profile, Rerun, check_level
from leafwise.fitting._propagation import propagate
from leafwise.fitting._status import Status

T = TypeVar("T")


class FitResult(Generic[T]):
    """The outcome of `fit` or `minimize`, by path and in physical units.

    In a batch, whatever varies by fit has a leading axis, and `result[i]` is an ordinary result.
    With `errors=False`, `errors`, `undetermined`, `covariance` and `correlation` are None.
    """

    def __init__(self, outcome: Outcome, rerun: Callable[[int], Rerun] | None, rows: Any) -> None:
        self._outcome, self._rerun, self._rows = outcome, rerun, rows
        self._values = outcome.by_path(outcome.solution.values, over_model=True)

    def _per_fit(self, value: Any) -> Any:
        return value if self._outcome.batch or value is None else np.asarray(value).item()

    def _by_path(self, vector: Any) -> Any:
        return None if vector is None else self._outcome.by_path(vector)

    @cached_property
    def model(self) -> T:
        """The fitted tree, of the same classes, with ties applied."""
        return cast(T, self._outcome.model(self._values))

    @property
    def model_axes(self) -> Any:
        """The `in_axes` of `model`, for `jax.vmap` or another fit. None for a single fit."""
        outcome = self._outcome
        if not outcome.batch:
            return None
        varying = outcome.mapped.union(outcome.selection.varying)
        axes = [0 if leaf in varying else None for leaf in range(len(outcome.leaves))]
        return outcome.selection.reference.structure.unflatten(axes)

    @property
    def success(self) -> Any:
        """Whether the fit converged: a bool, or an array of them."""
        return self._per_fit(self._outcome.solution.status == Status.CONVERGED)

    @property
    def status(self) -> Any:
        """A `Status`, or an integer array of them."""
        status = self._outcome.solution.status
        return status if self._outcome.batch else Status(int(status))

    @property
    def message(self) -> str:
        """How the fit ended and what to try; for a batch, a summary."""
        return _report.message(self._outcome)

    @property
    def steps(self) -> Any:
        """How many steps were tried."""
        return self._per_fit(self._outcome.solution.steps)

    @property
    def cost(self) -> Any:
        """The sum of squares (twice SciPy's `cost`), or the objective of `minimize`."""
        return self._per_fit(self._outcome.cost)

    @property
    def dof(self) -> Any:
        """The residuals used, less the free coordinates. None for `minimize`."""
        return self._per_fit(self._outcome.dof)

    @cached_property
    def values(self) -> dict[str, NDArray[Any]]:
        """Each leaf with a free or tied entry, by path."""
        return {path: array.copy() for path, array in self._values.items()}

    @property
    def fixed(self) -> dict[str, NDArray[Any]]:
        """Each numeric leaf that the fit held still, by path: those that `values` leaves out."""
        return fixed_values(self._outcome)

    @cached_property
    def errors(self) -> dict[str, NDArray[Any]]:
        """Standard errors, like `values`: 0 if fixed, NaN on a bound, inf if undetermined."""
        errors: dict[str, NDArray[Any]] = self._by_path(self._outcome.solution.errors)
        return errors

    @cached_property
    def at_bound(self) -> dict[str, NDArray[np.bool_]]:
        """Which entries lie on a bound, or have run to the edge of their bijector's domain."""
        return self._outcome.by_path(self._outcome.solution.at_bound)

    @cached_property
    def undetermined(self) -> dict[str, NDArray[np.bool_]]:
        """Which entries can change, alone or together, without changing the cost."""
        flags: dict[str, NDArray[np.bool_]] = self._by_path(self._outcome.solution.undetermined)
        return flags

    @property
    def names(self) -> tuple[str, ...]:
        """The free entries, which label `covariance` and `correlation`."""
        return self._outcome.selection.entry_names

    @cached_property
    def covariance(self) -> NDArray[np.float64]:
        """Over `names`. Its diagonal is the squared errors; NaN beside any that is not finite."""
        covariance: Any = self._outcome.covariance() if self._outcome.method.errors else None
        return covariance  # type: ignore[no-any-return]

    @cached_property
    def correlation(self) -> NDArray[np.float64]:
        """Over `names`."""
        if not self._outcome.method.errors:
            return self.covariance
        errors = np.sqrt(np.einsum("...ii->...i", self.covariance))
        with np.errstate(invalid="ignore", divide="ignore"):
            return np.asarray(
                np.clip(self.covariance / errors[..., None] / errors[..., None, :], -1, 1)
            )

    def propagate(self, fn: Callable[[T], Any]) -> tuple[Any, Any]:
        """`(value, error)` of any function of the model, to first order.

        `fn` may return an array, a quantity or any tree of them. A combination of undetermined
        entries has a finite error if the data determine it.
        """
        self._needs_errors("propagate")
        return propagate(self._outcome, fn)

    def profile(self, name: str, level: float = 0.6827) -> tuple[float, float]:
        """`(lower, upper)` for one free or tied entry, with all the others fitted again.

        The ends are where the cost has risen by the chi-square quantile of one degree of freedom.
        An end that never gets there is the entry's bound, or infinite. Warns if it comes upon a
        better minimum.
        """
        rise = check_level(level)
        curve = self._profile(name)
        ends = curve.end(-1, rise), curve.end(1, rise)
        if curve.warnings:
            _warn(" ".join(curve.warnings.values()), depth=1)
        return ends

    def plot_profile(self, name: str, ax: Any = None, *, level: float = 0.6827) -> Any:
        """Draw one entry's profile on Matplotlib axes, new ones by default, and return them."""
        rise = check_level(level)
        curve = self._profile(name)
        ax = _plots.profile(curve, self._outcome.unit(curve.place), level, rise, ax)
        if curve.warnings:
            _warn(" ".join(curve.warnings.values()), depth=1)
        return ax

    def plot_correlation(self, ax: Any = None) -> Any:
        """Draw the correlations on Matplotlib axes, new ones by default, and return them."""
        self._needs_one("plot_correlation")
        self._needs_errors("plot_correlation")
        return _plots.correlation(self.correlation, self.names, ax)

    def to_pandas(self) -> Any:
        """A data frame with a row for each entry, or for each fit of a batch."""
        return _report.data_frame(self._outcome)

    def _profile(self, name: str) -> Profile:
        self._needs_one("profile")
        if self._rerun is None:
            raise LeafwiseValueError(
                f"{name!r} cannot be profiled, because a pickled result holds neither function nor "
                "data.\nFit again, starting from result.model."
            )
        return Profile(self._outcome, self._rerun(self._rows), name)

    def _needs_one(self, what: str) -> None:
        if self._outcome.batch:
            raise LeafwiseValueError(
                f"{what} takes one fit, but this is a batch of {len(self)}.\nUse result[i].{what}."
            )

    def _needs_errors(self, what: str) -> None:
        if not self._outcome.method.errors:
            raise LeafwiseValueError(
                f"{what} needs a covariance, but this fit ran with errors=False.\n"
                "Fit again with errors=True."
            )

    def __len__(self) -> int:
        if not self._outcome.batch:
            raise LeafwiseTypeError(
                "This is a single fit, which has no rows.\n"
                "Read result.model, result.values[path] or result.errors[path]."
            )
        return self._outcome.batch[0]

    def __bool__(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> "FitResult[T]":
        """One fit of a batch; or, for a slice, mask or list, a smaller batch."""
        count = len(self)
        try:
            rows = self._rows[index]
        except IndexError:
            rows = None
        if rows is None or np.ndim(rows) > 1 or isinstance(index, tuple):
            raise LeafwiseIndexError(
                f"{index!r} does not pick rows from a batch of {count} fits.\n"
                "Use a row number, slice or mask. For a parameter, use result.values[path]."
            )
        return FitResult(self._outcome.rows(index), self._rerun, rows)

    def __iter__(self) -> Iterator["FitResult[T]"]:
        return (self[row] for row in range(len(self)))

    def __reduce__(self) -> Any:
        return FitResult, (self._outcome, None, self._rows)

    def __repr__(self) -> str:
        return repr(_report.table(self._outcome))

    def __rich__(self) -> Any:
        return _report.table(self._outcome)

    def _repr_html_(self) -> str:
        return _report.table(self._outcome)._repr_html_()
