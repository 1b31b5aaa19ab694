"""The precision that a value loses when its limits are far too wide, or too narrow, for it."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from numpy.typing import NDArray

from leafwise.errors import _ignoring_float_errors, _warn
from leafwise.params._bounds import float_info
from leafwise.params._reference import floating_dtype
from leafwise.params._rules import BOX, INTERVAL
from leafwise.params._selection import Selection
from leafwise.tree import quoted

_FEW_DIGITS = 1e-3
"""Rounding by more than this share of a leaf's largest value leaves it under three digits."""

_FEW_NUMBERS = 4
"""Limits within this many rounding errors of each other have next to no number between them."""


@_ignoring_float_errors
def coordinate_rounding(
    value: Any, lower: Any, upper: Any, dtype: DTypeLike, *, for_solver: bool = False
) -> NDArray[Any]:
    """How far a value moves when its coordinate is rounded: `eps / 2 * |x| * dvalue/dx`.

    A solver takes every such coordinate to be at least 1 in size, and seeks no finer a step.
    """
    above, below = np.asarray(value, float) - lower, upper - np.asarray(value, float)
    logs = [np.log(np.where(np.isinf(gap), 1, gap)) for gap in (above, below)]
    x, slope = np.abs(logs[0] - logs[1]), 1 / (1 / above + 1 / below)
    moved = float(float_info(dtype).eps) / 2 * np.maximum(x, for_solver) * slope
    return np.where(np.isfinite(moved), moved, 0)


def warn_of_lost_digits(
    selection: Selection, leaves: Sequence[Any], dtype: DTypeLike | None = None
) -> None:
    """Warn of the concrete leaves that coordinates of `dtype`, or of their own, hold badly."""
    faults = [
        f"The limits of {quoted(selection.reference.slots[leaf].path)} {fault}"
        for leaf in selection.free_leaves
        if not isinstance(leaves[leaf], jax.core.Tracer)
        for family, mask, lower, upper in selection.rules[leaf].given
        if family in (BOX, INTERVAL)
        and (fault := _fault(leaves[leaf], mask & selection.rules[leaf].mask, lower, upper, dtype))
    ]
    if faults:
        _warn(faults[0] + f" {len(faults) - 1:,} more have such limits." * (len(faults) > 1))


@_ignoring_float_errors
def _fault(value: Any, free: Any, lower: Any, upper: Any, dtype: DTypeLike | None) -> str:
    own = np.dtype(floating_dtype(value))
    eps, dtype = float(float_info(own).eps), np.dtype(own if dtype is None else dtype)
    if np.any(free & ((upper - lower) / np.abs(upper) < _FEW_NUMBERS * eps)):
        return (
            f"are so close that {own} can hardly tell them apart, so its unconstrained value may "
            "be infinite.\nTake a constant offset off the value and its limits, or use float64."
        )
    # Digits are lost only by a value that is much nearer to zero than to either limit.
    moved = np.where(free, coordinate_rounding(0, lower, upper, dtype), 0).max()
    if not moved:
        return ""
    with jax.ensure_compile_time_eval(), jax.debug_nans(False):
        xp: Any = jnp if isinstance(value, jax.Array) else np
        largest = float(xp.nanmax(xp.abs(value)))
    # Zeros do not say what size matters, and half precision has few digits to begin with.
    if largest and moved > max(_FEW_DIGITS, 10 * eps) * largest:
        return (
            f"are so wide that its unconstrained value, in {dtype}, keeps it only to about "
            f"{moved:.1g}, while its size is {largest:.3g}.\nBring the limits closer, or leave out "
            "those that it will never reach."
        )
    return ""
