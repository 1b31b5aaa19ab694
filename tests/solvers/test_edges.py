"""Which coordinates can move, and which have reached a limit or lost their effect."""

import pytest
from scenes import INF, LOG, scene

from leafwise.solvers import at_edge, below_rounding, on_bound, run_off, vanished
from leafwise.solvers._edges import free

EDGE = LOG | {"x": -30, "gradient": 1e-13, "scale": 1e-13, "region_scale": 1, "largest_scale": 1}
"""A positive value, on its way to zero."""
ENDLESS = EDGE | {"x": 30, "gradient": -1e-13}
GONE = {"scale": 0, "largest_scale": 1}
SLIGHT = {"is_least": True, "scale": 1e-17, "largest_scale": 1}


def asked(question, given):
    state, geometry, _, tolerances = scene(**given)
    return question(state, geometry, tolerances)[0]


def test_either_side_of_a_box_is_a_bound():
    state, geometry, *_ = scene([0, 1, 2], lower=0, upper=2)
    assert on_bound(state.x, geometry).tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        pytest.param({}, True, id="a log"),
        pytest.param(ENDLESS, True, id="a log that grows without end"),
        pytest.param({"logarithmic_from": 0}, True, id="another way to an edge"),
        pytest.param(
            ENDLESS | {"logarithmic_to": 0, "open_above": False, "open_below": True},
            True,
            id="an edge above",
        ),
        pytest.param(ENDLESS | {"logarithmic_to": 0}, False, id="the linear side of a softplus"),
        pytest.param({"logarithmic_from": 0, "open_below": True}, False, id="linear below"),
        pytest.param({"logarithmic_from": 0, "curved": False}, False, id="no bijector"),
        pytest.param({"gradient": -1e-13}, False, id="drawn back"),
        pytest.param({"gradient": 1e-7}, False, id="more to gain"),
        pytest.param({"gradient": 1e-7, "resolution": 1e-6}, True, id="but not measurably"),
        pytest.param({"gradient": 1e-7, "variance": 1e8}, True, id="but not beside the errors"),
        pytest.param({"region_scale": 2e-13}, False, id="hardly faded"),
        pytest.param({"largest_scale": 0}, False, id="never had an effect"),
        pytest.param({"scale": 1e-5}, False, id="a minimum close to the edge"),
    ],
)
def test_an_edge_is_reached_when_nothing_is_left_to_gain(change, expected):
    assert asked(at_edge, EDGE | change) == expected


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        pytest.param({"gradient": 1}, True, id="on a slope"),
        pytest.param({"gradient": 0}, True, id="at its own minimum"),
        pytest.param({"gradient": 1, "lower": 1}, False, id="pressed down"),
        pytest.param({"gradient": -1, "lower": 1}, True, id="drawn up"),
        pytest.param({"gradient": -1, "upper": 1}, False, id="pressed up"),
        pytest.param({"gradient": 1, "upper": 1}, True, id="drawn down"),
        pytest.param({"scale": 0}, False, id="without effect"),
        pytest.param({"scale": 0, "gradient": 1}, True, id="a slope without curvature"),
        pytest.param({"gradient": 1, "held": True}, False, id="held"),
        pytest.param(EDGE, False, id="at an edge"),
    ],
)
def test_a_coordinate_is_free_if_it_can_move_downhill(given, expected):
    assert asked(free, given) == expected


def test_only_what_once_had_an_effect_can_vanish():
    state = scene([1] * 4, scale=[0, 0, 1, 0], largest_scale=[1, 0, 1, 1], gradient=[0, 0, 0, 1])[0]
    assert vanished(state).tolist() == [True, False, False, False]


def beside(**other):
    """A coordinate that has vanished, and another."""
    plain = {"x": 1, "scale": 1, "largest_scale": 1, "region_scale": 1, "gradient": 0}
    plain |= {"lower": -INF, "held": False, "curved": False, "open_below": True}
    plain |= {"logarithmic_from": 0, "logarithmic_to": 0}
    return {name: [(plain | GONE)[name], (plain | other)[name]] for name in plain}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        pytest.param({}, False, id="in play"),
        pytest.param(beside(), True, id="vanished"),
        pytest.param(beside(lower=1), False, id="switched off by a bound"),
        pytest.param(beside(**EDGE), False, id="by an edge"),
        pytest.param(beside(held=True), False, id="by a held value"),
        pytest.param(GONE | {"cost": 1e-29}, False, id="in an exact fit"),
        pytest.param(GONE | {"cost": 1e-25}, True, id="in a nearly exact one"),
        pytest.param(GONE | {"cost": -5}, True, id="in a likelihood below zero"),
        pytest.param(ENDLESS, True, id="to infinity"),
        pytest.param(
            EDGE | {"open_below": True, "open_above": False}, True, id="to minus infinity"
        ),
        pytest.param(EDGE, False, id="to an edge"),
        pytest.param(ENDLESS | {"held": True}, False, id="held there"),
    ],
)
def test_running_off_needs_no_excuse(given, expected):
    assert asked(run_off, given) == expected


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        pytest.param({}, True, id="lost"),
        pytest.param({"scale": 3e-14}, True, id="within the slack of an exact fit"),
        pytest.param({"is_least": False}, False, id="the fit is not exact"),
        pytest.param({"x": 1e8}, False, id="a large value"),
        pytest.param({"largest_scale": 1e-13}, False, id="always slight"),
        pytest.param({"largest_scale": 1e-5}, True, id="faded by twelve digits"),
        pytest.param(EDGE | {"scale": 1e-17}, False, id="at an edge"),
    ],
)
def test_a_coordinate_of_an_exact_fit_may_sink_below_its_rounding(change, expected):
    assert asked(below_rounding, SLIGHT | change) == expected
