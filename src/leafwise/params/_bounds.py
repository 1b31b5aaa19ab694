"""Closed boxes, and the limits that they share with `Sigmoid`."""

import copy
import math
import sys
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.data import axes_of
from leafwise.errors import LeafwiseError, LeafwiseTypeError, LeafwiseValueError
from leafwise.params._values import ByValue
from leafwise.tree import astropy_unit, in_unit, is_quantity, meaning_of

float_info: Any = jnp.finfo
"""The limits of a floating dtype, bfloat16 included."""


@dataclass(frozen=True, eq=False, repr=False)
class Bounds(ByValue):
    """Lower and upper limits that a value may reach. `FitResult.at_bound` says if it ends on one.

    Attributes:
        lower: A number, or an array that broadcasts to the selected entries. If the leaf is an unxt
            quantity, it may be a quantity from unxt or Astropy. To give each fit of a batch its own
            limit, pass an array that begins with the batch's axes, or one with the batch's labels.
        upper: The upper limit, in the same forms.
    """

    lower: Any = -math.inf
    upper: Any = math.inf

    def __post_init__(self) -> None:
        lower = -math.inf if self.lower is None else self.lower
        upper = math.inf if self.upper is None else self.upper
        if any(map(axes_of, (lower, upper))):  # they are paired once the rows are known
            object.__setattr__(self, "_labelled", (copy.copy(lower), copy.copy(upper)))
            limits = tuple(
                real_constant(x, "The limits of Bounds", has_gaps=True) for x in (lower, upper)
            )
        else:
            limits = checked_limits("Bounds", lower, upper, has_gaps=True)
        for name, limit in zip(("lower", "upper"), limits, strict=True):
            object.__setattr__(self, name, limit)

    @property
    def _given(self) -> tuple[Any, Any]:
        """Both limits, with any labels that they came with."""
        given: tuple[Any, Any] = vars(self).get("_labelled", (self.lower, self.upper))
        return given


def real_constant(value: Any, what: str, *, has_gaps: bool = False) -> Any:
    """A float, a read-only array of floats or a quantity: nothing that can change later.

    `has_gaps` allows NaN in an array, as a map of earlier fits has where it has no value.
    """
    unit = astropy_unit(value)
    # Only a leaf that is an unxt quantity has a unit to convert to.
    if unit is not None and "unxt" in sys.modules:
        return sys.modules["unxt"].Quantity(
            real_constant(value.value, what, has_gaps=has_gaps), unit
        )
    if meaning := meaning_of(value):
        raise meaning.refusal(f"{what} cannot be used: {value}")
    try:
        array = np.array(value.value if is_quantity(value) else value)
    except (TypeError, ValueError):
        array = np.array(None)
    if array.dtype.kind not in "iuf":
        raise LeafwiseTypeError(
            f"{what} must be constant real numbers, but got {value!r}.\n"
            "Pass a number, an array or a quantity, made outside jit, grad and vmap."
        )
    if (np.isnan(array).any() and not (has_gaps and array.ndim)) or np.ma.is_masked(value):
        raise LeafwiseValueError(f"{what} must not be NaN, but got {value}.\nPass a number.")
    if is_quantity(value):
        return value
    array = array.astype(float)
    array.flags.writeable = False
    return array if array.ndim else float(array)


def checked_limits(kind: str, lower: Any, upper: Any, *, has_gaps: bool = False) -> tuple[Any, Any]:
    """Two limits as constants, refused unless `lower < upper` throughout."""
    lower, upper = (
        real_constant(limit, f"The limits of {kind}", has_gaps=has_gaps) for limit in (lower, upper)
    )
    units = [limit.unit for limit in (lower, upper) if is_quantity(limit)]
    if len(units) == 1:
        return lower, upper  # the bare one takes the unit of its leaf, and is checked there
    unit = units[0] if units else None
    try:
        low, high = (np.asarray(in_unit(x, unit, f"A limit of {kind}")) for x in (lower, upper))
        ordered = not np.any(low >= high)
    except LeafwiseError:
        raise
    except ValueError:
        raise LeafwiseValueError(
            f"The limits of {kind} have shapes {low.shape} and {high.shape}.\nGive them one shape."
        ) from None
    if not ordered:
        raise LeafwiseValueError(
            f"{kind} needs its lower limit below its upper, but got {lower} and {upper}.\n"
            "Swap them, or use fixed= to hold a value."
        )
    return lower, upper


def just_inside(value: jax.Array, lower: Any, upper: Any, eps: Any) -> jax.Array:
    """`value`, moved off any edge it lies on. `eps` is the precision in which it is kept."""
    width = upper - lower
    size = jnp.abs(value)
    scale = jnp.minimum(width, jnp.where(size > 0, jnp.minimum(size, 1), 1))
    # Far below any error that a fit reports, yet some units in the last place, so that it counts.
    step = jnp.minimum(jnp.maximum(eps ** (2 / 3) * scale, 4 * eps * size), width / 2)
    step = jax.lax.stop_gradient(step)
    return value + jnp.where(value == lower, step, jnp.where(value == upper, -step, 0))
