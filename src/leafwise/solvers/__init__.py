"""Minimisation on vectors, knowing nothing of models. Private; import from `leafwise`."""

from leafwise.solvers._arrays import (
    Array,
    choose,
    diagonal,
    finite_or_zero,
    lanes_first,
    lanes_last,
    length,
    matmul,
    namespace,
    norm,
    or_one,
    product,
    put,
    take,
    total,
    transposed,
    weighted,
)
from leafwise.solvers._edges import at_edge, below_rounding, on_bound, run_off, vanished
from leafwise.solvers._noise import NEGLIGIBLE, CostKind, LogLikelihood, Noise, SumOfSquares
from leafwise.solvers._normal import Normal
from leafwise.solvers._orthogonal import Orthogonal
from leafwise.solvers._quadratic import Algebra, Axes, Curvature, Quadratic, cancellation
from leafwise.solvers._schur import Complement, Elimination, eliminate, joint_axes, without_rounding
from leafwise.solvers._solver import Solver
from leafwise.solvers._spectral import Spectral
from leafwise.solvers._state import Geometry, Limits, State, Stop, begin, restart, resume
from leafwise.solvers._trust_region import is_finite

__all__ = [
    "Algebra",
    "Array",
    "Axes",
    "Complement",
    "CostKind",
    "Curvature",
    "Elimination",
    "Geometry",
    "Limits",
    "LogLikelihood",
    "NEGLIGIBLE",
    "Noise",
    "Normal",
    "Orthogonal",
    "Quadratic",
    "Solver",
    "Spectral",
    "State",
    "Stop",
    "SumOfSquares",
    "at_edge",
    "begin",
    "below_rounding",
    "cancellation",
    "choose",
    "diagonal",
    "eliminate",
    "finite_or_zero",
    "is_finite",
    "joint_axes",
    "lanes_first",
    "lanes_last",
    "length",
    "matmul",
    "namespace",
    "norm",
    "on_bound",
    "or_one",
    "product",
    "put",
    "restart",
    "resume",
    "run_off",
    "take",
    "total",
    "transposed",
    "vanished",
    "weighted",
    "without_rounding",
]
