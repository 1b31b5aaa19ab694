"""Arrays that a lane keeps in memory, because their elements are needed out of turn.

A buffer is a node. It is filled by a loop, or by a routine from other buffers (`_routines`), and
a `read` of it is an expression like any other. So a model that is pointwise, then linear, then
pointwise is a loop, a call and another loop, and each column of a derivative is one more buffer.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from leafwise.programs._roles import Unsupported
from leafwise.programs.native._expressions import DType, Expr, Graph
from leafwise.programs.native._positions import (
    Element,
    Index,
    Position,
    Positions,
    merged,
)
from leafwise.programs.native._values import Shape, Value

MAX_BUFFER = 2**18
"""The most numbers in a buffer. More leave a core's cache, and XLA is then no slower."""

MAX_LOOPS = 2
"""An array in more pieces than this is taken to be a list of separate numbers."""


class Contents(NamedTuple):
    """The detail of a buffer, whose operands are what it is made from.

    Attributes:
        maker: The name of a routine, or "loop" if the operands are expressions to be stored.
        settings: The routine's, or the places of each expression. Other places hold 0.
    """

    maker: str
    size: int
    settings: tuple[Position, ...] = ()


def buffer(graph: Graph, dtype: DType, sources: Sequence[Expr], contents: Contents) -> Expr:
    """A buffer. Equal ones are the same node, and are filled once."""
    node = graph.apply("buffer", dtype, tuple(sources), contents)
    node.length = 0
    node.depth = max((source.depth for source in sources), default=0) + (contents.maker == "loop")
    return node


def filled(
    positions: Positions, shape: Shape, dtype: DType, element: Callable[[Index], Element]
) -> Element:
    """A buffer of these elements in C order, or the structural zero if they all are."""
    size = math.prod(shape)
    if size > MAX_BUFFER or not positions.has_loops:
        raise Unsupported("the function convolves, multiplies, sums or indexes too long an array")
    pieces = yield from positions.loop(size, lambda at: element(positions.unravel(at, shape)))
    if all(node.op == "zero" for _, node in pieces):
        return positions.graph.zero(dtype)
    pieces = [(turns, node.astype(dtype)) for turns, node in pieces if node.op != "zero"]
    contents = Contents("loop", size, tuple(turns for turns, _ in pieces))
    return buffer(positions.graph, dtype, [node for _, node in pieces], contents)


def along(
    positions: Positions, value: Value, axes: Sequence[int], others: Index, dtype: DType
) -> Element:
    """A buffer of an array along some axes, at fixed positions on the others."""

    def element(inner: Index) -> Element:
        return (yield value, merged(len(value.shape), axes, inner, others))

    return filled(positions, tuple(value.shape[axis] for axis in axes), dtype, element)


def is_looped(source: Expr) -> bool:
    """Whether loops fill a buffer. A short one that they do not is better kept in registers."""
    pieces = () if source.op == "zero" else source.detail.settings
    return len(pieces) <= MAX_LOOPS and any(isinstance(turns, Expr) for turns in pieces)


def read(source: Expr, at: Expr) -> Expr:
    """An element of a buffer, at a position that must be within it."""
    if source.op == "zero":
        return source
    node = source.graph.apply("read", source.dtype, (at,), source)
    node.depth = max(at.depth, source.depth)
    return node
