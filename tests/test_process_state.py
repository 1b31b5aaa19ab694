"""A fit leaves the process as it found it, and works whatever the process has asked of NumPy."""

import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import astropy.units as u
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pytest
from curve_fits.spectra import SIGMA, X, Y, fit_line, noisy

import leafwise as lw
from leafwise import shapes


def state():
    return (
        list(warnings.filters),
        warnings.showwarning,
        np.geterr(),
        np.random.get_state()[1].tolist(),
        sys.getprofile(),
        dict(jax.config.values),
        dict(plt.rcParams),
    )


def test_fits_from_threads_each_warn_once_and_change_nothing():
    length, together = 2 * u.km, threading.Barrier(4)
    curve = shapes.Function(lambda x, a, b: a * b * x * length.value, a=1.0, b=1.0)

    def work(_):
        np.seterr(all="raise")
        before = state()
        together.wait()
        for _ in range(3):
            lw.fit_curve(curve, X, Y)
        return state() == before

    with pytest.warns(lw.LeafwiseWarning, match="undetermined") as caught:  # noqa: PT031
        lw.fit_curve(curve, X, Y)  # whatever this imports may add a filter
        before = state()
        with ThreadPoolExecutor(4) as pool:
            assert all(pool.map(work, range(4)))
        assert state() == before
        warnings.warn("undetermined, and still heard", lw.LeafwiseWarning, stacklevel=1)
    assert [warning.filename for warning in caught] == [__file__] * 14


def test_a_profiler_that_the_function_starts_is_left_running():
    def profiler(*event):
        return None

    def residuals(p):
        sys.setprofile(profiler)
        return p - length.value

    length = X * u.km
    try:
        lw.fit(residuals, 1.0)
        assert sys.getprofile() is profiler
    finally:
        sys.setprofile(None)


def test_a_plot_leaves_the_current_axes_current():
    figure, (left, right) = plt.subplots(1, 2)
    result = fit_line()
    for draw in (result.plot, result.plot_correlation):
        draw(left)
        assert plt.gca() is right
    plt.close(figure)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [1, 1e-170])
@pytest.mark.parametrize("rows", [(), (3,)])
def test_numpy_may_be_told_to_raise(rows, scale, tmp_path):
    y = noisy(*rows) * scale
    y[..., 3] = y[1 : 2 * len(rows)] = np.nan
    with np.errstate(all="raise"):
        result = fit_line(y=y, sigma=SIGMA * scale)
        for name in (name for name in dir(result) if not name.startswith("_")):
            getattr(result, name)
        result.predict(10 * X)
        result.profile("line.center")
        result.refit({"line.sigma": 1.2}).to_pandas()
        lw.save(tmp_path / "fit", result)
        assert "line.fwhm" in str(lw.load(tmp_path / "fit")) + result._repr_html_()
        if not rows:
            result.contour("line.center", "line.sigma")
            plt.close(result.plot().figure)
        assert set(np.geterr().values()) == {"raise"}


@pytest.mark.slow
def test_numpy_may_be_told_to_raise_in_solve():
    with np.errstate(all="raise"):
        assert lw.solve(lambda p: p - np.exp(-(X**3)), 2.0).success


def test_jax_may_be_told_to_be_strict():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert lw.fit(lambda p: p - Y, 1.0).model == pytest.approx(Y.mean())
        assert jax.numpy_dtype_promotion.value == "strict"


def test_numpy_may_be_told_to_raise_in_shapes_and_the_other_fits():
    def residuals(p):
        return p * np.exp(-(X**3)) - jnp.exp(-(X**3))

    with np.errstate(all="raise"):
        for shape in (
            shapes.Gaussian(1, 0, 1),
            shapes.Voigt(1, 0, 1, 0),
            shapes.PseudoVoigt(1, 0, 1, 0),
            shapes.ExpGaussian(1, 0, 1, 1),
            shapes.Exponential(1, 1),
            shapes.PowerLaw(1, -400),
            shapes.Logistic(1, 1e5, 1),
        ):
            assert shape(np.array([1e4])) == 0
        assert lw.fit(residuals, 2.0).success
        assert lw.Parameterization(1.0, {"": lw.Exp()}).to_vector(1.0) == 0
        with jax.enable_x64(False):
            assert lw.ragged([[1e-60]]) == 1e-60
        assert lw.minimize(lambda p: jnp.sum(residuals(p) ** 2), 2.0).success
