"""Named dimensions pair by name. Every axis here is as long as every other, so none can by luck."""

import jax.numpy as jnp
import netCDF4
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from advice import refusal

import leafwise as lw
from leafwise import shapes

N = 5
RNG = np.random.default_rng(0)
E = np.linspace(1, 3, N)
COORDS = {"energy": E, "row": list("abcde"), "column": np.arange(N) * 10}
CUBE = xr.DataArray(RNG.normal(5, 1, (N, N, N)), COORDS)
SIGMA = xr.DataArray(RNG.uniform(0.5, 2, (N, N, N)), COORDS)
MAP = SIGMA.isel(energy=0, drop=True)
SLOPE = shapes.Function(lambda e, k: k * e, k=1.0)


def assert_weighted(result, sigma=1.0, y=CUBE):
    """As xarray's own arithmetic gives it."""
    weights = xr.ones_like(y) / sigma**2
    precision = (weights * y.energy**2).sum("energy")
    slopes = (weights * y * y.energy).sum("energy") / precision
    np.testing.assert_allclose(result.values["k"], slopes, rtol=1e-6)
    np.testing.assert_allclose(result.errors["k"], precision**-0.5, rtol=1e-6)


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (2, 1, 0)])
def test_the_points_lie_along_the_dimension_of_x(order):
    y = CUBE.transpose(*(CUBE.dims[i] for i in order))
    result = lw.fit_curve(SLOPE, y.energy, y, sigma=1.0)
    assert_weighted(result, y=y)
    fitted = xr.DataArray(result.values["k"], dims=[d for d in y.dims if d != "energy"]) * y.energy
    np.testing.assert_allclose(result.residuals, y - fitted, atol=1e-9)


SIGMAS = {
    "transposed": SIGMA.transpose("column", "energy", "row"),
    "a map": MAP.T,
    "one for each row": MAP.isel(column=0, drop=True),
    "in another order": SIGMA[::-1, [2, 0, 1, 4, 3]],
    "with more labels": SIGMA.reindex(row=list("zedcba"), fill_value=9.0),
}


@pytest.mark.parametrize("case", SIGMAS)
def test_errors_pair_by_name_and_label(case):
    result = lw.fit_curve(SLOPE, CUBE.energy[::-1], CUBE, sigma=SIGMAS[case])
    assert_weighted(result, SIGMAS[case])


def test_a_bare_y_takes_the_names_of_the_others():
    assert_weighted(lw.fit_curve(SLOPE, CUBE.energy, CUBE.values, sigma=SIGMA), SIGMA)
    by_row = SIGMAS["one for each row"]
    refusal(lambda: lw.fit_curve(SLOPE, CUBE.energy, MAP.values, sigma=by_row), "'row'")


def test_a_list_of_named_arrays_has_their_dimensions():
    planes = [CUBE.isel(row=i) for i in range(N)]
    assert_weighted(lw.fit_curve(SLOPE, CUBE.energy[::-1], planes, sigma=1.0))


def test_netcdf_variables_pair_by_name():
    with netCDF4.Dataset("cube.nc", "w", diskless=True) as file:
        for name in CUBE.dims:
            file.createDimension(name, N)
        file.createVariable("e", "f8", ["energy"])[:] = E
        file.createVariable("cube", "f8", CUBE.dims)[:] = CUBE.values
        assert_weighted(lw.fit_curve(SLOPE, file["e"], file["cube"], sigma=1.0))


def test_names_that_xarray_made_up_say_nothing():
    y = xr.DataArray(np.moveaxis(CUBE.values, 0, -1))
    assert_weighted(lw.fit_curve(SLOPE, xr.DataArray(E), y, sigma=1.0))


@pytest.mark.parametrize("level", [MAP.T[::-1], MAP.isel(column=0, drop=True)], ids=["map", "rows"])
@pytest.mark.parametrize("kind", ["shape", "Function"])
def test_values_for_each_row_pair_by_name(kind, level):
    sky = shapes.Function(
        lambda e, amplitude, decay: amplitude * jnp.exp(-e / decay), amplitude=level, decay=2.0
    )
    curve = {"sky": shapes.Exponential(level, 2.0) if kind == "shape" else sky, "line": SLOPE}
    result = lw.fit_curve(curve, CUBE.energy, CUBE, fixed="sky")
    rest = CUBE - level * np.exp(-CUBE.energy / 2)
    np.testing.assert_allclose(result.values["line.k"], rest.dot(CUBE.energy) / (E @ E), rtol=1e-6)


def test_a_covariance_follows_the_labels_of_the_points():
    matrix, y = np.diag(E) + 0.3, CUBE[:, 0, 0]
    labelled = xr.DataArray(matrix, {"energy": E, "other": E})[::-1, [1, 0, 2, 4, 3]]
    weights = np.linalg.solve(matrix, E)
    found = lw.fit_curve(SLOPE, y.energy, y, covariance=labelled).values["k"]
    assert found == pytest.approx(weights @ y.values / (weights @ E))


@pytest.mark.parametrize(
    ("advice", "given"),
    [
        ("Leave axis out", {"axis": 1}),
        ("x has the dimension 'keV'", {"x": CUBE.energy.rename(energy="keV")}),
        ("sigma has the dimension 'run'", {"sigma": xr.DataArray(E, dims="run")}),
        ("4 values along 'row'", {"sigma": SIGMA[:, 1:]}),
    ],
)
def test_what_cannot_be_paired_is_refused(advice, given):
    refusal(lambda: lw.fit_curve(SLOPE, **{"x": CUBE.energy, "y": CUBE} | given), advice)


FRAME = pd.DataFrame(MAP.values, columns=E)


@pytest.mark.parametrize(
    ("doubt", "given"),
    [
        ("pass axis=0", {"x": E}),
        ("different coordinates along 'energy'", {"sigma": SIGMA.assign_coords(energy=E + 0.5)}),
        ("'keV', which y lacks", {"x": CUBE.energy.rename(energy="keV"), "y": CUBE[:, :2, :2]}),
        ("xarray.concat", {"y": [CUBE[:, 0], CUBE[:, 1].T]}),
        ("xarray.concat", {"y": [CUBE[:, 0], CUBE[::-1, 1]]}),
        ("to_frame", {"x": E, "y": MAP.to_pandas(), "sigma": MAP.to_pandas().std(axis=1)}),
        ("'sigma' and 'y' have the same", {"x": E, "y": FRAME, "sigma": FRAME.iloc[:, ::-1]}),
    ],
)
def test_what_is_paired_by_position_is_warned_of(doubt, given):
    with pytest.warns(lw.LeafwiseWarning, match=doubt) as caught:
        lw.fit_curve(SLOPE, **{"x": CUBE.energy, "y": CUBE} | given)
    assert [warning.filename for warning in caught] == [__file__]


Y, ERRORS = CUBE[:, :, 0], SIGMA[:, :, 0]


def residuals(k, e, y, sigma):
    return (k * e - y) / sigma


def mapped(entry, args, axes):
    function = residuals if entry is lw.fit else lambda *a: jnp.sum(residuals(*a) ** 2) / 2
    return entry(function, 1.0, args=args, in_axes=(None, *axes)).model


@pytest.mark.parametrize("entry", [lw.fit, lw.minimize])
def test_in_axes_may_find_a_dimension_at_any_place(entry):
    expected = (Y * Y.energy / ERRORS**2).sum("energy") / ((Y.energy / ERRORS) ** 2).sum("energy")
    found = mapped(entry, (Y.energy, Y, ERRORS.T), (None, 1, 0))
    np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize("entry", [lw.fit, lw.minimize])
@pytest.mark.parametrize(
    ("advice", "sigma", "axes"),
    [
        ("'energy' of 'args[1]', but does not map 'args[0]'", 1.0, (None, 0, None)),
        ("does not map 'args[2]'", ERRORS[0], (None, 1, None)),
        ("Map over the same dimension", ERRORS.T, (None, 1, 1)),
        ("labels of 'row' in different places", ERRORS[:, ::-1], (None, 1, 1)),
    ],
)
def test_in_axes_that_contradict_the_names_are_refused(entry, advice, sigma, axes):
    refusal(lambda: mapped(entry, (Y.energy, Y, sigma), axes), advice)


def test_mapped_starts_are_checked_too():
    def fit(starts):
        return lw.fit(residuals, starts, args=(E, Y, 1.0), in_axes=(0, None, 1, None))

    assert fit(ERRORS[0]).success.all()
    refusal(lambda: fit(ERRORS[0, ::-1]), "labels of 'row' in different places")


@pytest.mark.parametrize(
    ("doubt", "args", "in_axes"),
    [
        ("paired by position, from the last", (Y.energy, Y, 1.0), None),
        ("same labels", (Y.energy[::-1], Y, 1.0), (None, None, 1, None)),
        ("'row' of .* 'run' of", (E, Y, ERRORS.rename(row="run")), (None, None, 1, 1)),
    ],
)
def test_arrays_that_the_function_would_pair_wrongly_are_warned_of(doubt, args, in_axes):
    with pytest.warns(lw.LeafwiseWarning, match=doubt):
        lw.fit(residuals, 1.0, args=args, in_axes=in_axes)


def test_dates_half_a_day_apart_are_other_coordinates():
    y, sigma = CUBE.assign_coords(energy=E + 2459000), SIGMA.assign_coords(energy=E + 2459000.4)
    with pytest.warns(lw.LeafwiseWarning, match="different coordinates along 'energy'"):
        lw.fit_curve(SLOPE, y.energy - 2459000, y, sigma=sigma)
