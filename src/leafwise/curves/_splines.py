"""Shapes that are cubic between knots: a measured curve, and a B-spline."""

import functools
import itertools
import numbers
from typing import Any, ClassVar

import numpy as np

from leafwise.curves import _features
from leafwise.curves._cubics import Cubics
from leafwise.curves._features import Floats
from leafwise.curves._profiles import Values, namespace
from leafwise.curves._shapes import OF_X, OF_Y, Basis, Fields, Units, float_array, ready
from leafwise.data import as_floats, unit_of
from leafwise.errors import LeafwiseTypeError, LeafwiseValueError, _methods_ignoring_float_errors
from leafwise.nodes import model, static

_DEGREE = 3

_SHIFTS = np.array([-0.5, 0.0, 0.5])
"""In half widths of a table, about each place where it may lie."""


def _column(values: Any, name: str) -> Floats:
    if unit_of(values) is not None:
        raise LeafwiseTypeError(
            f"{name} is in {unit_of(values)}.\nGive plain numbers, in the units of the data."
        )
    found = as_floats(values, name)
    if found.ndim != 1 or found.size < 2 or not np.isfinite(found).all():
        fault = "a missing value" if found.ndim == 1 and found.size > 1 else f"shape {found.shape}"
        raise LeafwiseValueError(
            f"{name} has {fault}.\nGive one row of two or more finite numbers."
        )
    return found


def _check_distinct(ascending: Floats, name: str) -> None:
    for repeated in ascending[1:][np.diff(ascending) == 0][:1]:
        raise LeafwiseValueError(f"{name} has {repeated:g} more than once.\nGive each place once.")


@functools.lru_cache(maxsize=32)
def _interpolant(table: bytes) -> Cubics:
    return Cubics.through(*np.frombuffer(table, "<f8").reshape(2, -1))


@model(name="leafwise.shapes.Tabulated")
@_methods_ignoring_float_errors
class Tabulated:
    """`amplitude` times the measured curve `y(x)`, moved along x by `shift`, and 0 outside it.

    It is interpolated by a cubic spline, which is kept from going negative if `y` never does.
    """

    _table: bytes = static()  # x and then y, as little-endian doubles: hashable, and never fitted
    amplitude: Values = None
    shift: Values = None

    linear: ClassVar[str] = "amplitude"
    units: ClassVar[Units] = {"shift": OF_X}

    def __init__(self, x: Any, y: Any, amplitude: Values = None, shift: Values = None) -> None:
        x, y = _column(x, "The x of a Tabulated"), _column(y, "The y of a Tabulated")
        if x.size != y.size or not y.any():
            fault = f"{x.size:,} values of x and {y.size:,} of y" if y.any() else "only zeros for y"
            raise LeafwiseValueError(f"A Tabulated has {fault}.\nGive the curve's value at each x.")
        table = np.array([x, y], "<f8")[:, np.argsort(x)]
        _check_distinct(table[0], "The x of a Tabulated")
        for name, value in {"_table": table.tobytes(), "amplitude": amplitude}.items():
            object.__setattr__(self, name, value)
        object.__setattr__(self, "shift", shift)

    def __call__(self, x: Values) -> Values:
        return self.amplitude * self._cubics.at(ready(self, x) - self.shift)

    def __repr__(self) -> str:
        count = len(self._table) // 16
        return f"Tabulated(<{count} points>, amplitude={self.amplitude!r}, shift={self.shift!r})"

    def guess(self, x: Floats, y: Floats, weights: Floats) -> Fields:
        """No shift, and those that bring the table's top near the most significant bumps."""
        if self.shift is not None:
            return {}
        top, width = self._cubics.top
        bumps = _features.peaks(x, y, weights, None, None)[0] - top
        places = np.hstack([np.zeros((len(y), 1)), bumps])
        return {"shift": (places[..., None] + width * _SHIFTS).reshape(len(y), -1)}

    @property
    def _cubics(self) -> Cubics:
        return _interpolant(self._table)


@model(name="leafwise.shapes.Spline")
@_methods_ignoring_float_errors
class Spline(Basis):
    """A cubic B-spline, with two more `coefficients` than `knots`.

    The knots include both ends, beyond which the first and last cubics carry on. Each coefficient
    is near the curve's height at its own place.
    """

    knots: tuple[float, ...] = static()
    coefficients: Values = None

    linear: ClassVar[str] = "coefficients"
    units: ClassVar[Units] = {"coefficients": OF_Y}

    def __post_init__(self) -> None:
        knots = np.sort(_column(self.knots, "The knots of a Spline"))
        _check_distinct(knots, "The knots of a Spline")
        object.__setattr__(self, "knots", tuple(knots.tolist()))
        if isinstance(self.coefficients, list | tuple | numbers.Real):
            object.__setattr__(
                self, "coefficients", float_array(self.coefficients, "'coefficients'")
            )
        if self.coefficients is not None and np.shape(self.coefficients)[-1:] != (self._size,):
            raise LeafwiseValueError(
                f"A Spline with {knots.size} knots has {self._size} coefficients, but got shape "
                f"{np.shape(self.coefficients)}.\nGive two more than there are knots."
            )

    def __call__(self, x: Values) -> Values:
        basis = self._basis(ready(self, x))
        first, *rest = (self.coefficients[..., k] * each for k, each in enumerate(basis))
        return sum(rest, first)

    def guess(self, x: Floats, y: Floats, weights: Floats) -> Fields:
        """Nothing: its one field is linear."""
        return {}

    @property
    def _size(self) -> int:
        return len(self.knots) + _DEGREE - 1

    def _level(self) -> Floats:
        return np.ones(self._size)

    def _basis(self, x: Values) -> list[Values]:
        """By the recurrence of Cox and de Boor, which looks nothing up."""
        xp, inner = namespace(x), self.knots[1:-1]
        passed = [xp.ones_like(x), *((x >= knot).astype(x.dtype) for knot in inner), 0.0]
        basis = [a - b for a, b in itertools.pairwise(passed)]
        knots = self.knots
        for degree in range(1, _DEGREE + 1):
            spans = zip(basis, knots, knots[degree:], strict=False)
            rising = [each * ((x - low) / (high - low)) for each, low, high in spans]
            falling = [each - rise for each, rise in zip(basis, rising, strict=True)]
            basis = [a + b for a, b in zip([0.0, *rising], [*falling, 0.0], strict=True)]
            knots = (knots[0], *knots, knots[-1])
        return basis
