"""One fit as a traced program: the loop of `_minimize`, with a flag in place of each branch.

Each round iterates from a proposed point, keeps the result if it is lower, and asks the generators
for the next point. So the program holds one solver step, which every restart reuses. A generator
that is not wanted runs its loop no times, and so costs little even under `vmap`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import numpy as np

from leafwise.fitting.drivers._implicit import Minimum, following
from leafwise.fitting.drivers._minimize import MAX_ROUNDS, PATIENCE
from leafwise.fitting.drivers._task import Options, criteria_of, geometry_of, unread_entries
from leafwise.fitting.drivers._traced_cost import Residuals, TracedCost
from leafwise.fitting.evaluators import SIZES
from leafwise.fitting.objectives import LeastSquares
from leafwise.fitting.tracing import Input, Problem
from leafwise.programs import Cache, has_corners, program_key, unchecked
from leafwise.solvers import (
    BESIDE,
    MAX_BUNDLED,
    RUNNING,
    Array,
    Bundle,
    CostTolerances,
    Curvature,
    Eigenbasis,
    Geometry,
    Index,
    Leftover,
    Probe,
    Scan,
    Solver,
    State,
    Status,
    StoppingCriteria,
    SumOfSquares,
    along_coordinates,
    along_flat_axes,
    begin,
    begin_bundle,
    below_rounding,
    choose,
    extend_bundle,
    for_each,
    from_jax,
    has_faint_coordinate,
    has_idle_part,
    inert,
    is_at_rest,
    is_finite,
    is_lost,
    is_noise,
    jnp,
    line_weights,
    lines_wanted,
    movable,
    namespace,
    off_the_bounds,
    on_bound,
    receding,
    rescaled,
    restart,
    revived,
    to_jax,
    verdict,
    weighted,
)
from leafwise.tree import plain_numpy

T = TypeVar("T")

MAX_PROGRAMS = 32
"""How many compiled loops are kept, for calls that are not themselves under `jit`."""

CARRIED_ON = -1
"""In place of a generator's number, for a round that starts from the fit itself."""

_programs = Cache[Callable[..., tuple[jax.Array, jax.Array, jax.Array]]](MAX_PROGRAMS)


def solve_traced(
    problem: Problem, options: Options, start: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The free entries, the status and the cost. The start and the data may be tracers."""
    chart, unread = problem.selection.solver_chart, problem.unread
    # What the function never reads stays at its start, and is differentiated as a fixed leaf is.
    is_unread = unread_entries(problem, unread)
    objective = LeastSquares(problem.size, "linear", 1.0, scale_errors=True, omits=False)
    widest = np.dtype(jax.dtypes.canonicalize_dtype(float))
    with jax.ensure_compile_time_eval():
        geometry = geometry_of(problem, is_unread[chart.nearest_entry])
    criteria = criteria_of(problem, objective, options, geometry, widest)
    function = Residuals(problem.jaxpr, chart, problem.dtype, objective.algebra(criteria.eps))
    key = problem.key, program_key(problem.jaxpr, order=2)
    program = _programs.get(key, lambda: jax.jit(functools.partial(_solve, function)))
    geometry = Geometry(*(column[:, 0] for column in geometry))
    criteria = StoppingCriteria._make(np.asarray(limit, widest) for limit in criteria)
    with unchecked():
        entries, status, cost = program(geometry, criteria, [start, *map(_array, problem.data)])
    return jax.numpy.where(is_unread, start, entries) if unread else entries, status, cost


def _array(leaf: Input) -> jax.Array:
    value = plain_numpy(leaf.value) if isinstance(leaf.value, np.ndarray) else leaf.value
    return value if isinstance(value, jax.Array) else jax.numpy.asarray(value, leaf.cast)


class _Round(NamedTuple):
    """The best fit so far, and what to try next.

    Attributes:
        proposed: The state to iterate from. If that is not running, it is the fit with its verdict.
        source: The number of the generator that proposed it, in the order of trying them.
        pause: The step at which the proposed fit is next looked at.
        to_beat: The cost below which it is kept, if it comes from a generator.
        moves: How many results have been kept.
    """

    best: State
    proposed: State
    source: Array
    pause: Array
    to_beat: Array
    residual_scale: Array
    has_scanned: Array
    moves: Array


def _solve(
    function: Residuals, geometry: Geometry, criteria: StoppingCriteria, inputs: Sequence[Array]
) -> tuple[Array, Array, Array]:
    start, *data = jax.lax.stop_gradient(inputs)
    cost = TracedCost.of(function, data, geometry, criteria)
    x = from_jax(function.chart.inverse(to_jax(start))).astype(float)
    is_valid = function.chart.contains(start).all()
    is_valid &= ((geometry.lower <= x) & (x <= geometry.upper)).all()
    x = jnp.where(is_valid, x, 0)
    state = _with_matrix(begin(x, function.algebra.rows - jnp.sum(~geometry.held)))
    state = _ending(state, jnp.where(is_valid, RUNNING, Status.INVALID_START))
    zero, source = jnp.zeros(()), jnp.asarray(CARRIED_ON, int)
    last = jax.lax.while_loop(
        lambda last: last.proposed.status == RUNNING,
        lambda last: _like(_next_round(cost, x, last), last),
        _Round(state, state, source, zero + PATIENCE, zero, zero + 1, zero != 0, zero),
    )
    state, scale = last.proposed, last.residual_scale
    has_begun = is_finite(state.at)
    entries = jnp.where(has_begun, function.entries(state.x), start)
    total = jnp.where(has_begun, state.at.cost * scale * scale, jnp.nan)
    values = jnp.concatenate([state.x, entries.astype(float), total[None]])
    found = Minimum(values, state, geometry, cost.tolerances(state), scale)
    values = following(function, found, inputs)
    return values[len(x) : -1].astype(function.dtype), state.status.astype(np.int32), values[-1]


def _next_round(cost: TracedCost, start: Array, last: _Round) -> _Round:
    """Iterate, keep what is lower, and then recondition, restart or diagnose."""
    cost = cost._replace(residual_scale=last.residual_scale)
    geometry, criteria = cost.geometry, cost.criteria
    again = _iterate(cost, last.proposed, last.pause)
    is_lower = is_finite(again.at) & (again.at.cost < last.to_beat)
    is_kept = is_lower | (last.source == CARRIED_ON)
    state, moves = choose(is_kept, again, last.best), last.moves + is_kept
    tolerances, scale = cost.tolerances(state), cost.suitable_scale(state)
    is_rescaled = scale != cost.residual_scale
    # A fall within the tolerance is no news.
    slight = jnp.maximum(tolerances.significant, criteria.tolerance**2 * tolerances.variance)
    to_beat = jnp.where(is_finite(state.at), state.at.cost - slight, jnp.inf)

    free = movable(state, geometry, tolerances) & ~below_rounding(state, geometry, tolerances)
    axes = cost.function.algebra.axes(state.at, free)
    axes = axes._replace(directions=jnp.where(free[:, None], axes.directions, 0))
    bundle = _bundle(cost, state, axes, tolerances)
    near = [
        _lowest(cost, state.x, _probes(cost, state, start, axes), to_beat, is_kept & ~is_rescaled),
        bundle.lowest,
        revived(state, start, geometry, tolerances),
    ]
    is_untried = is_kept | (last.source < np.arange(len(near)))
    is_proposed = (jnp.stack(near) != state.x).any(axis=1) & is_untried
    is_flat = (axes.kinds == Curvature.DETERMINED).sum() < free.sum()
    is_scanned = is_lost(state, is_flat, criteria, tolerances)
    is_scanned &= ~(last.has_scanned | is_proposed.any() | is_rescaled)
    far = _scanned(cost, start, is_scanned) if len(start) <= SIZES[-1] else state.x
    is_proposed = jnp.append(is_proposed, is_scanned & (far != state.x).any())
    is_restarted, source = is_proposed.any() & ~is_rescaled, is_proposed.argmax()

    restarted = restart(state, jnp.stack([*near, far])[source])
    restarted = restarted._replace(steps=jnp.minimum(state.steps + 1, criteria.max_steps))
    fresh = choose(is_rescaled, rescaled(state, cost.residual_scale / scale), restarted)
    is_fresh = is_rescaled | is_restarted
    diagnosed = _diagnose(cost, state, start, axes, bundle)
    proposed = choose(is_fresh, _with_matrix(fresh), diagnosed)
    is_spent = (moves > MAX_ROUNDS) & (proposed.status == RUNNING)
    has_failed = (state.status == Status.MAX_STEPS) | (state.status == Status.NON_FINITE)
    unsure = _ending(state, jnp.where(has_failed, state.status, Status.STALLED))
    return _Round(
        best=state,
        proposed=choose(is_spent, unsure, proposed),
        source=jnp.where(is_restarted, source, CARRIED_ON),
        pause=jnp.where(is_fresh, fresh.steps + PATIENCE, jnp.inf),
        to_beat=to_beat,
        residual_scale=jnp.where(is_spent, cost.residual_scale, scale),
        has_scanned=last.has_scanned | is_scanned,
        moves=moves,
    )


def _iterate(cost: TracedCost, state: State, pause: Array) -> State:
    solver = Solver(cost.function.algebra, SumOfSquares())

    def step(state: State) -> State:
        state = state._replace(trial=state.trial._replace(x=cost.inside(state.trial.x)))
        found = cost.quadratic(state.trial.x, state.at)
        return _like(solver.advance(state, found, cost.geometry, cost.criteria), state)

    return jax.lax.while_loop(lambda s: (s.status == RUNNING) & (s.steps < pause), step, state)


def _probes(cost: TracedCost, state: State, start: Array, axes: Eigenbasis) -> list[Probe]:
    geometry, tolerances, x = cost.geometry, cost.tolerances(state), state.x
    is_resting = is_at_rest(state, tolerances)
    free = movable(state, geometry, tolerances) & is_resting
    blind = free & inert(state, geometry, tolerances)
    # On a bound or at the start, the rule for zero times infinity may have hidden a slope.
    doubtful = blind | (on_bound(x, geometry) | (x == start)) & ~geometry.held
    is_determined = (axes.kinds == Curvature.DETERMINED) & is_resting
    probes = [Probe(axes.directions * jnp.sqrt(tolerances.variance), is_determined, BESIDE)]
    if len(x) > SIZES[-1]:  # there will be no scan
        doubtful |= free & (state.status == Status.STALLED)
        probes.append(Probe(jnp.ones_like(x), blind & ~geometry.curved, cost.abscissae()))
    probes += along_coordinates(state, geometry, tolerances, doubtful, is_cheap=True)
    flat = along_flat_axes(state, axes, tolerances, is_cheap=True)
    return [off_the_bounds(state, geometry), flat, *probes]


def _lowest(
    cost: TracedCost, x: Array, probes: list[Probe], to_beat: Array, is_wanted: Array
) -> Array:
    """The lowest point on the probes' lines from `x`, if that beats a cost, and otherwise `x`."""
    counts = np.array([len(probe.distances) for probe in probes])
    ladders = jnp.stack([namespace(d).pad(d, (0, counts.max() - len(d))) for _, _, d in probes])
    # Values from the data are places, which count from zero.
    is_place = jnp.array([isinstance(probe.distances, jax.Array) for probe in probes])
    diagonal = np.eye(len(x), dtype=bool)
    directions = jnp.stack([d if d.ndim == 2 else jnp.where(diagonal, d, 0) for d, _, _ in probes])
    active = jnp.stack([probe.active for probe in probes]) & is_wanted
    lines = lines_wanted(active.T)

    def along(number: Index, best: tuple[Array, Array]) -> tuple[Array, Array]:
        line, probe = jnp.divmod(number, len(probes))
        weights = line_weights(active[probe], line)
        step = weighted(jnp.where(weights != 0, directions[probe], 0).T, weights)
        origin = jnp.where(is_place[probe] & (weights != 0), 0, x)

        def at(rung: Array, best: tuple[Array, Array]) -> tuple[Array, Array]:
            value = cost.value(point := cost.inside(origin + ladders[probe, rung] * step))
            return choose(value < best[0], (value, point), best)

        best = jax.lax.fori_loop(0, jnp.asarray(counts)[probe], at, best)
        return best

    return for_each(lines.ravel(), along, (to_beat, x))[1]


def _bundle(cost: TracedCost, state: State, axes: Eigenbasis, tolerances: CostTolerances) -> Bundle:
    bundle = begin_bundle(state, axes, cost.geometry, tolerances)
    if len(state.x) > MAX_BUNDLED:
        return bundle
    # Closing in on a kink looks like creeping after noise.
    is_slow = (state.status == Status.WEAK_SIGNAL) & has_corners(cost.function.jaxpr)
    return jax.lax.while_loop(
        lambda bundle: bundle.is_open,
        lambda bundle: extend_bundle(bundle, cost.slope, cost.inside),
        bundle._replace(is_open=bundle.is_open & (is_slow | (state.status == Status.STALLED))),
    )


def _scanned(cost: TracedCost, start: Array, is_wanted: Array) -> Array:
    # Under `vmap` both branches run, and then it is `idle` that keeps the loops short.
    scan = Scan(cost.bordered, cost.inside, cost.geometry, idle=cost.geometry.held | ~is_wanted)
    x = jax.lax.cond(is_wanted, lambda: scan.best(start, cost.abscissae()), lambda: start)
    return jnp.asarray(x)


def _diagnose(
    cost: TracedCost, state: State, start: Array, axes: Eigenbasis, bundle: Bundle
) -> State:
    geometry, tolerances = cost.geometry, cost.tolerances(state)

    def examine(is_suspect: Array) -> Leftover:
        asked = state, geometry, SumOfSquares().chance_gain(state), ~geometry.held & is_suspect
        is_small, residuals = len(start) <= SIZES[-1], cost.residuals(state.x)
        is_idle = (
            has_idle_part(*asked, cost.gram, cost.inside)
            if is_small
            else has_faint_coordinate(*asked)
        )
        return Leftover(is_idle, is_suspect & is_idle & is_noise(residuals, len(residuals)))

    leader = receding(state, start, axes, geometry, tolerances, jax.vmap(cost.value, 1))
    leader = jnp.where(tolerances.is_least, -1, leader)
    is_stationary = (state.status == Status.CONVERGED) | bundle.is_minimum
    return verdict(state, axes, geometry, tolerances, is_stationary, leader, examine)[0]


def _ending(state: State, status: Array) -> State:
    return state._replace(status=status.astype(state.status.dtype))


def _with_matrix(state: State) -> State:
    """The state with the structure that it has after a step, as a traced loop needs."""
    size = len(state.x)
    return state._replace(at=state.at._replace(matrix=jnp.zeros((size, size + 1))))


def _like(tree: T, other: T) -> T:
    cast: T = jax.tree.map(lambda new, old: jnp.asarray(new, old.dtype), tree, other)
    return cast
