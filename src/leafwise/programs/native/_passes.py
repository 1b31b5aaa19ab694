"""The loops of a lane, in order, and what each leaves in memory for a later one."""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from leafwise.programs.native._buffers import Contents, buffer
from leafwise.programs.native._expressions import INT64, Expr
from leafwise.programs.native._scalarise import Store

MIN_KEPT = 8
"""A value that took fewer operations than this is computed again, which spares the cache."""

_SLOW = frozenset({"div", "sqrt", "call"})


@dataclasses.dataclass
class Pass:
    """A loop over points.

    Attributes:
        recalled: The values that it reads rather than computes, and the buffer of each.
    """

    depth: int
    length: int
    reductions: list[Expr] = dataclasses.field(default_factory=list)
    stores: list[Store] = dataclasses.field(default_factory=list)
    recalled: dict[Expr, Expr] = dataclasses.field(default_factory=dict)


def passes(nodes: Sequence[Expr], stores: Iterable[Store]) -> list[Pass]:
    """One for each length, and again for the work that needs its results."""
    found: dict[tuple[int, int], Pass] = {}

    def at(depth: int, length: int) -> Pass:
        return found.setdefault((depth, length), Pass(depth, length))

    for node in nodes:
        if node.op == "reduce":
            at(node.depth - 1, node.detail[1]).reductions.append(node)
    for store in stores:
        if isinstance(store.turns, Expr):
            at(store.node.depth, store.turns.length).stores.append(store)
    return sorted(found.values(), key=lambda each: each.depth)


def _is_look_up(node: Expr) -> bool:
    """Whether each turn reads memory at a place that is computed."""
    return node.op in ("load", "read") and bool(node.length) and node.operands[0].value is None


def keep_costly_values(loops: Sequence[Pass], nodes: Sequence[Expr]) -> None:
    """Have each loop store what a later one would otherwise take long to compute again."""
    costs: dict[Expr, int] = {}
    for node in nodes:
        if node.length and node.operands:
            own = MIN_KEPT if node.op in _SLOW or _is_look_up(node) else 1
            costs[node] = min(own + sum(costs.get(x, 0) for x in node.operands), MIN_KEPT)
    owners: dict[Expr, Pass] = {}
    for loop in loops:
        pending = [*(x.operands[0] for x in loop.reductions), *(x.node for x in loop.stores)]
        seen = set()
        while pending:
            if (node := pending.pop()) in seen or node not in costs:
                continue
            seen.add(node)
            if (owner := owners.setdefault(node, loop)) is loop or costs[node] < MIN_KEPT:
                pending += node.operands
                continue
            turns = node.graph.constant(np.arange(node.length), INT64)
            kept = buffer(node.graph, node.dtype, [node], Contents("loop", node.length, (turns,)))
            if (store := Store(kept, 0, turns, node)) not in owner.stores:
                owner.stores.append(store)
            loop.recalled[node] = kept
