"""Values in a curve that are data: in other libraries' containers, or one for each row."""

import inspect
import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import numpy as np

from leafwise.curves._data import Points, flat, float_dtype
from leafwise.curves._features import Floats
from leafwise.curves._shapes import Function
from leafwise.curves._terms import term_values, terms
from leafwise.data import Grid, as_floats, is_container, is_named, unit_of
from leafwise.errors import LeafwiseValueError
from leafwise.functions import Calls, calling
from leafwise.tree import Node, quoted, walk


def laid_out(curve: Any, points: Points, grid: Grid) -> tuple[Any, dict[str, Any]]:
    """The curve with its values in the order of the batch, and those of its Functions' rows.

    A shape knows the size of its fields, so it keeps values for each row. A Function is left with
    those of one row, and all of them are returned by path, with one axis of rows.
    """
    rows: dict[str, Any] = {}

    def visit(node: Node) -> Any:
        if node.is_leaf:
            return node.value
        if isinstance(node.value, Function):
            own = _rows_of_function(node, points, grid)
            rows.update(own)
            return _with_one_row(node, own)
        children = node.children.values()
        return node.layout.unflatten(
            [_field(c, grid) if _is_data(c, node) else visit(c) for c in children]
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
    x, leaves = flat(points.x).astype(float_dtype()), term.leaves()
    own = {leaf.path: rows[leaf.path] for leaf in leaves if leaf.path in rows}
    if not own:
        return np.array([term_values(term.path, term.value, row) for row in x], float)

    def one(x: Any, own: dict[str, Any]) -> Any:
        filled = term.rebuild({leaf.start: own.get(leaf.path, leaf.value) for leaf in leaves})
        return term_values(term.path, filled, x)

    return np.array(jax.vmap(one)(np.broadcast_to(x, flat(points.y).shape), own), float)


def _is_data(field: Node, owner: Node) -> bool:
    """Whether a shape's field has named dimensions, or is a list in a built-in shape."""
    if isinstance(field.value, list | tuple):
        return owner.kind.__module__ == Function.__module__
    return callable(getattr(owner.value, "guess", None)) and is_named(field.value)


def _field(node: Node, grid: Grid) -> Any:
    unit, name = unit_of(node.value), quoted(node.path)
    values = as_floats(node.value, name, unit, of="the first of them")
    if (arranged := grid.for_rows(values, node.value, name)) is not None:
        values = arranged
    return values if unit is None else values * unit


def _with_one_row(function: Node, rows: dict[str, Any]) -> Any:
    return function.layout.unflatten(
        rows[child.path][0] if child.path in rows else child.value
        for child in function.children.values()
    )


def _rows_of_function(function: Node, points: Points, grid: Grid) -> dict[str, Any]:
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
        if not is_named(value) and getattr(value, "shape", batch)[: len(batch)] != batch:
            continue
        try:
            values = as_floats(value, name)
        except TypeError:  # an object for the function to read, such as a table
            continue
        arranged = grid.for_rows(values, value, name)
        found, values = (unsure, values) if arranged is None else (sure, arranged)
        if values.shape[: len(batch)] == batch:
            by_row = values.reshape(math.prod(batch), *values.shape[len(batch) :])
            found[child.path] = by_row.astype(float_dtype())
    if not unsure or not _is_curve(function, sure | unsure, points):
        return sure
    if not _is_curve(function, sure, points):
        return sure | unsure
    if batch == points.y.shape[-1:]:
        raise LeafwiseValueError(
            f"{quoted(next(iter(unsure)))} could have a value for each of the {batch[0]:,} rows, "
            f"or for each of the {batch[0]:,} points.\nFor the rows, give it the shape "
            f"({batch[0]}, 1). For the points, let the function close over it."
        )
    return sure


def _is_curve(function: Node, rows: dict[str, Any], points: Points) -> bool:
    """Whether the function gives a number for each point, when these values belong to the rows."""
    term = _with_one_row(function, rows)
    x = jax.ShapeDtypeStruct(points.y.shape[-1:], float_dtype())
    try:
        with calling(Calls()) as calls:
            jax.eval_shape(lambda x: term_values(function.path, term, x), x)
        if calls.differences:  # only a real call shows what it returns
            term_values(function.path, term, flat(points.x)[0].astype(float_dtype()))
    except (TypeError, ValueError, IndexError, AttributeError):
        return False
    return True
