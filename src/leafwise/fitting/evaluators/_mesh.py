"""Divide a batch's rows among processes, and bring their results together.

Fits are independent, so no process waits for another until the end.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from leafwise.errors import LeafwiseTypeError, LeafwiseValueError
from leafwise.fitting.evaluators._placement import placed
from leafwise.fitting.tracing import Input, Inputs
from leafwise.programs import automatic, to_host
from leafwise.tree import quoted


def check_mesh(mesh: Any) -> None:
    """Refuse what is not a mesh of devices."""
    if mesh is not None and not isinstance(mesh, Mesh):
        raise LeafwiseTypeError(
            f"mesh must be a jax.sharding.Mesh, but got {type(mesh).__name__}.\n"
            "Use jax.make_mesh((jax.device_count(),), ('rows',))."
        )


class LocalRows:
    """This process's part of a batch.

    Attributes:
        devices: Those of its devices that take part.
        rows: How many rows it has.
    """

    def __init__(self, inputs: Inputs, mesh: Mesh | None) -> None:
        assert inputs.rows is not None
        self.total = self.rows = inputs.rows
        self.mesh: Mesh | None = None
        leaves = (*inputs.model, *inputs.args)
        arrays = [x for x in leaves if x.axis is not None and isinstance(x.value, jax.Array)]
        if mesh is None:
            mesh = next((x.value.sharding.mesh for x in arrays if _is_spread(x)), None)
        if mesh is None:
            held = arrays[0].value if arrays else jax.device_put(np.zeros((), np.float32))
            self.devices = [held.addressable_shards[0].device]
            return
        self.devices = list(mesh.local_devices)
        if not self.devices:
            raise LeafwiseValueError(
                f"Process {jax.process_index()} has no device in the mesh.\n"
                "Build the mesh from jax.devices(), which lists those of every process."
            )
        if mesh.is_multi_process:
            self.mesh = automatic(mesh)
            self.block = max(1, -(-self.total // mesh.size))
            self.sharding = NamedSharding(self.mesh, PartitionSpec(mesh.axis_names))
            order = list(mesh.devices.flat)
            firsts = np.array([order.index(device) * self.block for device in self.devices])
            numbers = (firsts[:, None] + np.arange(self.block)).ravel()
            self.numbers = numbers[numbers < self.total]
            self.rows = len(self.numbers)

    def local(self, leaf: Input) -> Any:
        """This process's rows of a mapped array, along the first axis. NumPy data are not read."""
        assert leaf.axis is not None
        value = leaf.value
        if isinstance(value, jax.Array) and not value.is_fully_addressable:
            return self._own_rows(leaf)
        rows = np.moveaxis(np.asanyarray(value), leaf.axis, 0)
        if self.mesh is None or not self.rows:
            return rows[: self.rows]
        first, last = self.numbers[0], self.numbers[-1]
        return rows[first : last + 1] if last - first + 1 == self.rows else rows[self.numbers]

    def _own_rows(self, leaf: Input) -> Any:
        if self.mesh is None or leaf.value.sharding.device_set != set(self.mesh.devices.flat):
            raise LeafwiseValueError(
                f"{quoted(leaf.path)} is sharded over other devices than those of the mesh.\n"
                "Pass the mesh that it is sharded over."
            )
        padding = [(0, self.block * self.mesh.size - self.total)] + [(0, 0)] * len(leaf.row_shape)
        by_row = jax.jit(lambda x: jnp.pad(jnp.moveaxis(x, leaf.axis or 0, 0), padding))
        value = placed(leaf)
        if leaf.axis or padding[0][1]:
            spread = NamedSharding(value.sharding.mesh, self.sharding.spec)
            value = jax.jit(by_row, out_shardings=spread)(value)
        if not value.sharding.is_equivalent_to(self.sharding, value.ndim):
            value = jax.device_put(value, self.sharding)
        shards = {shard.device: np.asarray(shard.data) for shard in value.addressable_shards}
        return np.concatenate([shards[device] for device in self.devices])[: self.rows]

    def summed(self, own: Any) -> Any:
        """The sum of a small array over the processes, with the same rounding in each of them."""
        return own if self.mesh is None else self.gathered(own).sum(axis=0)

    def gathered(self, own: Any) -> Any:
        """The small array of each process, along a new first axis, among arrays of zeros."""
        if self.mesh is None:
            return own[None]
        # As words, so that float64 travels whole even with x64 off.
        words = np.zeros((len(self.devices), 1, 2 * own.size), np.uint32)
        words[0, 0] = np.ascontiguousarray(own, float).ravel().view(np.uint32)
        shards = [jax.device_put(w, d) for w, d in zip(words, self.devices, strict=True)]
        every = jax.make_array_from_single_device_arrays(
            (self.mesh.size, 2 * own.size), self.sharding, shards
        )
        return to_host(every).view(float).reshape(-1, *own.shape)

    def collect(self, own: Any) -> Any:
        """The results of every process, in row order, given those of this one."""
        if self.mesh is None:
            return own
        padded = np.zeros((len(self.devices) * self.block, *own.shape[1:]), own.dtype)
        padded[: self.rows] = own
        blocks = np.split(padded, len(self.devices))
        shards = [jax.device_put(b, d) for b, d in zip(blocks, self.devices, strict=True)]
        shape = self.mesh.size * self.block, *own.shape[1:]
        every = jax.make_array_from_single_device_arrays(shape, self.sharding, shards)
        return to_host(every)[: self.total]


def _is_spread(leaf: Input) -> bool:
    sharding = leaf.value.sharding
    return isinstance(sharding, NamedSharding) and len(sharding.device_set) > 1
