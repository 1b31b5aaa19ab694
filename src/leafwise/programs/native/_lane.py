"""The code for one lane outside its loops: its addresses, and the numbers it computes once."""

import math
from collections.abc import Container, Iterable, Sequence

import numpy as np

from leafwise.programs._roles import Role, Unsupported
from leafwise.programs.native._compile import Kernel, Processor
from leafwise.programs.native._expressions import BOOL, FLOAT64, INT64, Array, DType, Expr
from leafwise.programs.native._instructions import Register, Type, Writer, constant
from leafwise.programs.native._routines import MARGIN
from leafwise.programs.native._scalarise import Store
from leafwise.programs.native._values import TOO_LARGE, Value

MAX_INSTRUCTIONS = 10_000
"""LLVM takes about a second over this many, and then XLA is no slower to compile."""

MAX_WITH_BUFFERS = 25_000
"""XLA takes several seconds over the derivatives of look-ups and convolutions."""

CACHE_LINE = 64
"""Buffers start at multiples of this many bytes, as `%scratch` does."""

WORD, _BYTE = Type(INT64), np.dtype("u1")


def in_memory(dtype: DType) -> Type:
    """How a number is stored. A Boolean takes a byte."""
    return Type(_BYTE if dtype == BOOL else dtype)


def needed(roots: Iterable[Expr], *done: Container[Expr]) -> list[Expr]:
    """What must be computed for these nodes, in an order that will do."""
    found, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) not in found and not any(node in each for each in done):
            found.add(node)
            # A load at known positions reads those itself, and only if it must.
            if node.op not in ("load", "read") or node.operands[0].value is None:
                pending += node.operands
    return sorted(found, key=lambda node: node.serial)


class Lane:
    """The writer of one lane's code, and the record of what that code needs at run time.

    Attributes:
        words: The end of the environment, which follows the addresses of the inputs.
        held: What those words point to.
        stack: The bytes of stack that loops need, by the name of their address.
        totals: The places of the numbers that are kept on the stack, in `%totals`.
        scratch: How many bytes of `%scratch` its buffers take, with their margins.
        most: How many instructions it may have.
    """

    def __init__(
        self, inputs: Sequence[Value], outputs: Sequence[Value], processor: Processor
    ) -> None:
        self.inputs, self.outputs, self.processor = inputs, outputs, processor
        self.writer = Writer("%start")
        self.words: list[int] = []
        self.held: list[Array | Kernel] = []
        self.stack = {"%block": 0, "%totals": 0}
        self.totals: dict[Expr, int] = {}
        self.scalars: dict[Expr, Register] = {}
        self.scratch, self.most = 0, MAX_INSTRUCTIONS
        self._buffers: dict[Expr, int] = {}

    def check_size(self) -> None:
        if self.writer.count > self.most:
            raise Unsupported(TOO_LARGE)

    def read(self, place: int, of: Type | str) -> str:
        address = self.writer.assign(f"getelementptr i64, ptr %environment, i64 {place}")
        return self.writer.assign(f"load {of}, ptr {address}")

    def word(self, number: int, of: Type | str = WORD) -> str:
        """A value that is passed at run time."""
        self.words.append(number)
        return self.read(len(self.inputs) + len(self.words), of)

    def table(self, array: Array) -> str:
        self.held.append(array)
        return self.word(array.ctypes.data, "ptr")

    def advance(self, address: str, dtype: DType, count: str) -> str:
        return self.writer.assign(f"getelementptr {in_memory(dtype)}, ptr {address}, i64 {count}")

    def in_row(self, address: str, value: Value, row: str) -> str:
        start = self.writer.assign(f"mul i64 {row}, {self.word(math.prod(value.shape))}")
        return self.advance(address, value.dtype, start)

    def input(self, number: int, offset: int) -> str:
        """The address of an element of a shared input, or of this lane's row of another."""
        value, address = self.inputs[number], self.read(1 + number, "ptr")
        if value.params["role"] is Role.ROW:
            address = self.in_row(address, value, "%row")
        return self.advance(address, value.dtype, self.word(offset))

    def buffer(self, node: Expr, offset: int = 0) -> str:
        """The address of an element of a buffer. Each has its own room, which starts as zeros."""
        if node.detail.maker == "input":
            number, first = node.detail.settings
            return self.input(number, first + offset)
        if node not in self._buffers:
            margin = MARGIN * FLOAT64.itemsize
            self._buffers[node] = self.scratch or margin
            size = node.detail.size * node.dtype.itemsize
            self.scratch = self._buffers[node] + size + -size % CACHE_LINE + margin
        place = self._buffers[node] + offset * node.dtype.itemsize
        return self.advance("%scratch", _BYTE, self.word(place))

    def source(self, node: Expr, offset: int) -> str:
        """The address of an element of what a `load` or a `read` takes from."""
        if node.op == "read":
            return self.buffer(node.detail, offset)
        return self.input(node.detail[0], node.detail[1] + offset)

    def long_output(self, number: int | Expr, offset: int) -> str:
        if isinstance(number, Expr):
            return self.buffer(number, offset)
        value = self.outputs[number]
        address = self.in_row(f"%out{number}", value, "%lane")
        return self.advance(address, value.dtype, self.word(offset))

    def across_lanes(self, address: str, dtype: DType, offset: int | str) -> str:
        """The address of this lane's element in an array `(*shape, lanes)`."""
        start = self.writer.assign(f"mul i64 %lanes, {offset}")
        return self.advance(self.advance(address, dtype, "%lane"), dtype, start)

    def from_memory(self, x: Register, dtype: DType) -> Register:
        return self.writer.operation("ne", x, constant(0, x.type)) if dtype == BOOL else x

    def to_memory(self, x: Register) -> Register:
        return self.writer.convert(x, _BYTE) if x.type.dtype == BOOL else x

    def store(self, store: Store) -> None:
        """Write an element that no loop does."""
        x = self.to_memory(self.scalar(store.node))
        if isinstance(store.turns, int):
            address = self.long_output(store.output, store.offset + store.turns)
        else:
            address = self.across_lanes(f"%out{store.output}", store.node.dtype, store.offset)
        self.writer.lines.append(f"store {x}, ptr {address}")
        self.check_size()

    def reserve(self, count: int) -> int:
        """The place of the first of some more numbers in `%totals`."""
        start = self.stack["%totals"] // FLOAT64.itemsize
        self.stack["%totals"] += count * FLOAT64.itemsize
        return start

    def place(self, node: Expr) -> int:
        """Where a float is in `%totals`. It is put there unless it is already."""
        if node.op == "convert" and node.operands[0].dtype == FLOAT64:
            node = node.operands[0]
        if node not in self.totals:
            x = self.scalar(node)
            x = x if node.dtype == FLOAT64 else self.writer.convert(x, FLOAT64)
            self.totals[node] = self.reserve(1)
            address = self.advance("%totals", FLOAT64, str(self.totals[node]))
            self.writer.lines.append(f"store {x}, ptr {address}")
            self.check_size()
        return self.totals[node]

    def copy_out(self, output: int, nodes: Sequence[Expr]) -> None:
        """Write a short output of floats by a loop, which compiles sooner than many stores."""
        writer, dtype = self.writer, self.outputs[output].dtype
        table = self.table(np.array([self.place(node) for node in nodes], INT64))
        before, body, after, turn, following = writer.block, *(writer.name() for _ in range(4))
        writer.enter(body)
        writer.lines.append(f"{turn} = phi i64 [0, {before}], [{following}, {body}]")
        place = writer.assign(f"load i64, ptr {self.advance(table, INT64, turn)}")
        x = writer.write(
            Type(FLOAT64), f"load double, ptr {self.advance('%totals', FLOAT64, place)}"
        )
        x = x if dtype == FLOAT64 else writer.convert(x, dtype)
        writer.lines.append(f"store {x}, ptr {self.across_lanes(f'%out{output}', dtype, turn)}")
        writer.lines.append(f"{following} = add i64 {turn}, 1")
        more = writer.assign(f"icmp slt i64 {following}, {len(nodes)}")
        writer.lines.append(f"br i1 {more}, label {body}, label {after}")
        writer.begin(after)

    def scalar(self, root: Expr) -> Register:
        """A number that does not vary, computed here unless it has been already."""
        if root in self.totals and root not in self.scalars:
            address = self.advance("%totals", root.dtype, str(self.totals[root]))
            self.scalars[root] = self.writer.write(Type(root.dtype), f"load double, ptr {address}")
        if root not in self.scalars:
            for node in needed([root], self.scalars, self.totals):
                self.scalars[node] = self._scalar(node)
        return self.scalars[root]

    def _scalar(self, node: Expr) -> Register:
        of = Type(node.dtype)
        if node.value is not None and node.op == "literal":
            bits = int.from_bytes(node.value.tobytes(), "little", signed=True)
            return Register(of, self.word(bits, of))
        if node.value is not None:
            return constant(node.value.item(), of)
        if node.op == "lane":
            address = self.across_lanes(f"%in{node.detail[0]}", node.dtype, node.detail[1])
        elif node.op not in ("load", "read"):
            return self.writer.compute(node, [self.scalar(operand) for operand in node.operands])
        elif (at := node.operands[0]).value is not None:
            address = self.source(node, int(at.value))
        else:
            address = self.advance(self.source(node, 0), node.dtype, self.scalar(at).name)
        stored = in_memory(node.dtype)
        return self.from_memory(
            self.writer.write(stored, f"load {stored}, ptr {address}"), node.dtype
        )
