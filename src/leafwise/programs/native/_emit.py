"""Expressions as one LLVM function: a loop over lanes, and in it the loops over points.

    i64 kernel(ptr environment, i64 lanes, ptr rows, ptr each_lane_input..., ptr each_output...)

It returns 0, or 1 at a row that is out of range. The environment is an array of 64-bit words: the
number of rows, an address for each input, and then the lengths, offsets, literals and addresses of
tables. Since none of those is in the text, traces that differ only in them share their code.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from leafwise.programs._roles import Role, Unsupported
from leafwise.programs.native._compile import Processor
from leafwise.programs.native._expressions import BOOL, INT64, Array, DType, Node, neutral
from leafwise.programs.native._instructions import Register, Type, Writer, constant
from leafwise.programs.native._scalarise import Store
from leafwise.programs.native._values import TOO_LARGE, Value

MAX_INSTRUCTIONS = 10_000
"""LLVM takes about a second over this many, and then XLA is no slower to compile."""

_WORD, _BYTE = Type(INT64), np.dtype("u1")


class Source(NamedTuple):
    """The text of a kernel, and what it needs to run.

    Attributes:
        words: The end of the environment, which follows the addresses of the inputs.
        tables: The arrays that those words point to.
        libm: The functions that it calls in C's library.
    """

    text: str
    words: list[int]
    tables: list[Array]
    libm: frozenset[str]


def emit(
    inputs: Sequence[Value], outputs: Sequence[Value], stores: Sequence[Store], processor: Processor
) -> Source:
    """The kernel that makes these stores."""
    lane = _Lane(inputs, outputs, processor.width)
    lane.store_all(stores)
    numbers = [k for k, value in enumerate(inputs) if value.params["role"] is Role.LANE]
    arrays = [f"ptr %in{k}" for k in numbers] + [
        f"ptr noalias %out{k}" for k in range(len(outputs))
    ]
    parameters = ", ".join(["ptr noalias %environment, i64 %lanes, ptr %rows", *arrays])
    body, callees = "\n".join(lane.writer.lines), "\n".join(lane.writer.callees.values())
    # The lanes have their own function so that no arithmetic moves past a change of mode.
    text = f"""
define internal i64 @lanes({parameters}) noinline nounwind "denormal-fp-math"="preserve-sign" {{
entry:
%count = load i64, ptr %environment
br label %next
next:
%lane = phi i64 [0, %entry], [%following, %finish]
%more = icmp slt i64 %lane, %lanes
br i1 %more, label %check, label %done
check:
%place = getelementptr i64, ptr %rows, i64 %lane
%row = load i64, ptr %place
%valid = icmp ult i64 %row, %count
br i1 %valid, label %start, label %done
start:
{body}
br label %finish
finish:
%following = add i64 %lane, 1
br label %next
done:
%status = zext i1 %more to i64
ret i64 %status
}}
define i64 @kernel({parameters}) nounwind {{
{processor.flush.enter}
%status = call i64 @lanes({parameters})
{processor.flush.leave}
ret i64 %status
}}
{processor.flush.declarations}
{callees}
"""
    return Source(text, lane.words, lane.tables, frozenset(lane.writer.libm))


def _in_memory(dtype: DType) -> Type:
    return Type(_BYTE if dtype == BOOL else dtype)


def _first_of_run(node: Node) -> int | None:
    """The first of a table of positions, if they are consecutive."""
    if node.value is None or not node.length or (np.diff(node.value) != 1).any():
        return None
    return int(node.value[0])


def _needed(roots: Iterable[Node], done: dict[Node, Register]) -> list[Node]:
    """What must be computed for these nodes, in an order that will do."""
    found, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) not in found and node not in done:
            found.add(node)
            # A load at known positions reads those itself, and only if it must.
            if node.op != "load" or node.operands[0].value is None:
                pending += node.operands
    return sorted(found, key=lambda node: node.serial)


class _Lane:
    """The code for one lane, and the numbers that it computes outside its loops."""

    def __init__(self, inputs: Sequence[Value], outputs: Sequence[Value], width: int) -> None:
        self.inputs, self.outputs, self.width = inputs, outputs, width
        self.writer = Writer()
        self.words: list[int] = []
        self.tables: list[Array] = []
        self.scalars: dict[Node, Register] = {}
        self.block = "%start"

    def store_all(self, stores: Sequence[Store]) -> None:
        nodes = _needed((store.node for store in stores), {})
        if len(nodes) > MAX_INSTRUCTIONS:
            raise Unsupported(TOO_LARGE)
        loops: dict[tuple[int, int], tuple[list[Node], list[Store]]] = {}
        for node in nodes:
            if node.op == "reduce":
                loops.setdefault((node.depth - 1, node.detail[1]), ([], []))[0].append(node)
        for store in stores:
            if isinstance(store.turns, Node):
                loops.setdefault((store.node.depth, store.turns.length), ([], []))[1].append(store)
        for (_, length), (reductions, looped) in sorted(loops.items(), key=lambda item: item[0][0]):
            _Loop(self, length).write(reductions, looped)
        for store in stores:
            if not isinstance(store.turns, Node):
                self.store(store)

    def check_size(self) -> None:
        if self.writer.count > MAX_INSTRUCTIONS:
            raise Unsupported(TOO_LARGE)

    def read(self, place: int, of: Type | str) -> str:
        address = self.writer.assign(f"getelementptr i64, ptr %environment, i64 {place}")
        return self.writer.assign(f"load {of}, ptr {address}")

    def word(self, number: int, of: Type | str = _WORD) -> str:
        """A value that is passed at run time."""
        self.words.append(number)
        return self.read(len(self.inputs) + len(self.words), of)

    def table(self, node: Node) -> str:
        assert node.value is not None
        self.tables.append(node.value)
        return self.word(node.value.ctypes.data, "ptr")

    def advance(self, address: str, dtype: DType, count: str) -> str:
        return self.writer.assign(f"getelementptr {_in_memory(dtype)}, ptr {address}, i64 {count}")

    def in_row(self, address: str, value: Value, row: str) -> str:
        start = self.writer.assign(f"mul i64 {row}, {self.word(math.prod(value.shape))}")
        return self.advance(address, value.dtype, start)

    def input(self, number: int, offset: int) -> str:
        """The address of an element of a shared input, or of this lane's row of another."""
        value, address = self.inputs[number], self.read(1 + number, "ptr")
        if value.params["role"] is Role.ROW:
            address = self.in_row(address, value, "%row")
        return self.advance(address, value.dtype, self.word(offset))

    def long_output(self, number: int, offset: int) -> str:
        value = self.outputs[number]
        address = self.in_row(f"%out{number}", value, "%lane")
        return self.advance(address, value.dtype, self.word(offset))

    def across_lanes(self, address: str, dtype: DType, offset: int) -> str:
        """The address of this lane's element in an array `(*shape, lanes)`."""
        start = self.writer.assign(f"mul i64 %lanes, {offset}")
        return self.advance(self.advance(address, dtype, "%lane"), dtype, start)

    def from_memory(self, x: Register, dtype: DType) -> Register:
        return self.writer.operation("ne", x, constant(0, x.type)) if dtype == BOOL else x

    def to_memory(self, x: Register) -> Register:
        return self.writer.convert(x, _BYTE) if x.type.dtype == BOOL else x

    def store(self, store: Store) -> None:
        x = self.to_memory(self.scalar(store.node))
        if isinstance(store.turns, int):
            address = self.long_output(store.output, store.offset + store.turns)
        else:
            address = self.across_lanes(f"%out{store.output}", store.node.dtype, store.offset)
        self.writer.lines.append(f"store {x}, ptr {address}")
        self.check_size()

    def scalar(self, root: Node) -> Register:
        for node in _needed([root], self.scalars):
            self.scalars[node] = self._scalar(node)
        return self.scalars[root]

    def _scalar(self, node: Node) -> Register:
        of = Type(node.dtype)
        if node.value is not None and node.op == "literal":
            bits = int.from_bytes(node.value.tobytes(), "little", signed=True)
            return Register(of, self.word(bits, of))
        if node.value is not None:
            return constant(node.value.item(), of)
        if node.op == "lane":
            address = self.across_lanes(f"%in{node.detail[0]}", node.dtype, node.detail[1])
        elif node.op != "load":
            return self.compute(node, [self.scalars[operand] for operand in node.operands])
        elif (at := node.operands[0]).value is not None:
            address = self.input(node.detail[0], node.detail[1] + int(at.value))
        else:
            address = self.advance(self.input(*node.detail), node.dtype, self.scalars[at].name)
        stored = _in_memory(node.dtype)
        return self.from_memory(
            self.writer.write(stored, f"load {stored}, ptr {address}"), node.dtype
        )

    def compute(self, node: Node, operands: Sequence[Register]) -> Register:
        if node.op == "convert":
            return self.writer.convert(operands[0], node.dtype)
        if node.op == "bitcast":
            of = Type(node.dtype, operands[0].type.width)
            return self.writer.write(of, f"bitcast {operands[0]} to {of}")
        if node.op == "call":
            return self.writer.library(node.detail, operands)
        return self.writer.operation(node.op, *operands)


class _Loop:
    """A loop that takes a vector of points at a time. A mask covers those beyond the last."""

    def __init__(self, lane: _Lane, length: int) -> None:
        self.lane, self.writer, self.width = lane, lane.writer, lane.width
        self.length = lane.word(length)
        self.turn = self.writer.name()
        self.mask = Register(Type(BOOL, self.width), self.writer.name())
        self.vectors: dict[Node, Register] = {}
        self.masked: dict[tuple[Node, float], Register] = {}
        self.addresses: dict[Node | Store, tuple[str, Node | None]] = {}

    def write(self, reductions: Sequence[Node], stores: Sequence[Store]) -> None:
        lane, writer, lines = self.lane, self.writer, self.writer.lines
        roots = [node.operands[0] for node in reductions] + [store.node for store in stores]
        nodes = _needed(roots, lane.scalars)
        varying = [node for node in nodes if node.length]
        self.prepare(varying, roots, stores)

        before, body, after, following = lane.block, writer.name(), writer.name(), writer.name()
        lines += [f"br label {body}", f"{body[1:]}:"]
        lines.append(f"{self.turn} = phi i64 [0, {before}], [{following}, {body}]")
        phis = len(lines)
        left = writer.splat(writer.write(_WORD, f"sub i64 {self.length}, {self.turn}"), self.width)
        steps = ", ".join(f"i64 {k}" for k in range(self.width))
        lines.append(f"{self.mask.name} = icmp sgt {left}, <{steps}>")
        totals = {}
        for node in sorted([*varying, *reductions], key=lambda node: node.serial):
            if node.op != "reduce":
                self.vectors[node] = self.vector(node)
                continue
            of = Type(node.dtype, self.width)
            old, start = (
                Register(of, writer.name()),
                constant(neutral(node.detail[0], of.dtype), of),
            )
            new = totals[node] = writer.operation(node.detail[0], old, self.term(node))
            lines.insert(
                phis, f"{old.name} = phi {of} [{start.name}, {before}], [{new.name}, {body}]"
            )
        for store in stores:
            self.store(store)
        lines.append(f"{following} = add i64 {self.turn}, {self.width}")
        more = writer.assign(f"icmp slt i64 {following}, {self.length}")
        lines += [f"br i1 {more}, label {body}, label {after}", f"{after[1:]}:"]
        lane.block = after
        for node, total in totals.items():
            lane.scalars[node] = writer.across(node.detail[0], total)
        lane.check_size()

    def prepare(
        self, varying: Sequence[Node], roots: Sequence[Node], stores: Sequence[Store]
    ) -> None:
        """Write what does not change in the loop: its scalars as vectors, and its addresses."""
        for node in [*(operand for node in varying for operand in node.operands), *roots]:
            if node.length or node in self.vectors:
                continue
            if node.value is not None and node.op != "literal":
                self.vectors[node] = constant(node.value.item(), Type(node.dtype, self.width))
            else:
                self.vectors[node] = self.writer.splat(self.lane.scalar(node), self.width)
        for node in varying:
            if node.op == "table":
                self.addresses[node] = self.lane.table(node), None
            elif node.op == "load":
                first, at = self.locate(node.operands[0])
                self.addresses[node] = self.lane.input(node.detail[0], node.detail[1] + first), at
        for store in stores:
            assert isinstance(store.turns, Node)
            first, at = self.locate(store.turns)
            self.addresses[store] = self.lane.long_output(store.output, store.offset + first), at

    def locate(self, at: Node) -> tuple[int, Node | None]:
        """Positions as the start of a run, or else as they are."""
        if (first := _first_of_run(at)) is not None:
            return first, None
        if at.op == "table" and at not in self.addresses:
            self.addresses[at] = self.lane.table(at), None
        return 0, at

    def pointers(self, key: Node | Store, dtype: DType) -> tuple[str, bool]:
        """The address of this turn's elements and True, or a vector of addresses and False."""
        address, at = self.addresses[key]
        if at is None:
            return f"ptr {self.lane.advance(address, dtype, self.turn)}", True
        if at not in self.vectors:
            self.vectors[at] = self.vector(at)
        each = f"getelementptr {_in_memory(dtype)}, ptr {address}, {self.vectors[at]}"
        return f"<{self.width} x ptr> {self.writer.assign(each)}", False

    def vector(self, node: Node) -> Register:
        if node.op not in ("table", "load"):
            return self.lane.compute(node, [self.vectors[operand] for operand in node.operands])
        of = Type(_in_memory(node.dtype).dtype, self.width)
        pointers, is_run = self.pointers(node, node.dtype)
        function = f"load.{of.suffix}.p0" if is_run else f"gather.{of.suffix}.v{self.width}p0"
        arguments = pointers, f"i32 {of.dtype.itemsize}", self.mask, constant(0, of)
        call = self.writer.call(of, f"llvm.masked.{function}", *arguments)
        return self.lane.from_memory(self.writer.write(of, f"call {call}"), node.dtype)

    def store(self, store: Store) -> None:
        x = self.lane.to_memory(self.vectors[store.node])
        pointers, is_run = self.pointers(store, store.node.dtype)
        suffix = x.type.suffix
        function = f"store.{suffix}.p0" if is_run else f"scatter.{suffix}.v{self.width}p0"
        arguments = x, pointers, f"i32 {x.type.dtype.itemsize}", self.mask
        call = self.writer.call("void", f"llvm.masked.{function}", *arguments)
        self.writer.lines.append(f"call {call}")

    def term(self, reduction: Node) -> Register:
        """What this turn adds to a reduction."""
        op, term = reduction.detail[0], reduction.operands[0]
        if op == "add" and term.op == "mul":
            # The entries of a Gram matrix share a few factors, so those are masked instead.
            return self.writer.operation("mul", *(self.or_else(x, 0) for x in term.operands))
        return self.or_else(term, neutral(op, term.dtype))

    def or_else(self, node: Node, filler: float) -> Register:
        if (node, filler) not in self.masked:
            x = self.vectors[node]
            filled = self.writer.operation("select", self.mask, x, constant(filler, x.type))
            self.masked[node, filler] = filled
        return self.masked[node, filler]
