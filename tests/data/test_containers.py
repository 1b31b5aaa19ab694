"""Every container, at every way in, gives what a NumPy array with NaN for the gaps gives."""

import contextlib
import decimal
import itertools

import astropy.units as u
import dask.array as da
import h5py
import jax.numpy as jnp
import netCDF4
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from advice import refusal
from astropy.nddata import CCDData, NDData, NDDataArray
from astropy.table import MaskedColumn, Table
from astropy.utils.masked import Masked

import leafwise as lw
from leafwise import shapes

X = np.arange(1.0, 13)
Y = np.random.default_rng(0).integers(-4, 5, 12) + 10 * X + 20
GAP = np.isin(np.arange(12), [2, 9])
ROWS, ROW_GAPS = np.stack([Y, Y + X, 2 * Y]), np.stack([GAP, GAP[::-1], np.roll(GAP, 1)])
FILL = -999
LINE = shapes.Polynomial(1, [1.0, 1.0])
FILES, NUMBERS = contextlib.ExitStack(), itertools.count()


@pytest.fixture(autouse=True)
def _close_files():
    with FILES:
        yield


def netcdf(masked):
    file = FILES.enter_context(netCDF4.Dataset(f"{next(NUMBERS)}.nc", "w", diskless=True))
    names = [file.createDimension(f"of_{n}", n).name for n in masked.shape]
    variable = file.createVariable("values", masked.dtype, names, fill_value=FILL)
    variable[...] = masked
    return variable


def hdf5(masked):
    file = h5py.File(f"{next(NUMBERS)}.h5", "w", driver="core", backing_store=False)
    return FILES.enter_context(file).create_dataset("values", data=masked.filled(np.nan))


def lazy(masked):
    return da.ma.masked_equal(da.from_array(masked.data, 5), FILL)


def decimals(masked):
    return [None if v is None else decimal.Decimal(int(v)) for v in masked.tolist()]


# Each takes a masked array of whole numbers, with FILL under its mask.
ARRAYS = {
    "NumPy": lambda m: m.filled(np.nan),
    "masked": lambda m: m,
    "masked integers": lambda m: m.astype(">i2"),
    "objects": lambda m: np.array(m.tolist(), object),
    "JAX": lambda m: jnp.asarray(m.filled(np.nan)),
    "xarray": xr.DataArray,
    "xarray of objects": lambda m: xr.DataArray(np.array(m.tolist(), object)),
    "xarray, not decoded": lambda m: xr.DataArray(m.data.astype("i2"), attrs={"_FillValue": FILL}),
    "xarray of dask": lambda m: xr.DataArray(lazy(m)),
    "dask": lazy,
    "netCDF4": netcdf,
    "netCDF4 integers": lambda m: netcdf(m.astype("i4")),
    "h5py": hdf5,
    "Astropy Masked": lambda m: Masked(m.data, m.mask),
    "Astropy MaskedColumn": MaskedColumn,
    "Astropy NDData": lambda m: NDData(m.data, mask=m.mask),
    "Astropy NDData of dask": lambda m: NDData(lazy(m)),
    "Astropy NDDataArray": lambda m: NDDataArray(m.data, mask=m.mask),
}
COLUMNS = ARRAYS | {
    "list of masked": list,
    "pandas": lambda m: pd.Series(m.filled(np.nan)),
    "pandas nullable": lambda m: pd.Series(m.tolist(), dtype="Int64"),
    "pandas objects": lambda m: pd.Series(m.tolist(), dtype="Float64").astype(object),
    "pandas of Arrow": lambda m: pd.Series(m.tolist(), dtype="double[pyarrow]"),
    "Polars": lambda m: pl.Series(m.astype(int).tolist()),
    "Polars decimals": lambda m: pl.Series(decimals(m)),
    "Arrow": lambda m: pa.array(m.tolist()),
    "Arrow chunks": lambda m: pa.chunked_array([m[:1].tolist(), m[1:].tolist()], pa.float64()),
    "Arrow decimals": lambda m: pa.array(decimals(m)),
}
TABLES = ARRAYS | {
    "pandas": lambda m: pd.DataFrame(m.tolist(), dtype="Int64"),
    "Polars": lambda m: pl.DataFrame(m.tolist(), orient="row"),
    "Polars lists": lambda m: pl.Series(m.tolist()),
    "Arrow": lambda m: pa.table({str(i): column for i, column in enumerate(m.T.tolist())}),
    "Arrow lists": lambda m: pa.array(m.tolist()),
}


def holding(container, values, gaps=GAP):
    return container(np.ma.array(np.where(gaps, FILL, values), mask=gaps))


def line(p, x, y):
    return p[0] + p[1] * x - y


def half_squares(p, x, y):
    return jnp.sum(jnp.where(jnp.isnan(y), 0, line(p, x, jnp.nan_to_num(y))) ** 2) / 2


def best_line(y=Y, gaps=GAP):
    return np.polyfit(X[~gaps], y[~gaps], 1)[::-1]


def curve(x=X, y=Y, **options):
    return lw.fit_curve(LINE, x, y, **options).model.coefficients


FITS = {
    "fit": lambda c: lw.fit(line, np.ones(2), args=(X, holding(c, Y)), nan_policy="omit").model,
    "minimize": lambda c: lw.minimize(half_squares, np.ones(2), args=(X, holding(c, Y))).model,
    "x": lambda c: curve(x=holding(c, X)),
    "y": lambda c: curve(y=holding(c, Y)),
    "sigma": lambda c: curve(sigma=holding(c, 2.0)),
    "x_sigma": lambda c: curve(sigma=2.0, x_sigma=holding(c, 0.0)),
    "nested lists": lambda c: curve(y=[[holding(c, Y)] * 2] * 2)[1, 1],
    "ragged": lambda c: curve(y=lw.ragged([Y[:9], holding(c, Y), Y, Y]))[1],
}


@pytest.mark.parametrize("container", COLUMNS)
@pytest.mark.parametrize("way", FITS)
def test_a_gap_is_left_out(way, container):
    np.testing.assert_allclose(FITS[way](COLUMNS[container]), best_line(), rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("container", COLUMNS)
def test_a_gap_is_nan_in_solve(container):
    def residuals(p, y):
        return jnp.where(jnp.isnan(y), 0, p - jnp.nan_to_num(y))

    found = lw.solve(residuals, 1.0, args=(holding(COLUMNS[container], Y),))
    assert found.model == pytest.approx(Y[~GAP].mean())


@pytest.mark.parametrize("container", COLUMNS)
def test_a_gap_in_x_is_nan_in_a_shape_and_a_prediction(container):
    x, expected = holding(COLUMNS[container], X), np.where(GAP, np.nan, X)
    np.testing.assert_allclose(LINE(x), 1 + expected)
    predicted = lw.fit_curve(LINE, X, Y, errors=False).predict(x)[0]
    np.testing.assert_allclose(predicted, np.polyval(np.polyfit(X, Y, 1), expected))


BATCHES = {
    "fit": lambda y: (
        lw.fit(line, np.ones(2), args=(X, y), in_axes=(None, None, 0), nan_policy="omit").model
    ),
    "fit_curve": lambda y: curve(y=y),
}


@pytest.mark.parametrize("container", TABLES)
@pytest.mark.parametrize("way", BATCHES)
def test_each_row_of_a_batch_has_its_own_gaps(way, container):
    found = BATCHES[way](holding(TABLES[container], ROWS, ROW_GAPS))
    np.testing.assert_allclose(found, list(map(best_line, ROWS, ROW_GAPS)), rtol=1e-6)


def decay(x, amplitude, decay):
    return amplitude * jnp.exp(-x / decay)


@pytest.mark.parametrize("container", COLUMNS)
@pytest.mark.parametrize("kind", ["shape", "Function"])
def test_a_value_for_each_row_may_have_gaps(kind, container):
    amplitudes, gaps = np.array([5.0, 7, 9]), np.array([True, False, False])
    given = holding(COLUMNS[container], amplitudes, gaps)
    start = shapes.Exponential(given, 3.0)
    start = start if kind == "shape" else shapes.Function(decay, amplitude=given, decay=3.0)
    y = np.where(gaps[:, None], np.nan, amplitudes[:, None] * np.exp(-X / 4))
    result = lw.fit_curve(start, X, y, sigma=0.1, fixed="amplitude")
    np.testing.assert_allclose(result.values["decay"], [np.nan, 4, 4], rtol=1e-5)


@pytest.mark.parametrize("container", COLUMNS)
def test_a_refit_holds_the_values_given_and_refuses_a_gap(container):
    batch, levels = lw.fit_curve(LINE, X, ROWS), np.array([20.0, 21, 40])
    held = holding(COLUMNS[container], levels, np.zeros(3, bool))
    with contextlib.nullcontext() if "netCDF" not in container else pytest.warns(match="position"):
        found = batch.refit({"coefficients[0]": held}).model.coefficients
    np.testing.assert_allclose(found[:, 1], (ROWS - levels[:, None]) @ X / (X @ X), rtol=1e-6)
    if "netCDF" not in container:
        held = holding(COLUMNS[container], levels, levels == 21)
        refusal(lambda: batch.refit({"coefficients[0]": held}), "cannot be held at nan")


WITH_UNITS = {
    "Masked": lambda m: Masked(m.data * u.mJy, m.mask),
    "MaskedColumn": lambda m: MaskedColumn(m, unit="mJy"),
    "NDData": lambda m: NDData(m.data, mask=m.mask, unit="mJy"),
    "CCDData": lambda m: CCDData(m.data, mask=m.mask, unit="mJy"),
    "xarray": lambda m: xr.DataArray(m.filled(np.nan) * u.mJy),
    "list": lambda m: list(m.filled(np.nan) * u.mJy),
}


@pytest.mark.parametrize("container", WITH_UNITS)
def test_a_unit_is_converted_or_refused_and_its_mask_is_kept(container):
    sigma = holding(WITH_UNITS[container], 2000.0)
    result = lw.fit_curve(LINE, X, Y * u.Jy, sigma=sigma)
    assert result.cost == pytest.approx(np.sum(line(best_line(), X, Y)[~GAP] ** 2) / 4)
    refusal(lambda: lw.fit(line, np.ones(2), args=(X, sigma)), "mJy")
    refusal(lambda: lw.ragged([sigma]), "mJy")


def test_rows_in_different_units_are_put_in_that_of_the_first():
    found = curve(y=[[Y * u.Jy] * 2, [1000 * Y * u.mJy] * 2])
    np.testing.assert_allclose(found[1], found[0])
    refusal(lambda: curve(y=[Y, Y * u.Jy]), "y[1] is an Astropy Quantity in Jy")


def test_a_list_of_quantities_is_no_start():
    refusal(lambda: shapes.Polynomial(1, [1 * u.Jy, 1 * u.Jy / u.nm]), "'coefficients'[0] is")


@pytest.mark.parametrize("lists", [pa.array, pl.Series, pd.Series])
def test_a_column_of_lists_is_ragged(lists):
    assert lw.ragged(lists([[1.0, 2.0], [3.0]])).tolist() == [[1, 2], [3, None]]


@pytest.mark.parametrize("container", ["dask", "netCDF4", "Astropy NDDataArray"])
def test_a_mask_in_a_closure_is_not_dropped(container):
    y = holding(COLUMNS[container], Y)
    refusal(lambda: lw.fit(lambda p: line(p, X, jnp.asarray(y)), np.ones(2)), "Pass it in args")


HIDDEN = np.ma.array(np.where(GAP, FILL, Y), mask=GAP)
RECORDS = np.ma.array(np.rec.fromarrays([X, HIDDEN.data], names="x,y"), mask=[(0, g) for g in GAP])


@pytest.mark.parametrize("convert", [jnp.array, lambda y: jnp.asarray(y, float), lambda y: y])
@pytest.mark.parametrize("table", [{"y": HIDDEN}, Table({"y": HIDDEN}), RECORDS])
def test_no_conversion_drops_a_mask_of_numpy(table, convert):
    def residuals(p):
        return line(p, X, convert(table["y"]))

    refusal(lambda: lw.fit(residuals, np.ones(2), nan_policy="omit"), "Pass it in args by itself")


@pytest.mark.parametrize(
    "residuals",
    [
        lambda p: jnp.where(HIDDEN.mask, 0, line(p, X, jnp.array(HIDDEN))),
        lambda p: line(p, X, jnp.array(HIDDEN))[~HIDDEN.mask],
        lambda p: line(p, X, jnp.array(np.ma.masked_invalid(HIDDEN.filled(np.nan)))),
        lambda p: line(p, X, RECORDS["y"].filled(np.nan)) + jnp.zeros_like(HIDDEN),
    ],
)
def test_a_function_may_apply_a_mask_itself(residuals):
    np.testing.assert_allclose(lw.fit(residuals, np.ones(2), nan_policy="omit").model, best_line())


def test_a_fill_value_in_the_attributes_is_matched_in_the_precision_of_the_data():
    y = xr.DataArray(np.where(GAP, -999.9, Y).astype("f4"), attrs={"missing_value": -999.9})
    np.testing.assert_allclose(lw.fit_curve(LINE, X, y).model.coefficients, best_line())
    refusal(lambda: lw.fit(lambda p: line(p, X, jnp.asarray(y)), np.ones(2)), "Pass it in args")


def test_a_lazy_array_in_a_closure_is_fitted_if_nothing_is_masked():
    whole = holding(lazy, Y, GAP & False)
    assert lw.fit(lambda p: p - jnp.asarray(whole), 1.0).model == pytest.approx(Y.mean())


def test_a_function_may_still_take_an_object_apart():
    def residuals(p, x, image):
        return line(p, x.to_numpy(), image.data)[~image.mask]

    found = lw.fit(residuals, np.ones(2), args=(pa.array(X), NDData(Y, mask=GAP)))
    np.testing.assert_allclose(found.model, best_line())


@pytest.mark.parametrize(
    "table", [pd.DataFrame, pl.DataFrame, lambda c: xr.Dataset({"y": ("t", c["y"])})]
)
def test_a_column_that_the_function_takes_from_a_table_is_fitted(table):
    data = table({"y": Y})
    found = lw.fit(lambda p, d: p * X - d["y"], 1.0, args=(data,))
    assert found.model == pytest.approx(X @ Y / (X @ X))


@pytest.mark.parametrize("column", [np.array, pd.Series, pl.Series, pa.array, xr.DataArray])
@pytest.mark.parametrize(
    ("values", "cause"),
    [(np.array(list("abcdefghijkl")), "not an array of real"), (X.astype("M8[ms]"), "holds dates")],
)
def test_what_is_not_numbers_is_refused_for_what_it_is(column, values, cause):
    refusal(lambda: curve(y=column(values)), cause)
    refusal(lambda: lw.fit(line, np.ones(2), args=(X, column(values))), cause)


def test_a_list_that_holds_itself_is_refused():
    (endless := []).append(endless)
    refusal(lambda: curve(y=endless), "over 32 deep")
