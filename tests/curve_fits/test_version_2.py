"""The fixture was written by the first release that saved priors. Never write it again.

It holds a Gaussian on a level under each noise, with a prior of 0 ± 0.001 on its centre.
"""

from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import leafwise as lw

FIXTURE = Path(__file__).with_name("fixtures") / "curves-2.safetensors"
X = np.linspace(-5, 5, 40)
Y = np.round(30 * np.exp(-0.5 * X**2) + 5 + 2 * np.sin(X**3))


@pytest.mark.parametrize("noise", ["scatter", "proportional", "combined", "red", "log_prob"])
def test_each_noise_model_opens_whole(noise):
    result = lw.load(FIXTURE)[noise]
    np.testing.assert_allclose(result.residuals, Y - result.predict(X)[0], atol=1e-9)
    assert abs(result.values["line.sigma"] - 1) < 3 * result.errors["line.sigma"]
    assert result.errors["line.center"] == pytest.approx(0.001, rel=0.01)
    assert result.params.to_vector(result.model).shape == (4,)
    assert result.history["step"][-1] == result.steps
    assert "'line.center' Normal(0, 0.001)" in " ".join(str(result).split())


def test_the_likelihood_of_a_written_noise_outlives_its_function():
    result = lw.load(FIXTURE)["log_prob"]
    wanted = stats.poisson.logpmf(Y, result.predict(X)[0]).sum()
    assert result.log_likelihood == pytest.approx(wanted)
