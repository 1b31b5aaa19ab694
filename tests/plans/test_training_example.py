import runpy
from pathlib import Path

import jax
import numpy as np
import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "training.py"


@pytest.mark.slow
@pytest.mark.parametrize("x64", [False, True])
def test_the_network_learns_a_sine_with_one_plan(x64):
    with jax.enable_x64(x64):
        example = runpy.run_path(str(EXAMPLE))
        state, progress = example["main"]()
        x = np.linspace(-2.5, 2.5, 11, dtype=np.float32)[:, None]
        np.testing.assert_allclose(state.network(x), np.sin(x), atol=0.1)
    assert [plan.calls for plan in example["step"].plans] == [1001]
    assert jax.tree.structure(progress.gradients) == jax.tree.structure(state.network)
