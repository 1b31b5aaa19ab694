"""Compare the trace of a function that was not written for JAX with the function itself."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from leafwise.functions._calling import Calls, Trust, calling
from leafwise.functions._differences import Limits
from leafwise.programs import agrees, interpreted

SAMPLED_ROWS = 4
"""How many rows of a batch are compared. A trace is the same for all of them."""

SAME_DIGITS = 0.55
"""JAX's special functions and SciPy's share this much of their digits: 9 of float64's."""


SAME_CURVE = 1e-4
"""As a share of a curve's range. An adaptive integrator moves by less when its points change."""


def sampled(rows: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """A few of these rows, evenly spread."""
    return rows.take(np.linspace(0, len(rows) - 1, min(len(rows), SAMPLED_ROWS)).astype(int))


def holds(claim: Any, real: Any, inputs: Sequence[Any], real_inputs: Sequence[Any]) -> bool:
    """Whether a closed jaxpr gives what one does that calls the function, but for rounding."""
    found, expected = interpreted(claim, inputs), interpreted(real, real_inputs)
    if [x.shape for x in found] != [x.shape for x in expected]:
        return False
    return all(map(_is_close, found, expected)) or agrees(claim, inputs, expected, absorbs=False)


def _is_close(found: Any, expected: Any) -> bool:
    largest = np.max(np.abs(expected), where=np.isfinite(expected), initial=0)
    share = np.finfo(np.result_type(found, np.float32)).eps ** SAME_DIGITS
    return np.allclose(found, expected, 0, share * largest, equal_nan=True)


def trusted_calls(
    function: Callable[..., Any],
    samples: Sequence[Sequence[Any]],
    limits: Callable[[], Mapping[str, Limits]],
) -> Callable[[], Calls]:
    """A maker of the fastest `Calls` under which `function` is right for each of the arguments."""

    @functools.cache
    def traced(trust: Trust) -> tuple[Calls, Any]:
        with calling(Calls(limits, trust)) as calls:
            return calls, jax.make_jaxpr(lambda *args: function(*args))(*samples[0])

    def is_right(trust: Trust) -> bool:
        calls, claim = traced(trust)
        each = map(jax.tree.leaves, samples)
        return not calls.is_claim or all(holds(claim, traced(Trust.NONE)[1], x, x) for x in each)

    return functools.partial(Calls, limits, next(filter(is_right, Trust)))
