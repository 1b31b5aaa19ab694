import io

import astropy.units as u
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from advice import refusal
from curve_fits.spectra import CURVE, SIGMA, X, Y, fit_line, formula, noisy, vector

import leafwise as lw
from leafwise import shapes


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def points(ax):
    """x, y and the half lengths of the error bars."""
    dots, _, bars = ax.containers[0]
    return *dots.get_data(), [(high[1] - low[1]) / 2 for low, high in bars[-1].get_segments()]


def test_the_figure_has_data_bars_curve_and_residuals():
    result = fit_line(y=np.where(X < 1, np.nan, Y), sigma=SIGMA)
    top, below = result.plot().figure.axes
    kept, bars = X >= 1, np.full(76, SIGMA)
    np.testing.assert_allclose(points(top), [X[kept], Y[kept], bars])
    np.testing.assert_allclose(points(below), [X[kept], result.residuals[kept], bars])
    x, y = max((line.get_data() for line in top.lines), key=lambda data: len(data[0]))
    np.testing.assert_allclose(y, formula(x, *vector(result.values)))
    assert legend(top) == ["data", "fit", "68.3% confidence", "sky"]


def test_the_band_is_as_wide_as_its_level_asks():
    result = fit_line(sigma=SIGMA)
    x, y = result.plot(level=0.95).collections[-1].get_paths()[0].vertices.T
    value, error = result.predict(x)
    np.testing.assert_allclose(abs(y - value), 1.959964 * error, rtol=1e-6)


@pytest.mark.slow
def test_each_peak_is_drawn_on_the_background():
    result = fit_line(y=Y + formula(X, 6, 13, 1, 0), curve=CURVE | {"other": shapes.Gaussian()})
    top, other = result.plot(), result.model["other"]
    drawn = dict(zip(legend(top)[3:], top.lines[-3:], strict=True))
    x, y = drawn["other"].get_data()
    assert sorted(drawn) == ["line", "other", "sky"]
    np.testing.assert_allclose(y, other(x) + result.model["sky"](x))


@pytest.mark.parametrize(
    ("x", "y", "labels"),
    [
        (X * u.nm, Y * u.Jy, ("x (nm)", "y (Jy)")),
        (pd.Series(X, name="time"), pd.Series(Y, name="flux"), ("time", "flux")),
    ],
)
def test_names_and_units_label_the_axes(x, y, labels):
    top, below = fit_line(x, y).plot().figure.axes
    assert (below.get_xlabel(), top.get_ylabel()) == labels


def test_given_axes_make_room_for_the_residuals():
    figure, (left, right) = plt.subplots(1, 2)
    place = right.get_position().bounds
    assert fit_line().plot(left) is left
    assert figure.axes[-1].get_position().y1 <= left.get_position().y0
    assert right.get_position().bounds == place


def test_a_large_batch_is_drawn_by_row():
    y = noisy(21)
    result = fit_line(y=y)
    refusal(result.plot, "result[i].plot()")
    np.testing.assert_allclose(points(result[2].plot())[1], y[2])


def test_a_level_must_be_a_probability():
    refusal(lambda: fit_line().plot(level=95), "0.95 for 95%")


@pytest.mark.slow
@pytest.mark.parametrize(
    "noise",
    [
        {"sigma": SIGMA, "x_sigma": 0.05},
        {"covariance": SIGMA**2 * np.eye(X.size)},
        {"noise": "poisson"},
        {"noise": "red", "sigma": 0.1},
    ],
    ids=lambda noise: "-".join(noise),
)
def test_every_noise_model_has_error_bars_and_a_band(noise):
    top = fit_line(**noise).plot()
    assert np.all(np.array(points(top)[2]) >= 0.1)
    assert "68.3% confidence" in legend(top)


@pytest.mark.slow
def test_100_000_points_make_a_small_pdf():
    x, file = np.linspace(0, 20, 100_000), io.BytesIO()
    fit_line(x, noisy(x=x), sigma=SIGMA).plot().figure.savefig(file, format="pdf")
    assert file.tell() < 500_000


@pytest.mark.slow
def test_on_log_axes_the_curve_is_smooth_and_the_limits_follow_the_data():
    x = np.geomspace(1e-3, 1e3, 40)
    y = np.random.default_rng(0).normal(1, 0.05, 40) * x**-0.7
    top = lw.fit_curve(shapes.PowerLaw(), x, y, sigma=0.05 * x**-0.7).plot()
    top.loglog()
    grid = max((line.get_xdata() for line in top.lines), key=len)
    assert np.diff(np.log10(grid)).max() < 0.01
    assert y.min() / 3 < top.get_ylim()[0] < y.min()
    assert top.figure.axes[1].get_ylabel() == "residual / error"
