"""Indices into arrays, which may differ in each turn of a loop, and the splitting of loops."""

import math
import operator
from collections.abc import Callable, Generator, Hashable, Sequence
from typing import Any, TypeAlias

import numpy as np

from leafwise.programs._roles import Unsupported
from leafwise.programs.native._expressions import INT64, Array, Expr, Graph
from leafwise.programs.native._values import Shape, Value

Position: TypeAlias = int | Expr
"""A place along an axis: the same in every turn, or a table with one for each."""

Index: TypeAlias = tuple[Position, ...]

Element: TypeAlias = Generator[tuple[Value, Index], Expr, Expr]
"""A computation that yields the elements it needs, is sent their expressions, and returns one."""

MAX_PIECES = 256
"""The most pieces into which a loop is split. Each has its own code."""


class MixedTurns(Exception):
    """The turns of a loop need different code. Those with the same label may share theirs."""

    def __init__(self, labels: Expr) -> None:
        self.labels = labels


def fixed(position: Position) -> int:
    """A position that must be the same throughout a loop, which is split if it is not."""
    if isinstance(position, Expr):
        raise MixedTurns(position)
    return position


def to_position(node: Expr) -> Position:
    """A known integer as a position."""
    return node if node.length else int(known(node))


def known(node: Expr) -> Array:
    """The value of a constant or a table."""
    assert node.value is not None
    return node.value


class Positions:
    """Arithmetic on positions. Each table is computed once, however many elements use it."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.has_loops = graph, True
        self._computed: dict[Hashable, Position] = {}
        self._pieces: dict[tuple[Expr, Expr], list[Position]] = {}

    def node(self, position: Position) -> Expr:
        """A position as an expression."""
        return position if isinstance(position, Expr) else self.graph.constant(position, INT64)

    def array(self, position: Position) -> int | Array:
        """A position as an index for NumPy."""
        return known(position) if isinstance(position, Expr) else position

    def compute(self, function: Callable[..., Any], *operands: Hashable) -> Position:
        """A NumPy function of positions and of other things."""
        if (result := self._computed.get(key := (function, *operands))) is None:
            found = function(*(known(x) if isinstance(x, Expr) else x for x in operands))
            result = self._computed[key] = to_position(self.graph.constant(found, INT64))
        return result

    def affine(self, position: Position, scale: int, shift: Position) -> Position:
        """`position * scale + shift`."""
        if isinstance(position, int) and isinstance(shift, int):
            return int(position * scale + shift)
        if scale != 1:
            position = self.compute(operator.mul, position, scale)
        return position if shift == 0 else self.compute(operator.add, position, shift)

    def turns(self, length: int) -> Position:
        """The number of each turn of a loop."""
        return self.compute(np.arange, length)

    def ravel(self, index: Sequence[Position], shape: Shape) -> Position:
        """The position in C order."""
        flat: Position = 0
        for position, size in zip(index, shape, strict=True):
            flat = position if flat == 0 else self.affine(flat, size, position)
        return flat

    def unravel(self, flat: Position, shape: Shape) -> Index:
        """The index of a position in C order."""
        index: list[Position] = []
        for axis, size in enumerate(shape):
            stride = math.prod(shape[axis + 1 :])
            if size == 1 or stride == 1:
                index.append(0 if size == 1 else flat)
            else:
                index.append(self.compute(operator.floordiv, flat, stride))
                flat = self.compute(operator.mod, flat, stride)
        return tuple(index)

    def _split(self, turns: Expr, labels: Expr) -> list[Position]:
        if (turns, labels) not in self._pieces:
            distinct = np.unique(known(labels))
            _check_pieces(distinct.size)
            self._pieces[turns, labels] = [
                to_position(self.graph.constant(known(turns)[known(labels) == label], INT64))
                for label in distinct
            ]
        return self._pieces[turns, labels]

    def loop(
        self, length: int, body: Callable[[Position], Element]
    ) -> Generator[tuple[Value, Index], Expr, list[tuple[Position, Expr]]]:
        """The pieces of a loop: for each, its turns and the one expression that serves them."""
        pending, pieces = [self.turns(length)] if length else [], []
        while pending:
            turns = pending.pop()
            try:
                pieces.append((turns, (yield from body(turns))))
            except MixedTurns as mixed:
                pending += reversed(self._split(self.node(turns), mixed.labels))
                _check_pieces(len(pieces) + len(pending))
        return pieces


def _check_pieces(count: int) -> None:
    if count > MAX_PIECES:
        raise Unsupported("the function is not pointwise: its points need different code")


def with_position(index: Index, axis: int, position: Position) -> Index:
    """An index with one position replaced."""
    return (*index[:axis], position, *index[axis + 1 :])


def merged(rank: int, axes: Sequence[int], on_axes: Index, others: Sequence[Position]) -> Index:
    """The index that has some positions on these axes, and the others in order on the rest."""
    placed, rest = dict(zip(axes, on_axes, strict=True)), iter(others)
    return tuple(placed[axis] if axis in placed else next(rest) for axis in range(rank))


def among_tangents(value: Value, node: Expr) -> Expr:
    """An element that `value` takes over. The zeros that fill out a derivative are structural."""
    return node.graph.zero(node.dtype) if value.tangent and node.is_always(0) else node


def take_over(value: Value, operand: Value, index: Index) -> Element:
    """An element of one of several operands that `value` is assembled from."""
    node = yield operand, index
    return node if operand.tangent else among_tangents(value, node)
