"""The arrays that a traced function reads without being handed them."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from leafwise.fitting.tracing._inputs import Input, check_leaf


def captured(consts: Sequence[Any], allows_tracers: bool) -> list[Input]:
    """The constants of a trace as inputs."""
    # A NumPy constant is a view of the user's array, or a copy that JAX shares among traces.
    inputs = [
        Input("(closed over)", c if isinstance(c, jax.Array) else np.array(c)) for c in consts
    ]
    for leaf in inputs:
        check_leaf(leaf, allows_tracers)
    return inputs
