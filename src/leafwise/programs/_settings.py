"""Blocks in which one thread has other settings of JAX's."""

import contextlib
from collections.abc import Callable, Iterator

import jax
import numpy as np


@contextlib.contextmanager
def unchecked() -> Iterator[None]:
    """Turn off JAX's aids to debugging. A solver meets NaN on purpose, and mixes dtypes."""
    with (
        jax.debug_nans(False),
        jax.debug_infs(False),
        jax.disable_jit(False),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
        np.errstate(all="ignore"),
    ):
        yield


def same_settings() -> Callable[[], contextlib.ExitStack]:
    """A way for another thread to enter the settings that context managers have made here."""
    kinds = type(jax.enable_x64)
    options = [(option, option.value) for option in vars(jax).values() if isinstance(option, kinds)]

    def enter() -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        for option, value in options:
            if option.value != value:
                stack.enter_context(option(value))
        return stack

    return enter
