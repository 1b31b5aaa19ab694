"""Give coordinates that have lost their effect another chance."""

import numpy as np

from leafwise.fitting.drivers._probes import significant
from leafwise.fitting.drivers._search import FADED, Search, Stopped
from leafwise.solvers import Array, State, Status, put, run_off, take


def switched_off(search: Search, state: State) -> Array:
    """Which coordinates have all but lost the effect that they once had."""
    largest = state.history.largest_scale
    return (state.at.scale <= FADED * largest) & (largest > 0) & ~search.geometry.held


def revive(search: Search, rows: Array, stopped: Stopped) -> tuple[Array, Stopped]:
    """Put what has been switched off back at its start, and keep the fit if it ends lower."""
    state = stopped.state
    tolerances = search.tolerances(state)
    lost = switched_off(search, state) | run_off(state, search.geometry, tolerances)
    has_ended = (state.status == Status.CONVERGED) | (state.status == Status.STALLED)
    x = np.where(lost & has_ended & ~tolerances.is_least, search.start[:, rows], state.x)
    return if_lower(search, rows, stopped, x)


def if_lower(search: Search, rows: Array, stopped: Stopped, x: Array) -> tuple[Array, Stopped]:
    """Fit again where `x` is another point, and keep what ends lower."""
    lanes = np.flatnonzero((x != stopped.state.x).any(axis=0))
    if not lanes.size:
        return lanes, stopped
    state = take(stopped.state, lanes)
    other = search.again(rows[lanes], state, x[:, lanes])
    is_lower = other.state.at.cost < state.at.cost - significant(search, state)
    is_lower &= other.state.status != Status.NON_FINITE
    return lanes[is_lower], put(stopped, lanes[is_lower], take(other, is_lower))
