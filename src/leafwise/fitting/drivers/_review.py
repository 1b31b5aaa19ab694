"""Second looks at fits that did not end plainly, and the verdict."""

from collections.abc import Callable

import numpy as np

from leafwise.fitting.drivers._faint import give_up
from leafwise.fitting.drivers._kinks import cross_kinks
from leafwise.fitting.drivers._omitting import admit
from leafwise.fitting.drivers._probes import leave_flat_places, start_inside
from leafwise.fitting.drivers._rebasing import rebase
from leafwise.fitting.drivers._rescaling import rescale
from leafwise.fitting.drivers._reviving import revive
from leafwise.fitting.drivers._scanning import scan
from leafwise.fitting.drivers._search import Search, Stopped
from leafwise.solvers import RUNNING, Array, State, Status, put, resume, take

Look = Callable[[Search, Array, Stopped], tuple[Array, Stopped]]
"""Gives the lanes that it has moved, and where all of them now stand."""


def _persist(search: Search, rows: Array, stopped: Stopped) -> tuple[Array, Stopped]:
    """Let slow fits, for which nothing better has turned up, take the rest of their steps."""
    if not (lanes := np.flatnonzero(stopped.state.status == RUNNING)).size:
        return lanes, stopped
    return lanes, put(
        stopped, lanes, search.converge(rows[lanes], resume(take(stopped.state, lanes)), np.inf)
    )


LOOKS: tuple[Look, ...] = (
    rescale,
    start_inside,
    admit,
    rebase,
    leave_flat_places,
    cross_kinks,
    revive,
    scan,
    give_up,
    _persist,
)

MAX_ROUNDS = 16
"""A fit that has been moved is looked at afresh. Each saddle or kink on its way takes a round."""


def solve(search: Search, rows: Array, state: State) -> Stopped:
    """Step until each fit stops, and make sure of those that did not stop plainly."""
    stopped = search.converge(rows, state, search.patience)
    lanes = np.flatnonzero(~stopped.is_plain)
    for _ in range(MAX_ROUNDS):
        is_moved = np.zeros(len(rows), bool)
        for look in LOOKS:
            if lanes.size:
                moved, looked_at = look(search, rows[lanes], some := take(stopped, lanes))
                if looked_at is not some:
                    stopped = put(stopped, lanes, looked_at)
                is_moved[lanes[moved]] = True
                lanes = np.delete(lanes, moved)
        lanes = np.flatnonzero(is_moved & ~stopped.is_plain)
        if not lanes.size:
            return stopped
    unsure = lanes[np.isin(stopped.state.status[lanes], (Status.CONVERGED, RUNNING))]
    return stopped._replace(
        state=stopped.state._replace(status=put(stopped.state.status, unsure, Status.STALLED))
    )
