"""From the curve that the user wrote to a starting model."""

import copy
import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from leafwise.curves._composites import Convolved, Product
from leafwise.curves._constraints import inside, limits_of, row_limits_of, touched_leaves
from leafwise.curves._factors import SCALE, Factors
from leafwise.curves._features import Floats, despiked
from leafwise.curves._form import Sites
from leafwise.curves._given import values_by_row
from leafwise.curves._guessing import guess
from leafwise.curves._parts import CurvePart, like_parts
from leafwise.curves._points import Points, float_dtype
from leafwise.curves._responses import Lens, response_starts
from leafwise.curves._shapes import (
    Basis,
    Exponential,
    Function,
    Sine,
    is_built_in,
    linear_shape,
    with_fields,
)
from leafwise.curves._terms import fields_of, takes_one_variable, term_name, terms
from leafwise.curves._units import field_unit
from leafwise.data import as_floats, unit_of
from leafwise.errors import LeafwiseTypeError, LeafwiseValueError
from leafwise.fitting.tracing import RowBounds
from leafwise.tree import Node, is_array, join, quoted, walk

_MANY_COUNTS = 25.0
"""From here up a count gives its own error to within 10%. Fewer would bias a guess that they
weighted, so they count equally."""


class Start(NamedTuple):
    """A starting model.

    Attributes:
        one: The model of one fit, for its structure.
        rows: The leaves, by path, that have a row for each fit.
    """

    one: Any
    rows: dict[str, Any]

    def model(self) -> Any:
        return self._mapped(lambda leaf: self.rows.get(leaf.path, leaf.value))

    def axes(self) -> Any:
        return self._mapped(lambda leaf: 0 if leaf.path in self.rows else None)

    def _mapped(self, function: Any) -> Any:
        leaves = map(function, walk(self.one).leaves())
        return jax.tree.unflatten(jax.tree.structure(self.one), leaves)


def _is_shape(value: Any) -> bool:
    return dataclasses.is_dataclass(value) and callable(getattr(value, "guess", None))


class Draft:
    """The user's curve with plain floats in it, and stand-ins for the fields left as None."""

    def __init__(
        self, curve: Any, points: Points, units: tuple[Any, Any], rows: Mapping[str, Any]
    ) -> None:
        self._points, self._units = points, units
        for path, term in terms(curve):
            _check_term(path, term)
        self._order = [path for path, _ in terms(curve)]
        self._missing: set[str] = set()
        self._rows = dict(rows)
        self.one = self._cleaned(walk(curve))
        self.alike: list[list[list[str]]] = []
        """Once guessed: the shapes that no hint tells apart, each as the paths of its guesses."""

    def _cleaned(self, node: Node) -> Any:
        value = node.value
        if node.unwrapped.is_leaf and unit_of(value) is not None:
            raise LeafwiseTypeError(
                f"{quoted(node.path)} is in {unit_of(value)}, but the curve is called with plain "
                "numbers.\nGive a plain number that agrees with the units of x and y."
            )
        if node.is_leaf:
            is_whole = isinstance(value, int | np.integer) and not isinstance(value, bool)
            return float(value) if is_whole else value
        if _is_shape(value):
            return with_fields(value, {k: self._field(value, k, c) for k, c in fields_of(node)})
        children = [self._cleaned(child) for child in node.children.values()]
        if isinstance(value, Function):
            children = [c.astype(float_dtype()) if _is_integers(c) else c for c in children]
        return node.layout.unflatten(children)

    def _field(self, shape: Any, name: str, node: Node) -> Any:
        own = linear_shape(shape)
        if node.value is None:
            self._missing.add(node.path)
            return np.ones(own, float_dtype())
        if not node.unwrapped.is_leaf:
            return self._cleaned(node)
        unit = field_unit(shape, name, self._units)
        if isinstance(shape, Sine) and name == "phase" and unit_of(node.value) is not None:
            unit = "rad"
        values = as_floats(node.value, quoted(node.path), unit, of="the fitted field")
        if values.shape == self._points.batch + own != own:
            self._rows[node.path] = values.reshape(-1, *own).astype(float_dtype())
            return self._rows[node.path][0]
        if values.shape != own and is_built_in(shape):
            raise LeafwiseValueError(
                f"{quoted(node.path)} has shape {values.shape}, but the batch has shape "
                f"{self._points.batch}.\nGive one value, or one for each fit."
            )
        return values.astype(float_dtype())

    @property
    def points(self) -> Points:
        return self._points

    @property
    def has_guesses(self) -> bool:
        return bool(self._missing)

    @property
    def given(self) -> Start:
        """With stand-ins for whatever is to be guessed."""
        return Start(self.one, dict(self._rows))

    def rows(self, positions: NDArray[np.intp]) -> "Draft":
        """The same for some rows of a batch."""
        some = copy.copy(self)
        some._points = self._points.rows(positions)
        some._rows = {path: values[positions] for path, values in self._rows.items()}
        return some

    def check_given(self, fixed: Any) -> None:
        """Refuse to hold any entry at what would be only a guess."""
        for path in sorted(self._missing & touched_leaves(self.one, fixed, "fixed")):
            raise LeafwiseValueError(f"{quoted(path)} is fixed, but has no value.\nGive it one.")

    def hold(self, defaults: Mapping[str, Any]) -> None:
        """Give these leaves their values, by path, in place of guesses."""
        paths = self._missing & defaults.keys()
        values = {path: np.asarray(defaults[path], float_dtype()) for path in paths}
        self.one, self._missing = Start(self.one, values).model(), self._missing - paths

    def guessed(
        self,
        free: Mapping[str, Any],
        by_row: RowBounds,
        fixed: set[str],
        shared: set[str],
        *,
        is_robust: bool,
        counts: bool,
    ) -> dict[str, Any]:
        """Each row's guesses, by path. `fixed` and `shared` name leaves."""
        root = walk(self.one)
        limits, own = limits_of(root, free), row_limits_of(root, by_row)
        self._check_hints(root, {k: v for k, v in limits.items() if k not in fixed})
        nodes = {node.path: node for node in root.nodes()}
        x, y, weights = self._ordered(is_robust, counts)
        responses = self._responses(nodes, limits, shared, x, y, weights)
        parts = [
            self._part(node, limits, own, fixed, shared, lens)
            for node, lens in self._terms(nodes, responses)
        ]
        found = self._guesses(parts, limits, (x, y, weights), counts, set(responses))
        found |= {path: np.broadcast_to(v, len(y)) for path, v in responses.items()}
        return within_rows(Start(self.one, found), by_row).rows

    def as_start(self, guessed: Start, shared: set[str]) -> Start:
        """With one value for each leaf that is shared, and for every leaf of a single fit."""
        rows = dict(guessed.rows)
        common = {
            path: np.nanmedian(rows.pop(path), axis=0)
            for path in list(rows)
            if not self._points.batch or path in shared
        }
        return Start(Start(self.one, common).model(), rows)

    def _check_hints(self, root: Node, limits: dict[str, Any]) -> None:
        """Guessing would move a hint into its limits, and so hide the mistake."""
        for leaf in root.leaves():
            if leaf.path in limits and leaf.path not in self._missing:
                lower, upper = limits[leaf.path].astype(float_dtype())
                values = np.reshape(self._rows.get(leaf.path, leaf.value), (-1, lower.size))
                for row, at in np.argwhere((values < lower) | (values > upper))[:1]:
                    raise LeafwiseValueError(
                        f"{quoted(leaf.path)} is {values[row, at]:g}, outside its limits "
                        f"({lower[at]:g}, {upper[at]:g}).\nGive a value within them, leave it "
                        "out to have it guessed, or change them with constraints."
                    )

    def _ordered(self, is_robust: bool, counts: bool) -> tuple[Floats, Floats, Floats]:
        """x, y and the weights, as rows by ascending x."""
        points = self._points
        x, y = points.in_order(points.x), points.in_order(points.y)
        sigma = points.sigma if points.covariance is None else np.sqrt(np.diag(points.covariance))
        weights = np.ones((1, y.shape[1]))
        if sigma is not None:
            weights = np.nan_to_num(points.in_order(np.nanmedian(sigma) / sigma) ** 2, posinf=0)
        if counts and (y > _MANY_COUNTS).any():
            weights = _MANY_COUNTS / np.fmax(y, _MANY_COUNTS)
        y = despiked(y) if is_robust else y
        if (is_missing := np.isnan(y)).any():
            weights, y = weights * ~is_missing, np.where(is_missing, 0, y)
        return x, y, weights

    def _responses(
        self, nodes: dict[str, Node], limits: dict[str, Any], shared: set[str], *data: Floats
    ) -> dict[str, Floats]:
        """The guesses for the response of each `Convolved`, which precede the rest."""
        (x, y, weights), found = data, dict[str, Floats]()
        for path in self._order if self._points.form.is_along_x else ():
            if isinstance(shape := nodes[path].value, Convolved):
                density = y if self._sizes is None else y / self._sizes
                found |= response_starts(path, shape, self._missing, x, density, weights)
        found |= {k: np.median(v, keepdims=True) for k, v in found.items() if k in shared}
        return {k: inside(v, limits.get(k)).astype(float_dtype()) for k, v in found.items()}

    @property
    def _sizes(self) -> Floats | None:
        """Those of the bins, by ascending x."""
        points = self._points
        return points.in_order(math.prod(points.widths)) if points.widths else None

    def _terms(
        self, nodes: dict[str, Node], responses: dict[str, Floats]
    ) -> Iterator[tuple[Node, Lens | None]]:
        """Those of the sum, with the terms within each `Convolved` in its place."""
        for path in self._order:
            if isinstance(shape := nodes[path].value, Convolved) and self._points.form.is_along_x:
                prefix, given = join(path, ".response"), self._rows | responses
                lens = Lens(path, shape, {k: v for k, v in given.items() if k.startswith(prefix)})
                yield from ((nodes[p], lens) for p, _ in terms(shape.curve, join(path, ".curve")))
            else:
                yield nodes[path], None

    def _guesses(
        self,
        parts: list[CurvePart],
        limits: dict[str, Any],
        data: tuple[Floats, Floats, Floats],
        counts: bool,
        covered: set[str],
    ) -> dict[str, Any]:
        x, y, weights = data
        covered = covered | {join(part.path, f".{name}") for part in parts for name in part.missing}
        for path in sorted(self._missing - covered):
            raise LeafwiseValueError(
                f"{quoted(path)} is None, but only the terms of a sum are guessed, and the shapes "
                "directly within a Convolved or a Product.\n"
                "Give it a starting value, or put the shapes in a dict or list."
            )
        self.alike = [
            [[join(part.path, f".{name}") for name in sorted(part.guessed)] for part in group]
            for group in like_parts(parts)
        ]
        found = {}
        for part, fields in zip(parts, guess(parts, x, y, weights, counts=counts), strict=True):
            for name, values in fields.items():
                path = join(part.path, f".{name}")
                values = (
                    part.shape.whole(name, values) if isinstance(part.shape, Factors) else values
                )
                with np.errstate(over="ignore"):
                    found[path] = inside(values, limits.get(path)).astype(float_dtype())
                if isinstance(part.shape, Exponential) and name == part.linear:
                    _check_in_range(path, found[path], x)
        return found

    def _part(
        self,
        node: Node,
        limits: dict[str, Any],
        own: dict[str, Any],
        fixed: set[str],
        shared: set[str],
        lens: Lens | None,
    ) -> CurvePart:
        shape, points, fields = node.value, self._points, dict(fields_of(node))
        is_simple, is_one = _is_simple(node), takes_one_variable(shape)
        if isinstance(shape, Product) and not points.form.is_complex:
            shape, fields, is_simple = *self._factors(node, fixed), True
        missing = tuple(name for name, child in fields.items() if child.path in self._missing)
        form, sites = points.form, None
        if not form.is_along_x:
            ordered = (points.in_order(v)[:, : form.size] for v in points.variables)
            sites = Sites(tuple(ordered), form.is_tuple, form.is_complex)
            if is_one and missing:
                raise LeafwiseValueError(
                    f"{quoted(fields[missing[0]].path)} is None, but a {node.kind.__name__} is "
                    "guessed only from real data, and y is complex.\nGive it a starting value."
                )
        if not is_simple or (is_one and not form.is_along_x):
            values = points.in_order(self._values(node, lens))
            return CurvePart(node.path, shape, {}, (), frozenset(), {}, values)
        given = {
            name: np.asarray(self._rows.get(child.path, child.value), float).reshape(
                -1, child.value.size
            )
            for name, child in fields.items()
            if name not in missing
        }
        return CurvePart(
            node.path,
            with_fields(shape, dict.fromkeys(missing)),
            given,
            missing,
            frozenset(name for name in given if fields[name].path in fixed),
            {
                name: (limits[child.path][0].item(), limits[child.path][1].item())
                for name, child in fields.items()
                if child.path in limits and child.value.size == 1
            },
            shared=frozenset(name for name, child in fields.items() if child.path in shared),
            sites=sites,
            row_limits={
                name: own[child.path][..., 0]
                for name, child in fields.items()
                if child.path in own and child.value.size == 1
            },
            lens=lens,
            sizes=self._sizes,
        )

    def _values(self, node: Node, lens: Lens | None) -> Floats:
        """A term that is not guessed, at the points."""
        if lens is None:
            return values_by_row(node, self._rows, self._points)
        alone = walk(with_fields(lens.shape, {"curve": node.value}), path=lens.path)
        inner = zip(alone.children[".curve"].leaves(), node.leaves(), strict=True)
        rows = {new.path: self._rows[old.path] for new, old in inner if old.path in self._rows}
        single = {path: v[0] for path, v in lens.by_row.items() if len(v) == 1}
        rows |= {path: v for path, v in lens.by_row.items() if path not in single}
        filled = alone.rebuild([single.get(leaf.path, leaf.value) for leaf in alone.leaves()])
        return values_by_row(walk(filled, path=lens.path), rows, self._points)

    def _factors(self, product: Node, fixed: set[str]) -> tuple[Factors, dict[str, Node]]:
        """A product as one shape, and its fields."""
        guessed, given, fields, scales = {}, [], dict[str, Node](), []
        for step, node in product.children[".factors"].children.items():
            path, own = f"factors{step}", dict(fields_of(node))
            is_given = not any(child.path in self._missing for child in own.values())
            if not _is_simple(node) or (isinstance(node.value, Basis) and is_given):
                given.append(node.value)
                continue
            guessed[path] = node.value
            fields |= {f"{path}.{name}": child for name, child in own.items()}
            if (linear := getattr(node.value, "linear", None)) and own[linear].path not in fixed:
                scales.append((not isinstance(node.value, Basis), f"{path}.{linear}"))
        return Factors(guessed, tuple(given), min(scales)[1] if scales else SCALE, {}), fields


def _is_simple(node: Node) -> bool:
    """Whether this is a shape that guesses, and has plain numbers for its fields."""
    return _is_shape(node.value) and all(
        child.is_leaf and np.shape(child.value) == linear_shape(node.value)
        for child in node.children.values()
    )


def _check_in_range(path: str, amplitudes: Any, x: Any) -> None:
    """Refuse a decay so far from x = 0 that most rows cannot hold its value there."""
    if 2 * np.count_nonzero(~np.isfinite(amplitudes)) > amplitudes.size:
        raise LeafwiseValueError(
            f"{quoted(path)} is the value at x = 0, which is beyond the range of a float: x begins "
            f"at {x.min():.10g}.\nMeasure x from nearer the data, as with x - x.min()."
        )


def _is_integers(value: Any) -> bool:
    return is_array(value) and value.dtype.kind in "iu"


def _check_term(path: str, term: Any) -> None:
    where = term_name(path)
    if isinstance(term, type):
        raise LeafwiseTypeError(f"{where} is a class.\nPass an instance: {term.__name__}().")
    if jax.tree_util.all_leaves([term]):
        raise LeafwiseTypeError(
            f"{where} is a {type(term).__name__} with no values to fit.\n"
            "Name them and their starts, as in shapes.Function(f, slope=1.0), or decorate its "
            "class with @leafwise.model."
        )


def within_rows(start: Start, by_row: RowBounds) -> Start:
    """With the values that each row has of its own moved inside that row's limits."""
    rows = dict(start.rows)
    for path, limits in row_limits_of(walk(start.one), by_row).items():
        if path in rows:
            moved = inside(rows[path].reshape(1, -1), limits.swapaxes(0, 1))
            rows[path] = moved.reshape(rows[path].shape).astype(rows[path].dtype)
    return Start(start.one, rows)
