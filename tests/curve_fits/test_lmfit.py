"""The conversions that docs/from-lmfit.md gives."""

import numpy as np
import pytest
from curve_fits.spectra import SIGMA, X, Y, fit_line, vector

from leafwise import shapes

lineshapes = pytest.importorskip("lmfit.lineshapes")
models = pytest.importorskip("lmfit.models")

PEAK = {"amplitude": 3.0, "center": 9.0, "sigma": 2.0}
SAME = {
    "gaussian": (PEAK, shapes.Gaussian(3.0, 9.0, 2.0)),
    "lorentzian": (PEAK, shapes.Lorentzian(3.0, 9.0, gamma=2.0)),
    "voigt": (PEAK, shapes.Voigt(3.0, 9.0, 2.0, gamma=2.0)),
    "pvoigt": (PEAK | {"fraction": 0.3}, shapes.PseudoVoigt(3.0, 9.0, fwhm=4.0, fraction=0.3)),
    "expgaussian": (PEAK | {"gamma": 0.4}, shapes.ExpGaussian(3.0, 9.0, 2.0, rate=0.4)),
    "exponential": ({"amplitude": 3.0, "decay": 2.0}, shapes.Exponential(3.0, 2.0)),
    "powerlaw": ({"amplitude": 3.0, "exponent": 1.5}, shapes.PowerLaw(3.0, 1.5)),
    "step": (PEAK | {"form": "logistic"}, shapes.Logistic(3.0, 9.0, width=2.0)),
    "sine": ({"amplitude": 3.0, "frequency": np.pi, "shift": 1.0}, shapes.Sine(3.0, 0.5, 1.0)),
}


@pytest.mark.parametrize("name", SAME)
def test_a_shape_is_lmfits_after_the_stated_conversion(name):
    theirs, ours = SAME[name]
    np.testing.assert_allclose(ours(X), getattr(lineshapes, name)(X, **theirs), atol=1e-12)


@pytest.mark.slow
def test_a_voigt_with_tied_widths_is_lmfits():
    model, y = models.VoigtModel(), Y - 2
    other = model.fit(y, model.guess(y, x=X), x=X)
    result = fit_line(y=y, curve=shapes.Voigt(), tied={"gamma": "sigma"}, starts=3)
    assert result.cost == pytest.approx(other.chisqr)
    assert result.errors["area"] == pytest.approx(other.params["amplitude"].stderr, rel=1e-3)


def test_scaled_errors_are_lmfits_default():
    model, sigma = models.GaussianModel() + models.ConstantModel(), np.linspace(1, 2, 80) * SIGMA
    other = model.fit(Y, x=X, weights=1 / sigma, c=2.0, **PEAK)
    result = fit_line(sigma=sigma, scale_errors=True)
    errors = [other.params[name].stderr for name in (*PEAK, "c")]
    np.testing.assert_allclose(vector(result.errors), errors, rtol=1e-3)
    assert result.cost == pytest.approx(other.chisqr)
    # lmfit leaves out the constants of the likelihood, and does not count the scatter.
    constants = np.sum(1 + np.log(2 * np.pi * sigma**2))
    assert result.aic == pytest.approx(other.aic + constants + 2)
