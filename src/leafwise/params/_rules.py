"""Which entries of a leaf are free, and what constrains each."""

import dataclasses
import math
from collections.abc import Hashable
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.typing import NDArray

from leafwise.errors import LeafwiseTypeError, LeafwiseValueError
from leafwise.params._bijectors import AbstractBijector, Exp, Identity, Sigmoid, Softplus
from leafwise.params._bounds import Bounds
from leafwise.params._compact import (
    Mask,
    Shape,
    compact,
    compact_key,
    count,
    everywhere,
    first_marked,
    flat,
    value_at,
    within,
)
from leafwise.params._reference import Picked, Slot
from leafwise.params._values import value_key
from leafwise.tree import entry_name, in_unit, quoted

Constraint = AbstractBijector | Bounds


@dataclasses.dataclass(frozen=True, eq=False)
class Family:
    """A constraint apart from its limits, so that all the entries of a family transform at once.

    Attributes:
        coordinates: The shape of the coordinates, if it takes a whole leaf.
    """

    constraint: Constraint
    coordinates: tuple[int, ...] | None = None

    @property
    def key(self) -> Hashable:
        return value_key(self.constraint), self.coordinates

    def __reduce__(self) -> tuple[Any, ...]:
        return shared_family, (self.constraint, self.coordinates)


UNCONSTRAINED, BOX, INTERVAL = Family(Identity()), Family(Bounds()), Family(Sigmoid())


def shared_family(constraint: Constraint, coordinates: tuple[int, ...] | None) -> Family:
    """A family from its parts. `BOX` and `INTERVAL` are told by identity, so a copy is itself."""
    shared: dict[type, Family] = {Bounds: BOX, Sigmoid: INTERVAL}
    return shared.get(type(constraint)) or Family(constraint, coordinates)


class Given(NamedTuple):
    """The entries of a leaf that are under one family, and their limits, as compact arrays.

    The limits are in the leaf's unit, and infinite where there are none.
    """

    family: Family
    mask: Mask
    lower: NDArray[np.float64]
    upper: NDArray[np.float64]


@dataclasses.dataclass(frozen=True, eq=False)
class Rules:
    """The entries of one leaf that are free, and the constraints on its entries, free or not.

    Attributes:
        mask: The free entries, as a compact array.
        given: In the order of their first entries.
    """

    shape: Shape
    mask: Mask
    given: tuple[Given, ...] = ()

    @classmethod
    def blank(cls, slot: Slot) -> "Rules":
        return cls(slot.shape, everywhere(slot.shape, False))

    def __getstate__(self) -> dict[str, Any]:
        return {"shape": self.shape, "mask": self.mask, "given": self.given}

    def switched(self, mask: Mask, *, free: bool) -> "Rules":
        """A copy with these entries freed or fixed."""
        changed = self.mask | mask if free else self.mask & ~mask
        return Rules(self.shape, compact(changed, self.shape), self.given)

    def constrained(self, slot: Slot, picked: Picked, constraint: Constraint | None) -> "Rules":
        """A copy with these entries under a constraint. None yields to any other."""
        if constraint is None:
            return self
        family, mask = _family(constraint, slot), picked.mask()
        new = Given(family, mask, *_limits(constraint, slot, picked, mask))
        if family.coordinates is not None and slot.size and not mask.all():
            raise partly_free(slot, family)
        for old in self.given:
            clash = old.mask & mask
            if old.family.key == family.key and clash.any():
                clash = clash & ((old.lower != new.lower) | (old.upper != new.upper))
            if clash.any():
                position = first_marked(clash, slot.shape)
                raise LeafwiseValueError(
                    f"{quoted(entry_name(slot.path, slot.shape, position))} is given two different "
                    f"constraints, {self.describe(position)} and {constraint!r}.\n"
                    "Narrow the selectors so that only one applies."
                )
        return self._with(new)

    def _with(self, new: Given) -> "Rules":
        family, mask, lower, upper = new
        if not mask.any():
            return self
        others = []
        for old in self.given:
            if old.family.key != family.key:
                others.append(old)
                continue
            lower, upper = (
                ours if np.array_equal(ours, theirs) else np.where(mask, ours, theirs)
                for ours, theirs in ((lower, old.lower), (upper, old.upper))
            )
            mask = compact(mask | old.mask, self.shape)
        new = Given(family, mask, within(lower, mask, self.shape), within(upper, mask, self.shape))
        given = sorted([*others, new], key=lambda g: first_marked(g.mask, self.shape))
        return Rules(self.shape, self.mask, tuple(given))

    @property
    def says_anything(self) -> bool:
        return bool(self.given or self.mask.any())

    @property
    def whole_leaf(self) -> Family | None:
        """The family that takes the whole leaf, if there is one."""
        return next((g.family for g in self.given if g.family.coordinates is not None), None)

    @property
    def coordinates(self) -> int:
        """How many coordinates the free entries have, if there are any."""
        shape = family.coordinates if (family := self.whole_leaf) else None
        return count(self.mask, self.shape) if shape is None else math.prod(shape)

    def key(self) -> Hashable:
        return compact_key(self.mask), *(
            (g.family.key, *map(compact_key, g[1:])) for g in self.given
        )

    def at(self, position: int) -> tuple[Family, float, float]:
        """The family and limits of one entry."""
        for family, *arrays in self.given:
            is_under, lower, upper = (value_at(a, self.shape, position) for a in arrays)
            if is_under:
                return family, lower, upper
        return UNCONSTRAINED, -np.inf, np.inf

    def describe(self, position: int) -> str:
        """The constraint on one entry, as it would be written."""
        family, lower, upper = self.at(position)
        if family not in (BOX, INTERVAL):
            return repr(family.constraint)
        return f"{type(family.constraint).__name__}({lower:.15g}, {upper:.15g})"

    # The same entry by entry, in C order. Only the vector needs them, and they are large.

    @property
    def families(self) -> list[Family]:
        return [UNCONSTRAINED, *(given.family for given in self.given)]

    @cached_property
    def free(self) -> Mask:
        return flat(self.mask, self.shape)

    @cached_property
    def which(self) -> NDArray[np.int32]:
        """Each entry's place in `families`. Place 0 means that no constraint was given."""
        which = np.zeros(self.shape, np.int32)
        for place, given in enumerate(self.given, 1):
            np.copyto(which, place, where=given.mask)
        return which.ravel()

    @cached_property
    def limits(self) -> NDArray[np.float64]:
        """Each entry's lower and upper limit, as two rows."""
        limits = np.repeat([[-np.inf], [np.inf]], math.prod(self.shape), axis=1)
        for given in self.given:
            for row, limit in zip(limits, (given.lower, given.upper), strict=True):
                np.copyto(row.reshape(self.shape), limit, where=given.mask)
        return limits


def partly_free(slot: Slot, family: Family) -> LeafwiseValueError:
    """The error for a whole-leaf constraint on part of a leaf."""
    return LeafwiseValueError(
        f"{family.constraint!r} takes the whole of {quoted(slot.path)}, but only some of its "
        "entries are free.\nFree or fix it whole, or hold the other entries in another leaf."
    )


def _family(constraint: Any, slot: Slot) -> Family:
    if isinstance(constraint, Bounds):
        return BOX
    if not isinstance(constraint, AbstractBijector):
        fix = "Use None, Bounds(lower, upper), or a bijector such as Exp()."
        if isinstance(constraint, type):
            fix = f"Pass an instance: {constraint.__name__}()."
        raise LeafwiseTypeError(
            f"{quoted(slot.path)} is given {constraint!r}, which is not a constraint.\n{fix}"
        )
    if type(constraint) is Sigmoid:
        return INTERVAL
    if type(constraint) in (Identity, Exp, Softplus):
        return Family(constraint)
    # A bijector that holds arrays turns one number into several, so it too needs a whole leaf.
    scalar = jax.ShapeDtypeStruct((), slot.dtype)
    if constraint.per_element and not jax.eval_shape(lambda x: constraint.forward(x), scalar).shape:
        return Family(constraint)
    try:
        leaf = jax.ShapeDtypeStruct(slot.shape, slot.dtype)
        coordinates = jax.eval_shape(lambda y: constraint.inverse(y), leaf)
        shape = jax.eval_shape(lambda x: constraint.forward(x), coordinates).shape
    except (IndexError, TypeError, ValueError):
        shape = None
    if shape != slot.shape:
        needs = f" It must be {constraint._domain}." if constraint._domain else ""
        raise LeafwiseValueError(
            f"{quoted(slot.path)} has shape {slot.shape}, which {constraint!r} cannot take.{needs}"
            "\nHold all the values that it constrains in one array."
        )
    return Family(constraint, coordinates.shape)


def _limits(
    constraint: Constraint, slot: Slot, picked: Picked, mask: Mask
) -> list[NDArray[np.float64]]:
    if isinstance(constraint, Bounds):
        given = constraint.lower, constraint.upper
    elif type(constraint) is Sigmoid:
        given = constraint.lo, constraint.hi
    else:
        given = (0.0 if type(constraint) in (Exp, Softplus) else -np.inf), np.inf
    what = f"A limit of {quoted(slot.path)}"
    limits = [_placed(in_unit(x, slot.unit, what), slot, picked, what) for x in given]
    # With x64 off, a leaf that JAX holds in float32 may yet be fitted in float64.
    if jax.enable_x64.value or slot.dtype != np.float32:
        with np.errstate(over="ignore"):
            limits = [limit.astype(slot.dtype).astype(float) for limit in limits]
    if np.any(mask & ~(limits[0] < limits[1])):
        raise _no_room(repr(constraint), slot)
    return limits


def rounded_limits(limits: NDArray[np.float64], slot: Slot) -> NDArray[np.float64]:
    """Rows of lower and upper limits, as the dtype of their leaf holds them."""
    with np.errstate(over="ignore"):
        rounded = limits.astype(slot.dtype).astype(float)
    if np.any(rounded[0] >= rounded[1]):
        raise _no_room("The constraint", slot)
    return rounded


def _no_room(constraint: str, slot: Slot) -> LeafwiseValueError:
    return LeafwiseValueError(
        f"{constraint} allows no value of {quoted(slot.path)}: in its unit and in {slot.dtype}, "
        "the lower limit is not below the upper.\n"
        "Swap or widen the limits, or use fixed= to hold a value."
    )


def _placed(value: Any, slot: Slot, picked: Picked, what: str) -> NDArray[np.float64]:
    """An array shaped like the picked entries or like their leaf, as one that fits the leaf."""
    value = np.asarray(value, float)
    if broadcasts(value.shape, picked.shape):
        if value.size == 1:
            return compact(value.item(), slot.shape)
        if not picked.indices:
            return compact(value, slot.shape)
    placed, positions = np.zeros(slot.shape), picked.positions
    placed.flat[positions.ravel()] = spread(value, slot, positions, what)
    return placed


def spread(value: Any, slot: Slot, positions: NDArray[np.intp], what: str) -> NDArray[np.float64]:
    """A number for each position, from an array shaped like the positions or like their leaf."""
    value = np.asarray(value, float)
    if broadcasts(value.shape, positions.shape):
        return np.broadcast_to(value, positions.shape).ravel()
    if broadcasts(value.shape, slot.shape):
        return np.broadcast_to(value, slot.shape).ravel()[positions.ravel()]
    raise LeafwiseValueError(
        f"{what} has shape {value.shape}, but the selected entries have shape {positions.shape}.\n"
        "Pass one number, or that shape."
    )


def broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """Whether an array of `shape` broadcasts to `target`."""
    sizes = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, full) for size, full in sizes)
