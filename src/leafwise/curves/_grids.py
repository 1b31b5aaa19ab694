"""Whether a curve's value at one point depends on the others, as a convolution's does."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from leafwise.curves._features import Floats
from leafwise.curves._form import PointForm
from leafwise.curves._points import float_dtype
from leafwise.curves._terms import evaluate
from leafwise.functions import SAME_CURVE, Calls, calling, knowing
from leafwise.programs import interpreted


def traced_values(curve: Any, calls: Calls, sites: Any) -> Floats:
    """The curve at these points. Its trace is run in NumPy, so that nothing is compiled."""

    def at(*arrays: Any) -> Any:
        knowing(zip(arrays, jax.tree.leaves(sites), strict=True))
        return evaluate(curve, jax.tree.unflatten(jax.tree.structure(sites), arrays))

    with calling(calls):
        closed = jax.make_jaxpr(at)(*jax.tree.leaves(sites))
    return np.asarray(interpreted(closed, jax.tree.leaves(sites))[0])


def is_same_curve(found: Floats, expected: Floats, compared: Any = slice(None)) -> bool:
    """Whether values agree where they are `compared`, beside the largest of all those expected."""
    allowed = SAME_CURVE * np.max(np.abs(expected), where=np.isfinite(expected), initial=0)
    return np.allclose(found[..., compared], expected[..., compared], 0, allowed, equal_nan=True)


def changes_without(
    curve: Any,
    calls: Calls,
    variables: Sequence[Floats],
    form: PointForm,
    dropped: NDArray[np.bool_],
) -> bool:
    """Whether dropping these points changes the curve at the others.

    It does not count if the curve cannot do without them, having an array with a value for each.
    """

    def values(kept: Any) -> Floats:
        sites = form.sites([variable[kept].astype(float_dtype()) for variable in variables])
        return traced_values(curve, calls, sites).reshape(1 + form.is_complex, -1)

    if dropped.all() or not dropped.any():
        return False
    whole = values(slice(None))[:, ~dropped]
    try:
        part = values(~dropped)
    except (TypeError, ValueError, IndexError):
        return False
    size = np.ptp(whole) + np.finfo(whole.dtype).eps ** 0.5 * np.abs(whole).max()
    return bool(np.abs(part - whole).max() > SAME_CURVE * size)
