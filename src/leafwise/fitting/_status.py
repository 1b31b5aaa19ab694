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
    """

    CONVERGED = 0
    MAX_STEPS = 1
    STALLED = 2
    NON_FINITE = 3
    INVALID_START = 4
    SADDLE = 5
    WEAK_SIGNAL = 6


ADVICE = {
    Status.MAX_STEPS: "It reached the step limit. Start closer, add bounds, or raise max_steps.",
    Status.STALLED: (
        "No step lowers the cost, yet this is not a minimum. Try another start, add bounds, and "
        "check that the function is smooth and finite here."
    ),
    Status.NON_FINITE: (
        "The function or its derivatives are not finite at the start. Check the data for NaN, "
        "which needs nan_policy='omit' or jnp.nansum, and start away from singular points."
    ),
    Status.INVALID_START: "The start lies outside its bounds or domain. Move it inside.",
    Status.SADDLE: (
        "This is a saddle point, where the Hessian is not positive definite. Start away from it, "
        "and give symmetric parameters different values."
    ),
    Status.WEAK_SIGNAL: (
        "Some part of the model has nothing but noise to follow, so further steps would gain "
        "nothing significant. Leave that part out, or fix its shape."
    ),
}
