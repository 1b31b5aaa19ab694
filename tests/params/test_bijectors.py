import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import leafwise as lw


class Affine(lw.AbstractBijector):
    def __init__(self, scale):
        self.scale = scale

    def forward(self, x):
        return self.scale * x + 1

    def inverse(self, y):
        return (y - 1) / self.scale

    def forward_log_det_jacobian(self, x):
        return jnp.log(jnp.abs(self.scale)) + jnp.zeros_like(x)


class Sinh(lw.AbstractBijector):
    calls = 0

    def forward(self, x):
        Sinh.calls += 1
        return jnp.sinh(x)

    def inverse(self, y):
        return jnp.arcsinh(y)

    def forward_log_det_jacobian(self, x):
        return jnp.log(jnp.cosh(x))


class Cumulative(lw.AbstractBijector):
    per_element = False

    def forward(self, x):
        return jnp.cumsum(jnp.exp(x))

    def inverse(self, y):
        return jnp.log(jnp.diff(y, prepend=0))

    def forward_log_det_jacobian(self, x):
        return x


THREE = np.array([0.2, 0.3, 0.5])
MATRIX = np.array([[2.0, 0.3, 0.1], [0.3, 1.0, -0.2], [0.1, -0.2, 0.5]])
ROWS, COLUMNS = np.tril_indices(3)

# Each with the entries over which its density is taken.
CASES = [
    *[(c, THREE, ...) for c in (None, lw.Identity(), lw.Exp(), lw.Softplus(), lw.Sigmoid(-1, 2))],
    *[(c, THREE, ...) for c in (lw.Bounds(0), lw.Bounds(upper=1), lw.Bounds(0, 1), lw.Bounds())],
    (lw.Bounds([0, -np.inf, 0], [1, 1, np.inf]), THREE, ...),
    (lw.Sigmoid(0, np.array([1, 2, 3])), THREE, ...),
    *[
        (c, THREE, ...)
        for c in (Sinh(), Affine(-2.0), Affine(jnp.array([1.0, 2, 3])), Cumulative())
    ],
    (lw.Ordered(), THREE, ...),
    (lw.Ordered(), np.stack([THREE, THREE - 1]), ...),
    (lw.Simplex(), THREE, np.s_[:-1]),
    (lw.Simplex(), np.stack([THREE, THREE[::-1]]), np.s_[:, :-1]),
    (lw.PositiveDefinite(), MATRIX, np.s_[ROWS, COLUMNS]),
    (lw.PositiveDefinite(), np.stack([MATRIX, 2 * MATRIX]), np.s_[:, ROWS, COLUMNS]),
]


@pytest.mark.slow
@pytest.mark.parametrize(("constraint", "value", "independent"), CASES)
def test_round_trip_and_log_jacobian_agree_with_autodiff(constraint, value, independent):
    model = {"a": value, "b": 2.0, "c": value}
    p = lw.Parameterization(model, {"a": constraint, "b": lw.Exp(), "c": constraint})
    vec = p.to_vector(model)
    jax.tree.map(np.testing.assert_allclose, p.from_vector(model, vec), model)

    def entries(vec):
        m = p.from_vector(model, vec)
        return jnp.hstack([m["a"][independent].ravel(), m["b"], m["c"][independent].ravel()])

    vec = vec + np.random.default_rng(0).normal(size=p.size)
    expected = np.linalg.slogdet(jax.jit(jax.jacfwd(entries))(vec))[1]
    assert p.log_det_jacobian(vec) == pytest.approx(expected, abs=1e-10)


def test_whole_leaf_bijectors_count_coordinates():
    model = {"cov": MATRIX, "w": THREE}
    p = lw.Parameterization(model, {"cov": lw.PositiveDefinite(), "w": lw.Simplex()})
    assert p.size == 6 + 2
    assert p.names[-3:] == ("cov[5]", "w[0]", "w[1]")


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@given(x=st.floats(allow_nan=False), limits=st.sampled_from([(0, 1), (0.1, 0.3), (-7, 1e-3)]))
def test_sigmoid_stays_strictly_inside(dtype, x, limits):
    p = lw.Parameterization(dtype(0), {"": lw.Sigmoid(*limits)})
    assert dtype(limits[0]) < p.from_vector(dtype(0), np.array([x])) < dtype(limits[1])


def test_softplus_inverts_at_both_extremes():
    y = np.array([1e-30, 1e-3, 1.0, 1e3, 1e30])
    np.testing.assert_allclose(lw.Softplus().forward(lw.Softplus().inverse(y)), y, rtol=1e-12)


def test_entries_that_share_a_bijector_transform_once():
    def steps(count):
        model = [0.5] * count
        kinds = [lw.Exp, Sinh, lambda: lw.Sigmoid(0, np.random.default_rng().uniform(1, 2))]
        p = lw.Parameterization(model, {f"[{i}]": kinds[i % 3]() for i in range(count)})
        Sinh.calls = 0
        text = str(jax.make_jaxpr(lambda v: p.from_vector(model, v))(np.zeros(count)))
        return Sinh.calls, text.count("= exp "), text.count("= logistic ")

    assert steps(60) == steps(3)
    assert steps(60)[:2] == (1, 1)


@pytest.mark.parametrize("kind", [lw.Bounds, lw.Sigmoid])
@pytest.mark.parametrize("limits", [(1, 1), (2, 1), (np.nan, 1), (0, [1, 0]), ([0, 0], [1, 1, 1])])
def test_bad_limits_are_refused(kind, limits):
    with pytest.raises(lw.LeafwiseError, match=f"limits? .*{kind.__name__}|{kind.__name__} needs"):
        kind(*limits)


def test_sigmoid_needs_finite_limits():
    with pytest.raises(ValueError, match="Use Bounds"):
        lw.Sigmoid(0, np.inf)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("constraint", "value", "expected"),
    [
        (lw.Exp(), -2.0, r"'a' starts at -2.0, outside the domain of Exp\(\) \(0, inf\)"),
        (lw.Exp(), 0.0, r"use Bounds\(0\)"),
        (lw.Sigmoid(0, 1), np.array([0.5, 1.0]), r"'a\[1\]' starts at 1.0.*\(0, 1\)"),
        (lw.Bounds(0, 1), 2.0, r"starts at 2.0.*\[0, 1\]"),
        (None, np.nan, "'a' starts at nan"),
        (lw.Simplex(), np.array([0.5, 0.6]), "summing to 1"),
        (lw.Simplex(), np.array([0.0, 1.0]), "positive"),
        (lw.Ordered(), np.array([1.0, 1.0]), "strictly increasing"),
        (lw.PositiveDefinite(), np.array([[1.0, 2], [2, 1]]), "positive definite"),
        (lw.PositiveDefinite(), np.array([[1.0, 0.5], [0, 1]]), "symmetric"),
        (lw.PositiveDefinite(), THREE, r"shape \(3,\)"),
        (lw.Simplex(), 1.0, r"shape \(\)"),
        (Cumulative(), np.array([2.0, 1.0]), "outside the domain of Cumulative"),
    ],
)
def test_a_start_outside_the_domain_is_refused(constraint, value, expected):
    with pytest.raises(lw.LeafwiseError, match=expected):
        lw.Parameterization({"a": value}, {"a": constraint}).to_vector({"a": value})


def test_a_whole_leaf_bijector_refuses_part_of_a_leaf():
    with pytest.raises(ValueError, match="takes the whole of 'w'"):
        lw.Parameterization({"w": THREE}, {"w": lw.Simplex()}, fixed="w[0]")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_edge_of_bounds_moves_just_inside(dtype):
    model = np.array([0, 0.7, 1e-20, 5e6], dtype)
    p = lw.Parameterization(model, {"": lw.Bounds([0, 0.1, 1e-20, -np.inf], [1, 0.7, np.inf, 5e6])})
    vec = p.to_vector(model)
    assert np.isfinite(vec).all()
    back = p.from_vector(model, vec)
    np.testing.assert_allclose(back[1:], model[1:], rtol=1e-4)
    assert 0 < back[0] < 1e-4
