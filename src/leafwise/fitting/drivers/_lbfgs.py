"""Rounds of SciPy's L-BFGS-B on compiled gradients, in coordinates of unit curvature."""

from typing import Any

import numpy as np

from leafwise.fitting.evaluators import CostFunction
from leafwise.solvers import Array, State, take

FIRST_ROUND = 50
"""Steps before the scales are renewed. Each round is twice as long, as the curvature settles."""

CAUTION = 0.03
"""A round aims for a squared gradient of this share of the Newton decrement that is enough.
Each further round aims for this share again, since correlations make the decrement the larger."""


class Lbfgs:
    """A first-order `Method` that takes the lanes one at a time."""

    is_scaled = True

    def __init__(self, function: CostFunction, rows: Array) -> None:
        self._function, self._rows, self._rounds = function, rows, np.zeros(len(rows), int)

    def round(self, lanes: Array, state: State, enough: Array) -> tuple[Array, list[Array], Array]:
        found = [self._round(lane, take(state, i), enough[i]) for i, lane in enumerate(lanes)]
        self._rounds[lanes] += 1
        x, costs, is_spent = zip(*found, strict=True)
        return np.column_stack(x), list(costs), np.array(is_spent)

    def _round(self, lane: int, state: State, enough: float) -> tuple[Array, Array, bool]:
        from scipy import optimize

        function, scale = self._function, state.at.scale
        row = self._rows[[lane]]
        lower, upper = (limit[:, 0] * scale for limit in function.geometry_of(row)[:2])
        last = best = state.x * scale, float(state.at.cost), state.at.gradient / scale
        costs: list[float] = []
        aim = enough * CAUTION ** (self._rounds[lane] + 1.0)

        def scaled(z: Array) -> tuple[float, Array]:
            nonlocal last, best
            cost, gradient = function.gradient(self._rows[lane, None], (z / scale)[:, None])
            if not (np.isfinite(cost[0]) and np.isfinite(gradient).all()):
                # The line search gives up on NaN, but backs away from a rise.
                first = float(state.at.cost)
                return max(first, last[1]) + abs(first) + 1, -2 * last[2]
            last = z.copy(), float(cost[0]), gradient[:, 0] / scale
            best = last if last[1] <= best[1] else best
            return last[1], 2 * last[2]

        def stop_when_near(intermediate_result: Any) -> None:
            z, cost, gradient = last
            costs.append(cost)
            if np.sum((np.clip(z - gradient, lower, upper) - z) ** 2) <= aim:
                raise StopIteration

        is_boxed = np.isfinite(lower).any() or np.isfinite(upper).any()
        left = function.criteria.max_steps - state.steps
        most = int(min(left, FIRST_ROUND * 2.0 ** self._rounds[lane]))
        optimize.minimize(
            scaled,
            best[0],
            jac=True,
            method="L-BFGS-B",
            bounds=optimize.Bounds(lower, upper) if is_boxed else None,
            callback=stop_when_near,
            options={"maxiter": most, "maxfun": 50 * most, "ftol": 0, "gtol": 0, "maxls": 50},
        )
        x = function.inside(row, (best[0] / scale)[:, None])[:, 0]
        return x, np.array(costs or [best[1]]), not best[1] < state.at.cost
