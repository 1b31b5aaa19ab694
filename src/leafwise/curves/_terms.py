"""A curve as the sum of its terms, and the model that carries fitted noise beside it."""

import contextlib
import math
from collections import OrderedDict
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np

from leafwise.curves._bins import over_bins
from leafwise.curves._form import Sites, as_parts, from_parts
from leafwise.curves._profiles import Values, namespace
from leafwise.curves._shapes import Function, Polynomial, as_x, is_built_in
from leafwise.curves._spots import Gaussian2D
from leafwise.errors import LeafwiseTypeError, LeafwiseValueError
from leafwise.functions import call
from leafwise.tree import Node, join, key_step, kind_name, quoted, walk

NOISE = "noise"
"""The path of the fitted noise."""


def names_noise(selector: Any) -> bool:
    """Whether a selector is one of the fitted noise."""
    return isinstance(selector, str) and selector.partition(".")[0] == NOISE


def term_name(path: str, whole: str = "The curve") -> str:
    """What a message calls a term. One with no path is the `whole` curve."""
    return quoted(path) if path else whole


def on_host(curve: Any) -> Any:
    """The curve with NumPy's arrays. Shapes then compute with NumPy, which compiles nothing."""
    return jax.tree.map(lambda v: np.asarray(v) if isinstance(v, jax.Array) else v, curve)


def terms(curve: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The callable models that add up to a curve, by path, in the order they were written."""
    if callable(curve):
        yield path, curve
    elif isinstance(curve, dict | list | tuple) and curve:
        keys = curve if isinstance(curve, dict) else getattr(curve, "_fields", range(len(curve)))
        for key, term in zip(
            keys, curve.values() if isinstance(curve, dict) else curve, strict=True
        ):
            yield from terms(term, join(path, key_step(key)))
    else:
        raise LeafwiseTypeError(
            f"{term_name(path)} is a {kind_name(curve)}, with nothing to "
            "call with x.\nPass a shape such as shapes.Gaussian(), a model with __call__, or a "
            "dict or list of them. A constant is shapes.Polynomial(0)."
        )


class Composite:
    """A shape that is made of other curves."""

    def _operands(self, path: str) -> Iterator[tuple[str, Any]]:
        """Those curves, by path."""
        raise NotImplementedError

    def _at(self, path: str, x: Any, is_complex: bool) -> Values:
        """Its values. A user's function within it must be called under its own path."""
        raise NotImplementedError


def every_term(curve: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """The terms of a curve, and after each composite those of the curves within it."""
    for where, term in terms(curve, path):
        yield where, term
        for own, operand in term._operands(where) if isinstance(term, Composite) else ():
            yield from every_term(operand, own)


def is_constant(term: Any) -> bool:
    """Whether this is a `Polynomial(0)`, which suits any x."""
    return isinstance(term, Polynomial) and not term.degree


def takes_one_variable(term: Any) -> bool:
    """Whether a term is known not to take a tuple for x."""
    if isinstance(term, Composite) and hasattr(term, "factors"):
        return any(takes_one_variable(each) for _, each in terms(term.factors))
    return is_built_in(term) and not (is_constant(term) or isinstance(term, Gaussian2D))


def operand_values(path: str, term: Any, x: Any, is_complex: bool = False) -> Values:
    """A term within a composite, at an array or a tuple of them, and in their shape."""
    if isinstance(term, Composite):
        return term._at(path, x, is_complex)
    if is_built_in(term):
        return term(x[0] if isinstance(x, tuple) and is_constant(term) else x)
    is_tuple = isinstance(x, tuple)
    sites = Sites(tuple(map(as_x, x if is_tuple else [x])), is_tuple, is_complex)
    row = term_values(path, term, sites)
    return (from_parts(row) if is_complex else row).reshape(sites.shape)


def term_values(path: str, term: Any, x: Values | Sites) -> Values:
    """One term at the points. For `Sites`, that is a row of real numbers."""
    sites, is_row = Sites.of(x), not isinstance(x, Sites)
    if sites.widths:
        return term_over_bins(path, term, sites)
    first, shape, is_complex = sites.variables[0], sites.shape, sites.is_complex

    def at(term: Any, x: Any) -> Values:
        values = term._at(path, x, is_complex) if isinstance(term, Composite) else _called(term, x)
        values = _one_for_each(path, values, shape, is_complex)
        values = values if is_row else values.reshape(-1)
        return as_parts(values) if is_complex else values

    returned = shape if is_row else (math.prod(shape) * (1 + is_complex),)
    return call(
        at,
        {path: term, "(x)": sites.variables if sites.is_tuple and not is_constant(term) else first},
        returns=np.broadcast_to(np.zeros((), first.dtype), returned),
        holds=term._function if isinstance(term, Function) else term,
    )


def _called(term: Any, x: Any) -> Any:
    """`term(x)`. Gaps and padding repeat an x, so one that refuses repeats gets each x once.

    SciPy's `solve_ivp` and its splines are such.
    """
    try:
        return term(x)
    except ValueError:
        if isinstance(x, np.ndarray) and x.ndim == 1:
            is_new = np.append(True, x[1:] != x[:-1])
            with contextlib.suppress(Exception):  # the first error is the one to report
                if not is_new.all() and np.shape(values := term(x[is_new])) == (is_new.sum(),):
                    return values[is_new.cumsum() - 1]
        raise


def term_over_bins(path: str, term: Any, sites: Sites, effort: int = 1) -> Values:
    """Its integral over each bin. `effort` multiplies the nodes."""
    is_pointwise = all(is_built_in(each) for _, each in every_term(term))
    return over_bins(partial(term_values, path, term), sites, effort, is_pointwise=is_pointwise)


def _one_for_each(path: str, values: Any, shape: tuple[int, ...], is_complex: bool) -> Values:
    xp = namespace(values)
    if (
        values is None
        or xp.shape(values) not in ((), shape)
        or xp.iscomplexobj(values) > is_complex
    ):
        raise LeafwiseValueError(
            f"{term_name(path)} returns a {kind_name(values)} of shape "
            f"{xp.shape(values)} for x of shape {shape}.\nReturn one real number for each point, "
            "or a complex one if y is complex. For anything else, write residuals for fit."
        )
    return xp.broadcast_to(values, shape)


def evaluate(curve: Any, x: Values | Sites) -> Values:
    """The whole curve at the points."""
    first, *rest = (term_values(path, term, x) for path, term in terms(curve))
    return sum(rest, first)


def with_noise(curve: Any, noise: Any) -> OrderedDict[Any, Any]:
    """A model with the curve's own paths, and the noise beside them."""
    children = jax.tree.flatten_with_path(curve, is_leaf=lambda node: node is not curve)[0]
    joined = OrderedDict((_key(path[0]), child) for path, child in children)
    if NOISE in joined:
        raise LeafwiseValueError(
            f"The curve has a part called {NOISE!r}, which is the path of the fitted noise.\n"
            "Rename it."
        )
    joined[NOISE] = noise
    return joined


def _key(entry: Any) -> Any:
    return next(getattr(entry, name) for name in ("key", "name", "idx") if hasattr(entry, name))


def without_noise(joined: Any, like: Any) -> Any:
    """The curve in a model that `with_noise` made from one like `like`."""
    root, parts = walk(like), {key_step(key): v for key, v in joined.items() if key != NOISE}
    # In a loaded result, renaming may have changed the order, and a migration the names.
    steps = root.children if parts.keys() >= root.children.keys() else parts
    return root.layout.unflatten([parts[step] for step in steps])


def fields_of(node: Node) -> Iterator[tuple[str, Node]]:
    """The children of a shape, by the names of its fields."""
    return ((step[1:], child) for step, child in node.children.items())
