"""Each way of holding a quadratic, against NumPy's dense answers."""

import numpy as np
import pytest
from scenes import EPS, INF, NAN, of_hessian, quadratic

from leafwise.solvers import Curvature, NormalEquations, Orthogonal, Spectral, norm

RNG = np.random.default_rng(0)
J, R = RNG.normal(size=(9, 3)) * [1, 1e3, 1e-3], RNG.normal(size=9)
DEPENDENT = np.column_stack([J[:, 0], J[:, 0] / 3, J[:, 2]])
NONE = np.zeros(3)
QR, EIGEN = Orthogonal(EPS, 9), Spectral(EPS)
each_algebra = pytest.mark.parametrize("algebra", [NormalEquations(), QR, EIGEN], ids=type)
each_accurate = pytest.mark.parametrize("algebra", [QR, EIGEN], ids=type)


def solved(algebra, at, damping=0.0, free=True, held=0.0, scale=None):
    free, held = (np.broadcast_to(value, at.scale.shape) for value in (free, held))
    with np.errstate(all="ignore"):
        return algebra.solver(at, at.scale if scale is None else scale, free, held)(damping)


def axes_of(algebra, at, free=True):
    with np.errstate(all="ignore"):
        if isinstance(algebra, NormalEquations):
            return algebra.axes(at)[0]
        return algebra.axes(at, np.broadcast_to(free, at.scale.shape))


def nearly_dependent(gap):
    return np.column_stack([J[:, 0], J[:, 0] + gap * J[:, 1] / 1e3])


@each_algebra
@pytest.mark.parametrize("damping", [0.0, 0.7])
def test_a_damped_step_and_what_is_said_of_it(algebra, damping):
    at, unit = quadratic(algebra, J, R), J / np.linalg.norm(J, axis=0)
    found, inverse = (
        solved(algebra, at, damping),
        np.linalg.inv(unit.T @ unit + damping * np.eye(3)),
    )
    step = -inverse @ unit.T @ R
    np.testing.assert_allclose(found.step, step)
    np.testing.assert_allclose(
        [found.slope, found.decrement], [step @ inverse @ step, -R @ unit @ step]
    )
    assert algebra.quadratic_form(at, step) == pytest.approx(np.sum((J @ step) ** 2))


@each_algebra
def test_the_condition_number_is_right_to_a_small_factor(algebra):
    columns = nearly_dependent(1e-3)
    expected = np.linalg.cond(columns / np.linalg.norm(columns, axis=0)) ** 2
    assert expected / 3 < solved(algebra, quadratic(algebra, columns, R)).condition < 3 * expected


@each_algebra
def test_free_coordinates_answer_the_steps_of_the_rest(algebra):
    at = quadratic(algebra, J, R)
    found = solved(algebra, at, free=[True, False, True], held=[0, 0.01, 0])
    expected = np.linalg.lstsq(J[:, ::2], -R - 0.01 * J[:, 1])[0]
    np.testing.assert_allclose(found.step / at.scale, np.insert(expected, 1, 0), atol=1e-12)
    assert found.condition < 100


@each_algebra
def test_dependent_columns_still_give_a_modest_step_and_show_in_the_condition(algebra):
    for third in 3 + np.arange(10):
        columns = DEPENDENT * [1, 3 / third, 1]
        found = solved(algebra, quadratic(algebra, columns, R))
        decrement = R @ R - np.linalg.lstsq(J[:, ::2], R)[1].item()
        assert found.decrement == pytest.approx(decrement, rel=1e-6 if algebra.is_accurate else 0.1)
        assert np.abs(found.step).max() < 10
        assert found.condition > 1e12


def test_qr_keeps_a_direction_that_the_normal_equations_lose():
    columns = nearly_dependent(1e-11)
    at = quadratic(QR, columns, -columns @ [1, 2])
    np.testing.assert_allclose(solved(QR, at).step / at.scale, [1, 2], rtol=1e-3)
    assert (axes_of(QR, at).kinds == Curvature.DETERMINED).all()


def test_qr_cuts_off_relative_to_the_largest_direction():
    at = quadratic(QR, J, R)
    np.testing.assert_allclose(
        solved(QR, at, scale=1e20 * at.scale).decrement, solved(QR, at).decrement
    )


def test_the_cutoff_grows_with_the_columns_and_with_rows_up_to_a_point():
    short, long, longer = (Orthogonal(EPS, rows).cutoff(2) for rows in (4, 10**6, 10**9))
    assert 2 * short < long == longer < 1e-12
    assert QR.cutoff(500) > 500 * EPS


def test_the_normal_equations_give_no_step_for_an_indefinite_hessian():
    assert np.isnan(solved(NormalEquations(), of_hessian([[1, 2], [2, 1]], [1, 0])).step).all()


def test_eigenvectors_go_downhill_where_the_curvature_is_negative():
    at = of_hessian([[1, 0], [0, -4]], [1, 2])
    np.testing.assert_allclose(solved(EIGEN, at).step / at.scale, [-1, -0.5])
    assert sorted(axes_of(EIGEN, at).kinds) == [Curvature.DETERMINED, Curvature.DOWNHILL]


def test_a_slope_without_curvature_gives_a_long_but_finite_step():
    found = solved(EIGEN, of_hessian([[0]], [1]), scale=np.ones(1))
    assert -INF < found.step[0] < -1e6


@pytest.mark.parametrize(
    ("least", "kind"),
    [(1e-10, Curvature.DETERMINED), (1e-14, Curvature.FLAT), (-1e-14, Curvature.FLAT)],
)
def test_an_eigenvalue_within_a_hessians_rounding_is_flat(least, kind):
    at = of_hessian([[1, 1 - least], [1 - least, 1]], [0, 0])
    assert axes_of(EIGEN, at).kinds[0] == kind


def test_a_hessians_rounding_is_relative_to_its_largest_eigenvalue():
    at = of_hessian([[1, 1e15, 0], [1e15, 1, 0], [0, 0, 1]], NONE)
    assert axes_of(EIGEN, at).kinds[1] == Curvature.FLAT


@each_accurate
def test_a_matrix_that_is_not_finite_does_not_stop_lapack(algebra):
    at = quadratic(algebra, J, R)
    at = at._replace(matrix=at.matrix * NAN)
    assert (axes_of(algebra, at).kinds == Curvature.FLAT).all()


@each_algebra
def test_the_axes_are_a_root_of_the_covariance(algebra):
    directions, kinds = axes_of(algebra, quadratic(algebra, J, R))
    np.testing.assert_allclose(directions @ directions.T, np.linalg.inv(J.T @ J))
    assert (kinds == Curvature.DETERMINED).all()


@each_algebra
def test_a_coordinate_without_effect_is_a_flat_axis(algebra):
    directions, kinds = axes_of(algebra, quadratic(algebra, J * [1, 0, 1], R))
    assert np.abs(directions[:, kinds == Curvature.FLAT]).T.tolist() == [[0, 1, 0]]


@each_accurate
def test_a_flat_axis_involves_only_the_coordinates_that_trade_off(algebra):
    columns = np.column_stack([J, J[:, 0] + 1e-7 * J[:, 1]])
    directions, kinds = axes_of(algebra, quadratic(algebra, columns, R))
    (flat,) = directions.T[kinds == Curvature.FLAT]
    np.testing.assert_allclose(flat / flat[0], [1, 1e-7, 0, -1], rtol=1e-4)


@each_accurate
def test_a_slight_correlation_is_kept_in_a_determined_axis(algebra):
    columns = np.array([[1, 1, 1e-8], [0, 1, 0], [0, 0, 1]])
    directions = axes_of(algebra, quadratic(algebra, columns, NONE)).directions
    assert (directions @ directions.T)[0, 2] == pytest.approx(-1e-8, rel=1e-4)


@each_accurate
def test_axes_leave_out_what_is_not_free(algebra):
    directions, kinds = axes_of(algebra, quadratic(algebra, J, R), [True, False, True])
    root = directions[::2, kinds == Curvature.DETERMINED]
    np.testing.assert_allclose(root @ root.T, np.linalg.inv(J[:, ::2].T @ J[:, ::2]))


def test_the_normal_equations_disown_axes_that_they_cannot_find():
    with np.errstate(all="ignore"):
        assert NormalEquations().axes(of_hessian([[0, 0.5], [0.5, 1]], [0, 0]))[1] == INF
    assert NormalEquations().axes(of_hessian([[0, 0], [0, 1]], [0, 0]))[1] < 10


@pytest.mark.parametrize("size", [0, 1e-200, 1e200])
def test_a_norm_neither_overflows_nor_underflows(size):
    np.testing.assert_allclose(norm(size * np.array([3.0, -4.0])), 5 * size)
