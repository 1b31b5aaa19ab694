"""Rows with no points, and values for each row."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from advice import refusal
from curve_fits.spectra import CURVE, SIGMA, X, fit_line, noisy, said

import leafwise as lw
from leafwise import shapes

BLANK = np.array([True, False, False, True, False])
Y = np.where(BLANK[:, None], np.nan, noisy(5))
KINDS = {
    "batch": {},
    "sigma": {"sigma": np.where(BLANK, 0, SIGMA)[:, None]},
    "shared": {"shared": "line.sigma"},
    "poisson": {"noise": "poisson", "y": np.rint(10 * Y)},
    "red": {"noise": "red"},
}


@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=pytest.mark.slow) if k == "red" else k for k in KINDS]
)
def test_a_blank_row_has_no_values_and_is_no_failure(kind):
    result = fit_line(**{"y": Y} | KINDS[kind])
    for found in (
        result.values["line.center"],
        result.model["line"].area,
        result.to_pandas()["line.center"],
        result.predict(9.0)[0],
        result.propagate(lambda curve: curve["line"].height)[0],
        [row.values["line.center"] for row in result],
    ):
        np.testing.assert_array_equal(np.isnan(found), BLANK)
    assert "not fitted: 2 rows" in said(result)
    assert not any(word in said(result) for word in ("nan", "NON_FINITE", "INVALID_START"))
    assert "NON_FINITE" not in said(result[0])


def test_blank_rows_stay_blank_when_refitted_saved_or_taken_as_a_start(tmp_path):
    result = fit_line(y=Y)
    lw.save(tmp_path / "fit", result)
    for again in (
        result.refit({"line.sigma": 1.2}),
        lw.load(tmp_path / "fit"),
        fit_line(y=Y, curve=result.model),
        fit_line(y=Y, curve=result.model | {"sky": CURVE["sky"]}),
        fit_line(y=Y, curve=result.model, shared="line.sigma"),
    ):
        np.testing.assert_allclose(
            again.values["line.center"], np.where(BLANK, np.nan, 9), atol=0.2
        )


@pytest.mark.parametrize("options", [{}, {"noise": "poisson"}, {"x": X * np.nan}])
def test_a_batch_that_is_all_blank_is_only_warned_of(options):
    with pytest.warns(lw.LeafwiseWarning, match="Every point is left out"):
        result = fit_line(y=Y * np.nan, **options)
    assert np.isnan(result.values["line.area"]).all()
    assert "not fitted: 5 rows" in said(result)
    refusal(lambda: fit_line(y=Y * np.nan, shared="sky", **options), "Every point is left out")


def test_a_bad_error_is_refused_only_where_there_is_a_point():
    sigma = np.where(BLANK, -999, SIGMA)[:, None]
    assert fit_line(y=Y, sigma=sigma).success.sum() == 3
    refusal(lambda: fit_line(y=Y, sigma=np.roll(sigma, 1)), "sigma[1, 0] is -999, and 1 more")


T = np.linspace(0, 4, 12)


def decay(t, size, time):
    return size * jnp.exp(-t / time)


def test_a_function_takes_a_value_for_each_row_beside_a_guess():
    sizes = np.arange(1.0, 7).reshape(2, 3)
    curve = [shapes.Function(decay, size=sizes, time=1.0), shapes.Polynomial(0)]
    y = sizes[..., None] * np.exp(-T / 2) + 3
    result = lw.fit_curve(curve, T, y, sigma=0.1, fixed="[0].size")
    np.testing.assert_allclose(result.values["[0].time"], np.full((2, 3), 2), rtol=1e-5)


def test_as_many_rows_as_points_need_to_be_told_apart():
    def times(sizes):
        curve = shapes.Function(decay, size=sizes, time=1.0)
        return lw.fit_curve(curve, T, np.outer(T + 1, np.exp(-T / 2)), sigma=0.1, fixed="size")

    refusal(lambda: times(T + 1), "shape (12, 1)")
    np.testing.assert_allclose(times(T[:, None] + 1).values["time"], 2, rtol=1e-5)


def test_a_vector_as_long_as_the_batch_is_still_a_vector():
    curve = shapes.Function(lambda t, c: jnp.polyval(c, t), c=[1.0, 1.0])
    result = lw.fit_curve(curve, T, [2 * T + 1, 3 * T], sigma=0.1)
    np.testing.assert_allclose(result.values["c"], [[2, 1], [3, 0]], atol=1e-6)


def never_called(x, values):
    raise AssertionError("work began")


@pytest.mark.parametrize(
    ("advice", "call"),
    [
        ("degree 1,000,000,000,000", lambda: fit_line(curve=shapes.Polynomial(10**12))),
        ("6,002 free", lambda: fit_line(curve=[shapes.Polynomial(3000)] * 2)),
        ("6,000 free", lambda: lw.fit(never_called, np.ones(6000), args=(X,))),
        ("6,000 free", lambda: lw.minimize(never_called, np.ones(6000), args=(X,))),
        ("6,000 free", lambda: lw.solve(never_called, np.ones(6000), args=(X,))),
        (
            "starts is",
            lambda: fit_line(
                curve=[shapes.Function(never_called, values=1.0), CURVE], starts=10**9
            ),
        ),
    ],
)
def test_what_is_past_a_limit_is_refused_before_any_work(advice, call):
    refusal(call, advice)


@pytest.mark.parametrize("scale", [1e19, 1e-21])
def test_an_x_whose_square_is_beyond_float32_is_refused(scale):
    with jax.enable_x64(False):
        refusal(lambda: fit_line((X * scale).astype("f4"), noisy().astype("f4")), "Fit against x /")
