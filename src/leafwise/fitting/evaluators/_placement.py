"""Where data live: on the host, on one device, or spread over devices and processes."""

from collections.abc import Sequence
from typing import Any

import jax
from numpy.typing import DTypeLike, NDArray

from leafwise.fitting.tracing import Input
from leafwise.programs import on_automatic_mesh
from leafwise.tree import plain_numpy


def plain(value: Any, dtype: DTypeLike) -> NDArray[Any]:
    """Host data as a compiled program takes it."""
    return plain_numpy(value).astype(dtype, copy=False)


def placed(leaf: Input) -> Any:
    """An unmapped input as a compiled program takes it. A JAX array stays where it is."""
    value = leaf.value
    return on_automatic_mesh(value) if isinstance(value, jax.Array) else plain(value, leaf.dtype)


def devices_of(data: Sequence[Any]) -> set[Any]:
    """The devices that the data are tied to, or else the default one."""
    arrays = (x for x in data if isinstance(x, jax.Array) and x.committed)
    devices = {device for array in arrays for device in array.sharding.device_set}
    chosen = jax.default_device.value
    if isinstance(chosen, str | None):
        chosen = jax.local_devices(backend=chosen)[0]
    return devices or {chosen}
