"""From where solvers stopped to physical values, flags and errors."""

from collections.abc import Callable, Iterable
from operator import itemgetter
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.fitting.drivers import (
    SAME_MINIMUM,
    Fits,
    RowStore,
    StartOutcomes,
    Task,
    pinned_coordinates,
    solve_rows,
)
from leafwise.fitting.evaluators import CostFunction, RowBlock, refusal
from leafwise.fitting.inference._bounds import confined, confinement, stiffened
from leafwise.fitting.inference._covariance import CovarianceFactor
from leafwise.fitting.inference._sandwich import sandwiched
from leafwise.fitting.objectives import Formula, Reads, Row
from leafwise.solvers import (
    ABSENT,
    Array,
    Curvature,
    Eigenbasis,
    Spectral,
    Status,
    lanes_first,
    put,
    switched_off,
    take,
)

CLEARLY_APART = 3.0
"""A solution is another one if some entry is this many standard errors away."""

EXCHANGED = 2e-2
"""An entry has taken another's place if it is within this many standard errors of its value."""


class Estimates(NamedTuple):
    """What some fits found, with the rows first. Vectors hold the free entries, then the tied.

    Attributes:
        switched_off: Which entries lost their effect when another reached a bound.
        cost: In units of `unit` squared.
        unit: The `residual_scale`, under the name that saved results have for it.
        used: How many residuals counted.
        lost: How many were left out because the model, and not the data, made them NaN.
        determined: How many directions the data determine.
        culprit: The entry that has run off, or along which the cost falls; or -1.
        agreeing: How many starts reached this minimum.
        rival: How much higher the cost of the best clearly different solution is; or infinity.
        is_exact: Whether the cost is nothing but rounding.
        factor: With `kinds`, the `CovarianceFactor` of the entries.
        minimized: The cost with the priors in it, if there are any. `cost` is the data's alone.
        prior_share: How much of each entry's variance is due to priors.
    """

    values: Array
    at_bound: Array
    switched_off: Array
    cost: Array
    unit: Array
    used: Array
    lost: Array
    determined: Array
    steps: Array
    status: Array
    culprit: Array
    agreeing: Array
    rival: Array
    is_exact: Array
    errors: Array = ABSENT
    undetermined: Array = ABSENT
    factor: Array = ABSENT
    kinds: Array = ABSENT
    minimized: Array | None = None
    prior_share: Array | None = None

    @classmethod
    def of_plain_fits(
        cls, values: Array, at_bound: Array, cost: Array, *counts: Array
    ) -> "Estimates":
        """With no remarks and no errors. `counts` are `used` to `status`, less `lost`."""
        used, determined, steps, status = (
            np.asarray(x).astype(np.int64 if np.max(x, initial=0) >= 2**31 else np.int32)
            for x in counts
        )
        ones = np.ones(len(cost), np.int32)
        return cls(
            values=values,
            at_bound=at_bound,
            switched_off=np.zeros(at_bound.shape, bool),
            cost=cost,
            unit=1.0 * ones,
            used=used,
            lost=0 * ones,
            determined=determined,
            steps=steps,
            status=status,
            culprit=-ones,
            agreeing=ones,
            rival=np.inf * ones,
            is_exact=ones == 0,
        )

    def only(self, places: Array) -> "Estimates":
        """The same for some of the entries, which are in order."""
        kept = {
            name: array[:, places]
            for name in BY_ENTRY
            if (array := getattr(self, name)) is not None
        }
        culprit = np.where(self.culprit < 0, -1, np.searchsorted(places, self.culprit))
        return self._replace(**kept, culprit=culprit.astype(np.int32))


BY_ENTRY = ("values", "at_bound", "switched_off", "errors", "undetermined", "factor", "prior_share")
"""The fields whose second axis runs over the entries."""


def _values(
    row: Row, x: jax.Array, pinned: jax.Array, given: jax.Array, is_given: jax.Array
) -> list[jax.Array]:
    """The free and tied entries, and which lie on a bound, in memory linear in their number."""
    entries = jnp.where(is_given, given, row.chart.forward(x))
    at_bound, tied = row.chart.on_edge(x, pinned), row.outputs(entries)
    if tied.size:
        mix = 1 + np.sin(np.arange(len(entries)), dtype=entries.dtype) / 2
        moves = [_moves(row, entries, jnp.where(on, mix, 0)) for on in (at_bound, ~at_bound)]
        at_bound = jnp.concatenate([at_bound, moves[0] & ~moves[1]])
    return [jnp.concatenate([entries, tied]), at_bound]


def _moves(row: Row, entries: jax.Array, along: jax.Array) -> jax.Array:
    return jnp.asarray(jax.jvp(row.outputs, [entries], [along])[1] != 0)


def _jacobians(row: Row, x: jax.Array) -> list[jax.Array]:
    """Those of the free entries by the coordinates, and of the tied entries by the free ones."""
    return [jax.jacfwd(row.chart.forward)(x), jax.jacfwd(row.outputs)(row.chart.forward(x))]


def physical(block: RowBlock, rows: Array, x: Array) -> Array:
    """The free and tied entries at coordinates `x`, with the lanes last."""
    entries = np.zeros((len(block.evaluator.problem.selection.solver_chart.domain[0]), len(rows)))
    return described(block, rows, x, np.zeros(x.shape, bool), entries, entries != 0)[0]


def described(
    block: RowBlock, rows: Array, x: Array, pinned: Array, given: Array, is_given: Array
) -> list[Array]:
    """The free and tied entries, with some `given` in place of `x`, and which lie on a bound."""
    selection = block.evaluator.problem.selection
    if selection.solver_chart.is_flat and not selection.links:
        return [np.asarray(np.where(is_given, given, x), block.dtype), pinned]
    return block.run(Formula(_values, Reads.TIES), rows, x, pinned, given, is_given)


def estimate_rows(
    task: Task,
    report: Callable[[Array, Estimates], None] = lambda rows, found: None,
    finished: Iterable[tuple[Array, Estimates]] = (),
) -> tuple[Estimates, dict[str, Array] | None]:
    """Fit every row that is wanted, and give a single fit's history too.

    A single fit that cannot begin is refused.

    Args:
        report: Is told of rows as they end, from any thread.
        finished: Rows that need not be fitted again.
    """
    found, histories = RowStore[Estimates](task.source.count), []
    is_left = task.source.wanted(np.arange(task.source.count)).copy()
    if not (is_left.all() and is_left.size):
        found.store(np.flatnonzero(~is_left), _blank(task))
    for rows, known in finished:
        found.store(rows[is_left[rows]], jax.tree.map(itemgetter(is_left[rows]), known))
        is_left[rows] = False

    def finish(
        rows: Array, function: CostFunction, fits: Fits, entries: Array, ends: StartOutcomes | None
    ) -> None:
        if fits.history is not None:
            if fits.state.status[0] == Status.NON_FINITE:
                is_dense = not task.options.is_first_order
                raise refusal(function, task.objective, fits.start, is_dense=is_dense)
            histories.append(fits.history[0].table())
        new = compared(function.block, estimates(task, function, fits, entries), ends)
        found.store(rows, new)
        report(rows, new)

    if is_left.any():
        solve_rows(task, np.flatnonzero(is_left), finish)
    return found.every, next(iter(histories), None)


def _blank(task: Task) -> Estimates:
    """The estimates of one row that is not wanted, which also give every array its shape."""
    blank = Task(task.problem, task.objective, task.options, task.source.blank(), held=task.held)
    found = RowStore[Estimates](1)

    def finish(
        rows: Array, function: CostFunction, fits: Fits, entries: Array, ends: StartOutcomes | None
    ) -> None:
        found.store(rows, estimates(blank, function, fits, entries))

    solve_rows(blank, np.zeros(1, int), finish)
    return found.every


def estimates(task: Task, function: CostFunction, fits: Fits, given: Array) -> Estimates:
    """`given` holds the starting entries, which stand wherever the fit has not moved them."""
    rows, state, began = fits.rows, fits.state, fits.has_begun
    block, objective = function.block, task.objective
    pinned = pinned_coordinates(function, fits)
    is_given = np.zeros(given.shape, bool) | ~began
    is_given[task.chart.entry_of[task.held]] = True
    values, at_bound = described(block, rows, state.x, pinned & began, given, is_given)
    determined = np.full(len(rows), np.count_nonzero(~task.held))
    if task.ends_with_newton or not task.options.is_first_order:
        axes = _straightened(task, function, fits, pinned)
        moves = (axes.directions != 0) & ~task.geometry.held[:, None]
        counted = np.count_nonzero((axes.kinds == Curvature.DETERMINED) & moves.any(axis=0), axis=0)
        determined = np.where(began, counted, determined)
    cost, used = np.where(began, state.at.cost * objective.cost_share, np.nan), function.used(rows)
    found = Estimates.of_plain_fits(
        values.T, at_bound.T, cost, used, determined, state.steps, state.status
    )
    found = found._replace(
        switched_off=_switched_off(task, fits, pinned, len(values)).T,
        unit=block.residual_scale[rows],
        is_exact=function.tolerances(state).is_least & began,
        lost=_lost(function, fits),
        culprit=culprit_entries(task, fits),
    )
    if not task.options.errors:
        return found
    if objective.is_robust:
        axes = sandwiched(objective.sandwich_layers(block, rows, state.x, axes), axes)
    size = objective.error_size(cost, used, objective.dof(used, determined), found.unit)
    axes = axes._replace(
        directions=axes.directions * np.where(axes.kinds == Curvature.DETERMINED, size, 1)
    )
    if pinned.any():
        variance = size**2
        if objective.is_robust:
            variance = objective.variance(cost, objective.dof(used, determined))
        axes = _within_bounds(task, function, fits, axes, pinned & began, variance)
    directions = axes.directions
    if not began.all() or task.held.any():
        directions = np.where(began, np.where(task.held[:, None, None], 0, directions), np.nan)
    kinds = np.where(began, axes.kinds, np.int8(Curvature.DETERMINED))
    covariance = CovarianceFactor(lanes_first(directions), kinds.T, pinned.T)
    return with_errors(block, rows, state.x, found, covariance)


def culprit_entries(task: Task, fits: Fits) -> Array:
    """The entry that stands for each fit's culprit, or -1."""
    return np.where(fits.culprit < 0, -1, task.chart.nearest_entry[fits.culprit]).astype(np.int32)


def _straightened(task: Task, function: CostFunction, fits: Fits, pinned: Array) -> Eigenbasis:
    """The axes of the covariance, less the curvature that a bijector adds to a gradient."""
    if task.chart.is_flat:
        return fits.axes
    is_doubtful = (fits.axes.kinds != Curvature.DETERMINED).any(axis=0) | pinned.any(axis=0)
    if not (lanes := np.flatnonzero(is_doubtful | (fits.state.status != Status.CONVERGED))).size:
        return fits.axes
    rows, x, axes = take((fits.rows, fits.state.x, fits.axes), lanes)
    found = task.objective.straightened(function.block, rows, x, axes, function.slope_eps)
    return put(fits.axes, lanes, found)


def _within_bounds(
    task: Task, function: CostFunction, fits: Fits, axes: Eigenbasis, pinned: Array, variance: Array
) -> Eigenbasis:
    """The axes of the covariance, given those that it would have with no bounds."""
    added = np.nan_to_num(confinement(pinned, 1.0) * (fits.state.at.gradient / variance) ** 2)
    algebra = task.objective.algebra(function.slope_eps)
    # Through a bound, a Hessian need not curve upwards. Its axes do not say by how much.
    is_open = ((axes.kinds != Curvature.DETERMINED) & (axes.directions != 0)).any(axis=1)
    lanes = np.flatnonzero((is_open & (added > 0)).any(axis=0))
    if lanes.size and isinstance(algebra, Spectral):
        rows, x = take((fits.rows, fits.state.x), lanes)
        if task.chart.is_flat:
            at = function.quadratic(rows, x)
        else:
            at = Spectral.quadratic(task.objective.straight(function.block, rows, x))
        at = stiffened(at, added[:, lanes])
        axes = put(axes, lanes, algebra.axes(at, np.isfinite(at.scale) & ~task.held[:, None]))
        added[:, lanes] = 0
    return axes._replace(directions=confined(*axes, added))


def _switched_off(task: Task, fits: Fits, pinned: Array, count: int) -> Array:
    flags, entry_of = np.zeros((count, pinned.shape[1]), bool), task.chart.entry_of
    if pinned.any():
        off = switched_off(fits.state, task.geometry) & ~pinned & pinned.any(axis=0)
        flags[entry_of[entry_of >= 0]] = off[entry_of >= 0]
    return flags


def _lost(function: CostFunction, fits: Fits) -> Array:
    counts = np.zeros(len(fits.rows), np.int32)
    if (lanes := np.flatnonzero(function.block.is_provisional[fits.rows])).size:
        counts[lanes] = function.gaps(fits.rows[lanes], fits.state.x[:, lanes])[1].sum(axis=1)
    return counts


def with_errors(
    block: RowBlock, rows: Array, x: Array, found: Estimates, covariance: CovarianceFactor
) -> Estimates:
    """The estimates, given the covariance of their coordinates."""
    selection = block.evaluator.problem.selection
    factor = every = covariance.factor
    if not selection.solver_chart.is_flat or selection.links:
        of_free, of_tied = map(lanes_first, block.run(Formula(_jacobians, Reads.TIES), rows, x))
        if not selection.solver_chart.is_flat:
            factor = covariance.through(of_free).factor
        free = CovarianceFactor(factor, covariance.kinds, found.at_bound[:, : factor.shape[1]])
        every = np.concatenate([factor, free.through(of_tied).factor], axis=1)
    covariance = CovarianceFactor(every, covariance.kinds, found.at_bound)
    return found._replace(
        errors=covariance.errors().astype(block.dtype, copy=False),
        undetermined=covariance.undetermined(),
        factor=every.astype(block.dtype, copy=False),
        kinds=covariance.kinds,
    )


def compared(block: RowBlock, found: Estimates, ends: StartOutcomes | None) -> Estimates:
    """The estimates of the best starts, with what the others say of them."""
    if ends is None:
        return found
    rises, values = ends.rises, physical(block, np.arange(block.count), ends.x)
    values = values.reshape(-1, *rises.shape).transpose(1, 2, 0)
    is_rival = (ends.status == Status.CONVERGED) & _is_another(found, values, rises)
    return found._replace(
        agreeing=np.count_nonzero(rises <= SAME_MINIMUM, axis=1).astype(np.int32),
        rival=np.where(is_rival, np.maximum(rises, 0), np.inf).min(axis=1),
    )


def _is_another(best: Estimates, values: Array, rises: Array) -> Array:
    """Which starts ended at a clearly different solution, other than by exchanging components."""
    if best.errors is None:
        return np.zeros(rises.shape, bool)
    own, errors = best.values[:, None], best.errors[:, None]
    errors = np.maximum(errors, np.finfo(own.dtype).eps ** 0.5 * np.abs(own))
    is_apart = np.abs(values - own) > CLEARLY_APART * errors
    has_exchanged = np.zeros(rises.shape, int)
    for place in np.flatnonzero(is_apart.any(axis=(0, 1))):
        is_near = np.abs(values - own[..., place, None]) <= EXCHANGED * errors[..., place, None]
        has_exchanged += is_apart[..., place] & (is_near & is_apart).any(axis=-1)
    is_rival: Array = is_apart.any(axis=-1) & ~((has_exchanged >= 2) & (rises <= SAME_MINIMUM))
    return is_rival
