"""A `Product` as one shape with flat fields, which is how guessing sees it."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from leafwise.curves._features import Floats
from leafwise.curves._profiles import Values
from leafwise.curves._shapes import Basis, Fields, Sine, with_fields
from leafwise.curves._terms import is_constant, operand_values, terms

_MOST_CANDIDATES = 300
"""Those of the factors are tried in every combination, thinned out to this many."""

SCALE = "(scale)"
"""The linear field of a product none of whose factors has one to solve for."""


@dataclasses.dataclass(frozen=True)
class Factors:
    """Its fields are named by their paths from the product, as `factors[0].decay` is.

    Attributes:
        guessed: By path, the factors that are shapes. A `Basis` among them is guessed as level.
        given: The others, which stay as they are.
        fields: Those that differ from what the factors hold.
    """

    guessed: Mapping[str, Any]
    given: tuple[Any, ...]
    linear: str
    fields: Fields

    def _with_fields(self, fields: Fields) -> "Factors":
        return dataclasses.replace(self, fields=self.fields | fields)

    def _shapes(self) -> dict[str, Any]:
        return {
            path: with_fields(
                shape, {k.removeprefix(f"{path}."): v for k, v in self.fields.items()}
            )
            for path, shape in self.guessed.items()
            if not isinstance(shape, Basis)
        }

    def __call__(self, x: Any) -> Values:
        first = x[0] if isinstance(x, tuple) else x
        row = tuple(v.ravel() for v in x) if isinstance(x, tuple) else x.ravel()
        given = (
            np.reshape(sum(operand_values(*each, row) for each in terms(factor)), first.shape)
            for factor in self.given
        )
        own = (shape(first if is_constant(shape) else x) for shape in self._shapes().values())
        return math.prod([*given, *own], start=np.ones(first.shape))

    def guess(self, x: Any, y: Floats, weights: Floats) -> Fields:
        """Every combination of what each factor makes of the data."""
        shapes, offers = self._shapes(), []
        oscillates = any(isinstance(shape, Sine) for shape in shapes.values())
        for path, shape in shapes.items():
            linear = getattr(shape, "linear", None)
            if linear and f"{path}.{linear}" != self.linear:
                shape = with_fields(shape, {linear: None})
            seen = abs(y) if oscillates and not isinstance(shape, Sine) else y
            found = dict(shape.guess(x, seen, weights))
            arrays = np.broadcast_arrays(*(np.array(v, float, ndmin=2) for v in found.values()))
            offers += [{f"{path}.{k}": v for k, v in zip(found, arrays, strict=True)}] * bool(found)
        counts = [next(iter(offer.values())).shape[1] for offer in offers]
        kept = list(counts)
        while math.prod(kept) > _MOST_CANDIDATES:
            kept[np.argmax(kept)] -= 1
        picks = (
            np.linspace(0, n - 1, k).round().astype(int) for n, k in zip(counts, kept, strict=True)
        )
        scales = (f"{path}.{getattr(shape, 'linear', '')}" for path, shape in shapes.items())
        return {name: 1.0 for name in scales if self.fields.get(name, 0) is None} | {
            name: values[:, pick.ravel()]
            for offer, pick in zip(offers, np.meshgrid(*picks), strict=True)
            for name, values in offer.items()
        }

    def whole(self, name: str, values: Floats) -> Floats:
        """A field's guesses as its factor holds them."""
        shape = self.guessed[name.rpartition(".")[0]]
        return values[:, None] * shape._level() if isinstance(shape, Basis) else values
