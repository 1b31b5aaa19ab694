"""Which fits may have stopped on a kink, and what the gradients around them show."""

import functools

import numpy as np

from leafwise.fitting.drivers._fits import Fits
from leafwise.fitting.drivers._task import Task
from leafwise.fitting.evaluators import CostFunction
from leafwise.programs import has_corners
from leafwise.solvers import (
    MAX_BUNDLED,
    Array,
    Bundle,
    Status,
    begin_bundle,
    extend_bundle,
    put,
    take,
)


def may_be_on_kink(task: Task, fits: Fits) -> Array:
    """Which fits the gradients around them can tell more about."""
    is_stalled = fits.state.status == Status.STALLED
    # Closing in on a kink looks like creeping after noise.
    if (is_slow := fits.state.status == Status.WEAK_SIGNAL).any():
        is_stalled |= is_slow & has_corners(task.traced.jaxpr)
    is_affordable = task.chart.size <= MAX_BUNDLED
    is_wanted: Array = is_stalled & (is_affordable and not task.options.is_first_order)
    return is_wanted


def bundle(function: CostFunction, fits: Fits) -> Bundle:
    """Gather gradients around each fit until they balance, or show a way down."""

    def slope(rows: Array, points: Array) -> tuple[Array, Array]:
        return function.slope(np.resize(rows, points.shape[1]), points)

    tolerances = function.tolerances(fits.state)
    found = begin_bundle(fits.state, fits.free_axes, function.geometry_of(fits.rows), tolerances)
    while (lanes := np.flatnonzero(found.is_open)).size:
        at = functools.partial(slope, fits.rows[lanes])
        inside = functools.partial(function.inside, fits.rows[lanes])
        found = put(found, lanes, extend_bundle(take(found, lanes), at, inside))
    return found
