"""Eliminating each row's own coordinates, against one dense problem."""

import numpy as np
import pytest
from scenes import EPS, NAN
from scipy.linalg import block_diag

from leafwise.solvers import (
    Complement,
    Curvature,
    Eigenbasis,
    eliminate,
    joint_axes,
    without_rounding,
)

ROWS = np.random.default_rng(0).normal(size=(3, 9, 5))
"""Three of `[J | r]`, with two shared columns and then two of their own."""


def eliminated(rows, free=True, shared=2):
    bordered = np.einsum("lni,lnj->ijl", rows, rows)
    free = np.broadcast_to(np.reshape(free, (-1, 1)), (rows.shape[2] - shared - 1, len(rows)))
    with np.errstate(all="ignore"):
        return eliminate(bordered, shared, free, EPS)


def projected(rows, own):
    """The shared columns and the residuals, less what these own columns explain."""
    kept, own = np.concatenate(rows[..., [0, 1, -1]]), block_diag(*rows[..., own])
    left = kept - own @ np.linalg.lstsq(own, kept)[0]
    return (left.T @ left)[:, :-1]


def test_the_complement_is_what_the_own_coordinates_cannot_explain():
    _, total = eliminated(ROWS)
    np.testing.assert_allclose(total.bordered[:, :-1], projected(ROWS, [2, 3]))
    assert total.bordered[-1, -1] == pytest.approx(np.sum(ROWS[..., -1] ** 2))
    assert total.unresolved == 0


def test_an_own_coordinate_that_is_not_free_explains_nothing():
    _, total = eliminated(ROWS, [True, False])
    np.testing.assert_allclose(total.bordered[:, :-1], projected(ROWS, [2]))
    assert total.unresolved == 0


def test_own_coordinates_that_act_only_together_are_counted_and_do_no_harm():
    rows = ROWS.copy()
    rows[1:, :, 3] = rows[1:, :, 2] / 3
    own, total = eliminated(rows)
    np.testing.assert_allclose(total.bordered[:, :-1], projected(rows, [2, 3]))
    assert total.unresolved == 2
    assert np.abs(own.coupling).max() < 10


def absorbed():
    """Rows in which a large difference of own columns can do all that the first shared one does."""
    rows = ROWS.copy()
    rows[..., 3] = rows[..., 2] + rows[..., 0] / 300
    return rows


def test_what_cancellation_leaves_of_a_common_freedom_is_exactly_flat():
    _, total = eliminated(absorbed())
    with np.errstate(all="ignore"):
        cleaned = without_rounding(total, np.zeros(2), EPS)
    assert total.bordered[0, 0] != 0
    assert (cleaned[:, 0] == 0).all()
    np.testing.assert_allclose(cleaned[1:, 1], total.bordered[1:, 1])


@pytest.mark.parametrize(
    ("curvature", "bent", "x", "is_flat"),
    [
        pytest.param(10 * EPS, 0, 1, True, id="rounding"),
        pytest.param(-10 * EPS, 0, 1, True, id="rounding below zero"),
        pytest.param(1e5 * EPS, 0, 1, False, id="slight but real"),
        pytest.param(-1, 0, 1, False, id="downhill"),
        pytest.param(2e-6, 1e-6, -1, True, id="bent by the own gradients"),
        pytest.param(1e-3, 1e-6, 1, False, id="more than they could"),
        pytest.param(2e-6, 1e-6, 0, False, id="at zero, where nothing tells"),
    ],
)
def test_a_curvature_is_flat_if_rounding_or_a_gradient_could_have_made_it(
    curvature, bent, x, is_flat
):
    total = Complement(np.array([[curvature, 1], [1, 5]]), np.ones(1), np.array([bent]), 0)
    with np.errstate(all="ignore"):
        cleaned = without_rounding(total, np.array([x], float), EPS)
    assert cleaned[:, 0].tolist() == ([0, 0] if is_flat else [curvature, 1])


def test_the_bend_is_the_own_gradient_along_the_coupling():
    _, total = eliminated(np.array([[[2.0, -1, 3]]]), shared=1)
    assert total.bent == pytest.approx(6)


def test_a_complement_that_is_not_finite_is_left_for_the_solver_to_reject():
    total = Complement(np.diag([NAN, 0, 5]), np.ones(2), np.zeros(2), 0)
    np.testing.assert_array_equal(without_rounding(total, np.ones(2), EPS), total.bordered)


def test_joint_axes_are_a_root_of_each_rows_part_of_the_whole_covariance():
    own, total = eliminated(ROWS)
    root = np.linalg.cholesky(np.linalg.inv(total.bordered[:-1, :-1]))
    directions = joint_axes(own, Eigenbasis(root[..., None], np.zeros((2, 1), int)), EPS).directions
    whole = np.column_stack([np.concatenate(ROWS[..., :2]), block_diag(*ROWS[..., 2:4])])
    first = directions[..., 0]
    np.testing.assert_allclose(first @ first.T, np.linalg.inv(whole.T @ whole)[:4, :4])


@pytest.mark.parametrize(("kind", "slight"), [(Curvature.FLAT, 0), (Curvature.DETERMINED, -1e-9)])
def test_rounding_draws_no_own_coordinate_into_a_flat_axis(kind, slight):
    rows = ROWS.copy()
    rows[..., 0] = rows[..., 2] + 1e-9 * rows[..., 3]
    shared = Eigenbasis(np.eye(2)[..., None], np.array([[kind], [Curvature.DETERMINED]]))
    directions = joint_axes(eliminated(rows)[0], shared, EPS).directions
    np.testing.assert_allclose(directions[:, 0, 0], [1, 0, -1, slight], rtol=1e-5)
