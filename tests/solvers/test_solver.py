"""Whole fits on vectors, and what a state carries from one to the next."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scenes import EPS, INF, NAN, of_hessian, quadratic, scene
from scipy.optimize import rosen, rosen_der, rosen_hess

from leafwise.solvers import (
    NEEDS_ACCURACY,
    RUNNING,
    LogLikelihood,
    NormalEquations,
    Orthogonal,
    Solver,
    Spectral,
    Status,
    SumOfSquares,
    begin,
    matmul,
    put,
    restart,
    resume,
    take,
)

QUICK = Solver(NormalEquations(), SumOfSquares())
SOLVERS = [QUICK, Solver(Orthogonal(EPS, 3), SumOfSquares()), Solver(Spectral(EPS), SumOfSquares())]
each_solver = pytest.mark.parametrize("solver", SOLVERS, ids=lambda s: type(s.algebra).__name__)


def valley(algebra, x):
    """Rosenbrock's, with a third residual that leaves some scatter."""
    jacobian = [[-20 * x[0], 10], [-1, 0], [0, 0]]
    return quadratic(algebra, jacobian, [10 * (x[1] - x[0] ** 2), 1 - x[0], 0.1])


def advanced(solver, state, found, geometry, criteria):
    with np.errstate(all="ignore"):
        return solver.advance(state, found, geometry, criteria)


def run(solver, evaluate, x, **given):
    _, geometry, criteria, _ = scene(x, **given)
    state = begin(np.array(x, float), 1)
    while state.status == RUNNING:
        state = advanced(solver, state, evaluate(solver.algebra, state.trial.x), geometry, criteria)
    return state


@each_solver
@pytest.mark.parametrize(("upper", "expected"), [(INF, [1, 1]), (0.5, [0.5, 0.25])])
def test_a_curved_valley_is_followed_to_its_end_or_to_a_bound(solver, upper, expected):
    state = run(solver, valley, [-1.2, 1], upper=[upper, INF])
    assert (state.status, state.steps < 60) == (Status.CONVERGED, True)
    np.testing.assert_allclose(state.x, expected, atol=1e-8)


def test_a_likelihood_is_minimised_from_where_its_hessian_is_indefinite():
    def evaluate(_, x):
        return of_hessian(rosen_hess(x), rosen_der(x))._replace(cost=2 * rosen(x))

    state = run(Solver(Spectral(EPS), LogLikelihood()), evaluate, [0.0, 2.0])
    assert state.status == Status.CONVERGED
    np.testing.assert_allclose(state.x, [1, 1], atol=1e-7)


def test_a_start_that_is_not_finite_ends_at_once_and_proposes_no_move():
    state = run(QUICK, lambda *given: valley(*given)._replace(cost=NAN), [2.0, 1.0])
    assert (state.status, state.steps, state.trial.x.tolist()) == (Status.NON_FINITE, 0, [2, 1])


def test_a_lane_that_has_stopped_keeps_its_verdict_and_proposes_no_move():
    state, *given, _ = scene(status=Status.STALLED, gradient=1)
    state = advanced(QUICK, state, state.at, *given)
    assert (state.status, state.trial.x) == (Status.STALLED, 1)


@pytest.mark.parametrize(
    ("blocked", "cost", "lands"), [(True, 9, True), (False, 9, False), (True, 11, False)]
)
def test_only_a_step_that_was_cut_short_and_succeeded_earns_a_landing(blocked, cost, lands):
    # The step that fails is so long that the region still reaches the bound after it.
    state, *given, _ = scene(
        2.0, trial_x=1 if cost < 10 else 50, lower=-1e-3, gradient=5, blocked=blocked
    )
    state = advanced(QUICK, state, state.at._replace(cost=cost), *given)
    assert (state.trial.x == -1e-3) == lands


def in_lanes(*trees):
    return jax.tree.map(lambda *arrays: np.stack(arrays, axis=-1), *trees)


@each_solver
def test_lanes_do_not_affect_each_other(solver):
    starts = np.array([[-1.2, 1], [0.4, -3], [-30, 0]])
    _, geometry, criteria, _ = scene(starts[0], upper=[0.5, INF])
    alone, together = [begin(x, 1) for x in starts], begin(starts.T, 1)
    for _ in range(6):
        found = [valley(solver.algebra, state.trial.x) for state in alone]
        alone = [
            advanced(solver, *pair, geometry, criteria) for pair in zip(alone, found, strict=True)
        ]
        together = advanced(solver, together, in_lanes(*found), in_lanes(geometry), criteria)
        np.testing.assert_allclose(together.trial.x, in_lanes(*alone).trial.x, rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("solver", SOLVERS[:2], ids=["NormalEquations", "Orthogonal"])
def test_a_traced_step_is_the_same_as_one_in_numpy(solver):
    _, *given, _ = scene([0, 0], upper=[-1.15, INF])
    state = run(solver, valley, [-3.0, 1.0], max_steps=1)._replace(status=np.float64(RUNNING))
    found = valley(solver.algebra, state.trial.x)
    expected, traced = advanced(solver, state, found, *given), jax.jit(solver.advance)
    for ours, theirs in zip(
        *map(jax.tree.leaves, (traced(state, found, *given), expected)), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, rtol=1e-9)


def test_traced_products_ask_for_full_precision():
    for product in (lambda a: matmul(a, np.eye(2)), lambda a: matmul(np.eye(2), a)):
        assert "HIGHEST" in jax.jit(product).lower(jnp.eye(2)).as_text()


def test_resuming_keeps_the_region_and_forgets_idleness():
    state = resume(scene(idle=4, radius=3, steps=7, lowest_cost=2, status=NEEDS_ACCURACY).state)
    assert (state.region.radius, state.steps, state.history.lowest_cost) == (3, 7, 2)
    assert (state.history.idle, state.history.least_decrement, state.status) == (0, INF, RUNNING)


def test_restarting_keeps_only_what_is_true_of_the_whole_fit():
    state = restart(scene(steps=7, first_cost=50, largest_scale=9).state, np.array([4.0]))
    assert (state.steps, state.history.first_cost, state.history.largest_scale) == (7, 50, 9)
    assert (state.trial.x, state.history.lowest_cost, state.region.scale) == (4, INF, 0)


def test_putting_lanes_leaves_the_original_alone():
    lanes = (np.arange(3.0),)
    assert put(lanes, [0], take(lanes, [2]))[0].tolist() == [2, 1, 2]
    assert lanes[0].tolist() == [0, 1, 2]
