"""A function of a few numbers, compiled for a vector of lanes at a time.

    void step(ptr old, ptr new, ptr constants, ptr next)

This is the shape of a solver's step: no loop over points, but loops that run until all lanes end.
Each array but `constants` holds a vector for each of its numbers.
"""

import collections

from jax.extend import core

from leafwise.programs._roles import Role
from leafwise.programs.native._expressions import FLOAT64, Expr, Graph
from leafwise.programs.native._instructions import Register, Type, Writer, constant
from leafwise.programs.native._lane import needed
from leafwise.programs.native._scalarise import Repeated, unrolled
from leafwise.programs.native._values import inline


def step_text(closed: core.ClosedJaxpr, width: int) -> str:
    """The function `step`, for a trace from three vectors of float64 to one."""
    _, (output,) = inline(closed, [Role.LANE] * 3, with_loops=True)
    body = _Body(width)
    for place, node in enumerate(unrolled(Graph(), output)):
        body.store(node, place)
    parameters = ", ".join(f"ptr noalias %{name}" for name in ("old", "new", "constants", "next"))
    return "\n".join(
        [
            f"define internal void @step({parameters}) noinline nounwind {{",
            "body:",
            *body.writer.lines,
            "ret void\n}",
            *body.writer.callees.values(),
        ]
    )


class _Body:
    """The code for one vector of lanes. It reads `%old` and `%new`, and writes `%next`."""

    def __init__(self, width: int) -> None:
        self.writer, self.width = Writer("%body"), width
        self.known: collections.ChainMap[Expr, Register] = collections.ChainMap()

    def _address(self, array: str, place: int) -> str:
        return self.writer.assign(f"getelementptr double, ptr {array}, i64 {place * self.width}")

    def _type(self, node: Expr) -> Type:
        return Type(node.dtype, self.width if self.width > 1 else 0)

    def store(self, node: Expr, place: int) -> None:
        x = self.value(node)
        self.writer.lines.append(f"store {x}, ptr {self._address('%next', place)}")

    def value(self, root: Expr) -> Register:
        for node in needed([root], self.known):
            if node.op == "repeated" and node not in self.known:
                self._repeat(node.detail[0])
            if node not in self.known:
                self.known[node] = self._computed(node)
        return self.known[root]

    def _computed(self, node: Expr) -> Register:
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

    def _repeat(self, loop: Repeated) -> None:
        writer, lines = self.writer, self.writer.lines
        starts = [self.value(node) for node in loop.starts]
        before, head, turn, after = writer.block, writer.name(), writer.name(), writer.name()
        writer.enter(head)
        phis, olds = len(lines), [Register(start.type, writer.name()) for start in starts]
        self.known.update(zip(loop.carried, olds, strict=True))
        going = self.value(loop.going)
        more = writer.across("or", going) if going.type.width else going
        lines.append(f"br {more}, label {turn}, label {after}")
        writer.begin(turn)
        self.known = self.known.new_child()  # what a turn computes may never be computed
        news = [
            writer.operation("select", going, self.value(node), old)
            for node, old in zip(loop.following, olds, strict=True)
        ]
        self.known = self.known.parents
        lines.append(f"br label {head}")
        lines[phis:phis] = [
            f"{old.name} = phi {old.type} [{start.name}, {before}], [{new.name}, {writer.block}]"
            for old, start, new in zip(olds, starts, news, strict=True)
        ]
        writer.begin(after)
        self.known.update(zip(loop.results, olds, strict=True))
