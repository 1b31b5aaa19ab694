"""Classes as pytrees. Private; import from `leafwise`."""

from leafwise.nodes._derived import derived
from leafwise.nodes._model import LeafwiseFrozenError, is_model, model, static
from leafwise.nodes._policy import (
    PytreePolicy,
    flatten_func,
    make_pytree_flatteners,
    unflatten_func_class,
)

__all__ = [
    "LeafwiseFrozenError",
    "PytreePolicy",
    "derived",
    "flatten_func",
    "is_model",
    "make_pytree_flatteners",
    "model",
    "static",
    "unflatten_func_class",
]
