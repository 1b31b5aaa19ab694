"""What compiled iterations work on, and how they share their time with Python.

An iteration alternates between an evaluation at a point and a step. A step takes the vectors
`state`, `found` and `constants`, all in float64. It gives the next state and then two flags:
whether to go on, and whether it refuses what was found. A refusal leaves the state as it was, for
the caller to evaluate in another way. Idle lanes are stepped too, so a step must end on any input.
"""

import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

GOES_ON = 1.0, 0.0
"""The flags of a step that goes on, and refuses nothing."""

FLAGS = len(GOES_ON)

MAX_GROWTH, MAX_TURNS = 16, 2**20
"""A slice has at most this many times the turns of the last, whose time may have misled, and this
many in all."""

LOG_ENTRIES = 256
"""How many states a loop can log in one slice."""


class Iterates(NamedTuple):
    """Some iterations in progress.

    Attributes:
        states: A column for each, which is updated in place.
        rows: Which row of the data each is evaluated on.
        point: Where in a state the point to evaluate at is.
        dtype: What that point is rounded to.
        settings: The evaluation's other inputs, which are the same for all.
        sources: For each number that a step finds, its place in an evaluation, or -1 for zero.
        check: Called between slices of the work. It may raise.
        observe: If given, is shown every step that a loop takes: the columns, which may repeat,
            and their states after it.
    """

    states: NDArray[np.float64]
    rows: NDArray[np.int64]
    constants: NDArray[np.float64]
    point: slice
    dtype: np.dtype[Any]
    settings: list[NDArray[Any]]
    sources: NDArray[np.int64]
    check: Callable[[], None] = lambda: None
    observe: Callable[[NDArray[Any], NDArray[Any]], None] | None = None

    def blank_log(self) -> NDArray[np.float64]:
        """Room for a loop to write rows, each a column's number and then its state."""
        log = np.empty((LOG_ENTRIES if self.observe else 0, 1 + len(self.states)))
        log[:, 0] = -1
        return log

    def read_log(self, log: NDArray[np.float64]) -> None:
        """Pass on the rows that a loop has written."""
        if self.observe and len(written := log[log[:, 0] >= 0]):
            self.observe(written[:, 0].astype(int), written[:, 1:].T)


def slices(seconds: float, check: Callable[[], None], turns: int = 1) -> Iterator[int]:
    """Without end, how many turns of a compiled loop to take next so as to last about this long.

    Python hears Ctrl-C only between them.
    """
    while True:
        check()
        began = time.perf_counter()
        yield turns
        share = max((time.perf_counter() - began) / seconds, 1 / MAX_GROWTH)
        turns = min(max(1, int(turns / share)), MAX_TURNS)
