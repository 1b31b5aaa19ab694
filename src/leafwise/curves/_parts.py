"""The terms of a sum, as guessing sees them."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from leafwise.curves._factors import Factors
from leafwise.curves._features import Floats
from leafwise.curves._form import Sites, as_parts, from_parts
from leafwise.curves._responses import Lens
from leafwise.curves._shapes import Fields, Sine, linear_shape, with_fields
from leafwise.curves._terms import is_constant

DETUNING = 1.25
"""A given frequency may be out by this factor, which stops short of its nearest harmonics."""


@dataclasses.dataclass(frozen=True, eq=False)
class CurvePart:
    """One term of the sum.

    Attributes:
        given: The fields that the user gave, as columns with one row or a row for each fit.
        missing: Those left as None.
        held: Those given that the fit will not move.
        shared: Those that all the rows have in common.
        limits: The lower and upper limit of each constrained field.
        row_limits: Narrower ones, as two columns with a row for each fit.
        values: For a term with no guess of its own, what it is at the points.
        sites: The variables as rows, in the order of the search, if its x is only that order.
        lens: The response through which it is seen, if it is a term within a `Convolved`.
        sizes: Those of the bins, as a row in the order of the search.
    """

    path: str
    shape: Any
    given: Fields
    missing: tuple[str, ...]
    held: frozenset[str]
    limits: Mapping[str, tuple[float, float]]
    values: Floats | None = None
    shared: frozenset[str] = frozenset()
    sites: Sites | None = None
    row_limits: Mapping[str, Floats] = dataclasses.field(default_factory=dict)
    lens: Lens | None = None
    sizes: Floats | None = None

    def limits_at(self, name: str, positions: Any) -> Floats:
        """The lower and upper limits of a field in some rows, as two columns."""
        if name in self.row_limits:
            return np.asarray(self.row_limits[name][positions].T[..., None])
        return np.full(
            (2, len(positions), 1), np.reshape(self.limits.get(name, (-np.inf, np.inf)), (2, 1, 1))
        )

    @property
    def kind(self) -> Any:
        """What two parts must have in common to be exchanged. Two products never can be."""
        return self if isinstance(self.shape, Factors) else (type(self.shape), self.lens)

    @property
    def linear(self) -> str | None:
        return None if self.values is not None else getattr(self.shape, "linear", None)

    @property
    def searched(self) -> list[str]:
        return [name for name in (*self.given, *self.missing) if name != self.linear]

    @property
    def guessed(self) -> set[str]:
        return {*self.given, *self.missing} - self.held

    @property
    def is_hinted(self) -> bool:
        return any(name != self.linear for name in self.given)

    def with_given(self, fields: Fields, held: Iterable[str]) -> "CurvePart":
        """As if the user had given these fields, with one value or one for each row."""
        columns = {name: values[:, None] for name, values in fields.items()}
        return dataclasses.replace(
            self,
            shape=with_fields(self.shape, columns) if columns else self.shape,
            given=self.given | columns,
            missing=tuple(name for name in self.missing if name not in fields),
            held=self.held.union(held),
        )

    def detuned(self) -> "CurvePart":
        """A sine whose given frequency may move, as one to be found near it. Else itself."""
        if not isinstance(self.shape, Sine) or "frequency" not in self.given.keys() - self.held:
            return self
        given = dict(self.given)
        hint, limits = given.pop("frequency"), self.limits.get("frequency", (0, np.inf))
        lower, upper = np.clip([hint.min() / DETUNING, hint.max() * DETUNING], *limits)
        return dataclasses.replace(
            self,
            shape=with_fields(self.shape, {"frequency": None}),
            given=given,
            missing=("frequency", *self.missing),
            limits={**self.limits, "frequency": (lower, upper)},
        )

    def limited(self, fields: Fields) -> Fields:
        return {
            k: np.clip(v, *self.limits[k]) if k in self.limits else v for k, v in fields.items()
        }

    def origin(self, x: Floats) -> Floats | None:
        """Where x is measured from while it is guessed, if not from 0."""
        is_moved = self.values is None and not self.lens and hasattr(self.shape, "_origin")
        return self.shape._origin(x) if is_moved else None

    def own_x(self, x: Floats) -> Floats:
        origin = self.origin(x)
        return x if origin is None else x - origin

    def _variables(self, sites: Sites, rows: Any, axes: Any) -> Any:
        each = tuple((v if len(v) == 1 else v[rows])[axes] for v in sites.variables)
        return each if sites.is_tuple and not is_constant(self.shape) else each[0]

    def at(self, fields: Fields, x: Floats, rows: Any) -> Floats:
        """The shape with these fields, in some rows: by row, candidate and point."""
        shape = with_fields(self.shape, fields)
        if self.lens:
            values = self.lens.seen(shape, x[:, None], rows)
        elif self.sites is None:
            values = np.asarray(shape(self.own_x(x)[:, None]))
        else:
            values = np.asarray(shape(self._variables(self.sites, rows, np.s_[:, None])))
            values = np.asarray(as_parts(values)) if self.sites.is_complex else values
        return values if self.sizes is None else values * self.sizes

    def offered(self, hints: Fields, x: Floats, y: Floats, weights: Floats, rows: Any) -> Any:
        """What the shape's own `guess` makes of some rows."""
        if self.sizes is not None and np.ptp(self.sizes):
            y, weights = y / self.sizes, weights * (self.sizes / self.sizes.mean()) ** 2
        if self.lens:
            x = x - self.lens.lag(rows)
        if self.sites is not None:
            x = self._variables(self.sites, rows, np.s_[:])
            if self.sites.is_complex:
                y, weights = from_parts(y), np.split(weights, 2, axis=-1)[0]
        return with_fields(self.shape, hints).guess(x, y, weights)

    @property
    def sign(self) -> Any:
        """That which its linear field should have, or None."""
        if self.linear is None or linear_shape(self.shape):
            return None
        if self.linear in self.given and np.all(self.given[self.linear]):
            return np.sign(self.given[self.linear])
        lower, upper = self.limits.get(self.linear, (-1, 1))
        return 1.0 if lower >= 0 else -1.0 if upper <= 0 else None


def like_parts(parts: Sequence[CurvePart]) -> Iterator[list[CurvePart]]:
    """The groups of parts that have the same shape, limits and hints."""
    groups: dict[Any, list[CurvePart]] = {}
    for part in (part for part in parts if part.searched and part.missing):
        hints = tuple((name, values.tobytes()) for name, values in part.given.items())
        own = tuple((name, limits.tobytes()) for name, limits in part.row_limits.items())
        key = part.kind, tuple(part.limits.items()), own, hints, part.held
        groups.setdefault(key, []).append(part)
    return (group for group in groups.values() if len(group) > 1)


def sort_like_parts(fields: dict[CurvePart, Fields]) -> None:
    """Put parts that nothing tells apart in the order of their first searched field."""
    for group in like_parts([part for part in fields if not part.given]):
        order = np.argsort([fields[part][group[0].searched[0]] for part in group], axis=0)
        for name in fields[group[0]]:
            values = np.take_along_axis(np.array([fields[part][name] for part in group]), order, 0)
            for part, row in zip(group, values, strict=True):
                fields[part][name] = row
