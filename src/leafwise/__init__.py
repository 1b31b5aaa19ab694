"""Compile, fit and save nested scientific models on JAX, with every value known by its path."""

from leafwise.errors import LeafwiseError, LeafwiseWarning
from leafwise.fitting._api import fit, minimize
from leafwise.fitting._result import FitResult
from leafwise.fitting._status import Status
from leafwise.nodes._model import model, static
from leafwise.nodes._policy import (
    PytreePolicy,
    flatten_func,
    make_pytree_flatteners,
    unflatten_func_class,
)
from leafwise.params._bijectors import (
    AbstractBijector,
    Exp,
    Identity,
    Ordered,
    PositiveDefinite,
    Sigmoid,
    Simplex,
    Softplus,
)
from leafwise.params._bounds import Bounds
from leafwise.params._parameterization import Parameterization
from leafwise.params._ties import Tie
from leafwise.tree._access import get, paths, replace
from leafwise.tree._arrays import as_arrays, sum_leaves
from leafwise.tree._diff import Difference, diff

__version__ = "0.1.0"

__all__ = [
    "AbstractBijector",
    "Bounds",
    "Difference",
    "Exp",
    "FitResult",
    "Identity",
    "LeafwiseError",
    "LeafwiseWarning",
    "Ordered",
    "Parameterization",
    "PositiveDefinite",
    "PytreePolicy",
    "Sigmoid",
    "Simplex",
    "Softplus",
    "Status",
    "Tie",
    "as_arrays",
    "diff",
    "fit",
    "flatten_func",
    "get",
    "make_pytree_flatteners",
    "minimize",
    "model",
    "paths",
    "replace",
    "static",
    "sum_leaves",
    "unflatten_func_class",
]
