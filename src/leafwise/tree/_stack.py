"""Like trees as one tree with a leading axis, and back."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from types import FunctionType
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.errors import LeafwiseError, LeafwiseTypeError, LeafwiseValueError, _warn
from leafwise.tree._arrays import (
    PYTHON_NUMBERS,
    check_not_narrowed,
    check_not_released,
    is_array,
    is_numeric,
    kind_name,
    plain_numpy,
)
from leafwise.tree._diff import Difference, compare
from leafwise.tree._equinox import layer_settings, module_flags
from leafwise.tree._meaning import is_instance, meaning_of
from leafwise.tree._statics import same_static
from leafwise.tree._walk import Node, quoted, walk

T = TypeVar("T")

_CLOSURE_DEPTH = 8
"""How far to follow functions that close over functions. A recursive one closes over itself."""

_FIXES = {
    "structure": "Give every member the same fields, or keep the members in a list.",
    "static": "Members share their static values. Make this one the same in all, or traced.",
    "shape": "Pad them to one shape, or keep the members in a list.",
    "dtype": "Cast them to one dtype, and write 1.0 rather than 1 for a float.",
    "value": "Only numbers can vary among members. Make this leaf the same in all.",
}


def stack(trees: Iterable[T]) -> T:
    """One tree whose arrays have a new leading axis over `trees`, ready for `vmap`. Traceable.

    The members must agree in structure, static values, shapes and dtypes. Numbers are converted as
    by `as_arrays`. Any other leaf, such as a function, must be the same in all, and is kept once.
    So are Equinox's `inference` flags and its layers' settings, unless members differ there.
    """
    if isinstance(trees, str | Mapping) or not isinstance(trees, Iterable):
        raise LeafwiseTypeError(
            f"stack takes a list of trees, but got a {kind_name(trees)}.\n"
            "Write stack([a, b]), or stack(members.values()) for a dict of them."
        )
    roots = [_member(number, tree) for number, tree in enumerate(trees)]
    if not roots:
        raise LeafwiseValueError("There are no trees to stack.\nPass at least one.")
    for number, root in enumerate(roots[1:], 1):
        for difference in compare(roots[0], root, _unlike):
            raise LeafwiseValueError(
                f"Member {number} differs from member 0 at {difference}.\n{_fix(difference)}"
            )
    # By path, since ordered dicts may hold the same keys in different orders.
    members = [{leaf.path: leaf.value for leaf in root.leaves()} for root in roots]
    settings, leaves = _settings(roots[0]), []
    for leaf in roots[0].leaves():
        column = [member[leaf.path] for member in members]
        if leaf in settings and all(same_static(leaf.value, value) for value in column):
            leaves.append(leaf.value)
            continue
        if leaf in settings and leaf.kind is bool and leaf.path.endswith("inference"):
            _warn(
                f"{quoted(leaf.path)} differs among the members, so it becomes an array, on which "
                "a layer cannot branch under vmap.\nPut them all in one mode with "
                "equinox.nn.inference_mode.",
                depth=1,
            )
        leaves.append(_stacked(column))
    return cast(T, roots[0].rebuild(leaves))


def _settings(root: Node) -> set[Node]:
    """The Python numbers that a module needs to stay Python numbers."""
    numbers = {leaf for leaf in layer_settings(root) if leaf.kind in PYTHON_NUMBERS}
    return numbers | module_flags(root)


def _fix(difference: Difference) -> str:
    for side in (difference.left, difference.right) if difference.kind == "value" else ():
        if meaning := meaning_of(side):
            return meaning.fix
        if hasattr(side, "to_numpy"):
            return "Only arrays and numbers can vary among members. Convert it with .to_numpy()."
    if difference.kind == "static" and is_instance(difference.left, "astropy.units", "UnitBase"):
        return "Convert the members to one unit."
    if difference.kind == "static" and difference.path.endswith(".marker"):
        return (
            "Build members that have state, such as BatchNorm's, with equinox.nn.make_with_state."
        )
    return _FIXES[difference.kind]


def _member(number: int, tree: Any) -> Node:
    try:
        root = walk(tree)
        for leaf in root.leaves():
            check_not_released(leaf.value, leaf.path)
            if is_numeric(leaf.value) and not isinstance(leaf.value, jax.Array):
                check_not_narrowed(leaf.value, leaf.path)
    except LeafwiseError as error:
        raise type(error)(f"In member {number}: {error}") from None
    return root


def _dtype(value: Any) -> Any:
    if isinstance(value, jax.Array):
        return value.dtype
    return jax.dtypes.canonicalize_dtype(plain_numpy(value).dtype)


def _unlike(left: Node, right: Node) -> Iterator[Difference]:
    a, b = left.value, right.value
    if not (is_numeric(a) and is_numeric(b)):
        if is_numeric(a) or is_numeric(b) or not _interchangeable(a, b):
            yield Difference(left.path, "value", a, b)
    elif np.shape(a) != np.shape(b):
        yield Difference(left.path, "shape", np.shape(a), np.shape(b))
    elif _dtype(a) != _dtype(b):
        yield Difference(left.path, "dtype", _dtype(a), _dtype(b))


def _interchangeable(a: Any, b: Any, depth: int = 0) -> bool:
    """Whether one can stand for the other, as two runs of one `lambda` over the same values can."""
    if a is b or is_array(a) or is_array(b):
        return a is b
    ours, theirs = _ingredients(a), _ingredients(b)
    if not ours or not theirs:
        return same_static(a, b)
    if len(ours) != len(theirs) or depth > _CLOSURE_DEPTH:
        return False
    return all(_interchangeable(x, y, depth + 1) for x, y in zip(ours, theirs, strict=True))


def _ingredients(value: Any) -> list[Any]:
    """All that decides what a function or a partial does; nothing for any other value."""
    if type(value) is functools.partial:
        return [value.func, tuple(value.keywords), *value.args, *value.keywords.values()]
    if not isinstance(value, FunctionType):
        return []
    try:
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
    except ValueError:  # a variable that has no value yet
        return []
    defaults = *(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()
    return [id(value.__code__), id(value.__globals__), *defaults, *cells]


def _stacked(column: list[Any]) -> Any:
    if not is_numeric(column[0]):
        return column[0]
    arrays = [value if isinstance(value, jax.Array) else plain_numpy(value) for value in column]
    # NumPy compiles nothing, whereas XLA compiles again for each number of members.
    xp: Any = jnp if any(isinstance(array, jax.Array) for array in arrays) else np
    return jnp.asarray(xp.stack(arrays), _dtype(column[0]))


def unstack(tree: T) -> list[T]:
    """The trees along the leading axis that all the arrays of `tree` share. Traceable.

    Every member gets the static values, and the leaves that `stack` keeps once.
    """
    root = walk(tree)
    leaves = root.leaves()
    settings = _settings(root)
    arrays = [leaf for leaf in leaves if is_numeric(leaf.value) and leaf not in settings]
    if not arrays:
        raise LeafwiseValueError(
            "The tree holds no array, so it has no members.\nPass a tree such as stack returns."
        )
    for leaf in arrays:
        check_not_released(leaf.value, leaf.path)
        if not np.shape(leaf.value):
            raise LeafwiseValueError(
                f"{quoted(leaf.path)} is a single number, with no axis to unstack.\n"
                "Broadcast it to one value for each member, or make it static."
            )
        if len(leaf.value) != len(arrays[0].value):
            raise LeafwiseValueError(
                f"{quoted(leaf.path)} has {len(leaf.value)} members, but {quoted(arrays[0].path)} "
                f"has {len(arrays[0].value)}.\nGive every array the same leading axis."
            )
    count = len(arrays[0].value)
    columns = (leaf.value if is_array(leaf.value) else [leaf.value] * count for leaf in leaves)
    return [root.rebuild(row) for row in zip(*columns, strict=True)]
