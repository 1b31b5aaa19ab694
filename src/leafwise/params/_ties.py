"""Entries that follow other entries."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.errors import LeafwiseTypeError, LeafwiseValueError
from leafwise.params._bounds import real_constant
from leafwise.params._compact import MAX_LISTED, Mask, everywhere, mask_at
from leafwise.params._leaves import is_everything, on_device, put, take
from leafwise.params._reference import (
    Entries,
    Picked,
    Reference,
    Slot,
    at_positions,
    floating_dtype,
    whole,
)
from leafwise.params._rules import broadcasts, spread
from leafwise.params._values import ByValue
from leafwise.tree import (
    Node,
    conversion_factor,
    has_wildcard,
    in_unit,
    is_numeric,
    is_quantity,
    quoted,
    select,
)


@dataclass(frozen=True, eq=False, repr=False)
class Tie(ByValue):
    """Make one value follow another: `scale * (the value at path) + offset`.

    The result is converted to the unit of the tied leaf. `scale` and `offset` may be arrays or
    quantities. An offset without a unit is taken to be in the tied leaf's.
    """

    path: str
    scale: Any = 1
    offset: Any = 0

    def __post_init__(self) -> None:
        for name in ("scale", "offset"):
            value = real_constant(getattr(self, name), f"The {name} of the tie to {self.path!r}")
            object.__setattr__(self, name, value)


class Link(NamedTuple):
    """Entries of one leaf, and either the function or the flat linear map that sets them.

    Where a large leaf follows another entry for entry, with one scale and offset, both ends are
    `Picked` and those are held once. All other ends are `Entries`.

    Attributes:
        is_opaque: Whether the function cannot be traced, as when Python's `if` picks its branch.
            At other values it may then read a link that comes after it.
    """

    target: Entries | Picked
    function: Callable[[Any], Any] | None = None
    source: Entries | Picked | None = None
    scale: Any = None
    offset: Any = None
    is_opaque: bool = False

    @property
    def first(self) -> int:
        """The position of its first entry."""
        return 0 if isinstance(self.target, Picked) else self.target.positions.item(0)

    @property
    def size(self) -> int:
        """How many entries it sets."""
        target = self.target
        return math.prod(target.shape) if isinstance(target, Picked) else target.positions.size

    def mask(self, slot: Slot) -> Mask:
        """The compact mask of its entries."""
        if isinstance(self.target, Picked):
            return everywhere(slot.shape)
        return mask_at(slot.shape, self.target.positions)


def linear_link(
    slots: tuple[Slot, ...], target: Picked, source: Picked, scale: Any, offset: Any
) -> Link:
    """The link between as many entries on each side. Its terms are one number, or one for each."""
    scale, offset = terms = [np.array(term, float).ravel() for term in (scale, offset)]
    size = math.prod(target.shape)
    if size > MAX_LISTED and all((term == term[0]).all() for term in terms):
        ends = [whole(slots, end.leaf) for end in (target, source) if _is_whole(end)]
        if len(ends) == 2 and target.leaf != source.leaf:
            return Link(ends[0], None, ends[1], scale[:1].copy(), offset[:1].copy())
    sets, follows = (Entries(end.leaf, end.positions.ravel()) for end in (target, source))
    return Link(sets, None, follows, np.full(size, scale), np.full(size, offset))


def _is_whole(picked: Picked) -> bool:
    return not picked.indices or is_everything(picked.positions, math.prod(picked.leaf_shape))


def links_from(reference: Reference, root: Node, tied: Any) -> list[Link]:
    """The links that a `tied` argument asks for."""
    if not isinstance(tied, Mapping):
        raise LeafwiseTypeError(
            f"tied must map selectors to ties, such as {{'b.width': 'a.width'}}, but got {tied!r}."
        )
    links: list[Link] = []
    for selector, tie in tied.items():
        targets = reference.floating(root, selector, "tied")
        if not targets:
            raise LeafwiseValueError(
                f"{selector!r} holds no floating value to tie.\nWrite 1.0 rather than 1."
            )
        if isinstance(tie, str | Tie):
            tie = Tie(tie) if isinstance(tie, str) else tie
            sources = _sources(reference, root, tie.path, targets)
            pairs = zip(targets, sources, strict=True)
            linear = [_linear(reference.slots, target, source, tie) for target, source in pairs]
            # In {"lines[*].width": "lines[0].width"} the first width is the one that is shared.
            others = [link for link in map(_without_self, linear) if link.size]
            links += others or linear
        elif callable(tie):
            links += [Link(Entries(target.leaf, target.positions), tie) for target in targets]
        else:
            raise LeafwiseTypeError(
                f"{selector!r} is tied to {tie!r}.\nUse a path, a Tie or a function of the model. "
                "To hold it at a number, set it in the model and list it in fixed=."
            )
    return [link for link in links if link.size]


def _sources(reference: Reference, root: Node, path: str, targets: list[Picked]) -> list[Picked]:
    slots, matches = reference.slots, select(root, path)
    if has_wildcard(path) or len(matches) > 1 or matches[0].static:
        raise LeafwiseValueError(
            f"A tie must follow one array or number of the model, but {path!r} is a static field, "
            "or can name several values.\n"
            "Give a single path, or a function of the model."
        )
    node = matches[0].node.unwrapped
    if node.is_leaf:
        if not slots[node.start].kind.startswith(("int", "uint")):
            reference.check_floating(node.start, "followed by a tie")
        return [Picked(node.start, slots[node.start].shape, matches[0].indices)] * len(targets)
    inner = [leaf.start for leaf in node.leaves() if slots[leaf.start].dtype is not None]
    sources = inner * (len(targets) // max(len(inner), 1))
    endings = [slots[leaf].path.removeprefix(node.path) for leaf in sources]
    paths = [slots[target.leaf].path for target in targets]
    if len(sources) != len(targets) or not all(map(str.endswith, paths, endings)):
        raise LeafwiseValueError(
            f"{quoted(paths[0])} is tied to {path!r}, which is a container of other leaves.\n"
            "Tie a leaf to a leaf, or a container to one with the same fields."
        )
    return [whole(slots, leaf) for leaf in sources]


def _linear(slots: tuple[Slot, ...], target: Picked, source: Picked, tie: Tie) -> Link:
    slot, unit, scale = slots[target.leaf], slots[source.leaf].unit, tie.scale
    what = f"The tie of {quoted(slot.path)} to {tie.path!r}"
    _check_shape(source.shape, target.shape, what)
    if is_quantity(scale):
        scale, unit = scale.value, scale.unit if unit is None else unit * scale.unit
    scale = _term(scale, slot, target, f"{what}: its scale")
    scale = scale * conversion_factor(unit, slot.unit, what)
    what = f"The offset in the tie of {quoted(slot.path)}"
    offset = _term(in_unit(tie.offset, slot.unit, what), slot, target, what)
    if source.shape != target.shape:
        followed = np.broadcast_to(source.positions, target.shape).ravel()
        source = at_positions(slots, source.leaf, followed)
    return linear_link(slots, target, source, scale, offset)


def _term(value: Any, slot: Slot, target: Picked, what: str) -> Any:
    return spread(value, slot, target.positions, what) if np.ndim(value) else np.float64(value)


def _without_self(link: Link) -> Link:
    target, _, source, scale, offset, _ = link
    if source is None or source.leaf != target.leaf:
        return link
    keep = (target.positions != source.positions) | (scale != 1) | (offset != 0)
    target, source = (Entries(end.leaf, end.positions[keep]) for end in (target, source))
    return Link(target, None, source, scale[keep], offset[keep])


def _check_shape(shape: tuple[int, ...], target: tuple[int, ...], what: str) -> None:
    if not broadcasts(shape, target):
        raise LeafwiseValueError(
            f"{what} gives shape {shape}, but the tied entries have shape {target}.\n"
            "Tie them to one number, or to that shape."
        )


def follow(link: Link, reference: Reference, leaves: list[Any]) -> jax.Array:
    """The flat values that a link gives its entries."""
    if link.source is not None:
        path = reference.slots[link.source.leaf].path
        value = on_device(leaves[link.source.leaf], path)
        is_whole = isinstance(link.source, Picked)
        value = value.reshape(-1) if is_whole else take(value, link.source.positions)
        dtype = jnp.result_type(value, floating_dtype(leaves[link.target.leaf]))
        value = value if np.all(link.scale == 1) else value * link.scale.astype(dtype)
        value = value + link.offset.astype(dtype) if link.offset.any() else value
        return value
    assert link.function is not None
    slot = reference.slots[link.target.leaf]
    what = f"The function that sets {quoted(slot.path)}"
    try:
        value = in_unit(link.function(reference.structure.unflatten(leaves)), slot.unit, what)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise LeafwiseTypeError(
            f"{what} cannot be traced.\nWrite it with jax.numpy in place of NumPy or math, and "
            "with jnp.where in place of if."
        ) from error
    value = jnp.asarray(value) if isinstance(value, list | tuple) else value
    if not is_numeric(value) or jnp.iscomplexobj(value):
        raise LeafwiseTypeError(f"{what} returned {value!r}.\nReturn a real number or array.")
    _check_shape(np.shape(value), link.target.positions.shape, what)
    return jnp.broadcast_to(value, link.target.positions.shape).ravel()


def put_tied(
    leaves: list[Any], slots: tuple[Slot, ...], link: Link, values: jax.Array
) -> jax.Array:
    """The leaf of a link, with the values that `follow` gave."""
    leaf, slot = leaves[link.target.leaf], slots[link.target.leaf]
    if isinstance(link.target, Picked):
        return values.astype(floating_dtype(leaf)).reshape(slot.shape)
    return put(leaf, slot, link.target.positions, values)
