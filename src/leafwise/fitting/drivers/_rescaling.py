"""Change the unit of residuals whose squares leave the range of a float."""

import numpy as np

from leafwise.fitting.drivers._search import Search, Stopped
from leafwise.fitting.objectives import Formula, Row
from leafwise.solvers import Array, put, restart, take


def _largest(row: Row, x: Array) -> list[Array]:
    return [abs(row.at(x)).max()]


def largest_residuals(search: Search, rows: Array, x: Array) -> Array:
    """That of each fit, in the function's own unit."""
    return search.block.run(Formula(_largest), rows, x)[0].astype(float)


def rescale(search: Search, rows: Array, stopped: Stopped) -> tuple[Array, Stopped]:
    """Carry on in units of the largest residual."""
    state, block = stopped.state, search.block
    lanes = np.flatnonzero(search.is_out_of_range(state))
    if lanes.size:
        largest = largest_residuals(search, rows[lanes], state.x[:, lanes])
        # A power of two rounds nothing.
        unit = np.exp2(np.round(np.log2(largest)))
        is_better = np.isfinite(unit) & np.isfinite(1 / unit) & (unit != block.unit[rows[lanes]])
        lanes, unit = lanes[is_better], unit[is_better]
    if not lanes.size:
        return lanes, stopped
    fresh = restart(take(state, lanes), state.x[:, lanes])
    scale = np.nan_to_num(fresh.history.largest_scale * (block.unit[rows[lanes]] / unit), posinf=0)
    fresh = fresh._replace(history=fresh.history._replace(largest_scale=scale))
    block.unit[rows[lanes]] = unit
    return lanes, put(stopped, lanes, search.converge(rows[lanes], fresh))
