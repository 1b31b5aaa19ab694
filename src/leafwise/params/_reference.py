"""What a parameterization remembers of its model: structure, shapes and units, but no values."""

import copy
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from leafwise.errors import LeafwiseTypeError, LeafwiseValueError
from leafwise.params._compact import Mask, Shape, compact, everywhere, mask_at
from leafwise.tree import (
    Indices,
    Node,
    compare,
    ends_in_wildcard,
    has_wildcard,
    is_array,
    is_numeric,
    kind_name,
    layer_settings,
    match_path,
    picked_positions,
    picked_shape,
    quoted,
    select,
    walk,
)


class Slot(NamedTuple):
    """One leaf. `dtype` is None unless it is floating, and `kind` then says what it is."""

    path: str
    shape: tuple[int, ...]
    dtype: Any
    unit: Any
    kind: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Entries(NamedTuple):
    """Some entries of one leaf: their C-order positions, in the shape they were picked."""

    leaf: int
    positions: NDArray[np.intp]


@dataclass(frozen=True)
class Picked:
    """Some entries of one leaf, held as the indices that pick them. None picks the whole leaf.

    It reads as `Entries` do, but lists its positions only when asked.
    """

    leaf: int
    leaf_shape: Shape
    indices: Indices = ()

    @property
    def shape(self) -> Shape:
        return picked_shape(self.leaf_shape, self.indices)

    @property
    def positions(self) -> NDArray[np.intp]:
        return picked_positions(self.leaf_shape, self.indices)

    def __iter__(self) -> Iterator[Any]:
        return iter((self.leaf, self.positions))

    def mask(self) -> Mask:
        """The compact mask of these entries."""
        if not self.indices or 0 in self.leaf_shape:
            return everywhere(self.leaf_shape)
        if len(self.indices) > 1:
            return mask_at(self.leaf_shape, self.positions)
        mask = np.zeros(self.leaf_shape, bool)
        mask[self.indices[0]] = True
        return compact(mask, self.leaf_shape)


def floating_dtype(value: Any) -> Any:
    """The dtype in which JAX holds a real floating leaf; None for any other leaf."""
    if is_array(value) or isinstance(value, jax.ShapeDtypeStruct):
        if not jnp.issubdtype(value.dtype, jnp.floating):
            return None
        return np.dtype(jax.dtypes.canonicalize_dtype(value.dtype.newbyteorder("=")))
    return np.dtype(jax.dtypes.canonicalize_dtype(float)) if isinstance(value, float) else None


def _slot(leaf: Node) -> Slot:
    dtype = floating_dtype(leaf.value)
    shape = np.shape(leaf.value) if dtype is not None or is_numeric(leaf.value) else ()
    kind = kind_name(leaf.value) if dtype is None else ""
    return Slot(leaf.path, shape, dtype, leaf.unit, kind)


def whole(slots: tuple[Slot, ...], leaf: int) -> Picked:
    """Every entry of a leaf."""
    return Picked(leaf, slots[leaf].shape)


def at_positions(slots: tuple[Slot, ...], leaf: int, positions: NDArray[np.intp]) -> Picked:
    """The entries of a leaf at these C-order positions, as a flat list."""
    shape = slots[leaf].shape
    if not shape:
        return Picked(leaf, shape, ((np.newaxis,), (positions,)))
    return Picked(leaf, shape, (np.unravel_index(positions, shape),))


class Reference(NamedTuple):
    """The structure of a model and a slot for each of its leaves."""

    structure: Any
    slots: tuple[Slot, ...]

    @classmethod
    def of(cls, root: Node) -> "Reference":
        return cls(jax.tree.structure(root.value), tuple(map(_slot, root.leaves())))

    def __reduce__(self) -> tuple[Any, ...]:
        if copy.deepcopy(self.structure) == self.structure:
            return Reference, tuple(self)
        # A structure may hold a marker that is told by identity, as Equinox's and so unxt's do.
        # Their objects do not, and flattening a copied one puts the real marker back.
        return _from_blank, (self.blank(), self.slots)

    def blank(self) -> Any:
        """The model with 0.0 for every leaf, which any class will hold where it held a real one."""
        return self.structure.unflatten([0.0] * len(self.slots))

    def skeleton(self) -> Node:
        """A tree of shapes, on which selectors find what they found on the model."""
        shapes = [jax.ShapeDtypeStruct(slot.shape, np.float32) for slot in self.slots]
        return walk(self.structure.unflatten(shapes))

    def floating(self, root: Node, selector: str, use: str) -> list[Picked]:
        """The floating entries that a selector names. `use` says what they are to be.

        A layer's setting, such as a dropout rate, is freed only by its own name.
        """
        found = []
        swept = layer_settings(root) if use == "free" and ends_in_wildcard(selector) else set()
        for match in select(root, selector):
            node = match.node.unwrapped
            outright = not has_wildcard(selector) and use != "fixed"
            if match.static is not None:
                if outright:
                    raise LeafwiseTypeError(
                        f"{quoted(match_path(match))} is static, so it cannot be {use}.\n"
                        "Make it a traced floating field."
                    )
                continue
            if node.is_leaf and outright:
                self.check_floating(node.start, use)
            skipped = swept or (layer_settings(node) if use == "free" else swept)
            found += [
                Picked(leaf.start, self.slots[leaf.start].shape, match.indices)
                for leaf in node.leaves()
                if self.slots[leaf.start].dtype is not None and leaf not in skipped
            ]
        return found

    def refuse_unfloating(self, root: Node, selector: str) -> None:
        """Refuse a selector that frees nothing because all it names are integers or the like."""
        for match in select(root, selector):
            for leaf in () if match.static else match.node.leaves():
                self.check_floating(leaf.start, "free")

    def check_floating(self, leaf: int, use: str) -> None:
        """Refuse a leaf that cannot vary smoothly."""
        slot = self.slots[leaf]
        if slot.dtype is not None:
            return
        fix = "Leave it out of the selection."
        if slot.kind in ("Series", "DataFrame", "DataArray"):
            fix = "Convert it with .to_numpy(), or leave it out of the selection."
        elif slot.kind == "Quantity":
            fix = "Hold plain numbers or an unxt.Quantity, or leave it out of the selection."
        elif slot.kind.startswith(("int", "uint")):
            fix = "Write it as a float: 1.0 rather than 1, or .astype(float)."
        elif "complex" in slot.kind:
            fix = "Hold its real and imaginary parts as two leaves."
        raise LeafwiseTypeError(
            f"{quoted(slot.path)} is of type {slot.kind}, and only real floating values can be "
            f"{use}.\n{fix}"
        )

    def leaves(self, model: Any, used: Iterable[int]) -> list[Any]:
        """The leaves of a model like the reference. Those in `used` must also keep their shapes."""
        root = walk(model)
        leaves, structure = jax.tree.flatten(model)
        if structure != self.structure:
            differences = compare(self.skeleton(), root, lambda *_: ())
            # The skeleton's stand-ins are nothing that the user made.
            found = [
                str(d).replace("structure ShapeDtypeStruct", "structure leaf") for d in differences
            ]
            raise LeafwiseValueError(
                "This model differs from the one the Parameterization was built on: "
                f"{'; '.join(found[:10])}.\nBuild a Parameterization for this model."
            )
        for leaf in used:
            slot, value = self.slots[leaf], leaves[leaf]
            if slot.dtype is not None and floating_dtype(value) is None:
                Reference.of(root).check_floating(leaf, "free or tied")
            if np.shape(value) != slot.shape:
                raise LeafwiseValueError(
                    f"{quoted(slot.path)} has shape {np.shape(value)}, but the Parameterization "
                    f"was built for shape {slot.shape}.\nBuild one for this model. For many "
                    "models at once, use jax.vmap, or in_axes in a fit."
                )
        return leaves


def _from_blank(model: Any, slots: tuple[Slot, ...]) -> Reference:
    return Reference(jax.tree.structure(model), slots)
