"""Which trials are accepted, and how the region changes."""

import numpy as np
import pytest
from scenes import INF, LOG, NAN, scene

from leafwise.solvers._trust_region import judge


def judged(found, **before):
    """After a step from 1 to 2 that was predicted to take the cost from 10 to 9."""
    state, geometry, _, tolerances = scene(**{"trial_x": 2, "radius": 1.0} | before)
    with np.errstate(all="ignore"):
        return judge(state, scene(state.x, **found).state.at, geometry, tolerances)


def first_radius(x, gradient=1, scale=1, **geometry):
    found = {"gradient": gradient, "scale": scale}
    before = {"cost": NAN, "radius": NAN, "predicted": 0, "trial_x": x, "region_scale": 0}
    return judged(found, x=x, **before, **geometry)[0].region.radius


@pytest.mark.parametrize(
    ("fall", "is_taken"), [(-1, False), (1e-8, False), (0.02, True), (3, True)]
)
def test_a_step_is_taken_if_it_gives_some_of_what_it_promised(fall, is_taken):
    state, accepted = judged({"cost": 10 - fall})
    assert accepted == is_taken
    assert (state.x[0], state.at.cost) == ((2, 10 - fall) if is_taken else (1, 10))
    assert state.steps == 2


@pytest.mark.parametrize("found", [{"cost": -INF}, {"gradient": NAN}, {"scale": INF}])
def test_a_point_from_which_no_step_can_be_made_is_rejected(found):
    state, accepted = judged({"cost": 9} | found)
    assert not accepted
    assert state.region.radius < 1


def test_a_rise_is_rejected_even_if_it_was_predicted():
    assert not judged({"cost": 11}, predicted=-1)[1]


def test_the_start_is_accepted_and_is_no_step():
    state, accepted = judged({"cost": 50}, cost=NAN, steps=0, lowest_cost=INF)
    assert (accepted, state.steps) == (True, 0)
    assert (state.history.first_cost, state.history.lowest_cost) == (50, 50)


def test_the_first_and_the_lowest_cost_are_remembered():
    history = judged({"cost": 9}, first_cost=50, lowest_cost=8)[0].history
    assert (history.first_cost, history.lowest_cost) == (50, 8)


def test_the_region_follows_the_quality_of_the_prediction():
    poor, fair, good = (judged({"cost": 10 - f})[0].region.radius for f in (0.05, 0.5, 0.98))
    assert 0 < poor < 0.6
    assert fair == 1
    assert good > 1.4


def test_a_good_short_step_leaves_a_wide_region_alone():
    assert judged({"cost": 9}, radius=100)[0].region.radius == 100


@pytest.mark.parametrize(("radius", "trial_x"), [(100, 2), (1, 101)])
def test_a_failure_shrinks_the_region_below_both_itself_and_the_step(radius, trial_x):
    assert judged({"cost": 11}, radius=radius, trial_x=trial_x)[0].region.radius < 1


def test_a_step_is_measured_in_the_regions_scale():
    plain, scaled, inert = (
        judged({"cost": 11}, radius=1e6, region_scale=s)[0].region.radius for s in (1, 8, 0)
    )
    assert (scaled, inert) == (8 * plain, plain)


def test_evaluating_the_same_point_again_keeps_the_region():
    assert judged({}, trial_x=1, predicted=0)[0].region.radius == 1


@pytest.mark.parametrize(("scale", "kept"), [(0.1, 1), (5, 5)])
def test_scales_only_grow(scale, kept):
    state, _ = judged({"cost": 9, "scale": scale})
    assert state.region.scale == state.history.largest_scale == kept


@pytest.mark.parametrize(
    ("predicted", "rise", "slope", "resolution", "is_taken"),
    [
        pytest.param(1e-7, 1e-7, -1, 1e-14, True, id="negligible"),
        pytest.param(0.01, 0.01, -1, 0.1, True, id="below rounding"),
        pytest.param(1e-7, -1e-7, 1, 1e-14, False, id="the gradients deny it"),
        pytest.param(1e-7, 1, -1, 1e-14, False, id="the rise is plain"),
        pytest.param(1, 0, -1, 1e-14, False, id="the fall should have been plain"),
    ],
)
def test_gradients_judge_a_fall_that_the_cost_cannot_show(
    predicted, rise, slope, resolution, is_taken
):
    found = {"cost": 10 + rise, "gradient": 2 * slope * predicted}
    before = {"gradient": -predicted, "predicted": predicted, "resolution": resolution}
    assert judged(found, **before)[1] == is_taken


def test_gradients_at_both_ends_measure_the_fall():
    assert judged({"gradient": 0}, gradient=-1e-7, predicted=1e-7)[1]


def test_hidden_rises_cannot_add_up():
    assert not judged({"gradient": 0}, gradient=-1e-7, predicted=1e-7, lowest_cost=9)[1]


def test_the_first_region_lets_each_value_change_by_its_own_size():
    assert first_radius([3, 2], scale=[1, 2]) == pytest.approx(5)


def test_the_first_region_of_a_log_does_not_depend_on_the_unit():
    assert first_radius(20.0, **LOG) == first_radius(0.0, gradient=7, **LOG) == 1


@pytest.mark.parametrize("x", [0.0, 1e-9])
def test_a_start_near_zero_takes_its_first_region_from_the_gradient(x):
    assert first_radius([x, 0], gradient=[6, 0], scale=[2, 0]) == 3


def test_a_start_that_is_merely_small_keeps_its_own_size():
    assert first_radius(0.05) == pytest.approx(0.05)


@pytest.mark.parametrize("bound", [{"lower": 0}, {"upper": 9}])
def test_a_bounded_fit_starts_gently(bound):
    assert 0 < first_radius(5.0, **bound) < 0.6 * first_radius(5.0)


def test_padding_does_not_make_a_fit_bounded():
    padded = first_radius([5, 0], lower=[-INF, 0], upper=[INF, 0])
    np.testing.assert_equal(padded, first_radius(5.0))
