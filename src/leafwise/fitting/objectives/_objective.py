"""What an objective offers, and what it needs of an evaluator.

An objective writes formulas for one row, in JAX. An evaluator runs them for many. A quadratic
travels as one bordered matrix, whose last entry is the cost.
"""

import enum
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

import jax
import numpy as np

from leafwise.fitting.objectives._derivatives import Derivatives, Mode
from leafwise.params import Chart
from leafwise.solvers import Array, CostKind, Eigenbasis, Orthogonal, Quadratic, Spectral


class Row(NamedTuple):
    """One fit, as a formula sees it while it is traced.

    Attributes:
        outputs: From the free entries to the part of the trace that the formula reads.
        with_priors: The same, followed by whatever priors add to residuals.
        used: How many residuals count.
    """

    chart: Chart
    outputs: Callable[[jax.Array], jax.Array]
    derivatives: Derivatives
    with_priors: Callable[[jax.Array], jax.Array]
    used: jax.Array | int

    def at(self, x: jax.Array) -> jax.Array:
        """The outputs at coordinates `x`."""
        return self.outputs(self.chart.forward(x))


class Reads(enum.Enum):
    """Which part of a trace a formula needs."""

    RESULT = enum.auto()
    """The residuals that count, or the objective."""
    EVERY_RESIDUAL = enum.auto()
    TIES = enum.auto()


class Remainder(enum.IntEnum):
    """What a fit leaves unexplained."""

    UNKNOWN = 0
    NOISE = 1
    SIGNAL = 2


class Formula(NamedTuple):
    """A function of a `Row` and of each lane's inputs. Equal formulas share compiled code.

    Attributes:
        is_long: Whether its outputs have an entry for each residual. They then come back with the
            lanes first.
        reduction: Makes a short output of the one long one, given further inputs. It works in
            NumPy too, with the lanes first, since some evaluators leave it to the host.
    """

    function: Callable[..., Sequence[jax.Array]]
    reads: Reads = Reads.RESULT
    is_long: bool = False
    reduction: "Reduction | None" = None
    is_guarded: bool = False


class Reduction(Protocol):
    """Hashable. `is_pointwise` says that it only adds up a term for each residual."""

    is_pointwise: ClassVar[bool]

    def __call__(self, long: Array, settings: Array, /, *, shards: int) -> Array: ...


class Rows(Protocol):
    """Some fits with their data. Lane `i` of a call is fit `rows[i]`.

    Attributes:
        residual_scale: What each fit's residuals are divided by, to keep their squares in range.
        held: Which coordinates count as having no effect.
    """

    residual_scale: Array
    held: Array

    def run(self, formula: Formula, rows: Array, *inputs: Array) -> list[Array]:
        """A formula's outputs, with guarded derivatives for the fits that need them."""

    def bordered(self, formula: Formula, rows: Array, *inputs: Array, is_symmetric: bool) -> Array:
        """The same for a bordered matrix, finding out which fits need them."""


class Cost(Protocol):
    """What a search needs of the function that it minimises. Arrays have the lanes last.

    Attributes:
        modes: The ways to differentiate that are exact enough.
        is_cheap: Whether an evaluation costs so little that the solver's own time matters.
    """

    modes: ClassVar[Sequence[Mode]]
    is_cheap: ClassVar[bool]

    @property
    def kind(self) -> CostKind:
        """What the size of the cost means."""

    @property
    def cost_share(self) -> float:
        """The share of the solver's cost that is reported."""

    @property
    def terms(self) -> int:
        """How many outputs the function has."""

    @property
    def omits(self) -> bool:
        """Whether outputs that are NaN are left out."""

    @property
    def most_variance(self) -> float:
        """The most that one standard error can cost, however much outliers add to the total."""

    def normal(self, data: Rows, rows: Array, x: Array) -> Array:
        """The bordered `H`."""

    def cost(self, data: Rows, rows: Array, x: Array) -> Array:
        """The cost alone."""

    def precision(self, eps: float, own: np.finfo[Any], sums: np.finfo[Any]) -> tuple[float, float]:
        """That of `H`, and the least term of the cost, from the outputs' and the sums' types."""

    def is_out_of_range(self, cost: Array, least: float) -> Array:
        """Which costs could be computed better with another `residual_scale`."""

    def remainder(self, data: Rows, rows: Array, x: Array, used: Array) -> Array:
        """The `Remainder` of each fit."""

    def algebra(self, eps: float) -> Orthogonal | Spectral:
        """The accurate way to solve."""

    def accurate(self, data: Rows, rows: Array, x: Array) -> Quadratic:
        """The quadratic as that algebra holds it."""

    def rebased(self, eps: float) -> "Cost | None":
        """The same cost with a more accurate algebra still, if there is one."""

    def hides_flat_axes(self, data: Rows, rows: Array, x: Array) -> Array:
        """Which fits may be on a flat place that their quadratics do not show."""

    def with_penalty(self, at: Quadratic, stretch: Quadratic) -> Quadratic:
        """An accurate quadratic plus the square of a function, given with its derivatives."""


class Objective(Cost, Protocol):
    """A cost with its statistics, and the words to report them."""

    @property
    def name(self) -> str:
        """What the reported cost is called."""

    @property
    def normal_formula(self) -> Formula:
        """What `normal` runs. It takes the point, and then `normal_settings`."""

    @property
    def normal_settings(self) -> tuple[float, ...]:
        """Numbers that may change without a compilation."""

    def derivatives(self, data: Rows, rows: Array, x: Array, is_dense: bool) -> Array:
        """For one fit, numbers by coordinate and output that are finite if its derivatives are."""

    def not_finite(self, name: str, value: float, count: int) -> tuple[str, str]:
        """What to say of outputs that are not finite at the start, and the fix."""

    def straightened(
        self, data: Rows, rows: Array, x: Array, axes: Eigenbasis, eps: float
    ) -> Eigenbasis:
        """The axes without the curvature that bijectors add wherever a gradient remains."""

    def straight(self, data: Rows, rows: Array, x: Array) -> Array:
        """The bordered `H` that `straightened` takes its axes from."""

    def error_size(
        self, cost: Array, used: Array, dof: Array | None, residual_scale: Array
    ) -> Array:
        """What the axes are multiplied by to be one standard error long."""

    @property
    def is_robust(self) -> bool:
        """Whether the covariance needs `sandwich_layers`."""

    def sandwich_layers(self, data: Rows, rows: Array, x: Array, axes: Eigenbasis) -> Array:
        """The two layers of Huber's covariance along the axes."""

    def dof(self, used: Array, determined: Array) -> Array | None:
        """The degrees of freedom, if the cost has any."""

    def variance(self, cost: Array, dof: Array | None) -> Array:
        """The rise in the reported cost that makes one standard error."""

    def deviance(self, cost: Array, used: Array, residual_scale: Array) -> Array:
        """-2 log L, up to a constant, from a cost in units of `residual_scale` squared."""

    def why_no_profile(self, cost: Array, dof: Array | None) -> str | None:
        """Why a rise in this cost gives no interval, and what to do; None if it does."""

    @property
    def needs_scatter(self) -> bool:
        """Whether the errors are estimated from the residuals."""

    def footnotes(self, used: Array, has_errors: bool) -> Iterator[str]:
        """What a report should say of the method."""
