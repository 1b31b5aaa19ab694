"""The map between coordinates and the flat vector of free physical entries."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from leafwise.params._bijectors import Identity, Simplex, Sticks, innermost, is_users
from leafwise.params._ends import End, probed
from leafwise.params._rules import BOX, Family
from leafwise.params._transforms import Map, Transform


class Block(NamedTuple):
    """Entries that transform together: where they are among the coordinates and the entries.

    Attributes:
        limits: Lower and upper for each entry, then the first and last numbers between them.
        eps: The precision of each entry's leaf.
        shape: The shape of each leaf, for a family that takes whole leaves.
    """

    family: Family
    coordinates: NDArray[np.intp]
    entries: NDArray[np.intp]
    limits: NDArray[np.float64]
    eps: NDArray[np.float64]
    shape: tuple[int, ...] = ()


def with_innermost(limits: NDArray[np.float64], dtype: Any) -> NDArray[np.float64]:
    """The `limits` of a block."""
    return np.concatenate([limits, np.array(innermost(*limits.astype(dtype)), float)])


def joined_by_family(blocks: Sequence[Block]) -> list[Block]:
    """One block for each family, in the order of their first entries."""
    groups: dict[Hashable, list[Block]] = {}
    for block in blocks:
        groups.setdefault((block.family.key, block.shape), []).append(block)
    fields = ("coordinates", "entries", "limits", "eps")
    return [
        group[0]._replace(
            **{name: np.concatenate([getattr(b, name) for b in group], axis=-1) for name in fields}  # type: ignore[arg-type]
        )
        for group in groups.values()
    ]


class Chart:
    """Coordinates for the free entries.

    In a sampler's chart every coordinate is unconstrained. A solver's differs in two ways: an entry
    under `Bounds` is its own coordinate, which the solver keeps within the bounds, and a `Simplex`
    has the stick-breaking coordinates of `Sticks`.
    """

    def __init__(self, blocks: Sequence[Block], *, for_solver: bool) -> None:
        self.blocks = blocks
        self.for_solver = for_solver
        self.size = sum(block.coordinates.size for block in blocks)
        self._probes: dict[int, tuple[End, End]] = {}

    @cached_property
    def key(self) -> Hashable:
        """What a program compiled on a solver's chart depends on. A box is an argument."""
        return tuple(
            (b.family.key, b.shape, b.entries.tobytes(), b.eps.tobytes(), b.limits.tobytes())
            if self._is_curved(b)
            else (b.family is BOX, b.entries.tobytes(), b.eps.tobytes())
            for b in self.blocks
        )

    def within(self, domain: NDArray[np.float64]) -> "Chart":
        """The same, with these lower and upper limits for the entries that are under `Bounds`."""
        blocks = [
            b._replace(limits=with_innermost(domain[:, b.entries], float)) if b.family is BOX else b
            for b in self.blocks
        ]
        return Chart(blocks, for_solver=self.for_solver)

    def _is_curved(self, block: Block) -> bool:
        if block.family is BOX:
            return not self.for_solver
        return type(block.family.constraint) is not Identity

    @cached_property
    def is_flat(self) -> bool:
        """Whether the coordinates are the entries themselves."""
        return not any(map(self._is_curved, self.blocks))

    def forward(self, x: jax.Array) -> Any:
        """The entries at coordinates `x`."""
        if self.is_flat:
            return x
        parts = [self._forward(b, _pick(x, b.coordinates)) for b in self.blocks]
        return _weave(parts, [block.entries for block in self.blocks])

    def inverse(self, entries: jax.Array) -> Any:
        """The coordinates of the entries."""
        if self.is_flat:
            return entries
        parts = [self._inverse(b, _pick(entries, b.entries)) for b in self.blocks]
        return _weave(parts, [block.coordinates for block in self.blocks])

    def log_det_jacobian(self, x: jax.Array) -> jax.Array:
        """The log of the determinant of the Jacobian of `forward`."""
        terms = (
            _by_leaf(self._transform(b).log_det_jacobian, b, _pick(x, b.coordinates))
            for b in filter(self._is_curved, self.blocks)
        )
        return sum(map(jnp.sum, terms), jnp.zeros((), x.dtype))

    def contains(self, entries: Any) -> Any:
        """Which entries lie in their domains. A solver checks its own box."""
        xp: Any = np if isinstance(entries, np.ndarray) else jnp
        parts = []
        for block in self.blocks:
            y = _pick(entries, block.entries)
            inside = xp.isfinite(y)
            if self._is_curved(block):
                contains = self._transform(block).contains
                inside &= xp.asarray(_by_leaf(contains, block, y, are_entries=True))
            parts.append(inside)
        return _weave(parts, [block.entries for block in self.blocks], xp)

    def _forward(self, block: Block, x: jax.Array) -> jax.Array:
        return _by_leaf(self._transform(block).forward, block, x) if self._is_curved(block) else x

    def _inverse(self, block: Block, y: jax.Array) -> jax.Array:
        if not self._is_curved(block):
            return y
        return _by_leaf(self._transform(block).inverse, block, y, are_entries=True)

    def _transform(self, block: Block) -> Transform:
        family = block.family
        if self.for_solver and type(family.constraint) is Simplex:
            family = Family(Sticks(), family.coordinates)
        return Transform(family, tuple(block.limits), block.eps)

    def _bijector(self, block: Block) -> Any:
        return self._transform(block).family.constraint

    def on_edge(self, x: jax.Array, pinned: jax.Array) -> Any:
        """Which entries lie on a bound or at the edge of their domain, if these coordinates do."""
        parts = []
        for block in self.blocks:
            part = _pick(pinned, block.coordinates)
            if (shape := block.family.coordinates) is not None:
                count = block.entries.size // math.prod(block.shape)
                leaves = (v.reshape(count, *shape) for v in (_pick(x, block.coordinates), part))
                part = jnp.ravel(jax.vmap(self._bijector(block)._on_edge)(*leaves))
            parts.append(part)
        return _weave(parts, [block.entries for block in self.blocks])

    def per_coordinate(self, read: Callable[[Block], Any], dtype: Any = float) -> Any:
        """An array over the coordinates, filled block by block."""
        values = np.empty(self.size, dtype)
        for block in self.blocks:
            values[block.coordinates] = read(block)
        return values

    @cached_property
    def curved(self) -> NDArray[np.bool_]:
        """Which coordinates belong to a bijector."""
        return np.asarray(self.per_coordinate(self._is_curved, bool))

    @cached_property
    def _ends(self) -> list[NDArray[np.float64]]:
        """For each block, `logarithmic` and then `open_ended`, as four rows."""
        return [
            np.array(np.broadcast_arrays(*self._ends_of(b), b.coordinates)[:4], float)
            for b in self.blocks
        ]

    def _ends_of(self, block: Block) -> Sequence[Any]:
        if not self._is_curved(block):
            return 0, 0, True, True
        shape, count = block.family.coordinates, block.coordinates.size
        if is_users(block.family.constraint):
            low, high = self._probed(block)
            ends = (
                np.where(low.is_logarithmic, -np.inf, 0),
                np.where(high.is_logarithmic, np.inf, 0),
            )
            return [np.resize(end, count) for end in (*ends, low.is_open, high.is_open)]
        below = np.resize(self._bijector(block)._logarithmic_below(shape or ()), count)
        has_top = (
            np.isfinite(block.limits[1])
            if shape is None
            else isinstance(block.family.constraint, Simplex)
        )
        return -np.inf, below, below == -np.inf, np.logical_not(has_top)

    def _probed(self, block: Block) -> tuple[End, End]:
        if (key := int(block.entries[0])) not in self._probes:
            forward, shape = self._bijector(block).forward, block.family.coordinates or ()
            self._probes[key] = probed(forward, shape, -1), probed(forward, shape, 1)
        return self._probes[key]

    def _gathered(self, rows: slice) -> NDArray[np.float64]:
        order = np.argsort(np.concatenate([block.coordinates for block in self.blocks]))
        return np.concatenate([ends[rows] for ends in self._ends], axis=1)[:, order]

    @cached_property
    def logarithmic(self) -> NDArray[np.float64]:
        """From where to where each coordinate acts as the log of a distance from an edge."""
        return self._gathered(slice(2))

    @cached_property
    def open_ended(self) -> NDArray[np.bool_]:
        """Which coordinates reach infinity, rather than an edge, as they fall; and as they grow."""
        return self._gathered(slice(2, 4)).astype(bool)

    @cached_property
    def box(self) -> NDArray[np.float64]:
        """The lower and upper limits of a solver's coordinates."""
        lower = self.per_coordinate(lambda b: b.limits[0] if b.family is BOX else -np.inf)
        upper = self.per_coordinate(lambda b: b.limits[1] if b.family is BOX else np.inf)
        return np.stack([lower, upper])

    @cached_property
    def domain(self) -> NDArray[np.float64]:
        """The lower and upper limits of the entries, where they have limits of their own."""
        order = np.argsort(np.concatenate([block.entries for block in self.blocks]))
        return np.concatenate([self._limits(block) for block in self.blocks], axis=1)[:, order]

    def _limits(self, block: Block) -> NDArray[np.float64]:
        if block.family.coordinates is not None or not is_users(block.family.constraint):
            return block.limits[:2]
        ends = self._probed(block)
        values = np.array([end.last.item() for end in ends])
        rises = np.diff([values[0], *(end.first.item() for end in ends), values[1]])
        if not ((rises >= 0).all() or (rises <= 0).all()):  # its ends say nothing, as for 1 / x
            return block.limits[:2]
        limits = np.where(
            [end.is_open.item() for end in ends], np.sign(values - values[::-1]) * np.inf, values
        )
        return np.sort(limits)[:, None].repeat(block.entries.size, axis=1)

    @cached_property
    def nearest_entry(self) -> NDArray[np.intp]:
        """The entry that each coordinate sets, or within a whole leaf one that it moves."""

        def read(block: Block) -> Any:
            places = np.linspace(0, block.entries.size - 1, block.coordinates.size)
            return block.entries[np.round(places).astype(int)]

        return np.asarray(self.per_coordinate(read, int))

    @cached_property
    def entry_of(self) -> NDArray[np.intp]:
        """The one entry that each coordinate sets, or -1 where it is part of a whole leaf."""
        own = self.per_coordinate(lambda b: b.entries if b.family.coordinates is None else -1, int)
        return np.asarray(own)


def _by_leaf(function: Map, block: Block, values: Any, *, are_entries: bool = False) -> jax.Array:
    """A function of a block's coordinates or entries. Whole leaves go in one by one, in shape."""
    if block.family.coordinates is None:
        return function(values)
    shape = block.shape if are_entries else block.family.coordinates
    leaves = values.reshape(block.entries.size // math.prod(block.shape), *shape)
    return jnp.ravel(jax.vmap(lambda leaf: function(leaf))(leaves))


def _pick(vector: Any, at: NDArray[np.intp]) -> Any:
    """`vector[at]` for increasing positions, as a slice where one will do."""
    if at.size and at[-1] - at[0] + 1 == at.size:
        return vector[int(at[0]) : int(at[-1]) + 1]
    return vector[at]


def _weave(parts: Sequence[Any], places: Sequence[NDArray[np.intp]], xp: Any = jnp) -> Any:
    """The vector that holds each part at its places."""
    if not parts:
        return xp.zeros(0, bool)
    joined, order = xp.concatenate(parts), np.concatenate(places)
    return joined if np.all(order[1:] > order[:-1]) else joined[np.argsort(order)]
