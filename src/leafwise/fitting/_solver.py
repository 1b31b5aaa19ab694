"""A bounded trust-region method, as pure steps on vectors. Single and batched fits share it.

The scaling and the search for the damping follow Moré, "The Levenberg-Marquardt algorithm:
implementation and theory" (1978). Distance is measured by the gain, the fall in cost that a full
Newton step promises, which is the square of that step's length in standard errors.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from leafwise.fitting._quadratic import Algebra, Damped, Normal, Quadratic, Spectral, or_one
from leafwise.fitting._status import NEEDS_ACCURACY, RUNNING, Status
from leafwise.params import float_info

Array = jax.Array


class Geometry(NamedTuple):
    """What is known of the coordinates when compiling.

    Attributes:
        eps: The precision of each.
        boxed: Whether any has bounds.
        curved: Which belong to a bijector.
        logarithmic_below: Below what value each acts as the log of a distance from an edge.
        open_above: Which of those reach infinity, not an edge, as they grow.
    """

    eps: Any
    boxed: bool
    curved: Any
    logarithmic_below: Any
    open_above: Any


class Settings(NamedTuple):
    """What can change without compiling again."""

    lower: Any
    upper: Any
    tolerance: Any
    max_steps: Any
    loss_scale: Any


class State(NamedTuple):
    """A fit in progress.

    Attributes:
        trial: Where to evaluate next.
        predicted: The fall in cost that the quadratic promises there.
        scale: The largest scale that each coordinate has had since the last restart.
        lowest: The lowest cost so far.
        best_gain: The smallest gain since the cost last fell by more than rounding.
        idle: How many steps since then have been too small to measure.
        restarted: The cost at the last restart.
        level: Whether the gradient had vanished at the last restart.
        blocked: Which coordinates a bound has cut short in the trial step.
        bracketed: Which have had their gradient change sign in a recent trial.
        largest: The largest scale that each has ever had.
    """

    x: Array
    at: Quadratic
    trial: Array
    predicted: Array
    scale: Array
    radius: Array
    first_cost: Array
    lowest: Array
    best_gain: Array
    idle: Array
    restarted: Array
    level: Array
    blocked: Array
    bracketed: Array
    largest: Array
    steps: Array
    status: Array


class _Noise(NamedTuple):
    """Sizes of a change in cost.

    Attributes:
        unit: That of moving by one standard error.
        floor: That of rounding the coordinates, or of underflow.
        resolution: The smallest that can be measured.
    """

    unit: Array
    floor: Array
    resolution: Array


def initial(x: Array, blank: Quadratic, valid: Array) -> State:
    """The state before the first evaluation. `blank` gives the shapes of a quadratic."""
    zero, no = jnp.zeros((), x.dtype), jnp.zeros(x.shape, bool)
    never = zero + jnp.inf
    return State(
        x=x,
        at=blank._replace(cost=zero + jnp.nan),
        trial=x,
        predicted=zero,
        scale=jnp.zeros_like(x),
        radius=zero,
        first_cost=zero,
        lowest=never,
        best_gain=never,
        idle=jnp.int32(0),
        restarted=never,
        level=jnp.bool_(False),
        blocked=no,
        bracketed=no,
        largest=jnp.zeros_like(x),
        steps=jnp.int32(-1),
        status=jnp.where(valid, RUNNING, Status.INVALID_START).astype(jnp.int32),
    )


def choose(condition: Any, yes: Any, no: Any) -> Any:
    """One tree or the other."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)


class Solver(NamedTuple):
    """The method for one fit. `dof` is None for a likelihood, whose cost has its own unit."""

    algebra: Algebra
    geometry: Geometry
    settings: Settings
    dof: Any

    def advance(self, state: State, found: Quadratic) -> State:
        """The next state, given the quadratic at `state.trial`."""
        before = state
        state, accepted, finite = self._judge(state, found)
        noise = self._noise(state)
        free = self.free(state)
        trial, blocked, newton = self._propose(state, free, before.blocked & accepted)
        step = trial - state.x
        predicted = -2 * jnp.sum(state.at.gradient * step) - self.algebra.bend(state.at, step)

        quiet = jnp.abs(before.predicted) <= noise.resolution
        fell = before.lowest - state.lowest > noise.resolution
        progress = fell | (newton.gain < 0.7 * state.best_gain)
        waking = accepted & (predicted > 4 * jnp.abs(before.predicted))
        state = state._replace(
            trial=trial,
            predicted=predicted,
            blocked=blocked,
            best_gain=jnp.where(progress, newton.gain, state.best_gain),
            idle=jnp.where(progress, 0, state.idle + (quiet & ~waking)),
        )
        state = self._conclude(state, free, newton, noise)
        status = jnp.where((state.steps == 0) & ~finite, Status.NON_FINITE, state.status)
        return state._replace(status=jnp.where(before.status == RUNNING, status, before.status))

    def _judge(self, state: State, found: Quadratic) -> tuple[State, Array, Array]:
        """Accept or reject the trial, and resize the trust region."""
        first, old = state.steps < 0, state.at
        finite = jnp.isfinite(found.cost) & jnp.all(jnp.isfinite(found.gradient + found.scale))
        step, noise = state.trial - state.x, self._noise(state)
        fall = old.cost - found.cost
        # Gradients still measure a fall that rounding hides in the cost itself.
        small = jnp.maximum(noise.resolution, 1e-4 * noise.unit)
        hidden = (state.predicted <= small) & (jnp.abs(found.cost - state.lowest) <= small)
        fall = jnp.where(hidden, -jnp.sum((old.gradient + found.gradient) * step), fall)
        ratio = jnp.where(finite & (state.predicted > 0), fall / state.predicted, -1)
        accepted = first | (ratio > 1e-4)

        length = _length(or_one(state.scale) * step)
        grown = jnp.maximum(state.radius, jnp.where(ratio > 0.75, 2, 0) * length)
        radius = jnp.where(ratio < 0.25, 0.25 * jnp.minimum(length, state.radius), grown)
        radius = jnp.where(state.predicted == 0, state.radius, radius)
        x, at = choose(accepted, (state.trial, found), (state.x, old))
        nearby = jnp.abs(found.cost - old.cost) <= small
        turned = nearby & (jnp.sign(old.gradient) * jnp.sign(found.gradient) < 0)
        state = state._replace(
            x=x,
            at=at,
            scale=jnp.maximum(state.scale, at.scale),
            first_cost=jnp.where(first, at.cost, state.first_cost),
            lowest=jnp.minimum(state.lowest, at.cost),
            bracketed=turned | (state.bracketed & (nearby | ~accepted)),
            largest=jnp.maximum(state.largest, at.scale),
            steps=state.steps + 1,
        )
        radius = jnp.where(first | (radius < 0), self._first_radius(state), radius)
        return state._replace(radius=radius), accepted, finite

    def _logarithmic(self, x: Array) -> Any:
        return x < self.geometry.logarithmic_below if self.geometry.curved.any() else False

    def _first_radius(self, state: State) -> Array:
        """Room to change each parameter by its own size, unless all are near zero."""
        own = _length(state.scale * jnp.where(self._logarithmic(state.x), 1, state.x))
        descent = _length(state.at.gradient / or_one(state.scale))
        return jnp.where(own > 1e-4 * descent, own, descent)

    def _noise(self, state: State) -> _Noise:
        cost, eps = jnp.abs(state.at.cost), self.geometry.eps
        size = jnp.maximum(jnp.abs(state.x), self.geometry.curved)
        # On data that are all zero, rounding shrinks with the coordinates until squares underflow.
        terms = size.size + (0 if self.dof is None else jnp.maximum(self.dof, 0))
        underflow = jnp.asarray(terms, cost.dtype) * float_info(cost.dtype).tiny
        floor = jnp.sum((eps * size * state.at.scale) ** 2) + underflow
        resolution = 16 * eps.max() * cost + 4 * floor
        if self.dof is None:
            # An objective far smaller than any log-likelihood is solved on its own scale.
            unit = jnp.minimum(jnp.maximum(cost, state.first_cost - state.at.cost), 1)
            return _Noise(unit, floor, resolution)
        unit = cost / jnp.maximum(self.dof, 1)
        return _Noise(unit, floor, resolution + 8 * jnp.sqrt(floor) * jnp.sqrt(unit))

    def at_edge(self, state: State) -> Array:
        """Which logarithmic coordinates are heading for infinity, with nothing left to gain."""
        if not self.geometry.curved.any():
            return jnp.zeros(state.x.shape, bool)
        noise, pull = self._noise(state), jnp.abs(state.at.gradient)
        outward = self._logarithmic(state.x) & (state.at.gradient * state.x <= 0)
        spent = pull <= jnp.maximum(1e-11 * noise.unit, noise.resolution)
        flat = (state.at.scale <= 1e-2 * state.scale) & (state.largest > 0)
        return jnp.asarray(outward & spent & flat & (pull >= 0.5 * state.at.scale**2))

    def free(self, state: State) -> Array:
        """Which coordinates can move downhill."""
        x, gradient = state.x, state.at.gradient
        pressed = (x <= self.settings.lower) & (gradient >= 0)
        pressed |= (x >= self.settings.upper) & (gradient <= 0)
        inert = (state.at.scale == 0) & (gradient == 0)
        return jnp.asarray(~(pressed | inert | self.at_edge(state)))

    def lost(self, state: State) -> Array:
        """Which coordinates have run off to where they no longer affect the cost."""
        x, edge = state.x, self.at_edge(state)
        # A parameter on a limit, such as an amplitude of zero, may rightly switch others off.
        limited = jnp.any((x <= self.settings.lower) | (x >= self.settings.upper) | edge)
        vanished = (state.largest > 0) & (state.at.scale == 0) & ~limited & ~self._is_exact(state)
        return jnp.asarray(vanished | (edge & self.geometry.open_above & (x > 0)))

    def _is_exact(self, state: State) -> Array:
        return jnp.abs(state.at.cost) <= 100 * self._noise(state).floor

    def drowned(self, state: State) -> Array:
        """Which coordinates of an exact fit have come to matter less than its rounding.

        A flat spectrum is fitted by a peak of height 1e-17, whose position means nothing.
        """
        scale, eps = state.at.scale, self.geometry.eps
        effect = scale * jnp.maximum(jnp.abs(state.x), self.geometry.curved)
        slight = effect**2 <= 1e4 * self._noise(state).floor
        faded = scale <= jnp.sqrt(eps) * state.largest
        return jnp.asarray(self._is_exact(state) & slight & faded & ~self.at_edge(state))

    def _propose(self, state: State, free: Array, landing: Array) -> tuple[Array, Array, Damped]:
        """The next trial, which coordinates a bound cut short, and the full Newton step."""
        x, scale, settings = state.x, or_one(state.scale), self.settings
        if not (self.geometry.boxed or self.geometry.curved.any()):
            solve = self.algebra.solver(state.at, scale, free, jnp.zeros_like(x))
            z, newton = _within(solve, state.radius, x)
            return x + jnp.where(free, z / scale, 0), jnp.zeros_like(free), newton
        # A bound is where models degenerate, so the first step towards one stops short of it.
        share = jnp.where(landing, 1, 0.9).astype(x.dtype)
        down, up = share * (settings.lower - x), share * (settings.upper - x)
        reach = jnp.where(self._logarithmic(x), 3, jnp.maximum(jnp.abs(x), 3))
        down = jnp.where(self.geometry.curved, jnp.maximum(down, -reach), down)
        up = jnp.where(self.geometry.curved, jnp.minimum(up, reach), up)

        def hold_what_overshoots(carry: Any) -> Any:
            moving, step, newton, rounds, _ = carry
            held = jnp.where(moving, 0, step)
            z, full = _within(self.algebra.solver(state.at, scale, moving, held), state.radius, x)
            step = jnp.where(moving, z / scale, held)
            over = moving & ((step < down) | (step > up))
            newton = choose(rounds == 0, full, newton)
            return moving & ~over, jnp.clip(step, down, up), newton, rounds + 1, jnp.any(over)

        start = free, jnp.zeros_like(x), _nothing(x), 0, True
        moving, step, newton, _, _ = jax.lax.while_loop(
            lambda c: c[-1], hold_what_overshoots, start
        )
        blocked = free & ~moving
        trial = jnp.clip(x + step, settings.lower, settings.upper)
        edge = jnp.where(step < 0, settings.lower, settings.upper)
        lands = blocked & landing & (step != 0) & ~self.geometry.curved
        return jnp.where(lands, edge, trial), blocked, newton

    def _conclude(self, state: State, free: Array, newton: Damped, noise: _Noise) -> State:
        """Stop, restart with fresh scales, or carry on."""
        at, gain, eps = state.at, newton.gain, self.geometry.eps.max()
        near = gain <= self.settings.tolerance**2 * noise.unit
        if isinstance(self.algebra, Spectral):
            # Any gradient left over bends a flat direction, and would hide it.
            spent = (gain <= eps**1.75 * noise.unit) | (state.idle > 0)
            near &= (newton.least * eps**0.8 > 1e-3) | spent
        stuck = (state.idle >= jnp.where(gain <= noise.floor, 1, 5)) | ~jnp.isfinite(gain)
        close = gain <= jnp.maximum(1e-4 * noise.unit, noise.floor * eps ** (-2 / 3))
        converged = near | (stuck & close)
        # Scales left over from a far start can make live directions look flat.
        stale = jnp.any(free & (state.scale > 10 * at.scale) & (at.scale > 0))
        doubtful = converged & stale & (newton.least < 1)
        renewed = state.restarted - at.cost > 10 * noise.resolution
        restart = doubtful | (stuck & ~close & renewed)

        # Where a column of the Jacobian vanishes at the minimum itself, the gain never does.
        size = jnp.sqrt(jnp.abs(at.cost) if self.dof is not None else noise.unit)
        pull = jnp.where(free, jnp.abs(at.gradient), 0) / size
        level = jnp.all(pull <= eps ** (1 / 3) * state.scale)
        outward = self.geometry.curved & (at.gradient * state.x <= 0)
        settled = (pull <= eps ** (1 / 3) * at.scale) | state.bracketed | outward
        converged |= stuck & (level | state.level) & jnp.all(settled)

        ending = jnp.where(converged & ~jnp.any(self.lost(state)), Status.CONVERGED, Status.STALLED)
        going = jnp.where(state.steps >= self.settings.max_steps, Status.MAX_STEPS, RUNNING)
        status = jnp.where((converged | stuck) & ~restart, ending, going)
        if isinstance(self.algebra, Normal):
            unsure = ~(newton.least >= 1) | (status == Status.STALLED)
            status = jnp.where(unsure, NEEDS_ACCURACY, status)
        fresh = state._replace(
            trial=state.x,
            predicted=jnp.zeros_like(gain),
            scale=at.scale,
            radius=-jnp.ones_like(gain),
            idle=jnp.int32(0),
            restarted=at.cost,
            level=level,
        )
        changed = ("trial", "predicted", "scale", "radius", "idle", "restarted", "level")
        updates = {f: jnp.where(restart, getattr(fresh, f), getattr(state, f)) for f in changed}
        return state._replace(**updates, status=status.astype(jnp.int32))  # type: ignore[arg-type]


def _length(vector: Array) -> Array:
    return jnp.sqrt(jnp.sum(vector * vector))


def _nothing(x: Array) -> Damped:
    zero = jnp.zeros((), x.dtype)
    return Damped(jnp.zeros_like(x), zero, zero, zero)


def _within(solve: Any, radius: Array, x: Array) -> tuple[Array, Damped]:
    """The best scaled step no longer than about `radius`, and the undamped solution."""

    def refine(carry: Any) -> Any:
        damping, _, newton, tries, _ = carry
        found = solve(damping)
        length = _length(found.step)
        # Newton's method on 1 / length, which is concave and nearly linear in the damping.
        damping += (length / radius - 1) * length * (length / found.slope)
        again = (length > 1.1 * radius) & (tries < 12) & jnp.isfinite(damping)
        step = found.step * jnp.where(length > 1.1 * radius, radius / length, 1)
        return damping, step, choose(tries == 0, found, newton), tries + 1, again

    start = jnp.zeros((), x.dtype), jnp.zeros_like(x), _nothing(x), 0, True
    _, step, newton, _, _ = jax.lax.while_loop(lambda carry: carry[-1], refine, start)
    return step, newton
