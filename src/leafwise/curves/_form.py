"""The form in which a user has the points of one fit, and the plain row that is fitted.

An image is fitted as its pixels in C order. Complex data are their real and then their imaginary
parts. So noise models and checks only ever see a row of real numbers.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from leafwise.curves._profiles import Values, namespace


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Sites:
    """Where a curve is evaluated, if that is more than one row of x for real values.

    Attributes:
        variables: All of one shape, in which the curve gets them.
        widths: For bins, that of each along each variable. The variables are then their middles.
    """

    variables: tuple[Values, ...]
    is_tuple: bool = dataclasses.field(metadata={"static": True})
    is_complex: bool = dataclasses.field(metadata={"static": True})
    widths: tuple[Values, ...] = ()

    @classmethod
    def of(cls, x: Any) -> "Sites":
        """Those that `PointForm.sites` stands for."""
        return x if isinstance(x, Sites) else cls((x,), False, False)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.variables[0].shape)


def as_parts(values: Values) -> Values:
    """Complex numbers as their real and then their imaginary parts, along the last axis."""
    xp = namespace(values)
    return xp.concatenate([xp.real(values), xp.imag(values)], axis=-1)


def from_parts(parts: Values) -> Values:
    """The reverse. A part that is not finite leaves the other as it is."""
    real, imaginary = namespace(parts).split(parts, 2, axis=-1)
    if isinstance(parts, jax.Array):
        return jax.lax.complex(real, imaginary)
    values = real.astype(np.result_type(real, 1j))
    values.imag = imaginary
    return values


def other_parts(parts: Values) -> Values:
    """For each real part its imaginary one, and the reverse."""
    xp = namespace(parts)
    return xp.concatenate(xp.split(parts, 2, axis=-1)[::-1], axis=-1)


@dataclasses.dataclass(frozen=True)
class PointForm:
    """How the user's x and y hold the points.

    Attributes:
        axes: Those of y along which they lie, in ascending order.
        shape: The lengths of those.
        dims: Their names, if they have any.
        is_tuple: Whether x is a tuple of variables.
    """

    axes: tuple[int, ...]
    shape: tuple[int, ...]
    dims: tuple[str, ...] = ()
    is_tuple: bool = False
    is_complex: bool = False

    @property
    def size(self) -> int:
        """How many points there are. Complex ones make a row twice as long."""
        return math.prod(self.shape)

    @property
    def is_along_x(self) -> bool:
        """Whether each number of the row has a place of its own on one real axis."""
        return not (self.is_tuple or self.is_complex)

    @property
    def is_real_row(self) -> bool:
        """Whether the row is what the user gave."""
        return self.is_along_x and len(self.shape) == 1

    @property
    def last_axes(self) -> tuple[int, ...]:
        return tuple(range(-len(self.shape), 0))

    def sites(self, variables: Sequence[Values], widths: Sequence[Values] = ()) -> Any:
        """What `evaluate` takes for these arrays."""
        if self.is_real_row and not widths:
            return variables[0]
        return Sites(tuple(variables), self.is_tuple, self.is_complex, tuple(widths))

    def shaped(self, row: Any, shape: tuple[int, ...] | None = None) -> Any:
        """A row in the shape of the points, or another, after any axes of a batch."""
        values = from_parts(row) if self.is_complex else row
        return values.reshape(values.shape[:-1] + (self.shape if shape is None else shape))

    def moduli(self, row: Any) -> Any:
        """For each number of a row, the size of the point that it is a part of."""
        return np.hypot(row, other_parts(row)) if self.is_complex else np.abs(row)
