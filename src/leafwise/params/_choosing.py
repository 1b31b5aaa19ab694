"""Three ways to say what is free: selectors, a function that picks leaves, and a tree of masks."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from leafwise.errors import LeafwiseError, LeafwiseTypeError, LeafwiseValueError
from leafwise.params._reference import Picked, Reference, whole
from leafwise.params._rules import Rules, broadcasts
from leafwise.tree import Node, join, layer_settings, quoted, walk


def _rules(reference: Reference, chosen: Iterable[tuple[Picked, Any]]) -> dict[int, Rules]:
    rules: dict[int, Rules] = {}
    for picked, constraint in chosen:
        slot = reference.slots[picked.leaf]
        freed = (rules.get(picked.leaf) or Rules.blank(slot)).switched(picked.mask(), free=True)
        rules[picked.leaf] = freed.constrained(slot, picked, constraint)
    return rules


def _listed(selectors: object) -> Iterable[Any]:
    if isinstance(selectors, str) or not isinstance(selectors, Iterable):
        return [selectors]
    return list(selectors)


def by_selectors(reference: Reference, root: Node, free: object) -> dict[int, Rules]:
    """Rules from a selector, a list of them, or a mapping from selector to constraint."""
    if free is None:
        raise LeafwiseTypeError(
            "free is None.\nLeave free out to free every floating value, or pass [] to free none."
        )
    pairs = free.items() if isinstance(free, Mapping) else [(s, None) for s in _listed(free)]
    chosen = []
    for selector, constraint in pairs:
        found = reference.floating(root, selector, "free")
        if not found and selector != "**":
            reference.refuse_unfloating(root, selector)
        chosen += [(picked, constraint) for picked in found]
    return _rules(reference, chosen)


def switched(
    rules: Mapping[int, Rules], reference: Reference, root: Node, selectors: Any, *, free: bool
) -> dict[int, Rules]:
    """A copy of the rules with some entries freed or fixed."""
    changed = dict(rules)
    for selector in _listed(selectors):
        for picked in reference.floating(root, selector, "free" if free else "fixed"):
            if free or picked.leaf in changed:
                old = changed.get(picked.leaf) or Rules.blank(reference.slots[picked.leaf])
                changed[picked.leaf] = old.switched(picked.mask(), free=free)
    return changed


class _Marker:
    """Stands for a leaf by position, since one array may sit at several paths."""

    def __init__(self, leaf: int) -> None:
        self.leaf = leaf


def by_where(
    reference: Reference, where: Callable[[Any], Any], transforms: Any
) -> dict[int, Rules]:
    """Rules from a function that picks leaves."""
    advice = (
        "Return leaves of the model as they are, as in lambda m: (m.a, m.b). "
        "For single entries use a selector such as 'a[0]'."
    )
    try:
        picked = where(reference.structure.unflatten(map(_Marker, range(len(reference.slots)))))
    except (AttributeError, LookupError, TypeError) as error:
        if isinstance(error, LeafwiseError):
            raise
        raise LeafwiseTypeError(f"where could not pick a leaf: {error!r}.\n{advice}") from error
    items = list(picked) if type(picked) in (tuple, list) else [picked]
    chosen = []
    for item, constraint in _paired(items, transforms):
        node = walk(item).unwrapped
        markers = [leaf.value for leaf in node.leaves()]
        settings = {leaf.value for leaf in layer_settings(node)}
        if not markers or not all(isinstance(marker, _Marker) for marker in markers):
            raise LeafwiseTypeError(f"where returned {item!r}, which is not a leaf.\n{advice}")
        if node.is_leaf:
            reference.check_floating(node.value.leaf, "free")
        weights = (marker.leaf for marker in markers if marker not in settings)
        floating = (leaf for leaf in weights if reference.slots[leaf].dtype is not None)
        chosen += [(whole(reference.slots, leaf), constraint) for leaf in floating]
    return _rules(reference, chosen)


def by_filter(reference: Reference, root: Node, spec: Any, transforms: Any) -> dict[int, Rules]:
    """Rules from a tree of bools and boolean arrays."""
    return _rules(reference, _paired(list(_marked(reference, root, walk(spec))), transforms))


def _marked(reference: Reference, node: Node, spec: Node) -> Iterator[Picked]:
    node, spec = node.unwrapped, spec.unwrapped
    if spec.value is None:
        return
    if not spec.is_leaf:
        for step in sorted(node.children.keys() ^ spec.children.keys()):
            raise LeafwiseValueError(
                f"free_spec and the model differ at {quoted(join(node.path, step))}.\n"
                "Start from jax.tree.map(lambda _: False, model)."
            )
        for step, child in node.children.items():
            yield from _marked(reference, child, spec.children[step])
        return
    mask = np.asarray(spec.value)
    shape = reference.slots[node.start].shape if node.is_leaf else ()
    if mask.dtype != bool or not broadcasts(mask.shape, shape):
        raise LeafwiseValueError(
            f"free_spec holds {mask.dtype} of shape {mask.shape} at {quoted(node.path)}.\n"
            f"Use a bool, or a boolean array of shape {shape}."
        )
    if not mask.any():
        return
    if node.is_leaf:
        reference.check_floating(node.start, "free")
    settings = layer_settings(node)
    for leaf in node.leaves():
        if reference.slots[leaf.start].dtype is not None and leaf not in settings:
            indices = () if mask.all() else ((np.broadcast_to(mask, shape),),)
            yield Picked(leaf.start, reference.slots[leaf.start].shape, indices)


def _paired(items: Sequence[Any], transforms: Any) -> Iterable[tuple[Any, Any]]:
    transforms = [None] * len(items) if transforms is None else list(_listed(transforms))
    if len(transforms) != len(items):
        raise LeafwiseValueError(
            f"There are {len(transforms)} transforms for {len(items)} free leaves.\n"
            "Give one for each, with None for no constraint."
        )
    return zip(items, transforms, strict=True)
