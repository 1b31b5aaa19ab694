"""Find a better start for fits that got nowhere, by scanning each coordinate over many decades.

A start in the wrong unit leaves the model flat, or sends it down a valley with no end. Coordinates
on which the residuals depend linearly are solved for at each point of the scan, so that a wrong
amplitude cannot hide a right rate.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from leafwise.solvers._arrays import anywhere, column_at, for_each, rungs, total
from leafwise.solvers._namespace import NUMPY, Array, Index, namespace
from leafwise.solvers._normal import NormalEquations
from leafwise.solvers._projection import project
from leafwise.solvers._state import Geometry, State, StoppingCriteria
from leafwise.solvers._status import RUNNING, Status
from leafwise.solvers._tolerances import CostTolerances

_POWERS = np.concatenate([np.arange(1, 17) / 16, np.arange(5, 17) / 4, np.arange(5, 31)])
FACTORS = 10.0 ** np.append(0, np.column_stack([_POWERS, -_POWERS]))
"""Fine near the start, where it is probably about right, and then in decades."""

PLACES, MAX_ABSCISSAE = 64, 3
"""How many values are tried from each of how many arrays of data, in case one is a position."""

SCAN_POINTS = len(FACTORS) + PLACES * MAX_ABSCISSAE
"""About how many points of one fit are evaluated together."""

VANTAGES = np.array([1, 1e3, 1e-3])
"""Multiples of the start at which linearity is tested."""

NUDGE = 0.7
"""What a coordinate is multiplied by to test it. Any factor would do that rounds, and is near 1."""

SAME_COLUMN = 1e3
"""Units in the last place by which the column of a linear coordinate may seem to change."""

TIE = 1e-6
"""Projected costs within this share of each other differ by rounding alone."""

SWEEPS = 2
"""The second lets each coordinate answer to what the others found."""


def is_lost(
    state: State, is_flat: Array, criteria: StoppingCriteria, tolerances: CostTolerances
) -> Array:
    """Which fits have steps to spare, and are slow, have failed, or have ended on a flat place."""
    status = state.status
    has_failed = (status == RUNNING) | (status == Status.STALLED) | (status == Status.WEAK_SIGNAL)
    has_time = criteria.max_steps - state.steps >= SWEEPS * len(FACTORS)
    lost: Array = (
        (has_failed | is_flat & (status == Status.CONVERGED)) & has_time & ~tolerances.is_least
    )
    return lost


class Scan(NamedTuple):
    """Its functions take points as columns, with the lanes running fastest.

    Attributes:
        bordered: Gives the Gram matrix of `[J r]` at each.
        inside: Moves them within their bounds.
        idle: Which coordinates are left alone.
    """

    bordered: Callable[[Array], Array]
    inside: Callable[[Array], Array]
    geometry: Geometry
    idle: Array

    def best(self, start: Array, places: Array) -> Array:
        """The best point around each start. `places` holds values from the data, as rows."""
        xp, geometry, size = namespace(start), self.geometry, len(start)
        is_linear = self._linear(start)
        x = self._inside(xp.where(is_linear, 0, start))
        # Two zeros in a product hide each other.
        is_zero = (x == 0) & ~is_linear & ~geometry.curved & ~geometry.held
        x = self._inside(xp.where(is_zero & (total(is_zero) > 1), 1, x))
        factors, index = rungs(FACTORS, x[0]), rungs(np.arange(size), x)

        def sweep(turn: Index, last: tuple[Array, Array]) -> tuple[Array, Array]:
            x, i = last[0], turn % size
            own, is_curved = x[i], geometry.curved[i]
            multiples = xp.where(own == 0, 1, own) * factors
            values = xp.where(is_curved, own + np.log(factors), multiples)
            parts = [own[None], start[i][None], values, xp.where(is_curved, own, places)]
            # Only a trace needs the same number of points for every coordinate.
            values = values if xp is NUMPY and is_curved else xp.concatenate(parts)
            points = self._inside(xp.where((index == i) & ~is_linear[:, None], values, x[:, None]))
            columns = points.reshape(size, -1)
            flags = xp.broadcast_to(is_linear[:, None], points.shape).reshape(size, -1)
            costs, solved = project(self.bordered(columns), columns, flags, self.inside)
            costs = costs.reshape(values.shape)
            lowest = costs.min(axis=0)
            # The first of the best, so that a coordinate with no effect stays where it is.
            first = (costs <= lowest + TIE * abs(lowest)).argmax(axis=0)
            return column_at(points, first), column_at(solved.reshape(points.shape), first)

        return for_each(xp.concatenate([~is_linear & ~self.idle] * SWEEPS), sweep, (x, x))[1]

    def _inside(self, points: Array) -> Array:
        return self.inside(points.reshape(len(points), -1)).reshape(points.shape)

    def _linear(self, start: Array) -> Array:
        """Coordinates that can all move without changing each other's columns."""
        xp, geometry, size = namespace(start), self.geometry, len(start)
        is_flat, close = ~geometry.curved & ~self.idle, SAME_COLUMN * geometry.eps.max()
        # At the start itself a column may be all zeros, which stays so whatever moves.
        x = xp.where(start == 0, 1, start)[:, None] * rungs(VANTAGES, start[0])
        x = self._inside(xp.where(is_flat[:, None], x, start[:, None]))

        def test(i: Index, is_linear: Array) -> Array:
            is_new = rungs(np.arange(size), start[0]) == i
            tried = (is_linear | is_new)[:, None]
            moved = self._inside(xp.where(tried, NUDGE * x, x))
            both = xp.stack([x, moved], axis=1)
            scale = NormalEquations.quadratic(self.bordered(both.reshape(size, -1))).scale
            before, after = scale.reshape(both.shape).swapaxes(0, 1)
            has_changed = (tried & (abs(after - before) > close * before)).any(axis=(0, 1))
            is_seen = ((before > 0) & xp.isfinite(before + after) & (moved != x))[i]
            found_linear: Array = is_linear | is_new & anywhere(is_seen) & ~has_changed
            return found_linear

        return for_each(is_flat, test, xp.zeros(start.shape, bool))
