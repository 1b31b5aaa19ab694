"""Resolve directions of a likelihood that its Hessian rounds away, as for a line in Unix seconds.

A Hessian squares the condition number. Its products with directions that nearly whiten it do not,
because the cancellation then happens before the squaring. A few rounds give a root of the Hessian
as accurate as the triangle of least squares, and the same algebra solves with it.
"""

import numpy as np

from leafwise.fitting.drivers._probes import significant
from leafwise.fitting.drivers._search import Search, Stopped
from leafwise.fitting.drivers._stepping import step_on_host
from leafwise.fitting.objectives import Likelihood
from leafwise.solvers import (
    Array,
    Curvature,
    Orthogonal,
    Quadratic,
    Solver,
    Status,
    put,
    restart,
    take,
)

MAX_STEPS = 50
"""Newton steps, from a point that is already the best along every other direction."""

PROBE = 0.3
"""How many standard errors away the cost itself must bear out a curvature..."""

AGREEMENT = 0.25
"""...and to within what share. A flat valley, straight or curved, fails by far."""


def rebase(search: Search, rows: Array, stopped: Stopped) -> tuple[Array, Stopped]:
    """Solve again with a root of the Hessian, and keep the fits in which that proves right."""
    state, task = stopped.state, search.task
    is_unresolved = (stopped.loose.kinds != Curvature.DETERMINED).sum(axis=0) > (
        state.at.scale == 0
    ).sum(axis=0)
    lanes = np.flatnonzero(
        is_unresolved & (state.status != Status.NON_FINITE) & (task.criteria.max_steps > 0)
    )
    if not lanes.size or search.spring or not isinstance(objective := search.objective, Likelihood):
        return lanes[:0], stopped
    rows, before = rows[lanes], take(state, lanes)
    algebra = Orthogonal(task.eps, len(state.x))

    def quadratic(some: Array, x: Array) -> Quadratic:
        search.check()
        return objective.root(search.block, rows[some], x, task.eps)

    fresh = restart(before, before.x)._replace(steps=0 * before.steps)
    criteria = task.criteria._replace(max_steps=min(MAX_STEPS, task.criteria.max_steps))
    solver = Solver(algebra, search.objective.kind)
    after = step_on_host(
        solver,
        quadratic,
        fresh,
        search.geometry,
        criteria,
        task.problem.dtype,
        fresh.steps + np.inf,
    )
    found = search.examined(after._replace(steps=before.steps + after.steps), algebra)
    is_right = (after.status == Status.CONVERGED) & _is_borne_out(search, rows, found)
    is_right &= after.at.cost <= before.at.cost + significant(search, before)
    if not is_right.any():
        return lanes[:0], stopped
    found = found._replace(is_plain=np.ones(len(rows), bool))
    return lanes[is_right], put(stopped, lanes[is_right], take(found, is_right))


def _is_borne_out(search: Search, rows: Array, found: Stopped) -> Array:
    state, (directions, kinds) = found.state, found.loose
    is_right, resolution = np.ones(len(rows), bool), search.tolerances(state).resolution
    distance = np.sqrt(np.maximum(PROBE**2, 10 * resolution / AGREEMENT))
    for axis, kind in zip(directions.swapaxes(0, 1), kinds, strict=True):
        ends = (
            search.cost(rows, search.inside(state.x + side * distance * axis)) for side in (-1, 1)
        )
        # Each side on its own, since a gradient that has been rounded away would tilt them.
        for end in ends:
            is_close = np.abs((end - state.at.cost) / distance**2 - 1) <= AGREEMENT
            is_right &= (kind != Curvature.DETERMINED) | is_close
    return is_right
