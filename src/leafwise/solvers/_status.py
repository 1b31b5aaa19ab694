"""How a fit ended."""

import enum


class Status(enum.IntEnum):
    """How a fit ended. Only `CONVERGED` is success.

    Attributes:
        CONVERGED: At a stationary point, to within `tolerance` or the limit of rounding.
        MAX_STEPS: Still moving when `max_steps` ran out.
        STALLED: No step lowers the cost, but the point is not a well-defined minimum.
        NON_FINITE: The function or its derivatives are NaN or infinite at the start.
        INVALID_START: A row of a batch starts outside its bounds or domain.
        SADDLE: The gradient vanishes, but the objective falls in some direction.
        WEAK_SIGNAL: Stopped early, because some part of the model was fitting only noise.
        SKIPPED: `where` left this row of a batch out, or it has no points. That is not a failure.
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
