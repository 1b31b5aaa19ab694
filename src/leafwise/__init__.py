"""Compile, fit and save nested scientific models on JAX, with every value known by its path."""

from leafwise.errors import LeafwiseError, LeafwiseWarning
from leafwise.nodes._model import model, static
from leafwise.nodes._policy import (
    PytreePolicy,
    flatten_func,
    make_pytree_flatteners,
    unflatten_func_class,
)
from leafwise.tree._access import get, paths, replace
from leafwise.tree._arrays import as_arrays, sum_leaves
from leafwise.tree._diff import Difference, diff

__version__ = "0.1.0"

__all__ = [
    "Difference",
    "LeafwiseError",
    "LeafwiseWarning",
    "PytreePolicy",
    "as_arrays",
    "diff",
    "flatten_func",
    "get",
    "make_pytree_flatteners",
    "model",
    "paths",
    "replace",
    "static",
    "sum_leaves",
    "unflatten_func_class",
]
