"""Shapes that are made of other curves."""

import inspect
import math
import numbers
from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar

import jax

from leafwise.curves import _convolution
from leafwise.curves._convolution import Term
from leafwise.curves._profiles import Values, namespace
from leafwise.curves._shapes import Function, Peak, as_x, is_built_in, ready
from leafwise.curves._splines import Tabulated
from leafwise.curves._terms import Composite, operand_values, terms
from leafwise.errors import LeafwiseTypeError, LeafwiseValueError, _methods_ignoring_float_errors
from leafwise.nodes import model, static
from leafwise.tree import join, quoted


def _as_curve(curve: Any, path: str) -> Any:
    """With a `Function` for each bare function. Anything that is no curve is refused."""
    for where, term in terms(curve, path):
        if isinstance(term, type):
            raise LeafwiseTypeError(
                f"{quoted(where)} is a class.\nPass an instance: {term.__name__}()."
            )

    def wrapped(term: Any) -> Any:
        return Function(term) if inspect.isroutine(term) or isinstance(term, partial) else term

    return jax.tree.map(wrapped, curve, is_leaf=callable)


@model(name="leafwise.shapes.Product")
@_methods_ignoring_float_errors
class Product(Composite):
    """The product of two or more curves, such as `Product(Exponential(), Sine())`.

    The data can determine only one overall scale, so `fit_curve` fits that of one factor and holds
    those of the others.
    """

    factors: tuple[Any, ...]

    def __init__(self, *curves: Any) -> None:
        if len(curves) < 2:
            raise LeafwiseValueError(
                f"A Product has {len(curves)} factor{'s' * (not curves)}.\nPass two or more, each "
                "as an argument of its own, as in Product(Exponential(), Sine())."
            )
        factors = tuple(_as_curve(curve, f"factors[{i}]") for i, curve in enumerate(curves))
        object.__setattr__(self, "factors", factors)

    def __call__(self, x: Any) -> Values:
        return self._at("", x, False)

    def _operands(self, path: str) -> Iterator[tuple[str, Any]]:
        return ((join(path, f".factors[{i}]"), each) for i, each in enumerate(self.factors))

    def _at(self, path: str, x: Any, is_complex: bool) -> Values:
        return math.prod(
            sum(operand_values(where, term, x, is_complex) for where, term in terms(factor, own))
            for own, factor in self._operands(path)
        )


@model(name="leafwise.shapes.Convolved")
@_methods_ignoring_float_errors
class Convolved(Composite):
    """A curve convolved with an instrument's response, which is scaled to unit area.

    The integral is computed separately at each x, so the points need not be evenly spaced.

    Attributes:
        curve: Any curve of one variable, or a sum of them.
        response: A peak, a `Tabulated`, a function of your own, or a sum of them. `fit_curve`
            holds its scale, which has no effect. Unless `causal` is True it also holds its
            position, which the data cannot tell from that of the curve.
        causal: Whether the curve is 0 before x = 0, as for a decay after a pulse.
        period: The time between pulses, in the unit of x. A causal curve starts again this often,
            and what is left of earlier pulses is added.
    """

    curve: Any
    response: Any
    causal: bool = static(False)
    period: float | None = static(None)

    _effort: ClassVar[int] = 1

    def __post_init__(self) -> None:
        for name in ("curve", "response"):
            object.__setattr__(self, name, _as_curve(getattr(self, name), name))
        for path, term in terms(self.response, "response"):
            if is_built_in(term) and not isinstance(term, Peak | Tabulated):
                raise LeafwiseValueError(
                    f"{quoted(path)} is a {type(term).__name__}, which has no known, finite area."
                    "\nMake the response a peak such as Gaussian, a Tabulated or a function."
                )
        object.__setattr__(self, "causal", bool(self.causal))
        if self.period is None:
            return
        if not (isinstance(self.period, numbers.Real) and 0 < self.period < math.inf):
            raise LeafwiseValueError(
                f"period is {self.period!r}.\nGive the time between pulses as a plain number above "
                "0, in the unit of x."
            )
        if not self.causal:
            raise LeafwiseValueError(
                "period repeats a curve that starts at x = 0, but causal is False, so this one "
                "has no start.\nPass causal=True as well."
            )
        object.__setattr__(self, "period", float(self.period))

    def __call__(self, x: Values) -> Values:
        return self._at("", x, False)

    def _operands(self, path: str) -> Iterator[tuple[str, Any]]:
        return ((join(path, f".{name}"), getattr(self, name)) for name in ("curve", "response"))

    def _at(self, path: str, x: Any, is_complex: bool) -> Values:
        curve, response = (
            [as_term(*each) for each in terms(operand, own)]
            for own, operand in self._operands(path)
        )
        return self._seen(curve, response, as_x(x))

    def _seen(self, curve: list[Term], response: list[Term], x: Values) -> Values:
        """These terms through those, with this one's settings."""
        x = namespace(x, *jax.tree.leaves([t.shape for t in curve + response])).asarray(x)
        if self.period is None:
            each = partial(_convolution.one_pulse, x=x, causal=self.causal, effort=self._effort)
        else:
            each = partial(_convolution.every_pulse, x=x, period=self.period, effort=self._effort)
        whole = sum(_convolution.area(term, x, self._effort) for term in response)
        return sum(each(a, b) for a in curve for b in response) * (1 / whole)


class Refined(Convolved):
    """The same with more nodes and pulses, by which to judge its error."""

    _effort: ClassVar[int] = 3


def as_term(path: str, shape: Any) -> Term:
    if is_built_in(shape) and not isinstance(shape, Composite):
        ready(shape, 0.0)
        return Term(shape, shape)
    # A user's function is given a row of x, as it is everywhere else.
    return Term(shape, lambda t: operand_values(path, shape, t.ravel()).reshape(t.shape))
