"""The fixture was written by the first release that saved curves. Never write it again."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy.optimize import curve_fit

import leafwise as lw

FIXTURE = Path(__file__).with_name("fixtures") / "curves-1.safetensors"
X = np.linspace(-5, 5, 40)
Y = np.round(30 * np.exp(-0.5 * X**2) + 5 + 2 * np.sin(X**3))
NOISES = "scatter", "sigma", "x_sigma", "covariance", "poisson", "red"


def peak(x, area, center, sigma, sky):
    return area / sigma / (2 * np.pi) ** 0.5 * np.exp(-0.5 * ((x - center) / sigma) ** 2) + sky


def test_a_saved_curve_holds_scipys_answer():
    results, (values, covariance) = lw.load(FIXTURE), curve_fit(peak, X, Y, [70, 0, 1, 5])
    for result in (results["scatter"], results["batch"][0]):
        np.testing.assert_allclose(result.predict(X)[0], peak(X, *values), rtol=1e-5)
        assert result.errors["line.area"] == pytest.approx(covariance[0, 0] ** 0.5, rel=1e-4)


@pytest.mark.parametrize("noise", NOISES)
def test_each_noise_model_opens_whole(noise):
    result = lw.load(FIXTURE)[noise]
    np.testing.assert_allclose(result.residuals, Y - result.predict(X)[0], atol=1e-9)
    assert abs(result.values["line.sigma"] - 1) < 3 * result.errors["line.sigma"]
    assert "line.fwhm" in str(result)


@pytest.mark.slow
def test_it_opens_in_a_process_that_has_fitted_nothing():
    script = (
        "import sys, jax, leafwise as lw; jax.config.update('jax_enable_x64', True);"
        "assert 'leafwise.fitting' not in sys.modules; assert lw.load(sys.argv[1])['red'].success"
    )
    subprocess.run([sys.executable, "-c", script, FIXTURE], check=True)
