"""From where a solver stopped to physical values, flags and errors."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from leafwise.fitting._objective import Objective, Row
from leafwise.fitting._quadratic import (
    DETERMINED,
    DOWNHILL,
    Normal,
    Quadratic,
    or_one,
)
from leafwise.fitting._solver import Settings, State
from leafwise.fitting._status import NEEDS_ACCURACY, Status
from leafwise.fitting._uncertainty import Spread, sandwiched

Array = jax.Array


class Ending(NamedTuple):
    """Where a solver stopped.

    Attributes:
        free: Which coordinates could still move.
        pinned: Which lie on a bound, or at the edge of their bijector's domain.
        culprit: The coordinate that has run off, or -1.
    """

    x: Array
    at: Quadratic
    free: Array
    pinned: Array
    culprit: Array
    steps: Array
    status: Array


class Solution(NamedTuple):
    """The outcome of a fit. The vectors hold the free entries and then the tied ones.

    Attributes:
        cost: In units of `unit` squared.
        used: How many residuals counted.
        factor: With `kinds`, the `Spread` of the free entries.
    """

    values: Any
    at_bound: Any
    cost: Any
    unit: Any
    used: Any
    steps: Any
    status: Any
    culprit: Any
    errors: Any = None
    undetermined: Any = None
    factor: Any = None
    kinds: Any = None


def ending(objective: Objective, row: Row, settings: Settings, state: State) -> Ending:
    """What `finish` needs of a solver's last state."""
    solver = objective.solver(row, settings)
    lost = solver.lost(state)
    edge = solver.at_edge(state) & ~lost
    pinned = (state.x <= settings.lower) | (state.x >= settings.upper) | edge
    culprit = jnp.where(jnp.any(lost), jnp.argmax(lost), -1).astype(jnp.int32)
    free = ~pinned & ~solver.at_edge(state)
    at = state.at
    if not objective.is_likelihood:
        at = at._replace(scale=jnp.where(solver.drowned(state), 0, at.scale))
    return Ending(state.x, at, free, pinned, culprit, state.steps, state.status)


def finish(
    objective: Objective, shared: Any, row: Row, settings: Settings, end: Ending, start: Any
) -> Solution:
    """Physical values, flags and errors. `start` is returned where the fit never began."""
    status, culprit = end.status, end.culprit
    began = (status != Status.INVALID_START) & (status != Status.NON_FINITE)
    entries = jnp.where(began, objective.chart.forward(end.x), start)
    if objective.is_likelihood and end.at.matrix is not None:
        directions, kinds = objective.algebra.whiten(end.at, end.free)
        saddle = (status == Status.CONVERGED) & jnp.any(kinds == DOWNHILL)
        steepest = jnp.argmax(jnp.abs(directions[:, 0]) * or_one(end.at.scale))
        status = jnp.where(saddle, Status.SADDLE, status)
        culprit = jnp.where(saddle, steepest, culprit).astype(jnp.int32)

    def reported(entries: Array) -> Array:
        return objective.outputs(shared, row, entries)[1]

    values, pinned = reported(entries), objective.chart.on_edge(end.x, end.pinned & began)
    cost = jnp.where(began, end.at.cost / 2 if objective.is_likelihood else end.at.cost, jnp.nan)
    if isinstance(objective.algebra, Normal):
        condition = jnp.sum((objective.algebra.whiten(end.at)[0] * end.at.scale[:, None]) ** 2)
        overflowed = (status == Status.NON_FINITE) & jnp.isfinite(end.at.cost)
        unsure = (began & ~(condition < objective.algebra.most_condition)) | overflowed
        status = jnp.where(unsure, NEEDS_ACCURACY, status)
    unit = jnp.ones((), objective.dtype) if row.unit is None else row.unit
    steps = jnp.maximum(end.steps, 0)
    found = Solution(values, None, cost, unit, objective.used(row), steps, status, culprit)
    count = len(entries)
    if not objective.method.errors:
        return found._replace(at_bound=_at_bound(objective, reported, entries, pinned, len(values)))

    spread = Spread(*_factor(objective, shared, row, settings, end), end.pinned)
    spread = spread._replace(
        factor=jnp.where(began, spread.factor, jnp.nan),
        kinds=jnp.where(began, spread.kinds, DETERMINED).astype(jnp.int8),
    )
    if not objective.chart.is_flat:
        spread = spread.through(jax.jacfwd(objective.chart.forward)(end.x))
    every = spread = spread._replace(at_bound=pinned)
    if len(values) > count:
        tied = spread.through(jax.jacfwd(lambda e: reported(e)[count:])(entries))
        joined = [jnp.concatenate([spread[i], tied[i]]) for i in (0, 2)]
        every = Spread(joined[0], spread.kinds, joined[1])
    return found._replace(
        at_bound=every.at_bound,
        errors=every.errors(),
        undetermined=every.undetermined(),
        factor=spread.factor,
        kinds=spread.kinds,
    )


def _at_bound(
    objective: Objective, reported: Any, entries: Array, pinned: Array, size: int
) -> Array:
    """Which entries are on a bound, in memory linear in their number."""
    count = len(entries)
    if size == count:
        return pinned
    mix = 1 + jnp.sin(jnp.arange(count, dtype=objective.dtype)) / 2
    moves = [jax.jvp(reported, [entries], [mix * on])[1] != 0 for on in (pinned, ~pinned)]
    return jnp.asarray(moves[0] & ~moves[1])


def _factor(
    objective: Objective, shared: Any, row: Row, settings: Settings, end: Ending
) -> tuple[Any, Any]:
    """The directions of the covariance in coordinates, and their kinds."""
    at = end.at
    if objective.is_likelihood:
        if not objective.chart.is_flat:
            # Where a gradient remains, as on a bound, a bijector adds curvature of its own.
            entries, linear = jax.linearize(objective.chart.forward, end.x)
            at = objective.quadratic(
                shared, row, settings, end.x, forward=lambda x: entries + linear(x - end.x)
            )
        return tuple(objective.algebra.whiten(at))
    factor, kinds = objective.algebra.whiten(at)
    used = objective.used(row).astype(objective.dtype)
    dof = jnp.where(used > objective.chart.size, used - objective.chart.size, jnp.nan)
    if objective.loss is not None:
        residuals, columns = objective.jacobian(shared, row, end.x)
        _, slopes, curvatures = objective.robust(row, settings, residuals)
        factor = sandwiched(factor, kinds, columns, slopes * residuals, curvatures)
        size = jnp.sqrt(used / dof)
    elif objective.method.scale_errors:
        size = jnp.sqrt(at.cost / dof)
    else:
        size = jnp.ones((), objective.dtype) if row.unit is None else 1 / row.unit
    return jnp.where(kinds == DETERMINED, factor * size, factor), kinds
