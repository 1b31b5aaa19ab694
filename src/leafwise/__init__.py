"""Compile, fit and save nested scientific models on JAX, with every value known by its path."""

from leafwise.checkpoint._api import load, read_metadata, save
from leafwise.checkpoint._migrations import migration
from leafwise.errors import LeafwiseError, LeafwiseWarning
from leafwise.fitting._api import fit, minimize
from leafwise.fitting._result import FitResult
from leafwise.fitting._status import Status
from leafwise.nodes._derived import derived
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
from leafwise.plans._audit import Finding, audit
from leafwise.plans._compile import CompiledFunction, Plan, compile_tree
from leafwise.tree._access import get, paths, replace
from leafwise.tree._arrays import as_arrays, sum_leaves
from leafwise.tree._describe import Description, describe
from leafwise.tree._diff import Difference, diff
from leafwise.tree._pack import Packed, pack
from leafwise.tree._release import owned, release

__version__ = "0.1.0"

__all__ = [
    "AbstractBijector",
    "Bounds",
    "CompiledFunction",
    "Description",
    "Difference",
    "Exp",
    "Finding",
    "FitResult",
    "Identity",
    "LeafwiseError",
    "LeafwiseWarning",
    "Ordered",
    "Packed",
    "Parameterization",
    "Plan",
    "PositiveDefinite",
    "PytreePolicy",
    "Sigmoid",
    "Simplex",
    "Softplus",
    "Status",
    "Tie",
    "as_arrays",
    "audit",
    "compile_tree",
    "derived",
    "describe",
    "diff",
    "fit",
    "flatten_func",
    "get",
    "load",
    "make_pytree_flatteners",
    "migration",
    "minimize",
    "model",
    "owned",
    "pack",
    "paths",
    "read_metadata",
    "release",
    "replace",
    "save",
    "static",
    "sum_leaves",
    "unflatten_func_class",
]
