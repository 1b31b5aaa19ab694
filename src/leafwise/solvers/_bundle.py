"""Tell a minimum from a stall where the quadratic misleads: on a kink, or where `J` vanishes.

There no step works, yet the Newton decrement stays large. If some average of the gradients close by
is zero, the point is a minimum; if not, the smallest average points along the kink, and downhill
(Lemaréchal's and Wolfe's bundle methods, 1975).
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from leafwise.solvers._arrays import (
    anywhere,
    column_at,
    norm,
    or_one,
    repeat_while,
    rungs,
    total,
    transposed,
    weighted,
)
from leafwise.solvers._edges import movable
from leafwise.solvers._namespace import Array, namespace
from leafwise.solvers._projection import DEPENDENT, regress
from leafwise.solvers._quadratic import Curvature, Eigenbasis
from leafwise.solvers._state import Geometry, State
from leafwise.solvers._tolerances import CostTolerances

MAX_BUNDLED = 256
"""Each gradient takes a Jacobian at many points. That is too slow for more coordinates than this,
unless evaluations are cheap."""

MAX_GRADIENTS = 12
"""Kinks that meet at a minimum take one gradient each. More are seldom resolved by adding more."""

SHARES = 4.0 ** -np.arange(56)
"""Of a Newton step. Where `J` vanishes, that is too long by as many digits as the point has."""

MAX_PIVOTS = 3 * MAX_GRADIENTS
"""Lawson and Hanson's limit, which only rounding can make their method reach."""


class Bundle(NamedTuple):
    """The gradients that have been gathered around a point, and what they show.

    Attributes:
        axes: The determined ones, as columns. Gradients are measured along them.
        small: A change in cost that does not matter.
        gradients: As rows, the newest first. Those still to come are zero.
        lowest: A lower point, or else `x`.
        is_open: Whether another gradient could tell more.
    """

    x: Array
    cost: Array
    axes: Array
    small: Array
    gradients: Array
    lowest: Array
    is_minimum: Array
    is_open: Array


def begin_bundle(
    state: State, axes: Eigenbasis, geometry: Geometry, tolerances: CostTolerances
) -> Bundle:
    """With the gradient at the point itself."""
    xp, x, at = namespace(state.x), state.x, state.at
    determined = xp.where(axes.kinds == Curvature.DETERMINED, axes.directions, 0)
    first = weighted(determined, at.gradient)
    gradients = xp.where(rungs(np.arange(MAX_GRADIENTS) == 0, first), first, 0)
    # Without curvature there is no measure of how small a gradient is.
    unmeasured = (at.scale == 0) & (at.gradient != 0) & movable(state, geometry, tolerances)
    is_open, small = ~anywhere(unmeasured), tolerances.significant
    return Bundle(x, at.cost, determined, small, gradients, x, xp.zeros_like(is_open), is_open)


def extend_bundle(
    bundle: Bundle, slope: Callable[[Array], tuple[Array, Array]], inside: Callable[[Array], Array]
) -> Bundle:
    """Search against the least average gradient, for a lower point or for one more gradient.

    `slope` gives the cost and half its gradient at points, which are columns with the lanes running
    fastest. `inside` moves such points within their bounds.
    """
    xp, x, small = namespace(bundle.x), bundle.x[:, None], bundle.small
    least = _least_average(bundle.gradients)
    step = -weighted(transposed(bundle.axes), least)
    line = x + step[:, None] * rungs(SHARES, small)
    trials = inside(line.reshape(len(x), -1))
    costs, gradients = slope(trials)
    trials, gradients = trials.reshape(line.shape), gradients.reshape(line.shape)
    falls = bundle.cost - costs.reshape(line.shape[1:])
    falls = xp.where(xp.isnan(falls), -xp.inf, falls)
    has_fallen = falls.max(axis=0) > small
    # A gradient counts if the cost there, and its tangent's height here, are close to ours.
    is_close = abs(falls) + abs(falls - 2 * total(gradients * (x - trials))) <= small
    new = weighted(bundle.axes, column_at(gradients, is_close.argmax(axis=0)))
    # On a plateau the gradient fades, but never turns.
    is_news = anywhere(is_close) & (total(new * least) < 0)
    is_balanced, has_room = total(least**2) <= small, ~anywhere(bundle.gradients[-1] != 0)
    return bundle._replace(
        gradients=xp.concatenate([new[None], bundle.gradients[:-1]]),
        lowest=xp.where(has_fallen, column_at(trials, falls.argmax(axis=0)), bundle.x),
        is_minimum=is_balanced & ~has_fallen,
        is_open=is_news & has_room & ~is_balanced & ~has_fallen,
    )


class _Pivoting(NamedTuple):
    weights: Array
    is_free: Array
    pivots_left: Array


def _least_average(vectors: Array) -> Array:
    """The shortest weighted average of those rows of a matrix that are not zero.

    It is Lawson and Hanson's least-distance problem, solved by their non-negative least squares.
    """
    xp, lengths = namespace(vectors), norm(vectors, axis=1)
    units = vectors / or_one(lengths)[:, None]
    target = xp.where(lengths > 0, xp.where(lengths > 0, lengths, xp.inf).min(axis=0) / lengths, 0)
    gram = (units * units[:, None]).sum(axis=2) + target * target[:, None]
    rounding = DEPENDENT * xp.finfo(gram.dtype).eps

    def pivot(last: _Pivoting) -> _Pivoting:
        best = regress(gram, target[:, None], last.is_free)[:, 0]
        is_blocked = last.is_free & (best <= 0)
        shares = xp.where(is_blocked, last.weights / or_one(last.weights - best), 1)
        share = shares.min(axis=0)
        weights = last.weights + share * (best - last.weights)
        weights = xp.where(is_blocked & (shares == share), 0, weights)
        pull = xp.where(last.is_free, 0, target - weighted(gram, weights))
        enters = (pull == pull.max(axis=0)) & (pull > rounding) & ~anywhere(is_blocked)
        left = xp.where(anywhere(is_blocked | enters), last.pivots_left - 1, 0)
        return _Pivoting(weights, (weights > 0) | enters, left)

    first = _Pivoting(xp.zeros_like(target), target == 1, xp.full_like(target[0], MAX_PIVOTS))
    weights = repeat_while(lambda last: last.pivots_left > 0, pivot, first).weights
    return weighted(vectors, weights * target / or_one(total(weights * target)))
