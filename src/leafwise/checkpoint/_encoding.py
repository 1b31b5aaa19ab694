"""Write the code of a Python value, or describe one that is not data. `_values.py` reads codes."""

import dataclasses
import datetime
import enum
import functools
import inspect
import json
import math
import pathlib
import re
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from leafwise.checkpoint._dtypes import as_bytes, dtype_name, little_endian, parse_dtype
from leafwise.checkpoint._names import (
    full_name,
)
from leafwise.checkpoint._times import encode_datetime
from leafwise.checkpoint._units import is_unit, spell
from leafwise.checkpoint._values import BUILTINS, HIDDEN, MAX_INT_BITS, MAX_VALUE_DEPTH, jax_type
from leafwise.errors import LeafwiseError, LeafwiseTypeError, LeafwiseValueError
from leafwise.tree import (
    astropy_unit,
    is_quantity,
    is_random_key,
    join,
    key_step,
    kind_name,
    packed_names,
    quoted,
    stored_class,
    walk,
)

_ADDRESS = re.compile("0x[0-9a-f]{6}", re.IGNORECASE)
_SPLIT_CHARACTER = re.compile(r"[\ud800-\udbff][\udc00-\udfff]")


def is_function(value: Any) -> bool:
    """Whether this is code, as opposed to a callable object that may hold data."""
    kinds = (type, functools.partial, np.ufunc, jnp.ufunc, jax.custom_jvp, jax.custom_vjp)
    return (
        inspect.isroutine(value)
        or isinstance(value, kinds)
        or (callable(value) and hasattr(value, "__wrapped__"))
    )


def untagged(value: Any) -> Any:
    """A NumPy array or Python number as it was before JAX handed it back in a subclass of its own.

    JAX does that to what passes unchanged through `stop_gradient`, `checkpoint` or `vjp`.
    """
    if not type(value).__module__.startswith("jax.") or isinstance(value, enum.Enum):
        return value
    if isinstance(value, np.ndarray):
        return np.asarray(value)
    kinds: tuple[Any, ...] = (int, float, complex)
    return next((kind(value) for kind in kinds if isinstance(value, kind)), value)


def encode(value: Any, path: str, *, data_only: bool = False) -> Any:
    """The code of a value. What is not data is described, or with `data_only` refused."""
    return _encode(value, path, 0, _refuse if data_only else _describe)


def _encode(value: Any, path: str, depth: int, other: Callable[[Any, str, int], Any]) -> Any:
    value = untagged(value)
    kind = type(value)
    if depth > MAX_VALUE_DEPTH:
        raise LeafwiseValueError(
            f"{quoted(path)} is a value nested past {MAX_VALUE_DEPTH} levels, or one that contains "
            "itself.\nStore it in a flatter form."
        )
    if kind is int and value.bit_length() > MAX_INT_BITS:
        raise LeafwiseValueError(
            f"{quoted(path)} is an integer of more than {MAX_INT_BITS} bits.\nStore it as bytes."
        )
    if kind is str and not value.isascii() and _SPLIT_CHARACTER.search(value):
        raise LeafwiseValueError(
            f"{quoted(path)} holds two surrogates that would be read back as one character.\n"
            'Store it as bytes, with .encode("utf-8", "surrogatepass").'
        )
    if value is None or kind in (str, bool, int) or (kind is float and math.isfinite(value)):
        return value

    def inner(item: Any, key: Any = None) -> Any:
        return _encode(item, path if key is None else join(path, key_step(key)), depth + 1, other)

    if kind in (tuple, list):
        return {kind.__name__: [inner(item, i) for i, item in enumerate(value)]}
    if kind in (set, frozenset):
        return {kind.__name__: sorted(map(inner, value), key=json.dumps)}
    if kind is dict:
        return {"dict": [[inner(key), inner(item, key)] for key, item in value.items()]}
    if kind in (range, slice):
        return {kind.__name__: [inner(value.start), inner(value.stop), inner(value.step)]}
    if kind is complex:
        return {"complex": [inner(value.real), inner(value.imag)]}
    return _encode_atom(value, path) or other(value, path, depth)


def _encode_atom(value: Any, path: str) -> dict[str, Any] | None:
    kind = type(value)
    if kind is float:
        return {"float": repr(value)}
    if kind is bytes:
        return {"bytes": value.hex()}
    if kind is datetime.date:
        return {"date": value.isoformat()}
    if kind is datetime.datetime:
        return encode_datetime(value, path)
    if value is Ellipsis:
        return {"ellipsis": None}
    if isinstance(value, pathlib.Path):
        return {"path": value.as_posix()}
    if isinstance(value, enum.Enum):
        if isinstance(value, enum.Flag):
            return {"enum": [full_name(kind), value.value]}
        if kind.__members__.get(value.name) is not value:
            raise LeafwiseValueError(
                f"{quoted(path)} is a {kind.__name__} that is not among its members, so no name "
                "would find it again.\nStore its .value."
            )
        return {"enum": [full_name(kind), value.name]}
    if isinstance(value, np.dtype) and (name := dtype_name(value)):
        return {"big_endian_dtype" if value.byteorder == ">" else "dtype": name}
    if isinstance(value, type):
        return _encode_type(value)
    if is_unit(value):
        return {"unit": list(spell(value, path))}
    if (isinstance(value, np.generic) or _is_concrete(value)) and value.ndim == 0:
        check_scalar(value, path)
        host = little_endian(value)
        if name := dtype_name(host.dtype):
            return {"scalar": [name, host.tobytes().hex()]}
    return None


def check_scalar(value: Any, path: str) -> None:
    """Refuse a NumPy scalar that an array's element would not bring back."""
    if isinstance(value, np.generic) and type(value) is not value.dtype.type:
        raise LeafwiseTypeError(
            f"{quoted(path)} is a {type(value).__name__}, of which a checkpoint would keep only "
            "the number.\nSave its .item(), and whatever else it carries as other leaves."
        )
    if isinstance(value, np.str_ | np.bytes_) and len(value) != len(np.asarray(value).item()):
        raise LeafwiseValueError(
            f"{quoted(path)} is NumPy text that ends in NUL, which NumPy drops.\n"
            "Store it as Python's own str or bytes."
        )


def _is_concrete(value: Any) -> bool:
    if isinstance(value, jax.Array):
        return not (isinstance(value, jax.core.Tracer) or is_random_key(value))
    return type(value) is np.ndarray


def _encode_type(cls: type) -> dict[str, Any] | None:
    if BUILTINS.get(cls.__name__) is cls:
        return {"type": cls.__name__}
    try:
        dtype = parse_dtype(cls.__name__)
    except (ValueError, TypeError):
        return None
    if cls is dtype.type:
        return {"numpy_type": dtype.name}
    return {"jax_type": dtype.name} if cls is jax_type(dtype.name) else None


def _refuse(value: Any, path: str, depth: int) -> Any:
    if is_quantity(value) or astropy_unit(value) is not None:
        raise LeafwiseTypeError(
            f"{quoted(path)} is a quantity, which is not plain data.\n"
            "Store (q.value, q.unit) for a scalar, or put an unxt.Quantity in the tree."
        )
    fix = (
        "Put arrays in the tree, as leaves of their own."
        if isinstance(value, jax.Array | np.ndarray)
        else "Put it in the tree, as a leaf of its own."
        if stored_class(type(value))
        else "Convert it to arrays or plain data. In the tree, its class can be registered "
        "instead, with @leafwise.model or a PytreePolicy."
    )
    raise LeafwiseTypeError(
        f"{quoted(path)} is a {kind_name(value)}, which a checkpoint cannot store.\n{fix}"
    )


def _describe(value: Any, path: str, depth: int) -> Any:
    if is_function(value) and hasattr(value, "__name__"):
        return _by_name(value, path, depth)
    fields, declared = _fields(value)
    if (hidden := _hidden(value, fields)) is not None:
        fields = {**fields, HIDDEN: hidden}
    # Undeclared attributes may lead anywhere, so objects among them are only named.
    other = _describe if declared else _by_name
    codes = {k: _encode(v, join(path, key_step(k)), depth + 1, other) for k, v in fields.items()}
    return {"object": [full_name(type(value)), codes]}


def _by_name(value: Any, path: str, depth: int) -> Any:
    if is_function(value) and hasattr(value, "__name__"):
        return {"function": str(value.__name__)}
    fields = _digest(value) or {}
    hidden = _hidden(value, fields) if fields or stored_class(type(value)) else None
    if hidden is not None:
        fields[HIDDEN] = _encode(hidden, path, depth + 1, _by_name)
    return {"object": [full_name(type(value)), fields]}


def _hidden(value: Any, fields: dict[str, Any]) -> Any:
    """What tells an object from others of its class although its `fields` do not."""
    kind: Any = type(value)
    if stored := stored_class(kind):
        try:
            return {leaf.path: leaf.value for leaf in walk(dict(stored.state(value))).leaves()}
        except LeafwiseError as error:  # it holds code, which is known only by where it is
            return str(error).splitlines()[0]
    if names := packed_names(value):
        return names
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.getmaskarray(value)
    if hasattr(kind, "__array__"):
        unit = getattr(value, "unit", getattr(value, "units", None))
        return None if unit is None or "unit" in fields else str(unit)
    if fields or kind.__eq__ is object.__eq__ or dataclasses.is_dataclass(kind):
        return None
    # It is compared by value, and all of that value is private, in slots or built in.
    state: Any = object.__getstate__(value) if hasattr(kind, "__slots__") else None
    parts = state if isinstance(state, tuple) else (getattr(value, "__dict__", None),)
    # A cached hash differs from one process to the next.
    attributes = {k: v for part in parts for k, v in (part or {}).items() if "hash" not in k}
    return attributes or (None if _ADDRESS.search(text := repr(value)) else text)


def _fields(value: Any) -> tuple[dict[str, Any], bool]:
    """What tells an object from others of its class, and whether the class says so itself."""
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}, True
    if dataclasses.is_dataclass(value):
        names = [field.name for field in dataclasses.fields(value) if field.compare]
        return {name: getattr(value, name) for name in names if hasattr(value, name)}, True
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return dict(zip(value._fields, value, strict=True)), True
    if isinstance(value, Mapping):
        return {"value": dict(value)}, True
    for base in BUILTINS.values():
        if isinstance(value, base):
            return {"value": base(value)}, True
    if type(value).__module__ in ("decimal", "fractions", "datetime", "pathlib"):
        return {"value": str(value)}, True
    return _digest(value) or public_attributes(value), False


def public_attributes(value: Any) -> dict[str, Any]:
    """The attributes of an instance that do not begin with an underscore."""
    return {k: v for k, v in getattr(value, "__dict__", {}).items() if not k.startswith("_")}


def _digest(value: Any) -> dict[str, Any] | None:
    if is_random_key(value):
        value = jax.random.key_data(value)
    if not hasattr(type(value), "__array__") or isinstance(value, jax.core.Tracer):
        return None
    host = little_endian(value)
    name = dtype_name(host.dtype)
    crc = zlib.crc32(as_bytes(host).data) if name else 0
    return {"dtype": name, "shape": str(host.shape), "crc32": f"{crc:08x}"}
