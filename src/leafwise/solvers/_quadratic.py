"""The cost near a point, and what a solver asks of its curvature.

Near `x`, `cost(x + p) = cost + 2 gradient . p + p . H . p`. For least squares `H` is `J'J`; for a
likelihood the cost is twice the objective and `H` is its Hessian. Either way, the inverse of `H`
is a covariance.
"""

import enum
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Protocol

from leafwise.solvers._arrays import or_one, total, transposed, weighted
from leafwise.solvers._namespace import Array, namespace


class Curvature(enum.IntEnum):
    """What the cost does along a direction, to second order."""

    DETERMINED = 0
    FLAT = 1
    DOWNHILL = 2


class Quadratic(NamedTuple):
    """`scale` is the root of the diagonal of `H`, and `matrix` is `H` as its algebra holds it."""

    cost: Array
    gradient: Array
    scale: Array
    matrix: Array


class Damped(NamedTuple):
    """The minimiser `step` of the scaled quadratic plus `damping |step|^2`; NaN if it has none.

    Attributes:
        slope: `step . (H + damping)^-1 . step`: how fast `|step|^2 / 2` falls with damping.
        decrement: How far the damped quadratic falls. Undamped, it is the Newton decrement.
        condition: The condition number, to within a factor of the number of coordinates.
    """

    step: Array
    slope: Array
    decrement: Array
    condition: Array


class Eigenbasis(NamedTuple):
    """Directions, as columns, that `H` does not couple. Determined ones have unit curvature."""

    directions: Array
    kinds: Array


Solve = Callable[[Array], Damped]
"""From the damping to the step."""


class Algebra(Protocol):
    """How a quadratic is held and solved.

    Attributes:
        is_accurate: Whether it can be believed when `H` is ill-conditioned.
        damping_tries: How many solves to spend on fitting a step to the trust region.
    """

    is_accurate: ClassVar[bool]
    damping_tries: ClassVar[int]

    @property
    def least_scale(self) -> float:
        """The share of its region's scale below which a coordinate's curvature is not seen."""

    def solver(self, at: Quadratic, scale: Array, free: Array, held: Array) -> Solve:
        """Solves for the `free` coordinates, in units of `1 / scale`; the rest step by `held`."""

    def quadratic_form(self, at: Quadratic, step: Array) -> Array:
        """`step . H . step`."""


def in_eigenbasis(basis: Array, values: Array, gradient: Array, condition: Array) -> Solve:
    """A solver from the eigenvectors and eigenvalues of `H`, and the gradient in that basis."""

    def solve(damping: Array) -> Damped:
        z = -gradient / (values + damping)
        slope = total(z * z / (values + damping))
        return Damped(weighted(transposed(basis), z), slope, -total(z * gradient), condition)

    return solve


def cancellation(eps: float) -> float:
    """The share of a flat direction that is rounding. An eigenvector's error is `eps` over the
    gap to the next eigenvalue, so this allows for gaps down to `eps**0.6`."""
    return float(eps**0.4)


def scaled_axes(basis: Array, root: Array, kinds: Array, scale: Array, eps: float) -> Eigenbasis:
    """Axes from the eigenvectors of the scaled `H`, and the roots of its eigenvalues."""
    xp = namespace(basis)
    # What rounding leaves in a flat direction would make every parameter look undetermined.
    cleaned = xp.where(xp.abs(basis) > cancellation(eps), basis, 0)
    directions = xp.where(kinds == Curvature.DETERMINED, basis / or_one(root), cleaned)
    return Eigenbasis(directions / or_one(scale)[:, None], kinds.astype("int8"))
