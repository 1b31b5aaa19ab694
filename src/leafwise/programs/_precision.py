"""Float64 for one call on one thread, where the caller has JAX's x64 switch off."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence

import jax

from leafwise.programs._closure import Reached
from leafwise.programs._constants import forget_other_precision

_is_switched = contextvars.ContextVar("is_switched", default=False)


@contextlib.contextmanager
def in_float64(reached: Sequence[Reached]) -> Iterator[None]:
    """Turn x64 on, for a caller who has it off and whose functions can read these values."""
    token = _is_switched.set(True)
    try:
        with jax.enable_x64(True):
            forget_other_precision(reached)
            yield
    finally:
        _is_switched.reset(token)
        forget_other_precision(reached)


def caller_has_x64() -> bool:
    """Whether x64 is on by the user's choice, so that 64-bit JAX arrays are of use to them."""
    return bool(jax.enable_x64.value) and not _is_switched.get()
