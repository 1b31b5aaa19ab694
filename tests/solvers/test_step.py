"""The next trial, within the trust region and the bounds."""

import numpy as np
import pytest
from scenes import EPS, INF, LOG, of_hessian, quadratic, scene

from leafwise.solvers import NormalEquations, Orthogonal, Spectral
from leafwise.solvers._step import propose

J = np.array([[3.0, 2.5], [1, 1.5], [0.5, -0.2]])
R = np.array([4.0, -3, 2])
H, G, SCALE = J.T @ J, J.T @ R, np.linalg.norm(J, axis=0)
NEWTON = -np.linalg.solve(H, G)
ACCURATE = Orthogonal(EPS, 3)
each_algebra = pytest.mark.parametrize(
    "algebra", [NormalEquations(), ACCURATE, Spectral(EPS)], ids=type
)


class Counting(Orthogonal):
    """Gives its steps as if it had only one try, and notes each damping."""

    damping_tries, asked = 1, []

    def solver(self, *args):
        solve = super().solver(*args)
        return lambda damping: (self.asked.append(float(damping)), solve(damping))[1]


class Patient(Counting):
    damping_tries = 50


def proposed(algebra=ACCURATE, at=None, x=(0, 0), free=True, landing=False, **given):
    at = quadratic(algebra, J, R) if at is None else at
    state, geometry, *_ = scene(x, **at._asdict(), **given)
    free, landing = (np.broadcast_to(flags, len(state.x)) for flags in (free, landing))
    Counting.asked.clear()
    with np.errstate(all="ignore"):
        return propose(algebra, state, geometry, free, landing)


def towards(target, x, **given):
    """The trial of one coordinate whose optimum is at `target`."""
    return proposed(NormalEquations(), of_hessian([[1]], [x - target]), x, **given).trial


@each_algebra
def test_a_newton_step_that_fits_is_taken_whole(algebra):
    trial, damping, newton = proposed(algebra, damping=5)
    np.testing.assert_allclose(trial.x, NEWTON)
    assert (damping, trial.blocked.any()) == (0, False)
    assert [trial.predicted, newton.decrement] == pytest.approx([-G @ NEWTON] * 2)


@each_algebra
@pytest.mark.parametrize("radius", [0.01, 1, 8])
@pytest.mark.parametrize("last", [0, 1e4])
def test_a_longer_one_is_damped_to_about_the_radius(algebra, radius, last):
    trial, damping, newton = proposed(algebra, radius=radius, damping=last)
    assert 0.5 * radius < np.linalg.norm(trial.x * SCALE) < 1.3 * radius
    assert trial.predicted == pytest.approx(R @ R - np.sum((R + J @ trial.x) ** 2))
    assert newton.decrement == pytest.approx(-G @ NEWTON)
    damped = -np.linalg.solve(H + damping * np.diag(SCALE**2), G)
    np.testing.assert_allclose(trial.x[0] / trial.x[1], damped[0] / damped[1])


def test_the_search_goes_on_while_the_step_is_too_long():
    at = quadratic(ACCURATE, np.diag([1, 1e-3]), [10, 1])
    trial, damping, _ = proposed(at=at, region_scale=1, radius=1)
    assert damping == pytest.approx(9, rel=0.3)
    assert trial.x[0] == pytest.approx(-1, rel=0.3)


@pytest.mark.parametrize("share", [0.9, 1.03])
def test_the_last_damping_is_kept_if_it_nearly_fits(share):
    at = quadratic(ACCURATE, np.diag([1, 1e-3]), [10, 1])
    radius = np.hypot(10 / 10, 1e-3 / 9) / share
    proposed(Patient(EPS, 2), at, region_scale=1, radius=radius, damping=9)
    assert Counting.asked == [0, 9]


def test_a_step_is_cut_to_the_radius_when_the_tries_run_out():
    trial = proposed(Counting(EPS, 3), radius=0.1).trial
    assert Counting.asked == [0]
    np.testing.assert_allclose(trial.x, NEWTON * 0.1 / np.linalg.norm(NEWTON * SCALE))


@pytest.mark.parametrize("coupling", [2, 300])
def test_an_indefinite_hessian_is_damped_until_it_gives_a_step_downhill(coupling):
    at = of_hessian([[1, coupling], [coupling, 1]], [1, 0])
    trial, damping, newton = proposed(NormalEquations(), at, radius=1)
    assert damping > coupling - 1
    assert trial.predicted > 0
    assert np.isnan(newton.decrement)


def test_too_little_damping_for_an_indefinite_hessian_leaves_the_last_step_standing():
    at = of_hessian([[1, 2], [2, 1]], [1, 1])
    trial, damping, _ = proposed(NormalEquations(), at, radius=10, damping=5)
    assert damping > 1
    np.testing.assert_allclose(trial.x, -1 / (3 + damping))


def test_the_search_ends_where_no_damping_could_help():
    proposed(Patient(EPS, 3), radius=0)
    assert Counting.asked == [0]


@each_algebra
def test_a_coordinate_that_is_not_free_stays(algebra):
    trial = proposed(algebra, free=[True, False]).trial
    assert trial.x.tolist() == [pytest.approx(-G[0] / H[0, 0]), 0]
    assert not trial.blocked.any()


@pytest.mark.parametrize("side", [-1, 1])
def test_a_bound_is_approached_first_and_then_reached_exactly(side):
    box = {"lower": -0.1, "upper": 0.1}
    first = towards(5 * side, -0.7 * side / 9, **box)
    assert first.blocked
    assert -0.07 < side * first.x < 0.09
    for x in np.linspace(-0.09, 0.09, 19):
        assert towards(5 * side, x, landing=True, **box).x == 0.1 * side


def test_leave_to_land_does_not_pull_a_step_onto_the_bound():
    assert towards(0.1, 1, lower=0, landing=True).x == pytest.approx(0.1)
    assert towards(1.9, 1, upper=2, landing=True).x == pytest.approx(1.9)


@pytest.mark.parametrize("side", [-1, 1])
def test_rounding_never_takes_a_step_past_a_bound(side):
    for x in np.linspace(-0.09, 0.09, 19):
        given = {"lower": -0.1, "upper": 0.1, "landing": True, "curved": True}
        assert abs(towards(side, x, **given).x) <= 0.1


def test_a_coordinate_that_is_pushed_against_its_bound_does_not_jump_to_the_other():
    trial = proposed(lower=[0, -INF], upper=[50, INF], landing=True).trial
    assert NEWTON[0] < 0
    assert trial.x[0] == 0


@each_algebra
def test_the_rest_make_the_best_of_a_coordinate_that_a_bound_cuts_short(algebra):
    trial = proposed(algebra, lower=[-1, -INF], landing=True).trial
    assert trial.x.tolist() == [-1, pytest.approx(-(G[1] - H[1, 0]) / H[1, 1])]
    assert trial.blocked.tolist() == [True, False]


def test_the_rest_still_keep_within_the_region():
    at = of_hessian([[1, 0.99], [0.99, 1]], [1, 1])
    trial = proposed(NormalEquations(), at, radius=0.72, lower=[-1e-3, -INF]).trial
    assert trial.x[1] == pytest.approx(-0.72)


def test_a_step_that_bounds_cut_short_in_turn_stays_within_them_all():
    at = of_hessian([[1, 0.9], [0.9, 1]], [1, 0.9])
    trial = proposed(NormalEquations(), at, lower=-0.2).trial
    assert trial.blocked.all()
    assert (trial.x > -0.2).all()


@pytest.mark.parametrize("side", [-1, 1])
def test_a_log_moves_by_a_modest_factor_and_never_lands_at_infinity(side):
    assert 1 < side * (towards(50 + 1e3 * side, 50, landing=True, **LOG).x - 50) < 10


def test_another_bijectors_coordinate_may_double_or_leave_zero():
    assert towards(1e3, 50, curved=True).x == 100
    assert 1 < towards(1e3, 0, curved=True).x < 10
