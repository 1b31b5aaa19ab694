"""Second looks at fits that did not end plainly, and the verdict."""

from collections.abc import Callable

import numpy as np

from leafwise.fitting.drivers._kinks import cross_kinks
from leafwise.fitting.drivers._omitting import admit
from leafwise.fitting.drivers._probes import leave_flat_places, start_inside
from leafwise.fitting.drivers._rescaling import rescale
from leafwise.fitting.drivers._reviving import revive
from leafwise.fitting.drivers._search import Search, Stopped
from leafwise.solvers import Array, State, Stop, put, take

Look = Callable[[Search, Array, Stopped], tuple[Array, Stopped]]
"""Gives the lanes that it has moved, and where all of them now stand."""

LOOKS: tuple[Look, ...] = (rescale, start_inside, admit, leave_flat_places, cross_kinks, revive)

MAX_ROUNDS = 16
"""A fit that has been moved is looked at afresh. Each saddle or kink on its way takes a round."""


def solve(search: Search, rows: Array, state: State) -> Stopped:
    """Step until each fit stops, and make sure of those that did not stop plainly."""
    stopped = search.converge(rows, state)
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
    unsure = lanes[stopped.state.stop[lanes] == Stop.CONVERGED]
    return stopped._replace(
        state=stopped.state._replace(stop=put(stopped.state.stop, unsure, Stop.STALLED))
    )
