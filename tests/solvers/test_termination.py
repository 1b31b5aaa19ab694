"""When a fit stops, resets its trust region, or asks for a more accurate algebra."""

import numpy as np
import pytest
from scenes import EPS, INF, NAN, scene

from leafwise.solvers import (
    NEEDS_ACCURACY,
    RUNNING,
    LogLikelihood,
    NormalEquations,
    Orthogonal,
    Status,
    SumOfSquares,
)
from leafwise.solvers._quadratic import Damped
from leafwise.solvers._termination import conclude, note_progress

ACCURATE, SQUARES = Orthogonal(EPS, 10), SumOfSquares()
NEAR, STUCK = {"decrement": 1e-18}, {"idle": 50}
STALE, ILL = {"region_scale": 1e4}, {"condition": 1e12}
# Any short interval between reviews divides this many steps.
REVIEW = {"steps": 720720 * 4, "max_steps": 1e9}
CREEPING = REVIEW | {"review_cost": 10 + 1e-4, "decrement": 1.0}


def concluded(decrement=1.0, condition=10.0, algebra=ACCURATE, kind=SQUARES, free=True, **given):
    state, _, criteria, tolerances = scene(**given)
    newton = Damped(state.x, 0.0, np.float64(decrement), np.float64(condition))
    with np.errstate(all="ignore"):
        return conclude(
            algebra, kind, state, criteria, np.full(len(state.x), free), newton, tolerances
        )


def noted(decrement=1.0, accepted=False, promised=1e-16, **after):
    """The history after a step that promised less than can be measured, when two were idle."""
    before, now = scene(predicted=promised), scene(**{"idle": 2, "predicted": 1e-16} | after)
    return note_progress(
        before.state, now.state, np.bool_(accepted), decrement, now.tolerances
    ).history


@pytest.mark.parametrize(
    ("step", "idle"),
    [
        pytest.param({}, 3, id="too small to measure"),
        pytest.param({"promised": 1}, 2, id="a measurable failure"),
        pytest.param({"promised": -1}, 2, id="a measurable rise was predicted"),
        pytest.param({"lowest_cost": 9}, 0, id="the cost fell"),
        pytest.param({"lowest_cost": 10 - 4e-15}, 3, id="it fell by rounding"),
        pytest.param({"decrement": 0.3}, 0, id="the gain shrank"),
        pytest.param({"decrement": 0.98}, 3, id="it hardly shrank"),
        pytest.param({"accepted": True, "predicted": 3e-15}, 2, id="the steps are waking"),
        pytest.param({"accepted": True, "predicted": 1.2e-16}, 3, id="they hardly grow"),
        pytest.param({"predicted": 3e-15}, 3, id="they grow but are rejected"),
    ],
)
def test_idle_steps_are_counted(step, idle):
    assert noted(**step).idle == idle


def test_slow_shrinking_of_the_gain_adds_up():
    assert (noted(decrement=0.98).least_decrement, noted(decrement=0.3).least_decrement) == (1, 0.3)


def cases(**named):
    return [pytest.param(given, id=name.replace("_", " ")) for name, given in named.items()]


@pytest.mark.parametrize(
    "given",
    cases(
        within_the_tolerance=NEAR,
        the_tolerance_is_in_standard_errors={"decrement": 1e-3, "variance": 1e14},
        on_the_last_step=NEAR | {"steps": 1000},
        stuck_with_a_negligible_gain=STUCK | {"decrement": 1e-7},
        creeping_after_a_negligible_gain=REVIEW | {"decrement": 1e-7, "review_cost": 10 + 1e-12},
        stuck_in_an_exact_fit=STUCK | {"decrement": 1e-24, "variance": 1e-24},
        one_idle_step_at_the_floor={"idle": 1, "decrement": 1e-31, "variance": 1e-31},
        stale_but_well_conditioned=NEAR | STALE,
        ill_conditioned_but_hardly_stale=NEAR | ILL | {"region_scale": 1.5},
        stale_but_held=NEAR | ILL | STALE | {"free": False},
        stale_but_without_effect=NEAR | ILL | STALE | {"scale": 0},
        stuck_but_near_after_a_fall=STUCK | NEAR | {"reset_cost": 20},
        by_the_normal_equations=NEAR | {"algebra": NormalEquations()},
    ),
)
def test_converged(given):
    assert concluded(**given).status == Status.CONVERGED


@pytest.mark.parametrize(
    "given",
    cases(
        just_beyond_the_tolerance={"decrement": 1e-14},
        a_negligible_gain_that_can_still_be_had={"decrement": 1e-7},
        one_idle_step={"idle": 1},
        creeping_between_reviews=CREEPING | {"steps": REVIEW["steps"] + 1},
        falling_by_a_share_of_an_error=REVIEW
        | {"decrement": 1e3, "cost": 1e4, "review_cost": 1e4 + 0.5},
        falling_by_a_share_of_the_gain=CREEPING | {"decrement": 2e-4},
        not_falling_at_all=CREEPING | {"review_cost": 10},
        creeping_after_more_than_noise_offers=CREEPING | {"decrement": 9},
        ill_conditioned_but_damped=ILL
        | {"algebra": NormalEquations(), "damping": 1e-4, "steps": 0},
        ill_conditioned_in_noise_between_reviews=ILL | {"algebra": NormalEquations()},
        ill_conditioned_but_accurate=ILL,
    ),
)
def test_carries_on_in_the_same_region(given):
    state = concluded(**given)
    assert (state.status, state.region.radius) == (RUNNING, 1e6)


@pytest.mark.parametrize(
    "given",
    cases(
        no_step_works=STUCK,
        a_gain_that_matters=STUCK | {"decrement": 0.05},
        an_exact_fit_far_from_its_rounding=STUCK | {"decrement": 1e-16, "variance": 1e-16},
        no_step_can_be_computed={"predicted": NAN},
        only_rounding_since_the_last_reset=STUCK | {"reset_cost": 10 + 2e-14},
        stale_and_ill_conditioned=STUCK | STALE | ILL,
    ),
)
def test_stalled(given):
    assert concluded(**given).status == Status.STALLED


def test_steps_run_out():
    assert concluded(steps=1000).status == Status.MAX_STEPS


def test_creeping_after_what_noise_could_offer_is_a_weak_signal():
    assert concluded(**CREEPING).status == Status.WEAK_SIGNAL


def test_only_a_review_that_the_fit_survives_is_noted():
    assert concluded(**REVIEW).history.review_cost == 10
    assert concluded(steps=1).history.review_cost == INF
    assert concluded(**REVIEW, **ILL, algebra=NormalEquations()).history.review_cost == INF


def test_reviews_are_neither_rare_nor_at_every_few_steps():
    reviews = sum(concluded(steps=n).history.review_cost == 10 for n in range(1, 201))
    assert 2 <= reviews <= 40


@pytest.mark.parametrize(
    "given",
    cases(
        stale_scales_may_hide_a_direction=NEAR | STALE | ILL,
        stuck_after_a_fall=STUCK | STALE | {"reset_cost": 20},
    ),
)
def test_the_region_is_reset(given):
    state = concluded(trial_x=5, damping=3, **given)
    assert (state.status, state.region.scale, state.region.damping) == (RUNNING, 1, 0)
    assert np.isnan(state.region.radius)
    assert (state.trial.x, state.trial.predicted) == (state.x, 0)
    assert (state.history.idle, state.history.reset_cost) == (0, 10)


@pytest.mark.parametrize(
    "given",
    cases(
        converged=NEAR | STALE | {"damping": 1},
        stuck=STUCK | {"damping": 1, "reset_cost": 20},
        hardly_damped_at_the_start={"damping": 1e-12, "steps": 0},
        with_more_to_gain_than_noise_offers={"decrement": 9},
        singular_at_a_review=REVIEW | {"condition": NAN},
    ),
)
def test_the_normal_equations_hand_over_when_ill_conditioned(given):
    state = concluded(algebra=NormalEquations(), **ILL | given)
    assert (state.status, state.region.radius) == (NEEDS_ACCURACY, 1e6)


@pytest.mark.parametrize(
    ("given", "status"),
    [
        pytest.param({}, Status.CONVERGED, id="well conditioned"),
        pytest.param({"condition": 1e6}, RUNNING, id="perhaps a flat direction"),
        pytest.param({"region_scale": 1e3}, RUNNING, id="a fading coordinate"),
        pytest.param({"region_scale": 1e3, "free": False}, Status.CONVERGED, id="which is held"),
        pytest.param(
            {"condition": 1e6, "decrement": 1e-31}, Status.CONVERGED, id="no gradient is left"
        ),
        pytest.param({"condition": 1e6, "idle": 1}, Status.CONVERGED, id="no step helps"),
    ],
)
def test_a_likelihood_goes_on_while_its_gradient_could_bend_a_flat_direction(given, status):
    assert concluded(kind=LogLikelihood(), **NEAR | given).status == status
