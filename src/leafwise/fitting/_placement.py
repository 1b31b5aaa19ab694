"""Where data live: on the host, on one device, or spread over devices and processes."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding

from leafwise.fitting._inputs import Input
from leafwise.tree import plain_numpy


def on_host(value: Any, dtype: Any) -> np.ndarray[Any, Any]:
    """Host data as a compiled program takes it."""
    return plain_numpy(value).astype(dtype, copy=False)


def to_host(array: Any) -> np.ndarray[Any, Any]:
    """The whole of an array. If other processes hold parts of it, they must all call this too."""
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        from jax.experimental import multihost_utils

        array = multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def automatic(mesh: Any) -> Mesh:
    """The same devices, with the compiler deciding how intermediate results are spread."""
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def placed(leaf: Input) -> Any:
    """An unmapped input as a compiled program takes it. A JAX array stays where it is."""
    value = leaf.value
    if not isinstance(value, jax.Array):
        return on_host(value, leaf.dtype)
    sharding = value.sharding
    if isinstance(sharding, NamedSharding) and AxisType.Explicit in sharding.mesh.axis_types:
        shards = [shard.data for shard in value.addressable_shards]
        sharding = NamedSharding(automatic(sharding.mesh), sharding.spec)
        return jax.make_array_from_single_device_arrays(value.shape, sharding, shards)
    return value


def shard_count(data: Sequence[Any]) -> int:
    """Over how many devices the data are spread."""
    return max((len(x.sharding.device_set) for x in data if isinstance(x, jax.Array)), default=1)
