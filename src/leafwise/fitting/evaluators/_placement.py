"""Where data live: on the host, on one device, or spread over devices and processes."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import AxisType, Mesh, NamedSharding
from numpy.typing import DTypeLike, NDArray

from leafwise.fitting.tracing import Input
from leafwise.tree import plain_numpy


def plain(value: Any, dtype: DTypeLike) -> NDArray[Any]:
    """Host data as a compiled program takes it."""
    return plain_numpy(value).astype(dtype, copy=False)


def automatic(mesh: Any) -> Mesh:
    """The same devices, with the compiler deciding how intermediate results are spread."""
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def placed(leaf: Input) -> Any:
    """An unmapped input as a compiled program takes it. A JAX array stays where it is."""
    value = leaf.value
    if not isinstance(value, jax.Array):
        return plain(value, leaf.dtype)
    sharding = value.sharding
    if isinstance(sharding, NamedSharding) and AxisType.Explicit in sharding.mesh.axis_types:
        shards = [shard.data for shard in value.addressable_shards]
        sharding = NamedSharding(automatic(sharding.mesh), sharding.spec)
        return jax.make_array_from_single_device_arrays(value.shape, sharding, shards)
    return value


def devices_of(data: Sequence[Any]) -> set[Any]:
    """The devices that the data are tied to, or else the default one."""
    arrays = (x for x in data if isinstance(x, jax.Array) and x.committed)
    devices = {device for array in arrays for device in array.sharding.device_set}
    chosen = jax.default_device.value
    if isinstance(chosen, str | None):
        chosen = jax.local_devices(backend=chosen)[0]
    return devices or {chosen}
