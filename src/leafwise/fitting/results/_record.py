"""A fit's numbers, with the names, shapes and units of the model put back."""

import dataclasses
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from leafwise.data import Labels
from leafwise.fitting.drivers import NOT_BEGUN
from leafwise.fitting.inference import Estimates
from leafwise.fitting.objectives import Objective
from leafwise.fitting.results._layout import EntryLayout
from leafwise.fitting.tracing import by_entry
from leafwise.functions import Limits
from leafwise.params import Selection, floating_dtype, is_data
from leafwise.programs import caller_has_x64
from leafwise.solvers import ABSENT, Array, Curvature, Status
from leafwise.tree import plain_numpy


class PriorNote(NamedTuple):
    """A prior in words, and the entries of one leaf that it is over."""

    leaf: int
    positions: NDArray[np.intp]
    description: str


@dataclasses.dataclass(frozen=True, eq=False)
class FitRecord:
    """One fit or a batch of them: all that a result holds, apart from the function and the data.

    Attributes:
        leaves: Those of the starting model.
        mapped: Which of them have a row for each fit, along their first axis.
        estimates: Always with one leading axis, which for a single fit has length 1.
        shape: What that axis stands for: nothing, or the shape of a batch.
        evaluator: Which code evaluated the function, and why.
        doubts: Warnings of the call's model and data.
        unread: The paths of the free leaves that the function never reads.
        is_x64: Whether the fit ran with x64 on, as the methods of its result then do.
        history: The steps of a single or shared fit.
        priors: Those of the call. They may be code, so only their descriptions are kept.
        selection: What was free, constrained and tied; None if a file or a pickle lacks it.
        given_noise_dof: `noise_dof`, where the objective cannot tell it.
        row_limits: By the number of a leaf, each row's own, as `Inputs.limits` has them.
        labels: What the data call the rows. A shared fit has them in its `batch`.
    """

    layout: EntryLayout
    leaves: list[Any]
    mapped: frozenset[int]
    estimates: Estimates
    shape: tuple[int, ...]
    objective: Objective
    starts: int
    evaluator: str
    doubts: tuple[str, ...]
    unread: tuple[str, ...]
    is_x64: bool
    history: dict[str, Array] | None = dataclasses.field(default=None, kw_only=True)
    priors: tuple[PriorNote, ...] = dataclasses.field(default=(), kw_only=True)
    given_noise_dof: Array | None = dataclasses.field(default=None, kw_only=True)
    selection: Selection | None = dataclasses.field(default=None, kw_only=True)
    row_limits: Mapping[int, Array] = dataclasses.field(default_factory=dict, kw_only=True)
    labels: Labels | None = dataclasses.field(default=None, kw_only=True)

    @property
    def storable_selection(self) -> Selection | None:
        """The selection, unless it holds a user's function or bijector."""
        return self.selection if self.selection and is_data(self.selection) else None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"selection": self.storable_selection}

    @property
    def count(self) -> int:
        """How many fits there are."""
        return len(self.estimates.status)

    @property
    def row_labels(self) -> Labels:
        """Those of the data, or else default ones."""
        return self.batch.labels or Labels.plain(self.batch.shape)

    def with_labels(self, labels: Labels | None) -> "FitRecord":
        """The same fits, whose rows go by these."""
        return dataclasses.replace(self, labels=labels)

    @property
    def has_errors(self) -> bool:
        return self.estimates.errors is not None

    @property
    def began(self) -> NDArray[np.bool_]:
        """Which fits got as far as a first step."""
        return ~np.isin(self.estimates.status, (*NOT_BEGUN, Status.SKIPPED))

    @property
    def is_empty(self) -> NDArray[np.bool_]:
        """Which fits had no points at all, as outside a mask. They are not failures."""
        return np.asarray(~self.began & (self.estimates.used == 0) & (self.estimates.lost == 0))

    def blanked(self) -> "FitRecord":
        """With NaN for the values of fits that never began, whose starts would pass for results.

        Those that had nothing to fit get their status here.
        """
        if self.began.all():
            return self
        values = np.where(self.began[:, None], self.estimates.values, np.nan)
        status = self.estimates.status.copy()
        status[self.is_empty] = Status.SKIPPED
        found = self.estimates._replace(values=values, status=status)
        return dataclasses.replace(self, estimates=found)

    @property
    def domain(self) -> Array:
        """The lower and upper limits of the free entries: for each fit, or one row for all."""
        layout = self.layout
        return np.moveaxis(by_entry(layout.domain, layout.free, self.row_limits), -1, 1)

    def limits_by_leaf(self) -> dict[int, Array]:
        """The same in the form of `row_limits`, for every leaf with a free entry."""
        found, slots, domain = dict[int, Array](), self.layout.reference.slots, self.domain
        for (leaf, positions), places in self.layout.groups[: len(self.layout.free)]:
            ends = np.empty((self.count, 2, slots[leaf].size))
            ends[:, 0], ends[:, 1] = -np.inf, np.inf
            ends[..., positions] = domain[..., places].swapaxes(0, 1)
            found[leaf] = ends.reshape(self.count, 2 * slots[leaf].size)
        return found

    @property
    def cost(self) -> Array:
        with np.errstate(all="ignore"):
            cost: Array = self.estimates.cost * self.estimates.unit**2
            return cost

    @property
    def minimized(self) -> Array:
        """The cost with any priors in it, which is what the solver minimised."""
        return self.cost if self.estimates.minimized is None else self.estimates.minimized

    @property
    def dof(self) -> Array | None:
        return self.objective.dof(self.estimates.used, self.estimates.determined)

    @property
    def noise_dof(self) -> Array:
        """For each fit, the degrees of freedom of the estimated noise. Infinite if it is known."""
        if self.given_noise_dof is not None:
            return self.given_noise_dof
        if self.objective.needs_scatter:
            return np.asarray(self.dof, float)
        return np.full(self.count, np.inf)

    def with_noise_dof(self, dof: Array | float) -> "FitRecord":
        """The same fits, whose likelihood has fitted its noise with these degrees of freedom.

        Intervals then use t and F. The likelihood must estimate the variance without bias, as a
        restricted one does, since neither the errors nor the cost are rescaled.
        """
        each = np.broadcast_to(np.ravel(dof).astype(float), self.count)
        return dataclasses.replace(self, given_noise_dof=each)

    @property
    def deviance(self) -> Array:
        with np.errstate(all="ignore"):
            return self.objective.deviance(
                self.estimates.cost, self.estimates.used, self.estimates.unit
            )

    def shaped(self, array: Array) -> Array:
        """An array with a row for each fit, as the user sees it."""
        return array.reshape(self.shape + array.shape[1:])

    @property
    def batch(self) -> "FitRecord":
        """The record of what has a row for each data set."""
        return self

    @property
    def whole(self) -> "FitRecord":
        """One whose layout and leaves cover every entry, though its estimates may not."""
        return self

    @cached_property
    def axes(self) -> list[int | None]:
        """For each leaf of the fitted model, 0 if it has the batch's axes, or else None."""
        with_rows = self.mapped.union(self.layout.varying) if self.shape else ()
        return [0 if leaf in with_rows else None for leaf in range(len(self.leaves))]

    @cached_property
    def values(self) -> dict[str, NDArray[Any]]:
        """Each leaf with a free or tied entry, by path."""
        return self.field("values") or {}

    def field(self, name: str) -> dict[str, NDArray[Any]] | None:
        """One of the estimates' vectors by path, if it was computed."""
        vector = getattr(self.estimates, name)
        return None if vector is None else self.by_path(vector, over_model=name == "values")

    def reshaped(self, shape: tuple[int, ...]) -> "FitRecord":
        """The same batch in another shape."""
        labels = self.labels and self.labels.rows(np.arange(self.count).reshape(shape))
        return dataclasses.replace(self, shape=shape, labels=labels)

    def by_path(self, vector: Array, *, over_model: bool = False) -> dict[str, NDArray[Any]]:
        """A vector's entries in the shapes of their leaves, over zeros or the starting model."""
        slots, flat = self.layout.reference.slots, {}
        for (leaf, positions), places in self.layout.groups:
            if leaf not in flat:
                with jax.enable_x64(self.is_x64):
                    dtype = floating_dtype(self.leaves[leaf]) if over_model else vector.dtype
                flat[leaf] = np.zeros((self.count, slots[leaf].size), dtype)
                if over_model and positions.size < slots[leaf].size:
                    flat[leaf][...] = plain_numpy(self.leaves[leaf]).reshape(-1, slots[leaf].size)
            flat[leaf][:, positions if positions.size > 1 else positions.item()] = vector[
                :, places if positions.size > 1 else places.start
            ]
        return {slots[i].path: flat[i].reshape(self.shape + slots[i].shape) for i in sorted(flat)}

    def leaf(self, number: int) -> Any:
        """A leaf of the starting model, as the user sees it."""
        return self.shaped(self.leaves[number]) if number in self.mapped else self.leaves[number]

    def limits(self) -> dict[str, Limits]:
        """Those of each leaf with a free or tied entry, by path."""
        ends = np.repeat([[-np.inf], [np.inf]], len(self.whole.layout.origins), axis=1)
        ends[:, : self.whole.layout.free_count] = self.whole.layout.domain
        slots, found = self.layout.reference.slots, dict[str, Array]()
        for (leaf, positions), places in self.whole.layout.groups:
            unlimited = np.repeat([[-np.inf], [np.inf]], slots[leaf].size, axis=1)
            found.setdefault(slots[leaf].path, unlimited)[:, positions] = ends[:, places]
        return {path: Limits(*each) for path, each in found.items()}

    def model(self, values: dict[str, NDArray[Any]]) -> Any:
        """The fitted tree."""
        leaves = list(map(self.whole.leaf, range(len(self.leaves))))
        fitted = dict(zip(self.whole.layout.varying, values.values(), strict=True))
        # With x64 off, JAX would narrow a float64 array of its own at the first operation.
        kept = {i: x for i, x in fitted.items() if x.dtype == np.float64 and not caller_has_x64()}
        fitted = jax.device_put({i: x for i, x in fitted.items() if i not in kept})
        for leaf, array in (fitted | {i: x.copy()[()] for i, x in kept.items()}).items():
            leaves[leaf] = array
        return self.layout.reference.structure.unflatten(leaves)

    def covariance(self) -> NDArray[np.float64]:
        """Over the free entries. An entry with no finite error has no covariances either."""
        found, count = self.estimates, self.layout.free_count
        is_determined = found.kinds[:, None] == Curvature.DETERMINED
        factor = np.where(is_determined, found.factor[:, :count], 0).astype(float, copy=False)
        with np.errstate(all="ignore"):
            covariance: NDArray[np.float64] = factor @ factor.mT
        errors = found.errors[:, :count]
        lacking = ~np.isfinite(errors)
        covariance[lacking[..., None] | lacking[:, None]] = np.nan
        diagonal = np.einsum("...ii->...i", covariance)
        diagonal[lacking] = errors[lacking]
        return covariance

    def rows(self, positions: NDArray[np.intp], *, with_factor: bool = True) -> "FitRecord":
        """The fits at these positions, in their shape, as independent ones."""
        at = positions.ravel()
        leaves = [
            x[at if positions.ndim else at[0]] if i in self.mapped else x
            for i, x in enumerate(self.leaves)
        ]
        return dataclasses.replace(
            self,
            leaves=leaves,
            mapped=self.mapped if positions.ndim else frozenset(),
            estimates=jax.tree.map(
                lambda array: array[at],
                self.estimates if with_factor else self.estimates._replace(factor=ABSENT),
            ),
            shape=positions.shape,
            row_limits={leaf: limits[at] for leaf, limits in self.row_limits.items()},
            labels=self.labels and self.labels.rows(positions),
            given_noise_dof=None if self.given_noise_dof is None else self.given_noise_dof[at],
        )
