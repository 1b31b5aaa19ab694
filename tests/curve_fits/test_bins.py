import astropy.units as u
import matplotlib.pyplot as plt
import numpy as np
import pytest
import xarray as xr
from scipy import special, stats

import leafwise as lw
from leafwise import shapes

EDGES = np.array([0, 2, 3.5, 5, 6, 7.5, 9, 11, 14.0])
BINS = lw.Bins(EDGES)
TRUE = {"area": 900.0, "center": 6.3, "sigma": 2.0}
COUNTS = 900 * np.diff(stats.norm.cdf(EDGES, 6.3, 2))


def pixels(x, y, sigma_x, sigma_y, columns, rows):
    across, down = stats.norm.cdf(columns, x, sigma_x), stats.norm.cdf(rows, y, sigma_y)
    return np.diff(down)[..., :, None] * np.diff(across)[..., None, :]


def numpy_peak(x, area=800.0, center=6.0, sigma=1.5):
    return area * np.exp(-0.5 * ((x - center) / sigma) ** 2) / (sigma * np.sqrt(2 * np.pi))


def opaque_peak(x, area=800.0, center=6.0, sigma=1.5):
    return area * special.voigt_profile(np.array(x.tolist()) - center, sigma, 0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("curve", "options"),
    [
        (shapes.Gaussian(), {"noise": "poisson"}),
        (shapes.Gaussian(), {"covariance": np.eye(8) + 0.3}),
        (numpy_peak, {"sigma": 1.0}),
        (opaque_peak, {}),
    ],
)
def test_wide_bins_leave_no_bias(curve, options):
    assert lw.fit_curve(curve, BINS, COUNTS, **options).values == pytest.approx(TRUE, rel=1e-5)


@pytest.mark.slow
def test_fitted_noise_and_descending_edges():
    y = COUNTS * np.random.default_rng(0).normal(1, 1e-3, 8)
    result = lw.fit_curve(shapes.Gaussian(), lw.Bins(EDGES[::-1]), y[::-1], noise="proportional")
    assert result.model.sigma == pytest.approx(2, rel=2e-3)


@pytest.mark.slow
def test_a_result_predicts_draws_and_is_saved_in_bins(tmp_path):
    curve = {"line": shapes.Gaussian(), "sky": shapes.Polynomial(0)}
    y = COUNTS + 3 * np.diff(EDGES)
    result = lw.fit_curve(curve, lw.Bins(EDGES * u.nm), y * u.ct, sigma=1 * u.ct)
    units = result.to_pandas()["unit"]
    assert (units["line.area"], units["sky.coefficients[0]"]) == ("ct", "ct / nm")
    lw.save(tmp_path / "fit", result)
    loaded = lw.load(tmp_path / "fit")
    assert str(loaded) == str(result)
    np.testing.assert_allclose(loaded.residuals, 0, atol=1e-4)
    np.testing.assert_allclose(loaded.predict(lw.Bins(EDGES / 1e3 * u.um))[0], y, rtol=1e-6)
    assert loaded.predict(6.3)[0] == pytest.approx(3 + 900 * stats.norm.pdf(0, 0, 2))
    (line,) = (line for line in loaded.plot().lines if line.get_color() == "#c1272d")
    middles = (EDGES[1:] + EDGES[:-1]) / 2
    np.testing.assert_allclose(np.interp(middles, *line.get_data()), y, rtol=3e-3)
    plt.close("all")
    with pytest.raises(lw.LeafwiseError, match="Pass Bins as x"):
        loaded.band(middles, new_points=True)


def test_rows_share_a_width_and_keep_their_labels():
    y = xr.DataArray(np.outer(COUNTS, [1, 2, 3]), dims=("bin", "run"), attrs={"units": "ct"})
    y[2, 1] = np.nan
    result = lw.fit_curve(shapes.Gaussian(), BINS, y, axis="bin", noise="poisson", shared="sigma")
    assert result.model.sigma == pytest.approx(2, rel=1e-5)
    np.testing.assert_allclose(result.to_xarray()["area"], [900, 1800, 2700], rtol=1e-5)


@pytest.mark.slow
def test_the_first_bins_of_an_image_run_along_its_last_axis():
    columns, rows = np.arange(8.0), np.arange(0, 12.0, 2)
    image = 500 * pixels(3.2, 5.4, 0.6, 1.3, columns, rows) + 2 * 2
    curve = [shapes.Gaussian2D(angle=0), shapes.Polynomial(0)]
    x = lw.Bins(columns), lw.Bins(rows)
    result = lw.fit_curve(curve, x, image, fixed="[0].angle")
    found = np.hstack(list(result.values.values()))
    np.testing.assert_allclose(found, [500, 3.2, 5.4, 0.6, 1.3, 2], rtol=1e-4)
    np.testing.assert_allclose(result.predict(x)[0], image, rtol=1e-4)
    with pytest.raises(lw.LeafwiseError, match="transpose"):
        lw.fit_curve(curve, x, image.T)


@pytest.mark.slow
def test_round_spots_from_guesses_reach_their_errors():
    rng, edges = np.random.default_rng(0), np.arange(6.0)
    x, y = rng.uniform(2, 3, (2, 800, 1))
    stamps = rng.poisson(600 * pixels(x, y, 0.8, 0.8, edges, edges) + 5)
    curve = {"spot": shapes.Gaussian2D(), "sky": shapes.Polynomial(0)}
    tied = {"spot.sigma_y": "spot.sigma_x"}
    result = lw.fit_curve(curve, (lw.Bins(edges),) * 2, stamps, noise="poisson", tied=tied)
    assert result.success.all()
    assert list(result.fixed) == ["spot.angle"]
    pulls = (result.values["spot.x"] - x[:, 0]) / result.errors["spot.x"]
    assert pulls.std() == pytest.approx(1, abs=0.07)
    assert result.values["spot.sigma_x"].mean() == pytest.approx(0.8, abs=0.005)


def test_a_line_too_narrow_for_the_nodes_is_reported():
    y = 900 * np.diff(stats.norm.cdf(EDGES, 6.6, 0.08))
    line = shapes.Gaussian(center=6.6, sigma=0.08)
    with pytest.warns(lw.LeafwiseWarning, match="over the bins is off by"):
        lw.fit_curve(line, BINS, y, sigma=1.0, fixed=["center", "sigma"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: lw.Bins([0, 2, 1, 3]), r"edges\[1\] and edges\[2\]"),
        (lambda: lw.Bins(np.ones((2, 2))), "one row"),
        (lambda: lw.fit_curve(shapes.Gaussian(), BINS, COUNTS[1:]), "one more edge"),
        (lambda: lw.fit_curve(shapes.Gaussian(), BINS, COUNTS, sigma=1, x_sigma=1), "x_sigma"),
        (lambda: lw.fit_curve(shapes.Gaussian(), BINS, COUNTS, by=np.arange(8)), "Leave out by"),
        (lambda: lw.fit_curve(shapes.Gaussian(), (BINS, EDGES), COUNTS), "each variable"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(lw.LeafwiseError, match=message):
        call()


@pytest.mark.parametrize(
    "curve",
    [
        lambda x, a=1.0: a * np.exp(-((x - x.mean()) ** 2)),
        lambda x, a=1.0: a * np.exp(x.min() - x),
        lambda x, a=1.0: np.tri(8) @ (a / x),
    ],
)
def test_a_function_that_uses_x_as_a_whole_is_refused(curve):
    with pytest.raises(ValueError, match="at one x depends on the others"):
        lw.fit_curve(curve, lw.Bins(np.arange(1.0, 10)), np.arange(1.0, 9))


@pytest.mark.slow
def test_named_edges_pair_by_name_and_labels_in_another_order_are_refused():
    xr, pd = pytest.importorskip("xarray"), pytest.importorskip("pandas")
    edges, rng = np.arange(9.0), np.random.default_rng(0)
    across, down = np.diff(stats.norm.cdf(edges, 2.5)), np.diff(stats.norm.cdf(edges, 5.2))
    image = xr.DataArray(rng.normal(1000 * np.outer(across, down)), dims=("x", "y"))
    bins = tuple(lw.Bins(xr.DataArray(edges, dims=dim)) for dim in "xy")
    spot = lw.fit_curve(shapes.Gaussian2D(angle=0), bins, image, sigma=1, fixed="angle").model
    assert (spot.x, spot.y) == pytest.approx((2.5, 5.2), abs=0.03)

    counts = pd.cut(pd.Series(rng.normal(4, 1, 5000)), edges).value_counts()
    with pytest.raises(ValueError, match="order of the edges"):
        lw.fit_curve(shapes.Gaussian(), lw.Bins(edges), counts, noise="poisson")
    peak = lw.fit_curve(shapes.Gaussian(), lw.Bins(edges), counts.sort_index(), noise="poisson")
    assert peak.model.center == pytest.approx(4, abs=0.05)


def test_catch_all_bins_at_the_ends_are_warned_of():
    edges = np.array([-1e4, -1, -0.5, 0, 0.5, 1, 1e4])
    y = 1e4 * np.diff(stats.norm.cdf(edges))
    with pytest.warns(lw.LeafwiseWarning, match="over the bins is off"):
        lw.fit_curve(shapes.Gaussian(1e4, 0.0, 1.0), lw.Bins(edges), y, sigma=np.sqrt(y))
