import numpy as np

from leafwise.solvers import project

RNG = np.random.default_rng(0)
JACOBIAN = RNG.normal(size=(3, 30, 4)) * [1e-60, 1, 1e60, 1]
RESIDUALS, X = RNG.normal(size=(3, 30)), np.zeros((4, 3))


def bordered(jacobian, residuals=RESIDUALS):
    both = np.concatenate([jacobian, residuals[..., None]], axis=-1)
    return np.einsum("lpi,lpj->ijl", both, both)


def squares(jacobian, step):
    return np.sum((RESIDUALS + np.einsum("lpi,il->lp", jacobian, step)) ** 2, axis=1)


def test_each_lane_solves_for_its_own_linear_coordinates_in_any_units():
    is_linear = np.array([[1, 1, 1, 0], [0, 1, 0, 0], [0, 0, 0, 0]], bool).T
    start = X + 1 / np.array([1e-60, 1, 1e60, 1])[:, None]
    cost, x = project(bordered(JACOBIAN), start, is_linear)
    for lane, own in enumerate(is_linear.T):
        columns = JACOBIAN[lane][:, own]
        lengths = np.linalg.norm(columns, axis=0)
        step = np.linalg.lstsq(columns / lengths, -RESIDUALS[lane])[0] / lengths
        np.testing.assert_allclose(x[own, lane], start[own, lane] + step)
    np.testing.assert_array_equal(x[~is_linear], start[~is_linear])
    np.testing.assert_allclose(cost, squares(JACOBIAN, x - start))


def test_a_column_that_is_zero_or_repeats_another_is_left_alone():
    jacobian = JACOBIAN[..., [1, 1, 3, 3]] * [1, 0.3, 0, 1]
    cost, x = project(bordered(jacobian), X, True)
    least = [np.linalg.lstsq(j[:, ::3], r)[1][0] for j, r in zip(jacobian, RESIDUALS, strict=True)]
    np.testing.assert_allclose(cost, least)
    assert not x[1:3].any()


def test_the_cost_is_that_of_the_point_within_its_bounds():
    cost, x = project(bordered(JACOBIAN), X, True, lambda x: np.maximum(x, 0))
    assert x.min() == 0
    np.testing.assert_allclose(cost, squares(JACOBIAN, x))


def test_a_lane_that_is_not_finite_keeps_its_point_and_spares_the_others():
    cost, x = project(bordered(JACOBIAN, RESIDUALS * [[1], [np.nan], [1]]), X, True)
    assert np.isfinite(cost).tolist() == [True, False, True]
    assert cost[1] == np.inf
    assert not x[:, 1].any()
