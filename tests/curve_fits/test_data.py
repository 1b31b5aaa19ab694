"""Data as people hold it give the result of clean arrays."""

import datetime

import astropy.units as u
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from advice import refusal
from astropy.table import MaskedColumn
from astropy.time import Time
from curve_fits.spectra import (
    CURVE,
    SIGMA,
    X,
    Y,
    assert_agrees,
    assert_same,
    fit_line,
    said,
    with_scipy,
)

import leafwise as lw
from leafwise import shapes

ERRORS = np.full(X.size, SIGMA)
FORMS = {
    "list": list,
    "tuple": tuple,
    "Series": pd.Series,
    "nullable Series": lambda a: pd.Series(a, dtype="Float64"),
    "frame of one column": pd.DataFrame,
    "column": lambda a: a[:, None],
    "big-endian": lambda a: a.astype(">f8"),
    "big-endian float32": lambda a: a.astype(">f4"),
    "masked": np.ma.array,
    "table column": MaskedColumn,
    "jax": jnp.asarray,
}


@pytest.mark.parametrize("form", FORMS)
def test_any_container_gives_the_same_fit(form):
    x, y, sigma = map(FORMS[form], (X, Y, ERRORS))
    assert_same(fit_line(x, y, sigma=sigma), fit_line(sigma=SIGMA))


def test_ints_count_as_floats_in_the_data_and_the_curve():
    x, y = np.arange(80, dtype=np.uint8), np.rint(1000 * Y).astype(np.int16)
    curve = {"line": shapes.Gaussian(50_000, 35, 5), "sky": shapes.Polynomial(0, [2000])}
    assert_same(fit_line(x, y, curve, sigma=200), fit_line(1.0 * x, 1.0 * y, sigma=200.0))


GONE = np.isin(np.arange(X.size), [0, 35, 36])
HOLES = {
    "NaN y": {"y": np.where(GONE, np.nan, Y)},
    "NaN x": {"x": np.where(GONE, np.nan, X)},
    "NaN sigma": {"sigma": np.where(GONE, np.nan, SIGMA)},
    "infinite sigma": {"sigma": np.where(GONE, np.inf, SIGMA)},
    "masked y": {"y": np.ma.array(np.where(GONE, 1e9, Y), mask=GONE)},
    "masked x": {"x": np.ma.array(X, mask=GONE)},
    "masked column": {"y": MaskedColumn(Y, mask=GONE)},
    "pandas NA": {"y": pd.Series(Y, dtype="Float64").mask(GONE)},
    "None": {"y": list(np.where(GONE, None, Y))},
    "zero sigma there": {"y": np.where(GONE, np.nan, Y), "sigma": np.where(GONE, 0, SIGMA)},
}


@pytest.mark.parametrize("case", HOLES)
def test_missing_points_are_left_out_and_counted(case):
    result = fit_line(**{"sigma": SIGMA} | HOLES[case])
    assert_agrees(result, *with_scipy(X[~GONE], Y[~GONE], SIGMA))
    assert result.dof == 73
    assert "Left out as missing: 3 of 80 points." in said(result)
    np.testing.assert_array_equal(np.isnan(result.residuals), GONE)


def test_the_callers_arrays_are_neither_changed_nor_kept():
    x, y = X.copy(), Y.copy()
    result = fit_line(x, y, sigma=np.where(GONE, np.inf, SIGMA))
    np.testing.assert_array_equal(y, Y)
    x[:] = y[:] = 0
    np.testing.assert_allclose(
        result.residuals, fit_line(y=np.where(GONE, np.nan, Y)).residuals, atol=1e-6
    )


def test_series_with_different_labels_warn():
    with pytest.warns(lw.LeafwiseWarning, match=r"\bx\b.*\by\b|\by\b.*\bx\b"):
        fit_line(pd.Series(X), pd.Series(Y, index=np.arange(80)[::-1]))


@pytest.mark.parametrize("library", ["astropy", pytest.param("unxt", marks=pytest.mark.slow)])
def test_quantities_are_converted_and_their_units_reported(library):
    quantity = u.Quantity if library == "astropy" else pytest.importorskip("unxt").Quantity
    curve = CURVE | {"line": shapes.Gaussian(center=quantity(0.009, "um"))}
    result = fit_line(quantity(X, "nm"), quantity(Y, "Jy"), curve, sigma=quantity(200.0, "mJy"))
    assert_same(result, fit_line(sigma=SIGMA))
    units = result.to_pandas()["unit"]
    assert [units[f"line.{name}"] for name in ("area", "center")] == ["Jy nm", "nm"]
    assert "Jy nm" in said(result)
    assert result.predict(quantity(0.009, "um")) == pytest.approx(result.predict(9.0))


DAYS = np.datetime64("2024-01-01") + np.arange(80)
DATES = {
    "numpy": DAYS,
    "index": pd.DatetimeIndex(DAYS),
    "zoned Series": pd.Series(pd.DatetimeIndex(DAYS, tz="UTC")),
}


@pytest.mark.parametrize("kind", DATES)
def test_dates_are_refused_with_a_conversion_that_works(kind):
    x = DATES[kind]
    refusal(lambda: fit_line(x), "(x - x.min()) / np.timedelta64(1, 'D')")
    assert_same(fit_line((x - x.min()) / np.timedelta64(1, "D")), fit_line(np.arange(80)))


REFUSED = {
    "x holds dates": {"x": [datetime.date(2024, 1, 1)] * 80},
    "x holds durations": {"x": DAYS - DAYS[0]},
    "Time": {"x": Time(60_000 + X, format="mjd")},
    "sigma is in s, but y is in Jy": {"y": Y * u.Jy, "sigma": 1 * u.s},
    "sigma is in Jy, but y has no unit": {"sigma": 1 * u.Jy},
    "y[35] is inf": {"y": np.where(np.arange(80) == 35, np.inf, Y)},
    "x has shape (79,), but y has shape (80,)": {"x": X[1:]},
    "lie along axis 0": {"y": np.c_[Y, Y]},
    "sigma is not an array of real numbers": {"sigma": 1 + 1j},
    "leafwise.ragged": {"y": [Y, Y[1:]]},
    "with no points": {"x": [], "y": []},
    "Every point is left out": {"y": Y * np.nan},
}


@pytest.mark.parametrize("advice", REFUSED)
def test_data_that_cannot_be_fitted_are_refused(advice):
    refusal(lambda: fit_line(**REFUSED[advice]), advice)


def test_traced_data_are_refused():
    refusal(lambda: jax.jit(lambda y: fit_line(y=y).cost)(Y), "cannot run under jit")


@pytest.mark.slow
def test_float32_fits_what_it_can_hold_and_leaves_the_rest_to_float64():
    with jax.enable_x64(False):
        assert_agrees(fit_line(X.astype("f4"), Y.astype("f4")), *with_scipy(), within=0.02)
        late = fit_line(tuple((X + 2_459_000).tolist()), Y.astype("f4"))
    assert late.values["line.center"].dtype == np.float64


@pytest.mark.parametrize("rule", [lw.Bounds, lw.Sigmoid])
def test_limits_are_converted_to_the_unit_of_their_entry(rule):
    import unxt  # noqa: F401 - only then do limits take quantities

    limits = {"line.center": rule(0.008 * u.um, 0.01 * u.um)}
    result = fit_line(X * u.nm, constraints=limits)
    assert result.model["line"].center == pytest.approx(9, abs=0.1)
    with pytest.raises(ValueError, match=r"A limit of 'line\.center' is in um"):
        fit_line(X * u.s, constraints=limits)
    with pytest.raises(ValueError, match="its entries differ"):
        fit_line(X * u.nm, Y * u.Jy, constraints={"line": limits["line.center"]})


def test_a_phase_may_be_an_angle():
    result = lw.fit_curve(lw.shapes.Sine(phase=90 * u.deg), X, np.cos(X), sigma=0.1, fixed="phase")
    assert result.model.phase == pytest.approx(np.pi / 2)


@pytest.mark.parametrize(
    ("name", "fix"),
    [
        ("weights", "sigma="),
        ("p0", "fields"),
        ("bounds", "constraints"),
        ("absolute_sigma", "scale_"),
    ],
)
def test_options_of_other_libraries_are_translated(name, fix):
    with pytest.raises(TypeError, match=fix):
        fit_line(**{name: 1})
