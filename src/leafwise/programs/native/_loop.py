"""The code for a loop over points."""

from collections.abc import Sequence

import numpy as np

from leafwise.programs.native._compile import compile_kernel
from leafwise.programs.native._expressions import BOOL, FLOAT64, DType, Expr, neutral
from leafwise.programs.native._gram import Gram, find_grams, routine
from leafwise.programs.native._instructions import Register, Type, constant
from leafwise.programs.native._lane import WORD, Lane, in_memory, needed
from leafwise.programs.native._passes import Pass
from leafwise.programs.native._positions import known
from leafwise.programs.native._scalarise import Store

BLOCK_BYTES = 24 * 1024
"""The factors of a block of points take this much, and so stay in a first-level cache of 32 KiB."""

_RARELY = '!{!"branch_weights", i32 32, i32 1}'
"""Marks a branch as rare, so that registers are saved for its call there and not in every turn."""


def _first_of_run(node: Expr) -> int | None:
    """The first of a table of positions, if they are consecutive."""
    if node.value is None or not node.length or (np.diff(node.value) != 1).any():
        return None
    return int(node.value[0])


class Loop:
    """A loop that takes a vector of points at a time. A mask covers those beyond the last."""

    def __init__(self, lane: Lane, work: Pass) -> None:
        self.lane, self.writer, self.recalled = lane, lane.writer, work.recalled
        self.width = lane.processor.width
        self.length = lane.word(work.length)
        self.turn = self.writer.name()
        self.mask = Register(Type(BOOL, self.width), self.writer.name())
        self.vectors: dict[Expr, Register] = {}
        self.runs: dict[Expr, int | None] = {}
        self.addresses: dict[Expr | Store, tuple[str, Expr | None]] = {}

    def write(self, reductions: Sequence[Expr], stores: Sequence[Store]) -> None:
        """Write the loop that computes these reductions and makes these stores."""
        lane, writer, lines = self.lane, self.writer, self.writer.lines
        grams = find_grams(reductions)
        reductions = [node for node in reductions if not any(node in g.places for g in grams)]
        roots = [node.operands[0] for node in reductions] + [store.node for store in stores]
        roots += [factor for gram in grams for factor in gram.factors]
        varying = [x for x in needed(roots, lane.scalars, lane.totals, self.recalled) if x.length]
        self.prepare(varying, roots, stores)
        self.addresses |= {node: (lane.buffer(kept), None) for node, kept in self.recalled.items()}
        block = _GramFactors(lane, grams) if grams else None

        before, body, latch, after, following = writer.block, *(writer.name() for _ in range(4))
        writer.enter(body)
        phis, carried = len(lines), [(Register(WORD, self.turn), "0", following)]
        left = writer.splat(writer.write(WORD, f"sub i64 {self.length}, {self.turn}"), self.width)
        steps = ", ".join(f"i64 {k}" for k in range(self.width))
        lines.append(f"{self.mask.name} = icmp sgt {left}, <{steps}>")
        totals = {}
        for node in sorted([*self.recalled, *varying, *reductions], key=lambda node: node.serial):
            if node.op != "reduce":
                self.vectors[node] = self.vector(node)
                continue
            op, old = node.detail[0], Register(Type(node.dtype, self.width), writer.name())
            term = self.vectors[node.operands[0]]
            new = writer.operation("fusing_add" if op == "add" else op, old, term)
            totals[node] = writer.operation("select", self.mask, new, old)
            carried.append(
                (old, constant(neutral(op, node.dtype), old.type).name, totals[node].name)
            )
        for store in stores:
            self.store(store)
        lines.append(f"{following} = add i64 {self.turn}, {self.width}")
        more = writer.assign(f"icmp slt i64 {following}, {self.length}")
        if block:
            filled = Register(WORD, writer.name())
            factors = [[self.masked(factor) for factor in gram.factors] for gram in grams]
            carried.append((filled, "0", block.append(filled, factors, more, latch)))
        writer.enter(latch)
        lines.append(f"br i1 {more}, label {body}, label {after}")
        lines[phis:phis] = [
            f"{old.name} = phi {old.type} [{start}, {before}], [{new}, {latch}]"
            for old, start, new in carried
        ]
        writer.begin(after)
        for node, total in totals.items():
            lane.scalars[node] = writer.across(node.detail[0], total)
        lane.check_size()

    def prepare(
        self, varying: Sequence[Expr], roots: Sequence[Expr], stores: Sequence[Store]
    ) -> None:
        """Write what does not change in the loop: its scalars as vectors, and its addresses."""
        for node in [*(operand for user in varying for operand in user.operands), *roots]:
            if node.length or node in self.vectors:
                continue
            if node.value is not None and node.op != "literal":
                self.vectors[node] = constant(node.value.item(), Type(node.dtype, self.width))
            else:
                self.vectors[node] = self.writer.splat(self.lane.scalar(node), self.width)
        for node in varying:
            if node.op == "table":
                self.addresses[node] = self.lane.table(known(node)), None
            elif node.op in ("load", "read"):
                first, at = self.locate(node.operands[0])
                self.addresses[node] = self.lane.source(node, first), at
        for store in stores:
            assert isinstance(store.turns, Expr)
            first, at = self.locate(store.turns)
            self.addresses[store] = self.lane.long_output(store.output, store.offset + first), at

    def locate(self, at: Expr) -> tuple[int, Expr | None]:
        """Positions as the start of a run, or else as they are."""
        if at not in self.runs:
            self.runs[at] = _first_of_run(at)
        if (first := self.runs[at]) is not None:
            return first, None
        if at.op == "table" and at not in self.addresses:
            self.addresses[at] = self.lane.table(known(at)), None
        return 0, at

    def pointers(self, key: Expr | Store, dtype: DType) -> tuple[str, bool]:
        """The address of this turn's elements and True, or a vector of addresses and False."""
        address, at = self.addresses[key]
        if at is None:
            return f"ptr {self.lane.advance(address, dtype, self.turn)}", True
        if at not in self.vectors:
            self.vectors[at] = self.vector(at)
        each = f"getelementptr {in_memory(dtype)}, ptr {address}, {self.vectors[at]}"
        return f"<{self.width} x ptr> {self.writer.assign(each)}", False

    def vector(self, node: Expr) -> Register:
        if node.op not in ("table", "load", "read") and node not in self.recalled:
            return self.writer.compute(node, [self.vectors[operand] for operand in node.operands])
        of = Type(in_memory(node.dtype).dtype, self.width)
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

    def masked(self, node: Expr) -> Register:
        x = self.vectors[node]
        return self.writer.operation("select", self.mask, x, constant(0, x.type))


class _GramFactors:
    """The factors of a loop's Gram matrices, which gather on the stack until they are multiplied.

    The factors that pad a matrix to whole tiles are never written, and their sums never read.
    """

    def __init__(self, lane: Lane, grams: Sequence[Gram]) -> None:
        self.lane, self.writer, self.grams = lane, lane.writer, grams
        self.vector = Type(FLOAT64, lane.processor.width)
        vector_bytes = FLOAT64.itemsize * self.vector.width
        self.stride = sum(gram.side for gram in grams)
        self.capacity = max(1, BLOCK_BYTES // (vector_bytes * self.stride)) * self.stride
        lane.stack["%block"] = max(lane.stack["%block"], self.capacity * vector_bytes)
        kernel = compile_kernel(routine(self.vector.width), frozenset(), lane.processor)
        lane.held.append(kernel)
        self.routine = lane.word(kernel.address, "ptr")
        self.matrices = []
        for gram in grams:
            start, size = lane.reserve(gram.side**2), FLOAT64.itemsize * gram.side**2
            lane.totals |= {node: start + place for node, place in gram.places.items()}
            self.matrices.append(lane.advance("%totals", FLOAT64, str(start)))
            arguments = f"ptr {self.matrices[-1]}", "i8 0", f"i64 {size}", "i1 false"
            clear = self.writer.call("void", "llvm.memset.p0.i64", *arguments)
            self.writer.lines.append(f"call {clear}")

    def at(self, address: str, count: int | str) -> str:
        return self.writer.assign(f"getelementptr {self.vector}, ptr {address}, i64 {count}")

    def append(
        self, filled: Register, factors: Sequence[Sequence[Register]], more: str, latch: str
    ) -> str:
        """Add a turn's factors, multiply if the block is full or last, and give its new size."""
        writer, lines = self.writer, self.writer.lines
        turn, first, calls = self.at("%block", filled.name), 0, []
        count = writer.assign(f"add {filled}, {self.stride}")
        for gram, vectors, matrix in zip(self.grams, factors, self.matrices, strict=True):
            for k, x in enumerate(vectors):
                lines.append(f"store {x}, ptr {self.at(turn, first + k)}")
            block = f"ptr {self.at('%block', first)}, i64 {count}, i64 {self.stride}"
            calls.append(f"call void {self.routine}({block}, ptr {matrix}, i64 {gram.side})")
            first += gram.side
        has_room = writer.assign(f"icmp slt i64 {count}, {self.capacity}")
        waits, multiply = writer.assign(f"and i1 {has_room}, {more}"), writer.name()
        left = writer.assign(f"select i1 {has_room}, i64 {count}, i64 0")
        lines.append(f"br i1 {waits}, label {latch}, label {multiply}, !prof {_RARELY}")
        writer.begin(multiply)
        lines += calls
        return left
