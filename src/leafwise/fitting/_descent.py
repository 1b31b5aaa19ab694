"""Minimise with gradients alone: SciPy's L-BFGS-B, or an Optax optimiser.

Neither knows how far it is from a minimum in standard errors. Conjugate gradients on products with
the Hessian tell that, and find saddles, in memory linear in the number of parameters.
"""

import importlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.fitting._objective import Method, Objective, Row
from leafwise.fitting._problem import Problem
from leafwise.fitting._quadratic import Quadratic, or_one
from leafwise.fitting._single import bound, iterate
from leafwise.fitting._solution import Ending, Solution, ending, finish
from leafwise.fitting._solver import Settings, choose
from leafwise.fitting._status import RUNNING, Status
from leafwise.params import float_info

Array = jax.Array

_CHECK_EVERY = 10


def _conjugate_gradients(times: Any, vector: Array, enough: Any) -> tuple[Array, Any]:
    """A lower bound on `vector . H^-1 . vector`, and whether `H` curved downwards on the way."""
    start = jnp.sum(vector**2)
    eps = float_info(vector.dtype).eps

    def step(carry: Any) -> Any:
        count, rest, direction, gain, largest, _, _ = carry
        bent, before = times(direction), jnp.sum(rest**2)
        bend = jnp.sum(direction * bent)
        curvature = bend / jnp.sum(direction**2)
        largest = jnp.maximum(largest, jnp.abs(curvature))
        gain += before**2 / jnp.abs(bend)
        rest -= before / bend * bent
        after = jnp.sum(rest**2)
        more = (bend > 0) & (gain <= enough) & (after > eps**2 * start)
        more &= count + 1 < min(3 * len(vector), 100)
        downhill = curvature < -1e-4 * largest
        return count + 1, rest, rest + after / before * direction, gain, largest, downhill, more

    zero = jnp.zeros((), vector.dtype)
    last = jax.lax.while_loop(
        lambda c: c[-1], step, (0, vector, vector, zero, zero, False, start > 0)
    )
    return last[3], last[5]


class _Slope:
    """The gradient of a likelihood at `x`, and products with its Hessian where it is free."""

    def __init__(self, objective: Objective, shared: Any, row: Row, settings: Settings, x: Array):
        both = objective.derivatives.sloped(lambda x: objective.value(shared, row, x))
        gradient, linear, self.value = objective.derivatives.linearize(both, x)
        pressed = (x <= settings.lower) & (gradient >= 0) | (x >= settings.upper) & (gradient <= 0)
        self.free, self.gradient = ~pressed, jnp.where(pressed, 0, gradient)
        self.times = lambda v: jnp.where(pressed, 0, linear(v))
        self.eps = objective.eps

    def is_near(self, tolerance: Any, first_value: Any) -> Array:
        unit = jnp.minimum(2 * jnp.maximum(jnp.abs(self.value), first_value - self.value), 1)
        enough = jnp.maximum(tolerance**2 * unit, 32 * self.eps * jnp.abs(self.value))
        return _conjugate_gradients(self.times, self.gradient, enough)[0] <= enough

    def is_saddle(self) -> Any:
        probe = jax.random.normal(jax.random.key(0), self.free.shape, self.gradient.dtype)
        return _conjugate_gradients(self.times, jnp.where(self.free, probe, 0), jnp.inf)[1]


def _ending(
    objective: Objective, shared: Any, row: Row, settings: Settings, x: Any, status: Any, steps: Any
) -> Ending:
    """Confirm where a first-order method stopped."""
    stationary = status == Status.CONVERGED
    if objective.method.errors:
        # The covariance needs a Hessian anyway, and Newton steps settle the last digits.
        settings = settings._replace(max_steps=jnp.where(stationary, 50, 0), tolerance=1e-6)
        state = iterate(objective, shared, row._replace(start=x), settings)
        end = ending(objective, row, settings, state)
        status = jnp.where(stationary, end.status, status)
        return end._replace(steps=steps, status=status.astype(jnp.int32))
    slope = _Slope(objective, shared, row, settings, x)
    status = jnp.where(stationary & slope.is_saddle(), Status.SADDLE, status).astype(jnp.int32)
    at = Quadratic(2 * slope.value, slope.gradient, or_one(0 * x), None)  # type: ignore[arg-type]
    pinned = (x <= settings.lower) | (x >= settings.upper)
    return Ending(x, at, ~pinned, pinned, jnp.int32(-1), steps, status)


def descend(objective: Objective, shared: Any, row: Row, settings: Settings) -> Ending:
    """Run an Optax optimiser, projected onto the box, and keep the best point it visits."""
    optimizer = importlib.import_module("optax").with_extra_args_support(objective.method.optimizer)

    def value(x: Array) -> Array:
        return objective.value(shared, row, x)

    def step(_: Any, carry: Any) -> Any:
        x, state, best, lowest = carry
        gradient, now = objective.derivatives.sloped(value)(x)
        best, lowest = choose((now < lowest) & jnp.isfinite(now), (x, now), (best, lowest))
        updates, state = optimizer.update(
            gradient, state, x, value=now, grad=gradient, value_fn=value
        )
        moved = jnp.clip(x + updates, settings.lower, settings.upper).astype(x.dtype)
        return moved, state, best, lowest

    def block(carry: Any) -> Any:
        inner, steps, _ = carry
        count = jnp.minimum(_CHECK_EVERY, settings.max_steps - steps)
        x, state, best, lowest = jax.lax.fori_loop(0, count, step, inner)
        now = value(x)
        # On a tie in rounding, the later point is the better one.
        later = jnp.isfinite(now) & (now <= lowest + 4 * objective.eps * jnp.abs(lowest))
        best, lowest = choose(later, (x, now), (best, lowest))
        near = _Slope(objective, shared, row, settings, best).is_near(settings.tolerance, first)
        status = jnp.where(steps + count >= settings.max_steps, Status.MAX_STEPS, RUNNING)
        status = jnp.where(jnp.all(jnp.isfinite(x)), status, Status.STALLED)
        status = jnp.where(near, Status.CONVERGED, status)
        return (x, state, best, lowest), steps + count, status.astype(jnp.int32)

    gradient, first = objective.derivatives.sloped(value)(row.start)
    finite = jnp.isfinite(first) & jnp.all(jnp.isfinite(gradient))
    status = jnp.where(
        row.valid, jnp.where(finite, RUNNING, Status.NON_FINITE), Status.INVALID_START
    )
    start = (row.start, optimizer.init(row.start), row.start, first)
    (_, _, best, _), steps, status = jax.lax.while_loop(
        lambda carry: carry[2] == RUNNING, block, (start, jnp.int32(0), status.astype(jnp.int32))
    )
    return _ending(objective, shared, row, settings, best, status, steps)


def _with_optax(objective: Objective, data: Any, start: Any, settings: Settings) -> Solution:
    shared = objective.stages.shared(data)
    row = objective.prepare(shared, [], start, settings)
    return finish(
        objective, shared, row, settings, descend(objective, shared, row, settings), start
    )


def solve_with_optax(problem: Problem, method: Method, start: Any, settings: Settings) -> Any:
    """The solution from the starting entries, by the method's optimiser."""
    return bound(_with_optax, problem, method, start, settings)()


def _prepare(objective: Objective, data: Any, start: Any, settings: Settings) -> Any:
    shared = objective.stages.shared(data)
    return shared, objective.prepare(shared, [], start, settings)


def _value_and_gradient(objective: Objective, _: Any, shared: Any, row: Row, x: Array) -> Any:
    return objective.derivatives.sloped(lambda x: objective.value(shared, row, x))(x)[::-1]


def _confirm(objective: Objective, _: Any, prepared: Any, settings: Settings, stop: Any) -> Any:
    (shared, row), (start, x, first, status, steps) = prepared, stop
    if not objective.method.errors:
        near = _Slope(objective, shared, row, settings, x).is_near(settings.tolerance, first)
        unfinished = jnp.where(status == Status.CONVERGED, Status.STALLED, status)
        status = jnp.where(near & (status != Status.NON_FINITE), Status.CONVERGED, unfinished)
    end = _ending(objective, shared, row, settings, x, status, steps)
    return finish(objective, shared, row, settings, end, start)


def solve_with_lbfgs(
    problem: Problem, method: Method, start: Any, settings: Settings, advance: Callable[[int], None]
) -> Any:
    """The solution from the starting entries, by L-BFGS-B on compiled gradients."""
    from scipy import optimize

    shared, row = prepared = bound(_prepare, problem, method, start, settings, fetch=False)()
    x = np.asarray(row.start)
    evaluate = bound(_value_and_gradient, problem, method, shared, row, x)
    first, gradient = last = evaluate()
    status, steps = Status.NON_FINITE, 0

    def function(x: Any) -> tuple[float, Any]:
        nonlocal last
        found = evaluate(shared, row, x.astype(problem.dtype))
        if np.isfinite(found[0]) and np.isfinite(found[1]).all():
            last = found
            return float(found[0]), found[1].astype(float)
        # The line search gives up on NaN, but backs away from a rise.
        return float(max(first, last[0]) + abs(first) + 1), -last[1].astype(float)

    if np.isfinite(first) and np.isfinite(gradient).all():
        status = Status.MAX_STEPS
        boxed = np.isfinite(settings.lower).any() or np.isfinite(settings.upper).any()
        limit = int(settings.max_steps)
        if limit:
            found = optimize.minimize(
                function,
                x.astype(float),
                jac=True,
                method="L-BFGS-B",
                bounds=optimize.Bounds(settings.lower, settings.upper) if boxed else None,
                callback=lambda intermediate_result: advance(1),
                options={"maxiter": limit, "maxfun": 50 * limit, "ftol": 0, "gtol": 0, "maxls": 50},
            )
            x, steps = found.x.astype(problem.dtype), found.nit
            status = Status.MAX_STEPS if steps >= limit else Status.CONVERGED
    stop = start, x, first, np.int32(status), np.int32(steps)
    return bound(_confirm, problem, method, prepared, settings, stop)()
