"""How a fit ended."""

import enum


class Status(enum.IntEnum):
    """How a fit ended. Only `CONVERGED` is success.

    Attributes:
        CONVERGED: At a stationary point, to within `tolerance` or the limit of rounding.
        MAX_STEPS: Still moving when `max_steps` ran out.
        STALLED: No step lowers the cost, yet the point is not a minimum that the data pin down.
        NON_FINITE: The function or its derivatives are NaN or infinite at the start.
        INVALID_START: A row of a batch starts outside its bounds or domain.
        SADDLE: The gradient vanishes, but the objective falls in some direction.
        WEAK_SIGNAL: Stopped early, because all that was left to gain is what noise could offer.
        SKIPPED: A row of a batch is outside `where`, or has no points. That is no failure.
    """

    CONVERGED = 0
    MAX_STEPS = 1
    STALLED = 2
    NON_FINITE = 3
    INVALID_START = 4
    SADDLE = 5
    WEAK_SIGNAL = 6
    SKIPPED = 7


RUNNING, NEEDS_ACCURACY = -1, -2
"""In place of a status, for a fit that has not ended: it takes another step, or needs an algebra
that keeps more digits to do so."""
