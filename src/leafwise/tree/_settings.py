"""The JAX settings that change what a function computes."""

from typing import Any

import jax

_OPTIONS = (
    jax.enable_x64,
    jax.default_device,
    jax.default_matmul_precision,
    jax.default_prng_impl,
    jax.numpy_dtype_promotion,
    jax.numpy_rank_promotion,
    jax.threefry_partitionable,
)

SETTING_NAMES = (*(option.name for option in _OPTIONS), "jax.set_mesh")


def current_settings() -> tuple[Any, ...]:
    """The values in force in this thread, in the order of `SETTING_NAMES`."""
    return *[option.value for option in _OPTIONS], jax.sharding.get_abstract_mesh()
