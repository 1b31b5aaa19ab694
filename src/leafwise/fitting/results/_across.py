"""Errors and intervals of a function that combines the rows of a fit, such as a ratio of two."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.errors import LeafwiseTypeError, LeafwiseValueError
from leafwise.fitting.drivers import MAX_DENSE
from leafwise.fitting.inference import CovarianceFactor, Refitter, Target, profile_intervals
from leafwise.fitting.objectives import TAIL_NUMBERS, LeastSquares, PenalizedSquares
from leafwise.fitting.results import _intervals
from leafwise.fitting.results._layout import EntryLayout
from leafwise.fitting.results._propagation import ModelFunction, as_returned
from leafwise.fitting.results._record import FitRecord
from leafwise.fitting.results._shared import SharedRecord
from leafwise.fitting.tracing import JointProblem
from leafwise.params import Entries, Reference
from leafwise.programs import jitted, unchecked
from leafwise.solvers import Array
from leafwise.tree import entry_name, flatten, walk

MAX_JACOBIAN = 2**25
"""A profile across rows forms the dense Jacobian of them all. This many entries take 256 MB."""


class _OfAllRows:
    """A function of the whole fitted model, as one of a matrix: each row's free and tied entries.

    Attributes:
        rows: The record of those entries.
    """

    def __init__(self, record: FitRecord, function: Callable[[Any], Any]) -> None:
        self._record, count = record, record.batch.count
        rows = record.rows(np.arange(count))
        layout, first, found = rows.layout, np.argmax(rows.began), rows.estimates
        # Differences are not taken at a point with NaN in it, so the gaps are put back inside.
        found = found._replace(
            values=np.where(rows.began[:, None], found.values, found.values[first])
        )
        self.rows = rows = dataclasses.replace(rows, estimates=found)
        groups, sources = [], [np.zeros(0, int)]
        for (leaf, positions), places in layout.groups:
            has_rows = record.axes[leaf] is not None
            each = (np.arange(count) if has_rows else np.array([first]))[:, None]
            size = layout.reference.slots[leaf].size * has_rows
            groups.append(Entries(leaf, (each * size + positions).ravel()))
            sources.append((each * len(layout.origins) + np.r_[places]).ravel())
        self._sources, root = np.concatenate(sources), walk(record.model(record.values))
        unlimited = np.repeat([[-np.inf], [np.inf]], len(layout.origins), axis=1)
        unlimited[:, : layout.free_count] = layout.domain
        domain = unlimited[:, self._sources % len(layout.origins)]
        one = rows.rows(np.array(first), with_factor=False)
        whole = dataclasses.replace(
            one,
            layout=EntryLayout(
                Reference.of(root), tuple(groups), (), domain, np.arange(len(self._sources))
            ),
            leaves=[leaf.value for leaf in root.leaves()],
            estimates=one.estimates._replace(
                values=rows.estimates.values.ravel()[None, self._sources]
            ),
        )
        self._function = ModelFunction(whole, _with_gaps(function, record))
        self.returned = jax.eval_shape(self._tree, rows.estimates.values)

    def _tree(self, entries: jax.Array) -> Any:
        return self._function(entries.ravel()[self._sources], {})

    def __call__(self, entries: jax.Array) -> jax.Array:
        """All the numbers that it returns, as a vector."""
        return jnp.concatenate([x.ravel() for x in jax.tree.leaves(self._tree(entries))])

    def restructured(self, numbers: Array) -> Any:
        """Such a vector in the structure that the function returns."""
        leaves, structure = jax.tree.flatten(self.returned)
        parts = np.split(numbers, np.cumsum([leaf.size for leaf in leaves]))
        shaped = (part.reshape(leaf.shape) for part, leaf in zip(parts, leaves, strict=False))
        return as_returned(jax.tree.unflatten(structure, shaped))

    def estimate(self, *, is_bound_felt: bool) -> tuple[Array, Array]:
        """The vector and its errors. Shared directions move all rows, and the others only one."""
        found, record = self.rows.estimates, self._record
        with jax.debug_nans(False), jax.debug_infs(False):
            values, slopes = map(np.asarray, jitted(_with_slopes(self))(found.values))
        if not record.has_errors:
            return values, np.full(len(values), np.nan)
        # A row that never began has NaN throughout, which only matters to what reads it.
        began = self.rows.began[:, None]
        slopes, factor = np.where(began, slopes, 0), np.where(began[..., None], found.factor, 0)
        shared = record.estimates.kinds.shape[1] if isinstance(record, SharedRecord) else 0
        kinds, at_bound = found.kinds[np.argmax(began), :shared], found.at_bound & is_bound_felt
        stacked = factor[..., :shared].reshape(at_bound.size, shared)
        common = CovarianceFactor(stacked, kinds, at_bound.ravel())
        common = common.through(slopes.reshape(len(values), -1))
        own = CovarianceFactor(factor[..., shared:], found.kinds[:, shared:], at_bound)
        own = own.through(slopes.swapaxes(0, 1))
        both = CovarianceFactor(
            np.hstack([common.factor, *own.factor]), np.append(kinds, own.kinds), common.at_bound
        )
        return values, np.where(np.isnan(values), np.nan, both.errors())


def _with_gaps(function: Callable[[Any], Any], record: FitRecord) -> Callable[[Any], Any]:
    """The function, given NaN wherever the fitted model has it: in the rows that never began."""
    each = zip(record.whole.layout.varying, record.values.values(), strict=True)
    gaps = {leaf: 0 * values for leaf, values in each if np.isnan(values).any()}

    @functools.wraps(function, updated=())
    def with_gaps(model: Any) -> Any:
        leaves, structure = jax.tree.flatten(model)
        leaves = [x + gaps[i] if i in gaps else x for i, x in enumerate(leaves)]
        return function(jax.tree.unflatten(structure, leaves))

    return with_gaps if gaps else function


def _with_slopes(function: Callable[..., jax.Array]) -> Callable[..., tuple[jax.Array, jax.Array]]:
    """A function's values, and their derivatives by its first argument, which is the longer."""

    def both(*arguments: Any) -> tuple[jax.Array, jax.Array]:
        try:
            return function(*arguments), jax.jacrev(function)(*arguments)
        except (ValueError, NotImplementedError):  # a while_loop has no reverse mode
            return function(*arguments), jax.jacfwd(function)(*arguments)

    return both


def propagate(record: FitRecord, function: Callable[[Any], Any]) -> tuple[Any, Any]:
    """The value and error, in the structure that the function returns."""
    _check_has_rows(record)
    quantities = _OfAllRows(record, function)
    value, error = map(quantities.restructured, quantities.estimate(is_bound_felt=True))
    return value, error


def _check_has_rows(record: FitRecord) -> None:
    if not record.batch.count:
        raise LeafwiseValueError("This batch has no rows to combine.\nPick at least one.")


def profile(
    record: FitRecord, refitter: Refitter | None, function: Any, level: float
) -> tuple[Any, Any]:
    """The two ends, with the entries of all the rows fitted again together."""
    if not callable(function):
        raise LeafwiseTypeError(
            f"across=True takes a function of the whole model, but got {function!r}.\nPass one "
            "such as lambda m: m.center[0] / m.center[1], or leave across out."
        )
    if not isinstance(record, SharedRecord):
        raise LeafwiseValueError(
            "The fits of a batch are independent, so there is no one cost to profile across them."
            "\nUse propagate(fn, across=True), or name what the rows have in common in shared."
        )
    rows, of_rows = _intervals.of_rows(record, refitter, function)
    quantities, began = _OfAllRows(record, function), np.flatnonzero(rows.began)
    joint, of_joint = _joined(record, rows, of_rows)
    best = quantities.rows.estimates.values

    def output(x: jax.Array, index: jax.Array, data: Any) -> jax.Array:
        entries = joint.entries(x, data)[:, rows.layout.origins].astype(best.dtype)
        return quantities(jnp.asarray(best).at[began].set(entries))[index]

    compiled = jitted(jax.vmap(_with_slopes(output), (1, None, None), (0, 1)))

    def quantity(index: int, fits: Array, x: Array) -> tuple[Array, Array]:
        with jax.debug_nans(False), jax.debug_infs(False):
            value, slopes = compiled(x.astype(joint.start.dtype), index, joint.data)
        return np.asarray(value, float), np.asarray(slopes, float)

    names = [
        entry_name(leaf.path, leaf.value.shape, position)
        for leaf in flatten(quantities.returned, "function")[0]
        for position in range(leaf.value.size)
    ]
    errors, ends = quantities.estimate(is_bound_felt=False)[1], np.zeros((2, len(names)))
    for i, name in enumerate(names):
        target = Target(name, joint.start.size, errors[[i]], None, functools.partial(quantity, i))
        minima = _intervals.minima(record, refitter, [target], level)._replace(refitter=of_joint)
        ends[:, [i]], warnings = profile_intervals(minima, target)
        _intervals.warn_of(warnings)
    return quantities.restructured(ends[0]), quantities.restructured(ends[1])


def _joined(
    record: SharedRecord, rows: FitRecord, refitter: Refitter
) -> tuple[JointProblem, Refitter]:
    """The rows that began as one problem, and the means to fit it again."""
    whole, objective, began = refitter.problem, refitter.objective, np.flatnonzero(rows.began)
    chart = whole.selection.solver_chart
    is_shared = ~np.isin(chart.nearest_entry, record.own.layout.origins)
    size = is_shared.sum() + len(began) * np.sum(~is_shared)
    if size > MAX_DENSE or size * len(began) * max(whole.size, chart.size) > MAX_JACOBIAN:
        raise LeafwiseValueError(
            f"A profile across rows fits them as one dense problem, and {len(began):,} rows with "
            f"{size:,} free values are too many for that.\nUse propagate(fn, across=True), or fit "
            "fewer rows."
        )
    entries = refitter.values[began, : len(chart.domain[0])]
    tail = TAIL_NUMBERS if isinstance(objective, PenalizedSquares) else 0
    with unchecked():
        joint = JointProblem(whole, began, entries, is_shared, refitter.held, tail)
        problem = joint.problem()
    if isinstance(objective, LeastSquares):
        objective = dataclasses.replace(objective, terms=problem.size)
    given = problem, objective, objective, refitter.options, np.zeros(joint.start.size, bool)
    return joint, Refitter(*given, np.zeros(1, int), joint.start[None])
