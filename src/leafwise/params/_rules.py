"""Which entries of a leaf are free, and what constrains each."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from leafwise.errors import LeafwiseTypeError, LeafwiseValueError
from leafwise.params._bijectors import AbstractBijector, Exp, Identity, Sigmoid, Softplus
from leafwise.params._bounds import Bounds
from leafwise.params._reference import Slot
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


@dataclasses.dataclass
class Rules:
    """Flat arrays over the entries of one leaf. Changed only while a selection is being built.

    Attributes:
        which: Each entry's place in `families`. Place 0 means that no constraint was given.
        limits: Lower and upper, in the leaf's unit; infinite where there are none.
    """

    free: NDArray[np.bool_]
    which: NDArray[np.int32]
    limits: NDArray[np.float64]
    families: list[Family]

    @classmethod
    def blank(cls, size: int) -> "Rules":
        limits = np.repeat([[-np.inf], [np.inf]], size, axis=1)
        return cls(np.zeros(size, bool), np.zeros(size, np.int32), limits, [UNCONSTRAINED])

    def with_free(self, free: NDArray[np.bool_]) -> "Rules":
        return dataclasses.replace(self, free=free)

    def constrained(self) -> list[tuple[Family, NDArray[np.intp]]]:
        """Each family that was given, with its positions, in the order of their first entries."""
        found = [(f, np.flatnonzero(self.which == i)) for i, f in enumerate(self.families) if i]
        return sorted((pair for pair in found if pair[1].size), key=lambda pair: pair[1][0])

    def key(self) -> Hashable:
        given = tuple(
            (family.key, at.tobytes(), self.limits[:, at].tobytes())
            for family, at in self.constrained()
        )
        return (self.free.tobytes(), given) if given or self.free.any() else None

    def constrain(self, slot: Slot, positions: NDArray[np.intp], constraint: Any) -> None:
        """Put entries under a constraint. None yields to any other."""
        if constraint is None:
            return
        family = _family(constraint, slot)
        limits = _limits(constraint, slot, positions)
        at = positions.ravel()
        if family.coordinates is not None and np.unique(at).size < slot.size:
            raise partly_free(slot, family)
        keys = [known.key for known in self.families[1:]]
        if family.key not in keys:
            keys.append(family.key)
            self.families.append(family)
        place = keys.index(family.key) + 1
        differs = (self.which[at] != place) | (self.limits[:, at] != limits).any(axis=0)
        for position in at[differs & (self.which[at] > 0)][:1]:
            raise LeafwiseValueError(
                f"{quoted(entry_name(slot.path, slot.shape, position))} is given two different "
                f"constraints, {self.describe(position)} and {constraint!r}.\n"
                "Narrow the selectors so that only one applies."
            )
        self.which[at], self.limits[:, at] = place, limits

    def describe(self, position: int) -> str:
        """The constraint on one entry, as it would be written."""
        family = self.families[self.which[position]]
        if family not in (BOX, INTERVAL):
            return repr(family.constraint)
        lower, upper = self.limits[:, position]
        return f"{type(family.constraint).__name__}({lower:.15g}, {upper:.15g})"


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


def _limits(constraint: Constraint, slot: Slot, positions: NDArray[np.intp]) -> Any:
    if isinstance(constraint, Bounds):
        given = constraint.lower, constraint.upper
    elif type(constraint) is Sigmoid:
        given = constraint.lo, constraint.hi
    else:
        given = (0.0 if type(constraint) in (Exp, Softplus) else -np.inf), np.inf
    what = f"A limit of {quoted(slot.path)}"
    limits = np.stack([spread(in_unit(x, slot.unit, what), slot, positions, what) for x in given])
    with np.errstate(over="ignore"):
        limits = limits.astype(slot.dtype).astype(float)
    if not np.all(limits[0] < limits[1]):
        raise LeafwiseValueError(
            f"{constraint!r} leaves no room for {quoted(slot.path)}, which is {slot.dtype}.\n"
            "Put the lower limit below the upper, or use fixed= to hold a value."
        )
    return limits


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
