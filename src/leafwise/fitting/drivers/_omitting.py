"""Leave out the residuals that the data make NaN, and as few others as can be."""

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.fitting.drivers._search import Search, Stopped
from leafwise.fitting.objectives import Formula, Reads, Row
from leafwise.programs import making_no_nan
from leafwise.solvers import Array, Status, put, take


def _gaps(row: Row, x: jax.Array) -> list[jax.Array]:
    """Which residuals are NaN here, and which would be NaN anywhere."""
    entries = row.chart.forward(x)
    return [jnp.isnan(row.outputs(entries)), jnp.isnan(making_no_nan(row.outputs)(entries))]


def find_gaps(search: Search, rows: Array, x: Array) -> tuple[Array, Array]:
    """The residuals that are NaN at `x`, and those among them that the model has made so."""
    absent, missing = search.block.run(Formula(_gaps, Reads.EVERY_RESIDUAL, is_long=True), rows, x)
    return absent, absent & ~missing


def omit_gaps(search: Search, rows: Array, x: Array) -> None:
    """Count only the residuals that are not NaN at `x`."""
    absent, doubtful = find_gaps(search, rows, x)
    search.block.keep[rows], search.is_provisional[rows] = ~absent, doubtful.any(axis=1)


def admit(search: Search, rows: Array, stopped: Stopped) -> tuple[Array, Stopped]:
    """Fit again with the points where only the starting model was NaN."""
    state = stopped.state
    lanes = np.flatnonzero(search.is_provisional[rows] & (state.status != Status.NON_FINITE))
    if lanes.size:
        before = search.used(rows[lanes])
        omit_gaps(search, rows[lanes], state.x[:, lanes])
        lanes = lanes[search.used(rows[lanes]) > before]
    if not lanes.size:
        return lanes, stopped
    state = take(state, lanes)
    fresh = search.begin(rows[lanes], state.x)._replace(steps=state.steps)
    return lanes, put(stopped, lanes, search.converge(rows[lanes], fresh))
