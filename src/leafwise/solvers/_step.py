"""The best step within the trust region and the bounds."""

from typing import NamedTuple

from leafwise.solvers._arrays import anywhere, choose, length, or_one, repeat_while, total
from leafwise.solvers._namespace import Array, namespace
from leafwise.solvers._quadratic import Algebra, Damped, Solve
from leafwise.solvers._state import Geometry, Region, State, Trial

TOO_LONG, TOO_SHORT = 1.1, 0.7
"""A damped step between these shares of the radius is as good as one that fits it exactly."""

APPROACH = 0.5
"""The share of the way to a bound that the first step towards it goes. Models degenerate on their
bounds, so only a second such step lands there."""

LOG_REACH = 3
"""The furthest that a logarithmic coordinate moves in a step, a factor of 20. Its quadratic says
nothing about what lies further."""


class Proposal(NamedTuple):
    """A trial, the damping that gave it, and the full Newton step from the same point."""

    trial: Trial
    damping: Array
    newton: Damped


def propose(
    algebra: Algebra, state: State, geometry: Geometry, free: Array, landing: Array
) -> Proposal:
    """The next trial. The coordinates in `landing` may reach their bounds."""
    xp, x, at, region = namespace(state.x), state.x, state.at, state.region
    scale = or_one(region.scale)
    down, up = _room(x, geometry, landing)
    solve = algebra.solver(at, scale, free, xp.zeros_like(x))
    steepness = length(xp.where(free, at.gradient / scale, 0))
    search = _search_damping(solve, region, steepness, algebra.damping_tries)

    def overshoots(carry: tuple[Array, Array]) -> Array:
        moving, step = carry
        return moving & ((step < down) | (step > up))

    def hold_what_overshoots(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        over = overshoots(carry)
        moving = carry[0] & ~over
        held = xp.where(moving, 0, xp.minimum(xp.maximum(carry[1], down), up))
        rest = _shortened(algebra.solver(at, scale, moving, held)(search.damping).step, region)
        return moving, xp.where(anywhere(over), xp.where(moving, rest / scale, held), carry[1])

    step = xp.where(free, _shortened(search.step, region) / scale, 0)
    moving, step = repeat_while(overshoots, hold_what_overshoots, (free, step))
    blocked = free & ~moving
    lands = blocked & landing & (step != 0) & ~geometry.curved
    target = xp.minimum(xp.maximum(x + step, geometry.lower), geometry.upper)
    target = xp.where(lands, xp.where(step < 0, geometry.lower, geometry.upper), target)
    predicted = -2 * total(at.gradient * (target - x)) - algebra.quadratic_form(at, target - x)
    return Proposal(Trial(target, predicted, blocked), search.damping, search.newton)


def _room(x: Array, geometry: Geometry, landing: Array) -> tuple[Array, Array]:
    """How far down and up each coordinate may step."""
    xp = namespace(x)
    down, up = geometry.lower - x, geometry.upper - x
    down, up = xp.where(landing, down, APPROACH * down), xp.where(landing, up, APPROACH * up)
    reach = xp.where(geometry.logarithmic(x), LOG_REACH, xp.maximum(xp.abs(x), LOG_REACH))
    reach = xp.where(geometry.curved, reach, xp.inf)
    return xp.maximum(down, -reach), xp.minimum(up, reach)


def _shortened(step: Array, region: Region) -> Array:
    size = length(step)
    return step * namespace(step).where(size > TOO_LONG * region.radius, region.radius / size, 1)


class _DampingSearch(NamedTuple):
    """`step` is what `damping` gave. `least` is too little damping, and `following` is next."""

    step: Array
    damping: Array
    newton: Damped
    least: Array
    following: Array
    tries: Array
    going: Array


def _search_damping(
    solve: Solve, region: Region, steepness: Array, most_tries: int
) -> _DampingSearch:
    """The damping whose scaled step is about as long as the radius, or none if that is shorter."""
    xp, radius = namespace(region.scale), region.radius

    def refine(last: _DampingSearch) -> _DampingSearch:
        damping, first = last.following, last.tries == 0
        found = solve(damping)
        size = length(found.step)
        # Newton's method on 1 / size, which is concave in the damping, never overshoots.
        least = damping + (size / radius - 1) * size * (size / found.slope)
        # Where H is indefinite there is no step to go by. The gradient alone would need this much.
        indefinite = xp.isnan(size)
        least = xp.fmax(last.least, xp.where(indefinite, 4 * damping + steepness / radius, least))
        following = xp.where(first, xp.maximum(least, region.damping), least)
        misfit = (size > TOO_LONG * radius) | (size < TOO_SHORT * radius) & (least < damping)
        tries = last.tries + 1
        going = xp.isfinite(following) & xp.where(
            indefinite, tries < 3 * most_tries, misfit & (tries < most_tries)
        )
        newton = choose(first, found, last.newton)
        step, damping = choose(
            indefinite & ~first, (last.step, last.damping), (found.step, damping)
        )
        return choose(
            last.going, _DampingSearch(step, damping, newton, least, following, tries, going), last
        )

    nothing, zero = xp.zeros_like(region.scale), xp.zeros_like(radius)
    start = _DampingSearch(
        nothing, zero, Damped(nothing, zero, zero, zero), zero, zero, zero, zero == 0
    )
    return repeat_while(lambda search: search.going, refine, start)
