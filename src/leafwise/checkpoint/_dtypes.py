"""The element types that a checkpoint can hold, and their names."""

import re
from functools import lru_cache
from typing import Any

import jax.numpy as jnp
import numpy as np

DType = np.dtype[Any]
Host = np.ndarray[Any, Any]

SAFETENSORS = {
    "bool": "BOOL",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "complex64": "C64",
}
"""The types that safetensors' NumPy reader knows. Any other is stored as bytes."""

_NARROW = re.compile(r"u?int[124]|float[468]_e\dm\d[a-z0-9]*")
_NUMPY_ONLY = re.compile(r"(<U|\|S)[1-9]\d{0,7}|<[Mm]8(\[\d{0,9}[A-Za-z]{1,2}\])?")


def is_number(name: str) -> bool:
    """Whether the type of this name is one that JAX has too."""
    return name in SAFETENSORS or name == "complex128" or bool(_NARROW.fullmatch(name))


@lru_cache(maxsize=256)
def dtype_name(dtype: DType) -> str | None:
    """What a manifest calls this type, whatever its byte order; None if it cannot be stored."""
    if is_number(dtype.name):
        return dtype.name
    text = dtype.str.replace(">", "<")
    return text if _NUMPY_ONLY.fullmatch(text) else None


@lru_cache(maxsize=256)
def parse_dtype(name: str) -> DType:
    """The type that a manifest names."""
    if not (is_number(name) or _NUMPY_ONLY.fullmatch(name)):
        raise ValueError(f"{name[:40]!r} is not a dtype")
    return jnp.dtype(name)


def little_endian(array: Any) -> Host:
    """The elements as they are stored: in C order and little-endian. Copies only if it must."""
    host = np.asarray(array)
    dtype = host.dtype.newbyteorder("<") if host.dtype.byteorder == ">" else host.dtype
    return np.asarray(host, dtype, order="C")


def as_bytes(array: Host) -> Host:
    """A flat view of the bytes of a contiguous array."""
    return array.reshape(-1).view(np.uint8)
