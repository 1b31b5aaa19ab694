"""Several variables, several axes of points, and complex values, against SciPy."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy import ndimage, optimize

import leafwise as lw
from leafwise import shapes

RNG = np.random.default_rng(0)
Y, X = np.mgrid[-3:4, -4:5] * 1.0
OMEGA = np.geomspace(1, 1e4, 20)


def spot(xy, height=50.0, x0=0.0, y0=0.0):
    return height * np.exp(-((xy[0] - x0) ** 2 + (xy[1] - y0) ** 2) / 4)


def circuit(omega, series=5.0, parallel=50.0, tau=0.02):
    return series + parallel / (1 + 1j * omega * tau)


CURVE = {"spot": spot, "floor": shapes.Polynomial(0)}
STAMPS = RNG.poisson(10 + spot((X, Y), 200, 0.4, -0.7), (2, 7, 9)) * 1.0
Z = circuit(OMEGA, 10, 80, 0.01) * (1 + 0.01 * RNG.normal(size=(20, 2)) @ [1, 1j])


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def by_scipy(image, sigma=None):
    def curve(_, floor, *values):
        return (floor + spot((X, Y), *values)).ravel()

    known = {} if sigma is None else {"sigma": sigma.ravel(), "absolute_sigma": True}
    return optimize.curve_fit(curve, None, image.ravel(), [5, 50, 0, 0], nan_policy=None, **known)


def test_images_fit_along_any_axes(tmp_path):
    stack, sigma = np.moveaxis(STAMPS, 0, 1), np.sqrt(STAMPS[1])
    found = lw.fit_curve(CURVE, (X[:1], Y[:, :1]), stack, axis=(0, -1), sigma=sigma)
    lw.save(tmp_path / "fit", found)
    values, covariance = by_scipy(STAMPS[1], sigma)
    for result in (found, lw.load(tmp_path / "fit", like=found.model)):
        np.testing.assert_allclose(result[1].covariance, covariance, rtol=1e-3, atol=1e-7)
        wanted = values[0] + spot((X, Y), *values[1:])
        np.testing.assert_allclose(result.residuals[:, 1], STAMPS[1] - wanted, atol=1e-3)
    curve, error = found.predict((X, Y))
    np.testing.assert_allclose(curve[1], wanted, rtol=1e-5)
    upper = found.band((X, Y), 0.6827, new_points=True)[1]
    np.testing.assert_allclose(upper, curve + np.hypot(error, sigma), rtol=1e-4)
    panels = found[1].plot().figure.axes
    drawn = [panel.collections[0].get_array() for panel in panels]
    np.testing.assert_allclose(drawn, [STAMPS[1], wanted, STAMPS[1] - wanted], atol=1e-3)
    assert panels[0].get_xlim() == (-4.5, 4.5)


def test_dimensions_and_columns_say_where_the_points_lie():
    wanted = by_scipy(STAMPS[0])[0][2]
    cube = xr.DataArray(STAMPS, {"frame": ["a", "b"], "y": Y[:, 0], "x": X[0]})
    result = lw.fit_curve(CURVE, (cube.x, cube.y), cube.transpose("y", "frame", "x"))
    assert result["a"].values["spot.x0"] == pytest.approx(wanted, 1e-4)
    assert result.predict((cube.x, cube.y))[0].shape == (2, 7, 9)
    frame = cube.to_dataframe("counts").reset_index()[:-5]
    result = lw.fit_curve(CURVE, ("x", "y"), "counts", data=frame, by="frame")
    assert result["a"].values["spot.x0"] == pytest.approx(wanted, 1e-4)
    assert result.plot().figure.axes[1].get_xlabel() == "fitted counts"
    assert result["b"].plot().get_ylabel() == "y"


@pytest.mark.slow
@pytest.mark.parametrize("noise", ["poisson", "combined", lambda y, c: y * np.log(c) - c])
def test_noise_on_an_image_is_that_of_its_pixels_in_a_row(noise):
    def of_number(i, height=50.0, x0=0.0, y0=0.0):
        return spot((i % 9 - 4, i // 9 - 3), height, x0, y0)

    image = np.where(X + Y == 5, np.nan, STAMPS[0])
    result = lw.fit_curve(CURVE, (X, Y), image, axis=(0, 1), noise=noise)
    row = lw.fit_curve(CURVE | {"spot": of_number}, np.arange(63), image.ravel(), noise=noise)
    np.testing.assert_allclose(result.covariance, row.covariance, rtol=1e-4)
    assert "Left out as missing: 3 of 63 points" in str(result)


def test_a_function_that_cannot_be_traced_gets_the_image_in_its_shape():
    def blurred(xy, height=50.0, x0=0.0):
        return ndimage.gaussian_filter(np.asarray(spot(xy, height, x0)), 1.0)

    result = lw.fit_curve(blurred, (X, Y), blurred((X, Y), 80, 0.5), axis=(0, 1), sigma=1.0)
    assert list(result.values.values()) == pytest.approx([80, 0.5], 1e-4)


def test_shapes_are_guessed_on_images():
    @lw.model
    class Spot:
        height: float = None
        x0: float = None
        y0: float = None
        linear = "height"

        def __call__(self, xy):
            return spot(xy, self.height, self.x0, self.y0)

        def guess(self, xy, y, weights):
            return {"x0": xy[0], "y0": xy[1]}

    far = 3 + spot((X, Y), 20, 3.2, -2.1) + RNG.normal(0, 0.01, X.shape)
    with pytest.warns(lw.LeafwiseWarning, match="MAX_STEPS"):
        start = lw.fit_curve([Spot(), CURVE["floor"]], (X, Y), far, axis=(0, 1), max_steps=0).model
    assert (start[0].x0, start[0].y0) == pytest.approx((3.2, -2.1), abs=0.02)
    radius = np.hypot(X, Y)
    ring = lw.fit_curve(
        shapes.Gaussian(), radius, np.exp(-((radius - 3) ** 2)), axis=(0, 1), sigma=1
    )
    assert ring.values["center"] == pytest.approx(3)


@pytest.mark.slow
def test_complex_data_fit_as_their_two_parts(tmp_path):
    def parts(omega, *values):
        return np.append(circuit(omega, *values).real, circuit(omega, *values).imag)

    sigma = abs(Z) * (0.01 + 0.02j)
    known = {"sigma": np.append(sigma.real, sigma.imag), "absolute_sigma": True}
    values, cov = optimize.curve_fit(
        parts, OMEGA, np.append(Z.real, Z.imag), [5, 50, 0.02], **known
    )
    frame = pd.DataFrame({"omega": OMEGA, "z": Z, "error": sigma})[::-1]
    found = lw.fit_curve(circuit, "omega", "z", data=frame, sigma="error")
    lw.save(tmp_path / "fit", found)
    result = lw.load(tmp_path / "fit", like=found.model)
    np.testing.assert_allclose(result.covariance, cov, rtol=1e-3)
    np.testing.assert_allclose(result.residuals[::-1], Z - circuit(OMEGA, *values), atol=1e-4)
    curve, error = result.predict(0.0)
    assert (curve, error) == pytest.approx((values[:2].sum(), cov[:2, :2].sum() ** 0.5), 1e-4)
    reach = result.band(OMEGA, 0.6827, new_points=True)[1] - result.predict(OMEGA)[0]
    np.testing.assert_allclose(reach.imag, sigma.imag, rtol=0.1)
    assert result.dof == 37
    legend = result.plot().get_legend()
    assert [text.get_text() for text in legend.get_texts()] == ["real", "imaginary"]


@pytest.mark.slow
def test_proportional_noise_follows_the_modulus():
    result = lw.fit_curve(circuit, OMEGA, Z, noise="proportional")
    misses = abs(Z / circuit(OMEGA, 10, 80, 0.01) - 1)
    assert result.values["noise.relative"] == pytest.approx(np.mean(misses**2 / 2) ** 0.5, 0.06)


@pytest.mark.parametrize(
    ("given", "options", "said"),
    [
        ((CURVE, (X, Y), STAMPS), {}, r"pass axis=\(-2, -1\)"),
        ((CURVE, (X[0], Y[:, 0]), STAMPS), {"axis": (1, 2)}, "np.meshgrid"),
        ((CURVE, (X, Y), STAMPS), {"axis": (1, -2)}, "each of several once"),
        ((CURVE, (X, Y), STAMPS), {"axis": (1, 2), "noise": "red"}, "Pass covariance"),
        ((CURVE, (X, Y), STAMPS), {"axis": (1, 2), "sigma": 1, "x_sigma": 1}, "is a tuple"),
        ((CURVE, (X, Y), STAMPS), {"axis": (1, 2), "sigma": abs(X)}, r"sigma\[0, 4\] is 0"),
        ((shapes.Gaussian(), (X, Y), STAMPS), {"axis": (1, 2)}, "Gaussian of one variable"),
        ((circuit, OMEGA, Z), {"noise": "poisson"}, "y is complex"),
        ((shapes.Gaussian(), OMEGA, Z), {}, "guessed only from real data"),
        ((circuit, OMEGA, Z.real), {}, "complex one if y is complex"),
    ],
)
def test_what_cannot_combine_is_refused(given, options, said):
    with pytest.raises(lw.LeafwiseError, match=said):
        lw.fit_curve(*given, **options)


def test_a_tuple_of_rows_is_still_a_batch():
    x = np.arange(5.0)
    result = lw.fit_curve(shapes.Polynomial(1), (x, 2 * x), np.array([x, x]), sigma=1)
    np.testing.assert_allclose(result.values["coefficients"][:, 1], [1, 0.5])
