"""Expressions as one LLVM function: a loop over lanes, and in it the loops over points.

    i64 kernel(i64 lanes, (environment, rows, [scratch,] *lane_inputs, *outputs))

It is given a tuple of NumPy arrays. It returns 0, or 1 at a row that is out of range. The
environment holds 64-bit words: the number of rows, an address for each input, and then lengths,
offsets, literals and other addresses. Since none of those is in the text, traces that differ only
in them share their code.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from leafwise.programs._roles import Role, Unsupported
from leafwise.programs.native._calls import write_calls
from leafwise.programs.native._compile import Kernel, Processor, object_layout
from leafwise.programs.native._expressions import Array, Expr
from leafwise.programs.native._lane import MAX_WITH_BUFFERS, Lane, needed
from leafwise.programs.native._loop import Loop
from leafwise.programs.native._passes import keep_costly_values, passes
from leafwise.programs.native._scalarise import Store
from leafwise.programs.native._values import TOO_LARGE, Value

MIN_COPIED = 16
"""A short output with fewer elements compiles sooner as separate stores than as a loop."""


class KernelSource(NamedTuple):
    """The text of a kernel, and what it needs to run.

    Attributes:
        words: The end of the environment, which follows the addresses of the inputs.
        held: What those words point to, which must be kept alive.
        libm: The functions that it calls in C's library.
        scratch: How many bytes of zeros it needs for its buffers.
    """

    text: str
    words: list[int]
    held: list[Array | Kernel]
    libm: frozenset[str]
    scratch: int


def _with_buffers(stores: Sequence[Store]) -> list[Expr]:
    """All that these stores need, with the buffers that they read and all that those need."""
    found: set[Expr] = set()
    roots = [store.node for store in stores]
    while more := needed(roots, found):
        found.update(more)
        roots = [node.detail for node in more if node.op == "read"]
    return sorted(found, key=lambda node: node.serial)


def _write(lane: Lane, stores: Sequence[Store]) -> None:
    """At each depth the routines run, and then the loops that read their results."""
    nodes = _with_buffers(stores)
    if buffers := [node for node in nodes if node.op == "buffer" and node.operands]:
        lane.most = MAX_WITH_BUFFERS
    if len(nodes) > lane.most:
        raise Unsupported(TOO_LARGE)
    results = [node for node in buffers if node.detail.maker != "loop"]
    fills = [
        Store(node, 0, turns, piece)
        for node in buffers
        if node.detail.maker == "loop"
        for turns, piece in zip(node.detail.settings, node.operands, strict=True)
    ]
    loops = passes(nodes, [*stores, *fills])
    if buffers:
        keep_costly_values(loops, nodes)
    for depth in range(max((node.depth for node in nodes), default=0) + 1):
        write_calls(lane, [node for node in results if node.depth == depth], nodes)
        for loop in loops:
            if loop.depth == depth:
                Loop(lane, loop).write(loop.reductions, loop.stores)
        for store in fills:
            if store.node.depth == depth and not isinstance(store.turns, Expr):
                lane.store(store)
    for output, group in itertools.groupby(stores, lambda store: store.output):
        rest = [store for store in group if not isinstance(store.turns, Expr)]
        if len(rest) >= MIN_COPIED and rest[0].turns is None and rest[0].node.dtype.kind == "f":
            assert isinstance(output, int)
            lane.copy_out(output, [store.node for store in rest])
        else:
            for store in rest:
                lane.store(store)


def emit(
    inputs: Sequence[Value], outputs: Sequence[Value], stores: Sequence[Store], processor: Processor
) -> KernelSource:
    """The kernel that makes these stores."""
    lane = Lane(inputs, outputs, processor)
    _write(lane, stores)
    arrays = ["%environment", "%rows", *["%scratch"] * bool(lane.scratch)]
    arrays += [f"%in{k}" for k, value in enumerate(inputs) if value.params["role"] is Role.LANE]
    arrays += [f"%out{k}" for k in range(len(outputs))]
    parameters = ", ".join(["i64 %lanes", *(f"ptr noalias {name}" for name in arrays)])
    items, data = object_layout()
    unpacking = "\n".join(
        f"{name}.item = getelementptr i8, ptr %tuple, i64 {items + 8 * k}\n"
        f"{name}.array = load ptr, ptr {name}.item\n"
        f"{name}.data = getelementptr i8, ptr {name}.array, i64 {data}\n"
        f"{name} = load ptr, ptr {name}.data"
        for k, name in enumerate(arrays)
    )
    stack = "\n".join(
        f"{name} = alloca [{size} x i8], align {8 * processor.width}"
        for name, size in lane.stack.items()
    )
    body, callees = "\n".join(lane.writer.lines), "\n".join(lane.writer.callees.values())
    # The lanes have their own function so that no arithmetic moves past a change of mode.
    text = f"""
define internal i64 @lanes({parameters}) noinline nounwind "denormal-fp-math"="preserve-sign" {{
entry:
{stack}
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
define i64 @kernel(i64 %lanes, ptr %tuple) nounwind {{
{unpacking}
{processor.flush.enter}
%status = call i64 @lanes({parameters})
{processor.flush.leave}
ret i64 %status
}}
{processor.flush.declarations}
{callees}
"""
    return KernelSource(text, lane.words, lane.held, frozenset(lane.writer.libm), lane.scratch)
