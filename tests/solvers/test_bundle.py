import jax
import numpy as np
import pytest
from scipy.optimize import nnls

from leafwise.solvers._bundle import _least_average


@pytest.mark.parametrize("least_average", [_least_average, jax.jit(_least_average)])
def test_the_least_average_of_gradients_is_scipys(least_average):
    rng = np.random.default_rng(0)
    vectors = rng.normal(0.5, 1, (7, 3, 200)) * 10 ** rng.uniform(-1, 1, (7, 1, 200))
    unused = np.zeros((2, 3, 200))
    with np.errstate(all="ignore"):
        found = np.asarray(least_average(np.concatenate([vectors, unused])))
    for rows, least in zip(vectors.transpose(2, 0, 1), found.T, strict=True):
        weights = nnls(np.vstack([rows.T, np.ones(7)]), np.eye(4)[-1])[0]
        np.testing.assert_allclose(least, weights @ rows / weights.sum(), atol=1e-7)
