"""Arrays that are spread over devices and processes."""

from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding
from numpy.typing import NDArray


def automatic(mesh: Any) -> Mesh:
    """The same devices, with the compiler deciding how intermediate results are spread."""
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))


def on_automatic_mesh(array: Any) -> Any:
    """The same data in the same places, in a form that can be sliced along any axis."""
    sharding = array.sharding if isinstance(array, jax.Array) else None
    if isinstance(sharding, NamedSharding) and AxisType.Explicit in sharding.mesh.axis_types:
        shards = [shard.data for shard in array.addressable_shards]
        sharding = NamedSharding(automatic(sharding.mesh), sharding.spec)
        return jax.make_array_from_single_device_arrays(array.shape, sharding, shards)
    return array


def to_host(array: Any) -> NDArray[Any]:
    """The whole of an array. If other processes hold parts of it, they must all call this too."""
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        from jax.experimental import multihost_utils

        with jax.ensure_compile_time_eval():
            array = multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)
