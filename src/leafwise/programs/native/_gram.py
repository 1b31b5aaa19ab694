"""Sums of the products of every pair of a few factors, by one routine that all kernels share.

Such sums outnumber the registers, and code for each would grow as the square of the parameters.
So a loop writes the factors of a block of points to the stack, and the routine multiplies those.
"""

import collections
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from leafwise.programs.native._expressions import FLOAT64, Expr
from leafwise.programs.native._instructions import Register, Type, Writer

TILE = 3
"""The side of a square of sums. Nine hide the latency of addition, and fit in 16 registers."""

MIN_SUMS = 16
"""Fewer sums than this stay in registers, which is quicker."""


class Gram(NamedTuple):
    """Factors, and for each sum of a product of two, its place in the matrix of totals."""

    factors: list[Expr]
    places: dict[Expr, int]

    @property
    def side(self) -> int:
        """That of the matrix, which is a whole number of tiles."""
        return _padded(len(self.factors))


def _padded(count: int) -> int:
    return -(-count // TILE) * TILE


def find_grams(reductions: Sequence[Expr]) -> list[Gram]:
    """The Gram matrices among the reductions of one loop."""
    partners: dict[Expr, dict[Expr, Expr]] = collections.defaultdict(dict)
    for node in reductions:
        term = node.operands[0]
        if node.detail[0] == "add" and term.op == "mul" and node.dtype == FLOAT64:
            a, b = term.operands
            partners[a][b] = partners[b][a] = node
    grams: list[Gram] = []
    taken: set[Expr] = set()
    for seed in [x for x in partners if x in partners[x]]:
        factors = [x for x in partners[seed] if len(partners[x]) >= TILE]
        places = {
            partners[a][b]: i * _padded(len(factors)) + j
            for i, a in enumerate(factors if seed not in taken else ())
            for j, b in enumerate(factors[: i + 1])
            if b in partners[a]
        }
        # The routine computes the whole triangle, so at least half of that must be wanted.
        if len(places) >= max(MIN_SUMS, len(factors) ** 2 / 4):
            grams.append(Gram(factors, places))
            taken.update(factors)
    return grams


@functools.cache
def routine(width: int) -> str:
    """The text of a function that adds to the tiles of `totals` on and below its diagonal.

    Its block holds `side` vectors every `stride` vectors, and ends `count` vectors from its start.
    """
    vector, number = Type(FLOAT64, width), Type(FLOAT64)
    pairs = list(itertools.product(range(TILE), repeat=2))
    writer = Writer()

    def load(start: str, offset: int) -> Register:
        address = writer.assign(f"getelementptr {vector}, ptr {start}, i64 {offset}")
        return writer.write(vector, f"load {vector}, ptr {address}")

    left, right = ([load(start, k) for k in range(TILE)] for start in ("%left", "%right"))
    sums, phis = [], []
    for i, j in pairs:
        old = Register(vector, writer.name())
        product = writer.operation("mul", left[i], right[j])
        sums.append(writer.operation("fusing_add", old, product))
        phis.append(f"{old.name} = phi {vector} [zeroinitializer, %tile], [{sums[-1].name}, %turn]")
    products, writer.lines = "\n".join(writer.lines), []
    for (i, j), total in zip(pairs, sums, strict=True):
        row = writer.assign(f"mul i64 %side, {i}")
        address = writer.assign(f"getelementptr double, ptr %corner, i64 {row}")
        address = writer.assign(f"getelementptr double, ptr {address}, i64 {j}")
        old = writer.write(number, f"load double, ptr {address}")
        new = writer.operation("add", old, writer.across("add", total))
        writer.lines.append(f"store {new}, ptr {address}")
    carried, additions, callees = map("\n".join, (phis, writer.lines, writer.callees.values()))
    return f"""
define void @kernel(ptr %block, i64 %count, i64 %stride, ptr %totals, i64 %side) nounwind {{
entry:
br label %tile
tile:
%i = phi i64 [0, %entry], [%next.i, %add]
%j = phi i64 [0, %entry], [%next.j, %add]
br label %turn
turn:
%at = phi i64 [0, %tile], [%next.at, %turn]
{carried}
%point = getelementptr {vector}, ptr %block, i64 %at
%left = getelementptr {vector}, ptr %point, i64 %i
%right = getelementptr {vector}, ptr %point, i64 %j
{products}
%next.at = add i64 %at, %stride
%more = icmp slt i64 %next.at, %count
br i1 %more, label %turn, label %add
add:
%above = mul i64 %i, %side
%before = add i64 %above, %j
%corner = getelementptr double, ptr %totals, i64 %before
{additions}
%diagonal = icmp eq i64 %i, %j
%down = add i64 %i, {TILE}
%along = add i64 %j, {TILE}
%next.i = select i1 %diagonal, i64 %down, i64 %i
%next.j = select i1 %diagonal, i64 0, i64 %along
%inside = icmp slt i64 %next.i, %side
br i1 %inside, label %tile, label %done
done:
ret void
}}
{callees}
"""
