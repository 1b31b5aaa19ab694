"""Like trees as one tree with a leading axis, and back."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.errors import LeafwiseError, LeafwiseTypeError, LeafwiseValueError
from leafwise.tree._arrays import (
    check_not_narrowed,
    check_not_released,
    is_array,
    is_numeric,
    kind_name,
    plain_numpy,
)
from leafwise.tree._diff import Difference, compare
from leafwise.tree._meaning import is_instance, meaning_of
from leafwise.tree._statics import same_static
from leafwise.tree._walk import Node, quoted, walk

T = TypeVar("T")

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
    columns = ([member[path] for member in members] for path in members[0])
    return cast(T, roots[0].rebuild([_stacked(column) for column in columns]))


def _fix(difference: Difference) -> str:
    for side in (difference.left, difference.right) if difference.kind == "value" else ():
        if meaning := meaning_of(side):
            return meaning.fix
        if hasattr(side, "to_numpy"):
            return "Only arrays and numbers can vary among members. Convert it with .to_numpy()."
    if difference.kind == "static" and is_instance(difference.left, "astropy.units", "UnitBase"):
        return "Convert the members to one unit."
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
        if is_numeric(a) or is_numeric(b) or not same_static(a, b):
            yield Difference(left.path, "value", a, b)
    elif np.shape(a) != np.shape(b):
        yield Difference(left.path, "shape", np.shape(a), np.shape(b))
    elif _dtype(a) != _dtype(b):
        yield Difference(left.path, "dtype", _dtype(a), _dtype(b))


def _stacked(column: list[Any]) -> Any:
    if not is_numeric(column[0]):
        return column[0]
    arrays = [value if isinstance(value, jax.Array) else plain_numpy(value) for value in column]
    # NumPy compiles nothing, whereas XLA compiles again for each number of members.
    xp: Any = jnp if any(isinstance(array, jax.Array) for array in arrays) else np
    return jnp.asarray(xp.stack(arrays), _dtype(column[0]))


def unstack(tree: T) -> list[T]:
    """The trees along the leading axis that all the arrays of `tree` share. Traceable.

    Every member gets the static values, and the leaves that are not numbers.
    """
    root = walk(tree)
    leaves = root.leaves()
    arrays = [leaf for leaf in leaves if is_numeric(leaf.value)]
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
