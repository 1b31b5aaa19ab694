"""Optima at the edge of a whole leaf's domain, and other places where curvature says little."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from curves import TRUTH, X, curve, fit_peak, fit_peaks, vector

import leafwise as lw


def multinomial(weights, counts):
    return -jnp.sum(counts * jnp.log(weights))


def distance(found, wanted):
    return (found - wanted) / 0.1


@pytest.mark.parametrize("empty", range(3))
def test_a_vanishing_weight_is_on_its_bound_wherever_it_stands(empty):
    counts = np.roll([0.0, 5, 10], empty)
    result = lw.minimize(multinomial, np.ones(3) / 3, {"**": lw.Simplex()}, args=(counts,))
    assert result.success
    np.testing.assert_array_equal(result.at_bound[""], counts == 0)
    np.testing.assert_array_equal(np.isnan(result.errors[""]), counts == 0)
    ends = result.profile(f"[{empty}]")
    np.testing.assert_allclose(ends, [0, 1 - np.exp(-1 / 30)], atol=1e-5)


def test_edges_are_flagged_in_a_batch_without_errors():
    counts = np.array([[0.0, 5, 10], [5, 10, 0], [3, 5, 7], [0, 15, 0]])
    free, options = {"**": lw.Simplex()}, {"in_axes": (None, 0), "errors": False}
    result = lw.minimize(multinomial, np.ones(3) / 3, free, args=(counts,), **options)
    np.testing.assert_allclose(result.values[""], counts / 15, atol=1e-5)
    np.testing.assert_array_equal(result.at_bound[""], counts % 15 == 0)


@pytest.mark.parametrize("offset", [0.0, 1e6])
def test_ordered_entries_may_meet(offset):
    free = {"**": lw.Ordered()}
    options = {"args": (np.array([0.2, 0.1, 0.9]) + offset,), "scale_errors": False}
    result = lw.fit(distance, np.arange(3.0) + offset, free, **options)
    assert result.success
    assert result.at_bound[""].tolist() == [True, True, False]
    # Below the optimum the first entry moves alone; above it, it pushes the second.
    expected = [0.2 - 0.1 * 1.5**0.5, 0.15 + 0.1 * 0.5**0.5]
    np.testing.assert_allclose(np.subtract(result.profile("[0]"), offset), expected, atol=1e-5)
    assert lw.fit(distance, result.model, free, **options).success


@pytest.mark.slow
def test_a_matrix_that_turns_singular_stays_definite_and_has_a_profile():
    free, wanted = {"**": lw.PositiveDefinite()}, np.array([[1.0, 2], [2, 1]])
    result = lw.fit(distance, np.eye(2), free, args=(wanted,), scale_errors=False)
    assert result.success
    assert result.at_bound[""][1].all()
    assert np.isfinite(np.linalg.cholesky(result.model)).all()
    for name in ("[0,0]", "[1,1]"):
        np.testing.assert_allclose(result.profile(name), [1.421, 1.579], atol=1e-3)


@pytest.mark.parametrize("level", [0.0, 0.37, 1.0, 1e5])
def test_flat_data_leave_a_peak_undetermined_alone_as_in_a_batch(level):
    for fit, shape in ((fit_peak, (64,)), (fit_peaks, (1, 64))):
        with pytest.warns(UserWarning, match="'centre', 'width'.* undetermined"):
            result = fit(np.full(shape, level))
        assert np.all(result.success)
        assert vector(result.undetermined).ravel().tolist() == [False, True, True, False]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*undetermined")
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_data_that_are_all_zero_converge_from_any_start(dtype):
    # Where the cost underflows depends on the start and on the processor, so try many starts.
    starts = (TRUTH * np.random.default_rng(0).lognormal(0, 0.5, (60, 4))).astype(dtype)
    args = X.astype(dtype), np.zeros(len(X), dtype)

    def residuals(p, x, y):
        return curve(p, x) - y

    results = [lw.fit(residuals, start, args=args) for start in starts]
    results.append(lw.fit(residuals, starts, args=args, in_axes=(0, None, None)))
    for result in results:
        assert np.all(result.success)
        assert np.all(result.undetermined[""] == [False, True, True, False])
        np.testing.assert_allclose(result.model[..., [0, 3]], 0, atol=1e-15)


@pytest.mark.parametrize(
    ("objective", "best"),
    [
        (lambda m: m**4 - m, 0.25 ** (1 / 3)),
        (lambda m: jnp.where(abs(m - 50) < 1, (m - 50) ** 2 / 2, abs(m - 50) - 0.5), 50),
        (lambda m: (m - 2) ** 4, 2),
    ],
)
def test_no_curvature_at_the_start_or_the_minimum(objective, best):
    result = lw.minimize(objective, 0.0)
    assert result.success
    assert result.steps < 100
    assert result.model == pytest.approx(best, abs=1e-5)


def test_a_profile_says_when_the_function_ends_before_its_level():
    result = lw.minimize(lambda m: m**2 / 2 + 0 * jnp.sqrt(m + 0.5), 1.0)
    with pytest.warns(UserWarning, match="not finite beyond"):
        ends = result.profile("**")
    np.testing.assert_allclose(ends, [-0.5, 1], atol=1e-4)


def test_a_profile_says_when_rounding_swamps_it():
    with jax.enable_x64(False):
        result = lw.minimize(lambda m: (m - 1) ** 2 / 2 + 1e6, np.float32(0))
        with pytest.warns(UserWarning, match="Rounding blurs"):
            result.profile("**")


def float32_line(offset):
    """The fit of a line far from its origin, and the exact slope with its error."""
    t = np.linspace(offset, offset + 25, 101, dtype="f4")
    y, centred = np.sin(t), t - t.mean(dtype=float)
    with jax.enable_x64(False):
        result = lw.minimize(lambda p: jnp.sum((p[0] + p[1] * t - y) ** 2), np.zeros(2, "f4"))
    return result, centred @ y / (centred @ centred), (2 * centred @ centred) ** -0.5


@pytest.mark.parametrize("offset", [3e3, 1e6])
def test_float32_reaches_an_ill_conditioned_minimum(offset):
    result, slope, error = float32_line(offset)
    assert result.values[""][1] == pytest.approx(slope, abs=0.05 * error)
    assert result.errors[""][1] == pytest.approx(error, rel=1e-2)


def test_float32_is_blamed_for_what_it_cannot_tell_apart():
    with pytest.warns(UserWarning, match="In float32.*Centre the data"):
        assert np.isinf(float32_line(1e7)[0].errors[""]).all()
