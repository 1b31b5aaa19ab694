"""The sizes of a change in cost that matter, against rounding and noise that are really there."""

import numpy as np
import pytest
from scenes import EPS, NAN, scene
from scipy.stats import chi2

from leafwise.solvers import LogLikelihood, SumOfSquares

each_kind = pytest.mark.parametrize("kind", [SumOfSquares(), LogLikelihood()], ids=type)


def tolerances(kind, **given):
    return kind.tolerances(*scene(**given)[:3])


@pytest.mark.parametrize(("dof", "variance"), [(5, 2), (0, 10), (-3, 10)])
def test_the_unit_of_a_sum_of_squares_is_its_scatter(dof, variance):
    assert tolerances(SumOfSquares(), dof=dof).variance == variance


@pytest.mark.parametrize(
    ("cost", "first_cost", "variance"),
    [(500, 600, 1), (-500, -500, 1), (1e-9, 1e-9, 1e-9), (0, 1e-6, 1e-6), (1e-9, NAN, 1e-9)],
)
def test_the_unit_of_a_likelihood_is_one_unless_the_whole_cost_is_less(cost, first_cost, variance):
    assert tolerances(LogLikelihood(), cost=cost, first_cost=first_cost).variance == variance


@each_kind
def test_the_floor_is_what_rounding_the_coordinates_costs(kind):
    np.testing.assert_allclose(tolerances(kind, x=[3, 2], scale=[1, 2]).floor, (5 * EPS) ** 2)
    np.testing.assert_allclose(tolerances(kind, x=0, curved=True).floor, EPS**2)
    assert tolerances(kind, x=0).floor == 1e-300


@each_kind
def test_rounding_in_a_sum_cannot_be_measured_but_little_more_can(kind):
    terms = np.random.default_rng(0).normal(size=300) ** 2
    sums = [np.cumsum(np.roll(terms, shift))[-1] for shift in range(20)]
    assert np.ptp(sums) < tolerances(kind, x=0, cost=sums[0]).resolution < 100 * np.ptp(sums)


def test_a_likelihood_below_zero_is_rounded_as_one_above():
    below, above = (tolerances(LogLikelihood(), cost=cost).resolution for cost in (-50, 50))
    assert below == above


@each_kind
def test_nothing_below_the_floor_can_be_measured(kind):
    found = tolerances(kind, cost=0)
    assert found.floor < found.resolution < 100 * found.floor


def test_residuals_multiply_the_rounding_of_a_large_model():
    rng = np.random.default_rng(0)
    shape, scatter = rng.uniform(1, 2, 100), rng.normal(size=100)
    costs = [np.sum((h * shape + scatter - h * shape) ** 2) for h in rng.uniform(1e8, 2e8, 20)]
    found = tolerances(SumOfSquares(), x=1.5e8, scale=np.linalg.norm(shape), cost=costs[0], dof=99)
    assert np.ptp(costs) < found.resolution < 100 * np.ptp(costs)


def test_only_a_sum_of_squares_has_a_least_cost():
    assert tolerances(SumOfSquares(), cost=10 * EPS**2).is_least
    assert not tolerances(SumOfSquares(), cost=1e5 * EPS**2).is_least
    assert not tolerances(LogLikelihood(), cost=0).is_least


def test_only_a_hessian_can_be_bent_by_its_gradient():
    conditions = np.array([30, 1e6])
    assert SumOfSquares().curvature_is_settled(conditions).tolist() == [True, True]
    assert LogLikelihood().curvature_is_settled(conditions).tolist() == [True, False]


@each_kind
@pytest.mark.parametrize("count", [1, 4, 40])
def test_chance_gains_what_a_chi_square_rarely_exceeds(kind, count):
    effects = np.arange(200) < count
    gain = kind.chance_gain(scene(np.ones(200), largest_scale=effects, cost=1e4, dof=1e4).state)
    assert 1e-10 < chi2.sf(gain, count) < 1e-4


@pytest.mark.parametrize("dof", [3, 0, -2])
def test_chance_cannot_explain_most_of_a_few_residuals(dof):
    assert 1 < SumOfSquares().chance_gain(scene(dof=dof).state) < 9
