"""Pytrees to vectors and back. Private; import from `leafwise`."""

from leafwise.params._bijectors import (
    AbstractBijector,
    Exp,
    Identity,
    Ordered,
    PositiveDefinite,
    Sigmoid,
    Simplex,
    Softplus,
    is_users,
)
from leafwise.params._bounds import Bounds, float_info, just_inside
from leafwise.params._calling import real_scalar, widened
from leafwise.params._chart import Chart
from leafwise.params._integers import IntegerData, needed_as_integers, safer_dtypes
from leafwise.params._leaves import on_device, put
from leafwise.params._parameterization import Free, Parameterization, selection_for
from leafwise.params._records import is_data
from leafwise.params._reference import Entries, Reference, floating_dtype
from leafwise.params._rounding import coordinate_rounding
from leafwise.params._selection import Selection
from leafwise.params._sharing import divide, with_extra_leaf
from leafwise.params._state import rules_from_state, rules_state
from leafwise.params._ties import Tie, follow

__all__ = [
    "AbstractBijector",
    "Bounds",
    "Chart",
    "Entries",
    "Exp",
    "Free",
    "Identity",
    "IntegerData",
    "Ordered",
    "Parameterization",
    "PositiveDefinite",
    "Reference",
    "Selection",
    "Sigmoid",
    "Simplex",
    "Softplus",
    "Tie",
    "coordinate_rounding",
    "divide",
    "float_info",
    "floating_dtype",
    "follow",
    "is_data",
    "is_users",
    "just_inside",
    "needed_as_integers",
    "on_device",
    "put",
    "real_scalar",
    "rules_from_state",
    "rules_state",
    "safer_dtypes",
    "selection_for",
    "widened",
    "with_extra_leaf",
]
