"""What a curve is fitted to, as rows of real numbers."""

import dataclasses
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from leafwise.curves._features import Floats
from leafwise.curves._form import PointForm
from leafwise.data import (
    PADDING,
)


@dataclasses.dataclass(frozen=True, eq=False)
class Points:
    """What a curve is fitted to. An array has either `y`'s shape, or one row that serves all.

    Attributes:
        variables: Those of x, all of one shape. A missing value is replaced by a finite one.
        y: NaN at every point that is left out.
        form: How the user has the points, which here are always a row of real numbers.
        names: What the data call each variable, and then y.
        units: Theirs, as text.
        members: For groups, the row of the table that each point is, or `PADDING`.
        table_length: How many rows that has, unless only some of its groups are here.
        widths: For bins, their widths along each variable, as one row. Those are their middles.
    """

    variables: tuple[Floats, ...]
    y: Floats
    sigma: Floats | None
    x_sigma: Floats | None
    covariance: Floats | None
    form: PointForm
    names: tuple[str, ...]
    units: tuple[str, ...]
    members: NDArray[np.intp] | None = None
    table_length: int | None = None
    widths: tuple[Floats, ...] = ()

    @property
    def batch(self) -> tuple[int, ...]:
        return self.y.shape[:-1]

    @property
    def used(self) -> NDArray[np.bool_]:
        return ~np.isnan(self.y)

    @cached_property
    def x(self) -> Floats:
        """The one variable. Where there is no such line to lie along, it only orders the points."""
        if self.form.is_along_x:
            return self.variables[0]
        if self.form.is_tuple:
            return np.arange(self.y.shape[-1], dtype=float)
        ranks = np.argsort(np.argsort(self.variables[0][..., : self.form.size], kind="stable"))
        return np.concatenate([ranks, ranks + self.form.size], axis=-1, dtype=float)

    @property
    def has_own_x(self) -> bool:
        """Whether each row of a batch has its own."""
        return self.variables[0].ndim > 1

    @property
    def sites(self) -> Any:
        """What `evaluate` takes, with the batch's axes in front if each row has its own."""
        return self._sites(self.variables, self.widths)

    def sites_of(self, rows: int | NDArray[np.intp]) -> Any:
        """Those of the rows at these flat positions, in the dtype of the fit."""
        at = rows * self.has_own_x

        def rows_of(variable: Floats) -> Any:  # an empty batch has ones, to be traced with
            return flat(variable) if variable.size else np.ones((1, variable.shape[-1]))

        both = self.variables, self.widths
        return self._sites(*([rows_of(v)[at].astype(float_dtype()) for v in vs] for vs in both))

    def _sites(self, *both: Sequence[Floats]) -> Any:
        size, shape = self.form.size, self.form.shape
        return self.form.sites(
            *([v[..., :size].reshape(v.shape[:-1] + shape) for v in each] for each in both)
        )

    def in_bins(self, widths: Sequence[Floats]) -> "Points":
        """With its variables as the middles of bins, which have these widths."""
        rows = (np.tile(width.ravel(), 1 + self.form.is_complex) for width in widths)
        return dataclasses.replace(self, widths=tuple(rows))

    def rows(self, positions: NDArray[np.intp]) -> "Points":
        """The rows at these flat positions, in their shape."""

        def picked(array: Any) -> Any:
            return array if array is None or array.ndim == 1 else flat(array)[positions]

        form, is_whole = self.form, positions.size == math.prod(self.batch)
        return dataclasses.replace(
            self,
            **{name: picked(getattr(self, name)) for name in ("y", "sigma", "x_sigma", "members")},
            variables=tuple(map(picked, self.variables)),
            form=form
            if positions.shape == self.batch
            else dataclasses.replace(form, axes=form.last_axes),
            table_length=self.table_length if is_whole and positions.ndim else None,
        )

    def as_given(self, values: Floats) -> NDArray[Any]:
        """An array over the points, laid out as the user's y was: for groups, as a column."""
        shaped = np.moveaxis(self.form.shaped(values), self.form.last_axes, self.form.axes)
        if self.members is None:
            return np.asarray(shaped)
        is_there = self.members != PADDING
        rows, found = self.members[is_there], shaped[is_there]
        if self.table_length is None:
            return np.asarray(found[np.argsort(rows)])
        whole = np.full(self.table_length, np.nan, found.dtype)
        whole[rows] = found
        return whole

    @property
    def counts(self) -> tuple[int, int]:
        """How many points are used, and how many the user gave."""
        used = self.used[..., : self.form.size]
        given = used.size if self.members is None else np.count_nonzero(self.members != PADDING)
        return int(np.count_nonzero(used)), int(given)

    def in_order(self, values: Any) -> Any:
        """Any array over the points as rows, by ascending x."""
        order = np.argsort(flat(self.x), kind="stable")
        if len(order) == 1:  # several times quicker
            return np.take(flat(values), order[0], axis=1)
        return np.take_along_axis(flat(values), order, 1)


def flat(array: Any) -> Any:
    """An array with the points last, as rows."""
    return array.reshape(-1, array.shape[-1])


def float_dtype() -> np.dtype[Any]:
    """The dtype in which curves are fitted."""
    return np.dtype(jax.dtypes.canonicalize_dtype(float))
