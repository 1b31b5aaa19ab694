"""A function of a few numbers, which updates the rows of an array a vector of rows at a time.

    void kernel(i64 lanes, ptr rows, ptr states, ptr found, ptr constants)

This is the shape of a solver's step: no loop over points, but loops that run until all lanes end.
"""

import collections
import ctypes
from collections.abc import Sequence

import numpy as np
from jax.extend import core

from leafwise.programs._roles import Role
from leafwise.programs.native._compile import Processor, load_object, object_code
from leafwise.programs.native._expressions import FLOAT64, INT64, Array, Graph, Node
from leafwise.programs.native._instructions import Register, Type, Writer, constant
from leafwise.programs.native._lane import needed
from leafwise.programs.native._scalarise import Repeated, unrolled
from leafwise.programs.native._values import inline

_SIGNATURE = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * 4)


def compile_in_place(closed: core.ClosedJaxpr, processor: Processor, *, is_wide: bool) -> bytes:
    """Object code for a trace from vectors `state`, `found` and `constants` to the next state.

    Code that is not `is_wide` takes a lane at a time. It compiles sooner, and runs slower.
    """
    inputs, (output,) = inline(closed, [Role.LANE] * 3, with_loops=True)
    body = _Body(processor.width if is_wide else 1)
    for place, node in enumerate(unrolled(Graph(), output)):
        body.store(node, place)
    text = _function(body, inputs[0].shape[0], inputs[1].shape[0], processor)
    return object_code(text, processor, is_optimised=is_wide)


class InPlaceProgram:
    """Loaded object code, and the lengths of the vectors that it was compiled for."""

    def __init__(self, code: bytes, lengths: Sequence[int]) -> None:
        self._kernel, self._lengths = load_object(code), tuple(lengths)
        self._function = _SIGNATURE(self._kernel.address)

    def __call__(self, states: Array, rows: Array, found: Array, constants: Array) -> None:
        """Update these rows of `states`, given a column of `found` for each."""
        state, each, shared = self._lengths
        expected = (
            (states, FLOAT64, (len(states), state)),
            (rows, INT64, (len(rows),)),
            (found, FLOAT64, (each, len(rows))),
            (constants, FLOAT64, (shared,)),
        )
        for array, dtype, shape in expected:
            is_dense = array.flags.c_contiguous and array.flags.aligned
            if array.dtype != dtype or array.shape != shape or not is_dense:
                raise ValueError(f"A dense array of {dtype} and shape {shape} is needed.")
        if not states.flags.writeable:
            raise ValueError("States that can be written to are needed.")
        if not len(rows) or rows.view(np.uint64).max() >= len(states):
            raise IndexError(f"Rows from 0 to {len(states) - 1} are needed.")
        self._function(len(rows), *(x.ctypes.data for x in (rows, states, found, constants)))


class _Body:
    """The code for one vector of lanes. It reads `%old` and `%new`, and writes `%next`."""

    def __init__(self, width: int) -> None:
        self.writer, self.width, self.block = Writer(), width, "%body"
        self.known: collections.ChainMap[Node, Register] = collections.ChainMap()

    def _address(self, array: str, place: int) -> str:
        return self.writer.assign(f"getelementptr double, ptr {array}, i64 {place * self.width}")

    def _type(self, node: Node) -> Type:
        return Type(node.dtype, self.width if self.width > 1 else 0)

    def store(self, node: Node, place: int) -> None:
        x = self.value(node)
        self.writer.lines.append(f"store {x}, ptr {self._address('%next', place)}")

    def value(self, root: Node) -> Register:
        for node in needed([root], self.known):
            if node.op == "repeated" and node not in self.known:
                self._repeat(node.detail[0])
            if node not in self.known:
                self.known[node] = self._computed(node)
        return self.known[root]

    def _computed(self, node: Node) -> Register:
        writer, of = self.writer, self._type(node)
        if node.value is not None:
            return constant(node.value.item(), of)
        if node.op != "lane":
            return writer.compute(node, [self.known[operand] for operand in node.operands])
        number, place = node.detail
        if number < 2:
            address = self._address(("%old", "%new")[number], place)
            return writer.write(of, f"load {of}, ptr {address}")
        address = writer.assign(f"getelementptr double, ptr %constants, i64 {place}")
        x = writer.write(Type(FLOAT64), f"load double, ptr {address}")
        return writer.splat(x, of.width) if of.width else x

    def _begin(self, label: str) -> None:
        self.writer.lines.append(f"{label[1:]}:")
        self.block = label

    def _repeat(self, loop: Repeated) -> None:
        writer, lines = self.writer, self.writer.lines
        starts = [self.value(node) for node in loop.starts]
        before, head, turn, after = self.block, writer.name(), writer.name(), writer.name()
        lines.append(f"br label {head}")
        self._begin(head)
        phis, olds = len(lines), [Register(start.type, writer.name()) for start in starts]
        self.known.update(zip(loop.carried, olds, strict=True))
        going = self.value(loop.going)
        more = writer.across("or", going) if going.type.width else going
        lines.append(f"br {more}, label {turn}, label {after}")
        self._begin(turn)
        self.known = self.known.new_child()  # what a turn computes may never be computed
        news = [
            writer.operation("select", going, self.value(node), old)
            for node, old in zip(loop.following, olds, strict=True)
        ]
        self.known = self.known.parents
        lines.append(f"br label {head}")
        lines[phis:phis] = [
            f"{old.name} = phi {old.type} [{start.name}, {before}], [{new.name}, {self.block}]"
            for old, start, new in zip(olds, starts, news, strict=True)
        ]
        self._begin(after)
        self.known.update(zip(loop.results, olds, strict=True))


_COPY = """
define internal void @copy(ptr %to, i64 %to.step, ptr %from, i64 %from.step, i64 %count) {
entry:
br label %turn
turn:
%k = phi i64 [0, %entry], [%k.next, %turn]
%source = phi ptr [%from, %entry], [%source.next, %turn]
%target = phi ptr [%to, %entry], [%target.next, %turn]
%x = load double, ptr %source
store double %x, ptr %target
%source.next = getelementptr double, ptr %source, i64 %from.step
%target.next = getelementptr double, ptr %target, i64 %to.step
%k.next = add i64 %k, 1
%more = icmp slt i64 %k.next, %count
br i1 %more, label %turn, label %done
done:
ret void
}"""


def _function(body: _Body, state: int, each: int, processor: Processor) -> str:
    """The loop over vectors of lanes. The last vector is filled by repeating the last lane."""
    width, gather, scatter = body.width, [], []
    for k in range(width):
        gather.append(f"""%at{k} = add i64 %first, {k}
%lane{k} = call i64 @llvm.smin.i64(i64 %at{k}, i64 %last)
%entry{k} = getelementptr i64, ptr %rows, i64 %lane{k}
%row{k} = load i64, ptr %entry{k}
%state{k} = getelementptr [{state} x double], ptr %states, i64 %row{k}
%found{k} = getelementptr double, ptr %found, i64 %lane{k}
%old{k} = getelementptr double, ptr %old, i64 {k}
%new{k} = getelementptr double, ptr %new, i64 {k}
%next{k} = getelementptr double, ptr %next, i64 {k}
call void @copy(ptr %old{k}, i64 {width}, ptr %state{k}, i64 1, i64 {state})
call void @copy(ptr %new{k}, i64 {width}, ptr %found{k}, i64 %lanes, i64 {each})""")
        scatter.append(
            f"call void @copy(ptr %state{k}, i64 1, ptr %next{k}, i64 {width}, i64 {state})"
        )
    return "\n".join(
        [
            "define void @kernel(i64 %lanes, ptr %rows, ptr %states, ptr %found, ptr %constants) {",
            "entry:",
            f"%old = alloca [{state * width} x double], align 64",
            f"%next = alloca [{state * width} x double], align 64",
            f"%new = alloca [{each * width} x double], align 64",
            "%last = sub i64 %lanes, 1",
            processor.flush.enter,
            "br label %body\nbody:",
            "%first = phi i64 [0, %entry], [%following, %latch]",
            *gather,
            *body.writer.lines,
            *scatter,
            "br label %latch\nlatch:",
            f"%following = add i64 %first, {width}",
            "%more = icmp slt i64 %following, %lanes",
            "br i1 %more, label %body, label %done\ndone:",
            processor.flush.leave,
            "ret void\n}",
            _COPY,
            "declare i64 @llvm.smin.i64(i64, i64)",
            processor.flush.declarations,
            *body.writer.callees.values(),
        ]
    )
