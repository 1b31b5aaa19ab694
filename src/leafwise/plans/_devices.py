"""Pickle values that mention devices, which JAX cannot pickle."""

import io
import pickle
from typing import Any

import jax

from leafwise.errors import LeafwiseValueError


class Portable:
    """Pickles as its value, in which each device stands for the one of that name on loading."""

    def __init__(self, value: object) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        stream = io.BytesIO()
        pickler = pickle.Pickler(stream)
        pickler.dispatch_table = {jax.Device: lambda d: (_device, (d.platform, d.id))}
        pickler.dump(self._value)
        return pickle.loads, (stream.getvalue(),)


def _device(platform: str, number: int) -> Any:
    for device in jax.devices(platform):
        if device.id == number:
            return device
    raise LeafwiseValueError(
        f"This plan was made for the device {platform}:{number}, which this process does not have."
        "\nLoad it in a process that has that device."
    )
