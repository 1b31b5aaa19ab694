"""Values in a curve that are data: in other libraries' containers, or one for each row."""

import inspect
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import numpy as np

from leafwise.curves._features import Floats
from leafwise.curves._points import Points, flat, float_dtype
from leafwise.curves._shapes import Function, is_built_in
from leafwise.curves._terms import Composite, term_values, terms
from leafwise.data import (
    Grid,
    Labels,
    as_floats,
    is_by_label,
    is_container,
    is_named,
    per_row,
    unit_of,
)
from leafwise.errors import LeafwiseValueError
from leafwise.functions import Calls, calling
from leafwise.tree import Node, quoted, walk

Arranged = Callable[[Floats, Any, str], Floats | None]
"""From a container's numbers, itself and its name, to those in the order of the batch; or None
unless its labels say that they belong to the rows."""


def laid_out(curve: Any, points: Points, grid: Grid, labels: Labels) -> tuple[Any, dict[str, Any]]:
    """The curve with its values in the order of the batch, and those of its Functions' rows.

    A shape knows the size of its fields, so it keeps values for each row. A Function is left with
    those of one row, and all of them are returned by path, with one axis of rows.
    """
    rows: dict[str, Any] = {}

    def arranged(values: Floats, given: Any, name: str) -> Floats | None:
        if is_by_label(given, labels) and (labels.are_groups or not is_named(given)):
            return per_row(given, labels, name, values)
        return grid.for_rows(values, given, name)

    def visit(node: Node) -> Any:
        if node.is_leaf and is_by_label(node.value, labels) and unit_of(node.value) is None:
            values = _field(node, arranged).astype(float_dtype())
            rows[node.path] = values.reshape(-1, *values.shape[len(points.batch) :])
            return rows[node.path][0]
        if node.is_leaf:
            return node.value
        if isinstance(node.value, Function):
            own = _rows_of_function(node, points, labels, arranged)
            rows.update(own)
            return _with_one_row(node, own)
        children = node.children.values()
        return node.layout.unflatten(
            [_field(c, arranged) if _is_data(c, node, labels) else visit(c) for c in children]
        )

    return visit(walk(_with_functions(curve))), rows


def _with_functions(curve: Any) -> Any:
    """The curve with a `Function` for each term that is a bare function."""
    root = walk(curve)
    bare = {
        path for path, term in terms(curve) if inspect.isroutine(term) or isinstance(term, partial)
    }
    return root.rebuild([Function(x.value) if x.path in bare else x.value for x in root.leaves()])


def values_by_row(term: Node, rows: Mapping[str, Any], points: Points) -> Floats:
    """A term at the points: one row if that serves all, and otherwise one for each fit."""
    every, leaves = np.arange(len(flat(points.y))), term.leaves()
    own = {leaf.path: rows[leaf.path] for leaf in leaves if leaf.path in rows}
    if not own:
        each = map(points.sites_of, every if points.has_own_x else every[:1])
        return np.array([term_values(term.path, term.value, x) for x in each], float)

    def one(x: Any, own: dict[str, Any]) -> Any:
        filled = term.rebuild({leaf.start: own.get(leaf.path, leaf.value) for leaf in leaves})
        return term_values(term.path, filled, x)

    return np.array(jax.vmap(one)(points.sites_of(every), own), float)


def _is_data(field: Node, owner: Node, labels: Labels) -> bool:
    """Whether a shape's field has named dimensions or rows, or is a list in a built-in shape."""
    if isinstance(field.value, list | tuple):
        return is_built_in(owner.value) and not isinstance(owner.value, Composite)
    is_labelled = is_named(field.value) or is_by_label(field.value, labels)
    return callable(getattr(owner.value, "guess", None)) and is_labelled


def _field(node: Node, arranged: Arranged) -> Any:
    unit, name = unit_of(node.value), quoted(node.path)
    values = as_floats(node.value, name, unit, of="the first of them")
    if (by_row := arranged(values, node.value, name)) is not None:
        values = by_row
    return values if unit is None else values * unit


def _with_one_row(function: Node, rows: dict[str, Any]) -> Any:
    return function.layout.unflatten(
        rows[child.path][0] if child.path in rows else child.value
        for child in function.children.values()
    )


def _rows_of_function(
    function: Node, points: Points, labels: Labels, arranged: Arranged
) -> dict[str, Any]:
    """The values that belong to the rows.

    One with the batch's axes in front may also be a vector that each row has whole, such as three
    coefficients in a batch of three. Unless its dimensions say, the function is tried both ways.
    """
    batch, sure, unsure = points.batch, dict[str, Any](), dict[str, Any]()
    for child in function.children.values() if batch else ():
        value, name = child.value, quoted(child.path)
        if (
            not (isinstance(value, np.ndarray | jax.Array) or is_container(value))
            or unit_of(value) is not None
        ):
            continue
        is_labelled = is_named(value) or is_by_label(value, labels)
        if not is_labelled and getattr(value, "shape", batch)[: len(batch)] != batch:
            continue
        try:
            values = as_floats(value, name)
        except TypeError:  # an object for the function to read, such as a table
            continue
        in_order = arranged(values, value, name)
        found, values = (unsure, values) if in_order is None else (sure, in_order)
        if values.shape[: len(batch)] == batch:
            by_row = values.reshape(math.prod(batch), *values.shape[len(batch) :])
            found[child.path] = by_row.astype(float_dtype())
    _check_row_counts(function, sure | unsure, points)
    if not unsure or not _is_curve(function, sure | unsure, points):
        return sure
    if not _is_curve(function, sure, points):
        return sure | unsure
    if batch == points.form.shape[-1:]:
        raise LeafwiseValueError(
            f"{quoted(next(iter(unsure)))} could have a value for each of the {batch[0]:,} rows, "
            f"or for each of the {batch[0]:,} points.\nFor the rows, give it the shape "
            f"({batch[0]}, 1). For the points, let the function close over it."
        )
    return sure


def _check_row_counts(function: Node, rows: dict[str, Any], points: Points) -> None:
    """Refuse values that the function can take only one at a time, but are for another batch."""
    others = {
        child.path: child.value
        for child in (function.children.values() if points.batch else ())
        if child.path not in rows and isinstance(child.value, np.ndarray | jax.Array)
        if child.value.ndim == len(points.batch) and child.value.size
    }
    singly = {path: value.ravel() for path, value in others.items()}
    if not others or _is_curve(function, rows, points):
        return
    if _is_curve(function, rows | singly, points):
        path, value = next(iter(others.items()))
        raise LeafwiseValueError(
            f"{quoted(path)} has the shape {value.shape}, but the batch has {points.batch}.\n"
            "Give it one number, or one for each row. For the groups of a table, a Series "
            "indexed by them is matched by label."
        )


def _is_curve(function: Node, rows: dict[str, Any], points: Points) -> bool:
    """Whether the function gives a number for each point, when these values belong to the rows."""
    term = _with_one_row(function, rows)
    x = points.sites_of(0)
    try:
        with calling(Calls()) as calls:
            jax.eval_shape(lambda x: term_values(function.path, term, x), x)
        if calls.differences:  # only a real call shows what it returns
            term_values(function.path, term, x)
    except (TypeError, ValueError, IndexError, AttributeError):
        return False
    return True
