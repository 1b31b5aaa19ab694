"""Read and change a tree by path."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.errors import LeafwiseTypeError, LeafwiseValueError
from leafwise.tree._arrays import plain_numpy
from leafwise.tree._classes import class_info
from leafwise.tree._meaning import astropy_unit, is_instance
from leafwise.tree._select import Match, has_wildcard, match_path, select
from leafwise.tree._statics import check_static, same_static
from leafwise.tree._syntax import parse
from leafwise.tree._walk import Node, quoted, walk
from leafwise.tree._wrappers import in_unit, is_wrapper

T = TypeVar("T")


def paths(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> list[str]:
    """The path of every leaf, in leaf order. A bare leaf has the path `""`."""
    if is_leaf is not None and not callable(is_leaf):
        names = re.findall(r"[^\W\d]\w*", str(is_leaf)) or ["width"]
        raise LeafwiseTypeError(
            f"The second argument of paths is is_leaf, a function, but got {is_leaf!r}.\n"
            "To list only some paths, filter them: "
            f"[p for p in leafwise.paths(tree) if {names[-1]!r} in p]."
        )
    return [leaf.path for leaf in walk(tree, is_leaf).leaves()]


def get(tree: Any, path: str) -> Any:
    """The value at `path`: a leaf, part of an array, a container or a static field.

    A quantity comes back with its unit, and a Flax NNX variable as the variable.
    """
    matches = select(walk(tree), path)
    if has_wildcard(path) or len(matches) > 1 or _slices_a_sequence(path, matches[0]):
        raise LeafwiseValueError(
            f"{path!r} can name several values, and get returns one.\n"
            f"Pass a single path, such as {quoted(match_path(matches[0]))}."
        )
    node, indices, static = matches[0]
    if static is not None:
        return getattr(node.value, static)
    value = node.value
    for index in indices:
        value = value[tuple(np.asarray(i) if isinstance(i, list) else i for i in index)]
    return value


def _slices_a_sequence(path: str, match: Match) -> bool:
    steps = parse(path)[: -len(match.indices) or None]
    return any(type(part) is not int for step in steps for part in step.as_index or ())


def replace(tree: T, changes: Mapping[str, Any]) -> T:
    """A copy of `tree` with some values changed, as in `replace(model, {"line.width": 2.0})`.

    A selector may name leaves, entries of leaves, containers, or static fields. Changes to one leaf
    apply in order. A bare number given for a quantity is in that quantity's unit, and an Astropy
    quantity is converted to it. Like every rebuild in JAX, this does not run `__init__`.
    """
    if not isinstance(changes, Mapping):
        raise LeafwiseTypeError(
            f"replace takes a mapping such as {{'width': 2.0}}, but got {type(changes).__name__}."
        )
    root = walk(tree)
    edits: dict[Node, list[tuple[Match, Any]]] = defaultdict(list)
    for selector, value in changes.items():
        for match in select(root, selector):
            target = match.node
            if match.indices or match.static or not is_wrapper(value):
                target = target.unwrapped
            edits[target].append((match, value))
    return cast(T, _edited(root, edits))


def _edited(node: Node, edits: dict[Node, list[tuple[Match, Any]]]) -> Any:
    own = edits.get(node, [])
    if node.is_leaf:
        value = node.value
        for match, new in own:
            if match.indices:
                value = _set_entries(value, match, new)
            elif node.unit is not None:
                value = in_unit(new, node.unit, f"The new value of {quoted(node.path)}")
            else:
                value = new
        return value
    whole = [new for match, new in own if match.static is None]
    if whole:
        inner = [m for below in node.nodes() for m, _ in edits.get(below, [])]
        inner = [m for m in inner if m.node is not node or m.static]
        if inner:
            raise LeafwiseValueError(
                f"{quoted(node.path)} is replaced whole, so the change to "
                f"{quoted(match_path(inner[0]))} would be lost.\nMake the changes in two calls."
            )
        return whole[-1]
    value = node.layout.unflatten([_edited(child, edits) for child in node.children.values()])
    for match, new in own:
        check_static(new, f"The static field {quoted(match_path(match))}")
        value = _with_static(value, match, new)
    return value


def _with_static(obj: Any, match: Match, new: Any) -> Any:
    name = str(match.static)
    if info := class_info(type(obj)):
        traced, static, _ = info.split(obj)
        return info.build(traced, static | {name: new})
    changed = copy.copy(obj)
    object.__setattr__(changed, name, new)
    leaves, structure = jax.tree.flatten(changed)
    rebuilt = jax.tree.unflatten(structure, leaves)
    if not (hasattr(rebuilt, name) and same_static(getattr(rebuilt, name), new)):
        kind = type(obj).__name__
        raise LeafwiseValueError(
            f"{quoted(match_path(match))} cannot be replaced: a {kind} loses it when JAX rebuilds "
            f"it.\nRegister {kind} with {name!r} among its static fields."
        )
    return rebuilt


def _set_entries(old: Any, match: Match, new: Any) -> Any:
    leaf = match.node.unwrapped
    unit = astropy_unit(old) if leaf.unit is None else leaf.unit
    new = in_unit(new, unit, f"The new value of {quoted(leaf.path)}")
    on_device = isinstance(old, jax.Array) or isinstance(new, jax.core.Tracer)
    mask = None
    if np.ma.is_masked(new) and isinstance(old, np.ma.MaskedArray):
        new, mask = np.asarray(new), np.ma.getmaskarray(new)
    new = new if isinstance(new, jax.Array) else plain_numpy(new)
    entries, dtype = match.entries(), np.result_type(old.dtype if hasattr(old, "dtype") else old)
    if _kind_rank(new.dtype) > _kind_rank(dtype):
        raise LeafwiseTypeError(
            f"{quoted(leaf.path)} holds {dtype}, which cannot keep a {new.dtype} value.\n"
            "Cast the value, or replace the whole leaf."
        )
    if isinstance(new, np.ndarray) and dtype.kind in "iu" and np.any(new.astype(dtype) != new):
        raise LeafwiseValueError(
            f"{quoted(leaf.path)} holds {dtype}, in which the new value does not fit.\n"
            "Replace the whole leaf with one of a wider dtype."
        )
    try:
        new = (jnp if on_device else np).broadcast_to(new, entries.shape)
    except ValueError:
        raise LeafwiseValueError(
            f"The entries chosen in {quoted(leaf.path)} have shape {entries.shape}, but the new "
            f"value has shape {new.shape}.\nPass one number, or that shape."
        ) from None
    if on_device:
        return jnp.ravel(old).at[entries].set(new.astype(dtype)).reshape(np.shape(old))
    changed = np.array(old, order="C", subok=True)
    if isinstance(changed, np.ma.MaskedArray):
        changed.mask = np.ma.getmaskarray(changed)  # one for each entry, which views then share
    if mask is not None:
        new = np.ma.array(new, mask=np.broadcast_to(mask, entries.shape))
    if is_instance(old, "astropy.units", "Quantity"):
        new = new << unit
    changed.reshape(-1)[entries] = new
    return changed


def _kind_rank(dtype: Any) -> int:
    kinds: tuple[Any, ...] = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
    return next((i for i, kind in enumerate(kinds) if jnp.issubdtype(dtype, kind)), len(kinds))
