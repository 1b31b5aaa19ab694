"""When two numbers count as the same."""

import math
import numbers
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from leafwise.errors import LeafwiseTypeError, LeafwiseValueError
from leafwise.tree._arrays import is_array


class Tolerance(NamedTuple):
    """How far floating values may lie apart. Integers, bools and keys must always be equal."""

    rtol: float = 0.0
    atol: float = 0.0

    @classmethod
    def checked(cls, rtol: object, atol: object) -> "Tolerance":
        return cls(_checked("rtol", rtol), _checked("atol", atol))

    def agree(self, a: NDArray[Any], b: NDArray[Any]) -> NDArray[np.bool_]:
        """Which entries are equal, both NaN, or finite with `|a - b| <= atol + rtol * |b|`."""
        same = np.asarray((a == b) | ((a != a) & (b != b)))
        if not any(self) or not jnp.issubdtype(a.dtype, jnp.inexact):
            return same
        # In half precision the gap could overflow, and the allowance round to zero.
        a, b = (x.astype(np.promote_types(x.dtype, np.float64)) for x in (a, b))
        with np.errstate(invalid="ignore", over="ignore"):
            near = np.abs(a - b) <= self.atol + self.rtol * np.abs(b)
        return np.asarray(same | (near & np.isfinite(a) & np.isfinite(b)))


EXACT = Tolerance()


def _checked(name: str, value: Any) -> float:
    number = value.item() if is_array(value) and not value.shape else value
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise LeafwiseTypeError(
            f"{name} must be one real number, but got {value!r}.\nPass a number such as 1e-6."
        )
    if not 0 <= float(number) < math.inf:
        raise LeafwiseValueError(
            f"{name} is {value}, but must be finite and not negative.\n"
            "Pass a number such as 1e-6, or 0 to compare exactly."
        )
    return float(number)
