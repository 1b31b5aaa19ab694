"""The built-in shapes.

A shape is a model that can be called with x. `fit_curve` also reads these, from any class:

- `domain`: the natural constraint on each field.
- `linear`: the field to which the shape is proportional.
- `guess(x, y, weights)`: candidates for the other fields.
- `units`: the powers of the units of x and y that make each field's unit.
"""

import dataclasses
import functools
import inspect
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import numpy as np

from leafwise.curves import _features, _profiles
from leafwise.curves._features import Floats
from leafwise.curves._profiles import GAUSSIAN_FWHM, Values, crossing, namespace
from leafwise.data import as_array
from leafwise.errors import LeafwiseTypeError, LeafwiseValueError, _methods_ignoring_float_errors
from leafwise.nodes import model, static
from leafwise.params import AbstractBijector, Bounds, Exp
from leafwise.tree import is_quantity, plain_numpy

Fields = dict[str, Any]
Domain = Mapping[str, AbstractBijector | Bounds]
Units = Mapping[str, tuple[int, int]]

OF_X, OF_Y, PER_X, AREA = (1, 0), (0, 1), (-1, 0), (1, 1)

_MODE_REACH = 12.0
"""An `ExpGaussian` peaks within this many sigmas, unless its decay is over 1e30 of them long."""


_VOIGT_FWHM = 3.6
"""The full width of a Voigt whose `sigma` and `gamma` are both 1."""

_HALF_WIDTH = 0.6
"""A peak looks like two with this share of its width, which lie half of its width apart."""


def ready(shape: Any, x: Values) -> Values:
    """`x` as an array, if the shape has all its values."""
    for field in dataclasses.fields(shape):
        if getattr(shape, field.name) is None:
            raise LeafwiseValueError(
                f"This {type(shape).__name__} has no {field.name!r}, so it cannot be evaluated.\n"
                "Give it one, or let fit_curve guess it and call result.model."
            )
    return as_x(x)


def as_x(x: Values) -> Values:
    """Any container as an array of floats."""
    if isinstance(x, jax.Array):
        return x
    return plain_numpy(as_array(x, "'x'")) * 1.0


def float_array(values: Any, name: str) -> Values:
    """A number or a list of them as an array of floats, with NaN for what is masked."""
    if any(map(is_quantity, values if isinstance(values, list | tuple) else ())):
        raise LeafwiseTypeError(
            f"{name} is a list of quantities.\nGive plain numbers, in the units of x and y."
        )
    xp = namespace(*jax.tree.leaves(values))
    return xp.array(values if xp is not np else plain_numpy(as_array(values, name)), float, ndmin=1)


@_methods_ignoring_float_errors
class Peak:
    """What the peaks share. Each gives its `_profile` of unit area, and its `_widths`."""

    area: Values
    center: Values

    linear: ClassVar[str] = "area"
    _reported: ClassVar[tuple[str, ...]] = ("height", "fwhm")
    units: ClassVar[Units] = {"area": AREA, "height": OF_Y, "rate": PER_X} | dict.fromkeys(
        ("center", "sigma", "gamma", "fwhm"), OF_X
    )

    def __call__(self, x: Values) -> Values:
        return self.area * self._profile(ready(self, x) - self.center)

    @property
    def height(self) -> Values:
        """The value at the top."""
        return self.area * self._profile(0.0)

    def guess(self, x: Floats, y: Floats, weights: Floats) -> Fields:
        """The most significant bump of each width, or the one near a given centre."""
        center, fwhm = _features.peaks(x, y, weights, self.center, self.area)
        widths = {k: v for k, v in self._widths(fwhm).items() if getattr(self, k) is None}
        return {"center": center} | widths

    def _profile(self, offset: Values) -> Values:
        raise NotImplementedError

    def _widths(self, fwhm: Floats) -> Fields:
        """Fields that give about this full width."""
        raise NotImplementedError

    def _rough_fwhm(self) -> Values:
        return getattr(self, "fwhm")  # noqa: B009 - a field of one peak, and a property of the rest

    def _halves(self) -> list[Fields]:
        """Two peaks that together look like this one."""
        return split_peak(self.center, self._rough_fwhm(), self._widths)


def split_peak(center: Values, fwhm: Values, widths: Callable[[Floats], Fields]) -> list[Fields]:
    """The fields of two peaks that look like one. `widths` gives those for a full width."""
    return [{"center": center + side * fwhm / 4} | widths(_HALF_WIDTH * fwhm) for side in (-1, 1)]


@model(name="leafwise.shapes.Gaussian")
class Gaussian(Peak):
    """A normal density times `area`. It also has `height` and `fwhm`."""

    area: Values = None
    center: Values = None
    sigma: Values = None

    domain: ClassVar[Domain] = {"sigma": Exp()}

    @property
    def fwhm(self) -> Values:
        """The full width at half maximum."""
        return GAUSSIAN_FWHM * self.sigma

    def _profile(self, offset: Values) -> Values:
        return _profiles.gaussian(offset, self.sigma)

    def _widths(self, fwhm: Floats) -> Fields:
        return {"sigma": fwhm / GAUSSIAN_FWHM}


@model(name="leafwise.shapes.Lorentzian")
class Lorentzian(Peak):
    """A Cauchy density of half width `gamma`, times `area`. It also has `height` and `fwhm`."""

    area: Values = None
    center: Values = None
    gamma: Values = None

    domain: ClassVar[Domain] = {"gamma": Exp()}

    @property
    def fwhm(self) -> Values:
        """The full width at half maximum."""
        return 2 * self.gamma

    def _profile(self, offset: Values) -> Values:
        return _profiles.lorentzian(offset, self.gamma)

    def _widths(self, fwhm: Floats) -> Fields:
        return {"gamma": fwhm / 2}


@model(name="leafwise.shapes.Voigt")
@_methods_ignoring_float_errors
class Voigt(Peak):
    """A Gaussian of `sigma` convolved with a Lorentzian of half width `gamma`; either may be 0."""

    area: Values = None
    center: Values = None
    sigma: Values = None
    gamma: Values = None

    domain: ClassVar[Domain] = {"sigma": Bounds(0), "gamma": Bounds(0)}

    @property
    def fwhm(self) -> Values:
        """The full width at half maximum, solved for rather than approximated."""
        half = self._profile(0.0) / 2
        return 2 * crossing(lambda d: self._profile(d) - half, 0.0, self._rough_fwhm())

    def _profile(self, offset: Values) -> Values:
        return _profiles.voigt(offset, self.sigma, self.gamma)

    def _widths(self, fwhm: Floats) -> Fields:
        return {"sigma": fwhm / _VOIGT_FWHM, "gamma": fwhm / _VOIGT_FWHM}

    def _rough_fwhm(self) -> Values:
        return self.gamma + (self.gamma**2 + (GAUSSIAN_FWHM * self.sigma) ** 2) ** 0.5


@model(name="leafwise.shapes.PseudoVoigt")
class PseudoVoigt(Peak):
    """A Gaussian plus a Lorentzian of the same `fwhm`, which has `fraction` of the area."""

    area: Values = None
    center: Values = None
    fwhm: Values = None
    fraction: Values = None

    domain: ClassVar[Domain] = {"fwhm": Exp(), "fraction": Bounds(0, 1)}
    _reported: ClassVar[tuple[str, ...]] = ("height",)

    def _profile(self, offset: Values) -> Values:
        core = _profiles.gaussian(offset, self.fwhm / GAUSSIAN_FWHM)
        wings = _profiles.lorentzian(offset, self.fwhm / 2)
        return (1 - self.fraction) * core + self.fraction * wings

    def _widths(self, fwhm: Floats) -> Fields:
        return {"fwhm": fwhm, "fraction": 0.5}


@model(name="leafwise.shapes.ExpGaussian")
@_methods_ignoring_float_errors
class ExpGaussian(Peak):
    """An exponential decay at `rate`, starting at `center`, blurred by a Gaussian of `sigma`."""

    area: Values = None
    center: Values = None
    sigma: Values = None
    rate: Values = None

    domain: ClassVar[Domain] = {"sigma": Exp(), "rate": Exp()}

    @property
    def height(self) -> Values:
        """The value at the top, which lies after `center`."""
        return self.area * self._profile(self._mode())

    @property
    def fwhm(self) -> Values:
        """The full width at half maximum."""
        mode = self._mode()
        half, reach = self._profile(mode) / 2, 2 * self._rough_fwhm()
        left, right = (
            crossing(lambda d: self._profile(d) - half, mode, mode + side * reach)
            for side in (-1, 1)
        )
        return right - left

    def guess(self, x: Floats, y: Floats, weights: Floats) -> Fields:
        """Each bump, as nearly a Gaussian and as nearly a decay."""
        top, fwhm = _features.peaks(x, y, weights, self.center, self.area)
        blunt = {"center": top - 0.25 * fwhm} | self._widths(fwhm)
        sharp = {"center": top - 0.45 * fwhm, "sigma": fwhm / 8, "rate": 1.1 / fwhm}
        wanted = (name for name in blunt if name == "center" or getattr(self, name) is None)
        return {name: np.hstack([blunt[name], sharp[name]]) for name in wanted}

    def _mode(self) -> Values:
        # The slope is the rate times the response less the profile.
        def rise(offset: Values) -> Values:
            return _profiles.gaussian(offset, self.sigma) - self._profile(offset)

        xp = namespace(self.sigma, self.rate)
        return crossing(rise, 0.0, xp.minimum(_MODE_REACH * self.sigma, 1 / self.rate))

    def _profile(self, offset: Values) -> Values:
        return _profiles.exp_gaussian(offset, self.sigma, self.rate)

    def _widths(self, fwhm: Floats) -> Fields:
        return {"sigma": fwhm / 3.2, "rate": 2.8 / fwhm}

    def _rough_fwhm(self) -> Values:
        return GAUSSIAN_FWHM * self.sigma + math.log(2) / self.rate


@model(name="leafwise.shapes.Exponential")
@_methods_ignoring_float_errors
class Exponential:
    """`amplitude * exp(-x / decay)`. A negative `decay` is growth."""

    amplitude: Values = None
    decay: Values = None

    linear: ClassVar[str] = "amplitude"
    units: ClassVar[Units] = {"amplitude": OF_Y, "decay": OF_X}

    def __call__(self, x: Values) -> Values:
        exponent = -ready(self, x) / self.decay
        return self.amplitude * namespace(exponent).exp(exponent)

    def guess(self, x: Floats, y: Floats, weights: Floats) -> Fields:
        """Decays from the first gap to ten times the range, and growths."""
        if self.decay is not None:
            return {}
        span = _features.span(x)
        shortest = _features.spacing(x[:, :3]) / span.max()
        ratios = np.hstack([np.geomspace(shortest, 10, 24), -np.geomspace(0.03, 10, 12)])
        return {"decay": span * ratios}

    def _halves(self) -> list[Fields]:
        return [{"decay": self.decay * ratio} for ratio in (0.4, 2.0)]

    def _origin(self, x: Floats) -> Floats:
        """The x about which to guess: there, no candidate underflows."""
        return x[:, :1]

    def _moved(self, origin: Floats) -> Fields:
        """The fields of this decay in `x - origin`, as a decay in x."""
        return {"amplitude": self.amplitude * np.exp(origin / self.decay)}


@model(name="leafwise.shapes.PowerLaw")
@_methods_ignoring_float_errors
class PowerLaw:
    """`amplitude * x**exponent`, for x from 0 up."""

    amplitude: Values = None
    exponent: Values = None

    linear: ClassVar[str] = "amplitude"

    def __call__(self, x: Values) -> Values:
        x = ready(self, x)
        xp = namespace(x, self.exponent)
        power = xp.exp(self.exponent * xp.log(xp.where(x <= 0, 1, x)))
        values = self.amplitude * xp.where((x == 0) & (self.exponent > 0), 0, power)
        # Chosen last, these leave the derivatives finite at a point that is left out.
        pole = xp.where(self.amplitude < 0, -xp.inf, xp.inf)
        return xp.where(x < 0, xp.nan, xp.where((x == 0) & (self.exponent < 0), pole, values))

    def guess(self, x: Floats, y: Floats, weights: Floats) -> Fields:
        """Exponents from -6 to 6, but not 0, which is a constant."""
        return {"exponent": np.linspace(-6, 6, 48)} if self.exponent is None else {}

    def _halves(self) -> list[Fields]:
        return [{"exponent": self.exponent + change} for change in (-0.5, 0.5)]


@model(name="leafwise.shapes.Logistic")
@_methods_ignoring_float_errors
class Logistic:
    """`amplitude / (1 + exp(-(x - center) / width))`: a step from 0 to `amplitude`."""

    amplitude: Values = None
    center: Values = None
    width: Values = None

    linear: ClassVar[str] = "amplitude"
    domain: ClassVar[Domain] = {"width": Exp()}
    units: ClassVar[Units] = {"amplitude": OF_Y, "center": OF_X, "width": OF_X}

    def __call__(self, x: Values) -> Values:
        z = (ready(self, x) - self.center) / self.width
        xp = namespace(z)
        small = xp.exp(xp.where(z > 0, -z, z))
        return self.amplitude * xp.where(z > 0, 1, small) / (1 + small)

    def guess(self, x: Floats, y: Floats, weights: Floats) -> Fields:
        """Steps of several widths, where the level changes most."""
        center = _features.step(x, y, weights) if self.center is None else self.center
        widths = _features.span(x) * np.geomspace(0.5 / x.shape[1], 0.25, 6)
        return {"center": center, "width": widths if self.width is None else self.width}


@model(name="leafwise.shapes.Sine")
@_methods_ignoring_float_errors
class Sine:
    """`amplitude * sin(2 pi frequency x + phase)`, with `frequency` in cycles per unit of x."""

    amplitude: Values = None
    frequency: Values = None
    phase: Values = None

    linear: ClassVar[str] = "amplitude"
    domain: ClassVar[Domain] = {"frequency": Bounds(0)}
    units: ClassVar[Units] = {"amplitude": OF_Y, "frequency": PER_X}

    def __call__(self, x: Values) -> Values:
        angle = (2 * math.pi) * ready(self, x) * self.frequency + self.phase
        return self.amplitude * namespace(angle).sin(angle)

    def guess(self, x: Floats, y: Floats, weights: Floats) -> Fields:
        """The highest peak of the periodogram, and the phase there."""
        found = _features.frequency(x, y, weights) if self.frequency is None else self.frequency
        phase = _features.phase(x, y, weights, found) if self.phase is None else self.phase
        return {"frequency": found, "phase": phase}

    def _origin(self, x: Floats) -> Floats | None:
        """The x about which to guess: there, the phase does not depend on the frequency."""
        return (x[:, :1] + x[:, -1:]) / 2 if self.phase is None else None

    def _moved(self, origin: Floats) -> Fields:
        """The fields of this sine of `x - origin`, as a sine of x."""
        phase = self.phase - 2 * math.pi * self.frequency * origin
        return {"phase": (phase + math.pi) % (2 * math.pi) - math.pi}


class Basis:
    """A shape that is a sum of fixed functions, each times one of its coefficients."""

    @property
    def _size(self) -> int:
        raise NotImplementedError

    def _level(self) -> Floats:
        """The coefficients that make it 1 everywhere."""
        raise NotImplementedError


@model(name="leafwise.shapes.Polynomial")
@_methods_ignoring_float_errors
class Polynomial(Basis):
    """The sum of `coefficients[k] * x**k`, for k up to `degree`."""

    degree: int = static()
    coefficients: Values = None

    linear: ClassVar[str] = "coefficients"

    def __post_init__(self) -> None:
        if not isinstance(self.degree, numbers.Integral) or self.degree < 0:
            raise LeafwiseValueError(
                f"The degree of a Polynomial is {self.degree!r}.\n"
                "Give a whole number from 0 up, as in Polynomial(1) or Polynomial(1, [2.0, 0.5])."
            )
        object.__setattr__(self, "degree", int(self.degree))
        if isinstance(self.coefficients, list | tuple | numbers.Real):
            object.__setattr__(
                self, "coefficients", float_array(self.coefficients, "'coefficients'")
            )
        if self.coefficients is not None and np.shape(self.coefficients)[-1:] != (self.degree + 1,):
            raise LeafwiseValueError(
                f"A Polynomial of degree {self.degree} has {self.degree + 1} coefficients, but got "
                f"shape {np.shape(self.coefficients)}.\nGive one for each power, lowest first."
            )

    def __call__(self, x: Values) -> Values:
        x = ready(self, x)
        total = self.coefficients[..., self.degree] * namespace(x).ones_like(x)
        for power in reversed(range(self.degree)):
            total = total * x + self.coefficients[..., power]
        return total

    def guess(self, x: Floats, y: Floats, weights: Floats) -> Fields:
        """Nothing: its one field is linear."""
        return {}

    @property
    def _size(self) -> int:
        return self.degree + 1

    def _level(self) -> Floats:
        return np.eye(1, self._size).ravel()

    def _origin(self, x: Floats) -> Floats:
        """The x about which to guess: there, the powers differ most from each other."""
        return (x[:, :1] + x[:, -1:]) / 2

    def _moved(self, origin: Floats) -> Fields:
        """The fields of this polynomial in `x - origin`, as one in x, by Horner's rule."""
        moved = self.coefficients.copy()
        for last in range(self.degree):
            for power in reversed(range(last, self.degree)):
                moved[:, power] -= origin[:, 0] * moved[:, power + 1]
        return {"coefficients": moved}


@jax.tree_util.register_pytree_with_keys_class
class Function:
    """Your own function `f(x, ...)` as a shape, as in `Function(f, slope=1.0)`.

    Each keyword names a parameter to fit, and gives its starting value. With no keywords, every
    argument of `f` after x is fitted, starting from its default or else from 1. An argument whose
    default is not a number is left alone.
    """

    _function: Callable[..., Values]
    _values: Fields

    def __init__(self, f: Callable[..., Values], /, **start: Any) -> None:
        if not callable(f):
            raise LeafwiseTypeError(
                f"Function takes a function first, but got {f!r}.\n"
                "For example: Function(lambda x, slope: slope * x, slope=1.0)."
            )
        for name in (name for name, value in start.items() if value is None):
            raise LeafwiseValueError(
                f"{name!r} is None, but a Function cannot guess.\nGive it a starting value."
            )
        start = start or _default_starts(f)
        _check_keywords(f, start)
        arrays = {k: float_array(v, repr(k)) for k, v in start.items() if isinstance(v, list)}
        vars(self).update(_function=f, _values=start | arrays)

    def __call__(self, x: Values) -> Values:
        return self._function(x, **self._values)

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_values", ()):
            raise AttributeError(f"This Function has no value called {name!r}.")
        return self._values[name]

    def __setattr__(self, name: str, value: Any) -> None:
        raise LeafwiseTypeError(
            f"Cannot change {name!r}: a Function is frozen.\nMake a copy with leafwise.replace."
        )

    def __repr__(self) -> str:
        values = "".join(f", {name}={value!r}" for name, value in self._values.items())
        return f"Function({getattr(self._function, '__name__', self._function)}{values})"

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        children = [(jax.tree_util.GetAttrKey(k), v) for k, v in self._values.items()]
        return children, (self._function, tuple(self._values))

    @classmethod
    def tree_unflatten(cls, known: Any, children: Any) -> "Function":
        self = cls.__new__(cls)
        vars(self).update(_function=known[0], _values=dict(zip(known[1], children, strict=True)))
        return self


def _default_starts(f: Callable[..., Values]) -> Fields:
    """An argument whose default is no number, such as a string or None, is a setting."""
    try:
        parameters = list(inspect.signature(f).parameters.values())[1:]
    except ValueError:  # a built-in may have no signature
        return {}
    given = f.keywords if isinstance(f, functools.partial) else ()
    named = (p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
    starts = {
        p.name: 1.0 if p.default is p.empty else p.default for p in named if p.name not in given
    }
    return {
        name: float(value)
        for name, value in starts.items()
        if isinstance(value, numbers.Real) and not isinstance(value, bool)
    }


def _check_keywords(f: Callable[..., Values], start: Fields) -> None:
    try:
        inspect.signature(f).bind("x", **start)
    except ValueError:  # a built-in may have no signature
        return
    except TypeError as error:
        raise LeafwiseTypeError(
            f"The function cannot be called with x and {list(start)}: {error}.\n"
            "Give a start for each of its arguments after x, by name."
        ) from None


def linear_shape(shape: Any) -> tuple[int, ...]:
    """The shape of a shape's linear field in one fit."""
    return (shape._size,) if isinstance(shape, Basis) else ()


def is_built_in(term: Any) -> bool:
    """Whether this is one of the shapes that leafwise defines, other than a `Function`."""
    is_ours = type(term).__module__.startswith("leafwise.curves.")
    return is_ours and not isinstance(term, Function)


def is_peak(term: Any) -> bool:
    """Whether this is a shape with a height, which is reported."""
    return isinstance(term, Peak) or (is_built_in(term) and hasattr(term, "_reported"))


def with_fields(shape: Any, fields: Mapping[str, Any]) -> Any:
    """A copy of a dataclass with other values, which are not checked."""
    if hasattr(shape, "_with_fields"):
        return shape._with_fields(fields)
    changed = object.__new__(type(shape))
    for field in dataclasses.fields(shape):
        object.__setattr__(changed, field.name, fields.get(field.name, getattr(shape, field.name)))
    return changed
