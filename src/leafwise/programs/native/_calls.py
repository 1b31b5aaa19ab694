"""The calls of the routines that fill buffers."""

import collections
from collections.abc import Sequence

from leafwise.programs.native._compile import compile_kernel
from leafwise.programs.native._expressions import Expr
from leafwise.programs.native._lane import Lane
from leafwise.programs.native._routines import COLUMNS, routine_text


def write_calls(lane: Lane, results: Sequence[Expr], nodes: Sequence[Expr]) -> None:
    """Fill these buffers, which are in order. `nodes` holds everything that reads them."""
    waiting = list(results)
    while waiting:
        ready = [x for x in waiting if not any(source in waiting for source in x.operands)]
        waiting = [x for x in waiting if x not in ready]
        products = collections.defaultdict(list)
        for result in ready:
            if result.detail.maker.startswith("multiply"):
                products[result.operands[0], result.detail].append(result)
            else:
                _call(lane, result, [result, *result.operands], _integers(result, nodes))
        for (matrix, contents), same in products.items():
            for start in range(0, len(same), COLUMNS):
                some = (same[start : start + COLUMNS] * COLUMNS)[:COLUMNS]
                vectors = [result.operands[1] for result in some]
                sizes = vectors[0].detail.size, contents.size
                _call(lane, some[0], [*some, *vectors, matrix], sizes)


def _integers(result: Expr, nodes: Sequence[Expr]) -> Sequence[int]:
    (maker, size, settings), sizes = result.detail, [x.detail.size for x in result.operands]
    if maker == "correlate":
        return *sizes, *settings, *_wanted(result, nodes)
    return (size, *settings) if maker == "accumulate" else (sizes[0], size)


def _wanted(result: Expr, nodes: Sequence[Expr]) -> tuple[int, int]:
    """The range of a buffer that is read. Most models drop half of a full convolution."""
    places = [
        node.operands[0].value for node in nodes if node.op == "read" and node.detail is result
    ]
    known = [at for at in places if at is not None]
    if len(known) < len(places):
        return 0, result.detail.size
    return min(int(at.min()) for at in known), max(int(at.max()) for at in known) + 1


def _call(lane: Lane, result: Expr, buffers: Sequence[Expr], integers: Sequence[int]) -> None:
    text = routine_text(result.detail.maker, lane.processor.width, result.operands[0].dtype)
    kernel = compile_kernel(text, frozenset(), lane.processor)
    lane.held.append(kernel)
    arguments = [f"ptr {lane.buffer(node)}" for node in buffers]
    arguments += [f"i64 {lane.word(number)}" for number in integers]
    lane.writer.lines.append(
        f"call void {lane.word(kernel.address, 'ptr')}({', '.join(arguments)})"
    )
    lane.check_size()
