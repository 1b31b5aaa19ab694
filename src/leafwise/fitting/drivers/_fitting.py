"""Fit the rows of one block by whichever method the task names."""

import numpy as np

from leafwise.fitting.drivers._estimates import Estimates, estimates
from leafwise.fitting.drivers._first_order import descend
from leafwise.fitting.drivers._review import solve
from leafwise.fitting.drivers._search import Search, Stopped
from leafwise.fitting.drivers._several import best_start, compared
from leafwise.fitting.drivers._sources import RowSource
from leafwise.fitting.drivers._starting import refusal, search_from
from leafwise.fitting.drivers._task import Task
from leafwise.fitting.evaluators import Block, Evaluator
from leafwise.solvers import Array, Eigenbasis, State, Status, put, take


def settle(search: Search, rows: Array, state: State) -> Stopped:
    """Where fits end, with those that cannot begin left as they are."""
    method = descend if search.task.options.is_first_order else solve
    is_refused = (state.status == Status.INVALID_START) | (search.used(rows) == 0)
    if not is_refused.any():
        return method(search, rows, state)
    size, count = state.x.shape
    axes = Eigenbasis(np.zeros((size, size, count)), np.zeros((size, count), np.int8))
    if search.task.options.is_first_order and not search.task.options.errors:
        axes = Eigenbasis(None, None)
    stopped = Stopped(state._replace(at=state.at._replace(matrix=None)), axes, axes, is_refused)
    if (lanes := np.flatnonzero(~is_refused)).size:
        stopped = put(stopped, lanes, method(search, rows[lanes], take(state, lanes)))
    return stopped


def fit_block(task: Task, block: Block, entries: Array) -> tuple[Search, Estimates]:
    """Fit every row. The block has each row once for each start, one after the other."""
    starts = task.options.starts
    search, status = search_from(task, block, entries.repeat(starts, axis=1))
    if starts > 1:
        rows, stopped, ends = best_start(search, status, starts, settle)
        return search, compared(search, estimates(search, rows, stopped, entries), ends)
    rows = np.arange(block.count)
    stopped = settle(search, rows, search.begin(rows, search.start)._replace(status=status * 1.0))
    return search, estimates(search, rows, stopped, entries)


def fit_one(task: Task, evaluator: Evaluator, source: RowSource) -> Estimates:
    """A single fit as a batch of one, or an error that says why it could not begin."""
    search, found = fit_block(task, *source.read(evaluator, np.zeros(1, int), task.options.starts))
    if found.status[0] == Status.NON_FINITE:
        raise refusal(search)
    return found
