"""Guess a batch's starts a block of rows at a time: only rows with points, and only once."""

import contextlib
from typing import Any

import jax
import numpy as np

from leafwise.curves._points import flat
from leafwise.curves._solving import Choices
from leafwise.curves._start import Draft, Start
from leafwise.fitting import Journal, digest
from leafwise.tree import is_numeric, walk

BLOCK_ROWS = 2**13
"""About a second's work at most, which is all that an interruption loses."""


def guessed_in_blocks(
    draft: Draft,
    choices: Choices,
    fixed: set[str],
    shared: set[str],
    journal: Journal | None,
    *,
    is_robust: bool,
    counts: bool,
) -> Start:
    """The start, with every missing field guessed. `fixed` and `shared` name leaves."""
    start, points = draft.given, draft.points
    if not draft.has_guesses:
        return start

    def guesses(some: Draft, rows: Any) -> dict[str, Any]:
        by_row = {selector: limits[rows] for selector, limits in choices.by_row.items()}
        found = some.guessed(
            choices.free, by_row, fixed, shared, is_robust=is_robust, counts=counts
        )
        draft.alike = some.alike
        return found

    has_points = flat(points.used).any(axis=1)
    wanted = np.flatnonzero(has_points)
    is_one_block = has_points.all() and (shared or len(wanted) <= BLOCK_ROWS)
    if not wanted.size or (is_one_block and not journal):
        return Start(start.one, start.rows | guesses(draft, slice(None)))
    stage = journal and journal.stage(_description(draft, choices, is_robust, counts), np.zeros(0))
    blocks = list(stage.finished()) if stage else []
    is_left = has_points.copy()
    for block in blocks:
        is_left[block["rows"]] = False
    with stage.keeping() if stage else contextlib.nullcontext(lambda block: None) as keep:
        for rows in (
            [wanted] if shared else np.split(wanted, range(BLOCK_ROWS, len(wanted), BLOCK_ROWS))
        ):
            if is_left[rows].any():
                blocks.append({"rows": rows, "guesses": guesses(draft.rows(rows), rows)})
                keep(blocks[-1])
    if not is_left.any():  # which shapes are alike is learnt only by guessing
        guesses(draft.rows(wanted[:1]), wanted[:1])
    rows = np.concatenate([block["rows"] for block in blocks])
    found = jax.tree.map(lambda *each: np.concatenate(each), *(x["guesses"] for x in blocks))
    # A row with no points is never fitted, so any start will do for it.
    places = np.zeros(len(has_points), int)
    places[rows] = np.arange(len(rows))
    return Start(start.one, start.rows | {path: values[places] for path, values in found.items()})


def _description(draft: Draft, choices: Choices, is_robust: bool, counts: bool) -> dict[str, str]:
    points, leaves = draft.points, walk(draft.given.model()).leaves()
    errors = [x for x in (points.sigma, points.covariance) if x is not None]
    return {
        "data": digest([*points.variables, *points.widths, points.y, *errors]),
        "curve": ", ".join(leaf.path for leaf in leaves),
        "starts": digest(leaf.value for leaf in leaves if is_numeric(leaf.value)),
        "limits": f"{choices.free} {digest(choices.by_row.values())}",
        "options": str((choices.fixed, is_robust, counts)),
    }
