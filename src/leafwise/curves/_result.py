"""What `fit_curve` returns."""

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from leafwise.curves import (
    _plotting,
    _report,
    _storing,
)
from leafwise.curves._cautions import CheckedCurve
from leafwise.curves._evaluation import of_noise
from leafwise.curves._features import Floats
from leafwise.curves._fitted import FittedNoise
from leafwise.curves._noise import ErrorsInX, KnownSigma, LikelihoodNoise
from leafwise.curves._params import params_of_curve
from leafwise.curves._prediction import PredictedCurve
from leafwise.curves._properties import peak_properties
from leafwise.curves._storing import Setting
from leafwise.curves._terms import NOISE
from leafwise.data import Labels
from leafwise.fitting import FitResult
from leafwise.fitting.inference import Refitter
from leafwise.fitting.results import (
    Evidence,
    FitRecord,
    SharedRecord,
    few_groups,
    in_scope_of_fit,
    merged,
    refit,
)
from leafwise.params import Parameterization
from leafwise.tree import StoredClass, Table, register_stored

T = TypeVar("T")


@in_scope_of_fit
class CurveResult(PredictedCurve[T], CheckedCurve[T]):
    """A `FitResult` whose `model` is the fitted curve, and which keeps the data."""

    def __init__(
        self,
        record: FitRecord,
        refitter: Any,
        setting: Setting,
        unrestricted: Refitter | None = None,
    ) -> None:
        """`unrestricted` refits by the plain likelihood, where the fit's own is restricted."""
        super().__init__(record, refitter, setting)
        self._unrestricted = unrestricted

    def _described(self, labels: Labels | None, doubts: list[str]) -> "CurveResult[T]":
        """The finished fits, whose rows go by these labels, with more warnings of their data."""
        record = self._record.with_labels(labels)
        record = dataclasses.replace(record, doubts=(*doubts, *record.doubts))
        setting = dataclasses.replace(self._setting, witness=self._witness())
        return CurveResult(record, self._refitter, setting, self._unrestricted)

    @property
    def params(self) -> Parameterization:
        """What was free, constrained and tied in the curve. Any fitted noise is left out."""
        params = self._plain.params
        return params_of_curve(params, self._curve) if self._noise.units else params

    @property
    def _not_in_posterior(self) -> tuple[str, ...]:
        # The restriction stands in for integrating over the curve, which a sampler does itself.
        return ("args[0].shares",) if isinstance(self._noise, FittedNoise) else ()

    @property
    def model_axes(self) -> Any:
        """The `in_axes` of `model`. None for a single fit."""
        axes = self._plain.model_axes
        return None if axes is None else self._curve(axes)

    @property
    def dof(self) -> Any:
        """Degrees of freedom: the points used, less the parameters that they determine."""
        if not isinstance(self._noise, LikelihoodNoise):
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
        """As `aic`, but with k ln N in place of 2k."""
        return self._plain.bic if self._setting.is_robust else self._per_fit(self._evidence().bic)

    def _evidence(self, *, as_one: bool = False) -> Evidence:
        found, points, rows = super()._evidence(as_one=as_one), self._points, self._record.batch

        def totals(by_row: Any) -> Any:
            by_row = np.where(points.used.any(axis=-1), by_row, 0)
            return by_row.reshape(len(found.points), -1).sum(axis=1) if by_row.size else by_row

        noise = self._noise
        if isinstance(noise, ErrorsInX):
            noise, points = KnownSigma(), dataclasses.replace(points, sigma=self._residual_bars())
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
        count, idle = totals(of_noise(rows).sum()), 0
        if rows is not self._record:
            count = count + of_noise(self._record).sum()
        if rows.has_errors:
            flags = (rows.estimates.undetermined | rows.estimates.switched_off) & of_noise(rows)
            idle = totals(flags.sum(axis=1).reshape(points.batch))
        return found._replace(curve_count=found.curve_count + idle - count, noise_count=count)

    def plot(self, ax: Any = None, *, level: float = 0.6827) -> Any:
        """Draw the data, the curve with its confidence band, its components, and the residuals.

        Returns the upper axes. Given axes give up their lowest quarter to the residuals. The rows
        of a small batch are overlaid, as are the two parts of complex data. An image is drawn
        beside its fit and its residuals, in three axes of which the first is returned.
        """
        return _plotting.plot(self, ax, level)

    def _units(self) -> Mapping[str, str]:
        return self._setting.units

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
            if not (of_noise(record).any() or of_noise(record.batch).any()):
                record = record.with_noise_dof(np.inf)  # noise that is held is known
        return CurveResult(record.blanked(), refitter, setting, unrestricted)

    @property
    def _has_one_cost(self) -> bool:
        return not isinstance(self._noise, FittedNoise)  # its restriction comes from a first fit

    def _merged(self, other: Any, is_other: NDArray[np.bool_]) -> "CurveResult[T]":
        record = merged(self._record, other._record, is_other)
        setting = self._setting.merged(other._setting, is_other)
        refitters = (self._refitter_of(record, other, x) for x in ("_refitter", "_unrestricted"))
        return CurveResult(record, next(refitters), setting, next(refitters))

    def __reduce__(self) -> Any:
        return CurveResult, (self._record, None, self._setting.loaded())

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
            table,
            self._properties(),
            np.asarray(self.success),
            self._setting.units,
            excused,
            few_groups(self._record),
        )
        if self._setting.is_deferred:
            note = "The data are in chunks, so the residuals were not examined. result[i] does so."
            return dataclasses.replace(table, notes=[*table.notes, note])
        title = table.title
        if not np.ndim(self.cost):
            cost = self.cost * (2 if isinstance(self._noise, LikelihoodNoise) else 1)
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
        state=lambda result: {"fit": result._plain} | _storing.to_state(result._setting.loaded()),
        restore=_restored,
        models=_storing.MODELS,
        paths=_storing.PATHS,
    )
)
