"""From where solvers stopped to physical values, flags and errors."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.fitting.drivers._omitting import find_gaps
from leafwise.fitting.drivers._reviving import switched_off
from leafwise.fitting.drivers._search import Search, Stopped
from leafwise.fitting.objectives import (
    CovarianceFactor,
    Formula,
    Reads,
    Remainder,
    Row,
    Rows,
    sandwiched,
)
from leafwise.params import Chart
from leafwise.solvers import (
    Array,
    Curvature,
    Eigenbasis,
    Status,
    at_edge,
    lanes_first,
    on_bound,
    or_one,
    put,
    run_off,
    take,
)


class Estimates(NamedTuple):
    """What some fits found, with the rows first. Vectors hold the free entries, then the tied.

    Attributes:
        switched_off: Which entries lost their effect when another reached a bound.
        cost: In units of `unit` squared.
        used: How many residuals counted.
        lost: How many were left out because the model, and not the data, made them NaN.
        determined: How many directions the data determine.
        culprit: The entry that has run off, or along which the cost falls; or -1.
        agreeing: How many starts reached this minimum.
        rival: How much higher the cost of the best clearly different solution is; or infinity.
        is_exact: Whether the cost is nothing but rounding.
        factor: With `kinds`, the `CovarianceFactor` of the entries.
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
    errors: Array = None
    undetermined: Array = None
    factor: Array = None
    kinds: Array = None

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


BY_ENTRY = ("values", "at_bound", "switched_off", "errors", "undetermined", "factor")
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


def physical(search: Search, rows: Array, x: Array) -> Array:
    """The free and tied entries at coordinates `x`, with the lanes last."""
    entries = np.zeros((len(search.task.chart.domain[0]), len(rows)))
    return described(search, rows, x, np.zeros(x.shape, bool), entries, entries != 0)[0]


def entries_at(block: Rows, chart: Chart, x: Array) -> Array:
    """The free entries at coordinates `x` of a single fit."""
    if chart.is_flat:
        return x
    return block.run(Formula(_entries, Reads.TIES), np.zeros(1, int), x)[0]


def _entries(row: Row, x: jax.Array) -> list[jax.Array]:
    return [row.chart.forward(x)]


def described(
    search: Search, rows: Array, x: Array, pinned: Array, given: Array, is_given: Array
) -> list[Array]:
    """The free and tied entries, with some `given` in place of `x`, and which lie on a bound."""
    problem = search.task.problem
    if search.task.chart.is_flat and not problem.selection.links:
        return [np.asarray(np.where(is_given, given, x), problem.dtype), pinned]
    return search.block.run(Formula(_values, Reads.TIES), rows, x, pinned, given, is_given)


def verdicts(search: Search, stopped: Stopped) -> tuple[Array, Array, Array]:
    """Each fit's status, its culprit, and which of its coordinates lie on a bound or an edge."""
    state, geometry = stopped.state, search.geometry
    status, culprit = state.status.astype(np.int32), np.full(len(state.status), -1, np.int32)
    pinned = on_bound(state.x, geometry) & ~geometry.held
    if not (lanes := np.flatnonzero(~stopped.is_plain)).size:
        return status, culprit, pinned
    state, (directions, kinds) = take((state, stopped.loose), lanes)
    tolerances, has_converged = search.tolerances(state), status[lanes] == Status.CONVERGED
    lost = run_off(state, geometry, tolerances)
    downhill = np.where(kinds == Curvature.DOWNHILL, np.abs(directions), 0).sum(axis=1)
    # A direction that leaves the box is no way down.
    is_saddle = has_converged & downhill.any(axis=0) & ~(downhill * pinned[:, lanes]).any(axis=0)
    steepest = (downhill * or_one(state.at.scale)).argmax(axis=0)
    culprit[lanes] = np.select([lost.any(axis=0), is_saddle], [lost.argmax(axis=0), steepest], -1)
    status[lanes[is_saddle]] = Status.SADDLE
    status[lanes[has_converged & lost.any(axis=0)]] = Status.STALLED
    pinned[:, lanes] |= at_edge(state, geometry, tolerances) & ~lost & ~geometry.held
    return status, culprit, pinned


def estimates(search: Search, rows: Array, stopped: Stopped, given: Array) -> Estimates:
    """`given` holds the starting entries, which stand wherever the fit has not moved them."""
    task, state, objective = search.task, stopped.state, search.task.objective
    status, culprit, pinned = verdicts(search, stopped)
    status = told_from_noise(search, rows, state.x, status, culprit)
    began = (status != Status.INVALID_START) & (status != Status.NON_FINITE)
    is_given = np.zeros(given.shape, bool) | ~began
    is_given[task.chart.entry_of[task.held]] = True
    values, at_bound = described(search, rows, state.x, pinned & began, given, is_given)
    axes = _straightened(search, rows, stopped, pinned)
    determined = np.full(len(rows), np.count_nonzero(~task.held))
    if axes.kinds is not None:
        moves = (axes.directions != 0) & ~search.geometry.held[:, None]
        counted = np.count_nonzero((axes.kinds == Curvature.DETERMINED) & moves.any(axis=0), axis=0)
        determined = np.where(began, counted, determined)
    cost, used = np.where(began, state.at.cost * objective.cost_share, np.nan), search.used(rows)
    found = Estimates.of_plain_fits(
        values.T, at_bound.T, cost, used, determined, state.steps, status
    )
    found = found._replace(
        switched_off=_switched_off(search, stopped, pinned, len(values)).T,
        unit=search.block.unit[rows],
        is_exact=search.tolerances(state).is_least & began,
        lost=_lost(search, rows, state.x),
        culprit=np.asarray(np.where(culprit < 0, -1, task.chart.nearest_entry[culprit]), np.int32),
    )
    if not task.options.errors:
        return found
    if objective.is_robust:
        axes = sandwiched(objective.sandwich_layers(search.block, rows, state.x, axes), axes)
    size = objective.error_size(cost, used, objective.dof(used, determined), found.unit)
    directions = axes.directions * np.where(axes.kinds == Curvature.DETERMINED, size, 1)
    kinds = axes.kinds
    if not began.all() or task.held.any():
        directions = np.where(began, np.where(task.held[:, None, None], 0, directions), np.nan)
    kinds = np.where(began, kinds, np.int8(Curvature.DETERMINED))
    return with_errors(
        search, rows, state.x, found, CovarianceFactor(lanes_first(directions), kinds.T, pinned.T)
    )


def told_from_noise(search: Search, rows: Array, x: Array, status: Array, culprit: Array) -> Array:
    """The statuses, with "nothing there" told from failure by what the fit leaves unexplained."""
    has_run_off = (status == Status.STALLED) & (culprit >= 0)
    if not (lanes := np.flatnonzero(has_run_off | (status == Status.WEAK_SIGNAL))).size:
        return status
    left = search.remainder(rows[lanes], x[:, lanes])
    kinds = [left == Remainder.NOISE, left == Remainder.SIGNAL]
    return put(status, lanes, np.select(kinds, [Status.WEAK_SIGNAL, Status.STALLED], status[lanes]))


def _straightened(search: Search, rows: Array, stopped: Stopped, pinned: Array) -> Eigenbasis:
    """The axes of the covariance, less the curvature that a bijector adds to a gradient."""
    task, axes = search.task, stopped.axes
    if task.chart.is_flat or axes.kinds is None:
        return axes
    is_doubtful = (axes.kinds != Curvature.DETERMINED).any(axis=0) | (
        stopped.state.status != Status.CONVERGED
    )
    if not (lanes := np.flatnonzero(pinned.any(axis=0) | is_doubtful)).size:
        return axes
    x, some = take((stopped.state.x, axes), lanes)
    return put(
        axes, lanes, task.objective.straightened(search.block, rows[lanes], x, some, task.eps)
    )


def _switched_off(search: Search, stopped: Stopped, pinned: Array, count: int) -> Array:
    flags, entry_of = np.zeros((count, pinned.shape[1]), bool), search.task.chart.entry_of
    if pinned.any():
        off = switched_off(search, stopped.state) & ~pinned & pinned.any(axis=0)
        flags[entry_of[entry_of >= 0]] = off[entry_of >= 0]
    return flags


def _lost(search: Search, rows: Array, x: Array) -> Array:
    counts = np.zeros(len(rows), np.int32)
    if (lanes := np.flatnonzero(search.is_provisional[rows])).size:
        counts[lanes] = find_gaps(search, rows[lanes], x[:, lanes])[1].sum(axis=1)
    return counts


def with_errors(
    search: Search, rows: Array, x: Array, found: Estimates, spread: CovarianceFactor
) -> Estimates:
    chart, problem = search.task.chart, search.task.problem
    factor = every = spread.factor
    if not chart.is_flat or problem.selection.links:
        of_free, of_tied = map(
            lanes_first, search.block.run(Formula(_jacobians, Reads.TIES), rows, x)
        )
        if not chart.is_flat:
            factor = spread.through(of_free).factor
        free = CovarianceFactor(factor, spread.kinds, found.at_bound[:, : factor.shape[1]])
        every = np.concatenate([factor, free.through(of_tied).factor], axis=1)
    spread = CovarianceFactor(every, spread.kinds, found.at_bound)
    return found._replace(
        errors=spread.errors().astype(problem.dtype, copy=False),
        undetermined=spread.undetermined(),
        factor=every.astype(problem.dtype, copy=False),
        kinds=spread.kinds,
    )
