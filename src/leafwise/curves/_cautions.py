"""What is suspect about a fitted curve: tests of its residuals, and the words for them."""

import dataclasses
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from leafwise.curves import _accuracy, _checks, _counts, _red, _scatter
from leafwise.curves._evaluation import EvaluatedCurve, arguments, of_noise
from leafwise.curves._features import Floats
from leafwise.curves._fitted import Proportional, RedNoise
from leafwise.curves._noise import LogProbNoise, Poisson
from leafwise.curves._points import flat, float_dtype
from leafwise.curves._shapes import Exponential, Polynomial
from leafwise.curves._terms import terms
from leafwise.fitting.results import (
    FitRecord,
    SharedRecord,
    faults,
    in_scope_of_fit,
    listed,
    names,
)
from leafwise.solvers import Status
from leafwise.tree import join, quoted

T = TypeVar("T")

_ROUNDING = 1e3
"""Residuals within this many roundings of the data are those of an exact fit, and not noise."""

_FEW_POINTS = 10
"""For each parameter. With 2, a 68% interval under Student's noise covers 64%."""

_FAR = 10
"""With x this many of its ranges from zero, each power of x costs over a digit."""


def _without_flags_of_noise(record: FitRecord) -> FitRecord:
    names = "at_bound", "undetermined", "switched_off"
    flags = {name: getattr(record.estimates, name) for name in names}
    kept = {name: flag & ~of_noise(record) for name, flag in flags.items() if flag is not None}
    return dataclasses.replace(record, estimates=record.estimates._replace(**kept))


@in_scope_of_fit
class CheckedCurve(EvaluatedCurve[T]):
    """The part of a `CurveResult` that judges the fit."""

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

    @cached_property
    def _is_white(self) -> NDArray[np.bool_]:
        """Which fits white noise alone explains about as well."""
        if not isinstance(self._noise, RedNoise):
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
        yield from () if self._setting.is_deferred else self._faults_of_data()

    def _faults_of_data(self) -> Iterator[str]:
        yield from self._far_from_zero()
        yield from self._starved()
        yield from self._without_scatter()
        yield from self._misled_by_gaps()
        yield from self._inexact

    @cached_property
    def _inexact(self) -> list[str]:
        """Integrals that finer ones contradict, at the fitted values."""
        points, fits = self._points, self._record.batch
        if not (points.widths or _accuracy.has_convolution(self._setting.like)):
            return []
        worst: dict[tuple[str, bool], tuple[float, int]] = {}
        for row in _accuracy.rows_to_check(fits.estimates.values, fits.began).tolist():
            given = self._curve_of_row(row), points.sites_of(row), flat(points.used)[row]
            for path, is_bins, error in _accuracy.errors(*given):
                if error > worst.get((path, is_bins), (_accuracy.TOLERANCE,))[0]:
                    worst[path, is_bins] = error, row

        def where(row: int) -> str:
            at = ", ".join(map(str, np.unravel_index(row, points.batch))) if points.batch else ""
            return f" in row [{at}], the worst of those checked" if at else ""

        return [_accuracy.caution(*key, error, where(row)) for key, (error, row) in worst.items()]

    def _misled_by_gaps(self) -> Iterator[str]:
        """A missing x, or the padding of a short row, reaches the curve as a repeated one."""
        points, size = self._points, self._points.form.size
        if (
            not self._may_read_whole_x
            or (is_unused := ~flat(points.used)[:, :size]).all(axis=1).all()
        ):
            return
        x = flat(points.variables[0])[:, :size]
        repeats = np.pad(x[:, 1:] == x[:, :-1], ((0, 0), (1, 1)))
        is_filled = (
            is_unused & (repeats[:, :-1] | repeats[:, 1:]) & self._record.batch.began[:, None]
        )
        if is_filled.any() and self._changes_without(
            is_filled[row := int(is_filled.sum(axis=1).argmax())], row
        ):
            yield (
                "The curve uses x as a whole, as with x.mean(), so the result is wrong: where an "
                "x is missing or a row is short, the curve is given a copy of the nearest x "
                "instead. Drop those points and fit such rows one at a time, or compute what the "
                "curve needs of x beforehand."
            )

    def _far_from_zero(self) -> Iterator[str]:
        x, undetermined = self._points.x, self.undetermined or {}
        if not x.size or np.abs(x).min() <= _FAR * np.ptp(x):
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
            yield (
                "The curve passes through every point of some rows, which leaves no noise to "
                "fit. Those rows have the status INVALID_START."
            )

    def _starved(self) -> Iterator[str]:
        if isinstance(self._noise, Poisson):
            y = self._points.y
            if (is_starved := self._fitted < _counts.FLOOR * y).any():
                at = ", ".join(
                    map(str, np.argwhere(self._points.as_given(is_starved.astype(float)) == 1)[0])
                )
                yield (
                    f"The curve expects no counts (it is zero or negative) at y[{at}] and "
                    f"{is_starved.sum() - 1:,} other points that have some, so the likelihood and "
                    "its errors do not hold. Add a background, and keep it from going negative "
                    "with Bounds(0)."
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
        yield from self._faults_of_data()
        fits = self._record.rows(self._positions, with_factor=False)
        yield from _checks.vague_noise(
            self._noise, fits.noise_dof[fits.began], listed(fits.layout, ~of_noise(fits))
        )
        converged = np.ravel(self.success)
        if self._test is not None:
            factors = np.sqrt(self._dispersion(*self._test[:2]))
            yield from _checks.size(
                self._noise, np.ravel(self.p_value)[converged], factors[converged]
            )
        if isinstance(self._noise, LogProbNoise):  # the curve need not be the mean of y
            yield from self._few_points()
            return
        points = self._points
        residuals = self._each(self._noise.for_checks, *arguments(self._noise, points))
        rows = np.flatnonzero(self._is_noisy & converged)
        can_be_red = self._noise.name in ("scatter", "sigma")
        yield from _checks.correlation(
            self._noise,
            points.in_order(residuals)[rows],
            can_be_red=can_be_red,
            is_along_x=points.form.is_along_x,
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
            self._points.form.moduli(flat(self._fitted)[rows]),
            lambda some: self._influence(rows[some]),
            partial(_checks.for_unequal_scatter, self._noise),
        )
        own = self._record.batch
        if own is not self._record and own.objective.needs_scatter and own.dof is not None:
            yield from _scatter.between_rows(np.nansum(residuals**2, axis=1), own.dof[rows])

    def _influence(self, rows: NDArray[np.intp]) -> _scatter.Influence:
        part = self._derived(self._record.rows(rows), None, rows) if self._points.batch else self
        assert isinstance(part, EvaluatedCurve)
        points, fits = part._points, part._record
        sigma = part._error_bars() if self._noise.units else points.sigma
        scales = np.where(points.used, 1 if sigma is None else 1 / sigma, 0)
        tangents = part._tangents * flat(scales)[:, None]
        squares = np.sum(tangents**2, axis=1)
        leverages = squares * (part._evidence().curve_count / squares.sum(axis=1))[:, None]
        factor = np.nan_to_num(fits.estimates.factor[:, ~of_noise(fits)])
        return _scatter.Influence(leverages, factor @ tangents)
