"""Eliminating each row's own coordinates, against one dense problem."""

import numpy as np
import pytest
from scenes import EPS, NAN
from scipy.linalg import block_diag

from leafwise.solvers import (
    Complement,
    Incidence,
    NormalSchur,
    Orthogonal,
    ProjectedSchur,
    Spectral,
)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

ROWS = np.random.default_rng(0).normal(size=(3, 9, 5))
"""Three of `[J | r]`, with two columns of their own and then two slots."""

EVERY = Incidence(np.array([[0, 0, 0], [1, 1, 1]]), 2)
SOME = Incidence(np.array([[0, 3, 2], [1, 0, 2]]), 5)
"""The last row reads one place twice, and none reads the last place."""

NORMAL, PROJECTED = NormalSchur(Spectral(EPS), True), ProjectedSchur(Orthogonal(EPS, 9))
METHODS = pytest.mark.parametrize("method", [NORMAL, PROJECTED], ids=["normal", "projected"])


def eliminated(method, rows, reads=EVERY, free=True):
    bordered = np.einsum("lni,lnj->ijl", rows, rows)
    if isinstance(method, ProjectedSchur):
        bordered = np.concatenate([rows.transpose(1, 2, 0), bordered[-1:]])
    shape = rows.shape[2] - len(reads.places) - 1, len(rows)
    free = np.broadcast_to(np.reshape(free, (-1, 1)), shape)
    return method.eliminate(bordered, reads, free, ~free)


def curvature(method, total):
    """`H` above the gradient."""
    matrix = total.matrix if method is NORMAL else total.matrix.T @ total.matrix
    return matrix[:, :-1]


def projected(rows, own, reads=EVERY):
    """The same from the shared columns and the residuals, less what these own columns explain."""
    shared = rows[..., 2:4] @ np.eye(reads.size)[reads.places.T]
    kept = np.concatenate(np.concatenate([shared, rows[..., -1:]], axis=-1))
    own = block_diag(*rows[..., own])
    left = kept - own @ np.linalg.lstsq(own, kept)[0]
    return (left.T @ left)[:, :-1]


@METHODS
@pytest.mark.parametrize("reads", [EVERY, SOME], ids=["every", "some"])
def test_the_complement_is_what_the_own_coordinates_cannot_explain(method, reads):
    parts = [eliminated(method, ROWS[at], reads.of(at))[1] for at in (slice(1), slice(1, 3))]
    total = method.added(parts)
    np.testing.assert_allclose(curvature(method, total), projected(ROWS, [0, 1], reads), atol=1e-12)
    assert (total.cost, total.unresolved) == (pytest.approx(np.sum(ROWS[..., -1] ** 2)), 0)


@METHODS
def test_an_own_coordinate_that_is_not_free_explains_nothing(method):
    _, total = eliminated(method, ROWS, free=[True, False])
    np.testing.assert_allclose(curvature(method, total), projected(ROWS, [0]))
    assert total.unresolved == 0


@METHODS
def test_own_coordinates_that_act_only_together_are_counted_and_do_no_harm(method):
    rows = ROWS.copy()
    rows[1:, :, 1] = rows[1:, :, 0] / 3
    own, total = eliminated(method, rows)
    np.testing.assert_allclose(curvature(method, total), projected(rows, [0, 1]))
    assert total.unresolved == 2
    assert np.abs(own.coupling).max() < 10


@METHODS
def test_other_coordinates_follow_by_the_chain_rule(method):
    jacobian, rows = np.array([[2.0, 1], [0, -3]]), ROWS.copy()
    rows[..., 2:4] = rows[..., 2:4] @ jacobian
    total = method.chained(eliminated(method, ROWS)[1], jacobian)
    np.testing.assert_allclose(curvature(method, total), projected(rows, [0, 1]))


@METHODS
def test_what_cancellation_leaves_of_a_common_freedom_is_exactly_flat(method):
    rows = ROWS.copy()  # a large difference of own columns does all that the first slot does
    rows[..., 1] = rows[..., 0] + rows[..., 2] / 300
    _, total = eliminated(method, rows)
    at = method.quadratic(total, np.zeros(2), np.zeros(2, bool))
    assert curvature(method, total)[0, 0] != 0
    assert (at.scale[0], at.gradient[0]) == (0, 0)
    np.testing.assert_allclose([at.scale[1] ** 2, at.gradient[1]], projected(rows, [0, 1])[1:, 1:])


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
    total = Complement(np.array([[curvature, 1], [1, 0]]), 5, np.ones(1), np.array([bent]), 0, 0)
    at = NORMAL.quadratic(total, np.array([x], float), np.zeros(1, bool))
    assert [at.matrix.item(), at.gradient.item()] == ([0, 0] if is_flat else [curvature, 1])


def test_the_bend_is_the_own_gradient_along_the_coupling():
    hessian, reads = NormalSchur(Spectral(EPS), False), Incidence(np.zeros((1, 1), int), 1)
    assert eliminated(hessian, np.array([[[-1.0, 2, 3]]]), reads)[1].bent == pytest.approx(6)


@METHODS
def test_a_complement_that_is_not_finite_is_left_for_the_solver_to_reject(method):
    total = Complement(np.diag([NAN, 0, 5]), 5, np.ones(2), np.zeros(2), 0, 0)
    assert np.isnan(method.quadratic(total, np.ones(2), np.zeros(2, bool)).scale[0])


@pytest.mark.parametrize("slots", [6, 3])
@pytest.mark.parametrize("gap", [1, 1e-5, 1e-11, 0])
def test_a_root_keeps_the_singular_values_that_a_gram_matrix_loses(slots, gap):
    rng = np.random.default_rng(0)
    places = np.sort([rng.choice(6, slots, replace=False) for _ in range(40)])
    blocks = rng.normal(size=(40, 4, slots))
    blocks -= (1 - gap) * blocks.mean(axis=-1, keepdims=True)
    whole = np.concatenate(blocks @ np.eye(6)[places])
    root = Incidence(places.T, 6).root(blocks)
    np.testing.assert_allclose(root.T @ root, whole.T @ whole, atol=1e-11)
    np.testing.assert_allclose(*map(np.linalg.svdvals, (root, whole)), rtol=1e-4, atol=2e-14)
