"""From arrays to an expression for each element of the outputs, working backwards from those."""

import dataclasses
import itertools
import math
from collections.abc import Generator, Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from leafwise.programs._roles import Role, Unsupported
from leafwise.programs.native._elementwise import ELEMENTWISE
from leafwise.programs.native._expressions import Expr, Graph
from leafwise.programs.native._indexing import INDEXING
from leafwise.programs.native._layout import LAYOUT
from leafwise.programs.native._linear import LINEAR
from leafwise.programs.native._positions import (
    Element,
    Index,
    MixedTurns,
    Position,
    Positions,
    among_tangents,
    fixed,
)
from leafwise.programs.native._reductions import REDUCTIONS
from leafwise.programs.native._values import MAX_UNROLLED, TOO_LARGE, Value, While, check_dtype

T = TypeVar("T")

MAX_WORK = 200_000
"""The most requests for elements. They take about a second, even if few lead to any code."""

_RULES = LAYOUT | REDUCTIONS | INDEXING | LINEAR


class Store(NamedTuple):
    """Elements of an output, at `offset` in C order, plus the `turns` of a loop if it is long.

    In place of the number of an output there may be a buffer.
    """

    output: int | Expr
    offset: int
    turns: Position | None
    node: Expr


@dataclasses.dataclass(eq=False)
class Repeated:
    """The elements of a `While`, and the nodes that stand for its results."""

    starts: list[Expr]
    carried: list[Expr]
    going: Expr
    following: list[Expr]
    results: list[Expr]


def unrolled(graph: Graph, output: Value) -> list[Expr]:
    """Each element of a short output, with every sum written out."""
    scalariser = _Scalariser(graph)
    scalariser.positions.has_loops = False
    return scalariser.run(_every([output]))


def _every(values: Sequence[Value]) -> Generator[tuple[Value, Index], Expr, list[Expr]]:
    nodes = []
    for value in values:
        for index in np.ndindex(value.shape):
            nodes.append((yield value, index))
    return nodes


def scalarise(graph: Graph, outputs: Sequence[Value], long: Sequence[bool]) -> list[Store]:
    """Everything that one lane must store."""
    scalariser = _Scalariser(graph)
    return [
        store
        for number, (value, is_long) in enumerate(zip(outputs, long, strict=True))
        for store in scalariser.run(scalariser.stores(number, value, is_long))
    ]


class _Scalariser:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.positions = graph, Positions(graph)
        self.elements: dict[tuple[Value, Index], Expr] = {}
        self.loops: dict[While, Repeated] = {}
        self.work = 0

    def stores(
        self, output: int, value: Value, is_long: bool
    ) -> Generator[tuple[Value, Index], Expr, list[Store]]:
        check_dtype(value)
        stores = []
        if not is_long:
            for offset, index in enumerate(itertools.product(*map(range, value.shape))):
                stores.append(Store(output, offset, None, (yield value, index)))
            return stores
        unrolled = value.shape[:-1] if math.prod(value.shape[:-1]) <= MAX_UNROLLED else ()
        looped = value.shape[len(unrolled) :]
        length = math.prod(looped)
        for row, leading in enumerate(itertools.product(*map(range, unrolled))):

            def body(turns: Position, leading: Index = leading) -> Element:
                return (yield value, leading + self.positions.unravel(turns, looped))

            pieces = yield from self.positions.loop(length, body)
            stores += [Store(output, row * length, turns, node) for turns, node in pieces]
        return stores

    def run(self, root: Generator[tuple[Value, Index], Expr, T]) -> T:
        """Answer a computation's requests for elements. The stack is a list, so it can be deep."""
        stack: list[tuple[tuple[Value, Index], Element]] = []
        answer: Expr | MixedTurns | None = None
        while True:
            asker = stack[-1][1] if stack else root
            try:
                if isinstance(answer, MixedTurns):
                    request = asker.throw(answer.with_traceback(None))
                else:
                    request = next(asker) if answer is None else asker.send(answer)
            except StopIteration as finished:
                if not stack:
                    result: T = finished.value
                    return result
                answer = self.elements[stack.pop()[0]] = finished.value
            except MixedTurns as mixed:
                stack.pop()
                answer = mixed
            else:
                self.work += 1
                if self.work + len(self.graph.nodes) > MAX_WORK:
                    raise Unsupported(TOO_LARGE)
                if (answer := self.elements.get(request)) is None:
                    stack.append((request, self.element(*request)))

    def element(self, value: Value, index: Index) -> Element:
        check_dtype(value)
        name = value.primitive
        if name in _RULES:
            return (yield from _RULES[name](self.positions, value, index))
        if name in ELEMENTWISE:
            nodes = []
            for operand in value.operands:
                at = index
                if operand.shape != value.shape:
                    at = tuple(0 if n == 1 else k for k, n in zip(at, operand.shape, strict=False))
                node = yield operand, at
                fills = name == "select_n" and not operand.tangent and node.dtype == value.dtype
                nodes.append(among_tangents(value, node) if fills else node)
            return ELEMENTWISE[name](value, *nodes)
        if name == "input":
            return self.input(value, index)
        if name == "literal":
            if isinstance(value.params["array"], jax.core.Tracer):
                raise Unsupported("the function closes over a value that JAX is tracing")
            array = np.asarray(value.params["array"], value.dtype)
            return self.graph.literal(array[tuple(map(self.positions.array, index))], value.dtype)
        if name == "iota":
            return self.positions.node(index[value.params["dimension"]]).astype(value.dtype)
        if name == "carried":
            return self.graph.apply(name, value.dtype, (), (value, index))
        if name == "repeated":
            return (yield from self.repeated(value, index))
        raise Unsupported(f"the function uses {name}")

    def repeated(self, value: Value, index: Index) -> Element:
        if (loop := value.params["loop"]) not in self.loops:
            starts = yield from _every(value.operands)
            carried = yield from _every(loop.carried)
            going = yield loop.going, ()
            found = Repeated(starts, carried, going, (yield from _every(loop.following)), [])
            found.results += (
                self.graph.apply("repeated", x.dtype, (), (found, x)) for x in carried
            )
            self.loops[loop] = found
        inside = yield loop.carried[value.output], index
        return self.graph.apply("repeated", value.dtype, (), (self.loops[loop], inside))

    def input(self, value: Value, index: Index) -> Expr:
        role, number = value.params["role"], value.params["number"]
        if role is Role.IDENTITY:
            if fixed(self.positions.compute(np.equal, *index)):
                return self.graph.constant(1, value.dtype)
            return self.graph.zero(value.dtype)
        if role is Role.LANE:
            flat = fixed(self.positions.ravel(index, value.shape))
            return self.graph.apply("lane", value.dtype, (), (number, flat))
        # The part that does not vary is kept apart, so that the rows of an array share a table.
        offset = self.positions.ravel([k if isinstance(k, int) else 0 for k in index], value.shape)
        rest = self.positions.ravel([0 if isinstance(k, int) else k for k in index], value.shape)
        return self.graph.apply("load", value.dtype, (self.positions.node(rest),), (number, offset))
