import pickle

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import leafwise as lw
from leafwise import shapes
from leafwise.data import labels_of, per_row

V = np.linspace(-5, 5, 30)
DAYS = pd.date_range("2024-03-01", periods=2)
CENTER = xr.DataArray([[-1.0, 0.0, 1.0], [0.5, 1.5, -0.5]], {"day": DAYS, "x": [0.0, 0.1, 0.2]})
CENTER = CENTER.assign_coords(depth=CENTER.variable + 5, site="A").assign_coords(
    x=CENTER.x.assign_attrs(units="mm")
)
VELOCITY = xr.DataArray(V, {"v": V}, attrs={"units": "km/s"})
NOISE = np.random.default_rng(0).normal(0, 1e-3, (30, 2, 3))
CUBE = (2 * np.exp(-0.5 * (VELOCITY - CENTER) ** 2) + NOISE).assign_attrs(units="K")


@pytest.fixture(scope="module")
def result():
    return lw.fit_curve(shapes.Gaussian(), VELOCITY, CUBE)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def check(result, wanted):
    xr.testing.assert_allclose(result.to_xarray()["center"], wanted, atol=5e-3)


def test_maps_have_the_coordinates_and_units_of_the_cube(result, tmp_path):
    result.to_xarray().to_netcdf(tmp_path / "maps.nc")
    maps = xr.load_dataset(tmp_path / "maps.nc")
    xr.testing.assert_allclose(maps["center"], CENTER, atol=5e-3)
    units = [maps[name].units for name in ("x", "area", "center_error", "height")]
    assert units == ["mm", "K km/s", "km/s", "K"]
    assert maps["status"].flag_meanings.split()[maps["status"].max().item()] == "CONVERGED"
    assert result.to_pandas().loc[(DAYS[1], 0.1), "center"] == pytest.approx(1.5, abs=5e-3)


@pytest.mark.parametrize(
    "index", [1, (1, 2), np.s_[:, 1], np.s_[1:, ::-1], np.s_[:, [2, 0]], np.s_[0, 1:2]], ids=str
)
def test_indexing_keeps_labels_as_xarray_does(result, index):
    check(result[index], CENTER[index])


def test_labels_outlive_every_copy(result, tmp_path):
    lw.save(tmp_path / "fit", result)
    held = result.refit({"center": CENTER.T[::-1]})
    np.testing.assert_array_equal(held.fixed["center"], CENTER)
    assert held.to_xarray().coords.identical(result.to_xarray().coords)
    copies = lw.load(tmp_path / "fit"), pickle.loads(pickle.dumps(result))
    for copy in (*copies, result.reshape(-1).reshape(2, 3)):
        xr.testing.assert_identical(copy.to_xarray(), result.to_xarray())
    check(result["2024-03-02", 0.1], CENTER[1, 1])
    picked = result[CENTER.to_numpy() > 0.7].to_xarray()
    assert (picked["center"].dims, list(picked["x"])) == (("fit",), [0.2, 0.1])


def test_fit_keeps_the_labels_of_its_mapped_axis():
    def residuals(m, y):
        return 2 * jnp.exp(-0.5 * (V - m["center"]) ** 2) - y

    pixels = CUBE.stack(pixel=("day", "x"))
    result = lw.fit(residuals, {"center": 0.0}, args=(pixels,), in_axes=(None, 1))
    check(result.reshape(2, 3), CENTER)
    bare = lw.fit(residuals, {"center": 0.0}, args=(pixels.to_numpy(),), in_axes=(None, 1))
    assert bare.to_xarray()["center"].dims == ("fit",)
    assert bare.reshape(3, 2).to_xarray()["cost"].dims == ("dim_0", "dim_1")
    assert bare.reshape(3, 2).plot_map("center").get_ylabel() == "dim_0"


def test_any_name_is_made_fit_for_netcdf(tmp_path):
    y = xr.DataArray(np.arange(12.0).reshape(2, 6) ** 2, {"a/b": ["$x", "é"]}, ("a/b", "point"))
    model = {"a_b": 0.0, "cost": 0.0, "c/\n": np.zeros(2)}

    def residuals(m, y):
        return jnp.polyval(jnp.array([*m["c/\n"], m["cost"], m["a_b"]]), jnp.arange(6.0)) - y

    result = lw.fit(residuals, model, args=(y,), in_axes=(None, 0), scale_errors=False)
    result.to_xarray().to_netcdf(tmp_path / "maps.nc")
    maps = xr.load_dataset(tmp_path / "maps.nc")
    assert (list(maps["a_b"]), maps["a_b"].long_name) == (["$x", "é"], "a/b")
    np.testing.assert_allclose([maps["a_b_"], maps["cost"]], [[0, 36], [0, 12]], atol=1e-4)
    assert {"fit_cost", "status"} < set(maps)
    assert len(maps) == 8


def test_a_map_shows_the_values_on_the_coordinates(result):
    ax = result.plot_map("center")
    np.testing.assert_allclose(ax.collections[0].get_array(), CENTER, atol=5e-3)
    assert ax.get_xlim() == pytest.approx((-0.05, 0.25))
    assert (ax.get_xlabel(), ax.figure.axes[1].get_ylabel()) == ("x (mm)", "center (km/s)")
    for name in ("fwhm_error", "status"):
        result.plot_map(name).figure.canvas.draw()
    with pytest.raises(ValueError, match="nearest paths are 'center'"):
        result.plot_map("centre")
    with pytest.raises(ValueError, match="a single fit"):
        result[0, 0].plot_map("center")


def test_a_value_for_each_row_is_laid_out_in_the_order_of_the_batch():
    labels, mask = labels_of(CENTER, [0, 1]), CENTER > 0
    for value in (mask.T[::-1], mask.to_numpy()):
        np.testing.assert_array_equal(per_row(value, labels, "where"), mask, strict=True)
    np.testing.assert_array_equal(per_row(CENTER.x[::-1], labels, "x"), [[0, 0.1, 0.2]] * 2)
    assert per_row(np.ones(3), labels, "where") is None
    with pytest.raises(ValueError, match="where has no values for x '0'"):
        per_row(mask[:, 1:], labels, "where")
