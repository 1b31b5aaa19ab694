"""Rounds of SciPy's L-BFGS-B on compiled gradients, in coordinates of unit curvature."""

from typing import Any

import numpy as np

from leafwise.fitting.drivers._search import Search
from leafwise.fitting.objectives import Likelihood
from leafwise.solvers import Array, State, take

FIRST_ROUND = 50
"""Steps before the scales are renewed. Each round is twice as long, as the curvature settles."""

CAUTION = 0.03
"""A round aims for a squared gradient of this share of the gain that is enough, and each further
round for this share again, since correlations make the gain the larger."""


class Lbfgs:
    """A first-order `Method` that takes the lanes one at a time."""

    is_scaled = True

    def __init__(self, search: Search, rows: Array) -> None:
        self._search, self._rows, self._rounds = search, rows, np.zeros(len(rows), int)

    def move(self, lanes: Array, x: Array) -> None:
        self._rounds[lanes] = 0

    def round(self, lanes: Array, state: State, enough: Array) -> tuple[Array, Array, Array]:
        found = [self._round(lane, take(state, i), enough[i]) for i, lane in enumerate(lanes)]
        self._rounds[lanes] += 1
        x, steps, is_spent = (np.stack(arrays, axis=-1) for arrays in zip(*found, strict=True))
        return x, steps, is_spent

    def _round(self, lane: int, state: State, enough: float) -> tuple[Array, int, bool]:
        from scipy import optimize

        search, scale, objective = self._search, state.at.scale, Likelihood()
        lower, upper = (limit[:, 0] * scale for limit in search.geometry[:2])
        last = best = state.x * scale, float(state.at.cost), state.at.gradient / scale
        aim = enough * CAUTION ** (self._rounds[lane] + 1.0)

        def function(z: Array) -> tuple[float, Array]:
            nonlocal last, best
            search.check()
            cost, gradient = objective.slope(
                search.block, self._rows[lane, None], (z / scale)[:, None]
            )
            if not (np.isfinite(cost[0]) and np.isfinite(gradient).all()):
                # The line search gives up on NaN, but backs away from a rise.
                return max(state.at.cost, last[1]) + abs(state.at.cost) + 1, -2 * last[2]
            last = z.copy(), float(cost[0]), gradient[:, 0] / scale
            best = last if last[1] <= best[1] else best
            return last[1], 2 * last[2]

        def stop_when_near(intermediate_result: Any) -> None:
            z, _, gradient = last
            if np.sum((np.clip(z - gradient, lower, upper) - z) ** 2) <= aim:
                raise StopIteration

        is_boxed = np.isfinite(lower).any() or np.isfinite(upper).any()
        left = search.task.criteria.max_steps - state.steps
        most = int(min(left, FIRST_ROUND * 2.0 ** self._rounds[lane]))
        found = optimize.minimize(
            function,
            best[0],
            jac=True,
            method="L-BFGS-B",
            bounds=optimize.Bounds(lower, upper) if is_boxed else None,
            callback=stop_when_near,
            options={"maxiter": most, "maxfun": 50 * most, "ftol": 0, "gtol": 0, "maxls": 50},
        )
        x = search.inside((best[0] / scale)[:, None])[:, 0]
        return x, max(found.nit, 1), not best[1] < state.at.cost
